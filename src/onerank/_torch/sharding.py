"""The places where DTensor slices, pads and exchanges shards, and how to put our own rules there."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import _mesh_resources
from torch.distributed.tensor import DTensor, Shard, _api, _collective_utils, _redistribute, _utils
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.distributed.tensor.placement_types import _StridedShard

from onerank._torch.overrides import Overrides


def _clear_caches() -> None:
    _clear_sharding_prop_cache()
    _redistribute._gen_transform_infos.cache_clear()
    _redistribute.clear_redistribute_planner_cache()


def isolate_propagation(overrides: Overrides, unrecorded: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
    """Keep DTensor's planning out of the graph, and its cached local shapes on their own side of the trace."""
    _clear_caches()
    overrides.callback(_clear_caches)

    def hide(name: str) -> None:
        def hidden(*args: Any) -> Any:
            with unrecorded():
                return original(*args)

        original = overrides.function(ShardingPropagator, name, hidden)

    hide("propagate_op_sharding_non_cached")
    hide("_propagate_tensor_meta_non_cached")


def override_shard_rules(overrides: Overrides, rules: Any) -> None:
    """Route every placement method that depends on the rank to `rules`, a `spmd.redistribute.Redistributor`."""

    def select(placement: Any, tensor: torch.Tensor, parts: int, index: Any, **_: Any) -> torch.Tensor:
        return rules.select(tensor, placement, parts, index)

    def distribute(placement: Any, tensor: torch.Tensor, mesh: Any, dim: int, src_data_rank: Any = 0) -> torch.Tensor:
        if mesh.get_coordinate() is None:
            return tensor.new_empty(0, requires_grad=tensor.requires_grad)
        if src_data_rank is not None:
            tensor = rules.broadcast(tensor, src_data_rank, mesh, dim)
        return rules.select(tensor, placement, mesh.size(dim), mesh.get_coordinate()[dim])

    def gather(placement: Any, local: torch.Tensor, mesh: Any, dim: int, shape: Any) -> torch.Tensor:
        return rules.gather(local, placement, shape[placement.dim], mesh, dim)

    def reduce(placement: Any, tensor: torch.Tensor, mesh: Any, reduction: str, dim: int) -> torch.Tensor:
        return rules.reduce_scatter(tensor, placement.dim, reduction, mesh, dim)

    def move(placement: Any, local: torch.Tensor, mesh: Any, dim: int, shape: Any, target: int) -> torch.Tensor:
        return rules.move(local, placement.dim, shape[placement.dim], target, mesh, dim)

    def size_and_offset(size: Any, num_chunks: int, rank: Any) -> tuple[Any, Any]:
        return rules.shards.bounds(size, num_chunks, rank)[::-1]

    def strided_size(placement: Any, curr_local_size: Any, num_chunks: int, rank: Any, *_: Any, **__: Any) -> Any:
        return rules.shards.length(curr_local_size, placement, num_chunks, rank), None

    def shape_and_offset(shape: Any, sizes: Any, where: Any, placements: Any, skip_offset: bool = False) -> Any:
        coordinate = [where(dim) for dim in range(len(sizes))] if callable(where) else where
        local = rules.shards.local_shape(shape, placements, sizes, coordinate)
        return local, () if skip_offset else rules.shards.offsets(shape, placements, sizes, coordinate)

    def broadcast(tensor: torch.Tensor, mesh: Any, mesh_dim: int = 0, *_: Any, group_src: int = 0, **__: Any) -> None:
        tensor.detach().copy_(rules.broadcast(tensor.detach(), group_src, mesh, mesh_dim))

    for kind in (Shard, _StridedShard):
        overrides.method(kind, "_select_split_tensor", select)
        overrides.method(kind, "_shard_tensor", distribute)
        overrides.method(kind, "_to_replicate_tensor", gather)
    overrides.method(Shard, "_reduce_shard_tensor", reduce)
    overrides.method(Shard, "_to_new_shard_dim", move)
    overrides.method(Shard, "local_shard_size_and_offset", size_and_offset)
    overrides.method(_StridedShard, "local_shard_size_and_offset", strided_size)
    overrides.function(_utils, "_compute_local_shape_and_global_offset", shape_and_offset)
    overrides.function(_collective_utils, "mesh_broadcast", broadcast)
    overrides.function(functional, "_maybe_view_chunk_cat", rules.unstack)
    overrides.function(
        functional,
        "_chunk_or_narrow_cat",
        lambda tensor, parts, narrow_dim, **_: rules.stack(tensor, parts, narrow_dim),
    )
    _keep_global_strides(overrides, rules.shards.dense_strides)


def _keep_global_strides(overrides: Overrides, dense_strides: Callable[..., tuple[Any, ...]]) -> None:
    """Stock code scales a gradient's local strides by the mesh size, which varies by rank for uneven shards."""

    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[Any, None]:
        if gradient is None:
            return None, None
        spec = ctx.dtensor_spec
        placements = ctx.grad_placements or _api._normalize_placements_for_grad(spec.placements)
        stride = dense_strides(spec.shape, like=gradient)
        return DTensor.from_local(gradient, spec.mesh, placements, shape=spec.shape, stride=stride), None

    overrides.method(_api._ToTorchTensor, "backward", backward)


def override_random_factories(overrides: Overrides) -> None:
    """Make `torch.distributed.tensor.rand` and `randn` fill an empty DTensor, which our random rules then see."""

    def create(factory: Any, size: Any, device_mesh: Any = None, placements: Any = None, **options: Any) -> DTensor:
        if factory not in (torch.rand, torch.randn):
            return original(factory, size, device_mesh, placements, **options)
        mesh = device_mesh or _mesh_resources.get_current_mesh()
        empty = original(torch.empty, size, mesh, placements, **{**options, "requires_grad": False})
        filled = empty.uniform_() if factory is torch.rand else empty.normal_()
        return filled.requires_grad_(options["requires_grad"])

    original = overrides.function(_api, "_dtensor_init_helper", create)
