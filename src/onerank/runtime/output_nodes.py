"""Shows autograd which inputs and other outputs each of a program's outputs was computed from.

One node for them all would run the hooks and nodes behind an output that got no gradient, and would hide the gradient
that reaches logits by way of their loss. So each output has a node, which only notes its gradient. The inputs that the
same outputs reach share another, and the first of those to run has the program's backward pass run.
"""

import dataclasses
import functools
import graphlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onerank._torch import autograd, fsdp
from onerank._torch.tensors import local_of
from onerank.errors import Refusal
from onerank.program.program import Differentiable
from onerank.runtime.derivatives import Forward
from onerank.signature.code import user_line

Gradients = Sequence[torch.Tensor | None]
# From the outputs' gradients, and whether no more will come in this pass, to the inputs'.
PassBack = Callable[[Gradients, bool], Gradients]


@dataclasses.dataclass
class _Watch:
    """An output that others were computed from. Its hooks outlive it."""

    tensor: weakref.ref[torch.Tensor]
    hooks: dict[int, Any]

    @property
    def is_watched(self) -> bool:
        if (tensor := self.tensor()) is not None and tensor.retains_grad:
            return True
        # FSDP2's hooks are on every output, and only need to run in time.
        return not all(fsdp.is_state(getattr(hook, "__self__", None)) for hook in self.hooks.values())


@dataclasses.dataclass
class _Pass:
    """One backward pass through the call."""

    wanted: set[int]  # the outputs whose gradients somebody looks at, and those that lead to one
    arrived: set[int] = dataclasses.field(default_factory=set)
    received: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)  # by output
    found: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)  # by input

    def add(self, gradients: Gradients) -> None:
        for at, each in enumerate(gradients):
            if each is not None:
                self.found[at] = self.found[at] + each if at in self.found else each


@dataclasses.dataclass
class Nodes:
    """What the nodes of one call share."""

    link: Differentiable
    pass_back: PassBack
    forward: Forward | None
    specs: Sequence[Any]
    _of_outputs: dict[int, weakref.ref[Any]] = dataclasses.field(default_factory=dict)
    _watches: dict[int, _Watch] = dataclasses.field(default_factory=dict)  # each after its ancestors
    _passes: dict[int, _Pass] = dataclasses.field(default_factory=dict)

    def connect(self, inputs: list[torch.Tensor], outputs: list[Callable[[], torch.Tensor]]) -> list[torch.Tensor]:
        layout = _layout_of(self.link.sources, self.link.ancestors or ((),) * len(outputs))
        edges = [CompiledInputs.apply(self, places, *(inputs[at] for at in places)) for places in layout.groups]
        connected: dict[int, torch.Tensor] = {}
        for at, groups in layout.groups_behind.items():
            behind = [*map(connected.__getitem__, self._ancestors(at)), *(edges[each] for each in groups)]
            anchor = [] if any(each.requires_grad for each in behind) else [torch.empty(0, requires_grad=True)]
            connected[at] = tensor = CompiledOutput.apply(self, at, outputs[at], *behind, *anchor)
            self._of_outputs[at] = weakref.ref(tensor.grad_fn)
            if at in layout.ancestors:
                with tensor.register_hook(print) as handle:  # a tensor shows its table only to a new hook
                    self._watches[at] = _Watch(weakref.ref(tensor), handle.hooks_dict_ref())
        return [connected[at] for at in range(len(outputs))]

    def on_output(self, at: int, gradient: torch.Tensor | None) -> list[torch.Tensor | None]:
        """The gradients for its ancestors. The backward pass does not give those, so a derivative's program must."""
        current, ancestors, derived = self._current(), self._ancestors(at), dict[Any, Any]()
        current.arrived.add(at)
        if gradient is not None and self.forward and not current.wanted.isdisjoint(ancestors):
            derived = self.forward.derive({at: gradient}, self.specs, ancestors)
            current.add(list(map(derived.get, self.link.inputs)))
        elif gradient is not None:
            current.received[at] = gradient
        return list(map(derived.get, ancestors))

    def on_inputs(self, places: tuple[int, ...]) -> list[torch.Tensor | None]:
        current = self._current()
        if not current.received.keys().isdisjoint(self.link.sources[places[0]]):
            # Within one thread, autograd runs the later nodes first, and so every output's before this.
            late = (node() for at, node in self._of_outputs.items() if at not in current.arrived)
            is_last = not any(each is not None and autograd.will_run(each) for each in late)
            current.add(self.pass_back([current.received.pop(at, None) for at in range(len(self.specs))], is_last))
        found = [current.found.pop(at, None) for at in places]
        for each in found if self._watches and torch.is_grad_enabled() else ():
            if each is not None and each.requires_grad:
                each.register_hook(self._before_second_derivative)
        return found

    def _before_second_derivative(self, _: torch.Tensor) -> None:
        if any(each.is_watched for each in self._watches.values()):
            raise Refusal(
                "a second derivative would pass by the hook or the retained gradient of a compiled call's result. "
                "Leave that module uncompiled."
            ).at(user_line(quote=True))

    def _ancestors(self, at: int) -> tuple[int, ...]:
        return self.link.ancestors[at] if self.link.ancestors else ()

    def _current(self) -> _Pass:
        if (number := autograd.current_pass()) not in self._passes:
            asked, wanted = autograd.nodes_asked_for() if self._watches else (), set[int]()
            for at, watch in self._watches.items():
                if watch.is_watched or self._of_outputs[at]() in asked or not wanted.isdisjoint(self._ancestors(at)):
                    wanted.add(at)
            self._passes[number] = _Pass(wanted)
            autograd.after_backward(lambda: self._passes.__delitem__(number))
        return self._passes[number]


class CompiledInputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, nodes: Nodes, places: tuple[int, ...], *inputs: torch.Tensor) -> torch.Tensor:
        ctx.nodes, ctx.places = nodes, places
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=local_of(inputs[0]).device)  # so that it runs on that device's thread and stream

    @staticmethod
    def backward(ctx: Any, _: Any) -> tuple[Any, ...]:
        return None, None, *ctx.nodes.on_inputs(ctx.places)


class CompiledOutput(torch.autograd.Function):
    """It takes its ancestors, and then the results of the nodes for its inputs."""

    @staticmethod
    def forward(ctx: Any, nodes: Nodes, at: int, output: Callable[[], torch.Tensor], *_: torch.Tensor) -> torch.Tensor:
        ctx.nodes, ctx.at = nodes, at
        ctx.set_materialize_grads(False)
        return output()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[Any, ...]:
        found = [None, None, None, *ctx.nodes.on_output(ctx.at, gradient)]
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


@dataclasses.dataclass(frozen=True)
class _Layout:
    groups: list[tuple[int, ...]]  # of the inputs that the same outputs reach
    groups_behind: dict[int, list[int]]  # each output, after its ancestors, with the groups that those do not reach
    ancestors: set[int]


@functools.lru_cache(256)
def _layout_of(sources: tuple[tuple[int, ...], ...], ancestors: tuple[tuple[int, ...], ...]) -> _Layout:
    groups = {each: tuple(at for at, other in enumerate(sources) if other == each) for each in dict.fromkeys(sources)}
    behind = {
        at: [number for number, each in enumerate(groups) if at in each and set(each).isdisjoint(ancestors[at])]
        for at in graphlib.TopologicalSorter(dict(enumerate(ancestors))).static_order()
    }
    return _Layout(list(groups.values()), behind, {at for each in ancestors for at in each})
