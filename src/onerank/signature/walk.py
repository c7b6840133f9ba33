"""Walks Python values, and writes down facts about them under readable paths. It changes nothing.

Functions and containers are walked whole. Other objects, classes and Python modules are
lazy: a program lists the attributes of them that its trace *read*, and `read` walks just those.
"""

import array
import collections
import contextvars
import enum
import functools
import gc
import importlib
import inspect
import logging
import operator
import os
import queue
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from onerank._torch import fsdp, triton
from onerank._torch.overrides import stock_code, unswitched
from onerank.program import sources
from onerank.program.program import digest
from onerank.signature import code, limits, own, patches
from onerank.signature.holders import ABSENT, Fields, Slot, attributes_if_any, attributes_of, items_of
from onerank.signature.memoised import is_memoised
from onerank.signature.routes import Computed, Link, Probe
from onerank.signature.values import (
    SELECTORS,
    VIEWS_OF_DICTS,
    behind_proxy,
    buffer_text,
    class_name,
    current_value,
    held_by,
    is_extended,
    is_inert,
    is_number,
    names_of,
    opaque_text,
    pickled_text,
    plain_text,
    script_text,
)

_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_POSTPONED = (dict, list, set, collections.OrderedDict, collections.defaultdict, collections.deque)
_MODELS = torch.nn.Module, torch.optim.Optimizer
_NO_MODELS = frozenset([bool, int, float, str, tuple, list, dict, type(None), torch.Tensor, torch.dtype, torch.device])
_BOOKKEEPING = ("_value_", "_name_", "__objclass__", "_sort_order_", "_inverted_", "func", "args", "keywords")


class CompiledCallable:
    """It stands for `fn`. The walk, like a trace, looks through it."""

    fn: Callable[..., Any]

    def is_traced(self) -> bool:
        """Capture overrides this, so that a step called by another step becomes part of it."""
        return False


