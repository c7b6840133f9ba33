"""Keeps onerank's own code out of guards, so that an artifact outlives the release that made it."""

import types
from typing import Any

from onerank.signature import code

ORIGINAL = "_onerank_original"  # on the class of a compiled module: the class that it was made from


def is_ours(value: Any) -> bool:
    """Whether it is a function of onerank's, or a descriptor that onerank has made."""
    inner = value.fget if isinstance(value, property) else value
    module = inner.__globals__.get("__name__") if isinstance(inner, types.FunctionType) else type(inner).__module__
    return code.is_onerank(module)


def function_text(function: types.FunctionType) -> str:
    """Only a public name stays the same from one release to the next."""
    return f"onerank.{function.__name__}" if function.__globals__["__name__"] == "onerank" else "a function of onerank"


def class_attributes(kind: type) -> dict[str, Any]:
    """Without those that onerank puts on the class of a compiled module."""
    if ORIGINAL not in vars(kind):
        return dict(vars(kind))
    return {name: each for name, each in vars(kind).items() if not name.startswith("_onerank") and not is_ours(each)}


def readable_attributes(attributes: dict[str, Any]) -> list[str]:
    """The names of a class's that a step may depend on. PyTorch calls a subclass's hooks, which are class methods."""
    return [
        name
        for name, each in attributes.items()
        if not name.startswith("__") or callable(each) or name.startswith("__torch_")
    ]


def attribute_ids(kind: type) -> tuple[Any, ...]:
    return *vars(kind), *map(id, vars(kind).values())
