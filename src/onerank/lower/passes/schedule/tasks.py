"""What the scheduler moves, what each such task must follow, and the memory that is live at it."""

import collections
import functools
import itertools
from collections.abc import Hashable, Iterable

from onerank.graph.ir import Graph, Op, needs
from onerank.lower import costs
from onerank.ops.basic import CHECK


class Task:
    """An op, or the ops of one region."""

    def __init__(self, ops: list[Op]) -> None:
        self.ops, self.op = ops, ops[0]
        self.reads: frozenset[Hashable] = frozenset().union(*(op.reads for op in ops))
        self.writes: frozenset[Hashable] = frozenset().union(*(op.writes for op in ops))
        self.collective = self.op.collective
        self.is_of_block = bool(self.collective and self.op.batch and self.op.batch.is_of_block)
        self.gathers_block = bool(self.collective and self.is_of_block and "gather" in self.collective.kind)
        self.prepares_a_gather = bool(self.collective and self.op.batch and self.op.batch.prepares_a_gather)
        self.before: set[Task] = set()  # those that it must follow

    @functools.cached_property
    def seconds(self) -> float:
        """That it keeps the device busy."""
        return 0 if self.collective else costs.seconds(self.ops)

    @functools.cached_property
    def seconds_in_flight(self) -> float:
        return costs.seconds_in_flight(self.op)


def link(tasks: list[Task], failing: set[Op]) -> None:
    """Every collective follows the `failing` ops."""
    first = [each for each in tasks if not failing.isdisjoint(each.ops)]
    writer: dict[Hashable, Task] = {}
    readers: dict[Hashable, list[Task]] = collections.defaultdict(list)
    for each in tasks:
        # Opaque ops keep their order, as if they wrote to one variable. Nothing passes a barrier, or a check upwards.
        writes = [*each.writes, *["opaque"] * each.op.is_opaque]
        writes += ["barrier"] if each.op.is_barrier else []
        reads = [*each.reads, "barrier", "check"]
        each.before.update(first if each.op.communicates else ())
        each.before.update(writer[name] for name in (*reads, *writes) if name in writer)
        each.before.update(other for name in writes for other in readers.pop(name, ()))
        for name in reads[:-1]:
            readers[name].append(each)
        writer.update(dict.fromkeys((*writes, *["check"] * (each.op.target is CHECK)), each))


class LiveBytes:
    """The bytes that are live at each task, less what collectives hold only until they are awaited."""

    def __init__(self, tasks: list[Task], graph: Graph) -> None:
        last_use = {name: at for at, each in enumerate(tasks) for name in each.reads}
        last_use.update((name, len(tasks) - 1) for output in graph.outputs for name in needs(output))
        changes = [0] * (len(tasks) + 1)
        for at, each in enumerate(tasks):
            for value in (value for op in each.ops for value in op.values if last_use.get(value, at) > at):
                changes[at] += costs.typical_bytes(value)
                changes[last_use[value] + 1] -= costs.typical_bytes(value)
        self.live = dict(zip(tasks, itertools.accumulate(changes)))
        self.peak, self.used = max(self.live.values()), last_use.keys()

    def room(self, tasks: Iterable[Task]) -> int:
        return self.peak - max(map(self.live.__getitem__, tasks), default=0)
