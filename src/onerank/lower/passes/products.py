"""Marks the large matrix products on CPU, so that each rank may give them to the faster library for its processor."""

import dataclasses

import torch

from onerank.graph.ir import Graph, Op
from onerank.ops.basic import LARGE_MM

_SHORTEST_SIDE = 256  # oneDNN takes longer to start, and generates code for each shape


def mark_large_products(graph: Graph) -> Graph:
    ops = [dataclasses.replace(op, target=LARGE_MM) if _is_large(op) else op for op in graph.ops]
    return dataclasses.replace(graph, ops=ops)


def _is_large(op: Op) -> bool:
    if op.target is not torch.ops.aten.mm.default or (op.args[0].device, op.args[0].dtype) != ("cpu", torch.float32):
        return False
    return all(isinstance(size, int) and size >= _SHORTEST_SIDE for each in op.args for size in each.shape)
