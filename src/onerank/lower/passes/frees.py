"""Frees each tensor after its last use."""

import dataclasses
from typing import Any

from onerank.graph.ir import Graph, Handle, Op, Value, leaves
from onerank.ops.basic import FREE


def place_frees(graph: Graph) -> Graph:
    needed_later: set[Any] = {*graph.inputs.values(), *graph.constants, *graph.outputs}
    ops = []
    for op in reversed(graph.ops):
        used = [each for each in leaves((op.args, op.kwargs, op.seed)) if isinstance(each, Value | Handle)]
        made = [each for each in op.results if isinstance(each, Value | Handle | None) and any(op.results)]
        needed_later.discard(None)  # every unused result goes by one name
        if last_uses := [each for each in dict.fromkeys((*used, *made)) if each not in needed_later]:
            ops.append(Op(FREE, tuple(last_uses), origin=op.origin))
            needed_later.update(last_uses)
        ops.append(op)
    return dataclasses.replace(graph, ops=ops[::-1])
