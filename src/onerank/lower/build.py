"""From a trace to an artifact."""

import dataclasses
import itertools
import keyword
import re
from collections.abc import Callable
from typing import Any

import torch

from onerank._torch import explaining_moved_names
from onerank.artifact import bytecode, toolchain
from onerank.artifact.format import BYTECODE, CODE, CONSTANTS, GPU_KERNELS, GRAPH, KERNELS, Artifact
from onerank.artifact.program import Program
from onerank.capture.trace import Trace
from onerank.graph.ir import EXCHANGE, Formula, Graph, Op, Value
from onerank.graph.printer import as_python
from onerank.lower import native
from onerank.lower.buckets import bucket_collectives
from onerank.lower.prune import prune
from onerank.lower.regions import cut_regions
from onerank.report import spans
from onerank.signature.call import Signature
from onerank.signature.fit import extended, served_ranks
from onerank.signature.topology import world_size


class Draft:
    """A traced program: all that ranks need to tell whether it fits them, before any kernel is built."""

    def __init__(self, name: str, key: str, facts: dict[str, str], signature: Signature, trace: Trace) -> None:
        self._values = trace.values
        self._graph = prune(trace.graph)
        self._bucketed, buckets = bucket_collectives(self._graph)
        signature, read_facts = extended(signature, trace.reads)
        varying = {recipe[1] for recipe in trace.symbols.values() if recipe[0] == "number"}
        tests = [condition["test"] for condition in trace.conditions]
        # As in eager, a user's own kernel leaves version counters alone.
        written = {value.base for op in self._graph.ops if op.traits for value in op.written}
        self.program = Program(
            name=name,
            key=key,
            backend=facts["backend"],
            world_size=world_size(),
            rank_spans=spans(served_ranks(trace.symbols, tests, signature, trace.values)),
            toolchain=toolchain.software(),
            facts=facts,
            reads=trace.reads,
            read_facts=read_facts,
            pins={path: repr(number) for path, number in signature.numbers.items() if path not in varying},
            symbols=trace.symbols,
            conditions=trace.conditions,
            inputs=list(self._graph.inputs),
            mutated=[path for path, value in self._graph.inputs.items() if value in written],
            groups=trace.groups,
            flattened=trace.flattened,
            collectives=[_collective(op, buckets.get(op)) for op in self._graph.ops if op.group],
            constants=[_tensor(value) for value in self._graph.constants],
            outputs=[
                _tensor(each) if isinstance(each, Value) else {"number": each.text} for each in self._graph.outputs
            ],
            result=trace.result,
            effects=trace.effects,
        )

    def text(self) -> str:
        """The graph as traced. It is the same whichever of the program's ranks traced it."""
        program = self.program
        notes = [f"{name} = {_explain(recipe)}" for name, recipe in program.symbols.items()]
        notes += [f"only where {condition['test']}" for condition in program.conditions]
        notes += [
            f"constant{n} = {data.tolist()}"
            for n, data in enumerate(self._graph.constants.values())
            if data.numel() <= 16
        ]
        return "".join(f"# {note}\n" for note in notes) + as_python(_named(self._graph), "step")

    def lower(self, isa: toolchain.InstructionSet, stage: Callable[[str], None]) -> Artifact:
        graph, needs = self._bucketed, dict(self.program.toolchain)
        members, sources = {GRAPH: self.text().encode()}, []
        if self.program.backend == "inductor":
            with explaining_moved_names():
                from onerank.lower.kernels import region_source  # imports Inductor, which takes seconds
            from onerank.lower.wrapper import Wrappers

            graph, regions = cut_regions(graph)
            stage(f"generating kernels for {len(regions)} distinct regions")
            wrappers = Wrappers()
            sources = [region_source(region, self._values, isa, wrappers) for region in regions]
            sources.insert(0, wrappers.source())
            if wrappers.cpp_kernels:
                stage(f"building {len(wrappers.cpp_kernels)} C++ kernels")
                members[KERNELS] = native.build_library(list(wrappers.cpp_kernels.values()), isa)
                needs["instruction set"] = isa.name
            if wrappers.gpu_binaries:
                members[GPU_KERNELS] = bytes(wrappers.gpu_binaries)
        if graph.uses_gpu:  # the trace chose its attention kernels, say, for this architecture
            needs["gpu"] = toolchain.gpu()
        members[CODE] = "\n\n".join([*sources, as_python(_named(graph), "step", to_run=True)]).encode()
        members[BYTECODE] = bytecode.compiled(members[CODE])
        if graph.constants:
            members[CONSTANTS] = b"".join(map(_bytes_of, graph.constants.values()))
        return Artifact(dataclasses.replace(self.program, toolchain=needs), members)


def _named(graph: Graph) -> Graph:
    """Inputs under Python names made of their paths. The last underscore sets them apart from all other names."""
    inputs: dict[str, Value] = {}
    for path, value in graph.inputs.items():
        stem = re.sub(r"[^A-Za-z0-9]+", "_", path.removeprefix("<step>")).strip("_")
        stem = stem if stem.isidentifier() and not keyword.iskeyword(stem) else f"input_{stem}"
        names = itertools.chain([f"{stem}_"], (f"{stem}_{number}_" for number in itertools.count(2)))
        inputs[next(name for name in names if name not in inputs)] = value
    return dataclasses.replace(graph, inputs=inputs)


def _explain(recipe: list[Any]) -> str:
    match recipe:
        case ["rank"]:
            return "the global rank"
        case ["object", path]:
            return path
        case ["formula", text]:
            return text
        case ["number", path]:
            return f"the value of {path}"
        case ["coordinate", [root, sizes, strides]]:
            return f"this rank's coordinate on the axis of {root} with sizes {sizes} and strides {strides}"
    return f"this rank's {recipe[0].replace('_', ' ')}" + (f" for {recipe[1:]}" if recipe[1:] else "")


def _text(size: Any) -> str:
    return size.text if isinstance(size, Formula) else repr(size)


def _tensor(value: Value) -> dict[str, Any]:
    dtype = str(value.dtype).removeprefix("torch.")
    shape, strides = (list(map(_text, sizes)) for sizes in (value.shape, value.strides))
    return {"dtype": dtype, "device": value.device, "shape": shape, "strides": strides}


def _collective(op: Op, bucket: int | None) -> dict[str, Any]:
    entry = {"op": op.target, "group": op.group, "line": op.line, "bucket": bucket, "option": "None"}
    if op.target == "barrier":
        return entry | {"dtype": "none", "device": "cpu", "shape": []}
    if op.target == EXCHANGE:
        return entry | _tensor(op.args[0][0][1])
    return entry | _tensor(op.args[0]) | ({"option": _text(op.args[1])} if len(op.args) == 2 else {})


def _bytes_of(tensor: torch.Tensor) -> bytes:
    return tensor.cpu().reshape(-1).view(torch.uint8).numpy().tobytes()
