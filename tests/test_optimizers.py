import copy
import math
import warnings

import pytest
import torch
from cluster import Ranks, on_ranks
from support import assert_matches_eager, mlp, train_step
from torch import optim
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import lr_scheduler

import onerank

OPTIMIZERS = {
    "adamw": (1, lambda p: optim.AdamW(p, 0.01, weight_decay=0.1)),
    "adamw foreach": (1, lambda p: optim.AdamW(p, 0.01, foreach=True)),
    "adamw fused": (1, lambda p: optim.AdamW(p, 0.01, fused=True)),
    "adam amsgrad": (1, lambda p: optim.Adam(p, 0.01, weight_decay=0.1, amsgrad=True, maximize=True)),
    "adam groups": (1, lambda p: optim.Adam([{"params": p[:2], "lr": 0.1}, {"params": p[2:], "eps": 1e-3}])),
    "sgd": (1, lambda p: optim.SGD(p, 0.1, fused=True)),
    "sgd momentum": (2, lambda p: optim.SGD(p, 0.1, momentum=0.9, nesterov=True, foreach=True)),
    "rmsprop": (2, lambda p: optim.RMSprop(p, momentum=0.5)),
    "adagrad": (1, optim.Adagrad),
    "adamax": (2, optim.Adamax),
    "nadam": (2, optim.NAdam),
}


@pytest.mark.core
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_match_eager(name):
    programs, make = OPTIMIZERS[name]

    def scenario(compile):
        model = mlp()
        model[0].bias.requires_grad_(False)
        model.unused = torch.nn.Parameter(torch.ones(2))
        optimizer, step = make(list(model.parameters())), compile(train_step)
        schedule = lr_scheduler.StepLR(optimizer, 1, 0.5)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*lr_scheduler.step")
            for _ in range(5):
                step(model, optimizer, torch.randn(4, 8))
                schedule.step()
        return model.state_dict(), optimizer.state_dict()

    assert_matches_eager(scenario, programs=programs)


SCHEDULES = {
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda n: n / 4),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=10),
    "sequence": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.5)], [2]
    ),
}


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("name", SCHEDULES)
def test_schedulers_need_one_program(name, inside):
    def step(model, optimizer, schedule, x):
        train_step(model, optimizer, x)
        if inside:
            schedule.step()

    def scenario(compile):
        model, compiled = mlp(), compile(step)
        optimizer = optim.AdamW(model.parameters(), 0.05)
        schedule = SCHEDULES[name](optimizer)
        for _ in range(6):
            compiled(model, optimizer, schedule, torch.randn(4, 8))
            if not inside:
                schedule.step()
        return model.state_dict(), schedule.get_last_lr(), schedule.last_epoch

    assert_matches_eager(scenario)


def test_a_restored_optimizer_runs_the_same_program():
    def scenario(compile):
        model, step = mlp(), compile(train_step)
        optimizer = optim.AdamW(model.parameters())
        for _ in range(3):
            for _ in range(3):
                step(model, optimizer, torch.randn(4, 8))
            saved, optimizer = optimizer.state_dict(), optim.AdamW(model.parameters())
            optimizer.load_state_dict(saved)
        return model.state_dict()

    assert_matches_eager(scenario)


def test_a_step_may_set_its_own_rate():
    def step(model, optimizer, x, rate):
        for group in optimizer.param_groups:
            group["lr"] = rate / 2
        train_step(model, optimizer, x)

    def scenario(compile):
        model, compiled = mlp(), compile(step)
        optimizer = optim.AdamW(model.parameters())
        for rate in (0.1, 0.0, 0.3, 0.2):
            compiled(model, optimizer, torch.randn(4, 8), rate)
        return model.state_dict(), optimizer.param_groups[0]["lr"]

    assert_matches_eager(scenario)


def test_a_schedule_computed_in_the_step_does_not_recompile():
    def step(model, optimizer, x, number):
        optimizer.param_groups[0]["lr"] = 0.05 * (1 + math.cos(math.pi * number / 20))
        train_step(model, optimizer, x)

    def scenario(compile):
        model, compiled = mlp(), compile(step)
        optimizer = optim.SGD(model.parameters())
        for number in range(20):
            compiled(model, optimizer, torch.randn(4, 8), number)
        return model.state_dict(), optimizer.param_groups[0]["lr"]

    assert_matches_eager(scenario, programs=2)


