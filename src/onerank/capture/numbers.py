"""Lets a symbol pass for the number that it stands for, where Python or PyTorch would fix it to one value."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from onerank._torch import symbols as symbolic
from onerank._torch.overrides import Overrides, class_called_as
from onerank.graph.ir import leaves
from onerank.signature.code import called_by_user

_PLAIN: dict[Any, Any] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_ARITHMETIC = ("__add__", "__radd__", "__sub__", "__rsub__", "__mul__", "__rmul__")


def _as_number(value: Any) -> Any:
    """A symbolic truth value as 0 or 1, with no branch."""
    return torch.sym_ite(value, 1, 0) if isinstance(value, torch.SymBool) else value


def _divmod(left: Any, right: Any) -> Any:
    return (left // right, left % right) if torch.SymInt in (type(left), type(right)) else divmod(left, right)


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


def _isinstance(value: Any, kind: Any) -> bool:
    return isinstance(_PLAIN[type(value)]() if type(value) in _PLAIN else value, kind)


def _extreme(builtin: Callable[..., Any], on_symbols: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def extreme(*terms: Any, **options: Any) -> Any:
        kinds = set(map(type, terms))
        if torch.SymInt in kinds and kinds <= {int, torch.SymInt} and not options:
            return functools.reduce(on_symbols, terms)
        return builtin(*terms, **options)

    return extreme


def _conversion(builtin: type, on_symbol: Callable[[Any], Any]) -> type:
    """A class, so that another thread which meets it can still use it as one."""

    def convert(*args: Any, **kwargs: Any) -> Any:
        is_symbol = len(args) == 1 and type(args[0]) in _PLAIN
        return on_symbol(_as_number(args[0])) if is_symbol else builtin(*args, **kwargs)

    return class_called_as(builtin, convert)


# Put among the globals of the user's modules for the length of a trace.
BUILTINS = {
    "isinstance": _isinstance,
    "len": _len,
    "divmod": _divmod,
    "min": _extreme(min, torch.sym_min),
    "max": _extreme(max, torch.sym_max),
    "int": _conversion(int, torch.sym_int),
    "float": _conversion(float, torch.sym_float),
}


def install(overrides: Overrides) -> None:
    for kind, plain in _PLAIN.items():
        for name in ("__hash__", "__repr__", "__format__"):
            _give_value_to_users(overrides, kind, name, plain)
    for name in ("tensor", "as_tensor"):
        _build_from_symbols(overrides, name)
    for name in _ARITHMETIC:
        _count_truth_values(overrides, name)
    _add_truth_values(overrides)
    for name in symbolic.MATH_FUNCTIONS:
        _apply_to_symbols(overrides, name)
    _index_by_symbols(overrides)


def _give_value_to_users(overrides: Overrides, kind: type, name: str, plain: type) -> None:
    """As a dict key or in a string, the user's code must get the value, and the program a condition."""

    def method(number: Any, *args: Any) -> Any:
        return getattr(plain(number), name)(*args) if called_by_user() else original(number, *args)

    original = overrides.method(kind, name, method)


def _count_truth_values(overrides: Overrides, name: str) -> None:
    def method(truth: torch.SymBool, other: Any) -> Any:
        if type(other) not in (*_PLAIN, *_PLAIN.values()):
            return original(truth, other)
        return getattr(_as_number(truth), name)(int(other) if type(other) is bool else _as_number(other))

    original = overrides.method(torch.SymBool, name, method)


def _add_truth_values(overrides: Overrides) -> None:
    """Some releases would put `False` itself into a sum."""

    def replace(name: str) -> None:
        original = overrides.method(
            torch.SymInt, name, lambda number, other: original(number, int(other) if type(other) is bool else other)
        )

    for name in _ARITHMETIC:
        replace(name)


def _apply_to_symbols(overrides: Overrides, name: str) -> None:
    def function(*args: Any) -> Any:
        if len(args) == 1 and type(args[0]) in _PLAIN and called_by_user():
            return symbolic.apply_math(name, _as_number(args[0]))
        return original(*args)

    original = overrides.method(math, name, function)


def _build_from_symbols(overrides: Overrides, name: str) -> None:
    def build(data: Any, *args: Any, **options: Any) -> torch.Tensor:
        kinds = set(map(type, leaves(data)))
        if args or not kinds <= {*_PLAIN, *_PLAIN.values()} or kinds.isdisjoint(_PLAIN):
            return original(data, *args, **options)
        requires_grad = options.pop("requires_grad", False)
        widest = original([_PLAIN.get(kind, kind)() for kind in kinds]).dtype
        options["dtype"] = options.get("dtype") or widest

        def nest(part: Any) -> torch.Tensor:
            if isinstance(part, list | tuple):
                return torch.stack(list(map(nest, part)))
            return torch.full((), _as_number(part), **options)

        return nest(data).requires_grad_(requires_grad)

    original = overrides.method(torch, name, build)


def _index_by_symbols(overrides: Overrides) -> None:
    def resolved(tensor: torch.Tensor, key: Any) -> tuple[torch.Tensor, Any]:
        """A view and a key that select the same elements, with no symbol left as a bare index or in a list."""
        parts = list(map(_as_index, key if type(key) is tuple else [key]))
        at = next((at for at, each in enumerate(parts) if isinstance(each, torch.SymInt)), None)
        if at is None or not all(each is None or each is ... or _takes_one_dim(each) for each in parts):
            return tensor, tuple(parts) if type(key) is tuple else parts[0]
        before, after = (sum(each is not None for each in side) for side in (parts[:at], parts[at:]))
        dim = -after if any(each is ... for each in parts[:at]) else before
        return resolved(tensor.select(dim, parts[at]), (*parts[:at], *parts[at + 1 :]))

    def get(tensor: torch.Tensor, key: Any) -> torch.Tensor:
        return stock_get(*resolved(tensor, key))

    def put(tensor: torch.Tensor, key: Any, value: Any) -> None:
        stock_put(*resolved(tensor, key), value)

    stock_get = overrides.method(symbolic.FakeTensor, "__getitem__", get)
    stock_put = overrides.method(symbolic.FakeTensor, "__setitem__", put)


def _as_index(part: Any) -> Any:
    kinds = set(map(type, part)) if type(part) is list else set()
    return torch.tensor(part) if torch.SymInt in kinds and kinds <= {int, torch.SymInt} else part


def _takes_one_dim(part: Any) -> bool:
    if isinstance(part, torch.Tensor):
        return part.dtype in (torch.int32, torch.int64)
    return type(part) in (int, slice, torch.SymInt) or (type(part) is list and set(map(type, part)) == {int})
