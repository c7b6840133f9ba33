"""Moves the floats that vary, such as a learning rate, to the GPU. A CUDA graph would freeze a kernel's argument.

The host's own work goes first, so that all floats are known by then and one copy serves.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from onerank.graph.ir import Footprint, Formula, Graph, Op, Symbol, Value
from onerank.ops.basic import CHECK, TAKE
from onerank.ops.cuda import UPLOAD_FLOATS

aten = torch.ops.aten

_TAKE_A_TENSOR = ("add", "sub", "rsub", "mul", "div", "lerp", "_foreach_mul", "_foreach_div")  # as their last argument
_FUSED_UPDATES = ("_fused_adam", "_fused_adamw", "_fused_sgd")


def upload_floats(graph: Graph) -> Graph:
    on_host, others = _host_work_first(graph.ops)
    known = {*graph.symbols, *(each for op in on_host for each in op.writes if isinstance(each, Symbol))}
    rewrites = {op: rewrite for op in others if (rewrite := _rewrite_of(op)) and _floats(op)[0].symbols <= known}
    floats = list(dict.fromkeys(_floats(op)[0] for op in rewrites))
    buffer = Value((len(floats),), (1,), torch.float32, "cuda")
    tensors = {each: _element(buffer, at) for at, each in enumerate(floats)}
    ops = [*on_host, *([Op(UPLOAD_FLOATS, (floats,), results=[buffer])] if floats else [])]
    for op in others:
        ops += rewrites[op](op, tensors[_floats(op)[0]]) if op in rewrites else [op]
    return dataclasses.replace(graph, ops=ops)


def _host_work_first(ops: list[Op]) -> tuple[list[Op], list[Op]]:
    """Writes keep their order with the ops that may raise, so a step that fails has not counted."""
    on_host, others, footprint, may_raise = list[Op](), list[Op](), Footprint(), False
    for at, op in enumerate(ops):
        if op.is_barrier:
            return on_host, [*others, *ops[at:]]
        is_on_host = all(each.device == "cpu" for each in op.tensors) and not op.communicates
        is_on_host &= not op.runs_a_custom_op and op.target is not CHECK
        if op.target is TAKE or (is_on_host and not footprint.conflicts(op) and not (may_raise and op.written)):
            on_host.append(op)
        else:
            others.append(op)
            footprint.add(op)
            may_raise |= op.must_run and not op.communicates
    return on_host, others


def _floats(op: Op) -> list[Formula]:
    return [each for each in op.operands if isinstance(each, Formula) and each.is_float]


def _element(buffer: Value, at: int) -> Value:
    element = Value((), (), buffer.dtype, buffer.device, is_aligned=False)
    element.view = Op(aten.select.int, (buffer, 0, at), results=[element])
    return element


def _rewrite_of(op: Op) -> Callable[[Op, Value], list[Op]] | None:
    """Only where the kernel would round the float to float32 too."""
    if not op.traits or op.traits.namespace != "aten" or len(floats := _floats(op)) != 1:
        return None
    name, place = op.definition.name, next((key for key, each in op.kwargs.items() if each is floats[0]), None)
    if any(each.device != "cuda" or each.dtype == torch.float64 for each in op.tensors):
        return None
    if name in _FUSED_UPDATES:
        return _with_tensor_rate if place == "lr" else None
    if any(each.dtype != torch.float32 for each in op.tensors) or op.kwargs.keys() - {place}:
        return None
    if place is None and name in _TAKE_A_TENSOR:
        return _with_tensor_operand if op.args[-1] is floats[0] and len(op.args) == 2 + (name == "lerp") else None
    if not all(isinstance(each, Value) for each in op.args):
        return None
    if name in ("addcmul", "addcdiv"):
        return _with_product if op.args[1].is_contiguous else None
    return _with_factor if name in ("add", "sub") else None


def _like(op: Op, name: str, overload: str, *args: Any, **kwargs: Any) -> Op:
    """With the same results, and in place if `op` is."""
    target = getattr(getattr(aten, name + "_" * bool(op.written)), overload)
    return dataclasses.replace(op, target=target, args=args, kwargs=kwargs)


def _with_tensor_rate(op: Op, rate: Value) -> list[Op]:
    return [_like(op, op.definition.name, "tensor_lr", *op.args, **op.kwargs | {"lr": rate})]


def _with_tensor_operand(op: Op, number: Value) -> list[Op]:
    return [_like(op, op.definition.name, "Tensor", *op.args[:-1], number)]


def _with_factor(op: Op, alpha: Value) -> list[Op]:
    return [_like(op, "addcmul", "default", *op.args, alpha, value=1 if op.definition.name == "add" else -1)]


def _with_product(op: Op, value: Value) -> list[Op]:
    base, first, second = op.args
    scaled = Value(first.shape, first.strides, first.dtype, first.device)
    scaling = Op(aten.mul.Tensor, (first, value), results=[scaled], origin=op.origin)
    return [scaling, _like(op, op.definition.name, "default", base, scaled, second)]
