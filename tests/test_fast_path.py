"""The fast path serves every steady call, is as strict as the walk, and keeps nothing of a call."""

import contextlib
import dataclasses
import functools
import gc
import random
import sys
import types
import weakref

import drawn_changes
import pytest
import torch
from cluster import on_ranks
from support import assert_same, line, mlp, replayed, train_step
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.parametrizations import weight_norm
from torch.optim.lr_scheduler import ExponentialLR

import onerank
from onerank._torch import fingerprints
from onerank._torch.ops import _BINDINGS, DispatchMode
from onerank.runtime.fast_path import FastPath, FastPaths
from onerank.runtime.resolver import Resolver


@contextlib.contextmanager
def counted(owner, name):
    calls, original = [], getattr(owner, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, lambda *args: calls.append(name) or original(*args))
        yield calls


def assert_steady(make, warm=3):
    """`make(compile)` gives one round of calls. After `warm` rounds none is walked, and all give eager's results."""
    torch.manual_seed(0)
    plain = make(lambda fn: fn)
    want = [plain(at) for at in range(warm + 3)]
    torch.manual_seed(0)
    compiled = make(replayed)
    got = [compiled(at) for at in range(warm)]
    gc.collect()
    with counted(Resolver, "resolve") as walks:
        got += [compiled(at) for at in range(warm, warm + 3)]
    assert_same(got, want)
    assert not walks


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    scale: float = 2.0


class Cache:
    def __init__(self):
        self.layers = [Batch(torch.randn(2, 3)) for _ in range(2)]

    def extend(self, x):
        for layer in self.layers:
            layer.x = torch.cat([layer.x, x])
        return self.layers[1].x.sum(0)


def new_dataclasses(compile):
    step = compile(lambda batch: batch.x * batch.scale)
    return lambda at: step(Batch(torch.randn(2, 3), at + 0.5))


def new_caches(compile):
    step = compile(lambda cache, x: cache.extend(x))
    return lambda _: [step(cache, torch.randn(1, 3)) for cache in [Cache()] for _ in range(4)]


def new_block_masks(compile):
    step = compile(lambda q, mask: flex_attention(q, q, q, block_mask=mask))

    def call(_):
        documents = torch.randint(2, (16,))
        mask = create_block_mask(lambda b, h, q, k: documents[q] == documents[k], 1, 1, 16, 16, device="cpu")
        return step(torch.randn(1, 1, 16, 8), mask)

    return call


def keywords_in_any_order(compile):
    step, x = compile(lambda a, b=None, **rest: a - b * rest["c"]["d"]), torch.randn(3)
    return lambda _: [step(x + 1, b=x + 2, c={"d": x + 3}), step(c={"d": x + 4}, b=x + 5, a=x + 6)]


def one_function_for_many_modules(compile):
    class Block(nn.Linear):
        @compile
        def forward(self, x):
            return super().forward(x).tanh()

    model = nn.Sequential(*(Block(3, 3) for _ in range(12)))
    return lambda _: torch.autograd.grad(model(torch.randn(2, 3)).sum(), list(model.parameters()))


def programs_in_turns(compile):
    step = compile(lambda x, name: getattr(x, name)())
    return lambda _: [step(torch.rand(3), name) for name in ("sin", "cos", "tan", "exp", "log", "abs", "neg", "sqrt")]


def hooks_for_one_call(compile):
    model = mlp()
    step = compile(lambda x: model(x))

    def call(_):
        shift = torch.randn(16)
        with model[0].register_forward_hook(lambda module, args, output: output + shift):
            return step(torch.randn(2, 8))

    return call


def a_global_function_made_anew(compile):
    exec("def step(x): return scaled(x)\ndef make(): return lambda x: x * 2", script := {})
    step = compile(script["step"])

    def call(_):
        script["scaled"] = script["make"]()
        return step(torch.randn(3))

    return call


def a_memoised_function_that_stays_empty(compile):
    ramp = functools.cache(lambda size: torch.arange(size))
    step = compile(lambda x, name: getattr(x, name)() + ramp(3))
    return lambda _: [step(torch.randn(3), name) for name in ("sin", "cos")]


def whole_steps_of_new_models(compile):
    step = compile(train_step)

    def call(_):
        optimizer = torch.optim.SGD((model := mlp()).parameters(), lr=0.1)
        return [step(model, optimizer, torch.randn(2, 8)) for _ in range(2)]

    return call


