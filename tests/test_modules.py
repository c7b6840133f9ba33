"""`onerank.compile(module)`, gradients that leave a compiled call, and sizes that change. In a job of one."""

import copy
import dataclasses
import inspect
import io

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_eager, assert_same, both_backends, gradients, mlp, programs_compiled, replayed
from torch import nn
from torch.utils.checkpoint import checkpoint

import onerank

pytestmark = pytest.mark.core


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.config = mlp(), nn.BatchNorm1d(8), {"scale": 2}

    def forward(self, x, shift=None):
        return self.norm(self.body(x)) * self.config["scale"] + (0 if shift is None else shift)

    def describe(self):
        return "a net"


def test_a_compiled_module_behaves_as_the_original():
    model = Net()
    compiled, x = replayed(model), torch.randn(4, 8)
    assert isinstance(compiled, Net) and type(compiled).__name__ == "Net" and compiled.describe() == "a net"
    assert list(compiled.state_dict()) == list(model.state_dict()) and compiled.config is model.config
    assert list(inspect.signature(compiled.forward).parameters) == ["x", "shift"]
    assert compiled.eval() is compiled and not model.training
    compiled.register_forward_hook(lambda module, inputs, output: output + 1)
    assert_same(compiled.double()(x.double(), shift=1.5), model(x.double(), shift=1.5))
    assert compiled.stats.compiled == 1 and "addmm" in str(compiled.capture(x.double()))


@pytest.mark.parametrize("how", ["deepcopy", "pickle", "forward"])
def test_a_copy_uses_its_own_parameters(how):
    model, x = Net().eval(), torch.randn(4, 8)
    if how == "forward":
        model.forward = replayed(model.forward)
    else:
        model = replayed(model)
    before = model(x)
    if how == "pickle":
        torch.save(model, file := io.BytesIO())
        twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    else:
        twin = copy.deepcopy(model)
    twin.norm.weight.data.mul_(3)
    assert_same((twin(x), model(x)), (before * 3, before))


@both_backends
def test_a_plain_loop_with_two_forwards_before_one_backward(backend):
    def scenario(compile):
        first, model = nn.Linear(8, 8), compile(Net())
        optimizer = torch.optim.SGD([*first.parameters(), *model.parameters()], 0.01)
        for _ in range(4):
            model(model(first(torch.randn(4, 8)))).sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict(), first.state_dict()

    assert_matches_eager(scenario, backend, tolerance=1e-3)


@dataclasses.dataclass
class Outputs:
    loss: torch.Tensor
    extras: dict


@both_backends
def test_outputs_that_get_no_gradient_and_a_retained_graph(backend):
    def fn(x, y):
        hidden = x * 2
        return Outputs(hidden.sin().sum(), {"log": (hidden * 0).log(), "y": y.exp(), "same": x, "top": x.argmax()})

    def scenario(compile):
        x, y = torch.randn(5, requires_grad=True), torch.randn(5, requires_grad=True)
        outputs = compile(fn)(x, y)
        outputs.loss.backward(retain_graph=True)
        seen = x.grad.clone(), y.grad
        (outputs.loss + outputs.extras["y"].sum() + outputs.extras["same"].sum()).backward()
        return seen, x.grad, y.grad

    assert_matches_eager(scenario, backend)


GRADIENT_CASES = {
    "a view of an input": lambda x, y: x[1:].t(),
    "views of one result": lambda x, y: (x * y).chunk(2),
    "one result twice": lambda x, y: [z := x.exp(), z],
    "a result and its view": lambda x, y: [z := x * y, z[0]],
    "a result of a result": lambda x, y: [z := x.tanh(), z * y],
    "a write to an input": lambda x, y: x.mul_(y).sin(),
    "a write and no result": lambda x, y: x.add_(y) is None,
    "a detached result": lambda x, y: [(x * y).detach(), x + y],
    "a size from data": lambda x, y: (x * y)[x > 0].exp(),
    "a branch on data": lambda x, y: (x * y).sin() if x.exp().sum() > 0 else x,
    "an inner checkpoint": lambda x, y: checkpoint(lambda x: (x * y).sin(), x, use_reentrant=False),
    "an inner gradient": lambda x, y: torch.autograd.grad((x * y).sin().sum(), x, create_graph=True),
    "a hook on a result": lambda x, y: [z := x * y, z.register_hook(lambda gradient: gradient * 3)][0].sin(),
    "an expanded result": lambda x, y: (x * y).sum(0).expand(5, 3),
}


