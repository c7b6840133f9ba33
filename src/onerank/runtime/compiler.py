"""Compiles one call on this rank: trace, survey the peers, lower and save."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from onerank import process
from onerank._torch import ambient, explaining_moved_names
from onerank.artifact import toolchain
from onerank.artifact.cache import file_name
from onerank.artifact.format import Artifact
from onerank.errors import ArtifactError, Error, Refusal
from onerank.program.differences import Difference
from onerank.program.program import Program
from onerank.report import Progress, log
from onerank.runtime import binding, misses
from onerank.runtime.claims import Survey
from onerank.signature.code import definition_line, running_script
from onerank.signature.fit import Call
from onerank.signature.topology import own_rank

if TYPE_CHECKING:
    from onerank.lower.build import Draft
    from onerank.runtime.resolver import Resolver

_MOST_TRIES = 3  # while other threads change what the step reads


class Compiler:
    def __init__(self, resolver: Resolver, progress: binding.Progress) -> None:
        self._resolver, self._progress, self._name = resolver, progress, resolver.name
        self.call: Call | None = None  # as it was when it was compiled

    @process.without_collections()
    def draft(self, call: Call, rank: int) -> Draft:
        """Trace the call as `rank`."""
        with explaining_moved_names(), ambient.without_modes():
            from onerank.capture.session import Request
            from onerank.capture.trace import trace
            from onerank.lower.build import Draft
            from onerank.lower.manifest import StateMoved
        resolver, progress = self._resolver, self._progress
        symbolic = resolver.symbolic(call)
        for _ in range(_MOST_TRIES):
            traced = trace(Request(resolver.fn, call.arguments, symbolic, rank, progress.answers))
            if traced.trail != progress.trail and progress.last:  # with other symbols, PyTorch may choose other ops
                symbolic, moved = set(progress.last.guards.varying), "the ops before a branch on data"
                continue
            try:
                with self._own_work():
                    self.call = call
                    return Draft(self._name, call, traced)
            except StateMoved as error:
                call, moved = resolver.describe(call.arguments, progress), f"`{error}`"
        raise Refusal(f"{moved} changed each time that `{self._name}` was traced. Keep that still during the call.")

    def compile(
        self, call: Call, changed: list[Difference], problems: list[ArtifactError], survey: Survey
    ) -> tuple[Artifact, bytes]:
        from onerank.lower.native import find_compiler

        resolver, rank = self._resolver, own_rank()
        cache, isa = resolver.cache(), toolchain.target(must_run_here=resolver.runs_programs)
        for problem in problems:
            log.warning("%s It is being rebuilt.", problem)
        if call.facts["backend"] == "inductor" and call.signature.accelerator is None:
            find_compiler()  # before minutes are spent on tracing
        if (
            not changed
            and not self._progress.answers
            and (closest := misses.nearest_cached(cache, self._name, call, self._is_same_step))
        ):
            changed = closest[1]
        if changed:
            log.info("Recompiling `%s`, because these differ: %s", self._name, misses.listed(changed, 5, " | "))
        branch = self._progress.last and self._progress.last.main.branch
        with Progress(
            f"Rank {rank} compiles `{self._name}`" + (f" from its branch at {branch.line}" if branch else "")
        ) as progress:
            progress.stage("tracing")
            draft = self.draft(call, rank)
            if differing := resolver.symbolic(call, reported := survey(draft.program)).intersection(reported):
                progress.stage(f"tracing again, with {', '.join(sorted(differing)[:3])} as inputs")
                draft = self.draft(self.call or call, rank)
            for warning in draft.warnings:
                log.warning("%s", warning)
            progress.stage("lowering")
            with self._own_work(), ambient.without_modes(), process.without_collections():
                artifact = draft.lower(isa, progress.stage)
            cache.save(file_name(artifact.program), data := artifact.to_bytes())
        log.info("Rank %d compiled `%s` in %.1f s.", rank, self._name, progress.elapsed)
        resolver.stats.compiled += not artifact.program.main.branch
        return artifact, data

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
            raise Error(
                f"{definition_line(self._resolver.fn)}: onerank failed on `{self._name}` ({error!r}). "
                "Set ONERANK_COMPILE=off to run it uncompiled, and report this."
            ) from error
