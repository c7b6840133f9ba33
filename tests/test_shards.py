"""Shard arithmetic against `torch.chunk`, and every redistribution against eager DTensor."""

import itertools
import math
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from cluster import Ranks, on_ranks, run_on
from support import (
    LONE_STRIDED_SHARDS,
    assert_matches_eager,
    assert_same,
    both_backends,
    collectives_in,
    from_all_ranks,
    grid,
    line,
    place,
    replayed,
    strided,
)
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.distributed.tensor.parallel import loss_parallel
from torch.distributed.tensor.placement_types import _StridedShard

from onerank.spmd.shards import Shards


def chunks(values, parts):
    found = list(values.chunk(parts)) if len(values) else []
    return found + [values[:0]] * (parts - len(found))


def test_positions_agree_with_chunking():
    for size, parts, factor in itertools.product(range(14), range(1, 6), range(1, 4)):
        placement = _StridedShard(0, split_factor=factor) if factor > 1 else Shard(0)
        for index in range(parts):
            want = torch.cat([chunks(piece, parts)[index] for piece in chunks(torch.arange(size), factor)])
            length = Shards().length(size, placement, parts, index)
            assert Shards().source(torch.arange(length), size, placement, parts, index).tolist() == want.tolist()


MESH_SHAPES = {3: [(3,), (1, 3)], 4: [(4,), (2, 2)], 6: [(6,), (2, 3), (3, 2)], 8: [(8,), (2, 2, 2), (2, 4)]}


def redistribute_and_differentiate(x, placements, weights):
    moved = x.redistribute(placements=placements)
    (gradient,) = torch.autograd.grad(moved, x, weights)
    return moved.detach(), gradient


def random_redistributions(seed, cases):
    draw, world = random.Random(seed), dist.get_world_size()
    for case in range(cases):
        mesh_shape = draw.choice(MESH_SHAPES[world])
        permuted = case % 3 == 2
        mesh = DeviceMesh(
            "cpu", torch.tensor(draw.sample(range(world), world) if permuted else range(world)).view(mesh_shape)
        )
        is_strided = not permuted and case % 4 == 1
        # Eager itself is no reference for uneven shards on a permuted mesh, nor for uneven nested strided ones.
        even = permuted or (is_strided and len(mesh_shape) > 1)
        shape = [2 * world * draw.randint(1, 2) if even else draw.randint(1, 3 * world) for _ in range(2)]
        layouts = [Replicate(), Shard(0), Shard(1)]
        source = [draw.choice([*layouts, Partial()]) for _ in mesh_shape]
        target = [draw.choice(layouts) for _ in mesh_shape]
        if is_strided and LONE_STRIDED_SHARDS:
            draw.choice([source, target])[0] = _StridedShard(draw.randrange(2), split_factor=2)

        def scenario(compile, mesh=mesh, shape=shape, source=source, target=target):
            whole = [Replicate() if each.is_partial() else each for each in source]
            local = place(torch.randn(shape), mesh, *whole).to_local() + (Partial() in source) * dist.get_rank()
            x = DTensor.from_local(local, mesh, source, shape=torch.Size(shape), stride=(shape[1], 1)).requires_grad_()
            return compile(redistribute_and_differentiate)(x, target, place(torch.randn(shape), mesh, *target))

        try:
            (step,) = assert_matches_eager(scenario, programs=None)
        except BaseException as error:
            error.add_note(f"{mesh.mesh.tolist()} {shape} {source} -> {target}")
            raise
        if min(shape) >= 2 * world and all(size % world == 0 or size > world * world for size in shape):
            assert sum(from_all_ranks(step.stats.compiled)) <= 1


@pytest.mark.parametrize(("world", "cases"), [(3, 12), pytest.param(4, 24, marks=pytest.mark.core), (6, 16), (8, 10)])
def test_random_redistributions_match_eager(world, cases):
    run_on(world, random_redistributions, seed=world, cases=cases)


@on_ranks(8)
def test_nine_rows_on_eight_ranks():
    def step(x):
        rows = x.redistribute(placements=[Shard(0)]).sin()
        return rows.detach(), torch.autograd.grad(rows.full_tensor().square().sum(), x)

    # 2, 2, 2, 2, 1, 0, 0 and 0 rows
    assert_matches_eager(lambda compile: compile(step)(place(torch.randn(9, 3), line(), Replicate()).requires_grad_()))


@pytest.mark.core
@both_backends
@on_ranks()
def test_uneven_nested_and_strided_shards_share_one_program(backend):
    def step(x, y):
        moved = x.redistribute(placements=[Shard(0), Shard(0)]).cos().redistribute(placements=[Shard(1), Shard(0)])
        spread = y.redistribute(placements=placements) * 2
        return moved, moved.full_tensor(), spread, spread.full_tensor()

    def scenario(compile):
        whole = place(torch.randn(29 if LONE_STRIDED_SHARDS else 28, 2), mesh, *[Replicate()] * mesh.ndim)
        return compile(step)(place(torch.randn(11, 7), grid(), Replicate(), Shard(1)), whole)

    mesh, *placements = strided(0)

    assert_matches_eager(scenario, backend)


