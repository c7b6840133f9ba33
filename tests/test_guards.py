"""Each guard, one by one and with nothing traced: after a change the fast path steps aside, and the walk differs."""

import contextlib

import pytest
from cluster import on_ranks

from onerank.errors import Refusal
from onerank.program import sources
from onerank.signature.arguments import Arguments, parameters_of
from onerank.signature.call import Signature
from onerank.signature.fast_check import FastCheck

HEADER = """
import collections, contextvars, enum, functools, logging, math, os, types, weakref
from unittest import mock
import numpy as np, onerank, torch
from torch import nn
from onerank.program.sources import *
class Plain:
    def __init__(self, **values): vars(self).update(values)
class Slotted:
    __slots__ = ("n",)
class Tagged(torch.Tensor): pass
def hook(*_): pass
def other(*_): return None
def leaf(): return torch.ones(2, 3, requires_grad=True)
def node(tensor): return torch.autograd.graph.get_gradient_edge(tensor).node
def step(a, b=None): return o
a, b, o = torch.ones(2, 3), torch.ones(2, 3), None
unread, reads, varying = (), (), ()
"""
ADAM = "w = leaf(); o = torch.optim.Adam([w]); w.grad = torch.ones(2, 3); o.step(); w.grad = None"
CACHE = "x = 1; o = functools.cache(lambda: [x]); reads = [MemoisedCall('script::o', '((), {{}})', {})]"
SELECTED = "a, o = 0, [leaf(), leaf().double()]; unread, varying = ('script::o',), ['a']; reads = [Item(*unread, 'a')]"

