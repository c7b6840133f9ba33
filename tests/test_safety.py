"""Conditions that exist only for safety. Each test fails if its condition is deleted."""

import dataclasses
import hashlib
import math
import os
import sys
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from cluster import on_ranks
from support import assert_matches_eager, assert_same, line, own_data, place, replayed
from test_artifact import fn, main_of, only_file, with_manifest
from torch.distributed.tensor import Replicate, Shard

from onerank.artifact import format as artifacts
from onerank.artifact import toolchain
from onerank.artifact.cache import reading
from onerank.errors import ArtifactError
from onerank.job import attendance, channels
from onerank.job.job import History
from onerank.ops.basic import CONFORM
from onerank.program.program import CollectiveCall
from onerank.runtime.groups import Group
from onerank.signature import code, patches
from onerank.signature.fit import holds

# Artifacts.


def member(name, size=0):
    return {"name": name, "size": size, "sha256": hashlib.sha256().hexdigest()}


def edited(change):
    return lambda data: with_manifest(data, change)


MALFORMED = {
    "does not begin": lambda data: b"PK" + data[2:],
    "within its header": lambda data: data[:30],
    "within its manifest": lambda data: data[:100],
    "too long": lambda data: data + b"\0",
    "format version 0": lambda data: with_manifest(data, id, version=0),
    "members are.*'other.py'": edited(lambda each: each["members"].append(member("other.py"))),
    "members are.*'program.py'.*'program.py'": edited(lambda each: each["members"].append(member("program.py"))),
    "members are .'graph.py'.": edited(lambda each: each.update(members=[member("graph.py")])),
    "lacks a size": edited(lambda each: each["members"].append(member("kernels.so", -1))),
    "outside its world": edited(lambda each: each["program"].update(rank_spans=[[0, 5]])),
    "no entry point": edited(lambda each: each["program"].update(entries={})),
    "has no field 'later'": edited(lambda each: main_of(each).update(later=1)),
    "has only 0 fields": edited(lambda each: each["program"]["guards"]["reads"].append(["settings", 1])),
    "is not of type str": edited(lambda each: each["program"].update(name=1)),
}


def test_what_is_malformed_is_named(cache):
    replayed(fn)(torch.ones(40))
    data = only_file(cache).read_bytes()
    for said, damage in MALFORMED.items():
        with pytest.raises(ArtifactError, match=said):
            artifacts.from_bytes(damage(data), "it")


