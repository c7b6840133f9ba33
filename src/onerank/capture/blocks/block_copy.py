"""One call of a block, made by copying a template. The step gets the ops that it would get from the block's code."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from onerank._torch import autograd
from onerank._torch import symbols as symbolic
from onerank._torch.tensors import local_of
from onerank.capture.blocks.inputs import Unshareable
from onerank.capture.blocks.template import BackwardTemplate, Joint, Template, map_plain, with_layout_of
from onerank.capture.blocks.watcher import BlockWatcher
from onerank.capture.recorder import Recorder, untraced
from onerank.graph.ir import Block, Op, Origin, Value
from onerank.graph.renamer import Renamer

Tensor = torch.Tensor


@dataclasses.dataclass(frozen=True)
class Services:
    recorder: Recorder
    new_watcher: Callable[[], BlockWatcher]
    is_callers_pass: Callable[[], bool]
    check_modes: Callable[[Sequence[Tensor]], None]  # raises `Unshareable` unless ops on these may be copied now
    give_up: Callable[[Unshareable], NoReturn]


class BlockCopy:
    """Autograd gets a chain of nodes, one for each of the template's that sends gradients to operands. So hooks run,
    and gradients add up, in eager's order."""

    def __init__(self, services: Services, template: Template, operands: Sequence[Tensor]) -> None:
        self._services, self._recorder, self._template = services, services.recorder, template
        self._operands = dict(zip((template.run.values[id(each)] for each in template.run.operands), operands))
        self._renamer = self._forward = Renamer(self._current_operands())
        self._origin, self._origins = self._recorder.origins.here(), dict[Origin, Origin]()
        self._blocks: dict[Block | None, Block | None] = {template.origin.block: self._origin.block}
        self._ranges = self._origin.ranges
        self._bases: dict[Value, Tensor] = {}  # this call's tensor for one of the template's
        self._made: dict[int, Tensor] = {}
        self._gradients: BackwardTemplate | None = None
        self._end, self._is_freed = 0, False

    def forward(self) -> Any:
        template, recorder, start = self._template, self._recorder, 0
        for draw in template.forward.draws:
            self._copy(template.forward.ops[start : draw.at])
            start, first = draw.at, len(recorder.ops)
            self._renamer.values.update(zip(draw.keys, map(recorder.value, draw.make())))
            for op in recorder.ops[first:]:
                op.origin = self._moved(draw.origin)
        self._copy(template.forward.ops[start:])
        operands = list(self._operands.values())
        torch.autograd.graph.increment_version([operands[at] for at in template.written])
        self._made = {id(twin): each for twin, each in zip(template.run.operands, operands)}
        with recorder.paused():
            if (output := template.run.output) is not None:
                self._made[id(output)] = self._linked(self._tensor(output), operands)
                autograd.show_as(self._made[id(output)].grad_fn, output.grad_fn)
            result = map_plain(
                lambda each: self._tensor(each) if isinstance(each, Tensor) else each, template.run.result
            )
        self._bases, self._made, self._end = {}, {}, len(recorder.ops)
        return result

    def _linked(self, output: Tensor, operands: list[Tensor]) -> Tensor:
        recorder, later = self._recorder, list[Tensor]()
        for at, sender in reversed(list(enumerate(self._template.run.senders))):
            made = recorder.fake((), (), torch.float32, "cpu") if at else output
            sources = (operands[each] for each in sender.operands.values())
            later = [
                Joint.apply(functools.partial(BlockCopy._backward, weakref.proxy(self), at), [made], *sources, *later)
            ]
            recorder.origins.name_newest_node(self._moved(self._template.origin_of(sender)))
        return later[0]

    def _backward(self, at: int, gradient: Tensor | None) -> list[Tensor | None]:
        try:
            if at == 0:
                self._start_backward(gradient)
        except Unshareable as reason:
            self._services.give_up(reason)
        assert self._gradients
        segment, later = self._gradients.segments[at], self._gradients.segments[at + 1 :]
        with self._recorder.paused():
            self._copy(segment.ops)
            sent = [None if each is None else self._tensor(each) for each in segment.gradients]
        # Autograd takes over a gradient that nothing else holds, and may then write to it.
        values = self._template.run.values
        read = {each for rest in later for op in rest.ops for each in op.reads}
        kept = {id(each) for rest in later for each in rest.gradients}
        self._made = {key: each for key, each in self._made.items() if key in kept or values[key].base in read}
        if not later:
            self._bases = {}
        return [*sent, None] if later else sent

    def _start_backward(self, gradient: Tensor | None) -> None:
        services, recorder = self._services, self._recorder
        if gradient is None or torch.is_grad_enabled() or self._is_freed:
            raise Unshareable("its backward pass is an unusual one")
        self._is_freed = not autograd.keeps_graph()
        services.check_modes([gradient])
        recorder.record_flags()
        self._gradients = gradients = self._template.backward(gradient, services.new_watcher())
        with untraced():
            services.check_modes([each for twin, each in self._operands.items() if twin in gradients.reads])
            ops = (op for each in gradients.segments for op in each.ops)
            is_whole = autograd.accumulates_all() or services.is_callers_pass()
            if not is_whole and any(op.must_run or op.communicates for op in ops):
                raise Unshareable("its backward pass may be needed only in part")
            now = self._current_operands()  # FSDP2 may have gathered some of them again
            moved = {twin for twin, value in now.items() if value is not self._forward.values[twin]}
            kept = {old: new for old, new in self._forward.values.items() if old.base not in moved}
            self._renamer = Renamer(kept | now | {gradients.given: recorder.value(local_of(gradient))})
            saved = (
                self._renamer.operand(each).base
                for each in gradients.reads - {gradients.given}
                if isinstance(each, Value)
            )
            if recorder.last_write(saved) >= self._end:
                raise Unshareable("the step writes to a tensor that its backward pass reads")
        self._bases, self._made = {gradients.given: local_of(gradient)}, {}
        self._origins, self._ranges = {}, tuple(recorder.origins.ranges)

    def _current_operands(self) -> dict[Value, Value]:
        return {twin: self._recorder.value(local_of(each)) for twin, each in self._operands.items()}

    def _copy(self, ops: Sequence[Op]) -> None:
        with untraced():
            for op in map(self._renamer.copy, ops):
                op.origin = self._moved(op.origin)
                self._recorder.ops.append(op)
            if any(op.written for op in ops):
                self._recorder.symbols.env.forget_values()

    def _moved(self, origin: Origin) -> Origin:
        if origin not in self._origins:
            if origin.block not in self._blocks:
                self._blocks[origin.block] = origin.block and Block(self._path(origin.block.path))
            line = self._origin.line if origin.line == self._template.origin.line else origin.line
            place = self._path(origin.module), origin.phase, self._ranges + origin.ranges, self._blocks[origin.block]
            self._origins[origin] = Origin(line, *place)
        return self._origins[origin]

    def _path(self, path: str) -> str:
        start = self._template.origin.module
        return self._origin.module + path.removeprefix(start) if f"{path}.".startswith(f"{start}.") else path

    def _tensor(self, model: Tensor) -> Tensor:
        """This call's tensor for one that the template gives out."""
        if id(model) not in self._made:
            recorder, value, local = self._recorder, self._template.run.values[id(model)], local_of(model)
            if value.base not in self._bases:
                sizes = self._template.forward.sizes[value.base]
                self._bases[value.base] = recorder.fake(*sizes, local.dtype, symbolic.device_of(local))
                recorder.know(self._bases[value.base], self._renamer.operand(value.base))
            made = self._bases[value.base]
            if value.view:
                made = made.as_strided(local.shape, local.stride(), made.storage_offset() + local.storage_offset())
                recorder.know(made, self._renamer.operand(value))
            self._made[id(model)] = with_layout_of(model, made.detach())
        return self._made[id(model)]
