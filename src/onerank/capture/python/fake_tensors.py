"""The fake tensor that a trace gets for each real one."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from onerank._torch import tensors as torch_tensors
from onerank._torch.autograd import Accumulator, accumulators_of, hooks_suspended
from onerank._torch.overrides import stock
from onerank.capture.recorder import Recorder
from onerank.errors import Refusal
from onerank.program.differences import size_path
from onerank.signature import holders
from onerank.signature.call import Signature
from onerank.signature.holders import Items
from onerank.signature.tensors import FirstState, Strides


class _GradientWouldBeLost(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, refuse: Callable[[], Refusal]) -> torch.Tensor:
        ctx.refuse = refuse
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        if gradient is not None:
            raise ctx.refuse()
        return None, None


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

    def take_attributes(self, real: torch.Tensor, path: str, fake_of: Callable[[Any, str], Any]) -> None:
        for name in torch_tensors.user_attributes(real):
            setattr(self.tensor, name, fake_of(getattr(real, name), f"{path}.{name}"))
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


def fake_input(recorder: Recorder, signature: Signature, path: str) -> FakeInput:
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
    if info.memory.strides:
        info = dataclasses.replace(info, memory=Strides(strides=tuple(completed(info.memory.strides, "stride"))))
    if any(torch_tensors.pending_mask(each) is not None for each in info.placements):
        raise Refusal(f"`{path}` is an unreduced vocabulary lookup. Redistribute it before the step.")
    device = real.device if real.device.type == info.device else info.device
    with stock(False):
        fake = info.build(
            lambda sizes, strides: recorder.fake(sizes, strides, info.dtype, device),
            shape,
            signature.topology.meshes[info.mesh] if info.mesh else None,
            symbols,
        )
    if info.shard_order:
        torch_tensors.copy_shard_order(torch_tensors.spec_of(real), torch_tensors.spec_of(fake))
    recorder.add_input(path, torch_tensors.local_of(fake))
    fake.requires_grad_(info.requires_grad)
    if info.gradient_dtype:
        fake.grad_dtype = real.grad_dtype
    if not info.is_leaf:
        problem = f"the backward pass reaches `{path}`, which was computed outside the step."
        fake = _GradientWouldBeLost.apply(fake, lambda: recorder.refuse(f"{problem} Call `backward()` outside."))
    if info.is_parameter:
        torch_tensors.mark_parameter(fake)
    return FakeInput(fake, torch_tensors.spec_of(fake) if info.mesh else None, fake.grad_fn, info.requires_grad)


def _extras(tensor: torch.Tensor) -> Items:
    """The attributes and hooks that the application put on a tensor."""
    hooks = [item for table in torch_tensors.HOOK_TABLES for item in (getattr(tensor, table) or {}).items()]
    return [*((name, getattr(tensor, name)) for name in torch_tensors.user_attributes(tensor)), *hooks]
