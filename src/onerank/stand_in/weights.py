"""Leaves large weights on the host unwritten, so that a model which is built there takes no memory on its way to a GPU.

No program holds a weight's values, so nothing that is compiled can tell.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from onerank._torch.overrides import Overrides
from onerank.stand_in.eager import MOST_ELEMENTS


def leave_unwritten(overrides: Overrides, must_be_exact: Callable[[], bool]) -> None:
    """While `must_be_exact()` nothing is skipped, since a trace must see every op."""

    def is_spared(tensor: torch.Tensor) -> bool:
        return not must_be_exact() and _is_large_on_host(tensor)

    def skip(override: Callable[..., Any], owner: Any, name: str) -> None:
        def write(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            return tensor if is_spared(tensor) else stock(tensor, *args, **kwargs)

        stock = override(owner, name, write)

    def skip_cast(name: str) -> None:
        def cast(weight: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            if not is_spared(weight):
                return stock(weight, *args, **kwargs)
            like = stock(weight.new_empty([0] * weight.ndim), *args, **kwargs)
            if like.dtype == weight.dtype or "memory_format" in kwargs:
                return stock(weight, *args, **kwargs)
            return torch.empty_like(weight, dtype=like.dtype, device=like.device)

        stock = overrides.method(nn.Parameter, name, cast)

    def without_grad(owner: Any, name: str, write: Callable[..., Any]) -> Callable[..., Any]:
        return overrides.function(owner, name, torch.no_grad()(write))

    for name in ("normal_", "uniform_"):
        skip(overrides.method, torch.Tensor, name)
    for name in ("copy_", "fill_", "zero_"):
        skip(overrides.method, nn.Parameter, name)
    skip(without_grad, nn.init, "trunc_normal_")  # which has temporaries as large as the weight
    for name in ("to", "bfloat16", "half", "float"):
        skip_cast(name)


def _is_large_on_host(tensor: torch.Tensor) -> bool:
    """A subclass is not, nor a tensor whose history autograd would keep."""
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and not (tensor.requires_grad and torch.is_grad_enabled())
    return is_plain and tensor.is_cpu and tensor.is_floating_point() and tensor.numel() > MOST_ELEMENTS
