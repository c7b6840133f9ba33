"""Follows a trace to learn what it reads: globals, attributes, environment variables, and the code itself.

Each thing is walked, and so given its fakes, just before the code that reads it runs.
"""

import contextlib
import functools
import os
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from onerank._torch.overrides import Overrides
from onerank.capture import numbers
from onerank.capture.fakes import Fakes
from onerank.capture.rank_queries import RankQueries
from onerank.program import sources
from onerank.program.sources import Read
from onerank.signature import code
from onerank.signature.holders import ABSENT, attributes_of
from onerank.signature.topology import own_rank

_CALLED_BY_TORCH = ("forward", "step")
_UNREAD_NAMES = frozenset({"__builtins__", "__doc__", "__file__", "__loader__", "__path__", "__spec__", "__cached__"})


class Reads:
    def __init__(self, fakes: Fakes, ranks: RankQueries, overrides: Overrides) -> None:
        self._fakes, self._ranks, self._overrides = fakes, ranks, overrides
        self.found: dict[Read, None] = {}
        self.names_a_device = False
        self.on_line: Callable[[types.FrameType], None] | None = None
        self.on_noted: Callable[[Any, str], None] = lambda *_: None
        self.before_attribute: Callable[[Any, str], None] = lambda *_: None
        # All code that ran, and its module if it is the user's. Equal code may run under other globals.
        self._code: dict[tuple[int, int], tuple[types.CodeType, str | None]] = {}
        self._names = fakes.signature.strings  # which also gathers every name that the user's code mentions
        self._namespaces: list[
            tuple[Callable[[str], Read], dict[str, None]]
        ] = []  # classes and modules, with their unread names
        self._instances: dict[int, str] = {}
        self._unhooked: list[Any] = []
        self._hooked: set[type] = set()
        self._own_rank = own_rank()
        self._builtins = {**numbers.BUILTINS, "id": lambda value: id(fakes.original(value))}
        self._used_as_values: set[tuple[str, str]] = set()
        self._thread: int | None = None  # while the step's own code may be running
        self._importing: types.FrameType | None = None
        fakes.on_noted, fakes.on_memoised_call = self._note, self._call_memoised

    def follow(self, call: Callable[[], Any]) -> Any:
        tracer = sys.gettrace()
        with Overrides() as overrides:
            self._watch_environment(overrides)
            self._read_mentioned()
            self._thread = threading.get_ident()
            sys.settrace(self._on_call)
            try:
                result = call()
            finally:
                sys.settrace(tracer)
                self._thread = None
        hashed = {nested for each in self._fakes.signature.hashed for nested in code.nested_code(each)}
        for module in dict.fromkeys(module for ran, module in self._code.values() if module and ran not in hashed):
            self._read(sources.SourceFile(module))  # no walk leads to this code, so its file must vouch for it
        return result

    def _read(self, what: Read) -> None:
        if what in self.found:
            return
        self.found[what] = None
        thread, self._thread, tracer = self._thread, None, sys.gettrace()
        sys.settrace(None)
        try:
            self._fakes.read(what)
        finally:
            self._thread = thread
            sys.settrace(tracer)

    def _active(self) -> bool:
        return self._thread == threading.get_ident() and self._importing is None

    def _on_call(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if self._importing is not None:
            return None
        if frame.f_code.co_name == "_find_and_load":  # what a module does on import is no part of the step
            self._importing = frame
            return self._on_import_line
        if (key := (id(frame.f_code), id(frame.f_globals))) not in self._code:
            self._code[key] = frame.f_code, self._enter(frame)
        return self._on_line if self.on_line and self._code[key][1] else None

    def _on_import_line(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if event == "return":
            self._importing = None
        return self._on_import_line

    def _on_line(self, frame: types.FrameType, event: str, _: Any) -> Any:
        assert self.on_line
        self.on_line(frame)
        return self._on_line

    def _enter(self, frame: types.FrameType) -> str | None:
        """Read all that the code may name, and return its module if it is the user's."""
        body, namespace = frame.f_code, frame.f_globals
        module = code.module_name(namespace.get("__name__"))
        if code.is_library(module):
            return None
        self._names.update(body.co_names, [body.co_name], (each for each in body.co_consts if isinstance(each, str)))
        self._read_mentioned()  # this may be how the walk first meets the function, and so its globals
        if (found := self._fakes.signature.name_of_namespace(namespace)) is None:  # generated, as for a namedtuple
            return None
        module = found
        self.names_a_device |= code.names_a_device(body)
        if "globals" in body.co_names:
            self._namespaces.append(
                (
                    functools.partial(sources.Global, module),
                    dict.fromkeys(namespace.keys() - _UNREAD_NAMES - self._builtins.keys()),
                )
            )
        for name, is_only_called in code.global_names(body).items():
            if name not in _UNREAD_NAMES:
                self._read(sources.Global(module, name))
            if name in self._builtins:
                self._offer_builtin(module, namespace, name, is_only_called)
        for name in code.imported_modules(body, namespace.get("__package__")):
            if not code.is_library(name):
                self._read(sources.Import(name))
        self._read_mentioned()
        return module

    def _call_memoised(self, function: Any, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What a cache already holds is state like any other. Otherwise bypass it, so that it keeps no fake."""
        if kwargs or any(type(each) not in (int, str) for each in args) or not _is_cached(function, args):
            return function.__wrapped__(*args, **kwargs)
        self._read(call := sources.CachedCall(path, args))
        self._read_mentioned()
        return self._fakes.of(self._fakes.signature.results[call], f"{path}{args}")

    def _offer_builtin(self, module: str, namespace: dict[str, Any], name: str, is_only_called: bool) -> None:
        """Shadow a builtin with one that knows fakes, until code turns up that uses it as a value."""
        if name in namespace and namespace[name] is not self._builtins[name]:
            return
        if not is_only_called:
            self._used_as_values.add((module, name))
        shadow = ABSENT if (module, name) in self._used_as_values else self._builtins[name]
        if namespace.get(name, ABSENT) is not shadow:
            self._fakes.snapshots.take(namespace, module).put(name, shadow)

    def _read_mentioned(self) -> None:
        """Reads of a class or a Python module cannot be intercepted, so take every name that the code mentions."""
        for where, unread in self._namespaces:  # which grows meanwhile
            for name in sorted(self._names.intersection(unread)):
                if unread.pop(name, ABSENT) is not ABSENT:
                    self._read(where(name))
        while self._unhooked:  # only now, so that no hook is taken for the class's own method
            self._hook(type(instance := self._unhooked.pop()))
            self.on_noted(instance, self._instances[id(instance)])
            self._fakes.snapshots.accept_overrides(type(instance))

    def _note(self, value: Any, path: str) -> None:
        if isinstance(value, types.ModuleType):
            name = code.module_name(value.__name__)
            self._namespaces.append(
                (functools.partial(sources.Global, name), dict.fromkeys(vars(value).keys() - _UNREAD_NAMES))
            )
            self._fakes.snapshots.take(vars(value), name)
        elif isinstance(value, type):
            names = [name for name, each in vars(value).items() if not name.startswith("__") or callable(each)]
            self._names.update(name for name in names if name.startswith("__") or name in _CALLED_BY_TORCH)
            self._namespaces.append((functools.partial(sources.Attribute, path), dict.fromkeys(names)))
        else:
            self._instances[id(value)] = path
            self._unhooked.append(value)

    def _hook(self, kind: type) -> None:
        """Intercept attribute reads on the instances of one class."""
        if kind in self._hooked:
            return
        self._hooked.add(kind)
        stock_get: Any = kind.__getattribute__
        stock_set: Any = kind.__setattr__

        def get(owner: Any, name: str) -> Any:
            if id(owner) in self._instances and self._active():
                self._on_attribute(owner, name)
            return stock_get(owner, name)

        def set_(owner: Any, name: str, value: Any) -> None:
            if id(owner) in self._instances and self._active() and attributes_of(owner).get(name, ABSENT) is value:
                self._on_attribute(owner, name)  # a write that changes nothing now would on another call
            stock_set(owner, name, value)

        self._overrides.attribute(kind, "__getattribute__", get)
        self._overrides.attribute(kind, "__setattr__", set_)

    def _on_attribute(self, owner: Any, name: str) -> None:
        path, table = self._instances[id(owner)], attributes_of(owner)
        self.before_attribute(owner, name)
        if name == "__dict__":
            self._read(sources.AttributeNames(path))
        elif name.startswith("__") and name not in table:
            return
        given = self._fakes.snapshots.by_holder[id(table)].given
        for each in list(given) if name == "__dict__" else [name]:
            if table.get(each, ABSENT) is given.get(each, ABSENT):  # else the step wrote it first
                self._read(sources.Attribute(path, each))
        self._names.add(name)
        self._read_mentioned()

    def _watch_environment(self, overrides: Overrides) -> None:
        def get(environment: Any, name: str) -> str:
            if environment is os.environ and self._active() and _asked_by_user():
                self._read(sources.Environment(name))
                if name == "RANK" and stock_get(environment, name) == str(self._own_rank):
                    return str(int(self._ranks.rank()))
            return stock_get(environment, name)

        def set_(environment: Any, name: str, value: str) -> None:
            if self._active() and _asked_by_user():
                raise self._fakes.recorder.refuse(f"only one rank would set os.environ[{name!r}]. Set it outside.")
            stock_set(environment, name, value)

        stock_get = overrides.method(type(os.environ), "__getitem__", get)
        stock_set = overrides.method(type(os.environ), "__setitem__", set_)


class _NotCached(Exception):
    pass


def _is_cached(function: Any, args: tuple[Any, ...]) -> bool:
    """Ask a memoised function without letting it run."""

    def miss(*_: Any) -> None:
        raise _NotCached

    if not isinstance(function.__wrapped__, types.FunctionType):
        return False
    with Overrides() as overrides, contextlib.suppress(_NotCached):
        overrides.function(function, "__wrapped__", miss)
        function(*args)
        return True
    return False


def _asked_by_user() -> bool:
    through = "os", "collections.abc", "_collections_abc"
    return code.called_by_user(*through) or code.caller_name(*through) == "get_node_local_rank"
