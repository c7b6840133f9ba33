"""The step's ops from a head to the last use of its logits, and the loop that each must follow."""

import collections
import dataclasses
import math
from collections.abc import Hashable
from typing import Any

from onerank.graph.failures import failing_alone
from onerank.graph.ir import Formula, Graph, Op, Value, leaves, needs
from onerank.ops.basic import SUSPEND


class Index:
    """Where a graph makes, writes and uses each tensor."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.history: dict[Hashable, list[int]] = collections.defaultdict(list)  # the ops that make or write a storage
        self.failing = set() if graph.uses_gpu else failing_alone(graph)  # on a GPU a bad label ends the process
        self.last_use: dict[Value, int] = {}
        self.barriers = [at for at, op in enumerate(graph.ops) if op.is_barrier]
        self.suspended_at = next((at for at in self.barriers if graph.ops[at].target is SUSPEND), math.inf)
        for at, op in enumerate(graph.ops):
            self.last_use.update((each.base, at) for each in op.tensor_operands)
            for each in op.writes:
                self.history[each].append(at)
        results = leaves([graph.outputs, *(op.args for op in graph.ops if op.target is SUSPEND)])
        self.returned = {each.base for each in results if isinstance(each, Value)}

    def maker(self, value: Value) -> Op | None:
        """None for an input, and for a tensor that is written again."""
        ops = [self.graph.ops[at] for at in self.history.get(value, ())]
        return ops[0] if len(ops) == 1 and value in ops[0].values else None


@dataclasses.dataclass(frozen=True)
class Write:
    position: int
    level: int


class Window:
    """An op of level `n` runs after loop `n - 1` and before loop `n`. Those of one level keep their order."""

    def __init__(self) -> None:
        self.ops: list[tuple[int, Op]] = []
        self.floor = 0  # the level of the caller's backward pass, once that has begun
        self.checked = 0  # the level by which a bad batch has raised, and before which no collective starts
        self.made: dict[Hashable, int] = {}  # from which level on each storage and symbol has its latest value
        self.writes: dict[Hashable, list[Write]] = collections.defaultdict(list)
        self._read: dict[Hashable, int] = {}
        self._ordered = 0  # of the last collective or opaque op

    def add(self, op: Op, position: int) -> None:
        keeps_order = op.is_opaque or op.communicates
        after = [*(self.made.get(each, 0) for each in op.reads), *(self._read.get(each, 0) for each in op.writes)]
        level = max(self.floor, self._ordered * keeps_order, self.checked * op.communicates, *after)
        if op.target is SUSPEND:
            self.floor = level = max([level, self._ordered, *self.made.values(), *self._read.values()])
        self.ops.append((level, op))
        self.made.update(dict.fromkeys(op.writes, level))
        self._read.update((each, max(level, self._read.get(each, 0))) for each in op.reads)
        self._ordered = level if keeps_order else self._ordered
        for each in op.written:
            self.writes[each.storage].append(Write(position, level))

    def level_of(self, *things: Any) -> int:
        """From which on the tensors, terms and formulas among them are ready."""
        operands = (each for each in leaves(things) if isinstance(each, Value | Formula))
        return max((self.made.get(each, 0) for one in operands for each in needs(one) | one.symbols), default=0)
