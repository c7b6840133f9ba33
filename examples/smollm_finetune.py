"""Fine-tunes the pretrained SmolLM2 with FSDP2 on Python's help topics, compiled and then in eager.

torchrun --nproc-per-node 2 examples/smollm_finetune.py
"""

import argparse
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import onerank

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 64


def train_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> torch.Tensor:
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def finetune(
    step: Callable[..., torch.Tensor], mesh: DeviceMesh, batches: torch.Tensor, layers: int | None
) -> list[float]:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    model.model.layers = model.model.layers[:layers]
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    losses = []
    for batch in batches:
        losses.append(step(model, optimizer, batch).item())
        schedule.step()
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--layers", type=int, help="keep only the first layers")
    parser.add_argument("--backend", default="inductor")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    count = options.steps * mesh.size() * LENGTH
    text = " ".join(" ".join(topics.values()).split())[: 8 * count]
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt")["input_ids"][0, :count]
    batches = tokens.view(options.steps, mesh.size(), 1, LENGTH)[:, dist.get_rank()]

    step = onerank.compile(train_step, backend=options.backend)
    losses, eager_losses = (finetune(each, mesh, batches, options.layers) for each in (step, train_step))

    dist.all_reduce(compiled := torch.tensor(step.stats.compiled))
    if dist.get_rank() == 0:
        for number, (ours, eager) in enumerate(zip(losses, eager_losses), 1):
            print(f"step {number}: loss {ours:.4f}, in eager {eager:.4f}")
        print(f"Programs compiled: {compiled.item()}")
        print(f"Largest difference from eager: {max(abs(a - b) for a, b in zip(losses, eager_losses)):.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
