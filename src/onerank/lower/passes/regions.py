"""Cuts a graph into regions that fuse into kernels, with matrix products and collectives between them.

Cut there, the blocks of a model and the updates of equal parameters come out as equal regions. Each distinct region
is compiled once and called many times, so the compiler's work does not grow with depth.
"""

import collections
import copy
import dataclasses
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

from onerank.graph.extraction import Body, Extraction, identity
from onerank.graph.failures import failing_alone
from onerank.graph.ir import Call, Function, Graph, Op, Origin, Role, Value, needs
from onerank.lower.costs import typical_bytes
from onerank.lower.passes.exactness import cancelling_ops
from onerank.lower.passes.fusible import fusible_ops, is_float8, is_light
from onerank.ops.basic import CHECK
from onerank.program.program import digest

_MOST_OPS = 160
_LARGE_BYTES = 2**20
_LONGEST_WAIT = 3  # heavy ops that may overtake an open region, which keeps its inputs alive meanwhile


class _Cluster:
    def __init__(self, opened: int) -> None:
        self.ops: list[tuple[int, Op]] = []
        self.opened = opened


class _Scheduler:
    """Keeps connected fusible ops together, letting other ops overtake them until one needs their result."""

    def __init__(self, graph: Graph) -> None:
        self.done: list[Op | list[Op]] = []
        self._last_reader = {name: op for op in graph.ops for name in op.reads}
        self._written_at: dict[Hashable, int] = {}  # among those that are done
        self._last_barrier = -1
        self._open: dict[_Cluster, None] = {}
        self._writer: dict[Hashable, _Cluster] = {}
        self._readers: dict[Hashable, dict[_Cluster, None]] = collections.defaultdict(dict)
        self._heavy_ops = 0
        self._failing = failing_alone(graph)

    def add(self, position: int, op: Op, fusible: bool) -> None:
        if op.is_barrier:
            self.close()
        elif op.communicates and self._failing:
            self.close([each for each in self._open if any(member in self._failing for _, member in each.ops)])
            self._failing = set()
        writers = [self._writer[each] for each in op.reads if each in self._writer]
        readers = [cluster for each in op.writes for cluster in self._readers.get(each, ())]
        tied = sorted({each for each in (*writers, *readers) if each in self._open}, key=lambda each: each.ops[0][0])
        if fusible and not tied and self._join_closed(op):
            return
        if fusible:  # one kernel then reads a large operand once
            siblings = (cluster for each in _large_operands(op) for cluster in self._readers.get(each.storage, ()))
            tied = sorted({*tied, *(each for each in siblings if each in self._open)}, key=lambda each: each.ops[0][0])
        if not fusible or sum(len(each.ops) for each in tied) >= _MOST_OPS:
            self.close(tied)
            tied = []
        if fusible:
            return self._join(tied, position, op)
        if not op.collective and not is_light(op):
            self._heavy_ops += 1
            self.close([each for each in self._open if self._heavy_ops - each.opened > _LONGEST_WAIT])
        self._finish(op)

    def close(self, clusters: list[_Cluster] | None = None) -> None:
        for cluster in list(self._open) if clusters is None else clusters:
            del self._open[cluster]
            self._finish([op for _, op in sorted(cluster.ops, key=lambda pair: pair[0])])

    def _finish(self, item: Op | list[Op]) -> None:
        for op in item if isinstance(item, list) else [item]:
            self._written_at.update(dict.fromkeys(op.writes, len(self.done)))
            self._last_barrier = (
                len(self.done) if op.is_barrier or op.is_opaque or op.target is CHECK else self._last_barrier
            )
        self.done.append(item)

    def _join_closed(self, op: Op) -> bool:
        """An op moves up into the region that makes its operand, if its result then takes that operand's place."""
        at = max((self._written_at.get(each, -1) for each in op.reads), default=-1)
        if op.written or at <= self._last_barrier or not isinstance(region := self.done[at], list):
            return False
        ends = {each.base for each in op.tensor_operands if self._last_reader[each.storage] is op}
        freed = typical_bytes(*(value for member in region for value in member.values if value in ends))
        if typical_bytes(*op.values) > freed or region[-1].origin.phase != op.origin.phase or len(region) >= _MOST_OPS:
            return False
        region.append(op)
        self._written_at.update(dict.fromkeys(op.writes, at))
        return True

    def _join(self, tied: list[_Cluster], position: int, op: Op) -> None:
        cluster, *others = tied or [_Cluster(self._heavy_ops)]
        self._open[cluster], cluster.opened = None, self._heavy_ops
        for other in others:
            del self._open[other]
        for pair in (*(pair for other in others for pair in other.ops), (position, op)):
            cluster.ops.append(pair)
            self._writer.update(dict.fromkeys(pair[1].writes, cluster))
            for each in pair[1].reads:
                self._readers[each][cluster] = None


