"""Compiled modules inside and around DDP, FSDP2, tensor parallelism and pipelines, and those within a whole step."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from cluster import on_ranks
from support import assert_matches_eager, both_backends, gradients, grid, line, mlp, own_data, place, train_step
from torch import nn
from torch.distributed import pipelining
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from onerank._torch.fsdp import unit_of


def blocks():
    return nn.Sequential(mlp(), mlp(), mlp())


def sharded(model, mesh=None, **options):
    for each in (*model, model):
        fully_shard(each, mesh=mesh or line(), **options)
    return model


def tensor_parallel(model, mesh):
    plan = {"*.0": ColwiseParallel(use_local_output=False), "*.2": RowwiseParallel()}
    return parallelize_module(model, mesh, plan, src_data_rank=None)


def each_block(compile, model):
    for at, block in enumerate(model):
        model[at] = compile(block)
    return model


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False)
        return x


BFLOAT16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)
# With the programs that each needs. A first block is apart, since its input has no gradient.
# On torch 2.16, FSDP2 gives its parameters another `grad_dtype` in a first pass without sync.
FORMS = {
    "inside DDP": (1, lambda compile: DistributedDataParallel(compile(blocks()))),
    "around DDP": (1, lambda compile: compile(DistributedDataParallel(blocks()))),
    "inside FSDP2": (1, lambda compile: fully_shard(compile(blocks()), mesh=line())),
    "around FSDP2": (1, lambda compile: compile(sharded(blocks()))),
    "around FSDP2, kept gathered": (1, lambda compile: compile(sharded(blocks(), reshard_after_forward=False))),
    "blocks, then FSDP2": (2, lambda compile: sharded(each_block(compile, blocks()))),
    "FSDP2, then blocks": (2, lambda compile: each_block(compile, sharded(blocks()))),
    "checkpointed blocks": (2, lambda compile: sharded(Checkpointed(*each_block(compile, blocks())))),
    "mixed precision": (
        4 if torch.__version__ >= "2.16" else 2,
        lambda compile: sharded(each_block(compile, blocks()), mp_policy=BFLOAT16),
    ),
    "tensor parallel": (1, lambda compile: compile(tensor_parallel(blocks(), line()))),
    "blocks in two dimensions": (
        2,
        lambda compile: sharded(each_block(compile, tensor_parallel(blocks(), grid()["tp"])), grid()["dp"]),
    ),
}


@pytest.mark.core
@pytest.mark.parametrize("name", FORMS)
@on_ranks()
def test_a_plain_loop_with_accumulation(name):
    programs, build = FORMS[name]
    replica = {"tensor parallel": 0, "blocks in two dimensions": dist.get_rank() // 2}.get(name, dist.get_rank())

    def scenario(compile):
        model = build(compile)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            for syncs in (False, True):
                getattr(model, "set_requires_gradient_sync", bool)(syncs)
                with contextlib.nullcontext() if syncs else getattr(model, "no_sync", contextlib.nullcontext)():
                    model(torch.randn(4, 3, 8)[replica]).sin().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    assert_matches_eager(scenario, programs=programs, tolerance=1e-2 if name == "mixed precision" else 1e-5)


@both_backends
@on_ranks()
def test_gradients_of_uneven_dtensors(backend):
    def scenario(compile):
        x, weight = place(torch.randn(10, 9), line(), Shard(0)), place(torch.randn(9, 3), line(), Shard(0))
        x, weight = x.requires_grad_(), weight.requires_grad_()
        product, rows = compile(lambda x, weight: (x.sin() @ weight, x.sum(0)))(x * 2, weight)
        (product.full_tensor().cos().sum() + rows.full_tensor().square().sum()).backward()
        return x.grad.full_tensor(), weight.grad.full_tensor()

    assert_matches_eager(scenario, backend, programs=None, tolerance=1e-4)


@pytest.mark.parametrize("schedule", ["Schedule1F1B", "ScheduleGPipe", "ScheduleInterleavedZeroBubble"])
@on_ranks(2)
def test_a_stage_of_a_stock_pipeline(schedule):
    def scenario(compile):
        rank, count = dist.get_rank(), 4 if "Interleaved" in schedule else 2
        models = [mlp() for _ in range(count)][rank::2]
        stages = [
            pipelining.PipelineStage(compile(each), rank + 2 * at, count, torch.device("cpu"))
            for at, each in enumerate(models)
        ]
        runner = getattr(pipelining, schedule)(stages if count > 2 else stages[0], 4, loss_fn=F.mse_loss)
        for x in torch.randn(2, 8, 8):
            runner.step(*[x] * (rank == 0), target=x if rank else None)
        return list(map(gradients, models))

    assert_matches_eager(scenario, programs=None)


class SometimesUnused(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.always, self.sometimes, self.never = nn.BatchNorm1d(8), mlp(), mlp(), mlp()

    def forward(self, x):
        x = self.always(self.norm(x))
        return self.sometimes(x) if dist.get_rank() == 1 else x


@pytest.mark.core
@on_ranks(2)
def test_ddp_in_a_whole_step_with_buffers_unused_parameters_and_eager_calls():
    def fn(model, optimizer, x):
        with model.no_sync():
            model(x * 2).sum().backward()
        return train_step(model, optimizer, x)

    def scenario(compile):
        model, step = DistributedDataParallel(SometimesUnused(), find_unused_parameters=True), compile(fn)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, weight_decay=0.5)
        return [(fn if at == 2 else step)(model, optimizer, own_data(4, 8)) for at in range(5)], model.state_dict()

    assert_matches_eager(scenario, programs=None)


@pytest.mark.core
@pytest.mark.parametrize("reshard_after_forward", [True, 2])
@on_ranks()
def test_fsdps_controls_in_a_whole_step_between_eager_calls(reshard_after_forward):
    def fn(model, x, is_last):
        model.set_requires_gradient_sync(is_last)
        model.set_reshard_after_backward(is_last)
        model[0].unshard()
        model(x).square().mean().backward()

    def scenario(compile):
        model, step = sharded(blocks(), reshard_after_forward=reshard_after_forward), compile(fn)
        for calls in ((step, step, step), (fn, step, fn), (step, fn, step)):
            for at, call in enumerate(calls):
                call(model, own_data(3, 8), at == 2)
        return gradients(model)

    assert_matches_eager(scenario, programs=None)


@on_ranks()
def test_each_rank_pads_to_its_own_length():
    def scenario(compile):
        model, step = sharded(blocks()), compile(train_step)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        lengths = [2 + (7 * at + 3 * dist.get_rank()) % 23 for at in range(20)]
        return [step(model, optimizer, own_data(2, 30, 8)[:, :length]) for length in lengths], model.state_dict()

    steps = assert_matches_eager(scenario, programs=None)
    assert steps[0].stats.compiled + steps[0].stats.loaded <= 2


@on_ranks()
def test_ranks_take_different_sides_and_wait_on_futures():
    def fn(x):
        x = x.sin() if x.sum() > 0 else x.cos()
        (total,) = dist.all_reduce(x, async_op=True).get_future().wait()
        return total * 2 if total[0] > dist.get_rank() else total

    def scenario(compile):
        step = compile(fn)
        return [step(own_data(3)) for _ in range(6)]

    assert_matches_eager(scenario, programs=None)


@on_ranks()
def test_a_decomposition_a_changing_float_and_a_wrapped_collective():
    def fn(x, y, share):
        torch._foreach_lerp_([x], [y], share)
        dist.all_reduce(total := x.to_local().sum())
        return F.logsigmoid(x), F.binary_cross_entropy(x.sigmoid(), y.sigmoid()).full_tensor(), total

    def scenario(compile):
        step, (x, y) = compile(fn), (place(each, line(), Shard(0)) for each in torch.randn(2, 8, 3))
        return [step(x, y, share) for share in (0.1, 0.7, 0.3)]

    stock, dist.all_reduce = dist.all_reduce, lambda *args, **kwargs: stock(*args, **kwargs)
    try:
        assert_matches_eager(scenario)
    finally:
        dist.all_reduce = stock


@on_ranks(2)
def test_a_receive_fills_only_part_of_its_buffer():
    def fn(x):
        buffer = torch.full((8,), -1.0)
        dist.recv(buffer, 0) if dist.get_rank() else dist.send(x, 1)
        return buffer

    assert_matches_eager(lambda compile: compile(fn)(own_data(2)), programs=2)


@pytest.mark.core
@pytest.mark.skipif(torch.__version__ < "2.13", reason="eager FSDP needs every module of a list to run")
@on_ranks(2)
def test_a_head_that_is_sharded_with_the_norm_and_called_apart():
    class Body(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x))

    def step(model, x):
        hidden, head = model(x), model[2]
        head.set_reshard_after_forward(False)
        parts = [each.detach().requires_grad_() for each in hidden.chunk(2)]
        for part in parts:
            head.set_requires_gradient_sync(part is parts[-1])
            head(part).square().sum().backward()
        head.set_reshard_after_forward(True)
        hidden.backward(torch.cat([each.grad for each in parts]))

    def scenario(compile):
        model, compiled = Body(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 6)), compile(step)
        fully_shard([model[1], model[2]], mesh=line(), reshard_after_forward=False)
        fully_shard(model, mesh=line())
        for each in (compiled, compiled, step, compiled):
            each(model, own_data(4, 4))
        return gradients(model), [each.post_forward_mesh_info is None for each in groups_of(model[2])]

    def groups_of(module):
        return unit_of(module).groups

    assert_matches_eager(scenario, programs=None, tolerance=1e-4)
