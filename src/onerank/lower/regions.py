"""Cuts a graph into regions that fuse into kernels, with matrix products and collectives between them.

Cut there, the blocks of a model and the updates of equal parameters come out as equal regions. Each distinct region
is compiled once and called many times, so the compiler's work does not grow with depth.
"""

import collections
import dataclasses
import re
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from onerank.graph.ir import CHECK, Formula, Graph, Helper, Op, Value, needs, rewritten
from onerank.graph.printer import as_python

# Beside the operators that are tagged pointwise. Gathers and scatters stay out: Inductor wraps a negative index
# where PyTorch's own kernels reject it.
_FUSIBLE_NAMES = """
    _fused_rms_norm _fused_rms_norm_backward _log_softmax _log_softmax_backward_data _safe_softmax _softmax
    _softmax_backward_data _to_copy all amax amin any arange cat clone constant_pad_nd copy empty empty_like
    empty_strided fill flip floor_divide full full_like gelu gelu_backward index linalg_vector_norm masked_fill mean
    mse_loss mse_loss_backward native_dropout_backward native_layer_norm native_layer_norm_backward new_empty
    new_empty_strided new_full new_ones new_zeros ones ones_like random_words repeat select_backward silu
    silu_backward slice_backward stack sum threshold_backward tril triu var_mean where zero zeros zeros_like
"""
_FUSIBLE = frozenset(_FUSIBLE_NAMES.split())
_TAKE_FLOATS = frozenset({"add", "addcdiv", "addcmul", "div", "lerp", "mul", "rsub", "sub"})
_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.bool)
_MOST_OPS = 160
_MOST_OPERANDS = 12
_LONGEST_WAIT = 3  # heavy ops that may overtake an open region, which keeps its inputs alive meanwhile


@dataclasses.dataclass(eq=False)
class Region:
    name: str
    graph: Graph  # over inputs a0..., ints s0... and floats f0...
    symbols: dict[str, str]  # each int's name in the whole graph, where the region was first met

    @property
    def device(self) -> str:
        return _tensors(self.graph.ops[0])[0].device


def _tensors(op: Op) -> list[Value]:
    return [each for each in (*op.operands, *op.values) if isinstance(each, Value)]


def _loads_vectors(value: Value) -> bool:
    """Whether a GPU kernel gains by counting on the tensor's alignment, and is likely to be right."""
    return value.device == "cuda" and value.is_aligned and bool(value.shape)


def _is_scalar_work(op: Op) -> bool:
    """Cheaper to run as it is, and it would tie together regions that only share a number."""
    operands = [each for each in op.operands if isinstance(each, Value)]
    stacks = op.traits is not None and op.traits.family == "stack"
    return all(not each.shape for each in (operands if stacks else _tensors(op)))


def _is_fusible(op: Op) -> bool:
    traits, tensors = op.traits, _tensors(op)
    if traits is None or traits.namespace not in ("aten", "onerank") or op.seed or op.sizes or not tensors:
        return False
    if op.is_barrier or op.kwargs.get("pin_memory"):
        return False
    family = traits.family.removesuffix("_")
    if not (traits.is_pointwise or family in _FUSIBLE) or _is_scalar_work(op) or len(op.operands) > _MOST_OPERANDS:
        return False
    if any(each.dtype not in _DTYPES or 0 in each.shape or each.device != tensors[0].device for each in tensors):
        return False
    if tensors[0].device not in ("cpu", "cuda") or any(value.base.alias for value in op.written):
        return False
    if family == "index" and any(each.dtype == torch.bool for each in tensors[1:]):
        return False
    formulas = [each for each in op.operands if isinstance(each, Formula)]
    if any(each.is_float for each in formulas):
        plain = traits.name.endswith(("Tensor", "Scalar", "default"))
        return plain and family in _TAKE_FLOATS and (op.written or op.values)[0].dtype.is_floating_point
    return not any(name.startswith(("float", "real")) for name in op.reads if isinstance(name, str))


def is_light(op: Op) -> bool:
    return op.target == CHECK or (_is_scalar_work(op) and not isinstance(op.target, Helper)) or _is_fusible(op)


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
        fusible = _is_fusible(op)
        if not fusible or sum(len(each.ops) for each in tied) >= _MOST_OPS:
            self.close(tied)
            tied = []
        if fusible:
            return self._join(tied, position, op)
        if not op.group and not is_light(op):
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
        self.ints: dict[str, str] = {}
        self.floats: dict[Formula, Formula] = {}
        inner_ops = [rewritten(op, self._operand, self._result) for op in ops]
        self.outputs = [value for op in ops for value in op.values if value in needed_later]
        inputs = {f"a{number}": value for number, value in enumerate(self.tensors.values())}
        symbols = [*self.ints.values(), *(each.text for each in self.floats.values())]
        self.graph = Graph(inputs, symbols, [], {}, inner_ops, [self._copies[value] for value in self.outputs])

    def arguments(self) -> tuple[Any, ...]:
        return *self.tensors, *(Formula(name, frozenset([name])) for name in self.ints), *self.floats

    def key(self) -> str:
        ends = [*self.graph.inputs.values(), *self.graph.outputs]
        layouts = [
            (each.shape, each.strides, each.dtype, each.device, each.is_aligned)
            for each in ends
            if isinstance(each, Value)
        ]
        return as_python(self.graph, "region") + re.sub(r"frozenset\(.*?\)", "", repr(layouts))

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
            name = f"f{len(self.floats)}"
            return self.floats.setdefault(formula, Formula(name, frozenset([name]), is_float=True))

        def rename(found: re.Match[str]) -> str:
            return self.ints.setdefault(found[0], f"s{len(self.ints)}") if found[0] in formula.names else found[0]

        text = re.sub(r"[a-z_]+\d*", rename, formula.text)
        return Formula(text, frozenset(self.ints[name] for name in formula.names))


def cut_regions(graph: Graph) -> tuple[Graph, list[Region]]:
    """The graph with a call in the place of each region, and the distinct regions."""
    scheduler = _Scheduler()
    for position, op in enumerate(graph.ops):
        scheduler.add(position, op)
    scheduler.close()
    several = any(isinstance(item, list) and len(item) > 1 for item in scheduler.done)
    regions: dict[str, Region] = {}
    ops = []
    for item, needed_later in reversed(list(_with_liveness(scheduler.done, graph))):
        if isinstance(item, Op) or (len(item) == 1 and several):  # a lone op gains nothing on PyTorch's own kernel
            ops.append(item if isinstance(item, Op) else item[0])
            continue
        cut = _Extraction(item, needed_later)
        origins = {inner: outer for outer, inner in cut.ints.items()}
        region = regions.setdefault(cut.key(), Region(f"region{len(regions)}", cut.graph, origins))
        written = tuple(value.base for op in item for value in op.written if value.base in cut.tensors)
        ops.append(Op(region, cut.arguments(), {}, list(cut.outputs), returns_many=True, written=written))
    return dataclasses.replace(graph, ops=ops), list(regions.values())


def _with_liveness(items: list[Op | list[Op]], graph: Graph) -> Iterator[tuple[Op | list[Op], set[Hashable]]]:
    """From last to first, each item with those of its results that are used after it."""
    live: set[Hashable] = set().union(*map(needs, graph.outputs))
    for item in reversed(items):
        ops = item if isinstance(item, list) else [item]
        yield item, {each for op in ops for each in op.writes if each in live}
        live.update(*(op.reads for op in ops))
