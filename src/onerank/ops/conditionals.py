"""What a program calls for `torch.cond` and `while_loop`. Each function takes its arguments, then what it captures."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onerank.ops.definition import define

Function = Callable[..., list[torch.Tensor]]
Tensors = Sequence[torch.Tensor]


def cond(
    if_true: Function,
    if_false: Function,
    pred: Any,
    arguments: Tensors,
    captured: Sequence[Any],
    gradients: Tensors = (),
) -> Tensors:
    return (if_true if pred else if_false)(*arguments, *gradients, *captured)


def while_loop(test: Function, body: Function, carried: Tensors, captured: Sequence[Any], trainable: int) -> Tensors:
    carried = [each.clone() for each in carried]
    while test(*carried, *captured)[0]:
        carried = body(*carried, *captured)
    return carried


def while_loop_backward(
    test: Function,
    body: Function,
    body_gradients: Function,
    carried: Tensors,
    captured: Sequence[Any],
    trainable: int,
    gradients: Tensors,
) -> Tensors:
    """Runs the loop again to learn each turn's arguments. The first `trainable` that it captures have gradients too."""
    turns = []
    while test(*carried, *captured)[0]:
        turns.append(carried)
        carried = body(*carried, *captured)
    gradients = [each.clone() for each in gradients]
    totals = [each.new_zeros(each.shape) for each in captured[:trainable]]
    while turns:
        found = iter(body_gradients(*turns.pop(), *gradients, *captured))
        gradients = list(itertools.islice(found, len(gradients)))
        for total, each in zip(totals, found):
            total += each
    return [*gradients, *totals]


COND = define("cond", cond, shape_rule=lambda if_true, *_: if_true(), is_pure=True)
WHILE_LOOP = define("while_loop", while_loop, shape_rule=lambda test, body, *_: body(), is_pure=True)
WHILE_LOOP_BACKWARD = define(
    "while_loop_backward", while_loop_backward, shape_rule=lambda *args: args[2](), is_pure=True
)
