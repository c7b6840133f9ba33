"""What a trace is given in place of containers, files, loggers and native objects behaves as they do, or is refused."""

import contextlib
import copy
import io
import logging

import pytest
import torch
import transformers
from support import assert_matches_eager, replayed

import onerank

HEADER = """
import collections, collections.abc, configparser, copy, csv, dataclasses, heapq, io, itertools, json, logging, pprint
import queue, random, sys, threading, types
import numpy as np, torch
from torch.utils import _pytree as pytree
run, items, table, seen = types.SimpleNamespace(count=0), [], {}, []
weight = torch.ones(2, requires_grad=True)
def arguments(call): return ()
"""


def script(setup, body, **names):
    exec(f"{HEADER}{setup}\ndef step(x, a=None, b=None):\n {body}", namespace := {"__name__": "script", **names})
    return namespace


def matches_eager(setup, body, most=None, calls=5):
    def scenario(compile):
        log, found = logging.Logger("steps", logging.INFO), []
        with contextlib.redirect_stdout(io.StringIO()) as text:
            log.addHandler(logging.StreamHandler(text))
            names = script(setup, body, log=log)
            step = compile(names["step"])
            for call in range(calls):
                result = step(torch.randn(2), *names["arguments"](call))
                state = [names[each] for each in ("items", "table", "seen")], vars(names["run"])
                found.append(copy.deepcopy((result, state, repr(list(names["table"])), text.getvalue())))
        return found

    (step,) = assert_matches_eager(scenario, programs=None)
    assert most is None or step.stats.compiled <= most


# What is set up, the step's body, and the most programs that it may take.
CONTAINERS = {
    "isinstance": ("", "isinstance(items, list) and items.append(x); return isinstance(items, dict)", 1),
    "abstract class": ("", "table['a'] = x; return isinstance(table, collections.abc.MutableMapping)", 1),
    "hasattr": ("", "items.append(x); return hasattr(items, 'keys'), hasattr(items, 'pop')", 1),
    "class": ("", "items.append(x); return items.__class__.__name__"),
    "match": ("", "items.append(1)\n match items:\n  case [*some]: return len(some)"),
    "match of a dict": ("", "table['a'] = 1\n match table:\n  case {'a': n}: return n"),
    "compared": ("", "items.append(1); return [1, 1] == items, items < [1, 1, 1]"),
    "flattened": ("", "items.append(x); return pytree.tree_map(lambda each: 1, {'a': items})"),
    "native code": ("", "items.append(3); heapq.heappush(items, 1)"),
    "native code that fails": ("", "items.append(1)\n try: return json.dumps(items)\n except TypeError: return ''"),
    "native object in a closure": (
        "get = (lambda error: lambda: error.args)(ValueError(1))",
        "run.count += 1; return get()",
        1,
    ),
    "attribute of an ordered dict": ("d = collections.OrderedDict(); d.n = 0", "d.n += 1; return d.n", 1),
    "attribute of a thread's own": ("own = threading.local(); own.n = 0", "own.n += 1; return own.n", 1),
    "new attribute of a class": ("class A: n = 0\nclass B(A): pass", "B.n += 1; return A.n, B.n", 2),
    "type": ("", "type(items) is list and items.append(x)", 1),
    "identity": ("same = items", "items.append(x); return same is items", 1),
    "bound write": ("add = items.append", "add(x); items.append(1)", 1),
    "bound read": ("size = items.__len__; get = table.get", "items.append(x); table['a'] = 1; return size(), get('a')"),
    "view": ("values = table.values()", "table[len(items)] = x; items.append(1); return sum(values)"),
    "updated from a mapping": ("", "table.update(types.MappingProxyType({'ab': x}))", 1),
    "moved to the front": (
        "table = collections.OrderedDict(a=1, b=2, c=3)",
        "table.move_to_end(list(table)[-1], last=False)",
    ),
    "attribute moved": (
        "class A: pass\no = A(); o.a, o.b = 1, 2\ndef arguments(call): o.b += 1; seen.append(o.b); return ()",
        "del o.a; o.a = 1",
    ),
    "argument and global": ("def arguments(call): return [items]", "a.append(x); items.append(1)", 1),
    "argument that becomes a global": (
        "def arguments(call): items.clear(); return [items if call > 2 else []]",
        "a.append(x); return len(list(items))",
    ),
    "argument that stops being a global": (
        "def arguments(call): items.clear(); return [[items if call < 3 else []]]",
        "n = len(list(items)); a[0].append(x); return n, len(list(items))",
    ),
    "arguments that become one": (
        "def arguments(call): return [[]] * 2 if call > 2 else [[], []]",
        "a.append(x); return list(b)",
    ),
    "subclass of a namespace": (
        "class A(types.SimpleNamespace):\n def __init__(self, n): self.n = n\n def add(self): self.n += 1\n"
        "run = A(1); add = run.add; twice = types.MethodType(lambda self: self.n * 2, run)",
        "add(); return twice(), type(run) is A",
        1,
    ),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_container_is_eagers(name):
    matches_eager(*CONTAINERS[name])


FOUR = "items += [torch.randn(2) for _ in range(4)]\n"
BY_CALL = FOUR + "def arguments(call): return [call % 4]"
ITEMS = {
    "read": (BY_CALL, "return x + items[a]", 2),
    "written": (BY_CALL + " + [items]", "b[a] = b[a] + x; return b[a] * 2", 2),
    "of a new list": (
        "def arguments(call): return call % 3, [(torch.randn(2), 2.0) for _ in range(3)]",
        "return x + b[a][0] * b[a][1]",
        2,
    ),
    "by a counter": (FOUR * 3, "items[run.count] = items[run.count] * x; run.count += 1", 1),
    "of a dict": (BY_CALL + "\ntable.update(enumerate(items))", "table[a] = table[a] + x", 2),
    "by two numbers": (BY_CALL + " + [call // 2 % 4]", "items[a] = x; return items[b] * 2"),
    "and by a constant": (BY_CALL, "items[a] = x; return items[1] * 2"),
    "after an append": (FOUR + "def arguments(call): return [-1 - call % 2]", "items.append(x); items[a] += 1"),
    "replaced between calls": (
        FOUR + "def arguments(call): items[1] = items[1] + 1; return [min(call, 1) + (call > 6)]",
        "return x + items[a]",
        2,
    ),
}


@pytest.mark.parametrize("name", ITEMS)
def test_an_item_that_a_number_selects(name):
    matches_eager(*ITEMS[name], calls=9)


def test_blocks_that_know_their_index_share_programs():
    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=5, **sizes)

    def scenario(compile):
        model = transformers.LlamaForCausalLM(config).eval()
        for layer in model.model.layers:
            layer.forward = compile(layer.forward)
        return model.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=5, min_new_tokens=5, pad_token_id=0)

    assert sum(each.stats.compiled for each in assert_matches_eager(scenario, programs=None)) <= 4


