"""Keeps onerank's own code out of guards, so that an artifact outlives the release that made it."""

import dataclasses
import functools
import re
import types
import weakref
from typing import Any

from onerank.program import sources
from onerank.program.program import Guards
from onerank.signature import code

ORIGINAL = "_onerank_original"  # on the class of a compiled module: the class that it was made from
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


def is_ours(value: Any) -> bool:
    """Whether it is a function of onerank's, or a descriptor that onerank has made."""
    inner = value.fget if isinstance(value, property) else value
    module = inner.__globals__.get("__name__") if isinstance(inner, types.FunctionType) else type(inner).__module__
    return code.is_onerank(module)


def function_text(function: types.FunctionType) -> str:
    """Only a public name stays the same from one release to the next."""
    return f"onerank.{function.__name__}" if function.__globals__["__name__"] == "onerank" else "a function of onerank"


def class_attributes(kind: type) -> dict[str, Any]:
    """Without those that onerank puts on the class of a compiled module."""
    if ORIGINAL not in vars(kind):
        return dict(vars(kind))
    return {name: each for name, each in vars(kind).items() if not name.startswith("_onerank") and not is_ours(each)}


def attribute_ids(kind: type) -> list[tuple[str, int]]:
    return [(name, id(each)) for name, each in class_attributes(kind).items()]


def class_in_version_2(kind: type) -> type:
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


def without_our_commands(guards: Guards) -> Guards:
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
