"""Tells runs of ops that do the same to other operands, without copying them."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from onerank.graph.ir import Formula, Function, Op, Symbol, Value
from onerank.graph.renamer import Renamer
from onerank.ops.aten import TAKE_FLOATS


@dataclasses.dataclass(frozen=True)
class Site:
    """Where a number stands among the arguments of a run's ops."""

    op: int
    argument: int | str


class Pattern:
    """Runs with equal `tokens` differ only in `tensors`, `symbols` and `numbers`, which they take from outside.

    Symbols among `shared` count by their names, and others by the order in which they are met.
    """

    def __init__(self, ops: Sequence[Op], shared: frozenset[Symbol]) -> None:
        self.tokens: list[Hashable] = []
        self.tensors: list[Value] = []
        self.symbols: list[Symbol] = []
        self.numbers: dict[Site, float] = {}
        self.made: list[Value | Symbol] = []  # but for views
        self.renamed: dict[Symbol, Symbol] = {}
        self._shared, self._places = shared, dict[Value, int]()
        self._written = {each for op in ops for each in op.writes}
        regions: dict[object, int] = {None: 0}
        for at, op in enumerate(ops):
            self.tokens += regions.setdefault(op.region, len(regions)), op.keeps_kernel
            self._op(op, at)

    def _op(self, op: Op, at: int | None = None) -> None:
        self.tokens += op.target, len(op.args), *op.kwargs
        arguments: list[tuple[int | str, Any]] = [*enumerate(op.args), *op.kwargs.items()]
        for key, each in arguments:
            if type(each) in (int, float) and at is not None and _may_vary(op, key, each):
                self.numbers[Site(at, key)] = each
                self.tokens.append(Site)
            else:
                self._add(each)
        self._add((op.seed, op.written))
        for each in op.results:
            if isinstance(each, Value):
                self.made += () if each.view else (each,)
                self._define(each)
            elif isinstance(each, Symbol):
                self.made.append(each)
                self.tokens.append(self._rename(each))
            else:
                self.tokens.append(None)

    def _add(self, thing: Any) -> None:
        if isinstance(thing, Value):
            if thing not in self._places:
                if thing.view and not self._is_taken_outside(thing.view):
                    self._op(thing.view)
                else:
                    self.tensors.append(thing)
                    self._define(thing)
            self.tokens.append(self._places[thing])
        elif isinstance(thing, list | tuple):
            self.tokens.append((type(thing), len(thing)))
            for each in thing:
                self._add(each)
        elif isinstance(thing, dict):
            self._add(list(thing.items()))
        elif isinstance(thing, Formula):
            self.tokens.append(self._formula(thing))
        elif isinstance(thing, Function):
            self.tokens.append(thing.name)
        else:
            self.tokens.append(thing.type if isinstance(thing, torch.device) else repr(thing))

    def _is_taken_outside(self, view: Op) -> bool:
        """As a layer's row of a table is, or its random key."""
        return view.target is torch.ops.aten.select.int and view.reads.isdisjoint(self._written)

    def _define(self, value: Value) -> None:
        self._places[value] = len(self._places)
        sizes: Any = value.shape, value.strides
        if value.symbols:
            sizes = tuple(self._formula(each) if isinstance(each, Formula) else each for each in (*sizes[0], *sizes[1]))
        self.tokens.append((sizes, value.dtype, value.device, value.is_aligned or not value.shape, value.is_negated))

    def _formula(self, formula: Formula) -> Formula:
        for each in sorted(formula.symbols - self.renamed.keys(), key=lambda each: formula.text.index(each.name)):
            self.symbols.append(each)
            self._rename(each)
        if formula.symbols <= self._shared:
            return formula
        return Renamer(symbols={each: Formula.of(self.renamed[each]) for each in formula.symbols}).formula(formula)

    def _rename(self, symbol: Symbol) -> Symbol:
        self.renamed[symbol] = symbol if symbol in self._shared else Symbol(f"local{len(self.renamed)}", symbol.kind)
        return self.renamed[symbol]


def _may_vary(op: Op, argument: int | str, number: float) -> bool:
    """An operator that runs by itself gets the same call either way. A fused kernel can take only some floats."""
    if not op.traits or not op.region:
        return op.traits is not None
    if op.definition.name not in TAKE_FLOATS or not op.traits.name.endswith(("Tensor", "Scalar", "default")):
        return False
    tensors = (each for each in (*op.operands, *op.values) if isinstance(each, Value))
    is_factor = type(argument) is int and argument > 0 and not op.kwargs.get("rounding_mode")
    return is_factor and abs(number) < math.ldexp(1, 53) and all(each.dtype.is_floating_point for each in tensors)
