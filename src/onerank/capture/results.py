"""Describes what a step returned, or stored, so that any rank can build it anew."""

import collections
import enum
import sys
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from onerank._torch import symbols as symbolic
from onerank._torch import tensors as torch_tensors
from onerank.capture.fakes import Fakes, Forbidden
from onerank.capture.rank_queries import RankQueries
from onerank.errors import Refusal
from onerank.graph.ir import Formula, Value
from onerank.program import results
from onerank.program.results import Result
from onerank.program.sources import Object
from onerank.signature.code import module_name

_CONTAINERS: dict[type, Any] = {list: results.ListOf, tuple: results.TupleOf, dict: results.DictOf}
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class ResultDescriber:
    def __init__(self, fakes: Fakes, ranks: RankQueries) -> None:
        self._fakes, self._ranks, self._recorder = fakes, ranks, fakes.recorder
        self._inputs = {id(each.tensor): path for path, each in fakes.tensors.items()}
        self._tensors: dict[int, Result] = {}
        self._enclosing: set[int] = set()
        self.outputs: list[Value | Formula] = []

    def describe(self, value: Any, where: str) -> Result:
        if isinstance(value, torch.Tensor):
            if id(value) not in self._tensors:
                self._tensors[id(value)] = self._tensor(value, where)
            return self._tensors[id(value)]
        if isinstance(value, symbolic.SYMBOLIC):
            value = self._recorder.symbols.formula(value)
        if isinstance(value, Formula):
            return results.Output(self._output(value))
        if value is None or type(value) in (bool, int, str):
            return results.Constant(value)
        if not isinstance(value, Forbidden) and (path := self._fakes.path_of(value)):
            return Object(path)
        match value:
            case enum.Enum():
                return results.EnumMember(self._class(type(value), where), value.name)
            case int():
                return results.Constant(int(value))
            case float():
                return results.Float(repr(float(value)))
            case torch.dtype() | torch.layout() | torch.memory_format():
                return results.TorchName(str(value).removeprefix("torch."))
            case torch.device():
                return results.Device(value.type)
            case Placement():
                return results.Placement(torch_tensors.describe_placement(value))
            case DeviceMesh():
                return results.Mesh(self._ranks.mesh_ref(value))
            case type():
                return self._class(value, where)
        if id(value) in self._enclosing:
            raise Refusal(f"{where} contains itself. Return tensors in plain containers.")
        self._enclosing.add(id(value))
        try:
            return self._container(value, where)
        finally:
            self._enclosing.discard(id(value))

    def layout(self, tensor: DTensor, where: str) -> results.Layout:
        placements = []
        for each in tensor.placements:
            mask = torch_tensors.pending_mask(each)
            placements.append((torch_tensors.describe_placement(each), self.describe(mask, where)))
        shape, strides = (self.describe(tuple(sizes), where) for sizes in (tensor.shape, tensor.stride()))
        return results.Layout(self._ranks.mesh_ref(tensor.device_mesh), tuple(placements), shape, strides)

    def _output(self, output: Value | Formula) -> int:
        self.outputs.append(output)
        return len(self.outputs) - 1

    def _tensor(self, tensor: torch.Tensor, where: str) -> Result:
        if id(tensor) in self._inputs:
            return Object(self._inputs[id(tensor)])
        history: Any = "none" if not tensor.requires_grad else "leaf" if tensor.is_leaf else "computed"
        layout = self.layout(tensor, where) if isinstance(tensor, DTensor) else None
        return results.Tensor(self._output(self._recorder.value(torch_tensors.local_of(tensor))), history, layout)

    def _container(self, value: Any, where: str) -> Result:
        kind = type(value)
        if isinstance(value, dict):
            base: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
            items = [self.describe(item, f"{where}[{item[0]!r}]") for item in base.items(value)]
        elif isinstance(value, list | tuple | set | frozenset):
            items = [self.describe(item, f"{where}[{index}]") for index, item in enumerate(value)]
        elif all(_is_python_class(base) for base in kind.__mro__[:-1]) or kind.__name__ == "SimpleNamespace":
            items = []
        else:
            raise Refusal(f"{where} is a {kind.__name__}, which cannot be rebuilt on other ranks. Return tensors.")
        if kind in _CONTAINERS:
            return _CONTAINERS[kind](tuple(items))
        slots = [name for base in kind.__mro__ for name in getattr(base, "__slots__", ()) if not name.startswith("__")]
        slots += ["default_factory"] * isinstance(value, collections.defaultdict)
        fields = {**getattr(value, "__dict__", {}), **{n: getattr(value, n) for n in slots if hasattr(value, n)}}
        attributes = {name: self.describe(field, f"{where}.{name}") for name, field in fields.items()}
        return results.Instance(self._class(kind, where), tuple(items), attributes)

    def _class(self, kind: type, where: str) -> Result:
        if path := self._fakes.path_of(kind):
            return Object(path)
        found = sys.modules.get(kind.__module__)
        for name in kind.__qualname__.split("."):
            found = getattr(found, name, None)
        if found is not kind:
            raise Refusal(
                f"{where} is of the class {kind.__qualname__}, which other ranks cannot find. Define it outside."
            )
        return results.Class(module_name(kind.__module__), kind.__qualname__)


def _is_python_class(kind: type) -> bool:
    native = kind.__flags__ & _IMMUTABLE_TYPE or not kind.__flags__ & _HEAP_TYPE
    return (
        not native and kind is not Forbidden and "pybind11" not in type(kind).__name__
    ) or kind.__name__ == "Generic"
