"""`fully_shard` as plain collectives: gather a block's parameters before each pass, reduce its gradients after."""

import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.distributed.tensor import Shard

from onerank._torch import autograd, fsdp, modules
from onerank._torch import tensors as torch_tensors
from onerank._torch.ops import Operator, Traits
from onerank._torch.overrides import Overrides
from onerank.capture.python.fakes import Fakes
from onerank.capture.python.output import Deferred, Invocation
from onerank.capture.ranks.collectives import Collectives
from onerank.capture.ranks.fsdp_gradients import Passes, Span, place_of
from onerank.graph.ir import leaves
from onerank.spmd.redistribute import Redistributor

Tensor = torch.Tensor

_WHOLE_PASS = "Call `backward()` without `inputs`, and read their `.grad`."


class _Gather(torch.autograd.Function):
    """One node for a whole block, so that its gradients are reduced together, once the last is ready."""

    @staticmethod
    def forward(ctx: Any, block: "_Block", *sharded: Tensor) -> tuple[Tensor, ...]:
        ctx.block = weakref.proxy(block)  # no cycle through a node is ever collected
        ctx.set_materialize_grads(False)
        gathered = block.gather()
        ctx.mark_non_differentiable(*(whole for whole, part in zip(gathered, sharded) if not part.requires_grad))
        return tuple(gathered)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        ctx.block.note_gradients(ctx, gradients)
        return None, *ctx.block.reduce(gradients)


