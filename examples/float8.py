"""Trains in float8 with torchao, under FSDP2 with float8 all-gather: `torchrun --nproc-per-node 2 float8.py`.

It needs `pip install torchao`. It uses GPUs if there are any, and float8 products there need an H100 or later.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import onerank

WIDTH, HIDDEN, DEPTH, ROWS = 64, 256, 2, 32


def new_model() -> nn.Module:
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, WIDTH)) for _ in range(DEPTH)]
    model = nn.Sequential(*blocks)
    convert_to_float8_training(model, config=Float8LinearConfig(enable_fsdp_float8_all_gather=True))
    for each in (*blocks, model):
        fully_shard(each, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return model


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, x: torch.Tensor) -> torch.Tensor:
    loss = nn.functional.mse_loss(model(x).float(), x.sin())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--backend", default="inductor")
    options = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    model, step = new_model(), onerank.compile(train_step, backend=options.backend, fullgraph=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    torch.manual_seed(dist.get_rank())
    for number in range(1, options.steps + 1):
        loss = step(model, optimizer, torch.randn(ROWS, WIDTH, device=device))
        if dist.get_rank() == 0 and number % 5 == 0:
            print(f"step {number}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
