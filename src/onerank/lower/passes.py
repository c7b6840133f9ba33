"""The passes, in order. Each is a function from graph to graph."""

from collections.abc import Callable, Iterable

from onerank.graph.ir import Graph
from onerank.lower.buckets import bucket_collectives
from onerank.lower.frees import place_frees
from onerank.lower.layouts import conform_layouts
from onerank.lower.prune import prune
from onerank.lower.regions import cut_regions
from onerank.lower.waits import place_waits

Pass = Callable[[Graph], Graph]

PASSES: tuple[Pass, ...] = (prune, bucket_collectives, cut_regions, place_waits, conform_layouts, place_frees)


def run_passes(graph: Graph, passes: Iterable[Pass]) -> Graph:
    for each in passes:
        graph = run_pass(each, graph)
    return graph


def run_pass(each: Pass, graph: Graph) -> Graph:
    """The tests wrap this, to verify what each pass gives."""
    return each(graph)


def passes_from(first: Pass, fuse: bool = True) -> list[Pass]:
    return [each for each in PASSES[PASSES.index(first) :] if fuse or each is not cut_regions]