class _Block:
    def __init__(self, unit: fsdp.Unit, is_root: bool, owner: "ShardedModules") -> None:
        self.unit, self.is_root, self._owner = unit, is_root, owner
        self._rules, self._origins = owner.rules, owner.fakes.recorder.origins
        self.parameters = unit.parameters()
        self.sharded = [self._table(each.homes[0][0])[each.homes[0][1]] for each in self.parameters]
        self.gathered: tuple[Tensor, ...] = ()
        self.gathered_at = 0  # among the recorder's ops
        self.is_kept = False  # gathered beyond one forward or backward pass
        self.is_freed = False  # eager's gathered parameters would have no storage
        self.keeps_a_part = False  # of those, and gathers from that and not from the shards
        self.spans: list[Span] = []
        self._accumulators: set[Any] = set()  # of the shards that have hooks
        self.in_backward = False
        self.modules_to_run = owner.fakes.copy_of(unit.modules_to_run)

    def _table(self, module: torch.nn.Module) -> dict[str, Any]:
        return self._owner.fakes.copy_of(modules.parameters_of(module))

    def install(self, tensors: Any) -> None:
        for parameter, tensor in zip(self.parameters, tensors):
            for module, name in parameter.homes:
                self._table(module)[name] = tensor

    def unshard(self) -> None:
        if not self.is_kept:
            self.check_part()
            with torch.enable_grad():  # a later forward pass may find them still gathered
                self.gathered = _Gather.apply(self, *self.sharded) if self.sharded else ()
            for tensor in self.gathered:
                torch_tensors.mark_parameter(tensor)
            self._owner.note_gathered(self)
        self.install(self.gathered)
        self.is_freed = False

    def reshard(self, keeps_a_part: bool = False) -> None:
        self.install(self.sharded)
        self.in_backward = self.is_kept = False
        self.is_freed, self.keeps_a_part = True, keeps_a_part

    def was_written(self) -> bool:
        """Whether the shards and the gathered parameters may have come to differ."""
        return self._owner.last_write((*self.sharded, *self.gathered)) >= self.gathered_at

    def check_part(self) -> None:
        if self.keeps_a_part and self.was_written():
            raise self._owner.fakes.recorder.refuse(
                "the step writes to parameters that FSDP2 reshards to part of the mesh after the forward pass. Write "
                "to them after the backward pass."
            )

    def note_gradients(self, node: Any, gradients: tuple[Tensor | None, ...]) -> None:
        self._owner.note_gradients(self, node, [each for each, got in zip(self.sharded, gradients) if got is not None])
        for shard, (accumulator, _) in zip(self.sharded, node.next_functions):
            if (hooks := getattr(shard, torch_tensors.HOOK_TABLES[1])) and accumulator not in self._accumulators:
                self._accumulators.add(accumulator)
                _call_only_with_a_gradient(accumulator, hooks)

    def end_backward(self) -> None:
        if self.in_backward and not self.unit.frees_after_backward:
            self.in_backward, self.is_kept = False, True
        elif self.in_backward or not self.is_kept:
            self.reshard()

    def gather(self) -> list[Tensor]:
        locals_ = [_cast(p.compute_dtype, torch_tensors.local_of(t)) for p, t in zip(self.parameters, self.sharded)]
        with self._origins.batched(math.inf):
            return list(map(self._gather, self.parameters, self.sharded, locals_))

    def _gather(self, parameter: fsdp.ShardedParameter, sharded: Tensor, local: Tensor) -> Tensor:
        spec, size = parameter.gathered_spec, sharded.size(parameter.dim)
        if spec is not None:
            where = spec.placements, spec.mesh.shape, spec.mesh.get_coordinate()
            size = self._rules.shards.local_shape(sharded.shape, *where)[parameter.dim]
        if parameter.shard_axis is not None and parameter.mesh.size(parameter.shard_axis) > 1:
            local = self._rules.gather(local, Shard(parameter.dim), size, parameter.mesh, parameter.shard_axis)
        else:
            local = local.clone()  # a write to either must not reach the other
        if spec is None or parameter.gradient_placements:
            return local.detach()
        return torch_tensors.wrap(
            local, torch_tensors.make_spec(spec.mesh, spec.placements, spec.shape, spec.stride, local.dtype)
        )

    def reduce(self, gradients: tuple[Tensor | None, ...]) -> list[Tensor | None]:
        """Each stage goes over all the parameters, so that its collectives can be joined."""
        autograd.after_backward(self._owner.end_partial_runs)
        found = dict(enumerate(map(self._accumulate, self.parameters, gradients)))
        for stage in (self._as_local, self._scatter, self._replicate, self._as_sharded):
            with self._origins.batched(math.inf):
                found = {
                    at: stage(self.parameters[at], self.sharded[at], each)
                    for at, each in found.items()
                    if each is not None
                }
        return list(map(found.get, range(len(gradients))))

    @property
    def has_unreduced(self) -> bool:
        return any(getattr(each.unreduced, fsdp.UNREDUCED) is not None for each in self.parameters)

    def _accumulate(self, parameter: fsdp.ShardedParameter, gradient: Tensor | None) -> Any:
        """What there is to reduce. The caller's backward pass may come at any time, so it never keeps anything."""
        earlier, is_callers_pass = getattr(parameter.unreduced, fsdp.UNREDUCED), self._owner.is_callers_pass()
        total = None if gradient is None else _cast(parameter.reduce_dtype, gradient)
        if earlier is not None:
            total = earlier.clone() if total is None else earlier + total
            if is_callers_pass:  # in case another forward pass has taken it too
                earlier.zero_()
        if is_callers_pass or self.unit.syncs:
            setattr(parameter.unreduced, fsdp.UNREDUCED, None)
            return total
        setattr(parameter.unreduced, fsdp.UNREDUCED, total if total is None or total is not gradient else total.clone())
        return None

    def _as_local(self, parameter: fsdp.ShardedParameter, _: Tensor, gradient: Any) -> Tensor:
        if spec := parameter.gathered_spec:
            if placements := parameter.gradient_placements:
                layout = torch_tensors.make_spec(spec.mesh, placements, spec.shape, spec.stride, gradient.dtype)
                gradient = torch_tensors.wrap(gradient, layout)
            pairs = enumerate(zip(gradient.placements, spec.placements))
            wanted = [given if axis in parameter.unreduced_axes else own for axis, (given, own) in pairs]
            gradient = gradient.redistribute(placements=wanted).to_local()
        return gradient / _divisor(parameter) if gradient.dtype == torch.float16 else gradient  # its sum could overflow

    def _scatter(self, parameter: fsdp.ShardedParameter, sharded: Tensor, local: Tensor) -> Tensor:
        if parameter.shard_axis is None or parameter.mesh.size(parameter.shard_axis) == 1:
            return local
        length = torch_tensors.local_of(sharded).size(parameter.dim)
        return self._rules.reduce_scatter(local, parameter.dim, "sum", parameter.mesh, parameter.shard_axis, length)

    def _replicate(self, parameter: fsdp.ShardedParameter, _: Tensor, local: Tensor) -> Tensor:
        if parameter.replicate_axis is None or parameter.mesh.size(parameter.replicate_axis) == 1:
            return local
        return self._owner.collective("all_reduce", local, parameter.mesh.get_group(parameter.replicate_axis), "sum")

    def _as_sharded(self, parameter: fsdp.ShardedParameter, sharded: Tensor, local: Tensor) -> Tensor:
        divisor = 1 if local.dtype == torch.float16 else _divisor(parameter)
        return torch_tensors.wrap((local.to(sharded.dtype) / divisor).contiguous(), torch_tensors.spec_of(sharded))


