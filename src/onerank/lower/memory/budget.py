"""Searches for the fewest choices with which a program's estimate meets its budget."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping

from onerank.errors import OverBudgetError
from onerank.graph.ir import Graph
from onerank.lower.memory.allocations import Lowered
from onerank.lower.memory.estimate import Estimate
from onerank.lower.memory.policy import choices_for, recomputed_by
from onerank.lower.memory.sizes import Shapes
from onerank.lower.passes import order
from onerank.lower.passes.recompute import recomputing
from onerank.program.program import BUDGET_LINE, Condition
from onerank.report import exact_size

_LARGEST_NUMBER = 2**40


@dataclasses.dataclass(frozen=True)
class Plan:
    graph: Graph
    lowered: Lowered
    total: int  # bytes
    recomputed: int  # ops


class Budget:
    """`lower` takes a whole graph through the remaining passes."""

    def __init__(self, name: str, nbytes: int, shapes: Shapes, lower: Callable[[Graph], Lowered]) -> None:
        self._name, self.nbytes, self._shapes, self._lower = name, nbytes, shapes, lower

    def plan(self, graph: Graph) -> Plan:
        """Where sizes vary and something must be recomputed, it plans for the next power of two, if that can be met."""
        numbers, lowered = self._shapes.varying, self._lower(graph)
        if (total := self._total(lowered, numbers)) <= self.nbytes:
            return Plan(graph, lowered, total, 0)
        larger = {name: 1 << (int(each) - 1).bit_length() for name, each in numbers.items()}
        if larger != numbers and (at_larger := self._total(lowered, larger)) > total:
            found = self._search(Plan(graph, lowered, at_larger, 0), larger)
            if max(found.total, self._total(found.lowered, numbers)) <= self.nbytes:
                return found
        if (found := self._search(Plan(graph, lowered, total, 0), numbers)).total <= self.nbytes:
            return found
        raise OverBudgetError(
            f"`{self._name}` cannot meet its `memory_budget` of {exact_size(self.nbytes)}. The least that it can meet "
            f"is {exact_size(found.total)}. Raise the budget, or take a smaller batch or more ranks."
        )

    def bounds(self, plan: Plan) -> list[Condition]:
        """The numbers that vary may grow together for as long as the plan meets the budget."""
        if not (numbers := self._shapes.varying):
            return []
        largest = max(1, *map(int, numbers.values()))
        limit = max(_LARGEST_NUMBER, 2 * largest)

        def scaled(top: int) -> dict[str, int]:
            return {name: max(each, each * top // largest) for name, each in numbers.items()}

        def fails(sizes: Mapping[str, int]) -> bool:
            try:
                return self._total(plan.lowered, sizes) > self.nbytes
            except ArithmeticError:
                return True

        high = next((top for top in (largest << n for n in range(1, 40)) if fails(scaled(top))), limit)
        tops = range(max(high // 2, largest), high)
        bounds = scaled(tops[max(bisect.bisect(tops, False, key=lambda top: fails(scaled(top))) - 1, 0)])
        tests = [f"{name if name.isidentifier() else f'({name})'} <= {each}" for name, each in bounds.items()]
        # A rank's part of a tensor may also grow as a number shrinks.
        tests += [f"{name} >= {each}" for name, each in numbers.items() if each > 2 and fails(bounds | {name: 2})]
        return [Condition(test, BUDGET_LINE) for test in tests]

    def _total(self, lowered: Lowered, numbers: Mapping[str, int]) -> int:
        return Estimate(lowered, self._shapes.largest(numbers), self._shapes.trace).most

    def _search(self, plain: Plan, numbers: Mapping[str, int]) -> Plan:
        """The first that meets the budget, or else the smallest. Each try lowers the graph, so it interpolates."""
        choices = choices_for(plain.graph, self._shapes.largest(numbers), self._shapes.trace.written)
        freed = [0, *itertools.accumulate(each.freed for each in choices)]

        @functools.cache
        def taking(count: int) -> Plan:
            makers = recomputed_by(choices[:count])
            lowered = self._lower(graph := order.run_pass(functools.partial(recomputing, makers=makers), plain.graph))
            return Plan(graph, lowered, self._total(lowered, numbers), len(set().union(*makers.values())))

        def meets(count: int) -> bool:
            return taking(count).total <= self.nbytes

        # More is not always less: the last choices may only move the peak.
        ends = sorted({sum(not each.is_last for each in choices), len(choices)} - {0})
        guess = min(bisect.bisect_left(freed, plain.total - self.nbytes), len(choices))
        if (high := next(filter(meets, [*[guess] * (0 < guess < min(ends, default=0)), *ends]), None)) is None:
            return min((plain, *map(taking, ends)), key=lambda each: each.total)
        low, over, interpolates = 0, plain.total, itertools.cycle((True, True, False))
        while high - low > 1:
            share = (over - self.nbytes) / (over - taking(high).total) if next(interpolates) else 0.5
            middle = bisect.bisect_left(freed, freed[low] + share * (freed[high] - freed[low]), low + 1, high - 1)
            if meets(middle):
                high = middle
            else:
                low, over = middle, taking(middle).total
        return taking(high)
