"""`ONERANK_VERIFY`."""

import argparse
import multiprocessing

import pytest
import torch
import torch.nn.functional as F
from cluster import on_ranks
from support import assert_same, line, mlp, own_data, replayed
from torch import nn
from torch.distributed.fsdp import fully_shard

import onerank
from onerank.runtime import loader


def returns(shared, state, x):
    return x * shared.value


def writes(shared, state, x):
    state.buffer.add_(x * shared.value)


def differentiates(shared, state, x):
    (state.weight * x * shared.value).sum().backward()


def counts(shared, state, x):
    state.total += shared.value


def prints(shared, state, x):
    print(int(shared.value))


def draws(shared, state, x):
    return F.dropout(x) * shared.value


FROZEN = {
    returns: r"the result differs.*last written at test_verify.py:\d+",
    writes: r"`state.buffer` differs.*last written at test_verify.py:\d+",
    differentiates: r"`state.weight.grad` differs",
    counts: r"'total'.* differs",
    prints: r"its output differs",
    draws: r"the result differs from what a fresh trace gives",
}


@pytest.mark.parametrize("fn", FROZEN, ids=lambda fn: fn.__name__)
def test_a_frozen_value_is_caught(fn, monkeypatch):
    monkeypatch.setenv("ONERANK_VERIFY", "3")
    shared, step, x = multiprocessing.Value("d", 2.0), replayed(fn), torch.ones(32)
    state = argparse.Namespace(buffer=torch.zeros(32), weight=torch.ones(32, requires_grad=True), total=0.0)
    step(shared, state, x)
    state.weight.grad, shared.value, before = None, 3.0, state.buffer.clone()
    with pytest.raises(onerank.Error, match=FROZEN[fn]):
        step(shared, state, x)
    assert_same(state.buffer, before, 0)


def test_a_faulty_backward_pass_is_caught(monkeypatch):
    monkeypatch.setenv("ONERANK_VERIFY", "1")
    monkeypatch.setattr(loader, "_take", lambda items: [each * 2 for each in items])
    with pytest.raises(onerank.Error, match=r"the gradient for `self.0.weight` differs"):
        replayed(mlp())(torch.ones(2, 8))


def trained(monkeypatch, calls, prepare=lambda model: model, data=torch.randn):
    def step(model, optimizer, scheduler, run, x):
        loss = model(x).square().mean()
        loss.backward()
        if loss.isfinite():
            optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        run.losses.append(loss.item())
        run.steps += 1
        print(f"step {run.steps}")

    monkeypatch.setenv("ONERANK_VERIFY", str(calls))
    torch.manual_seed(0)
    model, run = prepare(nn.Sequential(mlp(), nn.BatchNorm1d(8), nn.Dropout())), argparse.Namespace(losses=[], steps=0)
    optimizer, compiled = torch.optim.AdamW(model.parameters()), replayed(step)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(4):
        compiled(model, optimizer, scheduler, run, data(4, 8))
    return model.state_dict(), optimizer.state_dict(), scheduler.state_dict(), vars(run), torch.get_rng_state()


@pytest.mark.core
def test_a_checked_run_ends_exactly_as_an_unchecked_one(monkeypatch, capsys):
    assert_same(trained(monkeypatch, 3), trained(monkeypatch, 0), 0)
    assert capsys.readouterr().out == "step 1\nstep 2\nstep 3\nstep 4\n" * 2


@on_ranks(2)
def test_on_every_rank_under_fully_shard():
    runs = [trained(pytest.MonkeyPatch(), n, lambda model: fully_shard(model, mesh=line()), own_data) for n in (3, 0)]
    assert_same(*runs, 0)
