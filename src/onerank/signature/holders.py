"""Mutable containers of any kind, seen alike as lists of keys and values."""

import collections
import dataclasses
import threading
from collections.abc import Collection
from typing import Any


class _Absent:
    def __repr__(self) -> str:
        return "absent"


ABSENT = _Absent()
Items = list[tuple[Any, Any]]


@dataclasses.dataclass(frozen=True, eq=False)
class Fields:
    """Attributes that do not live in a writable `__dict__`: slots, a closure's cell, those of a class."""

    owner: Any
    names: tuple[str, ...]

    def get(self, name: str) -> Any:
        if isinstance(self.owner, type):
            return vars(self.owner).get(name, ABSENT)
        try:
            return getattr(self.owner, name, ABSENT)
        except ValueError:  # an empty cell
            return ABSENT


@dataclasses.dataclass(frozen=True, eq=False)
class Measured:
    """Shows a container's length as an attribute."""

    container: Any

    @property
    def length(self) -> int:
        return len(self.container)


@dataclasses.dataclass(frozen=True, eq=False)
class Selected:
    """Shows one item of a list or a dict as an attribute."""

    container: Any
    key: Any
    key_path: str = ""

    @property
    def item(self) -> Any:
        if isinstance(self.container, dict):
            return dict.get(self.container, self.key, ABSENT)
        try:
            return self.container[self.key]
        except (IndexError, TypeError):
            return ABSENT


@dataclasses.dataclass(eq=False, slots=True)
class Slot:
    """One entry of a container."""

    holder: Any
    key: Any
    path: str

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return dict.get(self.holder, self.key, ABSENT)
        return self.holder.get(self.key) if isinstance(self.holder, Fields) else self.holder[self.key]


def attributes_of(owner: Any) -> dict[str, Any]:
    """`vars(owner)`, without running any of the owner's code."""
    base: Any = threading.local if issubclass(type(owner), threading.local) else object
    return base.__getattribute__(owner, "__dict__")


def attributes_if_any(owner: Any) -> dict[str, Any] | None:
    try:
        table = attributes_of(owner)
    except AttributeError:
        return None
    return table if isinstance(table, dict) else None


def _plain_type(mapping: dict[Any, Any]) -> Any:
    """Subclasses may forbid or redirect writes, so go to the type that they are built on."""
    return collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict


def items_of(holder: Any) -> Items:
    if isinstance(holder, dict):
        return list(_plain_type(holder).items(holder))
    if isinstance(holder, Fields):
        return [(name, holder.get(name)) for name in holder.names]
    return list(enumerate(holder))


def put(holder: Any, key: Any, value: Any) -> None:
    """Set one entry of a dict, a sequence or fields. `ABSENT` removes it."""
    if isinstance(holder, Fields):
        kind: Any = type if isinstance(holder.owner, type) else object
        if value is ABSENT:
            kind.__delattr__(holder.owner, key)
        else:
            kind.__setattr__(holder.owner, key, value)
    elif not isinstance(holder, dict):
        holder[key] = value
    elif value is ABSENT:
        _plain_type(holder).__delitem__(holder, key)
    else:
        _plain_type(holder).__setitem__(holder, key, value)


def refill(holder: Any, items: Items) -> None:
    """Make a dict, a sequence or a set hold exactly `items`, in that order."""
    if isinstance(holder, dict):
        _plain_type(holder).clear(holder)
        for key, value in items:
            put(holder, key, value)
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(value for _, value in items)


def are_identical(one: Collection[tuple[Any, Any]], other: Collection[tuple[Any, Any]]) -> bool:
    """Whether they have the same keys in the same order, and the very same values."""
    if len(one) != len(other):
        return False
    for (key, value), (other_key, other_value) in zip(one, other):
        if value is not other_value or (key is not other_key and not (type(key) is int and key == other_key)):
            return False
    return True


def with_items(original: Any, items: list[Any]) -> Any:
    """A tuple or frozen set of the same class. It is `original` itself if each of the items is."""
    if all(new is old for new, old in zip(items, original)):
        return original
    return tuple.__new__(type(original), items) if hasattr(original, "_fields") else type(original)(items)


def holder_of(owner: Any, table: str) -> Any:
    """Where an object keeps its entries, by the name that an effect has for that."""
    if table in ("", "fields"):
        return Fields(owner, ()) if table else owner
    return attributes_of(owner) if table == "__dict__" else attributes_of(owner)[table]


def changes(before: Items, now: Items) -> Items:
    """The entries of `now` that are not those of `before`, with `ABSENT` for the removed ones."""
    old, new = dict(before), dict(now)
    return [(key, new.get(key, ABSENT)) for key in {**old, **new} if old.get(key, ABSENT) is not new.get(key, ABSENT)]
