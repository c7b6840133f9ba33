"""The collectives that a program calls, on one of this rank's process groups. Each starts now and is awaited later."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from onerank import process
from onerank._torch import releases
from onerank.job.channels import Channel
from onerank.job.watchdog import raise_if_timed_out
from onerank.ops.basic import GLOO_DIRECT_BYTES, GLOO_DIRECT_MEMBERS
from onerank.runtime.packing import copy_all, packing_of, side_by_side, split

Tensor = torch.Tensor


class Pending:
    def __init__(self, works: list[Any], finish: Callable[[], Any]) -> None:
        self._works, self._finish = works, finish

    def wait(self) -> Any:
        try:
            while self._works:  # a work keeps its tensors alive, so each is dropped once it is done
                self._works.pop(0).wait()
        except RuntimeError as error:
            raise_if_timed_out(error)
            raise
        return self._finish()

    def then(self, change: Callable[[Any], Any]) -> "Pending":
        return Pending(self._works, lambda: change(self._finish()))

    def freeing(self, buffer: Tensor) -> "Pending":
        return self.then(lambda result: _freed(buffer, result))

    def unpacked(self, copy_out: Callable[[Tensor], Any]) -> "Pending":
        return self.then(lambda received: _freed(received, copy_out(received)))


def _freed(buffer: Tensor, result: Any) -> Any:
    """Gloo's thread would hold the buffer until it next runs."""
    buffer.untyped_storage().resize_(0)
    return result


def _emptied(alias: Tensor, result: Tensor) -> Tensor:
    """Gloo's thread would hold the result's memory through the alias until it next runs."""
    alias.set_()  # type: ignore[call-overload]
    return result


