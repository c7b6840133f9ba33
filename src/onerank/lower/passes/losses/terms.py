"""The ops of one chunk of rows. Each tensor that differs by row is a matrix here, whatever its shape in the step.

A term's *level* is the number of loops over the chunks that must end before it can be computed.
"""

import dataclasses
from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Any

import torch

from onerank.graph.ir import Formula, Op, Origin, Symbol, Value, map_leaves
from onerank.graph.storages import dense
from onerank.lower.passes.losses.window import Window
from onerank.ops.definition import Definition

aten = torch.ops.aten
Size = int | Formula
Shape = tuple[Size, ...]
Cut = tuple[Shape, int, Any, Any]  # a slice of the rows: their shape, a dimension, a start and an end

CHUNK_ROWS = Symbol("chunk_rows")
ROWS = Formula.of(CHUNK_ROWS)
_MOST_NUMBERS = 64  # a row, that count as a few


class NoMatch(Exception):
    """The step does something with its logits that cannot be done a row at a time."""


def require(condition: Any) -> None:
    if not condition:
        raise NoMatch


@dataclasses.dataclass(frozen=True)
class Source:
    """A tensor of the step that a chunk reads: whole, or else its own rows of it, once broadcast to `shape`."""

    value: Value
    position: float  # of the op that read it
    shape: Shape | None = None
    cuts: tuple[Cut, ...] = ()


@dataclasses.dataclass(frozen=True)
class Result:
    """What a loop gives the step: `terms[0]`, or what `combine` makes of the terms."""

    value: Value
    terms: tuple[Value, ...]
    level: int
    cuts: tuple[Cut, ...] | None  # None for a total over all rows
    origin: Origin
    combine: Definition | None = None


class Terms:
    def __init__(self, device: str, window: Window) -> None:
        self.device, self.origin, self._window = device, Origin(), window
        self.ops: list[Op] = []
        self.sources: dict[Value, Source] = {}
        self.levels: dict[Value, int] = {}
        self.makers: dict[Value, Op] = {}  # of the terms that one op makes
        self.reductions: list[Value] = []  # few numbers a row, from many
        self._known: dict[Hashable, list[Value]] = {}

    def level(self, *things: Value | Formula) -> int:
        own = (self.levels[each.base] for each in things if isinstance(each, Value))
        return max(self._window.floor, self._window.level_of(things), *own)

    def source(self, source: Source, width: Size, version: Hashable) -> Value:
        value = source.value
        if (key := (value, source.shape, source.cuts, width, version)) not in self._known:
            if source.shape is None:
                term = Value(value.shape, value.strides, value.dtype, value.device, is_aligned=value.is_aligned)
            else:
                term = self.matrix(width, value.dtype)
                term.is_aligned = value.is_aligned and is_wide(width)
            self._known[key], self.sources[term] = [term], source
            self.levels[term] = self._window.level_of(value, source.shape, source.cuts)
        return self._known[key][0]

    def add(self, target: Any, *args: Any, like: Value | Sequence[Value], **kwargs: Any) -> list[Value]:
        """The results of an op, which are those of an equal one if there is one."""
        key = target, repr(map_leaves(lambda each: id(each) if isinstance(each, Value) else [each], (args, kwargs)))
        if key not in self._known:
            results: list[Any] = [like] if isinstance(like, Value) else list(like)
            op = Op(target, args, kwargs, results, not isinstance(like, Value), origin=self.origin)
            self.ops.append(op)
            self._known[key] = results
            self.makers.update(dict.fromkeys(results, op))
            self.levels.update(dict.fromkeys(results, self.level(*op.operands)))
            if any(map(has_wide_rows, op.tensor_operands)):
                self.reductions += [each for each in results if each.shape[:-1] == (ROWS,) and not has_wide_rows(each)]
        return self._known[key]

    def matrix(self, width: Size, dtype: torch.dtype) -> Value:
        return dense((ROWS, width), dtype, self.device)

    def each(self, target: Any, *args: Any, dtype: torch.dtype | None = None) -> Value:
        """An elementwise op. By default its dtype is that of its last operand."""
        tensors = [each for each in args if isinstance(each, Value)]
        width = next((width_of(each) for each in tensors if width_of(each) != 1), 1)
        shape = (ROWS, width) if any(map(has_rows, tensors)) else max((each.shape for each in tensors), key=len)
        return self.add(target, *args, like=dense(shape, dtype or tensors[-1].dtype, self.device))[0]

    def cast(self, term: Value, dtype: torch.dtype) -> Value:
        if term.dtype == dtype:
            return term
        return self.add(aten._to_copy.default, term, like=dense(term.shape, dtype, self.device), dtype=dtype)[0]

    def reduced(self, target: Any, term: Value) -> Value:
        return self.add(target, term, [1], True, like=self.matrix(1, term.dtype))[0]

    def full(self, number: Any, dtype: torch.dtype, width: Size = 1) -> Value:
        like = self.matrix(width, dtype)
        return self.add(aten.full.default, [ROWS, width], number, like=like, **options_of(like))[0]

    def where(self, mask: Value, term: Value) -> Value:
        """Zero elsewhere, even in the place of a NaN."""
        return self.each(aten.where.self, mask, term, self.full(0, term.dtype))

    def changed(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
        """What an op that writes to its first argument leaves there."""
        copy = dense(args[0].shape, args[0].dtype, self.device)
        self.levels[copy] = self.level(*Op(target, args, kwargs).operands)
        write = Op(target, (copy, *args[1:]), kwargs, [None], written=(copy,), origin=self.origin)
        self.ops += Op(aten.clone.default, args[:1], results=[copy], origin=self.origin), write
        return copy

    def needed_for(self, terms: Iterable[Value], given: Container[Hashable] = ()) -> tuple[list[Op], set[Hashable]]:
        """The ops that compute the terms from those that are `given`, and all that they read and make."""
        ops: list[Op] = []
        needed: set[Hashable] = {each.base for each in terms}
        for op in reversed(self.ops):
            if any(each in needed and each not in given for each in op.writes):
                ops.append(op)
                needed |= op.reads
        return ops[::-1], needed


def is_wide(width: Size) -> bool:
    return isinstance(width, Formula) or width > _MOST_NUMBERS


def has_rows(term: Value) -> bool:
    return term.shape[:1] == (ROWS,)


def has_wide_rows(term: Value) -> bool:
    return has_rows(term) and is_wide(width_of(term))


def width_of(value: Value) -> Size:
    return 1 if value.shape in ((), (ROWS,)) else value.shape[-1]


def options_of(like: Value) -> dict[str, Any]:
    return {"dtype": like.dtype, "device": torch.device(like.device)}


def view_of(source: Value, shape: Shape, strides: Shape, target: Any, *args: Any) -> Value:
    view = Value(shape, strides, source.dtype, source.device, is_aligned=source.is_aligned)
    view.view = Op(target, (source, *args), results=[view])
    return view


def expanded(term: Value, width: Size) -> Value:
    """Of a column, or of one number."""
    strides = term.strides[0] if has_rows(term) else 0, 0
    return view_of(term, (ROWS, width), strides, aten.expand.default, [ROWS, width])


def transposed(matrix: Value) -> Value:
    return view_of(matrix, matrix.shape[::-1], matrix.strides[::-1], aten.t.default)
