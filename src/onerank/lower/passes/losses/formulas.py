"""Softmaxes and lookups of a class, in terms that fuse into one kernel and need the logits in few loops."""

from collections.abc import Callable

import torch

from onerank.graph.ir import Op, Value
from onerank.graph.storages import dense
from onerank.lower.passes.losses.row_views import is_elementwise
from onerank.lower.passes.losses.terms import (
    ROWS,
    Size,
    Terms,
    expanded,
    has_rows,
    options_of,
    require,
    view_of,
    width_of,
)
from onerank.lower.passes.losses.window import Window

aten = torch.ops.aten
_NO_CLASS = -(2**62)


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def compares_floats(op: Op) -> bool:
    """Two tensors of them, as the gradient of a maximum does. One that is computed again may round otherwise."""
    floats = [each for each in op.tensor_operands if each.dtype.is_floating_point]
    return len(floats) > 1 and any(each.dtype == torch.bool for each in op.values)


class Formulas(Terms):
    def __init__(self, device: str, window: Window) -> None:
        super().__init__(device, window)
        self.sums: dict[Value, Value] = {}  # of rows that have one number
        self.checks: dict[Value, Value] = {}  # for a mask of classes, a lookup that raises if one is out of range

    def log_softmax(self, logits: Value, dtype: torch.dtype) -> Value:
        logits = self.cast(logits, wide_dtype(dtype))
        shifted = self.each(aten.sub.Tensor, logits, self.reduced(aten.amax.default, logits))
        return self.cast(self.each(aten.sub.Tensor, shifted, self._log_total(shifted)), dtype)

    def logsumexp(self, logits: Value) -> Value:
        wide = self.cast(logits, wide_dtype(logits.dtype))
        peak = self.reduced(aten.amax.default, wide)
        peak = self.each(aten.masked_fill.Scalar, peak, self._test(aten.isinf.default, peak), 0, dtype=peak.dtype)
        total = self._log_total(self.each(aten.sub.Tensor, wide, peak))
        return self.cast(self.each(aten.add.Tensor, total, peak), logits.dtype)

    def _log_total(self, shifted: Value) -> Value:
        return self.each(aten.log.default, self.reduced(aten.sum.dim_IntList, self.each(aten.exp.default, shifted)))

    def log_softmax_gradient(self, gradient: Value, scores: Value, dtype: torch.dtype) -> Value:
        wide, total = wide_dtype(scores.dtype), self.sums.get(gradient)
        gradient, shares = self.cast(gradient, wide), self.each(aten.exp.default, self.cast(scores, wide))
        total = self.cast(total, wide) if total else self.reduced(aten.sum.dim_IntList, gradient)
        return self.cast(self.each(aten.sub.Tensor, gradient, self.each(aten.mul.Tensor, shares, total)), dtype)

    def row_sums(self, term: Value) -> Value:
        """`sum(exp(logits - peak))` need not wait for a peak that other ranks have a say in."""
        exponent = self._tensors(term, aten.exp.default)
        logits, peak = (exponent and self._tensors(exponent[0], aten.sub.Tensor)) or (term, term)
        is_shift = has_rows(logits) and width_of(peak) == 1 and logits.dtype == peak.dtype == wide_dtype(term.dtype)
        if not is_shift or self.level(peak) <= self.level(logits):
            return self.reduced(aten.sum.dim_IntList, term)
        limits = torch.finfo(term.dtype)  # all of a rank's classes may be masked out
        own = self.each(aten.clamp.default, self.reduced(aten.amax.default, logits), limits.min, limits.max)
        total = self.reduced(aten.sum.dim_IntList, self.each(aten.exp.default, self.each(aten.sub.Tensor, logits, own)))
        return self.each(aten.mul.Tensor, total, self.each(aten.exp.default, self.each(aten.sub.Tensor, own, peak)))

    def _tensors(self, term: Value, target: object) -> list[Value]:
        """The arguments of the op that made it, if that is `target` and takes nothing else."""
        op = self.makers.get(term)
        return op.tensor_operands if op and op.target is target and (*op.tensor_operands, *op.kwargs) == op.args else []

    def gathered(self, term: Value, index: Value) -> Value:
        def gather(matrix: Value) -> Value:
            return self.add(aten.gather.default, matrix, 1, index, like=self.matrix(index.shape[1], matrix.dtype))[0]

        return self._before_elementwise_ops(term, gather) if width_of(index) == 1 else gather(term)

    def chosen(self, term: Value, labels: Value, ignored: int = _NO_CLASS) -> Value:
        """As `gathered`, but a label that is out of range is an IndexError. An ignored row's result means nothing."""

        def look_up(matrix: Value) -> Value:
            require(matrix.dtype.is_floating_point)
            flat = view_of(labels, (ROWS,), labels.strides[:1], aten.select.int, 1, 0)
            like = [dense(shape, matrix.dtype, self.device) for shape in ((ROWS,), ())]
            losses = self.add(aten.nll_loss_forward.default, matrix, flat, None, 0, ignored, like=like)[0]
            found = self.each(aten.neg.default, view_of(losses, (ROWS, 1), (1, 1), aten.unsqueeze.default, 1))
            self.reductions.append(found)
            return found

        return self._before_elementwise_ops(term, look_up)

    def _before_elementwise_ops(self, term: Value, look_up: Callable[[Value], Value]) -> Value:
        """A lookup runs as PyTorch's own kernel, so it reads the logits, which exist anyway."""
        op = self.makers.get(term)
        wide = [each for each in op.tensor_operands if width_of(each) != 1] if op else []
        if not op or not is_elementwise(op) or len(wide) != 1 or not has_rows(wide[0]) or wide[0] not in op.args:
            return look_up(term)
        if wide[0].dtype.is_floating_point != term.dtype.is_floating_point:
            return look_up(term)
        args = (self._before_elementwise_ops(each, look_up) if each is wide[0] else each for each in op.args)
        return self.add(op.target, *args, like=self.matrix(1, term.dtype), **op.kwargs)[0]

    def put(self, matrix: Value, labels: Value, values: Value, adds: bool) -> Value:
        """With each row's value at its label."""
        require(labels.dtype == torch.int64 and values.dtype == matrix.dtype and values.device == matrix.device)
        mask, maker = self.is_class(labels, width_of(matrix)), self.makers.get(matrix)
        zeros = expanded(self.full(0, torch.bool), width_of(matrix))
        self.checks[mask] = self.add(aten.gather.default, zeros, 1, labels, like=self.matrix(1, torch.bool))[0]
        found = self.each(aten.where.self, mask, self.each(aten.add.Tensor, matrix, values) if adds else values, matrix)
        if maker and maker.target is aten.full.default and maker.args[1] == 0:
            self.sums[found] = values
        return found

    def is_class(self, labels: Value, classes: Size) -> Value:
        like = dense([classes], torch.int64, self.device)
        return self._test(
            aten.eq.Tensor, labels, *self.add(aten.arange.default, classes, like=like, **options_of(like))
        )

    def counts(self, labels: Value, ignored: int) -> Value:
        return self._test(aten.ne.Scalar, labels, ignored)

    def wrapped(self, index: Value, classes: Size) -> Value:
        """An index below zero counts from the end."""
        is_negative = self._test(aten.lt.Scalar, index, 0)
        return self.each(aten.where.self, is_negative, self.each(aten.add.Tensor, index, classes), index)

    def _test(self, target: object, *args: object) -> Value:
        return self.each(target, *args, dtype=torch.bool)
