"""Lets a symbol pass for the number that it stands for, where Python or PyTorch would fix it to one value."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from onerank._torch import symbols as symbolic
from onerank._torch.overrides import Overrides
from onerank.graph.ir import leaves
from onerank.signature.code import is_user_frame

_PLAIN = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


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

    class Converting(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            is_symbol = len(args) == 1 and isinstance(args[0], torch.SymInt | torch.SymFloat)
            return on_symbol(args[0]) if is_symbol else builtin(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, builtin)

    return Converting(builtin.__name__, (builtin,), {})


# Put among the globals of the user's modules for the length of a trace.
BUILTINS = {
    "isinstance": _isinstance,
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
    _index_by_symbols(overrides)


def _give_value_to_users(overrides: Overrides, kind: type, name: str, plain: type) -> None:
    """As a dict key or in a string, the user's code must get the value, and the program a condition."""

    def method(number: Any, *args: Any) -> Any:
        return getattr(plain(number), name)(*args) if is_user_frame(sys._getframe(2)) else original(number, *args)

    original = overrides.method(kind, name, method)


def _build_from_symbols(overrides: Overrides, name: str) -> None:
    def build(data: Any, *args: Any, **options: Any) -> torch.Tensor:
        kinds = set(map(type, leaves(data)))
        if args or not kinds <= {*_PLAIN, *_PLAIN.values()} or kinds.isdisjoint((torch.SymInt, torch.SymFloat)):
            return original(data, *args, **options)
        requires_grad = options.pop("requires_grad", False)
        has_floats = not kinds.isdisjoint((float, torch.SymFloat))
        options["dtype"] = options.get("dtype") or (torch.get_default_dtype() if has_floats else torch.int64)

        def nest(part: Any) -> torch.Tensor:
            return (
                torch.stack(list(map(nest, part)))
                if isinstance(part, list | tuple)
                else torch.full((), part, **options)
            )

        return nest(data).requires_grad_(requires_grad)

    original = overrides.method(torch, name, build)


def _index_by_symbols(overrides: Overrides) -> None:
    def index(tensor: torch.Tensor, key: Any) -> torch.Tensor:
        parts = list(key) if isinstance(key, tuple) else [key]
        is_basic = all(each is None or each is ... or type(each) in (int, slice, torch.SymInt) for each in parts)
        at = next((at for at, each in enumerate(parts) if isinstance(each, torch.SymInt)), None)
        if at is None or not is_basic:
            return original(tensor, key)
        before, after = (sum(each is not None for each in side) for side in (parts[:at], parts[at:]))
        dim = -after if any(each is ... for each in parts[:at]) else before
        return index(tensor.select(dim, parts[at]), (*parts[:at], *parts[at + 1 :]))

    original = overrides.method(symbolic.FakeTensor, "__getitem__", index)
