"""What a step prints, logs, warns of and writes to files. Each rank does so on each call, once the program has run."""

import builtins
import io
import logging
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

from onerank._torch.overrides import Overrides, caller
from onerank.capture.results import ResultDescriber
from onerank.capture.text import Texts, snapshot
from onerank.graph.ir import map_leaves
from onerank.program import results, sources
from onerank.signature import code
from onerank.signature.memoised import is_memoised

# An effect whose values are described only when the trace has ended.
Deferred = Callable[[ResultDescriber], results.Effect]

_LEVELS = {name: logging.getLevelName(name.upper()) for name in ("debug", "info", "warning", "error", "critical")}


def invocation(owner: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Deferred:
    def describe(describer: ResultDescriber) -> results.Effect:
        what = f"An argument of `{method}`"
        found = owner if isinstance(owner, results.Result) else describer.describe(owner, what)
        return results.Invoke(found, method, describer.describe((args, kwargs), what))

    return describe


class TracedFile:
    """Stands for a file that lasts from call to call. Writes are replayed; anything else goes to the file."""

    def __init__(self, output: "Output", file: Any, found_as: results.Result) -> None:
        self._output, self._file, self.found_as = output, file, found_as

    def __getattr__(self, name: str) -> Any:
        if name.startswith("read"):
            self._output.on_file_read()
        attribute = getattr(self._file, name)
        if name not in ("write", "writelines", "flush"):
            return attribute

        def record(*args: Any) -> Any:
            if not code.called_by_user():
                return attribute(*args)
            args = tuple(map(list, args)) if name == "writelines" else args
            self._output.log.append(invocation(self.found_as, name, args, {}))
            return len(args[0]) if name == "write" else None

        return self._output.overrides.switch(record, attribute)


class Output:
    read: Callable[[sources.Read], None]
    path_of: Callable[[Any], str | None]
    on_file_read: Callable[[], None]

    def __init__(self, texts: Texts, overrides: Overrides) -> None:
        self._texts, self.overrides = texts, overrides
        self._filters = warnings.filters
        self.log: list[Deferred] = []

    def install(self) -> None:
        overrides = self.overrides
        for name in ("stdout", "stderr"):
            overrides.attribute(sys, name, TracedFile(self, getattr(sys, name), results.Class("sys", name)))
        self._stock_print = overrides.method(builtins, "print", self._print)
        self._stock_warn = overrides.method(warnings, "warn", self._warn)
        for name in (*_LEVELS, "log"):
            self._replace_logging(name)
        for name, method in list(vars(logging.Logger).items()):
            if is_memoised(method):  # a library's way to log something once, which must be left to each rank
                overrides.method(
                    logging.Logger,
                    name,
                    lambda logger, *args, name=name, **kwargs: self.log.append(invocation(logger, name, args, kwargs)),
                )
        for name in ("isEnabledFor", "getEffectiveLevel"):
            self._watch_level(name)

    def stand_in(self, value: Any, path: str) -> Any:
        return TracedFile(self, value, sources.Object(path)) if isinstance(value, io.IOBase) else value

    def _print(self, *values: Any, file: Any = None, **options: Any) -> None:
        if not code.called_by_user():
            return self._stock_print(*values, file=file, **options)
        with self._texts.for_output():
            texts = tuple(map(str, values))
        if not isinstance(file := sys.stdout if file is None else file, TracedFile):
            return self._stock_print(*texts, file=file, **options)
        options["file"] = file.found_as
        self.log.append(invocation(results.Class("builtins", "print"), "__call__", texts, options))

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

    def _replace_logging(self, name: str) -> None:
        def method(logger: logging.Logger, *args: Any, **options: Any) -> None:
            if _is_pytorchs(logger) or not code.called_by_user("logging"):
                return original(logger, *args, **options)
            level, (message, *values) = (args[0], args[1:]) if name == "log" else (_LEVELS[name], args)
            with self._texts.for_output():
                message = str(message)
            arguments = message, map_leaves(snapshot, tuple(values)), options.get("extra")
            where = _caller(options.get("stacklevel", 1))
            self.log.append(
                lambda describer: results.Log(
                    describer.describe(logger, "A logger"),
                    level,
                    describer.describe(arguments, "A logged value"),
                    where,
                )
            )

        original = self.overrides.method(logging.Logger, name, method)

    def _watch_level(self, name: str) -> None:
        def method(logger: logging.Logger, *args: Any) -> Any:
            if _is_pytorchs(logger):
                return original(logger, *args)
            if code.called_by_user():
                self.read(sources.LogLevel(self.path_of(logger) or "", logger.name if logger.parent else ""))
                return original(logger, *args)
            # An adapter asks before it passes a record on, and the level that counts is that of the replay.
            is_for_adapter = name == code.caller_name() == "isEnabledFor" and code.called_by_user("logging")
            return is_for_adapter or original(logger, *args)

        original = self.overrides.method(logging.Logger, name, method)


def _is_pytorchs(logger: logging.Logger) -> bool:
    """It logs several times for each op, and a look at the stack would cost more than the op."""
    return logger.name.startswith("torch.")


def _caller(stacklevel: int) -> results.Caller:
    frames = [pair for pair in traceback.walk_stack(caller()) if code.is_user_frame(pair[0])]
    frame, line = frames[min(max(stacklevel, 1), len(frames)) - 1]
    return results.Caller(code.module_name(frame.f_globals.get("__name__")), frame.f_code.co_name, line)
