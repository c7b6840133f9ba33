"""Joins runs of small collectives, whose cost is all latency, into one.

No collective changes its place among the others. Work that needs an earlier one's result is put off until after
the last. Ranks check at load that their buckets agree, and send one by one if they do not.
"""

import dataclasses
from typing import Any

from onerank.graph.ir import Collective, Footprint, Graph, Op
from onerank.lower.fusible import is_light

_KINDS = ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor")
_SMALL_BYTES = 2**20
_BUCKET_BYTES = 4 * 2**20
_MOST_HEAVY_OPS_BETWEEN = 16  # so that a gather does not drag in the next block's, nor gradients pile up


def _size(op: Op) -> int | None:
    """The bytes on the larger side of a collective that can go in a bucket."""
    if not op.collective or op.collective.kind not in _KINDS:
        return None
    sizes: list[Any] = [op.args[0].nbytes, op.values[0].nbytes]
    return max(sizes) if None not in sizes and 0 < max(sizes) <= _SMALL_BYTES else None


def _kind(op: Op) -> Any:
    return op.target, op.args[1:], op.args[0].dtype, op.args[0].device


class _Bucket:
    def __init__(self) -> None:
        self.members: list[Op] = []
        self.bytes = self.heavy_ops = 0
        self.put_off: list[Op] = []
        self.footprint = Footprint()  # of the members and the work that is put off

    def admits(self, op: Op) -> bool:
        size = _size(op)
        alike = size is not None and (not self.members or _kind(op) == _kind(self.members[0]))
        return alike and self.bytes + (size or 0) <= _BUCKET_BYTES and not self.footprint.conflicts(op)

    def ops(self) -> list[Op]:
        if len(self.members) < 2:
            return [*self.members, *self.put_off]
        first = self.members[0]
        tensors = [member.args[0] for member in self.members]
        results: list[Any] = [member.values[0] for member in self.members]
        assert first.collective
        target = Collective(f"{first.collective.kind}_bucket", first.collective.group)
        return [Op(target, (tensors, *first.args[1:]), {}, results, True, origin=first.origin), *self.put_off]


def bucket_collectives(graph: Graph) -> Graph:
    ops: list[Op] = []
    buckets = [_Bucket()]

    def close() -> _Bucket:
        ops.extend(buckets[-1].ops())
        buckets.append(_Bucket())
        return buckets[-1]

    for op in graph.ops:
        bucket = buckets[-1]
        if op.collective:
            bucket = bucket if bucket.admits(op) else close()
            if size := _size(op):
                bucket.members.append(op)
                bucket.bytes += size
                bucket.footprint.add(op)
                continue
        elif op.is_barrier:
            close()
        elif bucket.members:
            bucket.heavy_ops += not is_light(op)
            if bucket.footprint.conflicts(op) and is_light(op):
                bucket.put_off.append(op)
                bucket.footprint.add(op)
                continue
            if bucket.footprint.conflicts(op) or bucket.heavy_ops > _MOST_HEAVY_OPS_BETWEEN:
                close()
        ops.append(op)
    close()
    return dataclasses.replace(graph, ops=ops)
