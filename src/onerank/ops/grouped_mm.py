"""Grouped matrix products."""

import itertools

import torch

from onerank._torch.tensors import stock_grouped_mm
from onerank.errors import Error
from onerank.ops.definition import define_operator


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


def _stock_kernel_applies(a: torch.Tensor, b: torch.Tensor) -> bool:
    def aligned(tensor: torch.Tensor) -> bool:
        outer = [stride for stride in tensor.stride() if stride != 1]
        rows_or_columns = len(outer) == tensor.ndim - 1 and 1 in tensor.stride()[-2:] and min(tensor.shape) > 1
        return rows_or_columns and all(stride and stride % 8 == 0 for stride in outer) and tensor.data_ptr() % 16 == 0

    # Groups of a column-major `a` would start off a 16-byte boundary, and the GPU's kernel asserts on that.
    is_usual = a.dtype == torch.bfloat16 and (a.ndim, b.ndim) == (2, 3) and a.stride(1) == 1
    return is_usual and b.size(-1) % 8 == 0 and aligned(a) and aligned(b)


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


define_operator(
    "group_bounds(Tensor ends, SymInt limit) -> Tensor", _group_bounds, lambda ends, _: ends.new_empty(ends.size(0) + 1)
)
define_operator(
    "grouped_mm(Tensor a, Tensor b, Tensor bounds) -> Tensor",
    _grouped_mm,
    lambda a, b, bounds: a.new_empty(_grouped_shape(a, b, bounds.size(0) - 1)),
    is_continuous=True,
)
