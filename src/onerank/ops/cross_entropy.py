"""A head and its cross entropy in chunks, as programs of format version 2 call them. Newer ones use `in_chunks`.

The logits are `x @ weight + bias`. Gradients are for `x`, `weight.T` and `bias`, and empty unless in `wants`.
"""

from collections.abc import Iterator

import torch

from onerank._torch.tensors import large_mm_into
from onerank.ops.definition import define_operator

Tensor = torch.Tensor
_MEAN = 1  # among PyTorch's codes for reductions
_FEWEST_ROWS = 512  # with fewer, adding to the weight's gradient would take longer than the products


def _rows_at_once(rows: int, width: int) -> int:
    return min(rows, max(_FEWEST_ROWS, width // 4))


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _chunks(x: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Some rows, their logits, and those in at least float32. All chunks share their memory."""
    buffer = x.new_empty((_rows_at_once(*x.shape), weight.size(1)))
    wide = buffer if x.dtype == _wide(x) else torch.empty_like(buffer, dtype=_wide(x))
    for start in range(0, len(x), len(buffer)):
        part = slice(start, start + len(buffer))
        logits = large_mm_into(buffer[: len(x[part])], x[part], weight, bias)
        yield part, logits, wide[: len(logits)].copy_(logits)


class _Gradients:
    def __init__(self, x: Tensor, weight: Tensor, wants: list[bool]) -> None:
        self._x, self._weight, self._wants = x, weight, wants
        (rows, width), classes = x.shape, weight.size(1)
        self._of_x = x.new_empty((rows * wants[0], width))
        self._of_weight = x.new_zeros((classes * wants[1], width), dtype=_wide(x))
        self._of_bias = x.new_zeros(classes * wants[2], dtype=_wide(x))

    def add(self, part: slice, buffer: Tensor, unscaled: Tensor, scale: Tensor, scale_of_x: Tensor) -> None:
        """The gradient of these logits is `unscaled * scale`. Scaling the products' small operands spares a pass."""
        x = self._x[part]
        if self._wants[2]:
            self._of_bias.addmv_(unscaled.T, scale[:, 0])
        buffer.copy_(unscaled)
        if self._wants[0]:
            large_mm_into(self._of_x[part], buffer, self._weight.T, None).mul_(scale_of_x)
        if self._wants[1] and x.dtype == unscaled.dtype:
            self._of_weight.addmm_(buffer.T, x * scale)
        elif self._wants[1]:
            self._of_weight += buffer.T @ (x * scale).to(x.dtype)

    def totals(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._of_x, self._of_weight.to(self._x.dtype), self._of_bias.to(self._x.dtype)


def linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, reduction: int, ignored: int, wants: list[bool]
) -> tuple[Tensor, ...]:
    """The loss, the number of rows that count, and the loss's gradients."""
    counts = target != ignored
    total, labels = counts.sum().to(_wide(x)), (target * counts)[:, None]
    shares = torch.where(counts, 1 / total if reduction == _MEAN else torch.ones_like(total), 0)[:, None]
    loss, gradients = torch.zeros_like(total), _Gradients(x, weight, wants)
    for part, buffer, scores in _chunks(x, weight, bias):
        scores -= scores.amax(1, keepdim=True)
        chosen = torch.nn.functional.nll_loss(scores, target[part], ignore_index=ignored, reduction="none")
        sums = scores.exp_().sum(1, keepdim=True)
        loss += torch.where(counts[part], chosen + sums[:, 0].log(), 0).sum()
        scale = shares[part] / sums
        gradients.add(part, buffer, scores.scatter_add_(1, labels[part], -sums), scale, scale)
    return loss / total if reduction == _MEAN else loss, total, *gradients.totals()


# Under `loss_parallel` a rank has some of the classes, and a score is `logit - peak - log_total`, over all of them.


def logit_totals(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's maximum, and its sum of `exp(logit - maximum)`."""
    maxima, totals = _columns(2, x)
    for part, _, logits in _chunks(x, weight, bias):
        torch.amax(logits, 1, True, out=maxima[part])
        logits -= maxima[part].clamp_min(torch.finfo(logits.dtype).min)  # all of a rank's classes may be masked out
        torch.sum(logits.exp_(), 1, True, out=totals[part])
    return maxima, totals


def chosen_scores(
    x: Tensor, weight: Tensor, bias: Tensor | None, peak: Tensor, log_total: Tensor, labels: Tensor
) -> Tensor:
    logits = (x.to(_wide(x)) * weight.T.index_select(0, labels[:, 0])).sum(1, keepdim=True)
    return (logits if bias is None else logits + bias[labels]).to(x.dtype) - peak - log_total


def head_gradients(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    peak: Tensor,
    log_total: Tensor,
    labels: Tensor,
    updates: Tensor,
    scale: Tensor,
    wants: list[bool],
) -> tuple[Tensor, ...]:
    """The gradient of the logits is `exp(scores)`, plus each row's update at its label, times `scale`."""
    gradients, totals = _Gradients(x, weight, wants), log_total.exp()
    updates, scale = updates[:, None] * totals, scale / totals
    scale_of_x = scale.add(scale, alpha=0)  # in eager an infinite scale meets both signs, and gives NaN
    for part, buffer, logits in _chunks(x, weight, bias):
        logits.sub_(peak[part]).exp_().scatter_add_(1, labels[part, None], updates[part])
        gradients.add(part, buffer, logits, scale[part], scale_of_x[part])
    return gradients.totals()


def _columns(count: int, x: Tensor) -> list[Tensor]:
    return [x.new_empty((len(x), 1), dtype=_wide(x)) for _ in range(count)]


_HEAD, _SCORES = "Tensor x, Tensor weight, Tensor? bias", "Tensor peak, Tensor log_total, Tensor labels"
define_operator(
    f"linear_cross_entropy({_HEAD}, Tensor target, int reduction, int ignored, bool[] wants)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    linear_cross_entropy,
    lambda x, weight, *rest: (
        *(x.new_empty((), dtype=_wide(x)) for _ in range(2)),
        *_Gradients(x, weight, rest[-1]).totals(),
    ),
)
define_operator(f"logit_totals({_HEAD}) -> (Tensor, Tensor)", logit_totals, lambda x, *_: _columns(2, x))
define_operator(f"chosen_scores({_HEAD}, {_SCORES}) -> Tensor", chosen_scores, lambda x, *_: _columns(1, x)[0])
define_operator(
    f"head_gradients({_HEAD}, {_SCORES}, Tensor updates, Tensor scale, bool[] wants) -> (Tensor, Tensor, Tensor)",
    head_gradients,
    lambda x, weight, *rest: _Gradients(x, weight, rest[-1]).totals(),
)