STEADY = [new_dataclasses, new_caches, new_block_masks, keywords_in_any_order, one_function_for_many_modules]
STEADY += [programs_in_turns, hooks_for_one_call, a_global_function_made_anew, whole_steps_of_new_models]
STEADY += [a_memoised_function_that_stays_empty]


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("make", STEADY)
def test_a_steady_call_is_not_walked(make):
    assert_steady(make, warm=4)


@pytest.mark.core
@pytest.mark.parametrize("knows_layout", [True, False])
def test_the_check_agrees_with_the_walk_on_drawn_changes(knows_layout, monkeypatch):
    if not knows_layout:
        monkeypatch.setattr(fingerprints, "_knows_layout", lambda: False)
    found = drawn_changes.outcomes(400 * knows_layout, 400)
    assert found[False, False] > 200 and found[True, True] > 100 and found[True, False] < 8


def test_many_pinned_objects_in_turns_are_not_walked():
    def make(compile):
        def train(scheduler, model):
            loss = train_step(model, scheduler.optimizer, torch.ones(2, 8))
            scheduler.step()
            return loss

        step, models = compile(train), [mlp() for _ in range(8)]
        schedulers = [ExponentialLR(torch.optim.SGD(each.parameters(), lr=0.1), 0.9) for each in models]
        return lambda _: list(map(step, schedulers, models))

    assert_steady(make, warm=5)


@on_ranks(2)
def test_a_sharded_block_is_checked_once_however_many_share_its_function():
    class Block(nn.Linear):
        @replayed
        def forward(self, x):
            return super().forward(x).tanh()

    model = nn.Sequential(*(fully_shard(Block(4, 4), mesh=line()) for _ in range(12)))
    fully_shard(model, mesh=line())
    for _ in range(3):
        with counted(FastPath, "prepare") as checks, counted(Resolver, "resolve") as walks:
            model(torch.ones(2, 4, requires_grad=True)).sum().backward()
    assert (len(checks), len(walks)) == (12, 0)


@on_ranks(2)
def test_wrapped_models_stay_on_the_fast_path_and_are_freed():
    step = replayed(train_step)
    for wrap in (lambda model: fully_shard(model, mesh=line()), DistributedDataParallel):
        optimizer = torch.optim.AdamW((model := wrap(mlp())).parameters())
        for _ in range(4):
            with counted(Resolver, "resolve") as walks:
                step(model, optimizer, torch.ones(2, 8))
        references = [weakref.ref(model), weakref.ref(optimizer)]
        del model, optimizer
        gc.collect()
        assert not walks and [each() for each in references] == [None, None]


def trains(model, optimizer, batch, rest):
    return train_step(model, optimizer, batch.x) + rest[0]


def has_a_backward_pass(model, optimizer, batch, rest):
    return model(batch.x).sum() + rest[0]


def branches(model, optimizer, batch, rest):
    return rest[0] + 1 if model(batch.x).sum() > -1e9 else None


def runs_in_parts(model, optimizer, batch, rest):
    return model(batch.x).detach() * random.random()


@pytest.mark.core
@pytest.mark.parametrize("fn", [trains, has_a_backward_pass, branches, runs_in_parts])
def test_a_call_keeps_no_argument_alive(fn):
    step = onerank.compile(fn, backend="eager")
    gc.disable()
    try:
        for calls in (1, 1, 4, 1):
            model = mlp()
            arguments = [model, torch.optim.AdamW(model.parameters()), Batch(torch.ones(2, 8)), [torch.ones(())]]
            for _ in range(calls):
                step(*arguments)
            references = list(map(weakref.ref, (*arguments[:3], model[0].weight, arguments[2].x, *arguments[3])))
            del model, arguments
            assert [each() for each in references] == [None] * 6, calls
    finally:
        gc.enable()


def test_a_global_that_is_replaced_is_freed_at_once():
    exec("def step(x): return model(x)", script := {"model": mlp()})
    step = replayed(script["step"])
    for _ in range(3):
        step(torch.ones(8))
    weight = weakref.ref(script.pop("model")[0].weight)
    assert weight() is None


def test_a_parameter_can_be_swapped_between_calls():
    compiled, x = replayed(model := nn.Linear(2, 2, bias=False)), torch.ones(2)
    with torch.no_grad():
        for _ in range(3):
            compiled(x)
        torch.utils.swap_tensors(model.weight, nn.Parameter(torch.eye(2)))
        assert_same(compiled(x), x)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_in_the_place_of_a_dense_one_runs_in_parts():
    step = onerank.compile(lambda x: (x * 2).unbind(), backend="eager")
    for _ in range(3):
        step(torch.eye(3))
    assert_same(step(torch.nested.nested_tensor([torch.ones(3), torch.ones(2)]))[1], torch.full((2,), 2.0))


