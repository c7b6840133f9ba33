"""The insides of modules and optimizers."""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad
from torch.optim.optimizer import _foreach_supported_types, _get_scalar_dtype

from onerank._torch import releases
from onerank._torch.overrides import Overrides

REGISTRIES = PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
UNSAVED_BUFFERS = "_non_persistent_buffers_set"
STEP_WAS_CALLED = "_opt_called"  # how a scheduler learns that the optimizer has stepped

# Tables keyed by a process-wide counter, so that only the order of their entries means anything.
HOOK_TABLES = frozenset(
    {
        "_forward_hooks",
        "_forward_pre_hooks",
        "_backward_hooks",
        "_backward_pre_hooks",
        "_optimizer_step_pre_hooks",
        "_optimizer_step_post_hooks",
    }
)
HOOK_OPTIONS = {
    "_forward_hooks_with_kwargs": "_forward_hooks",
    "_forward_hooks_always_called": "_forward_hooks",
    "_forward_pre_hooks_with_kwargs": "_forward_pre_hooks",
}
_BOOKKEEPING = (
    "__composable_api",
    "_compiled_call_impl",
    "_is_hf_initialized",
    "_load_state_dict_",
    "_need_device_dtype_check",
    "_non_persistent_buffers_set",
    "_optimizer_load_state_dict_",
    "_optimizer_state_dict_",
    "_state_dict_",
    "_warned_capturable",
    "_zero_grad_profile_name",
    STEP_WAS_CALLED,
)


@functools.cache
def is_bookkeeping(attribute: str) -> bool:
    """Whether this attribute of a module or optimizer has no bearing on what a step computes."""
    return attribute.startswith(_BOOKKEEPING)


def hook_options(module: Any) -> dict[str, list[bool]]:
    """For each option that is in use, which hooks have it."""
    table = vars(module)
    return {
        name: [key in table[name] for key in table[hooks]] for name, hooks in HOOK_OPTIONS.items() if table.get(name)
    }


