"""Which of the forward pass's values can be made again, and by which ops. A collective is never among those."""

import collections
import dataclasses
from collections.abc import Collection, Hashable, Sequence

from onerank.graph.ir import Graph, Op, Phase, Symbol, Value
from onerank.graph.storages import bases_of
from onerank.lower.passes.exactness import compared_exactly, may_tie
from onerank.lower.passes.fusible import is_light
from onerank.ops.basic import SUSPEND

_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm")


class Recipes:
    def __init__(self, graph: Graph, written: Collection[Value]) -> None:
        """`written` has all that the call writes before it returns."""
        self._ops, self._exact = graph.ops, compared_exactly(graph)
        self._writers: dict[Hashable, list[int]] = collections.defaultdict(list)
        self._backward_uses: dict[Value, list[int]] = collections.defaultdict(list)
        made, last_uses = dict[Value, int](), dict[Value, int]()
        for at, op in enumerate(graph.ops):
            made.update(dict.fromkeys(op.values, at) if op.origin.phase == Phase.FORWARD else {})
            for each in bases_of(op.operands):
                if op.origin.phase == Phase.BACKWARD:
                    self._backward_uses[each].append(at)
                else:
                    last_uses[each] = at
            for each in op.written:
                self._writers[each.storage].append(at)
        handed_over = bases_of(each for op in graph.ops if op.target is SUSPEND for each in op.operands)
        self._lasting = {*graph.inputs.values(), *graph.constants, *bases_of(graph.outputs), *handed_over}
        self._may_change: set[Hashable] = set()  # before the caller's backward pass
        if any(op.target is SUSPEND for op in graph.ops):
            # The next call writes the same buffers, and no version check covers them. The caller may write a result.
            buffers = {each.storage for each in graph.inputs.values()} & {each.storage for each in written}
            results = {*handed_over} - {*graph.inputs.values(), *self._backward_uses}
            self._may_change = buffers | {each.storage for each in results}
        self._gathered_again = {each.twin for op in graph.ops for each in op.values if each.twin}
        self._last_uses = last_uses
        spans = ((each, at) for each, at in made.items() if each in last_uses and not self._is_weight(each, at))
        self.forward_spans = {each: (at, last_uses[each]) for each, at in spans}

    def _is_weight(self, value: Value, at: int) -> bool:
        return value in self._gathered_again or bool(self._ops[at].batch)

    def is_saved(self, value: Value) -> bool:
        """Whether it is kept only for the backward pass."""
        return value in self._backward_uses and value not in self._lasting

    def is_at_hand(self, value: Value) -> bool:
        """Whether the backward pass has it anyway, unless it is recomputed."""
        return value in self._lasting or value in self._backward_uses or value in self._gathered_again

    def ends_a_pass(self, segment: range) -> bool:
        """Whether nothing more is saved between it and its backward pass."""
        first_use = min(self._uses_of(segment), default=segment.stop)
        later = (op for op in self._ops[segment.stop : first_use] if op.origin.phase == Phase.FORWARD)
        return all(is_light(op) or op.collective for op in later)

    def _uses_of(self, segment: range) -> list[int]:
        values = (each for at in segment for each in self._ops[at].values)
        return [use for each in values for use in self._backward_uses.get(each, ())]

    def within(self, segment: range) -> dict[Value, Sequence[Op]]:
        """What later segments use is left out, since they are recomputed from it."""
        end, found = max(self._uses_of(segment), default=0), dict[Value, Sequence[Op]]()
        for at in segment:
            values = self._ops[at].values
            places = sorted({at, *(each for value in values for each in self._writers.get(value.storage, ()))})
            is_own = all(each not in self._lasting and self._last_uses.get(each, at) in segment for each in values)
            if not values or not is_own or places[-1] not in segment or not self._exact.isdisjoint(values):
                continue
            ops = tuple(_without_statistics(self._ops[each]) if each == at else self._ops[each] for each in places)
            if any(op.values for op in ops[1:]):  # a copy of it would replace its other results too
                continue
            if all(_may_repeat(op, values) and self._is_unchanged(op, values, p, end) for op, p in zip(ops, places)):
                found.update(dict.fromkeys(values, ops))
        return found

    def _is_unchanged(self, op: Op, own: list[Value], start: int, end: int) -> bool:
        operands = [each for each in bases_of(op.operands) if each not in own]
        # A batch norm that does not train only counts as writing its statistics, and eager reads them again too.
        checked = bases_of(op.args[:3]) if op.definition.name in _BATCH_NORMS else operands
        if any(each.storage in self._may_change for each in checked):
            return False
        return not any(start < at <= end for each in operands for at in self._writers.get(each.storage, ()))


def _may_repeat(op: Op, own: list[Value]) -> bool:
    if op.origin.phase != Phase.FORWARD or op.communicates or op.must_run or op.sizes:
        return False
    if not (op.is_attention or (op.traits and not op.is_opaque)) or any(each.base not in own for each in op.written):
        return False
    if op.definition.draws and not op.seed and not (op.traits and op.traits.namespace == "onerank"):  # it has no key
        return False
    if any(isinstance(each, Symbol) for each in op.results) or any(each.view for each in op.values):
        return False
    if op.traits and op.traits.family in ("_to_copy", "copy_") and len({each.device for each in op.tensors}) > 1:
        return False
    # An index that rounding may move, as that of a maximum, must stay the one that the forward pass took.
    has_floats = any(each.dtype.is_floating_point for each in op.tensors)
    is_attention = "scaled_dot_product" in op.definition.name  # whose ints are for its dropout
    return not may_tie(op) and not (has_floats and not is_attention and any(map(_is_index, op.values)))


def _is_index(value: Value) -> bool:
    return not (value.dtype.is_floating_point or value.dtype.is_complex or value.dtype.itemsize == 1)


def _without_statistics(op: Op) -> Op:
    """A batch norm that trains gives the same without its running ones."""
    if op.definition.name not in _BATCH_NORMS or not op.traits or len(op.args) < 6:
        return op
    if not op.traits.bind(op.args, op.kwargs)["training"]:
        return dataclasses.replace(op, written=())
    return dataclasses.replace(op, args=(*op.args[:3], None, None, *op.args[5:]), written=())
