"""The objects that a walk met, with what leads from each to others, and which of them are only code."""

import collections
import dataclasses
import gc
import types
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from onerank._torch import fingerprints
from onerank.signature import code, own
from onerank.signature.call import Signature
from onerank.signature.holders import Fields, attributes_if_any, items_of
from onerank.signature.patches import owner_named
from onerank.signature.routes import Computed, Link, Probe
from onerank.signature.values import is_number
from onerank.signature.walk import is_native

_ROUTINES = types.FunctionType, types.MethodType
_ENCLOSING = (*_ROUTINES, types.CellType, tuple, property, staticmethod, classmethod)


@dataclasses.dataclass(frozen=True)
class CodeObjects:
    """Classes and functions, and all within them, that lead to no state. So it does no harm to keep them alive."""

    held: dict[int, Any] = dataclasses.field(default_factory=dict)  # by id
    covered: dict[int, Any] = dataclasses.field(default_factory=dict)  # those of which a fingerprint shows all


class ObjectGraph:
    def __init__(self, signature: Signature, varying: Collection[str]) -> None:
        self.signature, self.varying = signature, set(varying)
        self.links: dict[int, list[Link]] = collections.defaultdict(list)  # by the owner's id
        self.probes: dict[int, list[Probe]] = collections.defaultdict(list)
        for link in signature.links:
            self.links[id(link.owner)].append(link)
        for probe in signature.probes:
            self.probes[id(probe.subject)].append(probe)
        unhooked = (each for each in signature.accumulators.values() if not (each.before or each.after))
        left_out = {id(table) for each in unhooked for table in (each.before, each.after)}  # a `TensorCheck` has them
        whole = [each for each, _ in signature.containers if type(each) is not Fields and id(each) not in left_out]
        self.whole = set(map(id, whole))
        owners = (*whole, *(each.owner for each in signature.links), *(each.subject for each in signature.probes))
        self.owners = {id(each): each for each in owners if each is not None}  # all that the walk looked into
        self.named = set(map(id, signature.objects.values()))
        self.lazy = set(signature.lazy)
        self.namespaces = set(map(id, signature.namespaces.values()))

    def attributes(self, value: Any) -> dict[str, Any] | None:
        """Its `__dict__`, if the walk looked into that."""
        if self.signature.path_of(value) in self.signature.pickled:  # asking would give it one, and another pickle
            return None
        return table if id(table := attributes_if_any(value)) in self.owners else None

    def cells(self, function: types.FunctionType) -> tuple[types.CellType, ...]:
        cells = function.__closure__ or ()
        return cells if any(id(each) in self.owners for each in cells) else ()

    def code_objects(self) -> CodeObjects:
        """An argument's own functions are left out, since the next call may bring new ones."""
        starts = [each for each in self.owners.values() if _is_class(each) or type(each) is types.ModuleType]
        named = (each.value for at in (*self.namespaces, *map(id, starts)) for each in self.links.get(at, ()))
        own_code = (getattr(each, "__func__", each) for each in self.signature.pinned if type(each) in _ROUTINES)
        starts += [
            each for each in (*named, *own_code) if type(each) in (*_ROUTINES, property, staticmethod, classmethod)
        ]
        found, parents = dict[int, Any](), collections.defaultdict[int, list[int]](list)
        with_state = []
        while starts:
            if id(value := starts.pop()) not in found:
                found[id(value)] = value
                if self._is_state(value):
                    with_state.append(id(value))
                    continue
                for child in self._children(value):
                    parents[id(child)].append(id(value))
                    starts.append(child)
        while with_state:
            if (at := with_state.pop()) in found:
                del found[at]
                with_state += parents[at]
        held = {at: each for at, each in found.items() if self.is_met(each)}
        return CodeObjects(held, {at: each for at, each in held.items() if self._is_covered(each)})

    def is_met(self, value: Any) -> bool:
        """As an object, and not as a mere value."""
        return id(value) in self.owners or self.signature.path_of(value) is not None

    def _is_state(self, value: Any) -> bool:
        signature, path = self.signature, self.signature.path_of(value)
        if issubclass(type(value), torch.Tensor) or path in signature.unread or path in signature.arguments.containers:
            return True
        if _is_class(value):
            is_stateful = own.ORIGINAL in vars(value) and issubclass(value, DistributedDataParallel)  # has its module
            is_stateful = is_stateful or encloses_state(value)
        else:
            is_stateful = path in self.lazy and type(value) is not types.ModuleType
            is_stateful = is_stateful or issubclass(type(value), torch.nn.Module | torch.optim.Optimizer)
        return is_stateful or any(self._varies(each.value, each.path) for each in self.links.get(id(value), ()))

    def _varies(self, value: Any, path: str) -> bool:
        if issubclass(type(value), tuple):
            return any(self._varies(each, f"{path}[{at}]") for at, each in enumerate(value))
        return path in self.varying and is_number(value)

    def _children(self, value: Any) -> Iterator[Any]:
        if issubclass(type(value), tuple):
            yield from value
        if self.is_met(value) and id(value) not in self.namespaces and type(value) is not types.ModuleType:
            yield from (each.value for each in self.links.get(id(value), ()))
            yield from (table,) if (table := self.attributes(value)) is not None else ()
            yield from self.cells(value) if type(value) is types.FunctionType else ()
            yield from (part for pair in items_of(value) for part in pair) if id(value) in self.whole else ()

    def _is_covered(self, value: Any) -> bool:
        if not fingerprints.covers(value) or id(value) in self.namespaces:  # a script's globals change all the time
            return False
        if type(value) is types.ModuleType:
            return code.is_library(value.__name__) and self.attributes(value) is None
        links = self.links.get(id(value), ())
        return type(value) not in (dict, types.FunctionType) or not any(type(e.holder) is Computed for e in links)


def encloses_state(kind: type) -> bool:
    """Whether a class that was made at run time keeps a tensor or a module alive, as a parametrized module's does."""
    made = (each for each in kind.__mro__ if owner_named(each.__module__, each.__qualname__) is not each)
    unvisited, seen = [value for each in made if not is_native(each) for value in vars(each).values()], set[int]()
    while unvisited:
        if issubclass(type(value := unvisited.pop()), torch.Tensor | torch.nn.Module | torch.optim.Optimizer):
            return True
        if id(value) not in seen and type(value) in _ENCLOSING:
            seen.add(id(value))
            unvisited += gc.get_referents(value)
    return False


def _is_class(value: Any) -> bool:
    return issubclass(type(value), type)
