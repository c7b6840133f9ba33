"""Initialises a model that no rank ever holds whole. The weights are the same at any world size.

torchrun --nproc-per-node 1 examples/sharded_init.py
torchrun --nproc-per-node 3 examples/sharded_init.py
"""

import hashlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import onerank


@onerank.compile(backend="eager")  # it runs once, so kernels would not pay
def initialise(model: nn.Sequential) -> None:
    nn.init.trunc_normal_(model[0].weight, std=0.02)
    for layer in model[1:]:
        layer.reset_parameters()


def main() -> None:
    dist.init_process_group("gloo")
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(1000, 64), nn.Linear(64, 200), nn.LayerNorm(200), nn.Linear(200, 10))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    model.to_empty(device="cpu")

    torch.manual_seed(0)
    initialise(model)

    weights = b"".join(each.detach().full_tensor().numpy().tobytes() for each in model.parameters())
    if dist.get_rank() == 0:
        print(f"SHA-256 of the weights: {hashlib.sha256(weights).hexdigest()[:16]}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
