"""The benchmark's model: a Llama-style decoder under tensor and sequence parallelism, and its training step."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as tp

VOCABULARY, WIDTH, HIDDEN, HEAD, LENGTH, BATCH = 2048, 256, 704, 16, 128, 4


def linears(*sizes: tuple[int, int]) -> list[nn.Linear]:
    return [nn.Linear(*size, bias=False) for size in sizes]


class SelfAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.merge = linears(*[(width, width)] * 4)

    def forward(self, x: torch.Tensor, phases: torch.Tensor) -> torch.Tensor:
        def heads(projection: nn.Linear) -> torch.Tensor:
            return projection(x).view(*x.shape[:2], -1, HEAD).transpose(1, 2)

        def turned(vectors: torch.Tensor) -> torch.Tensor:
            real, imaginary, cos, sin = *vectors.split(HEAD // 2, -1), phases.cos(), phases.sin()
            return torch.cat([real * cos - imaginary * sin, imaginary * cos + real * sin], -1)

        query, key = turned(heads(self.query)), turned(heads(self.key))
        attended = F.scaled_dot_product_attention(query, key, heads(self.value), is_causal=True)
        return self.merge(attended.transpose(1, 2).flatten(2))


class GatedUnit(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate, self.signal, self.merge = linears((width, hidden), (width, hidden), (hidden, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.merge(self.signal(x) * F.silu(self.gate(x)))


class Layer(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        self.attention, self.unit = SelfAttention(width), GatedUnit(width, hidden)

    def forward(self, x: torch.Tensor, phases: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.norms[0](x), phases)
        return x + self.unit(self.norms[1](x))


class Decoder(nn.Module):
    def __init__(self, depth: int, width: int = WIDTH, hidden: int = HIDDEN) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(Layer(width, hidden) for _ in range(depth))
        self.last_norm, self.scores = nn.RMSNorm(width), nn.Linear(width, VOCABULARY, bias=False)
        self.register_buffer("phases", torch.outer(torch.arange(LENGTH), torch.logspace(0, -3.5, HEAD // 2)))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + 0  # a block under torch.compile cannot take a pending collective
        for layer in self.layers:
            x = layer(x, self.phases)
        return self.scores(self.last_norm(x))


def parallelize(model: Decoder, mesh: DeviceMesh) -> nn.Module:
    by_position, whole = Shard(1), Replicate()
    plan = {
        "tokens": tp.RowwiseParallel(input_layouts=whole, output_layouts=by_position),
        "layers.*.norms.*": tp.SequenceParallel(),
        "layers.*.attention": tp.PrepareModuleInput(
            input_layouts=(by_position, None), desired_input_layouts=(whole, None)
        ),
        "layers.*.unit": tp.PrepareModuleInput(input_layouts=by_position, desired_input_layouts=whole),
        **{f"layers.*.attention.{name}": tp.ColwiseParallel() for name in ("query", "key", "value")},
        **{f"layers.*.unit.{name}": tp.ColwiseParallel(use_local_output=False) for name in ("gate", "signal")},
        **{f"layers.*.{name}.merge": tp.RowwiseParallel(output_layouts=by_position) for name in ("attention", "unit")},
        "last_norm": tp.SequenceParallel(),
        "scores": tp.ColwiseParallel(input_layouts=by_position, output_layouts=Shard(-1), use_local_output=False),
    }
    return tp.parallelize_module(model, mesh, plan, src_data_rank=None)


def differentiate(model: nn.Module, text: torch.Tensor) -> torch.Tensor:
    with tp.loss_parallel():
        loss = F.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
        loss.backward()
    return loss.detach()


def update(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, text: torch.Tensor) -> torch.Tensor:
    loss = differentiate(model, text)
    update(model, optimizer)
    return loss
