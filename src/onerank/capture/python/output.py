"""What a step prints, logs, warns of and writes to files. Each rank does so on each call, once the program has run."""

import builtins
import functools
import inspect
import io
import itertools
import logging
import sys
import threading
import traceback
import types
import warnings
from collections.abc import Callable
from logging.handlers import BufferingHandler
from typing import Any

from onerank._torch.overrides import Overrides, caller
from onerank.capture.python.describer import ResultDescriber
from onerank.capture.python.effect_log import Deferred, EffectLog, Invocation
from onerank.capture.python.log_records import RecordCopier, may_keep
from onerank.capture.python.observers import Observation, current_in
from onerank.capture.python.text import Texts
from onerank.errors import Refusal
from onerank.program import results, sources
from onerank.signature import code
from onerank.signature.memoised import is_memoised
from onerank.signature.reach import Reach

_FILE_WRITES = ("write", "writelines", "flush")
_FILE_FACTS = ("encoding", "errors", "isatty", "mode", "readable", "writable")
_HELPERS = (sys.stdlib_module_names | {"numpy"}) - {"warnings", "_py_warnings"}
_REFUSED: dict[Any, tuple[str, ...]] = {
    logging.Logger: ("handle", "addHandler", "removeHandler", "setLevel"),
    logging.Handler: ("setLevel", "setFormatter"),
    logging: ("disable",),
    logging.Filterer: ("addFilter", "removeFilter"),
    threading.Thread: ("start",),
}
_LEVELS = {name: logging.getLevelName(name.upper()) for name in ("debug", "info", "warning", "error", "critical")}


class TracedFile:
    """Stands for a file that lasts from call to call. The step may write to it, and ask what kind of file it is."""

    def __init__(self, output: "PrintedOutput", file: Any, found_as: results.Result, is_standard: bool = False) -> None:
        """Other threads, and PyTorch itself, find a standard stream too, and use the real one."""
        self._output, self._file, self.found_as, self._is_standard = output, file, found_as, is_standard

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._file)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._file, name)
        if name in _FILE_FACTS or name.startswith("__") or not self._is_steps(inspect.currentframe()):
            return attribute
        if name not in _FILE_WRITES:
            raise self._output.log.fakes.recorder.refuse(
                f"the step uses `{name}` of a file, and only writes can be replayed. Do that outside the step."
            )

        def record(*args: Any) -> Any:
            args = tuple(map(list, args)) if name == "writelines" else args
            self._output.add(Invocation(self.found_as, name, args, {}), [self._file], "the stream")
            return len(args[0]) if name == "write" else None

        return self._output.overrides.switch(record, attribute)

    def __iter__(self) -> Any:
        return iter(self.readline, self.read(0))

    def __next__(self) -> Any:
        return next(iter(self))

    def _is_steps(self, frame: Any) -> bool:
        return self._output.is_tracing() and (not self._is_standard or _is_for_the_step(frame.f_back))


