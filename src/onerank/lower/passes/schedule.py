"""Puts computation between the start of each collective and the first use of its result.

The collectives of a group keep their order, so ranks whose programs differ still send the same messages. A start passes
another group's collective only by a rule that the sequence of collectives decides, and only to come sooner.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterable

from onerank.graph.ir import Graph, Op, Phase, needs
from onerank.lower import costs
from onerank.lower.passes.fusible import is_light
from onerank.lower.passes.regions import statements_of
from onerank.ops.basic import AWAIT, CHECK

_MARGIN = 2  # on a collective's estimated time


class _Task:
    """An op, or the ops of one region."""

    def __init__(self, ops: list[Op]) -> None:
        self.ops, self.op = ops, ops[0]
        self.reads: frozenset[Hashable] = frozenset().union(*(op.reads for op in ops))
        self.writes: frozenset[Hashable] = frozenset().union(*(op.writes for op in ops))
        self.collective = self.op.collective
        self.is_of_block = bool(self.collective and self.op.batch and self.op.batch.is_of_block)
        self.gathers_block = bool(self.collective and self.is_of_block and "gather" in self.collective.kind)
        self.before: set[_Task] = set()  # those that it must follow

    @functools.cached_property
    def seconds(self) -> float:
        """That it keeps the device busy."""
        return 0 if self.collective else costs.seconds(self.ops)

    @functools.cached_property
    def seconds_in_flight(self) -> float:
        return costs.seconds_in_flight(self.op)


def schedule_communication(graph: Graph) -> Graph:
    if not any(op.collective for op in graph.ops):
        return graph
    statements = list(map(_Task, statements_of(graph)))
    _link(statements)
    statements = _with_gathers_a_block_ahead(statements)
    memory = _LiveBytes(statements, graph)
    _start_long_gathers_sooner(statements, memory)
    return dataclasses.replace(graph, ops=_Cover(memory).run(statements))


def _link(statements: list[_Task]) -> None:
    writer: dict[Hashable, _Task] = {}
    readers: dict[Hashable, list[_Task]] = collections.defaultdict(list)
    for each in statements:
        # Opaque ops keep their order, as if they wrote to one variable. Nothing passes a barrier, or a check upwards.
        writes = [*each.writes, *["opaque"] * each.op.is_opaque]
        writes += ["barrier"] if each.op.is_barrier else []
        reads = [*each.reads, "barrier", "check"]
        each.before.update(writer[name] for name in (*reads, *writes) if name in writer)
        each.before.update(other for name in writes for other in readers.pop(name, ()))
        for name in reads[:-1]:
            readers[name].append(each)
        writer.update(dict.fromkeys((*writes, *["check"] * (each.op.target is CHECK)), each))


class _LiveBytes:
    """The bytes that are live at each statement, less what collectives hold only until they are awaited."""

    def __init__(self, statements: list[_Task], graph: Graph) -> None:
        last_use = {name: at for at, each in enumerate(statements) for name in each.reads}
        last_use.update((name, len(statements) - 1) for output in graph.outputs for name in needs(output))
        changes = [0] * (len(statements) + 1)
        for at, each in enumerate(statements):
            for value in (value for op in each.ops for value in op.values if last_use.get(value, at) > at):
                changes[at] += costs.typical_bytes(value)
                changes[last_use[value] + 1] -= costs.typical_bytes(value)
        self.live = dict(zip(statements, itertools.accumulate(changes)))
        self.peak, self.used = max(self.live.values()), last_use.keys()

    def room(self, statements: Iterable[_Task]) -> int:
        return self.peak - max(map(self.live.__getitem__, statements), default=0)


def _with_gathers_a_block_ahead(statements: list[_Task]) -> list[_Task]:
    """A gather starts where the one before it was traced. Capture has done so for the backward pass."""
    done: list[_Task] = []
    earliest = 0
    for each in statements:
        done.append(each)
        if each.gathers_block:
            start = earliest if each.op.origin.phase == Phase.FORWARD else len(done) - 1
            for at in range(start, len(done) - 1):
                other = done[at].collective
                if other and each.collective and (other.group == each.collective.group or other.is_point_to_point):
                    start = at + 1
            done[start:] = _with_last_first(done[start:])
        if each.is_of_block:
            earliest = len(done)
    return done


def _with_last_first(statements: list[_Task]) -> list[_Task]:
    """It takes along the casts and padding that it needs, and stops at anything else that it must follow."""
    moved, passed = [statements.pop()], list[_Task]()
    needed = set(moved[0].before)
    while statements and (statements[-1] not in needed or _is_cheap(statements[-1])):
        (moved if statements[-1] in needed else passed).append(each := statements.pop())
        needed |= each.before if each in needed else set()
    return [*statements, *reversed(moved), *reversed(passed)]


def _is_cheap(statement: _Task) -> bool:
    return all(
        op.traits and not op.is_opaque and not op.is_barrier and (op.traits.family == "copy_" or is_light(op))
        for op in statement.ops
    )


def _start_long_gathers_sooner(statements: list[_Task], memory: _LiveBytes) -> None:
    """Right after the collective before it, if one block does not cover it and the step's peak does not rise."""
    after_last = 0
    for at, each in enumerate(statements):
        if each.gathers_block:
            passed, size = statements[after_last:at], costs.typical_bytes(*each.op.values)
            if not _is_covered(statements, at) and size <= memory.room(passed):
                statements[after_last : at + 1] = _with_last_first(statements[after_last : at + 1])
                memory.live.update((other, memory.live[other] + size) for other in passed)
        if each.collective:
            after_last = statements.index(each, after_last) + 1


