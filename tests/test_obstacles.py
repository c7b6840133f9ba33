"""What each pass must leave alone. A program that the pass does change is edited in one place, and then it must not.

Programs are only traced, so a case costs milliseconds. Many edited losses still run in chunks, so those are run too.
"""

import collections
import dataclasses
import functools
import math
import textwrap
from unittest import mock

import pytest
import torch
from drawn_losses import assert_close, loops_in, small_chunks
from support import replayed

from onerank.graph import ir
from onerank.graph.verifier import verify
from onerank.lower.passes.fusible import is_fusible
from onerank.lower.passes.recompute import recompute
from onerank.lower.passes.regions import cut_regions, group_regions
from onerank.ops.basic import SUSPEND

aten = torch.ops.aten
N = 128


@torch.library.custom_op("obstacles::reduce", mutates_args=())
def reduce(x: torch.Tensor, how: str) -> torch.Tensor:
    """Stands for an all-reduce, and becomes one in a graph that is only traced."""
    return x.clone()


@torch.library.custom_op("obstacles::mul", mutates_args=())
def custom_mul(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


reduce.register_fake(lambda x, how: torch.empty_like(x))
custom_mul.register_fake(torch.empty_like)


def barrier():
    torch.backends.cuda.matmul.allow_tf32 = not (before := torch.backends.cuda.matmul.allow_tf32)
    torch.ones(1).sum()
    torch.backends.cuda.matmul.allow_tf32 = before


class Function(torch.autograd.Function):
    """Adds up `y`, and has `use(y, gradient)` for its backward pass."""

    @staticmethod
    def forward(ctx, y, use):
        ctx.y, ctx.use = y.detach(), use
        return y.sum()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.use(ctx.y, gradient), None


NAMES = {each.__name__: each for each in (math, torch, barrier, Function)}
NAMES |= {"aten": aten, "N": N, "reduce": reduce, "custom_mul": custom_mul}


@functools.cache
def traced(source, parameters, shapes, learns=False):
    """The pruned graph. `shapes` has one for each parameter, and a parameter whose name starts with `i` is an index."""
    graphs, scope = [], dict(NAMES)
    exec(f"def step({parameters}):\n{textwrap.indent(textwrap.dedent(source), '    ')}", scope)
    arguments = [
        torch.zeros(shape, dtype=torch.int64) if name.startswith("i") else torch.zeros(shape, requires_grad=learns)
        for name, shape in zip(parameters.split(", "), shapes, strict=True)
    ]
    with mock.patch(
        "onerank.lower.passes.order.run_pass", lambda each, graph: graphs.append(each(graph)) or graphs[-1]
    ):
        replayed(scope["step"]).capture(*arguments)
    collective, placeholder = ir.Collective("all_reduce", "world"), torch.ops.obstacles.reduce.default
    ops = [dataclasses.replace(op, target=collective) if op.target is placeholder else op for op in graphs[0].ops]
    return dataclasses.replace(graphs[0], ops=ops)


def edited(source, edit):
    """`edit` is some `old -> new`, with ` && ` between them."""
    for old, new in (each.split(" -> ") for each in edit.split(" && ") if each):
        assert old in source, old
        source = source.replace(old, new)
    return source


def lines(text):
    return textwrap.dedent(text).strip().splitlines()


def added(each_pass, graph):
    """The families of the ops that the pass has made."""
    verify(after := each_pass(graph), graph)
    now, before = (collections.Counter(op.traits.family for op in each.ops if op.traits) for each in (after, graph))
    return now - before


LOSS = """
    kept = None; logits = torch.addmm(bias, x, w.t())
    scores = logits.log_softmax(1)
    loss, total = aten.nll_loss_forward(scores, i, None, 1, -100)
    first = aten.nll_loss_backward(one, scores, i, None, 1, -100, total)
    g = aten._log_softmax_backward_data(first, scores, 1, scores.dtype)
    return loss, g @ w, g.t() @ x, g.sum([0], True), kept
"""
HALF = "(bias, x, w.t()) -> (bias.half(), x := x.half(), (w := w.half()).t())"
CAST = "torch.addmm(bias, x, w.t()) -> torch.addmm(bias.bfloat16(), x := x.bfloat16(), (w := w.bfloat16()).t()).float()"
CAST += " && return -> g = g.bfloat16(); return"
LOSS_EDITS = f"""
    i, None, 1 -> i, bias, 1
    None, 1, -100 -> None, 0, -100 && (one, -> (bias,
    , i, -> , j, && kept = None -> kept = None; j = i.flip(0)
    log_softmax(1) -> log_softmax(0)
    scores, 1, scores.dtype -> scores, 0, scores.dtype
    logits.log_softmax -> logits.t().log_softmax
    logits.log_softmax -> logits.view(2, -1, N).log_softmax && (1) -> (-1).view(N, N)
    logits.log_softmax(1) -> logits.view(N // 2, -1).log_softmax(1).view(N, N)
    logits.log_softmax(1) -> logits.view(N // 2, 2, N).log_softmax(1).view(N, N)
    scores = -> kept = logits; scores =
    scores = -> kept = logits + 1; scores =
    loss, total = -> kept = scores + 1; loss, total =
    g = aten -> kept = first + 1; g = aten
    return -> kept = g + 1; return
    return -> kept = g; return
    -100, total -> 0, total
    -100, total -> -100, one
    (first, scores, 1 -> (first.t(), scores, 1
    (first, scores, 1 -> (first, scores.t(), 1
    loss, total = -> x.add_(1); loss, total =
    return -> w.add_(1); return
    return -> one.add_(1); return
    return -> i.add_(1); return
    first = -> total.add_(1); first =
    w.t()) -> w.t(), alpha=2)
    addmm(bias, -> addmm(bias[:, None],
    torch.addmm(bias, x, w.t()) -> torch.addmm(bias, x, w.t()).sin()
    kept = None -> kept = None; x, i = x[:64], i[:64]
    kept = None -> kept = None; x, w = x.repeat(1, 200), w.repeat(1, 200)
    g @ w -> g @ x
    g @ w -> g.t() @ w
    g @ w -> g[:9] @ w
    g @ w -> g[:1].expand(N, N) @ w
    g @ w -> g @ w[:, :8]
    g.sum([0] -> g.sum([1]
    g.sum([0] -> g.view(N // 2, -1).sum([0]
    logits.log_softmax -> logits.view(N // 2, -1).log_softmax && , i, -> , i[::2], && return -> g = g.view(N, N); return
    log_softmax(1) -> log_softmax(1).view(N // 2, -1) && , i, -> , i[::2], && return -> g = g.view(N, N); return
    {CAST} && g.bfloat16() -> g.double() && g @ w, g.t() @ x, -> None,
    g.sum([0] -> g.t().sum([0]
    [0], True -> [0], True, dtype=torch.float64
    g.sum([0], True) -> g.amax([0], True)
    {HALF} && log_softmax(1) -> float().log_softmax(1) && return -> g = g.half(); return
    {CAST} && .float() -> .double() && (one, -> (one.double(),
    {CAST} && logits = torch -> logits = (kept := torch && ).float() -> )).add(1).float()
    {CAST} && logits = torch -> logits = (h := torch && ).float() -> )).float(); kept = h + 1
    {CAST} && g.bfloat16() -> g.t().bfloat16()
    {CAST} && ).float() -> ).t().float()
    {CAST.replace("bfloat16", "double")}
"""


def run_in_chunks(source, parameters, shapes):
    """How many loops it has. Whatever that number, its results and its arguments must end as in eager."""

    def outcome(step):
        torch.manual_seed(0)
        arguments = [
            torch.randint(N - 1, shape) if name == "i" else torch.rand(shape) + 0.5 * (len(shape) < 2)
            for name, shape in zip(parameters.split(", "), shapes, strict=True)
        ]
        return [*step(*arguments), *arguments]

    exec(f"def step({parameters}):\n{textwrap.indent(textwrap.dedent(source), '    ')}", scope := dict(NAMES))
    wanted = outcome(scope["step"])
    with small_chunks() as graphs:
        got = outcome(replayed(scope["step"]))
    for ours, theirs in zip(got, wanted, strict=True):
        assert_close(ours, theirs, 0.06 if "float16" in source or "half" in source else 1e-4)
    return len(loops_in(graphs[0]))


def loops_of_loss(edit):
    return run_in_chunks(edited(LOSS, edit), "x, w, bias, i, one", ((N, 16), (N, 16), (N,), (N,), ()))


@pytest.mark.parametrize("edit", ["", CAST])
def test_a_loss_takes_one_loop(edit):
    assert loops_of_loss(edit) == 1


@pytest.mark.parametrize("edit", lines(LOSS_EDITS))
def test_an_edited_loss_is_right(edit):
    assert loops_of_loss(edit) <= 2


SHARDED_LOSS = """
    kept = None; logits = x @ w.t()
    peak = reduce(logits.amax([1], True), "max")
    shifted = logits - peak
    log_total = reduce(shifted.exp().sum([1], True), "sum").log()
    scores = shifted - log_total
    chosen = scores.gather(1, i[:, None])
    zeros = torch.zeros_like(scores)
    zeros.index_put_((torch.arange(N), i), updates)
    g = (zeros + scores.exp()) * scale
    return chosen, g @ w, g.t() @ x, kept
"""
FORWARD = "g @ w, g.t() @ x, -> None,"
NARROWED = "x @ w.t() -> ((x := x.bfloat16()) @ (w := w.bfloat16()).t()).float() && * scale -> * scale.bfloat16()"
NARROWED += " && shifted - log_total -> (shifted - log_total).to(x.dtype) && updates) -> updates.bfloat16())"
SHARDED_EDITS = f"""
    amax([1] -> amax([0]
    amax([1], True) -> amax([1])
    "max" -> "sum"
    reduce(logits.amax([1], True), "max") -> logits.amax([1], True).clamp_min(0)
    reduce(logits.amax([1], True), "max") -> reduce(kept := logits.amax([1], True), "max"); kept = kept + 1
    logits - peak -> peak - logits
    logits - peak -> logits.sub(peak, alpha=2)
    logits - peak -> logits - peak.t()
    shifted.exp() -> shifted.t().exp()
    exp().sum -> exp().t().sum
    sum([1] -> sum([0]
    sum([1], True -> sum([1], True, dtype=torch.float32
    shifted - log_total -> log_total - shifted
    shifted - log_total -> shifted - log_total.t()
    shifted - log_total -> shifted - 2
    shifted - log_total -> (shifted - log_total).bfloat16() && updates) -> updates.bfloat16())
    gather(1, -> gather(0,
    scores.gather -> scores.t().gather
    i[:, None] -> i[:, None].expand(N, 2)
    scores.gather(1, i[:, None]) -> scores.index_select(1, i[:1]) && {FORWARD}
    shifted - log_total -> (shifted - log_total).double() && updates) -> updates.double()) && {FORWARD}
    zeros.index_put_((torch.arange(N), i) -> aten.index_put_(zeros, (torch.arange(N), None)
    amax([1] -> amax([0] && {FORWARD} && i[:, None] -> i[None]
    chosen = -> w.add_(1); chosen = && {FORWARD}
    chosen = -> kept = log_total.add_(1); chosen = && {FORWARD}
    zeros = -> kept = log_total.add_(1); zeros =
    zeros = -> barrier(); zeros =
    zeros_like(scores) -> zeros_like(scores.t())
    scores.exp() -> scores.t().exp()
    scores.exp()) * scale -> (kept := scores.exp())) * scale; kept = kept + 1
    zeros + scores.exp() -> zeros.add(scores.exp(), alpha=2)
    zeros.index_put_ -> zeros.t().index_put_
    updates) -> updates, True)
    (torch.arange(N), i) -> (torch.arange(N),)
    zeros.index_put_((torch.arange(N), i) -> aten.index_put_(zeros, (None, i)
    torch.arange(N) -> i
    torch.arange(N) -> torch.arange(-1, N - 1)
    zeros.index_put_((torch.arange(N) -> (rows := torch.arange(N)).zero_(); zeros.index_put_((rows
    updates) -> updates[0])
    N), i) -> N), i[:1])
    N), i) -> N), i.int())
    * scale -> * scale.t()
    (zeros + scores.exp()) * -> (zeros + scores.exp()).t() *
    g = -> updates.add_(1); g =
    {NARROWED} && .float() -> .detach() && ).to(x.dtype) -> ) && w.bfloat16() -> w.bfloat16().repeat(2, 1)
    {NARROWED} && (shifted - log_total).to -> (shifted - log_total).t().to
"""


def loops_of_sharded_loss(edit):
    return run_in_chunks(edited(SHARDED_LOSS, edit), "x, w, i, updates, scale", ((N, 16), (N, 16), (N,), (N,), (N, 1)))


@pytest.mark.parametrize("edit", ["", NARROWED, FORWARD])
def test_a_sharded_loss_is_chunked(edit):
    assert loops_of_sharded_loss(edit)


@pytest.mark.parametrize("edit", lines(SHARDED_EDITS))
def test_an_edited_sharded_loss_is_right(edit):
    assert loops_of_sharded_loss(edit) <= 3


STEP = """
    h = x @ x; y = (h * scale).sin()
    loss = Function.apply(y, lambda y, g: g * y)
    return torch.autograd.grad(loss, (x, scale))
"""
CALLERS = "torch.autograd.grad(loss, (x, scale)) -> loss"
RECOMPUTED = f"""
    g * y -> g * y
    g * y -> (g * y).sign()
    g * y -> g * reduce(y, "sum")
    {CALLERS}
    {CALLERS} && g * y -> (g * y).sign()
"""
NOT_RECOMPUTED = f"""
    g * y -> g * (y == 1)
    g * y -> g * (y.abs() == 1)
    g * y -> g * ((y @ y) == 1)
    g * y -> g * (reduce(y, "sum") == 1)
    g * y -> g * (y * torch.ones_like(y[0, 0]) == 1)
    g * y -> g * y.int()
    g * y -> g * y.sign()
    g * y -> g * y.div(2, rounding_mode="floor")
    g * y -> g * y.view(torch.int32)
    g * y -> g * custom_mul(y)
    g * y -> g * torch.cond(g > 0, torch.sign, torch.floor, (y,))
    g * y -> g * (y * ones == 1) && h = -> ones = torch.ones_like(x); h =
    g * y -> g * (y * ones == 1) && h = -> ones = x.detach()[0, 0].exp(); h =
    g * y -> g * (y * ones == 1) && h = -> ones = torch.ones_like(x[0, 0]) * 2; h =
    return -> y.data.add_(1); return
    return -> h.data.add_(1); return && (h * scale).sin() -> h.sin() && (x, scale) -> x
    {CALLERS} && (h * scale).sin() -> x.sin()
    {CALLERS} && (h * scale).sin() -> h.sin() && return loss -> return loss, h
    {CALLERS} && return loss -> return loss, y
    h = x @ x -> h = (x @ x)[:64]
"""


def recomputed(edit):
    graph = traced(edited(STEP, edit), "x, scale", ((256, 256), (256,)), learns=True)
    return added(recompute, graph)


@pytest.mark.parametrize("edit", lines(RECOMPUTED))
def test_a_cheap_result_is_recomputed(edit):
    assert "sin" in recomputed(edit)


@pytest.mark.parametrize("edit", lines(NOT_RECOMPUTED))
def test_a_cheap_result_is_kept(edit):
    assert "sin" not in recomputed(edit)


@pytest.mark.parametrize(
    ("forward", "family"),
    [("h.long() * scale + h", "_to_copy"), ("(h * scale).sum(0) * h", "sum"), ("(h * scale) ** 1.5", "pow")],
)
def test_only_cheap_continuous_fusible_ops_are_recomputed(forward, family):
    assert family not in recomputed(f"(h * scale).sin() -> {forward}")


@pytest.mark.parametrize("change", [{"strides": (2,)}, {"dtype": torch.int32}, {"shape": (ir.Formula("n"),)}])
def test_no_snapshot_is_taken_of_a_strided_input_or_of_ints(change):
    graph = traced(edited(STEP, CALLERS), "x, scale", ((256, 256), (256,)), learns=True)
    with mock.patch.multiple(graph.inputs["scale"], **change):
        assert "_foreach_mul" not in added(recompute, graph)


def test_a_small_input_is_recomputed_from_as_it_was_in_the_forward_pass():
    graph = traced(edited(STEP, CALLERS), "x, scale", ((256, 256), (256,)), learns=True)
    ops = recompute(graph).ops
    cut = next(at for at, op in enumerate(ops) if op.target is SUSPEND)
    again = next(op for op in ops[cut:] if op not in graph.ops)
    assert ops[cut - 1].args[0] == [graph.inputs["scale"]] and again.args[1] is ops[cut - 1].values[0]


UNFUSIBLE = """
    custom_mul(x)
    x.tan()
    x[0, 0] + 1
    torch.stack([x[0, 0], x[0, 1]])
    torch.cat([x] * 13)
    x.to(torch.uint8)
    x[:0] + 1
    x.to("meta")
    torch.ones(4, device="meta") + 1
    x[0].add_(1)
    torch.view_as_complex(x.view(-1, 2)).conj().imag.clone()
    (x > 0) + (x > 0)
    x // 2
    i // -2
    i // i
    i % 0
    x.div(2, rounding_mode="trunc")
    x[i > 0]
    x**0.5
    x**x
    i**2
    x.norm(1, 0)
    i << 64
    i << -1
    i << i
    aten.nll_loss_backward(x[0, 0], x, i, x[0], 1, -100, x[0, 0])
    aten.nll_loss_backward(x[0, 0], x[0], i[0], None, 1, -100, x[0, 0])
    torch.arange(0.0, 1.0, 0.1)
    torch.add(x, 1, out=x)
    x.clamp(x.sum().item())
    x.div(x.sum().item(), rounding_mode=None)
    x.new_zeros(4).fill_(x.sum().item())
    i + math.floor(x.sum().item())
"""


def last_op(expression):
    return traced(f"return {expression}", "x, i", ((4, 4), (4,))).ops[-1]


@pytest.mark.parametrize("expression", lines(UNFUSIBLE))
def test_an_op_is_not_fusible(expression):
    assert not is_fusible(last_op(expression))


@pytest.mark.parametrize("expression", ["x * x.sum().item()", "i + i.sum().item()", "(x > 0) & (i > 0)"])
def test_an_op_is_fusible(expression):
    assert is_fusible(last_op(expression))


def test_an_op_that_keeps_its_place_or_does_more_than_to_compute_is_not_fusible():
    op = last_op("x.add_(1)")
    shared = dataclasses.replace(op.written[0], alias="storage of i")
    measured = ir.Size(ir.Symbol("n"), op.written[0], "size(0)")
    assert is_fusible(op)
    for change in ({"is_barrier": True}, {"written": (shared,)}, {"sizes": (measured,)}, {"kwargs": {"pin_memory": 1}}):
        assert not is_fusible(dataclasses.replace(op, **change))


@pytest.mark.parametrize(
    ("expression", "unfused"),
    [
        ("(x * x.cos() - x.sin()) / x", ["cos", "mul", "sin", "sub", "div"]),
        ("(x * x.cos() - x.sin()) / 2", []),
        ("(x * x.cos() - x.sin()) * x", []),
        ("(x * x - x.exp()) / x", []),
    ],
)
def test_sines_that_cancel_before_a_division_are_not_fused(expression, unfused):
    graph = cut_regions(group_regions(traced(f"return {expression}, x.abs() + 1", "x", ((4,),))))
    assert sorted(op.traits.family for op in graph.ops if op.traits) == sorted(unfused)
