"""Copies runs of ops into graphs of their own, under names that do not depend on where they stood."""

import dataclasses
import re
from collections.abc import Hashable, Sequence
from typing import Any

from onerank.graph.ir import Formula, Function, Graph, Op, Symbol, Value
from onerank.graph.renamer import Renamer
from onerank.ops.definition import Definition


@dataclasses.dataclass(frozen=True)
class Body:
    ops: Sequence[Op]
    outputs: Sequence[Value | None]
    arguments: Sequence[Value] = ()


class Extraction(Renamer):
    """Each graph takes its body's own arguments, and then all that any of the bodies uses from outside.

    Without `takes_sizes`, the symbols in its tensors' sizes are not among that.
    """

    def __init__(self, bodies: Sequence[Body], also_takes: Sequence[Value] = (), takes_sizes: bool = True) -> None:
        super().__init__()
        self._takes_sizes = takes_sizes
        self._inside: set[Hashable] = {each for body in bodies for op in body.ops for each in op.writes}
        self._inside.update(*(body.arguments for body in bodies))
        self.tensors: dict[Value, Value] = {}  # outer inputs to inner ones
        self.ints: dict[Symbol, Symbol] = {}
        self.floats: dict[Formula, Symbol] = {}
        copies = [self._copy(body, also_takes) for body in bodies]
        self.graphs = list(map(self._graph, copies))

    def operands(self) -> tuple[Any, ...]:
        return *self.tensors, *map(Formula.of, self.ints), *self.floats

    def is_renamed(self, value: Value) -> bool:
        """A view of something that the ops only read is taken outside."""
        return value.storage in self._inside

    def other(self, value: Value) -> Value:
        self.tensors[value] = self.result(value)
        return self.tensors[value]

    def result(self, value: Value) -> Value:
        new = super().result(value) if self._takes_sizes else Renamer().result(value)
        self.values[value], new.is_aligned = new, _loads_vectors(value)
        return new

    def formula(self, formula: Formula) -> Formula:
        if formula.is_float:
            return Formula.of(self.floats.setdefault(formula, Symbol(f"f{len(self.floats)}", float)))
        outer = {symbol.name: symbol for symbol in formula.symbols}
        for symbol in filter(None, map(outer.get, re.findall(r"\w+", formula.text))):
            self.symbols[symbol] = Formula.of(self.ints.setdefault(symbol, Symbol(f"s{len(self.ints)}", symbol.kind)))
        return super().formula(formula)

    def _copy(self, body: Body, also_takes: Sequence[Value]) -> Body:
        self.values = dict(self.tensors)
        arguments = list(map(self.result, body.arguments))
        for each in also_takes:
            self.operand(each)
        return Body(list(map(self.copy, body.ops)), list(map(self.operand, body.outputs)), arguments)

    def _graph(self, body: Body) -> Graph:
        inputs = {f"a{number}": value for number, value in enumerate((*body.arguments, *self.tensors.values()))}
        groups = sorted({op.collective.group for op in body.ops if op.collective})
        outputs: list[Any] = list(body.outputs)
        return Graph(inputs, [*self.ints.values(), *self.floats.values()], groups, {}, list(body.ops), outputs)


def _loads_vectors(value: Value) -> bool:
    """Whether a GPU kernel gains by counting on the tensor's alignment, and is likely to be right."""
    return value.device == "cuda" and value.is_aligned and bool(value.shape)


def identity(graph: Graph) -> str:
    """Equal for two extracted graphs exactly if they compute the same."""
    numbers: dict[Value, int] = {}

    def text(thing: Any) -> str:
        if isinstance(thing, list | tuple):
            return f"[{', '.join(map(text, thing))}]"
        if isinstance(thing, Op):
            return text((thing.target, thing.args, list(thing.kwargs.items()), thing.results))
        if not isinstance(thing, Value):
            return (
                thing.name if isinstance(thing, Function | Definition) else getattr(thing, "type", None) or repr(thing)
            )
        if thing in numbers:
            return f"v{numbers[thing]}"
        numbers[thing] = len(numbers)
        layout = thing.shape, thing.strides, thing.is_aligned, thing.is_negated
        return text((layout, thing.dtype, thing.device, thing.view))

    return text((list(graph.inputs.values()), graph.symbols, graph.ops, graph.outputs))
