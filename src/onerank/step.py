"""The object that `onerank.compile` returns for a function."""

import copy
import dataclasses
import functools
import os
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Generic, ParamSpec, TypeVar

import torch

from onerank import process, settings
from onerank.errors import error_like
from onerank.report import log
from onerank.runtime.binding import Binding, Progress
from onerank.runtime.fast_path import FastPath, FastPaths
from onerank.runtime.resolver import Resolver, Stats
from onerank.signature.arguments import Arguments, parameters_of
from onerank.signature.tensors import FirstState
from onerank.signature.topology import own_rank
from onerank.signature.walk import CompiledCallable

Params = ParamSpec("Params")
Result = TypeVar("Result")

_BACKENDS = ("inductor", "eager")


@dataclasses.dataclass(frozen=True)
class Options:
    backend: str = "inductor"
    cache_dir: str | os.PathLike[str] | None = None
    dynamic: bool | None = None

    def __post_init__(self) -> None:
        if self.backend not in _BACKENDS:
            raise error_like("builtins:ValueError", f"`backend` is {self.backend!r}. Choose 'inductor' or 'eager'.")
        if not isinstance(self.cache_dir, str | os.PathLike | None):
            raise error_like("builtins:TypeError", f"`cache_dir` is a {type(self.cache_dir).__name__}. Pass a path.")
        if not isinstance(self.dynamic, bool | None):
            raise error_like("builtins:TypeError", f"`dynamic` is {self.dynamic!r}. Pass None, True or False.")

    @property
    def folder(self) -> Path | None:
        return None if self.cache_dir is None else settings.as_path(self.cache_dir, "`cache_dir`").absolute()


@dataclasses.dataclass(frozen=True)
class CapturedProgram:
    """One traced graph, which prints as Python, and the ranks that would run it."""

    ranks: tuple[int, ...]
    source: str = dataclasses.field(repr=False)

    def __str__(self) -> str:
        return self.source


@dataclasses.dataclass(frozen=True)
class Capture:
    programs: tuple[CapturedProgram, ...]

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.programs))


class Step(CompiledCallable, Generic[Params, Result]):
    """Call it as you would call the function that it wraps."""

    resolver_class: ClassVar[type[Resolver]] = Resolver

    def __init__(self, fn: Callable[Params, Result], options: Options, is_forward: bool = False) -> None:
        if not callable(fn):
            raise error_like("builtins:TypeError", f"`fn` is a {type(fn).__name__}. Pass a function or a module.")
        functools.update_wrapper(self, fn, updated=())
        self.fn, self._options, self._parameters = fn, options, parameters_of(fn)
        is_forward = is_forward or isinstance(getattr(fn, "__self__", None), torch.nn.Module)
        self._resolver = self.resolver_class(fn, options.backend, options.folder, options.dynamic, is_forward)
        self._fast_paths = FastPaths()

    @property
    def stats(self) -> Stats:
        """How many programs this process has `compiled`, and how many it has `loaded` from a peer or the cache."""
        return self._resolver.stats

    def __call__(self, /, *args: Params.args, **kwargs: Params.kwargs) -> Result:
        if self.is_traced() or _is_turned_off():
            return self.fn(*args, **kwargs)
        if job := self._resolver.job():
            job.calls[self._resolver.label] += 1
        arguments = Arguments(self._parameters, args, kwargs)
        if (calls := settings.calls_to_verify()) and self._resolver.runs_programs:
            from onerank.runtime.checked import check

            check(self._resolver, self._prepare, self._run, arguments, calls)
        return self._run(arguments, Progress())

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """So that it can decorate a method."""
        return self if instance is None else types.MethodType(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Step[Params, Result]":
        """As in `block.forward = onerank.compile(block.forward)`, where a copy of the block must call its own."""
        return Step(copy.deepcopy(self.fn, memo), self._options)

    def capture(self, /, *args: Params.args, **kwargs: Params.kwargs) -> Capture:
        """Trace only, up to the first branch on data: nothing is run, stored or sent, so any one rank may call it.

        Other ranks are traced as if their arguments and stored values were like this rank's.
        """
        with process.one_at_a_time():
            call, compiler = (
                self._resolver.describe(Arguments(self._parameters, args, kwargs)),
                self._resolver.compiler(Progress()),
            )
            drafts = [compiler.draft(call, own_rank())]
            left = set(call.extended(drafts[0].program.guards.reads)[0].topology.peers()) - set(drafts[0].program.ranks)
            while left:
                drafts.append(compiler.draft(call, rank := min(left)))
                left -= {rank, *drafts[-1].program.ranks}
        programs = [CapturedProgram(draft.program.ranks, draft.text()) for draft in drafts]
        return Capture(tuple(sorted(programs, key=lambda program: program.ranks)))

    def _run(self, arguments: Arguments, progress: Progress) -> Any:
        while True:
            result = self._prepare(arguments, progress)[1](progress)
            if progress.is_finished:
                return result

    def _prepare(self, arguments: Arguments, progress: Progress) -> tuple[Binding, Callable[[Progress], Any]]:
        """Check the signature, and return what runs the call's next stretch."""
        for fast_path in self._fast_paths.after(progress):
            if run := fast_path.prepare(arguments):
                return fast_path.binding, run
        found = self._resolver.resolve(arguments, progress)
        inputs = map(found.fit.signature.objects.get, found.binding.entry.inputs)
        if found.is_repeat and self._resolver.runs_programs:
            with process.one_at_a_time():
                is_settled = not any(isinstance(each, FirstState) for each in inputs)
                earlier = self._fast_paths.after(progress)
                self._fast_paths.update(progress, FastPath(found.binding, found.fit, earlier) if is_settled else None)
        return found.binding, functools.partial(found.binding.run_fit, found.fit)


def _is_turned_off() -> bool:
    if variable := settings.turned_off_by():
        _say_once(f"{variable}, so nothing is compiled: steps run as plain functions.")
    return variable is not None


_say_once = functools.cache(log.warning)
