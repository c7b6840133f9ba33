"""A call's arguments, by name and flattened. Their lists, tuples and dicts may be new on every call."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from onerank.signature import limits

IsClosed = Callable[[Any, str], bool]


@dataclasses.dataclass
class Flattened:
    structure: dict[str, str] = dataclasses.field(default_factory=dict)
    leaves: dict[str, Any] = dataclasses.field(default_factory=dict)
    containers: dict[str, Any] = dataclasses.field(default_factory=dict)  # the lists and dicts

    def copy(self) -> "Flattened":
        return Flattened(dict(self.structure), dict(self.leaves), dict(self.containers))

    def add(self, value: Any, path: str, is_closed: IsClosed, depth: int = 0, is_callers: bool = True) -> None:
        """A list or dict of the caller's that `is_closed` is listed, and not looked into."""
        if not _is_flattened(value):
            self.leaves[path] = value
            return
        kind = type(value)
        if kind is not tuple and is_callers:
            self.containers[path] = value
            if is_closed(value, path):
                self.structure[path] = kind.__name__
                return
        limits.check_length(value, path)
        limits.check_extent(len(self.leaves) + len(self.structure), depth, path)
        self.structure[path] = f"{kind.__name__} of {list(value) if kind is dict else len(value)}"
        for key, child in _children(value):
            self.add(child, f"{path}[{key!r}]", is_closed, depth + 1)


class Arguments:
    def __init__(self, parameters: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self._bound = parameters.bind(*args, **kwargs)  # so that the order of keywords does not matter

    def flattened(self, is_closed: IsClosed = lambda *_: False) -> Flattened:
        flat = Flattened()
        for name, value in self._bound.arguments.items():
            flat.add(value, name, is_closed, is_callers=not self._holds_keywords(name))
        return flat

    def rebuilt(self, replacement: Callable[[Any, str], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The same call with other values."""
        named = {
            name: {key: replacement(each, f"{name}[{key!r}]") for key, each in value.items()}
            if self._holds_keywords(name)
            else replacement(value, name)
            for name, value in self._bound.arguments.items()
        }
        bound = inspect.BoundArguments(self._bound.signature, named)
        return bound.args, bound.kwargs

    def _holds_keywords(self, name: str) -> bool:
        return self._bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD


def _is_flattened(value: Any) -> bool:
    kind = type(value)
    return kind is tuple or kind is list or (kind is dict and all(type(key) in (str, int) for key in value))


def _children(value: Any) -> Any:
    return value.items() if isinstance(value, dict) else enumerate(value)


def parameters_of(fn: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(fn, follow_wrapped=False)
    except ValueError:  # a builtin
        return inspect.signature(lambda *args, **kwargs: None)
