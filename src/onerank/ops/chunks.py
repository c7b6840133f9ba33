"""A loop over chunks of rows, in which a head's logits never exist whole."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from onerank._torch.tensors import large_mm_into
from onerank.ops.basic import conform, widens_products
from onerank.ops.definition import define

Tensor = torch.Tensor


def _as_rows(rows: int, tensor: Tensor, shape: Sequence[int], cuts: Sequence[Any], width: int) -> Tensor:
    """A matrix with all of the head's rows. Those that the cuts left out are zero."""
    tensor = tensor.expand(shape)
    for whole, dim, start, end in reversed(cuts):
        padded = tensor.new_zeros((*whole, width))
        part = _cut(padded, dim, start, end)
        part.copy_(tensor.reshape(part.shape))
        tensor = padded
    matrix = tensor.reshape(rows, width)
    return matrix.contiguous() if width == 1 else matrix


def _cut(tensor: Tensor, dim: int, start: int | None, end: int | None) -> Tensor:
    return tensor[(*[slice(None)] * dim, slice(start, end))]


def _from_rows(matrix: Tensor, cuts: Sequence[Any], shape: Sequence[int], strides: tuple[int, ...]) -> Tensor:
    for whole, dim, start, end in cuts:
        part = _cut(matrix.view(*whole, matrix.size(-1)), dim, start, end)
        matrix = part.clone(memory_format=torch.contiguous_format)
    return conform(matrix.view(shape), strides, matrix.dtype)


def in_chunks(
    device: torch.device | None,
    body: Callable[..., Any],
    rows: int,
    at_once: int,
    is_on_cpu: bool,
    by_row: Sequence[Any],
    shared: Sequence[Tensor],
    results: Sequence[Any],
    totals: Sequence[Any],
    symbols: Sequence[Any],
) -> list[Tensor]:
    """`body` takes its rows of each of `by_row`, the `shared` tensors, its rows of each result, and the totals.

    It writes to the last two kinds. Then it takes its first row, its number of rows, and the symbols.
    """
    place = "cpu" if is_on_cpu else device
    matrices = [_as_rows(rows, *each) for each in by_row]
    made = [torch.empty(rows, width, dtype=dtype, device=place) for width, dtype, *_ in results]
    sums = [torch.empty(shape, dtype=dtype, device=place) for shape, dtype in totals]
    for start in range(0, max(rows, 1), max(at_once, 1)):  # even with no row, the totals must be set
        part = slice(start, start + at_once)
        given, wanted = (each[part].contiguous() for each in matrices), (each[part] for each in made)
        body(*given, *shared, *wanted, *sums, start, min(at_once, rows - start), *symbols)
    return [*(_from_rows(matrix, *each[2:]) for matrix, each in zip(made, results)), *sums]


def _accumulate(total: Tensor, part: Tensor, start: int) -> None:
    total.add_(part) if start else total.copy_(part)


def _accumulate_product(total: Tensor, a: Tensor, b: Tensor, start: int) -> None:
    if not a.numel():  # there are no rows, which oneDNN rejects
        total.zero_()
    elif start == 0 and total.dtype == a.dtype and a.is_contiguous():  # oneDNN would copy a transposed chunk
        large_mm_into(total, a, b, None)
    elif total.dtype == a.dtype:
        total.addmm_(a, b, beta=int(start > 0))
    elif total.is_cuda and widens_products(a.dtype):
        torch.addmm(total, a, b, total.dtype, beta=int(start > 0), out=total)
    else:
        _accumulate(total, a @ b, start)


_PROPERTIES: dict[str, Any] = {"keeps_order": False, "is_continuous": True, "is_capturable": True}

# It runs even if its results are unused, since it may be all that rejects a bad label.
IN_CHUNKS = define("in_chunks", in_chunks, takes_device=True, **_PROPERTIES)

# These take a total, what to add to it, and the chunk's first row. The first chunk overwrites the total.
ADD_PRODUCT = define("add_product", _accumulate_product, writes=(0,), is_pure=True, **_PROPERTIES)
ADD_PART = define("add_part", _accumulate, writes=(0,), is_pure=True, **_PROPERTIES)
