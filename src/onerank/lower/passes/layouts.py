"""Holds each operator's result to its traced layout, which later code relies on and a real kernel may not keep."""

import dataclasses

from onerank.graph.ir import Graph, Op
from onerank.ops.basic import CONFORM, MEASURE


def conform_layouts(graph: Graph) -> Graph:
    ops: list[Op] = []
    pending: list[Op] = []
    for op in graph.ops:
        if op.target is not MEASURE:  # strides may be formulas of what those measure
            ops += pending
            made = [value for value in op.values if (op.traits or op.is_attention) and value.shape and not value.view]
            pending = [Op(CONFORM, (value,), results=[value], origin=op.origin) for value in made]
        ops.append(op)
    return dataclasses.replace(graph, ops=ops + pending)
