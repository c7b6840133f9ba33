"""`ONERANK_VERIFY`."""

import argparse
import contextlib
import functools
import io
import logging
import random
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from cluster import on_ranks
from support import assert_same, line, mlp, own_data, replayed
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import onerank
from onerank.ops.definition import FUNCTIONS, Definition
from onerank.runtime import loader, resolver


def make_faulty(monkeypatch, change):
    """From now on, programs get `change(value)` for each of their inputs."""

    def load(*args):
        code = loader.load(*args)
        return lambda *inputs, entry: code(*map(change, inputs), entry=entry)

    monkeypatch.setattr(resolver, "load", load)


def returns(state, x):
    return x * 2


def writes(state, x):
    state.buffer.add_(x)


def differentiates(state, x):
    (state.weight * x).sum().backward()


def counts(state, x):
    state.total += x.sum().item()


def prints(state, x):
    print(x.sum().int().item())


def writes_to_a_file(state, x):
    state.file.write(f"{x.sum().int().item()}")


def draws(state, x):
    return F.dropout(x)


ALARMS = {
    returns: r"the result differs.*last written at test_verify.py:\d+",
    writes: r"`state.buffer` differs.*last written at test_verify.py:\d+",
    differentiates: r"`state.weight.grad` differs",
    counts: r"'total'.* differs",
    prints: r"its output to stdout differs",
    writes_to_a_file: r"its output to `state.file` differs",
    draws: r"the result differs from what a fresh trace gives",
}


@pytest.mark.parametrize("fn", ALARMS, ids=lambda fn: fn.__name__)
def test_a_faulty_program_is_caught_and_leaves_nothing(fn, monkeypatch):
    monkeypatch.setenv("ONERANK_VERIFY", "3")
    x, weight = torch.ones(32), torch.ones(32, requires_grad=True)
    state = argparse.Namespace(buffer=torch.zeros(32), weight=weight, total=0.0, file=io.StringIO())
    make_faulty(monkeypatch, lambda value: x * 1.05 if value is x else value)
    with pytest.raises(onerank.Error, match=ALARMS[fn]):
        replayed(fn)(state, x)
    assert not (state.buffer.any() or state.total or state.file.getvalue()) and weight.grad is None


def train_attention(x, dropout=0.0):
    """Softmax ignores the key's bias, so its gradient is only rounding."""

    def step(x):
        query, key, value = projection(F.dropout(x, dropout)).chunk(3, -1)
        ((query @ key.T).softmax(-1) @ value).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    projection = nn.Linear(4, 12)
    optimizer, step = torch.optim.Adam(projection.parameters(), 0.01), replayed(step)
    for _ in range(2):
        step(x)
    return projection.bias[4:8].detach()


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_rounding_that_adam_magnifies_is_no_alarm(dropout, monkeypatch):
    x, biases = torch.randn(6, 4), []
    for calls, factor in (("0", 1), ("2", 1 + 2e-7)):
        torch.manual_seed(0)
        monkeypatch.setenv("ONERANK_VERIFY", calls)
        make_faulty(monkeypatch, lambda value, factor=factor: x * factor if value is x else value)
        biases.append(train_attention(x, dropout))
    assert (biases[0] - biases[1]).abs().max() > 0.003


@pytest.mark.parametrize("fault", ["rate", "gradient"])
def test_a_wrong_update_is_caught_beside_such_rounding(fault, monkeypatch):
    x = torch.randn(6, 4)
    changes = {
        "rate": lambda value: 0.013 if isinstance(value, float) and value == 0.01 else value,
        "gradient": lambda value: x * 1.01 if value is x else value,
    }
    monkeypatch.setenv("ONERANK_VERIFY", "1")
    make_faulty(monkeypatch, changes[fault])
    with pytest.raises(onerank.Error, match="ONERANK_VERIFY"):
        train_attention(x)


def test_a_faulty_backward_pass_is_caught(monkeypatch):
    monkeypatch.setenv("ONERANK_VERIFY", "1")
    monkeypatch.setitem(FUNCTIONS, "take", Definition("take", lambda items: [each * 2 for each in items]))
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


