"""A log record is handled when the program has run, so it keeps copies of the values that the step may yet change."""

import collections
import copy
import types
from collections.abc import Collection
from typing import Any

import torch

from onerank._torch import autograd
from onerank.capture.python.fakes import Fakes
from onerank.capture.python.text import snapshot
from onerank.capture.python.write_only import WriteOnly
from onerank.graph.ir import Value
from onerank.signature import code, holders

_DEEPEST = 32
_CONVERSIONS = ("bool", "dict", "float", "int", "len", "list", "repr", "str", "tuple")


class RecordCopier:
    def __init__(self, fakes: Fakes) -> None:
        self._fakes = fakes
        self.histories: list[tuple[torch.Tensor, str]] = []  # a copy has no `grad_fn`, whose name its text shows
        self.lasting: list[Any] = []  # the objects that it holds themselves, since their changes are replayed in order
        self._start = len(fakes.recorder.ops)
        self._bases: list[Value] = []  # of the tensors that it has copied
        self._containers: list[tuple[Any, list[Any]]] = []  # each with its items then

    def has_changed(self) -> bool:
        """Whether the step has gone on to change something that was copied."""
        if self._fakes.recorder.last_write(self._bases) >= self._start:
            return True
        return not all(holders.are_identical(before, holders.items_of(holder)) for holder, before in self._containers)

    def copy(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if depth > _DEEPEST:
            raise self._fakes.recorder.refuse("a logged value is nested too deeply, or contains itself. Log its text.")
        if issubclass(kind, torch.Tensor):
            twin = snapshot(value)
            self._bases += [each.base for each in self._fakes.recorder.values(value)]
            self.histories += [(twin, autograd.name_of(value.grad_fn))] if value.grad_fn else []
            return twin
        if issubclass(kind, tuple):
            return holders.with_items(value, [self.copy(each, depth + 1) for each in value])
        if issubclass(kind, dict | list | set | collections.deque):
            self._containers.append((value, before := holders.items_of(value)))
            items = [(key, self.copy(each, depth + 1)) for key, each in before]
            holders.refill(twin := copy.copy(value), items)
            return twin
        if issubclass(kind, WriteOnly):
            self.lasting += [self._fakes.original(value), value.written]
            return value
        if self._fakes.is_lasting(value):
            is_shown_without_values = issubclass(kind, torch.nn.Module | torch.optim.Optimizer)
            self.lasting += [] if is_shown_without_values else [value]
            return value
        if kind is types.SimpleNamespace or not (code.is_library(kind.__module__) or isinstance(value, type)):
            twin = copy.copy(value)
            table = holders.attributes_if_any(twin) if twin is not value else None
            self._containers += [(holders.attributes_if_any(value), list(table.items()))] if table else []
            for name, each in list((table or {}).items()):
                holders.put(table, name, self.copy(each, depth + 1))
            return twin
        return value


def may_keep(body: types.CodeType, fields: Collection[str]) -> bool:
    """Whether the code takes one of a record's fields, other than to convert or format it at once."""
    steps = [each for each in code.instructions_of(body) if each.opname != "PRECALL"]
    for at, step in enumerate(steps):
        if step.opname in ("LOAD_ATTR", "LOAD_CONST") and type(step.argval) is str and step.argval in fields:
            is_converted = steps[at - 2].argval in _CONVERSIONS and steps[at + 1].opname == "CALL"
            if not (is_converted or steps[at + 1].opname.startswith("FORMAT_")):
                return True
    return False
