"""Packs a bucket's tensors into one buffer, and takes them out again, in one launch each."""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Sequence

import torch

from onerank._torch.tensors import chunks_side_by_side, copy_each, storage_id
from onerank.ops.basic import SENT_ALONE_BYTES

Tensor = torch.Tensor
_ALIGNMENT = 16  # bytes, that a GPU's kernels count on


class Packing:
    """The largest come first, so that those which share a message are neighbours."""

    def __init__(self, shapes: Sequence[Sequence[int]]) -> None:
        self._shapes, self._counts = shapes, list(map(math.prod, shapes))
        self.order = sorted(range(len(shapes)), key=lambda at: -self._counts[at])
        *self._starts, self.length = itertools.accumulate((self._counts[at] for at in self.order), initial=0)

    def in_given_order(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        found = dict(zip(self.order, tensors))
        return [found[at] for at in range(len(found))]

    def views(self, flat: Tensor) -> list[Tensor]:
        parts = self.in_given_order(flat.split([self._counts[at] for at in self.order]))
        return [each.view(shape) for each, shape in zip(parts, self._shapes)]

    def results(self, flat: Tensor, may_share: bool) -> list[Tensor]:
        is_aligned = flat.is_cpu or not any(start * flat.element_size() % _ALIGNMENT for start in self._starts)
        if may_share and is_aligned:
            return self.views(flat)
        return self.in_given_order(split(flat[None], [self._shapes[at] for at in self.order]))

    def divided(self, bytes_each: int, fewest: int = 2) -> tuple[list[int], list[int], int]:
        """Those that are sent alone, the `fewest` or more that share a message, and where the latter start."""
        count = sum(each * bytes_each >= SENT_ALONE_BYTES for each in self._counts)
        count = len(self.order) if count and len(self.order) - count < fewest else count
        return self.order[:count], self.order[count:], [*self._starts, self.length][count]

    def buffer_of(self, tensors: Sequence[Tensor]) -> Tensor | None:
        """If they are its `views` already, as the results of a reduce-scatter are."""
        first = tensors[self.order[0]]
        places = [(storage_id(tensors[at]), tensors[at].storage_offset()) for at in self.order]
        is_packed = places == [(storage_id(first), start) for start in self._starts]
        return first.as_strided([self.length], [1]) if is_packed and all(map(Tensor.is_contiguous, tensors)) else None


@functools.lru_cache(256)
def packing_of(*shapes: tuple[int, ...]) -> Packing:
    return Packing(shapes)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """One launch takes sources of one dtype."""
    pairs = collections.defaultdict(list)
    for target, source in zip(targets, sources):
        pairs[source.dtype].append((target, source))
    for each in pairs.values():
        copy_each([target for target, _ in each], [source for _, source in each])


def side_by_side(tensors: Sequence[Tensor], rows: int, dtype: torch.dtype) -> Tensor:
    """Row `n` has the `n`th chunk of each tensor."""
    if len({each.dtype for each in tensors}) > 1 or tensors[0].dtype != torch.bfloat16 or dtype != torch.float32:
        tensors = [each.to(dtype) for each in tensors]  # the kernel itself makes only that cast
    out = tensors[0].new_empty((rows, sum(map(Tensor.numel, tensors)) // rows), dtype=dtype)
    return chunks_side_by_side([each.reshape(rows, -1).contiguous() for each in tensors], 0, rows, out=out)


def split(rows: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Copy out of each row one slice for each result."""
    results = [rows.new_empty(shape) for shape in shapes]
    views = [each.view(len(rows), -1) for each in results]
    torch.split_with_sizes_copy(rows, [each.size(1) for each in views], 1, out=views)
    return results
