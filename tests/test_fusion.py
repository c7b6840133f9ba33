"""Every operator that may be fused, against eager, on special values too."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_eager, both_backends
from torch._inductor import lowering
from torch.autograd import forward_ad

import onerank
from onerank.lower.codegen import kernels
from onerank.lower.passes import fusible, needless_copies, regions
from onerank.ops import aten as definitions

FINITE = [0.0, -0.0, 1e-30, -1e-30, 1e-6, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -3.0, 20.0, -20.0, 100.0, -100.0, 1e4]
FLOATS = [*FINITE, 1e30, -1e30, math.inf, -math.inf, math.nan]
INTS = [0, 1, -1, 2, -2, 7, -7, 255, 2**31 - 1, -(2**31)]
aten = torch.ops.aten


def named(names, form):
    return {name: lambda a, b, name=name: form(getattr(torch, name), a, b) for name in names.split()}


def small_or_infinite(a):
    """Where large terms cancel, rounding is all that is left."""
    return a.where(a.abs() < 4, a * math.inf)


# Each takes two matrices, in which every value meets every other.
OF_ANY = {
    **named("abs neg clone relu zeros_like ones_like logical_not isnan isinf", lambda op, a, b: op(a)),
    **named("add sub mul maximum minimum eq ne lt le gt ge logical_and logical_or", lambda op, a, b: op(a, b)),
    **named("amax amin any all", lambda op, a, b: op(torch.stack([a, b]), 0)),
    **named("max min", lambda op, a, b: (op(a), op(a[:3, 1:5]))),
    **named("tril triu", lambda op, a, b: op(a, 1)),
    "with numbers": lambda a, b: (a + 2, 3 - a, a * 2.5, a / 4, a == 1, torch.add(a, b, alpha=2)),
    "div": lambda a, b: a / b,
    "where": lambda a, b: (torch.where(a > b, a, b), a.masked_fill(b > 0, 3)),
    "clamp": lambda a, b: (a.clamp(-1, 2), a.clamp_min(0), a.clamp_max(1), a.clamp(b, b + 1)),
    "moves": lambda a, b: (torch.cat([a, b], 1), a.flip(0), a.repeat(2, 1), F.pad(a, (1, 2), value=3), a[[1, -1]]),
    "fills": lambda a, b: (a.clone().fill_(2), a.clone().zero_(), a.clone().copy_(b[0]), torch.full_like(a, 3)),
    "new": lambda a, b: (a.new_zeros(3), a.new_ones(3), a.new_full((3,), 2), torch.arange(1, 9, 2)),
    "factories": lambda a, b: (torch.zeros(3), torch.ones(3), torch.full((3,), 2)),
    "empty": lambda a, b: [
        each.copy_(a)
        for each in (
            torch.empty(a.shape),
            torch.empty_like(a),
            torch.empty_strided(a.shape, a.stride()),
            a.new_empty(a.shape),
            a.new_empty_strided(a.shape, a.stride()),
        )
    ],
    "casts": lambda a, b: (a.double(), a.half(), a.bfloat16(), a.bool()),
    "of views": lambda a, b: (
        aten.select_backward(a[0], a.shape, 0, 1),
        aten.slice_backward(a[:2], a.shape, 0, 1, 3, 1),
    ),
}
OF_FLOATS = {
    **named("ceil floor cos sin erf exp expm1 log log1p reciprocal rsqrt sqrt sigmoid tanh", lambda op, a, b: op(a)),
    **named("softmax log_softmax sum mean", lambda op, a, b: op(torch.stack([a, b], -1), -1)),
    **named("addcmul addcdiv", lambda op, a, b: [op(a, a, b, value=each) for each in (0.5, 1e-25)]),
    "activations": lambda a, b: (F.silu(a), F.gelu(a), F.gelu(a, approximate="tanh"), F.leaky_relu(a)),
    "pow": lambda a, b: (a**1.0, a**2, a**3, a**-1),
    "lerp": lambda a, b: (a.lerp(b, 0.1), a.lerp(b, 0.9), a.lerp(b, torch.ones_like(a) / 4)),
    "rounded fills": lambda a, b: [
        (each.double() - 0.1) * 1e4
        for each in (
            torch.full_like(a, 0.1),
            a.new_full((3,), 0.1),
            a.masked_fill(b > 0, 0.1),
            F.pad(a, (1, 0), value=0.1),
        )
    ],
    "norm": lambda a, b: torch.stack([a, b], -1).norm(dim=-1),
    "safe softmax": lambda a, b: aten._safe_softmax(torch.stack([a, b], -1), -1),
    "nll": lambda a, b: [
        aten.nll_loss_backward(each, b, torch.arange(len(a)) % 5, None, reduction, 3, a[7, 0] * 4)
        for reduction, each in enumerate((a[:, 0], a[9, 0], a[19, 0]))
    ],
    "mse": lambda a, b: (F.mse_loss(a, b, reduction="none"), aten.mse_loss_backward(a, a, b, 0)),
    "backward of activations": lambda a, b: (
        *(op(a, b) for op in (aten.sigmoid_backward, aten.tanh_backward, aten.silu_backward, aten.gelu_backward)),
        aten.gelu_backward(a, b, approximate="tanh"),
        aten.threshold_backward(a, b, 0),
        aten.native_dropout_backward(a, b > 0, 2.0),
    ),
    "backward of softmax": lambda a, b: [
        op(torch.stack([small_or_infinite(a), a.sign()], -1), torch.stack([b, b.flip(1)], -1).clamp(max=1), -1, a.dtype)
        for op in (aten._softmax_backward_data, aten._log_softmax_backward_data)
    ],
}
OF_INTS = {
    **named("bitwise_and bitwise_or bitwise_xor", lambda op, a, b: op(a, b)),
    "bits": lambda a, b: (~a, a << 3, a >> 31, a.sum(0)),
    "quotients": lambda a, b: (a // 3, a % 7, a.div(3, rounding_mode="trunc")),
    "random": lambda a, b: torch.ops.onerank.random_words(a.long(), b[0, 1].int(), b[0, 2].int()),
}


def layer_norm(a, b):
    x = a.clamp(-100, 100) + b.nan_to_num().clamp(-9, 9)
    out, mean, scale = aten.native_layer_norm(x, x.shape[1:], None, None, 1e-5)
    return out, aten.native_layer_norm_backward(x.cos(), x, x.shape[1:], mean, scale, None, None, [True, False, False])[
        0
    ]


def compare(cases, values, dtype, tolerance, monkeypatch):
    """Returns the operators that were fused."""
    fused = set()

    def noting(graph):
        fused.update(op.definition.name for op in fusible.fusible_ops(graph))
        return fusible.fusible_ops(graph)

    def step(a, b):
        results = {name: torch.utils._pytree.tree_leaves(case(a, b)) for name, case in cases.items()}
        return {name: [each.clone() for each in found] for name, found in results.items()}  # a lone op is not fused

    monkeypatch.setattr(regions, "fusible_ops", noting)
    monkeypatch.setattr(needless_copies, "_is_needless", lambda *_: False)  # the clones must stay
    a, b = (each.contiguous() for each in torch.meshgrid(*[torch.tensor(values).to(dtype)] * 2, indexing="ij"))
    got, wrong = onerank.compile(step, fullgraph=True)(a, b), []
    with torch.backends.mkldnn.flags(enabled=False):  # oneDNN's GELU of infinity is NaN, and PyTorch's own is not
        wanted = step(a, b)
    for name in cases:
        for at, (ours, theirs) in enumerate(zip(got[name], wanted[name], strict=True)):
            assert ours.dtype == theirs.dtype, name
            if (differs := ~torch.isclose(ours.double(), theirs.double(), tolerance, tolerance, True)).any():
                wrong.append((name, at, differs.nonzero()[0].tolist(), ours[differs][0], theirs[differs][0]))
    assert not wrong, "\n".join(map(str, wrong))
    return fused


@pytest.mark.core
def test_every_fusible_operator_means_what_it_means_in_eager(monkeypatch):
    fused = compare(OF_ANY | OF_FLOATS | {"layer norm": layer_norm}, FLOATS, torch.float32, 1e-5, monkeypatch)
    fused |= compare(OF_ANY | OF_INTS, INTS, torch.int64, 1e-6, monkeypatch)
    assert fused == definitions.FUSIBLE - definitions.ONLY_ON_GPU | {"random_words"}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 4e-3), (torch.float64, 1e-9)])
def test_in_other_float_types(dtype, tolerance, monkeypatch):
    assert compare(OF_ANY | OF_FLOATS, FLOATS, dtype, tolerance, monkeypatch)


def test_in_32_bit_ints(monkeypatch):
    assert compare(OF_ANY | OF_INTS, INTS, torch.int32, 1e-6, monkeypatch)


def test_in_booleans(monkeypatch):
    cases = {name: case for name, case in OF_ANY.items() if name not in ("abs", "neg", "relu", "sub", "with numbers")}
    cases |= named("bitwise_and bitwise_or bitwise_xor", lambda op, a, b: op(a, b))
    cases["others"] = lambda a, b: (~a, torch.add(a, b, alpha=2), a.clone().add_(b, alpha=2), a.sum(0, dtype=a.dtype))
    del cases["clamp"]
    assert compare(cases, INTS * 2, torch.bool, 0, monkeypatch) >= definitions.GIVE_BOOLEANS


def test_a_kernel_that_would_overrun_its_buffer_is_left_out_alone(monkeypatch, caplog):
    def step(b, x):
        return torch.add(b, b, alpha=2).clone(), x.sin() + 1

    monkeypatch.setattr(definitions, "GIVE_BOOLEANS", {"add", "clone"})
    arguments = torch.ones(17, 1, dtype=torch.bool), torch.randn(4)
    torch.testing.assert_close(onerank.compile(step, fullgraph=True)(*arguments), step(*arguments))
    assert all("['add', 'clone'] (its C++" in each for each in caplog.messages if "cannot fuse" in each)
    caplog.clear()


def test_a_compiler_that_builds_nothing_is_blamed(monkeypatch):
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(onerank.Error, match=r"The C\+\+ compiler .*false failed"):
        onerank.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.ones(4))


@pytest.mark.parametrize("fault", ["formula", "dtype", "size"])
def test_an_op_that_inductor_gives_another_type_runs_unfused(fault, monkeypatch, caplog):
    if fault == "formula":
        monkeypatch.setitem(kernels._AS_IN_EAGER, "neg", lambda x: -x[:1])
    else:
        wrong = {"dtype": lambda x: lowering.to_dtype(x, torch.int64), "size": lambda x: lowering.slice_(x, 0, 0, 1)}
        monkeypatch.setitem(lowering.lowerings, aten.neg.default, wrong[fault])
    x = torch.randn(4)
    assert torch.equal(onerank.compile(lambda x: x * -x, fullgraph=True)(x), x * -x)
    assert "where eager gives torch.float32 [4]" in caplog.text
    caplog.clear()


def test_negated_views_cancellation_comparisons_of_bits_and_mixed_dtypes():
    def step(z, small, x):
        narrow, weight = x.bfloat16(), x[0].abs()
        stats = aten.native_layer_norm(narrow, weight.shape, weight, weight, 1e-5)[1:]
        losses = [aten.mse_loss_backward(narrow, narrow, x, 0)] if torch.__version__ >= "2.13" else []
        mixed = [each * 2 for each in (*stats, *losses)]
        peaks = (y := x[:, ::2].erf()) == y.amax(1, keepdim=True)
        return z.conj().imag * 2 + 1, torch.autograd.grad(small.sinc().sum(), small), peaks, mixed

    def scenario(compile):
        small = torch.logspace(-8, 0, 200).requires_grad_()
        return compile(step)(torch.randn(20, dtype=torch.cfloat), small, torch.randn(67, 130))

    assert_matches_eager(scenario, "inductor")


@both_backends
def test_forward_mode_gradients(backend):
    def step(norms, x, tangent, mask):
        def layers(x):
            return [F.gelu(each(x)) for each in norms]

        with forward_ad.dual_level():
            masked = (forward_ad.make_dual(x, tangent) + mask) * norms[0].weight.exp()
            found = [forward_ad.unpack_dual(masked).tangent]
        found += torch.func.jvp(layers, (x,), (tangent,))
        return found + ([torch.func.jacfwd(layers)(x)] if backend == "eager" else [])

    def scenario(compile):
        norms = [torch.nn.LayerNorm(6), torch.nn.GroupNorm(2, 6), torch.nn.RMSNorm(6)][: 3 if backend == "eager" else 1]
        with torch.no_grad():
            for each in torch.nn.ModuleList(norms).parameters():
                each.normal_()
            return compile(step)(norms, torch.randn(4, 6), torch.randn(4, 6), torch.full((4, 6), -math.inf).triu())

    assert_matches_eager(scenario, backend, tolerance=1e-4)


def swap(a, b):
    kept = a.clone()
    a.copy_(b)
    b.copy_(kept)


WRITES = [
    swap,
    lambda a, b: a.copy_(a.flip(0) + b),
    lambda a, b: a.copy_(a.t() * 2),
    lambda a, b: (a + 1, a.mul_(b), a + 1, b.add_(a)),
    lambda a, b: [y := a + 1, y.unfold(0, 2, 2).mul_(2), y * 2],
    lambda a, b: a[1:].add_(a[:-1].clone() * 2),
    lambda a, b: a.sub_(a.mean(0)).div_(a.abs().amax()),
    lambda a, b: (a // 0.1 + 0, (a * 1e10) % 7 + 0),
]


def test_writes_keep_their_order():
    def step(pairs):
        return [case(*pair) for case, pair in zip(WRITES, pairs)]

    def scenario(compile):
        pairs = [(torch.randn(17, 17), torch.randn(17, 17)) for _ in WRITES]
        return compile(step)(pairs), pairs

    assert_matches_eager(scenario, "inductor")


def test_a_bad_label_is_rejected():
    step = onerank.compile(lambda labels: F.one_hot(labels, 3) * 2, backend="eager", fullgraph=True)
    assert step(torch.tensor([2])).tolist() == [[0, 0, 2]]
    with pytest.raises(RuntimeError, match="Class values"):
        step(torch.tensor([3]))


def test_large_products_in_every_layout():
    def step(a, b):
        return [x @ y for x in (a, a.T, a[:, :1].expand(-1, 256), b[:256, ::2]) for y in (a, a.T, b[256:])]

    def scenario(compile):
        a = torch.randint(-3, 4, (256, 256)).float()
        return compile(step)(a, torch.randint(-3, 4, (512, 512)).float())

    assert_matches_eager(scenario, "inductor", tolerance=0)
