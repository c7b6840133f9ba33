"""What a trace knows of the functions that a step calls: whose they are, and what they do with their arguments."""

import builtins
import collections
import contextvars
import enum
import functools
import gc
import heapq
import itertools
import logging
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from onerank._torch import symbols as symbolic
from onerank._torch.overrides import unswitched
from onerank._torch.subclasses import make_shell
from onerank.capture.python.instructions import look_up
from onerank.signature import code
from onerank.signature.holders import attributes_of

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
# Their Python is not followed: it knows symbols, or reads files that no result depends on.
_UNFOLLOWED = frozenset(
    {
        *("torch", "functorch", "onerank", "sympy", "mpmath", "triton", "filelock"),
        *("abc", "enum", "re", "inspect", "linecache", "traceback", "warnings", "_py_warnings"),
        *("importlib", "_frozen_importlib", "_frozen_importlib_external", "pkgutil", "zipimport"),
        *("weakref", "_weakrefset"),  # whose callbacks run whenever an object is freed
    }
)
# All that they do with a number is to pass it on, or to use its operators.
_KNOW_SYMBOLS = frozenset(
    {
        "torch",
        "functorch",
        "onerank",
        "triton",
        "inspect",
        "warnings",
        "weakref",
        "math",
        "_operator",
        "itertools",
        "_bisect",
    }
)
_HOLDERS: tuple[type, ...] = (
    *(list, tuple, dict, set, frozenset, collections.deque, slice, types.SimpleNamespace, BaseException),
    *(types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items())),
)
_OPAQUE = (type, torch.Tensor, logging.Logger, DeviceMesh, *symbolic.SYMBOLIC)


class Handling(enum.Enum):
    """What a callee does with the text among its arguments."""

    KEEPS = "it only stores it, or passes it on"
    ITERATES = "it goes through its arguments, and keeps their items"
    LOOKS_UP = "its second argument is a key, and it keeps the others"
    SHOWS = "it makes longer text of it"
    INSPECTS = "anything else"


def _members(owner: Any, names: str) -> list[Any]:
    return [getattr(owner, name) for name in names.split()]


_DICTS = (dict, collections.OrderedDict)
_HANDLING: dict[int, Handling] = {
    id(function): handling
    for handling, functions in {
        Handling.KEEPS: [
            *_members(builtins, "BaseException bool callable id isinstance next slice super type vars"),
            *_members(list, "append insert pop clear copy reverse __setitem__ __getitem__"),
            *_members(collections.deque, "append appendleft pop popleft clear copy"),
            *(each for kind in _DICTS for each in _members(kind, "keys values items clear copy popitem")),
            *_members(contextvars.ContextVar, "set get"),
            *(functools.partial, types.SimpleNamespace, types.MethodType, types.GeneratorType.send, object.__new__),
            *(
                each.__init__
                for each in vars(builtins).values()
                if isinstance(each, type) and issubclass(each, BaseException)
            ),
            *(types.GeneratorType.throw, torch.nn.Module.__call__, torch.nn.Module.__setattr__, *symbolic.ASSERTIONS),
        ],
        Handling.ITERATES: [
            *_members(builtins, "all any enumerate filter iter len list map reversed tuple zip"),
            *_members(itertools, "chain islice starmap zip_longest"),
            *(list.extend, list.__init__, tuple.__new__, collections.deque, collections.deque.extend, str.join),
            *(each for kind in (*_DICTS, collections.defaultdict) for each in (kind, kind.update, kind.__init__)),
        ],
        Handling.LOOKS_UP: [
            *_members(builtins, "getattr hasattr setattr delattr"),
            *_members(object, "__getattribute__ __setattr__ __delattr__"),
            *(
                each
                for kind in _DICTS
                for each in _members(kind, "get pop setdefault __contains__ __getitem__ __setitem__ __delitem__")
            ),
        ],
        Handling.SHOWS: [unswitched(print), unswitched(warnings.warn), str, repr, format, str.format],
    }.items()
    for function in functions
}
_TAKE_SYMBOLS = frozenset(
    map(
        id,
        [
            *_members(builtins, "abs divmod float frozenset hash int max min pow range round set sorted sum"),
            *_members(list, "count index remove sort"),
            *_members(tuple, "count index"),
            *_members(set, "add discard remove update"),
            *_members(heapq, "heapify heappop heappush heappushpop heapreplace"),
            *(make_shell, functools.reduce, collections._count_elements),  # type: ignore[attr-defined]
        ],
    )
)


