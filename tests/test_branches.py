"""Branches on data, in a job of one."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_eager, both_backends, gradients, mlp, replayed, train_step
from torch import nn
from torch.optim.swa_utils import AveragedModel

import onerank


def halved(x):
    while x.abs().max() > 1:
        x = x / 2
    return x


def repeated(x):
    for _ in range(int(x.abs().max())):
        x = x.sin()
    return x


def cleaned_up(x):
    try:
        if x.sum() > 0:
            raise ValueError("positive")
        return x
    except ValueError:
        return -x
    finally:
        x.add_(1)


BRANCHES = {
    "if": lambda x: x.sin() if x.sum() > 0 else x.cos(),
    "while": halved,
    "range": repeated,
    "float": lambda x: x * float(x[0]) if float(x[1]) > 0.5 else x,
    "nan": lambda x: x if x.log().sum().item() < 1 else -x,
    "and": lambda x: x + 1 if x[0] > 0 and not x[1] > 0 else x,
    "index": lambda x: x * [1, 2, 3][x.argmax()],
    "key": lambda x: x * {0: 2, 1: 4}.get(x.argmax().item(), 8),
    "in": lambda x: x * (x.max() in x[:1]),
    "equal": lambda x: x * torch.equal(x, x.abs()) + torch.allclose(x, x.abs()),
    "length": lambda x: x if len(x[x > 0]) > 1 else -x,
    "listed": lambda x: [each * 2 for each in x[x > 0].tolist()],
    "sorted": lambda x: sorted(x.tolist()),
    "except": cleaned_up,
}


@pytest.mark.parametrize("name", BRANCHES)
def test_python_decides_on_data(name):
    def scenario(compile):
        step, inputs = compile(BRANCHES[name]), [torch.randn(3) * 2 for _ in range(12)]
        return [step(x) for x in inputs], inputs

    assert_matches_eager(scenario, programs=None)


@pytest.mark.core
@both_backends
def test_a_side_that_raises_does_so_after_its_writes(backend):
    class Diverged(Exception):
        pass

    def step(x, seen):
        x.mul_(2)
        seen.append("before")
        if x.sum() > 4:
            x.add_(1)
            raise Diverged(f"sum {x.sum().item():.0f}")
        if not x.min() > 0:  # pytest's own `assert` would look into the tensor's text
            raise AssertionError("negative")
        return x + 1

    def scenario(compile):
        compiled, results, seen = compile(step), [], []
        for value in (1.0, 3.0, -1.0, 4.0, 0.5):
            try:
                results.append(compiled(x := torch.full((2,), value), seen))
            except (Diverged, AssertionError) as error:
                results.append((type(error).__name__, str(error).splitlines()[0], x))
        return results, seen

    assert_matches_eager(scenario, backend, programs=3)


def test_a_branch_in_each_of_32_layers():
    def step(model, x):
        for layer in model:
            x = layer(x).tanh()
            if not x.isfinite().all():
                x = x.nan_to_num()
        x.sum().backward()

    def scenario(compile):
        model, compiled = nn.ModuleList(nn.Linear(2, 2) for _ in range(32)), compile(step)
        for _ in range(3):
            model.zero_grad()
            compiled(model, torch.randn(2))
        return gradients(model)

    assert_matches_eager(scenario)


def test_past_the_limit_the_error_names_the_line(monkeypatch):
    monkeypatch.setattr("onerank.runtime.recompiles._MOST_PATHS", 4)
    monkeypatch.setenv("ONERANK_RECOMPILE_LIMIT", "4")
    step = replayed(repeated)
    with pytest.raises(onerank.Error, match=r"test_branches.py:\d+: .*4 paths.*ONERANK_RECOMPILE_LIMIT"):
        for count in range(9):
            step(torch.full((1,), float(count)))


@pytest.mark.parametrize("name", ["RAdam", "ASGD", "Adafactor", "Rprop", "Adadelta"])
def test_optimizers_that_look_at_their_state(name):
    def scenario(compile):
        model, step = mlp(), compile(train_step)
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01)
        return [step(model, optimizer, torch.randn(3, 8)) for _ in range(9)], model.state_dict()

    (step,) = assert_matches_eager(scenario, programs=None, tolerance=1e-4)
    assert step.stats.compiled <= 3


@pytest.mark.parametrize("fused", [False, True])
def test_loss_scaling_and_a_moving_average(fused):
    def step(model, average, optimizer, scaler, x):
        scaler.scale(model(x).square().mean()).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        average.update_parameters(model)

    def scenario(compile):
        model, compiled, scaler = mlp(), compile(step), torch.amp.GradScaler("cpu", growth_interval=2)
        optimizer, average = torch.optim.AdamW(model.parameters(), eps=1e-3, fused=fused), AveragedModel(model)
        for scale in (1, 1, float("inf"), 1, 1, 1):
            compiled(model, average, optimizer, scaler, torch.randn(3, 8) * scale)
        return average.state_dict(), scaler.state_dict()

    assert_matches_eager(scenario, programs=None)


def ctc(scores):
    targets, lengths = torch.tensor([[1, 2, 2], [3, 1, 0]]), (torch.tensor([6, 5]), torch.tensor([3, 2]))
    return F.ctc_loss(scores.log_softmax(-1), targets, *lengths)


@pytest.mark.parametrize("name", ["ctc", "gaussian", "transformer"])
def test_stock_code_that_looks_at_data(name):
    def scenario(compile):
        model = nn.Transformer(4, 2, 1, 1, 8, 0.0)
        mask, padding = model.generate_square_subsequent_mask(6), torch.arange(6).expand(2, 6) > 4
        losses = {
            "ctc": ctc,
            "gaussian": lambda x: F.gaussian_nll_loss(x, x.flip(0), x.exp()),
            "transformer": lambda x: model(x, x, tgt_mask=mask, src_key_padding_mask=padding).sin().sum(),
        }
        step, inputs = compile(losses[name]), [torch.randn(6, 2, 4, requires_grad=True) for _ in range(3)]
        return [(loss := step(x), torch.autograd.grad(loss, x)) for x in inputs]

    assert_matches_eager(scenario, tolerance=1e-4)
