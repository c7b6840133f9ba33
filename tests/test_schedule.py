"""Where collectives start and are awaited: on small graphs, and on real ranks whose programs differ."""

import random

import pytest
import torch
import torch.distributed as dist
from cluster import on_ranks
from graphs import BACKWARD, BLOCK, DRAW, GATHER, Builder, aten, steps
from support import assert_matches_eager, gradients, grid, own_data
from torch.distributed.fsdp import fully_shard

from onerank.graph import ir
from onerank.graph.ir import Formula, Op, Value
from onerank.graph.verifier import verify
from onerank.lower.passes.schedule.scheduling import schedule_communication
from onerank.lower.passes.waits import place_waits
from onerank.ops.basic import CHECK, TAKE

SCATTER = ir.Collective("reduce_scatter_tensor", "world")
MM = aten.mm.default


def scheduled(graph):
    verify(found := schedule_communication(graph), graph)
    text = steps(place_waits(found))
    return text.replace("all_gather_into_tensor", "gather").replace("reduce_scatter_tensor", "scatter")


def other(kind):
    return ir.Collective(kind, "other")


def test_a_blocks_gather_starts_a_block_ahead():
    build = Builder(2**16, "cuda")
    value = build.x
    for _ in range(3):
        value = build.add(MM, value, build.add(GATHER, build.y, batch=BLOCK))
    assert scheduled(build.graph(value)) == "gather gather Wait mm gather Wait mm Wait mm"


@pytest.mark.parametrize("group", ["world", "other"])
def test_a_gather_passes_only_another_groups_collective(group):
    build = Builder()
    first = build.add(MM, build.x, build.add(GATHER, build.y, batch=BLOCK))
    reduced = build.add(ir.Collective("all_reduce", group), first, "sum")
    found = scheduled(build.graph(build.add(MM, reduced, build.add(GATHER, build.y, batch=BLOCK)))).split()
    assert [each for each in found if each in ("gather", "all_reduce")][1] == (
        "gather" if group == "other" else "all_reduce"
    )


@pytest.mark.parametrize("has_room", [True, False])
def test_a_gather_that_one_block_does_not_cover_starts_sooner_unless_the_peak_would_rise(has_room):
    build = Builder(4096, "cuda")
    value = build.add(MM, build.x, build.x)
    for _ in range(3):
        value = build.add(MM, value, build.add(GATHER, build.y, batch=BLOCK))
    kept = [build.add(MM, value, value) for _ in range(6 * has_room)]
    assert ("gather" in scheduled(build.graph(value, *kept)).partition("Wait")[2]) != has_room


@pytest.mark.parametrize("obstacle", ["barrier", "check", "source", "reader", "draw", "helper"])
def test_what_a_gather_does_not_pass(obstacle):
    build = Builder()
    source = build.add(MM, build.y, build.y) if obstacle == "source" else build.y
    match obstacle:
        case "barrier":
            build.add(MM, build.x, build.x, is_barrier=True)
        case "check":
            build.ops.append(Op(CHECK, (Formula("True"),)))
        case "reader":
            build.add(MM, build.y, build.y)
            build.write(build.y, build.x)
        case "draw" | "helper":
            build.scalar(DRAW, 1)
            source = build.scalar(DRAW if obstacle == "draw" else TAKE, 2)
    build.add(GATHER, source, batch=BLOCK)
    assert schedule_communication(build.graph()).ops == build.ops


def test_work_on_reduced_gradients_comes_last():
    build = Builder()
    results = []
    for _ in range(2):
        reduced = build.all_reduce(build.add(MM, build.x, build.y), BLOCK)
        results.append(build.add(aten.div.Tensor, reduced, 2, origin=BACKWARD))
    found = scheduled(build.graph(*results, build.add(aten.tan.default, build.x)))
    assert found == "mm all_reduce mm all_reduce tan Wait div Wait div"


def test_the_second_reduction_of_hybrid_sharding_starts_a_block_later():
    build = Builder()
    results = []
    for _ in range(2):
        shard = build.add(SCATTER, build.add(MM, build.x, build.y), "avg", batch=BLOCK)
        results.append(build.add(other("all_reduce"), shard, "avg", batch=BLOCK))
    assert scheduled(build.graph(*results)).startswith("mm scatter mm Wait all_reduce scatter Wait all_reduce")


