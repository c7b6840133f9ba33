"""Random values as a function of a key and each element's index in the global tensor.

Every formula here is exact, or is computed in float64 and then rounded, so that vector lanes, scalar tails and
both back ends give the same bits.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from onerank.spmd.shards import Size

_FRACTION_BITS = {torch.float16: 11, torch.bfloat16: 8, torch.float32: 24}


def flat_index(positions: Sequence[torch.Tensor], shape: Sequence[Size], device: torch.device) -> torch.Tensor:
    """The row-major index, in a tensor of `shape`, of each combination of `positions`."""
    if not positions:
        return torch.zeros((), dtype=torch.int64, device=device)
    index = positions[0]
    for position, size in zip(positions[1:], shape[1:]):
        index = index.unsqueeze(-1) * size + position
    return index


class Draw:
    """64 random bits for each element, and the distributions made of them."""

    def __init__(self, index: torch.Tensor, key: Sequence[torch.Tensor]) -> None:
        self._first, self._second = torch.ops.onerank.random_words(index, *key)

    def unit(self, dtype: torch.dtype) -> torch.Tensor:
        """Uniform on [0, 1), with only as many bits as `dtype` holds, so that rounding never gives 1."""
        if dtype == torch.float64:
            return self._natural(53).double() * 2.0**-53
        bits = _FRACTION_BITS[dtype]
        return (self._first & (2**bits - 1)).float() * 2.0**-bits

    def uniform(self, low: Any, high: Any, dtype: torch.dtype) -> torch.Tensor:
        if (low, high) == (0, 1):
            return self.unit(dtype)
        values = self.unit(torch.float64 if dtype == torch.float64 else torch.float32) * (high - low) + low
        top = _largest_below(float(high), dtype)
        return values.clamp(max=top) if low <= top else values

    def normal(self, mean: Any, std: Any, dtype: torch.dtype) -> torch.Tensor:
        """By the Box-Muller transform."""
        radius = (self._open_unit(self._first).log() * -2.0).sqrt()
        return _rounded(radius * (self._open_unit(self._second) * math.tau).cos() * std + mean, dtype)

    def exponential(self, rate: Any, dtype: torch.dtype) -> torch.Tensor:
        return _rounded(self._open_unit(self._first).log() * (-1.0 / rate), dtype)

    def below(self, probability: Any) -> torch.Tensor:
        """True with the given probability, which may be a tensor."""
        return self.unit(torch.float32) < probability

    def integers(self, low: Size, high: Size) -> torch.Tensor:
        return self._natural(63) % (high - low) + low

    def _natural(self, bits: int) -> torch.Tensor:
        return ((self._second & (2 ** (bits - 32) - 1)).long() << 32) | (self._first.long() & 0xFFFFFFFF)

    @staticmethod
    def _open_unit(word: torch.Tensor) -> torch.Tensor:
        return word.double() * 2.0**-32 + (0.5 + 2.0**-33)


def _rounded(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return values if dtype == torch.float64 else values.float()


def _largest_below(bound: float, dtype: torch.dtype) -> float:
    """The largest value of `dtype` that is less than `bound`."""
    info = torch.finfo(dtype)
    below = math.nextafter(bound, -math.inf)
    spacing = max(2.0 ** (math.frexp(below)[1] - 1), info.smallest_normal) * info.eps
    return math.floor(below / spacing) * spacing
