"""Computes cheap results again in the backward pass, rather than keeping them. A minimum cut picks what is kept.

A result is computed again only if its operands are sure to be unchanged, and no use of it can tell its last bits.
"""

import bisect
import collections
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from onerank.graph.ir import Graph, Op, Phase, Value
from onerank.graph.renamer import Renamer
from onerank.graph.storages import bases_of
from onerank.lower.costs import typical_bytes
from onerank.lower.passes.dead_code import prune
from onerank.lower.passes.exactness import is_continuous, needed_exactly
from onerank.lower.passes.fusible import is_fusible, is_light
from onerank.ops.basic import SUSPEND
from onerank.spmd.shards import strides_in_order

aten = torch.ops.aten
_SMALL_BYTES = 2**16  # a result that is not worth an op


def recompute(graph: Graph) -> Graph:
    backward = [op for op in graph.ops if op.origin.phase == Phase.BACKWARD]
    needed = dict.fromkeys(base for op in backward for base in bases_of(op.operands))
    always_alive = {*graph.inputs.values(), *graph.constants, *_returned(graph)}
    # Before its backward pass the caller may change any of these, and through `.data` no version counter tells.
    exposed = always_alive - graph.constants.keys() if any(map(_suspends, graph.ops)) else set()
    if not backward or not (makers := _recomputable(graph, backward, exposed)):
        return graph
    chosen = {value: [makers[value]] for value in _beyond_minimum_cut(makers, needed, always_alive - exposed)}
    sources = dict.fromkeys(base for (op,) in chosen.values() for base in bases_of(op.operands) if base in exposed)
    snapshots = {each: Value(each.shape, each.strides, each.dtype, each.device) for each in sources}
    again = _Recomputation(chosen, snapshots)
    for op in graph.ops:
        again.ops += _taking(snapshots, op) if _suspends(op) else []
        again.add(op)
    return prune(dataclasses.replace(graph, ops=again.ops))


def recomputing(graph: Graph, makers: Mapping[Value, Sequence[Op]]) -> Graph:
    """The backward pass makes these values again, by these ops. They use the weights that FSDP2 has gathered last."""
    again = _Recomputation(makers, {})
    for op in graph.ops:
        again.add(op)
        for each in op.values:
            again.prefer(each)
    return prune(dataclasses.replace(graph, ops=again.ops))


def _suspends(op: Op) -> bool:
    return op.target is SUSPEND


def _allows_a_snapshot(value: Value) -> bool:
    """As a norm's weight does."""
    is_dense = value.nbytes and value.strides == strides_in_order(value.shape, range(len(value.shape)))
    return bool(is_dense) and value.dtype.is_floating_point and typical_bytes(value) <= _SMALL_BYTES


def _taking(snapshots: dict[Value, Value], before: Op) -> list[Op]:
    """One op for each dtype, which is one launch on a GPU."""
    kinds = collections.defaultdict(list)
    for each in snapshots:
        kinds[each.dtype, each.device].append(each)
    multiply = aten._foreach_mul.Scalar
    return [
        Op(multiply, (sources, 1), {}, [snapshots[each] for each in sources], True, origin=before.origin)
        for sources in kinds.values()
    ]


def _returned(graph: Graph) -> list[Value]:
    handed_over = (each for op in graph.ops if _suspends(op) for each in op.operands)
    return bases_of((*graph.outputs, *handed_over))


