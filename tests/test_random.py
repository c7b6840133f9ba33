"""Random values depend on the seed and on each element's global position, and on nothing else."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.tensor as dtensor
import torch.nn.functional as F
from cluster import on_ranks, run_on
from support import (
    assert_matches_eager,
    assert_same,
    both_backends,
    from_all_ranks,
    grid,
    line,
    mlp,
    place,
    programs_compiled,
    replayed,
    strided,
)
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import onerank
from onerank.ops.keys import _random_words

# Threefry-2x32-20's known answers, published with Random123: counter, key, result.
KNOWN_ANSWERS = [
    ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
    ((0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), (0x1CB996FC, 0xBB002BE7)),
    ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xC4923A9C, 0x483DF7A0)),
]


@pytest.mark.core
@both_backends
def test_known_answers(backend):
    words = onerank.compile(
        lambda index, key: torch.ops.onerank.random_words(index + 0, key[0], key[1]), backend=backend, fullgraph=True
    )
    for counter, key, answer in KNOWN_ANSWERS:
        index = torch.tensor([counter[0] | counter[1] << 32] * 37, dtype=torch.uint64).view(torch.int64)
        result = words(index, torch.tensor(key, dtype=torch.uint32).view(torch.int32))
        assert [(word.long() & 0xFFFFFFFF).unique().item() for word in result] == list(answer)


def test_indices_past_32_bits_do_not_repeat():
    key = torch.tensor(1, dtype=torch.int32)
    low, high = (_random_words(torch.arange(1000) + start, key, key)[0] for start in (0, 2**32))
    assert not (low == high).any()


def draws(x):
    return [
        torch.rand_like(x),
        torch.randn_like(x),
        torch.randint_like(x, 3, 9),
        torch.bernoulli(x * 0.3),
        F.dropout(x, 0.25),
        torch.native_dropout(x, 0.5, True)[0],
        torch.empty_like(x).uniform_(2, 3),
        torch.empty_like(x).normal_(1, 2),
        torch.empty_like(x).exponential_(2),
        nn.init.trunc_normal_(torch.empty_like(x), a=-1, b=1),
    ]


def drawn(fn, *args, backend="eager"):
    torch.manual_seed(7)
    return onerank.compile(fn, backend=backend, fullgraph=True)(*args)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_distributions(dtype):
    results = [each.double() for each in drawn(draws, torch.ones(200, 300, dtype=dtype))]
    means = [0.5, 0, 5.5, 0.3, 1, 1, 2.5, 1, 0.5, 0]
    deviations = [12**-0.5, 1, (35 / 12) ** 0.5, 0.21**0.5, 3**-0.5, 1, 12**-0.5, 2, 0.5, 0.5396]
    assert_same([each.mean().item() for each in results], list(map(float, means)), 0.025)
    assert_same([each.std().item() for each in results], list(map(float, deviations)), 0.025)
    assert results[0].min() >= 0 and results[0].max() < 1 and results[6].min() >= 2 and results[6].max() < 3
    assert torch.corrcoef(torch.stack(results).flatten(1)).triu(1).abs().max() < 0.02


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_both_back_ends_draw_the_same_bits(dtype):
    x = torch.ones(33, 37, dtype=dtype)
    assert_same(drawn(draws, x, backend="inductor"), drawn(draws, x), 0)


@pytest.mark.core
@on_ranks()
def test_the_layout_does_not_matter():
    layouts = [
        (line(), Shard(0)),  # 2, 2, 1 and 0 rows
        strided(1),
        (grid(), Shard(1), Shard(1)),
        (grid(), Replicate(), Shard(1)),
    ]
    want = drawn(draws, torch.ones(5, 23))
    for layout in layouts:
        assert_same([each.full_tensor() for each in drawn(draws, place(torch.ones(5, 23), *layout))], want, 0)


@on_ranks()
def test_factories_and_partial_inputs():
    mesh = line()

    def make(partial):
        both = (make(14, 3, device_mesh=mesh, placements=[Shard(0)]) for make in (dtensor.rand, dtensor.randn))
        return [each.full_tensor() for each in (*both, F.dropout(partial, 0.5))]

    want = drawn(lambda x: [torch.rand(14, 3), torch.randn(14, 3), F.dropout(x, 0.5)], torch.full((40,), 4.0))
    assert_same(drawn(make, DTensor.from_local(torch.ones(40), mesh, [Partial()])), want, 0)


@on_ranks()
def test_a_shard_of_a_huge_tensor_costs_only_its_own_size():
    rows, mesh = 2**31, line()
    x = DTensor.from_local(torch.empty(1, 1).expand(rows // 4, 8), mesh, [Shard(0)], shape=(rows, 8), stride=(8, 1))
    (program,) = replayed(torch.rand_like).capture(x).programs
    assert f"aten.arange.default({rows // 4}," in str(program) and f"({rows}" not in str(program)


@on_ranks()
def test_replicas_follow_the_first_rank_and_plain_tensors_their_own():
    mesh = DeviceMesh("cpu", [2, 0, 3, 1])
    step = replayed(
        lambda x: (torch.rand_like(x).to_local().tolist(), torch.rand(2).tolist(), torch.randperm(9).tolist())
    )
    torch.manual_seed(dist.get_rank())
    shared, own, stock = zip(*from_all_ranks(step(DTensor.from_local(torch.ones(2), mesh))))
    torch.manual_seed(2)
    assert shared == (replayed(lambda: torch.rand(2))().tolist(),) * 4
    assert len(set(map(tuple, own))) == len(set(map(tuple, stock))) == 4 and programs_compiled(step) == 1


def test_the_stream_advances_and_resumes():
    step = replayed(lambda: torch.rand(8))
    first, state, second, third = step(), torch.get_rng_state(), step(), step()
    torch.set_rng_state(state)
    assert_same([step(), step()], [second, third], 0)
    assert not torch.equal(first, second)
    state = torch.get_rng_state()
    replayed(lambda x: F.scaled_dot_product_attention(x, x, x))(torch.ones(1, 1, 2, 8))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_values(reentrant):
    def step(x):
        y = checkpoint(lambda x: F.dropout(x, 0.5) * torch.randperm(64), x, use_reentrant=reentrant)
        y.sum().backward()
        return y.detach()

    x = torch.ones(64, requires_grad=True)
    assert torch.equal(replayed(step)(x), x.grad)


@torch.library.custom_op("tests::untagged_mask", mutates_args=())
def untagged_mask(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


untagged_mask.register_fake(torch.empty_like)


@pytest.mark.parametrize(("reentrant", "is_whole"), [(False, False), (False, True), (True, True)])
def test_a_custom_op_draws_what_it_draws_in_eager(reentrant, is_whole):
    def step(x):
        untagged_mask(x.detach())
        torch.cond(x.sum() > 0, untagged_mask, torch.clone, (x.detach(),))
        y = checkpoint(lambda x: x * untagged_mask(x.detach()), x, use_reentrant=reentrant)
        number = untagged_mask(torch.tensor(1.0)).item()
        if is_whole:
            y.sum().backward()
        return y.detach() if is_whole else y, number

    def scenario(compile):
        x, compiled, found = torch.ones(8, requires_grad=True), compile(step), []
        for _ in range(2):
            found += compiled(x)
            if not is_whole:
                found[-2].backward(torch.rand(8))
        return found, x.grad, torch.rand(2)

    assert_matches_eager(scenario, programs=None)


def test_a_checkpoint_without_custom_ops_leaves_the_generator_alone():
    def step(x):
        checkpoint(torch.sin, x, use_reentrant=False).sum().backward()

    assert "generator_state" not in str(replayed(step).capture(torch.ones(2, requires_grad=True)).programs[0])


@on_ranks()
def test_other_random_ops_follow_the_rule_or_are_refused():
    heads = torch.randn(1, 1, 6, 8).expand(1, 4, 6, 8).contiguous()

    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    assert_same(drawn(attend, place(heads, line(), Shard(1))).full_tensor(), drawn(attend, heads))
    with pytest.raises(onerank.Error, match="`poisson` has no rule"):
        replayed(torch.poisson)(place(torch.ones(8), line(), Shard(0)))
    generator = torch.Generator()
    with pytest.raises(onerank.Error, match="its own generator"):
        replayed(lambda x: x.normal_(generator=generator))(torch.ones(8))


def initialise_and_train():
    def initialise(model):
        for layer in (model[0], model[2]):
            nn.init.kaiming_uniform_(layer.weight)
            nn.init.normal_(layer.bias, std=0.1)

    def step(model, optimizer, x):
        loss = (model(x) - x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    model = mlp(hidden=14)
    model[1] = nn.Sequential(nn.GELU(), nn.Dropout(0.3))
    parallelize_module(model, line(), {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()})
    torch.manual_seed(1)
    replayed(initialise)(model)
    optimizer, compiled = torch.optim.AdamW(model.parameters(), 0.01), replayed(step)
    return [compiled(model, optimizer, torch.randn(6, 8)) for _ in range(10)]


def test_training_with_dropout_is_the_same_at_any_world_size():
    one, two, four = (run_on(size, initialise_and_train)[0] for size in (1, 2, 4))
    assert_same([two, four], [one, one])
    assert len(set(one)) == 10


def test_plain_factories_keep_their_dtypes():
    def make():
        return torch.randint(5, (9,)), torch.rand(2, dtype=torch.float64), torch.normal(1.0, 2.0, (3,)), torch.randn(())

    assert [(each.dtype, each.shape) for each in drawn(make)] == [(each.dtype, each.shape) for each in make()]
