"""The ops of one call of a block, traced on tensors of their own, and those of its backward pass."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from onerank._torch import ambient, autograd, flags
from onerank._torch import symbols as symbolic
from onerank._torch import tensors as torch_tensors
from onerank._torch.tensors import local_of
from onerank.capture.blocks.inputs import BlockCall, BlockInputs, Unshareable, layout_of
from onerank.capture.blocks.watcher import BlockWatcher
from onerank.capture.calls.backward import is_foreign_function
from onerank.capture.python.fakes import Fakes
from onerank.capture.recorder import Recorder
from onerank.capture.recording import Recording
from onerank.graph.ir import Op, Origin, Symbol, Value
from onerank.ops.seeds import GENERATOR_STATE

Tensor = torch.Tensor

_PLAIN_RESULTS = (type(None), bool, int, float)


@dataclasses.dataclass(frozen=True)
class Sender:
    """A node of autograd that sends gradients to some of the block's operands."""

    node: Any
    operands: dict[int, int]  # by the number of the edge


@dataclasses.dataclass(frozen=True)
class Segment:
    """The ops of a backward pass up to the end of one sender, and the gradients that it sends."""

    ops: list[Op]
    gradients: list[Tensor | None]


@dataclasses.dataclass(frozen=True)
class BackwardTemplate:
    given: Value
    segments: list[Segment]
    reads: frozenset[Hashable]


class TracedCall:
    """A call that has been traced. Raises `Unshareable` unless a copy of its ops can stand for another call."""

    def __init__(self, fakes: Fakes, inputs: BlockInputs, ops: Sequence[Op], result: Any, first_node: int) -> None:
        self._fakes, self._recorder, self.operands, self.result = fakes, fakes.recorder, inputs.operands, result
        self.values = {id(each): self._recorder.value(local_of(each)) for each in inputs.operands}  # by tensor
        self.made = {each for op in ops for each in op.values if not each.view}
        self._outputs: list[Tensor] = []
        self._containers: set[int] = set()
        self._check_result(result, inputs)
        self.output = next((each for each in self._outputs if each.requires_grad), None)
        if any(each.requires_grad and (each is not self.output or each.is_leaf) for each in self._outputs):
            raise Unshareable("several of its results need gradients")
        self.senders = self._find_senders(self.output, first_node) if self.output is not None else []

    def _check_result(self, result: Any, inputs: BlockInputs) -> None:
        kind = type(result)
        if kind in (tuple, list, dict) and not inputs.has_met(result) and not self._fakes.is_lasting(result):
            if kind is not tuple and id(result) in self._containers:
                raise Unshareable("it returns one container twice")
            self._containers.add(id(result))
            if kind is dict and any(type(key) is not str for key in result):
                raise Unshareable("it returns a dict with keys that are no strings")
            for each in result.values() if kind is dict else result:
                self._check_result(each, inputs)
        elif issubclass(kind, Tensor):
            if id(result) not in self.values:
                self.note_result(result, self.made)
                self._outputs.append(result)
        elif kind not in _PLAIN_RESULTS:
            raise Unshareable(f"it returns a {kind.__name__}")

    def note_result(self, tensor: Tensor, made: set[Value]) -> None:
        layout_of(tensor)
        self.values[id(tensor)] = value = self._recorder.value(local_of(tensor))
        if value.base not in made or value.dtype != value.base.dtype or isinstance(tensor, torch.nn.Parameter):
            raise Unshareable("it gives out a view of a tensor that it was given")

    def _find_senders(self, output: Tensor, first_node: int) -> list[Sender]:
        """In the order in which the engine runs them."""
        places = {_edge(each.grad_fn, each.output_nr) or id(each): at for at, each in enumerate(self.operands)}
        senders, seen, unvisited = [], set(), [output.grad_fn]
        while unvisited:
            if (node := unvisited.pop()) is None or node in seen:
                continue
            if not first_node <= autograd.number_of(node) < autograd.next_node_number():
                raise Unshareable("a gradient leaves it by another way than through an operand")
            if is_foreign_function(node):
                raise Unshareable("its backward pass has code of its own")
            seen.add(node)
            edges = {at: places.get(_edge(*each)) for at, each in enumerate(node.next_functions)}
            unvisited += [each for at, (each, _) in enumerate(node.next_functions) if edges[at] is None]
            if operands := {at: place for at, place in edges.items() if place is not None}:
                senders.append(Sender(node, operands))
        return sorted(senders, key=lambda each: -autograd.number_of(each.node))


def check_ops(recorder: Recorder, ops: Sequence[Op], own: set[Value], shared: Callable[[Value], bool]) -> None:
    """They may write to the bases in `own`, and also read those that are `shared`."""
    for op in ops:
        is_message = op.collective and op.collective.is_point_to_point
        is_opaque = op.target is GENERATOR_STATE or op.runs_a_custom_op or op.functions
        if op.is_barrier or op.batch or is_message or is_opaque:
            raise Unshareable(f"`{op.target}` must be traced where it runs")
        symbols = (each for each in (*op.reads, *op.writes) if isinstance(each, Symbol))
        if any(each.name not in recorder.symbols.sources for each in symbols) or (
            op.traits and op.traits.family == "_local_scalar_dense"
        ):
            raise Unshareable("it reads a number or a size from data")
        if not all(each.base in own for each in op.written):
            raise Unshareable("it writes to a tensor that is not its own")
        if not all(each.base in own or shared(each.base) for each in op.tensor_operands):
            raise Unshareable("it uses a tensor that it finds by itself")


