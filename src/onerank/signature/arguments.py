"""A call's arguments, by name and flattened. Their lists, tuples and dicts may be new on every call."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from onerank.signature import limits

IsClosed = Callable[[Any, str], bool]


@dataclasses.dataclass
class Flattened:
    structure: dict[str, str] = dataclasses.field(default_factory=dict)
    leaves: dict[str, Any] = dataclasses.field(default_factory=dict)
    containers: dict[str, Any] = dataclasses.field(default_factory=dict)  # the lists and dicts
    closed: set[str] = dataclasses.field(default_factory=set)  # the paths of those that were not looked into

    def copy(self) -> "Flattened":
        return Flattened(dict(self.structure), dict(self.leaves), dict(self.containers), set(self.closed))

    def add(self, value: Any, path: str, is_closed: IsClosed, depth: int = 0, is_callers: bool = True) -> None:
        """A list or dict of the caller's that `is_closed` is listed, and not looked into."""
        if not is_flattened(value):
            self.leaves[path] = value
            return
        kind = type(value)
        if kind is not tuple and is_callers:
            self.containers[path] = value
            if is_closed(value, path):
                self.structure[path] = kind.__name__
                self.closed.add(path)
                return
        limits.check_length(value, path)
        limits.check_extent(len(self.leaves) + len(self.structure), depth, path)
        self.structure[path] = f"{kind.__name__} of {list(value) if kind is dict else len(value)}"
        for key, child in _children(value):
            self.add(child, f"{path}[{key!r}]", is_closed, depth + 1)


class Arguments:
    gradients: Mapping[str, Any] = {}  # for a derivative, those of its outputs that are wrappers, by path

    def __init__(self, parameters: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._parameters, self.args, self.kwargs = parameters, args, kwargs

    @functools.cached_property
    def _bound(self) -> inspect.BoundArguments:
        """So that the order of keywords does not matter. The fast path does without it."""
        return self._parameters.bind(*self.args, **self.kwargs)

    def paths(self) -> tuple[list[str], list[str]]:
        """Those of `args` and of `kwargs`. Raises TypeError if the function does not take them."""
        positional, keywords = list[str](), dict[str, str]()
        for name, value in self._bound.arguments.items():
            kind = self._parameters.parameters[name].kind
            if kind is inspect.Parameter.VAR_POSITIONAL:
                positional += [f"{name}[{at}]" for at in range(len(value))]
            elif kind is inspect.Parameter.VAR_KEYWORD:
                keywords |= {key: f"{name}[{key!r}]" for key in value}
            elif len(positional) < len(self.args):
                positional.append(name)
            else:
                keywords[name] = name
        return positional, [keywords[key] for key in self.kwargs]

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


def is_flattened(value: Any) -> bool:
    kind = type(value)
    return kind is tuple or kind is list or (kind is dict and all(type(key) in (str, int) for key in value))


def _children(value: Any) -> Any:
    return value.items() if isinstance(value, dict) else enumerate(value)


def parameters_of(fn: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(fn, follow_wrapped=False)
    except ValueError:  # a builtin
        return inspect.signature(lambda *args, **kwargs: None)
