"""Changes to Python state, and a step's output, are replayed on each call."""

import argparse
import collections
import contextlib
import copy
import dataclasses
import io
import logging
import logging.handlers
import sys
import types
import warnings

import pytest
import torch
from support import assert_matches_eager, mlp, replayed, train_step
from torch import nn
from torch.optim import lr_scheduler

import onerank

TOTAL = 0


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


class Meter:
    instances_used = 0

    def __init__(self):
        self.total, self.count = 0.0, 0

    def update(self, value, weight):
        self.total += value * weight
        self.count += weight


def new_state():
    state = argparse.Namespace(count=0, total=0.0, items=[], table={"kept": 1, "gone": 2}, seen=set(), meter=Meter())
    state.window, state.counts = collections.deque(maxlen=3), collections.Counter()
    state.lists, state.slotted = collections.defaultdict(list), Slotted()
    state.simple, state.module, state.pair = types.SimpleNamespace(count=0), nn.Linear(2, 2), [0, 0]
    return state


def contents(state):
    nested = {"meter": vars(state.meter), "slotted": state.slotted.count, "simple": vars(state.simple)}
    module = state.module.state_dict(), state.module.training, dict(state.module.named_buffers())
    plain = {"seen": sorted(state.seen), "counts": dict(state.counts), "table": list(state.table.items())}
    return copy.deepcopy({**vars(state), **nested, **plain, "module": module, "names": list(vars(state))})


