"""Symbolic numbers, the guards on them, and the fake tensors that carry them."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from sympy.printing.precedence import PRECEDENCE
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses import fake_tensor
from torch.distributed.tensor import DTensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    statically_known_true,
)
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges

from onerank._torch import devices, releases
from onerank._torch.overrides import Overrides, stock

FakeTensor = fake_tensor.FakeTensor
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
PLAIN_TYPES: dict[Any, Any] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
ASSERTIONS = (torch._assert, torch._check)
NEEDS_DATA = (
    GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
NO_SHAPE_RULE = fake_tensor.UnsupportedOperatorException
symbolic_shape_rules = enable_python_dispatcher  # some native shape rules take plain ints only


def expression(number: Any) -> sympy.Basic:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def identity(number: Any) -> Any:
    """A hashable stand-in for a size, which stays the same whatever is learnt about its symbols later."""
    if type(number) is int:
        return number
    raw = number.node._expr
    return int(raw) if raw.is_Integer else raw


def has_known_value(tensor: torch.Tensor) -> bool:
    """Whether a fake tensor carries real data, as small literals do."""
    return getattr(tensor, "constant", None) is not None


def forget_known_value(tensor: Any) -> None:
    """For a write that no operator makes."""
    if has_known_value(tensor):
        tensor.fake_mode.fake_tensor_converter.invalidate_constant_aliases(tensor.constant)


def is_aligned(tensor: torch.Tensor) -> bool:
    """Whether it starts a multiple of 16 bytes into its storage, whatever the symbols are."""
    return statically_known_true(tensor.storage_offset() * tensor.dtype.itemsize % 16 == 0)


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, fake_tensor.FakeTensor)


def device_of(tensor: torch.Tensor) -> torch.device:
    """Without the dispatch that a fake tensor's `device` goes through."""
    return getattr(tensor, "fake_device", None) or tensor.device


def override_guards(overrides: Overrides, on_data: Callable[[Any], Any], on_index: Callable[[Any], None]) -> None:
    """`on_data(number)` gives the value of one that depends on data, or None to have PyTorch raise.

    `on_index(number)` is told of any other int that is made to give its value.
    """

    def evaluate(node: Any, *args: Any, **kwargs: Any) -> Any:
        if node.hint is None and node.expr.free_symbols and node.shape_env._maybe_evaluate_static(node.expr) is None:
            number = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}[node.pytype](node)
            if (value := on_data(number)) is not None:
                with stock():  # it is no check of the step's
                    torch._check(
                        (number if value else torch.sym_not(number)) if node.pytype is bool else number == value
                    )
                return value
        elif node.pytype is int and node.expr.free_symbols:
            on_index(torch.SymInt(node))
        return original(node, *args, **kwargs)

    original = overrides.method(SymNode, "evaluate", evaluate)


def watch_checks(overrides: Overrides, before: Callable[[type[Exception]], None]) -> None:
    """`before(error)` is called for each `torch._check` whose outcome depends on data."""

    def check(error: type[Exception], test: Any, *args: Any, **kwargs: Any) -> None:
        if hint_of(test) is None and not statically_known_true(test):
            before(error)
        original(error, test, *args, **kwargs)

    original = overrides.function(torch, "_check_with", check)


def pinned(number: Any) -> Any:
    """Its plain value, under a guard or after a branch."""
    return PLAIN_TYPES[type(number)](number) if type(number) in PLAIN_TYPES else number


def hint_of(number: Any) -> Any:
    """Its value in the call that is being traced, or None if it depends on data."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def watch_storage(tensor: torch.Tensor) -> Any:
    """A weak reference with `expired()`. While it lives, no other storage gets this one's id."""
    return StorageWeakRef(tensor.untyped_storage())


class _FormulaPrinter(PythonPrinter):
    def __init__(self, names: Mapping[sympy.Symbol, str]) -> None:
        super().__init__()
        self._names = names

    def _print_Symbol(self, symbol: sympy.Symbol) -> str:
        return self._names[symbol]

    def _print_Float(self, number: sympy.Float) -> str:
        return repr(float(number))

    def _print_Add(self, total: Any, order: Any = None) -> str:
        text = ""
        for term in total.args:
            is_negative = bool(text) and term.as_coeff_Mul()[0].is_negative
            operand = self.parenthesize(-term if is_negative else term, PRECEDENCE["Add"])
            text += (" - " if is_negative else " + " * bool(text)) + operand
        return text

    def _print_ToFloat(self, call: Any) -> str:
        return f"float({self._print(call.args[0])})"

    def _print_TruncToFloat(self, call: Any) -> str:
        return f"float(math.trunc({self._print(call.args[0])}))"

    def _print_Where(self, call: Any) -> str:
        test, yes, no = map(self._print, call.args)
        return f"({yes} if {test} else {no})"

    def _helper_sqrt(self, operand: Any) -> str:
        return f"math.sqrt({self._print(operand)})"


