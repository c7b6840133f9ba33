"""Restates an op that reduces over the rows too, or that multiplies the gradient of the logits."""

import torch

from onerank.graph.ir import Op, Value
from onerank.graph.renamer import Renamer
from onerank.graph.storages import dense
from onerank.lower.passes.losses.chunk import Chunk
from onerank.lower.passes.losses.formulas import wide_dtype
from onerank.lower.passes.losses.row_views import dimensions
from onerank.lower.passes.losses.rules import MEAN, NONE, row_weights
from onerank.lower.passes.losses.terms import Shape, require, transposed, view_of
from onerank.ops.chunks import ADD_PART, ADD_PRODUCT

aten = torch.ops.aten
_REDUCTIONS = {  # of a row, and of all rows' results
    "sum": (aten.sum.dim_IntList, aten.sum.default),
    "mean": (aten.mean.dim, aten.mean.default),
    **dict.fromkeys(("max", "amax"), (aten.amax.default, aten.max.default)),
    **dict.fromkeys(("min", "amin"), (aten.amin.default, aten.min.default)),
}


def loss(chunk: Chunk, op: Op) -> Value | None:
    """The count comes from the labels alone, so that the gradient need not wait for the loss.

    Gives the term of a loss that is not reduced.
    """
    (scores, target, weights, reduction, ignored), (result, count) = op.args, op.results
    require(target.dtype == torch.int64)
    terms, labels, wide = chunk.terms, chunk.column(target), wide_dtype(scores.dtype)
    losses = terms.each(aten.neg.default, terms.cast(terms.chosen(chunk.matrix(scores), labels, ignored), wide))
    if weights:
        shares = row_weights(chunk, target, weights, ignored)
        losses = terms.each(aten.mul.Tensor, losses, terms.cast(chunk.column(shares), wide))
    else:
        shares = chunk.outside(aten.ne.Scalar, target, ignored, like=target, to=torch.bool)
    losses, scalar = terms.where(terms.counts(labels, ignored), losses), dense((), wide, scores.device)
    total = chunk.outside(aten.sum.default, shares, like=scalar, dtype=wide)
    _finish(chunk, count, chunk.outside(aten.zeros_like.default, total, like=total) if reduction == NONE else total)
    if reduction == NONE and result:
        return terms.cast(losses, scores.dtype)
    # A loop gives these even if nothing uses them, since only their lookup rejects a bad label.
    found = chunk.outside(aten.sum.default, _each_row(chunk, losses, target.shape), like=scalar)
    _finish(chunk, result, chunk.outside(aten.div.Tensor, found, total, like=scalar) if reduction == MEAN else found)
    return None


def reduces_rows(op: Op) -> bool:
    return op.definition.name in _REDUCTIONS and dimensions(op) != [len(op.args[0].shape) - 1]


def reduce_rows(chunk: Chunk, op: Op) -> None:
    """A reduction of everything, or the gradient of a bias."""
    require(not op.returns_many and len(op.operands) == 1)
    terms, operand, result = chunk.terms, op.args[0], op.values[0]
    require(operand.dtype.is_floating_point and result.dtype in (operand.dtype, wide := wide_dtype(operand.dtype)))
    term, leading = terms.cast(chunk.matrix(operand), wide), operand.shape[:-1]
    if len(dimensions(op)) == len(operand.shape):
        of_a_row, of_all = _REDUCTIONS[op.definition.name]
        rows = _each_row(chunk, terms.reduced(of_a_row, term), leading)
        return _finish(chunk, result, chunk.outside(of_all, rows, like=dense((), wide, result.device)))
    require(op.definition.name == "sum" and dimensions(op) == [*range(len(leading))])
    part, total = (dense(operand.shape[-1:], wide, result.device) for _ in range(2))
    (part,) = terms.add(aten.sum.dim_IntList, chunk.masked(term, leading), [0], like=part)
    _finish(chunk, result, chunk.give(total, part, is_total=True, combine=ADD_PART))


def gradient_product(chunk: Chunk, op: Op) -> None:
    """The gradient of a head's input, or of its weight."""
    (left, right), result = op.args, op.values[0]
    gradient, other = (left, right) if chunk.computes_wide(left) else (right, left)
    require(not chunk.computes_wide(other))
    is_left, is_transposed = gradient is left, chunk.rows_of(gradient).dim != -1
    gradient = transposed(gradient) if is_transposed else gradient
    require((term := chunk.matrix(gradient)).dtype != torch.float16 or term.device == "cuda")
    if is_left and not is_transposed:
        chunk.give(result, term, chunk.source(_weight(chunk, other)), combine=ADD_PRODUCT)
        return
    require(is_left == is_transposed)
    x = other if is_left else transposed(other)
    term, x = chunk.masked(term, gradient.shape[:1]), chunk.source(x, x.shape, x.shape[1])
    factors = (transposed(term), x) if is_left else (transposed(x), term)
    wide = wide_dtype(result.dtype)
    total = result if result.dtype == wide else dense(result.shape, wide, result.device)
    chunk.give(total, *factors, is_total=True, combine=ADD_PRODUCT)
    if total is not result:
        _finish(chunk, result, total)


def _weight(chunk: Chunk, weight: Value) -> Value:
    """A loop need not wait for FSDP2 to gather a weight again, unless a caller may have changed it meanwhile."""
    twin = weight.base.twin
    require(not chunk.weights.isdisjoint((weight.base, twin)))
    if twin and twin in chunk.weights and chunk.position < chunk.index.suspended_at:
        return Renamer({weight.base: twin}).operand(weight)
    return weight


def _each_row(chunk: Chunk, term: Value, shape: Shape) -> Value:
    return chunk.give(dense(shape, term.dtype, term.device), term)


def _finish(chunk: Chunk, result: object, value: Value) -> None:
    """Have the step's own variable take the value, if anything uses it."""
    if isinstance(result, Value):
        if value.shape != result.shape:
            value = view_of(value, result.shape, result.strides, aten.view.default, list(result.shape))
        op = Op(aten._to_copy.default, (value,), {"dtype": result.dtype}, [result], origin=chunk.terms.origin)
        chunk.window.add(op, chunk.position)