def is_scheduler_wrapper(value: Any) -> bool:
    return hasattr(value, "_wrapped_by_lr_sched")


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def first_state(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> tuple[str, ...]:
    """The state that the Adam family creates, all zeros, in a parameter's first step. Empty for others."""
    if class_that_makes_first_state(optimizer) is None:
        return ()
    return ("step", "exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else []))


def around_first_state(
    overrides: Overrides, kind: type, context: Callable[[Any, dict[str, Any]], contextlib.AbstractContextManager[Any]]
) -> None:
    """`context(optimizer, group)` encloses the method in which optimizers of the Adam family use their state."""

    def initialise(optimizer: Any, group: dict[str, Any], *lists: Any, **options: Any) -> Any:
        with context(optimizer, group):
            return original(optimizer, group, *lists, **options)

    original = overrides.method(kind, "_init_group", initialise)


def class_that_makes_first_state(optimizer: torch.optim.Optimizer) -> type | None:
    """None unless it is of the Adam family."""
    kind: Any = next((base for base in type(optimizer).__mro__ if "_init_group" in vars(base)), None)
    stock = inspect.unwrap(torch.optim.Adam._init_group)  # `torch.compile` wraps both
    return kind if kind and inspect.unwrap(kind._init_group) is stock else None


def step_counter(group: dict[str, Any], parameter: torch.Tensor) -> torch.Tensor:
    host = torch.get_default_device() if releases.IS_BEFORE_2_13 else "cpu"
    device = parameter.device if group["capturable"] or group["fused"] else host
    return torch.zeros((), dtype=_get_scalar_dtype(is_fused=group["fused"]), device=device)


def _with_one_count(overrides: Overrides, module: Any, update: Callable[..., None]) -> Callable[..., None]:
    """RAdam branches on each parameter's step count. Where all are equal, one branch serves."""

    def shared(*lists: Any, **options: Any) -> None:
        counts = lists[-1]
        with Overrides() as for_this_call:
            if len(counts) > 1 and (torch.stack(counts) == counts[0]).all():
                first = (counts[0] + 1).item()
                for_this_call.method(module, "_get_value", lambda _: first)
            update(*lists, **options)

    return shared


def _in_tensors(overrides: Overrides, module: Any, update: Callable[..., None]) -> Callable[..., None]:
    """ASGD branches on each parameter's state, but not in its form for CUDA graphs."""

    def capturable(parameters: list[torch.Tensor], *lists: Any, **options: Any) -> None:
        update(parameters, *lists, **{**options, "capturable": True})

    overrides.method(module, "_get_capturable_supported_devices", lambda *_, **__: ["cpu", "cuda"])
    return capturable


_ADAPTERS = {"radam": _with_one_count, "asgd": _in_tensors}


def optimizer_namespaces() -> list[dict[str, Any]]:
    return [vars(module) for name, module in list(sys.modules.items()) if name.startswith("torch.optim.")]


def around_total_norm(overrides: Overrides, context: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
    def total_norm(*args: Any, **kwargs: Any) -> Any:
        with context():
            return original(*args, **kwargs)

    original = overrides.method(clip_grad, "_get_total_norm", total_norm)


def _is_as_defined(update: str, parameters: list[torch.Tensor], options: dict[str, Any]) -> bool:
    if options.get("found_inf") is not None or options.get("grad_scale") is not None:
        return False
    if update.startswith("_fused"):  # it computes in single precision at least
        return not any(each.dtype in (torch.float16, torch.bfloat16) for each in parameters)
    return not options.get("nesterov")  # which adds the momentum to the gradients themselves


def update_one_tensor_at_a_time(overrides: Overrides, run: Callable[..., None]) -> None:
    """Trace `foreach` and `fused` updates by their plain definitions; lowering does the fusing.

    `run(update, lists, options)` calls such a definition.

    On a GPU fused updates keep their kernels, and so do the foreach updates of Adam and SGD: there each launch counts.
    So do those that differ from their plain definitions.
    """

    def plain_on_cpu(module: Any, name: str, plain: Callable[..., None]) -> None:
        def update(parameters: list[torch.Tensor], *args: Any, **kwargs: Any) -> None:
            is_plain = all(each.is_cpu for each in parameters) and _is_as_defined(name, parameters, kwargs)
            (plain if is_plain else stock)(parameters, *args, **kwargs)

        stock = overrides.method(module, name, update)

    def through_run(plain: Callable[..., None]) -> Callable[..., None]:
        def update(*lists: Any, **options: Any) -> None:
            is_usual = all(isinstance(each, list) for each in lists) and not options.get("differentiable")
            run(plain, lists, options) if is_usual else plain(*lists, **options)

        return update

    def joins_norms(tensors: list[torch.Tensor], device: torch.device) -> bool:
        return device.type == "cuda" and not any(isinstance(each, DTensor) for each in tensors)

    overrides.method(clip_grad, "_has_foreach_support", joins_norms)
    _foreach_supported_types.append(FakeTensor)  # so that an optimizer picks the form that it would in eager
    overrides.callback(_foreach_supported_types.remove, FakeTensor)
    for name, module in list(sys.modules.items()):
        algorithm = name.removeprefix("torch.optim.").lstrip("_")
        if name.startswith("torch.optim.") and (plain := getattr(module, f"_single_tensor_{algorithm}", None)):
            adapt = _ADAPTERS.get(algorithm)
            plain = adapt(overrides, module, plain) if adapt else through_run(plain)
            overrides.method(module, f"_single_tensor_{algorithm}", plain)
            if algorithm in ("adam", "sgd"):
                plain_on_cpu(module, f"_multi_tensor_{algorithm}", plain)
            elif hasattr(module, f"_multi_tensor_{algorithm}"):
                overrides.method(module, f"_multi_tensor_{algorithm}", plain)
            if hasattr(module, f"_fused_{algorithm}"):
                plain_on_cpu(module, f"_fused_{algorithm}", plain)


def override_foreach_adam(overrides: Overrides, update: Callable[..., bool]) -> None:
    """`update(kernel, lists, options)` says whether it has taken over. `kernel` is the fused one for those options."""

    def call(*lists: Any, **options: Any) -> None:
        packet = torch.ops.aten._fused_adamw_ if options.get("decoupled_weight_decay") else torch.ops.aten._fused_adam_
        if not update(packet.default, lists, options):
            stock(*lists, **options)

    stock = overrides.method(sys.modules["torch.optim.adam"], "_multi_tensor_adam", call)


def override_truncated_normal(overrides: Overrides, fill: Callable[..., torch.Tensor]) -> None:
    overrides.function(torch.nn.init, "_no_grad_trunc_normal_", fill)


def around_module_calls(
    overrides: Overrides, context: Callable[[torch.nn.Module], contextlib.AbstractContextManager[Any]]
) -> None:
    def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with context(module):
            return original(module, *args, **kwargs)

    original = overrides.method(torch.nn.Module, "_call_impl", call)


def hooks_a_node(module: torch.nn.Module) -> bool:
    """Whether it has the older kind of backward hook, which is put on the node that made its result."""
    return bool(torch.nn.Module._get_backward_hooks(module)[1])  # a TorchScript module's own raises


def is_looking_up_an_entry(frame: types.FrameType) -> bool:
    """Whether it reads a module's `__dict__` only to find a parameter, a buffer or a child."""
    return frame.f_code is torch.nn.Module.__getattr__.__code__


def script_attributes(module: torch.jit.ScriptModule) -> dict[str, Any]:
    """Those of a TorchScript module and its children, which live outside Python."""
    found = torch._C._jit_debug_module_iterators(module._c)["named_attributes_r"]  # type: ignore[attr-defined]
    return {name: value for name, value in found if not isinstance(value, torch._C.ScriptModule)}


def script_methods(module: Any) -> dict[str, Any]:
    return {name: module._c._get_method(name) for name in module._c._method_names()}
