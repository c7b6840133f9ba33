"""Process-wide and thread-wide state that changes what a step computes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd import profiler
from torch.distributed.tensor import DTensor
from torch.nn.modules import module as nn_module
from torch.optim import optimizer as optim_module
from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils import _device
from torch.utils._python_dispatch import _disable_current_modes

from onerank._torch.flags import kernel_flags, set_kernel_flags

_native: Any = torch._C
_handlers = DTensor._op_dispatcher._custom_op_handlers
_LOG_SOFTMAX = torch.ops.aten._log_softmax.default

GLOBAL_HOOKS: dict[str, Any] = {
    "global forward hooks": nn_module._global_forward_hooks,
    "global forward pre-hooks": nn_module._global_forward_pre_hooks,
    "global backward hooks": nn_module._global_backward_hooks,
    "global backward pre-hooks": nn_module._global_backward_pre_hooks,
    "global optimizer pre-hooks": optim_module._global_optimizer_pre_hooks,
    "global optimizer post-hooks": optim_module._global_optimizer_post_hooks,
}
_NAMES = (
    *("grad mode", "inference mode", "cpu autocast", "cuda autocast", "default dtype", "default device"),
    *("deterministic algorithms", "loss_parallel", "implicit replication", "attention kernels"),
)


def ambient_state() -> dict[str, Any]:
    return dict(zip(_NAMES, ambient_values(), strict=True))


def ambient_values() -> tuple[Any, ...]:
    casts = _native._is_any_autocast_enabled()
    return (
        _native.is_grad_enabled(),
        _native.is_inference_mode_enabled(),
        casts and torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        casts and torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        _native.get_default_dtype(),
        "cpu" if _device.CURRENT_DEVICE is None else _device.CURRENT_DEVICE.type,
        _native._get_deterministic_algorithms(),
        _LOG_SOFTMAX in _handlers,
        _native._get_dtensor_allow_implicit_replication(),
        (
            _native._get_flash_sdp_enabled(),
            _native._get_mem_efficient_sdp_enabled(),
            _native._get_cudnn_sdp_enabled(),
            _native._get_math_sdp_enabled(),
        ),
    )


@contextlib.contextmanager
def as_in(state: dict[str, Any]) -> Iterator[None]:
    """With the settings of an earlier `ambient_state()` that a `with` block around one call commonly makes."""
    setters = [getattr(torch._C, f"_set_sdp_use_{name}") for name in ("flash", "mem_efficient", "cudnn", "math")]
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(state["grad mode"]))
        for device in ("cpu", "cuda"):
            if (dtype := state[f"{device} autocast"]) or torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, dtype or None, enabled=bool(dtype)))
        for setter, now, then in zip(setters, ambient_state()["attention kernels"], state["attention kernels"]):
            stack.callback(setter, now)
            setter(then)
        yield


def function_modes() -> tuple[Any, ...]:
    """Those around the call, but for `torch.device`, which is the default device."""
    if not torch._C._len_torch_function_stack():
        return ()
    return tuple(each for each in _get_current_function_mode_stack() if not isinstance(each, _device.DeviceContext))


def is_watched() -> bool:
    """By a profiler, or for NaNs."""
    return profiler._is_profiler_enabled or (torch.is_anomaly_enabled() and checks_for_nans())


def checks_for_nans() -> bool:
    return torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """For onerank's own work, which the caller's modes must neither see nor change."""
    with without_dispatch_modes(), without_function_modes():
        yield


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        while function_modes():
            stack.enter_context(_pop_mode_temporarily())
        yield


def without_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    return _disable_current_modes() if has_dispatch_mode() else contextlib.nullcontext()


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def caches_casts() -> bool:
    """Whether a weight that autocast casts now may stay in its cache."""
    return _autocast_depth() > 0 or torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Put back what a traced step leaves changed, as `loss_parallel` does when its block raises."""
    handlers, dtype, flags = dict(_handlers), torch.get_default_dtype(), kernel_flags()
    casts = [(each, torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in ("cpu", "cuda")]
    depth = _autocast_depth()
    torch.clear_autocast_cache()
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        torch.clear_autocast_cache()
        for device, is_enabled, cast in casts:
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, cast)
        while _autocast_depth() > depth:
            torch.autocast_decrement_nesting()
        torch.set_default_dtype(dtype)
        set_kernel_flags(**flags)
        _handlers.clear()
        _handlers.update(handlers)
