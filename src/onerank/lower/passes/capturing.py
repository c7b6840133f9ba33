"""Makes a function of each run of ops that a CUDA graph can replay. All other ops run between those functions."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from onerank.graph.ir import Call, Footprint, Formula, Function, Graph, Op, Origin, Role, Symbol, Value, needs
from onerank.ops.basic import CHECK
from onerank.program.program import MAIN
from onerank.program.sources import Number, Source
from onerank.report import log

_FEWEST_LAUNCHES = 4  # a replay, with its copies in and out, takes three


def cut_cuda_graphs(graph: Graph, sources: Mapping[str, Source]) -> Graph:
    """`sources` tells where each of the graph's symbols comes from."""
    items = list(_runs(graph, _steady_symbols(graph, sources)))
    used_later: set[Hashable] = set().union(*map(needs, graph.outputs))
    ops, count = list[Op](), sum(isinstance(each, list) for each in items)
    for item in reversed(items):
        if isinstance(item, list):
            count -= 1
            item = _call(item, f"{'' if graph.name == MAIN else f'{graph.name}_'}graph{count}", used_later)
        ops.append(item)
        used_later |= item.reads
    return dataclasses.replace(graph, ops=ops[::-1])


def _steady_symbols(graph: Graph, sources: Mapping[str, Source]) -> set[Symbol]:
    """Sizes and the rank's position, whose values each get a capture. Any other number may be new on every call."""
    sizes = {symbol for op in graph.ops for value in op.tensors for symbol in value.symbols}
    whole = (each for each in graph.symbols if each.kind in (int, bool))
    return {each for each in whole if each in sizes or not isinstance(sources[each.name], Number)}


def _runs(graph: Graph, steady: set[Symbol]) -> Iterator[Op | list[Op]]:
    """An op that cannot be captured goes ahead of the open run if it may, and otherwise ends it."""
    # A graph waits for its own collectives, which a message that is under way may hold up.
    has_messages = any(op.collective and op.collective.is_point_to_point for op in graph.ops)
    state = {value.storage for value in graph.inputs.values()}
    run, footprint, communicates = list[Op](), Footprint(), False
    for op in graph.ops:
        is_steady = all(each in steady for each in op.reads if isinstance(each, Symbol))
        if op.is_capturable and is_steady and not (has_messages and op.communicates):
            run.append(op)
            footprint.add(op)
            communicates |= op.communicates
            continue
        keeps_place = op.is_barrier or (communicates and op.communicates)
        may_raise = op.runs_a_custom_op or op.target is CHECK
        keeps_place |= may_raise and not footprint.writes.isdisjoint(state)
        if run and (keeps_place or footprint.conflicts(op)):
            log.debug("%s (%s) runs between CUDA graphs.", op.target, op.origin)
            yield from _if_worthwhile(run)
            run, footprint, communicates = [], Footprint(), False
        yield op
    yield from _if_worthwhile(run)


def _if_worthwhile(run: list[Op]) -> list[Any]:
    return [run] if _launches(run) >= _FEWEST_LAUNCHES and _inputs(run) else run


def _launches(ops: list[Op]) -> int:
    """Roughly. The regions within a block's function are only marked so far."""
    statements = {op.region or op: op.callee for op in ops}
    return sum(_launches(each.graph.ops) if each and each.role is Role.BLOCK else 1 for each in statements.values())


def _inputs(run: list[Op]) -> list[Value]:
    """Views are taken within the function, where they cost nothing."""
    made = {value for op in run for value in op.values}
    bases = (each.base for op in run for each in op.tensor_operands)
    return [each for each in dict.fromkeys(bases) if each not in made]


def _call(run: list[Op], name: str, used_later: set[Hashable]) -> Op:
    """It is a barrier, so that no collective is under way while it is captured."""
    inputs = _inputs(run)
    symbols = sorted({each for op in run for each in op.reads if isinstance(each, Symbol)}, key=lambda each: each.name)
    own = (op.callee.graph.groups if op.callee else [op.collective.group] if op.collective else [] for op in run)
    outputs: list[Any] = [value for op in run for value in op.values if value in used_later]
    named = {f"a{at}": each for at, each in enumerate(inputs)}
    function = Function(Graph(named, symbols, sorted(set().union(*own)), {}, run, outputs, name), Role.CUDA_GRAPH)
    args, written = (*inputs, *map(Formula.of, symbols)), tuple(inputs[at] for at in function.definition.writes)
    origin = Origin(phase=run[0].origin.phase)
    return Op(Call(function), args, {}, list(outputs), True, written, is_barrier=True, origin=origin)
