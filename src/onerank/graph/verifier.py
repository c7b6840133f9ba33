"""What must hold of a graph after every pass. The tests check it each time that they lower a step."""

from collections.abc import Hashable, Sequence
from typing import Any

from onerank.graph import ir
from onerank.graph.ir import Formula, Function, Graph, Handle, Op, Value, leaves
from onerank.graph.op_types import is_typed_as, type_error
from onerank.ops import basic


class InvalidGraph(AssertionError):
    pass


def verify(graph: Graph, before: Graph | None = None) -> None:
    """`before` is the graph that a pass was given."""
    _verify_variables(graph)
    _verify_types(graph, before.ops if before else [])
    if before:
        _verify_order_of_writes(graph, before)
        now, then = (sorted(_collectives(each), key=lambda pair: pair[1]) for each in (graph, before))  # by group
        if now != then:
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


def _verify_types(graph: Graph, earlier: Sequence[Op]) -> None:
    """Of the ops that are new. A copy of an earlier one is right too, since a trace may correct a shape rule."""
    old, functions = set(earlier), dict[Function, None]()
    for position, op in enumerate(graph.ops):
        if op not in old:
            if (problem := type_error(op)) and not any(is_typed_as(op, each) for each in earlier):
                raise InvalidGraph(f"op {position} ({op.target}) of `{graph.name}` {problem}")
            functions.update(dict.fromkeys(op.functions))
    for function in functions.keys() - {each for op in earlier for each in op.functions}:
        _verify_types(function.graph, earlier)


def _verify_order_of_writes(graph: Graph, before: Graph) -> None:
    """A write in place keeps its order with every other use of that storage."""
    places: dict[Hashable, int] = {}
    for at, op in reversed(list(enumerate(graph.ops))):
        places.update(dict.fromkeys(_marks(op), at))
    written = {value.storage for op in before.ops for value in op.written}
    last_write, last_use = dict.fromkeys(written, -1), dict.fromkeys(written, -1)
    for op in before.ops:
        if (position := next((places[each] for each in _marks(op) if each in places), None)) is None:
            continue
        now = graph.ops[position]
        for storage in written.intersection(op.reads, now.reads):
            writes = storage in op.writes and storage in now.writes
            if position < (last_use if writes else last_write)[storage]:
                raise InvalidGraph(f"op {position} ({op.target}) has passed an op that uses or writes the same tensor")
            last_use[storage] = max(last_use[storage], position)
            last_write[storage] = position if writes else last_write[storage]


def _marks(op: Op) -> list[Hashable]:
    """What tells an op again after a pass, which may have copied it or put it into a function."""
    return [id(op.args)] * bool(op.args) + [each for each in op.values if not each.view]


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
