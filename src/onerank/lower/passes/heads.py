"""Finds the product that makes a model's logits, and the products that use their gradient, for the passes on losses."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch

from onerank.graph.ir import Graph, Op, Value
from onerank.lower.passes.dead_code import prune

aten = torch.ops.aten
_FEWEST_BYTES = 2**24  # of logits that are worth it
_RESHAPES = ("view", "_unsafe_view", "alias", "detach")
Replacements = dict[Op, list[Op]]


class _NoMatch(Exception):
    pass


def require(condition: Any) -> None:
    if not condition:
        raise _NoMatch


class Uses:
    """Which op makes each tensor of a graph, and which ones use it. A question with no answer ends the match."""

    def __init__(self, graph: Graph) -> None:
        self.ops, self._makers = graph.ops, {value: op for op in graph.ops for value in op.values}
        self._users: dict[Value, list[Op]] = collections.defaultdict(list)
        self._returned = {each.base for each in graph.outputs if isinstance(each, Value)}
        for op in graph.ops:
            for base in dict.fromkeys(each.base for each in op.operands if isinstance(each, Value)):
                self._users[base].append(op)

    def maker(self, value: Value, *targets: Any) -> Op:
        require(value in self._makers and self._makers[value].target in targets)
        return self._makers[value]

    def users(self, op: Op) -> list[Op]:
        require(op.values and op.values[0] not in self._returned)
        return self._users[op.values[0]]

    def users_are(self, op: Op, *targets: Any) -> list[Op]:
        require(tuple(each.target for each in self.users(op)) == targets)
        return self.users(op)

    def between(self, first: Op, last: Op) -> list[Op]:
        return self.ops[self.ops.index(first) + 1 : self.ops.index(last)]

    def require_unwritten(self, values: Iterable[Value | None], first: Op, last: Op) -> None:
        storages = {each.storage for each in values if each}
        require(not any(value.storage in storages for op in self.between(first, last) for value in op.written))


def replace_matches(graph: Graph, target: Any, match: Callable[[Uses, Op], Replacements]) -> Graph:
    """Tries `match` on each op that calls `target`."""
    if not (candidates := [op for op in graph.ops if op.target is target]):
        return graph
    uses, found = Uses(graph), Replacements()
    for op in candidates:
        with contextlib.suppress(_NoMatch):
            found |= match(uses, op)
    if not found:
        return graph
    return prune(dataclasses.replace(graph, ops=[each for op in graph.ops for each in found.get(op, [op])]))


def op_for(replaced: Op, target: Any, args: tuple[Any, ...], *results: Value, **kwargs: Any) -> Op:
    return Op(target, args, kwargs, [*results], len(results) > 1, origin=replaced.origin)


@dataclasses.dataclass
class HeadGradients:
    """Of a head's input, its transposed weight and its bias, for one op to make."""

    values: list[Value]
    wants: list[bool]
    equals: dict[Op, Value]  # for each product of the backward pass, a view that holds its result


@dataclasses.dataclass
class Head:
    """The logits are `x @ weight + bias`, perhaps cast to float32."""

    op: Op
    x: Value
    weight: Value
    bias: Value | None

    @staticmethod
    def of(uses: Uses, logits: Value, users: list[Op]) -> "Head":
        """Nothing but `users` may use the logits."""
        op = uses.maker(whole(logits), aten.mm.default, aten.addmm.default, aten._to_copy.default)
        require(uses.users(op) == users and (logits.nbytes or 0) >= _FEWEST_BYTES)
        if op.target is aten._to_copy.default:
            cast, op = op, uses.maker(whole(op.args[0]), aten.mm.default, aten.addmm.default)
            require(uses.users(op) == [cast] and logits.dtype == torch.float32 and logits.device == op.values[0].device)
        *bias, x, weight = op.args
        require(op.values[0].shape == logits.shape and x.dtype.itemsize <= logits.dtype.itemsize)
        require(not op.kwargs and all(each.shape == weight.shape[1:] for each in bias))
        require(x.dtype != torch.float16 and x.nbytes and x.shape[0] >= x.shape[1])
        return Head(op, x, weight, next(iter(bias), None))

    @property
    def operands(self) -> tuple[Value, Value, Value | None]:
        return self.x, self.weight, self.bias

    def gradients(self, uses: Uses, last: Op) -> HeadGradients:
        """`last` makes the gradient of the logits."""
        if last.values[0].dtype != self.x.dtype:
            before, (last,) = last, uses.users_are(last, aten._to_copy.default)
            require(whole(last.args[0]) is before.values[0] and last.values[0].dtype == self.x.dtype)
        shapes = self.x.shape, self.weight.shape[::-1], self.weight.shape[1:]
        found = HeadGradients(
            [Value(each, (*each[1:], 1), self.x.dtype, self.x.device) for each in shapes], [False] * 3, {}
        )
        for op in uses.users(last):
            require(op.target in (aten.mm.default, aten.sum.dim_IntList))
            uses.require_unwritten(self.operands, self.op, op)
            operand = next(each for each in op.args if getattr(each, "base", None) is last.values[0])
            which, is_transposed = self._gradient_of(op, operand)
            found.wants[which], found.equals[op] = True, _view(found.values[which], op.values[0], is_transposed)
        return found

    def _gradient_of(self, op: Op, gradient: Value) -> tuple[int, bool]:
        """Which of the three gradients the op gives, and whether transposed."""
        is_transposed = False
        while gradient.view and gradient.view.target is aten.t.default:
            gradient, is_transposed = gradient.view.args[0], not is_transposed
        require(whole(gradient) and gradient.shape == self.op.values[0].shape)
        if op.target is aten.sum.dim_IntList:
            require(not is_transposed and op.args[1] == [0] and not op.kwargs)
            return 2, False
        is_left = op.args[0].base is gradient.base
        other = _form(op.args[1]) if is_left else _transposed(_form(op.args[0]))  # as if the gradient stood on the left
        is_for_weight = is_transposed == is_left
        require(other == (_form(self.x) if is_for_weight else _transposed(_form(self.weight))))
        return int(is_for_weight), not is_left


def whole(value: Value) -> Value:
    """The tensor that `value` reshapes, with all its elements in their order."""
    while value.view:
        require(value.view.traits and value.view.traits.family in _RESHAPES)
        value = value.view.args[0]
    return value


def _form(value: Value) -> tuple[Any, bool]:
    """What a matrix is a view of, and whether it is transposed. Equal for any two ways to take the same elements."""
    if value.view is None:
        return value.twin or value, False
    source, is_transposed = _form(value.view.args[0])
    if value.view.target is aten.t.default:
        return source, not is_transposed
    if value.view.target in (aten.alias.default, aten.detach.default):
        return source, is_transposed
    return (source, is_transposed, value.view.target, repr(value.view.args[1:]), value.view.results.index(value)), False


def _transposed(form: tuple[Any, bool]) -> tuple[Any, bool]:
    return form[0], not form[1]


def _view(source: Value, like: Value, is_transposed: bool) -> Value:
    if is_transposed:
        return view_of(source, like.shape, source.strides[::-1], aten.t.default)
    return view_of(source, like.shape, like.strides, aten.view.default, list(like.shape))


def view_of(source: Value, shape: tuple[Any, ...], strides: tuple[Any, ...], target: Any, *args: Any) -> Value:
    view = Value(shape, strides, source.dtype, source.device, is_aligned=source.is_aligned)
    view.view = Op(target, (source, *args), results=[view])
    return view
