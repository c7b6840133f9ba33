"""A model's head and its cross entropy, some rows at a time, so that the logits never exist whole."""

import torch

Tensor = torch.Tensor
_MEAN = 1  # among PyTorch's codes for reductions
_FEWEST_ROWS = 512  # with fewer, adding to the weight's gradient would take longer than the products


def _rows_at_once(rows: int, width: int) -> int:
    return min(rows, max(_FEWEST_ROWS, width // 4))


def workspace_bytes(rows: int, width: int, classes: int, dtype: torch.dtype) -> int:
    chunk = _rows_at_once(rows, width) * classes
    return chunk * dtype.itemsize + (0 if dtype.itemsize >= 4 else 4 * chunk + 6 * width * classes)


def linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, reduction: int, ignored: int, wants: list[bool]
) -> tuple[Tensor, ...]:
    """For the logits `x @ weight + bias`: the loss, the number of rows that count, and the loss's gradients.

    Those are for `x`, `weight.T` and `bias`, and each is empty unless `wants` asks for it.
    """
    (rows, width), classes, wide = x.shape, weight.size(1), torch.promote_types(x.dtype, torch.float32)
    counts = target != ignored
    total, labels = counts.sum().to(wide), (target * counts)[:, None]
    shares = torch.where(counts, 1 / total if reduction == _MEAN else torch.ones_like(total), 0)[:, None]
    loss, of_x = x.new_zeros((), dtype=wide), x.new_empty((rows * wants[0], width))
    of_weight, of_bias = (x.new_zeros(shape, dtype=wide) for shape in ((classes * wants[1], width), classes * wants[2]))
    buffer = x.new_empty((_rows_at_once(rows, width), classes))
    for start in range(0, rows, len(buffer)):
        part = slice(start, start + len(buffer))
        logits = buffer[: len(x[part])]
        torch.mm(x[part], weight, out=logits) if bias is None else torch.addmm(bias, x[part], weight, out=logits)
        scores = logits.to(wide)
        scores -= scores.amax(1, keepdim=True)
        chosen = torch.nn.functional.nll_loss(scores, target[part], ignore_index=ignored, reduction="none")
        sums = scores.exp_().sum(1, keepdim=True)
        loss += torch.where(counts[part], chosen + sums[:, 0].log(), 0).sum()
        # The gradient of the logits is `scores * scale`. Scaling the products' small operands spares a pass.
        scores.scatter_add_(1, labels[part], -sums)
        scale = shares[part] / sums
        if wants[2]:
            of_bias.addmv_(scores.T, scale[:, 0])
        logits.copy_(scores)
        if wants[0]:
            torch.mm(logits, weight.T, out=of_x[part]).mul_(scale)
        if wants[1] and x.dtype == wide:
            of_weight.addmm_(logits.T, x[part] * scale)
        elif wants[1]:
            of_weight += logits.T @ (x[part] * scale).to(x.dtype)
    return loss / total if reduction == _MEAN else loss, total, of_x, of_weight.to(x.dtype), of_bias.to(x.dtype)
