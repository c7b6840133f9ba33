"""Which ops a graph's results depend on. Collectives, checks and operators that we do not know always count."""

from collections.abc import Hashable

from onerank.graph.ir import Graph, Op, needs


def live_ops(graph: Graph) -> list[Op]:
    wanted: set[Hashable] = {value.storage for value in graph.inputs.values()}
    wanted.update(*map(needs, graph.outputs), *(each.symbols for each in graph.outputs))
    kept = []
    for op in reversed(graph.ops):
        if op.must_run or not wanted.isdisjoint(op.writes):
            wanted |= op.reads
            kept.append(op)
    return kept[::-1]
