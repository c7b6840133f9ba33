"""Holds each instruction of the step's Python against the closed lists of what may be done with a stand-in."""

import builtins
import collections
import contextlib
import dataclasses
import enum
import functools
import gc
import itertools
import logging
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch

from onerank._torch import dynamo
from onerank._torch import tensors as torch_tensors
from onerank.capture.python import callees, numbers, unwatched
from onerank.capture.python.fakes import Fakes
from onerank.capture.python.instructions import Kind, PythonCall, Use, announce_instructions, call_of, follower_of
from onerank.capture.python.number_uses import NumberUses
from onerank.capture.python.text import Texts
from onerank.capture.python.text_uses import TextUses
from onerank.signature import code

_REDIRECTING = (__name__, PythonCall.__module__, NumberUses.__module__, numbers.__name__)
_APPLY_FIRST = frozenset(map(id, (map, filter, functools.reduce, itertools.starmap, operator.call)))
_APPLY_KEY = frozenset(map(id, (sorted, min, max, list.sort)))
_UNTRACKED = (torch.Tensor, type, types.ModuleType, logging.Logger, enum.Enum)
_CHANGE_METADATA = frozenset(
    id(getattr(torch.Tensor, f"{name}_"))
    for name in (
        "requires_grad",
        "detach",
        "t",
        "transpose",
        "swapaxes",
        "swapdims",
        "squeeze",
        "unsqueeze",
        "as_strided",
    )
)


def _followed(function: Any) -> Any:
    """It counts as the standard library's, so that it is followed, and is no line of the user's."""
    return types.FunctionType(function.__code__, {"__name__": "functools"})


@_followed
def _apply(function: Any, /, *args: Any) -> Any:
    return function(*args)


@_followed
def _until(produce: Any, last: Any) -> Iterator[Any]:
    while (item := produce()) is not last and not item == last:  # noqa: SIM201
        yield item


class Abandoned(BaseException):
    """The step has caught a refusal, and would go on."""