class Walk:
    """A change to the facts needs a new format version, and a way to give the old ones in `legacy`.

    The fast path takes an object for its like if their types, links, probes and walked containers agree. So each fact
    must follow from those, or else its object must be pinned.
    """

    pins_all = False
    _transparent: tuple[str, ...] = ("argparse", "collections", "contextlib", "weakref")  # standard, yet walked
    _enum_value = "_value_"

    def __init__(self) -> None:
        self.notes: dict[str, str] = {}
        self.numbers: dict[str, int | float] = {}
        self.objects: dict[str, Any] = {}
        self.revisited: dict[str, tuple[str, ...]] = {}  # an object's further paths, by its first
        self.namespaces: dict[str, dict[str, Any]] = {}
        self.results: dict[sources.Read, Any] = {}  # of memoised calls
        self.plain: set[str] = set()  # the paths whose facts are their values
        self.unread: set[str] = set()  # containers that the step only writes to
        self._postponed: list[str] | None = []  # containers, until `Contents` is read
        self.postponed_paths: set[str] = set()  # of all containers of that kind
        self._depth = 0
        # Where it all lies, for the fast path to look again and for capture to put fakes.
        self.containers: list[tuple[Any, str]] = []  # the mutable ones that were walked whole, with their paths
        self.lookups: list[Slot] = []  # single entries of other containers
        self.homes: dict[str, Slot] = {}  # of numbers and tuples, whose identity says nothing
        self.tensor_homes: dict[str, Slot] = {}
        self.links: list[Link] = []
        self.probes: list[Probe] = []
        self.pinned: list[Any] = []  # objects that no other can stand for
        self.instances: list[Any] = []  # whose class and `__dict__` may be swapped
        self.lazy: list[str] = []  # the paths of what counts only as far as it is read
        self.opaque: set[str] = set()  # the paths of objects whose insides cannot be seen
        self.pickled: set[str] = set()  # of those whose insides can be seen only by pickling them
        self.strings: set[str] = set()
        self.int_keys: set[int] = set()  # of dicts and sets
        self.hashed: set[types.CodeType] = set()
        self._paths: dict[int, str] = {}

    def path_of(self, value: Any) -> str | None:
        return self._paths.get(id(value))

    def read(self, what: sources.Read) -> None:
        """Visit one thing that a trace read. If this call lacks it, the facts will differ."""
        match what:
            case sources.Global(module, name):
                if (namespace := self.namespace(module)) is not None:
                    self.objects[sources.GLOBALS.format(module)] = namespace
                    self._look_up(namespace, name, f"{module}::{name}")
            case sources.Attribute(path, name):
                owner = self.objects.get(path)
                holder = Fields(owner, (name,)) if isinstance(owner, type) else attributes_if_any(owner)
                if holder is not None:
                    self._look_up(holder, name, f"{path}.{name}")
            case sources.AttributeNames(path):
                if isinstance(owner := self.objects.get(path), type) or attributes_if_any(owner) is not None:
                    self._probe(f"{path}.__dict__", lambda each: str(list(attributes_of(each))), owner)
            case sources.Import(module):
                if self.namespace(module) is not None:
                    self._follow(None, functools.partial(sys.modules.get, module), f"import {module}")
            case sources.CachedCall(path, args):
                if path in self.objects:
                    self.results[what] = self._follow(self.objects[path], lambda each: each(*args), f"{path}{args}")
            case sources.Contents(unread):
                postponed, self._postponed, self.unread = self._postponed, None, set(unread)
                for path in postponed or ():
                    self._contents(self.objects[path], path)
            case sources.LibraryNames(module, owner, names):
                self._library_names(module, owner, names)
            case sources.LogLevel(path, name):
                if logger := self.objects.get(path) if path else logging.getLogger(name):
                    self.pinned.append(logger)
                    self._probe(f"the level of the logger {name!r}", _level_text, logger)
            case sources.Identity(path):
                self.notes[f"id({path})"] = str(id(self.objects.get(path)))
                self.probes += [Probe(id, self.objects[path])] if path in self.objects else []
            case sources.Environment(name):
                self.probes.append(Probe(getter := functools.partial(os.environ.get, name)))
                self.notes[f"os.environ[{name!r}]"] = "unset" if getter() is None else f"hash {digest(getter())}"
            case sources.SourceFile(module):
                self.notes[f"source of {module}"] = code.source_hash(module) + code.edits_since_import(module)
            case _:
                raise TypeError(f"unknown read {what}")

    def namespace(self, module: str) -> dict[str, Any] | None:
        if module not in self.namespaces:
            try:
                self.namespaces[module] = vars(importlib.import_module(module))
            except (ImportError, TypeError, ValueError):
                return None
        return self.namespaces[module]

    def name_of_namespace(self, namespace: dict[str, Any]) -> str | None:
        """The name under which any process finds these globals. Code made by `exec` may borrow a module's name."""
        name = code.module_name(namespace.get("__name__"))
        while (found := self.namespace(name)) is not None and found is not namespace:
            name += "'"
        return None if found is None else name

    def visit(self, value: Any, path: str) -> None:
        """For a value that no link leads to."""
        self.pinned.append(value)
        self._enter(value, path)

    def _follow(self, owner: Any, function: Callable[..., Any], path: str) -> Any:
        """Visit what `function` gives for `owner`, or for no argument if that is None."""
        self._enter(value := self._link(owner, function, path), path)
        return value

    def _link(self, owner: Any, function: Callable[..., Any], path: str = "") -> Any:
        self.links.append(link := Link(Computed(owner), function, Probe(function, owner).result(), path))
        return link.value

    def _enter(self, value: Any, path: str) -> None:
        self._depth += 1
        limits.check_extent(len(self.notes), self._depth, path)
        if (real := unswitched(self._behind(value))) is not value:
            self.pinned += value, real
        self._visit(real, path)
        self._extension(real, path)
        self._depth -= 1

    def _behind(self, value: Any) -> Any:
        return behind_proxy(value)

    def _extension(self, value: Any, path: str) -> None:
        if isinstance(value, int | float | str | tuple) and is_extended(value) and not isinstance(value, enum.Enum):
            self.notes[f"the class of {path}"] = self._class(type(value))
            self._own_attributes(value, path)

    def _visit(self, value: Any, path: str) -> None:
        if is_number(value):
            self.notes[path] = "a float" if isinstance(value, float) else "an int"
            self.numbers[path] = float(value) if isinstance(value, float) else int(value)
        elif (first := self._paths.get(id(value))) is not None:
            self.notes[path] = f"the same object as {first}"
            self.revisited[first] = *self.revisited.get(first, ()), path
        elif (text := plain_text(value)) is not None:
            self.notes[path] = text
            self.plain.add(path)
            if isinstance(value, str):
                self.strings.add(value)
            if isinstance(value, enum.Enum) and not code.is_library(type(value).__module__):
                self._enum(value, path)
        elif isinstance(value, type):
            self.notes[path] = self._class(value)
        elif isinstance(value, tuple | frozenset):
            self._immutable(value, path)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
            self._method(value, path)
        elif isinstance(value, CompiledCallable):
            self._follow(value, operator.attrgetter("fn"), path)
        else:
            self._paths[id(value)], self.objects[path] = path, value
            self._object(value, path)

    def _enum(self, member: enum.Enum, path: str) -> None:
        self._paths[id(member)], self.objects[path] = path, member
        self._class(type(member))
        self._look_up(Fields(member, (self._enum_value,)), self._enum_value, f"{path}.value")
        self._own_attributes(member, path)

    # Containers.

    def _object(self, value: Any, path: str) -> None:
        if isinstance(value, types.FunctionType):
            return self._function(value, path)
        self.notes[path] = self._class(type(value))
        self._insides(value, path)

    def _insides(self, value: Any, path: str) -> None:
        match value:
            case _ if isinstance(value, VIEWS_OF_DICTS):
                self._follow(value, lambda view: gc.get_referents(view)[0], f"{path}.mapping")
            case dict() | list() | collections.deque() | set():
                if is_left_out_of_key(value):
                    self.postponed_paths.add(path)
                if self._postponed is not None and path in self.postponed_paths:
                    self._postponed.append(path)
                else:
                    self._contents(value, path)
            case types.ModuleType():
                self.notes[path] = f"module {code.module_name(value.__name__)}"
                self.pinned.append(value)
                if not code.is_library(value.__name__):
                    self.lazy.append(path)
            case types.SimpleNamespace() | threading.local():
                self._entries(vars(value), path, lambda name: f"{path}.{name}")
            case functools.partial() | functools.partialmethod():
                self._follow(value, operator.attrgetter("func", "args", "keywords"), f"{path}.partial")
                self._own_attributes(value, path)
            case _ if isinstance(value, SELECTORS):
                self._follow(value, held_by, f"{path}.arguments")
            case staticmethod() | classmethod():
                self._follow(value, operator.attrgetter("__func__"), f"{path}()")
            case functools.cached_property():
                self._follow(value, operator.attrgetter("func"), f"{path}()")
            case property():
                self._follow(value, operator.attrgetter("fget", "fset"), f"{path}()")
            case weakref.ref():
                self._follow(value, operator.call, f"{path}()")
            case contextvars.ContextVar():
                self._follow(value, current_value, f"{path}.get()")
            case np.ndarray() if value.dtype.hasobject:
                self._probe(f"{path}.shape", lambda each: str(each.shape), value)
                self._follow(value, lambda each: tuple(each.flat), f"{path}.flat")
            case np.ndarray() | bytearray() | array.array() | memoryview():
                self._own_attributes(value, path)
                self._probe(path, buffer_text, value)
            case _:
                self._instance(value, path)

    def _own_attributes(self, value: Any, path: str) -> None:
        """Those that are not its base class's bookkeeping."""
        self.probes.append(Probe(_own_names, value))
        self._entries(Fields(value, _own_names(value)), path, lambda name: f"{path}.{name}")

    def _contents(self, container: Any, path: str) -> None:
        if path in self.unread:
            return self.probes.append(Probe(is_left_out_of_key, container))
        limits.check_length(container, path)
        if isinstance(container, set):
            self.containers.append((container, path))
            return self._members(container, path)
        if isinstance(container, dict):
            self._dict(container, path)
        else:
            self._entries(container, path, lambda index: f"{path}[{index}]")
        self._subclass_attributes(container, path)
        self._option(container, path)

    def _option(self, container: Any, path: str) -> None:
        if isinstance(container, collections.defaultdict | collections.deque):
            option = "default_factory" if isinstance(container, dict) else "maxlen"
            self._look_up(Fields(container, (option,)), option, f"{path}.{option}")

    def _entry(self, holder: Any, key: Any, value: Any, path: str) -> None:
        if value is ABSENT:
            return self.links.append(Link(holder, key, value, ""))
        if is_number(value) or isinstance(value, tuple):
            self.homes[path] = Slot(holder, key, path)
        elif isinstance(value, torch.Tensor):
            self.tensor_homes[path] = Slot(holder, key, path)
        self.links.append(Link(holder, key, value, path))
        self._enter(value, path)

    def _entries(self, holder: Any, path: str, name: Callable[[Any], str]) -> None:
        self.containers.append((holder, path))
        for key, value in items_of(holder):
            self._entry(holder, key, value, name(key))

    def _dict(self, mapping: dict[Any, Any], path: str) -> None:
        self.int_keys.update(key for key in mapping if type(key) is int)
        if all(plain_text(key) is not None for key in mapping):
            return self._entries(mapping, path, lambda key: f"{path}[{plain_text(key)}]")
        self.containers.append((mapping, path))
        self._follow(mapping, lambda each: tuple(items_of(each)), f"{path}.items()")
        self._find_homes(mapping, f"{path}.items()")

    def _find_homes(self, mapping: dict[Any, Any], path: str) -> None:
        """For a dict that was visited as a tuple of pairs."""
        for index, (key, value) in enumerate(items_of(mapping)):
            if is_number(value) or isinstance(value, tuple):
                home = f"{path}[{index}][1]"
                self.homes[home] = Slot(mapping, key, home)
                self.links.append(Link(mapping, key, value, home))

    def _members(self, members: Any, path: str) -> None:
        """Visit a set in an order that every process shares."""
        self.int_keys.update(each for each in members if type(each) is int)
        if all(plain_text(each) is not None for each in members):
            self.notes[f"{path} members"] = plain_text(str(sorted(map(str, map(plain_text, members))))) or ""
            self._link(members, tuple)
        else:
            names = [self.path_of(each) or plain_text(each) or _rough_name(each) for each in members]
            order = sorted(range(len(names)), key=names.__getitem__)
            self._follow(members, functools.partial(_in_order, order), f"{path} members")

    def _immutable(self, value: Any, path: str) -> None:
        limits.check_length(value, path)
        self.notes[path] = f"{self._class(type(value))} of {len(value)}"
        if isinstance(value, frozenset):
            return self._members(value, path)
        for index, item in enumerate(value):
            self._enter(item, f"{path}[{index}]")

    def _look_up(self, holder: Any, name: str, path: str) -> None:
        if path in self.notes:
            return
        self.lookups.append(slot := Slot(holder, name, path))
        if (value := slot.get()) is ABSENT:
            self.notes[path] = "absent"
        self._entry(holder, name, value, path)

    def _probe(self, path: str, describe: Callable[..., str], subject: Any = None) -> None:
        self.probes.append(probe := Probe(describe, subject))
        self.notes[path] = probe.result()

    # Code and objects.

    def _function(self, function: types.FunctionType, path: str) -> None:
        if not own.is_ours(function):
            return self._hashed_function(function, path)
        self.notes[path] = own.function_text(function)
        self.links.append(link := Link(vars(function), "__wrapped__", vars(function).get("__wrapped__", ABSENT), ""))
        self._enter(None if link.value is ABSENT else link.value, f"{path}.__wrapped__")

    def _hashed_function(self, function: types.FunctionType, path: str) -> None:
        module, body = code.module_name(function.__globals__.get("__name__")), stock_code(function)
        self.notes[path] = f"function {body.co_qualname} with source code hash {code.code_hash(body)}"
        if code.is_library(module):
            self.notes[path] += f" in {module}"
            self.links.append(Link(Fields(function, ()), "__defaults__", function.__defaults__, f"{path}.__defaults__"))
            self._enter(function.__defaults__, f"{path}.__defaults__")
        else:
            self.hashed.add(body)
            while self.namespaces.setdefault(module, function.__globals__) is not function.__globals__:
                module += "'"
            self._entries(Fields(function, ("__defaults__", "__kwdefaults__")), path, lambda name: f"{path}.{name}")
            self._entries(vars(function), path, lambda name: f"{path}.{name}")
        for name, cell in zip(body.co_freevars, function.__closure__ or ()):
            if self._paths.setdefault(id(cell), home := f"{path}.<{name}>") is home:
                self.objects[f"{home} cell"] = cell
                self._entries(Fields(cell, ("cell_contents",)), home, lambda _, home=home: home)  # type: ignore[misc]

    def _method(self, method: Any, path: str) -> None:
        owner = method.__self__
        self.notes[path] = f"method {opaque_text(method)}"
        if fsdp.is_state(owner) or isinstance(owner, types.ModuleType):
            return self.pinned.append(method)
        self.probes.append(Probe(names_of, method))
        if isinstance(method, types.MethodType):
            self._follow(method, operator.attrgetter("__func__"), f"{path}.__func__")
        is_self = path == "<step>" and "self" not in self.notes
        self._follow(method, operator.attrgetter("__self__"), "self" if is_self else f"{path}.__self__")

    def _library_names(self, module: str, qualified_name: str, names: tuple[str, ...]) -> None:
        if (owner := patches.owner_named(module, qualified_name)) is None:
            return
        for name in names:
            value, path = patches.look_up(owner, name), ".".join(filter(None, (module, qualified_name, name)))
            if patches.is_foreign(value):
                self.visit(value, path)
            elif other := patches.other_name(value, name):
                self.notes[path] = f"the function {other}"
        if present := [name for name in names if patches.look_up(owner, name) is not None]:
            self.probes.append(Probe(operator.attrgetter(*present), owner))

    def _class(self, kind: type) -> str:
        if own.ORIGINAL in vars(kind) and id(kind) not in self._paths:
            self.probes.append(Probe(own.attribute_ids, kind))
        name = class_name(kind)
        if all(map(self._is_library_class, kind.__mro__)):
            if issubclass(kind, torch.nn.Module) and id(kind) not in self._paths:  # its `forward` may be patched
                self._paths[id(kind)] = f"class {name}"
                owner = next(base for base in kind.__mro__ if "forward" in vars(base))
                self._look_up(Fields(owner, ("forward",)), "forward", f"class {name}.forward")
            return name
        if id(kind) not in self._paths:
            path = f"class {name}"
            while path in self.objects:
                path += "'"
            self._paths[id(kind)], self.objects[path] = path, kind
            self._probe_class(kind, path)
            self.notes[f"{path} bases"] = ", ".join(map(self._class, kind.__bases__))
            self.lazy.append(path)
        return name

    def _is_library_class(self, kind: type) -> bool:
        return patches.is_library_class(kind)

    def _class_attributes(self, kind: type) -> dict[str, Any]:
        return own.class_attributes(kind)

    def _probe_class(self, kind: type, path: str) -> None:
        """A new attribute may override one that the trace read from a base."""
        names = own.readable_attributes(self._class_attributes(kind))
        self.notes[path] = f"attributes with hash {digest(sorted(names))}"
        self.probes.append(Probe(lambda each: (*vars(each), each.__bases__), kind))

    def _instance(self, value: Any, path: str) -> None:
        kind = type(value)
        if is_memoised(value):
            self.pinned.append(value)
            self._follow(value, operator.attrgetter("__wrapped__"), f"{path}.__wrapped__")
            return None
        package = kind.__module__.partition(".")[0]
        is_standard = (
            package in sys.stdlib_module_names and package not in self._transparent and self._is_library_class(kind)
        )
        is_internal = (
            kind.__module__.startswith(("torch._", "numpy")) or fsdp.is_state(value) or triton.is_kernel(value)
        )
        if is_standard or is_native(kind) or is_internal:
            self.notes[path] += f" {opaque_text(value)}"
            self.pinned += [value] * callable(value)
            return self._opaque(value, path)
        slots = [name for base in kind.__mro__ for name, each in vars(base).items() if _is_slot(name, each)]
        if slots:
            self._entries(Fields(value, tuple(slots)), path, lambda name: f"{path}.{name}")
        if not kind.__dictoffset__:
            return None
        self.instances.append(value)
        self.probes.append(Probe(_names_of_models, value))
        for name in _names_of_models(value):  # these tell pipeline stages apart
            self.read(sources.Attribute(path, name))
        self.lazy.append(path)

    def _opaque(self, value: Any, path: str) -> None:
        """Fail closed: take what pickling would keep of it, or else have the trace warn."""
        if is_inert(value) or fsdp.is_state(value) or triton.is_kernel(value):
            return
        if isinstance(value, torch.jit.ScriptFunction):
            self.notes[f"{path}.graph"] = script_text(value)
        elif isinstance(value, queue.Queue | threading.Event):
            self.lazy.append(path)
        elif pickled_text(value) is None:
            self.opaque.add(path)
            self.pinned.append(value)
        else:
            self.pickled.add(path)
            if isinstance(value, inspect.Signature):  # which never changes, and is slow to pickle
                self.notes[f"{path} state"] = pickled_text(value) or "unknown"
                self.pinned.append(value)
            else:
                self._probe(f"{path} state", lambda each: pickled_text(each) or "unknown", value)

    def _subclass_attributes(self, value: Any, path: str) -> None:
        if (table := getattr(value, "__dict__", value)) is not value:
            self._entries(table, path, lambda name: f"{path}.{name}")


