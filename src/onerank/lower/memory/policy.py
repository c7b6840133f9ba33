"""Which values to recompute: a list of choices, from the one that frees a byte most cheaply to the dearest.

The forward pass is cut into segments, and each is recomputed only from what it is given. So a backward pass holds one
segment's recomputed values at a time. Within a segment, a minimum cut weighs time against bytes at every price.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from onerank.graph.ir import Graph, Op, Phase, Value
from onerank.graph.storages import bases_of
from onerank.lower import costs
from onerank.lower.memory.recipes import Recipes
from onerank.lower.memory.sizes import Sizes

_MOST_HALVINGS = 5  # of the range of prices, for one segment
_WITHIN_BLOCK = 1.25  # how much dearer an end counts there, so that equal blocks stay equal


@dataclasses.dataclass(frozen=True)
class Choice:
    """It replaces any earlier one of its segment."""

    segment: int
    recomputed: dict[Value, Sequence[Op]]  # each with the ops that make it
    freed: int  # bytes, beyond that earlier one's
    seconds: float  # likewise
    is_last: bool  # its backward pass follows at once, so little is gained


def choices_for(graph: Graph, sizes: Sizes, written: Collection[Value]) -> list[Choice]:
    """In the order in which to take them. Among equals the earliest comes first, since its values are kept longest."""
    recipes, found = Recipes(graph, written), list[Choice]()
    for number, segment in enumerate(_segments(graph, recipes, sizes)):
        made = recipes.within(segment)
        problem, values = _problem(made, recipes, sizes)
        cuts = _cuts(problem)
        is_last = recipes.ends_a_pass(segment)
        for before, cut in itertools.pairwise(cuts):
            chosen = {values[at]: made[values[at]] for step in cut.repeated for at in problem.steps[step].results}
            found.append(Choice(number, chosen, before.kept - cut.kept, (cut.time - before.time) / 1e9, is_last))
    return sorted(found, key=lambda each: (each.is_last, float(f"{each.seconds / each.freed:.2g}"), each.segment))


def recomputed_by(choices: Iterable[Choice]) -> dict[Value, Sequence[Op]]:
    latest = {each.segment: each for each in choices}
    return {value: ops for each in latest.values() for value, ops in each.recomputed.items()}


def _segments(graph: Graph, recipes: Recipes, sizes: Sizes) -> Iterator[range]:
    """Each ends where least would be kept if all were like it: its own values, and what passes between segments."""
    ops, changes = graph.ops, [0] * (len(graph.ops) + 2)
    saved = (sizes.nbytes(*filter(recipes.is_saved, op.values)) * (op.origin.phase == Phase.FORWARD) for op in ops)
    for value, (first, last) in recipes.forward_spans.items():
        changes[first + 1] += sizes.nbytes(value)
        changes[last + 1] -= sizes.nbytes(value)
    passing, before = list(itertools.accumulate(changes)), [0, *itertools.accumulate(saved)]

    def best_end(start: int, limit: int) -> int:
        best, least = limit, math.inf
        for at in range(start + 1, limit + 1):
            if (own := before[at] - before[start]) >= least:
                break
            is_within_block = at < limit and ops[at].origin.block and ops[at].origin.block is ops[at - 1].origin.block
            kept = own and (own + passing[at] * before[-1] / own) * (_WITHIN_BLOCK if is_within_block else 1)
            best, least = (at, kept) if 0 < kept < least else (best, least)
        return best

    start = 0
    for limit in (*(at for at in range(1, len(ops)) if _must_end(ops[at - 1], ops[at])), len(ops)):
        while before[limit] > before[start]:
            yield range(start, start := best_end(start, limit))
        start = limit


def _must_end(last: Op, op: Op) -> bool:
    """FSDP2 gathers a block's weights again only for that block's own backward pass."""
    gathers = op.collective and op.batch and op.batch.is_of_block and op.batch is not last.batch
    return bool(gathers) or op.origin.phase != last.origin.phase


class _Step(NamedTuple):
    """The ops that make some values, with each value by its number."""

    nanoseconds: int
    operands: tuple[int, ...]
    results: tuple[int, ...]


class _Problem(NamedTuple):
    """Equal for equal blocks."""

    steps: tuple[_Step, ...]
    nbytes: tuple[int, ...]  # that it costs to keep each value
    needed: tuple[int, ...]


class _Cut(NamedTuple):
    repeated: frozenset[int]  # steps
    time: int
    kept: int


def _problem(made: dict[Value, Sequence[Op]], recipes: Recipes, sizes: Sizes) -> tuple[_Problem, list[Value]]:
    numbers: dict[Value, int] = collections.defaultdict(lambda: len(numbers))
    results = collections.defaultdict(list)
    for value, ops in made.items():
        results[tuple(ops)].append(value)
    steps = []
    for ops, values in results.items():
        operands = dict.fromkeys(each for op in ops for each in bases_of(op.operands) if each not in values)
        time = 1 + int(1e9 * costs.seconds_to_repeat(ops))
        steps.append(_Step(time, tuple(numbers[each] for each in operands), tuple(numbers[each] for each in values)))
    nbytes = tuple(0 if each not in made and recipes.is_at_hand(each) else sizes.nbytes(each) for each in numbers)
    needed = tuple(at for each, at in numbers.items() if each in made and recipes.is_saved(each))
    return _Problem(tuple(steps), nbytes, needed), list(numbers)


@functools.lru_cache(64)
def _cuts(problem: _Problem) -> list[_Cut]:
    """From the one that repeats nothing to the one that keeps least. Each is the best at some price for a byte."""

    def between(cheap: _Cut, small: _Cut, depth: int) -> list[_Cut]:
        time, nbytes = small.time - cheap.time, cheap.kept - small.kept
        cut = _best_cut(problem, nbytes, time) if depth else small
        if cut.time * nbytes + cut.kept * time >= cheap.time * nbytes + cheap.kept * time:
            return []
        return [*between(cheap, cut, depth - 1), cut, *between(cut, small, depth - 1)]

    cheap = _cut_of(problem, frozenset())
    small = _best_cut(problem, 1, 1 + sum(each.nanoseconds for each in problem.steps)) if cheap.kept else cheap
    return [cheap] if small.kept >= cheap.kept else [cheap, *between(cheap, small, _MOST_HALVINGS), small]


def _best_cut(problem: _Problem, per_nanosecond: int, per_byte: int) -> _Cut:
    """What lies on the sink's side is in the backward pass. An edge without a capacity cannot be cut."""
    import networkx  # takes a while

    flow = networkx.DiGraph()
    flow.add_edges_from((("value", at), "sink") for at in problem.needed)
    makers: dict[int, Any] = {at: number for number, step in enumerate(problem.steps) for at in step.results}
    for at, nbytes in enumerate(problem.nbytes):
        flow.add_edge(makers.get(at, "source"), ("value", at), capacity=nbytes * per_byte)
    for number, step in enumerate(problem.steps):
        flow.add_edge("source", number, capacity=step.nanoseconds * per_nanosecond)
        flow.add_edges_from((("value", at), number) for at in step.operands)
    _, (_, beyond) = networkx.minimum_cut(flow, "source", "sink", flow_func=networkx.flow.boykov_kolmogorov)
    return _cut_of(problem, [each for each in beyond if type(each) is int])


def _cut_of(problem: _Problem, repeated: Collection[int]) -> _Cut:
    steps = [problem.steps[each] for each in repeated]
    used = {*problem.needed, *(at for each in steps for at in each.operands)}
    kept = used.difference(*(each.results for each in steps))
    return _Cut(frozenset(repeated), sum(each.nanoseconds for each in steps), sum(problem.nbytes[at] for at in kept))