# What is set up, and the change. The step's arguments are `a` and `b`, and it names the global `o`.
CHANGES = {
    # Arguments.
    "dtype": ("", "a = a.double()"),
    "size": ("", "a = torch.ones(4, 3)"),
    "order of dimensions": ("", "a = torch.ones(3, 2).T"),
    "stride of a slice": ("a = torch.ones(2, 5)[:, :3]", "a = torch.ones(2, 7)[:, :3]"),
    "device": ("", "a = a.to('meta')"),
    "parameter": ("a = leaf()", "a = nn.Parameter(a.detach())"),
    "history": ("a = leaf()", "a = a * 2"),
    "dtype of a gradient": ("a = leaf()", "a.grad_dtype = torch.float64"),
    "subclass": ("", "a = a.as_subclass(Tagged)"),
    "sparse": ("", "a = a.to_sparse()"),
    "conjugate": ("a = a.cfloat()", "a = a.conj()"),
    "compressed": ("", "a = a.to_sparse_csr()"),
    "argument left out": ("b = 1", "del b"),
    "equal items in another container": ("a = [[1], 2]", "a = [(1,), 2]"),
    "hook before an argument's node": ("a = leaf()", "kept = node(a); kept.register_prehook(hook)"),
    "second list that becomes a global": ("a = o = []; b = []", "b = o"),
    "no tensor": ("", "a = None"),
    "attribute of an argument": ("", "a.scale = 2"),
    "attribute that an argument had": ("a.scale = 2", "a = torch.ones(2, 3)"),
    "hook on an argument": ("a = leaf()", "a.register_hook(hook)"),
    "hook on an argument's node": ("a = leaf()", "kept = node(a); kept.register_hook(hook)"),
    "hook that an argument's node had": ("a = leaf(); kept = node(a); kept.register_prehook(hook)", "a = leaf()"),
    "gradient of an argument": ("a = leaf()", "a.grad = b.clone()"),
    "arguments that share memory": ("", "b = a.view(2, 3)"),
    "arguments that stop sharing": ("b = a.view(2, 3)", "b = b.clone()"),
    "arguments that become one": ("b = a.view(2, 3)", "b = a"),
    "arguments that stop being one": ("b = a", "b = a.view(2, 3)"),
    "argument that shares with a global": ("o = a.clone()", "a = o.view(2, 3)"),
    "argument that stops sharing with a global": ("o = a.view(2, 3)", "a = a.clone()"),
    "argument that stops being a global": ("o = a", "a = a.clone()"),
    "list for a tuple": ("a = (a,)", "a = list(a)"),
    "order of keys": ("a = {'x': 1, 'y': 1}", "a = {'y': 1, 'x': 1}"),
    "lists that become one": ("a, b = [], []", "b = a"),
    "lists that stop being one": ("a = b = []", "b = []"),
    "list that becomes a global": ("a, o = [], []", "a = o"),
    "list that stops being a global": ("a = o = []", "a = []"),
    "pinned number": ("a = 1", "a = 2"),
    "float for an input int": ("a, varying = 1, ['a']", "a = 1.0"),
    "bool for an input int": ("a, varying = 1, ['a']", "a = True"),
    "other object": ("a = Plain()", "a = Slotted()"),
    "index of a device": ("a = 'cuda:0'", "a = 'cuda:1'"),
    # Lasting tensors.
    "data": ("o = leaf()", "o.data = o.data.double()"),
    "transposed in place": ("o = b.clone()", "o.t_()"),
    "storage": ("o = leaf(), leaf()", "o[0].data = o[1].data"),
    "dtype of its gradient": ("o = leaf()", "o.grad_dtype = torch.float64"),
    "new gradient": ("o = leaf()", "o.grad = b.clone()"),
    "other gradient": ("o = leaf(); o.grad = b.clone()", "o.grad = torch.ones(3, 2).T"),
    "gradient with an attribute": ("o = leaf(); o.grad = b.clone(); o.grad.n = 1", "o.grad = b.clone()"),
    "gradient met late": ("o = Plain(w=leaf()); reads = [Attribute('script::o', 'w')]", "o.w.grad = b.clone()"),
    "first hook": ("o = leaf()", "o.register_hook(hook)"),
    "second hook": ("o = leaf(); o.register_hook(hook)", "o.register_hook(other)"),
    "hook after a removed one": ("o = leaf(); o.register_hook(hook).remove()", "o.register_hook(other)"),
    "hook on its node": ("o = leaf()", "kept = node(o); kept.register_hook(hook)"),
    "hook before its node": ("o = leaf()", "kept = node(o); kept.register_prehook(hook)"),
    "new attribute": ("o = leaf()", "o.scale = 2"),
    "changed attribute": ("o = b.clone(); o.scale = 2", "o.scale = 3"),
    "history given in place": ("o = leaf() * 2", "o.detach_().requires_grad_()"),
    "replaced by no tensor": ("o = [b.clone()]", "o[0] = None"),
    # Containers and objects.
    "longer list": ("o = [1]", "o.append(1)"),
    "item moved between lists": ("o = [1], []", "o[1].append(o[0].pop())"),
    "ordered dict": ("o = collections.OrderedDict(x=1, y=1)", "o.move_to_end('x')"),
    "set": ("o = {1}", "o.add(2)"),
    "set of objects": ("o = {hook}", "o.clear(); o.add(other)"),
    "dict with objects for keys": ("o = {hook: 1}", "o[hook] = 2"),
    "default of a dict": ("o = collections.defaultdict(list)", "o.default_factory = set"),
    "attribute of a dict": ("class A(dict): pass\no = A(); o.n = 1", "o.n = 2"),
    "beside an input number": ("o, varying = [1, 'x'], ['script::o[0]']", "o[1] = 'y'"),
    "length beside an input number": ("o, varying = [1], ['script::o[0]']", "o.append(1)"),
    "keys beside an input number": ("o, varying = {'n': 1}, [\"script::o['n']\"]", "o['m'] = 1"),
    "stored input number": ("o, varying = [1], ['script::o[0]']", "o[0] = None"),
    "which objects are one": ("x, y = [], []; o = x, y, [x]", "o[2][0] = y"),
    "slot": ("o = Slotted()", "o.n = 1"),
    "class": ("o = Plain()", "o.__class__ = type('A', (), {})"),
    "__dict__": ("o = Plain(n=1); reads = [Attribute('script::o', 'n')]", "o.__dict__ = {'n': 2}"),
    "absent attribute": ("o = Plain(); reads = [Attribute('script::o', 'n')]", "o.n = None"),
    "names of attributes": ("o = Plain(); reads = [AttributeNames('script::o')]", "o.n = 1"),
    "new method": ("o = Plain()", "Plain.n = hook"),
    "bases": ("class A(Plain): pass\nclass B(Plain): pass\nclass C(A): pass\no = C()", "C.__bases__ = (B,)"),
    "code": ("o = hook", "hook.__code__ = (lambda *_: 1).__code__"),
    "default": ("def o(*, n=1): pass", "o.__kwdefaults__['n'] = 2"),
    "attribute of a function": ("o = hook", "hook.n = 1"),
    "attribute of a class": ("o = Plain(); Plain.n = 1; reads = [Attribute('class script.Plain', 'n')]", "Plain.n = 2"),
    "method of a base that is renamed": ("class A(Plain): n = 1\no = A()", "del A.n; A.m = 1"),
    "attribute that holds a module": ("o = Plain(n=1)", "o.n = nn.Tanh()"),
    "object that has lost its attributes": (
        "o = Plain(n=Plain()); reads = [Attribute('script::o', 'n'), Attribute('script::o.n', 'm')]",
        "o.n = []",
    ),
    "closure": ("o = (lambda n: lambda: n)(1)", "o.__closure__[0].cell_contents = 2"),
    "owner of a method": ("x = [1]; o = x.copy", "x.append(1)"),
    "function of a method": ("o = types.MethodType(hook, 1)", "hook.n = 1"),
    "property": ("o = property(hook)", "hook.n = 1"),
    "static method": ("o = staticmethod(hook)", "hook.n = 1"),
    "memoised function": ("o = functools.cache(hook)", "hook.n = 1"),
    "weak reference": ("o = weakref.ref(hook)", "hook.n = 1"),
    "attribute of a partial": ("o = functools.partial(hook); o.n = 1", "o.n = 2"),
    "context variable": ("o = contextvars.ContextVar('v')", "o.set(1)"),
    "array": ("o = np.ones(2)", "o[0] = 2"),
    "shape of an array of objects": ("o = np.array([hook, other])", "o.shape = 2, 1"),
    "item of an array of objects": ("o = np.array([hook])", "o[0] = other"),
    "native object": ("o = ValueError(1)", "o.args = (2,)"),
    "namespace": ("o = types.SimpleNamespace(n=1)", "o.n = 2"),
    "view of a dict": ("x = {}; o = x.keys()", "x[1] = 1"),
    "view of bytes": ("x = bytearray(1); o = memoryview(x)", "x[0] = 1"),
    "keyword of a partial": ("o = functools.partial(hook, n=1)", "o.keywords['n'] = 2"),
    "cached property": ("o = functools.cached_property(hook)", "hook.n = 1"),
    "value of an enum": ("o = enum.Enum('E', {'x': [1]}).x", "o.value[0] = 2"),
    "attribute of an enum": ("o = enum.Enum('E', 'x').x; o.n = 1", "o.n = 2"),
    "attribute of a number": ("class A(int): pass\no = A(); o.n = 1", "o.n = 2"),
    "class of a number": ("class A(int): pass\nclass B(int): pass\no = A()", "o = B()"),
    "kind of tuple": ("o = (1,)", "o = collections.namedtuple('A', 'n')(1)"),
    "Python module": ("o = math", "o = os"),
    "native function": ("o = math.sin", "o = math.cos"),
    "native method": ("o = torch.Tensor.sin", "o = torch.Tensor.cos"),
    "default of a library's function": (
        "o = nn.functional.relu",
        "enter(mock.patch.object(o, '__defaults__', (True,)))",
    ),
    "compiled function": ("o = onerank.compile(hook)", "hook.n = 1"),
    "patched library": ("reads = [LibraryNames('math', '', ('sin',))]", "enter(mock.patch('math.sin', hook))"),
    "renamed function": ("reads = [LibraryNames('math', '', ('sin',))]", "enter(mock.patch('math.sin', math.cos))"),
    "cached result": (CACHE.format(True) + "; o()", "o.cache_clear(); x = 2; kept = o()"),
    "result that was not cached": (CACHE.format(False), "o()"),
    "index that is a tensor": (SELECTED, "a = b"),
    "level": ("o = logging.Logger('x'); reads = [LogLevel('script::o', 'x')]", "o.setLevel(40)"),
    "environment": ("reads = [Environment('GUARDED')]", "enter(mock.patch.dict(os.environ, GUARDED='1'))"),
    "selected item": (SELECTED, "o[0] = None"),
    "index of the selected item": (SELECTED, "a = 1"),
    "index past the end": (SELECTED, "a = 2"),
    "selected argument": ("a, b, unread, varying = 0, [b, 1], ('b',), ['a']; reads = [Item('b', 'a')]", "a = 1"),
    # Modules, optimizers and the ambient state.
    "hook on a module": ("o = nn.Tanh()", "o.register_forward_hook(hook)"),
    "option of a hook": (
        "o = nn.Tanh(); o.register_forward_hook(hook).remove(); kept = o.register_forward_hook(hook)",
        "kept.remove(); o.register_forward_hook(hook, with_kwargs=True)",
    ),
    "option of a new hook": (
        "o = nn.Tanh(); o.register_forward_hook(hook, always_call=True); kept = o.register_forward_hook(hook)",
        "kept.remove(); o.register_forward_hook(hook, always_call=True)",
    ),
    "hook on all modules": ("", "enter(nn.modules.module.register_module_forward_hook(hook))"),
    "parameter of a module": ("o = nn.Linear(1, 1)", "o.bias = None"),
    "class of a module": ("o = nn.Tanh()", "o.__class__ = nn.Sigmoid"),
    "lazy module": ("o = nn.Sequential()", "o.append(nn.LazyLinear(1))"),
    "state of an optimizer that is met late": (
        ADAM + "; o = [Plain(inner=[0, o])]; reads = [Attribute('script::o[0]', 'inner')]",
        "o[0].inner[1].state[w]['step'] = torch.zeros(1)",
    ),
    "function of a scheduler": (
        ADAM + "; o = torch.optim.lr_scheduler.LambdaLR(o, lambda _: 1)",
        "o = torch.optim.lr_scheduler.LambdaLR(o.optimizer, lambda _: 2)",
    ),
    "setting of a module": ("o = nn.Dropout()", "o.eval()"),
    "forward of a stock module": ("o = nn.Tanh()", "enter(mock.patch.object(nn.Tanh, 'forward', hook))"),
    "setting of a group": (ADAM, "o.param_groups[0]['eps'] = 1.0"),
    "default of an optimizer": (ADAM, "o.defaults['eps'] = 1.0"),
    "new group": (ADAM, "o.add_param_group({'params': [leaf()]})"),
    "hook on an optimizer": (ADAM, "o.register_step_pre_hook(hook)"),
    "entry of the state": (ADAM, "o.state[w]['step'] = torch.zeros(1)"),
    "own key of the state": (ADAM, "o.state['n'] = 1"),
    "state that is looked at": (ADAM + "; reads = [Attribute('script::o', 'state')]", "o.state.clear()"),
    "grad mode": ("", "enter(torch.no_grad())"),
    "function mode": ("", "enter(torch.overrides.BaseTorchFunctionMode())"),
    "flag of a kernel": ("", "enter(torch.backends.cudnn.flags(benchmark=True))"),
    "saved-tensor hooks": ("", "enter(torch.autograd.graph.saved_tensors_hooks(hook, hook))"),
    "transform": ("", "enter(torch.autograd.forward_ad.dual_level()); a = torch.autograd.forward_ad.make_dual(a, b)"),
}

