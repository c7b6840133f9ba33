"""A program bound to this rank's groups and symbols, ready to run."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import torch

from onerank._torch import tensors as inside
from onerank.artifact.program import SEED, Program
from onerank.runtime.groups import Group
from onerank.runtime.handshake import Channel
from onerank.runtime.results import Results
from onerank.signature.arguments import Arguments
from onerank.signature.fit import Fit, failed_conditions
from onerank.signature.place import find_group, find_mesh
from onerank.signature.shortcut import Shortcut
from onerank.signature.tensors import FirstState

Function = Callable[..., list[Any]]


class Binding:
    def __init__(self, program: Program, function: Function, fit: Fit, channels: list[Channel]) -> None:
        self.program, self._function, self._channels = program, function, channels
        self._topology = topology = fit.signature.topology
        for recipe in program.flattened:  # the ranks make these groups together, now that all are ready
            find_mesh(topology, recipe)
        unbucketed = {name for channel in channels if not channel.may_bucket for name in channel.groups}
        self._groups = [
            Group(find_group(topology, how), name not in unbucketed) for name, how in program.groups.items()
        ]
        self._specs: dict[int, Any] = {}
        unread = program.facts.keys() - set(program.inputs)
        replaced = [effect[1] for effect in program.effects if effect[0] == "gradient"]
        self._unread_gradients = [path for path in replaced if f"{path}.grad" in unread]

    def run_fit(self, fit: Fit) -> Any:
        """Run a call whose signature was walked in full."""
        objects = fit.signature.objects
        for path in self.program.inputs:
            if isinstance(pending := objects.get(path), FirstState):
                objects[path] = pending.create()
        inputs = [_seed() if path == SEED else inside.local_of(objects[path]) for path in self.program.inputs]
        return self.run(inputs, [objects[path] for path in self.program.mutated], fit.values, objects)

    def run(self, inputs: list[Any], mutated: list[Any], values: Mapping[str, Any], objects: Mapping[str, Any]) -> Any:
        for channel in self._channels:
            channel.count_run()
        for path in self._unread_gradients:  # free them first, as a `zero_grad` at the step's start does
            objects[path].grad = None
        torch.autograd.graph.increment_version(mutated)
        with inside.replaying():
            outputs = self._function(*inputs, *map(values.__getitem__, self.program.symbols), *self._groups)
        results = Results(self.program.name, outputs, objects, self._topology, self._specs)
        for effect in self.program.effects:
            results.apply(effect)
        return results.build(self.program.result)


class Repeat:
    """A binding with all that stays the same from call to call laid out in advance."""

    def __init__(self, binding: Binding, fit: Fit, arguments: Arguments) -> None:
        self._binding, program = binding, binding.program
        self.shortcut = Shortcut(fit.signature, arguments, program.varying)
        kept = self.shortcut.objects
        self._inputs = [inside.local_of(kept[path]) if path in kept else None for path in program.inputs]
        self._new_inputs = [(position, path) for position, path in enumerate(program.inputs) if path not in kept]
        self._mutated = [kept[path] for path in program.mutated if path in kept]
        self._new_mutated = [path for path in program.mutated if path not in kept]
        self._values = fit.values
        self._symbols = {recipe[1]: name for name, recipe in program.symbols.items() if recipe[0] == "number"}

    def prepare(self, arguments: Arguments) -> Callable[[], Any] | None:
        """What runs this call, if it differs from the first only in its tensors' data and its input numbers."""
        if (found := self.shortcut.match(arguments)) is None:
            return None
        tensors, numbers = found
        values = {**self._values, **{self._symbols[path]: number for path, number in numbers.items()}}
        if failed_conditions(self._binding.program, values):
            return None
        inputs = self._inputs.copy()
        for position, path in self._new_inputs:
            inputs[position] = _seed() if path == SEED else inside.local_of(tensors[path])
        mutated = [*self._mutated, *(tensors[path] for path in self._new_mutated)]
        needed = {path: tensors[path] for path in self._binding.program.objects_needed if path in tensors}
        return lambda: self._binding.run(inputs, mutated, values, collections.ChainMap(needed, self.shortcut.objects))


def _seed() -> torch.Tensor:
    """One draw from torch's generator for each call, so that seeding, saving and restoring it work as ever."""
    return torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device="cpu")
