"""The passes, in order. Each is a function from graph to graph."""

from collections.abc import Callable, Iterable

from onerank.graph.ir import Graph
from onerank.lower.passes.buckets import bucket_collectives
from onerank.lower.passes.buffers import share_buffers
from onerank.lower.passes.dead_code import prune
from onerank.lower.passes.foreach import join_launches
from onerank.lower.passes.frees import place_frees
from onerank.lower.passes.in_place import scatter_in_place
from onerank.lower.passes.layouts import conform_layouts
from onerank.lower.passes.losses.chunking import chunk_losses
from onerank.lower.passes.needless_copies import drop_copies
from onerank.lower.passes.outlining import outline_blocks
from onerank.lower.passes.products import mark_large_products
from onerank.lower.passes.recompute import recompute
from onerank.lower.passes.regions import cut_regions, group_regions
from onerank.lower.passes.repeats import merge_quantizations
from onerank.lower.passes.schedule.scheduling import schedule_communication
from onerank.lower.passes.softmax import split_softmax
from onerank.lower.passes.waits import place_waits
from onerank.lower.passes.wide_gradients import widen_gradients

Pass = Callable[[Graph], Graph]

# The trace is cut into entry points after `recompute`, and its manifest is written after `bucket_collectives`.
# The passes after `outline_blocks` run once for each of its functions.
PASSES: tuple[Pass, ...] = (
    prune,
    chunk_losses,
    split_softmax,
    scatter_in_place,
    merge_quantizations,
    recompute,
    bucket_collectives,
    widen_gradients,
    drop_copies,
    share_buffers,
    join_launches,
    group_regions,
    schedule_communication,
    outline_blocks,
    cut_regions,
    mark_large_products,
    place_waits,
    conform_layouts,
    place_frees,
)
_ONLY_WITH_INDUCTOR: tuple[Pass, ...] = (chunk_losses, split_softmax, recompute, widen_gradients, join_launches)
_ONLY_WITH_INDUCTOR += (merge_quantizations, group_regions, cut_regions, mark_large_products)


def run_passes(graph: Graph, passes: Iterable[Pass]) -> Graph:
    for each in passes:
        graph = run_pass(each, graph)
    return graph


def run_pass(each: Pass, graph: Graph) -> Graph:
    """The tests wrap this, to verify what each pass gives."""
    return each(graph)


def passes_between(first: Pass, last: Pass = place_frees, fuse: bool = True) -> list[Pass]:
    chosen = PASSES[PASSES.index(first) : PASSES.index(last) + 1]
    return [each for each in chosen if fuse or each not in _ONLY_WITH_INDUCTOR]
