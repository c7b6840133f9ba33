"""A program bound to this rank's groups and symbols, ready to run."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from onerank._torch import tensors as torch_tensors
from onerank.program.program import Program
from onerank.program.results import SetGradient
from onerank.program.sources import GPU_SEED, SEED
from onerank.runtime.groups import Group
from onerank.runtime.handshake import Channel
from onerank.runtime.results import ResultBuilder
from onerank.runtime.seeds import draw_gpu_seed, draw_seed
from onerank.signature.fit import Fit
from onerank.signature.position import find_group, find_mesh
from onerank.signature.tensors import FirstState

Function = Callable[..., list[Any]]


class Binding:
    def __init__(self, program: Program, function: Function, fit: Fit, channels: list[Channel]) -> None:
        self.program, self._function, self._channels = program, function, channels
        self.entry = program.main
        self._topology = topology = fit.signature.topology
        for flat in program.flattened:  # the ranks make these groups together, now that all are ready
            find_mesh(topology, flat)
        unbucketed = {name for channel in channels if not channel.may_bucket for name in channel.groups}
        self._groups = [
            Group(find_group(topology, how), name not in unbucketed) for name, how in program.groups.items()
        ]
        self._device: Any = fit.signature.accelerator
        self._specs: dict[int, Any] = {}
        unread = program.facts.keys() - set(self.entry.inputs)
        replaced = [effect.path for effect in self.entry.effects if isinstance(effect, SetGradient)]
        self._unread_gradients = [path for path in replaced if f"{path}.grad" in unread]

    def run_fit(self, fit: Fit) -> Any:
        """Run a call whose signature was walked in full."""
        objects = fit.signature.objects
        for path in self.entry.inputs:
            if isinstance(pending := objects.get(path), FirstState):
                objects[path] = pending.create()
        inputs = [self.input_at(path, objects) for path in self.entry.inputs]
        return self.run(inputs, [objects[path] for path in self.entry.mutated], fit.values, objects)

    def run(self, inputs: list[Any], mutated: list[Any], values: Mapping[str, Any], objects: Mapping[str, Any]) -> Any:
        for channel in self._channels:
            channel.count_run()
        for path in self._unread_gradients:  # free them first, as a `zero_grad` at the step's start does
            objects[path].grad = None
        torch.autograd.graph.increment_version(mutated)
        with torch_tensors.replaying():
            outputs = self._function(*inputs, *map(values.__getitem__, self.program.guards.symbols), *self._groups)
        results = ResultBuilder(self.program.name, outputs, objects, self._topology, self._specs, self._device)
        for effect in self.entry.effects:
            results.apply(effect)
        return results.build(self.entry.result)

    def input_at(self, path: str, objects: Mapping[str, Any]) -> torch.Tensor:
        if path == GPU_SEED:
            return draw_gpu_seed(self._device)
        return draw_seed() if path == SEED else torch_tensors.local_of(objects[path])