@functools.cache
def may_follow(module: str) -> bool:
    """The user's Python is always followed, and that of most libraries when followed code calls it."""
    return not code.is_library(module) or module.partition(".")[0] not in _UNFOLLOWED


def is_followed(function: Any) -> bool:
    return type(function) is types.FunctionType and may_follow(module_of(function))


def is_python_class(kind: type) -> bool:
    is_native = kind.__flags__ & _IMMUTABLE_TYPE or not kind.__flags__ & _HEAP_TYPE
    return not is_native and "pybind11" not in type(kind).__name__


def behind(function: Any) -> Any:
    """What gets the arguments: an overridden function's original, or a class's constructor."""
    if not issubclass(type(function), type):
        return unswitched(function) if type(function) is types.FunctionType else function
    base = next(each for each in function.__mro__ if not is_python_class(each))
    methods = look_up(type(function), "__call__"), look_up(function, "__init__"), function.__new__
    own = next((each for each in methods if type(each) is types.FunctionType), None)
    if own and not issubclass(base, int | float | str | bytes):
        return own
    return BaseException if issubclass(base, BaseException) else base


def module_of(function: Any) -> str:
    if (kind := type(function)) is types.FunctionType:
        return code.module_name(function.__globals__.get("__name__"))
    if kind is types.BuiltinFunctionType:
        owner = function.__self__ if issubclass(type(function.__self__), type) else type(function.__self__)
        bases = (base for base in (*owner.__mro__, type) if function.__name__ in vars(base))  # it may be inherited
        return function.__module__ or next(bases, owner).__module__
    if kind in (types.MethodDescriptorType, types.WrapperDescriptorType):
        return function.__objclass__.__module__
    if hasattr(kind, "cache_info") or "cython" in kind.__name__ or issubclass(kind, type):
        return function.__module__ or ""
    return kind.__module__


def handling_of(function: Any) -> Handling:
    if id(function) in _HANDLING:
        return _HANDLING[id(function)]
    if module_of(function).startswith("onerank"):  # a stand-in's method
        return Handling.KEEPS
    return Handling.INSPECTS


def takes_symbols(function: Any) -> bool:
    return (
        id(function) in _HANDLING
        or id(function) in _TAKE_SYMBOLS
        or module_of(function).partition(".")[0] in _KNOW_SYMBOLS
    )


def contents(values: Iterable[Any]) -> Iterator[Any]:
    """All that native code can find in them without running any Python."""
    unvisited, seen = list(values), set()
    while unvisited:
        yield (value := unvisited.pop())
        kind = type(value)
        is_iterator = kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__")
        if (issubclass(kind, _HOLDERS) or is_iterator) and kind is not types.GeneratorType and id(value) not in seen:
            seen.add(id(value))
            unvisited += gc.get_referents(value)


def contents_and_attributes(value: Any, is_left_out: Callable[[Any], Any] = lambda _: False) -> list[Any]:
    """Also what the objects of Python classes among them hold."""
    found, unvisited, seen = list[Any](), [value], set()
    while unvisited:
        found += (new := list(contents([unvisited.pop()])))
        for each in new:
            is_object = (kind := type(each)).__dictoffset__ and is_python_class(kind) and not issubclass(kind, _OPAQUE)
            if is_object and id(each) not in seen and not is_left_out(each):
                seen.add(id(each))
                unvisited.append(attributes_of(each))
    return found
