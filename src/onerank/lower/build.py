"""From a trace to an artifact."""

import dataclasses
from collections.abc import Callable

import torch

from onerank._torch import explaining_moved_names
from onerank.artifact import bytecode, toolchain
from onerank.artifact.format import BYTECODE, CODE, CONSTANTS, GPU_KERNELS, GRAPH, KERNELS, Artifact
from onerank.capture.trace import Trace
from onerank.graph import ir
from onerank.graph.printer import as_python
from onerank.lower import native
from onerank.lower.buckets import bucket_collectives
from onerank.lower.kernel_code import KernelCode
from onerank.lower.listing import listing, named
from onerank.lower.manifest import describe_program
from onerank.lower.passes import passes_from, run_passes
from onerank.lower.prune import prune
from onerank.lower.regions import cut_regions
from onerank.program.program import MAIN
from onerank.signature.fit import Call


class Draft:
    """A traced program, lowered only as far as its manifest needs."""

    def __init__(self, name: str, call: Call, trace: Trace) -> None:
        self._values = trace.values
        self._pruned = run_passes(trace.graph, [prune])
        self._bucketed = run_passes(self._pruned, [bucket_collectives])
        self.program = describe_program(name, call, trace, self._pruned, self._bucketed)

    def text(self) -> str:
        return listing(self._pruned, self.program.guards)

    def lower(self, isa: toolchain.InstructionSet, stage: Callable[[str], None]) -> Artifact:
        graph = run_passes(self._bucketed, passes_from(cut_regions, fuse=self.program.backend == "inductor"))
        members, needs, kernels = {GRAPH: self.text().encode()}, dict(self.program.toolchain), KernelCode()
        sources = self._fuse(graph, isa, kernels, stage) if self.program.backend == "inductor" else []
        if kernels.cpp_kernels:
            stage(f"building {len(kernels.cpp_kernels)} C++ kernels")
            members[KERNELS] = native.build_library(list(kernels.cpp_kernels.values()), isa)
            needs["instruction set"] = isa.name
        if kernels.gpu_binaries:
            members[GPU_KERNELS] = bytes(kernels.gpu_binaries)
        if graph.uses_gpu:  # the trace chose its attention kernels, say, for this architecture
            needs["gpu"] = toolchain.gpu()
        members[CODE] = "\n\n".join([*sources, as_python(named(graph), MAIN)]).encode()
        members[BYTECODE] = bytecode.compiled(members[CODE])
        if graph.constants:
            members[CONSTANTS] = b"".join(map(_bytes_of, graph.constants.values()))
        return Artifact(dataclasses.replace(self.program, toolchain=needs), members)

    def _fuse(
        self, graph: ir.Graph, isa: toolchain.InstructionSet, kernels: KernelCode, stage: Callable[[str], None]
    ) -> list[str]:
        """The Python of the kernels, and of each distinct region."""
        with explaining_moved_names():
            from onerank.lower.kernels import region_source  # imports Inductor, which takes seconds
        regions = dict.fromkeys(op.target for op in graph.ops if isinstance(op.target, ir.Call))
        stage(f"generating kernels for {len(regions)} distinct regions")
        sources = [region_source(region, self._values, isa, kernels) for region in regions]
        return [kernels.source(), *sources]


def _bytes_of(tensor: torch.Tensor) -> bytes:
    return tensor.cpu().reshape(-1).view(torch.uint8).numpy().tobytes()
