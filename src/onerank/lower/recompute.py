"""Computes cheap results again in the backward pass, rather than keeping them. A minimum cut picks what is kept."""

import bisect
import collections
import dataclasses
import math
from collections.abc import Hashable, Iterable
from typing import Any

from onerank.graph.ir import Formula, Graph, Op, Phase, Suspend, Value, rewritten
from onerank.lower.fusible import family_of, is_fusible, is_light
from onerank.lower.prune import prune

_CHEAP_BUT_NOT_POINTWISE = ("_to_copy", "cat", "native_layer_norm")
_SMALL_BYTES = 2**16  # a result that is not worth an op
_TYPICAL_SIZE = 256  # of a dimension that varies


def recompute(graph: Graph) -> Graph:
    backward = [op for op in graph.ops if op.origin.phase == Phase.BACKWARD]
    needed = dict.fromkeys(base for op in backward for base in _bases(op.operands))
    if not backward or not (makers := _recomputable(graph, backward, needed)):
        return graph
    always_alive = {*graph.inputs.values(), *graph.constants, *_returned(graph)}
    copier = _Copier({value: makers[value] for value in _beyond_minimum_cut(makers, needed, always_alive)})
    for op in graph.ops:
        copier.add(op)
    return prune(dataclasses.replace(graph, ops=copier.ops))


def _bases(operands: Iterable[Any]) -> list[Value]:
    return [each.base for each in operands if isinstance(each, Value)]


def _returned(graph: Graph) -> list[Value]:
    handed_over = (each for op in graph.ops if isinstance(op.target, Suspend) for each in op.operands)
    return _bases((*graph.outputs, *handed_over))


def _bytes(value: Value) -> int:
    return value.dtype.itemsize * math.prod(_TYPICAL_SIZE if isinstance(n, Formula) else n for n in value.shape)


def _recomputable(graph: Graph, backward: list[Op], needed: dict[Value, None]) -> dict[Value, Op]:
    ops = graph.ops[: graph.ops.index(backward[-1]) + 1]
    heavy = [at for at, op in enumerate(ops) if not op.collective and not is_light(op)]
    last_write = {value.storage: at for at, op in enumerate(ops) for value in op.written}
    last_light_use: dict[Hashable, int] = collections.defaultdict(int)
    for at, op in enumerate(ops):
        if op.origin.phase != Phase.BACKWARD and is_light(op):
            last_light_use.update(dict.fromkeys(op.reads, at))
    # Another kernel may round otherwise, and the gradient of a maximum looks for equal bits.
    kept = {
        base for op in backward if op.sizes or (op.traits and op.traits.family == "eq") for base in _bases(op.operands)
    }
    # The caller may change what eager would not have saved.
    suspends = any(isinstance(op.target, Suspend) for op in ops)
    unsafe = {*graph.inputs.values(), *_returned(graph)} - needed.keys() if suspends else set()

    def may_repeat(at: int, op: Op) -> bool:
        if op.origin.phase != Phase.FORWARD or op.written or not op.traits or not is_fusible(op):
            return False
        operands = _bases(op.operands)
        # A residual stream is kept, or the first layer of the backward pass would compute all of it.
        reach = max(bisect.bisect(heavy, last_light_use[each]) for each in op.values) - bisect.bisect(heavy, at)
        return (
            (op.traits.is_pointwise or family_of(op) in _CHEAP_BUT_NOT_POINTWISE)
            and reach < 2
            and max(map(_bytes, op.values)) > _SMALL_BYTES
            and all(last_write.get(each.storage, -1) < at for each in (*operands, *op.values))
            and kept.isdisjoint(op.values)
            and unsafe.isdisjoint(operands)
        )

    return {value: op for at, op in enumerate(ops) if op.values and may_repeat(at, op) for value in op.values}


def _beyond_minimum_cut(makers: dict[Value, Op], needed: dict[Value, None], always_alive: set[Value]) -> list[Value]:
    """Of equal cuts, networkx gives the one nearest the sink, which computes least."""
    import networkx  # takes a while, and most steps that only infer never need it

    flow = networkx.DiGraph()
    flow.add_nodes_from(("source", "sink"))
    for value in dict.fromkeys((*makers, *(each for op in makers.values() for each in _bases(op.operands)))):
        flow.add_edge((value, "made"), (value, "used"), capacity=0 if value in always_alive else _bytes(value))
        sources = [(each, "used") for each in _bases(makers[value].operands)] if value in makers else ["source"]
        flow.add_edges_from((each, (value, "made")) for each in sources)
        if value in needed:
            flow.add_edge((value, "used"), "sink")
    _, (_, beyond) = networkx.minimum_cut(flow, "source", "sink", flow_func=networkx.flow.boykov_kolmogorov)
    return [value for value in makers if (value, "made") in beyond]


class _Copier:
    """Puts a copy of each op just before the first op of the backward pass that needs its result."""

    def __init__(self, makers: dict[Value, Op]) -> None:
        self._makers, self._copies = makers, dict[Value, Value]()
        self.ops: list[Op] = []

    def add(self, op: Op) -> None:
        if op.origin.phase == Phase.BACKWARD and not self._makers.keys().isdisjoint(_bases(op.operands)):
            op = rewritten(op, self._operand, lambda result: result)
        self.ops.append(op)

    def _operand(self, value: Any) -> Any:
        if not isinstance(value, Value) or value.base not in self._makers:
            return value
        if value not in self._copies:
            copy = rewritten(value.view or self._makers[value], self._operand, self._result)
            copy.origin = dataclasses.replace(copy.origin, phase=Phase.BACKWARD)
            self.ops += [] if value.view else [copy]
        return self._copies[value]

    def _result(self, value: Value) -> Value:
        return self._copies.setdefault(value, dataclasses.replace(value))
