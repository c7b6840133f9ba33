"""Puts a block's computation between the start of a collective and its first use. The collectives keep their order."""

import dataclasses

from onerank.graph.ir import Footprint, Graph, Op, Phase
from onerank.lower.passes.fusible import is_light
from onerank.ops.basic import CHECK


def prefetch_gathers(graph: Graph) -> Graph:
    """Start a block's gather where the block before it starts. Capture has done so for the backward pass."""
    ops: list[Op] = []
    earliest = 0
    for op in graph.ops:
        ops.append(op)
        if _is_of_block(op, "all_gather") and op.origin.phase == Phase.FORWARD:
            ops[earliest:] = _with_last_first(ops[earliest:])
        if op.collective or op.is_barrier or op.target is CHECK:
            earliest = len(ops)
    return dataclasses.replace(graph, ops=ops)


def _with_last_first(ops: list[Op]) -> list[Op]:
    """It takes along the casts and padding that it needs, and stops at any other op that it depends on."""
    moved, passed, footprint = [ops.pop()], list[Op](), Footprint()
    footprint.add(moved[0])
    while ops:
        if footprint.reads.isdisjoint(ops[-1].writes) and footprint.writes.isdisjoint(ops[-1].reads):
            passed.append(ops.pop())
        elif _is_cheap(ops[-1]):
            footprint.add(ops[-1])
            moved.append(ops.pop())
        else:
            break
    return [*ops, *reversed(moved), *reversed(passed)]


def put_off_reduced_gradients(graph: Graph) -> Graph:
    """Scale and accumulate a block's reduced gradients only when the next block's are ready."""
    ops: list[Op] = []
    put_off: list[Op] = []
    footprint = Footprint()
    for op in graph.ops:
        is_tied, reduces = footprint.conflicts(op), _is_of_block(op, "reduce_scatter", "all_reduce")
        if is_tied and _is_cheap(op) and op.origin.phase == Phase.BACKWARD:
            put_off.append(op)
            footprint.add(op)
            continue
        if is_tied or reduces or op.is_barrier:
            ops += put_off
            put_off, footprint = [], Footprint()
        ops.append(op)
        if reduces:
            footprint.writes |= op.writes
    return dataclasses.replace(graph, ops=ops + put_off)


def _is_of_block(op: Op, *kinds: str) -> bool:
    return bool(op.collective and op.collective.kind.startswith(kinds) and op.batch and op.batch.is_of_block)


def _is_cheap(op: Op) -> bool:
    if not op.traits or op.is_opaque or op.is_barrier:
        return False
    return op.traits.family == "copy_" or is_light(op)
