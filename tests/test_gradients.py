"""Autograd across a compiled call's boundary is eager's, or the call is refused at its forward pass."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from cluster import on_ranks
from support import assert_matches_eager, assert_same, both_backends, gradients, line, mlp, place, replayed
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.utils.checkpoint import checkpoint

import onerank

pytestmark = pytest.mark.core


@pytest.mark.parametrize("shift", [lambda x, a, b: x + a, lambda x, a, b: a + b])
def test_a_grad_shares_no_memory_with_the_incoming_gradient_or_another(shift):
    def scenario(compile):
        leaves, incoming = [nn.Parameter(torch.zeros(3, 4)) for _ in range(2)], torch.randn(3, 4)
        step = compile(shift)
        for _ in range(3):
            step(torch.randn(3, 4), *leaves).backward(incoming)
        return [each.grad for each in leaves], incoming

    assert_matches_eager(scenario)


class Checkpointed(nn.Module):
    def __init__(self, is_frozen):
        super().__init__()
        self.stem, self.block, self.head = nn.Linear(8, 8).requires_grad_(not is_frozen), mlp(), nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.stem(x).requires_grad_()
        for _ in range(2):
            hidden = checkpoint(self.block, hidden, use_reentrant=True)
        return hidden, self.head(x)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_reentrant_checkpoint_gets_its_gradients(is_frozen):
    def scenario(compile):
        model, seen = compile(Checkpointed(is_frozen)), []
        for used in (1, 0, 0):
            model(torch.randn(4, 8))[used].square().sum().backward()
            seen.append([None if each is None else each.clone() for each in gradients(model)])
        return seen

    assert_matches_eager(scenario)


class OnlyFirst(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        return x * y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2, None


UNUSED = {
    "never used": lambda x, y: (x * 2, x + 1),
    "used by the other result": lambda x, y: (x * 2, y * 2),
    "given none by a function": lambda x, y: (OnlyFirst.apply(x, y), y * 2),
    "one of a list": lambda x, y: torch._foreach_mul([x, y], 2),
    "only its sign": lambda x, y: (x * y.sign(), y * 2),
    "detached": lambda x, y: (x * y.detach(), y.exp()),
}


@pytest.mark.parametrize("name", UNUSED)
def test_an_unused_input_keeps_none(name):
    def scenario(compile):
        x, y = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
        compile(UNUSED[name])(x, y)[0].sum().backward()
        return x.grad, y.grad

    assert_matches_eager(scenario)


def test_a_leaf_that_the_call_makes_gets_its_gradient():
    def scenario(compile):
        def fn(x):
            leaf = (x * 2).requires_grad_()
            return leaf, model(leaf)

        model = mlp()
        leaf, y = compile(fn)(torch.randn(4, 8))
        y.square().sum().backward()
        return leaf.grad, gradients(model)

    assert_matches_eager(scenario)


class Critic(nn.Module):
    """Its call changes tensors and Python state, and depends on both."""

    def __init__(self):
        super().__init__()
        self.first = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.norm, self.last, self.calls = nn.BatchNorm1d(8), nn.Linear(8, 1), 0

    def forward(self, x):
        self.calls += 1
        hidden = self.norm(self.first(x)).tanh() * self.calls
        return self.last(hidden * hidden.detach()) if x.sum() < 1e9 else x


@both_backends
@pytest.mark.parametrize("make", [mlp, Critic])
def test_a_gradient_penalty(make, backend):
    def scenario(compile):
        model, seen = compile(make()), []
        for _ in range(3):
            x = torch.randn(6, 8, requires_grad=True)
            scores, others = model(x), model(torch.randn(6, 8))
            (slope,) = torch.autograd.grad(scores.square().sum(), x, create_graph=True)
            (slope.square().mean() + others.mean()).backward()
            seen.append((slope, x.grad))
        return seen, gradients(model), model.state_dict()

    assert_matches_eager(scenario, backend, programs=None, tolerance=2e-3)


@both_backends
@pytest.mark.parametrize("fn", [lambda x, skip: x.sin() + skip, lambda x, skip: x + skip])
def test_a_second_derivative_of_a_gradient_that_is_passed_on_unchanged(fn, backend):
    def scenario(compile):
        inputs = [torch.randn(3, requires_grad=True) for _ in range(2)]
        slopes = torch.autograd.grad(compile(fn)(*inputs).pow(3).sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in slopes), inputs)

    assert_matches_eager(scenario, backend, programs=None)


def test_a_third_derivative():
    def scenario(compile):
        model, x = compile(nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))), torch.randn(5, 1)
        y = model(x.requires_grad_())
        for _ in range(2):
            (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        y.square().sum().backward()
        return y, x.grad, gradients(model)[:3]

    assert_matches_eager(scenario, programs=3)


def test_a_second_derivative_through_swapped_parameters():
    def scenario(compile):
        model, x = compile(mlp()), torch.randn(4, 8)
        fast = dict(model.named_parameters())
        for _ in range(2):
            loss = torch.func.functional_call(model, fast, (x,)).square().mean()
            slopes = torch.autograd.grad(loss, list(fast.values()), create_graph=True)
            fast = {name: each - slope for (name, each), slope in zip(fast.items(), slopes)}
        torch.func.functional_call(model, fast, (x,)).sin().sum().backward()
        return gradients(model)

    assert_matches_eager(scenario, programs=None)


def test_a_second_derivative_has_the_forward_passes_mask():
    x = torch.rand(64).add(1).requires_grad_()
    y = replayed(lambda x: F.dropout(x, 0.5) ** 3)(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert 0 < y.count_nonzero() < 64
    assert_same(torch.autograd.grad(slope.sum(), x)[0], (y != 0) * 48 * x.detach())


@pytest.mark.parametrize("change", ["setting", "input"])
def test_a_second_derivative_after_a_change_is_an_error(change):
    model, x = replayed(nn.Sequential(nn.ELU(), nn.LeakyReLU(0.5))), torch.randn(4, requires_grad=True)
    offset = torch.zeros(4)
    y = replayed(lambda x: model(x + offset) ** 2)
    result = y(x)
    setattr(model[1], "negative_slope", 0.1) if change == "setting" else offset.add_(1)
    with pytest.raises(onerank.Error, match=r"test_gradients.py:\d+.*has since"):
        torch.autograd.grad(result.sum(), x, create_graph=True)


class Layered(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = mlp(), mlp()

    def forward(self, x):
        self.early = self.first(x)
        late = self.second(self.early) + self.early
        return late, (late * self.early).square().mean()


@pytest.mark.parametrize("how", ["retained", "hooked", "asked for", "not at all"])
@pytest.mark.parametrize("which", [0, 1])
def test_the_gradient_of_a_result_that_another_was_computed_from(how, which):
    def scenario(compile):
        model, seen = compile(Layered()), []
        for rows in (4, 3):
            late, loss = model(torch.randn(rows, 8))
            hidden, loss = (model.early, late)[which], loss + late.sum()
            if how == "retained":
                hidden.retain_grad()
            elif how == "hooked":
                hidden.register_hook(lambda gradient: seen.append(gradient) or gradient * 3)
            elif how == "asked for":
                seen.extend(torch.autograd.grad(loss, [hidden, model.first[0].weight], retain_graph=True))
            loss.backward()
            seen.append(hidden.grad if how == "retained" else None)
        return seen, gradients(model)

    steps = assert_matches_eager(scenario, programs=None)
    assert how != "not at all" or steps[0].stats.compiled == 2  # with and without `early`


def test_a_forward_pass_that_is_never_differentiated_keeps_nothing():
    class Cache:
        def __init__(self):
            self.entries = []

    def fn(x, cache):
        cache.entries.append(y := x.exp())
        return y * 2

    step, cache, x = replayed(fn), Cache(), torch.randn(3, requires_grad=True) * 1
    step(x, Cache())
    step(x := x * 1, cache)
    references = weakref.ref(cache), weakref.ref(x)
    del step, cache, x
    gc.collect()
    assert [each() for each in references] == [None, None]


class Hooked(nn.Module):
    def __init__(self, hook):
        super().__init__()
        self.body, self.head, self.hook = mlp(), mlp(), hook
        self.norms, self.total, self.calls = [], 0.0, 0

    def forward(self, x):
        self.calls += 1
        hidden = self.body(x)
        self.hook(self, hidden)
        return self.head(hidden)


def retain(module, hidden):
    hidden.retain_grad()
    module.norms.append(hidden)


HOOKS = {
    "appends": lambda module, hidden: hidden.register_hook(lambda gradient: module.norms.append(gradient.norm())),
    "adds up": lambda module, hidden: hidden.register_hook(lambda g: setattr(module, "total", module.total + g.sum())),
    "reads a counter": lambda module, hidden: hidden.register_hook(lambda gradient: gradient * module.calls),
    "branches": lambda module, hidden: hidden.register_hook(lambda gradient: gradient * 2 if gradient.sum() else None),
    "retains": retain,
}


@pytest.mark.parametrize("name", HOOKS)
def test_two_forward_passes_with_hooks_before_one_backward_pass(name):
    def run(compile):
        torch.manual_seed(0)
        model = compile(Hooked(HOOKS[name]))
        for _ in range(2):
            (model(torch.randn(4, 8)) - 2 * model(torch.randn(4, 8))).square().sum().backward()
        return model, (
            [each.grad if name == "retains" else each for each in model.norms],
            model.total,
            gradients(model),
        )

    compiled, got = run(lambda model: replayed(model, fullgraph=False))
    assert_same(got, run(lambda model: model)[1])
    assert compiled.stats.in_parts == (0 if name == "appends" else 4)


@on_ranks(2)
def test_copying_an_unreduced_gradient_does_not_reduce_it():
    def scenario(compile):
        first, second = (nn.Parameter(place(torch.ones(3), line(), Replicate())) for _ in range(2))
        compile(lambda x: (first + second) * x)(place(torch.randn(4, 3), line(), Shard(0))).sum().backward()
        placements = {each.grad.placements for each in (first, second)}
        assert compile(abs) is abs or placements == {(Partial(),)}  # eager's own copy may reduce it
        return first.grad.full_tensor(), second.grad.full_tensor()

    assert_matches_eager(scenario)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.heads = mlp(), nn.ModuleList([mlp(), mlp()])

    def forward(self, x, extra):
        hidden = self.trunk(x)
        return self.heads[0](hidden), self.heads[1](hidden + extra)


def test_nothing_runs_behind_a_result_that_gets_no_gradient():
    def scenario(compile):
        model, before, calls = compile(Heads()), mlp(), []
        for name, each in model.named_parameters():
            each.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
            each.register_post_accumulate_grad_hook(lambda _, name=name: calls.append(name))
        extra = checkpoint(before, torch.randn(4, 8, requires_grad=True), use_reentrant=True)
        model(torch.randn(4, 8), extra)[0].sum().backward()
        return sorted(calls), gradients(model), gradients(before)

    assert_matches_eager(scenario)


@pytest.mark.parametrize("hook", [torch.nan_to_num, lambda gradient: gradient * 1e-9])
def test_a_hook_replaces_the_gradient_that_comes_by_a_later_result(hook):
    def scenario(compile):
        model = mlp()
        logits, loss = compile(lambda x: (z := model(x), 1e9 * (z[0].sum() + (0 * z[1]).sqrt().sum() * scale)))(x)
        logits.register_hook(hook)
        loss.backward()
        return [each.nan_to_num(7) / 1e9**scale for each in gradients(model)]

    x, scale = torch.randn(2, 8), int(hook is torch.nan_to_num)
    assert_matches_eager(scenario, programs=2)


def test_batched_gradients():
    def scenario(compile):
        return torch.autograd.functional.jacobian(compile(Heads()), (torch.randn(8), torch.randn(8)), vectorize=True)

    assert_matches_eager(scenario)


class Scaled(torch.autograd.Function):
    scale = 1.0

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient * Scaled.scale, None


def separate_passes(compile):
    first, second = mlp(), mlp()
    for each in compile(lambda x: (first(x), second(x)))(torch.randn(4, 8)):
        each.sum().backward()
    return gradients(first), gradients(second)


def set_after_the_forward_pass(compile):
    model, Scaled.scale = mlp(), 1.0
    y = compile(lambda x: Scaled.apply(model(x), 2))(torch.randn(4, 8))
    Scaled.scale = 3.0
    y.sum().backward()
    return gradients(model)


@pytest.mark.parametrize("scenario", [separate_passes, set_after_the_forward_pass])
def test_what_one_backward_program_cannot_serve_runs_in_parts(scenario):
    results = []
    for compile in (lambda fn: replayed(fn, fullgraph=False), lambda fn: fn):
        torch.manual_seed(0)
        results.append(scenario(compile))
    assert_same(*results)


EXTRAS = []


def test_a_second_derivative_whose_trace_lists_the_effects_in_another_order():
    """The forward pass only appends to the list, and the derivative also reads it."""

    class Looking(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, gradient):
            return gradient + (sum(0 for _ in EXTRAS) if torch.is_grad_enabled() else 0)

    class Net(torch.nn.Linear):
        def forward(self, x):
            hidden = Looking.apply(super().forward(x))
            EXTRAS.append(hidden.square())
            self.kept = hidden.sin()

    def scenario(compile):
        EXTRAS.clear()
        compile(net := Net(2, 2))(x := torch.randn(3, 2, requires_grad=True))
        return torch.autograd.grad(EXTRAS.pop().sum(), x, create_graph=True), net.kept

    assert_matches_eager(scenario, programs=None)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize(
    "store", [lambda seen, x: seen.update(last=x), lambda seen, x: (seen.clear(), seen.update(a=x))]
)
def test_a_second_derivative_of_a_call_that_replaces_what_it_has_stored(store, fullgraph):
    class Net(nn.ModuleList):
        def forward(self, x):
            for layer in self:
                store(self.seen, x.view(-1))
                x = layer(x).tanh()
            return x.view(-1)

    net, x = Net([nn.Linear(2, 2), nn.Linear(2, 2)]), torch.randn(1, 2, requires_grad=True)
    net.seen, want = {}, []
    for each in (net, onerank.compile(net, backend="eager", fullgraph=fullgraph)):
        net.seen.clear()
        want += torch.autograd.grad(each(x).sum(), x, create_graph=True)
    assert_same(*want)


def test_a_second_derivative_whose_trace_finds_fewer_results_is_refused():
    class Looking(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(
            lambda ctx, gradient: gradient + (sum(0 for _ in seen) if torch.is_grad_enabled() else 0)
        )

    def fn(x):
        for _ in range(3):
            seen["last"] = x = Looking.apply(x).sin()
        return x.exp()

    seen, step, x = {}, replayed(fn), torch.ones(2, requires_grad=True)
    with pytest.raises(onerank.Error, match="replaces a tensor that it has stored"):
        torch.autograd.grad(step(x).sum(), x, create_graph=True)


def test_a_second_derivative_of_views_that_were_written_through_their_base_is_refused():
    def halves(x):
        whole = x * 2
        first, second = whole[:2], whole[2:]
        whole.mul_(x)
        return first, second

    first, _ = replayed(halves)(x := torch.ones(4, requires_grad=True))
    with pytest.raises(onerank.Error, match="views of a tensor that it then writes to"):
        torch.autograd.grad(first.sum(), x, create_graph=True)


def test_a_hidden_results_gradient_after_the_call_filled_a_cache_by_shape():
    class Net(torch.nn.Linear):
        def forward(self, x):
            if x.shape not in self.ramps:
                self.ramps[x.shape] = torch.arange(2.0)
            hidden = super().forward(x) + self.ramps[x.shape]
            return hidden, hidden.sin()

    def scenario(compile):
        net = Net(2, 2)
        net.ramps = {}
        hidden, result = compile(net)(torch.randn(3, 2))
        hidden.retain_grad()
        result.sum().backward()
        return hidden.grad, net.weight.grad, list(net.ramps)

    assert_matches_eager(scenario, programs=2)


@pytest.mark.parametrize("where", ["before", "after"])
def test_a_hidden_results_gradient_beside_a_reentrant_checkpoint(where):
    class Net(torch.nn.ModuleDict):
        def layer(self, name, x):
            if name == where:
                return torch.utils.checkpoint.checkpoint(self[name], x, use_reentrant=True)
            return self[name](x)

        def forward(self, x):
            hidden = self.layer("before", x).tanh()
            return hidden, self.layer("after", hidden)

    def scenario(compile):
        net = Net({name: torch.nn.Linear(2, 2) for name in ("before", "after")})
        x = torch.randn(3, 2, requires_grad=True)
        hidden, result = compile(net)(x)
        hidden.retain_grad()
        result.square().sum().backward()
        return hidden.grad, x.grad, [each.grad for each in net.parameters()]

    assert_matches_eager(scenario, programs=2)
