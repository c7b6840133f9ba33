"""Support for the artifacts of earlier releases: a call's facts as each of them gave them, and their known faults."""

import array
import contextvars
import dataclasses
import functools
import re
import types
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from onerank._torch import fsdp
from onerank.errors import ArtifactError
from onerank.program import sources
from onerank.program.program import Guards, Program
from onerank.signature import code
from onerank.signature.call import Signature
from onerank.signature.own import ORIGINAL, attribute_ids, class_attributes, is_ours
from onerank.signature.routes import Probe
from onerank.signature.tensors import Dims
from onerank.signature.values import SELECTORS, VIEWS_OF_DICTS, buffer_text, plain_text

_SAME = "the same object as "
_OWN_PATH = re.compile(r"(class |import |source of |globals of )?onerank\.cli\.(?!demo_job)")

# Version 2 hashed these members of a compiled module's class. They are data: never run, and never to be edited.
_MEMBERS_IN_VERSION_2 = """
import functools

def _instance(original, options, inner, step):
    def forward(self, /, *args, **kwargs):
        return step(self, *args, **kwargs)

    def __getattr__(self, name):
        try:
            return original.__getattr__(self, name)
        except AttributeError:
            if name not in ("stats", "capture"):
                raise
        if isinstance(own := vars(self).get("forward"), Step) or inner is not None:
            return getattr(own if inner is None else inner, name)
        return step.stats if name == "stats" else functools.partial(step.capture, self)

    def __reduce_ex__(self, protocol):
        _, _, *state = original.__reduce_ex__(self, max(protocol, 2))
        if inner is None:
            return _instance, (original, options), *state
        return _instance, (original, options, self.module), *state

    return {"forward": forward, "__getattr__": __getattr__, "__reduce_ex__": __reduce_ex__}
"""
_classes_in_version_2: weakref.WeakKeyDictionary[type, tuple[Any, type]] = weakref.WeakKeyDictionary()


def signature_for(version: int, marked: Mapping[str, Dims]) -> Signature:
    """`marked` has the dimensions that the user marked dynamic."""
    return _Version1(marked) if version == 1 else _Version2()


def guards_of(program: Program) -> Guards:
    return _without_our_commands(program.guards) if program.version == 1 else program.guards


def refuse_known_faults(program: Program) -> None:
    paths = {*program.facts, *program.guards.read_facts} if program.main.branch else program.main.inputs
    if any(".state[None][" in path for path in paths):
        raise ArtifactError(
            f"The artifact for `{program.name}` was made by an earlier onerank, and gives wrong results: it puts the "
            "optimizer's state under `state[None]`. Precompile it again, or unset ONERANK_COMPILE."
        )


class _BeforeVersion3(Signature):
    pins_all, _enum_value = True, "value"

    def _skip(self, *_: Any, **__: Any) -> None:
        """That release did not look there."""

    _argument_containers = _note_since_version_3 = _expect_state = _skip

    def _visit(self, value: Any, path: str) -> None:
        if isinstance(value, SELECTORS) and plain_text(value) is None:
            return self._probe(path, repr, value)
        super()._visit(value, path)

    def _function(self, function: types.FunctionType, path: str) -> None:
        self._hashed_function(function, path)

    def _class_attributes(self, kind: type) -> dict[str, Any]:
        return dict(vars(kind))

    def _subclass_attributes(self, value: Any, path: str) -> None:
        if not code.is_library(type(value).__module__):
            super()._subclass_attributes(value, path)

    def _group(self, optimizer: Any, group: dict[str, Any], path: str, home: str) -> None:
        super()._group(optimizer, group, path, home)
        for parameter in group["params"]:
            self._state(optimizer, group, parameter, f"{path}.state[{self.path_of(parameter)}]")


class _Version2(_BeforeVersion3):
    def _class(self, kind: type) -> str:
        if ORIGINAL in vars(kind) and id(kind) not in self._paths:
            self.probes.append(Probe(attribute_ids, kind))
            kind = _class_in_version_2(kind)
        return super()._class(kind)


