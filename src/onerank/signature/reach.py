"""What the user's code may read where it is not traced, but runs when effects are replayed: in a scheduler, say.

It goes by the names that the code mentions, so it finds too much rather than too little.
"""

import builtins
import collections
import collections.abc
import dis
import functools
import gc
import re
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from onerank._torch import modules
from onerank._torch.overrides import unswitched
from onerank._torch.tensors import user_attributes
from onerank.program.program import digest
from onerank.signature import code
from onerank.signature.holders import Fields, attributes_if_any, attributes_of

_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_WRAPPERS = (types.CellType, types.MethodType, types.BuiltinMethodType, property, staticmethod, classmethod)
_ANY_NAME = frozenset({"vars", "__dict__", "globals", "asdict"})
_FINDS_GLOBALS = _ANY_NAME | {"__globals__", "f_globals", "modules", "eval", "exec", "import_module", "__import__"}
_LISTS_A_MODULE = re.compile(r"parameter|buffer|module|children|state_dict|apply|zero_grad")
# What a scheduler may use, if it is to give the same result twice and leave nothing else behind.
_PLAIN_LIBRARIES = frozenset(
    {"argparse", "bisect", "builtins", "collections", "enum", "math", "numpy", "operator", "torch", "types", "warnings"}
)
_PLAIN_BUILTINS = frozenset(
    {"abs", "all", "any", "bool", "dict", "divmod", "enumerate", "float", "getattr", "hasattr", "int", "isinstance"}
    | {"len", "list", "map", "max", "min", "pow", "range", "round", "sorted", "sum", "super", "tuple", "type", "zip"}
)
_READING_METHODS = frozenset({"copy", "count", "get", "index", "items", "keys", "values", "__class__"})
_WRITING_METHODS = frozenset(name for kind in _CONTAINERS for name in dir(kind)) - _READING_METHODS
_NAMES_WITH_EFFECTS = _WRITING_METHODS | (set(filter(str.islower, dir(builtins))) - _PLAIN_BUILTINS - {"__name__"})


