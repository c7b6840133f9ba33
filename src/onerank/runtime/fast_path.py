"""The fast path, for a call that is like an earlier one."""

import collections
import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from onerank.program.sources import Number, Object
from onerank.runtime.binding import Binding, Progress
from onerank.signature.arguments import Arguments
from onerank.signature.fast_check import FastCheck
from onerank.signature.fit import Fit, failed_conditions
from onerank.signature.tensors import FirstState

_MOST_UNUSED = 4  # for one binding
_MOST_PER_BINDING = 64

Prepared = tuple[Binding, Callable[[Progress], Any]]  # the second runs the call's next segment


class FastPath:
    """A binding with the check that leads to it. It holds no object of any call."""

    def __init__(self, binding: Binding, fit: Fit, pins_code: bool) -> None:
        self.binding, symbols = binding, binding.program.guards.symbols
        objects = fit.signature.objects
        self._numbers = {source.path: name for name, source in symbols.items() if isinstance(source, Number)}
        self._objects = {source.path: name for name, source in symbols.items() if isinstance(source, Object)}
        self._values = {name: each for name, each in fit.values.items() if name not in self._objects.values()}
        wanted = [path for path in sorted({*binding.paths, *self._objects}) if path in objects]
        self.check = FastCheck.of(fit.signature, self._numbers, wanted, pins_code)
        self.is_used = False

    def prepare(self, arguments: Arguments) -> Prepared | None:
        if (found := self.check.match(arguments.args, arguments.kwargs)) is None:
            return None
        (objects, numbers), values = found, self._values
        if self._numbers or self._objects:
            values = values | {name: objects[path] for path, name in self._objects.items()}
            for path, number in numbers.items():
                values[self._numbers[path]] = number
            if failed_conditions(self.binding.program.guards, values):
                return None
        return self.binding, functools.partial(self.binding.run_on, objects, values)


@dataclasses.dataclass
class _Candidates:
    owner: weakref.ref[torch.nn.Module] | None = None
    paths: list[FastPath] = dataclasses.field(default_factory=list)  # the last used first
    misses: collections.Counter[Binding] = dataclasses.field(default_factory=collections.Counter)  # since each's hit

    def prepare(self, arguments: Arguments) -> tuple[FastPath, Prepared] | None:
        for path in (paths := self.paths):
            if prepared := path.prepare(arguments):
                if path is not paths[0]:
                    self.paths = [path, *(each for each in paths if each is not path)]
                if self.misses:
                    self.misses.pop(path.binding, None)
                path.is_used = True
                return path, prepared
        return None

    def add(self, path: FastPath) -> None:
        paths = [path, *(each for each in self.paths if not each.check.is_stale)]
        alike = [each for each in paths if each.binding is path.binding]
        dropped = alike[_MOST_PER_BINDING:] + [each for each in alike if not each.is_used][_MOST_UNUSED:]
        self.paths = [each for each in paths if each not in dropped]


class FastPaths:
    """Those of one step. Each module that it takes first has its own list, so that none searches the others'."""

    def __init__(self) -> None:
        self._table: dict[tuple[Any, ...], _Candidates] = {}

    def prepare(self, arguments: Arguments, progress: Progress) -> Prepared | None:
        own = self._candidates(arguments.args, progress)
        found = own.prepare(arguments)
        if not found and own.owner and (found := self._candidates((), progress).prepare(arguments)):
            own.add(found[0])
        return found[1] if found else None

    def add(
        self, arguments: Arguments, progress: Progress, binding: Binding, fit: Fit, still_fits: Callable[[], bool]
    ) -> None:
        """Where new fast paths keep failing, they are made ever more rarely."""
        if any(isinstance(fit.signature.objects.get(path), FirstState) for path in binding.paths):
            return
        own = self._candidates(arguments.args, progress)
        own.misses[binding] += 1
        if own.misses[binding] > _MOST_UNUSED and own.misses[binding].bit_count() != 1:
            return
        path = FastPath(binding, fit, pins_code=own.misses[binding] <= 2)
        # It expects the objects as they are now, which a thread or a signal's handler may have changed since the walk.
        if still_fits() and path.check.match(arguments.args, arguments.kwargs):
            own.add(path)
            if own.owner:
                self._candidates((), progress).add(path)

    def clear(self) -> None:
        self._table.clear()

    def _candidates(self, args: tuple[Any, ...], progress: Progress) -> _Candidates:
        module = args[0] if args and issubclass(type(args[0]), torch.nn.Module) else None
        key = id(module), progress.answers, progress.ops_hash
        if (found := self._table.get(key)) is None:
            forget = functools.partial(_forget, weakref.ref(self), key)
            found = self._table[key] = _Candidates(None if module is None else weakref.ref(module, forget))
        return found


def _forget(owner: weakref.ref[FastPaths], key: tuple[Any, ...], _: Any) -> None:
    if paths := owner():
        paths._table.pop(key, None)
