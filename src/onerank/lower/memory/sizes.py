"""The sizes for which memory is estimated: those of the rank that needs most."""

import ast
import collections
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from onerank.capture.session import Trace
from onerank.graph.ir import Formula, Value
from onerank.program.sources import Derived, Number
from onerank.signature.fit import holds
from onerank.signature.position import FORMULA_NAMES, evaluate

_MOST_CORNERS = 64


class Sizes:
    """A size that depends on data counts as 1, unless it is among the symbols. A whole formula may be among them."""

    def __init__(self, symbols: Mapping[str, Any]) -> None:
        self.symbols = symbols
        self._names = collections.ChainMap(dict(symbols), FORMULA_NAMES, collections.defaultdict(lambda: 1))

    def number(self, size: Any) -> Any:
        if not isinstance(size, Formula):
            return size
        try:
            return self.symbols[size.text] if size.text in self.symbols else evaluate(size.text, self._names)
        except (ArithmeticError, ValueError):  # for numbers that no call has
            return 1

    def elements(self, value: Value) -> int:
        return max(math.prod(map(self.number, value.shape)), 0)

    def nbytes(self, *values: Value) -> int:
        return sum(self.elements(each) * each.dtype.itemsize for each in values)

    def is_contiguous(self, value: Value) -> bool:
        shape, strides = (tuple(map(self.number, each)) for each in (value.shape, value.strides))
        return Value(shape, strides, value.dtype, value.device).is_contiguous


@dataclasses.dataclass(frozen=True)
class Shapes:
    """What the shapes of a trace's tensors depend on."""

    trace: Trace
    values: list[Value]  # those whose shapes vary

    @staticmethod
    def of(trace: Trace) -> "Shapes":
        tensors = (
            *trace.graph.inputs.values(),
            *trace.earlier.values(),
            *(v for op in trace.graph.ops for v in op.values),
        )
        return Shapes(trace, [each for each in tensors if isinstance(each, Value) and each.nbytes is None])

    @property
    def names(self) -> set[str]:
        return self._names_in(_formulas(self.values))

    @functools.cached_property
    def _irregular(self) -> set[Formula]:
        """The sizes that may grow as a number shrinks, such as those of `x[start:]` and `x[-count:]`."""
        negative = {name for name, each in self.trace.values.items() if isinstance(each, int | float) and each < 0}
        return {each for each in _formulas(self.values) if each.names & negative or not _only_grows(each.text)}

    def _names_in(self, sizes: Iterable[Formula]) -> set[str]:
        found = {name for size in sizes for name in size.names}
        for name, source in reversed(self.trace.symbols.items()):
            if name in found and isinstance(source, Derived):
                found.update(compile(source.formula, "", "eval").co_names)
        return found - FORMULA_NAMES.keys()

    @property
    def varying(self) -> dict[str, int]:
        """The numbers that differ from call to call, as they are in this one. Each irregular size is one of its own."""
        numbers = {name for name, source in self.trace.symbols.items() if isinstance(source, Number)}
        whole = {each for each in self._irregular if each.names <= numbers}
        fixed = {name for each in self.trace.conditions for name in re.findall(r"^(\w+) == \d+$", each.test)}
        found = {*self._names_in(_formulas(self.values) - whole) & numbers - fixed}
        found.update(each.text for each in whole if each.names - fixed)
        return {text: evaluate(text, self.trace.values) for text in sorted(found)}

    @property
    def unbounded_at(self) -> str | None:
        """The first line that makes a tensor of a size that only the data knows."""
        unknown = self.names - self.trace.values.keys() - self.trace.upper_bounds.keys()
        ops = (
            op for op in self.trace.graph.ops if unknown and any(each.names & unknown for each in _formulas(op.values))
        )
        return next((op.origin.line or "the step" for op in ops if not any(each.view for each in op.values)), None)

    def largest(self, numbers: Mapping[str, int]) -> Sizes:
        """With these in the place of the call's own numbers."""
        trace, kinds = self.trace, collections.Counter((each.shape, each.dtype.itemsize) for each in self.values)
        of_data = [each for each in self._irregular if each.names & trace.upper_bounds.keys()]

        def sizes_for(case: Mapping[str, int]) -> Sizes:
            symbols = {**trace.upper_bounds, **trace.values, **numbers, **case}
            for name, source in trace.symbols.items():
                if isinstance(source, Derived) and name not in case:
                    symbols[name] = evaluate(source.formula, symbols)
            return Sizes(symbols | {each.text: self._most(each, symbols) for each in of_data})

        def total(sizes: Sizes) -> int:
            return sum(count * width * math.prod(map(sizes.number, shape)) for (shape, width), count in kinds.items())

        def is_served(case: Mapping[str, int]) -> bool:
            tests = (each.test for each in trace.conditions)
            return all(holds(test, case) for test in tests if case.keys() >= {*compile(test, "", "eval").co_names})

        cases = trace.cases.distinct(sorted(self.names & trace.cases.domains.keys())) or ()
        return max(map(sizes_for, ({}, *filter(is_served, cases))), key=total)

    def _most(self, size: Formula, symbols: Mapping[str, Any]) -> int:
        """The rest of a tensor, say, is largest where the data picks nothing."""
        ends = ([(name, 0), (name, symbols[name])] for name in sorted(size.names & self.trace.upper_bounds.keys()))
        corners = ((), *itertools.islice(itertools.product(*ends), _MOST_CORNERS))
        return max(Sizes({**symbols, **dict(each)}).number(size) for each in corners)


def _only_grows(formula: str) -> bool:
    """As any of its symbols does, if none is negative."""

    def grows(node: ast.expr) -> bool:
        match node:
            case ast.Name() | ast.Constant():
                return True
            case ast.BinOp(left, ast.Add(), right) if _is_constant(left) or _is_constant(right):
                return all(_is_constant(each) or grows(each) for each in (left, right))
            case ast.BinOp(left, ast.Add() | ast.Mult(), right):
                return grows(left) and grows(right)
            case ast.BinOp(left, ast.Sub() | ast.FloorDiv() | ast.Pow(), ast.Constant()):
                return grows(left)
            case ast.Call(ast.Name("max" | "min"), arguments):
                return all(map(grows, arguments))
        return False

    return grows(ast.parse(formula, mode="eval").body)


def _is_constant(node: ast.expr) -> bool:
    return not any(isinstance(each, ast.Name) for each in ast.walk(node))


def _formulas(values: Iterable[Value]) -> set[Formula]:
    return {size for each in values for size in each.shape if isinstance(size, Formula)}
