"""Traces a stock optimizer's update once for each kind of parameter, and copies its ops for the others."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from onerank._torch import symbols as symbolic
from onerank._torch.subclasses import is_wrapped
from onerank._torch.tensors import local_of, spec_of, storage_id
from onerank.capture.recorder import Recorder
from onerank.graph.ir import Block, Op, Value, leaves
from onerank.graph.renamer import Renamer


@dataclasses.dataclass
class _Update:
    """Of one parameter."""

    row: list[Value]  # the parameter, its gradient and its state
    ops: list[Op]


class Updates:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def run(self, update: Callable[..., None], lists: Sequence[list[Any]], options: dict[str, Any]) -> None:
        """`update` loops over the lists. Each is empty, or has an item for each parameter."""
        recorder, traced = self._recorder, dict[Hashable, _Update | None]()
        if any(len(each) not in (0, len(lists[0])) for each in lists):
            return update(*lists, **options)
        if any(is_wrapped(each) for each in leaves((lists, options)) if isinstance(each, torch.Tensor)):
            return update(*lists, **options)
        shared = [recorder.value(local_of(each)) for each in leaves(options) if isinstance(each, torch.Tensor)]
        for at in range(len(lists[0])):
            row = [each[at] for each in lists if each]
            if (kind := _kind(row)) and (first := traced.get(kind)):
                self._repeat(first, row)
                continue
            start, assumed, alone = (
                len(recorder.ops),
                recorder.symbols.env.assumptions(),
                [each[at : at + 1] for each in lists],
            )
            update(*alone, **options)
            _mark(recorder.ops[start:])
            for whole, part in zip(lists, alone):
                whole[at : at + 1] = part
            is_plain = kind and kind == _kind(row) and assumed == recorder.symbols.env.assumptions()
            if is_plain and all(now is before for now, before in zip(leaves(alone), row)):
                found = _Update([recorder.value(local_of(each)) for each in row], recorder.ops[start:])
                traced[kind] = found if _is_self_contained(found, {*shared, *recorder.constants}) else None

    def _repeat(self, first: _Update, row: list[torch.Tensor]) -> None:
        recorder = self._recorder
        values = dict(zip(first.row, (recorder.value(local_of(each)) for each in row)))
        recorder.ops += _mark(list(map(Renamer(values, new_symbol=recorder.symbols.like).copy, first.ops)))
        written = {value for op in first.ops for value in op.written}
        torch.autograd.graph.increment_version([each for each, value in zip(row, first.row) if value in written])
        recorder.symbols.env.forget_values()


def _mark(ops: list[Op]) -> list[Op]:
    """As one block, so that equal updates become calls of one function."""
    block = Block()
    moved = {origin: dataclasses.replace(origin, block=block) for origin in {op.origin for op in ops}}
    for op in ops:
        op.origin = moved[op.origin]
    return ops


def _kind(row: list[Any]) -> Hashable:
    """None unless they are distinct tensors whose values the trace does not know."""
    if not all(isinstance(each, torch.Tensor) and not symbolic.has_known_value(local_of(each)) for each in row):
        return None
    locals_ = list(map(local_of, row))
    if len(set(map(storage_id, locals_))) < len(row):
        return None
    sizes = (tuple(map(symbolic.identity, (*each.shape, *each.stride()))) for each in locals_)
    layouts = (spec_of(each) if isinstance(each, DTensor) else None for each in row)
    return *sizes, *layouts, *((each.dtype, symbolic.device_of(each), each.is_conj()) for each in locals_)


def _is_self_contained(update: _Update, shared: set[Value]) -> bool:
    """Whether its ops use nothing of this parameter's but its row, and write nothing that all parameters share."""
    own = {*update.row, *(value for op in update.ops for value in op.values)}
    return not any(op.sizes or op.seed or op.is_barrier for op in update.ops) and all(
        own.issuperset(op.written) and all(each in own or each in shared for each in op.tensor_operands)
        for op in update.ops
    )
