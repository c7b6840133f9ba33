"""What capturing CUDA graphs needs beyond PyTorch's public interface."""

import contextlib
from typing import Any

import torch

_native: Any = torch._C


def unowned(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor on the same memory, which does not keep the allocator from giving that memory out again."""
    memory = tensor.untyped_storage()
    storage = _native._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
    with torch.inference_mode(False):  # so that calls in any mode may write to it
        twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return _with_signs_of(tensor, twin.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride()))


def empty_with_layout(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike `empty_like`, it keeps gaps and overlaps."""
    return _with_signs_of(tensor, tensor.new_empty_strided(tensor.shape, tensor.stride()))


def _with_signs_of(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    if tensor.is_conj() or tensor.is_neg():
        _native._set_conj(other, tensor.is_conj())
        _native._set_neg(other, tensor.is_neg())
    return other


def stop_allocating_from(device: torch.device, pool: Any) -> None:
    """Some releases skip this when a capture fails."""
    with contextlib.suppress(RuntimeError):
        _native._cuda_endAllocateToPool(device.index, pool)
