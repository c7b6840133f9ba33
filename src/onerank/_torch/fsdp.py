"""What `fully_shard` keeps about a module, and how to bypass its hooks."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.device_mesh import DeviceMesh

from onerank._torch import autograd, releases
from onerank._torch.overrides import Overrides
from onerank._torch.subclasses import is_wrapped
from onerank._torch.tensors import local_of
from onerank.errors import Refusal

_STATE_MODULE = "torch.distributed.fsdp._fully_shard._fsdp_state"  # already imported wherever FSDP is in use
_UNTRACEABLE = {
    "DDP": "module under the composable `replicate`",
    "FullyShardedDataParallel": "FullyShardedDataParallel",
}

# Each option that capture honours only at its default: the attribute, that default, and the user's name for it.
_DEFAULT_ONLY = (
    ("_all_reduce_hook", None, "set_all_reduce_hook"),
    ("reduce_scatter_unused_params", False, "set_reduce_scatter_unused_params"),
)
_FIXED_SWITCHES = (*(name for name, _, _ in _DEFAULT_ONLY), "gradient_divide_factor")
BACKWARD_SWITCHES = ("reduce_grads", "all_reduce_grads", "reshard_after_backward")  # which a step may set
_SWITCH_SETTERS = ("set_requires_gradient_sync", "set_requires_all_reduce", "set_reshard_after_backward")
_BACKWARD_OPTIONS = ("grad_tensors", "keep_graph", "create_graph", "inputs", "allow_unreachable", "accumulate_grad")
UNREDUCED = "unsharded_accumulated_grad"


@dataclasses.dataclass(frozen=True)
class ShardedParameter:
    """Where one parameter lives and how it is sharded."""

    homes: list[tuple[torch.nn.Module, str]]
    dim: int
    mesh: DeviceMesh
    shard_axis: int | None
    replicate_axis: int | None
    gathered_spec: Any  # its DTensor layout once gathered, under tensor parallelism
    compute_dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None
    divide_factor: float | None
    unreduced_axes: Collection[int]  # of that layout's mesh: those that FSDP itself reduces over
    gradient_placements: tuple[Any, ...] | None  # in that layout, if the module computes on the local tensor
    sharded: torch.Tensor
    unreduced: Any  # its attribute `UNREDUCED` is the gradient from passes without sync
    state: Any  # FSDP's own

    @property
    def whole_layout(self) -> tuple[Sequence[int], Sequence[int]]:
        """The local sizes and strides once it is gathered."""
        return self.state._orig_size, self.state._contiguous_orig_stride

    def before_gather(self, shard: Any) -> tuple[Sequence[Any], Any]:
        """Call the shard's `fsdp_pre_all_gather`, in whichever of its two forms it has."""
        mesh, state = self.state.shard_mesh_from_root, self.state
        if len(inspect.signature(shard.fsdp_pre_all_gather).parameters) == 1:
            return shard.fsdp_pre_all_gather(mesh)
        return shard.fsdp_pre_all_gather(mesh, *self.whole_layout, state._module_info.module, state.mp_policy)


def has_extension(shard: torch.Tensor) -> bool:
    return hasattr(shard, "fsdp_pre_all_gather")


class _OnGatheredParameter:
    """Newer releases keep an unreduced gradient as the gathered parameter's `.grad`."""

    def __init__(self, group: Any, parameter: Any) -> None:
        self._group, self._parameter, self._traced = group, parameter, None

    @property
    def unsharded_accumulated_grad(self) -> Any:
        return self._parameter.unsharded_accumulated_grad if self._traced is None else self._traced

    @unsharded_accumulated_grad.setter
    def unsharded_accumulated_grad(self, gradient: Any) -> None:
        self._traced = gradient if gradient is not None and isinstance(local_of(gradient), FakeTensor) else None
        if self._traced is not None or gradient is self._parameter.unsharded_accumulated_grad:
            return
        if not hasattr(self._parameter, "_unsharded_param"):  # FSDP makes it in its first gather
            self._group.lazy_init()
            self._group.unshard()
            self._group.wait_for_unshard()
            self._group._to_sharded()
        self._parameter._unsharded_param.grad = gradient