class _Version1(_BeforeVersion3):
    _transparent = ("argparse", "collections", "contextlib")
    _enum = _option = _opaque = _accumulators = _BeforeVersion3._skip

    def __init__(self, marked: Mapping[str, Dims]) -> None:
        super().__init__()
        self.dynamic, self.has_gradients, self._postponed = dict(marked), True, None

    def _never(self, *_: Any, **__: Any) -> bool:
        return False

    _is_left_out_of_key = _goes_last = _may_vary_in_size = _never

    def read(self, what: sources.Read) -> None:
        super().read(what)
        if isinstance(what, sources.SourceFile):
            self.notes[f"source of {what.module}"] = code.source_hash(what.module)

    def _behind(self, value: Any) -> Any:
        return value

    def _extension(self, value: Any, path: str) -> None:
        pass

    def _insides(self, value: Any, path: str) -> None:
        match value:
            case functools.partial():
                self.visit((value.func, value.args, tuple(value.keywords.items())), f"{path}.partial")
                self._find_homes(value.keywords, f"{path}.partial[2]")
            case functools.partialmethod():
                self.visit(value.func, f"{path}()")
            case contextvars.ContextVar():
                self._follow(value, lambda each: each.get(None), f"{path}.get()")
            case types.MappingProxyType():
                self.visit(tuple(value.items()), f"{path}.items()")
            case np.ndarray() | bytearray() | array.array():
                self._probe(path, buffer_text, value)
            case _ if isinstance(value, (*VIEWS_OF_DICTS, memoryview)):
                self._instance(value, path)
            case _:
                super()._insides(value, path)

    def _is_library_class(self, kind: type) -> bool:
        return code.is_library(kind.__module__)

    def _module(self, module: torch.nn.Module, path: str) -> None:
        self._unfinished = None  # each module was finished before the next
        super()._module(module, path)

    def _backward_switches(self, unit: fsdp.Unit, path: str) -> None:
        if not (unit.syncs and unit.frees_after_backward):
            super()._backward_switches(unit, path)

    def _fields(self, owner: Any, names: tuple[str, ...], path: str) -> None:
        if names != (fsdp.UNREDUCED,) or getattr(owner, fsdp.UNREDUCED) is not None:
            super()._fields(owner, names, path)

    def _reduce_dtype(self, unit: fsdp.Unit, parameter: fsdp.ShardedParameter) -> torch.dtype | None:
        return unit.policy.reduce_dtype


def _class_in_version_2(kind: type) -> type:
    """The class of a compiled module, as that release made it."""
    ids, made = _classes_in_version_2.get(kind, (None, kind))
    if ids != attribute_ids(kind):
        original, options = vars(kind)[ORIGINAL], type("Options", (), {"__module__": "onerank.step"})()
        members = _members_in_version_2()(original, options, None, original.forward)
        if not is_ours(vars(kind).get("forward")):  # as under DDP, which stays eager around the module that it wraps
            del members["forward"]
        members |= {ORIGINAL: original, "__qualname__": kind.__qualname__, **class_attributes(kind)}
        made = type(original)(kind.__name__, (original,), members)
        _classes_in_version_2[kind] = attribute_ids(kind), made
    return made


@functools.cache
def _members_in_version_2() -> Any:
    namespace: dict[str, Any] = {"__name__": "onerank.module"}
    exec(compile(_MEMBERS_IN_VERSION_2, "<version 2>", "exec", dont_inherit=True), namespace)
    return namespace["_instance"]


def _without_our_commands(guards: Guards) -> Guards:
    """Version 1 took the code of `onerank precompile` for the user's, wherever a trace ran through it."""
    reads = tuple(each for each in guards.reads if not _OWN_PATH.match(_place_of(each)))
    if len(reads) == len(guards.reads):
        return guards
    facts, moved = {}, dict[str, str]()
    for path, fact in guards.read_facts.items():
        if _OWN_PATH.match(path):
            continue
        if fact.startswith(_SAME) and _OWN_PATH.match(first := fact.removeprefix(_SAME)):
            # A module that our code named before the user's did.
            fact = _SAME + moved[first] if moved.setdefault(first, path) != path else guards.read_facts.get(first, fact)
        facts[path] = fact
    pins = {path: each for path, each in guards.pins.items() if not _OWN_PATH.match(path)}
    return dataclasses.replace(guards, reads=reads, read_facts=facts, pins=pins)


def _place_of(read: sources.Read) -> str:
    match read:
        case sources.Global(module, _) | sources.Import(module) | sources.SourceFile(module):
            return module
        case sources.Attribute(path, _) | sources.AttributeNames(path) | sources.CachedCall(path, _):
            return path
    return ""
