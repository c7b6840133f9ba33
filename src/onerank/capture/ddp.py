"""`DistributedDataParallel` as plain collectives: broadcast the buffers, and average the gradients bucket by bucket."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from onerank._torch import autograd, ddp, fsdp
from onerank._torch.overrides import Overrides
from onerank.capture.collectives import Collectives
from onerank.capture.recorder import Recorder

Tensor = torch.Tensor

_BUCKET_BYTES = 25 * 2**20


class Replicas:
    def __init__(self, recorder: Recorder, collective: Collectives, is_leaving: Callable[[], bool]) -> None:
        """`is_leaving` says whether the backward pass is that of the step's caller."""
        self._recorder, self._collective, self._is_leaving = recorder, collective, is_leaving
        self._reducing: set[int] = set()

    def install(self, overrides: Overrides) -> None:
        ddp.override_forward(overrides, self._forward)

    def _forward(self, wrapper: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        if wrapper.require_forward_param_sync and ddp.broadcasts_buffers(wrapper):
            self._broadcast_buffers(wrapper)
        if wrapper.device_type != "cpu" and wrapper.device_ids:
            args, kwargs = fsdp.map_tensors(lambda each: each.to(self._recorder.device), (args, kwargs))
        output = wrapper.module(*args, **kwargs)
        wrapper.require_forward_param_sync = torch.is_grad_enabled() and wrapper.require_backward_grad_sync
        if wrapper.require_forward_param_sync and (
            tensors := [each for each in fsdp.tensors_in(output) if each.requires_grad]
        ):
            torch.autograd.graph.register_multi_grad_hook(tensors, lambda _: self._start(wrapper), mode="any")
        return output

    def _broadcast_buffers(self, wrapper: DistributedDataParallel) -> None:
        buffers = [each for name, each in wrapper.module.named_buffers() if name not in wrapper.parameters_to_ignore]
        with torch.no_grad(), autograd.versions_kept(buffers):
            for dtype in dict.fromkeys(each.dtype for each in buffers):
                alike = [each for each in buffers if each.dtype == dtype]
                flat = self._collective(
                    "broadcast", torch.cat([each.reshape(-1) for each in alike]), wrapper.process_group, 0
                )
                for each, values in zip(alike, flat.split([each.numel() for each in alike])):
                    each.copy_(values.view(each.shape))

    def _start(self, wrapper: DistributedDataParallel) -> None:
        if self._is_leaving():
            raise self._recorder.refuse(
                "DistributedDataParallel is inside the step, and `backward()` outside. Move `backward()` in, or pass "
                "the wrapper itself to `onerank.compile`."
            )
        if id(wrapper) not in self._reducing:
            self._reducing.add(id(wrapper))
            autograd.after_backward(lambda: self._reducing.remove(id(wrapper)))
            autograd.after_backward(_Reduction(wrapper, self._recorder, self._collective).finish)


class _Reduction:
    """One backward pass. Buckets go in a fixed order, each as soon as it and all before it are ready."""

    def __init__(self, wrapper: DistributedDataParallel, recorder: Recorder, collective: Collectives) -> None:
        self._recorder, self._collective, self._group = recorder, collective, wrapper.process_group
        self._may_be_unused = wrapper.find_unused_parameters or wrapper.static_graph
        named = wrapper.module.named_parameters()
        self._named = {
            name: each for name, each in named if each.requires_grad and name not in wrapper.parameters_to_ignore
        }
        self._buckets = list(_buckets(list(self._named.values())[::-1]))
        self._ready: set[int] = set()
        self._averages: list[tuple[Tensor, Tensor]] = []
        self._hooks = [each.register_post_accumulate_grad_hook(self._on_ready) for each in self._named.values()]

    def _on_ready(self, parameter: Tensor) -> None:
        self._ready.add(id(parameter))
        while self._buckets and self._ready.issuperset(map(id, self._buckets[0])):
            self._reduce(self._buckets.pop(0))

    @torch.no_grad()
    def _reduce(self, bucket: list[Tensor]) -> None:
        shares = [torch.zeros_like(each) if each.grad is None else each.grad / self._group.size() for each in bucket]
        with self._recorder.origins.batched(math.inf):
            self._averages += zip(bucket, [self._collective("all_reduce", each, self._group, "sum") for each in shares])

    @torch.no_grad()
    def finish(self) -> None:
        for hook in self._hooks:
            hook.remove()
        if not self._may_be_unused and (
            missing := [name for name, each in self._named.items() if id(each) not in self._ready]
        ):
            raise RuntimeError(
                f"`{missing[0]}` gets no gradient. Pass find_unused_parameters=True to DistributedDataParallel."
            )
        for bucket in self._buckets:
            self._reduce(bucket)
        unused = self._unused_everywhere() if self._may_be_unused else ()
        for parameter, average in self._averages:
            if parameter.grad is not None:
                parameter.grad.copy_(average)
            elif id(parameter) not in unused:
                parameter.grad = torch.empty_like(parameter).copy_(average)

    def _unused_everywhere(self) -> set[int]:
        """Those keep a `.grad` of None. Other ranks may run other programs, so this is a branch on data."""
        parameters = list(self._named.values())
        flags = torch.tensor([int(each.grad is not None) for each in parameters], device=parameters[0].device)
        users = self._collective("all_reduce", flags, self._group, "sum")
        open_ = {id(each): users[at] for at, each in enumerate(parameters) if each.grad is None}
        if not open_ or not (counts := torch.stack(list(open_.values()))).any():
            return set(open_)
        return set() if counts.all() else {key for key, count in open_.items() if not count}


def _buckets(parameters: list[Tensor]) -> Iterator[list[Tensor]]:
    ends = itertools.accumulate(each.numel() * each.element_size() for each in parameters)
    for _, pairs in itertools.groupby(zip(ends, parameters), key=lambda pair: pair[0] // _BUCKET_BYTES):
        yield [each for _, each in pairs]
