"""Follows a head's logits through the step, and has a chunk compute all that uses them.

An op whose result is as large as the logits stays in the step too, where it is pruned unless the step returns it.
"""

import contextlib
import dataclasses
from collections.abc import Sequence

import torch

from onerank.graph.ir import Op, Value
from onerank.graph.storages import dense
from onerank.lower.passes.losses import rules, totals
from onerank.lower.passes.losses.chunk import Chunk
from onerank.lower.passes.losses.formulas import compares_floats
from onerank.lower.passes.losses.row_views import (
    Rows,
    cut_alike,
    is_all_of_its_base,
    is_elementwise,
    seen_through,
    with_classes_last,
)
from onerank.lower.passes.losses.terms import NoMatch, is_wide, options_of, require, view_of, width_of
from onerank.lower.passes.losses.window import Index
from onerank.ops.basic import SUSPEND

aten = torch.ops.aten
_MOST_ADOPTED = 32  # ops in a chain. A residual stream leads back through every layer.


class LogitFollower:
    """The ops from `start` up to `end` become the chunk's window."""

    def __init__(self, index: Index, head: Op) -> None:
        self._index, self.chunk = index, Chunk(index, head.values[0].device, self._adopt)
        self.start = index.history[head.values[0]][0]
        self._now, self._handed_over = self.start, dict[Value, Rows]()
        self.end, self._depth = self.start + 1, 0
        self.chunk.position, self.chunk.terms.origin = self.start, head.origin
        self._define(head, rules.restated(self.chunk, head))
        self.chunk.window.add(head, self.start)
        while self._now + 1 < self.end:
            self._now += 1
            self._follow(op := index.graph.ops[self._now])
            if op in index.failing:
                window, is_in_a_loop = self.chunk.window, any(each.base in self.chunk.rows for each in op.tensors)
                window.checked = max(window.checked, window.level_of(op.values), is_in_a_loop)

    @property
    def returned_logits(self) -> dict[Value, Rows]:
        everything = self._handed_over | self.chunk.rows
        return {base: rows for base, rows in everything.items() if rows.is_wide and base in self._index.returned}

    def _follow(self, op: Op) -> None:
        chunk = self.chunk
        chunk.position, chunk.terms.origin = self._now, op.origin
        require(op.target is SUSPEND or not op.is_barrier)
        known = [each for each in op.tensor_operands if each.base in chunk.rows]
        if op.target is SUSPEND:  # the caller may change these, so the backward pass reads them as eager's does
            self._handed_over = {base: chunk.rows.pop(base) for base in dict.fromkeys(each.base for each in known)}
        elif _is_fill(op):
            op = self._without_false_operand(op)
        elif wide := next(filter(chunk.computes_wide, known), None):
            if self._use_logits(op, wide):
                return
        elif known:
            self._use_numbers(op, known)
        chunk.window.add(op, self._now)

    def _without_false_operand(self, op: Op) -> Op:
        """`ones_like(loss)` need not wait for the loss, nor does `logits.new_zeros(3)` need the logits."""
        chunk, like = self.chunk, op.args[0]
        if not isinstance(like, Value) or not (like.base in chunk.rows or chunk.window.level_of(like)):
            return op
        scalar = dense((), like.dtype, like.device)
        empty = chunk.outside(aten.empty.memory_format, [], like=scalar, **options_of(like))
        if like.shape and op.definition.name.endswith("_like"):
            empty = view_of(empty, like.shape, (0,) * len(like.shape), aten.expand.default, list(like.shape))
        return dataclasses.replace(op, args=(empty, *op.args[1:]))

    def _use_logits(self, op: Op, logits: Value) -> bool:
        """Whether a loop gives the op's results in its place."""
        require(rules.can_restate(op))
        chunk, rows = self.chunk, self.chunk.rows_of(logits)
        chunk.cuts = rows.cuts
        if op.target is aten.mm.default:
            totals.gradient_product(chunk, op)
            return True
        require(rows.dim == -1 or (rows.is_wide and op.traits))
        turned = op if rows.dim == -1 else with_classes_last(op, len(logits.shape), rows.dim)
        if turned.target is aten.nll_loss_forward.default:
            made = [Rows(term, rows.cuts)] if (term := totals.loss(chunk, turned)) else []
        elif not is_elementwise(op) and totals.reduces_rows(turned):
            totals.reduce_rows(chunk, turned)
            return True
        else:
            made = rules.restated(chunk, turned)
        made = [each if width_of(each.term) == 1 else dataclasses.replace(each, dim=rows.dim) for each in made]
        self._define(op, made)
        if any(each.is_wide for each in made):
            return False
        require(not op.written and all(each.dim == -1 for each in made))
        for value, each in zip(op.results, made):
            if isinstance(value, Value):
                chunk.cuts = each.cuts
                chunk.give(value, each.term)
        return True

    def _use_numbers(self, op: Op, known: list[Value]) -> None:
        """An op on a few numbers a row stays where it is. A chunk may repeat it, so as to need no further loop."""
        chunk = self.chunk
        with contextlib.suppress(NoMatch):
            require(is_elementwise(op) and rules.can_restate(op))
            shape, chunk.cuts = (op.written or op.values)[0].shape, chunk.rows_of(known[0]).cuts
            has_width = not all(chunk.own(each, shape, has_width=False) for each in known)
            require(not has_width or (not is_wide(shape[-1] if shape else 1) and chunk.own(known[0], shape[:-1])))
            term = rules.elementwise(chunk, op, has_width)
            # What the step has made of a loop's results may round otherwise than what a chunk repeats.
            require(not compares_floats(op) or not chunk.terms.level(term))
            return self._define(op, [Rows(term, chunk.cuts)])
        for each in op.written:
            chunk.rows.pop(each.base, None)

    def _define(self, op: Op, made: Sequence[Rows]) -> None:
        for value, rows in zip(op.written or op.results, made):
            if isinstance(value, Value):
                base = value.base
                require(is_all_of_its_base(value) and not base.alias and value.device == rows.term.device)
                require(width_of(rows.term) == 1 or base.shape[rows.dim :] == value.shape[rows.dim :])
                self.chunk.rows[base] = rows
                if rows.is_wide:
                    self.end = max(self.end, self._index.last_use.get(base, 0) + 1)

    def _adopt(self, value: Value) -> None:
        """A chunk also makes what is as large as the logits, such as a teacher's, or the zeros of a gradient."""
        chunk, base = self.chunk, value.base
        cuts, position, rows, end = chunk.cuts, chunk.position, dict(chunk.rows), self.end
        self._depth += 1
        try:
            require(is_wide(width_of(base)) and len(base.shape) > 1 and self._depth <= _MOST_ADOPTED)
            view = seen_through(value, Rows(chunk.terms.matrix(width_of(base), base.dtype)))
            shared = len(cuts) - len(view.cuts)
            require(view.dim == -1 and cut_alike(view.cuts, cuts[shared:]))
            for chunk.position in self._repeatable_history(base):
                op, chunk.cuts = self._index.graph.ops[chunk.position], cuts[:shared]
                self._define(op, made := rules.restated(chunk, op))
                require(len(made) == 1 and made[0].cuts == cuts[:shared] and made[0].is_wide)
        except NoMatch:
            chunk.rows, self.end = rows, end
        chunk.cuts, chunk.position, self._depth = cuts, position, self._depth - 1

    def _repeatable_history(self, base: Value) -> list[int]:
        """The ops that have made a tensor, if they would make the same now."""
        index = self._index
        history = [at for at in index.history.get(base, ()) if at < self._now]
        ops = [index.graph.ops[at] for at in history]
        require(ops and base in ops[0].values and base not in index.returned and all(map(rules.can_restate, ops)))
        require(not any(history[0] <= at < self.start for at in index.barriers))
        for op, position in zip(ops, history):
            writes = (at for each in op.reads - {base} for at in index.history.get(each, ()))
            require(_is_fill(op) or not any(position < at < self._now for at in writes))
        return history


def _is_fill(op: Op) -> bool:
    return op.definition.name in rules.FILLS and rules.can_restate(op) and not op.written
