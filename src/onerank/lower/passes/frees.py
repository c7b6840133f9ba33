"""Frees each tensor after its last use, even where that is within a block's function."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from onerank.graph.ir import Formula, Graph, Handle, Op, Role, Symbol, Value, leaves
from onerank.ops.basic import FREE, PACK, TAKE

CARRIED = Symbol("carried", object)  # a list, which the function empties so that it can free each item
_PACKED = Symbol("packed", object)


def place_frees(graph: Graph) -> Graph:
    needed_later: set[Any] = {*graph.inputs.values(), *graph.constants, *graph.outputs}
    ops, given = [], [each for op in graph.ops for each in _handing_over(op)]
    for op in reversed(given):
        used = [each for each in leaves((op.args, op.kwargs, op.seed)) if isinstance(each, Value | Handle)]
        made = [each for each in op.results if isinstance(each, Value | Handle | None) and any(op.results)]
        needed_later.discard(None)  # every unused result goes by one name
        if last_uses := [each for each in dict.fromkeys((*used, *made)) if each not in needed_later]:
            ops.append(Op(FREE, tuple(last_uses), origin=op.origin))
            needed_later.update(last_uses)
        ops.append(op)
    return dataclasses.replace(graph, ops=ops[::-1])


def _handing_over(op: Op) -> list[Op]:
    """Python would keep a call's arguments alive until it returns."""
    if (
        not op.callee
        or op.callee.role not in (Role.BLOCK, Role.CUDA_GRAPH)
        or not (count := len(op.callee.graph.inputs))
    ):
        return [op]
    pack = Op(PACK, op.args[:count], results=[_PACKED], origin=op.origin)
    return [pack, dataclasses.replace(op, args=(*op.args[count:], Formula.of(_PACKED)))]


def taking_over(graph: Graph, variables: Sequence[Value | Symbol]) -> Graph:
    """The graph gets these in a list, after its other symbols."""
    if not variables:
        return graph
    take = Op(TAKE, (Formula.of(CARRIED),), results=list(variables), returns_many=True)
    return dataclasses.replace(graph, symbols=[*graph.symbols, CARRIED], ops=[take, *graph.ops])


def taking_its_inputs(graph: Graph) -> Graph:
    """The function of a block or a CUDA graph, as its callers call it once their frees are placed."""
    return taking_over(dataclasses.replace(graph, inputs={}), list(graph.inputs.values()))
