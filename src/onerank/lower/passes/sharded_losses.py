"""Under `loss_parallel`, computes a linear head and its cross entropy in chunks, around the same three all-reduces.

A row's gradient needs sums from other ranks, so the backward pass computes each chunk of logits again.
"""

import dataclasses
from typing import Any

import torch

from onerank.graph.ir import Graph, Op, Value
from onerank.lower.passes.heads import Head, Replacements, Uses, op_for, replace_matches, require

aten, ours = torch.ops.aten, torch.ops.onerank


def chunk_sharded_losses(graph: Graph) -> Graph:
    return replace_matches(graph, aten.amax.default, _match)


def _match(uses: Uses, maximum: Op) -> Replacements:
    """The scores are `logits - all_reduce(maximum) - log(all_reduce(total))`."""
    logits, reduced = maximum.args[0], uses.users(maximum)
    require(_is_over_classes(maximum) and logits.dtype.itemsize >= 4)
    require(len(reduced) == 1 and reduced[0].collective and reduced[0].args == (maximum.values[0], "max"))
    (shifted,) = uses.users_are(reduced[0], aten.sub.Tensor)
    require(_takes(shifted, logits, peak := reduced[0].values[0]))
    head = Head.of(uses, logits, [maximum, shifted])
    exponents, scores = uses.users_are(shifted, aten.exp.default, aten.sub.Tensor)
    (total,) = uses.users_are(exponents, aten.sum.dim_IntList)
    require(_takes(exponents, *shifted.values) and total.args[0] is exponents.values[0] and _is_over_classes(total))
    require(_takes(scores, *shifted.values, log_total := scores.args[1]) and _is_column(log_total, logits))
    if [each.target for each in uses.users(scores)] == [aten._to_copy.default]:
        wide, (scores,) = scores, uses.users(scores)
        require(scores.args == (*wide.values,) and scores.kwargs == {"dtype": head.x.dtype})
    chosen, *backward = uses.users(scores)
    require(chosen.target is aten.gather.default and chosen.args[:2] == (*scores.values, 1))
    require(chosen.values[0].shape == peak.shape)

    operands = *head.operands, peak, log_total
    _require_same_scores(uses, head, operands, chosen)
    gradients = _backward(uses, head, scores, operands) if backward else {}

    own_total, gap, factor, picked = (dataclasses.replace(maximum.values[0]) for _ in range(4))
    return gradients | {
        maximum: [op_for(maximum, ours.logit_totals.default, head.operands, *maximum.values, own_total)],
        total: [
            op_for(total, aten.sub.Tensor, (*maximum.values, peak), gap),
            op_for(total, aten.exp.default, (gap,), factor),
            op_for(total, aten.mul.Tensor, (own_total, factor), *total.values),
        ],
        chosen: [
            op_for(chosen, ours.chosen_scores.default, (*operands, chosen.args[2]), picked),
            op_for(chosen, aten._to_copy.default, (picked,), *chosen.values, dtype=chosen.values[0].dtype),
        ],
    }


def _backward(uses: Uses, head: Head, scores: Op, operands: tuple[Any, ...]) -> Replacements:
    """The logits' gradient is `(zeros with one update a row + exp(scores)) * scale`."""
    _, zeros, shares = uses.users_are(scores, aten.gather.default, aten.zeros_like.default, aten.exp.default)
    put, added = uses.users_are(zeros, aten.index_put_.default, aten.add.Tensor)
    require(zeros.args == shares.args == (*scores.values,) and uses.users(shares) == [added])
    require(_takes(added, *zeros.values, *shares.values) and put.args[0] is zeros.values[0])
    require(len(put.args) == 3 and len(put.args[1]) == 2 and all(put.args[1]))
    (rows, labels), updates, count = put.args[1], put.args[2], head.x.shape[0]
    require(uses.users(counting := uses.maker(rows, aten.arange.default)) == [put])
    require(rows.shape == labels.shape == updates.shape == (count,) == counting.args and labels.dtype == torch.int64)
    (scaled,) = uses.users_are(added, aten.mul.Tensor)
    require(_takes(scaled, *added.values, scale := scaled.args[1]) and _is_column(scale, *added.values))
    uses.require_unwritten([labels, updates], put, scaled)
    _require_same_scores(uses, head, operands, scaled)

    gradients = head.gradients(uses, scaled)
    arguments = *operands, labels, updates, scale, gradients.wants
    return {scaled: [op_for(scaled, ours.head_gradients.default, arguments, *gradients.values)]} | {
        op: [op_for(op, aten.clone.default, (source,), *op.values, memory_format=torch.contiguous_format)]
        for op, source in gradients.equals.items()
    }


def _require_same_scores(uses: Uses, head: Head, operands: tuple[Any, ...], later: Op) -> None:
    """Computed again at `later`, they must come out as they did."""
    uses.require_unwritten(operands, head.op, later)
    require(not any(op.is_barrier for op in uses.between(head.op, later)))


def _is_over_classes(reduction: Op) -> bool:
    return reduction.args[1:] in (([1], True), ([-1], True)) and not reduction.kwargs


def _takes(op: Op, *args: Any) -> bool:
    return op.args == args and not op.kwargs


def _is_column(operand: Any, matrix: Value) -> bool:
    return isinstance(operand, Value) and (operand.shape, operand.dtype) == ((matrix.shape[0], 1), matrix.dtype)
