"""Holds an op's results against its shape rule, and a call against its function."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from onerank._torch.meshes import real_tensors
from onerank._torch.ops import Operator
from onerank.graph.ir import Formula, Function, Op, Value, leaves, map_leaves

_META = torch.device("meta")
_rule_results: dict[Hashable, Any] = {}


@dataclasses.dataclass(frozen=True)
class _Type:
    dtype: torch.dtype
    shape: tuple[int | None, ...]  # None for a size that varies

    @staticmethod
    def of(thing: Any) -> "_Type | None":
        if not isinstance(thing, Value | torch.Tensor):
            return None
        return _Type(thing.dtype, tuple(None if isinstance(each, Formula) else each for each in thing.shape))


def is_typed_as(op: Op, earlier: Op) -> bool:
    """True of a copy of that op, which may have given up results that nothing reads."""
    return (
        op.target == earlier.target
        and _type_of_arguments(op) == _type_of_arguments(earlier)
        and len(op.results) == len(earlier.results)
        and not _difference("result", op.results, earlier.results)
    )


def type_error(op: Op) -> str:
    """Empty if there is none."""
    if op.callee:
        return _call_error(op, op.callee)
    if op.traits and op.traits.written and not op.traits.changes_view and op.values == [] and not op.written:
        return "writes to an argument, and does not say so"
    rule = op.target if isinstance(op.target, Operator) else op.definition.shape_rule
    if rule is None or not op.values or op.is_symbolic or any(each.symbols for each in op.values):
        return ""
    if (key := _type_of_arguments(op)) not in _rule_results:
        try:
            with real_tensors():
                args, kwargs = map_leaves(_example, (op.args, op.kwargs))
                _rule_results[key] = leaves(rule(*args, **kwargs))
        except Exception as error:
            return f"is refused by its shape rule: {error}"
    return _difference("result", op.results, _rule_results[key])


def _call_error(op: Op, function: Function) -> str:
    inputs, symbols = list(function.graph.inputs.values()), function.graph.symbols
    if inputs and not isinstance(op.args[0], Value):
        return ""  # it takes a list, which an earlier pass has held against the function
    if len(op.args) != len(inputs) + len(symbols):
        return f"has {len(op.args)} arguments for {len(inputs) + len(symbols)} parameters"
    written = {each.storage for each in op.written}
    if any(op.args[at].storage not in written for at in function.definition.writes):
        return "writes to an argument, and does not say so"
    return _difference("argument", op.args, inputs) or _difference("result", op.results, function.graph.outputs)


def _difference(what: str, given: Sequence[Any], wanted: Sequence[Any]) -> str:
    for at, (ours, theirs) in enumerate(zip(map(_Type.of, given), map(_Type.of, wanted))):
        if ours is not None and ours != theirs:
            return f"has {ours} as {what} {at}, in the place of {theirs}"
    return ""


def _type_of_arguments(op: Op) -> Hashable:
    def type_of(thing: Any) -> Any:
        if isinstance(thing, Value):
            return _Type.of(thing), tuple(each for each in thing.strides if not isinstance(each, Formula))
        return Formula if isinstance(thing, Formula) else thing

    return op.target, repr(map_leaves(type_of, (op.args, op.kwargs)))


def _example(thing: Any) -> Any:
    if isinstance(thing, Value):
        strides: Any = [1 if isinstance(each, Formula) else each for each in thing.strides]
        return torch.empty_strided(thing.shape, strides, dtype=thing.dtype, device=_META)  # type: ignore[arg-type]
    return 1.5 if isinstance(thing, Formula) else _META if isinstance(thing, torch.device) else thing
