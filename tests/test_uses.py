"""What a step does with text, numbers and tensors that the trace does not have yet is right, or refused."""

import contextlib
import copy
import io
import logging
import random
import sys
import textwrap
import threading
import types

import numpy as np
import pytest
import torch
from cluster import on_ranks
from support import assert_matches_eager, line, place, replayed
from torch.distributed.tensor import Shard

import onerank
from onerank.capture.python.frames import Bytecode
from onerank.signature.code import nested_code

HEADER = """
import collections, contextlib, copy, datetime, functools, io, json, logging, math, numbers, os, pathlib, pickle, random
import socket, subprocess, sys, time
import numpy as np, torch, torch.nn.functional as F
from time import perf_counter
Pair = collections.namedtuple("Pair", "a b")
class Name(str): pass
class Swallowing:
    def __enter__(self): pass
    def __exit__(self, kind, *_): return kind is not None
@contextlib.contextmanager
def ignoring(*errors):
    try: yield
    except errors: pass
@functools.lru_cache
def once(text): print(text)
@functools.lru_cache
def noise(size): return torch.randn(size)
@functools.lru_cache
def zeros(size): return torch.zeros(size)
@functools.cache
def singleton(): return Swallowing()
counter = functools.cache(iter)
def shout(text): print(text + "!")
layer, weights = torch.nn.Linear(3, 3), {"task1": 2.0}
disabled = torch.compiler.disable(lambda x: x * 2)
disabled_module = torch.nn.Sequential(torch.compiler.disable(torch.nn.Tanh()))
"""
START = "v = x.sum().item(); text = f'{v:.2f}'\n"

