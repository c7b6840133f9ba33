"""Asks a real kernel how it lays out its results, where its shape rule may say otherwise.

The layout decides whether a later `reshape` is a view or a copy, and so what a write through it changes.
"""

import dataclasses
import functools
import math
import warnings
from typing import Any

import torch

from onerank._torch import symbols as symbolic
from onerank._torch.meshes import real_tensors
from onerank._torch.ops import Operator, Traits
from onerank.graph.ir import leaves, map_leaves
from onerank.spmd.shards import stride_order, strides_in_order

_MOST_ELEMENTS = 2**20  # of a trial at full size
_SMALL = 4  # the largest size in any other
_TRUSTED = frozenset({"_to_copy", "addmm", "bmm", "empty_like", "mm", "new_empty", "new_zeros", "sum"})


def corrected(op: Operator, traits: Traits, args: Any, kwargs: Any, result: Any) -> Any:
    """The fake result, with the real kernel's dtypes and order of dimensions."""
    if traits.namespace != "aten" or traits.is_pointwise or traits.is_random or traits.family in _TRUSTED:
        return result
    operands = [each for each in leaves((args, kwargs)) if isinstance(each, (torch.Tensor, *symbolic.SYMBOLIC))]
    tensors = [each for each in operands if isinstance(each, torch.Tensor)]
    if not tensors or any(symbolic.device_of(each).type != "cpu" for each in tensors):
        return result
    try:
        described = map_leaves(_describe, (args, tuple(kwargs.items())))
    except _FromData:
        return result
    layouts = [each for each in leaves(described) if isinstance(each, _RealLayout)]
    if (
        all(each.is_usual for each in layouts)
        and len({each.dtype for each in layouts if each.dtype.is_floating_point}) < 2
    ):
        return result
    if (real := _trial(op, _frozen(described))) is None:
        return result
    return type(result)(map(_like, result, real)) if isinstance(result, list | tuple) else _like(result, real[0])


class _FromData(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class _RealLayout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def is_usual(self) -> bool:
        return self.strides == strides_in_order(self.shape, range(len(self.shape)))

    def zeros(self, is_small: bool) -> torch.Tensor:
        if not is_small:
            extent = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides))
            return torch.zeros(extent, dtype=self.dtype, device="cpu").as_strided(self.shape, self.strides)
        shape = [min(size, _SMALL) for size in self.shape]
        return torch.empty_strided(
            shape, strides_in_order(shape, stride_order(self.strides)), dtype=self.dtype, device="cpu"
        ).zero_()


def _hints(*numbers: Any) -> tuple[Any, ...]:
    if None in (hints := tuple(map(symbolic.hint_of, numbers))):
        raise _FromData
    return hints


def _describe(operand: Any) -> Any:
    if isinstance(operand, torch.Tensor):
        return _RealLayout(_hints(*operand.shape), _hints(*operand.stride()), operand.dtype)
    return _hints(operand)[0] if isinstance(operand, symbolic.SYMBOLIC) else operand


def _frozen(tree: Any) -> Any:
    return tuple(map(_frozen, tree)) if isinstance(tree, list | tuple) else tree


@functools.lru_cache(4096)
def _trial(op: Operator, described: Any) -> list[_RealLayout | None] | None:
    """None if the kernel rejects zeros. Only norms are tried at a smaller size: others have sizes among their ints."""
    is_small = any(
        math.prod(each.shape) > _MOST_ELEMENTS for each in leaves(described) if isinstance(each, _RealLayout)
    )
    if is_small and "norm" not in str(op):
        return None
    with real_tensors(), warnings.catch_warnings(action="ignore"):
        args, pairs = map_leaves(lambda x: x.zeros(is_small) if isinstance(x, _RealLayout) else x, described)
        try:
            return [
                _describe(each) if isinstance(each, torch.Tensor) else None for each in leaves(op(*args, **dict(pairs)))
            ]
        except (RuntimeError, IndexError, ValueError):
            return None


def _like(fake: Any, real: _RealLayout | None) -> Any:
    if real is None or not isinstance(fake, torch.Tensor) or fake.ndim != len(real.shape) or 0 in real.shape:
        return fake
    if None in (sizes := list(map(symbolic.hint_of, (*fake.shape, *fake.stride())))):
        return fake
    wanted, given = (
        [dim for dim in stride_order(strides) if real.shape[dim] > 1] for strides in (real.strides, sizes[fake.ndim :])
    )
    if wanted == given and fake.dtype == real.dtype:
        return fake
    return fake.new_empty_strided(
        fake.shape, strides_in_order(fake.shape, stride_order(real.strides)), dtype=real.dtype
    )
