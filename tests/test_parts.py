"""A call that cannot be compiled whole runs in parts, and gives all that eager gives."""

import contextlib
import functools
import itertools
import os
import random
import sys
import threading
import types

import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.distributed as dist
from cluster import Ranks, on_ranks
from support import assert_same, from_all_ranks, gradients, grid, line, logged, mlp, own_data, programs_compiled
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import onerank
from onerank.capture import trace
from onerank.lower.build import Draft
from onerank.runtime import backups

pytestmark = pytest.mark.core


def compiled(fn, **options):
    return onerank.compile(fn, backend="eager", **options)


def run_both(scenario):
    """Compares `scenario(compile)` with eager. Returns its first compiled step, and the warnings about parts."""
    steps, results = [], []
    with logged() as lines:
        for compile in (lambda fn: fn, lambda fn: steps.append(compiled(fn)) or steps[-1]):
            for seed in (torch.manual_seed, random.seed, np.random.seed):
                seed(0)
            results.append(scenario(compile))
    assert_same(*results[::-1])
    return steps[0], [each for each in lines if "runs in parts" in each]


@contextlib.contextmanager
def counting_traces():
    count, stock = [], trace.trace
    trace.trace = lambda request: count.append(request.fn) or stock(request)
    try:
        yield count
    finally:
        trace.trace = stock


def training(loss_of, calls=5, make=mlp, data=torch.randn):
    def scenario(compile):
        def step(x):
            (loss := loss_of(model, x, state)).backward()
            optimizer.step()
            optimizer.zero_grad()
            state["calls"] += 1
            return loss.detach()

        model, state = make(), {"calls": 0, "seen": []}
        optimizer, step = torch.optim.SGD(model.parameters(), 0.1), compile(step)
        return [step(data(4, 8)) for _ in range(calls)], model.state_dict(), state, random.random()

    return scenario


def noisy(model, x, state):
    state["seen"].append(state["calls"])
    return model(x).square().mean() * random.random()  # here


def test_one_warning_names_the_line_and_a_restart_traces_nothing(monkeypatch):
    stock = dict(vars(nn.Module))
    step, (warning,) = run_both(training(noisy, calls=40))
    assert "test_parts.py" in warning and "# here" in warning and "draw outside the step" in warning
    assert (step.stats.compiled, step.stats.in_parts) == (2, 40)  # the model, and the optimizer
    assert dict(vars(nn.Module)) == stock
    del step
    for mode in ("auto", "never"):
        monkeypatch.setenv("ONERANK_COMPILE", mode)
        with counting_traces() as traces:
            step, warnings = run_both(training(noisy, calls=40))
        assert not traces and (step.stats.compiled, step.stats.in_parts, warnings) == (0, 40, [warning])


def test_fullgraph_raises_whatever_the_cache_holds():
    def fn(x):
        return x * random.random()

    compiled(fn)(torch.ones(2))
    with pytest.raises(onerank.Error, match=r"random\.random"):
        compiled(fn, fullgraph=True)(torch.ones(2))


def test_only_the_calls_that_need_it_run_in_parts():
    def loss_of(model, x, state):
        return model(x).mean() * (random.random() if state["calls"] % 3 == 1 else 1)

    assert run_both(training(loss_of, calls=9))[0].stats.in_parts == 3


def test_state_that_never_repeats_costs_few_traces():
    def loss_of(model, x, state):
        state["name"] = f"call {state['calls']}"
        return noisy(model, x, state)

    with counting_traces() as traces:
        run_both(training(loss_of, calls=40))
    assert sum(each.__name__ == "step" for each in traces) <= 6


def test_a_value_that_forces_too_many_programs(monkeypatch):
    monkeypatch.setenv("ONERANK_RECOMPILE_LIMIT", "2")

    def scenario(compile):
        step = compile(lambda x, name: x * len(name))
        return [step(torch.ones(2), "a" * length) for length in range(6)]

    step, (warning,) = run_both(scenario)
    assert (step.stats.compiled, step.stats.in_parts) == (3, 3) and "`name` keeps changing" in warning


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.hooked = mlp(), mlp(), []
        self.first.register_forward_hook(
            lambda module, inputs, output: self.hooked.append(output.detach().numpy().sum())
        )

    def forward(self, x):
        return self.second(self.first(x) * np.random.rand())


