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
from onerank.graph.storages import dense
from onerank.lower.passes.dead_code import prune
from onerank.lower.passes.losses.following import LogitFollower
from onerank.lower.passes.losses.formulas import compares_floats
from onerank.lower.passes.losses.loops import Loop, rows_at_once
from onerank.lower.passes.losses.rules import PRODUCTS, is_head
from onerank.lower.passes.losses.terms import NoMatch, Result, Source, require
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


def _has_a_product(ops: list[Op]) -> bool:
    return any(op.target in PRODUCTS for op in ops)


class _Rewrite:
    def __init__(self, index: Index, head: Op) -> None:
        require(head.values[0] in index.history)  # an earlier head's loop may have taken it over
        followed = LogitFollower(index, head)
        self._index, self._head, self._start, self._end = index, head, followed.start, followed.end
        self._chunk, self._window, self._terms = followed.chunk, followed.chunk.window, followed.chunk.terms
        (self._rows, self._width), self._returned = head.args[-2].shape, followed.returned_logits
        self._snapshots: dict[Value, Op] = {}

    def ops(self) -> list[Op]:
        rows, at_once = self._rows, rows_at_once(self._rows, self._width, self._terms.device)
        require(self._chunk.results and self._terms.reductions and (isinstance(rows, Formula) or rows > at_once))
        loops = self._loops()
        require(sum(_has_a_product(each.ops) for each in loops.values()) <= _MOST_PRODUCTS)
        require(len(loops) == 1 or not any(self._compares_logits(op) for each in loops.values() for op in each.ops))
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
        terms, results, kept, loops = self._terms, list(self._chunk.results), self._kept(), {}
        reduced = {
            each: Source(value := dense((self._rows, *each.shape[1:]), each.dtype, each.device), math.inf, value.shape)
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
        terms, found = self._terms, self._returned
        _, behind = terms.needed_for(each.term for each in found.values())
        has_softmax = any(op.target is aten.amax.default for op in terms.ops)  # else little is saved
        require(not found or (has_softmax and behind.isdisjoint(terms.reductions)))
        return {
            rows.term: Source(base, math.inf, base.shape, rows.cuts)
            for base, rows in found.items()
            if not rows.term.view and not rows.cuts and rows.dim == -1
        }

    def _compares_logits(self, op: Op) -> bool:
        return compares_floats(op) and _has_a_product(
            self._terms.needed_for(op.tensor_operands, self._terms.reductions)[0]
        )

    def _is_in_callers_pass(self, level: int) -> bool:
        return self._start < self._index.suspended_at < self._end and level >= self._window.floor

    def _read(self, level: int, source: Source) -> Value:
        """The tensor as it was when the step's own op read it."""
        index, value = self._index, source.value
        writes = self._window.writes[value.storage]
        require(not any(each.position >= source.position and each.level <= level for each in writes))
        is_exposed = value.base in index.returned or value.base in index.graph.inputs.values()
        if not is_exposed or not self._is_in_callers_pass(level) or source.position > index.suspended_at:
            return value
        # The caller may change it before the backward pass, and through `.data` no check would tell.
        require(all(size == 1 or stride != 0 for size, stride in zip(value.shape, value.strides)))
        copy = Value(value.shape, value.strides, value.dtype, value.device)
        self._snapshots.setdefault(value, Op(aten.clone.default, (value,), {}, [copy], origin=self._head.origin))
        return self._snapshots[value].values[0]
