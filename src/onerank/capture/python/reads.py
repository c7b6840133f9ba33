"""Follows a trace to learn what it reads: globals, attributes, environment variables, and the code itself.

Each thing is walked, and so given its fakes, just before the code that reads it runs.
"""

import contextlib
import dataclasses
import functools
import gc
import importlib
import os
import re
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from sys import settrace  # the stock one
from typing import Any

from onerank._torch import dynamo, meshes
from onerank._torch import symbols as symbolic
from onerank._torch.overrides import Overrides, override_imports
from onerank.capture.python import callees
from onerank.capture.python.caches import Caches
from onerank.capture.python.fakes import Fakes
from onerank.capture.python.inspector import Inspector
from onerank.capture.python.instructions import Follower, follower_of
from onerank.capture.ranks.rank_queries import RankQueries
from onerank.program import sources
from onerank.program.sources import Read
from onerank.signature import code, own
from onerank.signature.holders import ABSENT, attributes_of
from onerank.signature.topology import own_rank

_CALLED_BY_TORCH = ("forward", "step", "setup_context", "backward", "vjp", "jvp", "vmap")
_UNREAD_NAMES = frozenset({"__builtins__", "__doc__", "__file__", "__loader__", "__path__", "__spec__", "__cached__"})
READ_ALL_ATTRIBUTES = ("__dict__", "__reduce_ex__", "__reduce__", "__getstate__", "__copy__", "__deepcopy__")
_SET_BY_NAME = frozenset({"globals", "vars", "setattr", "delattr", "exec", "__dict__", "cell_contents"})
_LOWEST_ADDRESS = 2**20
_NAMES_A_STAND_IN = re.compile("Sym(Int|Float|Bool)|WriteOnly")


@dataclasses.dataclass(frozen=True)
class _Code:
    body: types.CodeType  # held, so that no other gets its id
    is_users: bool
    may_be_followed: bool
    is_disabling: bool
    sets_a_librarys_global: bool


