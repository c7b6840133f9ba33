"""FSDP2's extension, by which a subclass says what is sent for its shard and what is made of the gathered tensors."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from onerank._torch import devices, fsdp
from onerank.capture.recorder import Recorder
from onerank.spmd.redistribute import Communicate, Redistributor

Tensor = torch.Tensor


def as_bytes(collective: Communicate) -> Communicate:
    """Gathers of one dtype share a message, and gloo takes no float8."""

    def gather(kind: str, tensor: Tensor, group: Any, *options: Any) -> Tensor:
        sent = tensor.contiguous().view(-1).view(torch.uint8)
        return collective(kind, sent, group, *options).view(tensor.dtype).view(-1, *tensor.shape[1:])

    return gather


@dataclasses.dataclass
class Extension:
    """One gather of one parameter, stage by stage."""

    parameter: fsdp.ShardedParameter
    shard: Any
    metadata: Any = None
    tensors: Sequence[Tensor] = ()  # to be sent, and then as they were gathered
    dims: Sequence[int] = ()  # along which they are joined
    made: Sequence[Tensor] = ()  # of those, and freed with them

    def prepare(self, recorder: Recorder) -> None:
        sent, self.metadata = self.parameter.before_gather(self.shard)
        if self.parameter.dim and any(isinstance(each, Tensor) and each.shape != self.shard.shape for each in sent):
            raise recorder.refuse("`fsdp_pre_all_gather` reshapes a shard that is not cut by rows. Use `Shard(0)`.")
        # Newer releases also take a record of a tensor and its dimension.
        self.tensors = [torch.atleast_1d(each if isinstance(each, Tensor) else each.tensor) for each in sent]
        self.dims = [self.parameter.dim if isinstance(each, Tensor) else each.dim for each in sent]

    def gather(self, collective: Communicate) -> None:
        mesh, axis = self.parameter.mesh, self.parameter.shard_axis
        if axis is None or (parts := mesh.size(axis)) == 1:
            self.tensors = tuple(each.clone(memory_format=torch.contiguous_format) for each in self.tensors)
        else:
            rows = (collective("all_gather_into_tensor", each, mesh.get_group(axis)) for each in self.tensors)
            self.tensors = tuple(Redistributor.unstack(each, parts, dim) for each, dim in zip(rows, self.dims))

    def finish(self) -> Tensor:
        whole, self.made = self.shard.fsdp_post_all_gather(self.tensors, self.metadata, self._dtype)
        return torch.as_strided(whole, *self.parameter.whole_layout, storage_offset=0)

    def refill(self, earlier: "Extension", gathered: Tensor, recorder: Recorder) -> None:
        """As eager does before a backward pass: the new values take the place of those that were freed."""
        received = {recorder.value(each).base for each in earlier.tensors}
        made = [each for each in earlier.made if not recorder.value(each).view and recorder.value(each) not in received]
        for old, new in (*zip(earlier.tensors, self.tensors, strict=True), *((e, torch.empty_like(e)) for e in made)):
            recorder.rebind(old, new)
            recorder.value(new).base.twin = None
        with devices.comparing_addresses():  # by which it may check that `out` holds the gathered tensors
            self.shard.fsdp_post_all_gather(earlier.tensors, self.metadata, self._dtype, out=gathered)

    @property
    def _dtype(self) -> torch.dtype:
        return (self.shard.is_floating_point() and self.parameter.compute_dtype) or self.shard.dtype
