"""The step's tensors as a chunk of rows sees them, and what it gives back."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from onerank.graph.ir import Op, Value
from onerank.lower.passes.losses.formulas import Formulas
from onerank.lower.passes.losses.row_views import Rows, are_alike, cut_alike, seen_through
from onerank.lower.passes.losses.terms import (
    ROWS,
    Cut,
    NoMatch,
    Result,
    Shape,
    Size,
    Source,
    dense,
    expanded,
    has_rows,
    is_wide,
    options_of,
    require,
    view_of,
    width_of,
)
from onerank.lower.passes.losses.window import Index, Window
from onerank.ops.definition import Definition

aten = torch.ops.aten


class Chunk:
    """`adopt` is offered each tensor of the logits' size that the chunk would otherwise read from the step."""

    def __init__(self, index: Index, device: str, adopt: Callable[[Value], None]) -> None:
        self.index, self.window, self._adopt = index, Window(), adopt
        self.terms = Formulas(device, self.window)
        self.rows: dict[Value, Rows] = {}  # of the tensors that it computes, by base
        self.weights: set[Value] = set()  # of the heads
        self.results: list[Result] = []
        self.position = 0  # of the op at hand
        self.cuts: tuple[Cut, ...] = ()  # likewise

    def rows_of(self, value: Value) -> Rows:
        return seen_through(value, self.rows[value.base])

    def computes_wide(self, value: Value) -> bool:
        return value.base in self.rows and self.rows[value.base].is_wide

    def own(self, value: Value, leading: Shape, has_width: bool = True) -> Value | None:
        """Its term, if the chunk computes it, and its rows are the `leading` ones."""
        if value.base in self.rows and _has_all(value, leading, has_width):
            with contextlib.suppress(NoMatch):
                rows, width = self.rows_of(value), width_of(value) if has_width else 1
                if rows.dim == -1 and cut_alike(rows.cuts, self.cuts) and are_alike([width_of(rows.term)], [width]):
                    return rows.term
        return None

    def term(self, value: Value, leading: Shape, has_width: bool = True) -> Value:
        """An operand that broadcasts to `leading`, and then to its own last dimension if it `has_width`."""
        width = width_of(value) if has_width else 1
        if is_wide(width) and value.base not in self.rows and _has_all(value, leading, has_width):
            self._adopt(value)
        if term := self.own(value, leading, has_width):
            return term
        require(not self.computes_wide(value))
        if not _without_ones(value.shape[:-1] if has_width else value.shape):  # all rows share it
            term = self.source(value)
            while len(term.shape) > 2:
                term = view_of(term, term.shape[1:], term.strides[1:], aten.select.int, 0, 0)
            return term
        if width != 1 and value.strides[-1] == 0:
            first = view_of(value, (*value.shape[:-1], 1), value.strides, aten.slice.Tensor, -1, 0, 1)
            return expanded(self.source(first, (*leading, 1)), width)
        return self.source(value, (*leading, width) if has_width else leading, width)

    def matrix(self, value: Value) -> Value:
        """An operand that has all the rows."""
        require(len(value.shape) > 1)
        require(has_rows(term := self.term(value, value.shape[:-1])))
        return term

    def column(self, value: Value) -> Value:
        """An operand that has one number for each row."""
        require((term := self.term(value, value.shape, has_width=False)).shape == (ROWS, 1))
        return term

    def source(self, value: Value, shape: Shape | None = None, width: Size = 1) -> Value:
        require(not value.is_negated and (shape is None or value.device == self.terms.device))
        version = len(self.window.writes[value.storage]), self.position > self.index.suspended_at
        return self.terms.source(Source(value, self.position, shape, self.cuts if shape else ()), width, version)

    def cut_to(self, part: Shape, whole: Shape) -> None:
        """An index may have fewer rows than what it looks up in, as far as a trace with sizes that vary can tell."""
        for dim, size in enumerate(part):
            self.cuts += (((*part[:dim], *whole[dim:]), dim, 0, size),) * (size != whole[dim])

    def masked(self, term: Value, leading: Shape) -> Value:
        """With zeros in the rows that the cuts leave out."""
        return self.terms.where(self.source(self.flag(True), leading), term) if self.cuts else term

    def flag(self, holds: Any) -> Value:
        like = dense((), torch.bool, self.terms.device)
        return self.outside(aten.full.default, [], holds, like=like, **options_of(like))

    def outside(self, target: Any, *args: Any, like: Value, to: torch.dtype | None = None, **kwargs: Any) -> Value:
        """Add an op to the step."""
        result = dense(like.shape, to or like.dtype, like.device)
        self.window.add(Op(target, args, kwargs, [result], origin=self.terms.origin), self.position)
        return result

    def give(self, value: Value, *terms: Value, is_total: bool = False, combine: Definition | None = None) -> Value:
        """Have a loop make a tensor for the step."""
        level = max(self.terms.level(*terms), self.window.level_of(value, self.cuts))
        self.results.append(Result(value, terms, level, None if is_total else self.cuts, self.terms.origin, combine))
        self.window.made[value] = level + 1
        return value


def _has_all(value: Value, leading: Shape, has_width: bool) -> bool:
    own = value.shape[:-1] if has_width else value.shape
    return bool(own) and are_alike(_without_ones(own), _without_ones(leading))


def _without_ones(shape: Shape) -> Shape:
    while shape[:1] == (1,):
        shape = shape[1:]
    return shape
