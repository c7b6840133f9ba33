"""`fully_shard` as plain collectives: gather a block's parameters before each pass, reduce its gradients after."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import Shard

from onerank._torch import fsdp, modules
from onerank._torch import tensors as torch_tensors
from onerank._torch.overrides import Overrides
from onerank.capture.collectives import Collectives
from onerank.capture.recorder import Recorder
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
        return None, *map(ctx.block.reduce, ctx.block.parameters, ctx.block.sharded, gradients)


class _Block:
    def __init__(self, unit: fsdp.Unit, is_root: bool, rules: Redistributor, collective: Collectives) -> None:
        self.unit, self.is_root, self._rules, self._collective = unit, is_root, rules, collective
        self.parameters = unit.parameters()
        self.sharded = [modules.parameters_of(each.homes[0][0])[each.homes[0][1]] for each in self.parameters]
        self.gathered: tuple[Tensor, ...] = ()
        self.in_backward = False

    def install(self, tensors: Any) -> None:
        for parameter, tensor in zip(self.parameters, tensors):
            for module, name in parameter.homes:
                modules.parameters_of(module)[name] = tensor

    def rest(self) -> None:
        self.install(self.sharded)
        self.in_backward = False

    def gather(self) -> list[Tensor]:
        # Casts go first, so that the gathers follow one another and can share a bucket.
        locals_ = [_cast(p.compute_dtype, torch_tensors.local_of(t)) for p, t in zip(self.parameters, self.sharded)]
        return list(map(self._gather, self.parameters, self.sharded, locals_))

    def _gather(self, parameter: fsdp.ShardedParameter, sharded: Tensor, local: Tensor) -> Tensor:
        spec, size = parameter.gathered_spec, sharded.size(parameter.dim)
        if spec is not None:
            where = spec.placements, spec.mesh.shape, spec.mesh.get_coordinate()
            size = self._rules.shards.local_shape(sharded.shape, *where)[parameter.dim]
        if parameter.shard_axis is not None and parameter.mesh.size(parameter.shard_axis) > 1:
            local = self._rules.gather(local, Shard(parameter.dim), size, parameter.mesh, parameter.shard_axis)
        if spec is None:
            return local.detach()
        return torch_tensors.wrap(
            local, torch_tensors.make_spec(spec.mesh, spec.placements, spec.shape, spec.stride, local.dtype)
        )

    def reduce(self, parameter: fsdp.ShardedParameter, sharded: Tensor, gradient: Any) -> Tensor | None:
        if gradient is None:
            return None
        if parameter.gathered_spec is not None:
            gradient = gradient.redistribute(placements=parameter.gathered_spec.placements).to_local()
        local, mesh = _cast(parameter.reduce_dtype, gradient), parameter.mesh
        divisor = parameter.divide_factor or mesh.size()
        if local.dtype == torch.float16:  # its sum could overflow
            local, divisor = local / divisor, 1
        if parameter.shard_axis is not None and mesh.size(parameter.shard_axis) > 1:
            length = torch_tensors.local_of(sharded).size(parameter.dim)
            local = self._rules.reduce_scatter(local, parameter.dim, "sum", mesh, parameter.shard_axis, length)
        if parameter.replicate_axis is not None and mesh.size(parameter.replicate_axis) > 1:
            local = self._collective("all_reduce", local, mesh.get_group(parameter.replicate_axis), "sum")
        return torch_tensors.wrap((local.to(sharded.dtype) / divisor).contiguous(), torch_tensors.spec_of(sharded))


class ShardedModules:
    def __init__(self, recorder: Recorder, rules: Redistributor, collective: Collectives) -> None:
        self._recorder = recorder
        self._new_block: Callable[..., _Block] = functools.partial(_Block, rules=rules, collective=collective)
        self._blocks: dict[int, _Block] = {}
        self._running: set[_Block] = set()

    def install(self, overrides: Overrides) -> None:
        fsdp.bypass_hooks(overrides, self._before_forward, self._after_forward)
        fsdp.override_unshard(overrides, self._refuse_unshard)

    def _refuse_unshard(self, *_: Any, **__: Any) -> None:
        raise self._recorder.refuse("`unshard()` cannot be compiled. Leave it out: each block gathers as it starts.")

    def finish(self) -> None:
        self._running.clear()
        for block in self._blocks.values():
            self._check_options(block.unit)
            block.rest()

    def _check_options(self, unit: fsdp.Unit) -> None:
        if option := unit.unsupported_option():
            raise self._recorder.refuse(f"{option} is not supported in a compiled step. Leave it at its default.")

    def _before_forward(self, state: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if id(state) not in self._blocks:
            self._blocks[id(state)] = self._new_block(fsdp.Unit(state), not self._running)
        block = self._blocks[id(state)]
        self._check_options(block.unit)
        if not block.in_backward and block not in self._running:  # not recomputed, nor a later module of its group
            self._running.add(block)
            block.gathered = _Gather.apply(block, *block.sharded) if block.sharded else ()
            for tensor in block.gathered:
                torch_tensors.mark_parameter(tensor)
            block.install(block.gathered)
            if block.is_root and block.unit.device.type != "cpu":
                args, kwargs = fsdp.map_tensors(lambda each: each.to(block.unit.device), (args, kwargs))
        policy = block.unit.policy
        if policy.cast_forward_inputs and policy.param_dtype:
            return fsdp.map_tensors(functools.partial(_cast, policy.param_dtype), (args, kwargs))
        return args, kwargs

    def _after_forward(self, state: Any, output: Any) -> Any:
        block = self._blocks[id(state)]
        self._running.discard(block)
        if not block.in_backward:
            frees = block.unit.frees_after_forward(block.is_root)
            hook = functools.partial(self._before_backward, block, block.gathered, frees)
            outputs = [each for each in fsdp.tensors_in(output) if each.requires_grad]
            if outputs:
                torch.autograd.graph.register_multi_grad_hook(outputs, hook, mode="any")
            if frees or not outputs:
                block.rest()
        dtype = block.unit.policy.output_dtype
        return fsdp.map_tensors(functools.partial(_cast, dtype), output) if dtype else output

    def _before_backward(self, block: _Block, gathered: tuple[Tensor, ...], was_freed: bool, _: Any) -> None:
        if was_freed:
            with torch.no_grad():
                for old, new in zip(gathered, block.gather()):
                    self._recorder.rebind(torch_tensors.local_of(old), torch_tensors.local_of(new))
        block.install(gathered)  # activation checkpointing looks for them on the module
        block.in_backward = True
        fsdp.after_backward(self.finish if block.is_root else block.rest)


def _cast(dtype: torch.dtype | None, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor
