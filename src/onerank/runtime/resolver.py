"""Describes a call, and binds the program for it. One that is not in memory comes from a `Lookup`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from onerank import process, settings
from onerank._torch import ambient, calls, endings
from onerank._torch.tensors import dynamic_dims
from onerank.artifact import toolchain
from onerank.artifact.cache import Cache, file_name
from onerank.artifact.format import Artifact
from onerank.errors import Error, Refusal
from onerank.job.channels import Channel, channels_of
from onerank.job.connection import LostStore
from onerank.job.handshake import shake_hands
from onerank.job.in_parts import InParts
from onerank.job.job import Job
from onerank.job.rendezvous import Rendezvous
from onerank.job.watchdog import Watchdog
from onerank.program.differences import size_path
from onerank.program.program import (
    BRANCHES,
    BUDGET,
    CUDA_GRAPHS,
    DERIVATIVES,
    VERSION,
    Program,
    Verdict,
    digest,
)
from onerank.program.sources import Environment
from onerank.report import log
from onerank.runtime import misses, recompiles, verdicts
from onerank.runtime.binding import Binding, Code, Progress
from onerank.runtime.fallback import Fallback
from onerank.runtime.loaded import KnownPrograms, Loaded
from onerank.runtime.loader import load
from onerank.runtime.lookup import Lookup
from onerank.runtime.options import Options
from onerank.runtime.verdicts import fit_of
from onerank.signature import legacy
from onerank.signature.arguments import Arguments
from onerank.signature.call import Signature
from onerank.signature.code import definition_line, user_line, user_line_of
from onerank.signature.fit import DescribedCall, Fit
from onerank.signature.tensors import FirstState

if TYPE_CHECKING:
    from onerank.runtime.compiler import Compiler

_MOST_TRIES = 3  # while other threads change what the step reads


@dataclasses.dataclass
class Stats:
    """Counts of programs in this process. The segments of one way through a step's branches count as one."""

    compiled: int = 0
    loaded: int = 0  # from a peer or the cache
    in_parts: int = 0  # calls that ran so


@dataclasses.dataclass(frozen=True)
class Resolution:
    binding: Binding
    fit: Fit
    is_repeat: bool  # this process already had the binding


_shared: weakref.WeakValueDictionary[Any, KnownPrograms] = weakref.WeakValueDictionary()
_all: weakref.WeakSet[Resolver] = weakref.WeakSet()


