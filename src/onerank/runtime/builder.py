"""Builds a call's result from a program's outputs."""

import collections
import dataclasses
import functools
import importlib
import logging
from collections.abc import Mapping
from typing import Any, assert_never

import torch

from onerank._torch import autograd
from onerank._torch import tensors as torch_tensors
from onerank.errors import Refusal
from onerank.program import results
from onerank.program.sources import Object
from onerank.signature.code import user_line
from onerank.signature.position import find_mesh
from onerank.signature.topology import Topology


class _NoBackward(torch.autograd.Function):
    """Marks an output that had a history. No gradient can pass through it, and none may be lost without a word."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, output: list[torch.Tensor], reason: str) -> torch.Tensor:
        ctx.reason = reason
        return output[0]

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise Refusal(ctx.reason).at(user_line(quote=True))


@functools.cache
def shown_as(grad_fn: str) -> Any:
    """A function whose node has this name, for a tensor's text."""
    function = type(grad_fn, (_NoBackward,), {})
    autograd.node_class_of(function).__name__ = grad_fn
    return function


@dataclasses.dataclass
class Surroundings:
    """What stays the same for all calls of a binding."""

    topology: Topology
    device: torch.device | None
    no_backward: str  # the message for a backward pass that reaches an output which keeps no graph
    specs: dict[int, Any] = dataclasses.field(default_factory=dict)  # of DTensors, by their layouts' ids


class ResultBuilder:
    """For one call's outputs."""

    def __init__(self, outputs: list[Any], objects: Mapping[str, Any], surroundings: Surroundings) -> None:
        self._outputs, self.objects, self._around = outputs, objects, surroundings
        self.tensors: dict[int, torch.Tensor] = {}  # by position
        self._shared: dict[int, Any] = {}

    def build(self, result: results.Result) -> Any:
        match result:
            case results.Tensor(position, history, layout):
                if position not in self.tensors:
                    self.tensors[position] = self.tensor(position, history, layout)
                return self.tensors[position]
            case results.Constant(value):
                return value
            case Object(path):
                return self.objects[path]
            case results.Output(position):
                return self._outputs[position]
            case results.TupleOf(items):
                return tuple(map(self.build, items))
            case results.ListOf(items):
                return list(map(self.build, items))
            case results.DictOf(items):
                return dict(map(self.build, items))
            case results.Instance(kind, items, attributes):
                return self._instance(self.build(kind), list(map(self.build, items)), attributes)
            case results.Class(module, name):
                return functools.reduce(getattr, name.split("."), importlib.import_module(module))
            case results.EnumMember(kind, name):
                return self.build(kind)[name]
            case results.Float(text):
                return float(text)
            case results.TorchName(name):
                return getattr(torch, name)
            case results.Device(device):
                return self._around.device if device == "cuda" else torch.device(device)
            case results.Placement(placement):
                return torch_tensors.build_placement(placement)
            case results.Mesh(mesh):
                return find_mesh(self._around.topology, mesh)
            case results.Shared(number, value):
                if number not in self._shared:
                    self._shared[number] = self.build(value)
                return self._shared[number]
            case results.Text(parts):
                return "".join(map(self.build, parts))
            case results.Formatted(value, conversion, spec, grad_fn):
                shown = self.build(value)
                with torch.enable_grad():
                    shown = shown_as(grad_fn).apply(shown, [shown.detach()], "") if grad_fn else shown
                return repr(shown) if conversion == "r" else spec % shown if conversion else format(shown, spec)
            case results.Logger(name):
                return logging.getLogger(name)
            case results.IdOf(path):
                return id(self.objects[path])
        assert_never(result)

    def tensor(self, position: int, history: str, layout: results.Layout | None) -> torch.Tensor:
        tensor = self._outputs[position].detach()
        if layout:
            tensor = torch_tensors.wrap(tensor, self.spec(layout, tensor.dtype))
        if history.endswith("parameter"):
            return torch.nn.Parameter(tensor, requires_grad=history == "parameter")
        if history != "computed":
            return tensor.requires_grad_() if history == "leaf" else tensor
        with torch.enable_grad():
            return _NoBackward.apply(torch.empty(0, requires_grad=True), [tensor], self._around.no_backward)

    def spec(self, layout: results.Layout, dtype: torch.dtype) -> torch_tensors.Spec:
        if spec := self._around.specs.get(id(layout)):
            return spec
        placements = [torch_tensors.build_placement(each, self.build(mask)) for each, mask in layout.placements]
        mesh, shape, strides = (
            find_mesh(self._around.topology, layout.mesh),
            self.build(layout.shape),
            self.build(layout.strides),
        )
        spec = torch_tensors.make_spec(mesh, placements, shape, strides, dtype)
        if not any(isinstance(part, results.Output | results.Tensor | Object) for part in results.parts_of(layout)):
            self._around.specs[id(layout)] = spec
        return spec

    def _instance(self, kind: Any, items: list[Any], attributes: dict[str, results.Result]) -> Any:
        """Made without running the class's constructor, which has had its effect in the trace."""
        if issubclass(kind, BaseException):
            instance: Any = kind.__new__(kind, *items)
            if issubclass(kind, SystemExit):  # only this sets its `code`
                SystemExit.__init__(instance, *items)
        elif kind.__module__ == "numpy":
            instance = kind(*items)
        elif scalar := next((each for each in (int, float, str) if issubclass(kind, each)), None):
            instance = scalar.__new__(kind, *items)
        elif issubclass(kind, collections.deque):
            instance = kind(items, self.build(attributes["maxlen"]))
            attributes = {name: each for name, each in attributes.items() if name != "maxlen"}
        elif issubclass(kind, tuple | frozenset):
            instance = tuple.__new__(kind, items) if hasattr(kind, "_make") else kind(items)
        else:
            bases = collections.OrderedDict, dict, list, set
            base: Any = next((each for each in bases if issubclass(kind, each)), object)
            instance = kind() if kind.__name__ == "SimpleNamespace" else base.__new__(kind)
            if issubclass(base, dict):
                for key, value in items:
                    base.__setitem__(instance, key, value)
            elif items:
                base.__init__(instance, items)
        for name, result in attributes.items():
            if hasattr(instance, "__dict__") and not hasattr(getattr(kind, name, None), "__set__"):
                vars(instance)[name] = self.build(result)
            else:
                object.__setattr__(instance, name, self.build(result))
        return instance
