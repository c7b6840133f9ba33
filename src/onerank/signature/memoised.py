"""What `functools.lru_cache` holds, which is state like any other."""

import collections
import contextlib
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from onerank._torch.overrides import Overrides, stock

_own_misses = collections.Counter[int]()  # by the function's id


class _NotCached(Exception):
    pass


def is_memoised(value: Any) -> bool:
    return hasattr(type(value), "cache_clear") and hasattr(value, "cache_info")


def can_be_asked(function: Any) -> bool:
    return isinstance(function.__wrapped__, types.FunctionType)


def is_cached(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Ask a memoised function without letting it run."""

    def miss(*_: Any, **__: Any) -> None:
        raise _NotCached

    if not can_be_asked(function):
        return False
    with Overrides() as overrides, stock(False), contextlib.suppress(_NotCached):
        overrides.function(function, "__wrapped__", miss)
        function(*args, **kwargs)
        return True
    _own_misses[id(function)] += 1
    return False


def filling(function: Any) -> tuple[int, int]:
    """It changes whenever an entry may have been added, but not when a walk asks for one."""
    info = function.cache_info()
    return info.misses - _own_misses[id(function)], info.currsize


def as_text(args: tuple[Any, ...], kwargs: dict[str, Any], path_of: Callable[[Any], str | None]) -> str | None:
    """Arguments as Python that `from_text` reads on any rank. None if one cannot be written down."""

    def text(value: Any) -> str:
        if value is None or type(value) in (bool, int, str, bytes) or isinstance(value, torch.dtype):
            return repr(value)
        if type(value) is float:
            return f"float('{value}')"
        if type(value) in (tuple, torch.Size):
            return f"({''.join(f'{text(each)}, ' for each in value)})"
        if isinstance(value, torch.device):
            return f"torch.device({str(value)!r})" if value.index is None else "device"
        if (path := path_of(value)) is None:
            raise _NotCached
        return f"objects[{path!r}]"

    try:
        return f"{text(args)}, {text(tuple(kwargs.items()))}"
    except _NotCached:
        return None


def from_text(text: str, objects: Mapping[str, Any], device: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args, pairs = eval(text, {"__builtins__": {"float": float}, "torch": torch, "objects": objects, "device": device})
    return args, dict(pairs)
