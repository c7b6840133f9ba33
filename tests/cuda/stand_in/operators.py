"""Steps in around PyTorch's CUDA kernels, since the runtime is told only that something was launched."""

import contextlib
import functools
import types
import warnings
from sys import gettrace, settrace

import torch

_NO_KERNEL = ("empty", "resize_", "set_", "record_stream", "is_", "_local_scalar", "_fused_sdp_choice", "_pin_memory")


@contextlib.contextmanager
def intercepted(around):
    """Each op on CUDA becomes `around(op, real, args, kwargs)`, where `real()` runs it."""
    # onerank follows the Python that a step runs, and this stands for native code.
    kernel = types.FunctionType(_kernel.__code__, {**globals(), "__name__": torch.__name__})
    libraries = {space: torch.library.Library(space, "IMPL") for space in ("aten", "fsdp")}
    with warnings.catch_warnings(action="ignore"):
        for full in {*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), "aten::copy_"}:
            space, _, rest = full.partition("::")
            packet, _, overload = rest.partition(".")
            if space in libraries and not packet.startswith(_NO_KERNEL):
                op = getattr(getattr(getattr(torch.ops, space), packet), overload or "default")
                if not op.is_view:
                    ours = functools.partial(kernel, around, op, torch.library.get_kernel(op, "CUDA"))
                    libraries[space].impl(op, ours, "CUDA", with_keyset=True, allow_override=True)
    try:
        yield
    finally:
        for library in libraries.values():
            library._destroy()


def _kernel(around, op, stock, keys, /, *args, **kwargs):
    tracer = gettrace()
    settrace(None)
    try:
        return around(op, lambda: stock.call_boxed(keys, *with_tensors(op, args), **kwargs), args, kwargs)
    finally:
        settrace(tracer)


def by_name(op, args, kwargs):
    return {formal.name: each for formal, each in zip(op._schema.arguments, args)} | kwargs


def with_tensors(op, args):
    """Python is given a number where the dispatcher had a tensor, and `call_boxed` does not turn it back."""

    def as_tensor(number):
        dtype = torch.result_type(next(each for each in args if torch.is_tensor(each)), number)
        return torch.tensor(number, device="cpu", dtype=torch.float64 if dtype.is_floating_point else None).to(dtype)

    return [
        as_tensor(each) if isinstance(each, int | float | complex) and str(formal.type) == "Tensor" else each
        for each, formal in zip(args, op._schema.arguments)
    ]
