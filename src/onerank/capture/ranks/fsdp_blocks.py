"""One block of `fully_shard`: gathers its parameters, and reduces their gradients."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch.distributed.tensor import Shard

from onerank._torch import autograd, fsdp, modules
from onerank._torch import tensors as torch_tensors
from onerank._torch.subclasses import as_plain
from onerank.capture.python.fakes import Fakes
from onerank.capture.ranks.collectives import Collectives
from onerank.capture.ranks.fsdp_extensions import Extension, as_bytes
from onerank.capture.ranks.fsdp_gradients import Span
from onerank.spmd.redistribute import Communicate, Redistributor

Tensor = torch.Tensor
_NEGLIGIBLE = 4096  # a block is at least this many times the size of a parameter that it keeps gathered


class _Owner(Protocol):
    """What follows all the blocks through a step."""

    fakes: Fakes
    rules: Redistributor
    collective: Collectives
    is_callers_pass: Callable[[], bool]

    def note_gathered(self, block: "ShardedBlock") -> None: ...

    def note_gradients(self, block: "ShardedBlock", node: Any, shards: list[Tensor]) -> None: ...

    def last_write(self, tensors: Sequence[Tensor]) -> int: ...

    def end_partial_runs(self) -> None: ...


class Gather(torch.autograd.Function):
    """One node for a whole block, so that its gradients are reduced together, once the last is ready."""

    @staticmethod
    def forward(ctx: Any, block: "ShardedBlock", *sharded: Tensor) -> tuple[Tensor, ...]:
        ctx.block = weakref.proxy(block)  # no cycle through a node is ever collected
        ctx.set_materialize_grads(False)
        gathered = block.gather()
        ctx.mark_non_differentiable(*(whole for whole, part in zip(gathered, sharded) if not part.requires_grad))
        return tuple(gathered)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        ctx.block.note_gradients(ctx, gradients)
        return None, *ctx.block.reduce(gradients)


class ShardedBlock:
    def __init__(self, unit: fsdp.Unit, is_root: bool, owner: _Owner) -> None:
        self.unit, self.is_root, self._owner = unit, is_root, owner
        self._rules, self._recorder, self._origins = owner.rules, owner.fakes.recorder, owner.fakes.recorder.origins
        self.parameters = unit.parameters()
        self.sharded = [self._table(each.homes[0][0])[each.homes[0][1]] for each in self.parameters]
        self.extended = {at for at in range(len(self.sharded)) if fsdp.has_extension(self._shard(at))}
        self._extensions: dict[int, tuple[Tensor, Extension]] = {}  # by the id of the gathered parameter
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
                self.gathered = Gather.apply(self, *self.sharded) if self.sharded else ()
            for tensor in self.gathered:
                torch_tensors.mark_parameter(tensor)
            self._owner.note_gathered(self)
        self.install(self.gathered)
        self.is_freed = False

    def reshard(self, keeps_a_part: bool = False) -> None:
        self.install(self.sharded)
        self.in_backward = self.is_kept = False
        self.is_freed, self.keeps_a_part = True, keeps_a_part

    def worth_gathering_again(self) -> list[int]:
        """For the backward pass. The others stay from the forward pass, for as long as any op needs them.

        Those are embedding tables, which no gradient reads, and parameters far smaller than their block. All ranks
        must choose alike, so what the step does with them has no say.
        """
        if all(type(module) is torch.nn.Embedding for each in self.parameters for module, _ in each.homes):
            return []
        sizes = [each.sharded.numel() for each in self.parameters]
        return [at for at, size in enumerate(sizes) if size * _NEGLIGIBLE > sum(sizes)]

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
        found = self._gather(range(len(self.sharded)))
        gathered = [
            self._as_gathered(parameter, each.finish() if isinstance(each, Extension) else each)
            for parameter, each in zip(self.parameters, found)
        ]
        self._extensions |= {id(t): (t, each) for t, each in zip(gathered, found) if isinstance(each, Extension)}
        return gathered

    def gather_again(self, places: Sequence[int], gathered: Sequence[Tensor], may_differ: bool) -> None:
        """So that the earlier values can be freed."""
        was_freed, self.is_freed = self.is_freed, False  # an extension may write to them
        for old, new in zip((gathered[at] for at in places), self._gather(places)):
            if isinstance(new, Extension):
                new.refill(self._extensions[id(old)][1], old, self._recorder)
                continue
            self._recorder.rebind(torch_tensors.local_of(old), new)
            if may_differ:
                self._recorder.value(new).base.twin = None
        self.is_freed = was_freed

    def _gather(self, places: Sequence[int]) -> list[Tensor | Extension]:
        """Each stage goes over all the parameters, so that its collectives can be joined."""
        extensions = {at: Extension(self.parameters[at], self._shard(at)) for at in places if at in self.extended}
        with self._origins.batched(math.inf, prepares_a_gather=True):
            for each in extensions.values():
                each.prepare(self._recorder)
        sent = {
            at: as_plain(cast_floats(self.parameters[at].compute_dtype, self._shard(at)))
            for at in places
            if at not in extensions
        }
        collective = as_bytes(self._owner.collective) if extensions else self._owner.collective
        with self._origins.batched(math.inf):
            for each in extensions.values():
                each.gather(collective)
            found = {at: self._gather_plain(at, each, collective) for at, each in sent.items()}
        return [extensions[at] if at in extensions else found[at] for at in places]

    def _shard(self, at: int) -> Tensor:
        return torch_tensors.local_of(self.sharded[at])

    def _gather_plain(self, at: int, local: Tensor, collective: Communicate) -> Tensor:
        parameter, sharded = self.parameters[at], self.sharded[at]
        spec, size = parameter.gathered_spec, sharded.size(parameter.dim)
        if spec is not None:
            where = spec.placements, spec.mesh.shape, spec.mesh.get_coordinate()
            size = self._rules.shards.local_shape(sharded.shape, *where)[parameter.dim]
        if parameter.shard_axis is None or parameter.mesh.size(parameter.shard_axis) == 1:
            return local.clone()  # a write to either must not reach the other
        rules = Redistributor(self._rules.shards, collective)
        return rules.gather(local, Shard(parameter.dim), size, parameter.mesh, parameter.shard_axis)

    def _as_gathered(self, parameter: fsdp.ShardedParameter, local: Tensor) -> Tensor:
        if (spec := parameter.gathered_spec) is None or parameter.gradient_placements:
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
        is_reduced_now = earlier is None and (is_callers_pass or self.unit.syncs)
        total = gradient if gradient is None or is_reduced_now else cast_floats(parameter.reduce_dtype, gradient)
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
        gradient = as_plain(cast_floats(parameter.reduce_dtype, gradient))
        return gradient / _divisor(parameter) if gradient.dtype == torch.float16 else gradient  # its sum could overflow

    def _scatter(self, parameter: fsdp.ShardedParameter, sharded: Tensor, local: Tensor) -> Tensor:
        if parameter.shard_axis is None or parameter.mesh.size(parameter.shard_axis) == 1:
            return local
        length = torch_tensors.local_of(sharded).size(parameter.dim)
        reduction = _reduction(parameter, local)
        return self._rules.reduce_scatter(local, parameter.dim, reduction, parameter.mesh, parameter.shard_axis, length)

    def _replicate(self, parameter: fsdp.ShardedParameter, _: Tensor, local: Tensor) -> Tensor:
        if parameter.replicate_axis is None or parameter.mesh.size(parameter.replicate_axis) == 1:
            return local
        group = parameter.mesh.get_group(parameter.replicate_axis)
        return self._owner.collective("all_reduce", local, group, _reduction(parameter, local))

    def _as_sharded(self, parameter: fsdp.ShardedParameter, sharded: Tensor, local: Tensor) -> Tensor:
        is_divided = local.dtype == torch.float16 or _reduction(parameter, local) == "avg"
        local = local.to(sharded.dtype) if is_divided else local.to(sharded.dtype) / _divisor(parameter)
        return torch_tensors.wrap(local.contiguous(), torch_tensors.spec_of(sharded))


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


def _reduction(parameter: fsdp.ShardedParameter, gradient: Tensor) -> str:
    """As in eager, the collectives do the dividing where they can. With no collective, dividing makes the copy."""
    axes = [each for each in (parameter.shard_axis, parameter.replicate_axis) if each is not None]
    is_mean = 1 < math.prod(map(parameter.mesh.size, axes)) == _divisor(parameter)
    return "avg" if is_mean and gradient.dtype in (torch.float32, torch.bfloat16) else "sum"


def _divisor(parameter: fsdp.ShardedParameter) -> float:
    return parameter.divide_factor or parameter.mesh.size()


def cast_floats(dtype: torch.dtype | None, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor
