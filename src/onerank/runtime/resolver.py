"""Finds the program for a call: in memory, in the cache, from a peer, or by compiling it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import re
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from onerank import process, settings
from onerank._torch import ambient
from onerank._torch.tensors import dynamic_dims
from onerank.artifact import toolchain
from onerank.artifact.cache import Cache, file_name, reading
from onerank.artifact.format import Artifact
from onerank.errors import ArtifactError, Error, Refusal
from onerank.program.differences import size_path
from onerank.program.program import REVISION, VERSION, Program, digest
from onerank.report import log
from onerank.runtime import misses
from onerank.runtime.binding import Binding, Code, Progress
from onerank.runtime.channels import channels_of
from onerank.runtime.claims import Claims, found_in_cache
from onerank.runtime.handshake import shake_hands
from onerank.runtime.job import Job
from onerank.runtime.loader import load
from onerank.runtime.rendezvous import Rendezvous
from onerank.runtime.store import explaining_lost_store
from onerank.signature.arguments import Arguments
from onerank.signature.call import Signature
from onerank.signature.code import definition_line, user_line
from onerank.signature.fit import Call, Fit

if TYPE_CHECKING:
    from onerank.runtime.compiler import Compiler

BRANCHES = "branches on data"  # the fact that tells a step's later stretches apart
_MOST_PATHS = 64
_MOST_BRANCHES = 256  # in one call
_MOST_TRIES = 3  # while other threads change what the step reads


@dataclasses.dataclass
class Stats:
    """Counts of programs in this process. The stretches of one way through a step's branches count as one."""

    compiled: int = 0
    loaded: int = 0  # from a peer or the cache


@dataclasses.dataclass(frozen=True)
class Resolution:
    binding: Binding
    fit: Fit
    is_repeat: bool  # this process already had the binding


@dataclasses.dataclass(eq=False)
class _Loaded:
    program: Program
    code: Code
    device: torch.device | None
    bindings: dict[Any, Binding] = dataclasses.field(default_factory=dict)  # by the groups that they use


@dataclasses.dataclass(eq=False)
class _Memory:
    """Equal blocks that are compiled one by one share this."""

    loaded: list[_Loaded] = dataclasses.field(default_factory=list)
    changing: set[str] = dataclasses.field(default_factory=set)  # numbers that have been seen to differ


_shared: weakref.WeakValueDictionary[Any, _Memory] = weakref.WeakValueDictionary()


