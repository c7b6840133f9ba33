"""Whether eager FSDP2 would have reduced a gradient that reached a block's gathered parameters.

A trace reduces each such gradient. Eager does so only at two moments: when the backward pass reaches the block's
inputs, and at its end, provided that it has passed a tensor in the result of some block of the same model.
"""

import collections
import dataclasses
import math
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from onerank._torch import autograd


@dataclasses.dataclass
class Span:
    """The autograd nodes of one forward pass through a block, by their numbers."""

    inputs: list[Hashable]
    start: int
    end: float = math.inf
    result_was_passed: bool = False  # in the current backward pass


def place_of(tensor: torch.Tensor) -> Hashable:
    """Where its gradient arrives."""
    return tensor.grad_fn or id(tensor)


class Passes:
    """A backward pass, with those that are nested in it."""

    def __init__(self) -> None:
        self.senders: dict[Hashable, list[Any]] = collections.defaultdict(list)  # the nodes that send to each place

    def add(self, roots: Iterable[Any]) -> None:
        for node in autograd.nodes_behind(roots):
            for target, _ in node.next_functions:
                self.senders[id(target.variable) if hasattr(target, "variable") else target].append(node)

    def last_sender(self, node: Any) -> int:
        return max(map(autograd.number_of, self.senders[node]), default=-1)

    def would_reduce(self, gather: Any, spans: Iterable[Span], reduces_at_the_end: bool) -> bool:
        """The earliest forward pass that the backward pass meets has the last word."""
        for span in spans:
            numbers = (autograd.number_of(node) for each in span.inputs for node in self.senders[each])
            if any(span.start <= number < span.end for number in numbers):
                return all(autograd.number_of(node) >= span.start for node in self.senders[gather])
            if span.result_was_passed:
                break
        return reduces_at_the_end
