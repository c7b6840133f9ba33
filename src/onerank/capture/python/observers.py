"""Some effects run the user's code when they are replayed. That code must find the state as it was at their turn."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from onerank._torch import symbols as symbolic
from onerank._torch.overrides import stock
from onerank._torch.subclasses import plain_tensors
from onerank._torch.tensors import user_attributes
from onerank.capture.python.effect_log import EffectLog
from onerank.capture.python.fakes import Fakes
from onerank.capture.python.write_only import WriteOnly
from onerank.errors import Refusal
from onerank.signature.code import user_line
from onerank.signature.reach import Reach


def current_in(fakes: Fakes) -> Callable[[Any], Any]:
    """Gives the copy or the fake tensor that the trace has for an object, and otherwise the object."""

    def current(value: Any) -> Any:
        real = fakes.original(value)
        given = fakes.copy_of(real)
        is_copy = type(given) is type(real) or issubclass(type(given), torch.Tensor)
        return given if is_copy else real

    return current


class Observation:
    """Changes to Python state are replayed in order. Writes to tensors have all been made by then."""

    def __init__(self, log: EffectLog, reach: Reach, who: str, ignored: Collection[Any] = ()) -> None:
        fakes = log.fakes
        self._fakes, self._recorder, self._who, self._line = fakes, fakes.recorder, who, user_line(quote=True)
        left_out = set(map(id, ignored))
        self._tensors = [each for each in reach.tensors if id(each) not in left_out]
        if reach.reads_gradients:  # those that the step has not looked at yet are the real ones
            holders = self._tensors if fakes.signature.has_gradients else map(fakes.original, self._tensors)
            with stock():
                self._tensors += [each.grad for each in list(holders) if each.is_leaf and each.grad is not None]
        self._reach, self._start = reach, len(self._recorder.ops)
        self._values = [(each, self._recorder.values(each)) for each in self._fakes_so_far()]
        if any(reach.includes(*each) for each in log.record_changes(reach)):
            raise self._recorder.refuse(
                f"{who} may read an object that the step has just stored. Store numbers and tensors, or do this "
                "outside the step."
            )

    def tensors(self) -> list[torch.Tensor]:
        """The plain ones that the trace knows by now."""
        return [plain for each in self._fakes_so_far() for plain in plain_tensors(each)]

    def _fakes_so_far(self) -> list[torch.Tensor]:
        found = map(self._fakes.copy_of, self._tensors)
        return [each for each in found if any(map(symbolic.is_fake, plain_tensors(each)))]

    def check(self) -> None:
        """When the trace has ended."""
        bases = {self._recorder.value(each).base for each in self.tensors()}
        written = (each.base for op in self._recorder.ops[self._start :] for each in op.written)
        has_new_data = any(self._recorder.values(each) != values for each, values in self._values)
        if has_new_data or (bases and not bases.isdisjoint(written)):
            raise Refusal(
                f"{self._who} may read a tensor that the step writes to afterwards. Write to it first, or do this "
                "outside the step."
            ).at(self._line)

    def check_writes(self) -> None:
        """The trace has not seen what the code changes, so it must not have used that."""
        written, signature = self._reach.written_names(), self._fakes.signature
        if "grad" in written and signature.has_gradients and self.tensors():
            raise self._changes("grad")
        names = written & signature.strings
        for name in (name for each in self._fakes_so_far() for name in user_attributes(each) if name in names):
            raise self._changes(name)
        for snapshot in self._fakes.snapshots.by_holder.values() if names else ():
            cell = snapshot.path.rpartition("<")[2].removesuffix(">")
            for key, value in snapshot.given.items():
                name = cell if type(key) is str and key == "cell_contents" else key
                is_used = type(name) is str and name in names and not issubclass(type(value), WriteOnly)
                if is_used and self._reach.includes(snapshot.holder, key):
                    raise self._changes(name)

    def _changes(self, name: str) -> Refusal:
        problem = f"{self._who} changes `{name}`, which the step uses too. Use that outside the step."
        return Refusal(problem).at(self._line)
