"""A training step's costs on a simulated H100, as JSON: `tests/cuda/run PYTHON benchmarks/simulated.py WAY LAYOUT`.

This is rank 0 of 64. It trains a decoder of an 8B Llama's widths on 8,192 tokens, under FSDP2 in bfloat16, with
clipping and fused AdamW. The layout `float8` has torchao's tensorwise float8 in its layers, with float8 all-gather.
docs/gpus.md says what the simulation leaves out.
"""

import argparse
import contextlib
import json
import math
from collections.abc import Callable
from typing import Any

import decoder
import torch
import torch.nn.functional as F
from stand_in import timeline
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import loss_parallel

import onerank
from onerank import settings
from onerank.artifact.cache import Cache
from onerank.program.program import BUDGET

WIDTH, HIDDEN = 4096, 14336
LAYOUTS = {
    "fsdp": {"shard": 64},
    "hsdp": {"replicate": 8, "shard": 8},
    "fsdp-tp": {"shard": 8, "tp": 8},
    "float8": {"shard": 64},
}
BY_BLOCK: dict[str, Callable[[Any], Any]] = {"blocks": torch.compile, "onerank_blocks": onerank.compile}


def cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def sharded_model(
    layers: int, is_tied: bool, sizes: dict[str, int], compile_block: Callable[[Any], Any], is_float8: bool
) -> nn.Module:
    """In the parts that torchtitan chooses."""
    nccl: Any = dict.fromkeys(sizes, "nccl")
    mesh = init_device_mesh("cuda", (*sizes.values(),), mesh_dim_names=(*sizes,), backend_override=nccl)
    with torch.device("meta"):
        model = decoder.Decoder(layers, WIDTH, HIDDEN)
    if is_float8:
        from torchao import float8

        float8.convert_to_float8_training(
            model.layers, config=float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True)
        )
    if "tp" in sizes:
        decoder.parallelize(model, mesh["tp"])
    if is_tied:
        model.scores.weight = model.tokens.weight
    for at, layer in enumerate(model.layers):
        model.layers[at] = compile_block(layer)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    options = {"mesh": mesh["shard"] if "tp" in sizes else mesh, "mp_policy": policy}
    for part in model.layers if is_tied else (model.tokens, *model.layers):
        fully_shard(part, **options)
    if not is_tied:
        fully_shard([model.last_norm, model.scores], reshard_after_forward=False, **options)
    return fully_shard(model, **options).to_empty(device="cuda")


def prepare(way: str, layout: str, layers: int, is_tied: bool, budget: str | None) -> Callable[[], Any]:
    decoder.VOCABULARY, decoder.HEAD, decoder.LENGTH = 128_256, 128, 8192
    compile_block = BY_BLOCK.get(way, lambda block: block)
    model = sharded_model(layers, is_tied, LAYOUTS[layout], compile_block, layout == "float8")
    optimizer, loss_of = torch.optim.AdamW(model.parameters(), fused=True), compile_block(cross_entropy)

    def train(model: nn.Module, optimizer: torch.optim.Optimizer, tokens: torch.Tensor, targets: torch.Tensor) -> Any:
        with loss_parallel() if "tp" in LAYOUTS[layout] else contextlib.nullcontext():
            loss = loss_of(model(tokens), targets)
            loss.backward()
        decoder.update(model, optimizer)
        return loss.detach()

    step = onerank.compile(train, fullgraph=True, memory_budget=budget) if way == "onerank" else train
    tokens, targets = (torch.zeros(1, decoder.LENGTH, dtype=torch.long, device="cuda") for _ in range(2))
    return lambda: step(model, optimizer, tokens, targets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("way", choices=["eager", *BY_BLOCK, "onerank"])
    parser.add_argument("layout", choices=LAYOUTS)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tied", action="store_true", help="the head shares the embedding's weight")
    parser.add_argument("--budget", help="the whole step's `memory_budget`")
    options = parser.parse_args()
    with timeline.first_of(math.prod(LAYOUTS[options.layout].values())):
        step = prepare(options.way, options.layout, options.layers, options.tied, options.budget)
        figures = vars(timeline.simulate(step))
    if options.way == "onerank":
        cache = Cache(settings.cache_dir())
        (program,) = cache.programs(cache.newest("train")[:1], []).values()
        figures |= {"estimate_bytes": program.memory.total, "budget_bytes": int(program.facts.get(BUDGET, 0))}
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
