"""Makes the op that loops over the chunks, and the function that it calls for each."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from onerank.graph.extraction import identity
from onerank.graph.ir import Formula, Function, Graph, Op, Origin, Phase, Role, Symbol, Value
from onerank.graph.renamer import Renamer
from onerank.graph.storages import dense
from onerank.lower.passes.losses.formulas import Formulas
from onerank.lower.passes.losses.terms import CHUNK_ROWS, ROWS, Result, Size, Source, has_wide_rows, width_of
from onerank.ops.chunks import IN_CHUNKS
from onerank.program.program import digest

aten = torch.ops.aten
_START = Symbol("chunk_start")
_FEWEST_ROWS = {"cpu": 256, "cuda": 1024}  # with fewer, adding to the weight's gradient takes longer than the product
_ALIGNMENT = 64  # rows


def rows_at_once(rows: Size, width: int, device: str) -> int:
    """Chunks of even length, whose logits take about half the memory of the weight."""
    most = max(_FEWEST_ROWS.get(device, 1024), width // 2)
    even = most if isinstance(rows, Formula) else -(-rows // -(-rows // most))
    return -(-even // _ALIGNMENT) * _ALIGNMENT


class Loop:
    """`stored` has the terms that it reads from the step. It computes the others."""

    def __init__(self, terms: Formulas, results: list[Result], stored: Mapping[Value, Source]) -> None:
        self._device, self.results = terms.device, results
        wanted = [each for result in results for each in result.terms]
        _, needed = terms.needed_for(wanted, stored)
        self._checks = [check for mask, check in terms.checks.items() if mask in needed]
        self.ops, needed = terms.needed_for([*wanted, *self._checks], stored)
        self.sources = {term: source for term, source in stored.items() if term in needed}

    @property
    def is_wide(self) -> bool:
        return any(map(has_wide_rows, (*self.sources, *(each for op in self.ops for each in op.values))))

    def op(self, rows: Size, at_once: Size, read: Callable[[Source], Value]) -> Op:
        by_row = {term: each for term, each in self.sources.items() if each.shape is not None}
        shared = {term: each for term, each in self.sources.items() if each.shape is None}
        results = [each for each in self.results if each.cuts is not None]
        totals = [each for each in self.results if each.cuts is None]
        is_even = rows == at_once or (isinstance(rows, int) and isinstance(at_once, int) and rows % at_once == 0)
        body = self._body([*by_row, *shared], [*results, *totals], at_once, is_even)
        args = (
            *(body, rows, at_once, self._device == "cpu"),
            [(read(each), each.shape, each.cuts, term.shape[1]) for term, each in by_row.items()],
            list(map(read, shared.values())),
            [(_width(each), each.value.dtype, each.cuts, each.value.shape, each.value.strides) for each in results],
            [(each.value.shape, each.value.dtype) for each in totals],
            list(map(Formula.of, body.graph.symbols[2:])),
        )
        values: list[Any] = [each.value for each in (*results, *totals)]
        origins = [each.origin for each in self.results]
        origin = next((each for each in origins if each.phase != Phase.BACKWARD), origins[0])
        return Op(IN_CHUNKS, args, {}, values, True, origin=origin)

    def _body(self, sources: list[Value], results: list[Result], at_once: Size, is_even: bool) -> Function:
        count = dataclasses.replace(CHUNK_ROWS, typical=at_once if isinstance(at_once, int) else None)
        renamer = Renamer(symbols={CHUNK_ROWS: at_once if is_even else Formula.of(count)})
        targets = [self._target(each) for each in results]
        inputs = {f"a{at}": renamer.result(each) for at, each in enumerate((*sources, *targets))}
        ops = [renamer.copy(op) for op in (*self.ops, *map(_storing, results, targets))]
        for op in ops:  # all run at once, within the loop's own ranges
            op.origin = Origin(op.origin.line, op.origin.module, op.origin.phase)
        checks: list[Any] = [renamer.operand(each.base) for each in self._checks]
        used = {each for op in ops for each in op.reads if isinstance(each, Symbol)} - {_START, CHUNK_ROWS}
        graph = Graph(inputs, [_START, count, *sorted(used, key=lambda each: each.name)], [], {}, ops, checks)
        return Function(dataclasses.replace(graph, name=f"chunk_{digest(identity(graph))[:10]}"), Role.SUBGRAPH)

    def _target(self, result: Result) -> Value:
        if result.cuts is None:
            return dense(result.value.shape, result.value.dtype, self._device)
        return dataclasses.replace(dense((ROWS, _width(result)), result.value.dtype, self._device), is_aligned=False)


def _width(result: Result) -> Size:
    return width_of(result.terms[-1])


def _storing(result: Result, target: Value) -> Op:
    if not result.combine:
        return Op(aten.copy_.default, (target, *result.terms), {}, [None], written=(target,), origin=result.origin)
    start = Formula.of(_START) if result.cuts is None else 0
    return Op(result.combine, (target, *result.terms, start), {}, [None], written=(target,), origin=result.origin)