class Reads:
    def __init__(self, fakes: Fakes, ranks: RankQueries, inspector: Inspector) -> None:
        self._fakes, self._ranks, self.inspector = fakes, ranks, inspector
        self.found: dict[Read, None] = {}
        self.names_a_device = False
        self.swallowed: BaseException | None = None  # an error that eager would not have raised
        self.on_line: Callable[[types.FrameType], None] | None = None
        self.on_code: Callable[[types.CodeType], None] | None = None  # of the user's, whenever it starts to run
        self.on_names: Callable[[Iterable[str]], None] | None = None  # that it has built, and is about to read
        self.on_lazy: Callable[[Any, str], None] = lambda *_: None
        self.before_attribute: Callable[[Any, str], None] = lambda *_: None
        self.users_code: dict[types.CodeType, str] = {}  # that ran, with its module
        self.library_code: dict[types.CodeType, str] = {}
        self._entered: dict[tuple[int, int], _Code] = {}  # equal code may run under other globals
        self._names = fakes.signature.strings  # which also gathers every name that the user's code mentions
        self._namespaces: list[tuple[Callable[[str], Read], dict[str, None]]] = []  # with their unread names
        self._instances: dict[int, str] = {}
        self._unhooked: list[Any] = []
        self._own_rank = own_rank()
        self._thread: int | None = None  # while the step's own code may be running
        self._debugger: Any = None
        self.caches = Caches(fakes, self.read_now, self._not_following)
        fakes.on_lazy, fakes.on_memoised_call = self._note, self.caches.call
        inspector.on_names, fakes.recorder.follow = self._mention, self._resume

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        def set_debugger(tracer: Any) -> None:
            self._debugger = first if tracer == self._on_call else tracer  # the step puts back what `gettrace` gave

        self._debugger = first = sys.gettrace()
        with Overrides() as overrides, self.inspector.watching():
            self._watch_environment(overrides)
            self._watch_imports(overrides)
            dynamo.override_is_compiling(overrides, code.called_by_user)
            overrides.method(sys, "settrace", set_debugger)
            self._read_mentioned()
            self._thread = threading.get_ident()
            settrace(self._on_call)
            try:
                yield
                is_intact = sys.gettrace() == self._on_call
            finally:
                settrace(self._debugger)
                self._thread = None
        if not is_intact:
            raise self._fakes.recorder.refuse(
                "something turned off Python's tracing in the step. Debug it with ONERANK_COMPILE=off."
            )

    def finish(self) -> None:
        self.caches.finish()
        self._read_identities()
        hashed = {nested for each in self._fakes.signature.hashed for nested in code.nested_code(each)}
        for module in dict.fromkeys(module for ran, module in self.users_code.items() if ran not in hashed):
            self.read(sources.SourceFile(module))  # no walk leads to this code, so its file must vouch for it

    def _read_identities(self) -> None:
        """Only where the call has ids of objects among its state, since no other process has the same."""
        walk, paths = self._fakes.signature, self.inspector.identified
        large = {each for each in (*walk.int_keys, *walk.numbers.values()) if each > _LOWEST_ADDRESS} if paths else ()
        if large and any(id(each) in large for each in gc.get_objects()):
            for path in sorted(paths):
                self.read(sources.Identity(path))

    def read(self, what: Read) -> None:
        if what not in self.found:
            self.found[what] = None
            with self._not_following():
                self._fakes.read(what)

    def read_now(self, what: Read) -> None:
        """From an override, which no call of the user's may follow."""
        if what not in self.found:
            self.read(what)
            self._read_mentioned()

    @contextlib.contextmanager
    def _not_following(self) -> Iterator[None]:
        thread, self._thread, tracer = self._thread, None, sys.gettrace()
        settrace(None)
        try:
            yield
        finally:
            self._thread = thread
            settrace(tracer)

    def _resume(self) -> None:
        if self.is_following() and sys.gettrace() is None:
            settrace(self._on_call)

    def is_following(self) -> bool:
        return self._thread == threading.get_ident()

    def _on_call(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if (known := self._entered.get(key := (id(frame.f_code), id(frame.f_globals)))) is None:
            module = code.module_name(frame.f_globals.get("__name__"))
            is_users, is_disabling = not code.is_library(module), dynamo.is_disabling(frame.f_code)
            is_setter = not is_users and not code.is_onerank(module) and code.sets_a_global(frame.f_code)
            known = _Code(frame.f_code, is_users, callees.may_follow(module), is_disabling, is_setter)
            self._entered[key] = known
            self._enter(frame)
        if known.is_users and self.on_code:
            self.on_code(frame.f_code)
        elif known.sets_a_librarys_global and follower_of(frame.f_back):
            self._fakes.snapshots.untracked_writes += 1
        theirs = None
        if self._debugger:
            theirs = self._debugger(frame, event, argument)
            settrace(self._on_call)  # a native tracer puts itself back
        if known.is_disabling:
            self.inspector.before_disabled(frame)
        if not (known.may_be_followed and self.inspector.follows(frame, known.is_users)):
            return theirs
        follower = Follower(frame, self.inspector, functools.partial(self._on_event, theirs, known.is_users))
        frame.f_trace_lines |= bool(theirs or self.on_line)
        return follower.trace

    def _on_event(self, theirs: Any, is_users: bool, frame: types.FrameType, event: str, argument: Any) -> None:
        if theirs:
            theirs(frame, event, argument)
        if event == "exception" and frame.f_code.co_exceptiontable and _is_not_eagers(argument[1], frame, is_users):
            self.swallowed = self.swallowed or argument[1]
        if self.on_line and is_users:
            self.on_line(frame)

    def _enter(self, frame: types.FrameType) -> None:
        """Read all that the code may name, if it is the user's."""
        body, namespace = frame.f_code, frame.f_globals
        module = code.module_name(namespace.get("__name__"))
        if code.is_library(module):
            self.library_code[body] = module
            return
        self._names.update(body.co_names, [body.co_name], (each for each in body.co_consts if isinstance(each, str)))
        self._read_mentioned()  # this may be how the walk first meets the function, and so its globals
        if (found := self._fakes.signature.name_of_namespace(namespace)) is None:  # generated, as for a namedtuple
            return
        module = self.users_code[body] = found
        self.names_a_device |= code.names_a_device(body)
        snapshots = self._fakes.snapshots
        if snapshots.stored_names is not None:
            snapshots.stored_names = (
                snapshots.stored_names | code.stored_names(body) if _SET_BY_NAME.isdisjoint(body.co_names) else None
            )
        if "globals" in body.co_names:
            unread = dict.fromkeys(namespace.keys() - _UNREAD_NAMES)
            self._namespaces.append((functools.partial(sources.Global, module), unread))
        for name in code.global_names(body):
            if name not in _UNREAD_NAMES:
                self.read(sources.Global(module, name))
        imported = code.imported_modules(body, namespace.get("__package__"))
        if "__import__" in body.co_names or {"sys", "modules"} <= set(body.co_names):
            imported += sorted(self._names.intersection(sys.modules))
        for name in imported:
            if not code.is_library(name):
                self.read(sources.Import(name))
        self._read_mentioned()

    def _mention(self, names: Iterable[str]) -> None:
        if self.on_names:
            self.on_names(names)
        if not self._names.issuperset(names):
            self._names.update(names)
            self._read_mentioned()

    def _read_mentioned(self) -> None:
        """Reads of a class or a Python module cannot be intercepted, so take every name that the code mentions."""
        for where, unread in self._namespaces:  # which grows meanwhile
            for name in sorted(self._names.intersection(unread)):
                if unread.pop(name, ABSENT) is not ABSENT:
                    self.read(where(name))
        while self._unhooked:  # only now, so that no hook is taken for the class's own method
            self.on_lazy(instance := self._unhooked.pop(), self._instances[id(instance)])
            self._fakes.interception.intercept(type(instance))
            self._fakes.interception.on_attribute[id(instance)] = self._on_attribute

    def _note(self, value: Any, path: str) -> None:
        if isinstance(value, types.ModuleType):
            name = code.module_name(value.__name__)
            self._namespaces.append(
                (functools.partial(sources.Global, name), dict.fromkeys(vars(value).keys() - _UNREAD_NAMES))
            )
            self._fakes.snapshots.take(vars(value), name)
        elif isinstance(value, type):
            names = own.readable_attributes(own.class_attributes(value))
            self._names.update(name for name in names if name.startswith("__") or name in _CALLED_BY_TORCH)
            self._namespaces.append((functools.partial(sources.Attribute, path), dict.fromkeys(names)))
        else:
            self._instances[id(value)] = path
            self._unhooked.append(value)

    def _on_attribute(self, owner: Any, name: str) -> None:
        if not self.is_following():
            return
        path, table = self._instances[id(owner)], attributes_of(owner)
        self.before_attribute(owner, name)
        if reads_all := name in READ_ALL_ATTRIBUTES:
            self.read(sources.AttributeNames(path))
        elif name.startswith("__") and name not in table:
            return
        given = self._fakes.snapshots.by_holder[id(table)].given
        for each in list(given) if reads_all else [name]:
            if table.get(each, ABSENT) is given.get(each, ABSENT):  # else the step wrote it first
                self.read(sources.Attribute(path, each))
        self._names.add(name)
        self._read_mentioned()

    def _watch_imports(self, overrides: Overrides) -> None:
        @contextlib.contextmanager
        def outside_the_step() -> Iterator[None]:
            """A module that is imported under fake tensors may break, and then stays broken."""
            with self._not_following(), meshes.real_tensors():
                yield

        def import_module(*args: Any, **kwargs: Any) -> types.ModuleType:
            module = stock_import(*args, **kwargs)
            if code.called_by_user() and not code.is_library(module.__name__):
                self.read_now(sources.Import(module.__name__))
            return module

        override_imports(overrides, outside_the_step)
        stock_import = overrides.function(importlib, "import_module", import_module)

    def _watch_environment(self, overrides: Overrides) -> None:
        def get(environment: Any, name: str) -> str:
            if environment is os.environ and self.is_following() and _asked_by_user():
                self.read(sources.Environment(name))
                if name == "RANK" and stock_get(environment, name) == str(self._own_rank):
                    return str(int(self._ranks.rank()))
            return stock_get(environment, name)

        def set_(environment: Any, name: str, value: str) -> None:
            if self.is_following() and _asked_by_user():
                raise self._fakes.recorder.refuse(f"only one rank would set os.environ[{name!r}]. Set it outside.")
            stock_set(environment, name, value)

        stock_get = overrides.method(type(os.environ), "__getitem__", get)
        stock_set = overrides.method(type(os.environ), "__setitem__", set_)


def _is_not_eagers(error: BaseException, frame: types.FrameType, is_users: bool) -> bool:
    """Whether a stand-in may be its cause."""
    if not isinstance(error, TypeError):
        return isinstance(error, (*symbolic.NEEDS_DATA, symbolic.NO_SHAPE_RULE))
    variables = frame.f_locals.values() if is_users else ()
    return bool(_NAMES_A_STAND_IN.search(str(error))) or any(type(each) in symbolic.SYMBOLIC for each in variables)


def _asked_by_user() -> bool:
    through = "os", "collections.abc", "_collections_abc"
    return code.called_by_user(*through) or code.caller_name(*through) == "get_node_local_rank"
