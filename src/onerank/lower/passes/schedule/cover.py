"""Holds work back until a collective has started, and awaits collectives where memory calls for it."""

import dataclasses
import itertools

from onerank.graph.ir import Op, Phase
from onerank.lower import costs
from onerank.lower.passes.schedule.tasks import LiveBytes, Task
from onerank.ops.basic import AWAIT

_MARGIN = 2  # on a collective's estimated time


class Cover:
    """Goes from one collective to the next, and holds back the work that its start does not need.

    That is work enough to last while it is in flight, and all work on the reduced gradients of a block, which nothing
    needs soon. The former runs where the step would otherwise wait, by an estimated clock.
    """

    def __init__(self, tasks: list[Task], memory: LiveBytes) -> None:
        self._tasks, self._memory, self._ops, self._clock = tasks, memory, list[Op](), 0.0
        self._left: dict[Task, None] = {}  # to run, in order
        self._held_back: list[Task] = []
        self._in_flight: dict[Task, float] = {}  # with the time at which each ends
        self._room = {run[0]: memory.room(run) for run in _from_each_collective_to_the_next(tasks)}
        self._largest = max(map(self._bytes_held, self._room))

    def run(self) -> list[Op]:
        _keep_order_of_communication(self._tasks)
        for each in self._tasks:
            if each.collective and not self._follows_a_reduction(each):
                self._run_before(each)
                self._start(each)
            else:
                self._left[each] = None
        late = self._on_reduced_gradients()
        self._run_all([each for each in self._left if each not in late], [*late])
        return self._ops

    def _follows_a_reduction(self, collective: Task) -> bool:
        """As the second reduction of hybrid sharding does. It is held back until the next collective."""
        return collective.is_of_block and not collective.gathers_block and self._uses_a_reduction(collective)

    def _uses_a_reduction(self, task: Task) -> bool:
        reductions = (each for each in task.before if each.is_of_block and not each.gathers_block)
        pending = (each for each in reductions if each in self._in_flight or each in self._left)
        return any(not each.writes.isdisjoint(task.reads) for each in pending)

    def _on_reduced_gradients(self) -> dict[Task, None]:
        found: dict[Task, None] = {}
        for each in self._left:
            if self._uses_a_reduction(each) or not found.keys().isdisjoint(each.before):
                found[each] = None
        return found

    def _run_before(self, collective: Task) -> None:
        needed, late = set(collective.before), self._on_reduced_gradients()
        wanted = 0 if collective.is_of_block else _MARGIN * collective.seconds_in_flight
        held: dict[Task, None] = {}
        for each in reversed(self._left):
            if each in needed:
                needed |= each.before
            elif each in late and not each.op.is_opaque:
                held[each] = None
            elif wanted > 0 and not each.op.is_opaque:
                held[each], wanted = None, wanted - each.seconds
            else:
                needed |= each.before
        now = [each for each in self._left if each not in held]
        self._run_all([each for each in now if each not in late], [each for each in now if each in late])
        self._fill_wait(collective)
        self._held_back = [each for each in reversed(held) if each not in late and each in self._left]

    def _run_all(self, *lists: list[Task]) -> None:
        for each in itertools.chain(*lists):
            if each in self._left:
                self._fill_wait(each)
                self._start(each) if each.collective else self._run(each)

    def _fill_wait(self, task: Task) -> None:
        for each in self._held_back if self._ready_at(task) > self._clock else ():
            is_free = each in self._left and each is not task and self._left.keys().isdisjoint(each.before)
            if is_free and self._ready_at(each) <= self._clock < self._ready_at(task):
                self._run(each)

    def _awaited_by(self, task: Task) -> list[Task]:
        started = (each for each in task.before if each in self._in_flight)
        return [each for each in started if not task.collective or not each.writes.isdisjoint(task.reads)]

    def _ready_at(self, task: Task) -> float:
        return max((self._in_flight[each] for each in self._awaited_by(task)), default=0)

    def _run(self, task: Task) -> None:
        self._clock = max(self._clock, self._ready_at(task)) + task.seconds
        for each in self._awaited_by(task):
            del self._in_flight[each]
        self._left.pop(task, None)
        self._ops += task.ops

    def _start(self, collective: Task) -> None:
        """A collective keeps its input alive, so the oldest are awaited where that would take too much memory.

        Those that started since the last computation are left alone, since their inputs were all alive together.
        """
        awaited = self._awaited_by(collective)
        earlier = (each for each, end in self._in_flight.items() if end != self._clock + each.seconds_in_flight)
        holding = [each for each in earlier if each not in awaited and self._bytes_held(each)]
        room = self._room[collective] + self._largest - self._bytes_held(collective)
        room = max(min(room, _MARGIN * self._largest), self._memory.peak // 100)
        while sum(map(self._bytes_held, holding)) > room:
            origin = dataclasses.replace(collective.op.origin, block=None)
            self._ops.append(Op(AWAIT, (*holding[0].op.values,), origin=origin))
            del self._in_flight[holding.pop(0)]
        self._run(collective)
        self._in_flight[collective] = self._clock + collective.seconds_in_flight

    def _bytes_held(self, task: Task) -> int:
        """That a wait would free. A send is never awaited early, since it may await our later receive."""
        op, used = task.op, self._memory.used
        if not op.collective or op.collective.is_point_to_point or not op.values:
            return 0
        if task.gathers_block and op.origin.phase == Phase.FORWARD:  # a peer may not have started it so early
            return 0
        unused = costs.typical_bytes(*(each for each in op.values if each not in used))
        return unused + costs.bytes_sent(op) * costs.inputs_held(op)


def _keep_order_of_communication(tasks: list[Task]) -> None:
    """Whatever may wait for a peer follows the start of each collective before it, which that peer may need first."""
    last: list[Task] = []
    for each in tasks:
        awaits_a_message = any(other.collective and other.collective.is_point_to_point for other in each.before)
        if each.collective or awaits_a_message or each.op.runs_a_custom_op:
            each.before.update(last)
        last = [each] if each.collective else last


def _from_each_collective_to_the_next(tasks: list[Task]) -> list[list[Task]]:
    starts = [at for at, each in enumerate(tasks) if each.collective]
    return [tasks[at : end + 1] for at, end in itertools.pairwise((*starts, len(tasks)))]