class PrintedOutput:
    read: Callable[[sources.Read], None]
    path_of: Callable[[Any], str | None]

    def __init__(self, texts: Texts, overrides: Overrides) -> None:
        self._texts, self.overrides = texts, overrides
        self._filters = warnings.filters
        self.log = EffectLog()

    def install(self) -> None:
        overrides = self.overrides
        self.is_tracing = overrides.switch(lambda: True, lambda: False)
        for name in ("stdin", "stdout", "stderr", "__stdout__", "__stderr__"):
            if (stream := getattr(sys, name)) is not None:
                overrides.attribute(sys, name, TracedFile(self, stream, results.Class("sys", name), is_standard=True))
        self._stock_print = overrides.method(builtins, "print", self._print)
        self._stock_warn = overrides.method(warnings, "warn", self._warn)
        for name in (*_LEVELS, "log", "_log"):
            self._replace_logging(name)
        for name, method in list(vars(logging.Logger).items()):
            if is_memoised(method):  # a library's way to log something once, which must be left to each rank
                overrides.method(logging.Logger, name, functools.partial(self._log_once, name))
        for name in ("isEnabledFor", "getEffectiveLevel"):
            self._watch_level(name)
        self._stock_setup = overrides.method(logging, "basicConfig", self._set_up_logging)
        for owner, names in _REFUSED.items():
            for name in names:
                self._refuse_calls(owner, name)

    def stand_in(self, value: Any, path: str) -> Any:
        return TracedFile(self, value, sources.Object(path)) if isinstance(value, io.IOBase) else value

    def add(self, effect: Deferred, observers: list[Any], who: str) -> Reach:
        """The code of the `observers` runs when the effect is replayed."""
        reach = Reach(observers, current_in(self.log.fakes), is_followed=_is_scripts)
        if reach.code and self.log.fakes.variables_set_now():
            raise self.log.fakes.recorder.refuse(
                f"{who} may read a context variable that the step has set. Log outside."
            )
        observation = Observation(self.log, reach, who)

        def describe(describer: ResultDescriber) -> results.Effect | None:
            observation.check()
            observation.check_writes()
            return effect(describer)

        self.log.append(describe)
        return reach

    def _refuse_calls(self, owner: Any, name: str) -> None:
        def method(*args: Any, **kwargs: Any) -> Any:
            if _is_for_the_step(caller()) and not _is_importing():
                raise self.log.fakes.recorder.refuse(
                    f"the step calls `{owner.__name__}.{name}`, which cannot be replayed. Do that outside the step."
                )
            return original(*args, **kwargs)

        original = self.overrides.method(owner, name, method)

    def _print(self, *values: Any, file: Any = None, **options: Any) -> None:
        if not _is_for_the_step(caller()):
            return self._stock_print(*values, file=file, **options)
        with self._texts.for_output():
            texts = tuple(map(str, values))
        if type(file := sys.stdout if file is None else file) is not TracedFile:
            return self._stock_print(*texts, file=file, **options)
        options["file"] = file.found_as
        self.add(Invocation(results.Class("builtins", "print"), "__call__", texts, options), [file._file], "the stream")

    def _warn(self, message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kwargs: Any) -> None:
        if not code.called_by_user() or warnings.filters is not self._filters:  # the step catches warnings itself
            return self._stock_warn(message, category, stacklevel + 2, *args, **kwargs)
        category, where = (
            type(message) if isinstance(message, Warning) else category or UserWarning,
            _caller(stacklevel),
        )
        self.log.append(
            lambda describer: results.Warn(
                describer.describe(str(message), ""), describer.describe(category, "A warning"), where
            )
        )

    def _set_up_logging(self, **options: Any) -> None:
        """`logging.info` calls this if there is no handler yet."""
        if not _is_for_the_step(caller()):
            return self._stock_setup(**options)
        self.log.append(Invocation(results.Class("logging", "basicConfig"), "__call__", (), options))

    def _log_once(self, name: str, logger: logging.Logger, *args: Any, **kwargs: Any) -> None:
        self.add(Invocation(logger, name, args, kwargs), _observers(logger), "a log's handler")

    def _replace_logging(self, name: str) -> None:
        def method(logger: logging.Logger, *args: Any, **options: Any) -> None:
            if _is_pytorchs(logger) or not _is_for_the_step(caller()):
                return original(logger, *args, **options)
            if name == "_log":
                return self._record(logger, *args, **options)
            if type(logger)._log is not logging.Logger._log:  # a subclass's, which is traced
                self._read_level(logger)
                return original(logger, *args, **options)
            level, (message, *values) = (args[0], args[1:]) if name == "log" else (_LEVELS[name], args)
            self._record(logger, level, message, tuple(values), **options)

        original = self.overrides.method(logging.Logger, name, method)

    def _record(
        self,
        logger: logging.Logger,
        level: int,
        msg: Any,
        args: tuple[Any, ...],
        exc_info: Any = None,
        extra: Any = None,
        stack_info: bool = False,
        stacklevel: int = 1,
    ) -> None:
        """It takes the arguments of `Logger._log`."""
        if exc_info or stack_info:
            raise self.log.fakes.recorder.refuse(
                "the step logs a traceback, which only a real call has. Log the message alone, or do it outside."
            )
        copier, where, level = RecordCopier(self.log.fakes), _caller(stacklevel), int(level)
        arguments = *copier.copy((msg, args, extra)), copier.histories
        observers, fields, line = _observers(logger), ("msg", "args", *(extra or ())), code.user_line(quote=True)

        def describe(describer: ResultDescriber) -> results.Effect:
            is_buffered = any(isinstance(each, BufferingHandler) for each in observers)
            if (is_buffered or any(may_keep(body, fields) for body in reach.code)) and copier.has_changed():
                problem = "a log's handler may keep a value that the step changes afterwards. Log a copy of it."
                raise Refusal(problem).at(line)
            found, values = describer.describe(logger, "A logger"), describer.describe(arguments, "A logged value")
            return results.Log(found, level, values, where)

        reach = self.add(describe, [*observers, *copier.lasting], "a log's handler")

    def _read_level(self, logger: logging.Logger) -> None:
        self.read(sources.LogLevel(self.path_of(logger) or "", logger.name if logger.parent else ""))

    def _watch_level(self, name: str) -> None:
        def method(logger: logging.Logger, *args: Any) -> Any:
            if _is_pytorchs(logger):
                return original(logger, *args)
            if code.called_by_user():
                self._read_level(logger)
                return original(logger, *args)
            # An adapter asks before it passes a record on, and the level that counts is that of the replay.
            is_for_adapter = name == code.caller_name() == "isEnabledFor" and _is_for_the_step(caller())
            return is_for_adapter or original(logger, *args)

        original = self.overrides.method(logging.Logger, name, method)


