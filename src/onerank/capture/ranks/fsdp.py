"""`fully_shard` as plain collectives: gather a block's parameters before each pass, reduce its gradients after."""

import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from onerank._torch import autograd, fsdp
from onerank._torch import tensors as torch_tensors
from onerank._torch.ops import Operator, Traits
from onerank._torch.overrides import Overrides
from onerank.capture.python.fakes import Fakes
from onerank.capture.python.output import Deferred, Invocation
from onerank.capture.ranks.collectives import Collectives
from onerank.capture.ranks.fsdp_blocks import Gather, ShardedBlock, cast_floats
from onerank.capture.ranks.fsdp_gradients import Passes, Span, place_of
from onerank.graph.ir import leaves
from onerank.spmd.redistribute import Redistributor

Tensor = torch.Tensor

_WHOLE_PASS = "Call `backward()` without `inputs`, and read their `.grad`."


@dataclasses.dataclass
class _Use:
    """One forward pass through a block."""

    block: ShardedBlock
    gathered: tuple[Tensor, ...]
    gathered_at: int
    span: Span
    was_freed: bool
    before: "_Use | None"  # whose backward pass is likely to come next
    gathered_in: int | None = None  # a backward pass
    gathered_early_at: int | None = None  # among the ops, if that was before the reduction two blocks on


@dataclasses.dataclass
class _Backward:
    """The outermost backward pass that is running."""

    graph: Passes = dataclasses.field(default_factory=Passes)
    accumulates: bool = True
    gathers: dict[Any, ShardedBlock] = dataclasses.field(default_factory=dict)  # the nodes that got gradients
    hooked: set[tuple[int, int]] = dataclasses.field(default_factory=set)  # such a node and a shard with hooks, by id
    roots: list[fsdp.Unit] = dataclasses.field(default_factory=list)  # of the models whose results it has passed
    ended: list[fsdp.Unit] = dataclasses.field(default_factory=list)  # those that it has finished with
    run_again: dict[ShardedBlock, int] = dataclasses.field(
        default_factory=dict
    )  # after their reduction, from which node

    def is_in(self, unit: fsdp.Unit) -> bool:
        return any(root.holds(unit) for root in self.roots)

    def has_met(self, unit: fsdp.Unit) -> bool:
        return any(root.holds(unit) for root in self.ended)


