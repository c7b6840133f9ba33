"""Moves between placements along one mesh dimension, in a number of ops that does not grow with the mesh."""

from typing import Any, Protocol

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement

from onerank._torch.tensors import StridedShard
from onerank.spmd.shards import Shards, Size


class Communicate(Protocol):
    def __call__(self, kind: str, tensor: torch.Tensor, group: Any, *options: Any) -> torch.Tensor:
        """Run the collective `kind` along dimension 0 and return its result."""


def _dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    # `contiguous()` would ask whether this rank's shard is full length, and so split the ranks.
    return tensor.clone(memory_format=torch.contiguous_format)


def _pad(tensor: torch.Tensor, dim: int, length: Size) -> torch.Tensor:
    padded = tensor.new_zeros([length if axis == dim else size for axis, size in enumerate(tensor.shape)])
    padded.narrow(dim, 0, tensor.size(dim)).copy_(tensor)
    return padded


class Redistributor:
    """Collectives carry equal chunks, so uneven shards are padded before and cut after."""

    def __init__(self, shards: Shards, collective: Communicate) -> None:
        self.shards, self._collective = shards, collective

    @staticmethod
    def stack(tensor: torch.Tensor, parts: int, dim: int) -> torch.Tensor:
        """Lay the equal chunks of `dim` one after another along dimension 0."""
        dim %= tensor.ndim
        return (
            tensor.unflatten(dim, (parts, tensor.size(dim) // parts)).movedim(dim, 0).flatten(0, 1) if dim else tensor
        )

    @staticmethod
    def unstack(tensor: torch.Tensor, parts: int, dim: int) -> torch.Tensor:
        """The inverse of `stack`."""
        dim %= tensor.ndim
        if dim == 0:
            return tensor
        return tensor.unflatten(0, (parts, tensor.size(0) // parts)).movedim(0, dim).flatten(dim, dim + 1).contiguous()

    def select(self, tensor: torch.Tensor, placement: Any, parts: int, index: Size) -> torch.Tensor:
        """Replicate to Shard."""
        size = tensor.size(placement.dim)
        if not isinstance(placement, StridedShard):
            return _dense_copy(tensor.narrow(placement.dim, *self.shards.bounds(size, parts, index)))
        positions = torch.arange(self.shards.length(size, placement, parts, index), device=tensor.device)
        return tensor.index_select(placement.dim, self.shards.source(positions, size, placement, parts, index))

    def gather(self, local: torch.Tensor, placement: Any, size: Size, mesh: DeviceMesh, axis: int) -> torch.Tensor:
        """Shard to Replicate, where the whole dimension has `size` elements."""
        parts, dim = mesh.size(axis), placement.dim
        strided = isinstance(placement, StridedShard)
        even = not strided and self.shards.is_even(size, parts)
        longest = self.shards.length(size, placement, parts, 0)
        chunk = local if even else _pad(local, dim, longest)
        gathered = self.unstack(self._collective("all_gather_into_tensor", chunk, mesh.get_group(axis)), parts, dim)
        if strided:
            return gathered.index_select(dim, self._unstride(size, placement, parts, longest, local.device))
        return gathered if even else _dense_copy(gathered.narrow(dim, 0, size))

    def reduce_scatter(
        self, tensor: torch.Tensor, dim: int, reduction: str, mesh: DeviceMesh, axis: int, length: Size | None = None
    ) -> torch.Tensor:
        """Partial to Shard. This rank's `length` follows from its coordinate unless it is given."""
        chunks = self._as_chunks(tensor, dim, mesh.size(axis))
        mine = self._collective("reduce_scatter_tensor", chunks, mesh.get_group(axis), reduction)
        return self._trim(mine, dim, tensor.size(dim), mesh, axis, length)

    def move(self, local: torch.Tensor, dim: int, size: Size, target: int, mesh: DeviceMesh, axis: int) -> torch.Tensor:
        """Shard(dim) to Shard(target), by one all-to-all."""
        parts = mesh.size(axis)
        even = self.shards.is_even(size, parts)
        outgoing = self._as_chunks(local if even else _pad(local, dim, self.shards.chunk(size, parts)), target, parts)
        joined = self.unstack(self._collective("all_to_all_single", outgoing, mesh.get_group(axis)), parts, dim)
        whole = joined if even else _dense_copy(joined.narrow(dim, 0, size))
        return self._trim(whole, target, local.size(target), mesh, axis)

    def broadcast(self, tensor: torch.Tensor, source: Size, mesh: DeviceMesh, axis: int) -> torch.Tensor:
        return self._collective("broadcast", tensor, mesh.get_group(axis), source)

    def _as_chunks(self, tensor: torch.Tensor, dim: int, parts: int) -> torch.Tensor:
        if not self.shards.is_even(tensor.size(dim), parts):
            tensor = _pad(tensor, dim, parts * self.shards.chunk(tensor.size(dim), parts))
        return self.stack(tensor, parts, dim)

    def _trim(
        self, chunk: torch.Tensor, dim: int, size: Size, mesh: Any, axis: int, length: Any = None
    ) -> torch.Tensor:
        if self.shards.is_even(size, mesh.size(axis)):
            return chunk
        if length is None:
            length = self.shards.bounds(size, mesh.size(axis), mesh.get_coordinate()[axis])[1]
        return _dense_copy(chunk.narrow(dim, 0, length))

    def _unstride(self, size: Size, placement: Placement, parts: int, longest: Size, device: Any) -> torch.Tensor:
        """For each global position, where it lies among the gathered and padded strided shards."""
        piece, whole, rest = self.shards.pieces(size, placement)
        chunk, rest_chunk = self.shards.chunk(piece, parts), torch.sym_max(self.shards.chunk(rest, parts), 1)
        position = torch.arange(size, device=device)
        number, within = position // piece, position % piece
        in_whole = number < whole
        owner = torch.where(in_whole, within // chunk, within // rest_chunk)
        share = (piece - owner * chunk).clamp(0, chunk)
        return owner * longest + number * share + torch.where(in_whole, within % chunk, within % rest_chunk)
