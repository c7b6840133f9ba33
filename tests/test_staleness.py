"""Whatever changes, a stale program never runs. Each change comes after the quick check has taken over."""

import argparse
import functools
import importlib
import operator
import os
import sys
import types

import numpy as np
import pytest
import torch
from support import assert_same, logged, mlp, replayed
from torch import nn

import onerank

SCALE = 2.0
OPTIONS = argparse.Namespace(shift=1, unread=0)


def helper(x):
    return x * SCALE


class Scaled(nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        self.net, self.mode, self.gain = mlp(), "plain", 1.0
        self.table, self.array = {"relu": True}, np.ones(8, np.float32)
        self.settings = types.SimpleNamespace(sizes=[1, 2])

    def forward(self, x):
        y = helper(self.net(x)) ** self.power * self.gain * torch.from_numpy(self.array) + OPTIONS.shift
        y = y.relu() if self.table.get("relu") else y
        return (y if self.mode == "plain" else -y) + sum(self.settings.sizes) + int(os.getenv("TEST_BIAS", "0"))


def swap_data(model, patch):
    model.net[0].weight.data = torch.randn(16, 8)


CHANGES = {
    "model.mode": lambda model, patch: setattr(model, "mode", "negated"),
    "model.gain": lambda model, patch: setattr(model, "gain", 3.0),
    "model.table": lambda model, patch: model.table.update(gelu=model.table.pop("relu")),
    "model.array": lambda model, patch: model.array.fill(2),
    "model.settings.sizes": lambda model, patch: model.settings.sizes.append(4),
    "model.net.1": lambda model, patch: model.net.__setitem__(1, nn.Tanh()),
    "model.net.1.approximate": lambda model, patch: setattr(model.net[1], "approximate", "tanh"),
    "model.net._forward_hooks": lambda model, patch: model.net.register_forward_hook(lambda m, i, out: out + 1),
    "model.net.0.weight": lambda model, patch: model.net[0].weight.requires_grad_(False),
    "Scaled.power": lambda model, patch: patch.setattr(Scaled, "power", 2),
    "Scaled.forward": lambda model, patch: patch.setattr(Scaled, "forward", lambda self, x: x + 1),
    "GELU.forward": lambda model, patch: patch.setattr(nn.GELU, "forward", lambda self, x: x + 1),
    "SCALE": lambda model, patch: patch.setitem(globals(), "SCALE", 5.0),
    "helper": lambda model, patch: patch.setitem(globals(), "helper", lambda x: x - 1),
    "OPTIONS.shift": lambda model, patch: patch.setattr(OPTIONS, "shift", 7),
    "TEST_BIAS": lambda model, patch: patch.setenv("TEST_BIAS", "3"),
}
NO_RECOMPILE = {
    "new data": swap_data,
    "new parameter": lambda model, patch: setattr(model.net[2], "bias", nn.Parameter(torch.randn(8))),
    "unread attribute": lambda model, patch: patch.setattr(OPTIONS, "unread", 1),
    "unread variable": lambda model, patch: patch.setenv("TEST_OTHER", "1"),
}


@pytest.mark.parametrize("name", [*CHANGES, *NO_RECOMPILE])
def test_a_change_of_state_is_seen_and_named(name, monkeypatch):
    model, x, step = Scaled(), torch.randn(2, 8), replayed(lambda model, x: model(x))
    for _ in range(3):
        step(model, x)
    (CHANGES | NO_RECOMPILE)[name](model, monkeypatch)
    with logged() as lines:
        for _ in range(3):
            assert_same(step(model, x), model(x))
    assert step.stats.compiled == 1 + (name in CHANGES)
    assert name in NO_RECOMPILE or any(name in line for line in lines if "Recompiling" in line), lines


@pytest.mark.parametrize(
    ("other", "said"),
    [(torch.ones(4), "x: shape (3,) -> shape (4,)"), (torch.ones(3).double(), "x: dtype float32 -> dtype float64")],
)
def test_a_change_of_argument_is_logged(other, said):
    step = replayed(lambda x: x / 3)
    for _ in range(3):
        step(torch.ones(3))
    with logged() as lines:
        assert_same(step(other), other / 3)
    assert any(said in line for line in lines), lines


def test_ambient_state_is_part_of_the_signature():
    weight, step = torch.randn(3, 3), replayed(lambda x: x @ weight)
    for _ in range(3):
        assert step(torch.ones(3, 3)).dtype == torch.float32
    with torch.autocast("cpu"):
        assert step(torch.ones(3, 3)).dtype == torch.bfloat16


def test_edited_source_is_never_served_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "edited_main.py").write_text(
        "def step(x):\n    import edited_helper\n    return edited_helper.act(x)\n"
    )
    counts = []
    for text, factor in [("x * 2", 2), ("x * 2  # a comment", 2), ("x * 3", 3)]:
        (tmp_path / "edited_helper.py").write_text(
            f"def inner(x):\n    return {text}\ndef act(x):\n    return inner(x)\n"
        )
        for name in ("edited_main", "edited_helper"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        step = replayed(importlib.import_module("edited_main").step)
        assert step(torch.ones(1)).item() == factor
        counts.append((step.stats.compiled, step.stats.loaded))
    assert counts == [(1, 0), (0, 1), (1, 0)]


def test_a_memoised_function_does_not_hide_what_it_read_or_keep_a_fake():
    @functools.cache
    def ramp(size):
        return torch.arange(size) * SCALE

    ramp(1)
    assert_same(replayed(lambda x: x + ramp(3) + ramp(1))(torch.ones(3)), 1 + torch.arange(3) * SCALE)
    assert ramp.cache_info().currsize == 1 and type(ramp(3)) is torch.Tensor


def test_reads_by_a_computed_name_are_watched(monkeypatch):
    step = replayed(lambda x, name: x * getattr(Scaled, name) + globals()["SCALE"])
    results = [step(torch.ones(()), "power").item()]
    monkeypatch.setattr(Scaled, "power", 4)
    results.append(step(torch.ones(()), "power").item())
    monkeypatch.setitem(globals(), "SCALE", 0.5)
    assert [*results, step(torch.ones(()), "power").item()] == [3.0, 6.0, 4.5]


def test_an_int_that_changes_becomes_an_input():
    def fn(x, number):
        return x + number if isinstance(number, int) else x

    step = replayed(fn)
    assert [step(torch.zeros(()), number).item() for number in range(30)] == list(range(30))
    assert step.stats.compiled == 2


def test_a_branch_on_a_float_is_a_condition():
    step = replayed(lambda x, rate: x * rate if rate > 0.5 else -x)
    rates = (0.9, 0.7, 0.8, 0.1, 0.2, 0.6, float("inf"))
    assert [step(torch.ones((), dtype=torch.float64), rate).item() for rate in rates] == [
        0.9,
        0.7,
        0.8,
        -1,
        -1,
        0.6,
        rates[-1],
    ]
    assert step.stats.compiled == 3


def test_recompiles_are_capped_and_the_value_is_named(monkeypatch):
    monkeypatch.setenv("ONERANK_RECOMPILE_LIMIT", "3")
    step = replayed(lambda x, tag: x + len(tag))
    with pytest.raises(onerank.Error, match="`tag` keeps changing"):
        for length in range(10):
            step(torch.ones(1), "x" * length)
    assert step.stats.compiled == 4


def test_code_made_by_exec_has_its_globals_watched():
    spaces = [{"FACTOR": 2.0}, {"FACTOR": 3.0}]
    first, second = (eval("lambda x: x * FACTOR", space) for space in spaces)
    step = replayed(lambda x: second(first(x)))
    assert [step(torch.ones(())).item() for _ in range(3)] == [6.0] * 3
    spaces[1]["FACTOR"] = 5.0
    assert step(torch.ones(())).item() == 10.0


def test_changes_to_a_lasting_tensor_are_seen():
    table = {"weight": torch.randn(3, 3)}

    def fn():
        weight = table["weight"]
        return weight.flatten() * 2, weight.requires_grad, weight.grad

    step = replayed(fn)
    for change in (
        lambda weight: weight.t_(),
        lambda weight: setattr(weight, "data", weight.data.double()),
        lambda weight: weight.resize_(2, 2),
        lambda weight: setattr(weight, "grad", torch.ones_like(weight)),
        lambda weight: weight.requires_grad_(),
        lambda weight: weight.requires_grad_(False),
        lambda weight: setattr(weight, "grad", None),
        lambda weight: setattr(weight, "grad", torch.zeros_like(weight)),
        lambda weight: table.update(weight=torch.ones(4)[1:]),
        lambda weight: weight._base.requires_grad_(),
    ):
        for _ in range(3):
            assert_same(step(), fn())
        change(table["weight"])
        assert_same(step(), fn())


@pytest.mark.parametrize(
    "pair",
    [
        (torch.Tensor.sin, torch.Tensor.cos),
        (torch.sin, torch.cos),
        (torch.ops.aten.sin.default, torch.ops.aten.cos.default),
        (torch.ones(3).__add__, torch.ones(3).__mul__),
        (operator.itemgetter(0), operator.itemgetter(1)),
        [eval(f"lambda x: x * {factor}", {"__name__": "torch.made_up"}) for factor in (2, 3)],
    ],
)
def test_library_callables_are_told_apart(pair):
    step, x = replayed(lambda function, x: function(x)), torch.randn(3)
    assert_same([step(function, x) for function in pair], [function(x) for function in pair])


def times(x, by):
    return x * (by[0] if isinstance(by, list) else by)


def method_times(self, x, by):
    return times(x, by)


WRAPPERS = {
    "a partial's keyword": lambda by: staticmethod(functools.partial(times, by=by)),
    "a list in a partial's keyword": lambda by: staticmethod(functools.partial(times, by=[by])),
    "a class method": lambda by: classmethod(functools.partial(method_times, by=by)),
    "a partial method's keyword": lambda by: functools.partialmethod(method_times, by=by),
    "a list in a partial method's arguments": lambda by: functools.partialmethod(lambda _, by, x: times(x, by), [by]),
    "a property": lambda by: property(functools.partial(lambda _, by: lambda x: times(x, by), by=by)),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_what_a_wrapper_holds_may_change_on_every_call(wrapper):
    class Owner:
        scale = None

    owner = Owner()
    step = replayed(lambda x: owner.scale(x))
    for by in (2.0, 3.0, 4.0, 5.0, 2.0):
        Owner.scale = WRAPPERS[wrapper](by)
        assert step(torch.ones(1)).item() == by


SELECTORS = {
    "an index": (operator.itemgetter, lambda selector, x: selector(x)),
    "a method's argument": (lambda held: operator.methodcaller("__getitem__", held), lambda selector, x: selector(x)),
    "a slice's end": (slice, lambda selector, x: x[: selector.stop[0]] * 2),
}


@pytest.mark.parametrize("is_passed", [False, True])
@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
@pytest.mark.parametrize("kind", SELECTORS)
def test_what_a_selector_holds_may_change(kind, container, is_passed):
    make, use = SELECTORS[kind]
    selector, x = make(held := container([1, 0])), torch.randn(5)
    step = replayed(lambda x, given: use(given or selector, x))
    for held[0] in (1, 1, 1, 2, 3, 4, 1):
        assert_same(step(x, selector if is_passed else None), use(selector, x))


def test_a_selector_sees_what_the_step_has_written():
    total = operator.methodcaller("sum", dim=(dims := []), keepdim=True)

    def fn(x):
        dims.append(len(dims))
        return total(x)

    step = replayed(fn)
    assert [step(torch.ones(2, 3, 4)).shape for _ in range(3)] == [(1, 3, 4), (1, 1, 4), (1, 1, 1)]


def test_a_partials_keyword_that_changes_becomes_an_input():
    model = nn.Module()
    step = replayed(lambda x: model.scale(x))
    for by in (2.0, 3.0, 4.0, 5.0, 2.0):
        model.scale = functools.partial(times, by=by)
        assert step(torch.ones(1)).item() == by
    assert step.stats.compiled == 2
