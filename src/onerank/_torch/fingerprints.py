"""Shows that thousands of dicts and tensors are untouched, by comparing the words that they are made of.

Asking each object through Python takes milliseconds; one gather over their addresses takes a tenth of that. A match
proves that nothing changed, and a mismatch proves nothing: the caller then asks through Python. Both layouts are
tried out before use, so an interpreter or a PyTorch that differs only loses the speed.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

_WORD = 8
_DICT_VERSION = 3  # the word that every write to a dict changes, before Python 3.13
_TENSOR_WORDS = range(2, 22)  # of a TensorImpl, after its reference counts
_INLINE_DIMS = 5  # more sizes and strides than this live elsewhere


class Fingerprint:
    """Words at fixed addresses. The caller keeps their owners alive."""

    def __init__(self, addresses: Iterable[int]) -> None:
        places = np.fromiter(addresses, np.int64)
        first, last = (int(places.min()), int(places.max())) if len(places) else (id(self), id(self))
        span: Any = (ctypes.c_uint64 * ((last - first) // _WORD + 1)).from_address(first)
        self._memory = np.frombuffer(span, np.uint64)
        self._positions = (places - first) // _WORD
        self.retake()

    def words(self) -> np.ndarray:
        return self._memory.take(self._positions, mode="clip")

    def retake(self) -> None:
        self._taken = self.words().tobytes()

    def matches(self) -> bool:
        return self.words().tobytes() == self._taken


def _of_dicts(dicts: Iterable[dict[Any, Any]]) -> Fingerprint:
    return Fingerprint(id(each) + _DICT_VERSION * _WORD for each in dicts)


def _of_insides(tensors: Iterable[torch.Tensor]) -> Fingerprint:
    return Fingerprint(each._cdata + word * _WORD for each in tensors for word in _TENSOR_WORDS)


def _notices(take: Callable[[Any], Fingerprint], subject: Any, change: Callable[[Any], Any]) -> bool:
    fingerprint = take([subject])
    change(subject)
    return not fingerprint.matches()


@functools.cache
def _knows_dicts() -> bool:
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 13) or sys.maxsize < 2**32:
        return False
    return all(_notices(_of_dicts, {0: 0}, change) for change in (lambda each: each.update({0: 1}), dict.clear))


@functools.cache
def _autograd_word() -> int | None:
    """Where a tensor points to its `requires_grad` and `grad`, if its other fields are where we expect them."""
    changes: list[Callable[[torch.Tensor], Any]] = [
        lambda each: each.as_strided_((2, 2, 2, 2, 2), (16, 8, 4, 2, 0)),
        lambda each: each.as_strided_((2, 2, 2, 2, 1), each.stride()),
        lambda each: each.as_strided_(each.shape, each.stride(), 1),
        lambda each: setattr(each, "data", each.clone()),
        lambda each: setattr(each, "data", each.view(torch.int32)),
        lambda each: setattr(each, "data", torch._neg_view(each)),
    ]
    with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
        samples = [torch.empty(64, dtype=torch.float32).resize_(2, 2, 2, 2, 2) for _ in range(len(changes) + 1)]
        if sys.implementation.name != "cpython" or not all(
            _notices(_of_insides, *pair) for pair in zip(samples, changes)
        ):
            return None
        fingerprint = _of_insides(samples[-1:])
        before = fingerprint.words()
        samples[-1].requires_grad_()
    changed = np.flatnonzero((before == 0) & (fingerprint.words() != 0))
    return int(changed[0]) if len(changed) == 1 else None


def of_dicts(dicts: Sequence[dict[Any, Any]]) -> Fingerprint | None:
    return _of_dicts(dicts) if _knows_dicts() else None


class TensorFingerprint:
    """Covers types, sizes, strides, dtypes, storage, hook tables and a DTensor's parts, and not autograd's state."""

    def __init__(self, tensors: Sequence[torch.Tensor], autograd_word: int) -> None:
        sizes = (type(each).__basicsize__ for each in tensors)
        self._objects = Fingerprint(
            id(each) + at for each, size in zip(tensors, sizes) for at in range(_WORD, size, _WORD)
        )
        self._insides = _of_insides(tensors)
        pointers = self._insides.words().reshape(-1, len(_TENSOR_WORDS))[:, autograd_word]
        # The others cannot gain a gradient, or start to require one, unnoticed.
        self.with_autograd = {id(each) for each, pointer in zip(tensors, pointers) if pointer}

    def matches(self) -> bool:
        return self._objects.matches() and self._insides.matches()  # the first says that the second is still there


def of_tensors(tensors: Sequence[torch.Tensor]) -> TensorFingerprint | None:
    word = _autograd_word()
    return (
        None if word is None or any(each.ndim > _INLINE_DIMS for each in tensors) else TensorFingerprint(tensors, word)
    )
