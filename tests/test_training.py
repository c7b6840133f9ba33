"""Whole steps over tensor parallelism and FSDP2, against the same steps in eager."""

import os
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpointing
from cluster import on_ranks, run_on
from support import assert_matches_eager, assert_same, both_backends, grid, line, mlp, peak_bytes, replayed, train_step
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import onerank
from onerank.cli import demo_job


@pytest.mark.core
@both_backends
@on_ranks()
def test_a_tensor_parallel_transformer(backend):
    def scenario(compile):
        model, step = demo_job.sharded_transformer(line()), compile(demo_job.train_step)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4)
        losses = [step(model, optimizer, torch.randint(256, (2, 9))) for _ in range(4)]
        return losses, model.state_dict(), optimizer.state_dict()["state"]

    assert_matches_eager(scenario, backend, tolerance=1e-3)


def stack(hidden=16):
    return nn.Sequential(mlp(hidden=hidden), mlp(hidden=hidden), nn.Linear(8, 8))


def sharded(model, mesh=None, **options):
    for module in (*model, model):
        fully_shard(module, mesh=mesh or line(), **options)
    return model


def over_tensor_parallel(hidden):
    model = stack(hidden)
    parallelize_module(
        model, grid()["tp"], {"[01].0": ColwiseParallel(use_local_output=False), "[01].2": RowwiseParallel()}
    )
    parallelize_module(model[2], grid()["tp"], ColwiseParallel(output_layouts=torch.distributed.tensor.Replicate()))
    return sharded(model, grid()["dp"])


def checkpointed(inside):
    model = stack()
    for number in range(2):
        if inside:
            model[number] = fully_shard(checkpoint_wrapper(model[number]), mesh=line())
        else:
            model[number] = checkpoint_wrapper(fully_shard(model[number], mesh=line()))
    return fully_shard(model, mesh=line())


def tied_frozen_and_grouped():
    model = stack()
    model[1][0].weight = model[0][0].weight
    model[1][2].requires_grad_(False)
    fully_shard([model[0], model[1]], mesh=line())
    return fully_shard(model, mesh=line())


def with_divisor():
    model = sharded(stack())
    for module in (model[0], model):
        module.set_gradient_divide_factor(3.0)
        module.set_force_sum_reduction_for_comms(True)
    return model


BFLOAT16 = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, output_dtype=torch.float32)
MODELS = {
    "alone": lambda: sharded(stack()),
    "uneven": lambda: sharded(stack(hidden=14)),
    "hybrid": lambda: sharded(stack(), grid()),
    "kept gathered": lambda: sharded(stack(), reshard_after_forward=False),
    "by columns": lambda: sharded(stack(), shard_placement_fn=lambda p: Shard(p.ndim - 1)),
    "over tensor parallel": lambda: over_tensor_parallel(16),
    "uneven over tensor parallel": lambda: over_tensor_parallel(14),
    "checkpointed inside": lambda: checkpointed(True),
    "checkpointed outside": lambda: checkpointed(False),
    "tied, frozen and grouped": tied_frozen_and_grouped,
    "divisor": with_divisor,
    "mixed precision": lambda: sharded(stack(), mp_policy=BFLOAT16),
}


@pytest.mark.core
@pytest.mark.parametrize("name", MODELS)
@on_ranks()
def test_fully_shard(name):
    def step(model, optimizer, halves):
        for half in halves:  # accumulates
            loss = model(half).square().mean()
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def scenario(compile):
        model, compiled, evaluate = MODELS[name](), compile(step), compile(lambda x: model(x))
        optimizer, results = torch.optim.SGD(model.parameters(), 0.5), []
        replica = grid().get_local_rank("dp") if "tensor parallel" in name else dist.get_rank()
        for number in range(4):
            x = torch.randn(2, 3, 8) + replica / 4
            results.append((step if number == 1 else compiled)(model, optimizer, x))
            with torch.no_grad():
                results.append(model(x) if number == 2 else evaluate(x))
        return results, model.state_dict()

    assert_matches_eager(scenario, programs=2, tolerance=2e-2 if name == "mixed precision" else 1e-5)


