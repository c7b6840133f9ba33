"""Lets a symbol pass for the number that it stands for, where Python or PyTorch would fix it to one value."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from onerank._torch import modules
from onerank._torch import symbols as symbolic
from onerank._torch.overrides import Overrides, caller
from onerank._torch.subclasses import plain_tensors
from onerank.capture.python.handlers import is_caught, require_uncaught
from onerank.capture.python.instructions import follower_of
from onerank.capture.python.write_only import WriteOnly
from onerank.capture.recorder import Recorder
from onerank.capture.symbols import SymbolTable
from onerank.graph.ir import leaves

_PLAIN = symbolic.PLAIN_TYPES
_STAND_INS = (*_PLAIN, torch.Tensor, WriteOnly)
_ARITHMETIC = ("__add__", "__radd__", "__sub__", "__rsub__", "__mul__", "__rmul__")
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_MATH_FUNCTIONS = ("sqrt", "exp", "log", "log2", "log10", "log1p", "pow", "sin", "cos", "tanh")
_TO_INTEGERS = ("__trunc__", "__floor__", "__ceil__", "__round__")
_MATH_TESTS = ("isnan", "isinf", "isfinite")


def _as_number(value: Any) -> Any:
    """A symbolic truth value as 0 or 1, with no branch."""
    return torch.sym_ite(value, 1, 0) if isinstance(value, torch.SymBool) else value


def _divmod(left: Any, right: Any) -> Any:
    return (left // right, left % right) if torch.SymInt in (type(left), type(right)) else divmod(left, right)


def _range(*args: Any) -> range:
    """A loop over chunks fixes how many there are, and not the size that they are cut from."""
    if list(map(type, args)) == [int, torch.SymInt, int] and args[2] > 1:
        start, stop, step = args
        return range(start, start + step * int((stop - start + step - 1) // step), step)
    return range(*args)


def _len(value: Any) -> Any:
    if isinstance(value, WriteOnly):
        return value.length()
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


def _isinstance(value: Any, kind: Any) -> bool:
    return isinstance(_PLAIN[type(value)]() if type(value) in _PLAIN else value, kind)


def _type(*args: Any, **options: Any) -> Any:
    if len(args) != 1:
        return type(*args, **options)
    if (kind := type(value := args[0])) is symbolic.FakeTensor:
        return torch.nn.Parameter if isinstance(value, torch.nn.Parameter) else torch.Tensor
    return value.kind if issubclass(kind, WriteOnly) else _PLAIN.get(kind, kind)


def with_true_class(value: Any) -> Any:
    """Something whose `__class__` is that of what `value` stands for."""
    kind = _type(value)
    is_true = kind is type(value) or issubclass(type(value), WriteOnly)  # which answers for itself
    return value if is_true else type("Classed", (), {"__class__": kind})()


def has_stand_in(values: Iterable[Any]) -> bool:
    return any(issubclass(type(each), _STAND_INS) for each in values)


def legacy_dtype(callee: Any, args: list[Any]) -> torch.dtype | None:
    """For a call such as `torch.FloatTensor([loss])`."""
    is_legacy = callee is torch.Tensor or (type(callee) is type(torch.FloatTensor) and not callee.is_cuda)
    if is_legacy and len(args) == 1 and type(args[0]) in (list, tuple) and has_stand_in(leaves(args)):
        return torch.get_default_dtype() if callee is torch.Tensor else callee.dtype
    return None


def _is_traced_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and any(map(symbolic.is_fake, plain_tensors(value)))


def _conversion(builtin: type, on_symbol: Callable[[Any], Any]) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and _is_traced_tensor(args[0]):
            args = (args[0].item(),)
        is_symbol = len(args) == 1 and type(args[0]) in _PLAIN
        return on_symbol(_as_number(args[0])) if is_symbol else builtin(*args, **kwargs)

    return convert


def builtins_for(symbols: SymbolTable) -> dict[str, Any]:
    """What is called in place of a builtin that is given a stand-in."""

    def extreme(builtin: Any, on_ints: Callable[[Any, Any], Any]) -> Callable[..., Any]:
        def choose(*terms: Any, **options: Any) -> Any:
            kinds = set(map(type, terms))
            if (
                options
                or len(terms) < 2
                or kinds.isdisjoint(_PLAIN)
                or not kinds <= {int, float, torch.SymInt, torch.SymFloat}
            ):
                return builtin(*terms, **options)
            if kinds <= {int, torch.SymInt}:
                return functools.reduce(on_ints, terms)
            if kinds <= {float, torch.SymFloat}:
                return symbols.opaque(f"float({builtin.__name__}({', '.join('{}' for _ in terms)}))", *terms)
            return builtin(*terms)  # the result's type depends on which one is chosen

        return choose

    def rounded(number: Any, ndigits: int | None = None) -> Any:
        is_float = type(number) is torch.SymFloat and ndigits is not None
        return symbols.opaque("round({}, {})", number, ndigits) if is_float else round(number, ndigits)

    return {
        "isinstance": _isinstance,
        "type": _type,
        "len": _len,
        "divmod": _divmod,
        "range": _range,
        "round": rounded,
        "min": extreme(min, torch.sym_min),
        "max": extreme(max, torch.sym_max),
        "int": _conversion(int, torch.sym_int),
        "float": _conversion(float, torch.sym_float),
    }


def install(overrides: Overrides, recorder: Recorder) -> None:
    for kind in _PLAIN:
        _hash_by_value(overrides, kind)
    _build_from_traced_values(overrides)
    for name in _ARITHMETIC:
        _count_truth_values(overrides, name)
    for name, sign in _OPERATORS.items():
        for kind in (torch.SymInt, torch.SymFloat):
            _round_as_python(overrides, recorder, kind, f"__{name}__", f"{{0}} {sign} {{1}}")
            _round_as_python(overrides, recorder, kind, f"__r{name}__", f"{{1}} {sign} {{0}}")
    for name, sign in _COMPARISONS.items():
        _compare_as_python(overrides, recorder.symbols, name, f"{{}} {sign} {{}}")
    overrides.method(torch.SymFloat, "__bool__", lambda number: bool(number != 0))
    for name in (*_MATH_FUNCTIONS, *_MATH_TESTS):
        _apply_to_symbols(overrides, recorder, name)
    for name in _TO_INTEGERS:
        _check_conversion(overrides, recorder, name)
    _index_by_symbols(overrides)
    extremes = builtins_for(recorder.symbols)
    for namespace in modules.optimizer_namespaces():  # Adafactor takes maxima of values from data
        for name in ("min", "max"):
            namespace[name] = extremes[name]
            overrides.callback(namespace.pop, name)


def _hash_by_value(overrides: Overrides, kind: type) -> None:
    """As a dict key, the user's code must get the value, and the program a condition."""
    original: Any = overrides.method(
        kind, "__hash__", lambda number: hash(symbolic.pinned(number)) if follower_of(caller()) else original(number)
    )


