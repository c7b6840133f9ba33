"""Starts each collective where it was traced, and waits for it as late as possible.

Views become ops here too, each just before its first use, since a view of a collective's result must follow the wait.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from onerank.graph.ir import Graph, Handle, Op, Value
from onerank.ops.basic import MEASURE, WAIT

# A collective keeps its input alive until it is waited for, so only so much may be under way.
# The newest two may be of any size: the next block's gather, and the last block's reduction.
_MOST_BYTES_IN_FLIGHT = 8 * 2**20
_MOST_IN_FLIGHT = 8


def place_waits(graph: Graph) -> Graph:
    schedule = _Schedule(graph)
    for op in graph.ops:
        schedule.add(op)
    schedule.wait_for(lambda _: True)
    for output in graph.outputs:
        schedule.require(output)
    return dataclasses.replace(graph, ops=schedule.ops)


class _Schedule:
    def __init__(self, graph: Graph) -> None:
        self.ops: list[Op] = []
        self._ready = {*graph.inputs.values(), *graph.constants}
        self._in_flight: dict[Op, Handle] = {}

    def add(self, op: Op) -> None:
        if not self._ready.isdisjoint(op.values):  # a view that an earlier use has taken
            return
        changed = {value.storage for value in op.written}
        self.wait_for(lambda other: not changed.isdisjoint(other.reads))
        if op.is_barrier:
            self.wait_for(_involves_all_members)
        if _involves_all_members(op):
            self._make_room()
        for operand in op.operands:
            self.require(operand)
        if op.collective:
            self._in_flight[op] = Handle()
            self.ops.append(
                dataclasses.replace(op, results=[self._in_flight[op]], returns_many=False, awaited=tuple(op.values))
            )
        else:
            self.ops.append(dataclasses.replace(op, sizes=()) if op.sizes else op)
            self.ops += [
                Op(MEASURE, (each.value, each.accessor), results=[each.symbol], origin=op.origin) for each in op.sizes
            ]
            self._ready.update(op.values)

    def require(self, operand: Any) -> None:
        if isinstance(operand, Value) and operand not in self._ready:
            if operand.view:
                self.add(operand.view)
            else:
                self.wait_for(lambda op: operand in op.writes)

    def wait_for(self, is_needed: Callable[[Op], bool]) -> None:
        for op in list(filter(is_needed, self._in_flight)):
            self._wait(op)

    def _wait(self, op: Op) -> None:
        self.ops.append(Op(WAIT, (self._in_flight.pop(op),), {}, op.results, op.returns_many, origin=op.origin))
        self._ready.update(op.values)

    def _make_room(self) -> None:
        waiting = list(filter(_involves_all_members, self._in_flight))
        while len(waiting) >= _MOST_IN_FLIGHT or sum(map(_bytes_held, waiting[:-2])) > _MOST_BYTES_IN_FLIGHT:
            self._wait(waiting.pop(0))


def _involves_all_members(op: Op) -> bool:
    """Only such a collective may be waited for early: a send may await our later receive."""
    return op.collective is not None and not op.collective.is_point_to_point


def _bytes_held(op: Op) -> int:
    sizes = [each.nbytes for each in (*op.operands, *op.values) if isinstance(each, Value)]
    return sum(_MOST_BYTES_IN_FLIGHT // 2 if size is None else size for size in sizes)
