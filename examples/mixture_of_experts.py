"""A top-2 mixture-of-experts transformer, expert parallel by data parallel, from one program.

    torchrun --nproc-per-node 4 examples/mixture_of_experts.py

Rank 0 then trains the same model on its own, with a dense loop over the experts, and compares the losses.
"""

import argparse
import copy
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import onerank

BYTES, WIDTH, HEADS, HIDDEN, EXPERTS, TOP, LENGTH, BATCH = 256, 64, 4, 128, 8, 2, 32, 4


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, HIDDEN) / WIDTH**0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, HIDDEN, WIDTH) / HIDDEN**0.5)

    def forward(self, tokens: torch.Tensor, choice: torch.Tensor) -> torch.Tensor:
        """Each token through the expert that it chose."""
        if isinstance(self.up, DTensor):
            return self.exchange(tokens, choice, self.up.device_mesh["ep"])
        outputs = (F.silu(tokens @ up) @ down for up, down in zip(self.up, self.down))
        return sum(output * (choice == number)[:, None] for number, output in enumerate(outputs))

    def exchange(self, tokens: torch.Tensor, choice: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
        """Send each token to the rank that holds its expert, and bring the result back."""
        up, down = (each.to_local(grad_placements=[Partial(), Shard(0)]) for each in (self.up, self.down))
        by_expert = choice.argsort(stable=True)
        sent = F.one_hot(choice, EXPERTS).sum(0)
        received = all_to_all_single(sent, None, None, mesh).view(mesh.size(), -1)  # from each rank, for each expert
        outgoing, incoming = sent.view(mesh.size(), -1).sum(1).tolist(), received.sum(1).tolist()
        grouped = all_to_all_single(choice[by_expert], incoming, outgoing, mesh).argsort(stable=True)
        arrivals = all_to_all_single(tokens[by_expert], incoming, outgoing, mesh)

        ends = received.sum(0).cumsum(0).int()
        done = F.grouped_mm(F.silu(F.grouped_mm(arrivals[grouped], up, offs=ends)), down, offs=ends)
        return all_to_all_single(done[grouped.argsort()], outgoing, incoming, mesh)[by_expert.argsort()]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attend, self.project = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.router, self.experts = nn.Linear(WIDTH, EXPERTS, bias=False), Experts()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.attend(F.rms_norm(x, [WIDTH])).unflatten(-1, (HEADS, 3, -1)).transpose(1, 2).unbind(3)
        x = x + self.project(
            F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        )
        tokens = F.rms_norm(x, [WIDTH]).flatten(0, 1)
        scores, choice = self.router(tokens).topk(TOP)
        outputs = self.experts(tokens.repeat_interleave(TOP, 0), choice.flatten()).unflatten(0, (-1, TOP))
        return x + (outputs * scores.softmax(-1)[..., None]).sum(1).view_as(x)


def new_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(BYTES, WIDTH), Block(), Block(), nn.RMSNorm(WIDTH), nn.Linear(WIDTH, BYTES))


def shard_experts(model: nn.Module) -> nn.Module:
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "ep"))
    for experts in (each for each in model.modules() if isinstance(each, Experts)):
        for name, weight in list(experts.named_parameters()):
            setattr(experts, name, nn.Parameter(distribute_tensor(weight, mesh, [Replicate(), Shard(0)])))
    return model


def loss_of(model: nn.Module, text: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, text: torch.Tensor) -> torch.Tensor:
    loss = loss_of(model, text) / dist.get_world_size()
    loss.backward()
    for parameter in model.parameters():
        if isinstance(parameter, DTensor):
            parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
        else:
            dist.all_reduce(parameter.grad)
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(loss := loss.detach())
    return loss


def new_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-6)


def batches_of_text(steps: int) -> torch.Tensor:
    """By step, rank, row and position."""
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    shape = (steps, dist.get_world_size(), BATCH, 1)
    return text[torch.randint(len(text) - LENGTH, shape, generator=torch.Generator()) + torch.arange(LENGTH + 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--backend", default="inductor")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    dense, batches = new_model(), batches_of_text(options.steps)
    model, step = shard_experts(copy.deepcopy(dense)), onerank.compile(train_step, backend=options.backend)
    optimizer = new_optimizer(model)
    losses = [step(model, optimizer, batch[dist.get_rank()]).item() for batch in batches]

    dist.all_reduce(compiled := torch.tensor(step.stats.compiled))
    if dist.get_rank() == 0:
        optimizer, differences = new_optimizer(dense), []
        for number, (batch, ours) in enumerate(zip(batches, losses), 1):
            (loss := loss_of(dense, batch.flatten(0, 1))).backward()
            optimizer.step()
            optimizer.zero_grad()
            differences.append(abs(ours - loss.item()))
            print(f"step {number}: loss {ours:.4f}, dense loop {loss.item():.4f}")
        print(f"Programs compiled: {compiled.item()}")
        print(f"Largest difference from the dense loop: {max(differences):.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
