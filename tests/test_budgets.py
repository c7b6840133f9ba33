"""`memory_budget`, and the report of a program's memory."""

import json
import re
import time

import drawn_budgets
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from cluster import on_ranks, python
from drawn_budgets import programs_in
from support import assert_same, from_all_ranks, line, logged, own_data, peak_bytes, place, replayed, train_step
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import onerank
from onerank import settings
from onerank.cli import main
from onerank.runtime.options import budget_in_bytes

KIB, MIB = 2**10, 2**20


def model_and_optimizer(depth=6):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 16)) for _ in range(depth)))
    return model, torch.optim.Adam(model.parameters(), 0.01)


def least_for(fn, *args, **options):
    with pytest.raises(onerank.Error, match="cannot meet its `memory_budget` of 2 bytes") as raised:
        replayed(fn, memory_budget=2, **options)(*args)
    return int(re.search(r"can meet is .*?(\d+) bytes", str(raised.value))[1])


def planned(budget, fn, *args, **options):
    """The program that one call compiles, and its measured peak with its inputs."""
    before = programs_in(settings.cache_dir())
    (step := replayed(fn, memory_budget=budget, **options))(*args)
    (program,) = (each for each in programs_in(settings.cache_dir()) if each not in before)
    return program, program.memory.inputs + peak_bytes(step, *args)


@pytest.mark.parametrize(
    ("given", "nbytes"),
    [("70GiB", 70 * 2**30), ("1.5 MiB", 3 * 2**19), ("80gb", 8 * 10**10), ("4096", 4096), (7e10, 7 * 10**10), (99, 99)],
)
def test_the_forms_of_a_budget(given, nbytes):
    assert budget_in_bytes(given) == nbytes


@pytest.mark.parametrize(
    "given", ["70G", "-1GiB", "", "GiB", "0MiB", "1,5GB", 0, 0.5, 1, True, float("nan"), [70], "9" * 9999]
)
def test_a_malformed_budget_names_the_forms(given):
    with pytest.raises(onerank.Error, match=r"`memory_budget` is .* a number of bytes, or a size such as '70GiB'"):
        onerank.compile(torch.sin, memory_budget=given)


