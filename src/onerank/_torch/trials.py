"""What a trial run needs in order to leave autograd and the wrappers as it found them."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from onerank._torch import autograd
from onerank._torch.subclasses import is_wrapped, with_plain


class _Computed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, tensor: list[torch.Tensor]) -> torch.Tensor:
        return tensor[0]

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[None, None]:
        return None, None


def as_computed(tensor: torch.Tensor) -> torch.Tensor:
    """Give it a history that leads to nothing."""
    return _Computed.apply(torch.empty(0, requires_grad=True), [tensor])


def with_own_history(tensor: torch.Tensor) -> torch.Tensor:
    """Another tensor over the same memory. If this one was computed, so is that, but from nothing."""
    with torch.inference_mode(False), torch.enable_grad():
        twin = with_plain(tensor, lambda each: each) if is_wrapped(tensor) else tensor.detach()
        twin = twin if tensor.is_leaf else as_computed(twin)
    vars(twin).update(vars(tensor))
    return twin


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def without_hooks(tensors: Iterable[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
    return autograd.hooks_suspended(each._backward_hooks for each in tensors)


def gradient_dtypes(node: Any) -> set[torch.dtype]:
    """Those of the gradients that a node takes."""
    return {each.dtype for each in node._input_metadata}


def reducers_attributes(owner: Any) -> set[str]:
    """Those that follow the native reducer of `DistributedDataParallel`, which only a plain call advances."""
    progress = "_has_rebuilt_buckets", "_lazy_init_ran", "_static_graph_delay_allreduce_enqueued"
    buffers = "modules_buffers", "named_module_buffers"  # listed anew before each broadcast
    return {*progress, *buffers} if isinstance(owner, DistributedDataParallel) else set()