# Each is a body for `def step(state, x, n)`, with the most programs that five calls may take.
WHOLE = {
    "formats": (2, "print(f'{n:3d} {x[0]:.2f} {x}', '%5.2f|%d|%s|%%' % (v, n, x[0]), '{:.1e} {n}'.format(v, n=n))"),
    "named fields": (2, "print('%(a).1f %(b)s' % {'a': v, 'b': text})"),
    "printed containers": (2, "print({'step': n, 'loss': text}, [text], Pair(text, v))"),
    "joins": (2, "print(' | '.join(f'{a:.1f}' for a in x), ', '.join(map('{:.1f}'.format, x.tolist())))"),
    "passed on": (
        2,
        "shout(text); log.info(text); state.file.write(text + '.'); state.items.append(text); return text",
    ),
    "unused": (2, "message = f'{n}'"),
    "key": (4, "name = f'task{n % 3}'; print(name, n); return x * weights.get(name, 0.0)"),
    "known text": (5, "return str(n).zfill(3), json.dumps({'n': n}), f'{n!r:>4}'"),
    "classes": (2, "return type(v) is float, n.__class__ is int, np.isscalar(v), isinstance(n, numbers.Integral)"),
    "classes of tensors": (2, "return type(x) is torch.Tensor, type(layer.bias).__name__, [*map(type, x)][0].__name__"),
    "truth": (3, "return (n > 1) is True"),
    "match": (5, "match n:\n  case int(k): return k"),
    "numpy": (5, "return np.sqrt(n), np.arange(9)[n], n.numerator"),
    "product of sizes": (2, "return x.new_ones(int(np.prod((n + 2, 2))))"),
    "mixed maximum": (2, "return repr(max(0, v))"),
    "kinds of result": (2, "return np.float32(0.1), np.int64(3), Name('a'), (pair := Pair(x * 2, 1)), pair"),
    "finally": (2, "try: return x[x.argmax()[None]]\nfinally: print('done')"),
    "raised again": (2, "try: return x[x.argmax()[None]]\nexcept Exception as error: print(error); raise error"),
    "other errors": (2, "with ignoring(KeyError), contextlib.suppress(OSError): return x[x.argmax()[None]]"),
    "no error": (2, "try: return (x @ x).exp(), v / 2\nexcept Exception: return x"),
    "known divisor": (3, "try: return 6 // (n - 3)\nexcept ZeroDivisionError: return -1"),
    "seeded generators": (2, "return random.Random(3).random(), np.random.default_rng(3).random(), os.path.join('a')"),
    "deep copies": (2, "old = copy.deepcopy([x, x, layer.weight, x.repeat(2)[::2]]); x.mul_(2); return old"),
    "copied module": (
        2,
        "twin = copy.deepcopy(layer); twin(x).sum().backward(); return twin.bias.grad, layer.bias.grad",
    ),
    "shallow copy": (2, "twin = copy.copy(x); x.mul_(2); return twin + 0, twin is x"),
    "lists of scalars": (2, "return torch.tensor([[x.max(), v], [n, x.argmax()]]), torch.as_tensor([x[0] > 0, True])"),
    "older constructors": (
        2,
        "return torch.Tensor([x[0], v]), x.new_tensor([x.argmax()]), torch.LongTensor([x[0] > 0])",
    ),
}
TEXT, NUMBER, CAUGHT = "looks into text", "needs its value", "would catch the error"
REFUSED = {
    "escaped": (TEXT, "state.file.write(json.dumps({'loss': text}))"),
    "measured": (TEXT, "print(text); return len(text)"),
    "stored and sliced": (TEXT, "state.last = text; return state.last[:2]"),
    "compared": (TEXT, "return [text] == ['1.00']"),
    "padded": (TEXT, "print(f'{text:>9}')"),
    "padded by a template": (TEXT, "print('%9s' % text)"),
    "padded by format": (TEXT, "print('{!s:>30}'.format(v))"),
    "lines in a repr": (TEXT, "print([str(x)])"),
    "key from data": (TEXT, "return weights.get(text)"),
    "sorted by text": (TEXT, "return sorted(x.tolist(), key=str)"),
    "from a generator": (TEXT, "return max(f'{a:.1f}' for a in x)"),
    "mapped": (TEXT, "return list(map(len, map(str, x.tolist())))"),
    "place in a buffer": (TEXT, "print(v, file=(buffer := io.StringIO())); return buffer.tell()"),
    "pickled in an object": (TEXT, "(kept := Swallowing()).text = text; return len(pickle.dumps(kept))"),
    "number in json": (NUMBER, "return json.dumps([v], default=str)"),
    "number in numpy": (NUMBER, "return np.sqrt(v)"),
    "number in a match": (NUMBER, "match v:\n  case float(): return 1"),
    "cholesky": (CAUGHT, "try: return torch.linalg.cholesky(x.diag())\nexcept torch.linalg.LinAlgError: return x"),
    "index": (CAUGHT, "try:\n  try: return x[x.long()]\n  finally: pass\nexcept IndexError: return x"),
    "labels": (CAUGHT, "with contextlib.suppress(RuntimeError): return F.one_hot(x.long(), 3)"),
    "multinomial": (CAUGHT, "with ignoring(Exception): return torch.multinomial(x, 1)"),
    "check": (CAUGHT, "with Swallowing(): torch._check(v > 0)"),
    "division": (CAUGHT, "try: return 1 / v\nexcept ArithmeticError: raise KeyError"),
    "logarithm": (CAUGHT, "try: return math.log(v)\nexcept ValueError: return 0"),
    "clock": ("a clock", "return perf_counter()"),
    "date": ("a clock", "return datetime.datetime.now().year"),
    "file": ("a file", "(folder / 'a').write_text('a')"),
    "swallowed": ("operating system", "try: os.mkdir(folder / 'a')\nexcept Exception: open(folder / 'b', 'a')"),
    "saved": ("a file", "torch.save(x, folder / 'a')"),
    "process": ("operating system", "subprocess.run(['touch', folder / 'a'])"),
    "socket": ("a socket", "socket.socket().close()"),
    "shuffle": ("draws from `random`", "random.shuffle([1, 2, 3])"),
    "seed": ("draws from `numpy", "np.random.seed(1)"),
    "unseeded": ("draws from `random`", "return random.Random().random()"),
    "disabled": ("compiler.disable", "return disabled(x)"),
    "disabled module": ("compiler.disable", "return disabled_module(x)"),
    "attribute": ("attribute `_tag`", "y = x * 2; y._tag = 1; return y"),
    "id": ("keeps the `id`", "return (y := x * 2), id(y)"),
    "kept by a library": ("library's own state", "sys.last_loss = v"),
    "left in an object": ("leaves a traced value", "vars(log).update(last=x * 2)"),
    "text of a fake": ("rebuilds text", "return repr(torch.distributions.Normal(x[0], 1.0, False))"),
    "pickled": ("no values to pickle", "pickle.dumps(x)"),
    "copied views": ("share memory", "copy.deepcopy([x, x[1:]])"),
    "cached draw": ("draws random", "return noise(3)"),
    "cached object": ("changes its result", "singleton().count = 1"),
    "cached iterator": ("is an iterator", "return next(counter((1, 2)))"),
    "cached effect": ("only once", "once('a')"),
    "cached and changed": ("changes its result", "return zeros(3).add_(x) * 1"),
}


