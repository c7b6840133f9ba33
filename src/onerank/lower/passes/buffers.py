"""Tells each collective which copies it may spare. No choice here changes a message, so ranks need not agree on it."""

import dataclasses
from typing import Any

from onerank.graph.ir import Graph, Op, Value
from onerank.graph.liveness import live_ops
from onerank.lower.passes.uses import Uses, is_cast, is_whole


def share_buffers(graph: Graph) -> Graph:
    if not any(op.collective for op in graph.ops):
        return graph
    uses, shared = Uses(graph), set[Value]()
    ops = [_sparing(uses, op, shared) if op.collective else op for op in graph.ops]
    return dataclasses.replace(graph, ops=live_ops(dataclasses.replace(graph, ops=ops)))


def _sparing(uses: Uses, op: Op, shared: set[Value]) -> Op:
    """`shared` collects the results that may be parts of a larger buffer."""
    assert op.collective
    kind, at, options = op.collective.kind, uses.places[op], dict[str, Any]()
    is_bucket, args = kind.endswith("_bucket"), op.args
    may_share = all(each not in uses.returned and uses.is_plain(each) for each in op.values)

    def before_cast(value: Value) -> Value:
        """A bucket casts its tensors as it packs them."""
        maker = uses.makers.get(value)
        if not maker or not is_cast(maker) or uses.users[value] != [at] or value in uses.returned:
            return value
        source, passed = maker.args[0], uses.ops[uses.places[maker] : at]
        is_float = source.dtype.is_floating_point and value.dtype.is_floating_point
        may_differ = uses.is_written(source, uses.places[maker], at) or any(each.is_opaque for each in passed)
        return source if is_float and not may_differ else value

    if kind.startswith("all_reduce"):
        tensors = args[0] if is_bucket else args[:1]
        is_distinct = len({each.base for each in tensors}) == len(tensors)
        if is_distinct and all(_may_overwrite(uses, each, at) for each in tensors):
            is_part = not is_bucket and (bool(tensors[0].view) or tensors[0] in shared)  # and so is its result then
            options["may_overwrite"] = may_share or not is_part
            shared.update(op.values if is_part and may_share else ())
    elif is_bucket and (sources := list(map(before_cast, args[0]))) != args[0]:
        args, options["dtype"] = (sources, *args[1:]), args[0][0].dtype
    if is_bucket and "reduce" in kind and may_share:
        options["may_share"] = True
        shared.update(op.values)
    return dataclasses.replace(op, args=args, kwargs=op.kwargs | options) if options else op


def _may_overwrite(uses: Uses, value: Value, at: int) -> bool:
    return is_whole(value) and not value.is_negated and not value.dtype.is_complex and uses.is_only_for(value.base, at)
