"""Ops that are recorded apart from the trace, as the template for a block's copies."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onerank.graph.ir import Op, Origin, Value


@dataclasses.dataclass(frozen=True)
class KeyDraw:
    """A random op's key, of which each copy of a recording needs its own."""

    at: int  # among the ops
    make: Callable[[], Sequence[torch.Tensor]]
    keys: list[Value]
    origin: Origin


@dataclasses.dataclass
class Recording:
    """Ops that are kept to be copied. The tensors that they make are known only while it is being recorded."""

    ops: list[Op] = dataclasses.field(default_factory=list)
    draws: list[KeyDraw] = dataclasses.field(default_factory=list)
    sizes: dict[Value, tuple[Any, Any]] = dataclasses.field(default_factory=dict)  # the shape and strides of each base
    known: dict[int, dict[Any, Value]] = dataclasses.field(default_factory=dict)