class Unit:
    """One `fully_shard` call."""

    def __init__(self, state: Any) -> None:
        self.state = state
        self.policy, self.device = state._mp_policy, state._device
        self.groups = releases.parameter_groups(state)
        self._switches = [name for name in _FIXED_SWITCHES if all(hasattr(group, name) for group in self.groups)]
        self._read_switches = operator.attrgetter(*self._switches, "_all_gather_comm", "_reduce_scatter_comm")

    def parameters(self) -> list[ShardedParameter]:
        return [self._parameter(group, each) for group in self.groups for each in group.fsdp_params]

    @property
    def is_running(self) -> bool:
        return is_running(self.state)

    @property
    def may_be_root(self) -> bool:
        return self.state._is_root is not False

    @property
    def syncs(self) -> bool:
        return all(group.reduce_grads for group in self.groups)

    @property
    def frees_after_backward(self) -> bool:
        return all(group.reshard_after_backward for group in self.groups)

    def frees_after_forward(self, is_root: bool) -> bool:
        if self.state._auto_reshard_after_forward:
            return not is_root
        return any(group.post_forward_mesh_info is not None for group in self.groups)

    @property
    def keeps_a_part(self) -> bool:
        """After the forward pass, where `reshard_after_forward` is a number."""
        return any(each.post_forward_mesh_info not in (None, each.mesh_info) for each in self.groups)

    def holds(self, other: Unit) -> bool:
        """Whether `other` is this unit, or within it."""
        return id(other.state._modules[0]) in self._module_ids

    @functools.cached_property
    def _module_ids(self) -> set[int]:
        return {id(each) for module in self.state._modules for each in module.modules()}

    def switches(self) -> list[Any]:
        """The options that a user can change between calls."""
        return [*map(self._read_switches, self.groups), *(each.post_forward_mesh_info for each in self.groups)]

    def eager_gradients(self) -> list[Any]:
        """The gathered parameters on which eager code has left a gradient or a hook."""
        return [id(each) for each in self._gathered() if each.grad is not None or has_hooks(each)]

    def _gathered(self) -> list[torch.Tensor]:
        gathered = (getattr(each, "_unsharded_param", None) for group in self.groups for each in group.fsdp_params)
        return [each for each in gathered if each is not None]

    @property
    def modules_to_run(self) -> set[torch.nn.Module]:
        """Where several were sharded together and only some have run, the others."""
        return self.state._modules_to_run_forward

    def keep_switches(self, overrides: Overrides) -> None:
        for owner in (self.state, *self.groups):
            overrides.callback(vars(owner).update, dict(vars(owner)))

    def unsupported_option(self) -> str | None:
        for group in self.groups:
            for attribute, default, name in _DEFAULT_ONLY:
                if getattr(group, attribute, default) is not default:
                    return name
            if type(group.offload_policy).__name__ != "OffloadPolicy":
                return "offload_policy"
            if group.reduce_grads and not group.all_reduce_grads:
                return "set_requires_all_reduce(False)"
            for comm in ("_all_gather_comm", "_reduce_scatter_comm", "_all_reduce_comm"):
                if hasattr(group, comm) and not type(getattr(group, comm)).__name__.startswith("Default"):
                    return "a custom all-gather, reduce-scatter or all-reduce"
        return "a hook on a gathered parameter" if any(map(has_hooks, self._gathered())) else None

    def reshard(self) -> None:
        """Put the sharded parameters back where an eager forward pass left gathered ones.

        Gradients that it left on those move to where FSDP keeps them under mixed precision, which it also accepts.
        """
        for group in (group for group in self.groups if group.is_unsharded):
            _check_nothing_is_lost(group)
        for group in self.groups:
            for each in (each for each in group.fsdp_params if UNREDUCED in vars(each)):
                if (gathered := getattr(each, "_unsharded_param", None)) is not None and gathered.grad is not None:
                    each.unsharded_accumulated_grad, gathered.grad = gathered.grad, None
            if not group.is_sharded:
                group._to_sharded()

    def _parameter(self, group: Any, parameter: Any) -> ShardedParameter:
        home, info = parameter._module_info, parameter.mesh_info
        policy = getattr(parameter, "mp_policy", self.policy)  # newer releases keep one for each parameter
        unreduced, reduce_dtype = parameter, policy.reduce_dtype
        if UNREDUCED not in vars(parameter):
            unreduced = vars(parameter).setdefault("onerank_unreduced", _OnGatheredParameter(group, parameter))
            reduce_dtype = reduce_dtype or parameter.sharded_param.grad_dtype
        return ShardedParameter(
            homes=[(home.module, home.param_name), *zip(home.shared_modules, home.shared_param_names)],
            dim=parameter.fsdp_placement.dim,
            mesh=info.mesh,
            shard_axis=info.shard_mesh_dim,
            replicate_axis=info.replicate_mesh_dim,
            gathered_spec=releases.gathered_spec(parameter),
            compute_dtype=policy.param_dtype,
            reduce_dtype=reduce_dtype,
            divide_factor=group.gradient_divide_factor,
            unreduced_axes=getattr(parameter, "_dp_dim_indices", ()),
            gradient_placements=getattr(parameter, "_spmd_grad_placements", None),
            sharded=parameter.sharded_param,
            unreduced=unreduced,
            state=parameter,
        )


