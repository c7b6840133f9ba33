"""The keys and words of the counter-based generator."""

import numpy as np
import torch

from onerank.ops.definition import define_operator
from onerank.ops.threefry import threefry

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


def _two_words(index: torch.Tensor, *_: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return index.new_empty(index.shape, dtype=torch.int32), index.new_empty(index.shape, dtype=torch.int32)


define_operator(
    "stream_key(Tensor seed, int stream) -> Tensor",
    _stream_key,
    lambda seed, _: seed.new_empty(2, dtype=torch.int32),
    draws=True,
)
define_operator(
    "random_words(Tensor index, Tensor key0, Tensor key1) -> (Tensor, Tensor)",
    _random_words,
    _two_words,
    draws=True,
    is_fusible=True,
    is_capturable=True,
    workspace=2,
)
