"""Other threads and signal handlers see the real objects while a step is traced, and their writes stay."""

import functools
import signal
import sys
import threading
from collections.abc import Callable
from sys import settrace
from typing import Any

import torch

from onerank._torch import meshes
from onerank._torch.overrides import Overrides
from onerank.capture.python.snapshots import Snapshots
from onerank.signature.holders import ABSENT, attributes_of

_INTERCEPTED = ("__getattribute__", "__setattr__", "__delattr__")


class Interception:
    """Gives objects a `__dict__` of the trace's own, and shows the real one to all other code."""

    def __init__(self, overrides: Overrides, snapshots: Snapshots) -> None:
        self._overrides, self._snapshots = overrides, snapshots
        self._tracer: int | None = threading.get_ident()
        self._real: dict[int, dict[str, Any]] = {}
        self._kinds: set[type] = set()
        self.on_attribute: dict[int, Callable[[Any, str], None]] = {}  # by the id of an object whose reads count
        self.on_use: Callable[[Any, str, bool], None] | None = None  # of any attribute, and whether it is written
        self.around_forward: dict[int, Callable[..., Any]] = {}  # by the id of a module: is given its next `forward`
        self.interruption: BaseException | None = None  # what a signal's handler raised

    def give(self, owner: Any, table: dict[str, Any]) -> None:
        for base in (torch.nn.Module, torch.optim.Optimizer):
            if isinstance(owner, base):
                self.intercept(base)
        self._real[id(owner)] = real = attributes_of(owner)
        object.__setattr__(owner, "__dict__", table)
        self._overrides.callback(self._take_back, owner, real)

    def _take_back(self, owner: Any, real: dict[str, Any]) -> None:
        object.__setattr__(owner, "__dict__", real)
        del self._real[id(owner)]

    def intercept(self, kind: type) -> None:
        if kind in self._kinds:
            return
        self._kinds.add(kind)
        stock_get, stock_set, stock_delete = (getattr(kind, name) for name in _INTERCEPTED)

        def get(owner: Any, name: str) -> Any:
            if threading.get_ident() == self._tracer:
                if id(owner) in self.on_attribute:
                    self.on_attribute[id(owner)](owner, name)
                if self.on_use:
                    self.on_use(owner, name, False)
                elif name == "forward" and id(owner) in self.around_forward:
                    return functools.partial(self.around_forward.pop(id(owner)), stock_get(owner, name))
            elif (real := self._real.get(id(owner))) is not None:
                if name == "__dict__" or name in real:
                    return real if name == "__dict__" else real[name]
                if name in attributes_of(owner):
                    raise AttributeError(name)
            return stock_get(owner, name)

        def set_(owner: Any, name: str, value: Any) -> None:
            if (
                id(owner) in self.on_attribute
                and threading.get_ident() == self._tracer
                and attributes_of(owner).get(name, ABSENT) is value
            ):
                self.on_attribute[id(owner)](owner, name)  # a write that changes nothing now would on another call
            self._write(owner, name, stock_set, value)

        def delete(owner: Any, name: str) -> None:
            self._write(owner, name, stock_delete)

        for name, method in zip(_INTERCEPTED, (get, set_, delete)):
            self._overrides.attribute(kind, name, method)
        self._snapshots.accept_overrides(kind)

    def _write(self, owner: Any, name: str, write: Callable[..., None], *value: Any) -> None:
        """Python writes an attribute to the trace's table whoever asks, so move another thread's."""
        if self.on_use and threading.get_ident() == self._tracer:
            self.on_use(owner, name, True)
        if threading.get_ident() == self._tracer or (real := self._real.get(id(owner))) is None:
            return write(owner, name, *value)
        table = attributes_of(owner)
        traced, before = table.get(name, ABSENT), real.get(name, ABSENT)
        _put(table, name, before)
        try:
            write(owner, name, *value)
        finally:
            if (after := table.get(name, ABSENT)) is not before:
                _put(real, name, after)
            _put(table, name, traced)

    def wrap_signal_handlers(self) -> None:
        for number in signal.valid_signals() if threading.current_thread() is threading.main_thread() else ():
            if callable(handler := signal.getsignal(number)) and handler is not signal.default_int_handler:
                signal.signal(number, wrapped := functools.partial(self._handle, handler))
                self._overrides.callback(_unwrap_handler, number, wrapped)

    def _handle(self, handler: Callable[..., Any], *args: Any) -> None:
        tracer, thread, self._tracer = sys.gettrace(), self._tracer, None
        settrace(None)
        try:
            with meshes.real_tensors(), self._snapshots.swapped_out():
                handler(*args)
        except BaseException as error:
            self.interruption = error
            raise
        finally:
            self._tracer = thread
            settrace(tracer)


def _put(table: dict[str, Any], name: str, value: Any) -> None:
    if value is ABSENT:
        table.pop(name, None)
    else:
        table[name] = value


def _unwrap_handler(number: int, wrapped: Any) -> None:
    original = wrapped.args[0]
    if signal.getsignal(number) is wrapped:
        signal.signal(number, original)