class Reach:
    """All attributes and methods of the `roots` count. In a trace, `current` gives what stands for an object."""

    def __init__(
        self,
        roots: Collection[Any],
        current: Callable[[Any], Any] = lambda value: value,
        skipped: Iterable[Any] = (),
        is_followed: Callable[[types.CodeType], bool] = lambda _: True,
    ) -> None:
        self.names: set[str] = set()
        self.code: dict[types.CodeType, None] = {}
        self.tensors: list[torch.Tensor] = []
        self.libraries: set[str] = set()  # whose modules, functions or objects it meets
        self.has_iterators = False
        self._current, self._is_followed = current, is_followed
        self._met = {id(each): each for each in skipped}
        self._whole: set[int] = set()  # the ids of holders, or for fields those of their owners
        self._by_name: set[int] = set()
        self._globals: set[tuple[int, str]] = set()  # that the code loads or sets, each with the id of its namespace
        self._helpers: set[str] = set()  # the names of the library functions that it meets
        self._unvisited: list[Any] = list(roots)
        self._unnamed: list[dict[str, Any]] = []  # attributes that no code has mentioned so far
        self._registries: list[dict[str, Any]] = []  # of the user's modules, which PyTorch's methods may go through
        for root in roots:
            self._add_whole(attributes_if_any(current(root)) or {})
            self._unvisited += [each for base in _users_classes(type(root)) for each in _methods(base)]
        while self._unvisited:
            while self._unvisited:
                self._visit(self._unvisited.pop())
            for table in self._unnamed:
                self._unvisited += [table.pop(name) for name in list(table) if self._is_named(name)]
            if self._registries and any(map(_LISTS_A_MODULE.search, self.names | self._helpers)):
                while self._registries:
                    self._add_whole(self._registries.pop())

    def includes(self, holder: Any, key: Any) -> bool:
        """Whether the code may read this entry of a container."""
        owner = id(holder.owner if isinstance(holder, Fields) else holder)
        is_global = type(key) is str and (owner, key) in self._globals
        return is_global or owner in self._whole or (owner in self._by_name and self._is_named(key))

    @property
    def reads_gradients(self) -> bool:
        """By itself, or through a function such as `clip_grad_norm_`."""
        return self._is_named("grad") or any("grad" in name.split("_") for name in self.names | self._helpers)

    def written_names(self) -> set[str]:
        """Of the variables and attributes that the code sets, and of the containers that it changes."""
        return {name for body in self.code for name in _written_names(body)}

    def code_hash(self) -> str:
        return digest(sorted(map(code.code_hash, self.code)))

    def _is_named(self, name: Any) -> bool:
        return name in self.names or not self.names.isdisjoint(_ANY_NAME)

    def _add_whole(self, holder: Any) -> None:
        self._whole.add(id(holder))
        self._unvisited += holder.values() if isinstance(holder, dict) else holder

    def _add_by_name(self, owner: Any, entries: Any) -> None:
        if id(owner) not in self._by_name:
            self._by_name.add(id(owner))
            self._unnamed.append(dict(entries))

    def _visit(self, value: Any) -> None:
        value = self._current(unswitched(value))
        if (kind := type(value)) in (int, float, bool) or id(value) in self._met:
            return
        self._met[id(value)] = value
        if issubclass(kind, str):
            self.names.add(value)
        elif issubclass(kind, torch.Tensor):
            self.tensors.append(value)
            self._add_by_name(value, {name: getattr(value, name) for name in user_attributes(value)})
        elif issubclass(kind, _CONTAINERS):
            self._add_whole(value)
        elif kind is types.FunctionType:
            self._function(value)
        elif issubclass(kind, (*_WRAPPERS, functools.partial)):
            self._whole.add(id(value))
            self._unvisited += gc.get_referents(value)
        elif issubclass(kind, type):
            for base in _users_classes(value):
                self._add_by_name(base, vars(base))
                self._unvisited += [vars(base).get(name) for name in ("__call__", "__getitem__", "__getattr__")]
        elif issubclass(kind, types.ModuleType) and code.is_library(value.__name__):
            self.libraries.add(value.__name__)
        else:
            self._instance(value)

    def _function(self, function: types.FunctionType) -> None:
        module = code.module_name(function.__globals__.get("__name__"))
        if module.startswith("onerank.") and code.is_library(module):  # which capture has put on a class
            return
        self._unvisited += function.__closure__ or ()
        if code.is_library(module):
            self.libraries.add(module)
            self._helpers.add(function.__name__)
        elif self._is_followed(function.__code__):
            self._unvisited += [function.__defaults__, function.__kwdefaults__]
            for body in code.nested_code(function.__code__):
                self.code[body] = None
                self.names.update(body.co_names, (each for each in body.co_consts if isinstance(each, str)))
                self._add_globals(body, function.__globals__)

    def _add_globals(self, body: types.CodeType, namespace: dict[str, Any]) -> None:
        """`super().step()` does not lead to a global function named `step`."""
        imports = dis.opmap["IMPORT_NAME"] in body.co_code[::2]  # perhaps its own module
        if imports or not _FINDS_GLOBALS.isdisjoint(body.co_names):
            self._add_by_name(namespace, namespace)
        for name in code.global_names(body):
            self._globals.add((id(namespace), name))
            self._unvisited.append(namespace.get(name))

    def _instance(self, value: Any) -> None:
        kind = type(value)
        self.has_iterators |= issubclass(kind, collections.abc.Iterator)
        self.libraries.update(filter(code.is_library, [kind.__module__]))
        self._unvisited.append(kind)
        slots = {
            name: each
            for base in _users_classes(kind)
            for name, each in vars(base).items()
            if isinstance(each, types.MemberDescriptorType)
        }
        self._add_by_name(value, {name: Fields(value, ()).get(name) for name in slots})
        if (table := attributes_if_any(value)) is not None:
            self._add_by_name(table, table)
            self._unvisited.append(table.get("__wrapped__"))
            for name in modules.REGISTRIES if issubclass(kind, torch.nn.Module) else ():
                if _users_classes(kind):
                    self._add_by_name(table[name], table[name])
                    self._registries.append(table[name])
                else:  # the code may call it, or iterate over it
                    self._add_whole(table[name])


