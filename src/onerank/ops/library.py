"""The operators that onerank adds to PyTorch. A loaded program needs these and nothing else of this package."""

import itertools

import numpy as np
import torch

from onerank._torch.tensors import stock_grouped_mm
from onerank.errors import Error
from onerank.ops import cross_entropy
from onerank.ops.threefry import threefry

_library = torch.library.Library("onerank", "DEF")
_library.define("stream_key(Tensor seed, int stream) -> Tensor")
_library.define("random_words(Tensor index, Tensor key0, Tensor key1) -> (Tensor, Tensor)")
_library.define("group_bounds(Tensor ends, SymInt limit) -> Tensor")
_library.define("grouped_mm(Tensor a, Tensor b, Tensor bounds) -> Tensor")
_library.define("require_no_offset(Tensor tensor) -> ()")

_HEAD, _SCORES = "Tensor x, Tensor weight, Tensor? bias", "Tensor peak, Tensor log_total, Tensor labels"
for _function, _arguments, _results in (
    (cross_entropy.linear_cross_entropy, f"{_HEAD}, Tensor target, int reduction, int ignored, bool[] wants", 5),
    (cross_entropy.logit_totals, _HEAD, 2),
    (cross_entropy.chosen_scores, f"{_HEAD}, {_SCORES}", 1),
    (cross_entropy.head_gradients, f"{_HEAD}, {_SCORES}, Tensor updates, Tensor scale, bool[] wants", 3),
):
    _library.define(f"{_function.__name__}({_arguments}) -> ({', '.join(['Tensor'] * _results)})")
    _library.impl(_function.__name__, _function, "CompositeExplicitAutograd")

_CPU_BLOCK = 1 << 16  # elements whose hundred passes stay in cache


def _stream_key(seed: torch.Tensor, stream: int) -> torch.Tensor:
    """The two key words of a call's `stream`-th random op."""
    key = [word & 0xFFFFFFFF for word in seed.tolist()]
    words = threefry((key[0], key[1]), (stream, 0))  # Python ints never overflow, but their low 32 bits agree
    return torch.from_numpy(np.array([word & 0xFFFFFFFF for word in words], np.uint32).view(np.int32)).to(seed.device)


def _random_words(index: torch.Tensor, key0: torch.Tensor, key1: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Two int32 words for each 64-bit index."""
    flat = index.reshape(-1)
    blocks = flat.split(_CPU_BLOCK) if index.is_cpu else [flat]
    words = [threefry((key0, key1), (block.int(), (block >> 32).int())) for block in blocks]
    first, second = (torch.cat(column).view(index.shape) for column in zip(*words))
    return first, second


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


def grouped_shape(a: torch.Tensor, b: torch.Tensor, groups: int) -> list[int]:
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
        out = a.new_empty(grouped_shape(a, b, len(edges) - 1))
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


def _require_no_offset(tensor: torch.Tensor) -> None:
    """`as_strided` counts from the start of the storage, where a trace takes every input to start."""
    if tensor.storage_offset():
        raise Error("The step calls as_strided on an input that is a view into a larger tensor. Pass a clone of it.")


def _two_words(index: torch.Tensor, *_: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return index.new_empty(index.shape, dtype=torch.int32), index.new_empty(index.shape, dtype=torch.int32)


for _name, _kernel, _shape_rule in (
    ("stream_key", _stream_key, lambda seed, _: seed.new_empty(2, dtype=torch.int32)),
    ("random_words", _random_words, _two_words),
    ("group_bounds", _group_bounds, lambda ends, _: ends.new_empty(ends.size(0) + 1)),
    ("grouped_mm", _grouped_mm, lambda a, b, bounds: a.new_empty(grouped_shape(a, b, bounds.size(0) - 1))),
    ("require_no_offset", _require_no_offset, lambda _: None),
):
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    _library.impl(_name, _shape_rule, "Meta")
