"""Drops copies that nothing can tell from their source."""

import dataclasses

import torch

from onerank.graph.ir import Graph, Op, Value
from onerank.graph.liveness import live_ops
from onerank.graph.renamer import Renamer
from onerank.lower.passes.uses import Uses, has_layout, is_cast, is_whole

aten = torch.ops.aten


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