def _check_nothing_is_lost(group: Any) -> None:
    """A program gathers afresh, where eager's next forward pass would go on with what is gathered."""
    for each in group.fsdp_params:
        if each._unsharded_param.grad is not None and group.reduce_grads and group._post_forward_indices:
            raise Refusal(
                "an earlier backward pass has left FSDP2's gradients unreduced. Have the module return the tensors "
                "for the loss."
            )
        if not _matches_shard(each):
            raise Refusal(
                "FSDP2's parameters are gathered, and may differ from their shards. Call `reshard()` on the module "
                "first."
            )


def _matches_shard(parameter: Any) -> bool:
    if is_wrapped(parameter.sharded_param):  # only its class knows what it makes of a shard
        return False
    whole, shard = local_of(parameter._unsharded_param).detach(), local_of(parameter.sharded_param).detach()
    group = getattr(parameter.mesh_info, "shard_process_group", None)
    if not shard.numel() or (group and torch.distributed.get_backend(group) == "fake"):  # which gathers no values
        return True
    own = whole.chunk(group.size(), parameter.fsdp_placement.dim)[group.rank()] if group else whole
    return torch.equal(own, shard.to(own))


def unit_of(module: torch.nn.Module) -> Unit | None:
    states = sys.modules.get(_STATE_MODULE)
    state = states and states._get_module_fsdp_state(module)
    return Unit(state) if state else None


def is_running(state: Any) -> bool:
    """Within its own hooks, where the module holds gathered parameters like any other's."""
    return state._training_state.name in ("FORWARD", "PRE_BACKWARD")


def switches_and_gradients(state: Any) -> tuple[Any, ...]:
    return (unit := Unit(state)).switches(), unit.eager_gradients()


def has_hooks(tensor: Any) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def around_backward(
    overrides: Overrides, context: Callable[[list[Any], Sequence[Any], bool], AbstractContextManager[None]]
) -> None:
    """Run each backward pass within `context(root nodes, inputs, whether it accumulates)`."""

    def backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        nodes = list(map(autograd.node_of, roots))
        given = dict(zip(_BACKWARD_OPTIONS, args), **kwargs)
        with context(nodes, given.get("inputs", ()), given.get("accumulate_grad", False)):
            return original(roots, *args, **kwargs)

    original = overrides.function(torch.autograd.graph, "_engine_run_backward", backward)


