"""The values that own a storage: those behind views, and new ones that a pass makes."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from onerank.graph.ir import Formula, Value


def bases_of(operands: Iterable[Any]) -> list[Value]:
    return [each.base for each in operands if isinstance(each, Value)]


def dense(shape: Sequence[int | Formula], dtype: torch.dtype, device: str) -> Value:
    strides: list[int | Formula] = [1] * len(shape)
    for at in reversed(range(len(shape) - 1)):
        strides[at] = _times(strides[at + 1], shape[at + 1])
    return Value(tuple(shape), tuple(strides), dtype, device)


def _times(left: int | Formula, right: int | Formula) -> int | Formula:
    if isinstance(left, int) and isinstance(right, int):
        return left * right
    if left == 1 or right == 1:
        return right if left == 1 else left
    texts = (f"({each.text})" if isinstance(each, Formula) else str(each) for each in (left, right))
    symbols = (each.symbols for each in (left, right) if isinstance(each, Formula))
    return Formula("*".join(texts), frozenset().union(*symbols))