class Resolver:
    runs_programs = True  # `onerank precompile` has a subclass that only compiles them

    def __init__(
        self, fn: Callable[..., Any], backend: str, folder: Path | None, dynamic: bool | None, is_forward: bool
    ) -> None:
        self.fn, self._backend, self._folder, self.dynamic = fn, backend, folder, dynamic
        body = inspect.unwrap(getattr(fn, "func", fn))
        self.name = getattr(body, "__name__", type(body).__name__)
        line = getattr(getattr(body, "__code__", None), "co_firstlineno", 0)
        self.label = f"{getattr(body, '__qualname__', self.name)}:{line}"
        self.stats, self.is_forward = Stats(), is_forward
        self._sharers = (type(self), getattr(body, "__code__", body), backend, dynamic) if is_forward else None
        self._memory = _Memory()
        self._used: list[_Loaded] = []  # by this step itself
        self._marked: dict[str, frozenset[int]] = {}  # a mark on one batch holds for the later ones
        self._recompiles = misses.Recompiles()

    def cache(self) -> Cache:
        return Cache(self._folder or settings.cache_dir())

    def job(self) -> Job | None:
        return Job.current()

    @process.without_collections()
    def describe(self, arguments: Arguments, progress: Progress | None = None, version: int = VERSION) -> Call:
        marked = self._note_marks(arguments) if version == 1 else {}
        signature = Signature(marked, version)
        signature.walk(self.fn, arguments)
        # A dispatch mode must see every op, which it cannot within a fused kernel.
        backend = "eager" if ambient.has_dispatch_mode() else self._backend
        facts = {
            "backend": backend,
            "format version": str(version),
            **toolchain.software(),
            **signature.facts,
        }
        if progress and progress.answers:
            facts[BRANCHES] = f"{progress.answers} after {progress.trail}"
        return Call(arguments, signature, facts, digest(facts))

    def _note_marks(self, arguments: Arguments) -> dict[str, frozenset[int]]:
        found = {}
        for path, leaf in arguments.flattened(lambda value, _: len(value) > 1000).leaves.items():
            if isinstance(leaf, torch.Tensor):
                self._marked[path] = self._marked.get(path, frozenset()) | dynamic_dims(leaf)
                found[path] = frozenset(dim for dim in self._marked[path] if dim < leaf.ndim)
        return found

    def symbolic(self, call: Call, differing: Any = ()) -> set[str]:
        """The numbers that a new program takes as inputs."""
        self._memory.changing.update(differing)
        marked = {size_path(path, dim) for path, dims in self._note_marks(call.arguments).items() for dim in dims}
        if self.dynamic:
            leaves = call.arguments.flattened().leaves.items()
            tensors = [(path, each) for path, each in leaves if isinstance(each, torch.Tensor)]
            marked |= {
                size_path(path, dim, measure)
                for path, each in tensors
                for dim in range(each.ndim)
                for measure in ("size", "stride")
            }
        is_size = re.compile(r"\.(size|stride)\(\d+\)$").search
        return marked | {path for path in self._memory.changing if self.dynamic is not False or not is_size(path)}

    def compiler(self, progress: Progress) -> Compiler:
        from onerank.runtime.compiler import Compiler  # imports the tracer, which takes seconds

        return Compiler(self, progress)

    def resolve(self, arguments: Arguments, progress: Progress) -> Resolution:
        job = self.job()
        rendezvous = Rendezvous(job, self.label, progress.answers) if job else None
        if self._sharers:
            self._memory = _shared.setdefault(
                (self._sharers, self.cache().folder), self._memory if not self._used else _Memory()
            )
        try:
            with process.one_at_a_time(), explaining_lost_store():
                loaded, fit = self._find(arguments, progress, rendezvous)
                self._used += [loaded] * (loaded not in self._used)
                if binding := loaded.bindings.get(_groups_of(fit)):
                    return Resolution(binding, fit, is_repeat=True)
                channels = channels_of(loaded.program, fit, job) if job else []
                if rendezvous:
                    self._agree(rendezvous, loaded.program, channels)
                binding = loaded.bindings[_groups_of(fit)] = Binding(loaded.program, loaded.code, fit, channels, job)
                return Resolution(binding, fit, is_repeat=False)
        except BaseException as error:
            if isinstance(error, Refusal):
                error.at(user_line(quote=True) or definition_line(self.fn))
            if rendezvous:
                rendezvous.announce(error)
            raise

    def _agree(self, rendezvous: Rendezvous, program: Program, channels: list[Any]) -> None:
        if channels:
            return shake_hands(rendezvous, channels, needs_everyone=bool(program.flattened))
        if (
            len(program.ranks) < program.world_size
            and program.guards.conditions
            and not program.main.branch
            and not program.groups
        ):
            rendezvous.keys.post(
                "without collectives", rendezvous.job.rank
            )  # in case the other side of its branch has some
        rendezvous.leave()

    def _find(self, arguments: Arguments, progress: Progress, rendezvous: Rendezvous | None) -> tuple[_Loaded, Fit]:
        for _ in range(_MOST_TRIES):
            call = self.describe(arguments, progress)
            if known := self._in_memory(call, progress):
                return known
            artifact, call, was_compiled = self._obtain(call, progress, rendezvous)
            program = artifact.program
            self.stats.loaded += not was_compiled and not program.main.branch
            if (fit := call.fit(program)) and program.key == call.key:
                self._memory.changing.update(program.guards.varying)
                with rendezvous.job.beating() if rendezvous else contextlib.nullcontext(), ambient.without_modes():
                    loaded = _Loaded(
                        program, self._code(artifact, fit.signature.accelerator), fit.signature.accelerator
                    )
                self._memory.loaded.append(loaded)
                return loaded, fit
        raise Refusal(
            f"what `{self.name}` reads changed while it was being compiled: "
            f"{misses.listed(fit.differences, 5, ' | ')}. Keep these still during the call."
        )

    def _in_memory(self, call: Call, progress: Progress) -> tuple[_Loaded, Fit] | None:
        changed, by_version = set(), {VERSION: call}
        for loaded in reversed(self._memory.loaded):
            if (version := loaded.program.version) not in by_version:
                by_version[version] = self.describe(call.arguments, progress, version)
            described = by_version[version]
            if loaded.program.key == described.key:
                if (fit := described.fit(loaded.program)) and loaded.device == fit.signature.accelerator:
                    return loaded, fit
                changed.update(fit.changed_numbers)
        self._memory.changing |= changed
        return None

    def _obtain(self, call: Call, progress: Progress, rendezvous: Rendezvous | None) -> tuple[Artifact, Call, bool]:
        """Also returns the description of the call that the artifact goes by, and whether this rank compiled it."""
        cache, may_compile = self.cache(), settings.may_compile()
        alike = [
            each.program
            for each in reversed(self._used)
            if each.program.facts.get(BRANCHES) == call.facts.get(BRANCHES)
        ]
        changed = misses.nearest(alike, call)
        self._recompiles.count(self.name, changed)
        self._check_paths(progress)
        problems: list[ArtifactError] = []
        if artifact := self._from_cache(call, cache, problems, REVISION):
            if rendezvous:
                found_in_cache(rendezvous.job, file_name(artifact.program))
            return artifact, call, False
        outdated = self._outdated(call, cache, progress)
        if not may_compile:
            if outdated is None:
                raise misses.forbidden(cache, self.name, call, problems)
            log.warning(
                "The artifact for `%s` was made by an earlier onerank, with faults that are now known. Precompile it "
                "again.",
                self.name,
            )
            return *outdated, False
        if outdated:
            problems.append(
                ArtifactError(
                    f"The artifact for `{self.name}` was made by an earlier onerank, with faults that are now known."
                )
            )
        compiler = self.compiler(progress)
        build = functools.partial(compiler.compile, call, changed, problems)
        if rendezvous:
            fits = functools.partial(self._may_use, call)
            artifact = Claims(rendezvous, definition_line(self.fn), call, cache, fits, build).obtain()
        else:
            artifact, _ = build(lambda _: ())
        return artifact, compiler.call or call, compiler.call is not None

    def _check_paths(self, progress: Progress) -> None:
        if progress.last and progress.last.main.branch:
            paths = {each.program.facts.get(BRANCHES) for each in self._used if not each.program.main.branch}
            most = max(_MOST_PATHS, settings.recompile_limit())
            if len(paths) >= most or len(progress.answers) > max(_MOST_BRANCHES, most):
                raise Error(
                    f"{progress.last.main.branch.line}: the branches on data in `{self.name}` have led to {len(paths)} "
                    "paths, and this call to "
                    f"{len(progress.answers)} branches. Choose with `torch.where`, decide outside the step, or raise "
                    "ONERANK_RECOMPILE_LIMIT."
                )

    def _outdated(self, call: Call, cache: Cache, progress: Progress) -> tuple[Artifact, Call] | None:
        """An artifact that fits, but is of an earlier revision of the compiler."""
        for revision in range(REVISION - 1, 0, -1):
            if (version := min(revision, VERSION)) < VERSION and not cache.paths_in_format(self.name, version):
                continue
            described = call if version == VERSION else self.describe(call.arguments, progress, version)
            if artifact := self._from_cache(described, cache, [], revision):
                return artifact, described
        return None

    def _may_use(self, call: Call, program: Program) -> bool:
        """For a peer's program. Numbers that it pinned otherwise will be inputs of the next."""
        self._memory.changing.update((fit := call.fit(program)).changed_numbers)
        return bool(fit) and program.key == call.key and not toolchain.mismatches(program.toolchain)

    @process.without_collections()
    def _from_cache(self, call: Call, cache: Cache, problems: list[ArtifactError], revision: int) -> Artifact | None:
        programs = cache.programs(cache.paths(self.name, call.key), problems)
        for path, program in sorted(programs.items(), key=lambda pair: len(pair[1].guards.pins)):  # most general first
            if (program.key, program.revision) != (call.key, revision) or toolchain.mismatches(
                program.toolchain, must_run_here=self.runs_programs
            ):
                continue
            if fit := call.fit(program):
                try:
                    with reading(path) as reader:
                        artifact = reader.artifact()
                except ArtifactError as problem:
                    problems.append(problem)
                    continue
                cache.note_use(path)
                return artifact
            if not self.runs_programs:  # the other programs are those of other ranks
                self._memory.changing.update(fit.changed_numbers)
        return None

    def _code(self, artifact: Artifact, device: torch.device | None) -> Code:
        return load(artifact, device)


def _groups_of(fit: Fit) -> Any:
    topology = fit.signature.topology
    return tuple(topology.groups.values()), tuple(topology.mesh_labels)
