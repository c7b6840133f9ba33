"""Which ops make, read and write each tensor of a graph, for the passes that spare copies."""

import collections
from collections.abc import Hashable

from onerank.graph.ir import Graph, Op, Value
from onerank.ops.chunks import IN_CHUNKS

_RESHAPES = ("view", "_unsafe_view", "alias", "detach", "squeeze", "unsqueeze", "t", "transpose", "permute")


class Uses:
    def __init__(self, graph: Graph) -> None:
        self.ops = graph.ops
        self.places = {op: at for at, op in enumerate(graph.ops)}
        self.makers = {value: op for op in graph.ops for value in op.values}
        self.users: dict[Value, list[int]] = collections.defaultdict(list)  # by base
        self.writers: dict[Hashable, list[int]] = collections.defaultdict(list)  # by storage
        self.returned = {each.base for each in graph.outputs if isinstance(each, Value)}
        self._strided = {each.base for each in graph.outputs if isinstance(each, Value) and _is_strided(each)}
        for at, op in enumerate(graph.ops):
            tensors = op.tensor_operands
            self._strided.update(each.base for each in tensors if each.view and _is_strided(each))
            for base in dict.fromkeys(each.base for each in tensors):
                self.users[base].append(at)
            for each in op.written:
                self.writers[each.storage].append(at)

    def is_plain(self, base: Value) -> bool:
        """Whether all its users are known to keep no hold of it, and none counts from the start of its storage."""
        return base not in self._strided and all(_is_known(self.ops[at]) for at in self.users[base])

    def is_own(self, base: Value) -> bool:
        """Whether it is a plain tensor that the graph makes, so that nothing outside has it yet."""
        return base in self.makers and _is_known(self.makers[base]) and self.is_plain(base)

    def is_only_for(self, base: Value, at: int) -> bool:
        """Whether no other op reads it, but to write to it beforehand."""
        others = (each for each in self.users[base] if each != at)
        is_filled = all(e < at and {*self.ops[e].written} == {base} and not self.ops[e].values for e in others)
        return is_filled and base not in self.returned and self.is_own(base)

    def is_written(self, value: Value, after: int, before: float) -> bool:
        return any(after < at < before for at in self.writers[value.storage])


def is_whole(value: Value) -> bool:
    """Whether it has each element of its base once."""
    if not value.view:
        return True
    return value.view.definition.name in _RESHAPES and value.dtype == value.base.dtype and is_whole(value.view.args[0])


def has_layout(value: Value, like: Value) -> bool:
    same = (value.shape, value.strides, value.device) == (like.shape, like.strides, like.device)
    return same and not value.is_negated and not value.dtype.is_complex  # which may be conjugated


def is_cast(op: Op) -> bool:
    """To another dtype, with no other change."""
    if op.definition.name != "_to_copy" or not op.values or op.is_barrier or op.sizes:
        return False
    return has_layout(op.args[0], op.values[0]) and not op.kwargs.get("pin_memory")


def _is_known(op: Op) -> bool:
    if op.is_barrier or op.sizes or any(each.view for each in op.values) or _pins(op):
        return False
    if op.traits:
        return op.traits.is_stock and not op.traits.changes_view and op.traits.family != "require_no_offset"
    return op.target is IN_CHUNKS or bool(op.collective and not op.collective.is_point_to_point)


def _pins(op: Op) -> bool:
    """Its result may be its operand, and a copy to the GPU may read it long after that op has returned."""
    is_to_host = op.definition.name == "_to_copy" and any(each.device == "cpu" for each in op.values)
    is_asked_for = op.kwargs.get("pin_memory") or (is_to_host and op.kwargs.get("non_blocking"))
    return bool(is_asked_for) or op.definition.name in ("pin_memory", "_pin_memory")


def _is_strided(value: Value) -> bool:
    return bool(value.view and ("strided" in value.view.definition.name or _is_strided(value.view.args[0])))
