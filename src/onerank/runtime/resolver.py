"""Finds the program for a call: in memory, in the cache, from a peer, or by compiling it."""

from __future__ import annotations

import dataclasses
import functools
import inspect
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
from onerank.errors import ArtifactError, Refusal
from onerank.program.differences import Difference
from onerank.program.program import Program, digest
from onerank.report import Progress, log
from onerank.runtime import misses
from onerank.runtime.binding import Binding, Function
from onerank.runtime.handshake import channels_of, shake_hands
from onerank.runtime.job import Job, explaining_lost_store
from onerank.runtime.loader import load
from onerank.runtime.rendezvous import Rendezvous
from onerank.signature.arguments import Arguments
from onerank.signature.call import Signature
from onerank.signature.code import definition_line, user_line
from onerank.signature.fit import Call, Fit
from onerank.signature.topology import own_rank

if TYPE_CHECKING:
    from onerank.lower.build import Draft
    from onerank.runtime.claims import Survey


@dataclasses.dataclass
class Stats:
    """Counts of programs in this process."""

    compiled: int = 0
    loaded: int = 0  # from a peer or the cache


@dataclasses.dataclass(frozen=True)
class Resolution:
    binding: Binding
    fit: Fit
    is_repeat: bool  # this process already had the binding


@dataclasses.dataclass
class _Loaded:
    program: Program
    function: Function
    device: torch.device | None
    bindings: dict[Any, Binding] = dataclasses.field(default_factory=dict)  # by the groups that they use


