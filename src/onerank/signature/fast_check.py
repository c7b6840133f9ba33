"""The fast path's check: would a walk of this call give the facts that an earlier one gave?

It is generated code, which starts from the arguments and follows the walk's links. So it holds nothing of the earlier
call but constants, and serves new objects like old ones. Any doubt sends the call back to the full walk.
"""

import collections
import dataclasses
import operator
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from onerank._torch import ambient, autograd
from onerank._torch import tensors as torch_tensors
from onerank._torch.overrides import stock_code
from onerank.signature.arguments import is_flattened
from onerank.signature.call import Signature
from onerank.signature.check_source import CheckSource
from onerank.signature.holders import ABSENT, Fields, Measured, Selected, attributes_if_any, attributes_of, items_of
from onerank.signature.routes import Computed, Link, Probe
from onerank.signature.tensor_check import TensorCheck
from onerank.signature.topology import mesh_identity
from onerank.signature.values import indexed_device, is_number, plain_text
from onerank.signature.walk import is_left_out_of_key, is_native

_MOST_CONSTANTS = 32  # of one container, that each get a condition of their own
_STOCK_CONTAINERS = (dict, list, collections.OrderedDict, collections.defaultdict, collections.deque)

Match = tuple[dict[str, Any], dict[str, Any]]  # the wanted objects and the varying numbers, by path


@dataclasses.dataclass(frozen=True)
class FastCheck:
    match: Callable[[tuple[Any, ...], dict[str, Any]], Match | None]  # takes `args` and `kwargs`
    references: list[weakref.ref[Any]]  # to the pinned objects

    @staticmethod
    def of(signature: Signature, varying: Collection[str], wanted: Sequence[str]) -> "FastCheck":
        """`varying` has the paths of the numbers that may differ, and `wanted` those of the objects to give."""
        try:
            return _Writer(signature, set(varying), signature.pins_all).check(wanted)
        except _Unreachable:
            if not __import__("os").environ.get("LAX"): raise
            return _Writer(signature, set(varying), pins_all=True).check(wanted)

    @property
    def is_stale(self) -> bool:
        return any(each() is None for each in self.references)


class _Unreachable(Exception):
    """The walk looked into an object that no link leads to, so nothing shows which others it belongs to."""


@dataclasses.dataclass
class _Item:
    value: Any
    paths: list[str]  # under which it was visited, if any


