"""Drops work whose result nobody sees, and inputs that nothing reads."""

import dataclasses

from onerank.graph.ir import Graph, Value, needs
from onerank.graph.liveness import live_ops


def prune(graph: Graph) -> Graph:
    ops = live_ops(graph)
    used = set().union(*map(needs, graph.outputs), *(each.symbols for each in graph.outputs), *(op.reads for op in ops))
    for at, op in enumerate(ops):
        if op.traits and not any(value.view for value in op.values):
            measured = [each.value for each in op.sizes]
            results = [each if each in used or each in measured else None for each in op.results]
            ops[at] = op if results == op.results else dataclasses.replace(op, results=results)
    operands = [*graph.outputs, *(each for op in ops for each in op.operands)]
    bases = {each.base for each in operands if isinstance(each, Value)}
    inputs = {name: value for name, value in graph.inputs.items() if value in bases}
    return dataclasses.replace(
        graph,
        ops=ops,
        inputs=inputs,
        constants={value: data for value, data in graph.constants.items() if value in bases},
    )
