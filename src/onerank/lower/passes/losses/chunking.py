"""Finds each head whose logits are only used row by row, and puts loops over chunks in the place of those uses.

One loop gives the loss and its gradients, unless a gradient needs something of all the rows, of other ranks or of the
caller. Then a second loop computes each chunk of logits again.
"""

import contextlib
import dataclasses
import functools
import math

import torch

from onerank.graph.ir import Formula, Graph, Op, Value
from onerank.lower.passes.dead_code import prune
from onerank.lower.passes.losses.loops import Loop, rows_at_once
from onerank.lower.passes.losses.rules import PRODUCTS, Follower, is_head
from onerank.lower.passes.losses.terms import NoMatch, Result, Size, Source, dense, require, width_of
from onerank.lower.passes.losses.window import Index
from onerank.ops.basic import SUSPEND

aten = torch.ops.aten
_FEWEST_BYTES = 2**24  # of logits in float32, that are worth it
_TYPICAL_SIZE = 4096  # of a dimension that varies
_MOST_PRODUCTS = 2  # loops that compute the logits


def chunk_losses(graph: Graph) -> Graph:
    index = None
    for head in [op for op in graph.ops if is_head(op) and _is_large(op.values[0])]:
        index = index or Index(graph)
        with contextlib.suppress(NoMatch):
            graph, index = prune(dataclasses.replace(graph, ops=_Rewrite(index, head).ops())), None
    return graph


def _is_large(logits: Value) -> bool:
    count = math.prod(_TYPICAL_SIZE if isinstance(each, Formula) else each for each in logits.shape)
    return count * max(logits.dtype.itemsize, 4) >= _FEWEST_BYTES


class _Rewrite:
    def __init__(self, index: Index, head: Op) -> None:
        require(head.values[0] in index.history)  # an earlier head's loop may have taken it over
        self._index, self._head, self._followed = index, head, Follower(index, head)
        self._start = self._end = index.history[head.values[0]][0]
        while self._end <= max(self._start, self._followed.last_use):
            self._followed.follow(index.graph.ops[self._end], self._end, self._end == self._start)
            self._end += 1
        self._window, self._terms = self._followed.window, self._followed.terms
        self._snapshots: dict[Value, Op] = {}
        require(self._followed.results and self._terms.reductions)

    def ops(self) -> list[Op]:
        rows, width = self._head.args[-2].shape
        at_once: Size = rows_at_once(rows, width, self._terms.device)
        require(isinstance(rows, Formula) or rows > at_once)
        loops = self._loops()
        require(sum(any(op.target in PRODUCTS for op in each.ops) for each in loops.values()) <= _MOST_PRODUCTS)
        require(len(loops) == 1 or not any(map(_compares_bits, self._terms.ops)))
        ordered = [(level, False, op) for level, op in self._window.ops]
        for level, loop in loops.items():
            read = functools.partial(self._read, level)
            ordered.append((level, True, loop.op(rows, at_once if loop.is_wide else rows, read)))
        ops = [op for *_, op in sorted(ordered, key=lambda each: each[:2])]
        at = next((at for at, op in enumerate(ops) if op.target is SUSPEND), 0)
        ops[at:at] = self._snapshots.values()
        return [*self._index.graph.ops[: self._start], *ops, *self._index.graph.ops[self._end :]]

    def _loops(self) -> dict[int, Loop]:
        """From the last on, since each keeps for later ones what it has reduced its rows to."""
        terms, rows, kept = self._terms, self._head.args[-2].shape[0], self._kept()
        results, loops = list(self._followed.results), {}
        reduced = {
            each: Source(value := dense((rows, *each.shape[1:]), each.dtype, each.device), math.inf, value.shape)
            for each in terms.reductions
        }
        for level in range(max(each.level for each in results), -1, -1):
            if wanted := [each for each in results if each.level == level]:
                earlier = {term: each for term, each in reduced.items() if terms.levels[term] < level}
                whole = {} if self._is_in_callers_pass(level) else kept
                whole = {term: each for term, each in whole.items() if self._window.level_of(each.value) <= level}
                loops[level] = Loop(terms, wanted, terms.sources | earlier | whole)
                given = {each.value for each in results}
                results += [
                    Result(source.value, (term,), terms.levels[term], (), terms.makers[term].origin)
                    for term, source in loops[level].sources.items()
                    if term in earlier and source.value not in given
                ]
        return loops

    def _kept(self) -> dict[Value, Source]:
        """Logits that the step returns exist anyway, and only what follows them is computed in chunks."""
        index, found = self._index, {}
        for base, rows in self._followed.rows.items():
            if rows.is_wide and (base in index.returned or base in index.handed_over):
                require(not self._terms.depends_on_a_reduction(rows.term))
                found[rows.term] = Source(base, math.inf, base.shape, rows.cuts)
        require(not found or any(op.target is aten.amax.default for op in self._terms.ops))
        return {term: each for term, each in found.items() if not term.view and width_of(term) == width_of(each.value)}

    def _is_in_callers_pass(self, level: int) -> bool:
        return self._start < self._index.suspended_at < self._end and level >= self._window.floor

    def _read(self, level: int, source: Source) -> Value:
        """The tensor as it was when the step's own op read it."""
        index, value = self._index, source.value
        writes = self._window.writes[value.storage]
        require(not any(each.position > source.position and each.level <= level for each in writes))
        if not self._is_in_callers_pass(level) or source.position > index.suspended_at:
            return value
        is_exposed = value.base in index.handed_over or value.base in index.graph.inputs.values()
        if not is_exposed or index.last_use[value.base] > index.suspended_at:
            return value
        # Eager's backward pass does not need it, so the caller is free to change it.
        require(0 not in value.strides)
        copy = Value(value.shape, value.strides, value.dtype, value.device)
        self._snapshots.setdefault(value, Op(aten.clone.default, (value,), {}, [copy], origin=self._head.origin))
        return self._snapshots[value].values[0]


def _compares_bits(op: Op) -> bool:
    """As the gradient of a maximum does. Logits that are computed again may round otherwise."""
    tensors = [each for each in op.operands if isinstance(each, Value) and each.dtype.is_floating_point]
    return len(tensors) > 1 and any(each.dtype == torch.bool for each in op.values)