@pytest.mark.core
def test_a_smaller_budget_repeats_more_and_one_that_fits_repeats_nothing():
    call = *model_and_optimizer(), torch.randn(512, 16)
    free, least = planned(None, train_step, *call)[0].memory.total, least_for(train_step, *call)
    assert least < free / 2
    repeated = []
    for budget in (free, free - 1, (free + least) // 2, least):
        program, measured = planned(budget, train_step, *call)
        assert 0.97 * program.memory.total <= measured <= program.memory.total <= budget
        repeated.append(program.memory.recomputed)
    assert repeated[:2] == [0, 1] and repeated[1] < repeated[2] < repeated[3]


@pytest.mark.parametrize("by_data", [False, True])
def test_the_optimizers_state_counts_in_a_program_that_does_not_update(by_data):
    (model, optimizer), x = model_and_optimizer(), torch.randn(64, 16)

    def step(x, updates):
        (loss := model(x).square().mean()).backward()
        if loss.isfinite() if by_data else updates:
            optimizer.step()
        norms = [each.grad.norm() for each in model.parameters()]
        optimizer.zero_grad()
        return norms

    compiled = replayed(step, memory_budget=(budget := 1400 * KIB))
    for updates in (True, False):
        compiled(x, updates)
    state = (each for entry in optimizer.state.values() for each in entry.values())
    held = sum(each.nbytes for each in (x, *model.parameters(), *state))
    assert held + peak_bytes(compiled, x, False) <= budget < held + peak_bytes(replayed(step), x, False)


@on_ranks(2)
def test_a_batch_that_is_over_the_budget_is_its_ranks_alone():
    model = model_and_optimizer(1)[0]
    step = replayed(lambda x: torch.autograd.grad(model(x).sum(), list(model.parameters())), memory_budget=MIB)
    dist.barrier()
    if dist.get_rank():
        time.sleep(0.1)  # so that it waits for its peer's compile
        assert len(step(torch.ones(10, 16))) == 4
    else:
        with pytest.raises(onerank.Error, match="cannot meet"):
            step(torch.ones(4000, 16))


def test_what_is_cheapest_is_repeated_first():
    def step(x, weights):
        for weight in weights:
            x = (x @ weight).sin().sin()
        return torch.autograd.grad(x.sum(), weights)

    call = torch.randn(1024, 256), [torch.randn(256, 256, requires_grad=True) for _ in range(9)]
    free = planned(None, step, *call)[0].memory.total
    compiled = replayed(step, memory_budget=free - 4 * MIB)
    assert_same(compiled(*call), step(*call), 0)
    with torch.profiler.profile() as profile:
        compiled(*call)
    counts = {each.key: each.count for each in profile.key_averages()}
    assert (counts["aten::mm"], counts["aten::sin"] > 16) == (3 * 9 - 1, True)


def test_a_mask_or_an_index_that_rounding_may_move_is_kept():
    def step(x, weights):
        for weight in weights:
            x = (x @ weight).sin().sin()
            x = (x * (x >= x.detach().topk(9).values[:, -1:])).sin() * x.flatten().gather(0, x.argmax()[None])
        return torch.autograd.grad(x.sum(), weights)

    call = torch.randn(256, 32), [torch.randn(32, 32, requires_grad=True) for _ in range(4)]
    assert_same((compiled := replayed(step, memory_budget=least_for(step, *call)))(*call), step(*call), 0)
    with torch.profiler.profile() as profile:
        compiled(*call)
    counts = {each.key: each.count for each in profile.key_averages()}
    assert (counts["aten::ge"], counts["aten::argmax"], counts["aten::sin"] > 12) == (4, 4, True)


def test_a_budget_that_cannot_be_met_raises_before_anything_runs_even_without_fullgraph():
    model, optimizer = model_and_optimizer(2)
    before = [each.clone() for each in model.parameters()]
    with pytest.raises(onerank.Error, match=r"of 1KiB \(1024 bytes\)\. The least that it can meet is [\d.]+[KM]iB"):
        onerank.compile(train_step, backend="eager", memory_budget="1KiB")(model, optimizer, torch.randn(64, 16))
    assert_same(list(model.parameters()), before, 0)
    assert not optimizer.state


def test_where_sizes_vary_it_holds_up_to_a_bound_and_a_larger_call_gets_a_new_plan(cache):
    model, optimizer = model_and_optimizer()
    step = replayed(train_step, memory_budget="4MiB", dynamic=True)
    for rows in (100, 200, 120, 500, 460, 100):
        step(model, optimizer, torch.randn(rows, 16))
        inputs = max(each.memory.inputs for each in programs_in(cache))
        assert inputs + peak_bytes(step, model, optimizer, torch.randn(rows, 16)) <= 4 * MIB
    small, large = sorted(programs_in(cache), key=lambda each: each.memory.recomputed)
    bounds = [int(each.guards.conditions[-1].test.removeprefix("size0 <= ")) for each in (small, large)]
    assert small.memory.recomputed == 0 and 200 < bounds[0] < 460 and bounds[1] >= 512


@pytest.mark.parametrize(
    ("rows", "fitting", "too_large"),
    [
        (lambda n: -n, (-10, -20), -900),
        (lambda n: n % 1000, (10, 1020), 2900),
        (lambda n: 9000 // n, (900, 800), 9),
        (lambda n: 4100 - n, (4090, 4080), 3000),
    ],
)
def test_a_size_that_grows_as_a_number_shrinks_has_its_own_bound(rows, fitting, too_large):
    def step(weight, n):
        return torch.autograd.grad((torch.ones(rows(n), 4) @ weight).sin().sin().sin().sum(), weight)

    compiled, weight = replayed(step, memory_budget=MIB), torch.randn(4, 256, requires_grad=True)
    for n in fitting:
        assert_same(compiled(weight, n), step(weight, n))
    with pytest.raises(onerank.Error, match="cannot meet"):
        compiled(weight, too_large)


def test_a_formula_of_data_neither_fails_the_estimate_nor_hides_from_it():
    def rest(x):
        return torch.ones(len(x) - x[x > 0].size(0), 8).sum()

    assert replayed(lambda n: torch.ones(100 % (n.item() - 1) + 1).sum())(torch.tensor(7)) == 5
    assert least_for(rest, -torch.ones(4096)) > 9 * 4 * 4096


def test_a_size_from_data_counts_as_its_bound_or_is_said_to_be_left_out():
    x = torch.ones(4096)
    assert least_for(lambda x: x[x > 0].repeat(8).sum(), x) > 9 * 4 * 4096
    with logged() as lines:
        replayed(lambda x: torch.ones(x.long().sum().item()).sin().sum(), memory_budget="1MiB")(x)
    assert any("leaves out tensors whose size depends on data" in each for each in lines), lines


def test_a_size_from_data_counts_within_repeated_blocks():
    def step(model, optimizer, x):
        return train_step(model, optimizer, x[x[:, 0] > -9])

    call = *model_and_optimizer(), torch.randn(512, 16)
    program, measured = planned(least := least_for(step, *call), step, *call)
    assert program.memory.recomputed and 0.97 * least <= measured <= least


def wide(x):
    return x.repeat(1, 16).sin().sum(1, keepdim=True) + x


@pytest.mark.parametrize(
    ("fn", "dynamic"),
    [
        (lambda x: torch.cond(x.sum() > 0, wide, torch.cos, (x,)), True),
        (lambda x: torch.while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, wide(x)), (torch.tensor(0), x)), False),
        (lambda x: x[x > 0], False),
        (lambda x: x.sin().index_put_((x > 0,), x[0, 0]), False),
    ],
)
def test_the_estimate_follows_subgraphs_and_masks(fn, dynamic):
    program, measured = planned("1GiB", fn, torch.rand(256, 32) + 1, dynamic=dynamic)
    assert 0.9 * program.memory.total <= measured <= program.memory.total


