"""On a GPU, joins one op on each of many tensors into one launch, as for the gradients that are clipped."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable
from typing import Any

import torch

from onerank.graph.ir import Footprint, Graph, Op, Value
from onerank.lower.passes.uses import Uses, has_layout

aten = torch.ops.aten
_FEWEST = 4  # fewer are better left to fuse with their neighbours
_WITH_ONE_NUMBER = {
    aten.div.Tensor: aten._foreach_div.Scalar,
    aten.linalg_vector_norm.default: aten._foreach_norm.Scalar,
}
_PAIRWISE = {aten.add_.Tensor: aten._foreach_add_.List, aten.copy_.default: aten._foreach_copy_.default}
_SCALE = aten._foreach_mul_.Tensor
_FUSED_UPDATES = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_")


def join_launches(graph: Graph) -> Graph:
    ops = [each for _, run in itertools.groupby(graph.ops, _kind) for each in _joined(list(run))]
    return _scaling_in_updates(dataclasses.replace(graph, ops=ops))


def _kind(op: Op) -> Hashable:
    """Equal for ops that one launch can do."""
    if not op.traits or len(op.args) != 2 or op.kwargs or op.sizes or op.is_barrier or not (op.written or op.values):
        return op
    (first, second), result = op.args, (op.written or op.values)[0]
    if not isinstance(first, Value) or first.device != "cuda" or not first.dtype.is_floating_point or first.is_negated:
        return op
    if op.target in _PAIRWISE and isinstance(second, Value) and has_layout(second, first):
        return (op.target, first.dtype) if second.dtype == first.dtype else op
    if op.target is aten.mul_.Tensor and isinstance(second, Value) and not second.shape:
        return (op.target, first.dtype, second) if (second.dtype, second.device) == (first.dtype, "cuda") else op
    if op.target in _WITH_ONE_NUMBER and type(second) in (int, float) and result.dtype == first.dtype:
        is_usual = op.target is aten.div.Tensor or second in (1, 2)
        return (op.target, first.dtype, second) if is_usual else op
    return op


def _joined(run: list[Op]) -> list[Op]:
    if len(run) < _FEWEST:
        return run
    footprint = Footprint()
    for op in run:
        if footprint.conflicts(op):
            return run
        footprint.add(op)
    first, (tensors, seconds) = run[0], map(list, zip(*(op.args for op in run)))
    if first.target in _WITH_ONE_NUMBER:
        results: list[Any] = [op.values[0] for op in run]
        return [Op(_WITH_ONE_NUMBER[first.target], (tensors, seconds[0]), {}, results, True, origin=first.origin)]
    target, operand = (_PAIRWISE[first.target], seconds) if first.target in _PAIRWISE else (_SCALE, seconds[0])
    return [Op(target, (tensors, operand), written=tuple(tensors), origin=first.origin)]


def _scaling_in_updates(graph: Graph) -> Graph:
    """A fused optimizer can divide the gradients as it reads them, and writes them back as clipping would."""
    if not any(op.traits and op.traits.family in _FUSED_UPDATES for op in graph.ops):
        return graph
    uses, ops = Uses(graph), [[op] for op in graph.ops]
    for at, update in enumerate(graph.ops):
        if update.traits and update.traits.family in _FUSED_UPDATES and (before := _scaling(uses, at)) is not None:
            (scaling,), gradients = ops[before], update.args[1]
            left, factor = [each for each in scaling.args[0] if each not in gradients], scaling.args[1]
            divisor = Value((), (), factor.dtype, factor.device)
            ops[before] = [dataclasses.replace(scaling, args=(left, factor), written=tuple(left))] * bool(left)
            ops[at] = [
                Op(aten.reciprocal.default, (factor,), results=[divisor], origin=update.origin),
                dataclasses.replace(update, kwargs=update.kwargs | {"grad_scale": divisor}),
            ]
    return dataclasses.replace(graph, ops=list(itertools.chain(*ops)))


def _scaling(uses: Uses, at: int) -> int | None:
    """The place of an op that scales the update's gradients, if no op uses them from then on."""
    update = uses.ops[at]
    gradients = update.args[1]
    places = {max((each for each in uses.users[one.base] if each < at), default=None) for one in gradients}
    if len(places) != 1 or (before := places.pop()) is None or (scaling := uses.ops[before]).target is not _SCALE:
        return None
    if (
        update.kwargs.get("grad_scale")
        or update.kwargs.get("found_inf")
        or uses.is_written(scaling.args[1], before, at)
    ):
        return None
    counts = collections.Counter(e.base for e in (*scaling.operands, *update.operands) if isinstance(e, Value))
    is_once_in_each = set(gradients) <= set(scaling.args[0]) and all(counts[each.base] == 2 for each in gradients)
    is_plain = all(each.dtype == torch.float32 and not each.base.alias for each in (*gradients, scaling.args[1]))
    is_plain &= scaling.args[1].device == gradients[0].device  # a GPU's kernel would be given the host's address
    is_quiet = not any(op.is_opaque or op.is_barrier for op in uses.ops[before:at])
    return before if is_plain and is_quiet and is_once_in_each else None
