"""Whether the step would catch an error that only a real run can raise. A program cannot go on in the handler."""

import contextlib
import dataclasses
import dis
import inspect
import itertools
import traceback
import types
from collections.abc import Iterator
from typing import Any

import torch

from onerank._torch import symbols as symbolic
from onerank._torch.ops import Operator, Traits
from onerank._torch.overrides import Overrides, stock_code
from onerank.capture.python.frames import Bytecode, Stack, bytecode_of
from onerank.capture.python.instructions import follower_of, look_up
from onerank.capture.recorder import Recorder
from onerank.graph.failures import checks_values
from onerank.graph.ir import Op, Value, leaves
from onerank.signature.holders import attributes_if_any

Errors = tuple[type[BaseException], ...]

_OF_KERNELS: Errors = (RuntimeError, IndexError, torch.linalg.LinAlgError)
_ANY: Errors = ()
_OWN_NAMESPACES = ("aten", "prim", "onerank", "c10d", "_c10d_functional", "_dtensor")


class Handlers:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def install(self, overrides: Overrides) -> None:
        def record(op: Op, results: Any) -> None:
            if isinstance(op.target, Operator) and op.traits:  # it has come by a way of its own
                self._rule(op.target, op.traits, op.args, op.kwargs)
            stock_record(op, results)

        stock_record = overrides.method(self._recorder, "record", record)
        self._recorder.rules.insert(0, self._rule)
        symbolic.watch_checks(overrides, self._before_check)

    def _rule(self, op: Operator, traits: Traits, args: Any, kwargs: Any) -> Any:
        if (errors := _errors_of(traits, args, kwargs, self._recorder.symbols.env.has_ints_from_data)) is not None:
            require_uncaught(self._recorder, f"`{traits.family}`", *errors)
        return NotImplemented

    def _before_check(self, error: type[BaseException]) -> None:
        if self._recorder.is_recording:
            require_uncaught(self._recorder, "this check", error)


def require_uncaught(recorder: Recorder, what: str, *errors: type[BaseException]) -> None:
    if frame := _catcher(errors):
        raise recorder.refuse(
            f"whether {what} raises depends on data, and the step would catch the error, "
            f"in `{frame.f_code.co_qualname}`. Test the data first, or put the `try` around the step."
        )


def is_caught(*errors: type[BaseException]) -> bool:
    """By the step, if it were raised now. With no class given, it may be of any."""
    return _catcher(errors) is not None


def _catcher(errors: Errors) -> types.FrameType | None:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    guarded = (frame for frame in frames if frame.f_code.co_exceptiontable and follower_of(frame))
    return next((frame for frame in guarded if _catches(frame, errors)), None)


def _errors_of(traits: Traits, args: Any, kwargs: Any, has_ints_from_data: bool) -> Errors | None:
    """None if its kernel takes any data."""
    if traits.namespace != "aten":
        return None if traits.namespace in _OWN_NAMESPACES else _ANY
    operands = leaves((args, kwargs)) if has_ints_from_data else ()
    shapes = (size for each in operands if isinstance(each, torch.Tensor | Value) for size in each.shape)
    is_from_data = any(type(each) is torch.SymInt and symbolic.hint_of(each) is None for each in (*operands, *shapes))
    return _OF_KERNELS if is_from_data or checks_values(traits, args, kwargs) else None


def _catches(frame: types.FrameType, errors: Errors) -> bool:
    bytecode = bytecode_of(frame.f_code)
    handler = bytecode.handler_at(frame.f_lasti)
    while handler:
        first, second = bytecode.steps[bytecode.index[handler.target] :][:2]
        if second.opname == "WITH_EXCEPT_START":
            if _swallows(Stack(frame, bytecode).read(handler.depth - 1, handler.depth)[0], errors):
                return True
        elif first.opname == "PUSH_EXC_INFO" and _may_go_on(frame, bytecode, first, errors):
            return True
        handler = bytecode.handler_at(handler.target)
    return False


def _may_go_on(frame: types.FrameType, bytecode: Bytecode, first: dis.Instruction, errors: Errors) -> bool:
    """Whether some path through an `except` or `finally` block does not end in raising the same error again."""
    unvisited, seen = [first], set()
    while unvisited:
        if (step := unvisited.pop()).offset in seen:
            continue
        seen.add(step.offset)
        at = bytecode.index[step.offset]
        if step.opname == "LOAD_ASSERTION_ERROR" or (step.opname, step.arg) == ("LOAD_COMMON_CONSTANT", 0):
            continue  # an `assert` that fails ends the step too
        if step.opname in ("POP_EXCEPT", "CHECK_EG_MATCH"):
            return True
        if step.opname == "RAISE_VARARGS" and step.arg and not _is_error_again(bytecode, at):
            return True
        if step.opname == "CHECK_EXC_MATCH" and not _matches(_classes_before(frame, bytecode, at), errors):
            jump = next(each for each in bytecode.steps[at:] if each.opcode in dis.hasjrel)
            unvisited.append(bytecode.steps[bytecode.index[jump.argval]])
        else:
            unvisited += [after for after, _ in bytecode.successors(step)]
    return False


