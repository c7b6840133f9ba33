"""Draws a head, a loss and a way to train on them, and compares each call with eager.

`python tests/drawn_losses.py FIRST COUNT` prints each program that is wrong, or whose logits stay whole. To draw
something new, add lines to a table. They see the logits `z`, the labels `y` and the other tensors of `arguments`.
"""

import argparse
import contextlib
import math
import os
import random
import re
import sys
import tempfile
import textwrap
import traceback
from types import SimpleNamespace
from unittest import mock

import cluster  # noqa: F401, which has every pass verified
import torch
import torch.nn.functional as F
from support import logged
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import onerank
from onerank.graph.ir import Formula
from onerank.lower.passes import order
from onerank.lower.passes.losses import chunking, loops
from onerank.ops.chunks import IN_CHUNKS

SEQUENCES, LENGTH, WIDTH, CLASSES = 3, 50, 8, 150  # as many classes as rows, so that a mix-up raises nothing

HEADS = [
    "z = F.linear(x, p.weight)",
    "z = F.linear(x, p.weight, p.bias)",
    "z = F.linear(x.tanh(), p.weight) + p.bias",
    "z = x @ p.columns",
    "z = F.linear(x, p.weight.detach(), p.bias)",
    "z = F.linear(x.detach(), p.weight)",
    "z = F.linear(x + F.embedding(a.tokens, p.weight), p.weight)",
    "z = F.linear(x, p.weight.detach()) + 2 * (x[..., :2] @ p.columns[:2])",
]
OF_LOGITS = [
    "z = z.float()",
    "z = 3 * torch.tanh(z / 3)",
    "z = z / a.temperature",
    "z = z / a.host_temperature",
    "z = z * p.scale.exp()",
    "z = z / (w[..., None] + 1)",
    "z = z.clone(); z /= 0.7",
    "z = z * 1; z += p.bias[: z.size(-1)]",
    "z = z.masked_fill(a.banned[: z.size(-1)], -math.inf)",
    "z = z - z.detach().amax(-1, keepdim=True)",
    "z = z - z.mean(-1, keepdim=True)",
    "z = 4 * F.normalize(z, dim=-1)",
    "z = z - 0.3 * (y[..., None] == torch.arange(z.size(-1), device=z.device))",
    "z = z[..., :-3]",
    "z, y, w = z[..., :-1, :], y[..., 1:], w[..., 1:]; rows = (*rows, slice(None, -1))",
    "z, y, w = z[..., 5:, :].contiguous(), y[..., 5:], w[..., 5:]; rows = (*rows, slice(5, None))",
]
_FLAT, _SAFE = "z.flatten(0, -2), y.flatten()", "y.masked_fill(y == -100, 0)"
_TEACHER = "t = like(F.linear(x.detach().flip(-1), a.teacher), z, rows)"
OF_ROWS = [
    f"r = F.cross_entropy({_FLAT}, reduction='none').view(y.shape)",
    f"r = F.cross_entropy({_FLAT}, a.class_weights[: z.size(-1)].to(z.dtype), reduction='none').view(y.shape)",
    "r = F.cross_entropy(z.movedim(-1, 1), y, reduction='none')",
    f"r = -z.log_softmax(-1).gather(-1, {_SAFE}[..., None]).squeeze(-1)",
    f"r = z.logsumexp(-1) - z.gather(-1, {_SAFE}[..., None])[..., 0]",
    f"r = -z.flatten(0, -2).log_softmax(1)[torch.arange(y.numel(), device=y.device), {_SAFE}.flatten()].view(y.shape)",
    f"r = 1 - z.softmax(-1).gather(-1, {_SAFE}[..., None]).squeeze(-1)",
    "r = z.logsumexp(-1).square() / 9",
    "r = -(z.softmax(-1) * z.log_softmax(-1)).sum(-1)",
    "r = z.var(-1) + z[..., :4].sum(-1) / 9",
    f"{_TEACHER}; r = F.kl_div(z.log_softmax(-1), t.softmax(-1), reduction='none').sum(-1)",
    "r = z.log_softmax(-1).gather(-1, torch.stack([y.abs(), y.abs() // 2], -1)).mean(-1)",
    f"t = torch.full_like(z, 1e-3).scatter_(-1, {_SAFE}[..., None], 0.9); r = -(t * z.log_softmax(-1)).sum(-1)",
]
OF_NUMBERS = [
    "r = r * w",
    "r = r * (y != -100)",
    "r = torch.where(w > 0.3, r, 0)",
    "r = r.clone(); r *= w; r += 1",
    "r = r * 1; r[..., :2] = 0",
    "r = r * (1 - (-r.abs()).exp()) ** 2",
    "r = r - r.detach().mean() / 2",
    "r = r * r.detach().roll(1, -1).sigmoid()",
]
TOTALS = [
    "r.mean()",
    "r.sum() / (y != -100).sum()",
    "r[..., 1:].square().mean()",
    "-F.logsigmoid(r.mean(-1) / 4 - 1).sum()",
    "(r * r.detach().softmax(-1)).sum()",
]
LOSSES = [
    f"F.cross_entropy({_FLAT})",
    f"F.cross_entropy({_FLAT}, reduction='sum') / 99",
    f"F.cross_entropy({_FLAT}, label_smoothing=0.1)",
    f"F.cross_entropy({_FLAT}, a.class_weights[: z.size(-1)].to(z.dtype))",
    f"F.cross_entropy(z.flatten(0, -2), {_SAFE}.flatten(), ignore_index=0)",
    "F.cross_entropy(z.movedim(-1, 1), y)",
    "F.cross_entropy(z.movedim(-1, 1), y, label_smoothing=0.1)",
    "z.square().mean() / 9 + z.new_zeros(())",
]
METRICS = [
    "z.new_ones(2)",
    "(z.argmax(-1) == y).float().mean() + 1",
    "(z.topk(5).indices == y[..., None]).any(-1).float().mean() + 1",
    "z.detach().max()",
    "z.detach().softmax(-1).max(-1).values",
]
# Each compiles some function of `loss_of`, which gives the loss, the metric and the head's own logits.
_STEP = "def step(p, a):\n    {}\nrun = compile(step)"
_CALLER = "forward = compile(lambda p, a: loss_of(p, a)[:{}])\ndef run(p, a):\n    {}"
TRAINING = [
    _STEP.format("loss, metric, _ = loss_of(p, a); loss.backward(); return loss.detach(), metric"),
    _STEP.format("loss_of(p, a)[0].backward()"),
    _STEP.format("loss = loss_of(p, a)[0]; (loss * a.loss_scale).backward(); return loss.detach()"),
    _STEP.format("loss = loss_of(p, a)[0]; loss.backward(retain_graph=True); (loss / 2).backward()"),
    _STEP.format("loss = loss_of(p, a)[0]; (loss / (1 + loss.detach().abs())).backward(); return loss.detach()"),
    _STEP.format("for _ in range(2): loss_of(p, a)[0].backward(); a.w.mul_(0.5)"),
    _STEP.format("checkpoint(lambda: loss_of(p, a)[0], use_reentrant=False).backward()"),
    _STEP.format("with torch.no_grad(): return loss_of(p, a)[:2]"),
    _CALLER.format(2, "loss, metric = forward(p, a); (loss * a.loss_scale).backward(); return loss.detach(), metric"),
    _CALLER.format(1, "(loss,) = forward(p, a); p.weight.data.mul_(2); p.bias.data.neg_(); loss.backward()"),
]
LENGTHS = {"a longer batch": 64, "a shorter batch": 11}
CONDITIONS = ["ordinary", "all rows ignored", "an infinite row", "an infinite scale", "a bad label", *LENGTHS]
PRECISIONS = ["float32"] * 3 + ["float64", "bfloat16", "autocast"]


