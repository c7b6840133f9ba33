"""The fast path, for a call that is like an earlier one."""

import collections
import contextlib
import gc
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from onerank._torch import tensors as torch_tensors
from onerank.program.sources import Number
from onerank.runtime.binding import Binding, Progress
from onerank.signature.arguments import Arguments
from onerank.signature.fast_check import FastCheck
from onerank.signature.fit import Fit, failed_conditions

_MOST_FAST_PATHS = 4  # for each segment of a step


class FastPath:
    """A binding with all that stays the same from call to call laid out in advance."""

    def __init__(self, binding: Binding, fit: Fit, earlier: Iterable["FastPath"]) -> None:
        self.binding, entry, guards = binding, binding.entry, binding.program.guards
        signature = fit.signature
        self._homes = {path: slot for path, slot in signature.tensor_homes.items() if path in signature.dynamic}
        self._replaced: set[str] = {
            path for other in earlier for path in self._homes if other._has_replaced(path, signature.objects[path])
        }
        self.check = FastCheck(fit.signature, guards.varying, self._replaced)
        kept = self.check.objects
        self._inputs = [torch_tensors.local_of(kept[path]) if path in kept else None for path in entry.inputs]
        self._new_inputs = [(position, path) for position, path in enumerate(entry.inputs) if path not in kept]
        self._mutated = [kept[path] for path in entry.mutated if path in kept]
        self._new_mutated = [path for path in entry.mutated if path not in kept]
        self._values = fit.values
        self._symbols = {source.path: name for name, source in guards.symbols.items() if isinstance(source, Number)}

    def _has_replaced(self, path: str, tensor: torch.Tensor) -> bool:
        """Whether the tensor has taken the place of the one that was there, as in a growing cache."""
        if path in self._replaced or path not in self._homes:
            return path in self._replaced
        with contextlib.suppress(IndexError):
            return self._homes[path].get() is tensor and self.check.objects.get(path) is not tensor
        return False

    def prepare(self, arguments: Arguments) -> Callable[[Progress], Any] | None:
        """What runs this call, if it differs from the first only in its tensors' data and its input numbers."""
        if (found := self.check.match(arguments)) is None:
            return None
        fresh, numbers = found
        values = {**self._values, **{self._symbols[path]: number for path, number in numbers.items()}}
        if failed_conditions(self.binding.program.guards, values):
            return None

        def run(progress: Progress) -> Any:
            inputs = self._inputs.copy()
            for position, path in self._new_inputs:
                inputs[position] = self.binding.input_at(path, fresh, progress.seeds)
            mutated = [*self._mutated, *(fresh[path] for path in self._new_mutated)]
            return self.binding.run(inputs, mutated, values, collections.ChainMap(fresh, self.check.objects), progress)

        return run


class FastPaths:
    """They hold the model, and are cheap to make again. So only a cycle keeps them, which `gc.collect()` frees."""

    def __init__(self) -> None:
        self._table: Callable[[], Any] = lambda: None

    def after(self, progress: Progress) -> list[FastPath]:
        return (self._table() or {}).get((progress.answers, progress.ops_hash), [])

    def clear(self) -> None:
        (self._table() or {}).clear()

    def update(self, progress: Progress, new: FastPath | None) -> None:
        if (table := self._table()) is None:
            table = _Table()
            self._table, table.itself = weakref.ref(table), table
            gc.collect(1)  # makes it old, so that the frequent small collections pass it over
        valid = [each for each in self.after(progress) if not each.check.stale]
        table[progress.answers, progress.ops_hash] = [*filter(None, [new]), *valid][:_MOST_FAST_PATHS]


class _Table(dict[Any, list[FastPath]]):
    itself: Any
