"""Grouped matrix products: their shape, gradient and sharding rules."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from onerank._torch.tensors import StridedShard
from onerank.errors import Refusal
from onerank.spmd.shards import Shards, sharded_dim, strides_in_order

# By the operands' numbers of dimensions: the einsum labels of a, b and the result, then the label that offsets divide.
_FORMS = {
    (2, 3): ("mk", "gkn", "mn", "m"),
    (3, 3): ("gmk", "gkn", "gmn", None),
    (3, 2): ("gmk", "kn", "mn", "n"),
    (2, 2): ("mk", "kn", "gmn", "k"),
}
# Where PyTorch's kernel takes its offsets from the GPU.
_ARCHITECTURES, _MOST_GROUPS = (9, 10), 1023

Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class _Product(torch.autograd.Function):
    """The gradients of each form are two of the other forms, over the same groups."""

    @staticmethod
    def forward(ctx: Any, a: torch.Tensor, b: torch.Tensor, bounds: torch.Tensor, kernel: Kernel) -> torch.Tensor:
        ctx.save_for_backward(a, b, bounds)
        ctx.kernel = kernel
        return kernel(a, b, bounds)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, Any, None, None]:
        a, b, bounds = ctx.saved_tensors
        grad_a = _Product.apply(grad, b.mT, bounds, ctx.kernel) if ctx.needs_input_grad[0] else None
        grad_b = _Product.apply(a.mT, grad, bounds, ctx.kernel) if ctx.needs_input_grad[1] else None
        return grad_a, grad_b, None, None


def _on_gpu(a: torch.Tensor, b: torch.Tensor, bounds: torch.Tensor) -> torch.Tensor:
    """The zeros come from ops of their own, which fuse with whatever uses the product."""
    if a.ndim == 3:
        return _on_gpu(b.mT, a.mT, bounds).mT.contiguous()
    if b.ndim == 3:
        is_covered = (torch.arange(a.size(0), device=a.device) < bounds[-1])[:, None]
    else:
        is_covered = (bounds[:-1] < bounds[1:])[:, None, None]
    return torch.where(is_covered, torch.ops.onerank.gpu_grouped_mm(a, b, bounds), 0)


def _rolled_on_gpu(a: torch.Tensor, b: torch.Tensor, bounds: torch.Tensor) -> torch.Tensor:
    """The stock kernel's first group starts at 0, so roll what the groups divide to there, and the result back."""

    def rolled(rows: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
        return rows[(torch.arange(rows.size(0), device=rows.device) + shift) % rows.size(0)]

    if a.ndim == 3:
        return _rolled_on_gpu(b.mT, a.mT, bounds).mT.contiguous()
    start = bounds[0]
    if b.ndim == 3:
        return rolled(_on_gpu(rolled(a, start), b, bounds - start), -start).contiguous()
    return _on_gpu(rolled(a.mT, start).mT, rolled(b, start), bounds - start)


def _stays_on_gpu(a: torch.Tensor, offs: torch.Tensor) -> bool:
    if a.dtype != torch.bfloat16 or not a.is_cuda or not offs.is_cuda or offs.size(0) > _MOST_GROUPS:
        return False
    return torch.cuda.get_device_capability(a.device)[0] in _ARCHITECTURES


def grouped_mm(shards: Shards, a: Any, b: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """`torch._grouped_mm`, for plain tensors and DTensors."""
    _check(a, b, offs, bias)
    a_labels, b_labels, out_labels, ragged = _FORMS[a.ndim, b.ndim]
    sizes = dict(zip(a_labels + b_labels, (*a.shape, *b.shape)))
    bounds = None
    kernel: Kernel = torch.ops.onerank.grouped_mm
    if ragged:
        offs = offs.full_tensor() if isinstance(offs, DTensor) else offs
        sizes["g"] = offs.size(0)
        if _stays_on_gpu(a, offs):
            bounds, kernel = torch.ops.onerank.gpu_group_bounds(offs, sizes[ragged]), _on_gpu
        else:
            bounds = torch.ops.onerank.group_bounds(offs, sizes[ragged])
    if not isinstance(a, DTensor):
        return _local_product(kernel, a, b, bounds, out_dtype)

    mesh = a.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise Refusal("grouped_mm was called on a rank outside its operands' mesh. Call it on the mesh's ranks only.")
    cuts = [_cut(a_labels, of_a, b_labels, of_b) for of_a, of_b in zip(a.placements, b.placements)]
    lengths = dict(sizes)
    for label, parts, index in zip(cuts, mesh.shape, coordinate):
        if label:
            start, lengths[label] = shards.bounds(lengths[label], parts, index)
            if bounds is not None and label == "g":
                bounds = bounds.narrow(0, start, lengths[label] + 1)
                kernel = _rolled_on_gpu if kernel is _on_gpu else kernel
            elif bounds is not None and label == ragged:
                bounds = (bounds - start).clamp(0, lengths[label])

    def local(operand: DTensor, labels: str) -> torch.Tensor:
        # An operand that lacks the cut label is used whole by every rank, so its gradient is a partial sum.
        placed = operand.redistribute(placements=_placements(labels, cuts, Replicate()))
        return placed.to_local(grad_placements=_placements(labels, cuts, Partial()))

    shape = torch.Size(sizes[label] for label in out_labels)
    return DTensor.from_local(
        _local_product(kernel, local(a, a_labels), local(b, b_labels), bounds, out_dtype),
        mesh,
        _placements(out_labels, cuts, Partial()),
        shape=shape,
        stride=strides_in_order(shape, range(len(shape))),
    )


def _local_product(
    kernel: Kernel, a: torch.Tensor, b: torch.Tensor, bounds: torch.Tensor | None, dtype: Any
) -> torch.Tensor:
    with torch.autocast(a.device.type, enabled=False):
        product = torch.bmm(a, b) if bounds is None else _Product.apply(a, b, bounds, kernel)
    return product.to(dtype or a.dtype)


def _cut(a_labels: str, of_a: Placement, b_labels: str, of_b: Placement) -> str | None:
    """The label that one mesh dimension divides. Experts stay where they are; otherwise `b`, the weight, does."""
    held: dict[str, Placement] = {}
    for labels, placement in ((b_labels, of_b), (a_labels, of_a)):
        if (dim := sharded_dim(placement)) is not None:
            held.setdefault(labels[dim], placement)
    if isinstance(held.get("g"), StridedShard):
        raise Refusal("grouped_mm got experts in a strided shard. Redistribute them to Shard(0) first.")
    return "g" if "g" in held else next(iter(held), None)


def _placements(labels: str, cuts: list[str | None], otherwise: Placement) -> list[Placement]:
    return [Replicate() if cut is None else Shard(labels.index(cut)) if cut in labels else otherwise for cut in cuts]


def _check(a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor | None, bias: Any) -> None:
    def require(holds: Any, problem: str) -> None:
        if not holds:
            raise Refusal(f"grouped_mm: {problem}.")

    require((a.ndim, b.ndim) in _FORMS, f"the operands must have 2 or 3 dimensions, not {a.ndim} and {b.ndim}")
    require(
        a.dtype == b.dtype and a.is_floating_point(), f"cast the operands ({a.dtype}, {b.dtype}) to one float dtype"
    )
    require(bias is None, "`bias` is not supported, so add it to the result")
    require(isinstance(a, DTensor) == isinstance(b, DTensor), "pass two DTensors or two plain tensors")
    require(getattr(a, "device_mesh", None) == getattr(b, "device_mesh", None), "put both operands on one mesh")
    if all(isinstance(size, int) for size in (a.size(-1), b.size(-2))):
        require(a.size(-1) == b.size(-2), f"the contracted sizes must be equal, not {a.size(-1)} and {b.size(-2)}")
    if a.ndim == b.ndim == 3:
        require(offs is None, "two 3-D operands take no `offs`")
        require(a.size(0) == b.size(0), f"the numbers of groups must be equal, not {a.size(0)} and {b.size(0)}")
        return
    require(offs is not None and offs.ndim == 1, "`offs` must be a 1-D tensor of offsets, one for each group's end")
    assert offs is not None
    require(offs.dtype == torch.int32, f"`offs` has dtype {offs.dtype}, but offsets must be int32: pass `offs.int()`")
    for operand in (a, b):
        if operand.ndim == 3 and offs.size(0) != operand.size(0):
            require(False, f"`offs` has length {offs.size(0)}, but {operand.size(0)} groups need one offset each")
