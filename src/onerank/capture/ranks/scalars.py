"""DTensor's dispatch would fix a symbolic scalar to its value, so one passes through it as a plain number."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from onerank._torch.ops import Operator
from onerank.graph.ir import leaves, map_leaves


class HiddenScalars:
    def __init__(self) -> None:
        self.op: Operator | None = None  # that DTensor is dispatching with such numbers
        self._symbols: dict[float, Any] = {}

    def dispatch(self, pass_on: Callable[..., Any], op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = list(leaves((args, kwargs)))
        if not any(isinstance(each, torch.SymInt | torch.SymFloat) for each in operands):
            return pass_on(op, args, kwargs)
        taken = {each for each in operands if isinstance(each, int | float)}
        free = (number for number in itertools.count(2) if taken.isdisjoint((number, number + 0.5)))

        def hidden(operand: Any) -> Any:
            if not isinstance(operand, torch.SymInt | torch.SymFloat):
                return operand
            number = next(free) + (0.5 if isinstance(operand, torch.SymFloat) else 0)
            self._symbols[number] = operand
            return number

        self.op = op
        try:
            return pass_on(op, *map_leaves(hidden, (args, kwargs)))
        finally:
            self.op, self._symbols = None, {}

    def restored(self, operand: Any) -> Any:
        """For an operand of the op on local tensors."""
        return self._symbols.get(operand, operand) if type(operand) in (int, float) else operand