def _recomputable(graph: Graph, backward: list[Op], exposed: set[Value]) -> dict[Value, Op]:
    ops = graph.ops[: graph.ops.index(backward[-1]) + 1]
    heavy = [at for at, op in enumerate(ops) if not op.collective and not is_light(op)]
    last_write = {value.storage: at for at, op in enumerate(ops) for value in op.written}
    last_light_use: dict[Hashable, int] = collections.defaultdict(int)
    for at, op in enumerate(ops):
        if op.origin.phase != Phase.BACKWARD and is_light(op):
            last_light_use.update(dict.fromkeys(op.reads, at))
    # A GPU's time goes to memory, and what a product reads would have to be written a second time.
    read_whole = {
        base for op in backward if not is_light(op) for base in bases_of(op.operands) if base.device == "cuda"
    }
    exact, unsafe = needed_exactly(graph), {each for each in exposed if not _allows_a_snapshot(each)}

    def may_repeat(at: int, op: Op) -> bool:
        if op.origin.phase != Phase.FORWARD or not is_fusible(op) or not is_continuous(op):
            return False
        operands = bases_of(op.operands)
        # A residual stream is kept, or the first layer of the backward pass would compute all of it.
        reach = max(bisect.bisect(heavy, last_light_use[each]) for each in op.values) - bisect.bisect(heavy, at)
        return (
            op.definition.is_cheap
            and reach < 2
            and max(map(typical_bytes, op.values)) > _SMALL_BYTES
            and all(last_write.get(each.storage, -1) < at for each in (*operands, *op.values))
            and exact.isdisjoint(op.values)
            and read_whole.isdisjoint(op.values)
            and unsafe.isdisjoint((*operands, *op.values))
        )

    return {value: op for at, op in enumerate(ops) if op.values and may_repeat(at, op) for value in op.values}


def _beyond_minimum_cut(makers: dict[Value, Op], needed: dict[Value, None], always_alive: set[Value]) -> list[Value]:
    """Of equal cuts, networkx gives the one nearest the sink, which computes least."""
    import networkx  # takes a while, and most steps that only infer never need it

    flow = networkx.DiGraph()
    flow.add_nodes_from(("source", "sink"))
    for value in dict.fromkeys((*makers, *(each for op in makers.values() for each in bases_of(op.operands)))):
        flow.add_edge((value, "made"), (value, "used"), capacity=0 if value in always_alive else typical_bytes(value))
        sources = [(each, "used") for each in bases_of(makers[value].operands)] if value in makers else ["source"]
        flow.add_edges_from((each, (value, "made")) for each in sources)
        if value in needed:
            flow.add_edge((value, "used"), "sink")
    _, (_, beyond) = networkx.minimum_cut(flow, "source", "sink", flow_func=networkx.flow.boykov_kolmogorov)
    return [value for value in makers if (value, "made") in beyond]


class _Recomputation(Renamer):
    """Puts a copy of each op just before the first op of the backward pass that needs its result."""

    def __init__(self, makers: Mapping[Value, Sequence[Op]], stand_ins: dict[Value, Value]) -> None:
        """Only the copies use the `stand_ins`, which are equal to their keys."""
        super().__init__()
        self._makers, self._stand_ins, self._is_copying = makers, Renamer(stand_ins), False
        self.ops: list[Op] = []

    def prefer(self, value: Value) -> None:
        if value.twin:
            others = self._stand_ins.values.items()
            self._stand_ins.values = {old: new for old, new in others if old.base is not value.twin} | {
                value.twin: value
            }

    def add(self, op: Op) -> None:
        if op.origin.phase != Phase.BACKWARD or self._makers.keys().isdisjoint(bases_of(op.operands)):
            return self.ops.append(op)
        unmade = bases_of(op.operands)[::-1]  # a chain may be too long for recursion
        while unmade:
            if not self._is_missing(unmade[-1]):
                unmade.pop()
            elif needed := self._missing_for(unmade[-1]):
                unmade += needed[::-1]
            else:
                self.ops += map(self._copy, self._makers[unmade.pop()])
        self.ops.append(self.with_operands(op))

    def _is_missing(self, value: Value) -> bool:
        return value in self._makers and value not in self.values

    def _missing_for(self, value: Value) -> list[Value]:
        own = self._makers[value][0].values
        return [
            each
            for op in self._makers[value]
            for each in bases_of(op.operands)
            if self._is_missing(each) and each not in own
        ]

    def operand(self, thing: Any) -> Any:
        if self._is_copying and isinstance(thing, Value) and thing.base in self._stand_ins.values:
            return self._stand_ins.operand(thing)
        return super().operand(thing)

    def _copy(self, op: Op) -> Op:
        self._is_copying = True
        copy = self.copy(op)
        self._is_copying = False
        copy.origin = dataclasses.replace(op.origin, phase=Phase.BACKWARD)
        return copy
