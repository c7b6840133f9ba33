"""The demo's job: a byte-level transformer under tensor parallelism, trained compiled and then in eager."""

import sys
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module

import onerank
from onerank.cli.tables import table

BYTES, WIDTH, HEAD, LAYERS, LENGTH, BATCH = 256, 64, 16, 2, 48, 8


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attend, self.project = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.expand, self.contract = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.attend(F.rms_norm(x, [WIDTH])).unflatten(-1, (-1, 3, HEAD)).transpose(1, 2).unbind(3)
        x = x + self.project(
            F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        )
        return x + self.contract(F.gelu(self.expand(F.rms_norm(x, [WIDTH]))))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.token, self.position = nn.Embedding(BYTES, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Layer() for _ in range(LAYERS)))
        self.head = nn.Linear(WIDTH, BYTES)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.token(tokens) + self.position(torch.arange(tokens.size(1)))
        return self.head(F.rms_norm(self.blocks(x), [WIDTH]))


def sharded_transformer(mesh: DeviceMesh) -> nn.Module:
    torch.manual_seed(0)
    plan = {
        "token": RowwiseParallel(input_layouts=Replicate()),
        "position": RowwiseParallel(input_layouts=Replicate()),
        "blocks.*.attend": ColwiseParallel(),
        "blocks.*.project": RowwiseParallel(),
        "blocks.*.expand": ColwiseParallel(),
        "blocks.*.contract": RowwiseParallel(),
        "head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
    }
    return parallelize_module(Transformer(), mesh, plan)


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, text: torch.Tensor) -> torch.Tensor:
    with loss_parallel():
        loss: Any = F.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
        loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach().to_local()


def train(
    step: Callable[..., torch.Tensor], mesh: DeviceMesh, batches: torch.Tensor
) -> tuple[list[float], list[float]]:
    """Each step's loss and duration."""
    model = sharded_transformer(mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    losses, seconds = [], []
    dist.barrier()
    for batch in batches:
        started = time.perf_counter()
        losses.append(step(model, optimizer, batch).item())
        seconds.append(time.perf_counter() - started)
        schedule.step()
    return losses, seconds


def main(backend: Any, steps: int) -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    starts = torch.randint(len(text) - LENGTH, (steps, BATCH, 1), generator=torch.Generator().manual_seed(0))
    batches = text[starts + torch.arange(LENGTH + 1)]

    step = onerank.compile(train_step, backend=backend)
    losses, seconds = train(step, mesh, batches)
    eager_losses, eager_seconds = train(train_step, mesh, batches)

    rows: list[Any] = [None] * dist.get_world_size()
    source = "compiled it" if step.stats.compiled else "loaded it"
    dist.all_gather_object(rows, (dist.get_rank(), source, f"{seconds[0]:.1f} s"))
    if dist.get_rank() == 0:
        shown = sorted({*range(0, steps, max(1, steps // 8)), steps - 1})
        curve = [(n + 1, f"{losses[n]:.3f}", f"{eager_losses[n]:.3f}", "#" * round(losses[n] * 8)) for n in shown]
        typical = [1000 * sorted(each)[steps // 2 - 1] for each in (seconds, eager_seconds)]
        print("", table([("rank", "program", "time to first step"), *rows]), sep="\n")
        print("", table([("step", "loss", "in eager", ""), *curve]), "", sep="\n")
        print(f"Largest difference from eager: {max(abs(a - b) for a, b in zip(losses, eager_losses)):.1e}")
        print(f"A step takes {typical[0]:.0f} ms compiled, and {typical[1]:.0f} ms in eager.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
