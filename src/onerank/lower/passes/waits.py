"""Starts each collective where it stands, and waits for it as late as possible.

Views become ops here too, each just before its first use, since a view of a collective's result must follow the wait.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from onerank.graph.ir import Graph, Handle, Op, Value
from onerank.ops.basic import AWAIT, MEASURE, WAIT


def place_waits(graph: Graph) -> Graph:
    placement = _Placement(graph)
    for op in graph.ops:
        placement.add(op)
    placement.wait_for(lambda _: True)
    for output in graph.outputs:
        placement.require(output)
    return dataclasses.replace(graph, ops=placement.ops)


class _Placement:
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
        for operand in op.operands:
            self.require(operand)
        if op.target is AWAIT:
            return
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


def _involves_all_members(op: Op) -> bool:
    """Only such a collective may be waited for early: a send may await our later receive."""
    return op.collective is not None and not op.collective.is_point_to_point