def test_only_a_regular_file_is_opened(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    writer = os.open(path, os.O_RDWR)  # so that opening it would not wait
    with pytest.raises(ArtifactError, match="not a regular file"), reading(path):
        pass
    os.close(writer)


def test_kernels_for_another_processor_or_gpu_do_not_load(monkeypatch):
    def fields(**needed):
        return [each.field for each in toolchain.mismatches(toolchain.software() | needed)]

    assert fields(gpu="sm_1") == ["gpu"]
    monkeypatch.setattr(toolchain, "processor_features", dict)
    assert fields(**{"instruction set": "avx2"}) == ["instruction set"]
    monkeypatch.setenv("ONERANK_ISA", "avx2")
    assert fields(**{"instruction set": "generic"}) == ["instruction set"]


def test_an_artifact_under_another_programs_name_is_not_used(cache):
    def step(x, kind):
        return x.sin() if kind == "sin" else x.cos()

    replayed(step)(x := torch.ones(2), "sin")
    sine = only_file(cache).rename(cache.parent / "sine")
    replayed(step)(x, "cos")
    sine.replace(only_file(cache))
    assert_same(replayed(step)(x, "cos"), x.cos())


@pytest.mark.parametrize("revision", [2, 1000])
def test_an_artifact_of_another_revision_is_rebuilt(revision, cache):
    replayed(fn)(torch.ones(40))
    path = only_file(cache)
    path.write_bytes(with_manifest(path.read_bytes(), lambda each: each["program"].update(revision=revision)))
    (step := replayed(fn))(torch.ones(40))
    assert step.stats.compiled == 1


@on_ranks(2)
def test_a_peer_with_another_toolchain_compiles_for_itself():
    """Whichever rank compiles first, its artifact does not suit the other."""

    def mismatches(needed, **_):
        return ["differs"] * (not compiled.stats.compiled)

    compiled = replayed(fn)
    with mock.patch.object(toolchain, "mismatches", mismatches):
        compiled(torch.ones(40))
    assert compiled.stats.compiled == 1


@on_ranks(2)
def test_a_peers_program_is_not_used_where_it_does_not_fit():
    def step(x):
        return x.sin() if settings.kind == "sin" else x.cos()

    class Settings:
        pass

    (settings := Settings()).kind = ["sin", "cos"][dist.get_rank()]
    compiled = replayed(step)
    for turn in range(2):  # the second rank comes too late to say that it differs
        if turn == dist.get_rank():
            compiled(torch.ones(2))
        dist.barrier()
    assert (compiled.stats.compiled, compiled.stats.loaded) == (1, 0)


# Guards.


def test_a_condition_holds_on_the_fast_path():
    step, x = replayed(lambda x, rate: x + 1 if rate > 1 else x - 1), torch.zeros(1)
    assert [step(x, rate).item() for rate in (2.0, 3.0, 4.0, 0.5)] == [1, 1, 1, -1]


def test_the_sign_of_a_zero_counts():
    step = replayed(lambda x, zero: x * math.copysign(1, zero))
    assert [step(torch.ones(()), zero).item() for zero in (0.0, -0.0, 0.0)] == [1, -1, 1]


def test_a_float_that_is_not_finite_gets_a_program_of_its_own():
    step, x = replayed(lambda x, rate: x + (rate - rate)), torch.zeros(1)
    assert [step(x, rate).isnan().item() for rate in (2.0, 3.0, 4.0, float("inf"))] == [False] * 3 + [True]


def test_a_condition_that_cannot_be_evaluated_does_not_hold():
    assert holds("1 / a > 0", {"a": 1}) and not holds("1 / a > 0", {"a": 0})


def test_every_part_of_a_function_is_in_its_hash():
    def guarded(x):
        try:
            return x.sin() + 1
        except AttributeError:
            return None

    body = guarded.__code__
    changes = [
        {"co_exceptiontable": b""},
        {"co_names": ("cos", *body.co_names[1:])},
        {"co_varnames": ("y",)},
        {"co_consts": tuple(2 if each == 1 else each for each in body.co_consts)},
        {"co_posonlyargcount": 1},
    ]
    assert len({code.code_hash(body.replace(**each)) for each in [{}, *changes]}) == len(changes) + 1


def test_what_only_claims_to_be_of_a_library_is_the_users(monkeypatch):
    monkeypatch.setitem(sys.modules, "sched", types.SimpleNamespace(__file__="/project/sched.py"))
    assert not code.is_library.__wrapped__("sched")
    assert not patches.is_library_class(type("Made", (), {"__module__": "types"}))
    assert patches.is_foreign(mock.Mock())


@on_ranks(4)
def test_a_flattened_mesh_must_be_the_one_that_was_traced():
    def step(mesh):
        return torch.ones(1) * mesh["a", "b"]._flatten("joined").size()

    def mesh():
        return dist.init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("a", "b", "c"))

    assert replayed(step)(mesh()) == 2
    (other := mesh())["a", "c"]._flatten("joined")
    with pytest.raises(Exception, match="joined"):
        replayed(step)(other)


# Running a program.


