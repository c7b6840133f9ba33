"""Builds a call's result from a program's outputs, and replays the changes that the step made to Python state."""

import collections
import functools
import importlib
from collections.abc import Mapping
from typing import Any

import torch

from onerank._torch import modules
from onerank._torch import tensors as inside
from onerank.artifact.program import Recipe
from onerank.errors import Refusal
from onerank.signature.code import user_line
from onerank.signature.place import find_mesh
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


class Results:
    """One call's outputs. `specs` keeps DTensor layouts from call to call."""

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

    def apply(self, effect: Recipe) -> None:
        owner = self._objects[effect[1]]
        match effect:
            case ["gradient", _, value]:
                owner.grad = self.build(value)
            case ["layout", _, layout]:
                inside.set_spec(owner, self._spec(layout, owner.dtype))
            case ["state", _, parameter, name, value]:
                owner.state[self.build(parameter)][name] = self.build(value)
            case ["item", _, key, value]:
                owner[key] = self.build(value)
            case ["attribute", _, name, value]:
                buffers = vars(owner).get(modules.BUFFERS, ())
                (buffers if name in buffers else vars(owner))[name] = self.build(value)
            case ["stepped", _] if modules.is_scheduler_wrapper(owner.step):
                setattr(owner, modules.STEP_WAS_CALLED, True)
            case ["schedule", _, arguments]:
                args, kwargs = self.build(arguments)
                owner.step(*args, **kwargs)

    def build(self, recipe: Recipe) -> Any:
        match recipe:
            case ["tensor", position, history, layout]:
                if position not in self._tensors:
                    self._tensors[position] = self._tensor(self._outputs[position].detach(), history, layout)
                return self._tensors[position]
            case ["literal", value]:
                return value
            case ["object", path]:
                return self._objects[path]
            case ["output", position]:
                return self._outputs[position]
            case ["tuple" | "list" | "dict" as kind, items]:
                return {"tuple": tuple, "list": list, "dict": dict}[kind](map(self.build, items))
            case ["instance", kind, items, attributes]:
                return self._instance(self.build(kind), list(map(self.build, items)), attributes)
            case ["class", module, name]:
                return functools.reduce(getattr, name.split("."), importlib.import_module(module))
            case ["member", kind, name]:
                return self.build(kind)[name]
            case ["float", text]:
                return float(text)
            case ["torch", name]:
                return getattr(torch, name)
            case ["device", kind]:
                return self._device if kind == "cuda" else torch.device(kind)
            case ["placement", encoded]:
                return inside.decode_placement(encoded)
            case ["mesh", mesh]:
                return find_mesh(self._topology, mesh)
        raise ValueError(f"unknown recipe {recipe}")

    def _tensor(self, tensor: torch.Tensor, history: str, layout: Recipe | None) -> torch.Tensor:
        if layout:
            tensor = inside.wrap(tensor, self._spec(layout, tensor.dtype))
        if history != "computed":
            return tensor.requires_grad_() if history == "leaf" else tensor
        with torch.enable_grad():
            return _NoBackward.apply(torch.empty(0, requires_grad=True), [tensor], self._step)

    def _spec(self, layout: Recipe, dtype: torch.dtype) -> inside.Spec:
        if spec := self._specs.get(id(layout)):
            return spec
        mesh, placements, shape, strides = layout
        decoded = [inside.decode_placement(encoded, self.build(mask)) for encoded, mask in placements]
        spec = inside.make_spec(find_mesh(self._topology, mesh), decoded, self.build(shape), self.build(strides), dtype)
        if all(part[0] == "literal" for part in (*shape[1], *strides[1], *(mask for _, mask in placements))):
            self._specs[id(layout)] = spec
        return spec

    def _instance(self, kind: Any, items: list[Any], attributes: dict[str, Recipe]) -> Any:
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
        for name, recipe in attributes.items():
            if hasattr(instance, "__dict__") and not hasattr(getattr(kind, name, None), "__set__"):
                vars(instance)[name] = self.build(recipe)
            else:
                object.__setattr__(instance, name, self.build(recipe))
        return instance
