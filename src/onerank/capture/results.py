"""Describes what a step returned, or stored, as a recipe from which any rank can build it anew."""

import collections
import enum
import sys
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from onerank._torch import symbols as symbolic
from onerank._torch import tensors as inside
from onerank.artifact.program import Recipe
from onerank.capture.doors import Doors
from onerank.capture.stand_ins import Forbidden, StandIns
from onerank.errors import Refusal
from onerank.graph.ir import Formula, Value
from onerank.signature.code import module_name

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class Results:
    def __init__(self, stand_ins: StandIns, doors: Doors) -> None:
        self._stand_ins, self._doors, self._recorder = stand_ins, doors, stand_ins.recorder
        self._inputs = {id(each.tensor): path for path, each in stand_ins.tensors.items()}
        self._tensors: dict[int, Recipe] = {}
        self._enclosing: set[int] = set()
        self.outputs: list[Value | Formula] = []

    def recipe(self, value: Any, where: str) -> Recipe:
        if isinstance(value, torch.Tensor):
            if id(value) not in self._tensors:
                self._tensors[id(value)] = self._tensor(value, where)
            return self._tensors[id(value)]
        if isinstance(value, symbolic.SYMBOLIC):
            value = self._recorder.position.formula(value)
        if isinstance(value, Formula):
            return ["output", self._output(value)]
        if value is None or type(value) in (bool, int, str):
            return ["literal", value]
        if not isinstance(value, Forbidden) and (path := self._stand_ins.path_of(value)) in self._stand_ins.objects:
            return ["object", path]
        match value:
            case enum.Enum():
                return ["member", self._class(type(value), where), value.name]
            case int():
                return ["literal", int(value)]
            case float():
                return ["float", repr(float(value))]
            case torch.dtype() | torch.layout() | torch.memory_format():
                return ["torch", str(value).removeprefix("torch.")]
            case torch.device():
                return ["device", value.type]
            case Placement():
                return ["placement", inside.encode_placement(value)]
            case DeviceMesh():
                return ["mesh", self._doors.mesh_recipe(value)]
            case type():
                return self._class(value, where)
        if id(value) in self._enclosing:
            raise Refusal(f"{where} contains itself. Return tensors in plain containers.")
        self._enclosing.add(id(value))
        try:
            return self._container(value, where)
        finally:
            self._enclosing.discard(id(value))

    def layout(self, tensor: DTensor, where: str) -> Recipe:
        placements = []
        for each in tensor.placements:
            mask = inside.pending_mask(each)
            placements.append([inside.encode_placement(each), self.recipe(mask, where)])
        shape, strides = (self.recipe(tuple(sizes), where) for sizes in (tensor.shape, tensor.stride()))
        return [self._doors.mesh_recipe(tensor.device_mesh), placements, shape, strides]

    def _output(self, output: Value | Formula) -> int:
        self.outputs.append(output)
        return len(self.outputs) - 1

    def _tensor(self, tensor: torch.Tensor, where: str) -> Recipe:
        if id(tensor) in self._inputs:
            return ["object", self._inputs[id(tensor)]]
        history = "none" if not tensor.requires_grad else "leaf" if tensor.is_leaf else "computed"
        layout = self.layout(tensor, where) if isinstance(tensor, DTensor) else None
        return ["tensor", self._output(self._recorder.value(inside.local_of(tensor))), history, layout]

    def _container(self, value: Any, where: str) -> Recipe:
        kind = type(value)
        if isinstance(value, dict):
            base: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
            items = [self.recipe(item, f"{where}[{item[0]!r}]") for item in base.items(value)]
        elif isinstance(value, list | tuple | set | frozenset):
            items = [self.recipe(item, f"{where}[{index}]") for index, item in enumerate(value)]
        elif all(_is_python_class(base) for base in kind.__mro__[:-1]) or kind.__name__ == "SimpleNamespace":
            items = []
        else:
            raise Refusal(f"{where} is a {kind.__name__}, which cannot be rebuilt on other ranks. Return tensors.")
        if kind in (list, tuple, dict):
            return [kind.__name__, items]
        slots = [name for base in kind.__mro__ for name in getattr(base, "__slots__", ()) if not name.startswith("__")]
        slots += ["default_factory"] * isinstance(value, collections.defaultdict)
        fields = {**getattr(value, "__dict__", {}), **{n: getattr(value, n) for n in slots if hasattr(value, n)}}
        attributes = {name: self.recipe(field, f"{where}.{name}") for name, field in fields.items()}
        return ["instance", self._class(kind, where), items, attributes]

    def _class(self, kind: type, where: str) -> Recipe:
        if (path := self._stand_ins.path_of(kind)) in self._stand_ins.objects:
            return ["object", path]
        found = sys.modules.get(kind.__module__)
        for name in kind.__qualname__.split("."):
            found = getattr(found, name, None)
        if found is not kind:
            raise Refusal(
                f"{where} is of the class {kind.__qualname__}, which other ranks cannot find. Define it outside."
            )
        return ["class", module_name(kind.__module__), kind.__qualname__]


def _is_python_class(kind: type) -> bool:
    native = kind.__flags__ & _IMMUTABLE_TYPE or not kind.__flags__ & _HEAP_TYPE
    return (
        not native and kind is not Forbidden and "pybind11" not in type(kind).__name__
    ) or kind.__name__ == "Generic"
