"""What `fully_shard` keeps about a module, and how to bypass its hooks."""

from __future__ import annotations

import dataclasses
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from onerank._torch import releases
from onerank._torch.overrides import Overrides

_STATE_MODULE = "torch.distributed.fsdp._fully_shard._fsdp_state"  # already imported wherever FSDP is in use
_UNTRACEABLE = {
    "DistributedDataParallel": "DistributedDataParallel",
    "DDP": "DistributedDataParallel",  # what the composable `replicate` makes of a module
    "FullyShardedDataParallel": "FullyShardedDataParallel",
}

# Each option that capture honours only at its default: the attribute, that default, and the user's name for it.
_DEFAULT_ONLY = (
    ("reduce_grads", True, "set_requires_gradient_sync(False)"),
    ("all_reduce_grads", True, "set_requires_all_reduce(False)"),
    ("_all_reduce_hook", None, "set_all_reduce_hook"),
    ("reduce_scatter_unused_params", False, "set_reduce_scatter_unused_params"),
)
_SWITCHES = (*(name for name, _, _ in _DEFAULT_ONLY), "gradient_divide_factor")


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


class Unit:
    """One `fully_shard` call."""

    def __init__(self, state: Any) -> None:
        self.state = state
        self.policy, self.device = state._mp_policy, state._device
        self._groups = releases.parameter_groups(state)
        self._switches = [name for name in _SWITCHES if all(hasattr(group, name) for group in self._groups)]
        self._read_switches = operator.attrgetter(*self._switches, "_all_gather_comm", "_reduce_scatter_comm")

    def parameters(self) -> list[ShardedParameter]:
        return [self._parameter(group, each) for group in self._groups for each in group.fsdp_params]

    def frees_after_forward(self, is_root: bool) -> bool:
        if self.state._auto_reshard_after_forward:
            return not is_root
        return any(group.post_forward_mesh_info is not None for group in self._groups)

    def switches(self) -> list[Any]:
        """The options that a user can change between calls."""
        return list(map(self._read_switches, self._groups))

    def keep_switches(self, overrides: Overrides) -> None:
        for group in self._groups:
            for name in self._switches:
                overrides.attribute(group, name, getattr(group, name))

    def unsupported_option(self) -> str | None:
        for group in self._groups:
            for attribute, default, name in _DEFAULT_ONLY:
                if getattr(group, attribute, default) is not default:
                    return name
            if type(group.offload_policy).__name__ != "OffloadPolicy":
                return "offload_policy"
            if getattr(group.mesh_info, "is_spmd_mesh", False):
                return "dp_mesh_dims"
            for comm in ("_all_gather_comm", "_reduce_scatter_comm", "_all_reduce_comm"):
                if hasattr(group, comm) and not type(getattr(group, comm)).__name__.startswith("Default"):
                    return "a custom all-gather, reduce-scatter or all-reduce"
            if group.post_forward_mesh_info not in (None, group.mesh_info):
                return "reshard_after_forward=<int>"
            if any(each.unsharded_accumulated_grad is not None for each in group.fsdp_params):
                return "gradients left unreduced by set_requires_gradient_sync(False)"
        return None

    def reshard(self) -> None:
        """Put the sharded parameters back where an eager forward pass left gathered ones."""
        for group in self._groups:
            if not group.is_sharded:
                group._to_sharded()

    def _parameter(self, group: Any, parameter: Any) -> ShardedParameter:
        home, info = parameter._module_info, parameter.mesh_info
        policy = getattr(parameter, "mp_policy", self.policy)  # newer releases keep one for each parameter
        return ShardedParameter(
            homes=[(home.module, home.param_name), *zip(home.shared_modules, home.shared_param_names)],
            dim=parameter.fsdp_placement.dim,
            mesh=info.mesh,
            shard_axis=info.shard_mesh_dim,
            replicate_axis=info.replicate_mesh_dim,
            gathered_spec=releases.gathered_spec(parameter),
            compute_dtype=policy.param_dtype,
            reduce_dtype=policy.reduce_dtype,
            divide_factor=group.gradient_divide_factor,
        )


def unit_of(module: torch.nn.Module) -> Unit | None:
    states = sys.modules.get(_STATE_MODULE)
    state = states and states._get_module_fsdp_state(module)
    return Unit(state) if state else None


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
        groups = sys.modules["torch.distributed.fsdp._fully_shard._fsdp_param_group"].FSDPParamGroup
        for prefetch in ("unshard", "wait_for_unshard", "reshard"):
            overrides.method(groups, prefetch, lambda *_, **__: None)


def override_unshard(overrides: Overrides, replacement: Callable[..., Any]) -> None:
    if module := sys.modules.get("torch.distributed.fsdp._fully_shard._fully_shard"):
        overrides.method(module.FSDPModule, "unshard", replacement)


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


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)