def _is_error_again(bytecode: Bytecode, at: int) -> bool:
    """For `raise error`, within `except ... as error`."""
    steps = bytecode.steps[:at]
    match = max((index for index, each in enumerate(steps) if each.opname == "CHECK_EXC_MATCH"), default=at)
    bound = next((each for each in steps[match:][:5] if each.opname.startswith("STORE_")), None)
    is_variable = steps[-1].opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
    return bound is not None and bytecode.steps[at].arg == 1 and is_variable and steps[-1].argval == bound.argval


def _classes_before(frame: types.FrameType, bytecode: Bytecode, at: int) -> Any:
    """What an `except` clause names. If that is no matter of looking names up, it may be anything."""
    depth = bytecode.depths[bytecode.steps[at].offset] - 1
    start = next(index for index in range(at, 0, -1) if bytecode.depths.get(bytecode.steps[index].offset) == depth)
    found: list[Any] = []
    for step in bytecode.steps[start:at]:
        if step.opname == "LOAD_GLOBAL":
            found.append(frame.f_globals.get(step.argval, frame.f_builtins.get(step.argval, BaseException)))
        elif step.opname == "LOAD_ATTR" and isinstance(found[-1], types.ModuleType):
            found[-1] = getattr(found[-1], step.argval, BaseException)
        elif step.opname in ("LOAD_DEREF", "LOAD_FAST"):
            found.append(frame.f_locals.get(step.argval, BaseException))
        elif step.opname not in ("BUILD_TUPLE", "EXTENDED_ARG"):
            return BaseException
    return found


def _matches(classes: Any, errors: Errors) -> bool:
    kinds = [each if isinstance(each, type) else BaseException for each in leaves(classes)]
    if not errors:
        return any(issubclass(kind, Exception) or kind is BaseException for kind in kinds)
    return any(issubclass(error, kind) for error in errors for kind in kinds)


def _swallows(leave: Any, errors: Errors) -> bool:
    """Whether a context manager's `__exit__` may."""
    manager = getattr(leave, "__self__", leave)  # from Python 3.14 the stack holds the manager itself
    if isinstance(manager, contextlib.suppress):
        return _matches(vars(manager)["_exceptions"], errors)
    if isinstance(manager, contextlib.ExitStack):
        return any(_swallows(callback, errors) for _, callback in vars(manager)["_exit_callbacks"])
    if isinstance(manager, contextlib._GeneratorContextManager):
        frame = manager.gen.gi_frame  # type: ignore[attr-defined]
        return not _is_pytorchs(frame.f_globals) and _catches(frame, errors)
    method = manager if type(manager) is types.FunctionType else look_up(type(manager), "__exit__")
    if type(method) is not types.FunctionType or _is_pytorchs(method.__globals__):
        return False
    results = list(_results_of(stock_code(method), attributes_if_any(manager) or {}))
    return any(_swallows(each.manager, errors) if type(each) is _Delegated else each for each in results)


def _is_pytorchs(namespace: dict[str, Any]) -> bool:
    return namespace.get("__name__", "").partition(".")[0] in ("torch", "onerank")


@dataclasses.dataclass(frozen=True)
class _Delegated:
    """The result of `self.inner.__exit__(...)`."""

    manager: Any


def _results_of(code: types.CodeType, attributes: dict[str, Any]) -> Iterator[Any]:
    """What an `__exit__` may return. True stands for anything but a literal, or what one of its `attributes` does."""
    steps, depths = bytecode_of(code).steps, bytecode_of(code).depths
    for at, (before, step) in enumerate(itertools.pairwise(steps)):
        if step.opname == "RETURN_CONST":
            yield step.argval
        elif step.opname == "RETURN_VALUE" and before.opname.startswith("CALL") and not step.is_jump_target:
            start = max(index for index in range(at) if depths.get(steps[index].offset) == 0)
            names = [each.argval for each in steps[start:at] if isinstance(each.argval, str)]
            is_delegated = (
                names[:1] == list(code.co_varnames[:1]) and names[2:3] == ["__exit__"] and names[1] in attributes
            )
            is_whole = sum(each.opname in ("CALL", "CALL_FUNCTION_EX") for each in steps[start : at + 1]) == 1
            yield _Delegated(attributes[names[1]]) if is_delegated and is_whole else True
        elif step.opname == "RETURN_VALUE":
            yield before.argval if before.opname == "LOAD_CONST" and not step.is_jump_target else True
