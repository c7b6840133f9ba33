"""The values that a trace's rank symbols take together over the job. They are kept as columns, since ranks are many."""

import itertools
import math
from collections.abc import Collection, Iterable
from typing import Any

from onerank.graph.ir import Formula
from onerank.signature.position import Columns, evaluate_columns

_MOST_CASES = 1 << 20


class Cases:
    def __init__(self) -> None:
        self.domains: dict[str, Collection[int]] = {}  # of the symbols whose possible values are known
        self.derived: dict[str, Formula] = {}
        self._columns: dict[frozenset[str], Columns | None] = {}
        self._distinct: dict[frozenset[str], list[dict[str, int]] | None] = {}

    def columns(self, names: Iterable[str]) -> Columns | None:
        """Every combination of these symbols and of those that they follow from, but where another program serves."""
        if (ancestry := self._ancestry(names)) not in self._columns:
            self._columns[ancestry] = self._combine(ancestry)
        return self._columns[ancestry]

    def distinct(self, names: Iterable[str]) -> list[dict[str, int]] | None:
        """The first case for each combination of these symbols."""
        if (key := frozenset(names)) not in self._distinct:
            self._distinct[key] = None
            if columns := self.columns(key):
                rows = list(zip(*(columns[name] for name in key)))
                first = dict(zip(reversed(rows), reversed(range(len(rows)))))
                self._distinct[key] = [{name: each[at] for name, each in columns.items()} for at in first.values()]
        return self._distinct[key]

    def excludes_any(self, test: Formula, earlier: Iterable[Formula]) -> bool:
        """Whether some case may fail `test`, of those that pass the earlier tests."""
        if not (columns := self.columns(test.names)):
            return True
        passed = " and ".join(f"({each.text})" for each in earlier if each.names <= test.names) or "True"
        try:
            return any(
                evaluate_columns(f"{passed} and not ({test.text})", {each: columns[each] for each in test.names})
            )
        except (ArithmeticError, ValueError):
            return True

    def _ancestry(self, names: Iterable[str]) -> frozenset[str]:
        parents = (self._ancestry(self.derived[name].names) for name in names if name in self.derived)
        return frozenset(names).union(*parents)

    def _combine(self, ancestry: frozenset[str]) -> Columns | None:
        roots = sorted(ancestry - self.derived.keys())
        if not ancestry <= self.domains.keys() or math.prod(len(self.domains[each]) for each in roots) > _MOST_CASES:
            return None
        columns: dict[str, Any] = dict(zip(roots, zip(*itertools.product(*(self.domains[each] for each in roots)))))
        for name in filter(ancestry.__contains__, self.derived):
            columns[name] = evaluate_columns(self.derived[name].text, columns)
            if not all(is_served := list(map(self.domains[name].__contains__, columns[name]))):
                columns = {key: tuple(itertools.compress(each, is_served)) for key, each in columns.items()}
        return columns