class _Writer:
    def __init__(self, signature: Signature, varying: set[str], pins_all: bool) -> None:
        self._signature, self._varying, self._pins_all, self._source = signature, varying, pins_all, CheckSource()
        self._links: dict[int, list[Link]] = collections.defaultdict(list)  # by the owner's id
        self._probes: dict[int, list[Probe]] = collections.defaultdict(list)
        for link in signature.links:
            self._links[id(link.owner)].append(link)
        for probe in signature.probes:
            self._probes[id(probe.subject)].append(probe)
        unhooked = (each for each in signature.accumulators.values() if not (each.before or each.after))
        left_out = {id(table) for each in unhooked for table in (each.before, each.after)}  # a `TensorCheck` has them
        whole = [each for each, _ in signature.containers if type(each) is not Fields and id(each) not in left_out]
        self._whole = set(map(id, whole))
        owners = (*whole, *(each.owner for each in signature.links), *(each.subject for each in signature.probes))
        self._owners = {id(each): each for each in owners if each is not None}
        self._pinned = set(map(id, signature.pinned))
        self._variables: dict[int, str] = {}  # of the objects reached so far, by id
        self._numbers: dict[str, str] = {}  # expressions, by path
        self._unopened: collections.deque[Any] = collections.deque()
        self._selections: list[Link] = []
        self._tensors: list[str] = []  # the paths of those that are not yet checked
        self._storages: dict[str, str] = {}  # an expression for each local tensor, by path
        self._kinds: dict[Any, list[Any]] = collections.defaultdict(list)  # objects that must stay distinct

    def check(self, wanted: Sequence[str]) -> FastCheck:
        """What most often tells a step's programs apart comes first."""
        signature, source = self._signature, self._source
        source.require(f"{source.constant(_ambient)}() == {source.constant(_ambient())}")
        self._arguments()
        self._check_tensors()
        for each in (*signature.pinned, *(each for each in self._owners.values() if self._is_global(each))):
            self._root(each)
        self._follow_links("", None)
        self._open_all()
        for each in (*self._owners.values(), *(signature.objects[path] for path in wanted)):
            if id(each) not in self._variables and not (self._pins_all or self._is_global(each)):
                raise _Unreachable(type(each), signature.path_of(each), [p for c, p in signature.containers if c is each], [l.path for l in self._links.get(id(each), ())])
            self._root(each)
            self._open_all()
        self._check_tensors()
        self._check_aliases()
        for path in self._varying & self._numbers.keys():
            source.add(f"numbers[{source.constant(path)}] = {self._numbers[path]}")
        objects = [f"{source.constant(path)}: {self._variables[id(signature.objects[path])]}" for path in wanted]
        return FastCheck(source.function(f"{{{', '.join(objects)}}}, numbers"), source.references)

    def _is_global(self, value: Any) -> bool:
        return issubclass(type(value), type) or any(value is each for each in self._signature.namespaces.values())

    # Values.

    def _arguments(self) -> None:
        given, source = self._signature.given[0], self._source
        positional, keywords = given.paths()
        source.require(f"len(args) == {len(positional)} and (*kwargs,) == {source.constant(tuple(given.kwargs))}")
        self._sequence("args", [_Item(each, [path]) for each, path in zip(given.args, positional)])
        self._sequence("kwargs.values()", [_Item(each, [path]) for each, path in zip(given.kwargs.values(), keywords)])

    def _root(self, value: Any) -> None:
        if type(value) is tuple:
            for each in value:
                self._root(each)
        elif id(value) not in self._variables and not self._is_constant(value, ""):
            self._pinned.add(id(value))
            self._value(self._source.weakly(value), value, "", is_root=True)

    def _value(self, expression: str, value: Any, path: str, is_root: bool = False) -> None:
        source, kind = self._source, type(value)
        variable = source.variable(expression)
        if kind in weakref.ProxyTypes:  # what it stands for is pinned
            return source.require(f"{variable} is {source.constant(value)}")
        if path in self._varying and is_number(value):
            self._require_type(variable, kind)
            plain = type(self._signature.numbers[path])
            self._numbers[path] = variable if kind is plain else f"{plain.__name__}({variable})"
        elif _is_plain(value) or self._is_constant(value, path):
            name = source.constant(value)
            same = "" if value is None or kind is bool else f" or {source.constant(_are_same)}({variable}, {name})"
            source.require(f"({variable} is {name}{same})")
        elif issubclass(kind, tuple):
            self._require_type(variable, kind)
            self._sequence(variable, [_Item(each, [path and f"{path}[{at}]"]) for at, each in enumerate(value)])
        else:
            self._object(variable, value, is_root)
            if path in self._signature.arguments.containers:
                self._argument_container(variable, value, path)
            return
        if id(value) in self._owners:  # as an enum's member is
            self._object(variable, value, is_root)

    def _is_constant(self, value: Any, path: str) -> bool:
        if id(value) in self._owners or path in self._varying or type(value) in weakref.ProxyTypes:
            return False
        if type(value) is tuple:
            return all(self._is_constant(each, path and f"{path}[{at}]") for at, each in enumerate(value))
        return _is_plain(value)

    def _require_type(self, variable: str, kind: type) -> None:
        if id(kind) not in self._variables:
            self._root(kind)
        self._source.require(f"type({variable}) is {self._variables[id(kind)]}")

    def _object(self, variable: str, value: Any, is_root: bool) -> None:
        source, kind, path = self._source, type(value), self._signature.path_of(value)
        if known := self._variables.get(id(value)):
            return source.require(f"{variable} is {known}")
        self._variables[id(value)] = variable
        is_data = issubclass(kind, (torch.Tensor, *_STOCK_CONTAINERS, set, tuple, int, float, str))
        is_pinned = id(value) in self._pinned or issubclass(kind, type) or (self._pins_all and not is_data)
        if is_pinned and not is_root:
            source.require(f"{variable} is {source.weakly(value)}")
        is_empty_table = path is None and kind in _STOCK_CONTAINERS and id(value) in self._whole and not value
        if not (is_empty_table or issubclass(kind, type) or (is_pinned and is_native(kind))):
            self._require_type(variable, kind)
        if path in self._signature.infos:
            self._tensors.append(path)
        if path and not issubclass(kind, type) and (path not in self._signature.infos or path in self._signature.shared):
            self._kinds[kind, kind is types.FunctionType and value.__code__].append(value)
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
            if any(id(each) in self._owners for each in value.__closure__ or ()):
                self._sequence(f"{variable}.__closure__", [_Item(each, []) for each in value.__closure__])
        is_pickled = self._signature.path_of(value) in self._signature.pickled  # asking would give it a `__dict__`
        if not is_pickled and id(table := attributes_if_any(value)) in self._owners:
            is_plain = is_native(kind) or kind.__getattribute__ is object.__getattribute__
            self._value(f"{variable}.__dict__" if is_plain else f"{source.constant(attributes_of)}({variable})", table, "")
        if id(value) in self._whole and not issubclass(kind, set):
            paths = collections.defaultdict(list)
            for link in self._links.get(id(value), ()):
                if link.holder is value:
                    paths[link.key].append(link.path)
            self._contents(variable, value, paths.__getitem__)
        self._follow_links(variable, value)

    def _follow_links(self, variable: str, owner: Any) -> None:
        source = self._source
        for link in self._links.get(id(owner), ()):
            if type(link.holder) is Fields and type(link.holder.owner) is Selected:
                self._selections.append(link)
            elif link.holder is not owner or id(owner) not in self._whole:
                self._value(self._expression(variable, link), link.value, link.path)
        for probe in self._probes.get(id(owner), ()):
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
                base = source.constant(collections.OrderedDict if isinstance(container, collections.OrderedDict) else dict)
                keys, values = f"{base}.keys({variable})", f"{base}.values({variable})"
            if all(type(key) is str for key, _ in items):
                source.require(f"(*{keys},) == {source.constant(tuple(key for key, _ in items))}")
            else:
                self._sequence(keys, [_Item(key, [""]) for key, _ in items])
        self._sequence(values, [_Item(value, paths_of(key)) for key, value in items])

    def _sequence(self, expression: str, items: list[_Item]) -> None:
        """An item that was not visited, such as a module's bookkeeping, counts only if the walk knows it otherwise."""
        source = self._source
        fixed = [at for at, each in enumerate(items) if each.paths and self._are_constant(each)]
        if len(fixed) > _MOST_CONSTANTS:
            whole, pick = source.variable(f"(*{expression},)"), operator.itemgetter(*fixed)
            expected = source.constant(pick([each.value for each in items]))
            source.require(f"len({whole}) == {len(items)}")
            source.require(f"{source.constant(_are_same)}({source.constant(pick)}({whole}), {expected})")
            others: Iterable[tuple[str, _Item]] = (
                (f"{whole}[{at}]", items[at]) for at in sorted(set(range(len(items))) - set(fixed))
            )
        else:
            others = zip(source.unpacked(expression, len(items)), items)
        for name, item in others:
            is_known = id(item.value) in self._owners or self._signature.path_of(item.value)
            for path in item.paths or [""] * bool(is_known):
                self._value(name, item.value, path)

    def _are_constant(self, item: _Item) -> bool:
        return all(self._is_constant(item.value, path) for path in item.paths)

    # Tensors, and which objects are one.

    def _check_tensors(self) -> None:
        signature, source, paths = self._signature, self._source, self._tensors
        variables = [self._variables[id(signature.objects[path])] for path in paths]
        for path, variable in zip(paths, variables):
            is_local = torch_tensors.local_of(tensor := signature.objects[path]) is tensor
            self._storages[path] = variable if is_local else f"{source.constant(torch_tensors.local_of)}({variable})"
        if paths:
            check = source.constant(TensorCheck(signature, paths, self._varying).matches)
            source.require(f"{check}(({', '.join(variables)},), numbers)")
        self._tensors = []

    def _check_aliases(self) -> None:
        source, shared = self._source, self._signature.shared
        storage_id = source.constant(torch_tensors.storage_id)
        for path, first in shared.items():
            source.require(f"{storage_id}({self._storages[path]}) == {storage_id}({self._storages[first]})")
        self._distinct(storage_id, [each for path, each in self._storages.items() if shared.get(path, path) == path])
        groups = (group for group in self._kinds.values() if len(group) > 1 and not self._pinned >= {*map(id, group)})
        self._distinct("id", [self._variables[id(each)] for group in groups for each in group])

    def _distinct(self, function: str, expressions: list[str]) -> None:
        if len(expressions) > 1:
            self._source.require(f"len({{*map({function}, ({', '.join(expressions)}))}}) == {len(expressions)}")


def _ambient() -> tuple[Any, ...]:
    return ambient.ambient_state(), dist.group.WORLD, ambient.has_dispatch_mode(), autograd.is_transforming()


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