def _count_truth_values(overrides: Overrides, name: str) -> None:
    def method(truth: torch.SymBool, other: Any) -> Any:
        if type(other) not in (*_PLAIN, *_PLAIN.values()):
            return NotImplemented
        return getattr(_as_number(truth), name)(_as_number(other))

    overrides.method(torch.SymBool, name, method)


def _round_as_python(overrides: Overrides, recorder: Recorder, kind: type, name: str, template: str) -> None:
    def method(number: Any, other: Any) -> Any:
        other = int(other) if type(other) is bool else _as_number(other)
        is_number = isinstance(other, int | float) or type(other) in _PLAIN
        gives_float = "truediv" in name or isinstance(other, float | torch.SymFloat) or kind is torch.SymFloat
        if is_number and "pow" in name and follower_of(caller()):
            if _are_pinned(recorder, "this power", (number, other), ZeroDivisionError, OverflowError):
                return pow(*map(symbolic.pinned, (other, number) if is_reflected else (number, other)))
        elif is_number and ("div" in name or "mod" in name):
            _check_divisor(recorder, number if is_reflected else other)
        if is_number and gives_float and recorder.is_recording:  # within a shape rule, PyTorch must see the algebra
            return recorder.symbols.opaque(template, number, other)
        return original(number, other) if original else NotImplemented

    original, is_reflected = getattr(kind, name, None), template.startswith("{1}")
    if original:
        overrides.method(kind, name, method)