# Each is a body for `def step(state, x)`, with the most programs that twenty calls may take.
CHANGES = {
    "counter": (1, "state.count += 1"),
    "counter that is used": (1, "state.count += 1; return x * state.count"),
    "count of elements": (1, "state.count += x.numel()"),
    "running total": (1, "state.total += x.sum().item()"),
    "running total by float()": (1, "state.total = 0.9 * state.total + 0.1 * float(x.sum())"),
    "total that starts as an int": (2, "state.count += x.sum().item()"),
    "total that becomes a tensor": (2, "state.total += x.sum()"),
    "best so far": (1, "state.total = max(state.total, x.sum().item())"),
    "meter": (1, "state.meter.update(x.sum().item(), len(x))"),
    "list of tensors": (1, "state.items.append(x * 2)"),
    "list of dicts": (1, "state.count += 1; state.items.append({'step': state.count, 'loss': x.sum().item()})"),
    "list extended": (1, "state.items += [x.sum(), 1]"),
    "list of lists": (2, "state.lists['loss'].append(x.sum().item())"),
    "list that is counted": (1, "state.items.append(x); return x * len(state.items)"),
    "last of a list": (1, "state.items.append(x + 1); return state.items[-1] * 2"),
    "list that is emptied": (3, "state.items.append(x); len(state.items) == 3 and state.items.clear()"),
    "list with a limit": (5, "state.window.append(x); return sum(state.window)"),
    "item of a list": (1, "state.pair[1] += 2"),
    "dict by step": (1, "state.count += 1; state.table[state.count] = x.sum()"),
    "count in a dict": (2, "state.table['n'] = state.table.get('n', 0) + 1"),
    "counter class": (2, "state.counts['calls'] += 1"),
    "deleted item": (2, "state.table.pop('gone', None)"),
    "moved item": (2, "state.table['kept'] = state.table.pop('kept')"),
    "set": (1, "state.count += 1; state.seen.add(state.count % 3)"),
    "slot": (1, "state.slotted.count += 1"),
    "namespace": (1, "state.simple.count += 1"),
    "new attribute": (2, "state.last = x + 1"),
    "deleted attribute": (2, "hasattr(state, 'total') and delattr(state, 'total')"),
    "flag that flips": (2, "state.module.train(not state.module.training)"),
    "every third call": (2, "state.count += 1; return x * 2 if state.count % 3 == 0 else x"),
    "new buffer": (2, "state.module.register_buffer('mean', x.mean())"),
    "unsaved buffer": (2, "state.module.register_buffer('mean', x.mean(), persistent=False)"),
    "new parameter": (2, "state.module.extra = getattr(state.module, 'extra', nn.Parameter(x * 2))"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_replayed(name):
    most, body = CHANGES[name]
    exec(f"def step(state, x): {body}", namespace := {"nn": nn})

    def scenario(compile):
        step, state = compile(namespace["step"]), new_state()
        return [(step(state, torch.randn(3)), contents(state)) for _ in range(20)]

    (step,) = assert_matches_eager(scenario, programs=None)
    assert step.stats.compiled <= most


def test_globals_cells_and_class_attributes():
    def scenario(compile):
        global TOTAL
        TOTAL = Meter.instances_used = calls = 0

        def step(x):
            global TOTAL
            nonlocal calls
            TOTAL, calls = TOTAL + 2, calls + 1
            Meter.instances_used += 3
            return x * calls

        compiled = compile(step)
        return [(compiled(torch.ones(1)), TOTAL, calls, Meter.instances_used) for _ in range(20)]

    assert_matches_eager(scenario)


def test_a_list_among_the_arguments():
    def scenario(compile):
        step, history = compile(lambda x, out, batch: (out.append(x + 1), batch.pop("label"))[1]), []
        batches = [{"label": torch.randn(1), "other": 1} for _ in range(20)]
        return [step(torch.randn(2), history, batch) for batch in batches], history, batches

    assert_matches_eager(scenario)


# Each is a body for `def step(x, count)`.
OUTPUT = {
    "tensor": "print('x is', x * 2, x.sum(), sep=' | ')",
    "tensor with a history": "print(x.clone().requires_grad_() * 2)",
    "tensor that changes afterwards": "y = x + 1; print(y); y.zero_()",
    "f-string": "print(f'{count:03d}: {x.sum().item():.3f} {x.mean():.2f} {x!r}')",
    "format": "print('{:.2f} {}'.format(x.sum().item(), count))",
    "percent": "print('%3d: %8.2f%% %.2f %.1e %s' % (count, x.sum().item(), x[0], x[1].item(), count))",
    "containers": "print({'loss': x.sum().item(), 'all': x.tolist()}, [x.shape, count])",
    "stderr": "print(count, file=sys.stderr, flush=True); sys.stdout.write(f'{count}!')",
    "log": "log.info('step %d has %s', count, x.sum()); log.debug('hidden'); log.warning(f'{x.max():.1f}')",
    "adapter": "logging.LoggerAdapter(log, {}).info('%.2f', x.sum().item())",
    "warning": "warnings.warn(f'large: {x.max().item():.2f}', RuntimeWarning)",
    "in order": "print('a'); log.error('b'); print('c')",
    "around a branch": "print('a', count); x.sum() > -99 and print('b'); print('c')",
}


@pytest.mark.parametrize("name", OUTPUT)
def test_output_has_each_calls_values(name):
    def scenario(compile):
        text, log = io.StringIO(), logging.Logger("steps", logging.INFO)
        log.addHandler(logging.StreamHandler(text))
        exec(f"def step(x, count): {OUTPUT[name]}", namespace := {**globals(), "log": log, "__name__": "script"})
        step = compile(namespace["step"])
        with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("ignore")
                warnings.simplefilter("always", RuntimeWarning)
                for count in range(5):
                    step(torch.randn(3), count)
            print([str(each.message) for each in caught], file=sys.stdout)
        return text.getvalue()

    (step,) = assert_matches_eager(scenario, programs=None)
    assert step.stats.compiled <= 2


SCHEDULERS = {
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 10),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 30),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 4)),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_may_step_anywhere_and_often(name):
    def step(model, optimizer, scheduler, x):
        for part in x:
            train_step(model, optimizer, part)
            scheduler.step()
        return scheduler.get_last_lr()

    def scenario(compile):
        model, compiled = mlp(), compile(step)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
        scheduler = SCHEDULERS[name](optimizer)
        rates = [compiled(model, optimizer, scheduler, torch.randn(2, 3, 8)) for _ in range(5)]
        return rates, model.state_dict(), scheduler.last_epoch

    assert_matches_eager(scenario)


def test_a_restart_replays_without_tracing():
    def step(state, x):
        state.count += 1
        state.items.append(f"{x.sum().item():.1f}")

    for expected in (1, 0):
        compiled, state = replayed(step), new_state()
        for value in range(3):
            compiled(state, torch.full((2,), float(value)))
        assert (state.count, state.items, compiled.stats.compiled) == (3, ["0.0", "2.0", "4.0"], expected)


