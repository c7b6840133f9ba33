"""Shows that thousands of dicts and tensors are untouched, by comparing the words that they are made of.

Asking each object, even through PyTorch's native guards, takes milliseconds; one gather over their addresses takes a
fraction of one. A match
proves that nothing changed, and a mismatch proves nothing: the caller then asks through Python. Both layouts are
tried out before use, so an interpreter or a PyTorch that differs only loses the speed.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

_WORD = 8
_DICT_VERSION = 3  # the word that every write to a dict changes, before Python 3.13
_TENSOR_WORDS = range(2, 22)  # of a TensorImpl, after its reference counts
_AUTOGRAD_WORDS = range(22)  # of an AutogradMeta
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


def _changed(fingerprint: Fingerprint, change: Callable[[], Any]) -> list[int]:
    before = fingerprint.words()
    change()
    return np.flatnonzero(before != fingerprint.words()).tolist()


def _notices(take: Callable[[Any], Fingerprint], subject: Any, change: Callable[[Any], Any]) -> bool:
    return bool(_changed(take([subject]), lambda: change(subject)))


@functools.cache
def _knows_dicts() -> bool:
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 13) or sys.maxsize < 2**32:
        return False
    return all(_notices(_of_dicts, {0: 0}, change) for change in (lambda each: each.update({0: 1}), dict.clear))


class _TensorLayout(NamedTuple):
    autograd: int  # the word of a tensor that points to its autograd record
    flags: list[int]  # the words of that record which decide `requires_grad` and `is_leaf`
    gradient: int  # the word of that record which points to `grad`
    no_gradient: int  # what it holds when there is none


def _knows_tensors() -> bool:
    changes: list[Callable[[torch.Tensor], Any]] = [
        lambda each: each.as_strided_((2, 2, 2, 2, 2), (16, 8, 4, 2, 0)),
        lambda each: each.as_strided_((2, 2, 2, 2, 1), each.stride()),
        lambda each: each.as_strided_(each.shape, each.stride(), 1),
        lambda each: setattr(each, "data", each.clone()),
        lambda each: setattr(each, "data", each.view(torch.int32)),
        lambda each: setattr(each, "data", torch._neg_view(each)),
    ]
    samples = (torch.empty(64, dtype=torch.float32).resize_(2, 2, 2, 2, 2) for _ in changes)
    return sys.implementation.name == "cpython" and all(_notices(_of_insides, *pair) for pair in zip(samples, changes))


@functools.cache
def _tensor_layout() -> _TensorLayout | None:
    """Found by changing a sample and seeing which words move."""
    with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
        if not _knows_tensors():
            return None
        insides = _of_insides([sample := torch.zeros(1)])
        if len(pointers := _changed(insides, sample.requires_grad_)) != 1:
            return None
        record = Fingerprint(int(insides.words()[pointers[0]]) + word * _WORD for word in _AUTOGRAD_WORDS)
        blank = record.words()
        gradient = _changed(record, lambda: setattr(sample, "grad", torch.zeros(1)))
        flag = _changed(record, lambda: sample.requires_grad_(False))
        history = _changed(record, lambda: sample.add_(torch.zeros(1, requires_grad=True)))
    if len(gradient) != 1 or not flag or not history:
        return None
    return _TensorLayout(pointers[0], sorted({*flag, *history}), gradient[0], int(blank[gradient[0]]))


def of_dicts(dicts: Sequence[dict[Any, Any]]) -> Fingerprint | None:
    return _of_dicts(dicts) if _knows_dicts() else None


class TensorFingerprint:
    """Covers types, sizes, strides, dtypes, storage, hook tables, `requires_grad` and a DTensor's parts."""

    def __init__(self, tensors: Sequence[torch.Tensor], layout: _TensorLayout) -> None:
        sizes = (type(each).__basicsize__ for each in tensors)
        objects = Fingerprint(id(each) + at for each, size in zip(tensors, sizes) for at in range(_WORD, size, _WORD))
        # A view requires a gradient if its base does.
        self._bases = [each._base for each in tensors if each._base is not None]
        insides = _of_insides([*tensors, *self._bases])
        pointers = insides.words().reshape(-1, len(_TENSOR_WORDS))[:, layout.autograd].astype(np.int64)
        flags = Fingerprint(each + word * _WORD for each in pointers[pointers != 0] for word in layout.flags)
        self._parts = objects, insides, flags  # each says that the memory of the next is still there
        self._recorded, self._no_gradient = np.flatnonzero(pointers[: len(tensors)]), layout.no_gradient
        self._gradients = Fingerprint(pointers[self._recorded] + layout.gradient * _WORD)

    def matches(self) -> bool:
        return all(part.matches() for part in self._parts)

    def with_gradients(self) -> list[int]:
        """The positions of the tensors that have a `grad`. Ask only after a match."""
        return self._recorded[self._gradients.words() != self._no_gradient].tolist()


def of_tensors(tensors: Sequence[torch.Tensor]) -> TensorFingerprint | None:
    layout = _tensor_layout()
    return TensorFingerprint(tensors, layout) if layout and all(each.ndim <= _INLINE_DIMS for each in tensors) else None
