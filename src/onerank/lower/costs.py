"""Rough sizes and times of ops, for the passes that choose by them. Only their ratios matter, and never to a result."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from onerank.graph.ir import Formula, Op, Value
from onerank.ops.basic import WIDE_MM

aten = torch.ops.aten
_TYPICAL_SIZE = 256  # of a dimension that varies
_HOST = 8  # a group of up to so many ranks is likely to share one
_LEFT_FACTORS = {aten.mm.default: 0, WIDE_MM: 0, aten.bmm.default: 0, aten.addmm.default: 1, aten._scaled_mm.default: 0}


@dataclasses.dataclass(frozen=True)
class _Rates:
    """Each is a second's worth."""

    flops: float
    memory_bytes: float
    bytes_within_host: float
    bytes_across_hosts: float
    collectives: float


_GPU, _CPU = _Rates(700e12, 3e12, 300e9, 100e9, 5e4), _Rates(1e11, 2e10, 1e9, 1e9, 5e3)


def elements(value: Value) -> int:
    return math.prod(_TYPICAL_SIZE if isinstance(size, Formula) else size for size in value.shape)


def typical_bytes(*things: Any) -> int:
    return sum(elements(each) * each.dtype.itemsize for each in things if isinstance(each, Value))


def seconds(ops: Sequence[Op]) -> float:
    """Of one op, or of a region, within which no tensor goes to memory."""
    made = {each for op in ops for each in op.values}
    read = {each for op in ops for each in op.tensor_operands if each.base not in made}
    rates, moved = _rates(read), typical_bytes(*read, *ops[-1].values)
    return max(moved / rates.memory_bytes, sum(map(_flops, ops)) / rates.flops)


def seconds_to_repeat(ops: Sequence[Op]) -> float:
    """Here attention and convolutions count by their arithmetic too. An op that fuses moves half of its bytes."""

    def flops(op: Op) -> int:
        if "scaled_dot_product" in op.definition.name or op.is_attention:
            query, key = op.tensor_operands[:2]
            return 4 * elements(query) * (_TYPICAL_SIZE if isinstance(key.shape[-2], Formula) else key.shape[-2])
        if op.definition.name == "convolution":
            return 2 * elements(op.values[0]) * elements(op.args[1]) // op.args[1].shape[0]
        return 0

    return sum(max(seconds([op]) / (1 + op.definition.is_fusible), flops(op) / _rates(op.tensors).flops) for op in ops)


def _flops(op: Op) -> int:
    if op.target not in _LEFT_FACTORS or not op.values:
        return 0
    inner = op.args[_LEFT_FACTORS[op.target]].shape[-1]
    each = 1 if op.target is aten._scaled_mm.default else 2  # float8 runs at twice the rate
    return each * elements(op.values[0]) * (_TYPICAL_SIZE if isinstance(inner, Formula) else inner)


def seconds_in_flight(collective: Op) -> float:
    rates = _rates(collective.tensor_operands)
    least, most = sorted((bytes_sent(collective), typical_bytes(*collective.values)))
    if least == most:  # the group's size does not show
        return 1 / rates.collectives + 2 * most / rates.bytes_across_hosts
    rate = rates.bytes_within_host if most <= _HOST * least else rates.bytes_across_hosts
    return 1 / rates.collectives + most / rate


def bytes_sent(collective: Op) -> int:
    tensors = collective.tensor_operands
    return sum(elements(each) * collective.kwargs.get("dtype", each.dtype).itemsize for each in tensors)


def inputs_held(collective: Op) -> int:
    """How many buffers of its input's size it holds, apart from its result. Gloo's reduce-scatter has a second one."""
    kind = collective.collective.kind if collective.collective else ""
    if not kind.startswith(("reduce_scatter", "all_to_all")):
        return 0
    return 1 + (kind.startswith("reduce_scatter") and collective.values[0].device == "cpu")


def _rates(tensors: Iterable[Value]) -> _Rates:
    return _CPU if all(each.device == "cpu" for each in tensors) else _GPU