def script_of(body, monkeypatch):
    script = types.ModuleType("using")
    monkeypatch.setitem(sys.modules, "using", script)
    exec(f"{HEADER}def step(state, x, n):\n{textwrap.indent(START + body, '  ')}", vars(script))
    script.log, script.state = logging.Logger("using"), types.SimpleNamespace(items=[], file=io.StringIO())
    return script


def kinds_of(result):
    return [(type(each).__name__, [other is each for other in result]) for each in result if type(each) is not bool]


@pytest.mark.parametrize("name", WHOLE)
def test_a_use_compiles_whole(name, monkeypatch):
    most, body = WHOLE[name]

    def scenario(compile):
        script, output = script_of(body, monkeypatch), io.StringIO()
        script.log.addHandler(logging.StreamHandler(output))
        step, state = compile(script.step), script.state
        with contextlib.redirect_stdout(output):
            results = [step(state, torch.randn(3), n) for n in range(5)]
        kinds = [kinds_of(each) for each in results if isinstance(each, tuple | list)]
        return results, kinds, output.getvalue(), state.items, state.file.getvalue()

    (step,) = assert_matches_eager(scenario, programs=None)
    assert step.stats.compiled <= most


@pytest.mark.parametrize("name", REFUSED)
def test_a_use_is_refused_before_it_has_an_effect(name, monkeypatch, tmp_path, capsys):
    cause, body = REFUSED[name]
    script = script_of(body, monkeypatch)
    (folder := tmp_path / "files").mkdir()
    script.folder, generators = folder, (random.getstate(), str(np.random.get_state()))
    with pytest.raises(onerank.Error, match=cause):
        replayed(script.step)(script.state, torch.randn(3), 0)
    assert not list(folder.iterdir()) and not script.state.file.getvalue() and not capsys.readouterr().out
    assert generators == (random.getstate(), str(np.random.get_state())) and not hasattr(sys, "last_loss")


CACHED = {  # with how many programs eight lengths take
    "sizes": (2, "return [shape[0], 1]"),
    "sizes and a global": (2, "return [shape[0], WIDTH]"),
    "tensor": (2, "return torch.ones(shape).cumsum(0)"),
    "tensor and a global": (8, "return torch.ones(shape) * WIDTH"),
}


@pytest.mark.parametrize("name", CACHED)
def test_a_shape_may_be_a_caches_key(name):
    programs, body = CACHED[name]

    def scenario(compile):
        exec(f"import functools, torch\nWIDTH = 1\n@functools.cache\ndef f(shape): {body}", space := {})
        space["f"]((2,)), space["f"]((3,))
        step = compile(lambda f, x: (f(x.shape), x * 2))
        return [step(space["f"], torch.randn(length)) for length in range(2, 10)]

    assert_matches_eager(scenario, programs=programs)


def test_only_the_users_code_on_the_tracing_thread_is_told_of_compiling():
    asked, answered, answers = threading.Lock(), threading.Lock(), io.BytesIO()
    asked.acquire(), answered.acquire()

    def ask():
        asked.acquire()
        answers.write(bytes([torch.compiler.is_compiling()]))
        answered.release()

    def step():
        asked.release(), answered.acquire()
        return torch.compiler.is_compiling(), in_pytorch()

    in_pytorch = eval("lambda: torch.compiler.is_compiling()", {"__name__": "torch.made_up", "torch": torch})
    threading.Thread(target=ask, daemon=True).start()
    assert replayed(step)() == (True, False) and answers.getvalue() == b"\0" and not torch.compiler.is_compiling()


@on_ranks(2)
def test_a_dtensor_is_copied():
    def scenario(compile):
        x = torch.nn.Parameter(place(torch.randn(5, 2), line(), Shard(0)))
        deep, shallow = compile(lambda x: (copy.deepcopy(x), copy.copy(x.detach()) * 2))(x)
        x.detach().zero_()
        return deep, shallow, isinstance(deep, torch.nn.Parameter), deep.requires_grad

    assert_matches_eager(scenario)