def _is_covered(statements: list[_Task], start: int) -> bool:
    collective, left = statements[start], statements[start].seconds_in_flight
    for at in range(start + 1, len(statements)):
        if left <= 0 or not collective.writes.isdisjoint(statements[at].reads):
            return left <= 0
        left -= statements[at].seconds
    return True


class _Cover:
    """Goes from one collective to the next, and holds back the work that its start does not need.

    That is work enough to last while it is in flight, and all work on the reduced gradients of a block, which nothing
    needs soon. The former runs where the step would otherwise wait, by an estimated clock.
    """

    def __init__(self, memory: _LiveBytes) -> None:
        self._memory, self._ops, self._clock = memory, list[Op](), 0.0
        self._left: dict[_Task, None] = {}  # to run, in order
        self._held_back: list[_Task] = []
        self._in_flight: dict[_Task, float] = {}  # with the time at which each ends

    def run(self, statements: list[_Task]) -> list[Op]:
        collectives = [each for each in statements if each.collective]
        for earlier, later in itertools.pairwise(collectives):
            later.before.add(earlier)
        self._largest = max(map(self._bytes_held, collectives))
        self._room: dict[_Task, int] = {}
        for stop, run in _runs_after_collectives(statements):
            self._room[stop] = self._memory.room(run)
        for each in statements:
            if each.collective and not self._follows_a_reduction(each):
                self._run_before(each)
                self._start(each)
            else:
                self._left[each] = None
        late = self._on_reduced_gradients()
        self._run_all([each for each in self._left if each not in late], [*late])
        return self._ops

    def _follows_a_reduction(self, collective: _Task) -> bool:
        """As the second reduction of hybrid sharding does. It is held back until the next collective."""
        return collective.is_of_block and not collective.gathers_block and self._uses_a_reduction(collective)

    def _uses_a_reduction(self, statement: _Task) -> bool:
        reductions = (each for each in statement.before if each.is_of_block and not each.gathers_block)
        pending = (each for each in reductions if each in self._in_flight or each in self._left)
        return any(not each.writes.isdisjoint(statement.reads) for each in pending)

    def _on_reduced_gradients(self) -> dict[_Task, None]:
        found: dict[_Task, None] = {}
        for each in self._left:
            if self._uses_a_reduction(each) or not found.keys().isdisjoint(each.before):
                found[each] = None
        return found

    def _run_before(self, collective: _Task) -> None:
        needed, late = set(collective.before), self._on_reduced_gradients()
        wanted = 0 if collective.is_of_block else _MARGIN * collective.seconds_in_flight
        held: dict[_Task, None] = {}
        for each in reversed(self._left):
            if each in needed:
                needed |= each.before
            elif each in late:
                held[each] = None
            elif wanted > 0 and not each.op.is_opaque:
                held[each], wanted = None, wanted - each.seconds
            else:
                needed |= each.before
        now = [each for each in self._left if each not in held]
        self._run_all([each for each in now if each not in late], [each for each in now if each in late])
        self._fill_wait(collective)
        self._held_back = [each for each in reversed(held) if each not in late and each in self._left]

    def _run_all(self, *lists: list[_Task]) -> None:
        for each in itertools.chain(*lists):
            if each in self._left:
                self._fill_wait(each)
                self._start(each) if each.collective else self._run(each)

    def _fill_wait(self, statement: _Task) -> None:
        for each in self._held_back if self._ready_at(statement) > self._clock else ():
            is_free = each in self._left and each is not statement and self._left.keys().isdisjoint(each.before)
            if is_free and self._ready_at(each) <= self._clock < self._ready_at(statement):
                self._run(each)

    def _awaited_by(self, statement: _Task) -> list[_Task]:
        started = (each for each in statement.before if each in self._in_flight)
        return [each for each in started if not statement.collective or not each.writes.isdisjoint(statement.reads)]

    def _ready_at(self, statement: _Task) -> float:
        return max((self._in_flight[each] for each in self._awaited_by(statement)), default=0)

    def _run(self, statement: _Task) -> None:
        self._clock = max(self._clock, self._ready_at(statement)) + statement.seconds
        for each in self._awaited_by(statement):
            del self._in_flight[each]
        self._left.pop(statement, None)
        self._ops += statement.ops

    def _start(self, collective: _Task) -> None:
        """A collective keeps its input alive, so the oldest are awaited where that would take too much memory.

        Those that started since the last computation are left alone, since their inputs were all alive together.
        """
        awaited = self._awaited_by(collective)
        earlier = (each for each, end in self._in_flight.items() if end != self._clock + each.seconds_in_flight)
        holding = [each for each in earlier if each not in awaited and self._bytes_held(each)]
        room = self._room[collective] + self._largest - self._bytes_held(collective)
        room = max(min(room, _MARGIN * self._largest), self._memory.peak // 100)
        while sum(map(self._bytes_held, holding)) > room:
            self._ops.append(
                Op(AWAIT, (*holding[0].op.values,), origin=dataclasses.replace(collective.op.origin, block=None))
            )
            del self._in_flight[holding.pop(0)]
        self._run(collective)
        self._in_flight[collective] = self._clock + collective.seconds_in_flight

    def _bytes_held(self, statement: _Task) -> int:
        """That a wait would free. A send is never awaited early, since it may await our later receive."""
        op, used = statement.op, self._memory.used
        if not op.collective or op.collective.is_point_to_point or not op.values:
            return 0
        unused = costs.typical_bytes(*(each for each in op.values if each not in used))
        return unused + costs.bytes_sent(op) * costs.inputs_held(op)


def _runs_after_collectives(statements: list[_Task]) -> Iterable[tuple[_Task, list[_Task]]]:
    starts = [at for at, each in enumerate(statements) if each.collective]
    return ((statements[at], statements[at : end + 1]) for at, end in itertools.pairwise((*starts, len(statements))))
