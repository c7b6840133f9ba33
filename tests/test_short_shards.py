"""Ranks whose shard has no row, or one, share the others' program wherever that gives eager's results."""

import pytest
import torch
from cluster import on_ranks
from support import assert_matches_eager, assert_same, both_backends, from_all_ranks, line, own_data, place, replayed
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_common
from torch.distributed.tensor import Replicate, Shard

from onerank._torch.fsdp import chunk_lazily
from onerank._torch.overrides import Overrides

ROWS = (2, 3, 5, 6, 7)  # over 4 ranks: 1 1 0 0, 1 1 1 0, 2 2 1 0, 2 2 2 0 and 2 2 2 1


def clipped_step(model, optimizer, x):
    loss = model(x).square().mean()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach(), norm.full_tensor()


def sharded_model():
    model = nn.Sequential(*(nn.Linear(a, b) for a, b in zip((4, *ROWS), ROWS)))
    return fully_shard(model, mesh=line())


@pytest.mark.core
@both_backends
@on_ranks()
def test_sharded_training_is_one_program(backend):
    def scenario(compile):
        model, step = sharded_model(), compile(clipped_step)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        return [step(model, optimizer, own_data(3, 4)) for _ in range(3)], list(model.parameters())

    assert_matches_eager(scenario, backend, tolerance=1e-4)


@on_ranks()
def test_a_rank_with_a_short_shard_traces_the_same_program():
    model = sharded_model()
    capture = replayed(clipped_step).capture(model, torch.optim.SGD(model.parameters(), lr=0.1), own_data(3, 4))
    assert [each.ranks for each in capture.programs] == [(0, 1, 2, 3)]
    assert len(set(from_all_ranks(str(capture.programs[0])))) == 1


@on_ranks()
def test_a_rank_with_no_row_can_cut_the_others_shards():
    step = replayed(lambda x: x.redistribute(placements=[Shard(0)]).sin())
    assert [each.ranks for each in step.capture(place(torch.ones(5, 3), line(), Replicate())).programs] == [
        (0, 1, 2, 3)
    ]


def written_through_a_reshape(x):
    (copy := x.clone()).t().reshape(-1).add_(1)  # a view only with one row
    return copy


def viewed_if_possible(x):
    try:
        return x.t().view(-1)
    except Exception:
        return x.sum()


def variances_gradient(x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(x.var(0, correction=0).sum() + x.var(0).sum(), x)[0].nan_to_num(7.0)


USES = {
    "a test of the layout": lambda x: x.t().sum() + (1 if x.t().is_contiguous() else 2) + 10 * x.t().dim_order()[0],
    "an error that only a long shard causes": viewed_if_possible,
    "a variance's gradient": variances_gradient,
    "a test for emptiness": lambda x: x.sum() + (1 if x.numel() else 2),
    "a test for one row": lambda x: x.sum() + (1 if len(x) == 1 else 2),
    "a slice's length": lambda x: x.sum() + x[:1].size(0) + 10 * x[1:].size(0) + 100 * x[:2].size(0),
    "squeeze": lambda x: x.squeeze().sum(0) + x.squeeze(0).ndim,
    "a mean": lambda x: x.mean(0).nan_to_num(7.0),
    "a guarded maximum": lambda x: x.max() if len(x) else x.sum(),
    "broadcasting": lambda x: (x + torch.ones(5, 3) if x.size(0) == 1 else x).sum(),
    "cat": lambda x: torch.cat([x[:, 0], torch.ones(2)]).mean(),
    "chunks": lambda x: x.sum() + len(x.chunk(2)) + len(x.unbind()),
    "a write through a reshape": written_through_a_reshape,
    "a branch on data": lambda x: x * 2 if x.sum() > 0 else x - 1,
}


@pytest.mark.parametrize("use", USES)
@on_ranks()
def test_code_that_tells_short_shards_apart(use):
    def scenario(compile):
        step = compile(lambda x: USES[use](x.to_local()))
        results = step(place(torch.randn(5, 3), line(), Shard(0)))
        step = compile(lambda x: USES[use](x.to_local()) * 2)
        return results, step(place(torch.randn(3, 3), line(), Shard(0)))

    assert_matches_eager(scenario, programs=None)


def test_precompile_cuts_a_parameter_as_fsdp_does():
    cases = [(torch.randn(rows, 3), parts, dim) for rows in range(8) for parts in (1, 2, 5) for dim in (0, 1)]
    wanted = [_fsdp_common._chunk_with_empty(*each) for each in cases]
    with Overrides() as overrides:
        chunk_lazily(overrides)
        assert_same([list(_fsdp_common._chunk_with_empty(*each)) for each in cases], wanted)
