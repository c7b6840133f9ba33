"""Small models and comparisons that many tests use. Eager PyTorch is the reference unless a test says otherwise."""

import contextlib
import functools
import logging
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._pytree import tree_leaves

import onerank
from onerank.artifact import format as artifacts

both_backends = pytest.mark.parametrize("backend", ["eager", "inductor"])

# Before this, eager takes a strided shard only where a later shard of the same dimension explains it.
LONE_STRIDED_SHARDS = torch.__version__ >= "2.13"


def replayed(fn, **options):
    return onerank.compile(fn, **{"backend": "eager", "fullgraph": True, **options})


@functools.cache
def line():
    return init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("tp",))


@functools.cache
def grid():
    return init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("dp", "tp"))


def place(tensor, mesh, *placements):
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def strided(dim):
    """A mesh, and placements on it of which one is strided."""
    return (
        (line(), _StridedShard(dim, split_factor=2))
        if LONE_STRIDED_SHARDS
        else (grid(), _StridedShard(dim, split_factor=2), Shard(dim))
    )


def mlp(width=8, hidden=16):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


def train_step(model, optimizer, x):
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def programs_compiled(*steps):
    count = sum(step.stats.compiled for step in steps)
    return sum(from_all_ranks(count)) if dist.is_initialized() else count


def assert_same(got, want, tolerance=1e-5):
    got, want = tree_leaves(got), tree_leaves(want)
    assert want and len(got) == len(want)
    for ours, theirs in zip(got, want):
        assert isinstance(ours, DTensor) == isinstance(theirs, DTensor)
        if isinstance(theirs, DTensor):
            assert (ours.shape, ours.placements) == (theirs.shape, theirs.placements)
            assert ours.device_mesh == theirs.device_mesh
            ours, theirs = ours.to_local(), theirs.to_local()
        ours, theirs = (each.wait() if isinstance(each, AsyncCollectiveTensor) else each for each in (ours, theirs))
        if hasattr(theirs, "__tensor_unflatten__") or hasattr(ours, "__tensor_unflatten__"):
            assert (type(ours), ours.shape, ours.dtype) == (type(theirs), theirs.shape, theirs.dtype)
            assert_same(*map(_flattened, (ours, theirs)), tolerance)
        elif isinstance(theirs, torch.Tensor) and theirs.is_floating_point() and theirs.element_size() == 1:
            assert ours.dtype == theirs.dtype
            assert_same(ours.float(), theirs.float(), tolerance)
        elif isinstance(theirs, torch.Tensor | float):
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
        else:
            assert ours == theirs


def _flattened(wrapper):
    names, context = wrapper.__tensor_flatten__()
    return [getattr(wrapper, name) for name in names], repr(context)


def assert_matches_eager(scenario, backend="eager", programs=1, tolerance=1e-5):
    """Run `scenario(compile)` plainly and compiled, from one seed. Returns the compiled steps."""
    steps = []

    def compile(fn):
        steps.append(onerank.compile(fn, backend=backend, fullgraph=True))
        return steps[-1]

    torch.manual_seed(0)
    want = scenario(lambda fn: fn)
    torch.manual_seed(0)
    with logged() as lines:
        got = scenario(compile)
    assert_same(got, want, tolerance)
    assert not [each for each in lines if "cannot fuse" in each], lines
    compiled = programs_compiled(*steps)
    assert programs is None or compiled == programs, f"{compiled} programs"
    return steps


def peak_bytes(run, *args):
    """The most that tensors made by `run` hold at one time."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run(*args)
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = torch.tensor([each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())])
    return changes.cumsum(0).max().item()


def collectives_in(program):
    return re.findall(r"= \w+\.(all_\w+|reduce_scatter\w*|broadcast)\(", str(program))


@contextlib.contextmanager
def logged():
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("onerank").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("onerank").removeHandler(handler)


def gradients(model):
    return [each.grad for each in model.parameters()]


def own_data(*shape):
    """It differs by rank, and leaves every rank's generator alike."""
    return torch.randn(dist.get_world_size(), *shape)[dist.get_rank()].clone()


def artifact_in(cache):
    (path,) = cache.iterdir()
    return artifacts.from_bytes(path.read_bytes(), path.name)
