"""Calls of functions under `functools.lru_cache`. A trace reads what a cache holds, and never adds to it."""

import dataclasses
import types
from collections.abc import Callable
from typing import Any

import torch

from onerank._torch import meshes
from onerank._torch import symbols as symbolic
from onerank.capture.python.callees import contents_and_attributes
from onerank.capture.python.fakes import Fakes
from onerank.errors import Refusal
from onerank.graph.ir import Value, leaves, map_leaves
from onerank.program import sources
from onerank.signature import code, memoised
from onerank.signature.values import plain_text

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclasses.dataclass
class _Cached:
    """What eager would have left in a cache. A program computes it on each call."""

    path: str
    result: Any
    items: list[Any]  # all that it held when it was made
    storages: set[Value]  # that were made for it
    end: int  # of its ops
    uses_inputs: bool


class Caches:
    effects_so_far: Callable[[], Any]

    def __init__(self, fakes: Fakes, read: Callable[[sources.Read], None], unfollowed: Callable[[], Any]) -> None:
        self._fakes, self._recorder, self._read, self._unfollowed = fakes, fakes.recorder, read, unfollowed
        self._computed: dict[Any, _Cached] = {}
        self._calls_with_objects = 0

    @property
    def uses(self) -> int:
        """How many calls have computed a result, or have told their arguments apart by identity."""
        return len(self._computed) + self._calls_with_objects

    def finish(self) -> None:
        for each in self._computed.values():
            written = {value.base for op in self._recorder.ops[each.end :] for value in op.written}
            if written & each.storages or list(map(id, self._within(each.result))) != list(map(id, each.items)):
                raise _needs_entry(each.path, "the step changes its result")

    def call(self, function: Any, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What a cache already holds is state like any other."""
        arguments = args, kwargs
        self._calls_with_objects += any(plain_text(each) is None for each in leaves(arguments))
        if not memoised.can_be_asked(function):
            result = self._compute(function, path, arguments, (path, repr(map_leaves(_key, arguments)))).result
            if any(plain_text(each) is None for each in (result if type(result) is tuple else [result])):
                raise self._recorder.refuse(f"`{path}` hides what it has cached. Put the cache on a Python function.")
            return result
        if any(isinstance(each, symbolic.SYMBOLIC) for each in leaves(arguments)):
            computed = self._compute(function, path, arguments, (path, repr(map_leaves(_key, arguments))))
            if not function.cache_info().currsize or self._stands_for_every_entry(computed, function, arguments):
                return computed.result
            arguments = map_leaves(_pinned, arguments)
        if (text := memoised.as_text(*arguments, self._fakes.path_of)) is None:
            return self._compute(function, path, arguments, object()).result
        self._read(call := sources.MemoisedCall(path, text, bool(self._entry(function, text))))
        if call.is_cached:
            return self._fakes.of(self._fakes.signature.results[call], f"{path}({text})")
        if (computed := self._compute(function, path, arguments, call)).uses_inputs:
            raise self._recorder.refuse(str(_needs_entry(path, "it reads tensors that may change")))
        return computed.result

    def _compute(self, function: Any, path: str, arguments: Arguments, key: Any) -> _Cached:
        if key not in self._computed:
            recorder, start, effects = self._recorder, len(self._recorder.ops), self.effects_so_far()
            result = function.__wrapped__(*arguments[0], **arguments[1])
            ops, items = recorder.ops[start:], self._within(result)
            if any(op.definition.draws and op.traits and op.traits.namespace == "onerank" for op in ops):
                raise recorder.refuse(str(_needs_entry(path, "it draws random numbers")))
            if self.effects_so_far() != effects:
                raise recorder.refuse(str(_needs_entry(path, "it has an effect that eager would have only once")))
            if any(hasattr(type(each), "__next__") for each in items):
                raise recorder.refuse(str(_needs_entry(path, "its result is an iterator")))
            made = {value.base for op in ops for value in op.values}
            tensors = {v.base for each in items if isinstance(each, torch.Tensor) for v in recorder.values(each)}
            used = {each.base for op in ops for each in op.tensor_operands}
            uses_inputs = not used | tensors <= made | recorder.constants.keys()
            self._computed[key] = _Cached(path, result, items, tensors & made, len(recorder.ops), uses_inputs)
        return self._computed[key]

    def _within(self, result: Any) -> list[Any]:
        """Also the attributes of the objects that were made for it."""
        return contents_and_attributes(result, self._fakes.path_of)

    def _entry(self, function: Any, text: str) -> list[Any]:
        """What the real cache holds for these arguments, if anything."""
        walk = self._fakes.signature
        with self._unfollowed(), meshes.real_tensors():
            args, kwargs = memoised.from_text(text, walk.objects, walk.accelerator)
            return [function(*args, **kwargs)] if memoised.is_cached(function, args, kwargs) else []

    def _stands_for_every_entry(self, computed: _Cached, function: Any, arguments: Arguments) -> bool:
        """Whether the function goes by its arguments alone, so that a size need not be fixed to one value."""
        if computed.uses_inputs:
            return False
        if _names_only_code(function.__wrapped__, set()):
            return True
        if any(isinstance(each, torch.Tensor) for each in computed.items):
            return False
        args, kwargs = map_leaves(symbolic.hint_of, arguments)
        text = memoised.as_text(args, kwargs, self._fakes.path_of)
        entries = self._entry(function, text) if text else []
        return text is not None and all(
            leaves(each) == [*map(symbolic.hint_of, leaves(computed.result))] for each in entries
        )


def _needs_entry(path: str, reason: str) -> Refusal:
    return Refusal(f"`{path}` has no entry for this call yet, and {reason}. Call it once before the step.")


def _key(argument: Any) -> Any:
    if isinstance(argument, symbolic.SYMBOLIC):
        return symbolic.expression(argument)
    return argument if type(argument) in (int, float, str) else id(argument)


def _pinned(argument: Any) -> Any:
    """A cache tells its entries apart by value."""
    is_known = isinstance(argument, symbolic.SYMBOLIC) and symbolic.hint_of(argument) is not None
    return symbolic.pinned(argument) if is_known else argument


def _names_only_code(value: Any, seen: set[int]) -> bool:
    """Whether it is a library's, a class, or a function whose globals and closure are all of these kinds."""
    if isinstance(value, types.ModuleType):
        return code.is_library(value.__name__)
    if not isinstance(value, types.FunctionType):
        return isinstance(value, type | types.BuiltinFunctionType)
    if id(value) in seen or code.is_library(value.__globals__.get("__name__")):
        return True
    seen.add(id(value))
    names = {name for body in code.nested_code(value.__code__) for name in code.global_names(body)}
    found = [value.__globals__[name] for name in names & value.__globals__.keys()]
    return all(_names_only_code(each, seen) for each in (*found, *(c.cell_contents for c in value.__closure__ or ())))
