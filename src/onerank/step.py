"""The object that `onerank.compile` returns for a function."""

import copy
import dataclasses
import functools
import sys
import types
from collections.abc import Callable
from typing import Any, ClassVar, Generic, ParamSpec, TypeVar

import torch

from onerank import process, settings
from onerank._torch import calls
from onerank.errors import Refusal, error_like
from onerank.job.in_parts import InParts
from onerank.parts import Parts
from onerank.program.program import Verdict
from onerank.report import log
from onerank.runtime.binding import Progress
from onerank.runtime.derivatives import Forward
from onerank.runtime.fast_path import FastPaths, Prepared
from onerank.runtime.options import Options
from onerank.runtime.resolver import Resolver, Stats
from onerank.signature.arguments import Arguments, parameters_of
from onerank.signature.code import definition_line
from onerank.signature.topology import own_rank
from onerank.signature.walk import CompiledCallable

Params = ParamSpec("Params")
Result = TypeVar("Result")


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

    def __init__(
        self, fn: Callable[Params, Result], options: Options, is_forward: bool = False, outer: Resolver | None = None
    ) -> None:
        if not callable(fn):
            raise error_like("builtins:TypeError", f"`fn` is a {type(fn).__name__}. Pass a function or a module.")
        functools.update_wrapper(self, fn, updated=())
        self.fn, self._options, self._parameters = fn, options, parameters_of(fn)
        is_forward = is_forward or isinstance(getattr(fn, "__self__", None), torch.nn.Module)
        self._resolver = self.resolver_class(fn, options, is_forward, outer)
        self._fast_paths = FastPaths()
        self._resolver.on_release = self._fast_paths.clear
        self._parts = Parts(functools.partial(Step, options=options, is_forward=True, outer=self._resolver))
        self._is_disabled = calls.is_disabled(fn)

    @property
    def stats(self) -> Stats:
        """How many programs this process has `compiled` and `loaded`, and how many calls have run `in_parts`."""
        return self._resolver.stats

    def __call__(self, /, *args: Params.args, **kwargs: Params.kwargs) -> Result:
        if self.is_traced() or (settings.may_change_calls() and _is_turned_off()):
            return self.fn(*args, **kwargs)
        found = calls.call_with(None, self._whole, args, kwargs) if calls.depth() else self._whole(args, kwargs)
        return self._in_parts(found, args, kwargs) if isinstance(found, InParts) else found

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """So that it can decorate a method."""
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        """It passes for the method that it wraps, which accelerate takes apart."""
        if name in ("__func__", "__self__"):
            return getattr(self.fn, name)
        raise AttributeError(name)

    def __reduce__(self) -> Any:
        """Where it decorates a function, that name leads to the step, and pickle cannot find the function."""
        module, name = sys.modules.get(self.__module__), vars(self).get("__qualname__", "")
        if name and functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module) is self:
            return name
        return Step, (self.fn, self._options, self._resolver.is_forward)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Step[Params, Result]":
        """As in `block.forward = onerank.compile(block.forward)`, where a copy of the block must call its own."""
        return Step(copy.deepcopy(self.fn, memo), self._options, self._resolver.is_forward)

    def with_function(self, fn: Callable[..., Any]) -> "Step[..., Any]":
        """A step for another `forward` of the same module, with the same options and stats."""
        other = Step(fn, self._options, is_forward=True)
        other._resolver.stats = self.stats
        return other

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

    def _whole(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The call's result, or else why it must run in parts, with nothing left of the attempt."""
        resolver, fallback = self._resolver, self._resolver.fallback
        resolver.begin_call()
        if found := fallback.without_a_check():
            return found
        progress = Progress(may_fall_back=resolver.runs_programs and not resolver.fullgraph)
        arguments = Arguments(self._parameters, args, kwargs)
        try:
            if self._is_disabled:
                self._refuse_disabled()
            if settings.may_change_calls() and (count := settings.calls_to_verify()) and resolver.runs_programs:
                from onerank.verify.checked import check

                check(resolver, self._prepare, self._run, arguments, count)
            result = self._run(arguments, progress)
        except InParts as caught:
            found = caught.anew()
        else:
            fallback.ran_whole()
            return result
        progress.backups.restore()
        fallback.leave(found, progress.backups.obstacle)
        return found

    def _refuse_disabled(self) -> None:
        refusal = Refusal("`torch.compiler.disable` is on this function. Take it off.").at(definition_line(self.fn))
        raise refusal if self._resolver.fullgraph else InParts(Verdict(str(refusal)))

    def _in_parts(self, found: InParts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        resolver, verdict = self._resolver, found.verdict
        resolver.stats.in_parts += not resolver.is_part
        parts = None if found.is_plain else self._parts
        if not verdict.is_error:
            resolver.warn(verdict)
            return calls.call_with(parts, self.fn, *args, **kwargs)
        # Only a real run tells whose error it was. In a job, `fallback` has settled how it goes.
        is_on_trial = resolver.fallback.calls == 1 and resolver.runs_programs and not resolver.job()
        try:
            with resolver.fallback.trial(found):
                result = calls.call_with(None if is_on_trial else parts, self.fn, *args, **kwargs)
        except Exception:
            resolver.fallback.reset()
            if found.program:
                resolver.forget(found.program)
                self._fast_paths.clear()
            raise
        resolver.warn(verdict)
        return result

    def _run(self, arguments: Arguments, progress: Progress) -> Any:
        progress.record = functools.partial(Forward, self._resolver, arguments)
        while True:
            result = self._prepare(arguments, progress)[1](progress)
            if progress.is_finished:
                return result

    def _prepare(self, arguments: Arguments, progress: Progress) -> Prepared:
        """Check the signature, and return what runs the call's next segment."""
        if prepared := self._fast_paths.prepare(arguments, progress):
            self._resolver.fallback.admit(prepared[0])
            return prepared
        arguments.paths()  # a call that the function does not take is the caller's error alone
        found = self._resolver.resolve(arguments, progress)
        if found.binding.program.verdict and (progress.answers or not found.is_repeat):
            self._fast_paths.clear()  # it overrules the programs that led up to it
        elif found.is_repeat and self._resolver.runs_programs:
            with process.one_at_a_time(), process.without_collections():
                still_fits = functools.partial(self._resolver.still_fits, found, arguments, progress)
                self._fast_paths.add(arguments, progress, found.binding, found.fit, still_fits)
        self._resolver.fallback.admit(found.binding)
        return found.binding, functools.partial(found.binding.run_fit, found.fit)


def _is_turned_off() -> bool:
    if variable := settings.turned_off_by():
        _say_once(f"{variable}, so nothing is compiled: steps run as plain functions.")
    return variable is not None


_say_once = functools.cache(log.warning)