@pytest.mark.parametrize("part", ["param_groups", "state", "defaults"])
def test_a_part_of_the_optimizer_may_be_met_before_it(part):
    def step(model, _, optimizer, x):
        return train_step(model, optimizer, x)

    def scenario(compile):
        model, compiled = mlp(), compile(step)
        optimizer = optim.AdamW(model.parameters(), 0.1)
        losses = [compiled(model, holder, optimizer, torch.randn(4, 8)) for holder in [Held(optimizer, part)] * 4]
        return losses, model.state_dict(), optimizer.state_dict()["state"]

    assert_matches_eager(scenario, programs=None)


class Held(torch.nn.Module):
    def __init__(self, optimizer, part):
        super().__init__()
        self.part = getattr(optimizer, part)


@pytest.mark.parametrize("clip", [torch.nn.utils.clip_grad_value_, torch.nn.utils.clip_grad_norm_])
@pytest.mark.parametrize("foreach", [None, False, True])
def test_gradient_clipping(clip, foreach):
    def step(model, x):
        model(x).sum().backward()
        clip(model.parameters(), 0.05, foreach=foreach)

    def scenario(compile):
        compile(step)(model := mlp(), torch.randn(4, 8))
        return [each.grad for each in model.parameters()]

    assert_matches_eager(scenario)


@on_ranks(2)
def test_a_redundancy_free_optimizer():
    def scenario(compile):
        model, step = mlp(), compile(train_step)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), optim.Adam, lr=0.1)
        return [step(model, optimizer, torch.randn(4, 8)) for _ in range(3)], model.state_dict()

    assert_matches_eager(scenario, programs=2)


def train_after_torch_compile():
    def scenario(compile):
        model, step = torch.compile(mlp(), backend="eager"), compile(train_step)
        optimizer = optim.AdamW(model.parameters())
        return [step(model, optimizer, torch.randn(4, 8)) for _ in range(3)]

    assert_matches_eager(scenario)


def test_adam_stays_one_program_once_torch_compile_has_patched_it():
    with Ranks(1) as rank:
        rank.run(train_after_torch_compile)


@pytest.mark.parametrize("name", ["AdamW", "NAdam", "Adagrad", "RMSprop", "SGD"])
def test_equal_parameters_keep_their_own_state_and_step_counts(name):
    def scenario(compile):
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4)))
        options = {"momentum": 0.5} if name in ("RMSprop", "SGD") else {}
        optimizer, step = getattr(torch.optim, name)(model.parameters(), 0.1, **options), compile(train_step)
        for part in (model, model[2:], model[3]):
            train_step(part, optimizer, torch.randn(2, 4))
        for _ in range(3):
            step(model, optimizer, torch.randn(2, 4))
        return model.state_dict(), optimizer.state_dict()["state"]

    assert_matches_eager(scenario, tolerance=1e-4)


SCRIPT = """
import collections, copy, functools, math, types, torch
from torch import nn, optim
from torch.optim.lr_scheduler import *
model = nn.Linear(2, 2)
model.unused = nn.Parameter(torch.ones(1))
run = types.SimpleNamespace(count=0, losses=[], table={}, tokens=torch.zeros(()))
optimizer = optim.AdamW(model.parameters(), 0.1, eps=1e-3)
def loss_of(x): return (model(x) - x).square().mean()
def descend(x): loss_of(x).backward(); optimizer.step(); optimizer.zero_grad()
def rate(): return optimizer.param_groups[0]["lr"]
def schedulers(): return [each for each in globals().values() if isinstance(each, LRScheduler)]
def seen():
    state = [(key if isinstance(key, str) else key.shape, entry) for key, entry in optimizer.state.items()]
    groups = [{name: each for name, each in group.items() if name != "params"} for group in optimizer.param_groups]
    steps = [(each.last_epoch, each.get_last_lr()) for each in schedulers() if hasattr(each, "last_epoch")]
    return copy.deepcopy((model.state_dict(), model.weight.grad, state, groups, steps, vars(run)))
"""


def script_matches_eager(setup, body, most):
    def scenario(compile):
        exec(f"{SCRIPT}{setup}\ndef step(x, restart):\n {body}", script := {"__name__": "script"})
        step = compile(script["step"])
        restarts = [call == 2 and "restart" in body for call in range(5)]
        return [(copy.deepcopy(step(torch.randn(3, 2), each)), script["seen"]()) for each in restarts]

    with warnings.catch_warnings(action="ignore"):
        (step,) = assert_matches_eager(scenario, programs=None)
    assert step.stats.compiled <= most


