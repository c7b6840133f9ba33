"""`torch.cond` and `while_loop` as single ops, so that one program serves whatever their data is.

Where their functions do more than to compute, they are traced as Python's `if` and `while`: as branches on data.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.distributed.tensor import DTensor

from onerank._torch import ops
from onerank._torch import symbols as symbolic
from onerank._torch.overrides import Overrides
from onerank.capture.calls.branches import Unanswered
from onerank.capture.calls.subgraphs import (
    NotPure,
    Saved,
    Scope,
    Traced,
    contiguous,
    fresh_copy,
    is_differentiable,
    record,
)
from onerank.capture.recorder import Recorder
from onerank.graph.ir import Function, leaves, map_leaves
from onerank.ops.conditionals import COND, WHILE_LOOP, WHILE_LOOP_BACKWARD
from onerank.ops.definition import Definition

Tensor = torch.Tensor


@dataclasses.dataclass
class _Choice:
    """Both ops take their subgraphs, a condition if it is not one of those, the arguments, and what is captured."""

    recorder: Recorder
    ops: tuple[Definition, Definition]  # forward, and backward
    forward: Sequence[Function]
    backward: Sequence[Function]
    operands: tuple[Any, ...]
    like: list[Tensor]

    def results(self, like: Sequence[Tensor]) -> list[Tensor]:
        return [contiguous(self.recorder, each.shape, each.dtype, each.device) for each in like]


class _Choose(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Choice, *differentiable: Tensor) -> Any:
        ctx.call, ctx.saved = (
            dataclasses.replace(call, operands=(), like=[]),
            Saved(ctx, (call.operands, differentiable)),
        )
        ctx.is_differentiable = list(map(is_differentiable, call.like))
        return tuple(record(call.recorder, call.ops[0], (*call.forward, *call.operands), call.results(call.like)))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        call, (operands, differentiable) = ctx.call, ctx.saved.operands(ctx)
        given = [each.contiguous() for each in itertools.compress(gradients, ctx.is_differentiable)]
        args = *call.backward, *operands, given
        return None, *record(call.recorder, call.ops[1], args, call.results(differentiable))


class ControlFlow:
    """`changes` lists what the step has done to Python state so far. `as_python` starts the trace anew."""

    def __init__(
        self, recorder: Recorder, changes: Callable[[], Any], as_python: Callable[[], NoReturn] | None
    ) -> None:
        self._recorder, self._changes, self._as_python = recorder, changes, as_python

    def install(self, overrides: Overrides) -> None:
        ops.override_control_flow(overrides, self._cond, self._while_loop, self._refuse)

    def _refuse(self, name: str) -> None:
        raise self._recorder.refuse(
            f"the higher-order op `{name}` is not supported. Write it as a Python loop or call."
        )

    def _cond(self, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
        is_known = not isinstance(pred, Tensor) and symbolic.hint_of(pred) is not None
        if is_known or not self._as_python:
            return (true_fn if pred else false_fn)(*operands)
        return self._or_as_python(lambda: self._record_cond(pred, (true_fn, false_fn), operands))

    def _while_loop(self, cond_fn: Any, body_fn: Any, carried_inputs: Any) -> Any:
        if self._as_python:
            return self._or_as_python(lambda: self._record_loop(cond_fn, body_fn, carried_inputs))
        carried = map_leaves(lambda each: each.clone() if isinstance(each, Tensor) else each, carried_inputs)
        while cond_fn(*carried):
            carried = body_fn(*carried)
        return carried

    def _or_as_python(self, recorded: Callable[[], Any]) -> Any:
        assert self._as_python
        before = self._changes()
        try:
            result = recorded()
        except (NotPure, Unanswered):
            self._as_python()
        return result if self._changes() == before else self._as_python()

    def _record_cond(self, pred: Any, sides: tuple[Any, Any], operands: Any) -> Any:
        scope, arguments = Scope(self._recorder), _contiguous(operands)
        (true, shape), (false, other_shape) = (self._trace(scope, each, operands) for each in sides)
        if shape != other_shape or _types(true.outputs) != _types(false.outputs) or isinstance(pred, DTensor):
            raise NotPure
        bodies = {"if_true": true.body, "if_false": false.body}
        if _needs_gradients(arguments, scope):
            bodies |= {"if_true_gradients": scope.gradients(true), "if_false_gradients": scope.gradients(false)}
        graphs, captured = scope.subgraphs(**bodies)
        call = _Choice(self._recorder, (COND, COND), graphs[:2], graphs[2:], (pred, arguments, captured), true.outputs)
        return _filled(shape, _Choose.apply(call, *filter(is_differentiable, arguments), *scope.trainable))

    def _record_loop(self, test_fn: Any, body_fn: Any, carried: Any) -> Any:
        scope, arguments = Scope(self._recorder), _contiguous(carried)
        (test, _), (body, shape) = (self._trace(scope, each, carried) for each in (test_fn, body_fn))
        if _types(body.outputs) != _types(arguments):
            raise NotPure
        bodies = {"loop_test": test.body, "loop_body": body.body}
        if _needs_gradients(arguments, scope):
            bodies["loop_gradients"] = scope.gradients(body)
        graphs, captured = scope.subgraphs(**bodies)
        operands = arguments, captured, len(scope.trainable)
        call = _Choice(self._recorder, (WHILE_LOOP, WHILE_LOOP_BACKWARD), graphs[:2], graphs, operands, arguments)
        return _filled(shape, _Choose.apply(call, *filter(is_differentiable, arguments), *scope.trainable))

    def _trace(self, scope: Scope, function: Any, operands: Any) -> tuple[Traced, Any]:
        """With the shape of what it returns."""
        shapes = []

        def flat(*tensors: Tensor) -> list[Tensor]:
            result = function(*_filled(operands, tensors))
            shapes.append(map_leaves(lambda _: None, result))
            return list(map(fresh_copy, _plain_tensors(result)))

        placeholders = [scope.placeholder(each.shape, each.dtype, each.device) for each in leaves(operands)]
        return scope.trace(flat, placeholders), shapes[0]


def _plain_tensors(tree: Any) -> list[Tensor]:
    if type(tree) in (list, tuple, dict):
        children = tree.values() if isinstance(tree, dict) else tree
        return [each for child in children for each in _plain_tensors(child)]
    if not isinstance(tree, symbolic.FakeTensor):
        raise NotPure
    return [tree]


def _contiguous(tree: Any) -> list[Tensor]:
    return [each.contiguous() for each in _plain_tensors(tree)]


def _filled(shape: Any, items: Sequence[Any]) -> Any:
    remaining = iter(items)
    return map_leaves(lambda _: next(remaining), shape)


def _types(tensors: Sequence[Tensor]) -> list[Any]:
    return [(*map(symbolic.expression, each.shape), each.dtype, each.device) for each in tensors]


def _needs_gradients(arguments: list[Tensor], scope: Scope) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in (*arguments, *scope.trainable))
