"""From a trace to an artifact."""

import dataclasses
import functools
import importlib
import json
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from onerank._torch import explaining_moved_names
from onerank.artifact import bytecode, toolchain
from onerank.artifact.format import BYTECODE, CODE, CONSTANTS, GPU_KERNELS, GRAPH, KERNELS, ORIGINS, UNFUSED, Artifact
from onerank.capture.session import Trace
from onerank.graph import ir
from onerank.graph.printer import as_python
from onerank.lower.addresses import describe_cuda_graphs, lasting_inputs
from onerank.lower.entries import entry_points, whole_graph
from onerank.lower.listing import listing, named
from onerank.lower.manifest import completed, describe_program
from onerank.lower.memory.allocations import Lowered
from onerank.lower.memory.budget import Budget
from onerank.lower.memory.estimate import Estimate
from onerank.lower.memory.sizes import Shapes
from onerank.lower.passes.buckets import bucket_collectives
from onerank.lower.passes.capturing import cut_cuda_graphs
from onerank.lower.passes.dead_code import prune
from onerank.lower.passes.floats import upload_floats
from onerank.lower.passes.frees import taking_its_inputs
from onerank.lower.passes.order import Pass, passes_between, run_passes
from onerank.lower.passes.outlining import outline_blocks
from onerank.lower.passes.recompute import recompute
from onerank.lower.passes.regions import cut_regions
from onerank.lower.passes.waits import place_waits
from onerank.lower.passes.wide_gradients import widen_gradients
from onerank.program.program import BUDGET, CUDA_GRAPHS, Entry, Memory
from onerank.report import log
from onerank.signature.fit import DescribedCall


@dataclasses.dataclass(frozen=True)
class _EntryPoints:
    """A whole graph, cut and lowered as far as a manifest needs."""

    entries: dict[str, Entry]
    graphs: list[ir.Graph]

    @staticmethod
    def of(trace: Trace, whole: ir.Graph) -> "_EntryPoints":
        entries, pruned = zip(*entry_points(trace, whole))
        constants = {value: data for graph in pruned for value, data in graph.constants.items()}
        graphs = [run_passes(dataclasses.replace(each, constants=constants), [bucket_collectives]) for each in pruned]
        return _EntryPoints(dict(zip((each.name for each in graphs), map(completed, entries, pruned, graphs))), graphs)


