"""Code that reads its rank, and meshes and groups that differ from rank to rank."""

import functools
import math
import os
import re
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from cluster import Ranks, on_ranks
from support import (
    assert_matches_eager,
    assert_same,
    both_backends,
    from_all_ranks,
    grid,
    line,
    logged,
    place,
    replayed,
)
from torch import nn
from torch.distributed import ProcessGroup, get_process_group_ranks, get_rank
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import onerank

STORED_RANK = None


@functools.cache
def shuffled():
    return DeviceMesh("cpu", [[3, 0], [1, 2]], mesh_dim_names=("dp", "tp"))


@functools.cache
def cached_rank():
    return dist.get_rank()


def own_values(count=4):
    return torch.arange(float(count)) + 10 * dist.get_rank()


def through_a_helper():
    return STORED_RANK


def marked_at(index):
    table = torch.zeros(4, 4)
    table[index] = torch.arange(4.0)
    table[:, index] += 1
    table[index, [index]] = 7
    return torch.arange(4.0) @ table @ torch.arange(4.0)


# Each is given the shuffled mesh, and comes with the programs that it needs.
WAYS = {
    "get_rank": (1, lambda mesh: get_rank() * 2 + mesh.get_rank()),
    "group rank": (1, lambda mesh: mesh.get_group("tp").rank() + 10 * dist.get_rank(mesh.get_group("dp"))),
    "local rank": (1, lambda mesh: mesh.get_local_rank("tp") + 10 * mesh["dp"].get_local_rank()),
    "coordinate": (1, lambda mesh: mesh.get_coordinate()[1] + 10 * mesh["dp"].get_coordinate()[0]),
    "global rank": (1, lambda mesh: dist.get_global_rank(mesh.get_group("tp"), 1)),
    "arithmetic": (1, lambda mesh: (get_rank() + 1) % 4 + get_rank() // 2 + 0.5 * get_rank() + 2 ** get_rank()),
    "as a tensor": (1, lambda mesh: torch.tensor([get_rank()]) + torch.full((1,), get_rank())),
    "builtins": (1, lambda mesh: float(get_rank()) + int(get_rank() / 2) + min(get_rank(), 2) + max(1, get_rank())),
    "tensor index": (1, lambda mesh: torch.arange(24).view(2, 4, 3)[None, ..., get_rank(), 1][0]),
    "listed index": (1, lambda mesh: torch.arange(16).view(4, 4)[[get_rank(), 0], [1, get_rank()]].sum()),
    "mixed index": (1, lambda mesh: torch.arange(48).view(4, 2, 3, 2)[get_rank(), :, [2, 0, 1], get_rank() % 2][:, 1]),
    "assigned index": (1, lambda mesh: marked_at(get_rank())),
    "truth values": (1, lambda mesh: (get_rank() > 1) * 3 + (1 - (get_rank() == 0)) + float(get_rank() == 2) / 2),
    "truth tensors": (1, lambda mesh: torch.where(torch.tensor(get_rank() == 1), 4, torch.ones(2) * (get_rank() < 2))),
    "divmod": (1, lambda mesh: sum(divmod(get_rank() + 4, 3))),
    "math": (1, lambda mesh: math.sqrt(get_rank()) + math.log(get_rank() + 1) * math.exp(-math.cos(get_rank()))),
    "native class": (1, lambda mesh: dist.group.WORLD.rank() + isinstance(mesh, ProcessGroup)),
    "whole mesh": (1, lambda mesh: mesh.mesh[0, 0] + mesh.mesh.tolist()[1][1]),
    "memoised": (1, lambda mesh: cached_rank()),
    "global": (1, lambda mesh: through_a_helper()),
    "submesh's ranks": (2, lambda mesh: mesh["tp"].mesh.sum()),
    "group's ranks": (1, lambda mesh: max(get_process_group_ranks(mesh.get_group("tp")))),
    "branch": (2, lambda mesh: 5 if get_rank() % 2 else 7),
    "list index": (4, lambda mesh: [4, 9, 1, 6][get_rank()]),
    "dict key": (4, lambda mesh: {0: 4, 2: 9}.get(get_rank(), 1)),
    "string": (4, lambda mesh: {"r1": 5}.get(f"r{get_rank()}", 0)),
    "environment": (4, lambda mesh: int(os.environ["RANK"]) + int(os.getenv("LOCAL_RANK"))),
    "node rank": (4, lambda mesh: dist.get_node_local_rank()),
}


@pytest.mark.core
@pytest.mark.parametrize("name", WAYS)
@on_ranks()
def test_every_way_to_read_the_rank(name):
    global STORED_RANK
    STORED_RANK = dist.get_rank()
    (programs, way), mesh = WAYS[name], shuffled()
    assert_matches_eager(lambda compile: compile(lambda x: x + way(mesh))(torch.zeros(2)), programs=programs)


@both_backends
@on_ranks()
def test_the_rank_in_slices_and_in_a_custom_backward(backend):
    class ScaleGradient(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * (1 + dist.get_rank())

    def step(x):
        start = 2 * dist.get_rank()
        return torch.autograd.grad((ScaleGradient.apply(x).sin()[start : start + 2] * x[dist.get_rank()]).sum(), x)

    assert_matches_eager(lambda compile: compile(step)(torch.randn(8, requires_grad=True)), backend)


@on_ranks()
def test_a_split_is_captured_and_logged_with_its_line():
    def fn(x):
        return x + 1 if dist.get_rank() == 0 else x

    step = replayed(fn)
    assert [program.ranks for program in step.capture(torch.ones(1)).programs] == [(0,), (1, 2, 3)]
    with logged() as lines:
        step(torch.ones(1))
    said = " ".join(line for each in from_all_ranks(lines) for line in each)
    assert "shared by rank 0:" in said and "shared by ranks 1-3:" in said
    assert f"test_ranks.py:{fn.__code__.co_firstlineno + 1}" in said


@on_ranks()
def test_stored_numbers_become_symbols():
    class Holder:
        def __init__(self):
            self.offset = 3 * dist.get_rank()

    def scenario(compile):
        module, holder, weight = nn.Identity(), Holder(), 0.5 + dist.get_rank()
        module.bounds = (dist.get_rank(), dist.get_rank() + 2)
        return compile(lambda x: x[slice(*module.bounds)] * weight + holder.offset)(torch.randn(6))

    assert_matches_eager(scenario)


def run_stage(stage, x):
    if dist.get_rank() % 2:
        dist.recv(x := torch.empty_like(x), dist.get_rank() - 1)
        return stage(x).detach()
    dist.send(stage(x).detach(), dist.get_rank() + 1)
    return x


@on_ranks()
def test_pipeline_stages_get_a_program_each():
    def scenario(compile):
        stage = nn.Tanh() if dist.get_rank() % 2 else nn.Linear(4, 4)
        return compile(run_stage)(stage, own_values())

    assert_matches_eager(scenario, programs=2)


@on_ranks()
def test_submeshes_and_a_mesh_first_flattened_in_the_step():
    def scenario(compile):
        mesh = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("a", "b", "c"))

        def step(x):
            flat, everyone = mesh["b", "c"]._flatten("bc"), mesh._flatten("abc")
            parts = [DTensor.from_local(x, each, [Partial()]) for each in (flat, everyone, mesh["a"])]
            return [part.redistribute(placements=[Shard(0)]) for part in parts], flat.get_local_rank()

        compiled = compile(step)
        return [compiled(own_values(8)) for _ in range(3)]

    assert_matches_eager(scenario)


@on_ranks()
def test_a_mesh_that_leaves_ranks_out():
    mesh = DeviceMesh("cpu", [3, 1])

    def step(x):
        return (x.redistribute(placements=[Shard(0)]) * 2).redistribute(placements=[Replicate()])

    assert_matches_eager(lambda compile: compile(step)(place(torch.randn(4, 2), mesh, Replicate())), programs=2)


@on_ranks()
def test_an_artifact_binds_to_other_groups_of_the_same_kind():
    def step(x, group):
        dist.all_reduce(x, group=group)
        return x + dist.get_rank(group)

    steps = []
    for members in ([[0, 1], [2, 3]], [[0, 2], [1, 3]]):
        group, _ = dist.new_subgroups_by_enumeration(members)
        steps.append(replayed(step))
        for compiled in steps:
            assert_same(compiled(own_values(), group), step(own_values(), group))
    assert sum(from_all_ranks(steps[0].stats.compiled + steps[1].stats.compiled)) == 1


@pytest.mark.core
@both_backends
@on_ranks()
def test_plain_and_functional_collectives(backend):
    pair, _ = dist.new_subgroups(2)

    def step(x):
        rank, out = dist.get_rank(), {name: torch.zeros(4) for name in ("scattered", "exchanged", "ring")}
        out["max"], out["sent"], out["mean"] = x * 1, x * 2, x * 3
        dist.all_reduce(out["max"], dist.ReduceOp.MAX, group=pair, async_op=True).wait()
        dist.all_reduce(out["mean"], dist.ReduceOp.AVG)
        dist.broadcast(out["sent"], dist.get_global_rank(pair, 1), group=pair)
        dist.all_gather(out.setdefault("gathered", [torch.empty(4) for _ in range(4)]), x)
        dist.reduce_scatter_tensor(out["scattered"], x.repeat(2), group=pair)
        dist.all_to_all_single(out["exchanged"], x)
        dist.barrier()
        ring = [dist.P2POp(dist.irecv, out["ring"], (rank - 1) % 4), dist.P2POp(dist.isend, x, (rank + 1) % 4)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        out["columns"] = functional.all_gather_tensor(x.view(2, 2), 1, pair) + 0
        out["reduced"] = functional.reduce_scatter_tensor(x.view(2, 2), "sum", 1, grid()["dp"]) + 0
        return out

    grid()
    assert_matches_eager(lambda compile: compile(step)(own_values()), backend)


@on_ranks()
def test_rooted_collectives():
    def step(x):
        is_root, total, mine = dist.get_rank() == 1, x.clone(), torch.empty(4)
        parts = [torch.zeros(4) for _ in range(4)] if is_root else None
        dist.reduce(total, 1)
        dist.gather(x, parts, 1)
        dist.scatter(mine, parts and parts[::-1], 1)
        return (total, parts, mine) if is_root else mine

    assert_matches_eager(lambda compile: compile(step)(own_values()), programs=2)


@on_ranks()
def test_a_collective_stays_when_one_rank_ignores_it():
    def step(x):
        first = functional.all_reduce(x, "sum", dist.group.WORLD)
        second = functional.all_reduce(first * 0 + x if dist.get_rank() == 0 else x + 0, "sum", dist.group.WORLD)
        return x if dist.get_rank() == 0 else first + second

    assert_matches_eager(lambda compile: [compile(step)(own_values())], programs=2)


@on_ranks()
def test_the_small_collectives_of_an_optimizer_step_go_as_one():
    def prepared():
        weights = [nn.Parameter(place(torch.ones(size), line(), Replicate())) for size in (2, 3, 4)]
        for each in weights:
            each.grad = DTensor.from_local(own_values(len(each)), line(), [Partial()])
        return torch.optim.SGD(weights, 0.1)

    compiled, ours, theirs = replayed(lambda optimizer: optimizer.step()), prepared(), prepared()
    compiled(prepared())
    with torch.profiler.profile() as profile:
        compiled(ours)
    theirs.step()
    assert_same(ours.param_groups[0]["params"], theirs.param_groups[0]["params"])
    assert sum(each.name.startswith("c10d::") for each in profile.events()) == 1


def other_size(x):
    dist.all_reduce(x[:2] if dist.get_rank() == 2 else x)


def only_one_rank(x):
    if dist.get_rank() == 2:
        dist.all_reduce(x)


def other_order(x):
    calls = [lambda: dist.all_reduce(x), lambda: dist.broadcast(x, 0)]
    for call in reversed(calls) if dist.get_rank() == 2 else calls:
        call()


def in_one_subgroup(x):
    dist.all_reduce(x, dist.ReduceOp.MAX if dist.get_rank() == 2 else dist.ReduceOp.SUM, grid().get_group("tp"))


@pytest.mark.parametrize("name", ["other_size", "other_order", "in_one_subgroup"])
@on_ranks()
def test_mismatched_collectives_raise_on_every_rank_before_running(name):
    x, _ = own_values(), grid()
    with pytest.raises(onerank.Error, match=r"first mismatch is collective 1: .*all_reduce.*test_ranks.py:\d+"):
        replayed(globals()[name])(x)
    assert_same(x, own_values())
    assert_matches_eager(lambda compile: compile(lambda x: functional.all_reduce(x, "sum", dist.group.WORLD) + 0)(x))


def call_with_one_collective():
    try:
        replayed(only_one_rank)(own_values())
    except onerank.Error as error:
        return str(error)


def test_a_collective_that_one_rank_makes_alone_raises_there():
    with Ranks(3) as ranks:
        *others, error = ranks.run(call_with_one_collective)
    assert others == [None, None] and re.search(r"collective 1: .*all_reduce.*test_ranks.py:\d+.* missing", error)


@on_ranks()
def test_one_rank_may_miss_while_the_others_run_on():
    def fn(x):
        dist.all_reduce(total := x.sum(0))
        return total

    step = replayed(fn)
    for rows in (3, 3, 2 if dist.get_rank() == 1 else 3, 3):
        assert_same(step(torch.ones(rows, 2)), fn(torch.ones(rows, 2)))


@on_ranks()
def test_a_change_of_placement_or_mesh_recompiles():
    step, whole = replayed(lambda x: x.full_tensor()), torch.randn(8, 8)
    layouts = [(line(), Shard(0)), (line(), Shard(1)), (grid(), Shard(0), Shard(1))]
    with logged() as lines:
        for layout in (each for each in layouts for _ in range(3)):
            assert_same(step(place(whole, *layout)), whole)
    assert step.stats.compiled + step.stats.loaded == 3
    assert "x: placements (Shard(dim=0),) -> placements (Shard(dim=1),)" in str(from_all_ranks(lines))


@on_ranks()
def test_a_value_read_before_and_after_a_collective():
    def step(x):
        count, literal = x.sum().long(), torch.tensor(1.0)
        before = count.item()
        dist.all_reduce(count)
        dist.all_reduce(literal)
        return before, count.item(), literal.item()

    assert_matches_eager(lambda compile: compile(step)(own_values()))


@on_ranks()
def test_a_call_that_one_rank_made_alone_does_not_confuse_later_ones():
    def fn(x, together):
        return functional.all_reduce(x, "sum", dist.group.WORLD) + 0 if together else x * 2

    step = replayed(fn)
    if dist.get_rank() == 0:
        step(own_values(), False)
    dist.barrier()
    assert_same(step(own_values(), True), fn(own_values(), True))


@on_ranks(2)
def test_a_batch_of_one_message_stays_a_batch():
    """On NCCL a plain send would use another communicator than its peer's batch."""

    def step(x):
        (work,) = dist.batch_isend_irecv(
            [dist.P2POp(dist.irecv if dist.get_rank() else dist.isend, x, 1 - dist.get_rank())]
        )
        work.wait()

    compiled, x = replayed(step), own_values()
    compiled(x)
    called = []
    sys.setprofile(lambda frame, *_: called.append(frame.f_code.co_name))
    compiled(x)
    sys.setprofile(None)
    assert "batch_isend_irecv" in called and len({tuple(each.tolist()) for each in from_all_ranks(x)}) == 1