@on_ranks()
def test_what_is_not_supported_is_refused_by_name():
    hooked = DistributedDataParallel(stack())
    hooked.register_comm_hook(None, fp16_compress_hook)
    cases = {
        "a communication hook": hooked,
        "offload_policy": sharded(stack(), offload_policy=CPUOffloadPolicy(pin_memory=False)),
        "is a FullyShardedDataParallel": FullyShardedDataParallel(stack(), device_id=torch.device("cpu")),
    }
    for said, model in cases.items():
        with pytest.raises(onerank.Error, match=said):
            replayed(lambda model, x: model(x))(model, torch.ones(2, 8))


@both_backends
def test_activation_checkpointing_saves_memory(backend):
    def peak(wrap):
        model, x = nn.Sequential(*(wrap(mlp(8, 512)) for _ in range(8))), torch.randn(512, 8)
        optimizer, step = torch.optim.SGD(model.parameters()), onerank.compile(train_step, backend=backend)
        step(model, optimizer, x)
        return peak_bytes(step, model, optimizer, x)

    assert peak(checkpoint_wrapper) < 0.5 * peak(lambda block: block)  # which recomputes its cheap results too


class Census(TorchDispatchMode):
    """Counts live storages after each op. The profiler would miss those that gloo's threads free."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not any(each.alias_info for each in op._schema.returns):
            self.sizes[result.untyped_storage()] = result.untyped_storage().nbytes()
            self.peak = max(self.peak, sum(self.sizes.values()))
        return result


@on_ranks()
def test_gathered_parameters_are_freed_block_by_block():
    model = nn.Sequential(*(fully_shard(nn.Linear(1024, 1024, bias=False), mesh=line()) for _ in range(16)))
    fully_shard(model, mesh=line())
    optimizer, step, x = torch.optim.SGD(model.parameters()), replayed(train_step), torch.ones(1, 1024)
    step(model, optimizer, x)
    with Census() as census:
        step(model, optimizer, x)
    layers_held = census.peak / model[0].weight.nbytes
    assert 16 / 4 < layers_held < 16 / 4 + 8, layers_held  # the sharded gradients, and a few whole layers


def train_in_parts(steps, load=None, save=None):
    model = sharded(stack())
    optimizer, step = torch.optim.AdamW(model.parameters(), 0.01), replayed(train_step)
    if load:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
        checkpointing.load(state, checkpoint_id=load)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    losses = []
    for number in steps:
        batch = torch.randn(8, 8, generator=torch.Generator().manual_seed(number))
        dist.all_reduce(loss := step(model, optimizer, batch.chunk(dist.get_world_size())[dist.get_rank()]))
        losses.append(loss.item() / dist.get_world_size())
    if save:
        checkpointing.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer))), checkpoint_id=save)
    return losses


def test_a_checkpoint_resumes_at_another_world_size(tmp_path):
    folder = os.fspath(tmp_path / "checkpoint")
    unbroken = run_on(4, train_in_parts, steps=range(6))[0]
    resumed = run_on(4, train_in_parts, steps=range(3), save=folder)[0]
    resumed += run_on(2, train_in_parts, steps=range(3, 6), load=folder)[0]
    assert_same(resumed, unbroken)


@on_ranks()
def test_a_marked_batch_is_one_program_under_tensor_parallelism():
    def scenario(compile):
        model, step = demo_job.sharded_transformer(line()), compile(demo_job.train_step)
        optimizer, batches = torch.optim.SGD(model.parameters()), [torch.randint(256, (n, 8)) for n in (3, 8, 2, 5)]
        torch._dynamo.mark_dynamic(batches[0], 0)
        return [step(model, optimizer, batch) for batch in batches], model.state_dict()

    assert_matches_eager(scenario)