def source_of(seed):
    draw = random.Random(seed)
    lines = [draw.choice(HEADS), "logits, loss = z, 0", *draw.sample(OF_LOGITS, draw.choice([0, 1, 1, 2, 3]))]
    for _ in range(draw.choice([1, 1, 2])):
        if draw.random() < 0.4:
            lines.append(f"loss = loss + {draw.choice(LOSSES)}")
        else:
            lines += [draw.choice(OF_ROWS), *draw.sample(OF_NUMBERS, draw.randrange(3))]
            lines.append(f"loss = loss + {draw.choice(TOTALS)}")
    lines.append(f"return loss, ({draw.choice(METRICS)}).detach(), logits")
    return program(lines, draw.choice(TRAINING), draw.choice(PRECISIONS), is_flat=draw.random() < 0.4)


def program(lines, training=TRAINING[0], precision="float32", is_flat=False):
    return "\n".join(
        [
            f"PRECISION, IS_FLAT = {precision!r}, {is_flat}",
            "def loss_of(p, a):",
            "    x, y, w, rows = a.x, a.y, a.w, ()",
            "    with torch.autocast(x.device.type, torch.bfloat16, PRECISION == 'autocast'):",
            textwrap.indent("\n".join(lines), " " * 8),
            training,
        ]
    )


def like(other, logits, rows):
    """Another head's logits, cut as these have been."""
    for each in rows:
        other = other[..., each, :]
    return other[..., : logits.size(-1)]


def arguments(condition, dtype, is_flat, device):
    def floats(*shape):
        return torch.randn(shape).to(device, dtype)

    length = LENGTHS.get(condition, LENGTH)
    rows = (SEQUENCES * length,) if is_flat else (SEQUENCES, length)
    shapes = {"weight": (CLASSES, WIDTH), "columns": (WIDTH, CLASSES), "bias": (CLASSES,), "scale": ()}
    p = SimpleNamespace(**{name: (floats(*shape) / 3).requires_grad_() for name, shape in shapes.items()})
    x, y = floats(*rows, WIDTH), torch.randint(CLASSES - 9, rows).masked_fill(torch.rand(rows) < 0.2, -100)
    if condition == "all rows ignored":
        y.fill_(-100)
    if condition == "an infinite row":
        x.view(-1, WIDTH)[[0, -1, 77][torch.randint(3, ())], 3] = math.inf
    if condition == "a bad label":
        y.view(-1)[77] = CLASSES
    a = SimpleNamespace(x=x.requires_grad_(), y=y.to(device), w=floats(*rows).sigmoid(), teacher=floats(CLASSES, WIDTH))
    a.tokens, a.banned = torch.randint(CLASSES, rows).to(device), torch.arange(CLASSES).to(device) >= CLASSES - 6
    a.class_weights, a.temperature = floats(CLASSES).sigmoid(), 0.5 + length / 200
    a.host_temperature = torch.tensor(1.5, dtype=torch.float64)
    a.loss_scale = torch.tensor(math.inf if condition == "an infinite scale" else 3.0).to(device)
    return p, a


