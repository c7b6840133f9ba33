"""Shows that hundreds of functions, classes and dicts are untouched, by comparing the words that they are made of.

Asking each one takes half a millisecond for a transformers model, and one gather over their addresses a hundredth of
that. A match proves that nothing changed. A mismatch proves nothing, and the caller then asks through Python. The
layout is tried out before use, so an interpreter that differs only loses the speed.
"""

import ctypes
import functools
import gc
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

_WORD = 8
_DICT_VERSION, _DICT_VALUES = dict.__basicsize__ - 3 * _WORD, dict.__basicsize__ - _WORD  # offsets
_FIELDS: dict[type, tuple[str, ...]] = {  # that can be changed
    types.FunctionType: ("__code__", "__defaults__", "__kwdefaults__", "__dict__"),
    types.CellType: ("cell_contents",),
    type: ("__bases__",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


def covers(value: Any) -> bool:
    """Since Python 3.13, an instance's dict that shares its keys can change and keep its version."""
    if not _knows_layout():
        return False
    if type(value) is dict:
        return not _word_at(id(value) + _DICT_VALUES)
    return type(value) in (*_FIELDS, types.ModuleType) or issubclass(type(value), type)


class Fingerprint:
    """Of objects that it `covers`. Of a class that is its bases and attributes, inherited ones included."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._objects = list({id(part): part for each in objects for part in _parts(each)}.values())
        places = np.array([id(each) + offset for each in self._objects for offset in _offsets(each)], np.int64)
        first, last = int(places.min()), int(places.max())
        span: Any = (ctypes.c_uint64 * ((last - first) // _WORD + 1)).from_address(first)
        self._take = functools.partial(np.frombuffer(span, np.uint64).take, (places - first) // _WORD, mode="clip")
        self._kept: list[Any] = []  # what the words point to, so that nothing else gets those addresses
        self._taken = b""
        self.retake_if(lambda: True)

    def retake_if(self, is_same: Callable[[], Any]) -> bool:
        """Returns the answer. That may not cover words which another thread changes meanwhile, so none are taken."""
        taken = self._take().tobytes()
        if not is_same():
            return False
        kept = [
            each.__bases__ if issubclass(type(each), type) else gc.get_referents(each)
            for each in self._objects
            if type(each) is not dict
        ]
        if self._take().tobytes() == taken:
            self._taken, self._kept = taken, kept
        return True

    def matches(self) -> bool:
        return self._take().tobytes() == self._taken


def _parts(value: Any) -> Iterator[Any]:
    if issubclass(type(value), type):
        for base in value.__mro__:
            yield from (base, *gc.get_referents(vars(base)))
    else:
        yield vars(value) if type(value) is types.ModuleType else value


def _offsets(value: Any) -> list[int]:
    return [_DICT_VERSION] if type(value) is dict else _field_offsets()[type(value) if type(value) in _FIELDS else type]


def _word_at(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


@functools.cache
def _field_offsets() -> dict[type, list[int]]:
    """Found by searching a sample of each kind for its fields' addresses."""

    def function(_: Any = 0, /, *, __: int = 0) -> None:
        pass

    def offsets(sample: Any) -> list[int]:
        addresses = {id(getattr(sample, name)) for name in _FIELDS[type(sample)]}
        return [at for at in range(0, type(sample).__basicsize__, _WORD) if _word_at(id(sample) + at) in addresses]

    descriptors: Any = property(function, print), staticmethod(function), classmethod(function)
    return {type(each): offsets(each) for each in (function, types.CellType(print), type("A", (), {}), *descriptors)}


@functools.cache
def _knows_layout() -> bool:
    if sys.implementation.name != "cpython" or sys.maxsize < 2**32:
        return False
    if any(len(_field_offsets()[kind]) != len(names) for kind, names in _FIELDS.items()):
        return False
    versions = {_word_at(id(sample := {0: 0}) + _DICT_VERSION)}
    for change in (lambda: sample.update({0: 1}), sample.clear):
        change()
        versions.add(_word_at(id(sample) + _DICT_VERSION))
    return len(versions) == 3 and not _word_at(id(sample) + _DICT_VALUES)
