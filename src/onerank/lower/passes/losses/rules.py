"""Follows a head's logits through the step, and restates each op that uses them for one chunk of rows."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from onerank._torch.ops import UNCHECKED_INDEX_PUT
from onerank.graph.ir import Op, Phase, Value, map_leaves
from onerank.graph.renamer import Renamer
from onerank.lower.passes.losses.formulas import Formulas, is_elementwise, wide_dtype
from onerank.lower.passes.losses.terms import (
    ROWS,
    Cut,
    NoMatch,
    Result,
    Rows,
    Shape,
    Size,
    Source,
    dense,
    is_wide,
    require,
    transposed,
    view_of,
    width_of,
)
from onerank.lower.passes.losses.window import Index, Window
from onerank.ops.basic import CLEAR_UNLESS, SUSPEND
from onerank.ops.chunks import ADD_PART, ADD_PRODUCT

aten = torch.ops.aten
PRODUCTS = (aten.mm.default, aten.addmm.default)
_RESHAPES = ("view", "_unsafe_view", "alias", "detach", "squeeze", "unsqueeze")
_FILLS = {"new_zeros": 0, "zeros": 0, "zeros_like": 0, "new_ones": 1, "ones": 1, "ones_like": 1}
_ALONG_A_DIMENSION = ("_softmax", "_softmax_backward_data", "amax", "amin", "argmax", "argmin", "linalg_vector_norm")
_ALONG_A_DIMENSION += ("max", "mean", "min", "sum", "topk", "var")
_PUTS = (aten.index_put.default, aten.index_put_.default, UNCHECKED_INDEX_PUT)
_NONE, _MEAN = 0, 1  # among PyTorch's codes for reductions


class Follower:
    def __init__(self, index: Index, head: Op) -> None:
        self.index, self.window, self.terms = index, Window(), Formulas(head.values[0].device)
        self.rows: dict[Value, Rows] = {}  # by base
        self.results: list[Result] = []
        self.last_use = 0.0  # of any wide term's tensor
        self._weights: set[Value] = set()
        self._cuts: tuple[Cut, ...] = ()  # of the op at hand

    def follow(self, op: Op, position: int, is_head: bool) -> None:
        self.window.position, self.terms.origin = position, op.origin
        self.terms.floor = self.window.floor
        self.terms.levels.update((each, self.window.made.get(each, 0)) for each in op.reads if hasattr(each, "kind"))
        known = [self.rows[each.base] for each in op.operands if isinstance(each, Value) and each.base in self.rows]
        require(op.target is SUSPEND or not op.is_barrier)
        if is_head:
            self._define(op, self._restated(op))
        elif op.target is SUSPEND or not known:
            pass
        elif any(each.is_wide for each in known):
            if self._use_logits(op):
                return
        else:
            self._use_numbers(op)
        self.window.add(self._without_false_operand(op))

    def _use_logits(self, op: Op) -> bool:
        """Whether a loop gives the op's results in its place."""
        require(not op.sizes and not op.seed and (op.traits or op.target is CLEAR_UNLESS))
        if op.target is aten.mm.default and self._gradient_product(op):
            return True
        tensors = [each for each in op.operands if isinstance(each, Value) and each.base in self.rows]
        self._cuts = next(self._through_views(each) for each in tensors if self.rows[each.base].is_wide).cuts
        if op.target is aten.nll_loss_forward.default:
            return self._loss(op)
        if op.definition.name in ("sum", "mean") and self._over_rows(op):
            return True
        made = self._restated(op)
        self._define(op, made)
        if any(each and each.is_wide for each in made):
            return False
        for value, each in zip(op.results, made):
            if isinstance(value, Value) and each:
                self._give(value, each.term)
        return True

    def _use_numbers(self, op: Op) -> None:
        """An op on a few numbers a row stays where it is. A chunk may repeat it, so as to need no further loop."""
        with contextlib.suppress(NoMatch):
            require(is_elementwise(op) and not op.sizes and (op.written or op.values))
            tensors = [each for each in op.operands if isinstance(each, Value) and each.base in self.rows]
            self._cuts = self._through_views(tensors[0]).cuts
            require(not (made := self._elementwise(op)).is_wide)
            return self._define(op, [made])
        for each in op.written:
            self.rows.pop(each.base, None)

    def _without_false_operand(self, op: Op) -> Op:
        """The 1 that `backward()` starts from does not depend on the loss."""
        if op.target is not aten.ones_like.default or op.args[0].shape or not self.window.level_of(op.args[0]):
            return op
        like = op.args[0]
        return dataclasses.replace(op, args=(self._outside(aten.empty.memory_format, [], **_options(like), like=like),))

    def _define(self, op: Op, made: list[Rows | None]) -> None:
        for value, rows in zip(op.written or op.results, made):
            if isinstance(value, Value) and rows:
                require(not value.base.alias and _reshaped(value) is value.base and rows.term.device == value.device)
                self.rows[value.base] = rows
                if rows.is_wide:
                    self.last_use = max(self.last_use, self.index.last_use.get(value.base, 0))

    def _give(self, value: Value, *terms: Value, is_total: bool = False, combine: Any = None) -> None:
        level = max([self.terms.level(*terms), *(self.window.made.get(each, 0) for each in value.symbols)])
        self.results.append(Result(value, terms, level, None if is_total else self._cuts, self.terms.origin, combine))
        self.window.made[value] = level + 1

    def _outside(self, target: Any, *args: Any, like: Value, to: torch.dtype | None = None, **kwargs: Any) -> Value:
        """Add an op to the step."""
        result = dense(like.shape, to or like.dtype, like.device)
        self.window.add(Op(target, args, kwargs, [result], origin=self.terms.origin))
        return result

    # Operands.

    def _through_views(self, value: Value) -> Rows:
        if not value.view:
            return self.rows[value]
        source, *args = value.view.args
        rows, family = self._through_views(source), value.view.definition.name
        width = width_of(rows.term)
        if family in _RESHAPES and value.dtype == source.dtype and width in (1, width_of(value)):
            return rows
        if family in ("expand", "slice") and value.shape == source.shape:
            return rows
        if family == "expand":
            require(width == 1 and source.shape == (*value.shape[:-1], 1) and value.shape[-1] != 1)
            return Rows(self.terms.expanded(rows.term, value.shape[-1]), rows.cuts)
        require(family == "slice" and value.view.traits)
        named = value.view.traits.bind(value.view.args, value.view.kwargs) if value.view.traits else {}
        dim, ends = named["dim"] % len(source.shape), (named["start"], named["end"])
        require(named["step"] == 1)
        if width == 1 or dim < len(source.shape) - 1:
            return Rows(rows.term, (*rows.cuts, (source.shape[: None if width == 1 else -1], dim, *ends)))
        require(value.shape[-1] != 1)
        part = view_of(rows.term, (ROWS, value.shape[-1]), rows.term.strides, aten.slice.Tensor, 1, *ends)
        part.is_aligned &= not ends[0]
        return Rows(part, rows.cuts)

    def _term(self, value: Value, leading: Shape, has_width: bool = True) -> Value:
        """An operand that broadcasts to `leading`, and then to its own last dimension if it `has_width`."""
        width = width_of(value) if has_width else 1
        own = value.shape[:-1] if has_width else value.shape
        is_whole = _without_ones(own) == _without_ones(leading) and bool(own)
        if is_whole and is_wide(width) and value.base not in self.rows:
            self._adopt(value)
        if value.base in self.rows:
            with contextlib.suppress(NoMatch):
                rows = self._through_views(value)
                if is_whole and rows.cuts == self._cuts and width_of(rows.term) == width:
                    return rows.term
            require(not self.rows[value.base].is_wide)
        if not _without_ones(own):
            term = self._source(value)
            while len(term.shape) > 2:
                term = view_of(term, term.shape[1:], term.strides[1:], aten.select.int, 0, 0)
            return term
        if width != 1 and value.strides[-1] == 0:
            first = view_of(value, (*own, 1), value.strides, aten.slice.Tensor, -1, 0, 1)
            return self.terms.expanded(self._source(first, (*leading, 1)), width)
        return self._source(value, (*leading, width) if has_width else leading, width)

    def _matrix(self, value: Value) -> Value:
        """An operand that has all the rows."""
        require(len(value.shape) > 1)
        term = self._term(value, value.shape[:-1])
        require(term.shape[:1] == (ROWS,))
        return term

    def _column(self, value: Value) -> Value:
        term = self._term(value, value.shape, has_width=False)
        require(term.shape == (ROWS, 1))
        return term

    def _source(self, value: Value, shape: Shape | None = None, width: Size = 1) -> Value:
        require(not value.is_negated and (shape is None or value.device == self.terms.device))
        source = Source(value, self.window.position, shape, self._cuts if shape else ())
        return self.terms.source(source, width, self.window.level_of(value), len(self.window.writes[value.storage]))

    def _adopt(self, value: Value) -> None:
        """A chunk also makes what is as large as the logits, such as the zeros that their gradient starts from."""
        base, now = value.base, self.window.position
        history = [at for at in self.index.history.get(base, ()) if at < now]
        if not history or _reshaped(value) is not base or width_of(base) != width_of(value):
            return
        ops = [self.index.graph.ops[at] for at in history]
        inputs = {each.base for op in ops for each in op.operands if isinstance(each, Value)} - {base}
        if base not in ops[0].values or any(history[0] < at < now for e in inputs for at in self._writes_to(e)):
            return
        if base in self.index.returned or any(op.sizes or op.seed or op.is_barrier or not op.traits for op in ops):
            return
        last_use = self.last_use
        try:
            for op in ops:
                self._define(op, self._restated(op))
        except NoMatch:
            self.rows.pop(base, None)
            self.last_use = last_use

    def _writes_to(self, base: Value) -> Iterator[int]:
        require(not base.alias)
        return (at for at in self.index.history.get(base, ()) if base not in self.index.graph.ops[at].values)

    # Ops whose results have the same rows.

    def _restated(self, op: Op) -> list[Rows | None]:
        terms, result, name = self.terms, (op.written or op.values)[0], op.definition.name
        if op.target is CLEAR_UNLESS:
            options = {"dtype": torch.bool, "device": torch.device(result.device)}
            is_kept = self._outside(
                aten.full.default, [], op.args[1], like=dense((), torch.bool, result.device), **options
            )
            return [Rows(terms.where(self._source(is_kept), self._matrix(result)), self._cuts)]
        assert op.traits
        require("out" not in op.kwargs and op.written in ((), op.args[:1]))
        named = op.traits.bind(op.args, op.kwargs)
        if name == "clone":
            term = self._matrix(op.args[0])
        elif is_elementwise(op):
            return [self._elementwise(op)]
        elif name in _FILLS:
            term = terms.full((ROWS, result.shape[-1]), _FILLS[name], result.dtype)
        elif op.target in PRODUCTS:
            term = self._product(op)
        elif op.target is aten.slice_backward.default:
            return [self._padded(op, named)]
        elif op.target is aten.nll_loss_backward.default:
            term = self._loss_gradient(named)
        elif op.target is aten.index.Tensor:
            matrix = self._matrix(op.args[0])
            term = terms.chosen(matrix, terms.wrapped(self._labels(op), width_of(matrix)))
        elif op.target in _PUTS:
            matrix, values = self._matrix(op.args[0]), self._term(op.args[2], result.shape[:1], has_width=False)
            term = self._put(matrix, terms.wrapped(self._labels(op), width_of(matrix)), values, named["accumulate"])
        else:
            return [each and Rows(each, self._cuts) for each in self._along_classes(op, named)]
        return [Rows(term, self._cuts)]

    def _elementwise(self, op: Op) -> Rows:
        result = (op.written or op.values)[0]
        known = [each for each in op.operands if isinstance(each, Value) and each.base in self.rows]
        has_width = not known or any(
            width_of(self.rows[each.base].term) != 1 or each.shape != result.shape or 0 in each.strides
            for each in known
        )
        require(len(result.shape) > has_width and "out" not in op.kwargs and op.written in ((), op.args[:1]))
        leading = result.shape[:-1] if has_width else result.shape
        args, kwargs = map_leaves(
            lambda each: self._term(each, leading, has_width) if isinstance(each, Value) else each, (op.args, op.kwargs)
        )
        require(any(isinstance(each, Value) and each.shape[:1] == (ROWS,) for each in args))
        kwargs.pop("memory_format", None)
        if op.written:
            require(op.written[0].base in self.rows and args[0].shape[:1] == (ROWS,))
            return Rows(self.terms.changed(op, args, kwargs), self._cuts)
        like = self.terms.matrix(result.shape[-1] if has_width else 1, result.dtype)
        return Rows(self.terms.add(op.target, *args, like=like, **kwargs)[0], self._cuts)

    def _product(self, op: Op) -> Value:
        *bias, x, weight = op.args
        require(not op.kwargs and x.dtype != torch.float16 and is_head(op))
        require(all(each.base not in self.rows for each in op.args) and all(len(each.shape) == 1 for each in bias))
        self._weights.add(weight.base)
        operands = *map(self._source, bias), self._source(x, x.shape, x.shape[1]), self._source(weight)
        return self.terms.add(op.target, *operands, like=self.terms.matrix(weight.shape[1], x.dtype))[0]

    def _padded(self, op: Op, named: dict[str, Any]) -> Rows:
        """The gradient of a slice."""
        gradient, whole = op.args[0], op.values[0].shape
        dim, ends, term = named["dim"] % len(whole), (named["start"], named["end"]), self._matrix(gradient)
        require(named["step"] == 1)
        if gradient.shape == whole:
            return Rows(term, self._cuts)
        if dim == len(whole) - 1:
            like = self.terms.matrix(whole[-1], term.dtype)
            return Rows(self.terms.add(op.target, term, [ROWS, whole[-1]], 1, *ends, 1, like=like)[0], self._cuts)
        require(self._cuts[-1:] == ((whole[:-1], dim, *ends),))
        return Rows(self._masked(term, gradient.shape[:-1]), self._cuts[:-1])

    def _masked(self, term: Value, leading: Shape) -> Value:
        """With zeros in the rows that the cuts leave out."""
        if not self._cuts:
            return term
        true = dense((), torch.bool, term.device)
        true = self._outside(aten.full.default, [], True, like=true, **_options(true))
        return self.terms.where(self._source(true, leading), term)

    def _along_classes(self, op: Op, named: dict[str, Any]) -> list[Value | None]:
        terms, name, first = self.terms, op.definition.name, op.args[0]
        require(isinstance(first, Value) and _dimensions(named, first) == [len(first.shape) - 1])
        term, result = self._matrix(first), (op.written or op.values)[0]
        if name == "gather":
            require(op.args[2].shape[:-1] == first.shape[:-1])
            return [terms.gathered(term, self._matrix(op.args[2]))]
        if name == "scatter_add":
            require(op.args[2].shape == op.args[3].shape == (*first.shape[:-1], 1))
            return [self._put(term, self._matrix(op.args[2]), self._matrix(op.args[3]), adds=True)]
        require(not op.written and term.dtype.is_floating_point)
        if name == "_log_softmax":
            return [terms.log_softmax(term, result.dtype)]
        if name == "_log_softmax_backward_data":
            return [terms.log_softmax_gradient(term, self._matrix(op.args[1]), result.dtype)]
        if name == "logsumexp":
            return [terms.logsumexp(term)]
        if name == "sum" and term.dtype == result.dtype:
            return [terms.row_sums(term)]
        if name == "amax":
            return [terms.reduced(aten.amax.default, term)]
        require(name in _ALONG_A_DIMENSION and "dim" in named)
        named = {key: self._matrix(each) if isinstance(each, Value) else each for key, each in named.items()}
        named.update({"keepdim": True} if "keepdim" in named else {}, dim=1 if isinstance(named["dim"], int) else [1])
        assert op.traits
        args = [named.pop(each) for each in op.traits.arguments[: len(op.args)]]
        width = result.shape[-1] if len(result.shape) == len(first.shape) else 1
        dtypes = [term.dtype, torch.int64] if op.returns_many else [result.dtype]  # values and their indices
        like = [terms.matrix(width, each) for each in dtypes]
        return [*terms.add(op.target, *args, like=like if op.returns_many else like[0], **named)]

    def _labels(self, op: Op) -> Value:
        """Of `matrix[arange(rows), labels]`."""
        matrix, indices = op.args[:2]
        require(len(matrix.shape) == len(indices) == 2 and all(indices))
        counting = self.index.maker(indices[0])
        require(counting and counting.target is aten.arange.default and counting.args == matrix.shape[:1])
        require(indices[1].shape == matrix.shape[:1] and indices[0].dtype == indices[1].dtype == torch.int64)
        return self._column(indices[1])

    def _put(self, matrix: Value, labels: Value, values: Value, adds: bool) -> Value:
        terms, maker = self.terms, self.terms.makers.get(matrix)
        require(labels.dtype == torch.int64 and values.dtype == matrix.dtype and values.device == matrix.device)
        mask = terms.is_class(labels, width_of(matrix))
        terms.checks[mask] = terms.in_range(labels, width_of(matrix))
        found = terms.each(
            aten.where.self, mask, terms.each(aten.add.Tensor, matrix, values) if adds else values, matrix
        )
        if maker and maker.target is aten.full.default and maker.args[1] == 0:
            terms.sums[found] = values
        return found

    def _loss_gradient(self, named: dict[str, Any]) -> Value:
        terms, scores, gradient = self.terms, named["self"], named["grad_output"]
        require(len(scores.shape) == 2)
        labels, wide = self._column(named["target"]), wide_dtype(scores.dtype)
        share = terms.cast(self._term(gradient, scores.shape[:1], has_width=False), wide)
        if named["reduction"] == _MEAN:
            share = terms.each(aten.div.Tensor, share, terms.cast(self._source(named["total_weight"]), wide))
        if named["weight"]:
            weights = self._row_weights(named["target"], named["weight"], named["ignore_index"])
            share = terms.each(aten.mul.Tensor, share, terms.cast(self._column(weights), wide))
        share = terms.cast(terms.each(aten.neg.default, share), scores.dtype)
        share = terms.where(terms.counts(labels, named["ignore_index"]), share)
        found = terms.where(terms.is_class(labels, scores.shape[1]), share)
        terms.sums[found] = share
        return found

    def _row_weights(self, labels: Value, weights: Value, ignored: int) -> Value:
        """The weight of each row's class, and 0 for an ignored row."""
        like, flags = dense(labels.shape, weights.dtype, labels.device), torch.bool
        is_ignored = self._outside(aten.eq.Scalar, labels, ignored, like=like, to=flags)
        classes = self._outside(aten.masked_fill.Scalar, labels, is_ignored, 0, like=labels)
        found = self._outside(aten.index_select.default, weights, 0, classes, like=like)
        return self._outside(aten.masked_fill.Scalar, found, is_ignored, 0, like=like)

    # Ops that reduce over the rows too.

    def _loss(self, op: Op) -> bool:
        """The count comes from the labels alone, so that the gradient need not wait for the loss."""
        scores, target, weights, reduction, ignored = op.args
        require(len(scores.shape) == 2 and target.dtype == torch.int64)
        terms, labels, wide, (loss, count) = self.terms, self._column(target), wide_dtype(scores.dtype), op.results
        losses = terms.each(aten.neg.default, terms.cast(terms.chosen(self._matrix(scores), labels, ignored), wide))
        if weights:
            shares = self._row_weights(target, weights, ignored)
            losses = terms.each(aten.mul.Tensor, losses, terms.cast(self._column(shares), wide))
        else:
            shares = self._outside(aten.ne.Scalar, target, ignored, like=target, to=torch.bool)
        losses, scalar = terms.where(terms.counts(labels, ignored), losses), dense((), wide, scores.device)
        total = self._outside(aten.sum.default, shares, like=scalar, dtype=wide)
        self._finish(count, total if reduction != _NONE else self._outside(aten.zeros_like.default, total, like=total))
        if reduction == _NONE:
            self._define(op, [rows := Rows(terms.cast(losses, scores.dtype), self._cuts)])
            if isinstance(loss, Value):
                self._give(loss, rows.term)
            return True
        found = self._outside(aten.sum.default, self._each_row(losses, target.shape), like=scalar)
        self._finish(loss, self._outside(aten.div.Tensor, found, total, like=scalar) if reduction == _MEAN else found)
        return True

    def _each_row(self, term: Value, shape: Shape) -> Value:
        value = dense(shape, term.dtype, term.device)
        self._give(value, term)
        return value

    def _finish(self, result: Any, value: Value) -> None:
        if isinstance(result, Value):
            if value.shape != result.shape:
                value = view_of(value, result.shape, result.strides, aten.view.default, list(result.shape))
            options = {"dtype": result.dtype}
            self.window.add(Op(aten._to_copy.default, (value,), options, [result], origin=self.terms.origin))

    def _over_rows(self, op: Op) -> bool:
        """A sum or a mean of everything, or the gradient of a bias."""
        assert op.traits
        terms, operand, result = self.terms, op.args[0], op.values[0]
        dimensions, everything = _dimensions(op.traits.bind(op.args, op.kwargs), operand), [*range(len(operand.shape))]
        if dimensions == everything[-1:]:
            return False
        require(operand.dtype.is_floating_point and result.dtype == operand.dtype)
        wide, is_sum = wide_dtype(result.dtype), op.definition.name == "sum"
        term = terms.cast(self._matrix(operand), wide)
        if dimensions == everything:
            rows = terms.reduced(aten.sum.dim_IntList if is_sum else aten.mean.dim, term)
            target, scalar = aten.sum.default if is_sum else aten.mean.default, dense((), wide, result.device)
            self._finish(result, self._outside(target, self._each_row(rows, operand.shape[:-1]), like=scalar))
            return True
        require(is_sum and dimensions == everything[:-1])
        total = dense(operand.shape[-1:], wide, result.device)
        masked = self._masked(term, operand.shape[:-1])
        part = terms.add(aten.sum.dim_IntList, masked, [0], like=dataclasses.replace(total))[0]
        self._give(total, part, is_total=True, combine=ADD_PART)
        self._finish(result, total)
        return True

    def _gradient_product(self, op: Op) -> bool:
        """Of a head's input or of its weight."""
        require(op.origin.phase == Phase.BACKWARD)
        (left, right), result = op.args, op.values[0]
        is_left = left.base in self.rows and self.rows[left.base].is_wide
        gradient, is_transposed = _untransposed(left if is_left else right)
        self._cuts = self._through_views(gradient).cuts
        term, other = self._matrix(gradient), right if is_left else left
        require(other.base not in self.rows and term.dtype != torch.float16)
        if is_left and not is_transposed:
            weight = other.base.twin if other.base.twin in self._weights else other.base
            require(weight in self._weights and weight)
            terms = (
                term,
                self._source(Renamer({other.base: weight}).operand(other) if weight is not other.base else other),
            )
            self._give(result, *terms, combine=ADD_PRODUCT)
            return True
        require(is_left == is_transposed)
        x = other if is_left else transposed(other)
        pair = self._masked(term, gradient.shape[:1]), self._source(x, x.shape, x.shape[1])
        terms = (transposed(pair[0]), pair[1]) if is_left else (transposed(pair[1]), pair[0])
        is_wide_enough = wide_dtype(result.dtype) == result.dtype
        total = result if is_wide_enough else dense(result.shape, wide_dtype(result.dtype), result.device)
        self._give(total, *terms, is_total=True, combine=ADD_PRODUCT)
        if total is not result:
            self._finish(result, total)
        return True