def test_a_growing_list_that_is_read_whole_stops_at_the_limit(monkeypatch):
    monkeypatch.setenv("ONERANK_RECOMPILE_LIMIT", "3")
    step, state = replayed(lambda state, x: state.items.append(x + sum(state.items))), new_state()
    with pytest.raises(RuntimeError, match=r"`state.items.*` keeps changing"):
        for _ in range(9):
            step(state, torch.ones(1))


def test_a_stored_tensor_that_each_call_replaces_stays_on_the_fast_path(monkeypatch):
    def step(cache, x):
        cache.rows = torch.cat([cache.rows, x])
        return cache.rows.sum(0)

    def scenario(compile):
        cache, compiled = types.SimpleNamespace(rows=torch.ones(2, 3)), compile(step)
        seen = [compiled(cache, torch.randn(1, 3)) for _ in range(6)]
        with monkeypatch.context() as patch:
            patch.delattr("onerank.runtime.resolver.Resolver.resolve")
            seen += [compiled(cache, torch.randn(1, 3)) for _ in range(3)]
        x = torch.ones(1, 3)
        for cache.rows in (torch.ones(4, 3, dtype=torch.float64), torch.randn(3, 5).T, x):
            seen.append(compiled(cache, x))
        return seen, cache.rows

    assert_matches_eager(scenario, programs=None)


class Watcher(logging.Handler):
    def __init__(self, weight):
        super().__init__()
        self.weight, self.seen = weight, []

    def emit(self, record):
        gradient = self.weight.grad
        self.seen.append((None if gradient is None else gradient.tolist(), getattr(self.weight, "stage", None)))


def watched(name):
    weight, log = torch.nn.Parameter(torch.ones(2)), logging.Logger(name)
    log.addHandler(watcher := Watcher(weight))
    return weight, log, watcher


def test_a_handler_finds_gradients_and_attributes_as_they_were_at_its_turn():
    def scenario(compile):
        weight, log, watcher = watched("turns")

        @compile
        def step(x):
            log.warning("before")
            (weight * x).sum().backward()
            weight.stage = "differentiated"
            log.warning("between")
            weight.grad, weight.stage = None, "cleared"
            log.warning("after")

        for call in range(3):
            step(torch.tensor([1.0, call]))
        return watcher.seen

    assert_matches_eager(scenario, programs=None)


@pytest.mark.parametrize("has_gradient", [False, True])
def test_a_handler_is_not_shown_a_gradient_that_is_written_later(has_gradient):
    weight, log, _ = watched("later")
    weight.grad = torch.ones(2) if has_gradient else None

    def step(x):
        if not has_gradient:
            (weight * x).sum().backward()
        log.warning("now")
        (weight * x).sum().backward()

    with pytest.raises(onerank.Error, match="writes to afterwards"):
        replayed(step)(torch.ones(2))


class Looking(logging.Handler):
    def __init__(self, look):
        super().__init__()
        self.look, self.seen = look, []

    def emit(self, record):
        self.seen.append(self.look())


def looking(look):
    (log := logging.Logger("looking")).addHandler(handler := Looking(look))
    return log, handler.seen


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 1)

    def forward(self, x):
        return self.layer(x)


@pytest.mark.parametrize("make", [Tower, lambda: nn.Sequential(Tower())])
@pytest.mark.parametrize("through_a_helper", [False, True])
def test_a_handler_finds_gradients_through_pytorchs_functions(make, through_a_helper):
    def scenario(compile):
        model = make()
        norm, listed = (
            lambda: nn.utils.clip_grad_norm_(model.parameters(), 1e9).item(),
            lambda: [each.grad.tolist() for each in model.parameters()],
        )
        log, seen = looking(norm if through_a_helper else listed)

        @compile
        def step(x):
            model(x).sum().backward()
            log.warning("now")
            model.zero_grad()

        step(torch.ones(2))
        return seen

    assert_matches_eager(scenario)