def test_a_refused_module_falls_to_its_children_and_their_hooks_stay_eager():
    def scenario(compile):
        model = compile(Mixed())
        for _ in range(3):
            model(torch.randn(4, 8, requires_grad=True) * 1).sum().backward()
        return gradients(model), list(map(float, model.hooked))

    model, warnings = run_both(scenario)
    assert (model.stats.compiled, model.stats.in_parts, len(warnings)) == (3, 3, 1)  # the list costs one more


def test_nothing_is_compiled_within_a_disabled_function():
    def loss_of(model, x, state):
        return torch.compiler.disable(lambda x: model[0](x))(x * random.random()).mean()

    assert run_both(training(loss_of))[0].stats.compiled == 1  # the optimizer
    step, (warning,) = run_both(lambda compile: compile(torch.compiler.disable(lambda x: mlp()(x)))(torch.ones(8)))
    assert (step.stats.compiled, step.stats.in_parts) == (0, 1) and "torch.compiler.disable" in warning


def test_another_thread_keeps_its_modules_plain():
    def fn(x):
        random.random()
        (thread := threading.Thread(target=model, args=(x,))).start()
        thread.join()

    model, step = mlp(), compiled(fn)
    step(torch.ones(8))
    assert (step.stats.compiled, step.stats.in_parts) == (0, 1)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_recomputes_the_same_mask_after_the_call_has_ended(is_reentrant):
    block, x = nn.Sequential(nn.Dropout(0.5), nn.Tanh()), torch.rand(64).add(1).requires_grad_()
    step = compiled(lambda x: checkpoint(block, x + 0 * random.random(), use_reentrant=is_reentrant))
    (y := step(x)).sum().backward()
    assert_same(x.grad, (y != 0) * 2 * (1 - y.detach() ** 2))
    assert step.stats.compiled == (not is_reentrant)


def test_a_part_that_returns_a_view_of_its_argument_may_be_written_to():
    class Flat(nn.Module):
        def forward(self, x):
            return x.view(-1)

    def loss_of(model, x, state):
        return model[1](model[0](x * random.random())).relu_().sum()

    run_both(training(loss_of, calls=2, make=lambda: nn.ModuleList([mlp(), Flat()])))


def retries(state):
    while True:
        try:
            return next(state.draws)
        except Exception:
            continue


def exits_on_error(state):
    try:
        return random.random()
    except Exception:
        sys.exit(1)


def takes_a_lock(state):
    assert state.lock.acquire(timeout=5)
    drawn = random.random()
    state.lock.release()
    return drawn


def leaves_a_generator(state):
    def numbers():
        try:
            yield 1.0
        finally:
            state.seen.append("closed")

    return next(_kept := numbers()) * random.random()


def enters_autocast(state):
    (cast := torch.autocast("cpu")).__enter__()
    drawn = random.random()
    cast.__exit__(None, None, None)
    return drawn


def formats_with_a_fallback(state):
    try:
        state.seen.append(f"{torch.ones(2):.2f}")
    except TypeError:
        state.seen.append("no scalar")
    return 1.0


def saves_natively(state):
    safetensors.numpy.save_file({"a": np.full(1, 2.0)}, state.path)
    return 1.0


@pytest.mark.parametrize(
    "body",
    [
        retries,
        exits_on_error,
        takes_a_lock,
        leaves_a_generator,
        enters_autocast,
        formats_with_a_fallback,
        saves_natively,
    ],
)
def test_an_attempt_leaves_no_trace(body, tmp_path):
    def scenario(compile):
        state = types.SimpleNamespace(draws=itertools.count(), lock=threading.Lock(), seen=[], path=str(tmp_path / "a"))
        step, results = compile(lambda x: x * body(state)), []
        for _ in range(3):
            results.append((step(torch.ones(2)), os.path.exists(state.path), torch.is_autocast_enabled("cpu")))
            (tmp_path / "a").unlink(missing_ok=True)
        return results, state.seen

    run_both(scenario)


