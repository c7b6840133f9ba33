"""What must hold of a graph after every pass. The tests check it each time that they lower a step."""

from typing import Any

from onerank.graph import ir
from onerank.graph.ir import Formula, Graph, Handle, Op, Value, leaves
from onerank.ops import basic


class InvalidGraph(AssertionError):
    pass


def verify(graph: Graph, before: Graph | None = None) -> None:
    """`before` is the graph that a pass was given."""
    _verify_variables(graph)
    if before and (now := _collectives(graph)) != (then := _collectives(before)):
        raise InvalidGraph(f"the collectives were {then}, and are now {now}")


def _verify_variables(graph: Graph) -> None:
    """Each is defined before it is used, and not used once freed. Each collective is waited for once."""
    defined: set[Any] = {*graph.inputs.values(), *graph.constants, *graph.symbols}
    under_way: dict[Handle, Op] = {}

    def require(operand: Any, user: str) -> None:
        if isinstance(operand, Formula):
            for symbol in operand.symbols - defined:
                raise InvalidGraph(f"{user} uses the symbol {symbol.name}, which is not defined")
        elif isinstance(operand, Value | Handle) and operand not in defined:
            if not isinstance(operand, Value) or operand.view is None:
                raise InvalidGraph(f"{user} uses a variable that is not defined, not waited for, or freed")
            for each in operand.view.operands:
                require(each, user)

    for position, op in enumerate(graph.ops):
        user = f"op {position} ({op.target})"
        for operand in leaves((op.args, op.kwargs, op.seed)):
            require(operand, user)
        if any(value.storage in each.reads for value in op.written for each in under_way.values()):
            raise InvalidGraph(f"{user} writes to the input of a collective that is under way")
        match op.target:
            case basic.WAIT if under_way.pop(op.args[0], None) is None:
                raise InvalidGraph(f"{user} waits for a collective twice")
            case basic.FREE:
                defined -= set(op.args)
            case ir.Call(function):
                _verify_variables(function.graph)
        under_way.update({each: op for each in op.results if isinstance(each, Handle)})
        defined.update(op.results, (each.symbol for each in op.sizes))
    for output in graph.outputs:
        require(output, "the result")
    if under_way:
        raise InvalidGraph(f"nothing waits for {[op.target for op in under_way.values()]}")


def _collectives(graph: Graph) -> list[tuple[str, str]]:
    """In order, with a bucket counted as its members."""
    found = []
    for op in graph.ops:
        if op.callee:
            found += _collectives(op.callee.graph)
        elif op.collective:
            kind = op.collective.kind.removesuffix("_bucket")
            found += [(kind, op.collective.group)] * (1 if kind == op.collective.kind else len(op.args[0]))
    return found
