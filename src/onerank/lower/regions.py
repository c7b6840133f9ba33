"""Cuts a graph into regions that fuse into kernels, with matrix products and collectives between them.

Cut there, the blocks of a model and the updates of equal parameters come out as equal regions. Each distinct region
is compiled once and called many times, so the compiler's work does not grow with depth.
"""

import collections
import dataclasses
import re
from collections.abc import Hashable, Iterator
from typing import Any

from onerank.graph.ir import Call, Formula, Graph, Op, Origin, Symbol, Value, needs, rewritten
from onerank.graph.printer import as_python
from onerank.lower.fusible import is_fusible, is_light
from onerank.lower.waits import place_waits
from onerank.program.program import MAIN

_MOST_OPS = 160
_LONGEST_WAIT = 3  # heavy ops that may overtake an open region, which keeps its inputs alive meanwhile


def _loads_vectors(value: Value) -> bool:
    """Whether a GPU kernel gains by counting on the tensor's alignment, and is likely to be right."""
    return value.device == "cuda" and value.is_aligned and bool(value.shape)


class _Cluster:
    def __init__(self, opened: int) -> None:
        self.ops: list[tuple[int, Op]] = []
        self.opened = opened


class _Scheduler:
    """Keeps connected fusible ops together, letting other ops overtake them until one needs their result."""

    def __init__(self) -> None:
        self.done: list[Op | list[Op]] = []
        self._open: dict[_Cluster, None] = {}
        self._writer: dict[Hashable, _Cluster] = {}
        self._readers: dict[Hashable, dict[_Cluster, None]] = collections.defaultdict(dict)
        self._heavy_ops = 0

    def add(self, position: int, op: Op) -> None:
        if op.is_barrier:
            self.close()
        writers = [self._writer[each] for each in op.reads if each in self._writer]
        readers = [cluster for each in op.writes for cluster in self._readers.get(each, ())]
        tied = sorted({each for each in (*writers, *readers) if each in self._open}, key=lambda each: each.ops[0][0])
        fusible = is_fusible(op)
        if not fusible or sum(len(each.ops) for each in tied) >= _MOST_OPS:
            self.close(tied)
            tied = []
        if fusible:
            return self._join(tied, position, op)
        if not op.collective and not is_light(op):
            self._heavy_ops += 1
            self.close([each for each in self._open if self._heavy_ops - each.opened > _LONGEST_WAIT])
        self.done.append(op)

    def close(self, clusters: list[_Cluster] | None = None) -> None:
        for cluster in list(self._open) if clusters is None else clusters:
            del self._open[cluster]
            self.done.append([op for _, op in sorted(cluster.ops, key=lambda pair: pair[0])])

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


class _Extraction:
    """Copies a run of ops into a graph of its own, under names that do not depend on where it stood."""

    def __init__(self, ops: list[Op], needed_later: set[Hashable]) -> None:
        self._inside = set().union(*(op.writes for op in ops))
        self._copies: dict[Value, Value] = {}
        self.tensors: dict[Value, Value] = {}  # outer inputs to inner ones
        self.ints: dict[Symbol, Symbol] = {}
        self.floats: dict[Formula, Symbol] = {}
        inner_ops = [rewritten(op, self._operand, self._result) for op in ops]
        self.outputs = [value for op in ops for value in op.values if value in needed_later]
        inputs = {f"a{number}": value for number, value in enumerate(self.tensors.values())}
        symbols = [*self.ints.values(), *self.floats.values()]
        self.graph = Graph(inputs, symbols, [], {}, inner_ops, [self._copies[value] for value in self.outputs])

    def arguments(self) -> tuple[Any, ...]:
        return *self.tensors, *map(Formula.of, self.ints), *self.floats

    def key(self) -> str:
        ends = [*self.graph.inputs.values(), *self.graph.outputs]
        layouts = [
            (each.shape, each.strides, each.dtype, each.device, each.is_aligned)
            for each in ends
            if isinstance(each, Value)
        ]
        return as_python(place_waits(self.graph), "region") + repr(layouts)

    def _operand(self, thing: Any) -> Any:
        if isinstance(thing, Formula):
            return self._formula(thing)
        if isinstance(thing, Value) and thing not in self._copies:
            if thing.view and thing.storage in self._inside:
                rewritten(thing.view, self._operand, self._result)
            else:  # a view of something that the region only reads is taken outside
                self.tensors[thing] = self._result(thing)
        return self._copies[thing] if isinstance(thing, Value) else thing

    def _result(self, value: Value) -> Value:
        shape, strides = (tuple(map(self._operand, sizes)) for sizes in (value.shape, value.strides))
        self._copies[value] = Value(shape, strides, value.dtype, value.device, is_aligned=_loads_vectors(value))
        return self._copies[value]

    def _formula(self, formula: Formula) -> Formula:
        if formula.is_float:
            return Formula.of(self.floats.setdefault(formula, Symbol(f"f{len(self.floats)}", float)))
        outer = {symbol.name: symbol for symbol in formula.symbols}

        def rename(found: re.Match[str]) -> str:
            if found[0] not in outer:
                return found[0]
            return self.ints.setdefault(outer[found[0]], Symbol(f"s{len(self.ints)}")).name

        text = re.sub(r"[a-z_]+\d*", rename, formula.text)
        return Formula(text, frozenset(self.ints[symbol] for symbol in formula.symbols))


def cut_regions(graph: Graph) -> Graph:
    """Put a call in the place of each region. Equal regions share their `Call`."""
    scheduler = _Scheduler()
    for position, op in enumerate(graph.ops):
        scheduler.add(position, op)
    scheduler.close()
    several = any(isinstance(item, list) and len(item) > 1 for item in scheduler.done)
    regions: dict[str, Call] = {}
    ops = []
    for item, needed_later in reversed(list(_with_liveness(scheduler.done, graph))):
        if isinstance(item, Op) or (len(item) == 1 and several):  # a lone op gains nothing on PyTorch's own kernel
            ops.append(item if isinstance(item, Op) else item[0])
            continue
        cut = _Extraction(item, needed_later)
        outer_names = {inner.name: outer.name for outer, inner in cut.ints.items()}
        region = regions.setdefault(
            cut.key(),
            Call(f"{'' if graph.name == MAIN else f'{graph.name}_'}region{len(regions)}", cut.graph, outer_names),
        )
        written = tuple(value.base for op in item for value in op.written if value.base in cut.tensors)
        ops.append(
            Op(
                region,
                cut.arguments(),
                {},
                list(cut.outputs),
                returns_many=True,
                written=written,
                origin=_joint_origin(item),
            )
        )
    return dataclasses.replace(graph, ops=ops)


def _joint_origin(ops: list[Op]) -> Origin:
    origins = [op.origin for op in ops]
    lines = dict.fromkeys(each.line for each in origins if each.line)
    ranges = dict.fromkeys(name for each in origins for name in each.ranges)
    return Origin(" or ".join(lines), origins[-1].module, origins[-1].phase, tuple(ranges))


def _with_liveness(items: list[Op | list[Op]], graph: Graph) -> Iterator[tuple[Op | list[Op], set[Hashable]]]:
    """From last to first, each item with those of its results that are used after it."""
    live: set[Hashable] = set().union(*map(needs, graph.outputs))
    for item in reversed(items):
        ops = item if isinstance(item, list) else [item]
        yield item, {each for op in ops for each in op.writes if each in live}
        live.update(*(op.reads for op in ops))
