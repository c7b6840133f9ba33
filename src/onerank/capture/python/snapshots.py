"""Containers as a trace was given them, to find what the step changed and to put back what belongs to the process."""

import contextlib
import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from onerank._torch.overrides import unswitched
from onerank.signature import holders
from onerank.signature.holders import ABSENT, Items


@dataclasses.dataclass
class Snapshot:
    holder: Any
    path: str
    real: dict[Any, Any] | None  # None if the holder is the trace's own copy
    given: dict[Any, Any]
    is_steps: Callable[[Any], bool]  # whether a change of this entry is the step's, and not another thread's
    recorded: dict[Any, Any] | None = None  # what it holds once the effects so far are replayed, if not `given`

    def changes(self) -> Items:
        if isinstance(self.holder, holders.Fields) and not any(map(self.is_steps, self.given)):
            return []
        if type(self.holder) in (dict, list) and len(self.holder) == len(self.given):  # the usual case, quickly
            is_dict, same = type(self.holder) is dict, functools.partial(map, operator.is_)
            values = self.holder.values() if is_dict else self.holder
            if all(same(list(values), self.given.values())) and not self.new_order() and not self._is_shared:
                return []
        return self._steps_own(holders.changes(list(self.given.items()), holders.items_of(self.holder)))

    def new_order(self) -> list[Any]:
        """A dict's keys, if they are not those that it was given in that order."""
        keys = list(self.holder) if isinstance(self.holder, dict) and not self._is_shared else []
        return [] if all(map(operator.is_, keys, self.given)) else keys

    @property
    def baseline(self) -> dict[Any, Any]:
        return self.given if self.recorded is None else self.recorded

    def unrecorded(self) -> Items:
        """The writes that lead from `baseline` to what it holds now. A key that has moved is first removed."""
        before, now = self.baseline, holders.items_of(self.holder)
        if holders.are_identical(before.items(), now):
            return []
        changes = self._steps_own(holders.changes(list(before.items()), now))
        if self._is_shared or not isinstance(self.holder, dict):
            return changes
        positions, last, at = {key: position for position, key in enumerate(before)}, -1, 0
        while at < len(now) and positions.get(now[at][0], -1) > last:
            last, at = positions[now[at][0]], at + 1
        added = dict(now[at:])
        removed = [(key, ABSENT) for key in added if key in before]
        return [*removed, *(pair for pair in changes if pair[0] not in added), *added.items()]

    def _steps_own(self, changes: Items) -> Items:
        return [(key, value) for key, value in changes if self.is_steps(key)]

    def put(self, key: Any, value: Any) -> None:
        """Make a change that is not the step's."""
        holders.put(self.holder, key, value)
        self.given[key] = self.baseline[key] = value

    def accept(self) -> None:
        self.given, self.recorded = dict(holders.items_of(self.holder)), None

    def restore(self) -> Items:
        """Returns the entries that it has overwritten."""
        if self.real is None:
            return []
        now = dict(holders.items_of(self.holder))
        changed = holders.changes(list(now.items()), list(self.real.items()))
        if not self._is_shared:
            if not holders.are_identical(now.items(), self.real.items()):
                holders.refill(self.holder, list(self.real.items()))
            return list(now.items())
        # A module's globals must never be empty, even briefly.
        ours = [
            key for key, real in changed if self.is_steps(key) or self.given.get(key, ABSENT) is now.get(key, ABSENT)
        ]
        ours = [key for key in ours if not isinstance(now.get(key), types.ModuleType)]
        for key in ours:
            holders.put(self.holder, key, self.real.get(key, ABSENT))
        return [(key, now.get(key, ABSENT)) for key in ours]

    def swap_in(self, overwritten: Items) -> None:
        """Undo `restore`. What the holder has now is real."""
        self.real = dict(holders.items_of(self.holder))
        if self._is_shared:
            for key, value in overwritten:
                holders.put(self.holder, key, value)
        else:
            holders.refill(self.holder, overwritten)

    @property
    def _is_shared(self) -> bool:
        return isinstance(self.holder, holders.Fields) or is_namespace(self.holder)


def is_namespace(holder: Any) -> bool:
    return isinstance(holder, dict) and "__name__" in holder


class Snapshots:
    def __init__(self) -> None:
        self.by_holder: dict[int, Snapshot] = {}
        self.stored_names: set[str] | None = set()  # that the step's code sets; None if it may set any
        self.untracked_writes = 0  # so far, to what has no snapshot: tensors' attributes, classes and libraries
        self._arrays: dict[str, tuple[Any, Any]] = {}
        self._classes: list[tuple[type, str, set[str]]] = []  # each with the names that it had

    def take(self, holder: Any, path: str, is_copy: bool = False) -> Snapshot:
        """Unless there is one."""
        if id(holder) not in self.by_holder:
            items = dict(holders.items_of(holder))
            self.by_holder[id(holder)] = Snapshot(
                holder, path, None if is_copy else items, dict(items), self._test_for(holder, path)
            )
        return self.by_holder[id(holder)]

    def _test_for(self, holder: Any, path: str) -> Callable[[Any], bool]:
        if isinstance(holder, holders.Fields) and isinstance(holder.owner, types.CellType):
            name = path.rpartition("<")[2].removesuffix(">")
            return lambda _: self._is_stored(name)
        return self._is_stored if is_namespace(holder) else lambda _: True

    def _is_stored(self, name: str) -> bool:
        return self.stored_names is None or name in self.stored_names

    def take_array(self, buffer: Any, path: str) -> None:
        """Keeps no view of it, which would stop the step from resizing it."""
        self._arrays[path] = buffer, np.array(buffer) if isinstance(buffer, np.ndarray | memoryview) else buffer[:]

    def arrays(self) -> list[np.ndarray]:
        return [np.asarray(buffer) for buffer, _ in self._arrays.values()]

    def changed_arrays(self) -> list[str]:
        return [path for path, pair in self._arrays.items() if len({np.asarray(each).tobytes() for each in pair}) > 1]

    def take_class(self, kind: type, path: str) -> None:
        self._classes.append((kind, path, set(vars(kind))))

    def take_new_class_attributes(self) -> None:
        """Those that the step has added, which no read has led to."""
        for kind, path, known in self._classes:
            for name in sorted(vars(kind).keys() - known):
                is_ours = name.startswith("__") or unswitched(vars(kind)[name]) is not vars(kind)[name]
                if not is_ours and self._is_stored(name):
                    known.add(name)
                    snapshot = self.take(holders.Fields(kind, (name,)), path)
                    snapshot.real, snapshot.given = {name: ABSENT}, {name: ABSENT}

    def accept_overrides(self, kind: type) -> None:
        """What capture has put on a class is no change of the step's."""
        for each in self.by_holder.values():
            if isinstance(each.holder, holders.Fields) and each.holder.owner is kind:
                each.accept()

    def restore(self) -> None:
        for path in self.changed_arrays():
            buffer, before = self._arrays[path]
            if isinstance(before, np.ndarray):
                np.copyto(np.asarray(buffer), before)
            else:
                buffer[:] = before
        self.take_new_class_attributes()
        for each in reversed(self.by_holder.values()):
            each.restore()

    @contextlib.contextmanager
    def swapped_out(self) -> Iterator[None]:
        in_place = [each for each in self.by_holder.values() if each.real is not None]
        overwritten = [each.restore() for each in reversed(in_place)]
        try:
            yield
        finally:
            for each, items in zip(in_place, reversed(overwritten)):
                each.swap_in(items)
