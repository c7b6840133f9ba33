"""Cuts a trace into entry points. Each takes over what it needs of the ops that ran before it."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from onerank.capture.session import Trace
from onerank.graph.ir import Graph, Symbol, Value, as_output, needs, variables_of
from onerank.lower.passes.dead_code import prune
from onerank.lower.passes.frees import taking_over
from onerank.lower.passes.order import Pass, run_passes
from onerank.ops.basic import SUSPEND
from onerank.program.program import BACKWARD, Entry

Variables = dict[str, Value | Symbol]


def whole_graph(trace: Trace, passes: Iterable[Pass]) -> Graph:
    """Before the cut, `passes` see both a forward pass and its backward pass."""
    return run_passes(taking_over(trace.graph, list(trace.earlier.values())), passes)


def entry_points(trace: Trace, whole: Graph) -> list[tuple[Entry, Graph]]:
    ops = whole.ops[bool(trace.earlier) :]
    whole = dataclasses.replace(whole, ops=ops, symbols=trace.graph.symbols)
    cut = next((at for at, op in enumerate(ops) if op.target is SUSPEND), None)
    if cut is None:
        return [_entry_point(trace.entries[0], whole, trace.earlier)]
    saveable = trace.earlier | {f"saved {name}": each for name, each in variables_of(ops[:cut]).items()}
    second = dataclasses.replace(whole, ops=ops[cut + 1 :], name=BACKWARD)
    backward = _entry_point(trace.entries[1], second, saveable | trace.given)
    saved, entry = tuple(name for name in backward[0].carried if name in saveable), trace.entries[0]
    assert entry.differentiable
    entry = dataclasses.replace(entry, differentiable=dataclasses.replace(entry.differentiable, saved=saved))
    outputs = [*ops[cut].args[0], *(as_output(saveable[name]) for name in saved)]
    return [_entry_point(entry, dataclasses.replace(whole, ops=ops[:cut], outputs=outputs), trace.earlier), backward]


def _entry_point(entry: Entry, graph: Graph, available: Variables) -> tuple[Entry, Graph]:
    graph = prune(graph)
    operands = [*graph.outputs, *(each for op in graph.ops for each in op.operands)]
    used: set[Any] = {each.base for each in operands if isinstance(each, Value)}
    used.update(*(op.reads for op in graph.ops), *(needs(each) | each.symbols for each in graph.outputs))
    carried = {name: each for name, each in available.items() if each in used}
    return dataclasses.replace(entry, carried=tuple(carried)), taking_over(graph, list(carried.values()))
