"""The zeros that autograd uses for a missing tangent, whose product with anything is zero, infinity included.

PyTorch's own have no memory for a kernel to read, and their views escape a trace. So a trace gets ordinary zeros.
"""

from typing import Any

import torch

from onerank._torch import symbols as symbolic
from onerank._torch.ops import Operator, Traits
from onerank._torch.tensors import storage_id
from onerank.capture.recorder import Recorder
from onerank.graph.ir import leaves

aten = torch.ops.aten

# For each op, how many of its first operands make the result zero if any of them is.
_FACTORS = {aten.mul.Tensor: 2, aten.div.Tensor: 1, aten.linalg_cross.default: 2}


class SymbolicZeros:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._zeros: dict[int, torch.Tensor] = {}  # by storage, which their views share

    def rule(self, op: Operator, traits: Traits, args: Any, kwargs: Any) -> Any:
        if traits.name == "aten._efficientzerotensor.default":
            return self._remembered(self._recorder.run(aten.zeros.default, args, kwargs))
        if not self._zeros:
            return NotImplemented
        named = traits.bind(args, kwargs)
        for storage in _storages([named.get(name) for name in traits.written]):
            self._zeros.pop(storage, None)
        if self._zeros.keys().isdisjoint(_storages(args[: _FACTORS.get(op, 0)])):
            return NotImplemented
        with self._recorder:
            with self._recorder.paused():
                like = op(*args, **kwargs)
            return self._remembered(aten.zeros.default(like.shape, dtype=like.dtype, device=like.device))

    def _remembered(self, zeros: torch.Tensor) -> torch.Tensor:
        self._zeros[storage_id(zeros)] = zeros
        return zeros


def _storages(operands: Any) -> list[int]:
    return [storage_id(each) for each in leaves(operands) if isinstance(each, symbolic.FakeTensor)]
