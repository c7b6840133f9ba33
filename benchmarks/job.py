"""The job whose time goes to dispatch, and some single features. `run.py` starts each under torchrun."""

import argparse
import functools
import os
import random
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import decoder
import torch
import torch.distributed as dist
import torch.nn.functional as F
from measuring import Figures, alternating, median_seconds, over_ranks, run
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import onerank


def resident_mb(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def with_torch_precompile(model: torch.nn.Module, text: torch.Tensor) -> Callable[..., torch.Tensor]:
    """PyTorch's own compile-on-one-rank. It takes forward and backward; the update stays eager."""
    torch.compiler.config.compile_on_one_rank = True
    peer, folder = torch.compiler.precompile, Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])
    paths = {"artifact_path": folder / "step.py", "cache_path": folder / "step.cache"}
    if not over_ranks(paths["artifact_path"].exists(), dist.ReduceOp.MIN):
        if dist.get_rank() == 0:
            with peer.capture(decoder.differentiate, tracer=peer.MakeFxTracer(), **paths) as captured:
                captured(model, text)
        else:
            decoder.differentiate(model, text)  # the capture really runs, so its collectives need partners
        model.zero_grad()
        dist.barrier()
    loaded = peer.load(**paths)

    def step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, text: torch.Tensor) -> torch.Tensor:
        loss = loaded(model, text)
        decoder.update(model, optimizer)
        return loss

    return step


def prepared(way: str, model: Any, text: torch.Tensor) -> Callable[..., torch.Tensor]:
    if way == "onerank":
        return onerank.compile(decoder.train_step, fullgraph=True)
    if way == "precompile":
        return with_torch_precompile(model, text)
    for module in {"eager": [], "model": [model], "blocks": model.layers}[way]:
        module.compile()
    return decoder.train_step


def training(options: argparse.Namespace) -> Figures:
    """Tensor parallel over 4 ranks, and replicated over any more."""
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 4, 4), mesh_dim_names=("dp", "tp"))
    model = decoder.parallelize(decoder.Decoder(options.layers), mesh["tp"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    batches = iter(torch.randint(decoder.VOCABULARY, (options.steps + 2, decoder.BATCH, decoder.LENGTH + 1)))
    dist.barrier()
    started, spent = time.perf_counter(), sum(os.times()[:4])
    step = prepared(options.way, model, first := next(batches))
    step(model, optimizer, first)
    dist.barrier()
    figures = {"first_s": time.perf_counter() - started}
    figures["first_cpu_s"] = over_ranks(sum(os.times()[:4]) - spent, dist.ReduceOp.SUM)
    spent = sum(os.times()[:4])
    figures["step_s"] = median_seconds(lambda: step(model, optimizer, next(batches)), options.steps)
    figures["step_cpu_s"] = over_ranks(sum(os.times()[:4]) - spent, dist.ReduceOp.SUM) / options.steps
    return figures | {"loss": step(model, optimizer, next(batches)).to_local().item()}


class DrawingDecoder(decoder.Decoder):
    def forward(self, *args: Any) -> torch.Tensor:
        random.random()
        return super().forward(*args)


def drawing_step(*args: Any) -> torch.Tensor:
    random.random()
    return decoder.train_step(*args)


def parts(options: argparse.Namespace) -> Figures:
    """The same job in parts, for a draw in its step or in its model, against a plain step with each block compiled."""
    mesh, text = init_device_mesh("cpu", (4,)), torch.randint(decoder.VOCABULARY, (decoder.BATCH, decoder.LENGTH + 1))
    ways = {}
    for name, kind, step in (
        ("blocks", decoder.Decoder, decoder.train_step),
        ("step", decoder.Decoder, onerank.compile(drawing_step)),
        ("model", DrawingDecoder, onerank.compile(decoder.train_step)),
    ):
        model = decoder.parallelize(kind(options.layers), mesh)
        for block in model.layers if name == "blocks" else ():
            block.forward = onerank.compile(block.forward)
        ways[name] = functools.partial(step, model, torch.optim.AdamW(model.parameters(), lr=1e-3), text)
    return alternating(ways, options.steps)


def fsdp_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, text: torch.Tensor) -> None:
    F.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten()).backward()
    decoder.update(model, optimizer)


