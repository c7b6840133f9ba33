"""Follows a lowered program as Python will run it, and notes when each tensor's memory is taken and given back."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from onerank.graph.ir import Function, Graph, Op, Origin, Phase, Role, Value
from onerank.lower.memory.messages import messages_of
from onerank.lower.memory.sizes import Sizes
from onerank.lower.memory.workspace import workspace_of
from onerank.ops.basic import FREE, PACK, TAKE, WAIT
from onerank.ops.chunks import IN_CHUNKS
from onerank.ops.conditionals import COND, WHILE_LOOP, WHILE_LOOP_BACKWARD
from onerank.program.program import WITHIN_BLOCK, MemoryKind

_GPU_BLOCK = 512  # bytes, to a multiple of which PyTorch rounds each allocation there


@dataclasses.dataclass(frozen=True)
class Lowered:
    """A program that has been through every pass."""

    entries: Sequence[Graph]
    functions: Mapping[str, Graph]
    # What each region takes beyond its results, as a share of the bytes of its tensors. None if it runs unfused.
    scratch: Mapping[str, float | None]


@dataclasses.dataclass(eq=False)
class Allocation:
    nbytes: int
    kind: MemoryKind
    origin: Origin
    start: int  # these count statements
    end: int | None = None  # None if it outlasts the call
    holders: int = 0
    is_likely: bool = True  # else it is usually given back long before its end


Variables = dict[Any, list[Allocation]]  # what each tensor or handle keeps alive


class Allocations:
    def __init__(self, lowered: Lowered, sizes: Sizes) -> None:
        self._functions, self._scratch, self._sizes = lowered.functions, lowered.scratch, sizes
        self.all: list[Allocation] = []
        self.now = 0

    def of_inputs(self, inputs: Mapping[Value, MemoryKind], origins: Mapping[Value, Origin]) -> Variables:
        """Those that share a storage all count, since they may be parts of one flat buffer."""
        by_storage: dict[Any, Allocation] = {}
        for value in sorted(inputs, key=self._sizes.nbytes, reverse=True):
            if value.storage in by_storage:
                by_storage[value.storage].nbytes += self._sizes.nbytes(value) * (value.device != "meta")
            else:
                by_storage[value.storage] = self._new(self._sizes.nbytes(value), value, inputs[value], origins[value])
        return {value: _held([by_storage[value.storage]]) for value in inputs}

    def run(
        self, graph: Graph, variables: Variables, handed: Sequence[list[Allocation]] = (), module: str = ""
    ) -> list[list[Allocation]]:
        """Returns what each output keeps alive. `handed` is what it takes over, unless that is new to this run."""
        packed: list[list[Allocation]] = []
        for op in graph.ops:
            origin = op.origin
            if origin.module.startswith(WITHIN_BLOCK):
                origin = dataclasses.replace(origin, module=module + origin.module.removeprefix(WITHIN_BLOCK))
            if op.target is FREE:
                self._release(each for name in op.args for each in variables.pop(name, ()))
            elif op.target is PACK:
                packed = [_held(variables.get(each, ())) for each in op.args]
            elif op.target is TAKE and handed:
                variables.update(zip(op.results, handed))
            elif op.callee and op.callee.role is Role.BLOCK:
                with self._within(block := self._functions[op.callee.name], op.args):
                    found = self.run(block, {}, packed, origin.module)
                variables.update(zip(op.results, found))
                packed = []
            else:
                self._run_op(op, origin, variables)
        return [variables.get(each, []) for each in graph.outputs]

    @contextlib.contextmanager
    def _within(self, function: Graph, arguments: Sequence[Any]) -> Iterator[None]:
        """It may have its own names for the numbers that it is given, as a block has for sizes from data."""
        sizes, numbers = self._sizes, (each for each in arguments if not isinstance(each, Value))
        given = {each.name: sizes.number(size) for each, size in zip(function.symbols, numbers) if each.kind is int}
        self._sizes = Sizes({**sizes.symbols, **given})
        yield
        self._sizes = sizes

    def _run_op(self, op: Op, origin: Origin, variables: Variables) -> None:
        new = [each for each in op.values if each not in variables]
        if op.target is WAIT:
            return self._finish(op, variables)
        if all(each.view for each in new) and not op.collective and not op.written:
            return variables.update({each: _held(variables.get(each.view.args[0], ())) for each in new if each.view})
        self.now += 1
        used = [each for operand in op.operands for each in variables.get(operand, ())]
        _note_gradients(op, used)
        if op.collective:
            return self._start(op, origin, variables, _kind_of_result(op, used))
        kind = _kind_of_result(op, used)
        if op.target in (COND, WHILE_LOOP, WHILE_LOOP_BACKWARD):
            self._run_subgraphs(op, kind, origin)
        variables.update({each: _held([self._new(self._sizes.nbytes(each), each, kind, origin)]) for each in new})
        if op.target is IN_CHUNKS:
            self._run_chunk(op)
        elif op.callee and op.callee.role is Role.REGION:
            self._release(_held([self._new(self._scratch_of(op.callee, op), op.tensors[0], kind, origin)]))
        elif nbytes := workspace_of(op, self._sizes):
            self._release(_held([self._new(nbytes, op.tensors[0], kind, origin)]))

    def _scratch_of(self, region: Function, call: Op) -> int:
        if (share := self._scratch[region.name]) is not None:
            return round(share * self._sizes.nbytes(*call.tensors))
        return 2 * max(map(self._sizes.nbytes, call.tensors))  # an op's operand and its result

    def _run_chunk(self, op: Op) -> None:
        body, sizes = self._functions[op.args[0].name], self._sizes
        self._sizes = Sizes({**sizes.symbols, body.symbols[1].name: min(map(sizes.number, op.args[1:3]))})
        self.run(body, {})
        self._sizes = sizes

    def _run_subgraphs(self, op: Op, kind: MemoryKind, origin: Origin) -> None:
        """Each in turn, and a loop's beside what it carries."""
        sizes, captured = self._sizes, op.args[4 if op.target is not WHILE_LOOP else 3]
        carried = [self._new(sizes.nbytes(each), each, kind, origin) for each in op.values if op.target is not COND]
        _held(carried)
        for function in op.functions:
            with self._within(graph := self._functions[function.name], captured):
                self._release(each for kept in self.run(graph, {}) for each in kept)
            self.now += 1
        self._release(carried)

    def _start(self, op: Op, origin: Origin, variables: Variables, kind: MemoryKind) -> None:
        """Its handle holds its buffers, and each result holds its own memory from now on, if it has that yet."""
        given = [variables.get(each, []) for each in op.tensor_operands]
        is_packed = len({id(each) for kept in given for each in kept}) == 1
        messages, like = messages_of(op, self._sizes, is_packed), op.tensors[0] if op.tensors else None
        buffers = [self._new(each, like, MemoryKind.BUFFERS, origin) for each in messages.buffers]
        buffers.append(self._new(messages.at_times, like, MemoryKind.BUFFERS, origin))
        buffers[-1].is_likely = False
        variables[op.results[0]] = _held([*buffers, *(each for at in messages.kept for each in given[at])])
        self._release(_held([self._new(messages.copies, like, MemoryKind.BUFFERS, origin)]))
        for results in messages.at_once:
            shared = self._new(self._sizes.nbytes(*results), like, kind, origin)
            variables.update({each: _held([shared]) for each in results})
        if messages.in_place:
            variables.update({each: _held(kept) for each, kept in zip(op.awaited, given)})
        variables[op.results[0], "kind"] = [Allocation(0, kind, origin, 0)]

    def _finish(self, wait: Op, variables: Variables) -> None:
        self.now += 1
        (like,) = variables.pop((wait.args[0], "kind"))
        for each in (each for each in wait.values if each not in variables):
            variables[each] = _held([self._new(self._sizes.nbytes(each), each, like.kind, like.origin)])

    def _new(self, nbytes: int, like: Value | None, kind: MemoryKind, origin: Origin) -> Allocation:
        rounded = -(-nbytes // _GPU_BLOCK) * _GPU_BLOCK if like and like.device == "cuda" else nbytes
        self.all.append(Allocation(0 if like and like.device == "meta" else rounded, kind, origin, self.now))
        return self.all[-1]

    def _release(self, allocations: Iterable[Allocation]) -> None:
        for each in allocations:
            each.holders -= 1
            each.end = None if each.holders else self.now


def _held(allocations: Iterable[Allocation]) -> list[Allocation]:
    for each in (found := list(allocations)):
        each.holders += 1
    return found


def _kind_of_result(op: Op, used: list[Allocation]) -> MemoryKind:
    kinds = {each.kind for each in used if each.nbytes}
    if op.origin.phase == Phase.OPTIMIZER:
        return MemoryKind.STATE
    if kinds in ({MemoryKind.PARAMETERS}, {MemoryKind.GRADIENTS}):  # as a gather, a cast or a reduction makes
        return kinds.pop()
    return MemoryKind.ACTIVATIONS


def _note_gradients(op: Op, used: list[Allocation]) -> None:
    """What the backward pass has made is a parameter's gradient if it is reduced with its block's, or is used later."""
    is_reduction = op.collective and op.batch and "reduce" in op.collective.kind and not op.batch.prepares_a_gather
    if is_reduction or op.origin.phase != Phase.BACKWARD:
        as_gradients(used)


def as_gradients(allocations: Iterable[Allocation]) -> None:
    for each in allocations:
        if each.origin.phase == Phase.BACKWARD and each.kind is MemoryKind.ACTIVATIONS:
            each.kind = MemoryKind.GRADIENTS
