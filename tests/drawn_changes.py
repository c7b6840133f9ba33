"""Draws a call and a change to it, and holds the fast path's check against the full walk.

python tests/drawn_changes.py FIRST COUNT
"""

import collections
import dataclasses
import enum
import functools
import operator
import random
import sys
import types

import numpy as np
import torch
from torch import nn

from onerank.errors import Refusal
from onerank.program import sources
from onerank.signature.arguments import Arguments, parameters_of
from onerank.signature.call import Signature
from onerank.signature.fast_check import FastCheck

Pair = collections.namedtuple("Pair", "a b")
Key = enum.StrEnum("Key", "a")


@dataclasses.dataclass(eq=False)
class Batch:
    a: object
    b: object

    def method(self):
        pass


class Other(Batch):
    pass


@dataclasses.dataclass(slots=True, eq=False)
class Slots:
    a: object
    b: object


class Table(dict):
    pass


def closure(a, b):
    def inner(c=b):
        return a

    return inner


def hook(*_):
    pass


def module(a, b):
    made = nn.Linear(2, 2)
    made.a, made.b = a, b
    return made


def hooked(a, b):
    (made := nn.Tanh()).register_forward_hook(closure(a, b))
    return made


def optimizer(a, b):
    made = torch.optim.SGD([weight := torch.ones(2, requires_grad=True)], lr=0.1)
    made.state[weight]["a"], made.param_groups[0]["b"] = a, b
    return made


def tagged(a, _):
    (made := torch.ones(2)).a = a
    return made


def with_gradient():
    (made := torch.ones(2, 3, requires_grad=True)).grad = torch.ones(2, 3)
    return made


VALUES = [0, 1, 1000, True, 1.0, 0.0, -0.0, np.float64(1), None, "a", "cuda:0", "cuda:1", b"a", torch.float32, (), int]
LEAVES = [
    *(lambda each=each: each for each in (*VALUES, hook, torch.sin)),
    *(list, dict, set, with_gradient),
    lambda: {1, 2},
    lambda: list(range(40)),
    lambda: np.ones(2),
    lambda: torch.ones(2, 3),
    lambda: torch.ones(4, 3),
    lambda: torch.ones(3, 2).T,
    lambda: torch.ones(2, 5)[:, :3],
    lambda: torch.ones(2, 7)[:, :3],
    lambda: torch.ones(2, 3).double(),
    lambda: torch.ones(2, 3, requires_grad=True),
    lambda: torch.ones(2, 3, requires_grad=True) * 2,
    lambda: nn.Parameter(torch.ones(2, 3)),
]
NODES = [
    *(Pair, Batch, Other, Slots, closure, module, hooked, optimizer, tagged, slice, operator.itemgetter),
    lambda a, b: (a, b),
    lambda a, b: [a, b],
    lambda a, b: [*range(40), a, b],
    lambda a, b: {"a": a, "b": b},
    lambda a, b: {Key.a: a, "b": b},
    lambda a, b: {"b": a, "a": b},
    lambda a, b: {0: a, 1: b},
    lambda a, b: {False: a, True: b},
    lambda a, b: {Batch(a, 0): b},
    lambda a, b: {Batch(a, b)},
    lambda a, b: Table(a=a, b=b),
    lambda a, b: collections.OrderedDict(a=a, b=b),
    lambda a, b: collections.deque([a, b]),
    lambda a, b: types.SimpleNamespace(a=a, b=b),
    lambda a, b: functools.partial(hook, a, b=b),
    lambda a, b: operator.methodcaller("hook", a, b=b),
    lambda a, b: Batch(a, b).method,
    lambda a, b: staticmethod(closure(a, b)),
]


class Values:
    """The same seed gives like objects, but that its choice number `altered` is another."""

    def __init__(self, seed, altered=None):
        self._random, self._altered, self.choices, self.made = random.Random(seed), altered, 0, []

    def _choose(self, options):
        self.choices += 1
        at = int(self._random.random() * len(options))
        return options[(at + (self.choices == self._altered) * (1 + self.choices % 2)) % len(options)]

    def draw(self, depth=3):
        kind = self._choose(["leaf"] * 3 + ["again", "view"] + ["node"] * 3 * depth)
        tensors = [each for each in self.made if type(each) is torch.Tensor]
        if kind == "again" and self.made:
            return self._choose(self.made)
        if kind == "view" and tensors:
            value = self._choose(tensors).detach()
        elif kind == "node":
            value = self._choose(NODES)(self.draw(depth - 1), self.draw(depth - 1))
        else:
            value = self._choose(LEAVES)()
        self.made.append(value)
        return value


