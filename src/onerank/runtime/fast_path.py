"""The fast path, for a call that is like an earlier one."""

import collections
from collections.abc import Callable
from typing import Any

from onerank._torch import tensors as torch_tensors
from onerank.program.sources import Number
from onerank.runtime.binding import Binding
from onerank.signature.arguments import Arguments
from onerank.signature.fast_check import FastCheck
from onerank.signature.fit import Fit, failed_conditions


class FastPath:
    """A binding with all that stays the same from call to call laid out in advance."""

    def __init__(self, binding: Binding, fit: Fit, arguments: Arguments) -> None:
        self._binding, program = binding, binding.program
        entry, guards = program.main, program.guards
        self.check = FastCheck(fit.signature, arguments, guards.varying)
        kept = self.check.objects
        self._inputs = [torch_tensors.local_of(kept[path]) if path in kept else None for path in entry.inputs]
        self._new_inputs = [(position, path) for position, path in enumerate(entry.inputs) if path not in kept]
        self._mutated = [kept[path] for path in entry.mutated if path in kept]
        self._new_mutated = [path for path in entry.mutated if path not in kept]
        self._values = fit.values
        self._symbols = {source.path: name for name, source in guards.symbols.items() if isinstance(source, Number)}

    def prepare(self, arguments: Arguments) -> Callable[[], Any] | None:
        """What runs this call, if it differs from the first only in its tensors' data and its input numbers."""
        if (found := self.check.match(arguments)) is None:
            return None
        tensors, numbers = found
        values = {**self._values, **{self._symbols[path]: number for path, number in numbers.items()}}
        if failed_conditions(self._binding.program.guards, values):
            return None
        inputs = self._inputs.copy()
        for position, path in self._new_inputs:
            inputs[position] = self._binding.input_at(path, tensors)
        mutated = [*self._mutated, *(tensors[path] for path in self._new_mutated)]
        needed = {path: tensors[path] for path in self._binding.entry.objects_needed if path in tensors}
        return lambda: self._binding.run(inputs, mutated, values, collections.ChainMap(needed, self.check.objects))