def _is_for_the_step(frame: types.FrameType) -> bool:
    """Whether the user's code runs there, or has led there through nothing but NumPy and the standard library."""
    for each, _ in traceback.walk_stack(frame):
        module = code.module_name(each.f_globals.get("__name__"))
        if not code.is_library(module):
            return True
        is_passed = module.partition(".")[0] in _HELPERS or module in (__name__, Overrides.__module__)
        if not is_passed:
            return False
    return False


def _is_importing() -> bool:
    """A module that the step imports sets itself up for real, and once, as in eager."""
    frames = (frame for frame, _ in traceback.walk_stack(caller()))
    steps = itertools.takewhile(lambda frame: frame.f_globals.get("__package__") != __package__, frames)
    return any(frame.f_code.co_filename.startswith("<frozen importlib") for frame in steps)


def _is_scripts(body: types.CodeType) -> bool:
    """An installed handler or stream knows nothing of the step's state."""
    return "site-packages" not in body.co_filename and "dist-packages" not in body.co_filename


def _observers(logger: logging.Logger) -> list[Any]:
    """The filters, handlers, formatters and streams that a record passes through."""
    found, current = list[Any](logger.filters), logger
    while True:
        for handler in current.handlers:
            found += [handler, *handler.filters, handler.formatter, getattr(handler, "stream", None)]
        if not (current.propagate and current.parent):
            return found
        current = current.parent


def _is_pytorchs(logger: logging.Logger) -> bool:
    """It logs several times for each op, and a look at the stack would cost more than the op."""
    return logger.name.startswith("torch.")


def _caller(stacklevel: int) -> results.Caller:
    frames = [pair for pair in traceback.walk_stack(caller()) if code.is_user_frame(pair[0])]
    frame, line = frames[min(max(stacklevel, 1), len(frames)) - 1]
    return results.Caller(code.module_name(frame.f_globals.get("__name__")), frame.f_code.co_name, line)