@on_ranks(2)
def test_a_write_to_a_new_argument_counts_as_a_change():
    """A program writes to the local tensor, whose version is not the DTensor's."""
    step, weight = replayed(lambda x: x.mul_(2).sum()), place(torch.ones(2), line(), Shard(0)).requires_grad_()
    for _ in range(4):
        loss = (weight * (x := place(torch.ones(2), line(), Shard(0)))).sum()
        step(x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("how", ["returned", "used"])
def test_a_gradient_that_the_step_reads_outlives_an_error(how):
    def step(weight, index):
        before, weight.grad = (weight.grad if how == "returned" else weight.grad * 2, weight.detach()[index]), None
        return before

    weight = torch.nn.Parameter(torch.ones(1))
    weight.grad = torch.ones(1)
    with pytest.raises(IndexError):
        replayed(step)(weight, torch.tensor([5]))
    assert weight.grad == 1


def test_the_segments_of_a_call_share_its_seed():
    def step(x):
        return torch.rand(2) + (torch.rand(2) if x > 0 else 0)

    def later(fn):
        torch.manual_seed(0)
        replayed(fn)(torch.ones(()))
        return torch.rand(1)

    assert_same(later(step), later(lambda x: torch.rand(2)))


def test_recorded_ops_are_not_autocast_again():
    def step(x):
        with torch.autocast("cpu", enabled=False):
            return (x @ x).sum()

    x = torch.randn(8, 8)
    with torch.autocast("cpu"):
        assert_same(replayed(step)(x), step(x))


def test_a_kernels_result_is_given_the_traced_layout():
    x = torch.arange(6.0).view(2, 3)
    assert CONFORM.kernel(x, (1, 2), torch.float32).stride() == (1, 2)
    assert CONFORM.kernel(x, (3, 1), torch.float64).dtype == torch.float64
    assert CONFORM.kernel(x, (1,), torch.float32) is x


def test_an_assumption_about_data_is_checked():
    def step(x):
        torch._check((count := x.nonzero().size(0)) == 2)
        return x * count

    (compiled := replayed(step))(torch.tensor([1, 1, 0]))
    with pytest.raises(RuntimeError):
        compiled(torch.tensor([1, 1, 1]))


# Gradients that leave a program.


def test_an_incoming_gradient_may_have_any_layout():
    def scenario(compile):
        step, x, found = compile(lambda x: x.sin().view(2, 3)), torch.randn(6, requires_grad=True), []
        negated = torch.randn(2, 3, dtype=torch.complex64).conj().imag
        for incoming in (torch.randn(3, 2).T, torch.ones(()).expand(2, 3), negated):
            found += torch.autograd.grad(step(x), x, incoming)
        return found

    assert_matches_eager(scenario)


def test_a_sparse_incoming_gradient():
    x, rows = torch.ones(3, 2, requires_grad=True), torch.tensor([0, 2])
    torch.nn.functional.embedding(rows, replayed(lambda x: x * 2)(x), sparse=True).sum().backward()
    assert x.grad.to_dense()[:, 0].tolist() == [2, 0, 2]


def test_a_backward_pass_with_no_gradient_does_nothing():
    class Stop(torch.autograd.Function):
        forward, backward = staticmethod(lambda ctx, x: x.clone()), staticmethod(lambda ctx, gradient: None)

    class Counted(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, gradient):
            total.add_(gradient.sum())
            return gradient

    x, total = torch.ones(2, requires_grad=True), torch.zeros(())
    Stop.apply(replayed(lambda x: Counted.apply(x) * float("inf"))(x)).sum().backward()
    assert total == 0


def test_an_inference_tensor_may_be_an_input_of_a_backward_pass():
    with torch.inference_mode():
        offset = torch.ones(2)

    class Shifted(torch.autograd.Function):
        forward, backward = staticmethod(lambda ctx, x: x.clone()), staticmethod(lambda ctx, each: each + offset)

    x = torch.ones(2, requires_grad=True)
    replayed(lambda x: Shifted.apply(x))(x).sum().backward()
    assert x.grad.tolist() == [2, 2]


@on_ranks(2)
def test_an_incoming_gradient_may_have_other_placements():
    def scenario(compile):
        x = place(torch.randn(4, 2), line(), Shard(0)).requires_grad_()
        compile(lambda x: x.sin())(x).backward(place(torch.randn(4, 2), line(), Replicate()))
        return x.grad.full_tensor()

    assert_matches_eager(scenario)


# Collectives.


@on_ranks(2)
def test_collectives_leave_their_operands_alone_and_take_any_layout():
    group, rank, everyones = Group(dist.group.WORLD), dist.get_rank(), torch.randn(2, 4, 6)
    for x in (everyones[rank].clone(), everyones[rank].T.contiguous().T):
        assert_same(group.all_reduce(x, "sum").wait(), everyones.sum(0))
        assert_same(group.broadcast(x, 0).wait(), everyones[0])
        assert_same(group.all_gather_into_tensor(x).wait(), everyones.flatten(0, 1))
        assert_same(group.reduce_scatter_tensor(x, "sum").wait(), everyones.sum(0).chunk(2)[rank])
        assert_same(group.all_to_all_single(x).wait(), everyones.chunk(2, 1)[rank].flatten(0, 1))
        received = group.exchange([("recv" if rank else "send", x, 1 - rank, 0)]).wait()
        assert_same([x, received], [everyones[rank], [everyones[0]] * rank])


@on_ranks(2)
def test_only_a_sum_of_floats_goes_as_an_all_to_all():
    group, rank, everyones = Group(dist.group.WORLD), dist.get_rank(), torch.randn(2, 2**15)
    assert_same(group.reduce_scatter_tensor(everyones[rank], "max").wait(), everyones.amax(0).chunk(2)[rank])
    assert group.reduce_scatter_tensor(everyones[rank].int(), "sum").wait().dtype == torch.int32


@on_ranks(2)
def test_ranks_that_would_bucket_differently_send_one_by_one():
    channel = channels.Channel([0, 1], 60, History(), is_complete=True)
    channel.history.may_bucket[channel.outline] = False
    tensors, group = [own_data(4), own_data(6)], Group(dist.group.WORLD, channel)
    for name, args in (("all_reduce", ["sum"]), ("all_gather_into_tensor", []), ("reduce_scatter_tensor", ["sum"])):
        with mock.patch.object(group, "_start", wraps=group._start) as start:
            getattr(group, f"{name}_bucket")(tensors, *args).wait()
        assert start.call_count == 2


@on_ranks(2)
def test_a_rank_that_would_bucket_agrees_with_one_that_would_not():
    def step(model, x):
        if dist.get_rank():
            return model(x).sum().backward()
        model.module(x).sum().backward()
        for each in reversed(list(model.parameters())):
            dist.all_reduce(each.grad.div_(2))

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
    replayed(step)(model, torch.full((1, 4), 2.0 * dist.get_rank()))
    assert all(each.grad.eq(1).all() for each in model.parameters())


def test_schedules_differ_by_size_dtype_and_reduction():
    call = CollectiveCall("all_reduce", "world", "float32", ("4",), "'sum'", None, "")
    others = [{"shape": ("5",)}, {"dtype": "int32"}, {"option": "'max'"}, {"op": "broadcast"}]
    assert len({channels._describe(dataclasses.replace(call, **each), {}) for each in [{}, *others]}) == 5


def test_a_schedule_that_ends_early_is_a_mismatch_only_within_one_step():
    def side(schedule, ends_step):
        return attendance._Side(schedule, [], [], ends_step)

    assert side(["a"], "step").first_mismatch(side(["a", "b"], "step")) == 1
    assert side(["a"], "step").first_mismatch(side(["a", "b"], "other")) is None
    assert side(["a"], "").first_mismatch(side(["a", "b"], "")) is None


@on_ranks(2)
def test_one_program_is_bound_to_each_group_that_it_is_given():
    def step(x, group):
        dist.all_reduce(x, group=group)

    compiled, groups = replayed(step), [dist.new_group(), dist.new_group()]
    for group in groups:
        with mock.patch.object(Group, "_start", autospec=True, side_effect=Group._start) as start:
            compiled(torch.ones(2), group)
        assert start.call_args.args[0]._group is group