def _users_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not code.is_library(base.__module__)]


def _methods(kind: type) -> list[Any]:
    """But for those that only set an object up, save it or restore it."""
    rare = ("__init__", "__post_init__", "__setstate__", "__getstate__", "state_dict", "load_state_dict")
    return [
        each for name, each in vars(kind).items() if name not in rare and (callable(each) or type(each) in _WRAPPERS)
    ]


def _written_names(body: types.CodeType) -> Iterator[str]:
    """But for the attributes of its arguments, such as a log record."""
    steps = code.instructions_of(body)
    arguments = set(body.co_varnames[: body.co_argcount]) - {"self"}
    for at, each in enumerate(steps):
        before = [other.argval for other in steps[max(at - 2, 0) : at] if isinstance(other.argval, str)]
        if each.opname in ("STORE_GLOBAL", "STORE_DEREF") or (
            each.opname == "STORE_ATTR" and arguments.isdisjoint(before[-1:])
        ):
            yield each.argval
        elif each.opname.startswith(("STORE_SUBSCR", "DELETE_SUBSCR")):
            yield from before
        elif each.opname in ("LOAD_ATTR", "LOAD_METHOD") and each.argval in _WRITING_METHODS:
            yield from before[-1:]
    if "setattr" in body.co_names:
        yield from (each for each in body.co_consts if isinstance(each, str))


def schedulers_within(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for value in attributes_of(scheduler).values():
        for each in value if type(value) in (list, tuple) else [value]:
            if issubclass(type(each), LRScheduler):
                yield from schedulers_within(each)


def scheduler_reach(scheduler: Any, current: Callable[[Any], Any] = lambda value: value) -> Reach:
    optimizer = attributes_if_any(attributes_of(scheduler).get("optimizer")) or {}
    skipped = [optimizer.get("step"), *(current(group["params"]) for group in optimizer.get("param_groups", ()))]
    return Reach(list(schedulers_within(scheduler)), current, skipped)


def only_sets_rates(reach: Reach, scheduler: Any) -> bool:
    """Whether its code writes to nothing but itself and its optimizer's groups, and gives the same result twice."""
    within = list(schedulers_within(scheduler))
    methods = {
        body
        for each in within
        for base in _users_classes(type(each))
        for method in map(unswitched, _methods(base))
        if isinstance(method, types.FunctionType)
        for body in code.nested_code(method.__code__)
    }
    mentioned = {name for body in reach.code for name in body.co_names}
    if reach.has_iterators or "params" in reach.names or not mentioned.isdisjoint(_NAMES_WITH_EFFECTS):
        return False
    if any("rand" in name or re.search("[^_]_$", name) for name in (*mentioned, *reach.libraries)):  # or is in place
        return False
    if not _PLAIN_LIBRARIES.issuperset(name.partition(".")[0] for name in reach.libraries):
        return False
    return not any(_has_stores(body, body in methods) for body in reach.code)


def _has_stores(body: types.CodeType, is_method: bool) -> bool:
    """Beyond local variables and, in a scheduler's method, its own attributes and the settings of groups."""
    steps = code.instructions_of(body)
    for each in steps:
        action, _, target = each.opname.partition("_")
        if action not in ("STORE", "DELETE") or target.startswith("FAST"):
            continue
        if target == "DEREF" and each.argval in body.co_cellvars:
            continue
        start = each.positions and (each.positions.lineno, each.positions.col_offset)
        parts = [other for other in steps if other.positions and other.positions[::2] == start]
        is_nested = any(other.opname == "LOAD_ATTR" and other.argval != each.argval for other in parts)
        owners = {other.argval for other in parts if other.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))}
        is_own = target == "ATTR" and owners == set(body.co_varnames[:1]) and not is_nested
        is_setting = target == "SUBSCR" and "param_groups" in body.co_names
        if not (is_method and (is_own or is_setting)):
            return True
    return False
