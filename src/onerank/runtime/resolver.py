"""Finds the program for a call: in memory, in the cache, from a peer, or by compiling it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from onerank import settings
from onerank._torch import explaining_moved_names
from onerank._torch.tensors import dynamic_dims
from onerank.artifact import toolchain
from onerank.artifact.cache import Cache, file_name, reading
from onerank.artifact.format import Artifact
from onerank.artifact.program import Difference, Program, digest
from onerank.errors import ArtifactError, Refusal
from onerank.report import Progress, log
from onerank.runtime import misses, rehearsal
from onerank.runtime.binding import Binding, Function
from onerank.runtime.handshake import channels_of, shake_hands
from onerank.runtime.job import Job, explaining_lost_store
from onerank.runtime.loader import load
from onerank.runtime.meeting import Meeting
from onerank.signature.arguments import Arguments
from onerank.signature.call import Signature
from onerank.signature.code import definition_line, user_line
from onerank.signature.fit import Fit, fit
from onerank.signature.topology import own_rank

if TYPE_CHECKING:
    from onerank.runtime.claims import Survey


@dataclasses.dataclass
class Stats:
    """Counts of programs in this process."""

    compiled: int = 0
    loaded: int = 0  # from a peer or the cache


@dataclasses.dataclass
class _Loaded:
    program: Program
    function: Function
    device: torch.device | None
    bindings: dict[Any, Binding] = dataclasses.field(default_factory=dict)  # by the groups that they use


@dataclasses.dataclass
class Call:
    arguments: Arguments
    signature: Signature
    facts: dict[str, str]
    key: str


class Resolver:
    def __init__(self, fn: Callable[..., Any], name: str, label: str, backend: str, folder: Path | None) -> None:
        self._fn, self._name, self._label, self._backend, self._folder = fn, name, label, backend, folder
        self.stats = Stats()
        self._loaded: list[_Loaded] = []
        self._dynamic: dict[str, frozenset[int]] = {}  # a mark on one batch holds for the later ones
        self._loose: set[str] = set()  # numbers that have been seen to differ
        self._recompiles = misses.Recompiles()

    def cache(self) -> Cache:
        return Cache(self._folder or settings.cache_dir())

    def describe(self, arguments: Arguments) -> Call:
        dynamic = {}
        for path, leaf in arguments.leaves.items():
            if not isinstance(leaf, torch.Tensor):
                continue
            if not leaf.is_leaf and torch.is_grad_enabled():
                raise Refusal(
                    f"{user_line(quote=True)}: the argument `{path}` has a grad_fn, and no gradient can leave a "
                    "compiled step. Detach it, or compute it inside the step."
                )
            self._dynamic[path] = self._dynamic.get(path, frozenset()) | dynamic_dims(leaf)
            dynamic[path] = frozenset(dim for dim in self._dynamic[path] if dim < leaf.ndim)
        signature = Signature(dynamic)
        signature.walk(self._fn, arguments)
        # Keys are spelled as in format version 1, so that its artifacts are still found.
        facts = {"backend": self._backend, "format version": "1", **toolchain.software(), **signature.facts}
        return Call(arguments, signature, facts, digest(facts))

    def draft(self, call: Call, rank: int) -> Any:
        """Trace the call as `rank`, and return a `lower.build.Draft`."""
        with explaining_moved_names():
            from onerank.capture.trace import Request, trace
            from onerank.lower.build import Draft
        with rehearsal.in_step():
            traced = trace(Request(self._fn, call.arguments, call.signature.dynamic, self._loose, rank))
        return Draft(self._name, call.key, call.facts, call.signature, traced)

    def resolve(self, arguments: Arguments) -> tuple[Binding, Fit, bool]:
        """Also says whether this process already had the binding."""
        job, meeting = Job.current(), None
        try:
            with explaining_lost_store():
                call = self.describe(arguments)
                loaded, found = self._in_memory(call)
                if loaded and found and (binding := loaded.bindings.get(_groups_of(found))):
                    return binding, found, True
                meeting = Meeting(job, self._label, call.key) if job else None
                if loaded is None or found is None:
                    loaded, found = self._load(self._obtain(call, meeting), call)
                channels = channels_of(loaded.program, found) if meeting else []
                if meeting:
                    shake_hands(meeting, channels)
        except BaseException as error:
            if job:
                (meeting or Meeting(job, self._label, "")).announce(error)
            raise
        binding = loaded.bindings[_groups_of(found)] = Binding(loaded.program, loaded.function, found, channels)
        return binding, found, False

    def _in_memory(self, call: Call) -> tuple[_Loaded, Fit] | tuple[None, None]:
        loose = set()
        for loaded in reversed(self._loaded):
            if loaded.program.key == call.key:
                if (found := fit(loaded.program, call.signature)) and loaded.device == found.signature.accelerator:
                    return loaded, found
                loose.update(found.loose)
        self._loose |= loose
        return None, None

    def _obtain(self, call: Call, meeting: Meeting | None) -> Artifact:
        cache, may_compile = self.cache(), settings.may_compile()
        changed = misses.nearest([each.program for each in reversed(self._loaded)], call.facts, call.signature)
        self._recompiles.count(self._name, changed)
        problems: list[ArtifactError] = []
        compiled = self.stats.compiled

        def fits(program: Program) -> bool:
            found = fit(program, call.signature)
            self._loose.update(found.loose)
            return bool(found) and not toolchain.mismatches(program.toolchain)

        def compile_it(survey: Survey = lambda _: ()) -> tuple[Artifact, bytes]:
            for problem in problems:
                log.warning("%s It is being rebuilt.", problem)
            return self._compile(call, cache, survey, changed)

        if not (artifact := self._from_cache(call, cache, problems)):
            if not may_compile:
                raise misses.forbidden(cache, self._name, call.facts, call.signature, problems)
            if meeting:
                from onerank.runtime.claims import Claims  # a warm start has no use for it

                artifact = Claims(
                    meeting, call.key, definition_line(self._fn), call.signature, cache, fits, compile_it
                ).obtain()
            else:
                artifact, _ = compile_it()
        self.stats.loaded += self.stats.compiled == compiled
        return artifact

    def _from_cache(self, call: Call, cache: Cache, problems: list[ArtifactError]) -> Artifact | None:
        programs = cache.programs(cache.paths(self._name, call.key), problems)
        for path, program in sorted(programs.items(), key=lambda pair: len(pair[1].pins)):  # the most general first
            if program.key != call.key or toolchain.mismatches(program.toolchain, must_run_here=not rehearsal.listener):
                continue
            if found := fit(program, call.signature):
                try:
                    with reading(path) as reader:
                        artifact = reader.artifact()
                except ArtifactError as problem:
                    problems.append(problem)
                    continue
                cache.note_use(path)
                return artifact
            if rehearsal.listener:  # the other programs are those of other ranks
                self._loose.update(found.loose)
        return None

    def _compile(self, call: Call, cache: Cache, survey: Survey, changed: list[Difference]) -> tuple[Artifact, bytes]:
        from onerank.lower.native import find_compiler

        isa = toolchain.target(must_run_here=not rehearsal.listener)
        if self._backend == "inductor" and call.signature.device is None:
            find_compiler()  # before minutes are spent on tracing
        if not changed and (closest := misses.nearest_cached(cache, self._name, call.facts, call.signature)):
            changed = closest[1]
        if changed:
            log.info("Recompiling `%s`, because these differ: %s", self._name, misses.listed(changed, 5, " | "))
        with Progress(f"Rank {own_rank()} compiles `{self._name}`") as progress:
            progress.stage("tracing")
            draft = self.draft(call, own_rank())
            if differing := survey(draft.program):
                progress.stage(f"tracing again, with {', '.join(sorted(differing)[:3])} as inputs")
                self._loose.update(differing)
                draft = self.draft(call, own_rank())
            progress.stage("lowering")
            artifact = draft.lower(isa, progress.stage)
            cache.save(file_name(artifact.program), data := artifact.to_bytes())
        log.info("Rank %d compiled `%s` in %.1f s.", own_rank(), self._name, progress.elapsed)
        self.stats.compiled += 1
        if rehearsal.listener:
            rehearsal.listener.compiled(cache.folder, artifact.program)
        return artifact, data

    def _load(self, artifact: Artifact, call: Call) -> tuple[_Loaded, Fit]:
        program, found = artifact.program, fit(artifact.program, call.signature)
        if not found:
            raise Refusal(
                f"What `{self._name}` reads changed while it was being compiled: "
                f"{misses.listed(found.differences, 5, ' | ')}. Keep these still during the call."
            )
        device = found.signature.accelerator
        function = rehearsal.stand_in_for(program, device) if rehearsal.listener else load(artifact, device)
        self._loose.update(program.varying)
        self._loaded.append(_Loaded(program, function, device))
        return self._loaded[-1], found


def _groups_of(found: Fit) -> Any:
    topology = found.signature.topology
    return tuple(topology.groups.values()), tuple(topology.mesh_labels)
