"""Walks Python values, and writes down facts about them under readable paths.

Functions and containers are walked whole. Other objects, classes and Python modules are only
noted: a program lists the attributes of them that its trace *read*, and `read` walks just those.
"""

import array
import collections
import contextvars
import functools
import importlib
import operator
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from onerank._torch import fsdp, triton
from onerank._torch.overrides import stock_code
from onerank.artifact.program import Recipe, digest
from onerank.signature import code
from onerank.signature.holders import ABSENT, Fields, Items, items_of
from onerank.signature.values import buffer_text, class_name, is_number, opaque_text, plain_text

_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


class Wrapper:
    """A callable that stands for `fn`. The walk, like a trace, looks through it."""

    fn: Callable[..., Any]

    def is_traced(self) -> bool:
        """Capture overrides this, so that a step called by another step becomes part of it."""
        return False


class Walk:
    """Each `visit` returns the value to put in the place of the one visited, which only capture changes."""

    def __init__(self) -> None:
        self.notes: dict[str, str] = {}
        self.numbers: dict[str, int | float] = {}
        self.objects: dict[str, Any] = {}
        self.revisited: set[str] = set()
        self.namespaces: dict[str, dict[str, Any]] = {}
        self.results: dict[tuple[Any, ...], Any] = {}  # of the memoised calls that were read
        # What to look at again to learn that nothing has changed.
        self.holders: list[Any] = []
        self.homes: dict[str, tuple[Any, Any]] = {}  # of numbers
        self.lookups: list[tuple[Any, Any]] = []
        self.probes: list[Callable[[], Any]] = []
        self._paths: dict[int, str] = {}

    def path_of(self, value: Any) -> str | None:
        return self._paths.get(id(value))

    def read(self, what: Recipe) -> None:
        """Visit one thing that a trace read."""
        match what:
            case ["global", module, name] if (namespace := self.namespace(module)) is not None:
                self._look_up(namespace, name, f"{module}::{name}")
            case ["attribute", path, name] if path in self.objects:
                owner = self.objects[path]
                holder = Fields(owner, (name,)) if isinstance(owner, type) else attributes_of(owner)
                self._look_up(holder, name, f"{path}.{name}")
            case ["attributes", path] if path in self.objects:
                table = attributes_of(self.objects[path])
                self._probe(f"{path}.__dict__", lambda: str(list(table)))
            case ["import", module] if self.namespace(module) is not None:
                self.visit(sys.modules.get(module), f"import {module}")
            case ["call", path, *args] if path in self.objects:  # of a memoised function
                call = functools.partial(self.objects[path], *args)
                self.probes.append(lambda: id(call()))
                self.results[path, *args] = self.visit(call(), f"{path}{tuple(args)}")
            case ["environment", name]:
                self.probes.append(getter := functools.partial(os.environ.get, name))
                self.notes[f"os.environ[{name!r}]"] = "unset" if getter() is None else f"hash {digest(getter())}"
            case ["source", module]:
                self.notes[f"source of {module}"] = code.source_hash(module)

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

    def visit(self, value: Any, path: str) -> Any:
        if is_number(value):
            self.notes[path] = "a float" if isinstance(value, float) else "an int"
            return self.number(float(value) if isinstance(value, float) else int(value), path, value)
        if (first := self._paths.get(id(value))) is not None:
            self.notes[path] = f"the same object as {first}"
            self.revisited.add(first)
            return self.replacement(value)
        if (text := plain_text(value)) is not None:
            self.notes[path] = text
            return value
        match value:
            case type():
                self.notes[path] = self._class(value)
            case tuple() | frozenset():
                return self._immutable(value, path)
            case types.MethodType() | types.BuiltinMethodType() | types.MethodWrapperType():
                return self._method(value, path)
            case Wrapper():
                self.visit(value.fn, path)
            case _:
                self._paths[id(value)], self.objects[path] = path, value
                return self._object(value, path)
        return value

    # The points at which capture steps in.

    def number(self, value: int | float, path: str, original: Any) -> Any:
        self.numbers[path] = value
        return original

    def replacement(self, value: Any) -> Any:
        return value

    def original(self, value: Any) -> Any:
        """What `value` replaces, in a container that was reached earlier by another path."""
        return value

    def opened(self, holder: Any, path: str) -> None:
        """Called before any entry of a mutable container is visited."""

    def opened_buffer(self, buffer: Any, path: str) -> None:
        """Called for memory that is hashed whole."""

    def replace(self, holder: Any, key: Any, value: Any) -> None:
        raise NotImplementedError

    def replace_all(self, holder: Any, items: Items) -> None:
        raise NotImplementedError

    def noted(self, value: Any, path: str) -> Any:
        """Called for an object, class or Python module whose attributes count only once they are read."""
        return value

    def opaque(self, value: Any, path: str) -> Any:
        """Called for an object whose insides cannot be seen."""
        return value

    def hashed(self, function_code: types.CodeType) -> None:
        """Called for code whose hash is among the facts."""

    # Containers.

    def _object(self, value: Any, path: str) -> Any:
        if isinstance(value, types.FunctionType):
            return self._function(value, path)
        self.notes[path] = self._class(type(value))
        match value:
            case dict():
                self._dict(value, path)
                return self._subclass_attributes(value, path)
            case list() | collections.deque():
                self._entries(value, path, lambda index: f"{path}[{index}]")
                return self._subclass_attributes(value, path)
            case set():
                self._open(value, path)
                if (members := self._members(value, path)) is not None:
                    self.replace_all(value, list(enumerate(members)))
            case types.ModuleType():
                self.notes[path] = f"module {code.module_name(value.__name__)}"
                return value if code.is_library(value.__name__) else self.noted(value, path)
            case types.SimpleNamespace() | threading.local():
                self._entries(vars(value), path, lambda name: f"{path}.{name}")
            case functools.partial():
                parts = value.func, value.args, tuple(value.keywords.items())
                if (new := self.visit(parts, f"{path}.partial")) is not parts:
                    return functools.partial(new[0], *new[1], **dict(new[2]))
            case staticmethod() | classmethod():
                self.visit(value.__func__, f"{path}()")
            case functools.cached_property() | functools.partialmethod():
                self.visit(value.func, f"{path}()")
            case property():
                self.visit((value.fget, value.fset), f"{path}()")
            case weakref.ref():
                if (new := self.visit(value(), f"{path}()")) is not value():
                    return weakref.ref(new)
            case contextvars.ContextVar():
                self.probes.append(lambda: id(value.get(None)))
                self.visit(value.get(None), f"{path}.get()")
            case types.MappingProxyType():
                self.visit(tuple(value.items()), f"{path}.items()")
            case np.ndarray() | bytearray() | array.array():
                self._probe(path, functools.partial(buffer_text, value))
                self.opened_buffer(value, path)
            case _:
                return self._instance(value, path)
        return value

    def _open(self, holder: Any, path: str) -> None:
        self.holders.append(holder)
        self.opened(holder, path)

    def _entry(self, holder: Any, key: Any, value: Any, path: str) -> None:
        if is_number(value):
            self.homes[path] = holder, key
        if (new := self.visit(value, path)) is not value:
            self.replace(holder, key, new)

    def _entries(self, holder: Any, path: str, name: Callable[[Any], str]) -> None:
        self._open(holder, path)
        for key, value in items_of(holder):
            if value is not ABSENT:
                self._entry(holder, key, value, name(key))

    def _dict(self, mapping: dict[Any, Any], path: str) -> None:
        if all(plain_text(key) is not None for key in mapping):
            return self._entries(mapping, path, lambda key: f"{path}[{plain_text(key)}]")
        self._open(mapping, path)
        items = tuple(items_of(mapping))
        if (new := self.visit(items, f"{path}.items()")) is not items:
            self.replace_all(mapping, list(new))

    def _members(self, members: Any, path: str) -> list[Any] | None:
        """Visit a set in an order that every process shares. Returns its new members, if any changed."""
        if all(plain_text(each) is not None for each in members):
            self.notes[f"{path} members"] = plain_text(str(sorted(map(str, map(plain_text, members))))) or ""
            return None
        ordered = tuple(sorted(members, key=lambda each: self.path_of(each) or plain_text(each) or _rough_name(each)))
        new = self.visit(ordered, f"{path} members")
        return None if new is ordered else list(new)

    def _immutable(self, value: Any, path: str) -> Any:
        self.notes[path] = f"{self._class(type(value))} of {len(value)}"
        if isinstance(value, frozenset):
            return value if (members := self._members(value, path)) is None else frozenset(members)
        new = [self.visit(item, f"{path}[{index}]") for index, item in enumerate(value)]
        if all(map(operator.is_, new, value)):
            return value
        return tuple.__new__(type(value), new) if hasattr(value, "_fields") else type(value)(new)

    def _look_up(self, holder: Any, name: str, path: str) -> None:
        if path in self.notes:
            return
        self.lookups.append((holder, name))
        self.opened(holder, path.removesuffix(name).rstrip(".:"))
        value = holder.get(name) if isinstance(holder, Fields) else holder.get(name, ABSENT)
        if value is ABSENT:
            self.notes[path] = "absent"
        else:
            self._entry(holder, name, value, path)

    def _probe(self, path: str, describe_now: Callable[[], str]) -> None:
        self.probes.append(describe_now)
        self.notes[path] = describe_now()

    # Code and objects.

    def _function(self, function: types.FunctionType, path: str) -> Any:
        module, body = code.module_name(function.__globals__.get("__name__")), stock_code(function)
        self.notes[path] = f"function {body.co_qualname} with source code hash {code.code_hash(body)}"
        if code.is_library(module):
            self.notes[path] += f" in {module}"
            self.visit(function.__defaults__, f"{path}.__defaults__")
        else:
            self.hashed(body)
            while self.namespaces.setdefault(module, function.__globals__) is not function.__globals__:
                module += "'"
            self._entries(Fields(function, ("__defaults__", "__kwdefaults__")), path, lambda name: f"{path}.{name}")
            self._entries(vars(function), path, lambda name: f"{path}.{name}")
        for name, cell in zip(body.co_freevars, function.__closure__ or ()):
            if self._paths.setdefault(id(cell), home := f"{path}.<{name}>") is home:
                self.objects[f"{home} cell"] = cell
                self._entries(Fields(cell, ("cell_contents",)), home, lambda _, home=home: home)  # type: ignore[misc]
        return function

    def _method(self, method: Any, path: str) -> Any:
        owner = method.__self__
        self.notes[path] = f"method {opaque_text(method)}"
        if fsdp.is_state(owner) or isinstance(owner, types.ModuleType):
            return method
        if isinstance(method, types.MethodType):
            self.visit(method.__func__, f"{path}.__func__")
        new = self.visit(owner, "self" if path == "<step>" and "self" not in self.notes else f"{path}.__self__")
        return method if new is owner else getattr(new, method.__name__)

    def _class(self, kind: type) -> str:
        name = class_name(kind)
        if code.is_library(kind.__module__) and all(code.is_library(base.__module__) for base in kind.__mro__):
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
            self.noted(kind, path)
        return name

    def _probe_class(self, kind: type, path: str) -> None:
        """A new attribute may override one that the trace read from a base."""
        names = [name for name, value in vars(kind).items() if not name.startswith("__") or callable(value)]
        self.notes[path] = f"attributes with hash {digest(sorted(names))}"
        self.probes.append(vars(kind).__len__)

    def _instance(self, value: Any, path: str) -> Any:
        kind = type(value)
        if hasattr(value, "cache_info") and hasattr(kind, "cache_clear"):  # made by functools.lru_cache
            self.visit(value.__wrapped__, f"{path}.__wrapped__")
            return self.opaque(value, path)
        package = kind.__module__.partition(".")[0]
        is_standard = package in sys.stdlib_module_names and package not in ("argparse", "collections", "contextlib")
        is_native = kind.__flags__ & _IMMUTABLE_TYPE or "pybind11" in type(kind).__name__
        if (
            is_standard
            or is_native
            or triton.is_kernel(value)
            or kind.__module__.startswith(("torch._", "numpy"))
            or fsdp.is_state(value)
        ):
            self.notes[path] += f" {opaque_text(value)}"
            return self.opaque(value, path)
        slots = [name for base in kind.__mro__ for name, each in vars(base).items() if _is_slot(name, each)]
        if slots:
            self._entries(Fields(value, tuple(slots)), path, lambda name: f"{path}.{name}")
        if not kind.__dictoffset__:
            return self.opaque(value, path)
        for name, attribute in list(attributes_of(value).items()):
            if isinstance(attribute, torch.nn.Module | torch.optim.Optimizer):  # these tell pipeline stages apart
                self.read(["attribute", path, name])
        return self.noted(value, path)

    def _subclass_attributes(self, value: Any, path: str) -> Any:
        if not code.is_library(type(value).__module__) and (table := getattr(value, "__dict__", value)) is not value:
            self._entries(table, path, lambda name: f"{path}.{name}")
        return value


def attributes_of(owner: Any) -> dict[str, Any]:
    """`vars(owner)`, without running any of the owner's code."""
    return object.__getattribute__(owner, "__dict__")


def _rough_name(value: Any) -> str:
    return getattr(value, "__qualname__", None) or type(value).__qualname__


def _is_slot(name: str, attribute: Any) -> bool:
    return isinstance(attribute, types.MemberDescriptorType) and not name.startswith("__")