def _large_operands(op: Op) -> list[Value]:
    result = (op.written or op.values)[0]
    return [each for each in op.tensor_operands if each.shape == result.shape and typical_bytes(each) >= _LARGE_BYTES]


def group_regions(graph: Graph) -> Graph:
    """Bring the ops of each region together, and mark them."""
    scheduler, fusible = _Scheduler(graph), fusible_ops(graph) - cancelling_ops(graph)
    for position, op in enumerate(graph.ops):
        scheduler.add(position, op, op in fusible)
    scheduler.close()
    several = any(isinstance(item, list) and len(item) > 1 for item in scheduler.done)
    ops = []
    for item in scheduler.done:
        # A lone op gains nothing on PyTorch's own kernel, unless that is attention's dense one or transposes bytes.
        members = [item] if isinstance(item, Op) else item
        is_worthwhile = len(members) > 1 or not several or any(is_float8(each.dtype) for each in members[0].values)
        if members[0].is_attention or (isinstance(item, list) and is_worthwhile):
            members, region = list(map(copy.copy, members)), object()
            for op in members:
                op.region = region
        ops += members
    return dataclasses.replace(graph, ops=ops)


def statements_of(graph: Graph) -> list[list[Op]]:
    """The ops of each region, and each other op by itself."""
    return [list(ops) for _, ops in itertools.groupby(graph.ops, lambda op: op.region or op)]


def cut_regions(graph: Graph) -> Graph:
    """Put a call in the place of each region. Equal regions have one name, in whichever graph."""
    regions: dict[str, Function] = {}
    ops = []
    for members, needed_later in reversed(list(_with_liveness(statements_of(graph), graph))):
        if not members[0].region:
            ops += members
            continue
        outputs: list[Any] = [value for op in members for value in op.values if value in needed_later]
        cut = Extraction([Body(members, outputs)])
        name = f"region_{digest(identity(cut.graphs[0]))[:10]}"
        region = regions.setdefault(name, Function(dataclasses.replace(cut.graphs[0], name=name), Role.REGION))
        written = tuple(value.base for op in members for value in op.written if value.base in cut.tensors)
        ops.append(Op(Call(region), cut.operands(), {}, outputs, True, written, origin=_joint_origin(members)))
    return dataclasses.replace(graph, ops=ops)


def _joint_origin(ops: list[Op]) -> Origin:
    origins = [op.origin for op in ops]
    lines = dict.fromkeys(each.line for each in origins if each.line)
    ranges = dict.fromkeys(name for each in origins for name in each.ranges)
    return Origin(" or ".join(lines), origins[-1].module, origins[-1].phase, tuple(ranges))


def _with_liveness(statements: list[list[Op]], graph: Graph) -> Iterator[tuple[list[Op], set[Hashable]]]:
    """From last to first, each with those of its results that are used after it."""
    live: set[Hashable] = set().union(*map(needs, graph.outputs))
    for ops in reversed(statements):
        yield ops, {each for op in ops for each in op.writes if each in live}
        live.update(*(op.reads for op in ops))
