"""What capturing CUDA graphs needs beyond PyTorch's public interface."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

_native: Any = torch._C
_overridden = contextlib.ExitStack()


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


@functools.cache
def call_before_a_group_ends(callback: Callable[[], None]) -> None:
    """Once, in whichever thread. PyTorch has no hook for `destroy_process_group`."""

    def wrap(stock: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(stock)
        def end(*args: Any, **kwargs: Any) -> None:
            _overridden.close()
            callback()
            stock(*args, **kwargs)

        return end

    _overridden.callback(call_before_a_group_ends.cache_clear)
    for name in ("shutdown", "abort"):
        _overridden.callback(setattr, dist.ProcessGroup, name, vars(dist.ProcessGroup)[name])
        setattr(dist.ProcessGroup, name, wrap(getattr(dist.ProcessGroup, name)))
