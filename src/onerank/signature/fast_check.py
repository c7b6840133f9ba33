"""The fast path's check: is all as it was when this signature was last walked?

Any doubt sends the call back to the full walk.
"""

from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from onerank._torch import ambient, autograd, meshes
from onerank._torch import tensors as torch_tensors
from onerank.signature.arguments import Arguments, Flattened
from onerank.signature.call import Signature
from onerank.signature.holders import Selected
from onerank.signature.tensors import describe
from onerank.signature.topology import mesh_identity
from onerank.signature.values import indexed_device, is_number, plain_text
from onerank.signature.watch import ContainerWatch, TensorWatch, hook_tables


class FastCheck:
    """Tensor arguments and gradients are new objects on each call. They are described anew, and never kept.

    So are the stored tensors at the paths `replaced`, such as a growing cache's.
    """

    def __init__(self, signature: Signature, varying: Collection[str], replaced: Collection[str]) -> None:
        arguments = signature.arguments
        self._varying, self._structure, self._unread = set(varying), arguments.structure, signature.unread
        self._dynamic, self._infos, self._device = signature.dynamic, signature.infos, signature.device
        self._labels, self._numbers = signature.topology.mesh_labels, signature.numbers
        self._gradients = signature.gradients if signature.has_gradients else None
        self._ambient = _ambient()
        self._fresh = fresh = _fresh_tensors(signature, replaced)
        self._sharing = {path: first for path, first in signature.shared.items() if path in fresh}
        self._leaves = {path: None if path in fresh else leaf for path, leaf in arguments.leaves.items()}
        self.objects = {
            path: value
            for path, value in signature.objects.items()
            if path not in fresh and path not in arguments.containers
        }
        kept = {path: value for path, value in self.objects.items() if isinstance(value, torch.Tensor)}
        with_attributes = [each for each in kept.values() if each.requires_grad or torch_tensors.user_attributes(each)]
        tables: list[Any] = [table for each in with_attributes for table in (vars(each), *hook_tables(each))]
        homes = [signature.tensor_homes[path] for path in replaced if path in fresh]
        self._tensors, self._containers = TensorWatch(kept), ContainerWatch(signature, varying, homes, tables)
        self._accumulators = signature.accumulators  # a node that nothing holds would be made anew, unwatched
        self._indices = signature.indices
        self._lasting = {*map(id, self.objects.values()), *(id(holder) for holder, _ in signature.containers)}
        self._tied = {path: each for path, each in arguments.containers.items() if path in signature.revisited}
        self._lasting.update(map(id, self._tied.values()))
        self.stale = False

    def match(self, arguments: Arguments) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """This call's new objects and numbers by path, if nothing else about it is new."""
        tensors: dict[str, torch.Tensor] = {}
        numbers: dict[str, Any] = {}
        if _ambient() != self._ambient or autograd.is_transforming():
            return None
        flat = arguments.flattened(self._is_unread)
        if not self._indices and not self._take_arguments(flat, tensors, numbers):
            return None
        self.stale = not (self._containers.unchanged() and self._tensors.unchanged())
        if self.stale or (self._indices and not (self._select(flat) and self._take_arguments(flat, tensors, numbers))):
            return None
        tensors |= {path: get() for path, get in self._containers.tensors.items()}
        if not all(isinstance(each, torch.Tensor) for each in tensors.values()):
            return None
        if not self._take_gradients(tensors) or not self._check_fresh(tensors, numbers):
            return None
        stored = all(self._take_number(path, get(), numbers) for path, get in self._containers.numbers.items())
        return (tensors | flat.containers, numbers) if stored else None

    def _is_unread(self, _: Any, path: str) -> bool:
        return path in self._unread

    def _select(self, arguments: Flattened) -> bool:
        """Add the items that numbers select among the arguments. Elsewhere they must select what they did."""
        for path, index in self._indices.items():
            get = self._containers.numbers.get(index)
            key = get() if get else arguments.leaves.get(index, self._numbers[index])
            if type(key) is not int or (path not in arguments.containers and key != self._numbers[index]):
                return False
            if path in arguments.containers:
                arguments.add(Selected(arguments.containers[path], key).item, f"{path}[{index}]", self._is_unread)
        return True

    def _are_tied_alike(self, containers: dict[str, Any]) -> bool:
        """Whether each list and dict among the arguments is reached by the same other paths as before, if by any."""
        free = [id(each) for path, each in containers.items() if path not in self._tied]
        are_same = all(containers[path] is each for path, each in self._tied.items())
        return are_same and len(set(free)) == len(free) and self._lasting.isdisjoint(free)

    def _take_number(self, path: str, value: Any, numbers: dict[str, Any]) -> bool:
        kind = type(self._numbers[path])
        if fits := is_number(value) and isinstance(value, kind):
            numbers[path] = kind(value)
        return fits

    def _take_arguments(self, arguments: Flattened, tensors: dict[str, Any], numbers: dict[str, Any]) -> bool:
        if arguments.structure != self._structure or arguments.leaves.keys() != self._leaves.keys():
            return False
        if arguments.containers and not self._are_tied_alike(arguments.containers):
            return False
        for path, leaf in arguments.leaves.items():
            before = self._leaves[path]
            if path in self._fresh:
                tensors[path], fits = leaf, True
            elif path in self._varying:
                fits = self._take_number(path, leaf, numbers)
            else:
                fits = leaf is before or _are_equal(leaf, before)
            if not fits:
                return False
        return True

    def _take_gradients(self, tensors: dict[str, Any]) -> bool:
        if self._gradients is None:
            return True
        leaves = {path: each for path, each in tensors.items() if each.is_leaf}
        if (trained := [each for each in leaves.values() if each.requires_grad]) and any(
            each.before or each.after for each in autograd.accumulators_of(trained)
        ):
            return False
        gradients = self._tensors.gradients() | {
            path: each.grad for path, each in leaves.items() if each.grad is not None
        }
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
            for name, size in info.measures(tensor, path).items() if dynamic else ():
                if name in self._varying:
                    numbers[name] = size
                elif size != self._numbers[name]:
                    return False
        return self._tensors.storages.isdisjoint(storages) and len(set(map(id, tensors.values()))) == len(tensors)


def _are_equal(value: Any, other: Any) -> bool:
    text = plain_text(value)
    return text is not None and text == plain_text(other) and indexed_device(value) == indexed_device(other)


def _has_extras(tensor: torch.Tensor) -> bool:
    return (tensor.is_leaf and any(hook_tables(tensor))) or bool(vars(tensor) and torch_tensors.user_attributes(tensor))


def _ambient() -> tuple[Any, ...]:
    modes = ambient.function_modes(), ambient.has_dispatch_mode()
    return ambient.ambient_state(), dist.group.WORLD, list(map(id, meshes.entered_meshes())), modes


def _fresh_tensors(signature: Signature, replaced: Collection[str]) -> set[str]:
    """The arguments, gradients and replaced tensors that are tied to nothing that lasts."""
    paths = {
        path
        for path in (*signature.arguments.leaves, *signature.gradients.values(), *replaced)
        if path in signature.infos
    }
    paths -= {*signature.revisited, *signature.accumulators}
    paths = {path for path in paths if not _has_extras(signature.objects[path])}
    tied = {first for path, first in signature.shared.items() if path not in paths}
    return {path for path in paths if signature.shared.get(path) not in tied}
