"""Tells a library's own functions from those that somebody has put in their place."""

import functools
import sys
import types
from typing import Any

from onerank.signature import code


def owner_named(module: str, qualified_name: str) -> Any:
    """A loaded module, or a class in it. None if there is none."""
    names = filter(None, qualified_name.split("."))
    return functools.reduce(lambda owner, name: getattr(owner, name, None), names, sys.modules.get(module))


def is_library_class(kind: type) -> bool:
    """A class that `make_dataclass` or a metaclass has made may only claim a standard module."""
    claims = (
        kind.__module__ in ("types", "abc", "dataclasses")
        and owner_named(kind.__module__, kind.__qualname__) is not kind
    )
    return code.is_library(kind.__module__) and not claims


def look_up(owner: Any, name: str) -> Any:
    """Without running a descriptor, or a module's lazy import."""
    for each in owner.__mro__ if isinstance(owner, type) else [owner]:
        if name in vars(each):
            return vars(each)[name]
    return None


def is_foreign(value: Any) -> bool:
    """Whether it runs code that the toolchain does not fix."""
    inner = value.fget if isinstance(value, property) else value
    inner = inner.__func__ if isinstance(inner, staticmethod | classmethod | types.MethodType) else inner
    if isinstance(inner, types.FunctionType):
        return not code.is_library(inner.__globals__.get("__name__"))
    if isinstance(inner, functools.partial | functools.partialmethod):
        return True
    module = inner.__module__ if isinstance(inner, type) else type(inner).__module__
    return callable(inner) and (not code.is_library(module) or module == "unittest.mock")


def other_name(value: Any, name: str) -> str:
    """For one of the library's functions that stands under a name that is not its own; else empty."""
    own = getattr(value, "__name__", name) if isinstance(value, _ROUTINES) else name
    return "" if own == name else own


_ROUTINES = types.FunctionType | types.BuiltinFunctionType | types.MethodDescriptorType
