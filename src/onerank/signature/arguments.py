"""A call's arguments, by name and flattened. Their lists, tuples and dicts are new on every call."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any


class Arguments:
    def __init__(self, parameters: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._bound = parameters.bind(*args, **kwargs)  # so that the order of keywords does not matter
        self.structure: dict[str, str] = {}
        self.leaves: dict[str, Any] = {}
        for name, value in self._bound.arguments.items():
            self._flatten(value, name)

    def rebuilt(
        self, leaves: Mapping[str, Any], made: Callable[[Any, str], object]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The same call with other leaves. `made` is told of each new list and dict."""

        def build(value: Any, path: str) -> Any:
            if path in leaves:
                return leaves[path]
            children = {key: build(child, f"{path}[{key!r}]") for key, child in _children(value)}
            copy = children if isinstance(value, dict) else type(value)(children.values())
            if not isinstance(copy, tuple):
                made(copy, path)
            return copy

        named = {name: build(value, name) for name, value in self._bound.arguments.items()}
        bound = inspect.BoundArguments(self._bound.signature, named)
        return bound.args, bound.kwargs

    def _flatten(self, value: Any, path: str) -> None:
        kind = type(value)
        if kind in (tuple, list) or (kind is dict and all(type(key) in (str, int) for key in value)):
            self.structure[path] = f"{kind.__name__} of {list(value) if kind is dict else len(value)}"
            for key, child in _children(value):
                self._flatten(child, f"{path}[{key!r}]")
        else:
            self.leaves[path] = value


def _children(value: Any) -> Any:
    return value.items() if isinstance(value, dict) else enumerate(value)


def parameters_of(fn: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(fn, follow_wrapped=False)
    except ValueError:  # a builtin
        return inspect.signature(lambda *args, **kwargs: None)
