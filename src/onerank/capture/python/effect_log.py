"""A step's effects, in the order in which it had them. Their values are described only when the trace has ended."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from onerank._torch import symbols as symbolic
from onerank.capture.python.describer import ResultDescriber
from onerank.capture.python.fakes import Fakes
from onerank.program import results
from onerank.signature.holders import ABSENT, Items
from onerank.signature.reach import Reach

Deferred = Callable[[ResultDescriber], results.Effect | None]

_UNCHANGING = (bool, int, float, str, type(None), type(ABSENT), torch.Size, torch.dtype, *symbolic.SYMBOLIC)
_DEEPEST = 8


class EffectLog(list[Deferred]):
    fakes: Fakes
    # Adds the changes to Python state so far, for an effect that may look at them. Returns the holder and the key of
    # each change that it cannot add yet.
    record_changes: Callable[[Reach], list[tuple[Any, Any]]]


@dataclasses.dataclass(frozen=True, eq=False)
class Invocation:
    owner: Any
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, describer: ResultDescriber) -> results.Effect:
        what = f"An argument of `{self.method}`"
        arguments = describer.describe((self.args, self.kwargs), what)
        return results.Invoke(describer.describe(self.owner, what), self.method, arguments)


@dataclasses.dataclass(frozen=True, eq=False)
class Change:
    """Writes to a container, or with `is_whole` all of its new contents."""

    holder: Any
    path: str
    table: results.Table
    items: Items
    is_whole: bool = False

    def __call__(self, describer: ResultDescriber) -> results.Effect:
        pairs = tuple(
            (describer.describe(key, self.path), describer.describe(value, self._name(key)))
            for key, value in self.items
            if value is not ABSENT
        )
        if self.is_whole:
            return results.Refill(self.path, self.table, pairs)
        removed = tuple(describer.describe(key, self.path) for key, value in self.items if value is ABSENT)
        return results.Update(self.path, self.table, removed, pairs)

    def _name(self, key: Any) -> str:
        if type(key) not in (str, int):
            return f"An entry of `{self.path}`"
        return f"`{self.path}.{key}`" if self.table else f"`{self.path}[{key!r:.40}]`"


def copy_of_data(value: Any, fakes: Fakes, depth: int = 0) -> Any:
    """With each list, tuple and dict that the step has made copied. `NotImplemented` if it holds other new objects."""
    kind = type(value)
    if kind in _UNCHANGING or issubclass(kind, torch.Tensor) or fakes.is_lasting(value):
        return value
    if kind not in (list, tuple, dict) or depth > _DEEPEST:
        return NotImplemented
    items = [copy_of_data(each, fakes, depth + 1) for each in (value.items() if kind is dict else value)]
    if any(each is NotImplemented for each in items):
        return NotImplemented
    return value if kind is tuple and all(new is old for new, old in zip(items, value)) else kind(items)
