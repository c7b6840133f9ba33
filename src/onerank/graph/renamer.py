"""The one way to copy ops."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

from onerank.graph.ir import Formula, Op, Size, Symbol, Value, map_leaves
from onerank.graph.printer import literal
from onerank.signature.position import evaluate

_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*")


class Renamer:
    """Its copies use what `values` and `symbols` give in the place of their keys, and make new results.

    A view of a renamed tensor is taken again. All else stays as it is, unless a subclass says otherwise.
    """

    def __init__(
        self,
        values: Mapping[Value, Value] | None = None,
        symbols: Mapping[Symbol, Any] | None = None,
        new_symbol: Callable[[Symbol], Symbol] | None = None,
    ) -> None:
        self.values, self.symbols, self._new_symbol = dict(values or {}), dict(symbols or {}), new_symbol

    def copy(self, op: Op) -> Op:
        copy = self.with_operands(op)
        copy.results = [self._symbol(each) if isinstance(each, Symbol) else each for each in op.results]
        symbols = [self._symbol(each.symbol) for each in op.sizes]
        copy.results = [self.result(each) if isinstance(each, Value) else each for each in copy.results]
        copy.sizes = tuple(Size(new, self.values[old.value], old.accessor) for new, old in zip(symbols, op.sizes))
        for old, new in zip(op.values, copy.values):
            new.view = copy if old.view else None
        return copy

    def with_operands(self, op: Op) -> Op:
        """A copy that makes the same results."""
        args, kwargs, written, seed = map_leaves(self.operand, (op.args, op.kwargs, op.written, op.seed))
        return dataclasses.replace(op, args=args, kwargs=kwargs, written=written, seed=seed, results=list(op.results))

    def operand(self, thing: Any) -> Any:
        if isinstance(thing, Formula):
            return self.formula(thing)
        if not isinstance(thing, Value):
            return thing
        if thing not in self.values:
            if not (thing.view and self.is_renamed(thing.view.args[0])):
                return self.other(thing)
            self.copy(thing.view)
        return self.values[thing]

    def is_renamed(self, value: Value) -> bool:
        return value in self.values or bool(value.view and self.is_renamed(value.view.args[0]))

    def other(self, value: Value) -> Value:
        return value

    def result(self, value: Value) -> Value:
        shape, strides = (
            map_leaves(self.operand, (value.shape, value.strides)) if value.symbols else (value.shape, value.strides)
        )
        self.values[value] = Value(
            shape, strides, value.dtype, value.device, is_aligned=value.is_aligned, is_negated=value.is_negated
        )
        return self.values[value]

    def formula(self, formula: Formula) -> Any:
        """A plain number, if no symbol is left."""
        if self.symbols.keys().isdisjoint(formula.symbols):
            return formula
        new = {each.name: self.symbols.get(each, Formula.of(each)) for each in formula.symbols}
        if formula.text in new:
            return new[formula.text]
        texts = {name: each.text if isinstance(each, Formula) else literal(each) for name, each in new.items()}
        texts = {name: each if each.isidentifier() else f"({each})" for name, each in texts.items()}
        text = _NAME.sub(lambda found: texts.get(found[0], found[0]), formula.text)
        left = frozenset().union(*(each.symbols for each in new.values() if isinstance(each, Formula)))
        return Formula(text, left, formula.is_float) if left else evaluate(text, {})

    def _symbol(self, symbol: Symbol) -> Symbol:
        new = self._new_symbol(symbol) if self._new_symbol else symbol
        self.symbols[symbol] = Formula.of(new)
        return new
