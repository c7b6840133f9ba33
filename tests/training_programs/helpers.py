"""What drawn programs import, because it can be made only once in a process or would lengthen every program."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def batch(call, rows, length, is_own):
    """Tokens and labels. The tokens at the corners are the same on every rank, so that ranks can branch alike."""
    generator = torch.Generator().manual_seed(100 * call + (dist.get_rank() if is_own else 0))
    x, y = (torch.randint(8, (rows, length), generator=generator, device="cpu") for _ in range(2))
    x[:: max(rows - 1, 1), :: length - 1] = (1, 2, 1, 7, 2)[call]
    return x.to(torch.get_default_device()), y.to(torch.get_default_device())


@functools.cache
def mesh():
    return dist.init_device_mesh(torch.get_default_device().type, (dist.get_world_size(),))


def split_tensors(net):
    whole = functools.partial(ColwiseParallel, output_layouts=Replicate())
    plan = {"embed": whole(), "blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel(), "head": whole()}
    parallelize_module(net, mesh(), plan)


@torch.library.custom_op("drawn::mask_like", mutates_args=())
def mask_like(x: torch.Tensor) -> torch.Tensor:
    return (torch.rand_like(x) < 0.5).to(x.dtype)


@torch.library.custom_op("drawn::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


mask_like.register_fake(lambda x: torch.empty_like(x))
doubled.register_fake(lambda x: torch.empty_like(x))
