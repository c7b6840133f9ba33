"""Lets the ranks whose shard has no row, or one, share the others' program.

PyTorch's shape rules treat those lengths apart, and each such test would become a guard. So a rule is answered as for a
long shard, and is then run again for each short one. Where its result differs, the program excludes that length.
"""

from collections.abc import Mapping
from typing import Any

import torch

from onerank._torch import symbols as symbolic
from onerank._torch.meshes import real_tensors
from onerank._torch.ops import Operator
from onerank._torch.overrides import Overrides
from onerank.capture.symbols import SymbolTable
from onerank.graph.ir import Formula, leaves, map_leaves
from onerank.signature.code import called_by_user
from onerank.signature.position import evaluate

_LONG = 2
_META = torch.device("meta")


def run_shape_rule(symbols: SymbolTable, op: Operator, args: Any, kwargs: Any) -> Any:
    if not symbols.short_lengths:
        return op(*args, **kwargs)
    operands = map_leaves(lambda each: _Operand.of(each, symbols), (args, kwargs))  # before a rule changes any
    names = {name for each in leaves(operands) if isinstance(each, _Operand) for name in each.names}
    if not (short := sorted(names & symbols.short_lengths)):
        return op(*args, **kwargs)
    try:
        with symbols.env.as_if_long():
            result = op(*args, **kwargs)
    except Exception:  # which the step may catch, and a short shard may not cause
        _exclude_short(symbols, short)
        raise
    traced = [_Operand.of(each, symbols) for each in leaves(result)]
    for case in symbols.cases.distinct(short) or ():
        lengths = {name: case[name] for name in short if case[name] < _LONG}
        if lengths and not _agrees(op, operands, traced, symbols.values | case, lengths):
            symbols.exclude(lengths)
    return result


def watch_layout_queries(overrides: Overrides, symbols: SymbolTable) -> None:
    """A short shard has strides of its own, and is contiguous where a long one is not."""

    def watch(name: str) -> None:
        def query(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            answer = original(tensor, *args, **kwargs)
            if symbols.short_lengths and (answer is not True or args or kwargs) and called_by_user():
                _exclude_short(symbols, sorted(_Operand.of(tensor, symbols).names & symbols.short_lengths))
            return answer

        original = overrides.method(symbolic.FakeTensor, name, query)

    for name in ("is_contiguous", "stride", "dim_order"):
        watch(name)


def _exclude_short(symbols: SymbolTable, names: list[str]) -> None:
    for name in names:
        for length in (each for each in range(_LONG) if each in symbols.cases.domains[name]):
            symbols.exclude({name: length})


def _agrees(op: Operator, operands: Any, traced: list[Any], values: dict[str, Any], lengths: dict[str, int]) -> bool:
    def given(each: Any) -> Any:
        return each.example(values) if isinstance(each, _Operand) else _META if isinstance(each, torch.device) else each

    try:
        with real_tensors():
            # With one row, a copy for the sake of its layout may be a view in eager.
            longer = values | {name: _LONG for name, length in lengths.items() if length == 1}
            tensors = [each for each in (*leaves(operands), *traced) if isinstance(each, _Operand) and each.dtype]
            if longer != values and not all(each.example(longer).is_contiguous() for each in tensors):
                return False
            args, kwargs = map_leaves(given, operands)
            return list(map(_type, leaves(op(*args, **kwargs)))) == [_type(given(each)) for each in traced]
    except Exception:  # as where a size depends on data, or the op takes no empty tensor
        return False


def _type(result: Any) -> Any:
    return (result.shape, result.dtype) if isinstance(result, torch.Tensor) else result


class _Operand:
    """A tensor or a symbolic number, as formulas."""

    def __init__(self, numbers: Any, dtype: torch.dtype | None) -> None:
        self._numbers, self.dtype = numbers, dtype
        self.names = {name for each in leaves(numbers) if isinstance(each, Formula) for name in each.names}

    @staticmethod
    def of(thing: Any, symbols: SymbolTable) -> Any:
        def formula(number: Any) -> Any:
            return symbols.formula(number) if symbols.is_named(number) else None

        if isinstance(thing, torch.Tensor):
            return _Operand(map_leaves(formula, (tuple(thing.shape), thing.stride())), thing.dtype)
        return _Operand(formula(thing), None) if isinstance(thing, symbolic.SYMBOLIC) else thing

    def example(self, values: Mapping[str, Any]) -> Any:
        numbers = map_leaves(lambda x: evaluate(x.text, values) if isinstance(x, Formula) else x, self._numbers)
        return torch.empty_strided(*numbers, dtype=self.dtype, device=_META) if self.dtype else numbers
