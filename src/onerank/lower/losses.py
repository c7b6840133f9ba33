"""Finds a linear head whose logits only go into a cross entropy, and computes both, with their gradients, in chunks.

The gradients are linear in the loss's own, so the backward pass only scales them.
"""

import collections
import contextlib
import dataclasses
from typing import Any

import torch

import onerank.spmd.operators  # noqa: F401
from onerank.graph.ir import Graph, Op, Value
from onerank.lower.prune import prune

aten = torch.ops.aten
_FEWEST_BYTES = 2**24  # of logits that are worth it
_RESHAPES = ("view", "_unsafe_view", "alias", "detach")


class _NoMatch(Exception):
    pass


def _require(condition: Any) -> None:
    if not condition:
        raise _NoMatch


def chunk_losses(graph: Graph) -> Graph:
    losses = [op for op in graph.ops if op.target is aten.nll_loss_forward.default]
    if not losses:
        return graph
    matcher, replacements = _Matcher(graph), dict[Op, list[Op]]()
    for loss in losses:
        with contextlib.suppress(_NoMatch):
            replacements |= matcher.replacements(loss)
    return prune(dataclasses.replace(graph, ops=[each for op in graph.ops for each in replacements.get(op, [op])]))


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


def _whole(value: Value, like: Value) -> Value:
    """The tensor that `value` reshapes, with all its rows."""
    _require(value.shape[-1:] == like.shape[-1:])
    while value.view:
        _require(value.view.traits and value.view.traits.family in _RESHAPES)
        value = value.view.args[0]
    return value


class _Matcher:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._makers = graph, {value: op for op in graph.ops for value in op.values}
        self._users: dict[Value, list[Op | None]] = collections.defaultdict(list)  # None is the graph's result
        for user, operands in (*((op, op.operands) for op in graph.ops), (None, graph.outputs)):
            for base in dict.fromkeys(each.base for each in operands if isinstance(each, Value)):
                self._users[base].append(user)

    def replacements(self, loss: Op) -> dict[Op, list[Op]]:
        scores, target, class_weights, reduction, ignored = loss.args
        _require(class_weights is None and reduction and target.dtype == torch.int64 and len(scores.shape) == 2)
        softmax = self._maker(_whole(scores, scores), aten._log_softmax.default)
        _require(softmax.args[1] in (1, -1) and softmax.values[0].shape == scores.shape)
        head = self._head(softmax)
        *bias, x, weight = head.args
        _require(not head.kwargs and all(each.shape == weight.shape[1:] for each in bias))
        _require(
            x.dtype != torch.float16 and (scores.nbytes or 0) >= _FEWEST_BYTES and x.nbytes and x.shape[0] >= x.shape[1]
        )
        between = self._graph.ops[self._graph.ops.index(head) : self._graph.ops.index(loss)]
        _require(not any(value.storage in head.reads for op in between for value in op.written))
        upstream, products = self._backward(loss, softmax, head)
        wanted = [self._gradient_of(op, gradient, x, weight) for op, gradient in products]
        shapes = x.shape, weight.shape[::-1], weight.shape[1:]
        gradients = [Value(shape, (*shape[1:], 1), x.dtype, x.device) for shape in shapes]
        wants = [any(which == at for which, _ in wanted) for at in range(3)]
        arguments = x, weight, next(iter(bias), None), target, reduction, ignored, wants
        wide = [Value((), (), torch.promote_types(x.dtype, torch.float32), x.device) for _ in loss.results]
        results: list[Any] = [*wide, *gradients]
        found = {
            loss: [Op(torch.ops.onerank.linear_cross_entropy.default, arguments, {}, results, True, origin=loss.origin)]
        }
        found[loss] += [
            Op(aten._to_copy.default, (source,), {"dtype": result.dtype}, [result], origin=loss.origin)
            for source, result in zip(wide, loss.results)
            if isinstance(result, Value)
        ]
        for (op, _), (which, is_transposed) in zip(products, wanted):
            source = _view(gradients[which], op.values[0], is_transposed)
            found[op] = [Op(aten.mul.Tensor, (source, upstream), results=op.results, origin=op.origin)]
        return found

    def _maker(self, value: Value, *targets: Any) -> Op:
        _require(value in self._makers and self._makers[value].target in targets)
        return self._makers[value]

    def _only_user(self, op: Op) -> Op:
        user, *others = self._users[op.values[0]] or [None]
        _require(user and not others)
        return user  # type: ignore[return-value]

    def _head(self, softmax: Op) -> Op:
        logits = softmax.args[0]
        op = self._maker(_whole(logits, logits), aten.mm.default, aten.addmm.default, aten._to_copy.default)
        _require(self._only_user(op) is softmax)
        if op.target is aten._to_copy.default:
            cast, op = op, self._maker(_whole(op.args[0], logits), aten.mm.default, aten.addmm.default)
            _require(
                self._only_user(op) is cast and logits.dtype == torch.float32 and logits.device == op.values[0].device
            )
        _require(op.values[0].shape == logits.shape and op.values[0].dtype.itemsize <= logits.dtype.itemsize)
        return op

    def _backward(self, loss: Op, softmax: Op, head: Op) -> tuple[Value, list[tuple[Op, Value]]]:
        """The loss's gradient, and each op that uses the gradient of the logits, with the operand that is that."""
        _require(len(users := self._users[softmax.values[0]]) == 3 and all(users))
        _, first, second = (each for each in users if each)
        _require(
            (first.target, second.target) == (aten.nll_loss_backward.default, aten._log_softmax_backward_data.default)
        )
        _require(
            first.args[2:6] == loss.args[1:] and self._only_user(first) is second and second.args[0] is first.values[0]
        )
        last = second
        if softmax.args[0].dtype != head.values[0].dtype:
            last = self._only_user(second)
            _require(last.target is aten._to_copy.default and _whole(last.args[0], softmax.args[0]) is second.values[0])
        gradient, products = last.values[0], []
        for op in self._users[gradient]:
            _require(
                op and op.target in (aten.mm.default, aten.sum.dim_IntList) and gradient.dtype == head.values[0].dtype
            )
            assert op
            products.append((op, next(each for each in op.args if getattr(each, "base", None) is gradient)))
        later = self._graph.ops[self._graph.ops.index(first) :]
        _require(not any(value.storage == first.args[0].storage for op in later for value in op.written))
        return first.args[0], products

    @staticmethod
    def _gradient_of(op: Op, gradient: Value, x: Value, weight: Value) -> tuple[int, bool]:
        """Which of the three gradients the op gives, and whether transposed."""
        is_transposed = False
        while gradient.view and gradient.view.target is aten.t.default:
            gradient, is_transposed = gradient.view.args[0], not is_transposed
        _require(_whole(gradient, weight) and gradient.shape == (x.shape[0], weight.shape[1]))
        if op.target is aten.sum.dim_IntList:
            _require(not is_transposed and op.args[1] == [0] and not op.kwargs)
            return 2, False
        is_left = op.args[0].base is gradient.base
        other = _form(op.args[1]) if is_left else _transposed(_form(op.args[0]))  # as if the gradient stood on the left
        is_for_weight = is_transposed == is_left
        _require(other == (_form(x) if is_for_weight else _transposed(_form(weight))))
        return int(is_for_weight), not is_left


def _view(source: Value, like: Value, is_transposed: bool) -> Value:
    view = dataclasses.replace(
        source, shape=like.shape, strides=source.strides[::-1] if is_transposed else like.strides
    )
    view.view = (
        Op(aten.t.default, (source,), results=[view])
        if is_transposed
        else Op(aten.view.default, (source, list(like.shape)), results=[view])
    )
    return view