class Resolver:
    runs_programs = True  # `onerank precompile` has a subclass that only compiles them

    def __init__(self, fn: Callable[..., Any], backend: str, folder: Path | None) -> None:
        self._fn, self._backend, self._folder = fn, backend, folder
        body = inspect.unwrap(getattr(fn, "func", fn))
        self._name = getattr(body, "__name__", type(body).__name__)
        line = getattr(getattr(body, "__code__", None), "co_firstlineno", 0)
        self.label = f"{getattr(body, '__qualname__', self._name)}:{line}"
        self.stats = Stats()
        self._loaded: list[_Loaded] = []
        self._dynamic: dict[str, frozenset[int]] = {}  # a mark on one batch holds for the later ones
        self._changing: set[str] = set()  # numbers that have been seen to differ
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

    def draft(self, call: Call, rank: int) -> Draft:
        """Trace the call as `rank`."""
        with explaining_moved_names():
            from onerank.capture.trace import Request, trace
            from onerank.lower.build import Draft
        return Draft(
            self._name, call, trace(Request(self._fn, call.arguments, call.signature.dynamic, self._changing, rank))
        )

    def resolve(self, arguments: Arguments) -> Resolution:
        job, rendezvous = Job.current(), None
        try:
            with explaining_lost_store():
                call = self.describe(arguments)
                known = self._in_memory(call)
                if known and (binding := known[0].bindings.get(_groups_of(known[1]))):
                    return Resolution(binding, known[1], is_repeat=True)
                rendezvous = Rendezvous(job, self.label, call.key) if job else None
                loaded, fit = known or self._load(*self._obtain(call, rendezvous))
                channels = channels_of(loaded.program, fit) if rendezvous else []
                if rendezvous:
                    shake_hands(rendezvous, channels)
        except BaseException as error:
            if job:
                (rendezvous or Rendezvous(job, self.label, "")).announce(error)
            raise
        binding = loaded.bindings[_groups_of(fit)] = Binding(loaded.program, loaded.function, fit, channels)
        return Resolution(binding, fit, is_repeat=False)

    def _in_memory(self, call: Call) -> tuple[_Loaded, Fit] | None:
        changed = set()
        for loaded in reversed(self._loaded):
            if loaded.program.key == call.key:
                if (fit := call.fit(loaded.program)) and loaded.device == fit.signature.accelerator:
                    return loaded, fit
                changed.update(fit.changed_numbers)
        self._changing |= changed
        return None

    def _obtain(self, call: Call, rendezvous: Rendezvous | None) -> tuple[Artifact, Fit]:
        cache, may_compile, compiled = self.cache(), settings.may_compile(), self.stats.compiled
        changed = misses.nearest([each.program for each in reversed(self._loaded)], call)
        self._recompiles.count(self._name, changed)
        problems: list[ArtifactError] = []
        build = functools.partial(self._compile, call, changed, problems)
        if found := self._from_cache(call, cache, problems):
            artifact, fit = found
        elif not may_compile:
            raise misses.forbidden(cache, self._name, call, problems)
        else:
            from onerank.runtime.claims import Claims  # a warm start has no use for it

            fits = functools.partial(self._may_use, call)
            claims = rendezvous and Claims(rendezvous, call.key, definition_line(self._fn), call, cache, fits, build)
            artifact = claims.obtain() if claims else build(lambda _: ())[0]
            fit = call.fit(artifact.program)
        self.stats.loaded += self.stats.compiled == compiled
        return artifact, fit

    def _may_use(self, call: Call, program: Program) -> bool:
        """For a peer's program. Numbers that it pinned otherwise will be inputs of the next."""
        self._changing.update((fit := call.fit(program)).changed_numbers)
        return bool(fit) and not toolchain.mismatches(program.toolchain)

    def _from_cache(self, call: Call, cache: Cache, problems: list[ArtifactError]) -> tuple[Artifact, Fit] | None:
        programs = cache.programs(cache.paths(self._name, call.key), problems)
        for path, program in sorted(programs.items(), key=lambda pair: len(pair[1].guards.pins)):  # most general first
            if program.key != call.key or toolchain.mismatches(program.toolchain, must_run_here=self.runs_programs):
                continue
            if fit := call.fit(program):
                try:
                    with reading(path) as reader:
                        artifact = reader.artifact()
                except ArtifactError as problem:
                    problems.append(problem)
                    continue
                cache.note_use(path)
                return artifact, fit
            if not self.runs_programs:  # the other programs are those of other ranks
                self._changing.update(fit.changed_numbers)
        return None

    def _compile(
        self, call: Call, changed: list[Difference], problems: list[ArtifactError], survey: Survey
    ) -> tuple[Artifact, bytes]:
        from onerank.lower.native import find_compiler

        cache, isa = self.cache(), toolchain.target(must_run_here=self.runs_programs)
        for problem in problems:
            log.warning("%s It is being rebuilt.", problem)
        if self._backend == "inductor" and call.signature.device is None:
            find_compiler()  # before minutes are spent on tracing
        if not changed and (closest := misses.nearest_cached(cache, self._name, call)):
            changed = closest[1]
        if changed:
            log.info("Recompiling `%s`, because these differ: %s", self._name, misses.listed(changed, 5, " | "))
        with Progress(f"Rank {own_rank()} compiles `{self._name}`") as progress:
            progress.stage("tracing")
            draft = self.draft(call, own_rank())
            if differing := survey(draft.program):
                progress.stage(f"tracing again, with {', '.join(sorted(differing)[:3])} as inputs")
                self._changing.update(differing)
                draft = self.draft(call, own_rank())
            progress.stage("lowering")
            artifact = draft.lower(isa, progress.stage)
            cache.save(file_name(artifact.program), data := artifact.to_bytes())
        log.info("Rank %d compiled `%s` in %.1f s.", own_rank(), self._name, progress.elapsed)
        self.stats.compiled += 1
        return artifact, data

    def _load(self, artifact: Artifact, fit: Fit) -> tuple[_Loaded, Fit]:
        if not fit:
            raise Refusal(
                f"What `{self._name}` reads changed while it was being compiled: "
                f"{misses.listed(fit.differences, 5, ' | ')}. Keep these still during the call."
            )
        device = fit.signature.accelerator
        self._changing.update(artifact.program.guards.varying)
        self._loaded.append(_Loaded(artifact.program, self._function(artifact, device), device))
        return self._loaded[-1], fit

    def _function(self, artifact: Artifact, device: torch.device | None) -> Function:
        return load(artifact, device)


def _groups_of(fit: Fit) -> Any:
    topology = fit.signature.topology
    return tuple(topology.groups.values()), tuple(topology.mesh_labels)