def as_python(expr: sympy.Basic, names: Mapping[sympy.Symbol, str]) -> str:
    return _FormulaPrinter(names).doprint(expr)


class _LocatedGuards(list[Any]):
    def __init__(self, note: Callable[[], str]) -> None:
        super().__init__()
        self.note, self.notes = note, {}  # type: ignore[var-annotated]

    def append(self, guard: Any) -> None:
        self.notes.setdefault(guard.expr, self.note())
        super().append(guard)


class _ShapeEnv(ShapeEnv):
    answer: Callable[[sympy.Basic, bool | None], sympy.Basic | None] | None = None  # to a test, without a guard

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **options: Any) -> Any:
        is_test = sym_node.pytype is bool
        found = self.answer(sym_node.expr, options.get("fallback_value")) if self.answer and is_test else None
        return super().evaluate_sym_node(sym_node, *args, **options) if found is None else found


@functools.lru_cache(1)
def _forget_results_unless_on(device: torch.device | None) -> None:
    """Fake modes share their results, and one for "cuda" names the GPU that was current when it was made."""
    fake_tensor.FakeTensorMode.cache_clear()


class SymbolicEnv:
    """One shape environment, and the fake mode over it. `note` says where each guard arose."""

    def __init__(self, note: Callable[[], str] = str) -> None:
        _forget_results_unless_on(devices.current_device())
        self.shape_env = _ShapeEnv(allow_scalar_outputs=True, allow_dynamic_output_shape_ops=True, duck_shape=False)
        self._guards = self.shape_env.guards = _LocatedGuards(note)
        self._ranges: dict[sympy.Symbol, ValueRanges[Any]] = {}
        self.fake_mode = fake_tensor.FakeTensorMode(shape_env=self.shape_env)
        self._long: dict[sympy.Basic, sympy.Basic] = {}  # for each length that may be 0 or 1, one that is longer
        self._is_as_if_long = False
        self.fake_mode._allow_unsafe_data_ptr_access = False  # so that a C++ extension cannot take a null pointer

    def new(self, name: str, value: float, low: int | None = None, high: int | None = None) -> Any:
        """A backed symbol that is never taken to be 0 or 1 without a guard."""
        source = ConstantSource(name)
        positive = True if low is not None and low > 0 else None
        symbol = self.shape_env.create_symbol(value, source, DimDynamic.DYNAMIC, None, positive, True)
        if isinstance(value, float):
            return self.shape_env.create_symfloatnode(symbol, hint=value)
        known = self.shape_env.var_to_range[symbol]
        bounds = ValueRanges(known.lower if low is None else low, known.upper if high is None else high)
        self.shape_env.var_to_range[symbol] = self._ranges[symbol] = bounds
        return self.shape_env.create_symintnode(symbol, hint=value)

    def allow_as_if_long(self, length: Any) -> None:
        """A test for which PyTorch has an answer that suits any size gets that, if a long one would get it too."""
        longer = self.new(f"long{len(self._long)}", 2, low=2)
        self._long[expression(length)] = expression(longer)
        self.shape_env.answer = self._answer_as_if_long

    @contextlib.contextmanager
    def as_if_long(self) -> Iterator[None]:
        """Every test is answered as for a long one, and leaves no guard."""
        before, self._is_as_if_long = self._is_as_if_long, True
        try:
            yield
        finally:
            self._is_as_if_long = before

    def _answer_as_if_long(self, test: sympy.Basic, suits_any_size: bool | None) -> sympy.Basic | None:
        if (suits_any_size is None and not self._is_as_if_long) or self._long.keys().isdisjoint(test.free_symbols):
            return None
        shape_env, longer = self.shape_env, test.xreplace(self._long)
        if not all(shape_env.var_to_range[each].lower >= 2 for each in longer.free_symbols):
            return None
        if shape_env._maybe_evaluate_static(test) is not None:
            return None
        answer = shape_env._maybe_evaluate_static(longer)
        is_answer = answer in (sympy.true, sympy.false) and (self._is_as_if_long or answer == suits_any_size)
        return answer if is_answer else None

    def empty(self, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype, device: Any) -> torch.Tensor:
        """A new fake tensor. Going through its mode's dispatch takes several times as long."""
        if not all(type(each) is int for each in (*shape, *strides)):
            with self.fake_mode:
                return torch.empty_strided(shape, strides, dtype=dtype, device=device)
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            return FakeTensor(self.fake_mode, meta, torch.device(device))

    def new_from_data(self, kind: type, is_size: bool = False) -> Any:
        number: Any = (
            self.shape_env.create_unbacked_symfloat() if kind is float else self.shape_env.create_unbacked_symint()
        )
        self.forget_new_unbacked()
        if is_size:
            torch._check(number >= 0)
        return number

    @property
    def has_ints_from_data(self) -> bool:
        return self.shape_env.unbacked_symint_counter != 0

    def has_made(self, value: Any) -> bool:
        """Whether a tensor or a symbolic number is one of its own."""
        if isinstance(value, SYMBOLIC):
            return getattr(value.node, "shape_env", None) is self.shape_env
        return is_fake(value) and value.fake_mode is self.fake_mode

    def guards(self) -> list[tuple[sympy.Basic, str]]:
        """Everything that was assumed about backed symbols, with the note on each."""
        found = dict(self._guards.notes)
        backed = self.shape_env.backed_var_to_val.keys()
        implied = [check.expr for check in self.shape_env.deferred_runtime_asserts.get(None, ())]
        for symbol, before in self._ranges.items():
            now = self.shape_env.var_to_range[symbol]
            implied += [symbol >= now.lower] if now.lower != before.lower else []
            implied += [symbol <= now.upper] if now.upper != before.upper else []
        implied += [sympy.Eq(symbol, same) for symbol, same in self.shape_env.replacements.items()]
        for expr in implied:
            if expr.free_symbols and expr.free_symbols <= backed:
                found.setdefault(expr, "")
        return list(found.items())

    def upper_bound(self, symbol: sympy.Symbol) -> int | None:
        """Of an int. PyTorch gives some that have none the largest that it can hold."""
        upper = self.shape_env.bound_sympy(symbol).upper
        return int(upper) if upper < sys.maxsize // 2 else None

    def run_time_checks(self) -> list[sympy.Basic]:
        """What was assumed about values that depend on data."""
        by_symbol = self.shape_env.deferred_runtime_asserts
        return [check.expr for symbol, checks in by_symbol.items() if symbol is not None for check in checks]

    def assumptions(self) -> int:
        """How many there are about values that depend on data."""
        return sum(map(len, self.shape_env.deferred_runtime_asserts.values())) + len(self.shape_env.replacements)

    def forget_new_unbacked(self) -> None:
        self.shape_env.pending_fresh_unbacked_symbols.clear()

    def forget_values(self) -> None:
        """After a write, `item()` and `nonzero()` must give new symbols, even if no version counter has moved."""
        self.fake_mode.epoch += 1

    @contextlib.contextmanager
    def faking(self) -> Iterator[None]:
        from torch.fx.experimental import _config

        with (
            _config.patch(backed_size_oblivious=False),  # type: ignore[attr-defined]
            fake_tensor.unset_fake_temporarily(),
            self.fake_mode,
        ):
            yield


def allow_symbolic_products(overrides: Overrides) -> None:
    """Before torch 2.13, the native `linear` and `matmul` ask for plain sizes. The Python ones do not."""

    def replace(owner: Any, name: str) -> None:
        def product(*args: Any, **kwargs: Any) -> Any:
            shapes = (each.shape for each in args if isinstance(each, torch.Tensor))
            if not any(isinstance(size, torch.SymInt) for shape in shapes for size in shape):
                return original(*args, **kwargs)
            with enable_python_dispatcher():
                return original(*args, **kwargs)

        original = overrides.method(owner, name, product)

    if releases.IS_BEFORE_2_13:
        replace(torch.nn.functional, "linear")
        replace(torch, "matmul")
        for kind in (FakeTensor, DTensor):
            replace(kind, "matmul")
            replace(kind, "__matmul__")
