"""Estimates a program's peak memory, by following its allocations and frees."""

import collections
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from onerank.graph.ir import Formula, Graph, Op, Role, Value
from onerank.ops.basic import FREE, PACK, SENT_ALONE_BYTES, WAIT
from onerank.ops.chunks import IN_CHUNKS
from onerank.program.program import Memory
from onerank.signature.position import FORMULA_NAMES, evaluate


def estimate_memory(graphs: list[Graph], functions: Mapping[str, Graph], symbols: Mapping[str, Any]) -> Memory:
    """The graphs and their functions have been through every pass. A size that depends on data counts as 1."""
    sizes = _Sizes(collections.ChainMap(dict(symbols), FORMULA_NAMES, collections.defaultdict(lambda: 1)), functions)
    inputs = {value.storage: value for graph in graphs for value in graph.inputs.values()}
    return Memory(sizes.total(inputs.values()), max(map(sizes.peak, graphs)))


class _Sizes:
    def __init__(self, symbols: Mapping[str, Any], functions: Mapping[str, Graph]) -> None:
        self._symbols, self._functions = symbols, functions
        self._block_peak = functools.cache(self._peak_of_block)

    def total(self, values: Iterable[Any]) -> int:
        tensors = (each for each in values if isinstance(each, Value))
        return sum(each.dtype.itemsize * math.prod(map(self._size, each.shape)) for each in tensors)

    def _size(self, size: int | Formula) -> int:
        return evaluate(size.text, self._symbols) if isinstance(size, Formula) else size

    def peak(self, graph: Graph, held_by_caller: Collection[Any] = ()) -> int:
        variables: dict[Any, set[Any]] = {}  # that keep each allocation alive
        in_flight: dict[Any, int] = {}
        become_results: dict[Any, int] = {}  # of the bytes in flight
        held = peak = 0
        packed: tuple[Value, ...] = ()
        for op in graph.ops:
            if op.callee and op.callee.role is Role.BLOCK:
                kept = tuple(bool(each.view or variables.get(each, True)) for each in packed)
                peak, packed = max(peak, held + sum(in_flight.values()) + self._block_peak(op.callee.name, kept)), ()
            elif op.target is PACK:
                packed = op.args
            for value in op.values:
                if not value.view and value not in variables and value not in held_by_caller:
                    variables[value], held = set(), held + self.total([value])
                variables.get(value.base, set()).add(value)
            if op.collective:
                in_flight[op.results[0]] = self._buffers(op)
                become_results[op.results[0]] = self._not_copied_out(op)
            same = become_results.pop(op.args[0]) if op.target is WAIT else 0
            peak = max(peak, held + sum(in_flight.values()) + self._temporary(op) - same)
            if op.target is WAIT:
                del in_flight[op.args[0]]
            for freed in op.operands if op.target is FREE else ():
                if isinstance(freed, Value) and (holders := variables.get(freed.base)):
                    holders.discard(freed)
                    held -= 0 if holders else self.total([freed.base])
        return peak

    def _peak_of_block(self, name: str, kept: tuple[bool, ...]) -> int:
        """`kept` tells of each operand whether the caller still holds it."""
        graph = self._functions[name]
        return self.peak(graph, set(itertools.compress(graph.ops[0].results, kept)))

    def _buffers(self, op: Op) -> int:
        """What a collective holds until it is waited for: see `runtime.groups`."""
        sent, received = self.total(op.operands), self.total(op.awaited)
        assert op.collective
        if dtype := op.kwargs.get("dtype"):
            sent = sum(self.total([each]) // each.dtype.itemsize for each in op.args[0]) * dtype.itemsize
        if op.collective.kind.startswith("reduce_scatter"):
            return 2 * sent if op.awaited[0].device == "cpu" else sent + received
        return sent + received if op.collective.kind.startswith(("all_gather", "all_to_all")) else sent

    def _not_copied_out(self, op: Op) -> int:
        assert op.collective
        if not op.collective.kind.endswith("_bucket") or op.kwargs.get("may_share"):
            return self.total(op.awaited)
        sizes = (self.total([each]) for each in op.awaited if "gather" in op.collective.kind)
        return sum(each for each in sizes if each >= SENT_ALONE_BYTES)

    def _temporary(self, op: Op) -> int:
        if op.callee and op.callee.role is Role.REGION:  # it gives new values for what it writes
            return self.total(set(op.written))
        if op.target is IN_CHUNKS:
            body = self._functions[op.args[0].name]
            rows = {body.symbols[1].name: self._size(op.args[2])}
            return _Sizes(collections.ChainMap(rows, self._symbols), self._functions).peak(body)  # type: ignore[arg-type]
        return 0
