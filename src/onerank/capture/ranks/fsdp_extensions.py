"""FSDP2's extension, by which a subclass says what is sent for its shard and what is made of the gathered tensors."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from onerank._torch import fsdp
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
    made: Sequence[Tensor] = ()  # of those, and freed with them

    def prepare(self) -> None:
        self.tensors, self.metadata = self.parameter.before_gather(self.shard)

    def gather(self, collective: Communicate, recorder: Recorder) -> None:
        parameter, axis = self.parameter, self.parameter.shard_axis
        if axis is None or (parts := parameter.mesh.size(axis)) == 1:
            self.tensors = tuple(torch.atleast_1d(each).clone() for each in self.tensors)
            return
        if parameter.dim and any(each.shape != self.shard.shape for each in self.tensors):
            raise recorder.refuse("`fsdp_pre_all_gather` reshapes a shard that is not cut by rows. Use `Shard(0)`.")
        gathered = (collective("all_gather_into_tensor", each, parameter.mesh.get_group(axis)) for each in self.tensors)
        self.tensors = tuple(Redistributor.unstack(each, parts, parameter.dim) for each in gathered)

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
        self.shard.fsdp_post_all_gather(earlier.tensors, self.metadata, self._dtype, out=gathered)

    @property
    def _dtype(self) -> torch.dtype:
        return (self.shard.is_floating_point() and self.parameter.compute_dtype) or self.shard.dtype
