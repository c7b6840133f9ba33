"""Gives a script fake process groups, and has them answer as the job's will."""

import collections
import dataclasses
import pickle
from typing import Any

import torch
import torch.distributed as dist

from onerank._torch import meshes
from onerank._torch.overrides import Overrides
from onerank.signature.code import called_from_outside, user_line
from onerank.signature.topology import backend_of, requested_backends

# The lists of objects that a rank has sent, pickled. Each goes by the user's line, the group's size and its number.
Messages = dict[tuple[str, int, int], bytes]


@dataclasses.dataclass
class FakeJob:
    rank: int
    world_size: int
    received: Messages  # from the ranks that were run before, since a fake group delivers nothing
    sent: Messages
    _counts: collections.Counter[tuple[str, int]] = dataclasses.field(default_factory=collections.Counter)

    def install(self, overrides: Overrides) -> None:
        def initialise(backend: Any = None, *_: Any, device_id: Any = None, **__: Any) -> None:
            usual = dist.Backend.UNDEFINED if device_id is None else dist.Backend.NCCL
            requested_backends[None] = backend or usual
            stock_initialise("fake", store=meshes.fake_store(), rank=self.rank, world_size=self.world_size)

        def new_group(ranks: Any = None, timeout: Any = None, backend: Any = None, *args: Any, **kwargs: Any) -> Any:
            group = stock_new_group(ranks, timeout, None, *args, **kwargs)
            if isinstance(group, dist.ProcessGroup) and backend != "fake":
                requested_backends[group.group_name] = backend
            return group

        def get_backend(group: Any = None) -> Any:
            return backend_of(group) if called_from_outside() else stock_backend(group)

        def gather(output: Any, given: Any, *args: Any, **kwargs: Any) -> Any:
            """A real group also fills one long row, as `SyncBatchNorm` gives it."""
            is_a_row = type(output) is torch.Tensor and (output.ndim, given.ndim) == (2, 1) and len(output) == 1
            return stock_gather(output[0] if is_a_row else output, given, *args, **kwargs)

        name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
        stock_gather = overrides.function(dist.distributed_c10d, name, gather)
        stock_initialise = overrides.function(dist, "init_process_group", initialise)
        stock_new_group = overrides.function(dist, "new_group", new_group)
        stock_backend = overrides.function(dist, "get_backend", get_backend)
        overrides.function(dist, "monitored_barrier", lambda *_, **__: None)  # which only gloo has
        overrides.function(dist, "broadcast_object_list", self._broadcast)
        overrides.function(dist, "scatter_object_list", self._scatter)

    def _broadcast(
        self, object_list: list[Any], src: Any = None, group: Any = None, device: Any = None, group_src: Any = None
    ) -> None:
        if found := self._exchange(object_list, src, group, group_src):
            object_list[:] = found

    def _scatter(
        self,
        scatter_object_output_list: list[Any],
        scatter_object_input_list: Any = None,
        src: Any = None,
        group: Any = None,
        group_src: Any = None,
    ) -> None:
        if found := self._exchange(scatter_object_input_list, src, group, group_src):
            scatter_object_output_list[0] = found[dist.get_rank(group)]

    def _exchange(self, objects: Any, src: int | None, group: Any, group_src: int | None) -> Any:
        """The source's objects. None outside the group, or if no rank has sent any at this line yet."""
        if group is dist.GroupMember.NON_GROUP_MEMBER:
            return None
        self._counts[place := (user_line(), dist.get_world_size(group))] += 1
        key = *place, self._counts[place]
        if (self.rank == (src or 0)) if group_src is None else dist.get_rank(group) == group_src:
            self.sent[key] = pickle.dumps(objects)
            return objects
        return pickle.loads(self.received[key]) if key in self.received else None
