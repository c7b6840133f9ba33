"""The kinds of step. Each takes a `compile`, builds a model, and returns what one rank does for one batch.

That gets `run`, which calls its argument with each batch that the rank draws in that turn, and returns the last result.
To draw something new, add a function. A bad batch raises before the step communicates, unless it `is_never_retried`.
"""

import dataclasses
import random
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

WIDTH, MOST_ROWS = 4, 50


@dataclasses.dataclass(frozen=True)
class Kind:
    build: Callable
    sizes: tuple[int, ...] = (2, 2, 3, 4)
    communicates: bool = True
    is_whole: bool = True  # so that `fullgraph` may be drawn
    is_never_retried: bool = False  # a bad batch raises after the step's last collective


KINDS: dict[str, Kind] = {}


def kind(**traits):
    return lambda build: KINDS.update({build.__name__: Kind(build, **traits)})


def checked(x):
    if len(x) > MOST_ROWS:
        raise ValueError("the batch is too long")
    return x.float() @ torch.eye(WIDTH)


def total(x):
    dist.all_reduce(x := x.sum(0))
    return x


class Picky(nn.Sequential):
    def forward(self, x):
        return super().forward(checked(x))


def layers():
    return nn.Linear(WIDTH, 12), nn.Tanh(), nn.Linear(12, WIDTH)


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def sharded():
    model, mesh = nn.Sequential(*layers()), line()
    for each in (model[0], model[2], model):
        fully_shard(each, mesh=mesh)
    return model


def tensor_parallel():
    return parallelize_module(nn.Sequential(*layers()), line(), {"0": ColwiseParallel(), "2": RowwiseParallel()})


def training(model, prepare=checked):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train(x):
        (loss := model(prepare(x)).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return train


def each_batch(step):
    return lambda run: run(step)


@kind(communicates=False)
def alone(compile):
    return each_batch(compile(training(nn.Sequential(*layers()))))


@kind(communicates=False)
def module_alone(compile):
    return each_batch(training(compile(Picky(*layers())), prepare=lambda x: x))


@kind()
def collectives(compile):
    def step(x):
        row = checked(x).sum(0)
        everyones = functional.all_gather_tensor(row, 0, dist.group.WORLD)
        dist.broadcast(first := row * 2, 0)
        return functional.all_reduce(row, "max", dist.group.WORLD) + first + everyones.sum()

    return each_batch(compile(step))


@kind(is_never_retried=True)
def checked_after_a_sum(compile):
    def step(x):
        found = total(x[:, :WIDTH].float())
        return checked(x).mean() + found

    return each_batch(compile(step))


@kind()
def branch_on_data(compile):
    def step(x):
        found = total(checked(x))
        return total(found[None]) if found[0] > 0 else found * 2

    return each_batch(compile(step))


@kind()
def dtensor(compile):
    return each_batch(compile(training(tensor_parallel(), lambda x: checked(x).mean(0, keepdim=True))))


@kind()
def dtensor_module(compile):
    return each_batch(training(compile(tensor_parallel()), compile(lambda x: checked(x).mean(0, keepdim=True))))


@kind()
def ddp(compile):
    return each_batch(compile(training(DistributedDataParallel(nn.Sequential(*layers())))))


@kind()
def module_under_ddp(compile):
    return each_batch(training(DistributedDataParallel(compile(Picky(*layers()))), prepare=lambda x: x))


@kind()
def fsdp(compile):
    return each_batch(compile(training(sharded())))


@kind()
def blocks_under_fsdp(compile):
    model = sharded()
    for block in (model[0], model[2]):
        block.forward = compile(block.forward)
    return each_batch(training(model))


def pipeline(compile, sends_within, receives_within):
    rank, last, layer = dist.get_rank(), dist.get_world_size() - 1, nn.Linear(WIDTH, WIDTH).requires_grad_(False)

    def receive():
        hidden = torch.zeros(WIDTH)
        if rank > 0:
            dist.recv(hidden, rank - 1)
        return hidden

    def send(hidden):
        if rank < last:
            dist.send(hidden, rank + 1)
        return hidden

    def stage(x, hidden):
        hidden = layer(checked(x).mean(0) + (receive() if receives_within else hidden))
        return total(send(hidden)[None]) if sends_within else hidden

    step, finish = compile(stage), compile(total)

    def turn(run):
        hidden = None if receives_within else receive()
        found = run(lambda x: step(x, hidden))
        return found if sends_within else finish(send(found)[None])

    return turn


@kind()
def pipeline_within(compile):
    return pipeline(compile, sends_within=True, receives_within=True)


@kind()
def pipeline_receiving_outside(compile):
    return pipeline(compile, sends_within=True, receives_within=False)


@kind()
def pipeline_sending_outside(compile):
    return pipeline(compile, sends_within=False, receives_within=True)


@kind(sizes=(3,))
def two_groups_in_other_steps(compile):
    """Rank 2 comes to its sum with rank 0 only once rank 1 has had its own."""
    first, second = dist.new_group([0, 1]), dist.new_group([0, 2])

    def summed(x, group):
        dist.all_reduce(x := checked(x).sum(0), group=group)
        return x

    one, both = compile(summed), compile(lambda x: summed(summed(x, first)[None], second))

    def turn(run):
        if dist.get_rank() == 0:
            return run(both)
        if dist.get_rank() == 1:
            dist.send(found := run(lambda x: one(x, first)), 2)
            return found
        dist.recv(found := torch.empty(WIDTH), 1)
        return found + run(lambda x: one(x, second))

    return turn


@kind(sizes=(4,))
def flattened_mesh(compile):
    mesh = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("a", "b", "c"))

    def step(x):
        row = checked(x).sum(0)
        pair = DTensor.from_local(row, mesh["b", "c"]._flatten("bc"), [Partial()])
        dist.all_reduce(row := row * 2, group=mesh._flatten("abc").get_group())
        return row + pair.redistribute(placements=[Replicate()]).to_local()

    return each_batch(compile(step))


@kind(is_whole=False)
def parts_under_ddp(compile):
    model = DistributedDataParallel(nn.Sequential(*layers()))
    return each_batch(compile(training(model, lambda x: checked(x) * random.random())))


@kind(is_whole=False)
def parts_on_one_rank(compile):
    def prepare(x):
        return checked(x) * (random.random() if dist.get_rank() == 1 else 1)

    return each_batch(compile(training(sharded(), prepare)))


@kind(is_whole=False)
def parts_that_communicate(compile):
    def prepare(x):
        return checked(x).mean(0, keepdim=True) * random.random()

    return each_batch(compile(training(tensor_parallel(), prepare)))
