"""Jobs under FSDP2 whose time goes to arithmetic, and whose memory goes to activations, as on a cluster."""

import argparse
import functools
import itertools
from collections.abc import Callable
from typing import Any

import decoder
import torch
import torch.distributed as dist
import torch.nn.functional as F
from measuring import Figures, alternating, run, seconds
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import onerank
from onerank import settings
from onerank.artifact.cache import Cache
from onerank.program.program import BUDGET

WAYS = ("eager", "blocks", "onerank_blocks", "onerank")
BY_BLOCK: dict[str, Any] = {"blocks": torch.compile, "checkpoints": torch.compile, "onerank_blocks": onerank.compile}
BUDGETS = 400, 350, 310  # MiB


class HeadAndLoss(nn.Module):
    def __init__(self, scores: nn.Linear) -> None:
        super().__init__()
        self.scores = scores

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.scores(x).flatten(0, 1), labels.flatten())


class Model(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.body = decoder.Decoder(depth, width=384, hidden=1024)
        self.loss, self.body.scores = HeadAndLoss(self.body.scores), nn.Identity()

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        return self.loss(self.body(text[:, :-1]), text[:, 1:])


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, text: torch.Tensor) -> None:
    model(text).backward()
    decoder.update(model, optimizer)


def prepared(way: str, rows: int = 4, vocabulary: int = 16384, budget: int | None = None) -> Callable[[], Any]:
    decoder.VOCABULARY, decoder.HEAD, decoder.LENGTH = vocabulary, 64, 512
    model, mesh = Model(6), init_device_mesh("cpu", (dist.get_world_size(),))
    if way == "checkpoints":
        model.body.layers = nn.ModuleList(map(checkpoint_wrapper, model.body.layers))
    for module in (*model.body.layers, model.loss):
        if compile := BY_BLOCK.get(way):
            module.forward = compile(module.forward)
        fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer, text = torch.optim.AdamW(model.parameters(), fused=True), torch.randint(vocabulary, (rows, 513))
    step = onerank.compile(train_step, fullgraph=True, memory_budget=budget) if way == "onerank" else train_step
    return functools.partial(step, model, optimizer, text)


def allocated_mb(step: Callable[[], Any]) -> float:
    """The most tensor memory that a call holds at once, beyond what was there before it."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = (each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]")
    changes = (each.nbytes() for each in sorted(events, key=lambda each: each.start_ns()))
    return max(itertools.accumulate(changes)) / 2**20


def first_step(options: argparse.Namespace) -> Figures:
    return {"first_s": seconds(prepared(options.way))}


def steps(options: argparse.Namespace) -> Figures:
    ways, cache = {way: prepared(way) for way in WAYS}, Cache(settings.cache_dir())
    figures = alternating(ways, 5) | {f"{way}_mb": allocated_mb(step) for way, step in ways.items()}
    (program,) = cache.programs(cache.newest("train_step")[:1], []).values()
    return figures | {"estimate_mb": program.memory.peak / 2**20}


def budgets(options: argparse.Namespace) -> dict[str, Any]:
    """Each way's memory is with its inputs."""
    ways, cache = {way: prepared(way) for way in ("blocks", "checkpoints", "onerank")}, Cache(settings.cache_dir())
    ways |= {f"{each}MiB": prepared("onerank", budget=each * 2**20) for each in BUDGETS}
    times = alternating(ways, 5)
    programs = cache.programs(cache.newest("train_step"), []).values()
    memories = {f"{int(e.facts[BUDGET]) >> 20}MiB" if BUDGET in e.facts else "onerank": e.memory for e in programs}
    inputs = memories["onerank"].inputs / 2**20
    found = {way: {"step_s": times[f"{way}_s"], "mb": inputs + allocated_mb(step)} for way, step in ways.items()}
    return found | {way: found[way] | {"estimate_mb": each.total / 2**20} for way, each in memories.items()}


def light_steps(options: argparse.Namespace) -> Figures:
    """For `slow_link.py`."""
    return alternating({way: prepared(way, rows=2, vocabulary=256) for way in ("eager", "onerank")}, 5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--way", choices=WAYS, default="onerank")
    run(parser, first_step, steps, budgets, light_steps)