def test_an_exit_after_a_branch_comes_with_its_output(capsys):
    def fn(x):
        if not x.isfinite().all():
            print("diverged")
            sys.exit(3)

    with pytest.raises(SystemExit) as caught:
        compiled(fn, fullgraph=True)(torch.ones(2) / 0)
    assert caught.value.code == 3 and capsys.readouterr().out == "diverged\n"


def test_a_cached_function_of_the_weights_keeps_its_first_result():
    def scenario(compile):
        first = functools.cache(lambda model: model[0].weight.detach().clone())
        return training(lambda model, x, _: model(x).mean() + (model[0].weight - first(model)).square().sum())(compile)

    assert run_both(scenario)[0].stats.in_parts == 1


def test_packed_sequences():
    def scenario(compile):
        lstm, head = nn.LSTM(8, 8), mlp()
        step = compile(lambda x, n: head(pad_packed_sequence(lstm(pack_padded_sequence(x, n))[0], total_length=5)[0]))
        return [step(torch.randn(5, 2, 8), torch.tensor(lengths)) for lengths in ([5, 3], [2, 1])]

    assert run_both(scenario)[0].stats.in_parts == 2


def late_refusal(compile):
    def step(x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return random.random() if x.mean() > 5 else 0.0

    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    optimizer, step = torch.optim.Adam(model.parameters(), 0.1, eps=1e-2), compile(step)
    return [step(torch.randn(4, 8) + shift) for shift in (0, 0, 0, 10, 0)], model.state_dict()


def test_what_ran_before_a_branch_is_undone():
    assert run_both(late_refusal)[0].stats.in_parts == 2


def test_what_is_too_large_to_undo_raises_and_runs_in_parts_after_a_restart(monkeypatch):
    monkeypatch.setattr(backups, "MOST_BYTES", 0)
    with pytest.raises(onerank.Error, match=r"random\.random.*too late"):
        run_both(late_refusal)
    assert run_both(late_refusal)[0].stats.in_parts == 5


@pytest.mark.parametrize("form", ["layers", "experts"])
def test_many_paths_lead_to_parts_early(form):
    def scenario(compile):
        def fn(x, draws):
            chosen = (at for at, draw in enumerate(draws) if draw > 0.3)
            for at in chosen if form == "layers" else (draws > 0.7).nonzero().flatten().tolist():
                x = x + layers[at](x)
            return x

        layers, step = nn.ModuleList(nn.Linear(2, 2) for _ in range(12)), compile(fn)
        return [step(torch.randn(2), torch.rand(12)) for _ in range(20)]

    with counting_traces() as traces:
        step, (warning,) = run_both(scenario)
    assert len(traces) < 20 and step.stats.in_parts > 12 and "branches on data" in warning


@pytest.mark.parametrize("error", ["raised", "of shapes"])
def test_the_steps_own_error_is_eagers_and_leaves_no_verdict(error, cache):
    def scenario(compile):
        def fn(x):
            seen.append(next(counter))
            if x.ndim > 1 and error == "raised":
                raise KeyError("no such")
            return x @ torch.ones(3)

        seen, counter = [], itertools.count()
        with pytest.raises(Exception) as caught:
            compile(fn)(torch.ones(2, 2))
        return seen, type(caught.value).__name__, str(caught.value), isinstance(caught.value, onerank.Error)

    run_both(scenario)

    def fails(x):
        calls.append(1)
        return x @ torch.ones(3)

    calls, before = [], set(cache.iterdir())
    with logged() as lines, pytest.raises(RuntimeError, match="size") as caught:
        compiled(fails)(torch.ones(2, 2))
    assert calls == [1] and not isinstance(caught.value, onerank.Error) and caught.value.__context__ is None
    assert set(cache.iterdir()) == before and not [each for each in lines if "in parts" in each]


@pytest.mark.parametrize("stage", ["tracing", "lowering"])
def test_a_fault_of_ours_falls_back_and_asks_for_a_report(stage, monkeypatch):
    owner, name = (trace.Session, "_gather") if stage == "tracing" else (Draft, "lower")
    monkeypatch.setattr(owner, name, None)
    step, (warning,) = run_both(training(lambda model, x, state: model(x).mean(), calls=3))
    assert step.stats.in_parts == 3 and "report" in warning


def wrapped(how):
    model = mlp()
    if how == "ddp":
        return DistributedDataParallel(model)
    if how == "grid":
        parallelize_module(model, grid()["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    for each in (model[0], model[2], model):
        fully_shard(each, mesh=grid()["dp"] if how == "grid" else line())
    return model


@on_ranks(4)
def test_one_rank_finds_the_verdict():
    with counting_traces() as traces:
        step, _ = run_both(training(lambda model, x, state: model(x).mean() * random.random(), data=own_data))
    assert programs_compiled(step) == 2 and sum(from_all_ranks(len(traces))) <= 4  # the counter costs one more


@pytest.mark.parametrize("how", ["fsdp", "ddp", "grid"])
@on_ranks(4)
def test_ranks_that_communicate_follow_the_one_that_leaves(how):
    def loss_of(model, x, state):
        y = model(x)
        if dist.get_rank() == 1 and state["calls"] % 2 == 0:
            state["seen"].append(float(np.median((y * 1).detach().numpy())))
        return y.square().mean()

    data = torch.randn if how == "grid" else own_data
    step, warnings = run_both(training(loss_of, make=lambda: wrapped(how), data=data))
    assert step.stats.in_parts == 5 and "np.median" in warnings[0]


@on_ranks(4)
def test_all_ranks_leave_later_on():
    def loss_of(model, x, state):
        return model(x).square().mean() * (random.random() if state["calls"] == 3 else 1)

    assert run_both(training(loss_of, make=lambda: wrapped("fsdp"), data=own_data))[0].stats.in_parts == 2


@on_ranks(4)
def test_a_parameter_that_is_used_only_without_sync_is_averaged():
    class Either(nn.ModuleList):
        def forward(self, x, which):
            return self[which](x)

    def scenario(compile):
        def step(x, syncs):
            with contextlib.nullcontext() if syncs else model.no_sync():
                model(x * (random.random() if syncs else 1), int(syncs)).sum().backward()

        model, step = DistributedDataParallel(Either([mlp(), mlp()]), find_unused_parameters=True), compile(step)
        for syncs in (False, True):
            step(own_data(4, 8), syncs)
        return gradients(model)

    run_both(scenario)


@on_ranks(4)
def test_a_rank_that_has_made_one_more_step_of_the_function_is_followed():
    def fn(x, communicates):
        if communicates:
            dist.all_reduce(x := x + (0 * random.random() if dist.get_rank() == 0 else 0))
        return x

    if dist.get_rank() == 0:
        compiled(fn)(torch.ones(2), False)
    assert_same((step := compiled(fn))(torch.ones(2), True), torch.full((2,), 4.0))
    assert step.stats.in_parts == 1


def leave_alone_later_on():
    def fn(x, is_drawn):
        dist.all_reduce(x := x * (random.random() if is_drawn else 1))
        return x

    step = compiled(fn)
    step(torch.ones(2), False)
    if dist.get_rank():
        step(torch.ones(2), False)
        os._exit(1)
    with pytest.raises(onerank.Error, match=r"random\.random.*gone on into a program"):
        step(torch.ones(2), True)
    return "raised"


def test_a_rank_raises_where_its_peers_are_within_a_program():
    with Ranks(2) as ranks:
        assert ranks.run(leave_alone_later_on, lost=[1]) == ["raised"]


class Trained(nn.Linear):
    def loss(self, x):
        return super().forward(x).square().mean()


@pytest.mark.parametrize("handle", ["compiled", "original"])
def test_a_forward_that_is_assigned_later_is_compiled(handle):
    original, x = Trained(8, 8), torch.randn(4, 8)
    model = compiled(original, fullgraph=True)
    model(x)
    (model if handle == "compiled" else original).forward = model.loss
    assert_same(model(x), Trained.loss(original, x))
    assert model.stats.compiled == 2
    assert model.forward.__func__ is Trained.loss  # which accelerate wraps, for mixed precision


def test_a_class_that_is_patched_later_is_followed(monkeypatch):
    model, x = compiled(Trained(8, 8), fullgraph=True), torch.randn(4, 8)
    model(x)
    monkeypatch.setattr(Trained, "forward", Trained.loss)
    assert_same(model(x), Trained.loss(model, x))
    assert model.stats.compiled == 2