def is_head(op: Op) -> bool:
    """Whether it is a product that widens its rows."""
    if op.target not in PRODUCTS or not op.values:
        return False
    width, classes = op.args[-1].shape
    return is_wide(classes) and isinstance(width, int) and (not isinstance(classes, int) or classes >= 2 * width)


def _reshaped(value: Value) -> Value:
    """The tensor whose elements `value` has, in their order."""
    while value.view and value.view.definition.name in _RESHAPES and value.dtype == value.base.dtype:
        value = value.view.args[0]
    return value


def _untransposed(matrix: Value) -> tuple[Value, bool]:
    is_transposed = False
    while matrix.view and matrix.view.target is aten.t.default:
        matrix, is_transposed = matrix.view.args[0], not is_transposed
    return matrix, is_transposed


def _dimensions(named: dict[str, Any], operand: Value) -> list[int]:
    given = named.get("dim")
    listed = [given] if isinstance(given, int) else given or range(len(operand.shape))
    return sorted(each % max(len(operand.shape), 1) for each in listed)


def _without_ones(shape: Shape) -> Shape:
    while shape[:1] == (1,):
        shape = shape[1:]
    return shape


def _options(like: Value) -> dict[str, Any]:
    return {"dtype": like.dtype, "device": torch.device(like.device)}
