"""Draws a model, a way to train it and a memory budget: `python tests/drawn_budgets.py FIRST COUNT [BACKEND [RANKS]]`.

Results must be eager's, or with dropout those of the step without a budget. The measured peak must meet the budget.
"""

import dataclasses
import os
import random
import re
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from cluster import run_on
from support import assert_same, from_all_ranks, line, own_data, peak_bytes
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint
from wrappers import Rounded

import onerank
from onerank.artifact.format import from_bytes

WIDTH, LENGTH = 32, 64


def attention(self, h):
    query, key, value = (each.unflatten(-1, (2, -1)).transpose(1, 2) for each in self.wide(h).chunk(3, -1))
    return h + F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2).tanh()


def in_place(self, h):
    (wide := self.wide(h)).mul_(0.5)[..., :WIDTH].add_(h)
    return h + wide.sigmoid_().unflatten(-1, (3, -1)).mean(-2)


LAYERS = {
    "gelu": lambda self, h: h + self.down(F.gelu(self.up(h))),
    "relu": lambda self, h: h + self.down((self.up(h) * 1).relu_()),
    "gated": lambda self, h: h + self.down(F.silu(self.up(h)) * self.up(h.sin())),
    "dropout": lambda self, h: h + F.dropout(self.down(F.dropout(self.up(h).tanh(), 0.3)), 0.1),
    "noise": lambda self, h: h * (1 + torch.randn_like(h) / 9).sin(),
    "layer norm": lambda self, h: F.layer_norm(h, (WIDTH,)).sin(),
    "checkpoint": lambda self, h: h + checkpoint(lambda x: self.down(self.up(x).sin()), h, use_reentrant=False),
    "maximum": lambda self, h: h + (h.sin() * 2).amax(-1, keepdim=True).tanh(),
    "top": lambda self, h: h * h.cos().topk(3).values.sum(-1, keepdim=True).tanh(),
    "attention": attention,
    "scores": lambda self, h: (h + (h @ h.mT / WIDTH).softmax(-1) @ h) / 2,
    "in place": in_place,
    "batch norm": lambda self, h: self.stats(h.flatten(0, 1)).view_as(h).tanh(),
    "convolution": lambda self, h: h + self.conv(h.mT).tanh().mT,
    "quantized": lambda self, h: h + (h.tanh() @ self.frozen).sin(),
    "running mean": lambda self, h: (h * self.mean.clone()).sin() + self.mean.lerp_(h.detach().mean((0, 1)), 0.5),
}
OWN_MODULES = {
    "wide": ({"attention", "in place"}, lambda: nn.Linear(WIDTH, 3 * WIDTH)),
    "up": ({"gelu", "relu", "gated", "dropout", "checkpoint"}, lambda: nn.Linear(WIDTH, 4 * WIDTH)),
    "down": ({"gelu", "relu", "gated", "dropout", "checkpoint"}, lambda: nn.Linear(4 * WIDTH, WIDTH)),
    "stats": ({"batch norm"}, lambda: nn.BatchNorm1d(WIDTH)),
    "conv": ({"convolution"}, lambda: nn.Conv1d(WIDTH, WIDTH, 3, padding=1)),
}


