"""A program bound to this rank's groups and symbols, ready to run."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch

from onerank._torch import ambient
from onerank._torch import tensors as torch_tensors
from onerank.job.channels import Channel
from onerank.job.job import Job
from onerank.job.watchdog import Watchdog
from onerank.ops.seeds import draw_gpu_seed, draw_seed
from onerank.program.program import BACKWARD, MAIN, Derivative, Program
from onerank.program.results import SetGradient, parts_of
from onerank.program.sources import GPU_SEED, SEED, Object
from onerank.runtime.backups import Backups
from onerank.runtime.builder import Builder, Outputs
from onerank.runtime.debugging import LoadedCode
from onerank.runtime.groups import Group
from onerank.runtime.replay import replay_of
from onerank.runtime.replayer import Replayer
from onerank.signature.fit import Fit
from onerank.signature.position import find_group, find_mesh
from onerank.signature.tensors import FirstState


class Code(Protocol):
    def __call__(self, *arguments: Any, entry: str) -> list[Any]: ...


@dataclasses.dataclass
class Progress:
    """How far one call has come. A step with branches on data runs one program for each segment between them."""

    answers: tuple[int, ...] = ()
    ops_hash: str = ""
    last: Program | None = None  # which ended at a branch
    carried: dict[str, Any] = dataclasses.field(default_factory=dict)
    seeds: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    lines: tuple[str, ...] = ()  # of its branches so far
    backups: Backups = dataclasses.field(default_factory=Backups)
    may_fall_back: bool = False  # so that what it does before a branch must be undone
    derivatives: tuple[Derivative, ...] = ()  # that it gives in the place of its result
    inputs: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)  # of its programs before the last
    written: frozenset[str] = frozenset()  # the paths of the inputs that they have written
    record: Callable[["Binding", Mapping[str, Any], Mapping[str, Any], "Progress"], Any] | None = None  # a `Forward`
    is_finished: bool = False
    on_outputs: Callable[[Program, list[Any], Mapping[str, Any]], None] | None = None


class Binding:
    def __init__(self, program: Program, code: Code, fit: Fit, channels: list[Channel], job: Job | None) -> None:
        self.program, self.entry, self._code, self.channels = program, program.main, code, channels
        topology, self.device = fit.signature.topology, fit.signature.accelerator
        for flat in program.flattened:  # the ranks make these groups together, now that all are ready
            find_mesh(topology, flat)
        self.groups = {name: find_group(topology, ref) for name, ref in program.groups.items()}
        by_group = {name: channel for channel in channels for name in channel.groups}
        self._groups = [Group(group, by_group.get(name)) for name, group in self.groups.items()]
        self._replayers = {
            name: Replayer(program, name, code, self.groups, self.device, channels)
            for name, entry in program.entries.items()
            if entry.cuda_graphs and self.device and isinstance(code, LoadedCode)
        }
        self._watchdog = Watchdog.of(job) if job and self.groups else None
        reason = self.entry.no_backward or "a `backward()` within it has used up its graph. Detach the output."
        no_backward = (
            f"a backward pass reached an output of the compiled step `{program.name}`, and cannot pass: {reason}"
        )
        self._builder = builder = Builder(topology, self.device, no_backward)
        self._effects = {name: [replay_of(e, builder) for e in each.effects] for name, each in program.entries.items()}
        self._results = {
            name: (builder.of_gradients if name == BACKWARD else builder.of)(each.result)
            for name, each in program.entries.items()
        }
        unread = {*program.facts, *program.guards.read_facts} - set(self.entry.inputs) - self.entry.objects_needed
        replaced = [effect.path for effect in self.entry.effects if isinstance(effect, SetGradient)]
        self._unread_gradients = [path for path in replaced if f"{path}.grad" in unread]
        self._has_run, self.ambient = False, ambient.ambient_state()
        self._written = {*self.entry.mutated, *(self.entry.branch.written if self.entry.branch else ())}
        self._exchanges = any(each.op == "exchange" for each in self.entry.collectives)
        self._read_later = _around(program.entries[BACKWARD].inputs, fit) if BACKWARD in program.entries else []
        may_run_again = self.entry.branch or self.entry.differentiable
        inputs = [path for entry in program.entries.values() for path in entry.inputs] if may_run_again else []
        self._wrappers = _around(inputs, fit)
        self.calls_verified = self.ways_verified = 0

    @functools.cached_property
    def paths(self) -> set[str]:
        """Of the objects that a run needs."""
        entries, link = self.program.entries.values(), self.entry.differentiable
        paths = {path for entry in entries for path in (*entry.inputs, *entry.mutated, *entry.objects_needed)}
        paths.update(self._wrappers)
        named = (part.path for part in parts_of(link) if isinstance(part, Object))
        return paths | {*link.inputs, *link.rewritten, *named} if link else paths

    @functools.cached_property
    def tensor_paths(self) -> list[str]:
        """Of the inputs of its entry points that the call itself has, and of the wrappers around them."""
        paths = dict.fromkeys(path for entry in self.program.entries.values() for path in entry.inputs)
        return [path for path in (*paths, *self._wrappers) if path not in (SEED, GPU_SEED)]

    @functools.cached_property
    def _connection(self) -> Any:
        from onerank.runtime.gradients import Connection  # a whole step has no use for it

        return self.entry.differentiable and Connection(
            self.program, self.entry.differentiable, self._builder, self._read_later
        )

    def run_fit(self, fit: Fit, progress: Progress) -> Any:
        """Run a call whose signature was walked in full."""
        objects = fit.signature.objects
        for path in self.entry.inputs:
            if isinstance(pending := objects.get(path), FirstState):
                objects[path] = pending.create()
        return self.run_on(objects, fit.values, progress)

    def run_on(self, objects: Mapping[str, Any], values: Mapping[str, Any], progress: Progress) -> Any:
        mutated = self.entry.mutated and list(map(objects.__getitem__, self.entry.mutated))
        return self.run(self.inputs_of(MAIN, objects, progress.seeds), mutated, values, objects, progress)

    def inputs_of(self, name: str, objects: Mapping[str, Any], seeds: dict[str, torch.Tensor]) -> list[Any]:
        paths = self.program.entries[name].inputs
        if torch_tensors.are_local(inputs := list(map(objects.get, paths))):
            return inputs
        return [self.input_at(path, objects, seeds) for path in paths]

    def input_at(self, path: str, objects: Mapping[str, Any], seeds: dict[str, torch.Tensor]) -> torch.Tensor:
        if path not in (SEED, GPU_SEED):
            return torch_tensors.local_of(objects[path])
        if path not in seeds:
            seeds[path] = draw_gpu_seed(self.device) if path == GPU_SEED and self.device else draw_seed()
        return seeds[path]

    def run(
        self,
        inputs: list[Any],
        mutated: Sequence[Any],
        values: Mapping[str, Any],
        objects: Mapping[str, Any],
        progress: Progress,
    ) -> Any:
        entry = self.entry
        for path in self._unread_gradients:  # free them first, as a `zero_grad` at the step's start does
            objects[path].grad = None
        if (entry.branch or entry.differentiable) and not progress.derivatives:
            self._back_up(inputs, progress)
        if mutated:
            torch.autograd.graph.increment_version(mutated)
        forward = progress.record(self, values, objects, progress) if entry.differentiable and progress.record else None
        outputs = self._call(MAIN, inputs, values, progress.carried)
        if progress.on_outputs:
            progress.on_outputs(self.program, outputs, objects)
        if entry.branch:
            progress.answers, progress.ops_hash, progress.last = (
                (*progress.answers, int(outputs[0])),
                entry.branch.ops_hash,
                self.program,
            )
            progress.inputs |= {path: objects[path] for path in self.tensor_paths if path in objects}
            progress.written |= self._written
            progress.lines += (entry.branch.line,)
            progress.carried = dict(zip(entry.branch.kept, outputs[1:]))
            return None
        progress.is_finished = True
        given = Outputs(outputs, objects)
        if entry.differentiable:
            run_backward = functools.partial(self._run_backward, values, progress.seeds)
            self._connection.connect(given, run_backward, forward, progress.written)
        return self._finish(MAIN, given)

    def _back_up(self, inputs: list[Any], progress: Progress) -> None:
        """For a call that may be run again, in parts or for a derivative."""
        if self._exchanges:
            progress.backups.obstacle = "sent or received a message"
        if self._written:
            written = {path: each for path, each in zip(self.entry.inputs, inputs) if path in self._written}
            progress.backups.take(written, progress.may_fall_back and bool(self.entry.branch) and not self._has_run)
        self._has_run = True

    def _run_backward(
        self,
        values: Mapping[str, Any],
        seeds: dict[str, torch.Tensor],
        objects: dict[str, Any],
        carried: dict[str, Any],
    ) -> Any:
        inputs = self.inputs_of(BACKWARD, objects, seeds)
        return self._finish(BACKWARD, Outputs(self._call(BACKWARD, inputs, values, carried), objects))

    def _call(self, name: str, inputs: list[Any], values: Mapping[str, Any], carried: dict[str, Any]) -> list[Any]:
        """Empties `carried`."""
        for channel in self.channels:
            channel.history.position += channel.counts[name]
        symbols = list(map(values.__getitem__, self.program.guards.symbols)) if values else []
        if carried:
            if taken := list(map(carried.__getitem__, self.program.entries[name].carried)):
                symbols.append(taken)
            carried.clear()
        if self._watchdog:
            self._watchdog.before_program()
        with torch_tensors.replaying():
            if replayer := self._replayers.get(name):
                return replayer.call(inputs, values, [*symbols, *self._groups])
            return self._code(*inputs, *symbols, *self._groups, entry=name)

    def _finish(self, name: str, outputs: Outputs) -> Any:
        for replay in self._effects[name]:
            replay(outputs)
        if self.program.entries[name].raises:
            raise self._results[name](outputs)
        return self._results[name](outputs)


def _around(paths: Sequence[str], fit: Fit) -> list[str]:
    """The paths of the wrappers that hold any of these tensors."""
    owners = {path[:at] for path in paths if fit.signature.wrappers for at, sign in enumerate(path) if sign == "."}
    return [path for path in fit.signature.wrappers if path in owners]