class Template:
    run: TracedCall

    def __init__(self, fakes: Fakes, call: BlockCall, inputs: BlockInputs) -> None:
        self._recorder, self._call, self._given = fakes.recorder, call, inputs
        self.origin = self._recorder.origins.here()
        self.forward = Recording()
        self.written: list[int] = []  # the operands whose versions it changes
        self._backward: dict[Hashable, BackwardTemplate] = {}
        self._twins: dict[int, Tensor] = {}  # by the id of the operand

    @contextlib.contextmanager
    def tracing(self) -> Iterator[BlockCall]:
        """Gives the call with new tensors for its operands, which the modules hold meanwhile."""
        entries = [(table, key, table[key]) for table, key in self._given.entries]
        with self._recorder.recording(self.forward):
            with self._recorder.paused():
                self._twins = {id(each): self._operand_like(each) for each in self._given.operands}
            versions = list(map(autograd.version_of, self._twins.values()))
            for table, key, tensor in entries:
                table[key] = self._twins[id(tensor)]
            try:
                args, kwargs = map_plain(
                    lambda each: self._twins.get(id(each), each),
                    (self._call.args, self._call.kwargs),
                    self._given.is_replaceable,
                )
                yield dataclasses.replace(self._call, args=args, kwargs=kwargs)
            finally:
                for table, key, tensor in entries:
                    table[key] = tensor
        self.written = [at for at, each in enumerate(self._twins.values()) if autograd.version_of(each) != versions[at]]
        del self._call, self._given

    def _operand_like(self, tensor: Tensor) -> Tensor:
        twin = self._like(tensor)
        if tensor.is_leaf:
            twin.requires_grad_(tensor.requires_grad)
        else:
            with torch.enable_grad():
                twin = Joint.apply(None, [twin], self._recorder.fake((), (), torch.float32, "cpu").requires_grad_())
        if isinstance(tensor, torch.nn.Parameter):
            torch_tensors.mark_parameter(twin)
        for name in torch_tensors.user_attributes(tensor):
            torch_tensors.note_attribute(twin, name)
            setattr(twin, name, getattr(tensor, name))
        return twin

    def _like(self, tensor: Tensor) -> Tensor:
        local = local_of(tensor)
        twin = self._recorder.fake(local.shape, local.stride(), local.dtype, symbolic.device_of(local))
        self._recorder.define_elsewhere(twin)
        return with_layout_of(tensor, twin)

    def backward(self, gradient: Tensor, watcher: BlockWatcher) -> BackwardTemplate:
        key = layout_of(gradient), *ambient.ambient_state().values(), *flags.kernel_flags().values()
        if key not in self._backward:
            self._backward[key] = self._trace_backward(gradient, watcher)
        return self._backward[key]

    def _trace_backward(self, gradient: Tensor, watcher: BlockWatcher) -> BackwardTemplate:
        recorder, run = self._recorder, self.run
        assert run.output is not None
        recording, segments = dataclasses.replace(self.forward, ops=[], draws=[]), list[Segment]()

        def take(sender: Sender, sent: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
            if sender is not run.senders[len(segments)]:
                raise Unshareable("the nodes of its backward pass run in an unusual order")
            start = sum(len(each.ops) for each in segments)
            segments.append(Segment(recording.ops[start:], [sent[at] for at in sender.operands]))
            return tuple(None if at in sender.operands else each for at, each in enumerate(sent))

        with recorder.recording(recording), contextlib.ExitStack() as hooks:
            given = self._like(gradient)
            for sender in run.senders:
                hooks.enter_context(sender.node.register_hook(functools.partial(take, sender)))
            with watcher.watching([given, *run.operands]):
                needed = [each for each in run.operands if each.requires_grad]
                autograd.unwatched_gradients([(run.output, given)], needed, keeps_graph=True)
            if watcher.problem or watcher.has_run_users_code or recording.draws:
                raise Unshareable(watcher.problem or "its backward pass has code of its own")
            value = recorder.value(local_of(given))
            made = {value, *(each for op in recording.ops for each in op.values)}
            for sent in (sent for each in segments for sent in each.gradients if sent is not None):
                run.note_result(sent, made)
        known = {*run.made, *(each.base for each in run.values.values()), *self.shared, *recorder.constants}
        check_ops(recorder, recording.ops, made, known.__contains__)
        return BackwardTemplate(value, segments, frozenset().union(*(op.reads for op in recording.ops)))

    @functools.cached_property
    def shared(self) -> set[Value]:
        """The bases that its forward pass reads."""
        return {each.base for op in self.forward.ops for each in op.tensor_operands}

    def origin_of(self, sender: Sender) -> Origin:
        return self._recorder.origins.of_node(autograd.number_of(sender.node))


class Joint(torch.autograd.Function):
    """A node that calls `backward` for the gradients of `sources`. Its result is the one item of `made`."""

    @staticmethod
    def forward(ctx: Any, backward: Callable[..., Any] | None, made: list[Tensor], *sources: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.gradients_from = backward
        return made.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        return None, None, *ctx.gradients_from(gradient)


def with_layout_of(model: Tensor, local: Tensor) -> Tensor:
    return torch_tensors.wrap(local, torch_tensors.spec_of(model)) if isinstance(model, DTensor) else local


def map_plain(function: Callable[[Any], Any], tree: Any, is_open: Callable[[Any], bool] = lambda _: True) -> Any:
    """Goes into tuples, lists and dicts of exactly those types."""
    kind = type(tree)
    if kind is dict and is_open(tree):
        return {key: map_plain(function, each, is_open) for key, each in tree.items()}
    if kind is tuple or (kind is list and is_open(tree)):
        return kind(map_plain(function, each, is_open) for each in tree)
    return function(tree)


def _edge(node: Any, number: int) -> Hashable:
    return node and (id(node.variable) if hasattr(node, "variable") else (node, number))
