"""Grouped matrix products: one form reads its offsets on the host, and one leaves them on the GPU."""

import itertools

import torch

from onerank._torch.tensors import assert_on_device, stock_grouped_mm
from onerank.errors import Error
from onerank.ops.definition import define_operator

_ALIGNMENT = 8  # elements of bfloat16 in 16 bytes


def _group_bounds(ends: torch.Tensor, limit: int) -> torch.Tensor:
    """Check a grouped product's offsets, and put a 0 before them."""
    bounds = [0, *ends.tolist()]
    for group, (start, end) in enumerate(itertools.pairwise(bounds)):
        if end < start:
            raise Error(
                f"grouped_mm: offs[{group}] is {end}, below the {start} before it. "
                "Offsets are the running total of the group sizes, so they must never decrease."
            )
        if end > limit:
            raise Error(
                f"grouped_mm: offs[{group}] is {end}, past the end of the {limit} elements that the groups divide. "
                f"Offsets must be at most {limit}."
            )
    return torch.tensor(bounds, dtype=torch.int32, device=ends.device)


def _grouped_shape(a: torch.Tensor, b: torch.Tensor, groups: int) -> list[int]:
    """The result has a dimension for the groups unless they divide its rows or its columns."""
    return [*([groups] if a.ndim == b.ndim else []), a.size(-2), b.size(-1)]


def _has_aligned_rows(tensor: torch.Tensor) -> bool:
    """Whether it is row-major, and each row starts at a multiple of 16 bytes, as the stock kernel needs."""
    *outer, inner = tensor.stride()
    is_aligned = tensor.data_ptr() % 16 == 0 and all(stride % _ALIGNMENT == 0 for stride in outer)
    return is_aligned and inner == 1 and outer[-1] >= tensor.size(-1)


def _stock_kernel_applies(a: torch.Tensor, b: torch.Tensor) -> bool:
    is_usual = a.dtype == torch.bfloat16 and (a.ndim, b.ndim) == (2, 3) and min(*a.shape, *b.shape) > 1
    is_aligned = _has_aligned_rows(a) and (_has_aligned_rows(b) or _has_aligned_rows(b.mT))
    return is_usual and is_aligned and b.size(-1) % _ALIGNMENT == 0


def _grouped_mm(a: torch.Tensor, b: torch.Tensor, bounds: torch.Tensor) -> torch.Tensor:
    """Group `g` spans `bounds[g]` to `bounds[g + 1]`. Whatever no group covers is zero."""
    edges = bounds.tolist()
    if edges[0] == 0 and _stock_kernel_applies(a, b):
        out = stock_grouped_mm(a, b, bounds[1:].clone())
    else:
        out = a.new_empty(_grouped_shape(a, b, len(edges) - 1))
        for group, (start, end) in enumerate(itertools.pairwise(edges)):
            if a.ndim == b.ndim:
                torch.mm(a[:, start:end], b[start:end], out=out[group])
            elif a.ndim == 2:
                torch.mm(a[start:end], b[group], out=out[start:end])
            else:
                out[:, start:end] = a[group] @ b[:, start:end]
    if a.ndim != b.ndim:
        ragged = out if a.ndim == 2 else out.T
        ragged[: edges[0]].zero_()
        ragged[edges[-1] :].zero_()
    return out


def _gpu_group_bounds(ends: torch.Tensor, limit: int) -> torch.Tensor:
    """The bounds are valid even where the offsets are not, so no later kernel reads out of bounds."""
    given = torch.nn.functional.pad(ends, (1, 0))
    bounds = given.clamp(0, limit).cummax(0).values
    assert_on_device((bounds == given).all(), "grouped_mm: offsets must never decrease, nor pass the end.")
    return bounds


def _with_aligned_rows(tensor: torch.Tensor) -> torch.Tensor:
    if _has_aligned_rows(tensor):
        return tensor
    *outer, width = tensor.shape
    return tensor.new_empty((*outer, width + -width % _ALIGNMENT))[..., :width].copy_(tensor)


def _gpu_grouped_mm(a: torch.Tensor, b: torch.Tensor, bounds: torch.Tensor) -> torch.Tensor:
    """For a 2-D `a`, and bounds from 0. Whatever no group covers is left undefined, and so is an empty group's sum.

    Each group must start at a multiple of 16 bytes, so the groups may not divide an operand's contiguous dimension.
    """
    if not a.numel() or not b.numel():
        return _empty_product(a, b, bounds).zero_()
    if b.ndim == 2:
        a, b = _with_aligned_rows(a.mT).mT, _with_aligned_rows(b)
    else:
        a, b = _with_aligned_rows(a), b if _has_aligned_rows(b.mT) else _with_aligned_rows(b)
    return stock_grouped_mm(a, b, bounds[1:]).contiguous()


def _empty_bounds(ends: torch.Tensor, _: int) -> torch.Tensor:
    return ends.new_empty(ends.size(0) + 1)


def _empty_product(a: torch.Tensor, b: torch.Tensor, bounds: torch.Tensor) -> torch.Tensor:
    return a.new_empty(_grouped_shape(a, b, bounds.size(0) - 1))


_BOUNDS, _PRODUCT = "(Tensor ends, SymInt limit) -> Tensor", "(Tensor a, Tensor b, Tensor bounds) -> Tensor"
define_operator(f"group_bounds{_BOUNDS}", _group_bounds, _empty_bounds)
define_operator(f"grouped_mm{_PRODUCT}", _grouped_mm, _empty_product, is_continuous=True)
define_operator(f"gpu_group_bounds{_BOUNDS}", _gpu_group_bounds, _empty_bounds, is_capturable=True)
define_operator(f"gpu_grouped_mm{_PRODUCT}", _gpu_grouped_mm, _empty_product, is_continuous=True, is_capturable=True)
