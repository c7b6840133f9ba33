"""`fully_shard` as plain collectives: gather a block's parameters before each pass, reduce its gradients after."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import Shard

from onerank._torch import autograd, fsdp, modules
from onerank._torch import tensors as torch_tensors
from onerank._torch.overrides import Overrides
from onerank.capture.collectives import Collectives
from onerank.capture.fakes import Fakes
from onerank.capture.output import Deferred, invocation
from onerank.spmd.redistribute import Redistributor

Tensor = torch.Tensor


class _Gather(torch.autograd.Function):
    """One node for a whole block, so that its gradients are reduced together, once the last is ready."""

    @staticmethod
    def forward(ctx: Any, block: "_Block", *sharded: Tensor) -> tuple[Tensor, ...]:
        ctx.block = block
        ctx.set_materialize_grads(False)
        gathered = block.gather()
        ctx.mark_non_differentiable(*(whole for whole, part in zip(gathered, sharded) if not part.requires_grad))
        return tuple(gathered)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        return None, *ctx.block.reduce(gradients)


class _Block:
    def __init__(self, unit: fsdp.Unit, is_root: bool, owner: "ShardedModules") -> None:
        self.unit, self.is_root, self._owner = unit, is_root, owner
        self._rules, self._origins = owner.rules, owner.fakes.recorder.origins
        self.parameters = unit.parameters()
        self.sharded = [self._table(each.homes[0][0])[each.homes[0][1]] for each in self.parameters]
        self.gathered: tuple[Tensor, ...] = ()
        self.is_kept = False  # gathered beyond one pass, at the user's wish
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
            self.gathered = _Gather.apply(self, *self.sharded) if self.sharded else ()
            for tensor in self.gathered:
                torch_tensors.mark_parameter(tensor)
        self.install(self.gathered)

    def reshard(self) -> None:
        self.install(self.sharded)
        self.in_backward = self.is_kept = False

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

    def _accumulate(self, parameter: fsdp.ShardedParameter, gradient: Tensor | None) -> Any:
        """What there is to reduce. The caller's backward pass may come at any time, so it never keeps anything."""
        earlier, is_leaving = getattr(parameter.unreduced, fsdp.UNREDUCED), self._owner.is_leaving()
        total = None if gradient is None else _cast(parameter.reduce_dtype, gradient)
        if earlier is not None:
            total = earlier.clone() if total is None else earlier + total
            if is_leaving:  # in case another forward pass has taken it too
                earlier.zero_()
        if is_leaving or self.unit.syncs:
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
    was_freed: bool
    before: "_Use | None"  # whose backward pass is likely to come next
    gathered_in: int | None = None  # a backward pass


class ShardedModules:
    def __init__(
        self, fakes: Fakes, rules: Redistributor, collective: Collectives, is_leaving: Callable[[], bool]
    ) -> None:
        """`is_leaving` says whether the backward pass is that of the step's caller."""
        self.fakes, self.rules, self.collective, self.is_leaving = fakes, rules, collective, is_leaving
        self._blocks: dict[int, _Block] = {}
        self._running: set[_Block] = set()
        self._last_use: _Use | None = None

    def install(self, overrides: Overrides, before_switch: Callable[[], None], log: list[Deferred]) -> None:
        fsdp.bypass_hooks(overrides, self._before_forward, self._after_forward)
        fsdp.override_controls(
            overrides,
            self._unshard,
            lambda unit: self._block(unit).reshard(),
            before_switch,
            lambda *call: log.append(invocation(*call)),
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
            block.reshard()

    def _block(self, unit: fsdp.Unit) -> _Block:
        if id(unit.state) not in self._blocks:
            self._blocks[id(unit.state)] = _Block(unit, not self._running and unit.may_be_root, self)
        return self._blocks[id(unit.state)]

    def _unshard(self, unit: fsdp.Unit) -> None:
        with torch.enable_grad():
            self._block(unit).unshard()
        self._block(unit).is_kept = True

    def _check_options(self, unit: fsdp.Unit) -> None:
        if option := unit.unsupported_option():
            raise self.fakes.recorder.refuse(f"{option} is not supported in a compiled step. Leave it at its default.")

    def _before_forward(self, state: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        block = self._block(fsdp.Unit(state))
        self._check_options(block.unit)
        if not block.in_backward and block not in self._running:  # not recomputed, nor a later module of its group
            block.is_root &= not self._running
            self._last_use = self._last_use if self._running else None
            self._running.add(block)
            block.unshard()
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
            use = _Use(block, block.gathered, frees, self._last_use)
            outputs = [each for each in fsdp.tensors_in(output) if each.requires_grad]
            if outputs:
                self._last_use = use
                torch.autograd.graph.register_multi_grad_hook(outputs, lambda _: self._before_backward(use), mode="any")
            if frees or not (outputs or block.is_kept):
                block.reshard()
        dtype = block.unit.policy.output_dtype
        return fsdp.map_tensors(functools.partial(_cast, dtype), output) if dtype else output

    def _before_backward(self, use: _Use) -> None:
        for each in filter(None, (use, use.before)):
            if each.was_freed and each.gathered_in != autograd.current_pass():
                each.gathered_in = autograd.current_pass()
                self._gather_again(each)
        use.block.install(use.gathered)  # activation checkpointing looks for them on the module
        use.block.in_backward = True
        autograd.after_backward(use.block.end_backward)

    @torch.no_grad()
    def _gather_again(self, use: _Use) -> None:
        for old, new in zip(use.gathered, use.block.gather()):
            self.fakes.recorder.rebind(torch_tensors.local_of(old), torch_tensors.local_of(new))


def _divisor(parameter: fsdp.ShardedParameter) -> float:
    return parameter.divide_factor or parameter.mesh.size()


def _cast(dtype: torch.dtype | None, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor
