"""Common ops and modules give eager's values, with no more launches or syncs."""

import copy

import pytest
import torch
from samples import RANDOM, SAMPLES, with_gradients
from stand_in import runtime, values
from support import assert_same

import onerank

IN_BFLOAT16 = [
    name for name in SAMPLES if any(word in name for word in ("rms_norm", "LayerNorm", "attention", "softmax"))
]
WITHOUT_VALUES = ["depthwise Conv1d", "LSTM", "GRUCell"]  # their kernels have no CPU twin
LAUNCHES_FOR_KEYS = 3  # in a call that draws at all: the copy of its seed, and two kernels


def observe(step, args):
    """The result, launches and syncs of a second call."""
    step(*copy.deepcopy(args))
    results, args = [], copy.deepcopy(args)
    counts = runtime.counted(lambda: results.append(step(*args)))
    return results[0], sum(counts[name] for name in runtime.DEVICE_WORK), counts["syncs"]


def results_at_no_greater_cost(name, dtype):
    """Eager's, and then each back end's. Where eager waits for the device, more launches may take that wait's place."""
    function, args = SAMPLES[name](dtype)
    wanted, launches, syncs = observe(step := with_gradients(function), args)
    yield wanted
    for backend in ("eager", "inductor"):
        got, our_launches, our_syncs = observe(onerank.compile(step, backend=backend, fullgraph=True), args)
        assert (our_syncs, our_launches) <= (syncs, launches), backend
        yield got


class TestWithValues:
    @pytest.fixture(autouse=True, scope="class")
    def computing(self):
        with values.computed():
            yield

    @pytest.mark.parametrize("name", [name for name in SAMPLES if name not in WITHOUT_VALUES])
    def test_in_float32(self, name):
        wanted, *ours = results_at_no_greater_cost(name, torch.float32)
        assert_same(ours, [wanted, wanted], 1e-2 if name == "autocast" else 1e-4)

    @pytest.mark.parametrize("name", IN_BFLOAT16)
    def test_in_bfloat16(self, name):
        wanted, *ours = results_at_no_greater_cost(name, torch.bfloat16)
        assert_same(ours, [wanted, wanted], 5e-2)


@pytest.mark.parametrize("name", WITHOUT_VALUES)
def test_costs_alone(name):
    wanted, *ours = results_at_no_greater_cost(name, torch.float32)
    assert [each[0].shape for each in ours] == [wanted[0].shape] * 2


@pytest.mark.parametrize("name", RANDOM)
def test_a_draw_is_one_kernel_and_no_sync(name):
    function, args = RANDOM[name](torch.float32)
    _, launches, syncs = observe(step := with_gradients(function), args)
    _, our_launches, our_syncs = observe(onerank.compile(step, fullgraph=True), args)
    assert our_launches <= launches + LAUNCHES_FOR_KEYS and our_syncs <= syncs
