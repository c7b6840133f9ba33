"""The object that `onerank.compile` returns."""

import dataclasses
import functools
import gc
import os
import types
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, ParamSpec, TypeVar

from onerank.errors import error_like
from onerank.runtime.job import Job
from onerank.runtime.resolver import Resolver, Stats
from onerank.signature.arguments import Arguments, parameters_of
from onerank.signature.tensors import FirstState
from onerank.signature.topology import own_rank
from onerank.signature.walk import CompiledCallable

if TYPE_CHECKING:
    from onerank.runtime.fast_path import FastPath

Params = ParamSpec("Params")
Result = TypeVar("Result")

_BACKENDS = ("inductor", "eager")
_MOST_FAST_PATHS = 4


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

    def __init__(self, fn: Callable[Params, Result], backend: str, cache_dir: str | os.PathLike[str] | None) -> None:
        if not callable(fn):
            raise error_like("builtins:TypeError", f"`fn` is a {type(fn).__name__}. Pass the step's function.")
        if backend not in _BACKENDS:
            raise error_like("builtins:ValueError", f"`backend` is {backend!r}. Choose 'inductor' or 'eager'.")
        if not isinstance(cache_dir, str | os.PathLike | None):
            raise error_like("builtins:TypeError", f"`cache_dir` is a {type(cache_dir).__name__}. Pass a path.")
        functools.update_wrapper(self, fn, updated=())
        self.fn = fn
        self._parameters = parameters_of(fn)
        folder = None if cache_dir is None else Path(cache_dir).expanduser().absolute()
        self._resolver = self.resolver_class(fn, backend, folder)
        self._fast_paths: list[FastPath] = []
        _steps.add(self)

    @property
    def stats(self) -> Stats:
        """How many programs this process has `compiled`, and how many it has `loaded` from a peer or the cache."""
        return self._resolver.stats

    def __call__(self, *args: Params.args, **kwargs: Params.kwargs) -> Result:
        if self.is_traced():
            return self.fn(*args, **kwargs)
        Job.calls[self._resolver.label] += 1
        return self._prepare(Arguments(self._parameters, args, kwargs))()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """So that it can decorate a method."""
        return self if instance is None else types.MethodType(self, instance)

    def capture(self, *args: Params.args, **kwargs: Params.kwargs) -> Capture:
        """Trace only: nothing is run, stored or sent, so any one rank may call it.

        Other ranks are traced as if their arguments and stored values were like this rank's.
        """
        call = self._resolver.describe(Arguments(self._parameters, args, kwargs))
        drafts = [self._resolver.draft(call, own_rank())]
        left = set(call.signature.topology.peers()) - set(drafts[0].program.ranks)
        while left:
            drafts.append(self._resolver.draft(call, rank := min(left)))
            left -= {rank, *drafts[-1].program.ranks}
        programs = [CapturedProgram(draft.program.ranks, draft.text()) for draft in drafts]
        return Capture(tuple(sorted(programs, key=lambda program: program.ranks)))

    def _prepare(self, arguments: Arguments) -> Callable[[], Result]:
        """Check the signature, and return what runs the call."""
        for fast_path in self._fast_paths:
            if run := fast_path.prepare(arguments):
                return run
        found = self._resolver.resolve(arguments)
        self._fast_paths = [each for each in self._fast_paths if not each.check.stale][: _MOST_FAST_PATHS - 1]
        inputs = map(found.fit.signature.objects.get, found.binding.entry.inputs)
        if (
            found.is_repeat
            and self._resolver.runs_programs
            and not any(isinstance(each, FirstState) for each in inputs)
        ):
            from onerank.runtime.fast_path import FastPath  # a first call has no use for it

            self._fast_paths.insert(0, FastPath(found.binding, found.fit, arguments))
        return functools.partial(found.binding.run_fit, found.fit)


_steps: weakref.WeakSet[Step[Any, Any]] = weakref.WeakSet()


def _let_go(phase: str, details: dict[str, int]) -> None:
    """Fast paths hold on to the model. They are cheap to make again, so `del model; gc.collect()` may free it."""
    if phase == "start" and details["generation"] == 2:
        for step in _steps:
            step._fast_paths = []


gc.callbacks.append(_let_go)
