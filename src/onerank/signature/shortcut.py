"""The check made on every call: is all as it was when this signature was last walked?

Python spends too long on a fact for each of thousands of values, so each kind of value is gathered and compared in
bulk by C loops. Any doubt sends the call back to the full walk.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from onerank._torch import ambient, meshes
from onerank._torch import tensors as inside
from onerank.signature.arguments import Arguments
from onerank.signature.holders import ABSENT, Fields
from onerank.signature.tensors import describe
from onerank.signature.topology import mesh_identity
from onerank.signature.values import is_number, plain_text
from onerank.signature.walk import Signature, size_path

_gradient = operator.attrgetter("grad")
_HOOK_GETTERS = [operator.attrgetter(name) for name in inside.HOOK_TABLES]


def _identical(now: Iterable[Any], before: list[Any]) -> bool:
    now = list(now)
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _getter(holder: Any, key: Any) -> Callable[[], Any]:
    if isinstance(holder, Fields):
        if isinstance(holder.owner, type):
            return functools.partial(vars(holder.owner).get, key, ABSENT)
        if holder.get(key) is not ABSENT:
            return functools.partial(getattr, holder.owner, key, ABSENT)
        return functools.partial(holder.get, key)
    if isinstance(holder, dict):
        return functools.partial(dict.get, holder, key, ABSENT)
    return functools.partial(operator.getitem, holder, key)


def _has_extras(tensor: torch.Tensor) -> bool:
    return any(get(tensor) for get in _HOOK_GETTERS) or bool(vars(tensor) and inside.user_attributes(tensor))


class _Containers:
    """Every mutable container of the walk, but for the entries that hold a program's input numbers."""

    def __init__(self, signature: Signature, varying: Collection[str], more: list[dict[str, Any]]) -> None:
        homes = {path: signature.homes[path] for path in varying if path in signature.homes}
        self.numbers = [(path, _getter(*home), type(signature.numbers[path])) for path, home in homes.items()]
        loose = {(id(holder), key) for holder, key in homes.values()}
        partly_loose = {holder for holder, _ in loose}
        lookups = list(signature.lookups)
        self._empty: list[Any] = []
        self._views: list[Any] = []
        for holder in (*signature.holders, *more):
            if isinstance(holder, Fields):
                lookups += [(holder, name) for name in holder.names]
            elif not holder:
                self._empty.append(holder)
            elif id(holder) in partly_loose:
                keys = list(holder) if isinstance(holder, dict) else range(len(holder))
                lookups += [(holder, key) for key in keys]
                self._views.append(dict.keys(holder) if isinstance(holder, dict) else _Length(holder))
            elif isinstance(holder, dict):
                self._views.append(dict.values(holder))
                if id(holder) not in signature.attribute_tables:
                    self._views.append(dict.keys(holder))
            else:
                self._views.append(holder)
        self._getters = [_getter(holder, key) for holder, key in lookups if (id(holder), key) not in loose]
        self._lengths = list(map(len, self._views))
        self._entries = list(itertools.chain.from_iterable(self._views))
        self._found = list(map(operator.call, self._getters))
        self._probes = signature.probes
        self._probed = list(map(operator.call, self._probes))

    def unchanged(self) -> bool:
        return (
            not any(self._empty)
            and list(map(len, self._views)) == self._lengths
            and all(map(operator.is_, itertools.chain.from_iterable(self._views), self._entries))
            and all(map(operator.is_, map(operator.call, self._getters), self._found))
            and list(map(operator.call, self._probes)) == self._probed
        )


class _Length:
    """A view of a list that shows its length alone."""

    def __init__(self, items: list[Any]) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Any:
        return iter(())


