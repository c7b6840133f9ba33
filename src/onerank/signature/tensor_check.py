"""The fast path's check of a call's tensors: would a walk describe each as it did the one at that place?"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from onerank._torch import autograd
from onerank._torch import tensors as torch_tensors
from onerank.signature.call import Signature
from onerank.signature.tensors import describe
from onerank.signature.topology import mesh_identity


class TensorCheck:
    """For the tensors at `paths`, whose types are known to be the same. It holds none of them."""

    def __init__(self, signature: Signature, paths: list[str], varying: Collection[str]) -> None:
        tensors = [signature.objects[path] for path in paths]
        self._paths, self._infos = paths, [signature.infos[path] for path in paths]
        self._dynamic = [signature.dynamic.get(path, frozenset()) for path in paths]
        self._labels, self._device = signature.topology.mesh_labels, signature.device
        measures = [info.measures(*pair) for info, *pair in zip(self._infos, tensors, paths)]
        self._pins = {name: size for each in measures for name, size in each.items() if name not in varying}
        self._resized = [at for at, each in enumerate(measures) if not each.keys() <= self._pins.keys()]
        self._steady = sorted(set(range(len(paths))) - set(self._resized))
        self._specs = {at: torch_tensors.spec_of(tensors[at]) for at in self._steady if type(tensors[at]) is DTensor}
        self._same_metadata = torch_tensors.same_metadata(self._with_shards(tensors))
        self._flags = [(each.is_leaf, *vars(each)) for each in tensors]
        self._trained = [at for at, each in enumerate(tensors) if each.is_leaf and each.requires_grad]
        self._gradient_dtypes = [tensors[at].grad_dtype for at in self._trained]
        self._leaves = [at for at, each in enumerate(tensors) if each.is_leaf and signature.has_gradients]
        self._gradients = [torch_tensors.gradient_and_hooks(tensors[at]) for at in self._leaves]
        hooked = {path for path, each in signature.accumulators.items() if each.before or each.after}
        self._unhooked = [at for at in self._trained if signature.has_gradients and paths[at] not in hooked]

    def matches(self, tensors: Sequence[Any], numbers: dict[str, Any]) -> bool:
        """Puts the sizes that are inputs into `numbers`."""
        if not self._same_metadata(*self._with_shards(tensors)):  # which is stricter than a description
            described: Sequence[int] = range(len(tensors))
        elif self._specs:
            others = (at for at, spec in self._specs.items() if not _is_like(torch_tensors.spec_of(tensors[at]), spec))
            described = [*self._resized, *others]
        else:
            described = self._resized
        for at in described:
            if not self._fits(tensors[at], at, numbers):
                return False
        for tensor, flags in zip(tensors, self._flags):
            if (tensor.is_leaf, *tensor.__dict__) != flags:
                return False
        for at, dtype in zip(self._trained, self._gradient_dtypes):
            if tensors[at].grad_dtype is not dtype:
                return False
        return not self._leaves or self._has_same_gradients(tensors)

    def _with_shards(self, tensors: Sequence[Any]) -> Sequence[Any]:
        if not self._resized and not self._specs:
            return tensors
        shards = map(torch_tensors.inner_of, map(tensors.__getitem__, self._specs))
        return [*map(tensors.__getitem__, self._steady), *shards]

    def _has_same_gradients(self, tensors: Sequence[Any]) -> bool:
        now = list(map(torch_tensors.gradient_and_hooks, map(tensors.__getitem__, self._leaves)))
        return now == self._gradients and not autograd.have_accumulation_hooks(map(tensors.__getitem__, self._unhooked))

    def _fits(self, tensor: torch.Tensor, at: int, numbers: dict[str, Any]) -> bool:
        local, expected = torch_tensors.local_of(tensor), self._infos[at]
        if not torch_tensors.is_dense(local) or not (local.is_cpu or local.is_meta or local.device == self._device):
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


def _is_like(spec: torch_tensors.Spec, other: torch_tensors.Spec) -> bool:
    return spec is other or (spec.mesh is other.mesh and spec == other)
