"""What a trace could lose or change without a word."""

import contextlib
import sys

import numpy as np
import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from cluster import python
from support import assert_matches_eager, gradients, mlp, replayed

import onerank


def swallowing(x):
    try:
        return x.view(2, -1).sum(1) if x.sum() > 0 else x
    except Exception:
        return x * 0


def hooked_node(x):
    y = x.clone().requires_grad_()
    z = y.sin()
    z.grad_fn.register_prehook(lambda given: (given[0] * 2,))
    z.grad_fn.register_hook(lambda made, given: (made[0] + 1,))
    return torch.autograd.grad(z.sum(), y)


def dual(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward_ad.make_dual(x, x * 2).cos()).tangent


def through_a_reshape(x):
    y = F.batch_norm(x.view(1, 2, 2).expand(3, 2, 2).contiguous().transpose(1, 2), None, None, training=True)
    y.flatten(1).add_(1)
    return y


STEPS = {
    "except": swallowing,
    "hooks on a node": hooked_node,
    "tangent": dual,
    "jvp": lambda x: torch.func.jvp(lambda x: F.layer_norm(x, (4,)), (x,), (x.cos(),)),
    "vmap of grad": lambda x: torch.func.vmap(torch.func.grad(torch.sin))(x),
    "squeeze": lambda x: x[x > 1.5].squeeze(),
    "squeeze of one dimension": lambda x: (x > 1.5).nonzero().squeeze(0),
    "layout of a real kernel": through_a_reshape,
}


@pytest.mark.core
@pytest.mark.parametrize("name", STEPS)
def test_a_step_keeps_its_meaning(name):
    def scenario(compile):
        step = compile(STEPS[name])
        return [step(torch.tensor(x)) for x in ([1.0, 2, 3, 4], [1.0, 1, 1, 2], [-1.0, -2, -3, 0])]

    assert_matches_eager(scenario, programs=None)


def test_python_rounds_its_own_floats():
    def scenario(compile):
        step = compile(lambda x, f: (x[: int(100 * (1 - f))] + 1, x.double() * ((f + 1e16) - 1e16), round(f * 3, 1)))
        return [step(torch.arange(100.0), f) for f in (0.9, 0.5, 0.71)]

    assert_matches_eager(scenario, programs=None, tolerance=0)


def test_hooks_on_accumulation_and_a_gradients_dtype():
    def scenario(compile):
        model, step = mlp().bfloat16(), compile(lambda model, x: model(x).sum().backward())
        node, seen = torch.autograd.graph.get_gradient_edge(model[0].weight).node, []
        for number in range(6):
            model.zero_grad()
            if number == 3:
                node.register_hook(lambda *_: model[0].weight.grad.mul_(2) is None or None)
            if number == 5:
                model[2].weight.grad_dtype = torch.float32
            step(model, torch.ones(2, 8).bfloat16())
            seen.append(gradients(model))
        return seen

    assert_matches_eager(scenario, programs=3)


def test_a_tangent_that_would_be_lost_is_refused():
    step = replayed(torch.cos)
    for _ in range(3):
        step(torch.ones(3))
    with forward_ad.dual_level(), pytest.raises(onerank.Error, match="forward-mode"):
        step(forward_ad.make_dual(torch.ones(3), torch.ones(3)))


def test_a_write_to_numpys_memory_is_refused():
    totals = np.zeros(2, np.float32)
    with pytest.raises(onerank.Error, match=r"test_capture.py:\d+.*shares with an array"):
        replayed(lambda x: torch.from_numpy(totals).add_(x) * 1)(torch.ones(2))
    assert not totals.any()


def test_a_step_may_put_back_the_tracer_that_it_found():
    def fn(x):
        found = sys.gettrace()
        sys.settrace(None)
        sys.settrace(found)
        return (lambda: x + 1)()

    assert replayed(fn)(torch.ones(())).item() == 2


def test_the_gradient_of_a_product_with_a_complex_number():
    def fn(z):
        return torch.autograd.grad((z * (2 + 1j)).imag.square().sum(), z)

    z = torch.randn(3, dtype=torch.complex64, requires_grad=True)
    torch.testing.assert_close(replayed(fn)(z), fn(z))


def test_a_debuggers_continue_does_not_blind_the_trace():
    def fn(x):
        sys.settrace(None)
        return (lambda: x * SCALE)()

    step = replayed(fn)
    assert [step(torch.ones(())).item() for _ in range(3)] == [1] * 3
    globals()["SCALE"] = 5
    assert step(torch.ones(())).item() == 5


SCALE = 1
FAILS_IN_AN_IMPORT = """
import sys, torch, onerank
def broken(x):
    import torch.export._trace, torch.onnx
    raise ValueError
try:
    onerank.compile(broken, backend="eager")(torch.ones(1))
except ValueError:
    pass
print(onerank.compile(torch.neg, backend="eager")(torch.ones(1)).item(), torch.export._trace.__name__)
"""


def test_a_failed_trace_leaves_its_imports_whole():
    assert python("-c", FAILS_IN_AN_IMPORT).stdout == "-1.0 torch.export._trace\n"


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize("kind", ["long", "deep", "circular"])
@pytest.mark.parametrize("is_argument", [True, False])
def test_a_call_past_the_limits_is_refused(kind, is_argument):
    value = {"long": list(range(1_000_000)), "deep": nested(200), "circular": (circle := [])}[kind]
    circle.append(circle)
    if kind == "circular" and not is_argument:
        assert replayed(lambda: len(value))() == 1
        return
    with pytest.raises(onerank.Error, match=r"the limit is 100,000|nested over 100 deep"):
        replayed(len)(value) if is_argument else replayed(lambda: len(value))()


def test_a_context_manager_as_a_decorator():
    @contextlib.contextmanager
    def without_gradients():
        with torch.no_grad():
            yield

    doubled = without_gradients()(lambda x: x * 2)
    result = replayed(lambda x: doubled(x) + 1)(torch.ones(1, requires_grad=True))
    assert result.item() == 3 and not result.requires_grad


def test_a_backward_pass_that_leaves_the_step_cannot_use_an_inputs_grad():
    class AddsInPlace(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, gradient: gradient * 2 if weight.grad is None else gradient)

    weight = torch.ones(1, requires_grad=True)
    with pytest.raises(onerank.Error, match=r"\.grad`, which may change"):
        replayed(lambda: AddsInPlace.apply(weight))().backward()


def test_a_tensor_without_memory_may_be_viewed_and_not_used():
    def step(x, is_used):
        empty = torch.empty(0).set_(torch._C._construct_storage_from_data_pointer(0, x.device, 16), 0, (4,), (1,))
        x.untyped_storage().data_ptr()  # only asks whether there is memory
        return x + (empty.view(2, 2) if is_used else empty.view(2, 2).size(0))

    assert replayed(step)(torch.ones(2, 2), False).sum() == 12
    with pytest.raises(onerank.Error, match="has no memory"):
        replayed(step)(torch.ones(2, 2), True)
    with pytest.raises(onerank.Error, match="address"):
        replayed(lambda x: x + x.untyped_storage().data_ptr())(torch.ones(1))
