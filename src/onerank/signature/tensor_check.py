"""The fast path's check of a call's tensors: would a walk describe each as it did the one at that place?"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from onerank._torch import autograd, subclasses
from onerank._torch import tensors as torch_tensors
from onerank.program.differences import size_path
from onerank.signature.call import Signature
from onerank.signature.tensors import Strides, TensorInfo, describe
from onerank.signature.topology import mesh_identity


class TensorCheck:
    """For the tensors at `paths`, whose types are known to be the same. It holds none of them."""

    def __init__(self, signature: Signature, paths: list[str], varying: Collection[str]) -> None:
        tensors = [signature.objects[path] for path in paths]
        self._paths, self._infos = paths, [signature.infos[path] for path in paths]
        self._dynamic = [signature.dynamic.get(path, frozenset()) for path in paths]
        self._labels, self._device = signature.topology.mesh_labels, signature.device
        measures = list(map(TensorInfo.measures, self._infos, tensors, paths))
        self._pins = {name: size for each in measures for name, size in each.items() if name not in varying}
        self._specs = {at: torch_tensors.spec_of(each) for at, each in enumerate(tensors) if isinstance(each, DTensor)}
        self._resized = {  # the paths of their sizes that are inputs, by dimension
            at: {dim: name for dim in range(tensors[at].ndim) if (name := size_path(paths[at], dim)) in varying}
            for at, each in enumerate(measures)
            if not each.keys() <= self._pins.keys()
        }
        self._contiguous = {at for at in self._resized if at not in self._specs and self._infos[at].memory == Strides()}
        shards = {
            len(paths) + number: range(tensors[at].ndim) for number, at in enumerate(self._specs) if at in self._resized
        }
        self._are_wrapped = list(map(subclasses.is_wrapped, tensors))
        self._has_overrides = bool(self._specs) or any(self._are_wrapped)
        self._same_metadata = torch_tensors.same_metadata(self._with_shards(tensors), {**self._resized, **shards})
        self._flags = [(each.is_leaf, tuple(vars(each))) for each in tensors]
        self._trained = [at for at, each in enumerate(tensors) if each.is_leaf and each.requires_grad]
        self._gradient_dtypes = [tensors[at].grad_dtype for at in self._trained]
        self._leaves = [at for at, each in enumerate(tensors) if each.is_leaf and signature.has_gradients]
        self._gradients = [torch_tensors.gradient_and_hooks(tensors[at]) for at in self._leaves]
        hooked = {path for path, each in signature.accumulators.items() if each.before or each.after}
        self._unhooked = [at for at in self._trained if signature.has_gradients and paths[at] not in hooked]

    def matches(self, tensors: Sequence[Any], numbers: dict[str, Any]) -> bool:
        """Puts the sizes that are inputs into `numbers`."""
        if not self._has_overrides:
            return self._matches(tensors, tensors, numbers)
        with torch_tensors.without_function_overrides():  # which double the time for a DTensor's attribute
            return self._matches(tensors, self._with_shards(tensors), numbers)

    def _matches(self, tensors: Sequence[Any], with_shards: Sequence[Any], numbers: dict[str, Any]) -> bool:
        for tensor, (is_leaf, names) in zip(tensors, self._flags):
            if tensor.is_nested or tensor.is_leaf is not is_leaf:  # a nested one would abort the native test
                return False
            if (names or tensor.__dict__) and tuple(tensor.__dict__) != names:
                return False
        if not self._same_metadata(*with_shards):
            if not all(self._fits(each, at, numbers) for at, each in enumerate(tensors)):  # which is less strict
                return False
        elif (self._specs or self._resized) and not self._have_same_layouts(tensors, numbers):
            return False
        for at, dtype in zip(self._trained, self._gradient_dtypes):
            if tensors[at].grad_dtype is not dtype:
                return False
        return not self._leaves or self._has_same_gradients(tensors)

    def _with_shards(self, tensors: Sequence[Any]) -> Sequence[Any]:
        return [*tensors, *map(torch_tensors.inner_of, map(tensors.__getitem__, self._specs))]

    def _have_same_layouts(self, tensors: Sequence[Any], numbers: dict[str, Any]) -> bool:
        """What the native test leaves out."""
        for at, names in self._resized.items():
            if at in self._contiguous and tensors[at].is_contiguous():
                shape = tensors[at].shape
                for dim, name in names.items():
                    numbers[name] = shape[dim]
            elif not self._fits(tensors[at], at, numbers):
                return False
        for at, spec in self._specs.items():
            if (now := torch_tensors.spec_of(tensors[at])) is spec or at in self._resized:
                continue
            if not ((now.mesh is spec.mesh and now == spec) or self._fits(tensors[at], at, numbers)):
                return False
        return True

    def _has_same_gradients(self, tensors: Sequence[Any]) -> bool:
        now = list(map(torch_tensors.gradient_and_hooks, map(tensors.__getitem__, self._leaves)))
        return now == self._gradients and not autograd.have_accumulation_hooks(map(tensors.__getitem__, self._unhooked))

    def _fits(self, tensor: torch.Tensor, at: int, numbers: dict[str, Any]) -> bool:
        local, expected = torch_tensors.local_of(tensor), self._infos[at]
        if subclasses.obstacle(local) or not (local.is_cpu or local.is_meta or local.device == self._device):
            return False
        if subclasses.is_subclass(type(local)) != self._are_wrapped[at]:  # a DTensor's own type does not say
            return False
        label = self._labels.get(mesh_identity(tensor.device_mesh)) if isinstance(tensor, DTensor) else None
        if (info := describe(tensor, label, self._dynamic[at])) is not expected and info != expected:
            return False
        for name, size in info.measures(tensor, self._paths[at]).items():
            if name not in self._pins:
                numbers[name] = size
            elif size != self._pins[name]:
                return False
        return True
