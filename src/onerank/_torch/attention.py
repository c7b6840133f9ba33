"""The operators behind `flex_attention`. Called plainly they make the dense scores; Inductor gives them kernels."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onerank._torch import releases
from onerank._torch.overrides import Overrides
from onerank._torch.tensors import storage_id

Function = Callable[..., list[Any]]


def override_attention(overrides: Overrides, attend: Callable[..., Any]) -> None:
    """Call `attend(query, key, value, score_mod, blocks, mask_mod, scale, options)` in the operator's place."""
    if (module := sys.modules.get("torch.nn.attention.flex_attention")) is None:
        return

    def call(_: Any, query: Any, key: Any, value: Any, score_mod: Any, mask: Any, scale: Any, options: Any) -> Any:
        if releases.IS_BEFORE_2_13 and query.is_cpu:  # its kernel rejects one tensor in two roles
            key = key.clone() if storage_id(key) == storage_id(query) else key
            value = value.clone() if storage_id(value) in map(storage_id, (query, key)) else value
        return attend(query, key, value, score_mod, mask[:-1], mask[-1], scale, options)

    def warn(warning_id: str, *args: Any, **kwargs: Any) -> None:
        if warning_id != "flex_attention_performance":  # that it is not being compiled
            stock_warn(warning_id, *args, **kwargs)

    overrides.method(type(module.flex_attention_hop), "__call__", call)
    stock_warn = overrides.method(module, "_warn_once", warn)


def indexing_by_scalars() -> contextlib.AbstractContextManager[Any]:
    """Within it `table[head]` is an op on two tensors, where it would otherwise ask for the head's value."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


def _operators() -> Any:
    import torch._dynamo._trace_wrapped_higher_order_op  # noqa: F401  (it defines an op that gradients use)

    return sys.modules["torch._higher_order_ops.flex_attention"]


def _single(function: Function) -> Callable[..., Any]:
    return lambda *args: function(*args)[0]


def flex_attention(
    score_mod: Function,
    mask_mod: Function,
    tensors: Sequence[torch.Tensor],
    blocks: Sequence[Any],
    for_scores: Sequence[Any],
    for_mask: Sequence[Any],
    scale: float,
    options: dict[str, Any],
) -> list[torch.Tensor]:
    """For query, key and value: the result, and each row's log-sum-exp and largest score."""
    mask, captured = (*blocks, _single(mask_mod)), (tuple(for_scores), tuple(for_mask))
    return list(_operators().flex_attention(*tensors, _single(score_mod), mask, scale, dict(options), *captured))


def flex_attention_backward(
    score_mod: Function,
    score_gradients: Function,
    mask_mod: Function,
    tensors: Sequence[torch.Tensor],
    blocks: Sequence[Any],
    for_scores: Sequence[Any],
    for_mask: Sequence[Any],
    scale: float,
    options: dict[str, Any],
    trainable: int,
) -> list[torch.Tensor]:
    """For those three, two results and their gradients: the gradients of the three, and of `for_scores[:trainable]`."""

    def joint(*args: Any) -> list[Any]:
        of_score, *of_trainable = score_gradients(*args)
        return [of_score, *[None] * 4, *of_trainable, *[None] * (len(for_scores) - trainable)]

    captured = (*(each.detach().requires_grad_() for each in for_scores[:trainable]), *for_scores[trainable:])
    *of_inputs, of_captured = _operators().flex_attention_backward(
        *tensors,
        _single(score_mod),
        joint,
        (*blocks, _single(mask_mod)),
        scale,
        dict(options),
        captured,
        tuple(for_mask),
    )
    return [*of_inputs, *of_captured[:trainable]]