def _check_divisor(recorder: Recorder, divisor: Any) -> None:
    is_steps = type(divisor) in _PLAIN and follower_of(caller())
    if is_steps and _are_pinned(recorder, "this division", [divisor], ZeroDivisionError) and divisor == 0:
        raise ZeroDivisionError("division by zero")


def _compare_as_python(overrides: Overrides, symbols: SymbolTable, name: str, template: str) -> None:
    def method(number: Any, other: Any) -> Any:
        is_number = isinstance(other, int | float | torch.SymInt | torch.SymFloat)
        if is_number and None in map(symbolic.hint_of, (number, other)) and all(map(symbols.is_named, (number, other))):
            return symbols.opaque_test(template, number, other)
        return original(number, other)

    original = overrides.method(torch.SymFloat, f"__{name}__", method)


def _are_pinned(recorder: Recorder, what: str, operands: Iterable[Any], *errors: type[Exception]) -> bool:
    """Whether Python must work on the plain values, because the step would catch an error that some values cause."""
    if None in map(symbolic.hint_of, operands):
        require_uncaught(recorder, what, *errors)
        return False
    return is_caught(*errors)


def _check_conversion(overrides: Overrides, recorder: Recorder, name: str) -> None:
    def method(number: Any, *args: Any) -> Any:
        if recorder.is_recording and symbolic.hint_of(number) is None:
            require_uncaught(recorder, "this conversion to an int", ValueError, OverflowError)
        return original(number, *args)

    original = overrides.method(torch.SymFloat, name, method)


def _apply_to_symbols(overrides: Overrides, recorder: Recorder, name: str) -> None:
    symbols = recorder.symbols

    def function(*args: Any) -> Any:
        if set(map(type, args)).isdisjoint(_PLAIN) or not follower_of(caller()):
            return original(*args)
        args, template = tuple(map(_as_number, args)), f"math.{name}({', '.join('{}' for _ in args)})"
        if name in _MATH_FUNCTIONS:
            if _are_pinned(recorder, f"`math.{name}`", args, ValueError, OverflowError):
                return original(*map(symbolic.pinned, args))
            return symbols.opaque(template, *args)
        hint = symbolic.hint_of(args[0])
        return symbols.opaque_test(template, *args) if hint is None else original(hint)  # only data can be infinite

    original = overrides.method(math, name, function)


def _build_from_traced_values(overrides: Overrides) -> None:
    """The stock constructors take each number of a list out as a plain value."""

    def is_traced(item: Any) -> bool:
        return type(item) in _PLAIN or _is_traced_tensor(item)

    def needs_ops(data: Any) -> bool:
        return not isinstance(data, torch.Tensor | dict) and any(map(is_traced, leaves(data)))

    def dtype_of(item: Any) -> torch.dtype:
        return (item if isinstance(item, torch.Tensor) else stock_tensor(_PLAIN.get(type(item), lambda: item)())).dtype

    def nest(part: Any, **options: Any) -> torch.Tensor:
        if isinstance(part, list | tuple):
            return torch.stack([nest(each, **options) for each in part])
        if isinstance(part, symbolic.FakeTensor):
            return torch.empty((), **options).copy_(part.detach().reshape(()))
        return torch.full((), _as_number(part.item() if isinstance(part, torch.Tensor) else part), **options)

    def build(data: Any, *, dtype: Any = None, requires_grad: bool = False, **options: Any) -> torch.Tensor:
        dtype = dtype or functools.reduce(torch.promote_types, map(dtype_of, leaves(data)))
        return nest(data, dtype=dtype, **options).requires_grad_(requires_grad)

    def replace(name: str) -> Callable[..., torch.Tensor]:
        original: Any = overrides.method(
            torch, name, lambda data, *args, **options: (build if needs_ops(data) else original)(data, *args, **options)
        )
        return original

    def new_tensor(like: torch.Tensor, data: Any, **options: Any) -> torch.Tensor:
        if not needs_ops(data):
            return stock_new_tensor(like, data, **options)
        given = {name: each for name, each in options.items() if each is not None}
        return build(data, **{"dtype": like.dtype, "device": like.device, **given})

    stock_tensor, _ = map(replace, ("tensor", "as_tensor"))
    stock_new_tensor = overrides.method(symbolic.FakeTensor, "new_tensor", new_tensor)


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