MESH = """
from torch.distributed.tensor import *
from torch.distributed import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from support import line
def spread(place, mesh=line(), **options): return DTensor.from_local(torch.ones(2, 2), mesh, [place], **options)
"""
SHARDED = "o = fully_shard(nn.Linear(2, 2), mesh=line())"
DISTRIBUTED = {
    "placement": ("a = spread(Replicate())", "a = spread(Partial())"),
    "local strides": ("a = spread(Shard(0))", "a._local_tensor = torch.ones(2, 2).T"),
    "local shape": ("a = spread(Shard(0))", "a._local_tensor = torch.ones(3, 2)"),
    "mesh": (
        "a = spread(Replicate())",
        "a = spread(Replicate(), DeviceMesh('cpu', line().mesh, mesh_dim_names=['x']))",
    ),
    "placement of a lasting tensor": ("o = spread(Replicate())", "o._spec = spread(Partial())._spec"),
    "shard of a lasting tensor": ("o = spread(Shard(0))", "o._local_tensor = torch.ones(3, 2)"),
    "entered mesh": ("", "enter(line())"),
    "DDP's no_sync": ("o = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))", "enter(o.no_sync())"),
    "FSDP2's reduction": (SHARDED, "o.set_requires_gradient_sync(False)"),
    "named mesh": ("o = line()", "o = DeviceMesh('cpu', line().mesh, mesh_dim_names=['x'])"),
    "DDP's hook": (
        "o = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))",
        "o.register_comm_hook(None, lambda state, bucket: None)",
    ),
    "FSDP2's casts": (SHARDED, SHARDED[:-1] + ", mp_policy=MixedPrecisionPolicy(output_dtype=torch.half))"),
    "FSDP2's resharding": (SHARDED[:-1] + ", reshard_after_forward=True)", SHARDED),
    "FSDP2's all-reduce": (SHARDED, "o.set_requires_all_reduce(False)"),
    "FSDP2's factor": (SHARDED, "o.set_gradient_divide_factor(3.0)"),
}


