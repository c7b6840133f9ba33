"""Joins collectives into one, to pay the latency once.

Only those of one batch are joined, such as a block's gathers or the reductions within an optimizer's step. Ranks that
run different programs must send the same messages, so nothing else about a program may decide what is joined.

No collective changes its place among the others. Work that needs an earlier one's result comes after the last.
"""

import dataclasses
from typing import Any

from onerank.graph.ir import Collective, Footprint, Graph, Op

_KINDS = ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor")


def _may_join(op: Op) -> bool:
    if not op.batch or not op.collective or op.collective.kind not in _KINDS:
        return False
    sizes: list[Any] = [op.args[0].nbytes, op.values[0].nbytes]
    return None not in sizes and 0 < max(sizes) <= op.batch.most_bytes


def _kind(op: Op) -> Any:
    return op.batch, op.target, op.args[1:], op.args[0].dtype, op.args[0].device


class _Bucket:
    def __init__(self) -> None:
        self.members: list[Op] = []
        self.put_off: list[Op] = []
        self.footprint = Footprint()  # of the members and the work that is put off

    def admits(self, op: Op) -> bool:
        return _may_join(op) and _kind(op) == _kind((self.members or [op])[0]) and not self.footprint.conflicts(op)

    def add(self, op: Op) -> None:
        (self.members if op.collective else self.put_off).append(op)
        self.footprint.add(op)

    def ops(self) -> list[Op]:
        if len(self.members) < 2:
            return [*self.members, *self.put_off]
        first = self.members[0]
        tensors = [member.args[0] for member in self.members]
        results: list[Any] = [member.values[0] for member in self.members]
        assert first.collective
        target = Collective(f"{first.collective.kind}_bucket", first.collective.group)
        return [
            Op(target, (tensors, *first.args[1:]), {}, results, True, batch=first.batch, origin=first.origin),
            *self.put_off,
        ]


def bucket_collectives(graph: Graph) -> Graph:
    last_of_batch = {op.batch: op for op in graph.ops if op.batch}
    ops: list[Op] = []
    bucket = _Bucket()
    for op in graph.ops:
        if op.is_barrier or (op.collective and not bucket.admits(op)):
            ops += bucket.ops()
            bucket = _Bucket()
        if _may_join(op) or bucket.footprint.conflicts(op):
            bucket.add(op)
        else:
            ops.append(op)
        if op.batch and op is last_of_batch[op.batch]:
            ops += bucket.ops()
            bucket = _Bucket()
    return dataclasses.replace(graph, ops=ops)
