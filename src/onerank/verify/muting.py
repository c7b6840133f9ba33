"""Collects what a trial run writes, logs and warns of, so that none of it comes out."""

import collections
import contextlib
import io
import logging
import sys
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from onerank._torch.overrides import Overrides, stock
from onerank.signature.memoised import is_memoised

_IGNORE_ALL: Any = ("ignore", None, Warning, None, 0)


class _Collector:
    """Stands for a standard stream, which may be an object of any class."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def muted(files: Mapping[str, io.IOBase]) -> Iterator[Mapping[str, list[Any]]]:
    """Gives this thread's output in pieces, by where it would go. The `files` go by their paths."""
    output: dict[str, list[Any]] = collections.defaultdict(list)

    def handle(logger: logging.Logger, record: logging.LogRecord) -> None:
        if logger.name.partition(".")[0] not in ("onerank", "torch"):
            return output["the log"].append(f"{record.getMessage()}\n")
        with stock():
            return stock_handle(logger, record)

    with Overrides() as overrides:
        streams = {name: getattr(sys, name) for name in ("stdout", "stderr", "__stdout__", "__stderr__")}
        targets = {id(file): (f"`{path}`", file) for path, file in files.items()}
        for name, stream in streams.items():
            if stream is not None and not isinstance(stream, io.IOBase):
                overrides.attribute(sys, name, stream := _Collector(stream))
            targets.setdefault(id(stream), (name.strip("_"), stream))
        for where, file in targets.values():
            if hasattr(file, "__dict__"):
                _collect_writes(overrides, file, output[where].append)
        stock_handle = overrides.method(logging.Logger, "handle", handle)
        for name, method in list(vars(logging.Logger).items()):
            if is_memoised(method):  # a library's way to log something once, which must be left to the real call
                overrides.method(logging.Logger, name, lambda *_, **__: None)
        warnings.filters.insert(0, _IGNORE_ALL)  # type: ignore[attr-defined]
        overrides.callback(_remove, warnings.filters)
        yield output


def _remove(filters: Any) -> None:
    """The functions of `warnings` would also make it forget what it has shown."""
    with contextlib.suppress(ValueError):
        filters.remove(_IGNORE_ALL)


def _collect_writes(overrides: Overrides, file: Any, add: Callable[[str], None]) -> None:
    def write(data: Any) -> int:
        add(data if isinstance(data, str) else bytes(data).decode("latin-1"))
        return len(data)

    def writelines(lines: Any) -> None:
        for each in lines:
            write(each)

    for method in (write, writelines):
        if original := getattr(file, method.__name__, None):
            overrides.attribute(file, method.__name__, overrides.switch(method, original))


def rebound(value: Any) -> Any:
    """A file's `write` that was kept in a variable goes past the override, so look it up again."""
    is_write = isinstance(value, types.BuiltinMethodType) and value.__name__ in ("write", "writelines")
    return getattr(value.__self__, value.__name__) if is_write and isinstance(value.__self__, io.IOBase) else value
