"""The ops that lowering puts around a step's own, and those that belong to no larger feature."""

from collections.abc import Sequence
from typing import Any

import torch

from onerank._torch import flags
from onerank._torch.tensors import large_mm
from onerank.errors import Error
from onerank.ops.definition import Definition, define, define_operator

# From this size on a tensor of a bucket has its own message, since packing it would take longer than that.
SENT_ALONE_BYTES = 2**25
# Gloo's rings take one round a member, and its reduce-scatter is a whole all-reduce. Its all-to-all takes one round.
GLOO_DIRECT_MEMBERS = 8
GLOO_DIRECT_BYTES = 2**16


def _check(holds: bool, test: str) -> None:
    if not holds:
        raise Error(f"The step's data breaks an assumption that its ops make about sizes or values: {test}.")


def restrided(tensor: torch.Tensor, strides: Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, strides, dtype=dtype).copy_(tensor)


def conform(tensor: Any, strides: tuple[int, ...], dtype: torch.dtype) -> Any:
    """A real kernel may lay its result out otherwise than its shape rule said, and later code relies on the rule."""
    if tensor is None or (tensor.stride() == strides and tensor.dtype is dtype):
        return tensor
    if tensor.ndim != len(strides) or not tensor.numel():  # a placeholder that only the op's own backward reads
        return tensor
    same = all(size == 1 or ours == theirs for size, ours, theirs in zip(tensor.shape, tensor.stride(), strides))
    return tensor if same and tensor.dtype == dtype else restrided(tensor, strides, dtype)


def _take(items: list[Any]) -> list[Any]:
    """Leave the caller without a reference, so that each item can be freed after its last use."""
    taken = items.copy()
    items.clear()
    return taken


def widens_products(dtype: torch.dtype) -> bool:
    """Whether this GPU's product can give float32 from factors of `dtype`."""
    return dtype != torch.bfloat16 or torch.cuda.get_device_capability() >= (8, 0)


def _wide_mm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.mm(a, b, torch.float32) if widens_products(a.dtype) else (a @ b).float()


def _require_no_offset(tensor: torch.Tensor) -> None:
    """`as_strided` counts from the start of the storage, where a trace takes every input to start."""
    if tensor.storage_offset():
        raise Error("The step calls as_strided on an input that is a view into a larger tensor. Pass a clone of it.")


# These are printed as Python's own syntax.
WAIT = Definition("wait", keeps_order=False)  # takes a collective's handle, and gives its results
# It asks for a wait for its arguments, and is gone once waits are placed.
AWAIT = Definition("await", keeps_order=False, is_capturable=True)
FREE = Definition("free", keeps_order=False)
PACK = Definition("pack", keeps_order=False)  # gives a list of its arguments, for a callee to `take`
MEASURE = Definition("measure", keeps_order=False)  # takes a tensor and an accessor, such as `size(0)`

# Hands its argument's items to the caller, and gives what the caller's backward pass brings back.
SUSPEND = Definition("suspend", keeps_order=False)

CHECK = define("check", _check, keeps_order=False)
CONFORM = define("conform", conform, keeps_order=False)
TAKE = define("take", _take)
CLEAR_UNLESS = define(
    "clear_unless", lambda tensor, is_kept: is_kept or tensor.zero_(), writes=(0,), is_pure=True, keeps_order=False
)
LARGE_MM = define("large_mm", large_mm, shape_rule=torch.mm, is_pure=True)
SET_KERNEL_FLAGS = define("set_kernel_flags", flags.set_kernel_flags)
define_operator("require_no_offset(Tensor tensor) -> ()", _require_no_offset, lambda _: None, is_pure=False)
define_operator(
    "wide_mm(Tensor a, Tensor b) -> Tensor",
    _wide_mm,
    lambda a, b: a.new_empty((a.size(0), b.size(1)), dtype=torch.float32),
    is_continuous=True,
    is_capturable=True,
)
WIDE_MM = torch.ops.onerank.wide_mm.default
