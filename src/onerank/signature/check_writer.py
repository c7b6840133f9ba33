"""Writes the code of a check: from the arguments it follows a walk's links, and compares what it finds."""

import collections
import dataclasses
import operator
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from onerank._torch import ambient, autograd, subclasses
from onerank._torch import tensors as torch_tensors
from onerank._torch.overrides import stock_code
from onerank.signature.arguments import is_flattened
from onerank.signature.check_source import CheckSource
from onerank.signature.holders import ABSENT, Fields, Measured, Selected, attributes_of, items_of
from onerank.signature.object_graph import CodeObjects, ObjectGraph, encloses_state
from onerank.signature.own import ORIGINAL
from onerank.signature.patches import is_library_class
from onerank.signature.routes import Computed, Link
from onerank.signature.tensor_check import TensorCheck
from onerank.signature.topology import mesh_identity
from onerank.signature.values import indexed_device, is_number, plain_text
from onerank.signature.walk import is_left_out_of_key, is_native

_MOST_CONSTANTS = 32  # of one container, that each get a condition of their own
_FEW_TENSORS = 16  # so few are checked at once, and not the arguments first
_STOCK_CONTAINERS = (dict, list, collections.OrderedDict, collections.defaultdict, collections.deque)
_DATA = (*_STOCK_CONTAINERS, set, tuple, int, float, str, torch.Tensor)


class Unreachable(Exception):
    """The walk looked into an object that no link leads to, so nothing shows which others it belongs to."""


@dataclasses.dataclass
class _Item:
    value: Any
    paths: list[str]  # under which it was visited, if any


