"""A rule that is registered anew for an operator, or a patched `autograd.Function`, makes a new program."""

import itertools

import pytest
import torch
from cluster import on_ranks
from support import assert_same, line, place, replayed
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding
from torch.utils.checkpoint import CheckpointFunction, checkpoint

_numbers = itertools.count()


def doubling():
    @torch.library.custom_op(f"registered::double{next(_numbers)}", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_fake(lambda x: torch.empty_like(x))
    return double._opoverload, double


def defined():
    library, name = torch.library.Library("registered", "FRAGMENT"), f"double{next(_numbers)}"
    library.define(f"{name}(Tensor x) -> Tensor")
    library.impl(name, lambda x: x * 2, "CPU")
    torch.library.register_fake(f"registered::{name}", lambda x: torch.empty_like(x), lib=library)
    return getattr(torch.ops.registered, name).default, library


def slope(step, op):
    x = torch.ones(3, requires_grad=True)
    return torch.autograd.grad(step(op, x).sum(), x)[0]


def apply(op, x):
    return op(x)


def differentiate(op, x):
    return torch.autograd.grad(op(x).sum(), x)[0]


def assert_follows(op, changes):
    """With the backward pass outside and inside, in one step's later calls and in a step that starts from the cache."""
    outside, inside = replayed(apply), replayed(differentiate)
    for change, expected in changes:
        change()
        want = torch.full((3,), expected)
        for steps in [(outside, inside)] * 3 + [(replayed(apply), replayed(differentiate))]:
            assert_same([slope(steps[0], op), steps[1](op, torch.ones(3, requires_grad=True))], [want, want])
        assert not steps[0].stats.compiled


def scaling(factor):
    return lambda ctx, gradient: gradient * factor


def test_the_backward_pass_of_a_custom_op():
    op, definition = doubling()
    rules = {2.0: scaling(2), 3.0: scaling(3), -1.0: lambda ctx, gradient: -gradient}
    assert_follows(op, [(lambda rule=rule: definition.register_autograd(rule), each) for each, rule in rules.items()])


def test_the_backward_pass_of_an_op_that_a_library_defines():
    (op, _), libraries = defined(), []

    def register(factor):
        while libraries:
            libraries.pop()._destroy()
        libraries.append(torch.library.Library("registered", "FRAGMENT"))
        torch.library.register_autograd(op, scaling(factor), lib=libraries[0])

    assert_follows(op, [(lambda each=each: register(each), each) for each in (2.0, 3.0)])


def test_a_backward_pass_is_given_the_tensors_and_lists_of_its_closure():
    (op, definition), factor, seen = doubling(), torch.tensor(2.0), []
    definition.register_autograd(lambda ctx, gradient: seen.append(1) or gradient * factor)
    step = replayed(differentiate)
    got = [(factor.add_(1), step(op, torch.ones(1, requires_grad=True)).item())[1] for _ in range(3)]
    assert (got, seen) == ([3, 4, 5], [1, 1, 1])


def test_a_patched_backward_method():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)

    def patch(factor):
        Double.backward = staticmethod(scaling(factor))

    assert_follows(Double.apply, [(lambda each=each: patch(each), each) for each in (2.0, 3.0)])


def test_a_patched_backward_method_of_pytorchs(monkeypatch):
    def fn(x):
        checkpoint(torch.sin, x, use_reentrant=True).sum().backward()

    step, x = replayed(fn), torch.zeros(1, requires_grad=True)
    step(x), step(x), step(x)
    monkeypatch.setattr(CheckpointFunction, "backward", staticmethod(lambda ctx, gradient: (None, None, gradient * 7)))
    step(x)
    assert x.grad.item() == 10


@pytest.mark.parametrize("make", [doubling, defined])
def test_a_fake_kernel_and_a_rule_for_autocast(make):
    def fn(op, x):
        with torch.autocast("cpu"):
            return op(x)

    (op, _), step, x = make(), replayed(fn), torch.ones(3)
    assert [step(op, x).dtype for _ in range(3)] == [torch.float32] * 3
    torch.library.register_autocast(op, "cpu", torch.bfloat16)
    assert [step(op, x).dtype for _ in range(3)] == [torch.bfloat16] * 3
    torch.library.register_fake(op, lambda x: x.new_empty(x.shape), allow_override=True)
    assert_same(step(op, x), fn(op, x))
    assert step.stats.compiled == 3


@on_ranks(2)
def test_a_sharding_rule():
    (op, _), step, x = doubling(), replayed(apply), place(torch.arange(4.0), line(), Shard(0))
    for placement in (Shard(0), Replicate()):
        register_sharding(op)(lambda x, placement=placement: [([placement], [placement])])
        for each in (step, step, step, replayed(apply)):
            result = each(op, x)
            assert result.placements == (placement,)
            assert_same(result.full_tensor(), torch.arange(4.0) * 2)
