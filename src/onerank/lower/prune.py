"""Drops work whose result nobody sees. Collectives, checks and operators that we do not know always stay."""

import dataclasses
from collections.abc import Hashable
from typing import Any

from onerank.graph.ir import Graph, Op, Value, needs


def prune(graph: Graph) -> Graph:
    live: set[Hashable] = {value.storage for value in graph.inputs.values()}
    used: set[Hashable] = set().union(*map(needs, graph.outputs))
    kept = []
    for op in reversed(graph.ops):
        if _must_run(op) or not (live.isdisjoint(op.writes) and used.isdisjoint(op.writes)):
            if op.traits and not any(value.view for value in op.values):
                measured = [each.value for each in op.sizes]
                op.results = [each if each in used or each in measured else None for each in op.results]
            used |= op.reads
            kept.append(op)
    return dataclasses.replace(graph, ops=kept[::-1], **_used_inputs(graph, kept))


def _must_run(op: Op) -> bool:
    return (
        op.is_barrier or op.traits is None or op.traits.namespace not in ("aten", "prims", "onerank") or not op.writes
    )


def _used_inputs(graph: Graph, ops: list[Op]) -> dict[str, Any]:
    operands = [*graph.outputs, *(each for op in ops for each in op.operands)]
    bases = {each.base for each in operands if isinstance(each, Value)}
    return {
        "inputs": {name: value for name, value in graph.inputs.items() if value in bases},
        "constants": {value: data for value, data in graph.constants.items() if value in bases},
    }
