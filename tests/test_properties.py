"""Seeded property tests. `ONERANK_TEST_SCALE=50` draws fifty times as many."""

import argparse
import collections
import os
import random

import drawn
import pytest
import torch
from support import assert_same, replayed
from torch import nn

SCALE = int(os.environ.get("ONERANK_TEST_SCALE", "1"))


@pytest.mark.parametrize("batch", range(SCALE))
def test_drawn_programs_match_eager_on_inductor(batch):
    assert not [drawn.source(seed) for seed in drawn.wrong_seeds(range(40 * batch, 40 * batch + 40))]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.activation, self.scale = nn.Linear(3, 3), nn.LeakyReLU(), 1.0
        self.options = argparse.Namespace(shifts=[1], stages=collections.OrderedDict(a=torch.sin, b=torch.tanh))
        self.register_buffer("offset", torch.zeros(3))

    def forward(self, x):
        x = self.activation(self.linear(x)) * self.scale + self.offset + sum(self.options.shifts)
        for stage in self.options.stages.values():
            x = stage(x)
        return x if self.training else -x


class Negated(Layer):
    def forward(self, x):
        return -super().forward(x)


CHANGES = [
    lambda layer, draw: None,
    lambda layer, draw: layer.train(draw.random() < 0.5),
    lambda layer, draw: setattr(layer, "scale", draw.choice([1, 2, 0.5, True, torch.tensor(3.0)])),
    lambda layer, draw: setattr(layer, "activation", draw.choice([nn.LeakyReLU, nn.Tanh])()),
    lambda layer, draw: setattr(layer, "__class__", draw.choice([Layer, Negated])),
    lambda layer, draw: setattr(layer, "offset", torch.randn(draw.choice([1, 3]))),
    lambda layer, draw: setattr(layer.activation, "negative_slope", draw.random()),
    lambda layer, draw: setattr(layer.linear, "bias", draw.choice([None, nn.Parameter(torch.randn(3))])),
    lambda layer, draw: setattr(layer.linear.weight, "data", torch.randn(3, 3).t()),
    lambda layer, draw: layer.linear.weight.requires_grad_(draw.random() < 0.5),
    lambda layer, draw: layer.linear.register_forward_hook(lambda module, inputs, output: output * 2),
    lambda layer, draw: layer.linear._forward_hooks.clear(),
    lambda layer, draw: layer.offset.add_(1),
    lambda layer, draw: layer.options.shifts.append(draw.randrange(3)),
    lambda layer, draw: layer.options.shifts.__setitem__(0, draw.randrange(3)),
    lambda layer, draw: layer.options.stages.move_to_end(draw.choice("ab")),
    lambda layer, draw: vars(layer).update(options=Layer().options),
]


@pytest.mark.parametrize("seed", range(3 * SCALE))
def test_drawn_changes_of_state_are_followed(seed, monkeypatch):
    def fn(model, x):
        loss = model(x).sum()
        return loss.detach(), torch.autograd.grad(loss, [x, *(p for p in model.parameters() if p.requires_grad)])

    monkeypatch.setenv("ONERANK_RECOMPILE_LIMIT", "1000")
    draw, model, step = random.Random(seed), nn.Sequential(Layer(), Layer()), replayed(fn)
    for _ in range(25):
        draw.choice(CHANGES)(draw.choice(model), draw)
        step = replayed(fn) if draw.random() < 0.1 else step  # as after a restart
        for _ in range(draw.choice([1, 3])):
            x = torch.randn(draw.choice([2, 2, 5]), 3, requires_grad=True)
            assert_same(step(model, x), fn(model, x))
