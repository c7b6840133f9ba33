"""From a trace to an artifact."""

import dataclasses
import functools
import json
import operator
from collections.abc import Callable
from typing import Any

import torch

from onerank._torch import explaining_moved_names
from onerank.artifact import bytecode, toolchain
from onerank.artifact.format import BYTECODE, CODE, CONSTANTS, GPU_KERNELS, GRAPH, KERNELS, ORIGINS, UNFUSED, Artifact
from onerank.capture.session import Trace
from onerank.graph import ir
from onerank.graph.printer import as_python
from onerank.lower.addresses import describe_cuda_graphs, lasting_inputs
from onerank.lower.entries import entry_points
from onerank.lower.estimate import estimate_memory
from onerank.lower.listing import listing, named
from onerank.lower.manifest import describe_program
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
from onerank.program.program import CUDA_GRAPHS, Entry, Memory
from onerank.signature.fit import DescribedCall


class Draft:
    """A traced program, lowered only as far as its manifest needs."""

    def __init__(self, name: str, call: DescribedCall, trace: Trace) -> None:
        self._values, self.ops_hash, self.warnings = trace.values, trace.ops_hash, trace.warnings
        self._fuses = call.facts["backend"] == "inductor"
        self._has_cuda_graphs = CUDA_GRAPHS in call.facts
        self._lasting = lasting_inputs(trace.signature, trace.entries[0].effects) if self._has_cuda_graphs else set()
        entries, pruned = zip(*entry_points(trace, passes_between(prune, recompute, self._fuses)))
        constants = {value: data for graph in pruned for value, data in graph.constants.items()}
        self._pruned = [dataclasses.replace(graph, constants=constants) for graph in pruned]
        self._bucketed = [run_passes(graph, [bucket_collectives]) for graph in self._pruned]
        self.program = describe_program(name, call, trace, entries, self._pruned, self._bucketed)

    def text(self) -> str:
        passes = passes_between(widen_gradients, outline_blocks, fuse=False)
        return listing([run_passes(graph, passes) for graph in self._bucketed], self.program.guards)

    def lower(self, isa: toolchain.InstructionSet, stage: Callable[[str], None]) -> Artifact:
        passes = passes_between(widen_gradients, fuse=self._fuses)
        graphs, plain, entries = zip(*(self._lower_entry(graph, passes) for graph in self._bucketed))
        inner = {
            name: run_passes(each.graph, [place_waits] if each.role is ir.Role.PER_SCORE else passes)
            for name, each in ir.functions_of(self._bucketed).items()
        }
        for name, each in ir.functions_of(graphs).items():
            if first := {ir.Role.BLOCK: cut_regions, ir.Role.CUDA_GRAPH: place_waits}.get(each.role):
                inner[name] = run_passes(taking_its_inputs(each.graph), passes_between(first, fuse=self._fuses))
        first_calls: dict[str, ir.Op] = {}
        for op in (op for graph in (*graphs, *inner.values()) for op in graph.ops):
            if op.callee and op.callee.role is ir.Role.REGION:
                first_calls.setdefault(op.callee.name, op)
        regions = {op.functions[0]: op for op in first_calls.values()}
        functions = {each.name + UNFUSED: run_passes(each.graph, passes_between(place_waits)) for each in regions}
        functions |= inner | {graph.name: named(graph) for graph in graphs}

        @functools.cache
        def describe() -> tuple[dict[str, bytes], list[str], Memory]:
            """All that needs no kernel."""
            printed = [as_python(graph, name) for name, graph in functions.items()]
            members = {GRAPH: self.text().encode(), ORIGINS: _origins(functions)}
            return members, printed, estimate_memory(list(plain), inner, self._values)

        fused, needs = None, dict(self.program.toolchain)
        if regions:
            with explaining_moved_names():
                from onerank.lower.codegen.kernels import fuse  # imports Inductor, which takes seconds
            fused = fuse(regions, self._values, isa, stage, describe)
        members, sources, memory = describe()
        if fused:
            sources[len(regions) : len(regions)] = fused.sources
            if fused.library:
                members[KERNELS], needs["instruction set"] = fused.library, isa.name
            if fused.gpu_binaries:
                members[GPU_KERNELS] = fused.gpu_binaries
        if any(graph.uses_gpu for graph in graphs):  # the trace chose its attention kernels, say, for this architecture
            needs["gpu"] = toolchain.gpu()
        members[CODE] = "\n\n".join(sources).encode()
        members[BYTECODE] = bytecode.compiled(members[CODE])
        if constants := graphs[0].constants:
            members[CONSTANTS] = b"".join(map(_bytes_of, constants.values()))
        named_entries = dict(zip(self.program.entries, entries))
        return Artifact(
            dataclasses.replace(self.program, toolchain=needs, memory=memory, entries=named_entries), members
        )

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
