"""Something that a step depends on changes, between calls or between starts, and its result must follow."""

import contextlib
import sys
import types

import pytest
import torch
from support import assert_same, replayed

HEADER = """
import argparse, array, collections, contextvars, copy, dataclasses, enum, functools, importlib, operator, sys, types
import weakref
from unittest import mock
import numpy as np, torch, torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.overrides import TorchFunctionMode
class Plain:
    def __init__(self, **values): vars(self).update(values)
    def scale(self): return 2
class Other(Plain):
    def scale(self): return 3
class Halving(TorchFunctionMode):
    def __torch_function__(self, function, _, args=(), kwargs=None):
        return function(*args, **kwargs or {}) / 2 if function is torch.exp else function(*args, **kwargs or {})
class Doubling(TorchDispatchMode):
    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        return op(*args, **kwargs or {}) * 2 if op is torch.ops.aten.exp.default else op(*args, **kwargs or {})
def twice(x): return x * 2
def thrice(x): return x * 3
def patch(owner, name, value): enter(mock.patch.object(owner, name, value))
"""
# What is set up, what the step computes from `x`, and the change.
CHANGES = {
    "torch function": ("", "torch.sin(x)", "patch(torch, 'sin', torch.cos)"),
    "functional": ("m = nn.GELU()", "m(x)", "patch(F, 'gelu', lambda x, approximate: x)"),
    "tensor method": ("", "x.sin()", "patch(torch.Tensor, 'sin', twice)"),
    "tensor operator": ("", "x + 1", "patch(torch.Tensor, '__add__', lambda a, b: a * 5)"),
    "module method": ("m = nn.Conv1d(1, 1, 1)", "m(x[None])", "patch(nn.Conv1d, '_conv_forward', lambda m, x, *_: x)"),
    "math": ("import math", "x * math.sqrt(4)", "patch(math, 'sqrt', twice)"),
    "function mode": ("", "torch.exp(x)", "enter(Halving())"),
    "dispatch mode": ("", "torch.exp(x)", "enter(Doubling())"),
    "saved-tensor hooks": (
        "w = torch.ones(3, requires_grad=True)",
        "torch.autograd.grad((w * x).sum(), w)",
        "enter(torch.autograd.graph.saved_tensors_hooks(twice, twice))",
    ),
    "class": ("o = Plain()", "x * o.scale()", "o.__class__ = Other"),
    "class of a module": ("m = nn.Tanh()", "m(x)", "m.__class__ = nn.Sigmoid"),
    "base class": ("class A(Plain): pass\no = A()", "x * o.scale()", "A.__bases__ = (Other,)"),
    "method of an instance": ("o = Plain()", "x * o.scale()", "o.scale = lambda: 7"),
    "__dict__": ("o = Plain(a=2)", "x * o.a", "o.__dict__ = {'a': 3}"),
    "__dict__ of a module": ("m = nn.LeakyReLU()", "m(-x)", "m.__dict__ = {**vars(m), 'negative_slope': 2.0}"),
    "__code__": ("", "twice(x)", "twice.__code__ = thrice.__code__"),
    "defaults": ("def f(x, a=2): return x * a", "f(x)", "f.__defaults__ = (3,)"),
    "order of a dict": ("d = {'a': 2, 'b': 3}", "x * next(iter(d.values()))", "d['a'] = d.pop('a')"),
    "order of attributes": ("o = Plain(a=2, b=3)", "x * [*vars(o).values()][0]", "del o.a; o.a = 2"),
    "order of children": (
        "m = nn.Sequential(nn.Tanh(), nn.Softplus())",
        "m(x)",
        "m._modules['0'] = m._modules.pop('0')",
    ),
    "copy": ("o = Plain(a=2)", "x * copy.copy(o).a", "o.a = 3"),
    "deepcopy": ("o = Plain(a=Plain(b=[2]))", "x * copy.deepcopy(o).a.b[0]", "o.a.b[0] = 3"),
    "replace": (
        "o = dataclasses.make_dataclass('C', ['a', 'b'])(1, 2)",
        "x * dataclasses.replace(o, a=0).b * dataclasses.asdict(o)['a']",
        "o.b = 3",
    ),
    "cached tensor": ("f = functools.cache(lambda n: torch.ones(n)); f(3)", "x * f(3)", "f(3).mul_(2)"),
    "cached later": ("f = functools.cache(lambda n: [n])", "x * f(3)[0]", "f(3)[0] = 4"),
    "cleared cache": ("a = [2]; f = functools.cache(lambda: a[0]); f(); a[0] = 3", "x * f()", "f.cache_clear()"),
    "cached property": (
        "class A:\n  p = functools.cached_property(lambda self: 2)\no = A(); o.p",
        "x * o.p",
        "o.p = 3",
    ),
    "enum": ("E = enum.Enum('E', {'a': [2]}); e = E.a", "x * e.value[0]", "e.value[0] = 3"),
    "enum by its class": ("class E(enum.Enum):\n  a = [2]", "x * E.a.value[0]", "E.a.value[0] = 3"),
    "partial": ("f = functools.partial(torch.mul, other=2)", "f(x)", "f.keywords['other'] = 3"),
    "context variable": ("v = contextvars.ContextVar('v', default=2)", "x * v.get()", "v.set(3)"),
    "behind a proxy": ("d = {'a': 2}; p = types.MappingProxyType(d)", "x * p['a']", "d['a'] = 3"),
    "chain map": ("d = collections.ChainMap({}, {'a': 2})", "x * d['a']", "d.maps[0]['a'] = 3"),
    "user dict": ("d = collections.UserDict(a=2)", "x * d['a']", "d['a'] = 3"),
    "array subclass": (
        "class A(np.ndarray): pass\na = np.ones(1).view(A); a.unit = 2",
        "x * a.unit * float(a[0])",
        "a.unit = 3",
    ),
    "masked array": ("a = np.ma.array([1.0, 2.0], mask=[0, 0])", "x * float(a.sum())", "a.mask[0] = True"),
    "array of objects": ("a = np.array([Plain(b=2)])", "x * a[0].b", "a[0].b = 3"),
    "bytes": ("a = bytearray(b'a'); v = memoryview(a)", "x * v[0]", "a[0] = 3"),
    "weak proxy": ("o = Plain(a=2); p = weakref.proxy(o)", "x * p.a", "o.a = 3"),
    "weak dict": ("o, q = Plain(a=2), Plain(a=3); d = weakref.WeakValueDictionary(k=o)", "x * d['k'].a", "d['k'] = q"),
    "exception": ("e = ValueError(2)", "x * e.args[0]", "e.args = (3,)"),
    "float subclass": ("class A(float): pass\na = A(1); a.unit = 2", "x * a * a.unit", "a.unit = 3"),
    "str subclass": ("class A(str): pass\na = A('a'); a.unit = 2", "x * a.unit", "a.unit = 3"),
    "tuple subclass": ("class A(tuple): pass\na = A(); a.unit = 2", "x * a.unit", "a.unit = 3"),
    "script function": (
        "f = torch.jit.trace(twice, torch.ones(3))",
        "f(x)",
        "f = torch.jit.trace(thrice, torch.ones(3))",
    ),
    "script module": ("m = torch.jit.script(nn.LeakyReLU())", "m(-x)", "m = torch.jit.script(nn.LeakyReLU(0.5))"),
    "importlib": ("", "x * importlib.import_module('changing_helper').A", "sys.modules['changing_helper'].A = 3"),
    "sys.modules": ("", "x * sys.modules['changing_helper'].A", "sys.modules['changing_helper'].A = 3"),
    "name of a device": ("s = 'cuda:0'", "x * int(s[-1])", "s = 'cuda:1'"),
    "sign of zero": ("a = 0.0", "x / a", "a = -0.0"),
    "bool for an int": ("a = 1", "x * isinstance(a, bool)", "a = True"),
    "shadowed builtin": ("", "x * abs(-2)", "abs = twice"),
    "default dtype": ("", "x * torch.ones(3)", "enter(dtype(torch.float64))"),
}


@contextlib.contextmanager
def dtype(wanted):
    torch.set_default_dtype(wanted)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("restarts", [False, True], ids=["between calls", "between starts"])
@pytest.mark.parametrize("name", CHANGES)
def test_the_result_follows(name, restarts, monkeypatch):
    setup, expression, change = CHANGES[name]
    script, helper, x = types.ModuleType("changing"), types.ModuleType("changing_helper"), torch.rand(3) + 1
    for module in (script, helper):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    with contextlib.ExitStack() as stack:
        helper.A, script.enter, script.dtype = 2, stack.enter_context, dtype
        exec(f"{HEADER}{setup}\ndef step(x): return {expression}", vars(script))
        step = replayed(script.step)
        before = [step(x) for _ in range(3)]
        assert_same(before, [script.step(x)] * 3)
        exec(change, vars(script))
        after = (replayed(script.step) if restarts else step)(x)
        assert_same(after, script.step(x))
    assert repr(after) != repr(before[0])
    if "enter(" in change or "patch(" in change:  # and it leaves nothing in the cache
        assert_same(replayed(script.step)(x), before[0])


def test_a_file_that_was_edited_after_its_import_does_not_vouch_for_the_code(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    source = "class Hidden:\n    def __call__(self, x): return x * {}\n"
    results = []
    for running, on_disk in ((2, 3), (3, 3)):
        (tmp_path / "edited_later.py").write_text(source.format(running))
        monkeypatch.delitem(sys.modules, "edited_later", raising=False)
        module = __import__("edited_later")
        (tmp_path / "edited_later.py").write_text(source.format(on_disk))
        results.append(replayed(module.Hidden())(torch.ones(())).item())
    assert results == [2, 3]
