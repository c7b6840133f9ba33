"""The memory that a collective takes until it is awaited. This follows `runtime/groups.py`."""

import dataclasses

import torch

from onerank.graph.ir import Op, Value
from onerank.lower.memory.sizes import Sizes
from onerank.ops.basic import GLOO_DIRECT_BYTES, GLOO_DIRECT_MEMBERS, SENT_ALONE_BYTES


@dataclasses.dataclass
class Messages:
    buffers: list[int] = dataclasses.field(default_factory=list)  # in bytes
    kept: list[int] = dataclasses.field(default_factory=list)  # the positions of the tensors that it sends as they are
    at_once: list[list[Value]] = dataclasses.field(default_factory=list)  # results that exist from its start, by buffer
    copies: int = 0  # bytes that it takes only to start
    at_times: int = 0  # bytes that gloo's thread takes for as long as the transfer itself lasts
    in_place: bool = False  # its results are its operands

    def send(self, at: int, tensor: Value, sizes: Sizes) -> None:
        if sizes.is_contiguous(tensor):
            self.kept.append(at)
        else:
            self.buffers.append(sizes.nbytes(tensor))


def messages_of(op: Op, sizes: Sizes, is_packed: bool) -> Messages:
    """If it `is_packed`, all its operands lie in one buffer."""
    assert op.collective
    kind, results, found = op.collective.kind, list(op.awaited), Messages()
    tensors = op.tensor_operands
    found.at_times = sizes.nbytes(*results) if kind.startswith("all_gather") and results[0].device == "cpu" else 0
    if kind.startswith("all_reduce"):
        found.in_place = bool(op.kwargs.get("may_overwrite")) and is_packed and sizes.is_contiguous(tensors[0])
        if kind.endswith("_bucket"):
            found.copies = sizes.nbytes(*(each for each in tensors if not sizes.is_contiguous(each)))
        if kind.endswith("_bucket") and not op.kwargs.get("may_share"):
            return Messages(kept=[0]) if found.in_place else Messages([sizes.nbytes(*tensors)], copies=found.copies)
        found.at_once += [] if found.in_place else [results]
    elif kind == "all_gather_into_tensor_bucket":
        alone, packed = _divided(results, sizes, 3)
        sent = sum(map(sizes.elements, tensors)) * results[0].dtype.itemsize
        found.buffers, found.at_once = [sent, sizes.nbytes(*packed)], [[each] for each in alone]
    elif kind == "reduce_scatter_tensor_bucket":
        _scatter_bucket(found, op, tensors, sizes)
    else:
        for at, each in enumerate(tensors if kind != "broadcast" else ()):
            found.send(at, each, sizes)
        is_scatter = kind == "reduce_scatter_tensor"
        found.buffers += [sizes.nbytes(*tensors)] * (is_scatter and tensors[0].device == "cpu")  # gloo's own copy
        found.at_once += [] if is_scatter and _goes_direct(tensors[0], results[0], sizes) else [[e] for e in results]
    return found


def _scatter_bucket(found: Messages, op: Op, tensors: list[Value], sizes: Sizes) -> None:
    results = list(op.awaited)
    dtype, is_gloo = results[0].dtype, results[0].device == "cpu"
    sent = [dataclasses.replace(each, dtype=dtype) for each in tensors]
    alone, packed = _divided(sent, sizes, 2)
    for at, each in enumerate(sent):
        if each in alone and tensors[at].dtype == dtype:
            found.send(at, each, sizes)
        elif each in alone:
            found.buffers.append(sizes.nbytes(each))
        else:
            is_cast = tensors[at].dtype not in (dtype, torch.bfloat16)  # packing itself widens bfloat16
            found.copies += sizes.nbytes(each) * (is_cast + (not sizes.is_contiguous(each)))
    found.buffers += [sizes.nbytes(*packed), sizes.nbytes(*sent) * is_gloo]
    if op.kwargs.get("may_share"):
        found.at_once.append(results)
    else:
        found.buffers.append(sizes.nbytes(*results))


def _divided(wholes: list[Value], sizes: Sizes, fewest: int) -> tuple[list[Value], list[Value]]:
    """Those that are sent alone, and the `fewest` or more that share a message."""
    alone = [each for each in wholes if sizes.nbytes(each) >= SENT_ALONE_BYTES]
    packed = [each for each in wholes if each not in alone]
    return (wholes, []) if alone and len(packed) < fewest else (alone, packed)


def _goes_direct(whole: Value, part: Value, sizes: Sizes) -> bool:
    is_few = sizes.elements(whole) <= GLOO_DIRECT_MEMBERS * sizes.elements(part)
    return whole.device == "cpu" and is_few and sizes.nbytes(whole) >= GLOO_DIRECT_BYTES
