"""A wrapper of a function, or a selector, cannot be given other contents. A trace gets a new one around its own."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from onerank.signature.values import SELECTORS, held_by

WRAPPERS = (
    *(functools.partial, functools.partialmethod, staticmethod, classmethod, property, functools.cached_property),
    *SELECTORS,
)


def rewrapped(wrapper: Any, path: str, of: Callable[..., Any]) -> Any:
    """`of` gives what the trace has for an object. Where that changes nothing, the result is `wrapper` itself."""
    match wrapper:
        case functools.partial() | functools.partialmethod():
            return _partial(wrapper, of(wrapper.func), of(wrapper.args, f"{path}.partial[1]"), of(wrapper.keywords))
        case staticmethod() | classmethod() if (function := of(wrapper.__func__)) is not wrapper.__func__:
            return type(wrapper)(function)
        case property() if (pair := (of(wrapper.fget), of(wrapper.fset))) != (wrapper.fget, wrapper.fset):
            return wrapper.getter(pair[0]).setter(pair[1])
        case functools.cached_property() if (function := of(wrapper.func)) is not wrapper.func:
            (twin := copy.copy(wrapper)).func = function
            return twin
        case _ if isinstance(wrapper, SELECTORS):
            args, keywords = of(held_by(wrapper))
            return type(wrapper)(*args, **dict(keywords))
    return wrapper


def _partial(wrapper: Any, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if not len(keywords) and function is wrapper.func and args is wrapper.args:  # `len` counts as a read of them
        return wrapper
    twin = copy.copy(wrapper)
    if isinstance(wrapper, functools.partial):
        twin.__setstate__((function, args, keywords, vars(wrapper)))
    else:
        twin.func, twin.args, twin.keywords = function, args, keywords
    return twin
