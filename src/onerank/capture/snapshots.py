"""Containers as a trace was given them, to find what the step changed and to put back what belongs to the process."""

import dataclasses
import types
from typing import Any

import numpy as np

from onerank.signature import holders
from onerank.signature.holders import Items


@dataclasses.dataclass
class Snapshot:
    holder: Any
    path: str
    real: Items | None  # None if the holder is the trace's own copy
    given: dict[Any, Any]

    def changes(self) -> Items:
        return holders.changes(list(self.given.items()), holders.items_of(self.holder))

    def put(self, key: Any, value: Any) -> None:
        """Make a change that is not the step's."""
        holders.put(self.holder, key, value)
        self.given[key] = value

    def accept(self) -> None:
        self.given = dict(holders.items_of(self.holder))

    def restore(self) -> None:
        if self.real is None or not (changed := holders.changes(now := holders.items_of(self.holder), self.real)):
            return
        if isinstance(self.holder, holders.Fields) or is_namespace(self.holder):
            for key, value in changed:  # a module's globals must never be empty, even briefly
                if not isinstance(dict(now).get(key), types.ModuleType):
                    holders.put(self.holder, key, value)
        else:
            holders.refill(self.holder, self.real)


def is_namespace(holder: Any) -> bool:
    return isinstance(holder, dict) and "__name__" in holder


class Snapshots:
    def __init__(self) -> None:
        self.by_holder: dict[int, Snapshot] = {}
        self._arrays: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def take(self, holder: Any, path: str, is_copy: bool = False) -> Snapshot:
        """Unless there is one."""
        if id(holder) not in self.by_holder:
            items = holders.items_of(holder)
            self.by_holder[id(holder)] = Snapshot(holder, path, None if is_copy else items, dict(items))
        return self.by_holder[id(holder)]

    def take_array(self, buffer: Any, path: str) -> None:
        array = np.asarray(buffer)
        self._arrays[path] = array, array.copy()

    def changed_arrays(self) -> list[str]:
        return [path for path, (array, before) in self._arrays.items() if array.tobytes() != before.tobytes()]

    def accept_overrides(self, kind: type) -> None:
        """What capture has put on a class is no change of the step's."""
        for each in self.by_holder.values():
            if isinstance(each.holder, holders.Fields) and each.holder.owner is kind:
                each.accept()

    def restore(self) -> None:
        for path in self.changed_arrays():
            np.copyto(*self._arrays[path])
        for each in reversed(self.by_holder.values()):
            each.restore()