@dataclasses.dataclass
class _Use:
    """One forward pass through a block."""

    block: _Block
    gathered: tuple[Tensor, ...]
    gathered_at: int
    span: Span
    was_freed: bool
    before: "_Use | None"  # whose backward pass is likely to come next
    gathered_in: int | None = None  # a backward pass


@dataclasses.dataclass
class _Backward:
    """The outermost backward pass that is running."""

    graph: Passes = dataclasses.field(default_factory=Passes)
    accumulates: bool = True
    gathers: dict[Any, _Block] = dataclasses.field(default_factory=dict)  # the nodes that got gradients
    hooked: set[tuple[int, int]] = dataclasses.field(default_factory=set)  # such a node and a shard with hooks, by id
    roots: list[fsdp.Unit] = dataclasses.field(default_factory=list)  # of the models whose results it has passed
    ended: list[fsdp.Unit] = dataclasses.field(default_factory=list)  # those that it has finished with
    run_again: dict[_Block, int] = dataclasses.field(default_factory=dict)  # after their reduction, from which node

    def is_in(self, unit: fsdp.Unit) -> bool:
        return any(root.holds(unit) for root in self.roots)

    def has_met(self, unit: fsdp.Unit) -> bool:
        return any(root.holds(unit) for root in self.ended)


class ShardedModules:
    def __init__(
        self, fakes: Fakes, rules: Redistributor, collective: Collectives, is_callers_pass: Callable[[], bool]
    ) -> None:
        """`is_callers_pass` says whether the backward pass is that of the step's caller."""
        self.fakes, self.rules, self.collective, self.is_callers_pass = fakes, rules, collective, is_callers_pass
        self._blocks: dict[int, _Block] = {}
        self._running: set[_Block] = set()
        self._last_use: _Use | None = None
        self._hooks: list[Callable[[], None]] = []  # which autograd's nodes hold weakly
        self._backward: _Backward | None = None
        self._storages: dict[int, _Block] = {}  # of gathered parameters
        self._gathered: dict[int, tuple[Tensor, _Block]] = {}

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

    def _partly_run(self) -> list[_Block]:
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

    def note_gathered(self, block: _Block) -> None:
        block.gathered_at, block.keeps_a_part = len(self.fakes.recorder.ops), False
        for each in block.gathered:
            self._gathered[id(each)] = each, block
            self._storages[torch_tensors.storage_id(torch_tensors.local_of(each))] = block

    def last_write(self, tensors: Sequence[Tensor]) -> int:
        recorder = self.fakes.recorder
        return recorder.last_write([recorder.value(torch_tensors.local_of(each)).base for each in tensors])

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

    def note_gradients(self, block: _Block, node: Any, shards: list[Tensor]) -> None:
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
                is_direct = [not isinstance(each, autograd.node_class_of(_Gather)) for each in senders]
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

    def _reduce_unreduced(self, block: _Block) -> None:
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

    def _block(self, unit: fsdp.Unit) -> _Block:
        if id(unit.state) not in self._blocks:
            self._blocks[id(unit.state)] = _Block(unit, not self._running and unit.may_be_root, self)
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
            return fsdp.map_tensors(functools.partial(_cast, policy.param_dtype), (args, kwargs))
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
        return fsdp.map_tensors(functools.partial(_cast, dtype), output) if dtype else output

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
            if each.was_freed and each.gathered_in != autograd.current_pass():
                each.gathered_in = autograd.current_pass()
                self._gather_again(each)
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
        block.check_part()
        may_differ = self.last_write((*block.sharded, *use.gathered)) >= use.gathered_at
        for old, new in zip(use.gathered, block.gather()):
            recorder.rebind(torch_tensors.local_of(old), torch_tensors.local_of(new))
            if may_differ:
                recorder.value(torch_tensors.local_of(new)).base.twin = None
        block.gathered_at, block.keeps_a_part = len(recorder.ops), False


def _call_only_with_a_gradient(accumulator: Any, hooks: dict[int, Any]) -> None:
    """FSDP calls a shard's hooks when it has reduced a gradient. Autograd also calls them when it is given none."""
    suspended: dict[int, Any] = {}

    def before(gradients: tuple[Tensor | None, ...]) -> None:
        if gradients[0] is None:
            suspended.update(hooks)
            hooks.clear()

    def after(*_: Any) -> None:
        hooks.update(suspended)
        suspended.clear()

    accumulator.register_prehook(before)
    accumulator.register_hook(after)


def _divisor(parameter: fsdp.ShardedParameter) -> float:
    return parameter.divide_factor or parameter.mesh.size()


def _cast(dtype: torch.dtype | None, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor
