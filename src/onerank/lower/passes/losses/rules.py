"""Restates an op whose results have the same rows as its operands, for one chunk of them."""

import torch

from onerank._torch.ops import UNCHECKED_INDEX_PUT
from onerank.graph.ir import Op, Value, map_leaves
from onerank.lower.passes.losses.chunk import Chunk
from onerank.lower.passes.losses.formulas import wide_dtype
from onerank.lower.passes.losses.row_views import (
    Rows,
    are_alike,
    arguments,
    cut_alike,
    dimensions,
    is_elementwise,
    takes_all,
)
from onerank.lower.passes.losses.terms import ROWS, Shape, expanded, has_rows, is_wide, require, view_of, width_of
from onerank.ops.basic import CLEAR_UNLESS

aten = torch.ops.aten
PRODUCTS = (aten.mm.default, aten.addmm.default)
NONE, MEAN = 0, 1  # among PyTorch's codes for reductions
FILLS = {
    name: number
    for stem, number in (("zeros", 0), ("ones", 1), ("full", None))
    for name in (stem, f"new_{stem}", f"{stem}_like")
}
_PUTS = (aten.index_put.default, aten.index_put_.default, UNCHECKED_INDEX_PUT)
_AS_THEY_ARE = "_softmax _softmax_backward_data amin argmax argmin linalg_vector_norm max mean min std sum topk var"


def is_head(op: Op) -> bool:
    """Whether it is a product that widens its rows."""
    if op.target not in PRODUCTS or not op.values or not op.values[0].dtype.is_floating_point:
        return False
    width, classes = op.args[-1].shape
    return is_wide(classes) and isinstance(width, int) and (not isinstance(classes, int) or classes >= 2 * width)


def can_restate(op: Op) -> bool:
    """Whether it is PyTorch's own, and does no more than make tensors or write to its first argument."""
    is_known = op.target is CLEAR_UNLESS or (op.traits and op.traits.namespace == "aten" and not op.definition.draws)
    has_results = op.written == op.args[:1] if op.written else op.values
    return bool(is_known and has_results and not op.sizes and "out" not in op.kwargs)


def restated(chunk: Chunk, op: Op) -> list[Rows]:
    """Its results, or what it leaves in its first argument."""
    terms, result, name = chunk.terms, (op.written or op.values)[0], op.definition.name
    if op.target is CLEAR_UNLESS:
        term = terms.where(chunk.source(chunk.flag(op.args[1])), chunk.matrix(result))
    elif name in FILLS:
        term = terms.full(arguments(op).get("fill_value", FILLS[name]), result.dtype, width_of(result))
    elif is_elementwise(op):
        term = elementwise(chunk, op, has_width=True)
    elif op.target in PRODUCTS:
        term = _product(chunk, op)
    elif op.target is aten.slice_backward.default:
        return [_slice_gradient(chunk, op)]
    elif op.target is aten.nll_loss_backward.default:
        term = _loss_gradient(chunk, op)
    elif op.target is aten.index.Tensor:
        term = terms.chosen(chunk.matrix(op.args[0]), _labels(chunk, op))
    elif op.target in _PUTS or name in ("scatter", "scatter_add"):
        return [_put(chunk, op)]
    else:
        return [Rows(each, chunk.cuts) for each in _along_classes(chunk, op)]
    return [Rows(term, chunk.cuts)]


def elementwise(chunk: Chunk, op: Op, has_width: bool) -> Value:
    """Unless it `has_width`, each element of its result is of another row."""
    result = (op.written or op.values)[0]
    require(len(result.shape) > has_width)
    leading = result.shape[:-1] if has_width else result.shape
    args, kwargs = map_leaves(
        lambda each: chunk.term(each, leading, has_width) if isinstance(each, Value) else each, (op.args, op.kwargs)
    )
    require(any(isinstance(each, Value) and has_rows(each) for each in (args[:1] if op.written else args)))
    if op.definition.name == "clone":
        return args[0]
    kwargs.pop("memory_format", None)
    if op.written:
        require(result.base in chunk.rows)
        return chunk.terms.changed(op.target, args, kwargs)
    like = chunk.terms.matrix(result.shape[-1] if has_width else 1, result.dtype)
    return chunk.terms.add(op.target, *args, like=like, **kwargs)[0]


def _product(chunk: Chunk, op: Op) -> Value:
    *bias, x, weight = op.args
    require(is_head(op) and not op.kwargs and all(len(each.shape) == 1 for each in bias))
    require(not any(map(chunk.computes_wide, op.tensor_operands)))
    require(x.dtype != torch.float16 or x.device == "cuda")  # on a CPU a chunk's part of a gradient could overflow
    chunk.weights.add(weight.base)
    operands = *map(chunk.source, bias), chunk.source(x, x.shape, x.shape[1]), chunk.source(weight)
    return chunk.terms.add(op.target, *operands, like=chunk.terms.matrix(weight.shape[1], x.dtype))[0]


def _slice_gradient(chunk: Chunk, op: Op) -> Rows:
    gradient, whole, named = op.args[0], op.values[0].shape, arguments(op)
    dim, ends, term = named["dim"] % len(whole), (named["start"], named["end"]), chunk.matrix(gradient)
    require(named["step"] == 1)
    if takes_all(named):
        return Rows(term, chunk.cuts)
    if dim == len(whole) - 1:
        like = chunk.terms.matrix(whole[-1], term.dtype)
        return Rows(chunk.terms.add(op.target, term, [ROWS, whole[-1]], 1, *ends, 1, like=like)[0], chunk.cuts)
    require(cut_alike(chunk.cuts[-1:], [(whole[:-1], dim, *ends)]))
    return Rows(chunk.masked(term, gradient.shape[:-1]), chunk.cuts[:-1])


def _along_classes(chunk: Chunk, op: Op) -> list[Value]:
    assert op.traits
    terms, name, named = chunk.terms, op.definition.name, arguments(op)
    require("dim" in named and isinstance(first := op.args[0], Value) and dimensions(op) == [len(first.shape) - 1])
    term, result = chunk.matrix(first), (op.written or op.values)[0]
    if name == "gather":
        require(len(named["index"].shape) == len(first.shape))
        chunk.cut_to(named["index"].shape[:-1], first.shape[:-1])
        return [terms.gathered(term, chunk.matrix(named["index"]))]
    require(not op.written and term.dtype.is_floating_point)
    if name == "_log_softmax":
        return [terms.log_softmax(term, result.dtype)]
    if name == "_log_softmax_backward_data":
        return [terms.log_softmax_gradient(term, chunk.matrix(op.args[1]), result.dtype)]
    if name == "logsumexp":
        return [terms.logsumexp(term)]
    if name == "sum" and term.dtype == result.dtype:
        return [terms.row_sums(term)]
    if name == "amax":
        return [terms.reduced(aten.amax.default, term)]
    require(name in _AS_THEY_ARE.split())
    named = {key: chunk.matrix(each) if isinstance(each, Value) else each for key, each in named.items()}
    named.update({"keepdim": True} if "keepdim" in named else {}, dim=1 if isinstance(named["dim"], int) else [1])
    args = [named.pop(each) for each in op.traits.arguments[: len(op.args)]]
    width = result.shape[-1] if len(result.shape) == len(first.shape) else 1
    if op.returns_many:  # values and their indices
        return terms.add(
            op.target, *args, like=[terms.matrix(width, each) for each in (term.dtype, torch.int64)], **named
        )
    return terms.add(op.target, *args, like=terms.matrix(width, result.dtype), **named)