@contextlib.contextmanager
def small_chunks():
    """Small logits are chunked too, on either back end. Gives the graphs that the pass makes."""
    graphs, run_pass = [], order.run_pass

    def watched(each, graph):
        graph = run_pass(each, graph)
        graphs.extend([graph] * (each is chunking.chunk_losses))
        return graph

    fusing = tuple(each for each in order._ONLY_WITH_INDUCTOR if each is not chunking.chunk_losses)
    with (
        mock.patch.multiple(order, run_pass=watched, _ONLY_WITH_INDUCTOR=fusing),
        mock.patch.object(chunking, "_FEWEST_BYTES", 1),
        mock.patch.dict(loops._FEWEST_ROWS, cpu=64, cuda=64),
    ):
        yield graphs


def loops_in(graph):
    return [op for op in graph.ops if op.target is IN_CHUNKS]


def is_chunked(graph):
    """Whether it has a loop, and makes nothing of the logits' size. A size that varies counts as 100."""
    counts = (math.prod(100 if isinstance(n, Formula) else n for n in e.shape) for op in graph.ops for e in op.values)
    return bool(loops_in(graph)) and max(counts) < 5000


def outcomes(source, compile, conditions, device):
    names = {"torch": torch, "F": F, "math": math, "checkpoint": checkpoint, "like": like, "compile": compile}
    exec(source, names)
    dtype = getattr(torch, names["PRECISION"].replace("autocast", "float32"))
    for seed, condition in enumerate(conditions):
        torch.manual_seed(seed)
        p, a = arguments(condition, dtype, names["IS_FLAT"], device)
        try:
            yield tree_leaves([names["run"](p, a), a.w, *(each.grad for each in (a.x, *vars(p).values()))])
        except (IndexError, RuntimeError) as error:
            if condition != "a bad label" or isinstance(error, onerank.Error) or "out of" not in str(error):
                raise
            yield ["rejected"]


def assert_close(ours, theirs, tolerance):
    """Relative to the whole tensor. The order of a sum decides between infinity and NaN, so those count as one."""
    if not isinstance(theirs, torch.Tensor):
        assert ours == theirs
        return
    assert (ours.shape, ours.dtype, ours.stride()) == (theirs.shape, theirs.dtype, theirs.stride())
    ours, theirs = ours.detach().cpu(), theirs.detach().cpu()
    assert torch.equal(ours.isfinite(), theirs.isfinite()), "other values are finite"
    ours, theirs = (each.double().nan_to_num(0, 0, 0) for each in (ours, theirs))
    assert (error := (ours - theirs).norm()) <= tolerance * (theirs.norm() + 0.05), f"{error} of {theirs.norm()}"


def check(source, backend="eager", conditions=CONDITIONS, device="cpu"):
    """Gives the graph of each program, once its losses are chunked."""
    tolerance = 1e-4 if re.search("= 'float(32|64)'", source) else 0.06
    wanted = list(outcomes(source, lambda fn: fn, conditions, device))
    with small_chunks() as graphs, logged() as lines:
        got = outcomes(source, lambda fn: onerank.compile(fn, backend=backend, fullgraph=True), conditions, device)
        for condition, ours, theirs in zip(conditions, got, wanted):
            try:
                for pair in zip(ours, theirs, strict=True):
                    assert_close(*pair, tolerance)
            except (AssertionError, ValueError) as error:
                raise AssertionError(f"with {condition}, in\n{source}") from error
    assert not [each for each in lines if "cannot fuse" in each], lines
    return graphs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int)
    parser.add_argument("--backend", choices=["eager", "inductor"], default="eager")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda also works under tests/cuda/run")
    options, failed = parser.parse_args(), 0
    computing = contextlib.nullcontext
    if "STAND_IN_FOLDER" in os.environ:
        from stand_in.values import computed as computing
    conditions = [each for each in CONDITIONS if options.device == "cpu" or each != "a bad label"]
    for seed in range(options.first, options.first + options.count):
        with tempfile.TemporaryDirectory() as os.environ["ONERANK_CACHE_DIR"], computing():
            try:
                graphs = check(source := source_of(seed), options.backend, conditions, options.device)
                assert all(map(is_chunked, graphs)), f"the logits stay whole in\n{source}"
            except Exception as error:
                failed += 1
                print(f"seed {seed}:", *traceback.format_exception(error, limit=-3), flush=True)
    print(f"{failed} of {options.count} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
