"""Copies runs of ops into graphs of their own, under names that do not depend on where they stood."""

import dataclasses
import re
from collections.abc import Hashable, Sequence
from typing import Any

from onerank.graph.ir import Formula, Graph, Op, Subgraph, Symbol, Value, rewritten


@dataclasses.dataclass(frozen=True)
class Body:
    ops: Sequence[Op]
    outputs: Sequence[Value | None]
    arguments: Sequence[Value] = ()


class Extraction:
    """Each graph takes its body's own arguments, and then all that any of the bodies uses from outside.

    Without `takes_sizes`, the symbols in its tensors' sizes are not among that.
    """

    def __init__(self, bodies: Sequence[Body], also_takes: Sequence[Value] = (), takes_sizes: bool = True) -> None:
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

    def _copy(self, body: Body, also_takes: Sequence[Value]) -> Body:
        self._copies = dict(self.tensors)
        arguments = list(map(self._result, body.arguments))
        for each in also_takes:
            self._operand(each)
        ops = [rewritten(op, self._operand, self._result) for op in body.ops]
        return Body(ops, list(map(self._operand, body.outputs)), arguments)

    def _graph(self, body: Body) -> Graph:
        inputs = {f"a{number}": value for number, value in enumerate((*body.arguments, *self.tensors.values()))}
        outputs: list[Any] = list(body.outputs)
        return Graph(inputs, [*self.ints.values(), *self.floats.values()], [], {}, list(body.ops), outputs)

    def _operand(self, thing: Any) -> Any:
        if isinstance(thing, Formula):
            return self._formula(thing)
        if isinstance(thing, Value) and thing not in self._copies:
            if thing.view and thing.storage in self._inside:
                rewritten(thing.view, self._operand, self._result)
            else:  # a view of something that the ops only read is taken outside
                self.tensors[thing] = self._result(thing)
        return self._copies[thing] if isinstance(thing, Value) else thing

    def _result(self, value: Value) -> Value:
        shape, strides = (
            tuple(map(self._operand, sizes)) if self._takes_sizes else sizes for sizes in (value.shape, value.strides)
        )
        self._copies[value] = Value(
            shape, strides, value.dtype, value.device, is_aligned=_loads_vectors(value), is_negated=value.is_negated
        )
        return self._copies[value]

    def _formula(self, formula: Formula) -> Formula:
        if formula.is_float:
            return Formula.of(self.floats.setdefault(formula, Symbol(f"f{len(self.floats)}", float)))
        outer = {symbol.name: symbol for symbol in formula.symbols}

        def rename(found: re.Match[str]) -> str:
            if found[0] not in outer:
                return found[0]
            return self.ints.setdefault(outer[found[0]], Symbol(f"s{len(self.ints)}", outer[found[0]].kind)).name

        text = re.sub(r"[a-z_]+\d*", rename, formula.text)
        return Formula(text, frozenset(self.ints[symbol] for symbol in formula.symbols))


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
            return thing.graph.name if isinstance(thing, Subgraph) else getattr(thing, "type", None) or repr(thing)
        if thing in numbers:
            return f"v{numbers[thing]}"
        numbers[thing] = len(numbers)
        layout = thing.shape, thing.strides, thing.is_aligned, thing.is_negated
        return text((layout, thing.dtype, thing.device, thing.view))

    return text((list(graph.inputs.values()), graph.symbols, graph.ops, graph.outputs))