def is_left_out_of_key(container: Any) -> bool:
    """A step may only write to it, which shows once it is traced. Modules stay in: they tell pipeline stages apart."""
    items = container.values() if isinstance(container, dict) else container
    return type(container) in _POSTPONED and not isinstance(next(iter(items), None), _MODELS)


def _names_of_models(owner: Any) -> list[str]:
    if _NO_MODELS.issuperset(map(type, (table := attributes_of(owner)).values())):
        return []
    return [name for name, attribute in list(table.items()) if isinstance(attribute, _MODELS)]


def _own_names(value: Any) -> tuple[str, ...]:
    return tuple(name for name in getattr(value, "__dict__", ()) if name not in _BOOKKEEPING)


def _in_order(order: list[int], members: Any) -> tuple[Any, ...] | None:
    return tuple(map(list(members).__getitem__, order)) if len(members) == len(order) else None


def _level_text(logger: logging.Logger) -> str:
    return str([logger.getEffectiveLevel(), logger.disabled, logging.root.manager.disable])


def is_native(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE_TYPE) or "pybind11" in type(kind).__name__


def _rough_name(value: Any) -> str:
    return getattr(value, "__qualname__", None) or type(value).__qualname__


def _is_slot(name: str, attribute: Any) -> bool:
    return isinstance(attribute, types.MemberDescriptorType) and not name.startswith("__")