def is_state(value: Any) -> bool:
    states = sys.modules.get(_STATE_MODULE)
    return states is not None and isinstance(value, states.FSDPState)


def untraceable_wrapper(module: torch.nn.Module) -> str | None:
    """The kind of data parallelism that averages this module's gradients where no trace can see it."""
    return next(filter(None, (_UNTRACEABLE.get(kind.__name__) for kind in type(module).__mro__)), None)


def bypass_hooks(overrides: Overrides, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """Call `before(state, args, kwargs)` and `after(state, output)` in place of FSDP's forward hooks."""
    if states := sys.modules.get(_STATE_MODULE):
        overrides.function(states.FSDPState, "_pre_forward", lambda state, _, *inputs: before(state, *inputs))
        overrides.function(states.FSDPState, "_post_forward", lambda state, _, __, output: after(state, output))


def override_controls(
    overrides: Overrides,
    unshard: Callable[[Unit], None],
    reshard: Callable[[Unit], None],
    before_switch: Callable[[], None],
    on_setting: Callable[[Any, str, tuple[Any, ...], dict[str, Any]], None],
) -> None:
    """`before_switch` precedes a change to `BACKWARD_SWITCHES`, and `on_setting` is told of any other setter's call."""
    if (module := sys.modules.get("torch.distributed.fsdp._fully_shard._fully_shard")) is None:
        return

    def start_unshard(owner: Any, async_op: bool = False) -> Any:
        unshard(Unit(owner._get_fsdp_state()))
        return module._UnshardHandleImpl(None) if async_op else None

    def replace(name: str) -> None:
        def switch(owner: Any, /, *args: Any, **kwargs: Any) -> None:
            before_switch() if name in _SWITCH_SETTERS else on_setting(owner, name, args, kwargs)
            original(owner, *args, **kwargs)

        original = overrides.method(module.FSDPModule, name, switch)

    overrides.method(module.FSDPModule, "unshard", start_unshard)
    overrides.method(module.FSDPModule, "reshard", lambda owner: reshard(Unit(owner._get_fsdp_state())))
    for name in [name for name in vars(module.FSDPModule) if name.startswith("set_")]:
        replace(name)
    overrides.method(module.FSDPModule, "set_is_last_backward", lambda *_, **__: None)  # a program always finishes


def share_state(module: torch.nn.Module, twin: torch.nn.Module) -> None:
    """Let FSDP find its state from another object that stands for the same module."""
    if unit := unit_of(module):
        sys.modules["torch.distributed._composable_state"]._insert_module_state(twin, unit.state)


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Map over the tensors of a module's inputs or outputs, through the containers that FSDP looks into."""
    from torch.distributed.utils import _apply_to_tensors

    return _apply_to_tensors(function, value)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors in a module's output, which is left as it is."""
    if isinstance(value, torch.Tensor):
        return [value]
    if dataclasses.is_dataclass(value) and not isinstance(value, dict):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [tensor for child in children for tensor in tensors_in(child)]


def chunk_lazily(overrides: Overrides) -> None:
    """`fully_shard` cuts a chunk of each parameter for every rank, and looks at two of them."""
    from torch.distributed.fsdp._fully_shard import _fsdp_common

    def chunks(tensor: torch.Tensor, num_chunks: int, dim: int) -> Any:
        return _Chunks(tensor, num_chunks, dim) if tensor.size(dim) else original(tensor, num_chunks, dim)

    original = overrides.function(_fsdp_common, "_chunk_with_empty", chunks)


@dataclasses.dataclass(frozen=True)
class _Chunks:
    tensor: torch.Tensor
    count: int
    dim: int

    def __getitem__(self, index: int) -> torch.Tensor:
        size = self.tensor.size(self.dim)
        length = -(-size // self.count)
        start = range(self.count)[index] * length
        return (
            self.tensor.narrow(self.dim, start, min(length, size - start)) if start < size else self.tensor.new_empty(0)
        )