SUBCLASS = """
class Own(optim.AdamW):
    {}
optimizer = Own(model.parameters(), 0.1, eps=1e-3)
"""
# What is set up, the step's body, and the most programs that it may take.
STATES = {
    "optimizer met first": ("", "loss_of(x).backward(); optimizer.step(); optimizer.zero_grad()", 1),
    "groups met first": ("groups = optimizer.param_groups", "len(groups); descend(x)", 1),
    "cleared after": ("", "descend(x); restart and optimizer.state.clear()", 4),
    "cleared before": ("", "restart and optimizer.state.clear(); descend(x)", 4),
    "cleared between": ("", "descend(x); optimizer.state.clear(); descend(x)", 2),
    "entry popped": ("", "descend(x); return optimizer.state.pop(model.bias)", 2),
    "entry emptied": ("", "descend(x); restart and optimizer.state[model.bias].clear()", 4),
    "entry replaced": ("", "descend(x); optimizer.state[model.bias] = {}", 2),
    "moment replaced": ("", "descend(x); optimizer.state[model.bias]['exp_avg'] = x[0] * 2", 2),
    "state replaced": ("", "descend(x)\n if restart: optimizer.state = collections.defaultdict(dict)", 4),
    "new state replaced": (
        "optimizer = optim.RMSprop(model.parameters())",
        "descend(x); optimizer.state = collections.defaultdict(dict)",
        1,
    ),
    "own key": ("", "optimizer.state['n'] = optimizer.state.get('n', 0) + 1; descend(x)", 2),
    "looked at": ("", "n = len(optimizer.state); descend(x); return n, len(optimizer.state)", 2),
    "asked for": ("", "descend(x); return [each in optimizer.state for each in model.parameters()]", 2),
    "looked at before a branch": ("", "n = len(optimizer.state); descend(x); return n if x.sum() < 99 else -1", 2),
    "looked at by an alias": ("state = optimizer.state", "n = len(state); descend(x); return n, len(state)", 2),
    "cleared by a later alias": ("state = optimizer.state\ndef drop(): state.clear()", "descend(x); drop()", 1),
    "subclass": (SUBCLASS.format("pass"), "descend(x)", 1),
    "subclass with its own state": (
        SUBCLASS.format(
            "def step(self):\n"
            "        for p in (model.weight, model.bias): p.grad.mul_(2 if self.state.get(p) else 1)\n"
            "        super().step()\n"
            "        self.state[model.bias]['calls'] = self.state[model.bias].get('calls', 0) + 1"
        ),
        "descend(x)",
        2,
    ),
    "subclass that makes other state": (
        SUBCLASS.format(
            "def _init_group(self, *lists):\n"
            "        is_new, found = not self.state, super()._init_group(*lists)\n"
            "        is_new and self.state[model.bias]['exp_avg_sq'].add_(1)\n"
            "        return found"
        ),
        "descend(x)",
        2,
    ),
    "closure": ("", "optimizer.zero_grad(); optimizer.step(lambda: loss_of(x).backward())", 2),
    "nesterov": (
        "optimizer = optim.SGD(model.parameters(), 0.1, 0.9, nesterov=True, foreach=True)",
        "optimizer.zero_grad(); loss_of(x).backward(); optimizer.step()",
        2,
    ),
}


@pytest.mark.parametrize("name", STATES)
def test_state_is_eagers(name):
    script_matches_eager(*STATES[name])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_a_fused_update_in_half_precision_is_exact(name, dtype):
    def step(weight, optimizer, gradient):
        weight.grad = gradient * 1e-4
        optimizer.step()

    def scenario(compile):
        weight, compiled = torch.nn.Parameter(torch.randn(64, dtype=dtype) / 100), compile(step)
        optimizer = getattr(optim, name)([weight], 0.01, weight_decay=0.1, fused=True)
        for _ in range(4):
            compiled(weight, optimizer, torch.randn(64, dtype=dtype))
            optimizer.param_groups[0]["lr"] *= 0.9
        return weight, optimizer.state_dict()["state"]

    assert_matches_eager(scenario, programs=2, tolerance=0)


