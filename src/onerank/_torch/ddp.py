"""What `DistributedDataParallel` keeps about a module."""

from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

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


def unsupported_option(wrapper: Any) -> str | None:
    has_hook = (
        wrapper._comm_hooks
        or hasattr(wrapper, "buffer_hook")
        or wrapper.logger._get_ddp_logging_data().strs_map.get("comm_hook")
    )
    options = {
        "a communication hook": has_hook,
        "`mixed_precision`": wrapper.mixed_precision,
        "`join()`": wrapper._join_config.enable,
        "`delay_all_reduce_named_params`": wrapper._delay_all_reduce_params,
    }
    return next((name for name, is_used in options.items() if is_used), None)


def switches(wrapper: Any) -> tuple[Any, ...]:
    """What may turn such an option on between calls."""
    return len(wrapper._comm_hooks), wrapper._join_config.enable


def broadcasts_buffers(wrapper: Any) -> bool:
    return getattr(wrapper, "forward_sync_buffers", None) or vars(wrapper).get("broadcast_buffers", False)


def override_forward(overrides: Overrides, forward: Callable[..., Any]) -> None:
    overrides.function(DistributedDataParallel, "forward", forward)


def calling(inner: Callable[..., Any]) -> dict[str, Any]:
    """The methods of a subclass that calls `inner` in the place of its module."""
    return {"_run_ddp_forward": lambda _, *args, **kwargs: inner(*args, **kwargs)}