class _Tensors:
    """The tensors that are the same objects from call to call: parameters, buffers and optimizer state."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._dtensors = [each for each in tensors if isinstance(each, DTensor)]
        self._inner = list(map(inside.inner_of, self._dtensors))
        self._specs = list(map(inside.spec_of, self._dtensors))
        self._locals = list(map(inside.local_of, tensors))
        self._all = [*self._dtensors, *self._locals]
        self._same_metadata = inside.same_metadata(self._all)
        self._addresses = list(map(torch.Tensor.data_ptr, self._locals))
        self.trained = [each for each in tensors if each.requires_grad]
        self._hooks = [list(map(get, self.trained)) for get in _HOOK_GETTERS]
        self.storages = set(map(inside.storage_id, self._locals))

    def unchanged(self) -> bool:
        return (
            all(map(operator.is_, map(inside.inner_of, self._dtensors), self._inner))
            and all(map(operator.is_, map(inside.spec_of, self._dtensors), self._specs))
            and self._same_metadata(*self._all)
            and list(map(torch.Tensor.data_ptr, self._locals)) == self._addresses
            and all(_identical(map(get, self.trained), hooks) for get, hooks in zip(_HOOK_GETTERS, self._hooks))
        )


class Shortcut:
    """Tensor arguments and gradients are new objects on each call. They are described anew, and never kept."""

    def __init__(self, signature: Signature, arguments: Arguments, varying: Collection[str]) -> None:
        self._varying, self._structure = set(varying), arguments.structure
        self._dynamic, self._infos, self._device = signature.dynamic, signature.infos, signature.device
        self._labels, self._numbers = signature.topology.mesh_labels, signature.numbers
        self._ambient = _ambient()
        self._fresh = fresh = _fresh_tensors(signature, arguments)
        self._leaves = {path: None if path in fresh else leaf for path, leaf in arguments.leaves.items()}
        self.objects = {path: value for path, value in signature.objects.items() if path not in fresh}
        kept = {path: value for path, value in self.objects.items() if isinstance(value, torch.Tensor)}
        self._tensors = _Tensors(list(kept.values()))
        self._owners = [tensor for tensor in kept.values() if tensor.is_leaf]
        self._gradient_paths = [signature.gradients.get(path) for path, tensor in kept.items() if tensor.is_leaf]
        self._has_gradient = [path is not None for path in self._gradient_paths]
        self._argument_gradients = {path: signature.gradients.get(path) for path in self._leaves if path in fresh}
        with_attributes = [each for each in kept.values() if each.requires_grad or inside.user_attributes(each)]
        hook_tables = [table for each in self._tensors.trained for get in _HOOK_GETTERS if (table := get(each)) == {}]
        self._containers = _Containers(signature, varying, [*map(vars, with_attributes), *hook_tables])
        self._sharing = {path: first for path, first in signature.shared.items() if path in fresh and path != first}
        self.stale = False

    def match(self, arguments: Arguments) -> tuple[dict[str, torch.Tensor], dict[str, Any]] | None:
        """This call's new tensors and numbers by path, if nothing else about it is new."""
        if arguments.structure != self._structure or _ambient() != self._ambient:
            return None
        tensors: dict[str, torch.Tensor] = {}
        numbers: dict[str, Any] = {}
        if not (self._take_arguments(arguments, tensors, numbers) and self._take_gradients(tensors)):
            return None
        if not self._check_fresh(tensors, numbers):
            return None
        self.stale = not (self._containers.unchanged() and self._tensors.unchanged())
        if self.stale:
            return None
        for path, get, kind in self._containers.numbers:
            if not _is_number_of(kind, value := get()):
                return None
            numbers[path] = kind(value)
        return tensors, numbers

    def _take_arguments(self, arguments: Arguments, tensors: dict[str, Any], numbers: dict[str, Any]) -> bool:
        if arguments.leaves.keys() != self._leaves.keys():
            return False
        for path, leaf in arguments.leaves.items():
            before = self._leaves[path]
            if path in self._fresh:
                if not isinstance(leaf, torch.Tensor):
                    return False
                tensors[path] = leaf
                gradient, expected = leaf.grad if leaf.is_leaf else None, self._argument_gradients[path]
                if (gradient is None) != (expected is None):
                    return False
                if expected:
                    tensors[expected] = gradient
            elif path in self._varying and _is_number_of(kind := type(self._numbers[path]), leaf):
                numbers[path] = kind(leaf)
            elif leaf is not before and ((text := plain_text(leaf)) is None or text != plain_text(before)):
                return False
        return True

    def _take_gradients(self, tensors: dict[str, Any]) -> bool:
        gradients = list(map(_gradient, self._owners))
        if list(map(operator.is_not, gradients, itertools.repeat(None))) != self._has_gradient:
            return False
        for path, gradient in itertools.compress(zip(self._gradient_paths, gradients), self._has_gradient):
            if path in self._fresh:
                tensors[path] = gradient
            elif gradient is not self.objects.get(path):
                return False
        return True

    def _check_fresh(self, tensors: dict[str, torch.Tensor], numbers: dict[str, Any]) -> bool:
        storages: dict[int, str] = {}
        for path, tensor in tensors.items():
            local, dynamic = inside.local_of(tensor), self._dynamic.get(path, frozenset())
            if type(local) not in inside.PLAIN_TYPES or local.layout != torch.strided or local.is_conj():
                return False
            if not local.is_cpu and local.device != self._device:
                return False
            label = self._labels.get(mesh_identity(tensor.device_mesh)) if isinstance(tensor, DTensor) else None
            info, expected = describe(tensor, label, dynamic), self._infos[path]
            if (info is not expected and info != expected) or _has_extras(tensor):
                return False
            if storages.setdefault(inside.storage_id(local), path) != self._sharing.get(path, path):
                return False
            for dim in dynamic:
                numbers[size_path(path, dim)] = tensor.size(dim)
        return self._tensors.storages.isdisjoint(storages) and len(set(map(id, tensors.values()))) == len(tensors)


def _is_number_of(kind: type, value: Any) -> bool:
    return is_number(value) and isinstance(value, kind)


def _ambient() -> tuple[Any, ...]:
    return ambient.ambient_state(), dist.group.WORLD, list(map(id, meshes.entered_meshes()))


def _fresh_tensors(signature: Signature, arguments: Arguments) -> set[str]:
    """The arguments and gradients that are tied to nothing that lasts."""
    paths = {path for path in (*arguments.leaves, *signature.gradients.values()) if path in signature.infos}
    paths = {path for path in paths - signature.revisited if not _has_extras(signature.objects[path])}
    tied = {first for path, first in signature.shared.items() if path not in paths}
    return {path for path in paths if signature.shared.get(path) not in tied}