@pytest.mark.parametrize("keeper", ["arguments", "extra", "buffer"])
@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda x: [1], lambda items: items.append(2)),
        (lambda x: x.sum(), lambda total: total.add_(1)),
        (lambda x: types.SimpleNamespace(count=1), lambda run: setattr(run, "count", 2)),
    ],
)
def test_a_handler_is_not_left_with_a_copy_of_what_changes(keeper, make, change):
    log, kept, buffer = looking(int)[0], [], logging.handlers.BufferingHandler(10)
    emit = {
        "arguments": lambda record: kept.append(record.args[0]),
        "extra": lambda record: kept.append(record.value),
        "buffer": buffer.emit,
    }
    log.handlers = [buffer if keeper == "buffer" else logging.Handler()]
    log.handlers[0].emit = emit[keeper]

    def step(x, changes):
        log.warning("%s", value := make(x), extra={"value": value})
        if changes:
            change(value)

    onerank.compile(step, backend="eager", fullgraph=True)(torch.ones(2), False)
    assert str(buffer.buffer[0].value if keeper == "buffer" else kept[0]) == str(make(torch.ones(2)))
    with pytest.raises(onerank.Error, match="may keep a value that the step changes afterwards"):
        onerank.compile(step, backend="eager", fullgraph=True)(torch.ones(2), True)


def test_a_scheduler_finds_gradients_through_a_modules_parameters():
    def scenario(compile):
        model = Tower()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scheduler = lr_scheduler.LambdaLR(
            optimizer, lambda _: 1 / (1 + sum(float(p.grad.norm()) for p in model.parameters() if p.grad is not None))
        )

        @compile
        def step(x):
            model(x).sum().backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

        return [(step(torch.ones(2) * call), scheduler.get_last_lr()) for call in range(3)]

    assert_matches_eager(scenario, programs=None)


def test_a_handler_that_is_added_later_finds_the_gradients_and_attributes():
    def scenario(compile):
        weight, (log, _) = nn.Parameter(torch.ones(2)), looking(int)

        @compile
        def step(x):
            weight.grad, weight.marks = None, [1]
            (weight * x).sum().backward()
            log.warning("now")
            weight.marks.append(2)

        for _ in range(3):
            step(torch.ones(2))
        log.addHandler(handler := Looking(lambda: (weight.grad.tolist(), list(weight.marks))))
        step(torch.full([2], 5.0))
        return handler.seen, weight.marks

    assert_matches_eager(scenario, programs=None)


def test_a_gradient_that_no_effect_reads_does_not_outlast_the_program():
    weight, (log, _) = nn.Parameter(torch.ones(2)), looking(int)

    def step(x):
        (weight * x).sum().backward()
        log.warning("now")
        weight.grad = None

    (program,) = replayed(step).capture(torch.ones(2)).programs
    assert "mul" not in str(program)


OUT_OF_TURN = {
    "a parameter": (lambda m: next(m.parameters()).tolist(), lambda m, log: (log(), m.layer.weight.data.mul_(2))),
    "a tensor on a tensor": (lambda m: m.layer.bias.total.tolist(), lambda m, log: (log(), m.layer.bias.total.add_(1))),
    "new data": (
        lambda m: m.layer.bias.grad.tolist(),
        lambda m, log: (log(), setattr(m.layer.bias.grad, "data", m.layer.bias.grad * 2)),
    ),
    "a parameter frozen meanwhile": (
        lambda m: m.layer.bias.requires_grad,
        lambda m, log: (m.requires_grad_(False), log(), m.requires_grad_(True)),
    ),
    "a gradient that it clears": (
        lambda m: setattr(m.layer.bias, "grad", None),
        lambda m, log: (log(), m.layer.bias.grad is None),
    ),
}


@pytest.mark.parametrize("case", OUT_OF_TURN)
def test_a_handler_that_would_meet_a_tensor_out_of_turn_is_refused(case):
    model, (look, go_on) = Tower(), OUT_OF_TURN[case]
    model.layer.bias.total = torch.zeros(1)
    log, _ = looking(lambda: look(model))

    def step(x):
        model(x).sum().backward()
        go_on(model, lambda: log.warning("now"))

    with pytest.raises(onerank.Error, match="a log's handler"):
        replayed(step)(torch.ones(2))
