"""The copies and launches that only a GPU spares, with values against eager."""

import pytest
import torch
import torch.nn.functional as F
from stand_in import values

import onerank
from onerank.lower.passes import order, regions, softmax, wide_gradients


@pytest.fixture(autouse=True)
def tiny_is_large(monkeypatch):
    monkeypatch.setattr(wide_gradients, "SENT_ALONE_BYTES", 1)
    monkeypatch.setattr(softmax, "_FEWEST_BYTES", 1)


def compared(scenario, tolerance=1e-5):
    """Holds `scenario(compile)` to eager. Returns the names of the ops that were left to fuse."""

    def noting(each, graph, run=order.run_pass):
        names.extend(op.traits.name.removeprefix("aten.") for op in graph.ops if op.traits and each is last)
        return run(each, graph)

    names, found, last = [], [], regions.group_regions
    with values.computed(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(order, "run_pass", noting)
        for compile in (lambda fn: onerank.compile(fn, fullgraph=True), lambda fn: fn):
            torch.manual_seed(0)
            found.append(scenario(compile))
        torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance, equal_nan=True)
    return names


def randn(*shape):
    return torch.randn(shape).cuda()


# A use of a weight, and the last op of its gradient, which is a cast where that is not widened.
LOOKUPS = {
    "product": (lambda w, t: F.linear(w.detach()[t], w), "onerank.wide_mm.default"),
    "alone": (lambda w, t: F.embedding(t, w, 3, scale_grad_by_freq=True), "embedding_dense_backward.default"),
    "tied": (lambda w, t: F.linear(F.embedding(t, w, 3), w), "_index_put_impl_.default"),
    "tied twice": (lambda w, t: F.linear(F.embedding(t, w) * F.embedding(t + 1, w, 3), w), "_index_put_impl_.default"),
    "added to itself": (lambda w, t: F.embedding(t, w + w), "_to_copy.default"),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_widened_gradient_of_tokens_that_overlap_in_memory(name):
    def gradient(weight, tokens):
        return torch.autograd.grad(use(weight.bfloat16(), tokens).float().sin().sum(), weight)

    def scenario(compile):
        tokens = torch.tensor([3, 1, 3, 7, 1, 0]).cuda().expand(2, 6)
        return compile(gradient)((randn(16, 8) / 2).requires_grad_(), tokens)

    use, last = LOOKUPS[name]
    assert compared(scenario, 5e-2)[-1] == last


def test_a_widened_gradient_of_rows_that_overlap_in_memory():
    def gradient(weight, tokens, rows):
        return torch.autograd.grad(F.embedding(tokens, weight.bfloat16()), weight, rows)

    def scenario(compile):
        return compile(gradient)(randn(4, 8).requires_grad_(), torch.arange(3).cuda(), randn(8).bfloat16().expand(3, 8))

    assert compared(scenario)[-1] == "embedding_dense_backward.default"


def updates(compile, kind, scale, **options):
    """Of two groups, one of which has an empty shard. The last gradients hold an infinity, and then a NaN."""

    def update():
        norm = scale(weights)
        optimizer.step()
        return norm

    weights = [randn(size).requires_grad_() for size in (3, 5, 8, 0, 2, 7)]
    optimizer = kind([{"params": weights[:2], "lr": 0.3}, {"params": weights[2:]}], 0.1, fused=True, **options)
    step, found = compile(update), []
    for first in (1, 100, torch.inf, torch.nan):
        for each in weights:
            each.grad = randn(len(each))
        weights[1].grad[0] = first
        found.append((step(), [(each.grad, each.detach().clone()) for each in weights]))
    return found


@pytest.mark.parametrize("foreach", [True, False])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_clipping_within_a_fused_update(kind, foreach):
    def clip(weights):
        return torch.nn.utils.clip_grad_norm_(weights, 8.0, foreach=foreach)

    names = compared(lambda compile: updates(compile, kind, clip, maximize=foreach, weight_decay=0.1))
    assert "_foreach_norm.Scalar" in names and not {"_foreach_mul_.Tensor", "mul_.Tensor"} & set(names)


def test_a_fused_update_is_not_given_a_scale_on_the_host():
    """The stand-in could read it there, and a GPU cannot."""

    def scale(weights):
        torch._foreach_mul_([each.grad for each in weights], factor)
        return factor * 1

    factor = torch.tensor(0.5)
    assert "_foreach_mul_.Tensor" in compared(lambda compile: updates(compile, torch.optim.SGD, scale))


@pytest.mark.parametrize("is_chained", [False, True])
def test_joined_launches(is_chained):
    def step(xs, ys):
        parts = [each / 3 for each in ys]
        for x, part in zip(xs, [parts[0], *xs] if is_chained else parts):
            x.add_(part)
        for y, x in zip(ys, xs):
            y.copy_(x)
        return parts, [torch.linalg.vector_norm(each, 1) for each in xs]

    def scenario(compile):
        xs, ys = ([randn(3, 4).T for _ in range(4)] for _ in range(2))
        return compile(step)(xs, ys), xs, ys

    names = compared(scenario)
    assert {"_foreach_div.Scalar", "_foreach_copy_.default", "_foreach_norm.Scalar"} <= set(names)
    assert ("_foreach_add_.List" in names) != is_chained


def test_work_on_scalars_beside_one_on_the_host():
    def step(x, count, wide, on_host):
        root, steps = (x * x + 1).sqrt(), (count * 3 + 2**40) // 7
        return steps, (root * on_host + 1).exp(), ((wide * 0.1 + 1 / 3) * 3 - wide * 0.3 - 1) * 1e9

    compared(lambda compile: compile(step)(randn(), torch.tensor(5).cuda(), randn().double(), torch.tensor(0.3)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_loss_of_logits_that_are_cast(dtype):
    def loss(logits, labels):
        return F.nll_loss(F.log_softmax(logits.to(dtype), 1, dtype=torch.float32), labels)

    names = compared(lambda compile: compile(loss)(randn(3, 16).bfloat16() * 5, torch.tensor([3, -100, 0]).cuda()))
    assert ("amax.default" in names) == (dtype == torch.float32)


def test_a_pinned_tensor_and_its_copy_stay_apart():
    def step(pinned, x):
        on_host = (x * 2).to("cpu", non_blocking=True)
        torch.cuda.synchronize()
        filled = torch.empty(4, pin_memory=True).copy_(pinned * 2)
        return pinned.pin_memory().clone().add_(1), filled, on_host.clone()

    def scenario(compile):
        results = compile(step)(pinned := torch.randn(4).pin_memory(), randn(4))
        return pinned, results, [each.is_pinned() for each in results]

    compared(scenario)