class Group:
    def __init__(self, group: dist.ProcessGroup, channel: Channel | None = None) -> None:
        """`channel` is what it has agreed with the other members."""
        self._group, self._size, self._channel = group, group.size(), channel
        self._gloo_on_cpu = "cpu:gloo" in dist.get_backend_config(group)
        if "gloo" in dist.get_backend_config(group):
            process.pause_at_exit()

    def all_reduce(self, tensor: Tensor, reduction: str, may_overwrite: bool = False) -> Pending:
        out = tensor.contiguous() if may_overwrite else tensor.clone(memory_format=torch.contiguous_format)
        return self._start(dist.all_reduce, out, _operation(reduction))

    def all_gather_into_tensor(self, tensor: Tensor) -> Pending:
        rows = torch.atleast_1d(tensor).contiguous()
        return self._start(releases.all_gather_single, rows.new_empty((self._size * len(rows), *rows.shape[1:])), rows)

    def reduce_scatter_tensor(self, tensor: Tensor, reduction: str, out: Tensor | None = None) -> Pending:
        shape = (len(tensor) // self._size, *tensor.shape[1:])
        if reduction in ("sum", "avg") and self._goes_direct(tensor):
            reduce = torch.sum if reduction == "sum" else torch.mean
            parts = self.all_to_all_single(tensor)
            return parts.unpacked(lambda parts: reduce(parts.view(self._size, *shape), 0, out=out))
        out = tensor.new_empty(shape) if out is None else out
        return self._start(releases.reduce_scatter_single, out, tensor.contiguous(), _operation(reduction))

    def all_to_all_single(self, tensor: Tensor, incoming: Any = None, outgoing: Any = None) -> Pending:
        out = tensor.new_empty(tensor.shape if incoming is None else (sum(incoming), *tensor.shape[1:]))
        return self._start(dist.all_to_all_single, out, tensor.contiguous(), incoming, outgoing)

    def broadcast(self, tensor: Tensor, source: int) -> Pending:
        return self._start(dist.broadcast, tensor.clone(memory_format=torch.contiguous_format), group_src=source)

    def barrier(self) -> Pending:
        self._settle()
        started = Pending([dist.barrier(self._group, async_op=True)], list)
        return Pending([], started.wait().copy)

    def exchange(self, messages: list[tuple[str, Tensor, int, int]], is_batch: bool = False) -> Pending:
        """Sends and receives. A receive goes into a copy of its tensor, since a message may fill only part of it."""
        buffers = [
            tensor.contiguous() if kind == "send" else tensor.clone(memory_format=torch.contiguous_format)
            for kind, tensor, *_ in messages
        ]
        ops = [
            dist.P2POp(dist.isend if kind == "send" else dist.irecv, buffer, None, self._group, tag, peer)
            for (kind, _, peer, tag), buffer in zip(messages, buffers)
        ]
        works = (
            dist.batch_isend_irecv(ops)
            if is_batch or len(ops) > 1
            else [op.op(op.tensor, op.peer, op.group, op.tag) for op in ops]
        )
        return Pending(works, lambda: [buffer for (kind, *_), buffer in zip(messages, buffers) if kind == "recv"])

    # A bucket is sent in `dtype`. With `may_share` its results may be views of one buffer.

    def all_reduce_bucket(
        self, tensors: list[Tensor], reduction: str, may_overwrite: bool = False, may_share: bool = False
    ) -> Pending:
        if not self._may_bucket():
            return _together([self.all_reduce(each, reduction) for each in tensors])
        packing = packing_of(*[each.shape for each in tensors])
        flat = packing.buffer_of(tensors) if may_overwrite else None
        flat = torch.cat([tensors[at].reshape(-1) for at in packing.order]) if flat is None else flat
        return self.all_reduce(flat, reduction, True).then(lambda flat: packing.results(flat, may_share))

    def all_gather_into_tensor_bucket(self, tensors: list[Tensor], dtype: torch.dtype | None = None) -> Pending:
        tensors, dtype = list(map(torch.atleast_1d, tensors)), dtype or tensors[0].dtype
        if not self._may_bucket():
            return _together([self.all_gather_into_tensor(each.to(dtype)) for each in tensors])
        packing = packing_of(*[each.shape for each in tensors])
        parts = packing.views(flat := tensors[0].new_empty(packing.length, dtype=dtype))
        copy_all(parts, tensors)
        alone, packed, start = packing.divided(self._size * dtype.itemsize, 3)  # unpacking takes two launches
        started = [self.all_gather_into_tensor(parts[at]).then(lambda whole: [whole]) for at in alone]
        if packed:
            shapes = [(self._size * len(parts[at]), *parts[at].shape[1:]) for at in packed]
            started.append(self.all_gather_into_tensor(flat[None, start:]).unpacked(lambda rows: split(rows, shapes)))
        return _together(started).freeing(flat).then(lambda lists: packing.in_given_order(itertools.chain(*lists)))

    def reduce_scatter_tensor_bucket(
        self, tensors: list[Tensor], reduction: str, dtype: torch.dtype | None = None, may_share: bool = False
    ) -> Pending:
        dtype = dtype or tensors[0].dtype
        if not self._may_bucket():
            return _together([self.reduce_scatter_tensor(each.to(dtype), reduction) for each in tensors])
        packing = packing_of(*[(len(each) // self._size, *each.shape[1:]) for each in tensors])
        parts = packing.views(flat := tensors[0].new_empty(packing.length, dtype=dtype))
        alone, packed, start = packing.divided(self._size * dtype.itemsize)
        started = [self.reduce_scatter_tensor(tensors[at].to(dtype), reduction, parts[at]) for at in alone]
        if packed:
            rows = side_by_side([tensors[at] for at in packed], self._size, dtype)
            started.append(self.reduce_scatter_tensor(rows, reduction, flat[None, start:]).freeing(rows))
        return _together(started).then(lambda _: packing.results(flat, may_share))

    def _start(self, collective: Callable[..., Any], out: Tensor, *args: Any, **kwargs: Any) -> Pending:
        self._settle()
        given = out.data if self._gloo_on_cpu and out.is_cpu else out
        work = collective(given, *args, group=self._group, async_op=True, **kwargs)
        return Pending([work], lambda: out if given is out else _emptied(given, out))

    def _settle(self) -> None:
        if self._channel and self._channel.handshake:
            self._channel.handshake()

    def _may_bucket(self) -> bool:
        self._settle()
        return self._channel is None or self._channel.may_bucket

    def _goes_direct(self, tensor: Tensor) -> bool:
        """Depends only on what all members agree on."""
        few = self._gloo_on_cpu and tensor.is_cpu and self._size <= GLOO_DIRECT_MEMBERS
        return few and tensor.is_floating_point() and tensor.nbytes >= GLOO_DIRECT_BYTES


def _operation(reduction: str) -> Any:
    return getattr(dist.ReduceOp, reduction.upper())


def _together(parts: list[Pending]) -> Pending:
    return Pending([], lambda: [each.wait() for each in parts])
