"""Scatters into fresh zeros in place, as eager's backward pass does. Under a trace PyTorch's formulas copy them."""

import dataclasses
import itertools
from collections import Counter
from typing import Any

import torch

from onerank._torch.ops import UNCHECKED_INDEX_PUT
from onerank.graph.ir import Graph, Op, Phase, Value
from onerank.ops.aten import IN_PLACE_SCATTERS, ZEROS

aten = torch.ops.aten


def scatter_in_place(graph: Graph) -> Graph:
    operands = (*graph.outputs, *(each for op in graph.ops for each in op.operands))
    uses = Counter(each.base for each in operands if isinstance(each, Value))
    written = {value.storage for op in graph.ops for value in op.written}
    lookups, replaced = {}, {}
    for before, op in itertools.pairwise(graph.ops):
        if before.target is aten.index.Tensor and written.isdisjoint(each.storage for each in before.args[1] if each):
            lookups[_lookup(before)] = before
        if op.target in IN_PLACE_SCATTERS and before.target in ZEROS and _may_overwrite(op, before, uses):
            is_gradient = op.target is aten.index_put.default and op.origin.phase == Phase.BACKWARD
            replaced[before] = dataclasses.replace(before, results=[*op.values])
            if lookup := lookups.get(_lookup(op)) if is_gradient else None:  # fused, it may not check every index
                replaced[lookup] = dataclasses.replace(lookup, keeps_kernel=True)
            replaced[op] = _writing(op, is_checked=lookup is not None)
    return dataclasses.replace(graph, ops=[replaced.get(op, op) for op in graph.ops])


def _may_overwrite(op: Op, zeros: Op, uses: Counter[Value]) -> bool:
    if zeros.values != [op.args[0]] or uses[op.args[0]] > 1 or not op.values or op.sizes or zeros.sizes:
        return False
    old, new = op.args[0], op.values[0]
    return (old.shape, old.strides, old.dtype) == (new.shape, new.strides, new.dtype)


def _lookup(op: Op) -> Any:
    """Equal for ops that take the same indices into tensors of one shape."""
    return op.args[0].shape, tuple(op.args[1])


def _writing(op: Op, is_checked: bool) -> Op:
    """A gradient's indices, which the forward pass has checked, need no second check. It takes six launches."""
    assert op.traits
    target, args = IN_PLACE_SCATTERS[op.target], (op.values[0], *op.args[1:])
    if is_checked:
        target, args = UNCHECKED_INDEX_PUT, (*args[:3], op.traits.bind(op.args, op.kwargs)["accumulate"], True)
    return dataclasses.replace(op, target=target, args=args, results=[None], written=(op.values[0],))
