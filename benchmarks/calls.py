"""The host's time for a compiled call, on tensors too small for arithmetic to count. Prints one line of JSON.

Both compilers replay PyTorch's own kernels, so the difference between them is that of their checks and wrappers.
"""

import dataclasses
import functools
import json
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import nn

import onerank

Compile = Callable[[Any], Any]
Round = Callable[[], Any]
WAYS: dict[str, Compile] = {
    "eager": lambda each: each,
    "torch": functools.partial(torch.compile, backend="aot_eager"),
    "onerank": functools.partial(onerank.compile, backend="eager", fullgraph=True),
}
TURNS, TURN_SECONDS = 15, 0.02


@dataclasses.dataclass
class Gate:
    weight: torch.Tensor


class Residual(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.LayerNorm(8), nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))

    def forward(self, x: torch.Tensor, gate: Gate | None = None) -> torch.Tensor:
        y = x + super().forward(x)
        return y * gate.weight if gate else y


def each_compiled(blocks: Sequence[Any], compile: Compile) -> Sequence[Any]:
    for block in blocks:
        block.forward = compile(block.forward)
    return blocks


def both_passes(blocks: Sequence[Any], extras: Callable[[], Sequence[Any]] = tuple) -> Round:
    x = torch.ones(1, 16, 8, requires_grad=True)

    def run() -> None:
        more = extras()
        functools.reduce(lambda hidden, block: block(hidden, *more), blocks, x).sum().backward()

    return run


def linear_forward(compile: Compile) -> Round:
    return torch.no_grad()(functools.partial(compile(nn.Linear(8, 8)), torch.ones(1, 16, 8)))


def decorated_blocks(compile: Compile) -> Round:
    class Decorated(Residual):
        @compile
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return super().forward(x)

    return both_passes([Decorated() for _ in range(16)])


def llama(layers: int) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=layers, num_attention_heads=2
    )
    return transformers.LlamaForCausalLM(config)


def llama_training(layers: int, is_by_block: bool, compile: Compile) -> Round:
    model, text = llama(layers), torch.randint(64, (2, 8))
    each_compiled(model.model.layers if is_by_block else [model], compile)
    return lambda: model(input_ids=text.clone(), labels=text.clone(), use_cache=False).loss.backward()


def llama_generation(compile: Compile) -> Round:
    (model,) = each_compiled([llama(4).eval()], compile)
    lengths = {"min_new_tokens": 16, "max_new_tokens": 16}
    return functools.partial(model.generate, torch.randint(64, (1, 4)), do_sample=False, pad_token_id=0, **lengths)


ROWS: dict[str, Callable[[Compile], Round]] = {
    "a linear layer, forward": linear_forward,
    "a linear layer": lambda compile: both_passes([compile(nn.Linear(8, 8))]),
    "a module of 16 blocks": lambda compile: both_passes([compile(nn.Sequential(*(Residual() for _ in range(16))))]),
    "each of 16 blocks": lambda compile: both_passes(each_compiled([Residual() for _ in range(16)], compile)),
    "16 blocks with a decorated forward": decorated_blocks,
    "16 blocks with a new dataclass": lambda compile: both_passes(
        each_compiled([Residual() for _ in range(16)], compile), lambda: [Gate(torch.ones(8))]
    ),
    "a Llama of 4 layers": functools.partial(llama_training, 4, False),
    "each layer of a Llama of 80": functools.partial(llama_training, 80, True),
    "generate, 16 tokens": llama_generation,
}


def processor_seconds(run: Round, repeats: int) -> float:
    started = time.process_time()
    for _ in range(repeats):
        run()
    return (time.process_time() - started) / repeats


def microseconds(row: Callable[[Compile], Round]) -> dict[str, float]:
    """The least of each way's turns."""
    torch.compiler.reset()
    runs = {way: row(compile) for way, compile in WAYS.items()}
    for run in runs.values():
        processor_seconds(run, 10)
    repeats = max(1, round(TURN_SECONDS / processor_seconds(runs["torch"], 3)))
    turns = [[processor_seconds(run, repeats) for run in runs.values()] for _ in range(TURNS)]
    return {f"{way}_us": 1e6 * min(column) for way, column in zip(runs, zip(*turns))}


if __name__ == "__main__":
    logging.getLogger("onerank").setLevel(logging.ERROR)
    print(json.dumps({name: microseconds(row) for name, row in ROWS.items()}))