WATCH = "log.addFilter(lambda record: seen.append({}) or True)"
OUTPUT = {
    "filter that reads a counter": (WATCH.format("run.count"), "run.count += 1; log.info('a'); run.count += 1"),
    "filter that reads a new list": (
        WATCH.format("list(run.last)"),
        "run.last = [1]; log.info('a'); run.last.append(2)",
    ),
    "filter that adds to the step's list": (WATCH.format("2"), "seen.append(1); log.info(''); seen.append(3)"),
    "message that is a dict": (WATCH.format("dict(record.msg)"), "d = {'n': run.count}; log.info(d); d['n'] = -1"),
    "arguments that change": ("", "a, b = [x * 2], {1}; log.info('%s %s', a, b); a.pop().zero_(); b.add(2)"),
    "extra that changes": (WATCH.format("str(record.a)"), "d = {'a': [1]}; log.info('', extra=d); d['a'].append(2)"),
    "new object": (
        "@dataclasses.dataclass\nclass A: n: int",
        "a = A(1); log.info(a); a.n += 1; log.info('%r', a); a.n += 1",
    ),
    "lasting list": ("", "items.append(x); log.info('%s', items); x.zero_()"),
    "lasting object": ("", "run.count += 1; log.info('%s', run); run.count += 1"),
    "tensor with a history": ("", "log.info('%s', (x * weight).sum())"),
    "level of its own": ("def note(text): log.isEnabledFor(25) and log._log(25, text, ())", "note('a')"),
    "stream that reads a counter": (
        "class Tee:\n def __init__(self, to): self.to = to\n"
        " def write(self, text): self.to.write(f'{run.count}{text}')\nsys.stdout = Tee(sys.stdout)",
        "run.count += 1; print('a'); run.count += 1",
    ),
    "standard library": (
        "",
        "pprint.pprint([1]); json.dump({'a': 1}, sys.stdout); csv.writer(sys.stdout).writerow('ab')",
    ),
    "file given to the standard library": (
        "file = io.StringIO()\ndef arguments(call): seen.append(file.getvalue()); return ()",
        "run.count += 1; json.dump([1], file); return isinstance(file, io.TextIOBase)",
    ),
}


