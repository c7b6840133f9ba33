"""Compiles one call on this rank: trace, survey the peers, lower and save."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from onerank import process
from onerank._torch import ambient, explaining_moved_names
from onerank.artifact import toolchain
from onerank.artifact.cache import file_name
from onerank.artifact.format import Artifact
from onerank.cxx import find_compiler
from onerank.errors import ArtifactError, Error, OverBudgetError, Refusal
from onerank.job.claims import Survey
from onerank.program.differences import Difference
from onerank.program.program import Guards, Program, Verdict
from onerank.report import ProgressLog, log
from onerank.runtime import binding, misses, verdicts
from onerank.signature.code import definition_line, running_script, user_line_of
from onerank.signature.fit import DescribedCall
from onerank.signature.topology import own_rank

if TYPE_CHECKING:
    from onerank.lower.build import Draft
    from onerank.runtime.resolver import Resolver

_MOST_TRIES = 3  # while other threads change what the step reads


class Compiler:
    def __init__(self, resolver: Resolver, progress: binding.Progress) -> None:
        self._resolver, self._progress, self._name = resolver, progress, resolver.name
        self.call: DescribedCall | None = None  # as it was when it was compiled
        self._assumed: tuple[Guards, dict[str, Any]] | None = None  # by the last trace, with its symbols' values
        self._fault: Error | None = None  # that tracing or lowering has met
        self.failure: Artifact | None = None  # after an error, the guards of the calls that would meet it too

    @process.without_collections()
    def draft(self, call: DescribedCall, rank: int) -> Draft:
        """Trace the call as `rank`."""
        with explaining_moved_names(), ambient.without_modes():
            from onerank.capture.attempts import Request
            from onerank.capture.trace import Stopped, trace
            from onerank.lower.build import Draft
            from onerank.lower.manifest import StateMoved
        resolver, progress = self._resolver, self._progress
        symbolic = resolver.symbolic(call)
        for _ in range(_MOST_TRIES):
            self.call, self._assumed = call, None
            try:
                unread = progress.derivatives[0].unread if progress.derivatives else resolver.changing_containers(call)
                request = Request(
                    resolver.fn,
                    call.arguments,
                    symbolic,
                    rank,
                    progress.answers,
                    unread,
                    progress.derivatives,
                    resolver.fullgraph,
                    resolver.is_part,
                    call.facts["backend"] == "inductor",
                    # Its peers may be within a program, where it is too late for parts.
                    resolver.fallback.communicates or (resolver.fullgraph and resolver.job() is not None),
                )
                traced = trace(request)
            except Stopped as stopped:
                self._assumed, self._fault = (stopped.assumed, stopped.values), stopped.error
                # The step's own error is no concern of theirs, unless it takes a collective from them.
                stopped.error.concerns_peers = isinstance(stopped.error, Refusal) or stopped.has_communicated
                raise stopped.error from stopped.error.__cause__
            self._assumed = Guards(traced.reads, {}, {}, traced.symbols, traced.conditions), traced.values
            # With other symbols, PyTorch may choose other ops.
            if traced.ops_hash != progress.ops_hash and progress.last:
                symbolic, moved = set(progress.last.guards.varying), "the ops before a branch on data"
                continue
            try:
                with self._own_work():
                    return Draft(self._name, call, traced)
            except StateMoved as error:
                call, moved = resolver.describe(call.arguments, progress), f"`{error}`"
        raise Refusal(f"{moved} changed each time that `{self._name}` was traced. Keep that still during the call.")

    def compile(
        self, call: DescribedCall, changed: list[Difference], problems: list[ArtifactError], survey: Survey
    ) -> tuple[Artifact, bytes]:
        resolver, rank = self._resolver, own_rank()
        cache, isa = resolver.cache(), toolchain.target(must_run_here=resolver.runs_programs)
        for problem in problems:
            log.warning("%s It is being rebuilt.", problem)
        if call.facts["backend"] == "inductor" and call.signature.accelerator is None:
            find_compiler()  # before minutes are spent on tracing
        if (
            not changed
            and not resolver.is_part  # other parts have the same name
            and not self._progress.answers
            and (closest := misses.nearest_cached(cache, self._name, call, self._is_same_step))
        ):
            changed = closest[1]
        if changed:
            log.info("Recompiling `%s`, because these differ: %s", self._name, misses.listed(changed, 5, " | "))
        branch = self._progress.last and self._progress.last.main.branch
        with ProgressLog(
            f"Rank {rank} compiles `{self._name}`" + (f" from its branch at {branch.line}" if branch else "")
        ) as progress:
            try:
                artifact = self._build(call, survey, isa, progress)
            except Exception as error:
                may_fall_back = self._may_fall_back(error)
                if isinstance(error, OverBudgetError) and self._assumed:  # it holds only for these very sizes
                    self._assumed, self._fault = (Guards(self._assumed[0].reads, {}, {}, {}, ()), {}), error
                if not self._assumed or not (may_fall_back or (error is self._fault and resolver.job())):
                    raise
                verdict = Verdict(str(error)) if isinstance(error, Refusal) else verdicts.describe_error(error)
                artifact = verdicts.as_artifact(self._name, self.call or call, verdict, *self._assumed)
                if not may_fall_back:
                    self.failure = artifact
                    raise
            cache.save(file_name(artifact.program), data := artifact.to_bytes())
        self._fault = None
        gc.collect(0)  # the trace is garbage in cycles, and holds the call's arguments
        if not artifact.program.verdict:
            log.info("Rank %d compiled `%s` in %.1f s.", rank, self._name, progress.elapsed)
            resolver.stats.compiled += not artifact.program.main.branch
        return artifact, data

    @process.without_collections()
    def _build(
        self, call: DescribedCall, survey: Survey, isa: toolchain.InstructionSet, progress: ProgressLog
    ) -> Artifact:
        progress.stage("tracing")
        draft = self.draft(call, own_rank())
        if (reason := draft.program.main.no_backward) and not self._resolver.fullgraph:
            raise Refusal(f"no backward pass could go through it: {reason}")
        if differing := self._resolver.symbolic(call, reported := survey(draft.program)).intersection(reported):
            progress.stage(f"tracing again, with {', '.join(sorted(differing)[:3])} as inputs")
            draft = self.draft(self.call or call, own_rank())
        for warning in draft.warnings:
            log.warning("%s", warning)
        progress.stage("lowering")
        with self._own_work(), ambient.without_modes():
            return draft.lower(isa, progress.stage)

    def _may_fall_back(self, error: Exception) -> bool:
        """Not from a fault of the set-up, such as a lost Store, nor from what a signal's handler has raised."""
        if isinstance(error, Refusal):
            error.at(definition_line(self._resolver.fn))
        if self._resolver.fullgraph:
            return False
        if isinstance(error, Refusal) or error is self._fault:
            return True
        return not isinstance(error, Error | dist.DistError | OSError) and not user_line_of(error)

    @staticmethod
    def _is_same_step(program: Program) -> bool:
        """Another script may have a step of this name."""
        return program.script == running_script()

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        """None of the user's code runs here, so a stray error is our own fault."""
        try:
            yield
        except (LookupError, NameError, StopIteration) as error:
            self._fault = Error(
                f"{definition_line(self._resolver.fn)}: onerank failed on `{self._name}` ({error!r}). "
                "Set ONERANK_COMPILE=off to run it uncompiled, and report this."
            )
            raise self._fault from error
