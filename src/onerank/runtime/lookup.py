"""Gets the artifact for a call that no program in memory fits: from the cache, from a peer, or by compiling it."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from onerank import process, settings
from onerank.artifact import toolchain
from onerank.artifact.cache import file_name, reading
from onerank.artifact.format import Artifact
from onerank.errors import ArtifactError
from onerank.job.claims import Claims, found_in_cache
from onerank.job.in_parts import InParts
from onerank.job.rendezvous import Rendezvous
from onerank.program.differences import Difference
from onerank.program.program import REVISION, VERSION, Program, Verdict
from onerank.report import log
from onerank.runtime import misses
from onerank.runtime.binding import Progress
from onerank.runtime.verdicts import fit_of
from onerank.signature import legacy
from onerank.signature.code import definition_line
from onerank.signature.fit import DescribedCall

if TYPE_CHECKING:
    from onerank.runtime.resolver import Resolver


class Lookup:
    def __init__(self, resolver: Resolver, call: DescribedCall, progress: Progress) -> None:
        self._resolver, self._call, self._progress = resolver, call, progress
        self._name, self._cache = resolver.name, resolver.cache()
        self._programs: dict[str, dict[Path, Program]] = {}  # by key

    def load_or_compile(
        self, changed: list[Difference], rendezvous: Rendezvous | None
    ) -> tuple[Artifact, DescribedCall, bool]:
        """Also returns the description of the call that the artifact goes by, and whether this rank compiled it."""
        call, may_compile = self._call, settings.may_compile()
        problems: list[ArtifactError] = []
        if artifact := self._from_cache(call, problems, REVISION):
            if rendezvous:
                found_in_cache(rendezvous.job, file_name(artifact.program))
            return artifact, call, False
        if outdated := self._outdated():
            problem = f"The artifact for `{self._name}` was made by an earlier onerank, with faults that are now known."
            if not may_compile:
                legacy.refuse_known_faults(outdated[0].program)
                log.warning("%s Precompile it again.", problem)
                return *outdated, False
            problems.append(ArtifactError(problem))
        elif not may_compile:
            raise self._miss(problems)
        compiler = self._resolver.compiler(self._progress)
        build = functools.partial(compiler.compile, call, changed, problems)
        if rendezvous:
            line = definition_line(self._resolver.fn)
            claims = Claims(rendezvous, line, call, self._cache, self._may_use, build, lambda: compiler.failure)
            artifact = claims.obtain()
        else:
            artifact, _ = build(lambda _: ())
        return artifact, compiler.call or call, compiler.call is not None

    def _miss(self, problems: list[ArtifactError]) -> BaseException:
        """What becomes of the call, where nothing may be traced."""
        resolver, call, cache = self._resolver, self._call, self._cache
        # The state that a step in parts changes is not what `precompile` made up.
        for program in () if resolver.fullgraph else self._programs_for(call, []).values():
            if program.verdict and program.revision == REVISION and fit_of(call, program).changed_numbers:
                return InParts(program.verdict)
        if last := resolver.fallback.last:
            return last.anew()
        # Which parts a call has may depend on what is drawn, or on data.
        if resolver.is_part and not resolver.fullgraph:
            log.warning("No artifact fits this call of the part `%s`, so it runs uncompiled.", self._name)
            return InParts(Verdict("no artifact fits it"))
        return misses.forbidden(cache, self._name, call, problems)

    def _outdated(self) -> tuple[Artifact, DescribedCall] | None:
        """An artifact that fits, but is of an earlier revision of the compiler."""
        for revision in range(REVISION - 1, 0, -1):
            call = self._call
            if (version := min(revision, VERSION)) < VERSION:
                if not self._cache.paths_in_format(self._name, version):
                    continue
                call = self._resolver.describe(call.arguments, self._progress, version)
            if artifact := self._from_cache(call, [], revision):
                return artifact, call
        return None

    def _programs_for(self, call: DescribedCall, problems: list[ArtifactError]) -> dict[Path, Program]:
        """Revisions of one format share a key, whose manifests are read once."""
        if call.key not in self._programs:
            self._programs[call.key] = self._cache.programs(self._cache.paths(self._name, call.key), problems)
        return self._programs[call.key]

    def _suits(self, program: Program) -> bool:
        """Without `fullgraph`, a call that no backward pass could go through runs in parts."""
        if self._resolver.fullgraph:
            return program.verdict is None
        return not program.main.no_backward or program.revision < REVISION

    def _may_use(self, program: Program) -> bool:
        """For a peer's program. Numbers that it pinned otherwise will be inputs of the next."""
        self._resolver.expect_changes((fit := fit_of(self._call, program)).changed_numbers)
        return bool(fit) and self._suits(program) and not toolchain.mismatches(program.toolchain)

    @process.without_collections()
    def _from_cache(self, call: DescribedCall, problems: list[ArtifactError], revision: int) -> Artifact | None:
        cache, runs_programs = self._cache, self._resolver.runs_programs
        suitable = [pair for pair in self._programs_for(call, problems).items() if self._suits(pair[1])]
        # A verdict overrules the program that led up to it. Otherwise the most general comes first.
        for path, program in sorted(suitable, key=lambda pair: (not pair[1].verdict, len(pair[1].guards.pins))):
            is_alike = (program.key, program.revision) == (call.key, revision)
            if not is_alike or toolchain.mismatches(program.toolchain, must_run_here=runs_programs):
                continue
            if fit := fit_of(call, program):
                try:
                    with reading(path) as reader:
                        artifact = reader.artifact()
                except ArtifactError as problem:
                    problems.append(problem)
                    continue
                cache.note_use(path)
                return artifact
            if not runs_programs:  # the other programs are those of other ranks
                self._resolver.expect_changes(fit.changed_numbers)
        return None
