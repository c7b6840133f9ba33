"""All that a step may do with a symbol, and what a stand-in says when it is asked for its class.

Any other use gets the number's plain value, under a condition or after a branch. For a float from data it is refused.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np
import torch

from onerank._torch import symbols as symbolic
from onerank.capture.python import numbers
from onerank.capture.python.callees import contents, is_python_class, may_follow, takes_symbols
from onerank.capture.python.instructions import Kind, PythonCall, Use
from onerank.capture.python.write_only import WriteOnly
from onerank.capture.recorder import Recorder

_PLAIN = symbolic.PLAIN_TYPES
_OPERANDS = (int, float, str, bytes, list, tuple, dict, set, type(None), torch.Tensor, *_PLAIN)


class NumberUses:
    def __init__(self, recorder: Recorder, retry: Callable[[set[Any]], NoReturn]) -> None:
        self._recorder, self._retry = recorder, retry

    def check(self, use: Use) -> None:
        """Of any instruction but a call."""
        kind, operands = use.instruction.kind, use.operands
        if kind is Kind.ATTRIBUTE and use.instruction.detail == "__class__":
            use.replace(0, numbers.with_true_class(operands[0]))
        elif not _PLAIN.keys().isdisjoint(map(type, operands)) and not self._is_allowed(use):
            for at, each in enumerate(operands):
                use.replace(at, self._plain(each))

    def _is_allowed(self, use: Use) -> bool:
        kind, operands = use.instruction.kind, use.operands
        if kind is Kind.ATTRIBUTE:
            return _has_alike(operands[0], use.instruction.detail)
        if kind is Kind.IS:  # Python promises nothing of two numbers, but it does of truth values
            kinds = {_PLAIN.get(type(each), type(each)) for each in operands}
            return operands[0] is operands[1] or (kinds != {bool} and kinds != {int})
        if kind in (Kind.OPERATOR, Kind.COMPARE):
            return all(map(_knows_symbols, operands))
        if kind is Kind.ITEM:
            return _knows_symbols(operands[0]) or not type(operands[0]).__module__.startswith("numpy")
        if kind is Kind.MATCH:
            return not issubclass(_PLAIN[type(operands[0])], operands[1])
        return True

    def check_call(self, call: PythonCall, function: Any) -> None:
        """Of a callee that is not followed."""
        args = call.args
        if (function is getattr or function is hasattr) and len(args) > 1 and type(args[0]) in _PLAIN:
            is_allowed = type(args[1]) is not str or _has_alike(args[0], args[1])
        else:
            is_allowed = takes_symbols(function)
        if is_allowed:
            return
        if function is np.prod and not call.keywords and _is_one_shape(args):  # a common way to count elements
            return call.redirect(lambda _, shape: math.prod(shape))
        call.use.follower.takes_numbers = False
        given = [*args, *call.keywords.values()]
        found = list(contents(given))
        for each in found:
            if issubclass(type(each), WriteOnly):
                iter(each)  # native code would not know it for a container, so have it read
        if not _PLAIN.keys().isdisjoint(map(type, found)):
            self.reject(map(self._plain, given))
            call.redirect(self._call_with_plain_values)

    def reject(self, values: Iterable[Any]) -> None:
        """For symbols that lie where they cannot be replaced."""
        found = [each for each in contents(values) if type(each) in _PLAIN]
        if None in map(symbolic.hint_of, found):
            raise self._refusal()
        if found:  # one that has turned out to be a constant has no source
            self._retry(set().union(*map(self._recorder.symbols.sources_within, found)) or {int, float})

    def _call_with_plain_values(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        return function(*self._plain(args), **{name: self._plain(each) for name, each in keywords.items()})

    def _plain(self, value: Any) -> Any:
        if type(value) in (tuple, torch.Size):
            return type(value)(map(self._plain, value))
        if type(value) not in _PLAIN:
            return value
        if symbolic.hint_of(value) is None and type(value) is torch.SymFloat:
            raise self._refusal()
        return symbolic.pinned(value)

    def _refusal(self) -> Exception:
        return self._recorder.refuse(
            "a number from data goes to code that needs its value, which the step does not have yet. Keep it in a "
            "tensor, or return it and use it outside the step."
        )


def _is_one_shape(args: list[Any]) -> bool:
    kinds = set(map(type, args[0])) if len(args) == 1 and type(args[0]) in (torch.Size, tuple, list) else set()
    return torch.SymInt in kinds and kinds <= {int, torch.SymInt}


def _has_alike(symbol: Any, name: str) -> bool:
    """Whether it has that attribute exactly if the number that it stands for does."""
    return name != "__class__" and hasattr(_PLAIN[type(symbol)](), name) == hasattr(symbol, name)


def _knows_symbols(operand: Any) -> bool:
    """Whether its operators take one, or are followed."""
    kind = type(operand)
    if issubclass(kind, _OPERANDS):
        return True
    return is_python_class(kind) and (may_follow(kind.__module__) or kind.__module__.startswith(("torch", "onerank")))
