"""The sizes for which memory is estimated: those of the rank that needs most."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from onerank.capture.session import Trace
from onerank.graph.ir import Formula, Value
from onerank.program.sources import Derived, Number
from onerank.signature.fit import holds
from onerank.signature.position import FORMULA_NAMES, evaluate


class Sizes:
    """A size that depends on data counts as 1, unless it is among the symbols."""

    def __init__(self, symbols: Mapping[str, Any]) -> None:
        self.symbols = symbols
        self._names = collections.ChainMap(dict(symbols), FORMULA_NAMES, collections.defaultdict(lambda: 1))

    def number(self, size: Any) -> Any:
        return evaluate(size.text, self._names) if isinstance(size, Formula) else size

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
        found = {name for size in _formulas(self.values) for name in size.names}
        for name, source in reversed(self.trace.symbols.items()):
            if name in found and isinstance(source, Derived):
                found.update(compile(source.formula, "", "eval").co_names)
        return found - FORMULA_NAMES.keys()

    @property
    def varying(self) -> dict[str, int]:
        """The numbers that differ from call to call, as they are in this one."""
        fixed = {name for each in self.trace.conditions for name in re.findall(r"^(\w+) == \d+$", each.test)}
        found = (name for name in sorted(self.names - fixed) if isinstance(self.trace.symbols.get(name), Number))
        return {name: self.trace.values[name] for name in found}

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

        def sizes_for(case: Mapping[str, int]) -> Sizes:
            symbols = {**trace.upper_bounds, **trace.values, **numbers, **case}
            for name, source in trace.symbols.items():
                if isinstance(source, Derived) and name not in case:
                    symbols[name] = evaluate(source.formula, symbols)
            return Sizes(symbols)

        def total(sizes: Sizes) -> int:
            return sum(count * width * math.prod(map(sizes.number, shape)) for (shape, width), count in kinds.items())

        def is_served(case: Mapping[str, int]) -> bool:
            tests = (each.test for each in trace.conditions)
            return all(holds(test, case) for test in tests if case.keys() >= {*compile(test, "", "eval").co_names})

        cases = trace.cases.distinct(sorted(self.names & trace.cases.domains.keys())) or ()
        return max(map(sizes_for, ({}, *filter(is_served, cases))), key=total)


def _formulas(values: Iterable[Value]) -> set[Formula]:
    return {size for each in values for size in each.shape if isinstance(size, Formula)}
