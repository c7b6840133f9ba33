"""Turns a program's description of a result into a function that builds it from each call's outputs."""

import collections
import dataclasses
import functools
import importlib
import logging
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, assert_never

import torch

from onerank._torch import autograd, subclasses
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
def _shown_as(grad_fn: str) -> Any:
    function = type(grad_fn, (_NoBackward,), {})
    autograd.node_class_of(function).__name__ = grad_fn
    return function


def with_grad_fn(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """With a node of that name, for its text."""
    with torch.enable_grad():
        return _shown_as(name).apply(tensor, [tensor.detach()], "")


class Outputs:
    """What one run of an entry point gave, and what has been built of it."""

    __slots__ = ("objects", "saved", "shared", "tensors", "values")

    def __init__(self, values: list[Any], objects: Mapping[str, Any]) -> None:
        self.values, self.objects = values, objects
        self.tensors: dict[int, torch.Tensor] = {}  # by position
        self.shared: dict[int, Any] = {}
        self.saved: Sequence[Any] = ()  # for the backward pass


Build = Callable[[Outputs], Any]


@dataclasses.dataclass(frozen=True)
class Builder:
    """Has what stays the same for all calls of a binding."""

    topology: Topology
    device: torch.device | None
    no_backward: str  # the message for a backward pass that reaches an output which keeps no graph

    def of(self, result: results.Result) -> Build:
        match result:
            case results.Tensor(position, history):
                return functools.partial(_once, position, self.tensor(result, history))
            case results.Alias(tensor, of):
                return functools.partial(
                    _once, tensor.position, functools.partial(_alias, self.of(tensor), self.of(of))
                )
            case results.Constant(value):
                return _always(value)
            case Object(path):
                return lambda outputs: outputs.objects[path]
            case results.Output(position):
                return lambda outputs: outputs.values[position]
            case results.TupleOf(items):
                return self._collection(tuple, items)
            case results.ListOf(items):
                return self._collection(list, items)
            case results.DictOf(items):
                return self._collection(dict, items)
            case results.Instance(kind, items, attributes):
                parts = self.of(kind), self._collection(list, items), {n: self.of(a) for n, a in attributes.items()}
                return functools.partial(_instance, *parts)
            case results.Class(module, name):  # on each call, since `sys.stdout` is one
                find = operator.attrgetter(name)
                return lambda _: find(sys.modules.get(module) or importlib.import_module(module))
            case results.EnumMember(kind, name):
                members = self.of(kind)
                return lambda outputs: members(outputs)[name]
            case results.Float(text):
                return _always(float(text))
            case results.TorchName(name):
                return _always(getattr(torch, name))
            case results.Device(device):
                return _always(self.device if device == "cuda" else torch.device(device))
            case results.Placement(placement):
                return lambda _: torch_tensors.build_placement(placement)
            case results.Mesh(mesh):
                return lambda _: find_mesh(self.topology, mesh)
            case results.Shared(number, value):
                return functools.partial(_shared, number, self.of(value))
            case results.Text(texts):
                return self._collection("".join, texts)
            case results.Formatted(value):
                return functools.partial(_formatted, result, self.of(value))
            case results.Logger(name):
                return lambda _: logging.getLogger(name)
            case results.IdOf(path):
                return lambda outputs: id(outputs.objects[path])
        assert_never(result)

    def of_gradients(self, result: results.Result) -> Build:
        """Only autograd gets these, so plain ones need not be detached."""
        items: Any = result.items if isinstance(result, results.TupleOf | results.ListOf) else ()
        if not items or not all(type(e) is results.Tensor and e.history == "none" and not e.layout for e in items):
            return self.of(result)
        positions = [each.position for each in items]
        return lambda outputs: list(map(outputs.values.__getitem__, positions))

    def _collection(self, kind: Callable[[list[Any]], Any], items: tuple[results.Result, ...]) -> Build:
        builds = list(map(self.of, items))
        return lambda outputs: kind([build(outputs) for build in builds])

    def tensor(self, described: results.Tensor, history: str) -> Build:
        """It gives a new tensor each time."""
        position, spec = described.position, described.layout and self.spec(described.layout)
        wrapper = self._wrapper(described) if isinstance(described, results.Wrapper) else None

        def build(outputs: Outputs) -> torch.Tensor:
            tensor = wrapper(outputs) if wrapper else outputs.values[position].detach()
            if spec:
                tensor = torch_tensors.wrap(tensor, spec(outputs, tensor.dtype))
            if outputs.saved and (wrapper or spec):
                _protect_saved(tensor, outputs.saved)
            return tensor if history == "none" else self._with_history(tensor, history)

        return build

    def _wrapper(self, described: results.Wrapper) -> Build:
        shell, attributes = self.of(described.shell), {name: self.of(e) for name, e in described.attributes.items()}
        return lambda outputs: subclasses.Shell(*shell(outputs)).filled({n: e(outputs) for n, e in attributes.items()})

    def _with_history(self, tensor: torch.Tensor, history: str) -> torch.Tensor:
        if history.endswith("parameter") and type(tensor) is torch.Tensor:
            return torch.nn.Parameter(tensor, requires_grad=history == "parameter")
        if history.endswith("parameter"):
            torch_tensors.mark_parameter(tensor)
        if history != "computed":
            return tensor.requires_grad_(history != "frozen parameter")
        with torch.enable_grad():
            return _NoBackward.apply(torch.empty(0, requires_grad=True), [tensor], self.no_backward)

    def spec(self, layout: results.Layout) -> Callable[[Outputs, torch.dtype], torch_tensors.Spec]:
        masks = [(each, self.of(mask)) for each, mask in layout.placements]
        shape, strides, kept = self.of(layout.shape), self.of(layout.strides), list[torch_tensors.Spec]()
        varies = any(isinstance(part, results.Output | results.Tensor | Object) for part in results.parts_of(layout))

        def build(outputs: Outputs, dtype: torch.dtype) -> torch_tensors.Spec:
            if kept:
                return kept[0]
            placements = [torch_tensors.build_placement(each, mask(outputs)) for each, mask in masks]
            mesh = find_mesh(self.topology, layout.mesh)
            spec = torch_tensors.make_spec(mesh, placements, shape(outputs), strides(outputs), dtype)
            kept.extend(() if varies else [spec])
            return spec

        return build


def _always(value: Any) -> Build:
    return lambda _: value


def _once(position: int, build: Build, outputs: Outputs) -> torch.Tensor:
    if (tensor := outputs.tensors.get(position)) is None:
        tensor = outputs.tensors[position] = build(outputs)
    return tensor


def _alias(build: Build, build_other: Build, outputs: Outputs) -> torch.Tensor:
    subclasses.share_version(tensor := build(outputs), build_other(outputs))
    return tensor


def _protect_saved(wrapper: torch.Tensor, saved: Sequence[Any]) -> None:
    """So that the backward pass raises if a write to the wrapper has changed one of the saved tensors."""
    held = set(map(torch_tensors.storage_id, subclasses.plain_tensors(wrapper)))
    for each in saved:
        if isinstance(each, torch.Tensor) and torch_tensors.storage_id(each) in held:
            return subclasses.share_version(wrapper, each)


def _shared(number: int, build: Build, outputs: Outputs) -> Any:
    if number not in outputs.shared:
        outputs.shared[number] = build(outputs)
    return outputs.shared[number]


def _formatted(how: results.Formatted, build: Build, outputs: Outputs) -> str:
    shown = build(outputs)
    if how.grad_fn:
        shown = with_grad_fn(shown, how.grad_fn)
    return repr(shown) if how.conversion == "r" else how.spec % shown if how.conversion else format(shown, how.spec)


def _instance(build_kind: Build, build_items: Build, attributes: dict[str, Build], outputs: Outputs) -> Any:
    """Made without running the class's constructor, which has had its effect in the trace."""
    kind, items = build_kind(outputs), build_items(outputs)
    if issubclass(kind, BaseException):
        instance: Any = kind.__new__(kind, *items)
        if issubclass(kind, SystemExit):  # only this sets its `code`
            SystemExit.__init__(instance, *items)
    elif kind.__module__ == "numpy":
        instance = kind(*items)
    elif scalar := next((each for each in (int, float, str) if issubclass(kind, each)), None):
        instance = scalar.__new__(kind, *items)
    elif issubclass(kind, collections.deque):
        instance = kind(items, attributes["maxlen"](outputs))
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
    for name, build in attributes.items():
        if hasattr(instance, "__dict__") and not hasattr(getattr(kind, name, None), "__set__"):
            vars(instance)[name] = build(outputs)
        else:
            object.__setattr__(instance, name, build(outputs))
    return instance
