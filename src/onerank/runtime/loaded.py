"""The programs that a step holds in memory, and their bindings, which last only as long as their process groups."""

import dataclasses
from typing import Any

import torch
import torch.distributed as dist

from onerank.program.program import Program
from onerank.runtime.binding import Binding, Code
from onerank.signature.topology import Topology


@dataclasses.dataclass(eq=False)
class Loaded:
    program: Program
    code: Code
    device: torch.device | None
    _bound: dict[Any, tuple[Binding, Topology]] = dataclasses.field(default_factory=dict)

    def binding_for(self, topology: Topology) -> Binding | None:
        return self._bound.get(_groups_of(topology), (None, None))[0]

    def keep(self, binding: Binding, topology: Topology) -> None:
        self._bound[_groups_of(topology)] = binding, topology

    def release(self, group: dist.ProcessGroup) -> None:
        for key, (_, topology) in list(self._bound.items()):
            if group in key[0]:
                del self._bound[key]
                topology.groups.clear()  # a result's autograd graph may still hold the binding


@dataclasses.dataclass(eq=False)
class KnownPrograms:
    """Equal blocks that are compiled one by one share this."""

    loaded: list[Loaded] = dataclasses.field(default_factory=list)
    changing: set[str] = dataclasses.field(default_factory=set)  # numbers that have been seen to differ
    containers: dict[str, set[str]] = dataclasses.field(default_factory=dict)  # by key: those seen to differ
    warned: set[str] = dataclasses.field(default_factory=set)  # the causes of parts


def _groups_of(topology: Topology) -> Any:
    return tuple(topology.groups.values()), tuple(topology.mesh_labels)
