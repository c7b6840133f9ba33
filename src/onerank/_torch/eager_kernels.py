"""Steps in around PyTorch's CUDA kernels, since a stand-in for the runtime is told only that something was launched."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from sys import gettrace, settrace  # the stock ones, since capture overrides them
from typing import Any

import torch

from onerank._torch.ops import Operator
from onerank._torch.overrides import Overrides, stock

Around = Callable[[Operator, Callable[[], Any], tuple[Any, ...], dict[str, Any]], Any]

_CPU = torch.device("cpu")
_NO_KERNEL = ("empty", "resize_", "set_", "record_stream", "is_", "_local_scalar", "_fused_sdp_choice", "_pin_memory")
_LAUNCHING_COMPOSITES = ("aten::copy_", "aten::ldexp.Tensor", "aten::ldexp.out", "aten::ldexp_")
NUMBER_ON_GPU = "tensor.device().is_cpu() ||"  # in the error when host code passes Python a number that is on the GPU


@contextlib.contextmanager
def intercepted(around: Around, *composites: str) -> Iterator[None]:
    """On every thread, each op on CUDA becomes `around(op, real, args, kwargs)`, where `real()` runs it.

    An op that has no CUDA kernel of its own is left to those that it calls, unless it is among `composites`.
    """
    libraries = {space: torch.library.Library(space, "IMPL") for space in ("aten", "fsdp")}
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    launching = (each for each in _LAUNCHING_COMPOSITES if not has_kernel(each, "CompositeImplicitAutograd"))
    with warnings.catch_warnings(action="ignore"):
        for full in {*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *launching, *composites}:
            space, _, rest = full.partition("::")
            packet, _, overload = rest.partition(".")
            if space in libraries and not packet.startswith(_NO_KERNEL):
                op = getattr(getattr(getattr(torch.ops, space), packet), overload or "default")
                if not op.is_view:
                    ours = functools.partial(_kernel, around, op, torch.library.get_kernel(op, "CUDA"))
                    libraries[space].impl(op, ours, "CUDA", with_keyset=True, allow_override=True)
    try:
        yield
    finally:
        for library in libraries.values():
            library._destroy()


def _kernel(around: Around, op: Operator, kernel: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    tracer = gettrace()
    settrace(None)  # a trace follows the Python that a step runs, and this stands for native code
    try:
        with stock():
            return around(op, lambda: kernel.call_boxed(keys, *_with_tensors(op, args), **kwargs), args, kwargs)
    finally:
        settrace(tracer)


def _with_tensors(op: Operator, args: Any) -> list[Any]:
    """Python is given a number where the dispatcher had a tensor, and `call_boxed` does not turn it back."""

    def as_tensor(number: Any) -> torch.Tensor:
        dtype = torch.result_type(next(each for each in args if torch.is_tensor(each)), number)
        return torch.tensor(number, device="cpu", dtype=torch.float64 if dtype.is_floating_point else None).to(dtype)

    return [
        as_tensor(each) if isinstance(each, int | float | complex) and str(formal.type) == "Tensor" else each
        for each, formal in zip(args, op._schema.arguments)
    ]


def for_cpu(op: Operator, args: Any) -> Any:
    """The arguments with which Python can call the op again. Most overloads for tensors take no number."""
    return args if torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__) else _with_tensors(op, args)


def on_host(thing: Any) -> Any:
    """What a CPU kernel takes in its place. For a tensor that is a twin on the same memory, which it does not hold."""
    if not isinstance(thing, torch.Tensor):
        return _CPU if isinstance(thing, torch.device) else None if isinstance(thing, torch.Generator) else thing
    if not thing.is_cuda:
        return thing
    memory = thing.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), _CPU, memory.nbytes())
    twin = torch.empty(0, dtype=thing.dtype, device=_CPU)
    twin.set_(storage, thing.storage_offset(), thing.shape, thing.stride())
    return twin.conj() if thing.is_conj() else twin


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """Outside autograd, autocast and any mode."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


def count_devices_by_runtime(overrides: Overrides) -> None:
    """Until CUDA has started PyTorch asks NVML, which knows only of the real GPUs."""
    overrides.attribute(torch.cuda, "_device_count_nvml", lambda: -1)


def profile_only_the_host(overrides: Overrides) -> None:
    """CUPTI reaches into the driver, and crashes on a stand-in."""

    def prepare(profile: Any) -> None:
        profile.kineto_activities = {torch.profiler.ProfilerActivity.CPU}
        stock_prepare(profile)

    stock_prepare = overrides.method(torch.autograd.profiler.profile, "_prepare_trace", prepare)
