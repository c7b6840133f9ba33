"""Describes what a step returned, or stored, so that any rank can build it anew."""

import collections
import contextlib
import enum
import functools
import itertools
import logging
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from onerank._torch import autograd, subclasses
from onerank._torch import symbols as symbolic
from onerank._torch import tensors as torch_tensors
from onerank.capture.python.callees import is_python_class
from onerank.capture.python.fakes import Fakes, Forbidden
from onerank.capture.python.text import Texts, Token
from onerank.capture.python.write_only import WriteOnly
from onerank.capture.ranks.rank_queries import RankQueries
from onerank.errors import Refusal
from onerank.graph.ir import Formula, Value
from onerank.program import results
from onerank.program.results import Result
from onerank.program.sources import Object
from onerank.signature.code import module_name

_CONTAINERS: dict[type, Any] = {list: results.ListOf, tuple: results.TupleOf, dict: results.DictOf}
_SCALARS: dict[type, Any] = {int: int.__int__, float: float.__float__, str: str.__str__}  # for their subclasses


class ResultDescriber:
    def __init__(self, fakes: Fakes, ranks: RankQueries, texts: Texts) -> None:
        self._fakes, self._ranks, self._recorder = fakes, ranks, fakes.recorder
        self._inputs: dict[int, str] = {}
        self._ids: dict[int, str] = {}
        self._known = 0
        self._enclosing: set[int] = set()
        self._texts, self._numbers = texts, itertools.count(-1, -1)
        self._shared: dict[int, tuple[Any, Result]] = {}
        self._around: dict[tuple[int, type], torch.Tensor] = {}  # the first of each class that holds a storage
        self.computed: list[tuple[torch.Tensor, results.Tensor]] = []  # those with a history
        self.outputs: list[Value | Formula] = []
        self.age_of = functools.partial(autograd.age_of, end=autograd.next_node_number())

    def describe(self, value: Any, where: str) -> Result:
        self._catch_up()
        if isinstance(value, WriteOnly):
            value = self._fakes.original(value)
            return Object(self._ids[id(value)])
        if isinstance(value, Result):
            return value
        if isinstance(value, torch.Tensor):
            if id(value) not in self._shared:
                path = self._inputs.get(id(value))
                self._shared[id(value)] = value, Object(path) if path else self._new_tensor(value, where)
            return self._shared[id(value)][1]
        if isinstance(value, symbolic.SYMBOLIC):
            value = self._recorder.symbols.formula(value)
        if isinstance(value, Formula):
            return results.Output(self._output(value))
        if type(value) is str and len(parts := self._texts.split(value)) > 1:
            return results.Text(tuple(self._part_of_text(each, where) for each in parts))
        if type(value) is int and value in self._ids:
            return results.IdOf(self._ids[value])
        if value is None or type(value) in (bool, int, str):
            return results.Constant(value)
        if not isinstance(value, Forbidden) and (path := self._fakes.path_of(value)):
            return Object(path)
        match value:
            case enum.Enum():
                return results.EnumMember(self._class(type(value), where), value.name)
            case float() if type(value) is float:
                return results.Float(repr(value))
            case torch.dtype() | torch.layout() | torch.memory_format():
                return results.TorchName(str(value).removeprefix("torch."))
            case torch.device():
                return results.Device(value.type)
            case Placement():
                return results.Placement(torch_tensors.describe_placement(value))
            case DeviceMesh():
                return results.Mesh(self._ranks.mesh_ref(value))
            case logging.Logger() if logging.getLogger(value.name if value.parent else None) is value:
                return results.Logger(value.name if value.parent else "")
            case type() | types.FunctionType() | types.BuiltinFunctionType():
                return self._class(value, where)
        if id(value) in self._shared:
            return self._shared[id(value)][1]
        with self._within(value, where):
            described = self._container(value, where)
        if type(value) not in (tuple, torch.Size):
            self._shared[id(value)] = value, (described := results.Shared(len(self._shared), described))
        return described

    def _catch_up(self) -> None:
        """A read that is made meanwhile may meet more objects."""
        if self._known != len(objects := self._fakes.signature.objects):
            self._inputs = {id(each.tensor): path for path, each in self._fakes.tensors.items()}
            self._ids, self._known = {id(value): path for path, value in objects.items()}, len(objects)
            for each in self._fakes.tensors.values():
                self._others_around(each.tensor)

    def _others_around(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """For a wrapper or a DTensor, others of its class that were met before it, and share data with it."""
        parts = subclasses.plain_tensors(tensor) if subclasses.has_own_version(tensor) else ()
        found = [self._around.setdefault((torch_tensors.storage_id(each), type(tensor)), tensor) for each in parts]
        return [each for each in found if each is not tensor]

    def _new_tensor(self, tensor: torch.Tensor, where: str) -> Result:
        described = self.tensor(tensor, where)
        for other in self._others_around(tensor):
            with torch_tensors.without_function_overrides():
                is_view = described.history == "none" and autograd.share_a_version(tensor, other)
            if is_view:
                return results.Alias(described, self.describe(other, where))
        return described

    def layout(self, tensor: DTensor, where: str) -> results.Layout:
        placements = []
        for each in tensor.placements:
            mask = torch_tensors.pending_mask(each)
            placements.append((torch_tensors.describe_placement(each), self.describe(mask, where)))
        shape, strides = (self.describe(tuple(sizes), where) for sizes in (tensor.shape, tensor.stride()))
        return results.Layout(self._ranks.mesh_ref(tensor.device_mesh), tuple(placements), shape, strides)

    def _part_of_text(self, part: str | Token, where: str) -> Result:
        if isinstance(part, str):
            return results.Constant(part)
        return results.Formatted(self.describe(part.value, where), part.conversion, part.spec, part.grad_fn)

    def _output(self, output: Value | Formula) -> int:
        self.outputs.append(output)
        return len(self.outputs) - 1

    def tensor(self, tensor: torch.Tensor, where: str) -> results.Tensor:
        if transform := autograd.transform_of(tensor):
            raise Refusal(f"{where} is still under {transform}. Unpack it within the step.")
        if isinstance(tensor, DTensor) and type(tensor) is not DTensor:
            raise Refusal(f"{where} is {subclasses.obstacle(tensor)}.")
        if not subclasses.is_subclass(type(tensor)) and (names := torch_tensors.attributes_to_keep(tensor)):
            raise Refusal(f"{where} is a new tensor with the attribute `{names[0]}`. Return that value beside it.")
        history: Any = "none" if not tensor.requires_grad else "leaf" if tensor.is_leaf else "computed"
        if isinstance(tensor, torch.nn.Parameter) and tensor.is_leaf:
            history = "parameter" if tensor.requires_grad else "frozen parameter"
        layout = self.layout(tensor, where) if isinstance(tensor, DTensor) else None
        if subclasses.is_subclass(type(local := torch_tensors.local_of(tensor))):
            described: results.Tensor = self._wrapper(local, history, layout, where)
        else:
            described = results.Tensor(self._output(self._recorder.value(local)), history, layout)
        if history == "computed":
            self.computed.append((tensor, described))
        return described

    def _wrapper(
        self, wrapper: torch.Tensor, history: Any, layout: results.Layout | None, where: str
    ) -> results.Wrapper:
        if obstacle := subclasses.obstacle(wrapper):
            raise Refusal(f"{where} is {obstacle}.")
        shell = subclasses.Shell.of(wrapper)
        fields = (
            shell.kind,
            tuple(shell.shape),
            shell.strides,
            shell.offset,
            shell.dtype,
            shell.device,
            shell.dispatched,
        )
        with self._within(wrapper, where):
            stored = torch_tensors.attributes(wrapper).items()
            attributes = {name: self.describe(each, f"{where}.{name}") for name, each in stored}
        return results.Wrapper(next(self._numbers), history, layout, self.describe(fields, where), attributes)

    @contextlib.contextmanager
    def _within(self, value: Any, where: str) -> Iterator[None]:
        if id(value) in self._enclosing:
            raise Refusal(f"{where} contains itself. Return tensors in plain containers.")
        self._enclosing.add(id(value))
        try:
            yield
        finally:
            self._enclosing.discard(id(value))

    def _container(self, value: Any, where: str) -> Result:
        kind = type(value)
        if isinstance(value, BaseException):
            items = [self.describe(item, where) for item in value.args]
        elif isinstance(value, np.number | np.bool_) and value.dtype.kind != "c" and value.itemsize <= 8:
            items = [self.describe(value.item(), where)]
        elif scalar := next((each for each in _SCALARS if isinstance(value, each)), None):
            items = [self.describe(_SCALARS[scalar](value), where)]
        elif isinstance(value, dict):
            base: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
            items = [self.describe(item, f"{where}[{item[0]!r}]") for item in base.items(value)]
        elif isinstance(value, list | tuple | set | frozenset | collections.deque):
            items = [self.describe(item, f"{where}[{index}]") for index, item in enumerate(value)]
        elif all(_is_rebuilt(base) for base in kind.__mro__[:-1]) or kind.__name__ == "SimpleNamespace":
            items = []
        else:
            raise Refusal(f"{where} is a {kind.__name__}, which cannot be rebuilt on other ranks. Return tensors.")
        if kind in _CONTAINERS:
            return _CONTAINERS[kind](tuple(items))
        slots = [name for base in kind.__mro__ for name in getattr(base, "__slots__", ()) if not name.startswith("__")]
        slots += ["default_factory"] * isinstance(value, collections.defaultdict)
        slots += ["maxlen"] * isinstance(value, collections.deque)
        fields = {**getattr(value, "__dict__", {}), **{n: getattr(value, n) for n in slots if hasattr(value, n)}}
        attributes = {name: self.describe(field, f"{where}.{name}") for name, field in fields.items()}
        return results.Instance(self._class(kind, where), tuple(items), attributes)

    def _class(self, kind: Any, where: str) -> Result:
        if path := self._fakes.path_of(kind):
            return Object(path)
        found: Any = sys.modules.get(kind.__module__)
        for name in kind.__qualname__.split("."):
            found = getattr(found, name, None)
        if found is not kind:
            raise Refusal(
                f"{where} holds {kind.__qualname__}, which other ranks cannot find. Define it at the top of a module."
            )
        return results.Class(module_name(kind.__module__), kind.__qualname__)


def _is_rebuilt(kind: type) -> bool:
    return (is_python_class(kind) and kind is not Forbidden) or kind.__name__ == "Generic"
