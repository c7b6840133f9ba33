"""The fake tensor that a trace gets for each real one."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from onerank._torch import subclasses
from onerank._torch import symbols as symbolic
from onerank._torch import tensors as torch_tensors
from onerank._torch.autograd import Accumulator, accumulators_of, hooks_suspended
from onerank._torch.overrides import stock
from onerank.capture.recorder import Recorder
from onerank.errors import Refusal
from onerank.program.differences import size_path
from onerank.signature import holders
from onerank.signature.call import Signature
from onerank.signature.holders import Items
from onerank.signature.tensors import AS_SHARD, FirstState, Strides


class _GradientWouldBeLost(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, twin: Callable[[], torch.Tensor], refuse: Callable[[], Refusal]) -> Any:
        ctx.refuse = refuse
        ctx.set_materialize_grads(False)
        return twin()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        if gradient is not None:
            raise ctx.refuse()
        return None, None, None


@dataclasses.dataclass
class FakeInput:
    """With what it had when the step began."""

    tensor: torch.Tensor
    spec: Any
    node: Any  # its `grad_fn`
    requires_grad: bool
    gradient: torch.Tensor | None = None
    extras: Items = dataclasses.field(default_factory=list)
    accumulator: Any = None  # which keeps its hooks only while it is held
    shell: Any = None  # what `_shell_of` gave, if it has no data of its own

    @property
    def has_its_shell(self) -> bool:
        return _shell_of(self.tensor) == self.shell

    def take_attributes(self, real: torch.Tensor, path: str, fake_of: Callable[[Any, str], Any]) -> None:
        for name, value in torch_tensors.attributes(real).items():
            torch_tensors.set_attribute(self.tensor, name, fake_of(value, f"{path}.{name}"))
        self.extras = _extras(self.tensor)

    def take_gradient(
        self, real: torch.Tensor, accumulator: Accumulator | None, fake_of: Callable[[Any], Any], is_sharded: bool
    ) -> None:
        """With the hooks on it. FSDP sets a sharded parameter's gradient itself, and calls only the last kind."""
        if not real.is_leaf:
            return
        self.tensor.grad = self.gradient = fake_of(real.grad)
        before = _extras(self.tensor)
        for table in torch_tensors.HOOK_TABLES[is_sharded:]:
            if hooks := getattr(real, table):
                setattr(self.tensor, table, fake_of(hooks))
        self.extras = [*self.extras, *holders.changes(before, _extras(self.tensor))]
        if accumulator and (accumulator.before or accumulator.after) and not is_sharded:
            (self.accumulator,) = accumulators_of([self.tensor])
            self.accumulator.before.update(fake_of(accumulator.before))
            self.accumulator.after.update(fake_of(accumulator.after))

    def edge(self) -> GradientEdge:
        """Where its gradient arrives."""
        return GradientEdge(self.node or accumulators_of([self.tensor])[0].node, 0)

    def without_hooks(self) -> contextlib.AbstractContextManager[None]:
        """For a backward pass that ends here. The caller's autograd will call the real tensor's hooks."""
        tables = [getattr(self.tensor, name) for name in torch_tensors.HOOK_TABLES]
        tables += [self.accumulator.before, self.accumulator.after] if self.accumulator else []
        return hooks_suspended(tables)

    def changed_extras(self) -> Items:
        """An attribute goes by its name, and a hook by its number."""
        return holders.changes(self.extras, _extras(self.tensor))

    def accept_extra(self, name: str, value: Any) -> None:
        self.extras = [pair for pair in (dict(self.extras) | {name: value}).items() if pair[1] is not holders.ABSENT]


def fake_input(recorder: Recorder, signature: Signature, path: str, fake_of: Callable[[Any], Any]) -> FakeInput:
    """A wrapper has the real attributes until `take_attributes`. One within a DTensor must have its fake by now."""
    info, real, symbols = signature.infos[path], signature.objects[path], recorder.symbols
    real = real.parameter if isinstance(real, FirstState) else real

    def completed(known: Sequence[int | None], measure: str) -> list[Any]:
        paths = {dim: size_path(path, dim, measure) for dim, each in enumerate(known) if each is None}
        numbers = {dim: signature.numbers[each] for dim, each in paths.items()}
        numbers |= {
            dim: symbols.number(each, numbers[dim], low=2) for dim, each in paths.items() if each in signature.varying
        }
        return [numbers.get(dim, each) for dim, each in enumerate(known)]

    shape = completed(info.shape, "size")
    if info.shard_of:
        lengths = signature.infos[info.shard_of].shard_shape(signature.topology.meshes, symbols)
        shape = [lengths[dim] if each is AS_SHARD else each for dim, each in enumerate(shape)]
    if info.memory.strides:
        info = dataclasses.replace(info, memory=Strides(strides=tuple(completed(info.memory.strides, "stride"))))
    if any(torch_tensors.pending_mask(each) is not None for each in info.placements):
        raise Refusal(f"`{path}` is an unreduced vocabulary lookup. Redistribute it before the step.")
    device = real.device if real.device.type == info.device else torch.device(info.device)
    is_wrapped = isinstance(signature.objects[path], torch.Tensor) and subclasses.is_wrapped(real)

    def allocate(sizes: Sequence[Any], strides: Sequence[Any]) -> torch.Tensor:
        if not is_wrapped:
            return recorder.fake(sizes, strides, info.dtype, device)
        if info.mesh:
            return fake_of(torch_tensors.inner_of(real))
        shell = subclasses.Shell(type(real), sizes, strides, 0, info.dtype, device, info.dispatched)
        return shell.filled(torch_tensors.attributes(real))

    def build() -> torch.Tensor:
        # A view of a wrapper that was made in inference mode can only be taken of one that was too.
        with stock(False), torch.inference_mode(is_wrapped and real.is_inference() and not info.requires_grad):
            made = info.build(allocate, shape, signature.topology.meshes[info.mesh] if info.mesh else None, symbols)
        if info.shard_order:
            torch_tensors.copy_shard_order(torch_tensors.spec_of(real), torch_tensors.spec_of(made))
        return made

    fake = build()
    if not is_wrapped:
        recorder.add_input(path, torch_tensors.local_of(fake))
    fake.requires_grad = info.requires_grad
    if info.gradient_dtype:
        fake.grad_dtype = real.grad_dtype
    if not info.is_leaf:
        problem = f"the backward pass reaches `{path}`, which was computed outside the step. Call `backward()` outside."
        fake = _GradientWouldBeLost.apply(fake, build if is_wrapped else fake.detach, lambda: recorder.refuse(problem))
    if info.is_parameter:
        torch_tensors.mark_parameter(fake)
    spec, shell = torch_tensors.spec_of(fake) if info.mesh else None, _shell_of(fake) if is_wrapped else None
    return FakeInput(fake, spec, fake.grad_fn, info.requires_grad, shell=shell)


def _shell_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """It changes with the shape or the storage."""
    local = torch_tensors.local_of(tensor)
    with torch_tensors.without_function_overrides():
        sizes = () if subclasses.dispatched_by(local) else (*local.shape, *local.stride())
        return id(local), torch_tensors.storage_id(local), *map(symbolic.identity, sizes)


def _extras(tensor: torch.Tensor) -> Items:
    """The attributes and hooks that the application put on a tensor."""
    hooks = [item for table in torch_tensors.HOOK_TABLES for item in (getattr(tensor, table) or {}).items()]
    return [*torch_tensors.attributes(tensor).items(), *hooks]
