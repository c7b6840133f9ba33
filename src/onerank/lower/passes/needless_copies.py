"""Drops copies that nothing can tell from their source, and casts that a product can do itself."""

import dataclasses

import torch

from onerank.graph.ir import Graph, Op, Phase, Value
from onerank.graph.liveness import live_ops
from onerank.graph.renamer import Renamer
from onerank.lower.passes.uses import Uses, has_layout, is_cast, is_whole
from onerank.ops.basic import SENT_ALONE_BYTES
from onerank.ops.chunks import IN_CHUNKS

aten = torch.ops.aten


def widen_gradients(graph: Graph) -> Graph:
    """A large gradient that is only cast to float32 is never rounded to bfloat16, which spares a pass over it."""
    uses, replaced = Uses(graph), dict[Op, list[Op]]()
    for at, op in enumerate(graph.ops):
        if op.origin.phase == Phase.BACKWARD and is_cast(op) and is_whole(narrow := op.args[0]):
            wide, is_only_use = op.values[0], uses.users[narrow.base] == [at] and uses.is_only_for(narrow.base, at)
            widens = (narrow.dtype, wide.dtype) == (torch.bfloat16, torch.float32) and has_layout(narrow.base, wide)
            if is_only_use and widens and (ops := _making(wide, maker := uses.makers[narrow.base], uses)):
                replaced |= {maker: ops, op: []}
    return dataclasses.replace(graph, ops=[each for op in graph.ops for each in replaced.get(op, [op])])


def _making(wide: Value, maker: Op, uses: Uses) -> list[Op]:
    """What gives the maker's result in float32, if anything does."""
    op, first = dataclasses.replace(maker, results=[wide]), maker.args[0]
    if is_cast(maker) and first.dtype == wide.dtype and first in uses.makers and uses.makers[first].target is IN_CHUNKS:
        return [dataclasses.replace(op, target=aten.clone.default, kwargs={})]
    if wide.device != "cuda" or (wide.nbytes or 0) < SENT_ALONE_BYTES:
        return []
    if maker.target is aten.mm.default:
        return [dataclasses.replace(op, target=aten.mm.dtype, args=(*maker.args, wide.dtype))]
    if maker.target is aten.embedding_dense_backward.default:
        rows = Value(first.shape, first.strides, wide.dtype, first.device)
        cast = Op(aten._to_copy.default, (first,), {"dtype": wide.dtype}, [rows], origin=maker.origin)
        return [cast, dataclasses.replace(op, args=(rows, *maker.args[1:]))]
    return []


def drop_copies(graph: Graph) -> Graph:
    uses, renamer, ops = Uses(graph), Renamer(), []
    for at, op in enumerate(graph.ops):
        if (pair := _copy_and_source(op)) and _is_needless(uses, at, *pair):
            copy, source = pair
            stale = [each for each in renamer.values if each.base is copy] if copy in renamer.values else []
            new = renamer.operand(source)
            for each in stale:
                del renamer.values[each]
            renamer.values[copy] = new
        else:
            is_changed = any(isinstance(each, Value) and each.base in renamer.values for each in op.operands)
            ops.append(renamer.with_operands(op) if is_changed else op)
    if not renamer.values:
        return graph
    graph = dataclasses.replace(graph, ops=ops, outputs=list(map(renamer.operand, graph.outputs)))
    return dataclasses.replace(graph, ops=live_ops(graph))


def _copy_and_source(op: Op) -> tuple[Value, Value] | None:
    if op.target is aten.copy_.default:
        copy, source = op.args[:2]
    elif op.values and (op.target is aten.clone.default or is_cast(op)):
        copy, source = op.values[0], op.args[0]
    else:
        return None
    is_same = isinstance(source, Value) and has_layout(source, copy) and source.dtype == copy.dtype
    return (copy, source) if is_same and not copy.view and source.base is not copy else None


def _is_needless(uses: Uses, at: int, copy: Value, source: Value) -> bool:
    """Either the source is not used again, or only collectives use the copy and find the source unchanged."""
    if not uses.is_own(copy) or not is_whole(source) or not uses.is_plain(source.base):
        return False
    if uses.is_own(source.base) and source.base not in uses.returned and uses.users[source.base][-1] == at:
        return not (source.view and copy in uses.returned)  # the caller could tell a view
    users = uses.users[copy]
    if not users or copy in uses.returned or not all(uses.ops[each].collective for each in users):
        return False
    if any(op.is_opaque or op.is_barrier for op in uses.ops[at : users[-1]]):
        return False
    if uses.is_written(source, at, users[-1]):
        return False
    uses.users[source.base] = sorted((*uses.users[source.base], users[-1]))
    return True