def memory(options: argparse.Namespace) -> Figures:
    """The most that a rank holds during a step, beyond what it held before the model was built."""
    mesh, before = init_device_mesh("cpu", (4,)), resident_mb("RssAnon")
    if options.fsdp:
        model, step, rows = decoder.Decoder(8, width=512, hidden=1408), fsdp_step, 1
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh)
    else:
        model, step, rows = decoder.parallelize(decoder.Decoder(4), mesh), decoder.train_step, decoder.BATCH
    optimizer, text = (
        torch.optim.AdamW(model.parameters()),
        torch.randint(decoder.VOCABULARY, (rows, decoder.LENGTH + 1)),
    )
    step = onerank.compile(step) if options.way == "onerank" else step
    for _ in range(3):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        step(model, optimizer, text)
    peak = resident_mb("VmHWM") - resident_mb("RssFile") - resident_mb("RssShmem")
    return {"peak_mb": over_ranks(peak - before, dist.ReduceOp.MAX)}


def signature(options: argparse.Namespace) -> Figures:
    """A step that does almost nothing, given 300 DTensor parameters and their optimizer state."""
    model = decoder.parallelize(decoder.Decoder(33, width=16, hidden=16), init_device_mesh("cpu", (1,)))
    optimizer, text = torch.optim.AdamW(model.parameters()), torch.randint(9, (1, decoder.LENGTH + 1))
    decoder.train_step(model, optimizer, text)
    step = onerank.compile(lambda model, optimizer, text: text[0], backend="eager")
    return {"check_ms": 1000 * median_seconds(lambda: step(model, optimizer, text), 500)}


def dropout(options: argparse.Namespace) -> Figures:
    shard = torch.randn(2048, 2048)
    x = DTensor.from_local(shard, init_device_mesh("cpu", (dist.get_world_size(),)), [Shard(0)])
    step = onerank.compile(functools.partial(F.dropout, p=0.1))
    return {
        "onerank_s": median_seconds(lambda: step(x), 30),
        "eager_s": median_seconds(lambda: F.dropout(shard, 0.1), 30),
    }


def experts(options: argparse.Namespace) -> Figures:
    sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
    import mixture_of_experts as example

    figures, text = {}, example.batches_of_text(1)[0, dist.get_rank()]
    for name, step in (("onerank_s", onerank.compile(example.train_step)), ("eager_s", example.train_step)):
        model = example.shard_experts(example.new_model())
        figures[name] = median_seconds(functools.partial(step, model, example.new_optimizer(model), text), 20)
    return figures


def attention(options: argparse.Namespace) -> Figures:
    """FlexAttention with grouped queries, over 4,096 tokens of packed documents."""
    document = torch.arange(16).repeat_interleave(torch.tensor([64, 448] * 8))
    mask = create_block_mask(lambda b, h, q, k: (q >= k) & (document[q] == document[k]), 1, None, 4096, 4096, "cpu")
    query, key, value = (torch.randn(1, heads, 4096, 64) for heads in (8, 2, 2))

    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: BlockMask) -> Any:
        return flex_attention(query, key, value, block_mask=mask, enable_gqa=True)

    ways = {"onerank": onerank.compile(attend), "torch": torch.compile(attend)}
    return alternating({name: functools.partial(way, query, key, value, mask) for name, way in ways.items()}, 40)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--way", choices=["eager", "model", "blocks", "precompile", "onerank"], default="onerank")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--fsdp", action="store_true")
    run(parser, training, parts, memory, signature, dropout, experts, attention)