@pytest.mark.parametrize("vocabulary", [32, 30])
@on_ranks()
def test_vocabulary_parallel_embedding_and_loss(vocabulary):
    def step(table, tokens):
        rows = F.embedding(tokens, table).redistribute(placements=[Replicate()])
        with loss_parallel():
            loss = F.cross_entropy(rows.detach() @ table.T, tokens)
            (loss.to_local() + rows.to_local().sin().sum()).backward()
        return loss.detach(), rows.detach()

    def scenario(compile):
        table = place(torch.randn(vocabulary, 4), line(), Shard(0)).requires_grad_()
        return compile(step)(table, place(torch.tensor([0, 7, 8, 16, 23, 24, 29]), line(), Replicate())), table.grad

    assert_matches_eager(scenario)


@on_ranks()
def test_an_unreduced_lookup_can_leave_the_step():
    table, tokens = place(torch.randn(30, 4), line(), Shard(0)), place(torch.tensor([1, 29]), line(), Replicate())
    assert_matches_eager(lambda compile: compile(F.embedding)(tokens, table).full_tensor())


@on_ranks()
def test_sizes_offsets_and_other_dtensor_helpers():
    def step(x, whole):
        (rows, _), (first, _) = compute_local_shape_and_global_offset(x.shape, x.device_mesh, x.placements)
        scattered = distribute_tensor(whole + dist.get_rank(), x.device_mesh, [Shard(0)])
        return (
            torch.arange(first, first + rows),
            x.argmax(0),
            x.to_local().shape[0],
            scattered,
            x.mean(),
            x * dist.get_rank(),
            Shard.local_shard_size_and_offset(curr_local_size=14, num_chunks=4, rank=dist.get_rank())[1],
        )

    assert_matches_eager(lambda compile: compile(step)(place(torch.randn(14, 3), line(), Shard(0)), torch.randn(14)))


@on_ranks()
def test_a_marked_dimension_of_a_dtensor_or_its_source():
    def step(x, y):
        return DTensor.from_local(x, line(), [Shard(0)]).sin().full_tensor(), (y * 2).sum(0).full_tensor()

    def scenario(compile):
        calls = [(torch.randn(n, 3), place(torch.randn(4 * n, 3), line(), Shard(0))) for n in (2, 5, 3, 7)]
        for tensor in calls[0]:
            torch._dynamo.mark_dynamic(tensor, 0)
        compiled = compile(step)
        return [compiled(*call) for call in calls]

    assert_matches_eager(scenario)


@pytest.mark.core
@on_ranks()
def test_the_graph_is_the_same_whichever_rank_traces_it():
    def step(x):
        rows = x.redistribute(placements=[Shard(0)]) + line().get_local_rank()
        return rows.redistribute(placements=[Shard(1)])

    (program,) = replayed(step).capture(place(torch.randn(14, 10 + 4), line(), Replicate())).programs
    texts = set(from_all_ranks(str(program)))
    assert program.ranks == (0, 1, 2, 3) and len(texts) == 1, "\n".join(texts)
    assert collectives_in(program) == ["all_to_all_single"]
    assert "aten.slice.Tensor(x_, 0, min(14, 4*coordinate0)" in str(program) and "length0" in str(program)


def graph_lengths():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def step(x, partial):
        moved = x.redistribute(placements=[Shard(0)])
        last = _StridedShard(0, split_factor=2) if LONE_STRIDED_SHARDS else Shard(0)
        spread = partial.redistribute(placements=[Shard(1)]).redistribute(placements=[last])
        return moved.full_tensor(), spread.full_tensor()

    dist.destroy_process_group()
    lengths = []
    for world in (4, 512):
        dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=world)
        mesh, size = DeviceMesh("cpu", range(world)), 8 * world - 1
        x = DTensor.from_local(
            torch.empty(size, math.ceil(size / world)), mesh, [Shard(1)], shape=(size, size), stride=(size, 1)
        )
        (program,) = replayed(step).capture(x, DTensor.from_local(torch.empty(size, size), mesh, [Partial()])).programs
        lengths.append(len(str(program).splitlines()))
        dist.destroy_process_group()
    return lengths


def test_the_graph_does_not_grow_with_the_mesh():
    with Ranks(1) as rank:
        [(small, large)] = rank.run(graph_lengths)
    assert large <= small


@on_ranks()
def test_a_trace_leaves_eager_with_the_same_groups_on_every_rank():
    """DTensor's cache takes equal meshes for one. If a single rank forgot the first, it would wait on the second's."""
    first, second = (init_device_mesh("cpu", (2, 2), mesh_dim_names=("one", "other"))["other"] for _ in range(2))
    whole = torch.arange(14.0).view(7, 2)

    def fn(x):
        return x.new_zeros(7, 2) + x * 2

    fn(place(whole, first, Shard(0)))
    assert_same(replayed(fn)(place(whole, first, Shard(0))).full_tensor(), whole * 2)
    result = fn(place(whole, second, Shard(0)))
    assert len(set(from_all_ranks(result.device_mesh.get_group() is first.get_group()))) == 1
    assert_same(result.full_tensor(), whole * 2)
