"""What a step reads that no signature can watch. It is frozen at capture, or else every call would draw alike."""

import builtins
import io
import os
import random
import re
import time
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from onerank._torch.overrides import Overrides
from onerank.capture.recorder import Recorder
from onerank.signature import code
from onerank.signature.call import Signature

_CLOCKS = "time time_ns monotonic monotonic_ns perf_counter perf_counter_ns process_time strftime"
_SOURCES = {
    "a clock": {time: _CLOCKS},
    "a file": {builtins: "open", io: "open", os: "open stat listdir scandir"},
    "this process's own state": {os: "getpid urandom"},
}
# Library modules that reach those on the user's behalf.
_CONVENIENCES = (
    *("pathlib", "pathlib._local", "pathlib._abc", "genericpath", "posixpath", "glob", "uuid"),
    *("numpy.lib._npyio_impl", "torch.serialization"),
)
_DATES = frozenset({"now", "today", "utcnow"})


class Unwatched:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.warnings: dict[str, None] = {}

    def install(self, overrides: Overrides) -> None:
        for what, places in _SOURCES.items():
            for module, names in places.items():
                for name in names.split():
                    self._warn_of_calls(overrides, module, name, what)
        for module in (random, np.random):
            for name in module.__all__:
                if not isinstance(getattr(module, name), type) and name not in ("getstate", "get_state", "default_rng"):
                    self._refuse_draws(overrides, module, name)

    def note(self, what: str, line: str = "") -> None:
        line = line or code.user_line(quote=True)
        self.warnings[
            f"{line}: the step uses {what}, which onerank cannot watch. That happens once, on the rank that compiles, "
            "and every call keeps the result. Do it outside the step, and pass the value in."
        ] = None

    def finish(self, signature: Signature, ran: Iterable[types.CodeType]) -> None:
        """Native objects cannot be intercepted, so go by the lines that name them."""
        names = {re.split(r"\W+", path.strip("]'>"))[-1]: path for path in sorted(signature.opaque)}
        for body in ran:
            for name in names.keys() & {*body.co_names, *body.co_freevars, *body.co_varnames, *body.co_consts}:
                kind = type(signature.objects[path := names.pop(name)])
                self.note(f"`{path}`, a {kind.__module__}.{kind.__qualname__}", code.line_that_names(body, name))
            if {"datetime", "date"} & set(body.co_names):
                for name in _DATES.intersection(body.co_names):
                    self.note("a clock", code.line_that_names(body, name))

    def _warn_of_calls(self, overrides: Overrides, module: Any, name: str, what: str) -> None:
        def function(*args: Any, **kwargs: Any) -> Any:
            if code.called_by_user(*_CONVENIENCES):
                self.note(what)
            return original(*args, **kwargs)

        original = overrides.method(module, name, function)

    def _refuse_draws(self, overrides: Overrides, module: Any, name: str) -> None:
        def function(*args: Any, **kwargs: Any) -> Any:
            if code.called_by_user():
                raise self._recorder.refuse(
                    f"the step uses `{module.__name__}.{name}`, so every call would draw alike. "
                    "Draw with `torch.rand`, or draw outside the step and pass the value in."
                )
            return original(*args, **kwargs)

        original = overrides.method(module, name, function)
