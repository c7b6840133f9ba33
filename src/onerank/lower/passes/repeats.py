"""Quantizes a tensor to float8 once, however many products take it.

Each linear layer finds its operand's largest value and casts it, and its backward pass does so again.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any

from onerank.graph.ir import Graph, Op, Value, map_leaves
from onerank.graph.renamer import Renamer
from onerank.lower.costs import typical_bytes
from onerank.lower.passes.dead_code import prune
from onerank.lower.passes.fusible import is_float8
from onerank.lower.passes.uses import Uses
from onerank.ops.basic import SUSPEND

_SMALL_BYTES = 2**16  # that cost nothing to keep for the backward pass


def merge_quantizations(graph: Graph) -> Graph:
    if not any(is_float8(value.dtype) for op in graph.ops for value in op.values):
        return graph
    uses, renamer, ops = Uses(graph), Renamer(), []
    numbers, quantizing = _Numbering(uses), _quantizing_ops(uses)
    for op in graph.ops:
        if op in quantizing and (earlier := numbers.earlier(op)):
            renamer.values[op.values[0]] = earlier
        else:
            ops.append(renamer.with_operands(op) if any(map(renamer.is_renamed, op.tensors)) else op)
        numbers.passed(op)
    return prune(dataclasses.replace(graph, ops=ops))


def _quantizing_ops(uses: Uses) -> set[Op]:
    """The casts and copies that give float8, and the fusible ops behind them whose results nothing can change."""
    found: set[Op] = set()
    unvisited = [op for op in uses.ops if any(is_float8(value.dtype) for value in op.values)]
    while unvisited:
        if (op := unvisited.pop()) not in found and _is_repeatable(op, uses):
            found.add(op)
            unvisited += filter(None, (uses.makers.get(each.base) for each in op.tensor_operands))
    return found


def _is_repeatable(op: Op, uses: Uses) -> bool:
    if not op.definition.is_fusible or op.definition.draws or op.written or len(op.results) != 1 or not op.values:
        return False
    result = op.values[0]
    is_fixed = uses.is_own(result) and not uses.writers[result.storage] and result not in uses.returned
    is_handed_over = any(uses.ops[at].target is SUSPEND for at in uses.users[result])
    return is_fixed and not is_handed_over and "empty" not in op.definition.name


class _Numbering:
    """Gives tensors with equal values one number."""

    def __init__(self, uses: Uses) -> None:
        self._uses = uses
        self._numbers: dict[Value, int] = {}
        self._by_key: dict[Hashable, int] = {}
        self._makers: dict[int, Op] = {}  # the last that was kept
        self._writes: dict[Hashable, int] = {}  # how many so far, by storage
        self._suspensions = 0  # during which the caller may write to any input

    def earlier(self, op: Op) -> Value | None:
        """An equal result that is worth keeping until now."""
        result = op.values[0]
        number = self._numbers[result] = self._by_key.setdefault(self._key(op), len(self._by_key))
        first = self._makers.get(number)
        is_near = first and first.origin.block is op.origin.block
        if first and is_near and (first.origin.phase == op.origin.phase or typical_bytes(result) <= _SMALL_BYTES):
            return first.values[0]
        self._makers[number] = op
        return None

    def passed(self, op: Op) -> None:
        self._suspensions += op.target is SUSPEND or op.is_barrier or op.runs_a_custom_op
        for each in op.written:
            self._writes[each.storage] = self._writes.get(each.storage, 0) + 1

    def _key(self, op: Op) -> Hashable:
        return op.target, repr(map_leaves(self._name, (op.args, op.kwargs)))

    def _name(self, operand: Any) -> Any:
        if not isinstance(operand, Value):
            return operand
        if view := operand.view:
            is_whole = operand.dtype == operand.base.dtype and _has_the_same_elements(operand)
            return self._name(operand.base) if is_whole else (self._key(view), view.results.index(operand))
        if operand in self._numbers:
            return "number", self._numbers[operand]
        is_own = self._uses.is_own(operand)
        return "tensor", id(operand), self._writes.get(operand.storage), None if is_own else self._suspensions


def _has_the_same_elements(view: Value) -> bool:
    return view.view is not None and view.view.definition.name in ("detach", "alias") and not view.view.args[0].view