class Inspector:
    def __init__(self, fakes: Fakes, texts: Texts, retry: Callable[[set[Any]], NoReturn]) -> None:
        self._fakes, self._recorder, self._texts = fakes, fakes.recorder, texts
        self._text_uses, self._number_uses = TextUses(texts), NumberUses(fakes.recorder, retry)
        self._builtins = {
            id(getattr(builtins, name)): each for name, each in numbers.builtins_for(fakes.recorder.symbols).items()
        }
        self.passing_ids: set[int] = set()  # that the step has taken, of objects that no other call will have
        self.identified: set[str] = set()  # the paths of the others
        self.on_names: Callable[[Iterable[str]], None] = lambda _: None  # of attributes that it is about to read
        self.on_id: Callable[[Any], None] | None = None
        self._stop: BaseException | None = None
        self._is_due = self._is_collecting = False
        self._locks: list[Any] = []  # that the step has taken by hand

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """An error in a trace function turns tracing off. So each is kept, and raised by the step's next call."""
        announce_instructions()
        gc.callbacks.append(self._on_collection)
        try:
            yield
        except KeyboardInterrupt:
            raise
        except Abandoned:
            self._release_locks()
        except BaseException:
            self._release_locks()
            if self._stop is None:
                raise
        finally:
            gc.callbacks.remove(self._on_collection)
        if self._stop:
            raise self._stop

    def _release_locks(self) -> None:
        """For a step that was cut short, and will be run again."""
        while self._locks:
            with contextlib.suppress(RuntimeError):  # another thread has released it
                self._locks.pop().release()

    def _use_lock(self, lock: Any, method: Any, /, *args: Any, **keywords: Any) -> Any:
        if result := method(*args, **keywords):
            self._locks.append(lock)
        elif result is None and lock in self._locks:
            self._locks.remove(lock)
        return result

    def _on_collection(self, phase: str, _: Any) -> None:
        """What a finalizer does is no doing of the step's."""
        self._is_collecting = phase == "start"

    def follows(self, frame: types.FrameType, is_users: bool) -> bool:
        """If it is the user's, or followed code has called it."""
        return not self._is_collecting and (is_users or follower_of(_caller_of(frame)) is not None)

    def before_disabled(self, frame: types.FrameType) -> None:
        if (function := dynamo.disabled_by_user(frame)) is not None:
            name = getattr(function, "__qualname__", type(function).__name__)
            self._halt(self._recorder.refuse(f"`{name}` is under `torch.compiler.disable`. Call it outside the step."))

    def _halt(self, error: BaseException) -> None:
        self._stop, self._is_due = self._stop or error, True

    def _raise(self, *_: Any, **__: Any) -> NoReturn:
        raise Abandoned

    def before(self, use: Use) -> None:
        kind = use.instruction.kind
        try:
            if kind is Kind.CALL and self._recorder.refusal and sys.exception() is None:
                self._halt(self._recorder.refusal)  # it was swallowed
            elif kind is Kind.CALL:
                self._text_uses.check(use)
                self._before_call(call_of(use))
            elif kind is Kind.SET_ATTRIBUTE:
                self._before_setting(use.operands[-1], use.instruction.detail, *use.operands[:-1])
            else:
                self._number_uses.check(use)
                self._text_uses.check(use)
        except BaseException as error:
            self._halt(error)
            if kind is Kind.SET_ATTRIBUTE:  # it runs all the same
                use.replace(len(use.operands) - 1, types.SimpleNamespace())
        if self._is_due and kind is Kind.CALL:
            self._is_due = False
            use.replace(0, self._raise)

    def _before_setting(self, owner: Any, name: Any, *value: Any) -> None:
        self._fakes.snapshots.untracked_writes += issubclass(type(owner), _UNTRACKED) or name == "__class__"
        if issubclass(type(owner), torch.Tensor) and type(name) is str:
            torch_tensors.note_attribute(owner, name)
        elif issubclass(type(owner), logging.Logger) and self._fakes.path_of(owner):
            raise self._recorder.refuse("the step sets an attribute of a logger. Keep it on an object of your own.")
        elif _is_librarys(owner) and (numbers.has_stand_in(callees.contents(value)) or self._texts.within(value)):
            raise self._recorder.refuse("the step stores a traced value in a library's own state. Return it instead.")

    def _before_call(self, call: PythonCall) -> None:
        function = callees.behind(call.function)
        if callees.is_followed(function):
            return
        unwatched.check_call(self._recorder, call, function)
        if function is collections.defaultdict and call.args:
            unwatched.check_call(self._recorder, dataclasses.replace(call, args=[]), callees.behind(call.args[0]))
        if callees.module_of(function) == "_pickle":  # which looks into objects too
            self._texts.reject(self._texts.within(found := callees.contents_and_attributes(call.args)))
            self._number_uses.reject(found)
        self._text_uses.check_call(call, function)
        self._number_uses.check_call(call, function)
        if names := _names_read_by(function, call.args):
            self.on_names(names)
        if id(function) in _CHANGE_METADATA and call.args:
            self._fakes.snapshots.untracked_writes += self._fakes.is_lasting(call.args[0])
        if function is setattr and call.args[1:]:
            self._before_setting(*call.args)
        elif callees.module_of(function) == "_thread" and getattr(function, "__name__", "") in ("acquire", "release"):
            call.redirect(functools.partial(self._use_lock, call.args[0]))
        elif function is id:
            call.redirect(self._id)
        elif id(function) in _APPLY_FIRST or ("key" in call.keywords and id(function) in _APPLY_KEY):
            call.redirect(_with_followed_function)
        elif function is iter and len(call.args) == 2:
            call.redirect(lambda _, produce, last: _until(produce, last))
        elif dtype := numbers.legacy_dtype(call.function, call.args):
            call.redirect(lambda _, data: torch.tensor(data, dtype=dtype))
        elif (replacement := self._builtins.get(id(call.function))) and numbers.has_stand_in(call.args):
            call.redirect(lambda _, *args, **keywords: replacement(*args, **keywords))

    def _id(self, _: Any, value: Any) -> int:
        if self.on_id:
            self.on_id(value)
        found = id(self._fakes.original(value))
        if path := self._fakes.path_of(value):
            self.identified.add(path)
        else:
            self.passing_ids.add(found)
        return found

    def on_return(self, frame: types.FrameType, value: Any) -> None:
        """A generator, or a function that was passed as an argument, may hand a stand-in to native code."""
        if (caller := _caller_of(frame)) and (follower := follower_of(caller)) and caller.f_lasti in follower.running:
            try:
                if not follower.takes_text:
                    self._texts.reject(self._texts.within([value]))
                if not follower.takes_numbers:
                    self._number_uses.reject([value])
            except BaseException as error:
                self._halt(error)


def _names_read_by(function: Any, args: list[Any]) -> list[str]:
    """Those of attributes, where they may have been built as the step ran."""
    if function is vars and args and issubclass(type(args[0]), type | types.ModuleType):
        return list(vars(args[0]))
    if any(function is each for each in (getattr, hasattr, operator.attrgetter, operator.methodcaller)):
        return [name for each in args if type(each) is str for name in each.split(".")]
    return []


def _is_librarys(owner: Any) -> bool:
    """Whether the trace is given the object itself, and keeps no record of what it held."""
    if issubclass(kind := type(owner), types.ModuleType | type):
        return code.is_library(owner.__module__ if issubclass(kind, type) else owner.__name__)
    return issubclass(kind, logging.Logger)


def _caller_of(frame: types.FrameType) -> types.FrameType | None:
    caller = frame.f_back
    while caller and caller.f_globals.get("__name__") in _REDIRECTING:
        caller = caller.f_back
    return caller


def _with_followed_function(callee: Any, /, *args: Any, **keywords: Any) -> Any:
    """So that what native code has a native function do is seen too."""
    if "key" in keywords:
        keywords["key"] = keywords["key"] and functools.partial(_apply, keywords["key"])
    elif args and args[0] is not None:
        args = functools.partial(_apply, args[0]), *args[1:]
    return callee(*args, **keywords)
