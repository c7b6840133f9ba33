"""Shows autograd that one output was computed from another, as a loss is from logits.

One node runs the whole backward pass, so the gradient that reaches the earlier output by way of the later is never
seen. Where a hook, `retain_grad` or `autograd.grad` asks for it, a derivative's program computes it. It is then added
before that output's hooks, and taken off after them, since the node will count it again.
"""

import dataclasses
import functools
import graphlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from onerank._torch import autograd, fsdp
from onerank.runtime.derivatives import Forward


@dataclasses.dataclass
class _Watch:
    """One output that others were computed from. Its hooks outlive it."""

    tensor: weakref.ref[torch.Tensor]
    hooks: dict[int, Any]
    link: int  # the id of its node

    def is_asked_for(self, asked: set[int]) -> bool:
        tensor = self.tensor()
        if self.link in asked or (tensor is not None and tensor.retains_grad):
            return True
        # FSDP2's hooks are on every output, and only need to run in time.
        return not all(fsdp.is_state(getattr(hook, "__self__", None)) for hook in self.hooks.values())


@dataclasses.dataclass
class _Outputs:
    ancestors: tuple[tuple[int, ...], ...]
    forward: Forward
    specs: Sequence[Any]
    watches: dict[int, _Watch] = dataclasses.field(default_factory=dict)  # each after its ancestors
    _wanted: set[int] = dataclasses.field(default_factory=set)  # those asked for, and those that lead to one
    _backward_pass: int = -1  # in which that was found

    def must_pass_on(self, at: int) -> bool:
        if self._backward_pass != autograd.current_pass():
            asked, wanted = {id(node) for node, _ in autograd.edges_asked_for()}, set[int]()
            for place, watch in self.watches.items():
                if watch.is_asked_for(asked) or not wanted.isdisjoint(self.ancestors[place]):
                    wanted.add(place)
            self._backward_pass, self._wanted = autograd.current_pass(), wanted
        return not self._wanted.isdisjoint(self.ancestors[at])


class CompiledOutput(torch.autograd.Function):
    """Takes the node's output, then its ancestors as the caller has them, then those as the node gave them."""

    @staticmethod
    def forward(ctx: Any, outputs: _Outputs, at: int, output: torch.Tensor, *ancestors: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.outputs, ctx.at = outputs, at
        return output.view_as(output) if autograd.is_view(output) else output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[Any, ...]:
        outputs, ancestors = ctx.outputs, ctx.outputs.ancestors[ctx.at]
        found: dict[int, Any] = {}
        if gradient is not None and ancestors and outputs.must_pass_on(ctx.at):
            found = outputs.forward.derive({ctx.at: gradient}, outputs.specs, ancestors)
        parts = list(map(found.get, ancestors))
        return None, None, gradient, *parts, *(None if each is None else -each for each in parts)


def link_ancestors(
    given: Sequence[torch.Tensor], ancestors: tuple[tuple[int, ...], ...], forward: Forward, specs: Sequence[Any]
) -> list[torch.Tensor]:
    """`given` has the node's outputs. Returns those for the caller."""
    outputs, linked = _Outputs(ancestors, forward, specs), list(given)
    earlier = {at for each in ancestors for at in each}
    for at in _in_order(ancestors):
        if ancestors[at] or at in earlier:
            edges = [*(linked[each] for each in ancestors[at]), *(given[each] for each in ancestors[at])]
            linked[at] = tensor = CompiledOutput.apply(outputs, at, given[at], *edges)
        if at in earlier:
            with tensor.register_hook(print) as handle:  # a tensor shows its table only to a new hook
                outputs.watches[at] = _Watch(weakref.ref(tensor), handle.hooks_dict_ref(), id(tensor.grad_fn))
    return linked


@functools.lru_cache(256)
def _in_order(ancestors: tuple[tuple[int, ...], ...]) -> list[int]:
    return list(graphlib.TopologicalSorter(dict(enumerate(ancestors))).static_order())
