"""What the user sees: the log, the progress of a compile, and sets of ranks in words."""

import itertools
import logging
import sys
import threading
import time
from collections.abc import Iterable
from typing import Self

log = logging.getLogger("onerank")


def _is_on_a_terminal() -> bool:
    """A tee in the place of stderr may have only `write` and `flush`."""
    return hasattr(sys.stderr, "isatty") and sys.stderr.isatty()


class _DefaultHandler(logging.Handler):
    """Writes to stderr until the application sets up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(log.handlers) == 1 and not logging.root.handlers:
            sys.stderr.write(f"{_CLEAR_LINE if _is_on_a_terminal() else ''}[onerank] {record.getMessage()}\n")


_CLEAR_LINE = "\r\x1b[K"
log.addHandler(_DefaultHandler())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


class ProgressLog:
    """Shows a task's stage and elapsed time: one live line on a terminal, log lines elsewhere."""

    def __init__(self, task: str) -> None:
        self._task, self._stage = task, "starting"
        self._started = time.monotonic()
        self._live = _is_on_a_terminal() and log.isEnabledFor(logging.INFO)
        self._finished = threading.Event()
        self._ticker = threading.Thread(target=self._tick, name="onerank-progress", daemon=True)

    def __enter__(self) -> Self:
        self._ticker.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        self._ticker.join()
        if self._live:
            sys.stderr.write(_CLEAR_LINE)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def stage(self, name: str) -> None:
        self._stage = name
        self._show()

    def _tick(self) -> None:
        while not self._finished.wait(0.2 if self._live else 15):
            self._show()

    def _show(self) -> None:
        line = f"{self._task}: {self._stage} ({self.elapsed:.1f} s)"
        if self._live:
            sys.stderr.write(f"{_CLEAR_LINE}[onerank] {line}")
            sys.stderr.flush()
        else:
            log.info("%s", line)


def spans(ranks: Iterable[int]) -> tuple[tuple[int, int], ...]:
    """Ranks as runs of `(first, last)`."""
    runs = itertools.groupby(enumerate(sorted(ranks)), key=lambda pair: pair[1] - pair[0])
    return tuple((run[0][1], run[-1][1]) for run in (list(pairs) for _, pairs in runs))


def name_ranks(ranks: Iterable[int], most: int = 12) -> str:
    """For example `ranks 0, 2-5`."""
    ranks = list(ranks)
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in spans(ranks)]
    if len(parts) > most:
        parts[most:] = [f"... ({len(ranks)} in all)"]
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {', '.join(parts)}" if ranks else "no rank"


def exact_size(nbytes: int) -> str:
    """As `memory_budget` takes it, rounded up, and then in bytes."""
    unit, scale = next(pair for pair in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10), ("B", 0)) if nbytes >= pair[1])
    return f"{-(-100 * nbytes // scale) / 100:.12g}{unit} ({nbytes} bytes)" if scale else f"{nbytes} bytes"
