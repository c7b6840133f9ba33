"""Prints a graph as a Python function, one statement an op. That text is what users read, and what a program runs."""

import itertools
import math
from typing import Any

import torch

from onerank._torch.ops import Operator
from onerank.errors import Refusal
from onerank.graph import ir
from onerank.graph.ir import Formula, Graph, Handle, Op, Symbol, Value
from onerank.ops import basic
from onerank.ops.seeds import SEEDED


def as_python(graph: Graph, name: str, with_origins: bool = False) -> str:
    """The graph's waits must have been placed."""
    printer = _Printer(graph)
    lines = [printer.statement(op) + (comment(op.origin, "  ") if with_origins else "") for op in graph.ops]
    lines.append(f"return {printer.text(graph.outputs)}")
    parameters = [*graph.inputs, *(symbol.name for symbol in graph.symbols), *graph.groups]
    header = ", ".join(parameters) if len(parameters) < 8 else "".join(f"\n    {p}," for p in parameters) + "\n"
    return f"def {name}({header}):\n" + "".join(f"    {line}\n" for line in lines)


def comment(text: object, indent: str = "") -> str:
    """Whatever a user's names hold, it stays within the comment."""
    return f"{indent}# {str(text).encode('unicode_escape').decode()}" if str(text) else ""


class _Printer:
    def __init__(self, graph: Graph) -> None:
        self._names: dict[Value | Handle, str] = {value: name for name, value in graph.inputs.items()}
        self._names.update({value: f"constant{number}" for number, value in enumerate(graph.constants)})
        self._numbers = itertools.count()

    def statement(self, op: Op) -> str:
        if op.target is basic.FREE:
            return f"del {', '.join(map(self._variable, op.args))}"
        expression, targets = self._expression(op), list(map(self._variable, op.results))
        if not any(op.results):
            return expression
        return f"[{', '.join(targets)}] = {expression}" if op.returns_many else f"{targets[0]} = {expression}"

    def _expression(self, op: Op) -> str:
        arguments = [*map(self.text, op.args), *(f"{key}={self.text(each)}" for key, each in op.kwargs.items())]
        match op.target:
            case basic.WAIT:
                return f"{arguments[0]}.wait()"
            case basic.PACK:
                return f"[{', '.join(arguments)}]"
            case basic.MEASURE:
                return f"{arguments[0]}.{op.args[1]}"
            case basic.CHECK:
                return f"check({arguments[0]}, {arguments[0]!r})"
            case basic.CONFORM:
                return f"conform({arguments[0]}, {self.text(op.args[0].strides)}, {op.args[0].dtype})"
            case ir.Collective(kind, group):
                function = f"{group}.{kind}"
            case ir.Call(callee):
                function, arguments = callee.name, [*arguments, *callee.graph.groups]
            case Operator():
                function = str(op.target) if op.target.namespace == "aten" else f"ops.{op.target}"
            case _:
                function = op.definition.name
        if op.seed:
            function, arguments = SEEDED.name, [self.text(op.seed), function, *arguments]
        return f"{function}({', '.join(arguments)})"

    def _variable(self, variable: Value | Symbol | Handle | None) -> str:
        if variable is None or isinstance(variable, Symbol):
            return variable.name if variable else "_"
        if variable not in self._names:
            self._names[variable] = f"{'w' if isinstance(variable, Handle) else 'v'}{next(self._numbers)}"
        return self._names[variable]

    def text(self, thing: Any) -> str:
        match thing:
            case Value() | Handle():
                return self._names[thing]
            case Formula():
                return thing.text
            case ir.Function(graph):
                return graph.name
            case list():
                return f"[{', '.join(map(self.text, thing))}]"
            case tuple():
                return f"({', '.join(map(self.text, thing))}{',' * (len(thing) == 1)})"
            case dict():
                return "{" + ", ".join(f"{key!r}: {self.text(each)}" for key, each in thing.items()) + "}"
        return literal(thing)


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