@pytest.mark.parametrize("name", OUTPUT)
def test_output_sees_what_it_sees_in_eager(name):
    matches_eager(*OUTPUT[name], calls=3)


# What is set up, the step's body, and what must still be true when it has been refused.
REFUSED = {
    "traceback": ("", "log.error('a', exc_info=True)", "True"),
    "stack": ("", "log.error('a', stack_info=True)", "True"),
    "record made by hand": (WATCH.format(1), "log.handle(logging.makeLogRecord({}))", "not seen"),
    "new handler": ("", "log.addHandler(logging.NullHandler())", "not log.handlers"),
    "filter that reads a tensor": (
        "t = torch.ones(1)\n" + WATCH.format("t.item()"),
        "log.error(''); t.add_(1)",
        "t == 1",
    ),
    "filter whose list the step reads": (WATCH.format(1), "log.error(''); return sum(seen)", "not seen"),
    "filter whose count the step reads": (
        "def count(record): run.count += 1\nlog.addFilter(count)",
        "log.error(''); return run.count",
        "True",
    ),
    "filter that reads a context variable": (
        "import contextvars; v = contextvars.ContextVar('v', default=0)\n" + WATCH.format("v.get()"),
        "token = v.set(1); log.error(''); v.reset(token)",
        "not seen",
    ),
    "context variable": ("import contextvars; v = contextvars.ContextVar('v')", "v.set(x)", "v.get(0) == 0"),
    "new attribute of a class": ("class A: pass", "A.n = x; random.random()", "not hasattr(A, 'n')"),
    "longer bytes": ("data = bytearray()", "data.append(1)", "not data"),
    "iterator in a factory": ("i = itertools.count(); d = collections.defaultdict(i.__next__)", "d[0]", "next(i) == 0"),
    "iterator in an array": ("i = itertools.count(); array = np.array([None, i])", "next(array[1])", "next(i) == 0"),
    "iterator in an enum": (
        "import enum; i = itertools.count(); E = enum.Enum('E', {'a': [i]})",
        "next(E.a.value[0])",
        "next(i) == 0",
    ),
    "queue": ("q = queue.Queue()", "q.put(1)", "q.empty()"),
    "native queue": ("q = queue.SimpleQueue()", "q.put(1)", "q.empty()"),
    "bound method of a queue": ("q = queue.SimpleQueue(); put = q.put", "put(1)", "q.empty()"),
    "event": ("e = threading.Event()", "e.set()", "not e.is_set()"),
    "writer": ("f = io.StringIO(); w = csv.writer(f)", "w.writerow('a')", "not f.getvalue()"),
    "parser": ("p = configparser.ConfigParser()", "p.add_section('a')", "not p.sections()"),
    "exception": ("e = ValueError(1)", "e.args = (2,)", "e.args == (1,)"),
    "thread": ("", "threading.Thread(target=seen.append, args=[1]).start()", "not seen"),
    "line of a file": ("f = io.StringIO('a')", "f.readline()", "f.tell() == 0"),
    "loop over a file": ("f = io.StringIO('a')", "list(f)", "f.tell() == 0"),
    "closed file": ("f = io.StringIO()", "f.write('a'); f.close()", "not f.closed and not f.getvalue()"),
    "generator among the arguments": (
        "g = (n for n in range(3))\ndef arguments(call): return [{'a': [g]}]",
        "next(a['a'][0])",
        "next(g) == 0",
    ),
    "iterator in an attribute": ("class A: pass\no = A(); o.i = iter([0, 1])", "next(o.i)", "next(o.i) == 0"),
    "iterator in a class": ("class A: i = itertools.count()", "next(A.i)", "next(A.i) == 0"),
    "iterator in a default": ("i = itertools.count()\ndef f(i=i): next(i)", "f()", "next(i) == 0"),
    "bound iterator": ("i = itertools.count(); f = i.__next__", "f()", "next(i) == 0"),
    "iterator that is tested for": (
        "i = itertools.count()",
        "isinstance(i, itertools.count) and next(i)",
        "next(i) == 0",
    ),
    "generator of NumPy": (
        "g = np.random.default_rng(0); f = g.random",
        "f()",
        "f() == np.random.default_rng(0).random()",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_leaves_no_trace(name, capsys):
    setup, body, untouched = REFUSED[name]
    names = script(setup, f"run.count += 1; items.append(x); print('a'); {body}", log=logging.Logger("steps"))
    with pytest.raises(onerank.errors.Refusal):
        replayed(names["step"])(torch.ones(2), *names["arguments"](0))
    assert eval(untouched, names)
    assert (names["run"].count, names["items"], capsys.readouterr().out) == (0, [], "")