OTHER = "other = optim.SGD([model.unused], 0.3)\n"
BY_COUNT = "a = LambdaLR(optimizer, lambda _: 1 / (1 + run.count))"
ORDERS = {
    "two optimizers": (
        OTHER + "a, b = ExponentialLR(optimizer, 0.5), CosineAnnealingLR(other, 8)",
        "descend(x); a.step(); b.step(); a.step(); return rate(), b.get_last_lr(), other.param_groups[0]['lr']",
    ),
    "two on one optimizer": (
        "a, b = ExponentialLR(optimizer, 0.5), StepLR(optimizer, 2, 0.9)",
        "b.step(); descend(x); a.step(); descend(x); return a.get_last_lr(), b.get_last_lr()",
    ),
    "chained": (
        "a = ChainedScheduler([ConstantLR(optimizer, 0.5, 3), ExponentialLR(optimizer, 0.9)])",
        "descend(x); a.step(); return a.get_last_lr()",
    ),
    "counter changed before": (BY_COUNT, "descend(x); run.count += 1; a.step(); return rate()"),
    "counter changed after": (BY_COUNT, "descend(x); a.step(); run.count += 1; return rate()"),
    "counter changed around": (BY_COUNT, "run.count += 1; a.step(); descend(x); run.count += 2; a.step(); descend(x)"),
    "counter changed and changed back": (BY_COUNT, "n = run.count; run.count = 5; a.step(); run.count = n; descend(x)"),
    "global": ("n = 0; a = LambdaLR(optimizer, lambda _: 0.9**n)", "global n; n += 1; a.step(); n += 1; descend(x)"),
    "growing list": (
        "a = LambdaLR(optimizer, lambda _: 1 / (1 + sum(run.losses)))",
        "run.losses.append(loss_of(x).item()); a.step(); descend(x); run.losses.append(1.0)",
    ),
    "tensor written before": (
        "a = LambdaLR(optimizer, lambda _: 1 / (1 + run.tokens.item()))",
        "run.tokens += x.numel(); a.step(); descend(x)",
    ),
    "rate set around": (
        "a = ExponentialLR(optimizer, 0.5)",
        "group = optimizer.param_groups[0]; group['lr'] *= 1.5; a.step(); descend(x); group['lr'] += 0.01",
    ),
    "rate in a tensor": (
        "optimizer = optim.SGD(model.parameters(), torch.tensor(0.1)); a = ExponentialLR(optimizer, 0.5)",
        "a.step(); descend(x); a.step(); descend(x); return a.get_last_lr()",
    ),
    "plateau": ("a = ReduceLROnPlateau(optimizer, patience=0)", "a.step(loss_of(x).item()); descend(x)"),
    "own step": (
        "class Own(ExponentialLR):\n"
        "    def step(self):\n"
        "        super().step()\n"
        "        for group in self.optimizer.param_groups: group['weight_decay'] = self.last_epoch / 10\n"
        "a = Own(optimizer, 0.5)",
        "a.step(); descend(x); return a.get_last_lr()",
    ),
    "own formula": (
        "class Own(LRScheduler):\n"
        "    def get_lr(self): return [0.1 * np.cos(self.last_epoch / 9) / (1 + run.count) for _ in self.base_lrs]\n"
        "import numpy as np; a = Own(optimizer)",
        "run.count += 1; a.step(); descend(x)",
    ),
    "function with an effect": (
        "def factor(n):\n    run.count += 1\n    return 1 / (1 + n)\na = LambdaLR(optimizer, factor)",
        "a.step(); descend(x); return run.count",
    ),
}


@pytest.mark.parametrize("name", ORDERS)
def test_schedulers_step_in_eagers_order(name):
    script_matches_eager(*ORDERS[name], most=2 if name in ("own step", "function with an effect") else 1)


def test_a_scheduler_that_would_see_a_later_write_to_a_tensor_is_refused():
    with pytest.raises(onerank.Error, match="scheduler may read a tensor that the step writes to afterwards"):
        script_matches_eager(ORDERS["tensor written before"][0], "a.step(); run.tokens += 1", 2)


def test_another_function_in_a_scheduler_is_another_program():
    body = "run.count += 1; a.step(); descend(x)"
    for setup in ("a = LambdaLR(optimizer, lambda _: 0.5)", BY_COUNT):
        script_matches_eager(setup, body, 2)


def test_a_scheduler_may_set_any_setting_for_a_later_update():
    class Decaying(torch.optim.lr_scheduler.LRScheduler):
        def get_lr(self):
            for group in self.optimizer.param_groups:
                group["weight_decay"], group["betas"] = 0.1 * self.last_epoch, (0.9, 0.5 + 0.05 * self.last_epoch)
            return self.base_lrs

    def scenario(compile):
        def step(x):
            scheduler.step()
            train_step(model, optimizer, x)

        model = mlp()
        scheduler, step = Decaying(optimizer := torch.optim.AdamW(model.parameters(), 0.1, eps=1e-3)), compile(step)
        for _ in range(4):
            step(torch.randn(4, 8))
        return model.state_dict()

    assert_matches_eager(scenario, programs=None)