class ShardedModules:
    def __init__(
        self,
        fakes: Fakes,
        rules: Redistributor,
        collective: Collectives,
        is_callers_pass: Callable[[], bool],
        fullgraph: bool,
    ) -> None:
        """`is_callers_pass` says whether the backward pass is that of the step's caller."""
        self.fakes, self.rules, self.collective, self.is_callers_pass = fakes, rules, collective, is_callers_pass
        self._fullgraph = fullgraph
        self._blocks: dict[int, ShardedBlock] = {}
        self._running: set[ShardedBlock] = set()
        self._last_use: _Use | None = None
        self._last_gathered: tuple[Tensor, ...] = ()  # for a forward pass
        self._passed: dict[ShardedBlock, tuple[_Use, int]] = {}  # the last use that a backward pass met, and that pass
        self._hooks: list[Callable[[], None]] = []  # which autograd's nodes hold weakly
        self._backward: _Backward | None = None
        self._storages: dict[int, ShardedBlock] = {}  # of gathered parameters
        self._gathered: dict[int, tuple[Tensor, ShardedBlock]] = {}

    def install(self, overrides: Overrides, before_switch: Callable[[], None], log: list[Deferred]) -> None:
        fsdp.bypass_hooks(overrides, self._before_forward, self._after_forward)
        fsdp.around_backward(overrides, self._within_backward)
        self.fakes.recorder.rules.insert(0, self._check_op)
        self.fakes.recorder.must_see_ops.append(self._has_freed)
        fsdp.override_controls(
            overrides,
            self._unshard,
            lambda unit: self._block(unit).reshard(),
            before_switch,
            lambda *call: log.append(Invocation(*call)),
        )

    def end_partial_runs(self) -> None:
        """After a backward pass through only some of the modules that were sharded together, such as a head."""
        for block in self._partly_run():
            self._running.discard(block)
            block.modules_to_run.clear()
            block.in_backward = True
            block.end_backward()

    def _partly_run(self) -> list[ShardedBlock]:
        return [each for each in self._blocks.values() if each in self._running and each.modules_to_run]

    def finish(self) -> None:
        self._running.clear()
        for block in self._blocks.values():
            self._check_options(block.unit)
            block.check_part()
            if block.is_kept and block.was_written():
                raise self.fakes.recorder.refuse(
                    "the step writes to FSDP2's parameters and leaves them gathered, so that the next forward pass "
                    "would not use the shards. Call `reshard()` on the module before the step ends."
                )
            block.install(block.sharded)
        if any(fsdp.has_hooks(tensor) for tensor, _ in self._gathered.values()):
            raise self.fakes.recorder.refuse(
                "the step leaves a hook on a parameter that FSDP2 has gathered. Remove it after the backward pass."
            )

    def before_grad(self, tensor: Tensor) -> None:
        """Eager keeps an unreduced gradient on the gathered parameter, and a trace does not."""
        if id(tensor) in self._gathered and (self._backward or self._gathered[id(tensor)][1].has_unreduced):
            raise self.fakes.recorder.refuse(
                "it uses the `.grad` of a parameter that FSDP2 has gathered. Use the sharded parameter's, in "
                "`register_post_accumulate_grad_hook` or after the backward pass."
            )

    def note_gathered(self, block: ShardedBlock) -> None:
        block.gathered_at, block.keeps_a_part = len(self.fakes.recorder.ops), False
        self._last_gathered = block.gathered or self._last_gathered
        for each in block.gathered:
            self._gathered[id(each)] = each, block
            self._storages[torch_tensors.storage_id(torch_tensors.local_of(each))] = block

    def last_write(self, tensors: Sequence[Tensor]) -> int:
        recorder = self.fakes.recorder
        return recorder.last_write([value.base for each in tensors for value in recorder.values(each)])

    def _has_freed(self, tensors: Sequence[Tensor]) -> bool:
        return any(
            block and block.is_freed for block in map(self._storages.get, map(torch_tensors.storage_id, tensors))
        )

    def _check_op(self, op: Operator, traits: Traits, args: Any, kwargs: Any) -> Any:
        for each in leaves((args, kwargs)) if self._storages and not traits.is_view else ():
            is_local = isinstance(each, Tensor) and torch_tensors.local_of(each) is each
            if is_local and (block := self._storages.get(torch_tensors.storage_id(each))):
                if block.is_freed and not traits.family.endswith("_like"):
                    raise self.fakes.recorder.refuse(
                        "it needs a parameter that FSDP2 has freed, and gathers again only when the backward pass "
                        "reaches a tensor in the module's result. Return the tensors that the loss uses."
                    )
                if traits.written:
                    self.fakes.recorder.value(each).base.twin = None
        return NotImplemented

    @contextlib.contextmanager
    def _within_backward(self, roots: list[Any], inputs: Sequence[Any], accumulates: bool) -> Iterator[None]:
        if not self.fakes.signature.units:
            yield
            return
        if accumulates and any(id(each) in self._gathered for each in inputs):
            raise self.fakes.recorder.refuse(f"`backward()` is given FSDP2's gathered parameters. {_WHOLE_PASS}")
        outer, backward = self._backward, self._backward or _Backward()
        before, backward.accumulates = backward.accumulates, self.is_callers_pass() or (accumulates and not inputs)
        backward.graph.add(roots)
        self._backward = backward
        try:
            yield
        finally:
            self._backward, backward.accumulates = outer, before
        if outer is None:
            self._check_reductions(backward)
            self._check_hooks_on_shards(backward)

    def note_gradients(self, block: ShardedBlock, node: Any, shards: list[Tensor]) -> None:
        if not (backward := self._backward) or not shards:
            return
        if not backward.accumulates:
            raise self.fakes.recorder.refuse(f"FSDP2's sharded parameters are no part of the graph. {_WHOLE_PASS}")
        if block.unit.syncs:
            backward.gathers[node] = block
            hooked = {(id(node), id(each)) for each in shards if getattr(each, torch_tensors.HOOK_TABLES[1])}
            if not self.is_callers_pass() and not backward.hooked.isdisjoint(hooked):
                raise self.fakes.recorder.refuse(
                    "a sharded parameter has a hook, and gets gradients from several reentrant checkpoints. Pass "
                    "use_reentrant=False."
                )
            backward.hooked |= hooked
            self._gather_before_reduction(block)

    def _gather_before_reduction(self, block: ShardedBlock) -> None:
        """The next gather comes right after a block's reduction, and is needed sooner. So it goes first."""
        use, backward = self._passed.pop(block, (None, None))
        early = use.before.before if use and use.before and backward == autograd.current_pass() else None
        if early and early.gathered_in != backward and not early.block.keeps_a_part:
            self._gather_again(early)
            early.gathered_early_at = len(self.fakes.recorder.ops) if early.gathered_in == backward else None

    def _check_reductions(self, backward: _Backward) -> None:
        for node, block in backward.gathers.items():
            at_the_end = any(each.result_was_passed for each in block.spans) or backward.has_met(block.unit)
            is_late = backward.graph.last_sender(node) >= backward.run_again.get(block, math.inf)
            if is_late or not backward.graph.would_reduce(node, block.spans, at_the_end):
                raise self.fakes.recorder.refuse(
                    "FSDP2 would leave a gradient of this backward pass unreduced. Use its parameters within the "
                    "module's `forward`, return the tensors for the loss, and checkpoint with use_reentrant=False."
                )
            if not backward.has_met(block.unit):  # the pass has reached its inputs
                block.in_backward = True
                block.end_backward()
        for span in (span for block in self._blocks.values() for span in block.spans):
            span.result_was_passed = False

    def _check_hooks_on_shards(self, backward: _Backward) -> None:
        """A gradient that does not come through FSDP2 calls them apart from the one that does."""
        for unit in self.fakes.signature.units.values() if not self.is_callers_pass() else ():
            for real in (each.sharded for each in unit.parameters() if fsdp.has_hooks(each.sharded)):
                senders = backward.graph.senders[id(self.fakes.of(real))]
                is_direct = [not isinstance(each, autograd.node_class_of(Gather)) for each in senders]
                if any(is_direct) and (getattr(real, torch_tensors.HOOK_TABLES[0]) or not all(is_direct)):
                    raise self.fakes.recorder.refuse(
                        "the loss uses a sharded parameter that has a hook, outside FSDP2's forward pass. Use the "
                        "parameter within the module's `forward`."
                    )

    def _end_model(self, backward: _Backward, root: fsdp.Unit) -> None:
        """Blocks that the backward pass did not meet are resharded too, and reduce what earlier passes left."""
        backward.roots.remove(root)
        backward.ended.append(root)
        for block in [self._block(each) for each in self.fakes.signature.units.values() if root.holds(each)]:
            if block.unit.syncs and block.has_unreduced:
                self._reduce_unreduced(block)
            if block.is_kept and block.unit.frees_after_backward:
                block.reshard()

    def _reduce_unreduced(self, block: ShardedBlock) -> None:
        if self.is_callers_pass():
            raise self.fakes.recorder.refuse(
                "a block of FSDP2 that this pass does not use has gradients to reduce. Call `backward()` inside."
            )
        with torch.no_grad():
            pairs = zip(block.sharded, block.reduce((None,) * len(block.sharded)))
            for shard, gradient in (pair for pair in pairs if pair[1] is not None):
                shard.grad = gradient if shard.grad is None else shard.grad.add_(gradient)
                for hook in list((getattr(shard, torch_tensors.HOOK_TABLES[1]) or {}).values()):
                    hook(shard)

    def _block(self, unit: fsdp.Unit) -> ShardedBlock:
        if id(unit.state) not in self._blocks:
            self._blocks[id(unit.state)] = ShardedBlock(unit, not self._running and unit.may_be_root, self)
        return self._blocks[id(unit.state)]

    def _unshard(self, unit: fsdp.Unit) -> None:
        self._block(unit).unshard()
        self._block(unit).is_kept = True

    def _check_options(self, unit: fsdp.Unit) -> None:
        if option := unit.unsupported_option():
            raise self.fakes.recorder.refuse(f"{option} is not supported in a compiled step. Leave it at its default.")

    def _before_forward(self, state: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        block = self._block(fsdp.Unit(state))
        self._check_options(block.unit)
        was_reduced = any(each.result_was_passed and each.inputs for each in block.spans)
        if self._backward and was_reduced and self._backward.is_in(block.unit):
            self._backward.run_again.setdefault(block, autograd.next_node_number())
        if not block.in_backward and block not in self._running:  # not recomputed, nor a later module of its group
            block.is_root &= not self._running
            self._last_use = self._last_use if self._running else None
            self._running.add(block)
            block.unshard()
            inputs = [place_of(each) for each in fsdp.tensors_in((args, kwargs)) if each.requires_grad]
            block.spans.append(Span(inputs, autograd.next_node_number()))
            if block.is_root and block.unit.device.type != "cpu":
                args, kwargs = fsdp.map_tensors(lambda each: each.to(block.unit.device), (args, kwargs))
        policy = block.unit.policy
        if policy.cast_forward_inputs and policy.param_dtype:
            return fsdp.map_tensors(functools.partial(cast_floats, policy.param_dtype), (args, kwargs))
        return args, kwargs

    def _after_forward(self, state: Any, output: Any) -> Any:
        block = self._blocks[id(state)]
        for inner in self._partly_run() if block.is_root and not block.in_backward else ():
            inner.modules_to_run.clear()
            output = self._after_forward(inner.unit.state, output)
        self._running.discard(block)
        if not block.in_backward:
            frees = block.unit.frees_after_forward(block.is_root)
            block.spans[-1].end = autograd.next_node_number()
            use = _Use(block, block.gathered, block.gathered_at, block.spans[-1], frees, self._last_use)
            outputs = [each for each in fsdp.tensors_in(output) if each.requires_grad]
            if outputs:
                self._last_use = use
                self._hooks.append(lambda: self._before_backward(use))
                hook = weakref.proxy(self._hooks[-1])
                torch.autograd.graph.register_multi_grad_hook(outputs, lambda _: hook(), mode="any")
            if frees:
                block.reshard(block.unit.keeps_a_part)
                block.is_freed = self._backward is None  # a recomputation leaves them gathered
            else:
                block.is_kept = True
        dtype = block.unit.policy.output_dtype
        return fsdp.map_tensors(functools.partial(cast_floats, dtype), output) if dtype else output

    def _before_backward(self, use: _Use) -> None:
        block = use.block
        is_shared = block.gathered is not use.gathered or any(each.result_was_passed for each in block.spans)
        if is_shared and not block.is_freed and block.was_written():
            raise self.fakes.recorder.refuse(
                "the step writes to FSDP2's parameters, and one backward pass goes through several forward passes "
                "that used them. Write to them after the backward pass."
            )
        if block.is_freed or block.gathered is not use.gathered:
            use.was_freed |= self.last_write((*block.sharded, *use.gathered)) >= use.gathered_at
        for each in filter(None, (use, use.before)):
            if each.gathered_early_at is not None and self.last_write(each.block.sharded) >= each.gathered_early_at:
                each.gathered_in = None  # a hook has written to the shards since
            each.gathered_early_at = None
            self._gather_again(each)
        self._passed[block] = use, autograd.current_pass()
        block.install(use.gathered)  # activation checkpointing looks for them on the module
        block.gathered = use.gathered
        block.in_backward, block.is_freed, use.span.result_was_passed = True, False, True
        autograd.after_backward(block.end_backward)
        if self._backward and not self._backward.is_in(block.unit):
            around = [each for each in self.fakes.signature.units.values() if each.holds(block.unit)]
            root = next((each for each in around if all(map(each.holds, around))), block.unit)
            self._backward.roots.append(root)
            autograd.after_backward(functools.partial(self._end_model, self._backward, root))

    @torch.no_grad()
    def _gather_again(self, use: _Use) -> None:
        block, recorder = use.block, self.fakes.recorder
        if not use.was_freed or use.gathered_in == autograd.current_pass():
            return
        use.gathered_in = autograd.current_pass()
        block.check_part()
        may_differ = self.last_write((*block.sharded, *use.gathered)) >= use.gathered_at
        is_next = use.gathered is self._last_gathered  # its backward pass follows its forward pass at once
        usual = [*block.extended, *([] if is_next else block.worth_gathering_again())]  # an extension may have state
        # Others may be written to: by the caller before its backward pass, or here, perhaps by only some ranks.
        places = [
            at
            for at, pair in enumerate(zip(block.sharded, use.gathered))
            if at in usual or self.is_callers_pass() or (may_differ and self.last_write(pair) >= use.gathered_at)
        ]
        # Its peers may gather only the usual ones.
        if set(places) - set(usual) and not (self._fullgraph or self.is_callers_pass()):
            raise recorder.refuse(
                "the step writes to a parameter that FSDP2 must then gather again for the backward pass, and other "
                "ranks may not. Write to it after the backward pass, or pass fullgraph=True if every rank writes."
            )
        block.gather_again(places, use.gathered, may_differ)
        block.gathered_at, block.keeps_a_part = len(recorder.ops), False