def test_each_part_of_a_flat_buffer_counts():
    parts = torch.randn(8, 1024).unbind()
    assert planned(None, lambda parts: sum(parts), parts)[0].memory.inputs == 8 * 4 * KIB


def test_a_call_in_parts_says_that_its_budget_does_not_hold():
    def step(model, x):
        return model(x).detach().numpy()

    with logged() as lines:
        onerank.compile(step, backend="eager", memory_budget=2)(model_and_optimizer(1)[0], torch.randn(4, 16))
    assert "The `memory_budget` of `step` does not hold for a call that runs in parts." in lines


def test_a_module_under_a_budget_raises_if_an_input_that_it_needs_again_was_written():
    model, x = model_and_optimizer()[0], torch.randn(512, 16)

    def forward(x):
        return model(x + 1)

    y = replayed(forward, memory_budget=least_for(forward, x))(x)
    model[0][0].bias.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def check_gradients(layer, loss_of, branches=False):
    """Of a module with three such layers, each with a buffer, under the least budget."""
    weights, x = [(torch.randn(32, 32) / 6).requires_grad_() for _ in range(3)], torch.randn(256, 32)

    def forward(x, weights, buffers):
        for each in buffers if branches else ():
            each.add_(1)
        results = [-x if branches and x.abs().sum() > 0 else x]
        for weight, buffer in zip(weights, buffers):
            results.append(layer(results[-1], buffer) @ weight)
        return results[1], results[-1]

    def gradients(fn):
        buffers = [torch.zeros(32) for _ in weights]
        return torch.autograd.grad(loss_of(lambda: fn(x, weights, buffers)), weights)

    budget = 2
    for _ in range(1 + branches):
        with pytest.raises(onerank.Error, match="cannot meet") as raised:
            gradients(replayed(forward, memory_budget=budget))
        budget = int(re.search(r"can meet is .*?(\d+) bytes", str(raised.value))[1])
    assert_same(gradients(replayed(forward, memory_budget=budget)), gradients(forward))
    assert any(each.memory.recomputed for each in programs_in(settings.cache_dir()))


def test_statistics_that_a_batch_norm_writes_are_not_made_again_without_it():
    def layer(x, _):
        mean, variance = torch.zeros(32), torch.ones(32)
        return (F.batch_norm(x, mean, variance, training=True, momentum=1.0) * (mean + variance)).sin().sin()

    check_gradients(layer, lambda call: call()[1].sum())


@pytest.mark.parametrize("branches", [False, True])
def test_a_module_that_writes_its_buffer_may_be_called_twice_before_its_backward_pass(branches):
    def layer(x, buffer):
        return (x.sin().sin() + (buffer if branches else buffer.add_(1))).sin().sin()

    check_gradients(layer, lambda call: call()[1].sum() + call()[1].sum(), branches)


def test_a_second_derivative_of_a_call_with_a_budget():
    def curvature(fn):
        x = torch.linspace(0, 1, 8, requires_grad=True)
        (slope,) = torch.autograd.grad(fn(x), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)

    def total(x):
        return x.sin().sin().sum()

    assert_same(curvature(replayed(total, memory_budget="1MiB")), curvature(total))


