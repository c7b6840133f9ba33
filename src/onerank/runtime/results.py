"""Builds a call's result from a program's outputs, and replays the changes that the step made to Python state."""

import collections
import functools
import importlib
from collections.abc import Mapping
from typing import Any, assert_never

import torch

from onerank._torch import modules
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
    def forward(ctx: Any, anchor: torch.Tensor, output: list[torch.Tensor], step: str) -> torch.Tensor:
        ctx.step = step
        return output[0]

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise Refusal(
            f"{user_line(quote=True) or 'The caller'}: a backward pass reached an output of the compiled step "
            f"`{ctx.step}`, which keeps no autograd graph. Call `backward()` inside the step, or detach the output."
        )


class ResultBuilder:
    """For one call's outputs. `specs` keeps DTensor layouts from call to call."""

    def __init__(
        self,
        step: str,
        outputs: list[Any],
        objects: Mapping[str, Any],
        topology: Topology,
        specs: dict[int, Any],
        device: Any,
    ) -> None:
        self._step, self._outputs, self._objects, self._topology, self._specs = step, outputs, objects, topology, specs
        self._device = device
        self._tensors: dict[int, torch.Tensor] = {}

    def apply(self, effect: results.Effect) -> None:
        owner = self._objects[effect.path]
        match effect:
            case results.SetGradient(_, value):
                owner.grad = self.build(value)
            case results.SetLayout(_, layout):
                torch_tensors.set_spec(owner, self._spec(layout, owner.dtype))
            case results.SetOptimizerState(_, parameter, name, value):
                owner.state[self.build(parameter)][name] = self.build(value)
            case results.SetItem(_, key, value):
                owner[key] = self.build(value)
            case results.SetAttribute(_, name, value):
                buffers = vars(owner).get(modules.BUFFERS, ())
                (buffers if name in buffers else vars(owner))[name] = self.build(value)
            case results.MarkStepped():
                if modules.is_scheduler_wrapper(owner.step):
                    setattr(owner, modules.STEP_WAS_CALLED, True)
            case results.StepScheduler(_, arguments):
                args, kwargs = self.build(arguments)
                owner.step(*args, **kwargs)
            case _:
                assert_never(effect)

    def build(self, result: results.Result) -> Any:
        match result:
            case results.Tensor(position, history, layout):
                if position not in self._tensors:
                    self._tensors[position] = self._tensor(self._outputs[position].detach(), history, layout)
                return self._tensors[position]
            case results.Constant(value):
                return value
            case Object(path):
                return self._objects[path]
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
                return self._device if device == "cuda" else torch.device(device)
            case results.Placement(placement):
                return torch_tensors.build_placement(placement)
            case results.Mesh(mesh):
                return find_mesh(self._topology, mesh)
        assert_never(result)

    def _tensor(self, tensor: torch.Tensor, history: str, layout: results.Layout | None) -> torch.Tensor:
        if layout:
            tensor = torch_tensors.wrap(tensor, self._spec(layout, tensor.dtype))
        if history != "computed":
            return tensor.requires_grad_() if history == "leaf" else tensor
        with torch.enable_grad():
            return _NoBackward.apply(torch.empty(0, requires_grad=True), [tensor], self._step)

    def _spec(self, layout: results.Layout, dtype: torch.dtype) -> torch_tensors.Spec:
        if spec := self._specs.get(id(layout)):
            return spec
        placements = [torch_tensors.build_placement(each, self.build(mask)) for each, mask in layout.placements]
        mesh, shape, strides = (
            find_mesh(self._topology, layout.mesh),
            self.build(layout.shape),
            self.build(layout.strides),
        )
        spec = torch_tensors.make_spec(mesh, placements, shape, strides, dtype)
        if not any(isinstance(part, results.Output | results.Tensor | Object) for part in results.parts_of(layout)):
            self._specs[id(layout)] = spec
        return spec

    def _instance(self, kind: Any, items: list[Any], attributes: dict[str, results.Result]) -> Any:
        """Made without running the class's constructor, which has had its effect in the trace."""
        if issubclass(kind, tuple | frozenset):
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
