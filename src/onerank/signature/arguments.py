"""A call's arguments, by name and flattened. Their lists, tuples and dicts may be new on every call."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from onerank.signature import limits


@dataclasses.dataclass
class Flattened:
    structure: dict[str, str] = dataclasses.field(default_factory=dict)
    leaves: dict[str, Any] = dataclasses.field(default_factory=dict)
    containers: dict[str, Any] = dataclasses.field(default_factory=dict)  # the lists and dicts


class Arguments:
    def __init__(self, parameters: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self._bound = parameters.bind(*args, **kwargs)  # so that the order of keywords does not matter

    def flattened(self, is_closed: Callable[[Any, str], bool] = lambda *_: False) -> Flattened:
        """A list or dict of the caller's that `is_closed` is listed, and not looked into."""
        flat = Flattened()

        def add(value: Any, path: str, depth: int, is_callers: bool = True) -> None:
            if not _is_flattened(value):
                flat.leaves[path] = value
                return
            kind = type(value)
            if kind is not tuple and is_callers:
                flat.containers[path] = value
                if is_closed(value, path):
                    flat.structure[path] = kind.__name__
                    return
            limits.check_length(value, path)
            limits.check_extent(len(flat.leaves) + len(flat.structure), depth, path)
            flat.structure[path] = f"{kind.__name__} of {list(value) if kind is dict else len(value)}"
            for key, child in _children(value):
                add(child, f"{path}[{key!r}]", depth + 1)

        for name, value in self._bound.arguments.items():
            add(value, name, 0, self._bound.signature.parameters[name].kind is not inspect.Parameter.VAR_KEYWORD)
        return flat

    def rebuilt(
        self, replacement: Callable[[Any, str], Any], made: Callable[[Any, str], object]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The same call with other values. `replacement` gives `NotImplemented` for a container to copy."""

        def build(value: Any, path: str) -> Any:
            if (new := replacement(value, path)) is not NotImplemented or not _is_flattened(value):
                return new
            children = {key: build(child, f"{path}[{key!r}]") for key, child in _children(value)}
            copy = children if isinstance(value, dict) else type(value)(children.values())
            if not isinstance(copy, tuple):
                made(copy, path)
            return copy

        named = {name: build(value, name) for name, value in self._bound.arguments.items()}
        bound = inspect.BoundArguments(self._bound.signature, named)
        return bound.args, bound.kwargs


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