@pytest.mark.parametrize("as_keywords", [False, True])
def test_a_key_that_only_equals_a_string_is_another_key(as_keywords):
    step = replayed(lambda table=None, **rest: {key: each * 2 for key, each in (table or rest).items()})
    for key in (*"aaa", drawn_changes.Key.a, "a"):
        (found,) = step(**{key: torch.ones(2)}) if as_keywords else step({key: torch.ones(2)})
        assert type(found) is type(key)


def test_a_module_that_the_step_imports_can_be_replaced(monkeypatch):
    @replayed
    def step(x):
        import replaced_plugin

        return x * replaced_plugin.scale

    for scale in (2, 3):
        monkeypatch.setitem(sys.modules, "replaced_plugin", plugin := types.ModuleType("replaced_plugin"))
        plugin.scale = scale
        assert [step(torch.ones(())).item() for _ in range(3)] == [scale] * 3


class Projection(nn.Linear):
    pass


@pytest.mark.parametrize("kind", [nn.Linear, Projection])
def test_a_module_that_its_own_class_holds_is_freed(kind):
    step, model = replayed(lambda model, x: model(x).detach()), weight_norm(kind(2, 2))
    for _ in range(4):
        step(model, torch.ones(2))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("change", ["argument", "cell", "parameter"])
def test_a_change_between_the_walk_and_its_check_is_seen(change, monkeypatch):
    """As another thread or a signal's handler may make."""
    model, options, name, x = nn.Linear(2, 2), {"name": "sin"}, "neg", torch.ones(2)

    def fn(options):
        return getattr(getattr(model(x), options["name"])(), name)().detach()

    def after_a_change(*args):
        nonlocal name
        monkeypatch.undo()
        options["name"], name = "cos" if change == "argument" else "sin", "exp" if change == "cell" else "neg"
        model.bias = nn.Parameter(torch.ones(2)) if change == "parameter" else model.bias
        return FastPaths.add(*args)

    (step := replayed(fn))(options)
    monkeypatch.setattr(FastPaths, "add", after_a_change)
    step(options)
    assert_same([step(options) for _ in range(3)], [fn(options)] * 3)


def test_a_change_while_a_fingerprint_is_retaken_is_seen():
    fingerprint = fingerprints.Fingerprint([table := {"a": 1}])
    table["b"] = 2
    assert fingerprint.retake_if(lambda: not table.update(a=2))
    assert not fingerprint.matches()


def test_a_call_under_a_transform_is_always_walked():
    step, x = replayed(lambda x: x * 2), torch.ones(3)

    def outer(row):
        return step(x) + step(x) + step(x) + step(row.expand(3).contiguous())

    with pytest.raises(onerank.Error, match=r"under a transform of `torch\.func`"):
        torch.func.vmap(outer)(x)


def test_arguments_that_the_function_does_not_take_raise_as_in_python():
    step = replayed(lambda x: x * 2)
    for _ in range(3):
        step(torch.ones(3))
    with pytest.raises(TypeError, match="argument"):
        step(torch.ones(3), y=1)


@pytest.mark.core
def test_each_native_binding_is_its_operator():
    class Names(DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(str(op))
            return op(*args, **kwargs or {})

    x = torch.randn(2, 2)
    arguments = {
        **dict.fromkeys(["view", "expand"], ((x, [2, 2]), (x[0, 0], []))),
        **dict.fromkeys(["add", "mul"], ((x, x), (x, 2), (x.int(), 0.5), (2, x), (x > 0, True))),
        **{"t": [(x,)], "transpose": [(x, 0, -1)], "permute": [(x, [1, 0]), (x[0, 0], [])], "unsqueeze": [(x, -1)]},
        **{"mm": [(x, x)], "addmm": [(x, x, x)], "bmm": [(x[None], x[None])]},
    }
    for name, binding in _BINDINGS.items():
        _, family, overload = name.split(".")
        for args in arguments[family]:
            seen, want = [], getattr(getattr(torch.ops.aten, family), overload)(*args)
            with Names():
                got = binding(*args)
            assert seen == [name]
            assert_same(got, want, 0)