class CheckWriter:
    def __init__(self, graph: ObjectGraph, code: CodeObjects, pins_all: bool) -> None:
        self._graph, self._signature, self._code = graph, graph.signature, code
        self._pins_all, self._source = pins_all, CheckSource()
        self._pinned = {*map(id, graph.signature.pinned), *code.held}
        self._variables = {at: self._source.constant(each) for at, each in code.held.items()}  # by the object's id
        self._empty_tables: set[int] = set()  # which need no variable
        self._numbers: dict[str, str] = {}  # expressions, by path
        self._unopened: collections.deque[Any] = collections.deque()
        self._selections: list[Link] = []
        self._tensors: list[str] = []  # the paths of those that are not yet checked
        self._locals: dict[str, str] = {}  # an expression for each local tensor, by path
        self._visited: list[Any] = [each for each in code.held.values() if graph.signature.path_of(each)]

    def for_call(self, wanted: Sequence[str], is_code_unchanged: Callable[[], bool] | None) -> CheckSource:
        """What most often tells a step's programs apart comes first."""
        graph, objects, source = self._graph, self._signature.objects, self._source
        source.require(f"not {source.constant(autograd.is_transforming)}()")
        for each in (ambient.ambient_values, ambient.has_dispatch_mode):
            source.require(f"{source.constant(each)}() == {source.constant(each())}")
        source.require(f"{source.constant(dist.group)}.WORLD is {source.constant(dist.group.WORLD)}")
        self._arguments()
        if len(self._signature.infos) > _FEW_TENSORS:
            self._check_tensors()
        if is_code_unchanged:
            source.require(f"{source.constant(is_code_unchanged)}()")
        for at, each in self._code.held.items():
            if at not in self._code.covered:
                self._begin(self._variables[at], each)
        for each in (*self._signature.pinned, *filter(self._is_global, graph.owners.values())):
            self._root(each)
        self._follow_links("", None)
        self._open_all()
        for each in (*graph.owners.values(), *map(objects.__getitem__, wanted)):
            if id(each) in self._variables or id(each) in self._empty_tables:
                continue
            if not (self._pins_all or self._is_global(each)):
                raise Unreachable
            self._root(each)
            self._open_all()
        self._check_tensors()
        self._check_aliases()
        for path, number in self._numbers.items():
            source.add(f"numbers[{source.constant(path)}] = {number}")
        found = [f"{source.constant(path)}: {self._variables[id(objects[path])]}" for path in wanted]
        source.add(f"return {{{', '.join(found)}}}, numbers")
        return source

    def for_code(self) -> CheckSource:
        """For what `for_call` leaves to a fingerprint."""
        for each in self._code.covered.values():
            self._open(each)
        self._source.add("return True")
        return self._source

    def _is_global(self, value: Any) -> bool:
        return issubclass(type(value), type | types.ModuleType) or id(value) in self._graph.namespaces

    # Values.

    def _arguments(self) -> None:
        given, source = self._signature.given[0], self._source
        positional, keywords = given.paths()
        source.require(f"len(args) == {len(positional)} and len(kwargs) == {len(keywords)}")
        self._sequence("args", [_Item(each, [path]) for each, path in zip(given.args, positional)])
        if keywords:
            paths = dict(zip(given.kwargs, keywords))
            self._contents("kwargs", given.kwargs, lambda key: [paths[key]])

    def _root(self, value: Any) -> None:
        if type(value) is tuple:
            for each in value:
                self._root(each)
        elif id(value) not in self._variables and not self._is_constant(value, ""):
            self._pinned.add(id(value))
            self._value(self._name_of(value), value, "", is_root=True)

    def _value(self, expression: str, value: Any, path: str, is_root: bool = False) -> None:
        source, kind = self._source, type(value)
        if value is None or value is ABSENT or kind is bool:
            return self._constant(expression, value)
        if id(value) in self._code.held:
            return source.require(f"{expression} is {self._variables[id(value)]}")
        variable = source.variable(expression)
        if kind in weakref.ProxyTypes:  # what it stands for is pinned
            return source.require(f"{variable} is {source.constant(value)}")
        if path in self._graph.varying and is_number(value):
            self._require_type(variable, kind)
            plain = type(self._signature.numbers[path])
            self._numbers[path] = variable if kind is plain else f"{plain.__name__}({variable})"
        elif _is_plain(value) or self._is_constant(value, path):
            self._constant(variable, value)
        elif issubclass(kind, tuple):
            self._require_type(variable, kind)
            self._sequence(variable, [_Item(each, [path and f"{path}[{at}]"]) for at, each in enumerate(value)])
        else:
            self._object(variable, value, is_root)
            if path in self._signature.arguments.containers:
                self._argument_container(variable, value, path)
            return
        if id(value) in self._graph.owners:  # as an enum's member is
            self._object(variable, value, is_root)

    def _constant(self, variable: str, value: Any) -> None:
        source = self._source
        if value is None or value is ABSENT or type(value) is bool:
            return source.require(f"{variable} is {source.constant(value) if value is ABSENT else value}")
        name = source.constant(value)
        if type(value) in (int, str):
            is_same = f"type({variable}) is {type(value).__name__} and {variable} == {name}"
        else:
            is_same = f"{source.constant(_are_same)}({variable}, {name})"
        source.require(f"({variable} is {name} or {is_same})")

    def _is_constant(self, value: Any, path: str) -> bool:
        if id(value) in self._graph.owners or path in self._graph.varying or type(value) in weakref.ProxyTypes:
            return False
        if type(value) is tuple:
            return all(self._is_constant(each, path and f"{path}[{at}]") for at, each in enumerate(value))
        return _is_plain(value)

    def _require_type(self, variable: str, kind: type) -> None:
        if id(kind) not in self._variables:
            self._root(kind)
        self._source.require(f"type({variable}) is {self._variables[id(kind)]}")

    def _object(self, variable: str, value: Any, is_root: bool) -> None:
        if known := self._variables.get(id(value)):
            return self._source.require(f"{variable} is {known}")
        self._variables[id(value)] = variable
        if issubclass(type(value), type) or (self._pins_all and not issubclass(type(value), _DATA)):
            self._pinned.add(id(value))
        if id(value) in self._pinned and not is_root:
            self._source.require(f"{variable} is {self._name_of(value)}")
        if path := self._signature.path_of(value):
            self._visited.append(value)
            self._tensors += [path] * (path in self._signature.infos)
        self._begin(variable, value)

    def _name_of(self, pinned: Any) -> str:
        is_permanent = issubclass(type(pinned), type) and is_library_class(pinned) and ORIGINAL not in vars(pinned)
        is_permanent = is_permanent and not encloses_state(pinned)
        is_permanent = is_permanent or any(pinned is each for each in ambient.GLOBAL_HOOKS.values())
        return self._source.constant(pinned) if is_permanent else self._source.weakly(pinned)

    def _begin(self, variable: str, value: Any) -> None:
        kind = type(value)
        if not (
            self._is_empty_table(value) or issubclass(kind, type) or (id(value) in self._pinned and is_native(kind))
        ):
            self._require_type(variable, kind)
        self._unopened.append(value)

    def _argument_container(self, variable: str, container: Any, path: str) -> None:
        if path not in self._signature.arguments.closed:
            return self._contents(variable, container, lambda key: [f"{path}[{key!r}]"])
        for test in (is_flattened, is_left_out_of_key):
            self._source.require(f"{self._source.constant(test)}({variable}) is {test(container)}")

    # What lies within objects.

    def _open_all(self) -> None:
        while self._unopened or self._selections:
            while self._unopened:
                self._open(self._unopened.popleft())
            if self._selections:  # all numbers are known that were visited before the first of them
                link = min(self._selections, key=self._signature.links.index)
                self._selections.remove(link)
                index, source = link.holder.owner.key_path, self._source
                key = self._numbers.get(index) or source.constant(link.holder.owner.key)
                item = f"{source.constant(Selected)}({self._variables[id(link.owner)]}, {key}).item"
                self._value(item, link.value, link.path)

    def _open(self, value: Any) -> None:
        variable, source, kind = self._variables[id(value)], self._source, type(value)
        if kind is types.FunctionType:
            source.require(f"{variable}.__code__ is {source.constant(stock_code(value))}")
            source.require(f"{variable}.__globals__ is {source.constant(value.__globals__)}")
            if cells := self._graph.cells(value):
                self._sequence(f"{variable}.__closure__", [_Item(each, []) for each in cells])
        if (table := self._graph.attributes(value)) is not None:
            is_plain = is_native(kind) or kind.__getattribute__ is object.__getattribute__
            self._value(
                f"{variable}.__dict__" if is_plain else f"{source.constant(attributes_of)}({variable})", table, ""
            )
        if id(value) in self._graph.whole and not issubclass(kind, set):
            paths = collections.defaultdict(list)
            for link in self._graph.links.get(id(value), ()):
                if link.holder is value:
                    paths[link.key].append(link.path)
            self._contents(variable, value, paths.__getitem__)
        self._follow_links(variable, value)

    def _follow_links(self, variable: str, owner: Any) -> None:
        source = self._source
        for link in self._graph.links.get(id(owner), ()):
            if type(link.holder) is Fields and type(link.holder.owner) is Selected:
                self._selections.append(link)
            elif link.holder is not owner or id(owner) not in self._graph.whole:
                self._value(self._expression(variable, link), link.value, link.path)
        for probe in self._graph.probes.get(id(owner), ()):
            source.require(f"{source.constant(probe.function)}({variable}) == {source.constant(probe.result())}")

    def _expression(self, variable: str, link: Link) -> str:
        constant, kind = self._source.constant, type(link.owner)
        key, absent = constant(link.key), constant(ABSENT)
        if type(link.holder) is Computed:
            return f"{key}({variable})"
        if type(link.holder) is not Fields:
            return f"{constant(dict.get)}({variable}, {key}, {absent})"
        if type(link.holder.owner) is Measured:
            return f"len({variable})"
        if issubclass(kind, type):
            return f"vars({variable}).get({key}, {absent})"
        if kind is types.CellType and link.value is ABSENT:
            return f"{constant(Fields)}({variable}, ()).get({key})"
        if link.key in ("cell_contents", "__defaults__", "__kwdefaults__") and is_native(kind):
            return f"{variable}.{link.key}"
        return f"getattr({variable}, {key}, {absent})"

    def _contents(self, variable: str, container: Any, paths_of: Callable[[Any], list[str]]) -> None:
        source, items, is_stock = self._source, items_of(container), type(container) in _STOCK_CONTAINERS
        if not items and is_stock:
            return source.require(f"not {variable}")
        values = variable
        if isinstance(container, dict):
            keys, values = variable, f"{variable}.values()"
            if not is_stock:
                base = source.constant(
                    collections.OrderedDict if isinstance(container, collections.OrderedDict) else dict
                )
                keys, values = f"{base}.keys({variable})", f"{base}.values({variable})"
            # The step sees its own dicts' keys, where an enum's member may equal a string.
            is_seen = id(container) in self._graph.named or variable == "kwargs"
            if not is_seen and all(type(key) is str for key, _ in items):
                source.require(f"(*{keys},) == {source.constant(tuple(key for key, _ in items))}")
            elif id(container) not in self._signature.hook_tables:
                self._sequence(keys, [_Item(key, [""]) for key, _ in items])
        self._sequence(values, [_Item(value, paths_of(key)) for key, value in items])

    def _sequence(self, expression: str, items: list[_Item]) -> None:
        """An item that was not visited, such as a module's bookkeeping, counts only if the walk knows it otherwise."""
        source = self._source
        constants = [at for at, each in enumerate(items) if each.paths and self._are_constant(each)]
        empty = [at for at, each in enumerate(items) if not each.paths and self._is_empty_table(each.value)]
        known = {at for at, each in enumerate(items) if each.paths or self._graph.is_met(each.value)}
        others = sorted(known.difference(constants, empty))
        if len(constants) > _MOST_CONSTANTS:
            whole, pick = source.variable(f"(*{expression},)"), operator.itemgetter(*constants)
            expected = source.constant(pick([each.value for each in items]))
            source.require(f"len({whole}) == {len(items)}")
            source.require(f"{source.constant(_are_same)}({source.constant(pick)}({whole}), {expected})")
            names, constants = [f"{whole}[{at}]" for at in range(len(items))], []
        else:
            names = source.unpacked(expression, len(items), lasting=set(others))
        for at in constants:
            self._constant(names[at], items[at].value)
        for at in empty:
            self._empty_tables.add(id(items[at].value))
            source.require(f"not {names[at]}")
        for at in others:
            for path in items[at].paths or [""]:
                self._value(names[at], items[at].value, path)

    def _are_constant(self, item: _Item) -> bool:
        return all(self._is_constant(item.value, path) for path in item.paths)

    def _is_empty_table(self, value: Any) -> bool:
        """Such as most of a module's hook tables."""
        is_empty = type(value) in _STOCK_CONTAINERS and id(value) in self._graph.whole and not value
        return is_empty and id(value) not in self._graph.named

    # Tensors, and which objects are one.

    def _check_tensors(self) -> None:
        signature, source, paths = self._signature, self._source, self._tensors
        variables = [self._variables[id(signature.objects[path])] for path in paths]
        for path, variable in zip(paths, variables):
            if subclasses.is_wrapped(tensor := signature.objects[path]):
                continue
            is_local = torch_tensors.local_of(tensor) is tensor
            self._locals[path] = variable if is_local else f"{source.constant(torch_tensors.local_of)}({variable})"
        if paths:
            check = source.constant(TensorCheck(signature, paths, self._graph.varying).matches)
            source.require(f"{check}(({', '.join(variables)},), numbers)")
        self._tensors = []

    def _check_aliases(self) -> None:
        source, shared = self._source, self._signature.shared
        storage_id = source.constant(torch_tensors.storage_id)
        for path, first in shared.items():
            source.require(f"{storage_id}({self._locals[path]}) == {storage_id}({self._locals[first]})")
        self._distinct(storage_id, [each for path, each in self._locals.items() if shared.get(path, path) == path])
        kinds = collections.defaultdict(list)  # only objects of one kind could have become one
        for each in self._visited:
            if (path := self._signature.path_of(each) or "") in shared or path not in self._locals:
                kinds[type(each), type(each) is types.FunctionType and each.__code__].append(id(each))
        groups = [group for group in kinds.values() if len(group) > 1 and not self._pinned.issuperset(group)]
        free = [self._variables[at] for group in groups for at in group if at not in self._pinned]
        self._distinct("id", free, frozenset(at for group in groups for at in group if at in self._pinned))

    def _distinct(self, function: str, expressions: list[str], taken: frozenset[int] = frozenset()) -> None:
        if len(expressions) + len(taken) > 1:
            found = f"{{*map({function}, ({', '.join(expressions)},))}}"
            self._source.require(
                f"len({found}{f' - {self._source.constant(taken)}' * bool(taken)}) == {len(expressions)}"
            )


def _is_plain(value: Any) -> bool:
    return value is ABSENT or isinstance(value, DeviceMesh | dist.ProcessGroup) or plain_text(value) is not None


def _are_same(value: Any, constant: Any) -> bool:
    if (kind := type(constant)) is not type(value):
        return False
    if kind is int or kind is str:
        return value == constant
    if kind is tuple:
        if len(value) != len(constant):
            return False
        return all(map(operator.is_, value, constant)) or all(map(_are_same, value, constant))
    if isinstance(constant, DeviceMesh):
        return mesh_identity(value) == mesh_identity(constant)
    if value is constant or (text := plain_text(value)) is None:
        return value is constant
    return text == plain_text(constant) and indexed_device(value) == indexed_device(constant)