def test_a_weights_gradient_covers_the_collective_of_an_inputs_gradient():
    build = Builder(4096, "cuda")
    of_weight = build.add(MM, build.x, build.x)
    of_input = build.add(other("all_reduce"), build.add(MM, build.x, build.y), "sum")
    found = scheduled(build.graph(of_weight, build.add(aten.sin.default, of_input)))
    assert found == "mm all_reduce mm Wait sin"


def test_reductions_are_awaited_before_their_inputs_pile_up():
    build = Builder(1024)
    results = []
    for _ in range(8):
        shard = Value((16, 1024), (1024, 1), torch.float32, "cpu")
        build.ops.append(Op(SCATTER, (build.add(MM, build.x, build.y), "avg"), results=[shard], batch=BLOCK))
        results.append(shard)
    in_flight = most = 0
    for each in scheduled(build.graph(*results)).split():
        most = max(most, in_flight := in_flight + (each == "scatter") - (each == "Wait"))
    assert 1 <= most <= 3


@pytest.mark.parametrize("seed", range(4))
def test_drawn_graphs_keep_their_ops_and_every_order_that_matters(seed):
    draw = random.Random(seed)
    for _ in range(150):
        build = Builder(draw.choice([4, 4096]), "cuda")
        values = [build.x, build.y]
        for _ in range(draw.randrange(4, 30)):
            first, second, group = draw.choice(values[-5:]), draw.choice(values), draw.choice(["world", "other"])
            options = {"origin": draw.choice([ir.Origin(), BACKWARD]), "batch": draw.choice([BLOCK, BLOCK, None])}
            match draw.randrange(12):
                case 0 | 1:
                    values.append(build.add(ir.Collective("all_gather_into_tensor", group), first, **options))
                case 2 | 3:
                    kind = draw.choice(["all_reduce", "reduce_scatter_tensor"])
                    values.append(build.add(ir.Collective(kind, group), first, "sum", **options))
                case 4 | 5:
                    build.write(first, second)
                case 6:
                    values.append(build.add(DRAW, first))
                case 7:
                    values.append(build.add(aten.sin.default, first, is_barrier=draw.random() < 0.3))
                case _:
                    values.append(build.add(draw.choice([MM, aten.mul.Tensor]), first, second))
        graph = build.graph(*values[-3:])
        verify(found := schedule_communication(graph), graph)
        verify(place_waits(found), found)
        places = {op: at for at, op in enumerate(found.ops)}
        assert places.keys() >= set(graph.ops)
        for at, later in enumerate(graph.ops):
            (footprint := ir.Footprint()).add(later)
            ties = (op for op in graph.ops[:at] if footprint.conflicts(op) or op.is_barrier or later.is_barrier)
            assert all(places[op] < places[later] for op in ties)


@torch.library.custom_op("schedule::total", mutates_args=())
def total_of_replicas(x: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(x := x.clone(), group=grid().get_group("dp"))
    return x


total_of_replicas.register_fake(torch.empty_like)


@pytest.mark.parametrize("kind", ["receive", "custom op"])
@on_ranks()
def test_a_reduction_that_is_held_back_starts_before_anything_waits_for_a_peer(kind):
    def step(model, x):
        rank, got = dist.get_rank(), torch.zeros(4)  # ranks 0 and 2 are replicas
        work = dist.irecv(got, 2) if kind == "receive" and rank == 0 else None
        model(x).square().mean().backward()
        sums = model.weight.grad.to_local().sum(0)
        if kind == "custom op":
            return total_of_replicas(sums if rank == 0 else got) * 2
        if rank == 2:
            dist.send(sums, 0)
        if work:
            work.wait()
        return got * 2

    def scenario(compile):
        model = fully_shard(torch.nn.Linear(4, 4), mesh=grid())
        return compile(step)(model, own_data(2, 4)), gradients(model)

    assert_matches_eager(scenario, programs=None)
