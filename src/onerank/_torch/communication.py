"""Sees plain code's first collective coming."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

_NAMESPACES = ("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_MESSAGES = ("c10d::send", "c10d::recv_", "c10d::recv_any_source_")  # which a program makes as plain code does


class BeforeFirstCollective(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, callback: Callable[[], None]) -> None:
        super().__init__()
        self._callback: Callable[[], None] | None = callback

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or it would import the compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # so that it shows its local ops
        is_operator = isinstance(op, torch._ops.OpOverload)
        if self._callback and is_operator and op.namespace in _NAMESPACES and op.name() not in _MESSAGES:
            self._callback()
            self._callback = None
        return op(*args, **(kwargs or {}))