class Draft:
    """A traced program, lowered only as far as its manifest needs."""

    def __init__(self, name: str, call: DescribedCall, trace: Trace) -> None:
        self._trace, self.ops_hash, self.warnings = trace, trace.ops_hash, trace.warnings
        self._fuses = call.facts["backend"] == "inductor"
        self._has_cuda_graphs = CUDA_GRAPHS in call.facts
        self._lasting = lasting_inputs(trace.signature, trace.entries[0].effects) if self._has_cuda_graphs else set()
        self._whole = whole_graph(trace, passes_between(prune, recompute, self._fuses))
        self._cut = _EntryPoints.of(trace, self._whole)
        self.program = describe_program(name, call, trace, self._cut.entries, self._cut.graphs[0].constants)

    def text(self) -> str:
        passes = passes_between(widen_gradients, outline_blocks, fuse=False)
        return listing([run_passes(graph, passes) for graph in self._cut.graphs], self.program.guards)

    def lower(self, isa: toolchain.InstructionSet, stage: Callable[[str], None]) -> Artifact:
        passes, shapes = passes_between(widen_gradients, fuse=self._fuses), Shapes.of(self._trace)
        generator = functools.cache(lambda: _kernels().Generator(self._trace.values, isa))
        recomputed = self._meet_budget(shapes, generator, stage) if BUDGET in self.program.facts else 0
        graphs, plain, entries = zip(*(self._lower_entry(graph, passes) for graph in self._cut.graphs))
        inner = self._functions_of(self._cut.graphs, graphs)
        regions = _regions_of((*graphs, *inner.values()))
        functions = {each.name + UNFUSED: run_passes(each.graph, passes_between(place_waits)) for each in regions}
        functions |= inner | {graph.name: named(graph) for graph in graphs}

        @functools.cache
        def describe() -> tuple[dict[str, bytes], list[str], Memory]:
            """All that needs no native code."""
            printed = [as_python(graph, name) for name, graph in functions.items()]
            members = {GRAPH: self.text().encode(), ORIGINS: _origins(functions)}
            lowered = Lowered(
                plain, inner, {each.name: generator().scratch(each, call) for each, call in regions.items()}
            )
            memory = Estimate(lowered, shapes.largest({}), self._trace).memory()
            return members, printed, dataclasses.replace(memory, recomputed=recomputed)

        fused = _kernels().fuse(regions, generator(), stage, describe) if regions else None
        needs = dict(self.program.toolchain)
        members, sources, memory = describe()
        if fused:
            sources[len(regions) : len(regions)] = fused.sources
            if fused.library:
                members[KERNELS], needs["instruction set"] = fused.library, isa.name
            if fused.gpu_binaries:
                members[GPU_KERNELS] = fused.gpu_binaries
        needs |= toolchain.gpu(self._trace.gpu_properties.union(generator().gpu_properties if fused else ()))
        members[CODE] = "\n\n".join(sources).encode()
        members[BYTECODE] = bytecode.compiled(members[CODE])
        if constants := graphs[0].constants:
            members[CONSTANTS] = b"".join(map(_bytes_of, constants.values()))
        named_entries = dict(zip(self.program.entries, entries))
        return Artifact(
            dataclasses.replace(self.program, toolchain=needs, memory=memory, entries=named_entries), members
        )

    def _meet_budget(self, shapes: Shapes, generator: Callable[[], Any], stage: Callable[[str], None]) -> int:
        """Returns how many ops that repeats."""

        def lowered(whole: ir.Graph) -> Lowered:
            given = _EntryPoints.of(self._trace, whole).graphs
            graphs = [run_passes(each, passes_between(widen_gradients, fuse=self._fuses)) for each in given]
            inner = self._functions_of(given, graphs)
            regions = _regions_of((*graphs, *inner.values()))
            return Lowered(
                graphs, inner, {each.name: generator().scratch(each, call) for each, call in regions.items()}
            )

        stage("planning its memory")
        program, budget = self.program, Budget(self.program.name, int(self.program.facts[BUDGET]), shapes, lowered)
        if line := shapes.unbounded_at:
            log.warning("%s: the `memory_budget` leaves out tensors whose size depends on data and has no bound.", line)
        plan = budget.plan(self._whole)
        self._cut = _EntryPoints.of(self._trace, plan.graph)
        guards = dataclasses.replace(program.guards, conditions=(*program.guards.conditions, *budget.bounds(plan)))
        self.program = dataclasses.replace(program, guards=guards, entries=self._cut.entries)
        return plan.recomputed

    def _functions_of(self, given: Sequence[ir.Graph], lowered: Sequence[ir.Graph]) -> dict[str, ir.Graph]:
        """Those of the graphs before and after the passes, each through the passes that it has not yet had."""
        passes = passes_between(widen_gradients, fuse=self._fuses)
        found = {
            name: run_passes(each.graph, [place_waits] if each.role is ir.Role.PER_SCORE else passes)
            for name, each in ir.functions_of(given).items()
        }
        for name, each in ir.functions_of(lowered).items():
            if first := {ir.Role.BLOCK: cut_regions, ir.Role.CUDA_GRAPH: place_waits}.get(each.role):
                found[name] = run_passes(taking_its_inputs(each.graph), passes_between(first, fuse=self._fuses))
        return found

    def _lower_entry(self, graph: ir.Graph, passes: list[Pass]) -> tuple[ir.Graph, ir.Graph, Entry]:
        """Its function, what that would be without CUDA graphs, and its description."""
        entry = self.program.entries[graph.name]
        if not self._has_cuda_graphs or not graph.uses_gpu:
            return (graph := run_passes(graph, passes)), graph, entry
        early, late = passes[: passes.index(place_waits)], passes[passes.index(place_waits) :]
        graph = run_passes(graph, [upload_floats, *early])
        cut = run_passes(graph, [functools.partial(cut_cuda_graphs, sources=self.program.guards.symbols)])
        entry = dataclasses.replace(entry, cuda_graphs=describe_cuda_graphs(cut, self._lasting))
        return run_passes(cut, late), run_passes(graph, late), entry


def _kernels() -> Any:
    with explaining_moved_names():
        return importlib.import_module("onerank.lower.codegen.kernels")  # and Inductor, which takes seconds


def _regions_of(graphs: Iterable[ir.Graph]) -> dict[ir.Function, ir.Op]:
    """Each distinct one, with its first call."""
    first_calls: dict[str, ir.Op] = {}
    for op in (op for graph in graphs for op in graph.ops):
        if op.callee and op.callee.role is ir.Role.REGION:
            first_calls.setdefault(op.callee.name, op)
    return {op.functions[0]: op for op in first_calls.values()}


def _origins(functions: dict[str, ir.Graph]) -> bytes:
    """For each statement of each function, the number of its origin."""
    numbers: dict[Any, int] = {}
    stored = operator.attrgetter("origin.line", "origin.module", "origin.phase", "origin.ranges")
    statements = {
        name: [numbers.setdefault(stored(op), len(numbers)) for op in graph.ops] for name, graph in functions.items()
    }
    return json.dumps({"origins": list(numbers), "statements": statements}).encode()


def _bytes_of(tensor: torch.Tensor) -> bytes:
    return tensor.cpu().reshape(-1).view(torch.uint8).numpy().tobytes()