def test_the_caller_may_write_a_result_that_eager_does_not_save():
    def loss_of(call):
        first, last = call()
        return first.relu_().sum() + last.sum()

    check_gradients(lambda x, _: (2 * x).sin().sin(), loss_of)


@pytest.mark.core
@on_ranks(2)
def test_under_fsdp_it_repeats_no_collective_and_keeps_no_gathered_weight():
    def call():
        model = nn.Sequential(*(nn.Sequential(nn.Linear(128, 512), nn.Tanh(), nn.Linear(512, 128)) for _ in range(8)))
        for each in (*model, model):
            fully_shard(each, mesh=line())
        return model, torch.optim.SGD(model.parameters(), 0.1), own_data(1024, 128)

    free, least = planned(None, train_step, *call())[0], least_for(train_step, *call())
    dist.barrier()
    tight, measured = planned(least, train_step, *call())
    assert [(each.op, each.shape) for each in tight.collectives] == [(each.op, each.shape) for each in free.collectives]
    assert tight.memory.recomputed and measured <= least < 0.7 * free.memory.total, (measured, tight.memory.kinds)
    assert tight.memory.kinds["parameters"] < 8 * 256 * KIB + 4 * 520 * KIB


@on_ranks(2)
def test_the_estimate_is_for_the_rank_with_the_longest_shard():
    x = place(torch.randn(5, 10_000), line(), Shard(0))
    (step := replayed(lambda x: x.sin().cos()))(x)
    dist.barrier()
    (program,) = programs_in(settings.cache_dir())
    assert program.memory.inputs == 3 * 40_000
    assert program.memory.peak == pytest.approx(max(from_all_ranks(peak_bytes(step, x))), rel=0.001)


def test_the_report_says_what_holds_the_memory_and_whether_it_fits(cache, capsys, tmp_path):
    model, optimizer = model_and_optimizer()
    replayed(train_step, memory_budget="1GiB", dynamic=True)(model, optimizer, torch.randn(512, 16))
    assert main(["inspect", "--json", "--gpu", "H100", "--plot", str(tmp_path / "memory.svg")]) == 0
    memory = json.loads(capsys.readouterr().out)["programs"][0]["memory"]
    weights = sum(each.nbytes for each in model.parameters())
    assert memory["kinds"]["parameters"] == weights and memory["kinds"]["optimizer state"] == 2 * weights + 24 * 4
    assert sum(memory["kinds"].values()) == memory["total"] == max(map(sum, zip(*memory["course"].values())))
    assert max(memory["course"]["gradients"]) == weights and memory["kinds"]["activations"] > 12 * 512 * KIB
    assert next(iter(memory["modules"])) == "model.*.*" and next(iter(memory["lines"])).startswith("support.py:")
    assert memory["gpu"]["fits"] and re.fullmatch(r"x\.size\(0\) <= \d+", *memory["budget_holds_while"])
    assert "optimizer state" in (tmp_path / "memory.svg").read_text()
    said = python("-m", "onerank", "inspect", "--gpu", "a100-40gb").stdout
    assert re.search(r"It fits the 42\.3 GB of one NVIDIA A100.*\n.*leaves out the CUDA context", said)


class Rotating(torch.nn.Module):
    helpers = (torch.nn.Tanh(),)

    def forward(self, x):
        return self.helpers[0](x)


def test_the_report_charges_a_module_that_a_class_holds_to_its_caller(cache):
    replayed(lambda model, x: model(x))(torch.nn.Sequential(Rotating()), torch.randn(512))
    (program,) = programs_in(cache)
    assert list(program.memory.modules) == ["model.*"]


def test_a_plot_needs_a_known_format_and_a_program(cache, capsys, tmp_path):
    cache.mkdir()
    for name, problem in (("memory.txt", "End it in .png"), ("memory.png", "finds no program")):
        assert main(["inspect", "--plot", str(tmp_path / name)]) == 1
        assert problem in capsys.readouterr().err and not (tmp_path / name).exists()


@pytest.mark.parametrize(("seed", "backend"), [(8, "eager"), (17, "eager"), (1, "inductor")])
def test_drawn_budgets(seed, backend):
    assert drawn_budgets.check(seed, backend)[0] > 0


@pytest.mark.parametrize("seed", range(3))
@on_ranks(2)
def test_drawn_budgets_on_ranks(seed):
    assert drawn_budgets.check(seed)[1] > 0.5
