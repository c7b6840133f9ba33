"""The fast path's check: is all as it was when this signature was last walked?

Any doubt sends the call back to the full walk.
"""

from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from onerank._torch import ambient, meshes
from onerank._torch import tensors as torch_tensors
from onerank.signature.arguments import Arguments
from onerank.signature.call import Signature, size_path
from onerank.signature.tensors import describe
from onerank.signature.topology import mesh_identity
from onerank.signature.values import indexed_device, is_number, plain_text
from onerank.signature.watch import ContainerWatch, TensorWatch, hook_tables


class FastCheck:
    """Tensor arguments and gradients are new objects on each call. They are described anew, and never kept."""

    def __init__(self, signature: Signature, arguments: Arguments, varying: Collection[str]) -> None:
        self._varying, self._structure = set(varying), arguments.structure
        self._dynamic, self._infos, self._device = signature.dynamic, signature.infos, signature.device
        self._labels, self._numbers = signature.topology.mesh_labels, signature.numbers
        self._gradients, self._ambient = signature.gradients, _ambient()
        self._fresh = fresh = _fresh_tensors(signature, arguments)
        self._sharing = {path: first for path, first in signature.shared.items() if path in fresh}
        self._leaves = {path: None if path in fresh else leaf for path, leaf in arguments.leaves.items()}
        self.objects = {path: value for path, value in signature.objects.items() if path not in fresh}
        kept = {path: value for path, value in self.objects.items() if isinstance(value, torch.Tensor)}
        with_attributes = [each for each in kept.values() if each.requires_grad or torch_tensors.user_attributes(each)]
        tables: list[Any] = [table for each in with_attributes for table in (vars(each), *hook_tables(each))]
        self._tensors, self._containers = TensorWatch(kept), ContainerWatch(signature, varying, tables)
        self.stale = False

    def match(self, arguments: Arguments) -> tuple[dict[str, torch.Tensor], dict[str, Any]] | None:
        """This call's new tensors and numbers by path, if nothing else about it is new."""
        tensors: dict[str, torch.Tensor] = {}
        numbers: dict[str, Any] = {}
        if _ambient() != self._ambient or not self._take_arguments(arguments, tensors, numbers):
            return None
        self.stale = not (self._containers.unchanged() and self._tensors.unchanged())
        if self.stale or not self._take_gradients(tensors) or not self._check_fresh(tensors, numbers):
            return None
        stored = all(self._take_number(path, get(), numbers) for path, get in self._containers.numbers.items())
        return (tensors, numbers) if stored else None

    def _take_number(self, path: str, value: Any, numbers: dict[str, Any]) -> bool:
        kind = type(self._numbers[path])
        if fits := is_number(value) and isinstance(value, kind):
            numbers[path] = kind(value)
        return fits

    def _take_arguments(self, arguments: Arguments, tensors: dict[str, Any], numbers: dict[str, Any]) -> bool:
        if arguments.structure != self._structure or arguments.leaves.keys() != self._leaves.keys():
            return False
        for path, leaf in arguments.leaves.items():
            before = self._leaves[path]
            if path in self._fresh:
                tensors[path] = leaf
                fits = isinstance(leaf, torch.Tensor)
            elif path in self._varying:
                fits = self._take_number(path, leaf, numbers)
            else:
                fits = leaf is before or (
                    (text := plain_text(leaf)) is not None
                    and text == plain_text(before)
                    and indexed_device(leaf) == indexed_device(before)
                )
            if not fits:
                return False
        return True

    def _take_gradients(self, tensors: dict[str, Any]) -> bool:
        of_arguments = {path: each.grad for path, each in tensors.items() if each.is_leaf and each.grad is not None}
        gradients = self._tensors.gradients() | of_arguments
        if gradients.keys() != self._gradients.keys():
            return False
        for owner, path in self._gradients.items():
            if path in self._fresh:
                tensors[path] = gradients[owner]
            elif gradients[owner] is not self.objects.get(path):
                return False
        return True

    def _check_fresh(self, tensors: dict[str, torch.Tensor], numbers: dict[str, Any]) -> bool:
        storages: dict[int, str] = {}
        for path, tensor in tensors.items():
            local, dynamic = torch_tensors.local_of(tensor), self._dynamic.get(path, frozenset())
            if type(local) not in torch_tensors.PLAIN_TYPES or local.layout != torch.strided or local.is_conj():
                return False
            if not local.is_cpu and local.device != self._device:
                return False
            label = self._labels.get(mesh_identity(tensor.device_mesh)) if isinstance(tensor, DTensor) else None
            info, expected = describe(tensor, label, dynamic), self._infos[path]
            if (info is not expected and info != expected) or _has_extras(tensor):
                return False
            if storages.setdefault(torch_tensors.storage_id(local), path) != self._sharing.get(path, path):
                return False
            for dim in dynamic:
                numbers[size_path(path, dim)] = tensor.size(dim)
        return self._tensors.storages.isdisjoint(storages) and len(set(map(id, tensors.values()))) == len(tensors)


def _has_extras(tensor: torch.Tensor) -> bool:
    return any(hook_tables(tensor)) or bool(vars(tensor) and torch_tensors.user_attributes(tensor))


def _ambient() -> tuple[Any, ...]:
    return ambient.ambient_state(), dist.group.WORLD, list(map(id, meshes.entered_meshes()))


def _fresh_tensors(signature: Signature, arguments: Arguments) -> set[str]:
    """The arguments and gradients that are tied to nothing that lasts."""
    paths = {path for path in (*arguments.leaves, *signature.gradients.values()) if path in signature.infos}
    paths = {path for path in paths - signature.revisited if not _has_extras(signature.objects[path])}
    tied = {first for path, first in signature.shared.items() if path not in paths}
    return {path for path in paths if signature.shared.get(path) not in tied}
