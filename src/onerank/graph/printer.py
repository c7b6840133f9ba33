"""Prints a graph as a Python function. That text is what users read, and what a loaded program runs."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from onerank.errors import Refusal
from onerank.graph.ir import CHECK, EXCHANGE, Formula, Graph, Op, Value

# A collective keeps its input alive until it is waited for, so only so much may be under way.
_MOST_BYTES_IN_FLIGHT = 8 * 2**20
_MOST_IN_FLIGHT = 8


@dataclasses.dataclass
class _Statement:
    text: str
    names: list[str]  # the local tensors that it uses or defines


def as_python(graph: Graph, name: str, to_run: bool = False) -> str:
    """With `to_run`, the text also frees each tensor after its last use, and holds results to their traced layout."""
    return _Printer(graph, to_run).function(name)


class _Printer:
    def __init__(self, graph: Graph, to_run: bool) -> None:
        self._graph, self._to_run = graph, to_run
        self._names = {value: name for name, value in graph.inputs.items()}
        self._names.update({value: f"constant{number}" for number, value in enumerate(graph.constants)})
        self._given = set(self._names.values())
        self._numbers = itertools.count()
        self._statements: list[_Statement] = []
        self._in_flight: dict[Op, str] = {}

    def function(self, name: str) -> str:
        for op in self._graph.ops:
            self._op(op)
        for op in list(self._in_flight):
            self._wait(op)
        used: list[str] = []
        self._statements.append(_Statement(f"return {self._text(list(self._graph.outputs), used)}", used))
        parameters = [*self._graph.inputs, *self._graph.symbols, *self._graph.groups]
        header = ", ".join(parameters) if len(parameters) < 8 else "".join(f"\n    {p}," for p in parameters) + "\n"
        return f"def {name}({header}):\n" + "".join(f"    {line}\n" for line in self._lines())

    def _lines(self) -> list[str]:
        lines: list[str] = []
        later = set(self._given)
        for statement in reversed(self._statements):
            last_uses = [name for name in dict.fromkeys(statement.names) if name not in later]
            if last_uses and lines and self._to_run:
                lines.append(f"del {', '.join(last_uses)}")
            lines.append(statement.text)
            later.update(last_uses)
        return lines[::-1]

    def _op(self, op: Op) -> None:
        if any(value in self._names for value in op.values):  # a view that an earlier use has taken
            return
        changed = {value.storage for value in op.written}
        for other in [each for each in self._in_flight if not changed.isdisjoint(each.reads)]:
            self._wait(other)
        for other in [each for each in self._in_flight if op.is_barrier and each.target != EXCHANGE]:
            self._wait(other)
        if op.group and op.target != EXCHANGE:
            self._make_room()
        used: list[str] = []
        arguments = [self._text(each, used) for each in op.args]
        arguments += [f"{key}={self._text(each, used)}" for key, each in op.kwargs.items()]
        if op.target == CHECK:
            self._statements.append(_Statement(f"check({arguments[0]}, {op.args[0].text!r})", used))
        elif op.group:
            self._in_flight[op] = handle = f"w{next(self._numbers)}"
            call = f"{op.group}.{op.target}({', '.join(arguments)})"
            self._statements.append(_Statement(f"{handle} = {call}", [*used, handle]))
        else:
            function = op.traits.name if op.traits else op.target.name
            function = f"ops.{function}" if op.traits and op.traits.namespace != "aten" else function
            if op.seed:
                function, arguments = "seeded", [self._text(op.seed, used), function, *arguments]
            self._assign(op, f"{function}({', '.join(arguments)})", used)

    def _assign(self, op: Op, call: str, used: list[str]) -> None:
        self._names.update({value: f"v{next(self._numbers)}" for value in op.values})
        targets = [self._names[each] if isinstance(each, Value) else each or "_" for each in op.results]
        defined = [name for name, each in zip(targets, op.results) if not isinstance(each, str)]
        if set(targets) <= {"_"}:
            self._statements.append(_Statement(call, used))
            return
        target = f"[{', '.join(targets)}]" if op.returns_many else targets[0]
        self._statements.append(_Statement(f"{target} = {call}", [*used, *defined]))
        for symbol, value, accessor in op.sizes:
            self._statements.append(_Statement(f"{symbol} = {self._names[value]}.{accessor}", [self._names[value]]))
        for value in op.values if self._to_run and op.traits else ():
            if value.shape and not value.view:
                name, layout = self._names[value], self._text((value.strides, value.dtype), [])
                self._statements.append(_Statement(f"{name} = conform({name}, *{layout})", [name]))

    def _wait(self, op: Op) -> None:
        handle = self._in_flight.pop(op)
        self._assign(op, f"{handle}.wait()", [handle])

    def _make_room(self) -> None:
        waiting = [op for op in self._in_flight if op.target != EXCHANGE]  # a send may await our later receive
        while len(waiting) >= _MOST_IN_FLIGHT or sum(map(_bytes_held, waiting)) > _MOST_BYTES_IN_FLIGHT:
            self._wait(waiting.pop(0))

    def _name(self, value: Value) -> str:
        if value not in self._names:
            if value.view:
                self._op(value.view)
            else:
                self._wait(next(op for op in self._in_flight if value in op.writes))
        return self._names[value]

    def _text(self, thing: Any, used: list[str]) -> str:
        match thing:
            case Value():
                used.append(name := self._name(thing))
                return name
            case Formula():
                return thing.text
            case list():
                return f"[{', '.join(self._text(each, used) for each in thing)}]"
            case tuple():
                return f"({', '.join(self._text(each, used) for each in thing)}{',' * (len(thing) == 1)})"
            case dict():
                return "{" + ", ".join(f"{key!r}: {self._text(each, used)}" for key, each in thing.items()) + "}"
        return literal(thing)


def _bytes_held(op: Op) -> int:
    tensors: Sequence[Hashable] = [*op.operands, *op.values]
    sizes = [each.nbytes for each in tensors if isinstance(each, Value)]
    return sum(_MOST_BYTES_IN_FLIGHT // 2 if size is None else size for size in sizes)


def literal(thing: Any) -> str:
    match thing:
        case float() if not math.isfinite(thing):
            return f"float('{thing}')"
        case float():
            return repr(float(thing))
        case complex():
            return f"complex({literal(thing.real)}, {literal(thing.imag)})"
        case torch.device():  # a rank's accelerator is bound at load, so no index enters the graph
            return repr(thing.type) if thing.type in ("cpu", "meta") else "device"
        case None | int() | str() | torch.dtype() | torch.layout() | torch.memory_format():
            return repr(thing)
    raise Refusal(
        f"An operator was given a {type(thing).__name__}, which a graph cannot hold. Call it outside the step."
    )
