"""A large gradient that is only cast to float32 is never rounded to bfloat16, which spares a pass over it."""

import dataclasses

import torch

from onerank._torch.ops import UNCHECKED_INDEX_PUT
from onerank.graph.ir import Graph, Op, Phase, Value
from onerank.graph.storages import dense
from onerank.lower.passes.uses import Uses, has_layout, is_cast, is_whole
from onerank.ops.basic import SENT_ALONE_BYTES, WIDE_MM
from onerank.ops.chunks import IN_CHUNKS

aten = torch.ops.aten
Replacements = dict[Op, list[Op]]


def widen_gradients(graph: Graph) -> Graph:
    uses, replaced = Uses(graph), Replacements()
    for op in graph.ops:
        is_widening = op.origin.phase == Phase.BACKWARD and is_cast(op) and op.values[0].dtype == torch.float32
        if is_widening and (found := _making(op.values[0], op.args[0], op, uses)):
            replaced |= found | {op: []}
    return dataclasses.replace(graph, ops=[each for op in graph.ops for each in replaced.get(op, [op])])


def _maker(narrow: Value, user: Op, like: Value, uses: Uses) -> Op | None:
    """If nothing else uses its result."""
    base, at = narrow.base, uses.places[user]
    if narrow.dtype != torch.bfloat16 or not is_whole(narrow) or not has_layout(narrow, like):
        return None
    is_only_use = uses.users[base] == [at] and uses.is_only_for(base, at) and has_layout(base, like)
    return uses.makers[base] if is_only_use else None


def _making(wide: Value, narrow: Value, user: Op, uses: Uses) -> Replacements:
    """Empty unless the ops that make `narrow` can make `wide` in its place."""
    if not (maker := _maker(narrow, user, wide, uses)) or not maker.args:
        return {}
    op, first = dataclasses.replace(maker, results=[wide]), maker.args[0]
    if is_cast(maker) and first.dtype == wide.dtype and first in uses.makers and uses.makers[first].target is IN_CHUNKS:
        return {maker: [dataclasses.replace(op, target=aten.clone.default, kwargs={})]}
    if wide.device != "cuda" or (wide.nbytes or 0) < SENT_ALONE_BYTES:
        return {}
    if maker.target is aten.mm.default:
        return {maker: [dataclasses.replace(op, target=WIDE_MM)]}
    if maker.target is aten.embedding_dense_backward.default and (cast := _widened(maker)):
        return {maker: [cast, dataclasses.replace(op, args=(*cast.values, *maker.args[1:]))]}
    if maker.target is aten.add.Tensor and not maker.kwargs and all(isinstance(each, Value) for each in maker.args):
        return _with_lookups_added(wide, maker, uses)
    return {}


def _with_lookups_added(wide: Value, total: Op, uses: Uses) -> Replacements:
    """A tied embedding adds to the few rows that it looked up, in the gradient that the head has given."""
    lookups = _maker(total.args[1], total, wide, uses)
    if not lookups or lookups.target is not aten.embedding_dense_backward.default or not (cast := _widened(lookups)):
        return {}
    _, tokens, _, padding, is_scaled = lookups.args
    if is_scaled or tokens.dtype != torch.int64 or not tokens.shape or not isinstance(padding, int):
        return {}
    earlier = _making(wide, total.args[0], total, uses)
    if not earlier or max(map(uses.places.__getitem__, earlier)) >= uses.places[lookups]:
        return {}
    ops, rows = [cast], cast.values[0]
    if padding >= 0:
        is_padding, column = (dense((*tokens.shape, *last), torch.bool, tokens.device) for last in ((), (1,)))
        column.view = Op(aten.unsqueeze.default, (is_padding, -1), results=[column])
        ops.append(Op(aten.eq.Scalar, (tokens, padding), results=[is_padding], origin=cast.origin))
        ops.append(Op(aten.masked_fill_.Scalar, (rows, column, 0), {}, [None], written=(rows,), origin=cast.origin))
    ops.append(
        Op(UNCHECKED_INDEX_PUT, (wide, [tokens], rows, True, True), {}, [None], written=(wide,), origin=cast.origin)
    )
    return earlier | {lookups: ops, total: []}


def _widened(lookups: Op) -> Op | None:
    """The cast of the gradient of an embedding's result."""
    rows, tokens = lookups.args[:2]
    if not is_whole(rows) or not is_whole(tokens):
        return None
    result = dense(rows.shape, torch.float32, rows.device)  # an input's own strides may overlap
    return Op(aten._to_copy.default, (rows,), {"dtype": result.dtype}, [result], origin=lookups.origin)