def _put(chunk: Chunk, op: Op) -> Rows:
    """As in the gradient of a lookup."""
    terms, named, whole, cuts = chunk.terms, arguments(op), op.args[0].shape, chunk.cuts
    matrix, adds = chunk.matrix(op.args[0]), named.get("accumulate") or op.definition.name == "scatter_add"
    if op.target in _PUTS:
        labels, leading = _labels(chunk, op), named["indices"][1].shape
        values = chunk.term(named["values"], leading, has_width=False)
    else:
        index, given, leading = named["index"], named.get("src"), named["index"].shape[:-1]
        require(dimensions(op) == [len(leading)] == [len(whole) - 1] and "reduce" not in named)
        require(index.dtype == torch.int64 and (given or index.shape[-1] == 1))
        chunk.cut_to(leading, whole[:-1])
        given = given and _corner(given, index.shape)
        labels, values = (
            chunk.matrix(index),
            chunk.matrix(given) if given else terms.full(named["value"], matrix.dtype),
        )
    if width_of(labels) == 1:
        found = terms.put(matrix, labels, values, adds)
    else:
        target = aten.scatter_add.default if adds else aten.scatter.src
        (found,) = terms.add(target, matrix, 1, labels, values, like=terms.matrix(whole[-1], matrix.dtype))
    if chunk.cuts != cuts:
        found = terms.each(aten.where.self, chunk.source(chunk.flag(True), leading), found, matrix)
    return Rows(found, cuts)


def _corner(value: Value, shape: Shape) -> Value:
    """A scatter reads only as much of its source as it has indices."""
    for dim, size in enumerate(shape):
        if size != value.shape[dim]:
            part = (*shape[: dim + 1], *value.shape[dim + 1 :])
            value = view_of(value, part, value.strides, aten.slice.Tensor, dim, 0, size)
    return value


def _labels(chunk: Chunk, op: Op) -> Value:
    """Of `matrix[arange(rows), labels]`."""
    matrix, indices = op.args[:2]
    require(len(matrix.shape) == len(indices) == 2 and all(indices))
    counting = chunk.index.maker(indices[0])
    require(counting and counting.target is aten.arange.default and are_alike(indices[0].shape, indices[1].shape))
    require(indices[0].dtype == indices[1].dtype == torch.int64)
    chunk.cut_to(indices[0].shape, matrix.shape[:1])
    return chunk.terms.wrapped(chunk.column(indices[1]), matrix.shape[1])


def _loss_gradient(chunk: Chunk, op: Op) -> Value:
    gradient, scores, target, weights, reduction, ignored, total = op.args
    require(target.dtype == torch.int64)
    terms, labels, wide = chunk.terms, chunk.column(target), wide_dtype(scores.dtype)
    share = chunk.term(gradient, target.shape, has_width=False)
    share = terms.cast(share if has_rows(share) else expanded(share, 1), wide)  # an op on scalars would not be fused
    if reduction == MEAN:
        share = terms.each(aten.div.Tensor, share, terms.cast(chunk.source(total), wide))
    if weights:
        shares = chunk.column(row_weights(chunk, target, weights, ignored))
        share = terms.each(aten.mul.Tensor, share, terms.cast(shares, wide))
    share = terms.where(terms.counts(labels, ignored), terms.cast(terms.each(aten.neg.default, share), scores.dtype))
    found = terms.where(terms.is_class(labels, scores.shape[-1]), share)
    terms.sums[found] = share
    return found


def row_weights(chunk: Chunk, labels: Value, weights: Value, ignored: int) -> Value:
    """The weight of each row's class, and 0 for an ignored row."""
    is_ignored = chunk.outside(aten.eq.Scalar, labels, ignored, like=labels, to=torch.bool)
    classes = chunk.outside(aten.masked_fill.Scalar, labels, is_ignored, 0, like=labels)
    found = chunk.outside(aten.take.default, weights, classes, like=labels, to=weights.dtype)
    return chunk.outside(aten.masked_fill.Scalar, found, is_ignored, 0, like=found)