@pytest.mark.core
def test_a_debugger_sees_the_lines_and_the_uses_are_still_seen():
    def step(x):
        text = f"{x.sum():.1f}"
        return len(text)

    def tracer(frame, event, _):
        lines.append((event, frame.f_lineno - step.__code__.co_firstlineno))
        return tracer

    lines, before = [], sys.gettrace()
    sys.settrace(lambda frame, *_: tracer if frame.f_code is step.__code__ else None)
    try:
        with pytest.raises(onerank.Error, match=TEXT):
            replayed(step)(torch.ones(1))
    finally:
        sys.settrace(before)
    assert lines[:2] == [("line", 1), ("line", 2)]


@pytest.mark.core
def test_the_depths_of_stacks_are_those_that_the_compiler_found():
    for module in (contextlib, logging, textwrap, sys.modules["_collections_abc"]):
        with open(module.__file__) as file:
            bodies = list(nested_code(compile(file.read(), "", "exec")))
        for body in bodies:
            depths = Bytecode(body).depths.values()
            assert min(depths) == 0 and max(depths) <= body.co_stacksize, body.co_qualname


@pytest.mark.parametrize("read", [getattr, lambda owner, name: vars(owner)[name]])
def test_an_attribute_whose_name_is_built_is_guarded(read):
    def scenario(compile):
        owner = type("Settings", (), {"scale_1": 1.0})
        step, seen = compile(lambda x: x * read(owner, "scale_" + str(x.ndim))), []
        for _ in range(3):
            seen.append(step(torch.ones(2)))
            owner.scale_1 += 1
        return seen

    assert_matches_eager(scenario, programs=2)


def test_an_attribute_of_a_logger_is_not_set_only_once():
    logger = logging.getLogger("counting")
    with pytest.raises(onerank.Error, match="attribute of a logger"):
        replayed(lambda: setattr(logger, "calls", 1))()
    assert not hasattr(logger, "calls")


def test_a_loop_over_chunks_takes_a_program_for_each_number_of_them():
    def scenario(compile):
        step = compile(lambda x: [x[at : at + 8].sum() for at in range(0, x.size(0), 8)])
        return [step(torch.randn(length)) for length in (2, 3, 5, 7, 10, 12, 15)]

    assert_matches_eager(scenario, programs=3)


class Wrapping:
    def __init__(self, inner):
        self.inner = inner

    def __enter__(self):
        return self.inner.__enter__()

    def __exit__(self, kind, error, traceback):
        return self.inner.__exit__(kind, error, traceback)


@pytest.mark.core
def test_a_context_manager_catches_what_the_one_that_it_wraps_does():
    def step(x, index, catches):
        with Wrapping(contextlib.suppress(IndexError) if catches else torch.no_grad()):
            return x[index]

    assert replayed(step)(torch.arange(3), torch.tensor([2]), False) == 2
    with pytest.raises(onerank.Error, match="would catch"):
        replayed(step)(torch.arange(3), torch.tensor([2]), True)


PUSHED = """
@contextlib.contextmanager
def pushed(stack):
    stack.append("mesh")
    try:
        yield
    finally:
        assert stack.pop() == "mesh"
"""


@pytest.mark.core
def test_an_assertion_in_a_finally_block_catches_nothing():
    scope = {"contextlib": contextlib}
    exec(PUSHED, scope)  # pytest would rewrite the `assert`

    def step(x, index):
        with pushed([]):
            return x[index]

    pushed = scope["pushed"]
    assert replayed(step)(torch.arange(3), torch.tensor([2])) == 2


@pytest.mark.parametrize("is_module", [False, True])
def test_attributes_that_a_step_sets_on_its_tensors_are_there_afterwards(is_module):
    class Net(torch.nn.Linear):
        def forward(self, x):
            x._local_type, x.doubled = {"dp": (1, "R")}, x * 2
            del x.note
            self.weight.uses = getattr(self.weight, "uses", 0) % 2 + 1
            return super().forward(x) * self.weight.uses

    def scenario(compile):
        net, seen = Net(2, 2), []
        step = compile(net) if is_module else compile(lambda x: net(x).sum().backward())
        for _ in range(5):
            x = torch.randn(3, 2)
            x.note = "new"
            seen.append((step(x), x._local_type, x.doubled, hasattr(x, "note"), net.weight.uses))
        return seen

    assert_matches_eager(scenario, programs=3)