def change_in_place(value, new, choose):
    """Does nothing to a value that cannot be changed."""
    if isinstance(value, torch.Tensor) and value.is_leaf:
        changes = [
            lambda: value.requires_grad_(not value.requires_grad),
            lambda: setattr(value, "grad", None if value.grad is not None else torch.ones_like(value)),
            lambda: setattr(value, "data", value.data.flatten()),
            lambda: setattr(value, "a", new),
            lambda: value.requires_grad and value.register_hook(hook),
        ]
    elif isinstance(value, list | collections.deque):
        changes = [lambda: value.append(new), value.reverse, lambda: value and value.__setitem__(-1, new)]
    elif isinstance(value, dict):
        changes = [lambda: value.update(a=new), value.clear, lambda: "b" in value and value.update(c=value.pop("b"))]
    elif isinstance(value, set):
        changes = [lambda: value.add(3), value.clear]
    elif isinstance(value, np.ndarray):
        changes = [lambda: value.fill(2)]
    elif isinstance(value, types.FunctionType) and value.__closure__:
        changes = [
            lambda: setattr(value.__closure__[0], "cell_contents", new),
            lambda: setattr(value, "__defaults__", (new,)),
            lambda: setattr(value, "a", new),
        ]
    elif isinstance(value, nn.Module):
        changes = [value.eval, lambda: value.register_forward_pre_hook(hook), lambda: vars(value).update(a=new)]
    elif isinstance(value, torch.optim.Optimizer):
        changes = [value.state.clear, lambda: value.param_groups[0].update(lr=0.5)]
    elif isinstance(value, Batch | Slots | types.SimpleNamespace):
        changes = [lambda: setattr(value, "a", new), lambda: delattr(value, "b")]
    else:
        return
    choose(changes)()


def script_with(values, script=None):
    """The step reaches a value in each way: as an argument, a global, a class's attribute and a function's default."""
    if not script:
        exec("class K: pass\ndef helper(a=0): pass\ndef step(*args, **kwargs): return g, K, helper", script := {})
        script["K"].a, script["helper"].__defaults__ = values.draw(2), (values.draw(2),)
    else:
        values.draw(2), values.draw(2)
        values.made.clear()
    script["__name__"], script["g"] = "script", values.draw()
    return script, Arguments(parameters_of(script["step"]), (values.draw(),), {"k": values.draw()})


def walked(script, arguments, reads):
    signature = Signature()
    signature.walk(script["step"], arguments)
    for each in reads:
        signature.read(each)
    return signature


def all_reads(script, arguments):
    signature = walked(script, arguments, reads := [sources.Contents(()), sources.Gradients()])
    for path in signature.lazy:  # which grows meanwhile
        for name in "ab":
            signature.read(read := sources.Attribute(path, name))
            reads.append(read)
    return reads


def guarded(signature, varying):
    return [*signature.facts.items()], {path: repr(n) for path, n in signature.numbers.items() if path not in varying}


def compare(seed):
    """Returns whether the walk finds the same, and whether the check does."""
    choices, first = random.Random(f"change {seed}"), Values(seed)
    script, arguments = script_with(first)
    before = walked(script, arguments, reads := all_reads(script, arguments))
    varying = {path for path in before.numbers if choices.random() < 0.3}
    wanted = [path for path, each in before.objects.items() if path in before.infos or isinstance(each, Batch | list)]
    check = FastCheck.of(before, varying, wanted, pins_code=choices.random() < 0.8)
    assert check.match(arguments.args, arguments.kwargs), "it does not serve its own call"
    expected = guarded(before, varying)
    if choices.random() < 0.5:
        script, arguments = script_with(Values(seed, choices.randrange(2 * first.choices)), script)
    else:
        new = choices.choice([*first.made, *(each() for each in choices.sample(LEAVES, 8))])
        change_in_place(choices.choice(first.made), new, choices.choice)
    found = check.match(arguments.args, arguments.kwargs)
    try:
        after = walked(script, arguments, reads)
    except (Refusal, RecursionError):
        after = None
    is_same = after is not None and guarded(after, varying) == expected
    assert is_same or not found, "it serves a call that the walk tells apart"
    if found:
        objects, numbers = found
        assert all(objects[path] is after.objects[path] for path in wanted), "it gives another call's objects"
        given = {path: numbers.get(path, before.numbers[path]) for path in varying}
        assert repr(given) == repr({path: after.numbers[path] for path in varying}), "it gives another call's numbers"
    return is_same, bool(found)


def outcomes(first, count):
    found = collections.Counter()
    for seed in range(first, first + count):
        try:
            found[compare(seed)] += 1
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
    return found


if __name__ == "__main__":
    counts = outcomes(*map(int, sys.argv[1:]))
    print(f"{counts[False, False]} differ, {counts[True, True]} are served, {counts[True, False]} are walked in vain")
