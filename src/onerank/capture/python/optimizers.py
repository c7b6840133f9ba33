"""Adam's state is described before it exists, so that the first step runs the same program as the others.

A trace gets that state only where Adam itself would create it. Any other code that looks at an optimizer's state sees
what is really there, and the program then depends on which entries exist.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from onerank._torch import modules
from onerank._torch.subclasses import is_wrapped
from onerank.capture.python.fakes import Fakes
from onerank.capture.python.snapshots import Snapshot
from onerank.program import sources
from onerank.signature.holders import attributes_of
from onerank.signature.tensors import FirstState


class OptimizerStates:
    def __init__(
        self, fakes: Fakes, read: Callable[[sources.Read], None], are_zeros_plain: Callable[[Any], bool]
    ) -> None:
        """`are_zeros_plain(parameter)` says whether `zeros_like` gives a wrapper the state that is described."""
        self._fakes, self._walk, self._read = fakes, fakes.signature, read
        self._are_zeros_plain = are_zeros_plain
        self._unmade: dict[tuple[int, int], dict[str, Any]] = {}  # by the ids of an optimizer and a fake parameter
        self._made: list[tuple[Snapshot, Any]] = []  # a state, and a parameter that has been given its entry there
        self._seen: set[int] = set()  # the ids of the states that other code has looked at
        self._kinds: set[type] = set()
        self._is_in_adam = False

    def note(self, optimizer: Any, path: str) -> None:
        fakes, state = self._fakes, attributes_of(optimizer)["state"]

        def on_attribute(_: Any, name: str) -> None:
            if name in ("state", "__dict__") and not self._is_in_adam:
                self._seen.add(id(state))
                self._read(sources.Attribute(path, "state"))

        fakes.interception.on_attribute[id(optimizer)] = on_attribute
        for each in self._walk.objects.values():
            if type(each) is FirstState and each.optimizer is optimizer:
                self._unmade.setdefault((id(optimizer), id(fakes.of(each.parameter))), {})[each.name] = fakes.of(each)
        if (kind := modules.class_that_makes_first_state(optimizer)) and kind not in self._kinds:
            self._kinds.add(kind)
            modules.around_first_state(fakes.overrides, kind, self._within_adam)

    def settle(self) -> None:
        """The step may have changed or removed an entry that it has seen, so count those as its own writes."""
        for snapshot, parameter in self._made:
            if self._was_seen(snapshot.holder):
                snapshot.recorded = {**snapshot.baseline, parameter: {}}
        self._made = [pair for pair in self._made if not self._was_seen(pair[0].holder)]

    def _was_seen(self, state: Any) -> bool:
        return id(state) in self._seen or self._walk.path_of(self._fakes.original(state)) is not None

    @contextlib.contextmanager
    def _within_adam(self, optimizer: Any, group: dict[str, Any]) -> Iterator[None]:
        state = attributes_of(optimizer)["state"]
        snapshot = self._fakes.snapshots.by_holder.get(id(state))
        is_stock = modules.class_that_makes_first_state(optimizer) is not None  # else a subclass calls this one
        new = (each for each in group["params"] if (id(optimizer), id(each)) in self._unmade and each.grad is not None)
        if not all(map(self._are_zeros_plain, filter(is_wrapped, new))):
            self._fakes.interception.on_attribute[id(optimizer)](optimizer, "state")
        if snapshot and is_stock and not self._was_seen(state):
            for parameter in group["params"]:
                if parameter.grad is not None and (entry := self._unmade.pop((id(optimizer), id(parameter)), None)):
                    snapshot.put(parameter, {name: entry[name] for name in modules.first_state(optimizer, group)})
                    self._made.append((snapshot, parameter))
        self._is_in_adam = is_stock
        try:
            yield
        finally:
            self._is_in_adam = False
