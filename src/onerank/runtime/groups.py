"""The collectives that a program calls, on one of this rank's process groups. Each starts now and is awaited later."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from onerank._torch import releases
from onerank.job.patience import waiting_since

Tensor = torch.Tensor

# Gloo's rings take one round a member, and its reduce-scatter is a whole all-reduce. Its all-to-all takes one round.
_GLOO_DIRECT_MEMBERS = 8
_GLOO_DIRECT_BYTES = 2**16


class Pending:
    def __init__(self, works: list[Any], finish: Callable[[], Any]) -> None:
        self._works, self._finish = works, finish

    def wait(self) -> Any:
        waiting_since[threading.get_ident()] = time.monotonic()
        try:
            while self._works:  # a work keeps its tensors alive, so each is dropped once it is done
                self._works.pop(0).wait()
        finally:
            del waiting_since[threading.get_ident()]
        return self._finish()

    def unpacked(self, copy_out: Callable[[Tensor], Any], *sent: Tensor) -> "Pending":
        """Copies out of the result, then frees it and `sent`, which gloo's thread would hold until it next runs."""

        def finish() -> Any:
            copies = copy_out(received := self._finish())
            for buffer in (received, *sent):
                buffer.untyped_storage().resize_(0)
            return copies

        return Pending(self._works, finish)


class Group:
    def __init__(self, group: dist.ProcessGroup, may_bucket: Callable[[], bool]) -> None:
        self._group, self._size, self._may_bucket = group, group.size(), may_bucket
        self._gloo_on_cpu = "cpu:gloo" in dist.get_backend_config(group)

    def all_reduce(self, tensor: Tensor, reduction: str) -> Pending:
        return self._start(dist.all_reduce, tensor.clone(memory_format=torch.contiguous_format), _operation(reduction))

    def all_gather_into_tensor(self, tensor: Tensor) -> Pending:
        rows = torch.atleast_1d(tensor).contiguous()
        return self._start(releases.all_gather_single, rows.new_empty((self._size * len(rows), *rows.shape[1:])), rows)

    def reduce_scatter_tensor(self, tensor: Tensor, reduction: str) -> Pending:
        shape = (len(tensor) // self._size, *tensor.shape[1:])
        if reduction == "sum" and self._goes_direct(tensor):
            return self.all_to_all_single(tensor).unpacked(lambda parts: parts.view(self._size, *shape).sum(0))
        out = tensor.new_empty(shape)
        return self._start(releases.reduce_scatter_single, out, tensor.contiguous(), _operation(reduction))

    def all_to_all_single(self, tensor: Tensor, incoming: Any = None, outgoing: Any = None) -> Pending:
        out = tensor.new_empty(tensor.shape if incoming is None else (sum(incoming), *tensor.shape[1:]))
        return self._start(dist.all_to_all_single, out, tensor.contiguous(), incoming, outgoing)

    def broadcast(self, tensor: Tensor, source: int) -> Pending:
        return self._start(dist.broadcast, tensor.clone(memory_format=torch.contiguous_format), group_src=source)

    def barrier(self) -> Pending:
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

    def all_reduce_bucket(self, tensors: list[Tensor], reduction: str) -> Pending:
        if not self._may_bucket():
            return _together([self.all_reduce(each, reduction) for each in tensors])
        joined = self._start(dist.all_reduce, torch.cat([each.reshape(-1) for each in tensors]), _operation(reduction))
        return joined.unpacked(lambda flat: _split(flat[None], [each.shape for each in tensors]))

    def all_gather_into_tensor_bucket(self, tensors: list[Tensor]) -> Pending:
        if not self._may_bucket():
            return _together([self.all_gather_into_tensor(each) for each in tensors])
        shapes = [(self._size * (len(each) if each.ndim else 1), *each.shape[1:]) for each in tensors]
        joined = torch.cat([each.reshape(1, -1) for each in tensors], 1)
        return self.all_gather_into_tensor(joined).unpacked(lambda rows: _split(rows, shapes), joined)

    def reduce_scatter_tensor_bucket(self, tensors: list[Tensor], reduction: str) -> Pending:
        if not self._may_bucket():
            return _together([self.reduce_scatter_tensor(each, reduction) for each in tensors])
        shapes = [(len(each) // self._size, *each.shape[1:]) for each in tensors]
        joined = torch.cat([each.reshape(self._size, -1) for each in tensors], 1)
        return self.reduce_scatter_tensor(joined, reduction).unpacked(lambda row: _split(row, shapes), joined)

    def _start(self, collective: Callable[..., Any], out: Tensor, *args: Any, **kwargs: Any) -> Pending:
        return Pending([collective(out, *args, group=self._group, async_op=True, **kwargs)], lambda: out)

    def _goes_direct(self, tensor: Tensor) -> bool:
        """Depends only on what all members agree on."""
        few = self._gloo_on_cpu and tensor.is_cpu and self._size <= _GLOO_DIRECT_MEMBERS
        return few and tensor.is_floating_point() and tensor.nbytes >= _GLOO_DIRECT_BYTES


def _operation(reduction: str) -> Any:
    return getattr(dist.ReduceOp, reduction.upper())


def _together(parts: list[Pending]) -> Pending:
    return Pending([], lambda: [each.wait() for each in parts])


def _split(rows: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Copy out of each row one slice for each result."""
    results = [rows.new_empty(shape) for shape in shapes]
    views = [each.view(len(rows), -1) for each in results]
    torch.split_with_sizes_copy(rows, [each.size(1) for each in views], 1, out=views)
    return results
