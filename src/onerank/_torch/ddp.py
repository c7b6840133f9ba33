"""What `DistributedDataParallel` keeps about a module."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves, tree_map_only

from onerank._torch.overrides import Overrides

# The attributes that bear on what a step computes. The rest serve the reducer, which a compiled step does not use.
SETTINGS = (
    "broadcast_buffers",
    "device_type",
    "find_unused_parameters",
    "forward_sync_buffers",
    "parameters_to_ignore",
    "process_group",
    "require_backward_grad_sync",
    "require_forward_param_sync",
    "static_graph",
    "training",
)
_in_buckets: weakref.WeakKeyDictionary[Any, list[torch.Tensor]] = weakref.WeakKeyDictionary()  # by reducer


def unsupported_option(wrapper: Any) -> str | None:
    has_hook = (
        wrapper._comm_hooks
        or hasattr(wrapper, "buffer_hook")
        or wrapper.logger._get_ddp_logging_data().strs_map.get("comm_hook")
    )
    options = {
        "a communication hook": has_hook,
        "`mixed_precision`": wrapper.mixed_precision,
        "an optimizer in the backward pass": any(
            hasattr(each, "_in_backward_optimizers") for each in wrapper._module_parameters
        ),
        "the Python reducer": wrapper._use_python_reducer,
        "`join()`": wrapper._join_config.enable,
        "`delay_all_reduce_named_params`": wrapper._delay_all_reduce_params,
    }
    return next((name for name, is_used in options.items() if is_used), None)


def switches(wrapper: Any) -> tuple[Any, ...]:
    """What may turn such an option on between calls."""
    return len(wrapper._comm_hooks), wrapper._join_config.enable


def reduced_parameters(
    wrapper: Any, original: Callable[[Any], Any] = lambda each: each
) -> dict[str, torch.Tensor | None]:
    """Those that were trainable when the wrapper was made, by name. None stands for one that the module has lost."""
    if wrapper.reducer not in _in_buckets:  # only the reducer knows, and it allocates its buckets again to tell
        buckets = wrapper.reducer._get_zeros_like_grad_buckets()
        _in_buckets[wrapper.reducer] = [each for bucket in buckets for each in bucket.parameters()]
    held = set(map(id, _in_buckets[wrapper.reducer]))
    found = {name: each for name, each in wrapper.module.named_parameters() if id(original(each)) in held}
    return found if len(found) == len(held) else {**found, "a parameter that was replaced": None}


def reducer_text(wrapper: Any) -> str:
    """Which parameters it averages, as far as they are not simply those that are trainable now."""
    named = wrapper.module.named_parameters()
    usual = {name for name, each in named if each.requires_grad and name not in wrapper.parameters_to_ignore}
    return f"differs from the trainable parameters in {sorted(usual ^ reduced_parameters(wrapper).keys())}"


def tensors_in(output: Any) -> list[torch.Tensor]:
    """Those in a module's result that DDP passes through a node of its own."""
    return [each for each in tree_leaves(output) if isinstance(each, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], output: Any) -> Any:
    return tree_map_only(torch.Tensor, function, output)


def version_of(gradient: torch.Tensor | None) -> tuple[int, int] | None:
    return None if gradient is None else (id(gradient), gradient._version)


def broadcasts_buffers(wrapper: Any) -> bool:
    return getattr(wrapper, "forward_sync_buffers", None) or vars(wrapper).get("broadcast_buffers", False)


def override_forward(overrides: Overrides, forward: Callable[..., Any]) -> None:
    overrides.function(DistributedDataParallel, "forward", forward)


def calling(inner: Callable[..., Any]) -> dict[str, Any]:
    """The methods of a subclass that calls `inner` in the place of its module."""
    return {"_run_ddp_forward": lambda _, *args, **kwargs: inner(*args, **kwargs)}