@pytest.mark.parametrize("name", GRADIENT_CASES)
def test_gradients_pass(name):
    def scenario(compile):
        step, seen = compile(GRADIENT_CASES[name]), []
        for _ in range(3):
            leaves = torch.randn(4, 3, requires_grad=True), torch.randn(4, 3, requires_grad=True)
            x, y = (each * 1 for each in leaves)
            results = [each for each in torch.utils._pytree.tree_leaves((step(x, y), x)) if torch.is_tensor(each)]
            sum(each.cos().sum() * (1 + at) for at, each in enumerate(results)).backward()
            seen.append((results, [each.grad for each in leaves]))
        return seen

    assert_matches_eager(scenario)


@pytest.mark.parametrize("written", ["result", "view", "input's view"])
def test_a_write_to_results_that_share_memory_is_refused(written):
    whole, part, of_input, alone = replayed(lambda x: (y := x + 1, y[1:], x[0], x * 2))(
        torch.randn(4, 3, requires_grad=True) * 1
    )
    alone.mul_(3)
    with pytest.raises(RuntimeError, match="is a view and is being modified inplace"):
        {"result": whole, "view": part, "input's view": of_input}[written].mul_(3)


@pytest.mark.parametrize("changed", ["input", "weight", "result"])
def test_a_saved_tensor_that_changed_is_eagers_error(changed):
    model, x = replayed(nn.Sequential(nn.Linear(3, 3), nn.Sigmoid())), torch.randn(2, 3, requires_grad=True) * 1
    y = model(x)
    with torch.no_grad():
        {"input": x, "weight": model[0].weight, "result": y}[changed].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_an_outer_checkpoint_recomputes_the_same_mask(is_reentrant):
    block, x = replayed(nn.Sequential(nn.Dropout(0.5), nn.Tanh())), torch.rand(64).add(1).requires_grad_()
    y = checkpoint(block, x, use_reentrant=is_reentrant)
    y.sum().backward()
    assert 0 < y.count_nonzero() < 64
    assert_same(x.grad, (y != 0) * 2 * (1 - y.detach() ** 2))


def test_a_steps_own_checkpoint_is_not_taken_for_the_callers_hooks():
    def scenario(compile):
        def block(x):
            return model(x) * (model[0].weight.grad is None)  # the first look at any gradient

        def step(x):
            checkpoint(block, x, use_reentrant=False).sum().backward(inputs=[x])

        model, x = mlp(), torch.randn(4, 8, requires_grad=True)
        compile(step)(x)
        return x.grad

    assert_matches_eager(scenario)


def test_autocast_around_the_call():
    def scenario(compile):
        model = compile(mlp())
        with torch.autocast("cpu"):
            y = model(torch.randn(4, 8))
        y.float().sum().backward()
        return y, gradients(model)

    assert_matches_eager(scenario)


def test_equal_blocks_share_one_program_and_unequal_ones_do_not():
    def scenario(compile):
        blocks = [mlp() for _ in range(4)]
        blocks[2][1].approximate = "tanh"
        model = nn.Sequential(*map(compile, blocks))
        model(torch.randn(4, 8, requires_grad=True) * 1).sum().backward()
        return gradients(model)

    steps = assert_matches_eager(scenario, programs=2, tolerance=1e-7)
    assert sum(each.stats.loaded for each in steps) == 0


@pytest.mark.parametrize(("dynamic", "programs"), [(None, 2), (True, 1), (False, 4)])
def test_dynamic_says_when_sizes_become_symbols(dynamic, programs):
    model = mlp()
    compiled = replayed(model, dynamic=dynamic, fullgraph=True)
    for length in (3, 5, 8, 13):
        x = torch.randn(2, 20, 8, requires_grad=True)[:, :length]
        got, wanted = (torch.autograd.grad(each(x).sum(), [x, *model.parameters()]) for each in (compiled, model))
        assert_same(got, wanted)
    assert programs_compiled(compiled) == programs


@both_backends
def test_a_cache_that_grows_by_a_row(backend):
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.keys = torch.randn(2, 4)

        def forward(self, x):
            self.keys = torch.cat([self.keys, x])
            return F.softmax(x @ self.keys.T, -1) @ self.keys

    def scenario(compile):
        model = compile(Decoder())
        return [model(torch.randn(1, 4)) for _ in range(20)], model.keys

    assert_matches_eager(scenario, backend, programs=2)


@pytest.mark.parametrize("option", [{"mode": "fastest"}, {"options": {"triton.cudagraphs": True}}, {"dynamic": 1}])
def test_other_options_are_named(option):
    with pytest.raises(onerank.Error, match=f"`{next(iter(option))}`"):
        onerank.compile(mlp(), **option)
