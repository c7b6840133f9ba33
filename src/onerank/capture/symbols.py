"""The symbols of one trace: where the rank stands, the lengths that follow from that, and the numbers that vary."""

import collections
import dataclasses
import enum
import itertools
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn

import torch

from onerank._torch import symbols as symbolic
from onerank.capture.cases import Cases
from onerank.errors import Refusal
from onerank.graph.ir import Formula, Symbol
from onerank.graph.printer import literal
from onerank.program import sources
from onerank.program.program import Condition
from onerank.signature.code import user_line
from onerank.signature.fit import holds
from onerank.signature.position import RankPosition, evaluate, evaluate_columns
from onerank.spmd.shards import Shards, Size

_LONGEST_FORMULA = 20_000  # characters


class ShortShards(enum.Enum):
    """What a trace does about the ranks whose shard has no row, or one."""

    SHARED = "they share its program where they can"
    AS_FIRST = "likewise, and since its own rank is one of them, it is traced as at the start of each mesh"
    APART = "they have programs of their own"


class SymbolTable(Shards):
    """Numbers whose type or source is in `concrete` are plain values, each under a condition."""

    def __init__(
        self,
        position: RankPosition,
        concrete: Collection[Any],
        short_shards: ShortShards,
        retry: Callable[[ShortShards], NoReturn],
    ) -> None:
        self.position, self._concrete, self._short_shards, self._retry = position, concrete, short_shards, retry
        self.env = symbolic.SymbolicEnv(user_line)
        self.sources: dict[str, sources.Source] = {}
        self.values: dict[str, Any] = {}
        self._names: dict[Any, str] = {}
        self._declared: dict[str, Symbol] = {}
        self._parts: dict[str, frozenset[Symbol]] = {}  # the symbols within each name, which may be a formula
        self._counts: collections.Counter[str] = collections.Counter()
        self._made: dict[Any, Any] = {}
        self._formulas: dict[Any, Any] = {}
        self.cases = Cases()
        self.short_lengths: set[str] = set()  # the lengths that are 0 or 1 on some rank that the program may serve
        self._own: dict[str, int] = {}  # this rank's true values, where the trace may have others
        self._conditions: dict[str, str] = {}

    def symbol(self, stem: str, source: sources.RankSource, count: int) -> Size:
        """This rank's value for `source`, known only to lie in `range(count)`."""
        if count == 1:
            return 0
        if source not in self._made:
            name, value = self._name(stem), self.position.value(source)
            if self._short_shards is ShortShards.AS_FIRST and isinstance(source, sources.Coordinate):
                self._own[name], value = value, 0
            self._made[source] = self._new(name, source, value, 0, count - 1)
            self.cases.domains[name] = range(count)
        return self._made[source]

    def pin(self, stem: str, source: sources.RankSource) -> None:
        """Let only ranks with this rank's value for `source` run the program."""
        if source not in self._made:
            self._made[source] = self._fixed(self._name(stem), source, self.position.value(source))

    def pin_device(self, index: int) -> None:
        """Let only ranks that use the GPU with this index run the program."""
        if "device" not in self._made:
            self._made["device"] = self._fixed(self._name("device_index"), sources.DeviceIndex(), index)

    def object(self, stem: str, path: str) -> Formula:
        """An object that the program is handed, such as a stream."""
        if path not in self._made:
            self._made[path] = self.variable(stem)
            self.sources[self._made[path].text] = sources.Object(path)
        return self._made[path]

    def variable(self, stem: str) -> Formula:
        return Formula.of(Symbol(self._name(stem), object))

    def number(self, path: str, value: float, low: int | None = None) -> Any:
        stem = "size" if low else type(value).__name__
        if low and value < low:  # PyTorch treats sizes of 0 and 1 apart
            return self._fixed(self._name(stem), sources.Number(path), value)
        if low:
            self._conditions[f"{stem}{self._counts[stem]} >= {low}"] = ""
        return self._new(self._name(stem), sources.Number(path), value, low)

    def opaque(self, template: str, *operands: Any) -> Any:
        """Python's own arithmetic, such as `{} + {}`, as a symbol of its own. SymPy would round otherwise."""
        formulas = list(map(self.formula, operands))
        texts = (each.text if isinstance(each, Formula) else literal(each) for each in formulas)
        text = template.format(*(each if each.isidentifier() else f"({each})" for each in texts))
        if len(text) > _LONGEST_FORMULA:
            raise Refusal(
                "this arithmetic on a number that varies is too long to keep as a formula. Do it in a tensor."
            )
        if text not in self._made:
            hints = list(map(symbolic.hint_of, operands))
            from_data = None in hints
            names = [f"operand{number}" for number in range(len(operands))]
            value = 0.5 if from_data else evaluate(template.format(*names), dict(zip(names, hints)))
            if not from_data and not (type(value) is float and math.isfinite(value)):
                return evaluate(template.format(*names), dict(zip(names, map(float, operands))))
            self._made[text] = self._stand_for(
                text,
                formulas,
                self.env.new_from_data(float) if from_data else self.env.new(self._name("formula"), value),
            )
        return self._made[text]

    def opaque_test(self, template: str, *operands: Any) -> torch.SymBool:
        """A comparison of floats from data. They may be NaN, which SymPy's logic knows nothing of."""
        formulas = list(map(self.formula, operands))
        text = template.format(*(f"({each.text if isinstance(each, Formula) else literal(each)})" for each in formulas))
        if text not in self._made:
            self._made[text] = self._stand_for(text, formulas, self.env.new_from_data(int)) == 1
        return self._made[text]

    def _stand_for(self, text: str, operands: list[Any], number: Any) -> Any:
        self._names[symbolic.expression(number)] = f"({text})"
        self._parts[f"({text})"] = frozenset().union(*(each.symbols for each in operands if isinstance(each, Formula)))
        return number

    def is_rank(self, number: Any) -> bool:
        """Whether it varies with the rank alone, over more than two values."""
        formula = self._formula(symbolic.expression(number))
        return formula is not None and all(
            len(self.cases.domains.get(name, ())) > 2 and name not in self.cases.derived for name in formula.names
        )

    def is_named(self, number: Any) -> bool:
        return self._formula(symbolic.expression(number)) is not None

    def source_of(self, number: Any) -> sources.Source | None:
        """How a bare symbol was made."""
        return self.sources.get(self._names.get(symbolic.expression(number), ""))

    def sources_within(self, number: Any) -> set[sources.Source]:
        """Of the symbols in a number whose value the trace knows."""
        formula = self.formula(number)
        return {self.sources[name] for name in formula.names} if isinstance(formula, Formula) else set()

    def bind_unbacked(self, number: Any) -> Symbol | None:
        """Name a value that depends on data, unless it has a name already."""
        symbols = [each for each in symbolic.expression(number).free_symbols if each not in self._names]
        if len(symbols) != 1 or not (symbolic.expression(number).is_Symbol or isinstance(number, torch.SymBool)):
            return None
        self._names[symbols[0]] = self._name("real" if isinstance(number, torch.SymFloat) else "data")
        return self._declare(self._names[symbols[0]], float if isinstance(number, torch.SymFloat) else int)

    def like(self, symbol: Symbol) -> Symbol:
        """A new name for a value from data that Python never holds."""
        return self._declare(self._name("real" if symbol.kind is float else "data"), symbol.kind)

    def formula(self, number: Any) -> Any:
        """A `Formula`, or a plain number if no symbol is left in it."""
        if not isinstance(number, symbolic.SYMBOLIC):
            return number
        expr = symbolic.expression(number)
        if not expr.free_symbols:
            return symbolic.PLAIN_TYPES[type(number)](expr)
        found = self._formula(expr, isinstance(number, torch.SymFloat))
        if found is None:
            raise Refusal(
                f"The size {expr} depends on data in a way that cannot be compiled. Keep to fixed shapes here."
            )
        return found

    def parameters(self) -> list[Symbol]:
        """The symbols that a program is called with."""
        kinds = {
            name: object if isinstance(source, sources.Object) else type(self.values[name])
            for name, source in self.sources.items()
        }
        return list(itertools.starmap(self._declare, kinds.items()))

    def upper_bounds(self) -> dict[str, int]:
        found = ((name, self.env.upper_bound(each)) for each, name in self._names.items() if name.startswith("data"))
        return {name: bound for name, bound in found if bound is not None}

    def run_time_checks(self) -> list[Formula]:
        return list(dict.fromkeys(filter(None, map(self._formula, self.env.run_time_checks()))))

    def finish(self) -> tuple[Condition, ...]:
        """What a rank must satisfy to run the program. Tests that exclude no further rank are left out."""
        self._exclude_divisions_by_zero()
        used = {name for formula in self._formulas.values() for name in formula.names}
        found, kept = dict(self._conditions), []  # type: ignore[var-annotated]
        for expr, line in self.env.guards():
            if (test := self._formula(expr)) and self.cases.excludes_any(test, kept):
                found.setdefault(test.text, line)
                kept.append(test)
        used.update(name for test in found for name in compile(test, "", "eval").co_names)
        for name in self.cases.domains.keys() - self.cases.derived.keys() - used:  # read only by PyTorch's logging, say
            del self.sources[name], self.values[name]
        # PyTorch may read the rank early on one rank alone. A formula stays after the symbols that it uses.
        plain = sorted(name for name in self.sources if name not in self.cases.derived)
        self.sources = {name: self.sources[name] for name in (*plain, *self.cases.derived)}
        return tuple(itertools.starmap(Condition, found.items()))

    def exclude(self, lengths: dict[str, int]) -> None:
        """Leave the ranks that have all of these lengths to another program."""
        test = " or ".join(f"{name} != {length}" for name, length in lengths.items())
        self._conditions.setdefault(test, user_line())

    def _exclude_divisions_by_zero(self) -> None:
        """A formula raises where PyTorch's own arithmetic gives infinity, as in the gradient of one row's variance."""
        for formula in self._formulas.values() if self.short_lengths else ():
            short = sorted(formula.names & self.short_lengths)
            for case in (self.cases.distinct(short) or ()) if short else ():
                try:
                    evaluate(formula.text, dict.fromkeys(formula.names, 1) | self.values | case)
                except ZeroDivisionError:
                    self.exclude({name: case[name] for name in short})

    @property
    def shares_short_shards(self) -> bool:
        return bool(self._own)

    def serves_own_rank(self, conditions: Iterable[Condition]) -> bool:
        return not self._own or all(holds(each.test, self.values | self._own) for each in conditions)

    def is_even(self, size: Size, parts: int) -> bool:
        lengths = self._lengths(size)
        return bool(size % parts == 0) if lengths is None else all(each % parts == 0 for each in lengths.values)

    def settle(self, length: Size) -> Size:
        """One fresh symbol for each way that a length varies over the ranks, ranged over its true values.

        As a formula of the coordinate it would draw a guard from every op.
        """
        if (lengths := self._lengths(length)) is None:
            return formula if isinstance(formula := self.formula(length), int) else length
        if lengths not in self._made:
            self._made[lengths] = self._length(lengths.formula, lengths.values)
        return self._made[lengths]

    def _length(self, formula: Formula, lengths: frozenset[int]) -> Size:
        if len(lengths) == 1:
            return min(lengths)
        own = evaluate(formula.text, self.values | self._own)
        name, source = self._name("length"), sources.Derived(formula.text)
        self.cases.derived[name] = formula
        may_share = self._short_shards is not ShortShards.APART and {int, source}.isdisjoint(self._concrete)
        if min(lengths) < 2 and may_share:
            if own < min(2, max(lengths)) and self._short_shards is ShortShards.SHARED:
                self._retry(ShortShards.AS_FIRST)
            self.cases.domains[name], self._own[name] = lengths, own
            self.short_lengths.add(name)
            traced = evaluate(formula.text, self.values)
            length = self._new(name, source, traced if traced >= 2 else max(lengths), min(lengths), max(lengths))
            self.env.allow_as_if_long(length)
            return length
        alike = {each for each in lengths if each >= 2} if own >= 2 else {own}
        if len(alike) == 1:
            return self._fixed(name, source, own)
        if alike != lengths:
            self._conditions[f"{name} >= 2"] = user_line()
        self.cases.domains[name] = alike
        return self._new(name, source, own, min(alike), max(alike))

    def _declare(self, name: str, kind: type) -> Symbol:
        symbol = self._declared.setdefault(name, Symbol(name, kind))
        self._parts[name] = frozenset([symbol])
        return symbol

    def _name(self, stem: str) -> str:
        self._counts[stem] += 1
        return stem if stem == "rank" else f"{stem}{self._counts[stem] - 1}"

    def _new(
        self, name: str, source: sources.Source, value: Any, low: int | None = None, high: int | None = None
    ) -> Any:
        if type(value) in self._concrete or source in self._concrete:
            return self._fixed(name, source, value)
        self.sources[name], self.values[name] = source, value
        number = self.env.new(name, value, low, high)
        self._names[symbolic.expression(number)] = self._declare(name, type(value)).name
        return number

    def _fixed(self, name: str, source: sources.Source, value: Any) -> Any:
        self.sources[name], self.values[name] = source, value
        self._conditions[f"{name} == {value!r}"] = user_line()
        return value

    def _formula(self, expr: Any, is_float: bool = False) -> Formula | None:
        if (expr, is_float) not in self._formulas:
            if not expr.free_symbols <= self._names.keys():
                return None
            used = frozenset().union(*(self._parts[self._names[each]] for each in expr.free_symbols))
            self._formulas[expr, is_float] = Formula(symbolic.as_python(expr, self._names), used, is_float)
        return self._formulas[expr, is_float]

    def _lengths(self, length: Size) -> "_Lengths | None":
        """What it is on each rank, if it is symbolic and follows from where the rank stands."""
        formula = self.formula(length)
        if not isinstance(formula, Formula):
            return None
        if formula not in self._made:
            self._made[formula] = None
            if columns := self.cases.columns(formula.names):
                each = evaluate_columns(formula.text, columns)
                roots = tuple(pair for pair in columns.items() if pair[0] not in self.cases.derived)
                self._made[formula] = self._made.setdefault((roots, each), _Lengths(formula, frozenset(each)))
        return self._made[formula]


@dataclasses.dataclass(frozen=True, eq=False)
class _Lengths:
    """Shared by the formulas that agree on every rank."""

    formula: Formula
    values: frozenset[int]