def arguments_of(script):
    return Arguments(parameters_of(script["step"]), tuple(script[name] for name in "ab" if name in script), {})


def walked(script):
    signature = Signature()
    signature.walk(script["step"], arguments_of(script))
    for each in (sources.Contents(script["unread"]), sources.Gradients(), *script["reads"], sources.Settings()):
        signature.read(each)
    return signature


def guards(signature, script):
    return [*signature.facts.items()], {
        path: each for path, each in signature.numbers.items() if path not in script["varying"]
    }


def assert_guarded(setup, change, pins_code=True):
    with contextlib.ExitStack() as stack:
        exec(HEADER + setup, script := {"__name__": "script", "enter": stack.enter_context})
        before = walked(script)
        fast = FastCheck.of(before, script["varying"], (), pins_code)
        assert fast.match(arguments_of(script).args, {}) is not None
        assert guards(walked(script), script) == guards(before, script)
        exec(change, script)
        assert fast.match(arguments_of(script).args, {}) is None, change
        with contextlib.suppress(Refusal):
            assert guards(walked(script), script) != guards(before, script), change


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(name):
    assert_guarded(*CHANGES[name])
    assert_guarded(*CHANGES[name], pins_code=False)


@on_ranks(2)
def test_a_change_of_distributed_state_is_seen():
    for setup, change in DISTRIBUTED.values():
        assert_guarded(MESH + setup, change)