class Resolver:
    runs_programs = True  # `onerank precompile` has a subclass that only compiles them

    def __init__(self, fn: Callable[..., Any], options: Options, is_forward: bool, outer: Resolver | None) -> None:
        """`outer` is that of the step whose parts this one is among."""
        self.fn, self._backend, self._folder, self.dynamic = fn, options.backend, options.folder, options.dynamic
        self._options = options
        self.fullgraph, self.is_part = options.fullgraph, outer is not None
        self._budget = None if outer else options.memory_budget
        body = inspect.unwrap(getattr(fn, "func", fn))
        self.name = getattr(body, "__qualname__" if outer else "__name__", type(body).__name__)
        line = getattr(getattr(body, "__code__", None), "co_firstlineno", 0)
        self.label = f"{getattr(body, '__qualname__', self.name)}:{line}"
        self.stats: Stats = outer.stats if outer else Stats()
        self.is_forward = is_forward
        sharers = type(self), getattr(body, "__code__", body), self._backend, self.dynamic, self.fullgraph
        self._sharers = (*sharers, options.has_cuda_graphs) if is_forward else None
        self._memory = KnownPrograms()
        self._used: list[Loaded] = []  # by this step itself
        self._marked: dict[str, frozenset[int]] = {}  # a mark on one batch holds for the later ones
        self._recompiles = recompiles.Recompiles()
        self.fallback = Fallback(self.name, self.label)
        self.on_release: Callable[[], None] = lambda: None  # drops whatever else holds its bindings
        self._job: Job | None = None  # of its last call
        _all.add(self)
        if job := self.job():  # now, since this rank may come to wait for a peer's compile before its own first call
            Watchdog.of(job)

    def cache(self) -> Cache:
        return Cache(self._folder or settings.cache_dir())

    def job(self) -> Job | None:
        return Job.current()

    @functools.cached_property
    def for_derivatives(self) -> Resolver:
        """Within a backward pass it is too late to run in parts."""
        other = type(self)(self.fn, dataclasses.replace(self._options, fullgraph=True), self.is_forward, self)
        other.label += " derivatives"
        other._budget = self._budget  # it must find the forward pass's key again
        return other

    def begin_call(self) -> None:
        if (job := self.job()) is not self._job:
            self._job = job
            self.fallback.join(None if self.fullgraph else job)
            if job:
                Watchdog.of(job)
        if job:
            job.calls[self.label] += 1

    def release(self, group: dist.ProcessGroup) -> None:
        """Its programs stay, to be bound again."""
        self.on_release()
        for each in (*self._memory.loaded, *self._used):
            each.release(group)

    def warn(self, verdict: Verdict) -> None:
        """Once for each line. A part's causes come to light when the call around it no longer hides them."""
        if (line := verdict.cause.partition(": ")[0]) not in self._memory.warned and not self.is_part:
            self._memory.warned.add(line)
            verdicts.warn(self.name, verdict)
            if self._budget:
                log.warning("The `memory_budget` of `%s` does not hold for a call that runs in parts.", self.name)

    def forget(self, program: Program) -> None:
        """Drop a verdict whose error has proved to be the step's own."""
        for kept in (self._memory.loaded, self._used):
            kept[:] = [each for each in kept if each.program is not program]
        with contextlib.suppress(OSError):
            (self.cache().folder / file_name(program)).unlink()

    @process.without_collections()
    def describe(self, arguments: Arguments, progress: Progress | None = None, version: int = VERSION) -> DescribedCall:
        signature = Signature() if version == VERSION else legacy.signature_for(version, self._note_marks(arguments))
        signature.walk(self.fn, arguments)
        # A dispatch mode must see every op, which it cannot within a fused kernel.
        backend = "eager" if ambient.has_dispatch_mode() else self._backend
        facts = {
            "backend": backend,
            "format version": str(version),
            **toolchain.software(),
            **signature.facts,
        }
        if (
            self._options.has_cuda_graphs
            and getattr(signature.accelerator, "type", None) == "cuda"
            and version == VERSION
        ):
            facts[CUDA_GRAPHS] = "True"
        if self._budget and not (progress and progress.derivatives):
            facts[BUDGET] = str(self._budget)
        if progress and progress.answers:
            facts[BRANCHES] = f"{progress.answers} after {progress.ops_hash}"
        if progress and progress.derivatives:
            facts[DERIVATIVES] = str(list(map(dataclasses.astuple, progress.derivatives)))
        return DescribedCall(arguments, signature, facts, digest(facts))

    def _note_marks(self, arguments: Arguments) -> dict[str, frozenset[int]]:
        found = {}
        for path, leaf in arguments.flattened(lambda value, _: len(value) > 1000).leaves.items():
            if isinstance(leaf, torch.Tensor):
                self._marked[path] = self._marked.get(path, frozenset()) | dynamic_dims(leaf)
                found[path] = frozenset(dim for dim in self._marked[path] if dim < leaf.ndim)
        return found

    def expect_changes(self, paths: Iterable[str]) -> None:
        """These numbers will be inputs of the next program."""
        self._memory.changing.update(paths)

    def symbolic(self, call: DescribedCall, differing: Iterable[str] = ()) -> set[str]:
        """The numbers that a new program takes as inputs."""
        self.expect_changes(differing)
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

    def changing_containers(self, call: DescribedCall) -> set[str]:
        return self._memory.containers.setdefault(call.key, set())

    def compiler(self, progress: Progress) -> Compiler:
        from onerank.runtime.compiler import Compiler  # imports the tracer, which takes seconds

        return Compiler(self, progress)

    def resolve(self, arguments: Arguments, progress: Progress) -> Resolution:
        """Raises `InParts` where the call cannot even be given a verdict to keep."""
        if job := self.job():
            Watchdog.of(job).before_program()  # DDP's collectives may follow at once, on a group that is new
        rendezvous = Rendezvous(job, self.label, progress.answers, calls.depth()) if job else None
        if self._sharers:
            self._memory = _shared.setdefault(
                (self._sharers, self.cache().folder), self._memory if not self._used else KnownPrograms()
            )
        try:
            with process.one_at_a_time():
                try:
                    return self._bind(*self._find(arguments, progress, rendezvous), rendezvous)
                except LostStore as error:  # which a program without collectives can do without
                    return self._bind(*self._find(arguments, progress, None), rendezvous, error)
        except BaseException as error:
            if isinstance(error, Refusal):
                error.at(user_line(quote=True) or definition_line(self.fn))
            falls_back = isinstance(error, InParts | Refusal) and not self.fullgraph
            if rendezvous:
                rendezvous.leave() if falls_back else rendezvous.announce(error)
            if falls_back and isinstance(error, Refusal):
                raise InParts(Verdict(str(error))) from None
            raise

    def still_fits(self, found: Resolution, arguments: Arguments, progress: Progress) -> bool:
        """Whether a new walk finds the same facts, in the very same objects."""
        program, before = found.binding.program, found.fit.signature.objects
        try:
            call = self.describe(arguments, progress, program.version)
            if call.key != program.key or not (fit := fit_of(call, program)):
                return False
        except Refusal:
            return False
        return all(each is before.get(path) or type(each) is FirstState for path, each in fit.signature.objects.items())

    def _bind(
        self, loaded: Loaded, fit: Fit, rendezvous: Rendezvous | None, lost: LostStore | None = None
    ) -> Resolution:
        self._used += [loaded] * (loaded not in self._used)
        if binding := loaded.binding_for(fit.signature.topology):
            return Resolution(binding, fit, is_repeat=True)
        job = rendezvous.job if rendezvous else None
        channels = channels_of(loaded.program, fit, job) if job else []
        if lost and channels:
            raise lost
        if lost:
            log.warning("%s So this rank has found the program for `%s` by itself.", lost, self.name)
        elif rendezvous:
            self._agree(rendezvous, loaded.program, channels)
        loaded.keep(binding := Binding(loaded.program, loaded.code, fit, channels, job), fit.signature.topology)
        return Resolution(binding, fit, is_repeat=False)

    def _agree(self, rendezvous: Rendezvous, program: Program, channels: list[Channel]) -> None:
        if channels:
            return shake_hands(rendezvous, channels, len(program.ranks) == program.world_size, self.fallback.agreement)
        is_one_side = len(program.ranks) < program.world_size and program.guards.conditions
        if is_one_side and not (program.main.branch or program.groups or program.verdict):
            rendezvous.keys.post("without collectives", rendezvous.job.rank)  # in case the other side has some
        rendezvous.leave()

    def _find(self, arguments: Arguments, progress: Progress, rendezvous: Rendezvous | None) -> tuple[Loaded, Fit]:
        for _ in range(_MOST_TRIES):
            with self._falling_back():
                call = self.describe(arguments, progress)
                if known := self._in_memory(call, progress):
                    return known
            artifact, call, was_compiled = self._obtain(call, progress, rendezvous)
            if artifact.program.verdict and progress.answers:
                artifact, call = self._from_the_start(artifact.program, call)
            program = artifact.program
            self.stats.loaded += not (was_compiled or program.main.branch or program.verdict)
            if (fit := fit_of(call, program)) and program.key == call.key:
                self.expect_changes(program.guards.varying)
                with rendezvous.job.beating() if rendezvous else contextlib.nullcontext(), ambient.without_modes():
                    loaded = Loaded(program, self._code(artifact, fit.signature.accelerator), fit.signature.accelerator)
                self._memory.loaded.append(loaded)
                return loaded, fit
        raise Refusal(
            f"what `{self.name}` reads changed while it was being compiled: "
            f"{misses.listed(fit.differences, 5, ' | ')}. Keep these still during the call."
        )

    @contextlib.contextmanager
    def _falling_back(self) -> Iterator[None]:
        """From a fault in the walk. What the user's own code raises there, as in a signal's handler, is no such."""
        try:
            yield
        except Exception as error:
            if self.fullgraph or isinstance(error, Error) or user_line_of(error):
                raise
            raise InParts(verdicts.describe_error(error)) from error

    def _from_the_start(self, program: Program, call: DescribedCall) -> tuple[Artifact, DescribedCall]:
        """A verdict after a branch on data then holds for the whole call, which need not run up to there again."""
        assert program.verdict
        values, call = fit_of(call, program).values, self.describe(call.arguments)
        artifact = verdicts.as_artifact(self.name, call, program.verdict, program.guards, values)
        if settings.may_compile():
            self.cache().save(file_name(artifact.program), artifact.to_bytes())
        return artifact, call

    def _in_memory(self, call: DescribedCall, progress: Progress) -> tuple[Loaded, Fit] | None:
        changed, by_version = set(), {VERSION: call}
        for loaded in reversed(self._memory.loaded):
            if (version := loaded.program.version) not in by_version:
                by_version[version] = self.describe(call.arguments, progress, version)
            described = by_version[version]
            if loaded.program.key == described.key:
                if (fit := fit_of(described, loaded.program)) and loaded.device == fit.signature.accelerator:
                    return loaded, fit
                changed.update(fit.changed_numbers)
        self.expect_changes(changed)
        return None

    def _obtain(
        self, call: DescribedCall, progress: Progress, rendezvous: Rendezvous | None
    ) -> tuple[Artifact, DescribedCall, bool]:
        """Also returns the description of the call that the artifact goes by, and whether this rank compiled it."""
        alike = [
            each.program
            for each in reversed(self._used)
            if all(each.program.facts.get(name) == call.facts.get(name) for name in (BRANCHES, DERIVATIVES))
            and not each.program.verdict
        ]
        if not progress.answers:
            self.fallback.on_miss()
        changed = misses.nearest(alike, call)
        self._recompiles.check(self.name, changed)
        if changed and not progress.answers:
            containers = call.extended(alike[0].guards.reads)[0].postponed_paths
            self.changing_containers(call).update(containers & {each.field.rpartition("[")[0] for each in changed})
        if verdict := self._past_limits(call, progress):
            return verdict, call, False
        found = Lookup(self, call, progress).load_or_compile(changed, rendezvous)
        self._recompiles.count(changed, found[0].program)
        return found

    def _past_limits(self, call: DescribedCall, progress: Progress) -> Artifact | None:
        """The verdict for a call whose branches on data have needed too many programs."""
        if progress.last is None:
            return None
        may_leave = not self.fullgraph and not progress.backups.obstacle
        used = [each.program for each in self._used if not each.program.verdict]
        try:
            recompiles.check_branches(self.name, used, progress.lines, may_leave, alone=not self.fallback.communicates)
        except Refusal as refusal:
            if self.fullgraph:
                raise
            reads = (*progress.last.guards.reads, Environment("ONERANK_RECOMPILE_LIMIT"))
            assumed = dataclasses.replace(progress.last.guards, reads=reads)
            return verdicts.as_artifact(self.name, call, Verdict(str(refusal)), assumed, call.fit(progress.last).values)
        return None

    def _code(self, artifact: Artifact, device: torch.device | None) -> Code:
        return load(artifact, device)


@endings.before_a_group_ends
def _release(group: dist.ProcessGroup) -> None:
    for resolver in list(_all):
        resolver.release(group)
