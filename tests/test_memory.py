"""The head and its loss in chunks, recomputation, and the estimate of a program's peak memory."""

import pytest
import torch
import torch.nn.functional as F
from cluster import on_ranks
from support import assert_matches_eager, gradients, line, peak_bytes, place
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import loss_parallel

import onerank
from onerank.artifact import format as artifacts

ROWS, CLASSES = 2100, 2048


def batch():
    return torch.randn(ROWS, 16), torch.randint(CLASSES, (ROWS,)).index_fill(0, torch.arange(0, ROWS, 3), -100)


LOSSES = {
    "mean": (True, lambda logits, labels: F.cross_entropy(logits, labels)),
    "scaled sum": (True, lambda logits, labels: F.cross_entropy(logits.float(), labels, reduction="sum") / 999),
    "logits used again": (True, lambda logits, labels: F.cross_entropy(logits, labels) + logits.square().mean()),
    "rows compared": (False, lambda logits, labels: F.cross_entropy(logits - logits.mean(0), labels)),
    "smoothed": (True, lambda logits, labels: F.cross_entropy(logits, labels, label_smoothing=0.1)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_logits_that_only_go_into_the_loss_never_exist_whole(name):
    def step(model, x, labels):
        (loss := LOSSES[name][1](model(x), labels)).backward()
        return loss.detach()

    def scenario(compile):
        model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, CLASSES, bias=name == "mean"))
        (compiled := compile(step))(model, *batch())
        found = gradients(model)
        model.zero_grad()
        peaks.append(peak_bytes(compiled, model, *batch()))
        return found, gradients(model)

    peaks = []
    assert_matches_eager(scenario, "inductor")
    assert (peaks[1] < ROWS * CLASSES * 4 / 2) == LOSSES[name][0]


def marked(tensors):
    """With a number for each value that is not finite, so that NaN equals NaN."""
    return [each.nan_to_num(1e3, 2e3, -2e3) for each in tensors]


def test_ignored_rows_get_no_gradient_whatever_the_scale():
    def step(x, weight, labels, scale):
        loss = F.cross_entropy(F.linear(x, weight), labels, reduction="sum") * scale
        return loss.detach(), *torch.autograd.grad(loss, (x, weight))

    def scenario(compile):
        (x, labels), weight, compiled = batch(), torch.randn(CLASSES, 16).requires_grad_(), compile(step)
        overflowed, ignored = x.index_fill(0, torch.tensor(0), torch.inf), torch.full_like(labels, -100)
        calls = [(x, each, scale) for each in (labels, ignored) for scale in (0.01, torch.inf, torch.nan)]
        calls += [(overflowed, labels, 0.01), (overflowed, ignored, torch.inf)]
        return [marked(compiled(x.requires_grad_(), weight, each, torch.tensor(scale))) for x, each, scale in calls]

    assert_matches_eager(scenario, "inductor", tolerance=1e-4)


def test_a_compiled_head_passes_on_any_gradient_in_bfloat16_and_rejects_a_bad_label():
    def scenario(compile):
        def loss_of(x, labels):
            with torch.autocast("cpu"):
                return F.cross_entropy(head(x).float(), labels)

        head, (x, labels), compiled = nn.Linear(16, CLASSES), batch(), compile(loss_of)
        (loss := compiled(x.requires_grad_(), labels)).backward(torch.tensor(300.0))
        with pytest.raises(IndexError):
            compiled(x, labels + CLASSES)
        return loss.detach(), x.grad, gradients(head)

    assert_matches_eager(scenario, "inductor", tolerance=2e-2)


SHARDED_LOSSES = {
    "mean": (True, torch.float32, F.cross_entropy),
    "weighted rows": (True, torch.float32, lambda *args: F.cross_entropy(*args, reduction="none").square().mean() / 9),
    "bfloat16": (True, torch.bfloat16, F.cross_entropy),
    "cast": (True, torch.bfloat16, lambda logits, labels: F.cross_entropy(logits.float(), labels)),
    "logits used again": (True, torch.float32, lambda logits, labels: F.cross_entropy(logits, labels) + logits.mean()),
}


@pytest.mark.core
@pytest.mark.parametrize("name", SHARDED_LOSSES)
@on_ranks(2)
def test_under_loss_parallel_too(name):
    is_chunked, dtype, loss_of = SHARDED_LOSSES[name]

    def step(x, weight, bias, labels):
        with loss_parallel():
            loss = loss_of(F.linear(x, weight, bias), labels)
            found = torch.autograd.grad(ROWS * loss, (x, weight, bias))
        return marked(each.detach().full_tensor() for each in (loss, *found))

    def scenario(compile):
        x, labels = batch()
        weight, bias = torch.randn(2 * CLASSES, 16) / 4, torch.randn(2 * CLASSES)
        masked = bias.index_fill(0, torch.arange(CLASSES, 2 * CLASSES), -torch.inf)  # all the classes of one rank
        compiled, found = compile(step), []
        ignored = torch.full_like(labels, -100)
        for each, targets in ((bias, labels.where(labels < 0, 2 * labels)), (bias, ignored), (masked, labels)):
            leaves = zip((x, weight, each), (Replicate(), Shard(0), Shard(0)))
            arguments = [place(tensor.to(dtype), line(), where).requires_grad_() for tensor, where in leaves]
            found.append(compiled(*arguments, place(targets, line(), Replicate())))
        peaks.append(peak_bytes(compiled, *arguments, place(labels, line(), Replicate())))
        return found

    peaks = []
    assert_matches_eager(scenario, "inductor", tolerance=1e-4 if dtype == torch.float32 else 3e-2)
    assert (peaks[1] < ROWS * CLASSES * 4 / 2) == is_chunked


def test_recomputing_keeps_what_is_compared_and_what_the_caller_changes():
    def forward(x, weight, matrix):
        peaks = torch.linalg.vector_norm(F.gelu(hidden := x @ matrix), torch.inf, 1)
        return peaks.sum() + ((hidden * weight) @ matrix).sum() + (x.sin() @ matrix).sum()

    def scenario(compile):
        x, weight, matrix = leaves = [torch.randn(each).requires_grad_() for each in ((256, 128), 128, (128, 128))]
        matrix.data /= 16
        loss = compile(forward)(*leaves)
        x.data.mul_(2)
        weight.data.add_(1)
        return torch.autograd.grad(loss, leaves)

    assert_matches_eager(scenario, "inductor", tolerance=1e-3)


def test_recomputing_saves_memory_and_the_estimate_is_near(cache):
    def step(model, x):
        for layer in model:
            x = x + layer[1](F.silu(layer[0](x)) * 2)
        return torch.autograd.grad(x.sum(), list(model.parameters()))

    model, x = (
        nn.ModuleList(nn.ModuleList([nn.Linear(32, 256), nn.Linear(256, 32)]) for _ in range(6)),
        torch.ones(512, 32),
    )
    (compiled := onerank.compile(step, fullgraph=True))(model, x)
    (path,) = cache.iterdir()
    measured = peak_bytes(compiled, model, x)
    assert measured < 0.75 * peak_bytes(step, model, x)
    assert artifacts.from_bytes(path.read_bytes(), "").program.memory.peak == pytest.approx(measured, rel=0.1)
