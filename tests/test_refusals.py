"""What cannot be compiled faithfully raises with the user's line, says how to fix it, and changes nothing."""

import copy
import ctypes
import itertools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import assert_same, mlp, replayed
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import loss_parallel

import onerank
from onerank._torch.ambient import ambient_state

TALLY = np.zeros(1)
COUNTER = itertools.count()
HIDDEN = torch.ones(1)
HIDDEN_ADDRESS = id(HIDDEN)


def fills_an_array(model, loss):
    TALLY[0] += 1  # here
    return loss + 1


def freezes(model, loss):
    model[0].weight.requires_grad_(False)  # here
    return loss + 1


def swaps_data(model, loss):
    model[0].weight.data = model[0].weight.data * 2  # here
    return loss + 1


def draws_in_python(model, loss):
    noise = random.random()  # here
    return loss + noise


def advances_an_iterator(model, loss):
    return loss + next(COUNTER)  # here


def reaches_a_hidden_tensor(model, loss):
    return loss + ctypes.cast(HIDDEN_ADDRESS, ctypes.py_object).value  # here


def swallows_the_refusal(model, loss):
    try:
        torch.manual_seed(1)  # here
    except Exception:
        return loss


FIXES = {
    fills_an_array: "TALLY.*outside the step",
    freezes: "requires_grad",
    swaps_data: "copy_",
    draws_in_python: "random.*outside the step",
    advances_an_iterator: "as an argument",
    reaches_a_hidden_tensor: "as an argument",
    swallows_the_refusal: "Seed the generator outside",
}


@pytest.mark.parametrize("offence", FIXES, ids=lambda offence: offence.__name__)
def test_refusals_name_the_line_and_leave_everything_untouched(offence):
    def step(model, optimizer, x):
        loss = model(x).sum()
        loss.backward()
        optimizer.step()
        return offence(model, loss)

    model = mlp()
    optimizer, before, weight = (
        torch.optim.AdamW(model.parameters()),
        copy.deepcopy(model.state_dict()),
        model[0].weight,
    )
    with pytest.raises(onerank.Error, match=rf"test_refusals.py:\d+, `.*# here`.*{FIXES[offence]}"):
        replayed(step)(model, optimizer, torch.randn(2, 8))
    assert_same(model.state_dict(), before, 0)
    assert model[0].weight is weight and weight.requires_grad and weight.grad is None and model.training
    assert not optimizer.state and optimizer.param_groups[0]["params"][0] is weight
    assert TALLY[0] == 0 and type(optimizer.param_groups[0]["lr"]) is float


def test_a_backward_pass_cannot_leave_through_an_argument():
    with pytest.raises(onerank.Error, match=r"test_refusals.py:\d+.*reaches `x`.*outside"):
        replayed(lambda x: x.sum().backward())(torch.ones(2, requires_grad=True) * 2)


def test_a_gradient_into_a_stored_history_is_refused():
    stored = torch.ones(2, requires_grad=True) * 2
    with pytest.raises(onerank.Error, match="computed outside the step"):
        replayed(lambda x: (x * stored).sum().backward())(torch.ones(2))


def test_the_steps_own_error_keeps_its_class():
    def step(x):
        raise KeyError("missing")

    with pytest.raises(KeyError, match=r"test_refusals.py:\d+.*missing") as caught:
        replayed(step)(torch.ones(1))
    assert isinstance(caught.value, onerank.Error)


@pytest.mark.core
def test_every_override_is_undone_after_a_failure():
    def snapshot():
        classes = Shard, DTensor, dist.ProcessGroup, dist.DeviceMesh, torch.SymInt
        functions = dist.all_reduce, dist.get_group_rank, torch.get_rng_state
        return [dict(vars(each)) for each in classes], [each.__code__ for each in functions], torch._grouped_mm

    def step(x):
        with loss_parallel():
            raise ValueError("midway")

    before = snapshot(), ambient_state(), dict(globals())
    with pytest.raises(ValueError, match="midway"):
        replayed(step)(torch.ones(1))
    assert (snapshot(), ambient_state()) == before[:2] and globals().keys() == before[2].keys()


def test_a_moved_private_name_says_which_releases_are_supported(monkeypatch):
    monkeypatch.delattr(Shard, "_to_new_shard_dim")
    with pytest.raises(onerank.Error, match=r"supported releases are torch 2\.11\.0 through 2\.16\.0"):
        replayed(lambda x: x + 1)(torch.ones(1))
