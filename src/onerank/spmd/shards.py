"""Which part of a tensor a rank holds. Sizes and coordinates may be ints or symbols."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import Placement, Shard

from onerank._torch.tensors import StridedShard

Size = Any  # an int or a torch.SymInt


def ceil_div(size: Size, parts: int) -> Size:
    return (size + parts - 1) // parts


def sharded_dim(placement: Placement) -> int | None:
    return placement.dim if isinstance(placement, Shard | StridedShard) else None


def stride_order(strides: Sequence[Size]) -> list[int]:
    """The dimensions from outermost to innermost in memory."""
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def strides_in_order(shape: Sequence[Size], order: Sequence[int]) -> tuple[Size, ...]:
    strides, step = [1] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step = step * torch.sym_max(shape[dim], 1)
    return tuple(strides)


class Shards:
    """Shard arithmetic. Capture subclasses it to give each length that varies by rank a symbol of its own."""

    def settle(self, length: Size) -> Size:
        """The simplest form of a length."""
        return length

    def is_even(self, size: Size, parts: int) -> bool:
        return size % parts == 0

    def chunk(self, size: Size, parts: int) -> Size:
        """The length of the largest shard."""
        return size // parts if self.is_even(size, parts) else self.settle(ceil_div(size, parts))

    def bounds(self, size: Size, parts: int, index: Size) -> tuple[Size, Size]:
        """The start and length of one of `parts` shards, cut as `torch.chunk` cuts."""
        chunk = self.chunk(size, parts)
        if self.is_even(size, parts):
            return chunk * index, chunk
        start = torch.sym_min(size, chunk * index)
        return start, self.settle(torch.sym_min(chunk, size - start))

    def pieces(self, size: Size, placement: Any) -> tuple[Size, Size, Size]:
        """A strided shard takes a share of each piece: a piece's length, how many are whole, and what is left."""
        piece = self.chunk(size, placement.split_factor)
        if self.is_even(size, placement.split_factor):
            return piece, placement.split_factor, 0
        whole = self.settle(size // piece)
        return piece, whole, self.settle(size - whole * piece)

    def length(self, size: Size, placement: Placement, parts: int, index: Size) -> Size:
        if not isinstance(placement, StridedShard):
            return self.bounds(size, parts, index)[1]
        piece, whole, rest = self.pieces(size, placement)
        return self.settle(whole * self.bounds(piece, parts, index)[1] + self.bounds(rest, parts, index)[1])

    def source(self, position: Any, size: Size, placement: Placement, parts: int, index: Size) -> Any:
        """Where a shard's elements, by `position` (a tensor or a size), lie in the dimension that was cut."""
        if not isinstance(placement, StridedShard):
            return position + self.bounds(size, parts, index)[0]
        piece, whole, rest = self.pieces(size, placement)
        start, share = self.bounds(piece, parts, index)
        rest_start = whole * piece + self.bounds(rest, parts, index)[0] - whole * share
        if share == 0:
            return position + rest_start
        in_whole = position // share * piece + position % share + start
        if not isinstance(position, torch.Tensor):
            return in_whole
        return torch.where(position < whole * share, in_whole, position + rest_start)

    def local_shape(
        self, shape: Sequence[Size], placements: Sequence[Placement], sizes: Sequence[int], coordinate: Sequence[Size]
    ) -> tuple[Size, ...]:
        local = list(shape)
        for placement, parts, index in zip(placements, sizes, coordinate):
            if (dim := sharded_dim(placement)) is not None:
                local[dim] = self.length(local[dim], placement, parts, index)
        return tuple(local)

    def global_positions(
        self,
        positions: Sequence[Any],
        shape: Sequence[Size],
        placements: Sequence[Placement],
        sizes: Sequence[int],
        coordinate: Sequence[Size],
    ) -> list[Any]:
        """Map local positions along each dimension to global ones, undoing the innermost cut first."""
        mapped = list(positions)
        for axis in reversed(range(len(placements))):
            if (dim := sharded_dim(placements[axis])) is not None:
                before = self.local_shape(shape, placements[:axis], sizes, coordinate)[dim]
                mapped[dim] = self.source(mapped[dim], before, placements[axis], sizes[axis], coordinate[axis])
        return mapped

    def offsets(
        self, shape: Sequence[Size], placements: Sequence[Placement], sizes: Sequence[int], coordinate: Sequence[Size]
    ) -> tuple[Size, ...]:
        """The global position of the first local element. An empty shard lies at the end, as in DTensor."""
        first = self.global_positions([0] * len(shape), shape, placements, sizes, coordinate)
        local = self.local_shape(shape, placements, sizes, coordinate)
        return tuple(size if length == 0 else start for start, length, size in zip(first, local, shape))

    @staticmethod
    def dense_strides(shape: Sequence[Size], like: torch.Tensor) -> tuple[Size, ...]:
        """Strides for `shape` that put its dimensions in the same order as those of `like`."""
        plain = like.ndim != len(shape) or like.is_contiguous()
        return strides_in_order(shape, range(len(shape)) if plain else stride_order(like.stride()))
