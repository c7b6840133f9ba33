"""A tensor without its data, described so that ranks with uneven shards of it agree."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from onerank._torch import modules, subclasses
from onerank._torch import tensors as torch_tensors
from onerank._torch.endings import before_a_group_ends
from onerank._torch.meshes import own_coordinate
from onerank._torch.overrides import stock
from onerank.program.differences import size_path
from onerank.spmd.shards import Shards, stride_order, strides_in_order

Dims = frozenset[int]
ALL: Dims = frozenset([-1])  # every size, and any stride that the sizes do not imply
AS_SHARD = -1


@dataclasses.dataclass(frozen=True)
class Strides:
    """How elements are laid out. A dense tensor is given by its order of dimensions, which suits any size."""

    order: tuple[int, ...] | None = None  # neither field: contiguous
    strides: tuple[int | None, ...] | None = None  # None where it is a number, like a size

    @staticmethod
    def of(shape: Sequence[int], strides: Sequence[int]) -> "Strides":
        def matches(order: Sequence[int]) -> bool:
            dense = strides_in_order(shape, order)
            return all(size == 1 or stride == wanted for size, stride, wanted in zip(shape, strides, dense))

        if 0 in shape or matches(range(len(shape))):
            return Strides()
        order = stride_order(strides)
        return Strides(order=tuple(order)) if matches(order) else Strides(strides=tuple(strides))

    def strides_for(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        return self.strides or strides_in_order(shape, self.order or range(len(shape)))

    def __str__(self) -> str:
        return (
            f"strides {self.strides}".replace("None", "?")
            if self.strides
            else f"strides in order {self.order}"
            if self.order
            else ""
        )


@dataclasses.dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int | None, ...]  # None where it is a number, which a program pins or takes as a symbol
    dtype: torch.dtype
    device: str
    memory: Strides
    is_parameter: bool = False
    requires_grad: bool = False
    is_leaf: bool = True
    gradient_dtype: str = ""  # if it is not the tensor's own
    # For a DTensor:
    mesh: str | None = None
    placements: tuple[Placement, ...] = ()
    shard_order: str = ""
    local_memory: Strides = Strides()
    local_shape: tuple[int, ...] | None = None  # only where the placements do not imply it
    # For a wrapper subclass:
    dispatched: tuple[str, ...] = ()  # the metadata that its class gives by dispatch
    # For a tensor within an uneven shard:
    shard_of: str = ""  # the DTensor's path. A size of `AS_SHARD` is that of its shard in the same dimension.

    @functools.cached_property
    def text(self) -> str:
        sizes = ", ".join({None: "?", AS_SHARD: "shard"}.get(size, str(size)) for size in self.shape)
        parts = [
            f"shape ({sizes}{',' * (len(self.shape) == 1)})",
            f"dtype {str(self.dtype).removeprefix('torch.')}",
            f"device {self.device}",
            str(self.memory),
            "parameter" * self.is_parameter,
            "requires_grad" * self.requires_grad,
            "has a grad_fn" * (not self.is_leaf),
            self.gradient_dtype and f"grad_dtype {self.gradient_dtype}",
            f"placements {self.placements}; on {self.mesh}" if self.mesh else "",
            self.shard_order,
            f"local {self.local_memory}" if self.local_memory != Strides() else "",
            f"local shape {self.local_shape}" if self.local_shape is not None else "",
            self.shard_of and f"within a shard of {self.shard_of}",
            f"dispatches {', '.join(self.dispatched)}" if self.dispatched else "",
        ]
        return "; ".join(filter(None, parts))

    def measures(self, tensor: torch.Tensor, path: str) -> dict[str, int]:
        """The sizes and strides that this description leaves out, by their paths."""
        sizes = {size_path(path, dim): tensor.size(dim) for dim, size in enumerate(self.shape) if size is None}
        strides = enumerate(self.memory.strides or ())
        return sizes | {size_path(path, dim, "stride"): tensor.stride(dim) for dim, each in strides if each is None}

    def shard_shape(self, meshes: Mapping[str, DeviceMesh], shards: Shards) -> Sequence[Any]:
        """Of a DTensor with fixed sizes."""
        mesh = meshes[self.mesh or ""]
        with stock(False):
            return shards.local_shape(self.shape, self.placements, mesh.shape, mesh.get_coordinate() or ())

    def build(
        self,
        allocate: Callable[[Sequence[Any], Sequence[Any]], torch.Tensor],
        shape: Sequence[Any],
        mesh: DeviceMesh | None,
        shards: Shards,
    ) -> torch.Tensor:
        """A tensor of this description and of global `shape`, over storage from `allocate(sizes, strides)`."""
        if mesh is None:
            return allocate(shape, self.memory.strides_for(shape))
        local_shape: Any = self.local_shape
        if local_shape is None:
            local_shape = shards.local_shape(shape, self.placements, mesh.shape, mesh.get_coordinate() or ())
        spec = torch_tensors.make_spec(mesh, self.placements, shape, self.memory.strides_for(shape), self.dtype)
        return torch_tensors.wrap(allocate(local_shape, self.local_memory.strides_for(local_shape)), spec)


def describe(tensor: torch.Tensor, mesh: str | None, dynamic: Dims = frozenset()) -> TensorInfo:
    """`mesh` is the signature's label for a DTensor's mesh. The sizes of the `dynamic` dimensions are left out."""
    sharding = None
    if subclasses.is_subclass(type(tensor)):
        shell = subclasses.Shell.of(tensor)
        info = _describe(shell.shape, shell.strides, shell.dtype, shell.device, _flags(tensor), dynamic, None)
        return dataclasses.replace(info, dispatched=shell.dispatched)
    if isinstance(tensor, DTensor):
        spec, local = torch_tensors.spec_of(tensor), torch_tensors.inner_of(tensor)
        sharding = mesh, spec, own_coordinate(spec.mesh), local.shape, local.stride()
    return _describe(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, _flags(tensor), dynamic, sharding)


def _flags(tensor: torch.Tensor) -> tuple[bool, bool, bool, str]:
    is_special = tensor.requires_grad and tensor.is_leaf and tensor.grad_dtype != tensor.dtype
    gradient_dtype = str(tensor.grad_dtype) if is_special else ""
    return isinstance(tensor, torch.nn.Parameter), tensor.requires_grad, tensor.is_leaf, gradient_dtype


@dataclasses.dataclass(frozen=True)
class UnevenShard:
    """A DTensor's local wrapper. The tensors in it are described by its lengths, so that the ranks agree on them."""

    path: str
    lengths: dict[int, int]  # by dimension, where ranks differ

    @staticmethod
    def of(tensor: DTensor, path: str) -> "UnevenShard | None":
        spec, local = torch_tensors.spec_of(tensor), torch_tensors.inner_of(tensor).shape
        if not (coordinate := own_coordinate(spec.mesh)):
            return None
        ends = [0] * spec.mesh.ndim, [size - 1 for size in spec.mesh.shape], coordinate
        first, last, own = (Shards().local_shape(tensor.shape, spec.placements, spec.mesh.shape, each) for each in ends)
        uneven = [dim for dim in range(len(local)) if first[dim] != last[dim]]
        return UnevenShard(path, {dim: local[dim] for dim in uneven}) if uneven and own == tuple(local) else None

    def applied_to(self, info: TensorInfo) -> TensorInfo:
        shape = tuple(
            AS_SHARD if size == self.lengths.get(dim, AS_SHARD) else size for dim, size in enumerate(info.shape)
        )
        return (
            dataclasses.replace(info, shape=shape, shard_of=self.path) if AS_SHARD in shape and not info.mesh else info
        )


@functools.lru_cache(4096)
def _describe(
    shape: torch.Size, strides: Any, dtype: Any, device: Any, flags: Any, dynamic: Dims, sharding: Any
) -> TensorInfo:
    sizes = tuple(None if dynamic == ALL or dim in dynamic else size for dim, size in enumerate(shape))
    info = TensorInfo(sizes, dtype, device.type, Strides.of(shape, strides), *flags)
    if sharding is None:
        if dynamic == ALL and info.memory.strides:  # those of a slice follow the sizes of what it was cut from
            return dataclasses.replace(
                info, memory=Strides(strides=tuple(None if each > 1 else each for each in strides))
            )
        return info
    mesh, spec, coordinate, local_shape, local_strides = sharding
    implied = coordinate and Shards().local_shape(shape, spec.placements, spec.mesh.shape, coordinate)
    # Eager gives an unevenly sharded gradient global strides that vary by rank, though only their order matters.
    order = Strides.of(shape, strides_in_order(shape, stride_order(strides)))
    local_memory = Strides.of(local_shape, local_strides)
    return dataclasses.replace(
        info,
        memory=order if info.memory.strides and not local_memory.strides and 0 not in strides else info.memory,
        shape=sizes if dynamic != ALL or (tuple(local_shape) == implied and not local_memory.strides) else tuple(shape),
        mesh=mesh,
        placements=spec.placements,
        shard_order=torch_tensors.placement_flags(spec),
        local_memory=local_memory,
        local_shape=None if tuple(local_shape) == implied else tuple(local_shape),
    )


before_a_group_ends(lambda _: _describe.cache_clear())  # its keys hold meshes


@dataclasses.dataclass(frozen=True, eq=False)
class FirstState:
    """Optimizer state that does not exist yet. It is made, as zeros, only when a program that uses it runs."""

    optimizer: torch.optim.Optimizer
    group: dict[str, Any]
    parameter: torch.Tensor
    name: str

    def describe(self, mesh: str | None) -> TensorInfo:
        if self.name == "step":
            counter = modules.step_counter(self.group, self.parameter)
            return describe(counter, None)
        like = describe(self.parameter, mesh)
        return dataclasses.replace(
            like,
            is_parameter=False,
            requires_grad=False,
            gradient_dtype="",
            dispatched=(),
            memory=Strides(like.memory.order),
            local_memory=Strides(like.local_memory.order),
        )

    def create(self, is_used: bool = True) -> torch.Tensor:
        """State that no program will use is left unfilled, and so takes no memory."""

        def zeros(shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
            made = torch.empty_strided(shape, strides, dtype=self.parameter.dtype, device=self.parameter.device)
            return made.zero_() if is_used else made

        state, mesh = self.optimizer.state[self.parameter], getattr(self.parameter, "device_mesh", None)
        for name in () if state else modules.first_state(self.optimizer, self.group):  # all, in the optimizer's order
            if name == "step":
                state[name] = modules.step_counter(self.group, self.parameter)
            else:
                info = dataclasses.replace(self, name=name).describe("")
                state[name] = info.build(zeros, self.parameter.shape, mesh, Shards())
        return state[self.name]
