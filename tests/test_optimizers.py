import math
import warnings

import pytest
import torch
from cluster import Ranks, on_ranks
from support import assert_matches_eager, mlp, train_step
from torch import optim
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import lr_scheduler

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