class Block(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers, self.frozen, self.mean = layers, Rounded.of(torch.randn(WIDTH, WIDTH) / 8), torch.ones(WIDTH)
        self.gain = nn.Parameter(torch.ones(WIDTH))
        for name, (users, make) in OWN_MODULES.items():
            if not users.isdisjoint(layers):
                self.add_module(name, make())

    def forward(self, h):
        for name in self.layers:
            h = LAYERS[name](self, h)
        return h * self.gain


class Unnumbered(nn.Sequential):
    """Its blocks are no modules to the trace."""

    def forward(self, h):
        for each in self:
            h = each.forward(h)
        return h


@dataclasses.dataclass(frozen=True)
class Job:
    layers: tuple[str, ...]
    depth: int
    wrapper: str
    compiled: str
    rows: tuple[int, ...]  # of each call
    share: float  # of the way from the least budget to the one that needs no recomputation

    @classmethod
    def drawn(cls, seed, ranks):
        draw = random.Random(seed)
        wrapper = draw.choice(["fsdp", "fsdp", "ddp", "tp"] if ranks > 1 else ["none", "none", "unnumbered"])
        compiled = draw.choice(["step", "step", "accumulating step", "module" if wrapper != "ddp" else "step"])
        rows = draw.choice([(7, 7, 7), (7, 7, 7), (5, 7, 6)])
        layers = tuple(draw.choices(list(LAYERS), k=draw.randint(1, 3)))
        return cls(layers, draw.choice([2, 3, 5]), wrapper, compiled, rows, draw.choice([0, 0.2, 0.5, 0.8]))

    def model(self):
        model = (Unnumbered if self.wrapper == "unnumbered" else nn.Sequential)(
            *(Block(self.layers) for _ in range(self.depth))
        )
        for each in (*model, model) if self.wrapper == "fsdp" else ():
            fully_shard(each, mesh=line())
        for each in model if self.wrapper == "tp" and hasattr(model[0], "up") else ():
            parallelize_module(each, line(), {"up": ColwiseParallel(), "down": RowwiseParallel()})
        return nn.parallel.DistributedDataParallel(model) if self.wrapper == "ddp" else model

    def run(self, compile, rows):
        """Returns its results, and a function for one more call."""
        torch.manual_seed(0)
        model = self.model()
        optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
        forward = compile(lambda x: model(x).square().mean()) if self.compiled == "module" else None

        def step(x):
            for part in x.chunk(2, 1) if self.compiled == "accumulating step" else [x]:
                (loss := forward(part) if forward else model(part).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        step, data = step if forward else compile(step), own_data if self.wrapper in ("fsdp", "ddp") else torch.randn
        batches = [data(each, LENGTH, WIDTH) for each in rows]
        results = [step(each) for each in batches], {name: each.clone() for name, each in model.state_dict().items()}
        return results, lambda: step(max(batches, key=len))


def programs_in(folder):
    return [from_bytes(each.read_bytes(), "").program for each in Path(folder).glob("*.onerank")]


def check(seed, backend="eager"):
    """Returns how many ops were repeated, and the measured peak as a share of the budget."""
    job, root = Job.drawn(seed, dist.get_world_size() if dist.is_initialized() else 1), os.environ["ONERANK_CACHE_DIR"]
    options = {"backend": backend, "fullgraph": True, "dynamic": len(set(job.rows)) > 1}

    def with_budget(budget, name, rows=job.rows):
        return job.run(
            lambda fn: onerank.compile(fn, memory_budget=budget, cache_dir=f"{root}/{name}", **options), rows
        )

    plain = with_budget(None, "plain")[0]
    try:
        least = with_budget(2, "least", [max(job.rows)])
    except onerank.Error as error:
        least = int(re.search(r"can meet is .*?(\d+) bytes", str(error))[1])
    totals = [each.memory.total for each in programs_in(f"{root}/plain")]
    most = max(max(from_all_ranks(totals) if dist.is_initialized() else [totals], key=len))
    budget = int(least + job.share * max(most - least, 0))
    got, call = with_budget(budget, "budget")
    assert_same(got, plain, 1e-4)
    if not {"dropout", "noise"} & {*job.layers}:
        assert_same(got, job.run(lambda fn: fn, job.rows)[0], 1e-4)
    memories = [each.memory for each in programs_in(f"{root}/budget")]
    used = (peak_bytes(call) + max(each.inputs for each in memories)) / budget
    assert used <= 1, f"{job} takes {used:.3f} of its budget"
    return max(each.recomputed for each in memories), round(used, 3)


def main(first, count, backend="eager", ranks=1):
    failed = 0
    for seed in range(int(first), int(first) + int(count)):
        with tempfile.TemporaryDirectory() as os.environ["ONERANK_CACHE_DIR"]:
            try:
                found = (
                    run_on(int(ranks), check, seed=seed, backend=backend) if int(ranks) > 1 else check(seed, backend)
                )
                print(f"seed {seed}: {found}", flush=True)
            except BaseException as error:
                failed += 1
                print(f"seed {seed} FAILS, with {Job.drawn(seed, int(ranks))}: {str(error)[-2000:]}", flush=True)
    print(f"{count} budgets, of which {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    import drawn_budgets  # under the name by which the ranks find it

    sys.exit(drawn_budgets.main(*sys.argv[1:]))
