"""A decoder of a 70B Llama's widths under FSDP2, for `onerank precompile` alone: its weights are never filled."""

import argparse

import decoder
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import onerank


@onerank.compile(fullgraph=True)
def train_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, text: torch.Tensor) -> None:
    F.cross_entropy(model(text[:, :-1]).flatten(0, 1).float(), text[:, 1:].flatten()).backward()
    decoder.update(model, optimizer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    decoder.VOCABULARY, decoder.HEAD, decoder.LENGTH = 128256, 128, 8192
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    with torch.device("meta"):
        model = decoder.Decoder(options.layers, width=8192, hidden=28672)
    mesh = init_device_mesh(options.device, (dist.get_world_size(),))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = torch.optim.AdamW(model.to_empty(device=options.device).parameters())
    for _ in range(2):
        train_step(model, optimizer, torch.zeros(1, decoder.LENGTH + 1, dtype=torch.long, device=options.device))