def with_history(compile):
    """The argument is written to, and stems from a weight that the step uses too."""
    layer, seen = nn.Linear(4, 4), []
    step = compile(lambda h: layer(h.mul_(2)))
    layer.bias.register_hook(lambda gradient: seen.append(gradient.clone()))
    h = layer(torch.ones(4)).exp() + 1
    h.retain_grad()
    h.register_hook(lambda gradient: seen.append(gradient.clone()))
    step(h).sum().backward()
    return h.detach(), layer.weight.grad, seen


def with_a_history_that_the_step_gives(compile):
    weight, table = torch.ones(2, requires_grad=True), torch.zeros(2)
    compile(lambda table: table.add_(weight * 3))(table).sum().backward()
    return table.detach(), weight.grad


def with_shared_memory(compile):
    def step(wide, whole, part):
        wide[0].add_(1)
        part.add_(1)
        whole.mul_(2)

    tensors = torch.zeros(1).expand(3), (whole := torch.zeros(4)), whole[1:]
    compile(step)(*tensors)
    return tensors


def with_output(compile):
    class Stream:
        def write(self, text):
            pieces.append(text)

    def step(x):
        sys.stdout.write("one")
        print("two", file=file)
        print("three", file=(own := io.StringIO()))
        return own.getvalue()

    pieces, file = [], io.StringIO("that stays at the file's end")
    with contextlib.redirect_stdout(Stream()):
        return compile(step)(torch.ones(1)), pieces, file.getvalue()


def with_things_said_once(compile):
    def step(x):
        logger.once("logged")
        warnings.warn("warned", stacklevel=1)

    pieces, logger = [], logging.getLogger("said once")
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True, action="default") as warned:
        patch.setattr(logging.Logger, "once", functools.cache(lambda _, text: pieces.append(text)), raising=False)
        step = compile(step)
        for _ in range(2):
            step(torch.ones(1))
    return pieces, [str(each.message) for each in warned].count("warned")


def with_nested_schedulers(compile):
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 1.0)
    within = [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.5)]
    scheduler = lr_scheduler.SequentialLR(optimizer, within, [2])
    step = compile(lambda: (optimizer.step(), scheduler.step()))
    for _ in range(4):
        step()
    return scheduler.state_dict()


def with_a_reentrant_checkpoint(compile):
    model, x = mlp(), torch.ones(8, requires_grad=True)
    compile(lambda x: checkpoint(model, x, use_reentrant=True), fullgraph=False)(x).sum().backward()
    return x.grad, model[0].bias.grad


def with_parts_after_a_branch(compile):
    def step(x):
        x += 1
        return model(x) * random.choice([2]) if x.sum() > 10 else x * 1

    model, x, step = mlp(), torch.zeros(8), compile(step, fullgraph=False)
    return [step(x).detach() for _ in range(3)], x


SCENARIOS = [value for name, value in list(globals().items()) if name.startswith("with_")]


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_a_checked_call_does_what_a_plain_one_does(scenario, monkeypatch):
    monkeypatch.setenv("ONERANK_VERIFY", "4")
    torch.manual_seed(0)
    want = scenario(lambda fn, **_: fn)
    torch.manual_seed(0)
    assert_same(scenario(replayed), want)


def test_the_reference_takes_the_path_for_compiled_code(monkeypatch):
    monkeypatch.setenv("ONERANK_VERIFY", "1")
    assert replayed(lambda x: x + torch.compiler.is_compiling())(torch.zeros(())) == 1


@on_ranks(2)
def test_under_ddp_with_and_without_sync():
    def step(model, x):
        model(x).square().mean().backward()

    runs = []
    for calls, compile in (("0", lambda fn: fn), ("4", replayed)):
        pytest.MonkeyPatch().setenv("ONERANK_VERIFY", calls)
        torch.manual_seed(0)
        model, compiled = nn.parallel.DistributedDataParallel(nn.Sequential(mlp(), nn.BatchNorm1d(8))), compile(step)
        for call in range(4):
            with contextlib.nullcontext() if call % 2 else model.no_sync():
                compiled(model, own_data(4, 8))
        runs.append([each.grad for each in model.parameters()])
    assert_same(*runs)
