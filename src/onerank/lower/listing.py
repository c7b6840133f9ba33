"""The graph before its ops are fused, for people to read. It is the same whichever of the program's ranks traced it."""

import dataclasses
import itertools
import keyword
import re

from onerank.artifact import codec
from onerank.graph.ir import Graph, Value, functions_of
from onerank.graph.printer import as_python, comment
from onerank.lower.passes.waits import place_waits
from onerank.program import sources
from onerank.program.program import Guards


def listing(graphs: list[Graph], guards: Guards) -> str:
    notes = [f"{name} = {_explain(source)}" for name, source in guards.symbols.items()]
    notes += [f"only where {condition.test}" for condition in guards.conditions]
    notes += [
        f"constant{n} = {data.tolist()}" for n, data in enumerate(graphs[0].constants.values()) if data.numel() <= 16
    ]
    shown = [*map(named, graphs), *(each.graph for each in functions_of(graphs).values())]
    functions = [as_python(place_waits(graph), graph.name, with_origins=True) for graph in shown]
    return "".join(f"{comment(note)}\n" for note in notes) + "\n\n".join(functions)


def named(graph: Graph) -> Graph:
    """Inputs under Python names made of their paths. The last underscore sets them apart from all other names."""
    inputs: dict[str, Value] = {}
    for path, value in graph.inputs.items():
        stem = re.sub(r"[^A-Za-z0-9]+", "_", path.removeprefix("<step>")).strip("_")
        stem = stem if stem.isidentifier() and not keyword.iskeyword(stem) else f"input_{stem}"
        names = itertools.chain([f"{stem}_"], (f"{stem}_{number}_" for number in itertools.count(2)))
        inputs[next(name for name in names if name not in inputs)] = value
    return dataclasses.replace(graph, inputs=inputs)


def _explain(source: sources.Source) -> str:
    match source:
        case sources.Rank():
            return "the global rank"
        case sources.Derived(text) | sources.Object(text):
            return text
        case sources.Number(path):
            return f"the value of {path}"
        case sources.Coordinate(sources.Axis(root, sizes, strides)):
            return f"this rank's coordinate on the axis of {root} with sizes {list(sizes)} and strides {list(strides)}"
    tag, *fields = codec.encode(source)
    return f"this rank's {tag.replace('_', ' ')}" + (f" for {fields}" if fields else "")
