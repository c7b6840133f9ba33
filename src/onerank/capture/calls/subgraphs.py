"""Traces the functions that a higher-order op is given, and their gradients, into subgraphs."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from onerank._torch import ambient, autograd, ops
from onerank._torch.overrides import Overrides
from onerank._torch.tensors import without_autocast
from onerank.capture.recorder import Recorder
from onerank.graph.extraction import Body, Extraction, identity
from onerank.graph.ir import Function, Graph, Op, Role, Symbol, Value, leaves, map_leaves
from onerank.graph.liveness import live_ops
from onerank.ops.definition import Definition
from onerank.program.program import digest
from onerank.spmd.shards import strides_in_order

Tensor = torch.Tensor


class NotPure(BaseException):
    """The function does more than to compute plain tensors of known sizes."""


@dataclasses.dataclass
class Traced:
    arguments: list[Tensor]
    outputs: list[Tensor]
    body: Body


class Scope(TorchFunctionMode):
    """The functions of one op. A tensor that they capture, and that needs a gradient, gives way to a leaf."""

    def __init__(self, recorder: Recorder, is_per_score: bool = False) -> None:
        super().__init__()
        self._recorder, self._is_per_score, self._first_node = recorder, is_per_score, autograd.next_node_number()
        self._seen: dict[Value, Tensor] = {}
        self._leaves: dict[int, Tensor] = {}  # by the id of what each stands for, and by its own
        self._enclosing = [each for each in ambient.function_modes() if isinstance(each, Scope)]
        self.trainable: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(
            *map(self.stand_in, args), **{name: self.stand_in(each) for name, each in (kwargs or {}).items()}
        )

    def stand_in(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self.stand_in, value))
        if isinstance(value, DTensor):
            raise NotPure("uses a DTensor")
        if not isinstance(value, Tensor) or not value.requires_grad:
            return value
        is_inner = value.grad_fn and autograd.number_of(value.grad_fn) >= self._first_node
        if not is_inner and id(value) not in self._leaves:
            self.trainable.append(value)
            self._leaves[id(value)] = self._as_leaf(value.detach())
        return self._leaves.get(id(value), value)

    def placeholder(self, shape: Sequence[Any], dtype: torch.dtype, device: Any) -> Tensor:
        self._recorder.define_elsewhere(tensor := contiguous(self._recorder, shape, dtype, device))
        return tensor

    def trace(self, function: Callable[..., list[Tensor]], arguments: list[Tensor]) -> Traced:
        """The arguments are placeholders."""
        if torch.is_grad_enabled():
            arguments = [self._as_leaf(each) if is_differentiable(each) else each for each in arguments]
        with self._recording() as recorded, Overrides() as overrides:
            ops.call_with_stand_ins(overrides, self.stand_in)
            with self:
                outputs = function(*arguments)
            return Traced(arguments, outputs, self._body(recorded, outputs, arguments))

    def gradients(self, traced: Traced) -> Body:
        """It takes the function's arguments and its results' gradients, and computes the function again.

        It gives the gradients of the differentiable arguments, and then those of `trainable`.
        """
        if any(op.runs_a_custom_op for op in traced.body.ops):
            raise NotPure("calls a custom op, which may draw other random numbers when it runs again")
        results = list(filter(is_differentiable, traced.outputs))
        given = [self.placeholder(each.shape, each.dtype, each.device) for each in results]
        wanted = [*filter(is_differentiable, traced.arguments), *(self._leaves[id(each)] for each in self.trainable)]
        pairs = [pair for pair in zip(results, given) if pair[0].requires_grad]
        with self._recording() as recorded, without_autocast():
            found = autograd.unwatched_gradients(pairs, wanted) if pairs else [None] * len(wanted)
            outputs = [torch.zeros_like(leaf) if each is None else each for each, leaf in zip(found, wanted)]
            outputs = outputs if self._is_per_score else list(map(fresh_copy, outputs))
            return self._body([*traced.body.ops, *recorded], outputs, [*traced.arguments, *given])

    def subgraphs(self, **bodies: Body) -> tuple[list[Function], list[Any]]:
        """And what they all take after their own arguments, starting with `trainable`."""
        first = list(map(self._recorder.value, self.trainable))
        if len(set(first)) < len(first):
            raise NotPure("takes gradients for two views of the same elements")
        cut = Extraction(list(map(_pruned, bodies.values())), first, takes_sizes=not self._is_per_score)
        role = Role.PER_SCORE if self._is_per_score else Role.SUBGRAPH
        graphs = [
            Function(dataclasses.replace(graph, name=f"{name}_{digest(identity(graph))[:10]}"), role)
            for name, graph in zip(bodies, cut.graphs)
        ]
        others = (self._seen[each].detach() if each in self._seen else each for each in cut.operands()[len(first) :])
        return graphs, [*self.trainable, *others]

    def _as_leaf(self, tensor: Tensor) -> Tensor:
        for scope in (self, *self._enclosing):
            scope._leaves[id(tensor)] = tensor
        return tensor.requires_grad_()

    @contextlib.contextmanager
    def _recording(self) -> Iterator[list[Op]]:
        torch.clear_autocast_cache()  # it would carry a cast from one graph into another
        with autograd.without_saved_tensor_hooks(), self._recorder.recording_apart(self._seen) as recorded:
            yield recorded
        torch.clear_autocast_cache()

    def _body(self, recorded: list[Op], outputs: list[Tensor], arguments: list[Tensor]) -> Body:
        made = {value for op in recorded for value in op.values}
        for op in recorded:
            if op.collective or op.is_barrier or op.seed or (op.traits and op.traits.namespace == "onerank"):
                raise NotPure("communicates, or draws random numbers")
            if op.sizes or any(isinstance(each, Symbol) for each in op.results):
                raise NotPure("needs a tensor's value in Python")
            if any(value.base not in made for value in op.written):
                raise NotPure("writes to a tensor that it did not make")
        return Body(recorded, *self._recorder.operands((outputs, arguments)))


def _pruned(body: Body) -> Body:
    outputs: list[Any] = list(body.outputs)
    return dataclasses.replace(body, ops=live_ops(Graph({}, [], [], {}, list(body.ops), outputs)))


def is_differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def contiguous(recorder: Recorder, shape: Sequence[Any], dtype: torch.dtype, device: Any) -> Tensor:
    return recorder.fake(shape, strides_in_order(shape, range(len(shape))), dtype, device)


def fresh_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def record(recorder: Recorder, op: Definition, args: Sequence[Any], results: list[Tensor]) -> list[Tensor]:
    recorder.record(Op(op, recorder.operands(tuple(args))), results)
    return results


class Saved:
    """Some operands of an op, kept by autograd for its backward pass, so that checkpoints and version checks work."""

    def __init__(self, ctx: Any, operands: Any) -> None:
        ctx.save_for_backward(*(each for each in leaves(operands) if isinstance(each, Tensor)))
        self._others = map_leaves(lambda each: Tensor if isinstance(each, Tensor) else each, operands)

    def operands(self, ctx: Any) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError("a higher-order op has no second derivative")
        tensors = iter(ctx.saved_tensors)
        return map_leaves(lambda each: next(tensors) if each is Tensor else each, self._others)
