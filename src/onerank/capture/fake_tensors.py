"""The fake tensor that a trace gets for each real one."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from onerank._torch import tensors as torch_tensors
from onerank._torch.overrides import stock
from onerank.capture.recorder import Recorder
from onerank.errors import Refusal
from onerank.signature import holders
from onerank.signature.call import Signature, size_path
from onerank.signature.holders import Items
from onerank.signature.tensors import FirstState


class _GradientWouldBeLost(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, refuse: Callable[[], Refusal]) -> torch.Tensor:
        ctx.refuse = refuse
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise ctx.refuse()


@dataclasses.dataclass
class FakeInput:
    """With what it had when the step began."""

    tensor: torch.Tensor
    spec: Any
    gradient: torch.Tensor | None = None
    extras: Items = dataclasses.field(default_factory=list)

    def take_over(self, real: torch.Tensor, path: str, fake_of: Callable[[Any, str], Any]) -> None:
        """Give it the real tensor's gradient, hooks and attributes."""
        hook_tables = [name for name in torch_tensors.HOOK_TABLES if getattr(real, name)]
        gradient = ["grad"] if real.is_leaf and real.grad is not None else []
        for name in (*gradient, *hook_tables, *torch_tensors.user_attributes(real)):
            setattr(self.tensor, name, fake_of(getattr(real, name), f"{path}.{name}"))
        self.gradient, self.extras = self.tensor.grad if gradient else None, _extras(self.tensor)

    def has_new_extras(self) -> bool:
        return bool(holders.changes(self.extras, _extras(self.tensor)))


def fake_input(recorder: Recorder, signature: Signature, path: str) -> FakeInput:
    info, real, symbols = signature.infos[path], signature.objects[path], recorder.symbols
    real = real.parameter if isinstance(real, FirstState) else real
    shape = [
        symbols.number(size_path(path, dim), real.size(dim), low=2) if size is None else size
        for dim, size in enumerate(info.shape)
    ]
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
    if not info.is_leaf:
        problem = f"the backward pass reaches `{path}`, which was computed outside the step. Detach it."
        fake = _GradientWouldBeLost.apply(fake, lambda: recorder.refuse(problem))
    if info.is_parameter:
        torch_tensors.mark_parameter(fake)
    return FakeInput(fake, torch_tensors.spec_of(fake) if info.mesh else None)


def _extras(tensor: torch.Tensor) -> Items:
    """The attributes and hooks that the application put on a tensor."""
    hooks = [item for table in torch_tensors.HOOK_TABLES for item in (getattr(tensor, table) or {}).items()]
    return [*((name, getattr(tensor, name)) for name in torch_tensors.user_attributes(tensor)), *hooks]
