"""The places where DTensor slices, pads and exchanges shards, and how to put our own rules there."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import _mesh_resources
from torch.distributed.tensor import DTensor, Shard, _api, _collective_utils, _decompositions, _redistribute, _utils
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.distributed.tensor.placement_types import _StridedShard
from torch.fx.experimental.symbolic_shapes import statically_known_true

from onerank._torch import meshes
from onerank._torch.overrides import Overrides, by_position
from onerank._torch.subclasses import is_subclass


def _keep_cached_plans_apart(overrides: Overrides) -> None:
    """Make the trace's specs equal no others, so that no plan, with its local shapes, crosses to or from eager code.

    Clearing the caches would not do. They take equal meshes for one and so decide which mesh's groups eager code uses:
    a rank that forgot them would wait on other groups than its peers.
    """

    class TracedSpec(DTensorSpec):
        def __eq__(self, other: object) -> bool:
            return type(other) is TracedSpec and super().__eq__(other)

        def __hash__(self) -> int:
            return super().__hash__() ^ id(TracedSpec)

    def created(spec: DTensorSpec) -> None:
        stock_created(spec)
        spec.__class__ = TracedSpec

    stock_created = overrides.method(DTensorSpec, "__post_init__", created)
    overrides.attribute(_redistribute, "_planner_cache", {})


def isolate_propagation(overrides: Overrides, unrecorded: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
    """Keep DTensor's planning out of the graph, and its cached local shapes on their own side of the trace."""
    _keep_cached_plans_apart(overrides)

    def plan(propagator: Any, schema: Any) -> Any:
        with unrecorded():
            sizes = [size for spec in schema.args_spec for size in spec.shape if isinstance(size, torch.SymInt)]
            if sizes:
                # Weighing the candidates asks whether each dynamic size would shard well, even if none is chosen.
                with sizes[0].node.shape_env.suppress_guards():
                    chosen = stock_plan(propagator, schema)
                reshapes = schema.op in propagator.op_to_shape_and_stride_idx
                if _suits_any_size(schema, chosen) and (
                    not reshapes or _keeps_cuts(schema.args_spec[0], chosen.output_spec)
                ):
                    return chosen
            return stock_plan(propagator, schema)

    def global_result(*args: Any) -> Any:
        with unrecorded():
            return stock_result(*args)

    _decompose_with_stock_functions(overrides)
    stock_plan = overrides.function(ShardingPropagator, "propagate_op_sharding_non_cached", plan)
    stock_result = overrides.function(ShardingPropagator, "_propagate_tensor_meta_non_cached", global_result)


def _decompose_with_stock_functions(overrides: Overrides) -> None:
    """For an op without a rule, DTensor tries out its decomposition on a mesh of its own, which is not the step's."""

    def replace(name: str) -> None:
        def method(*args: Any) -> Any:
            with meshes.real_tensors():
                return original(*args)

        original = overrides.method(_decompositions.DecompShardingStrategy, name, method)

    for name in filter(
        vars(_decompositions.DecompShardingStrategy).__contains__, ("_get_fake_mesh", "_propagate_through_decomp")
    ):
        replace(name)


def _suits_any_size(schema: Any, chosen: Any) -> bool:
    """Whether a plan moves no data and shards no dynamic dimension, so that no other size could change it."""
    wanted = (chosen.redistribute_schema if chosen.needs_redistribute else schema).args_spec
    moves = (zip(before.placements, after.placements) for before, after in zip(schema.args_spec, wanted))
    if not all(old == new or old.is_replicate() for pairs in moves for old, new in pairs):
        return False
    results = chosen.output_spec if isinstance(chosen.output_spec, list | tuple) else [chosen.output_spec]
    cuts = [(spec, each) for spec in (*wanted, *results) if spec for each in spec.placements]
    return all(type(spec.shape[each.dim]) is int for spec, each in cuts if isinstance(each, Shard | _StridedShard))


def _keeps_cuts(before: Any, after: Any) -> bool:
    """Whether each shard of a reshaped tensor is cut at the same place, whatever the dynamic sizes are."""

    def outer_size(spec: Any, placement: Any) -> Any:
        return math.prod(spec.shape[: placement.dim]) if isinstance(placement, Shard | _StridedShard) else 0

    pairs = zip(before.placements, after.placements)
    return all(statically_known_true(outer_size(before, old) == outer_size(after, new)) for old, new in pairs)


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
        _for_plain_tensors(overrides.method, kind, "_select_split_tensor", select)
        _for_plain_tensors(overrides.method, kind, "_shard_tensor", distribute)
        _for_plain_tensors(overrides.method, kind, "_to_replicate_tensor", gather)
    _for_plain_tensors(overrides.method, Shard, "_reduce_shard_tensor", reduce)
    _for_plain_tensors(overrides.method, Shard, "_to_new_shard_dim", move)
    overrides.method(Shard, "local_shard_size_and_offset", size_and_offset)
    overrides.method(_StridedShard, "local_shard_size_and_offset", strided_size)
    overrides.function(_utils, "_compute_local_shape_and_global_offset", shape_and_offset)
    overrides.function(_collective_utils, "mesh_broadcast", broadcast)
    _for_plain_tensors(overrides.function, functional, "_maybe_view_chunk_cat", rules.unstack)
    _stack_before_scatter(overrides, rules.stack)
    _keep_global_strides(overrides, rules.shards.dense_strides)


def _for_plain_tensors(override: Callable[..., Any], owner: Any, name: str, ours: Callable[..., Any]) -> None:
    """A subclass knows only the ops that stock code gives it. Where those depend on the rank, so does the program."""

    def chosen(*args: Any, **kwargs: Any) -> Any:
        tensor = next(each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor))
        return original(*args, **kwargs) if is_subclass(type(tensor)) else switch(*args, **kwargs)

    original = override(owner, name, chosen)
    switch = by_position(ours, original)


def _stack_before_scatter(overrides: Overrides, stack: Callable[..., torch.Tensor]) -> None:
    """A functional reduce-scatter along a later dimension would take one op for each rank."""

    def scatter(tensor: torch.Tensor, reduction: str, dim: int, group: Any, tag: str = "") -> torch.Tensor:
        if is_subclass(type(tensor)):
            return original(tensor, reduction, dim, group, tag)
        parts = meshes.group_named(functional._resolve_group_name(group, tag)).size()
        return original(stack(tensor, parts, dim), reduction, 0, group, tag)

    if hasattr(functional, "_chunk_or_narrow_cat"):
        _for_plain_tensors(
            overrides.function,
            functional,
            "_chunk_or_narrow_cat",
            lambda tensor, parts, narrow_dim, **_: stack(tensor, parts, narrow_dim),
        )
    else:
        original = overrides.function(functional, "reduce_scatter_tensor", scatter)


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
