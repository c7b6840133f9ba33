"""The insides of tensors, DTensors and placements."""

import functools
import operator
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, assert_never

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._ops._math_ops import _NormPartial
from torch.distributed.tensor.placement_types import _MaskPartial, _StridedShard

from onerank.errors import Refusal
from onerank.program import results

Spec = DTensorSpec
StridedShard = _StridedShard
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, FakeTensor, AsyncCollectiveTensor)
_UNWRAPPED = frozenset([torch.Tensor, torch.nn.Parameter])
HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
_MARKS = ("_is_param", "_is_buffer")
_BOOKKEEPING = (  # how their names start
    *("_is_hf_", "_dynamo_", "_has_dynamo_", "_specialize_on", "_fsdp_"),
    *("_sizes_capsule", "_strides_capsule", "_sym_sizes_capsule", "_sym_strides_capsule"),
)
_FAKE_BOOKKEEPING = ("_", "constant", "fake_", "real_tensor", "pytype", "dispatch_keys")
_SET_BY_USER = "_applications_attributes"

spec_of = operator.attrgetter("_spec")
inner_of = operator.attrgetter("_local_tensor")


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that holds this rank's data, with any pending collective finished."""
    if type(tensor) in _UNWRAPPED:
        return tensor
    if isinstance(tensor, DTensor):
        tensor = tensor._local_tensor
    return tensor.trigger_wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


add_to_each = torch._foreach_add_
copy_each = torch._foreach_copy_
chunks_side_by_side = torch._chunk_cat
without_autocast = torch._C._DisableAutocast
without_function_overrides = torch._C.DisableTorchFunction
storage_id: Callable[[torch.Tensor], int] = torch._C._storage_id  # type: ignore[attr-defined]


def are_local(tensors: list[Any]) -> bool:
    """Whether `local_of` would give each as it is."""
    return _UNWRAPPED.issuperset(map(type, tensors))


def storage_ids(tensors: list[torch.Tensor]) -> list[int]:
    """Of their local tensors."""
    return list(map(storage_id, tensors if are_local(tensors) else map(local_of, tensors)))


def make_spec(
    mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[Any], stride: Sequence[Any], dtype: torch.dtype
) -> Spec:
    return DTensorSpec(mesh, tuple(placements), TensorMeta(torch.Size(shape), tuple(stride), dtype))


def wrap(local: torch.Tensor, spec: Spec) -> DTensor:
    """A DTensor around `local`, outside autograd."""
    return DTensor(local, spec, requires_grad=False)


def set_spec(tensor: DTensor, spec: Spec) -> None:
    tensor._spec = spec


def placement_flags(spec: Spec) -> str:
    """What a spec says about the order of its shards beyond its placements; empty for the usual order."""
    usual = DTensorSpec(spec.mesh, spec.placements)
    return "" if spec.shard_order == usual.shard_order else repr(spec.shard_order)


def copy_shard_order(source: Spec, target: Spec) -> None:
    target.use_strided_shard_as_shard_order = source.use_strided_shard_as_shard_order
    target.shard_order = source.shard_order


def mark_parameter(tensor: torch.Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true for a tensor subclass."""
    tensor._is_param = True


def _is_bookkeeping(name: str) -> bool:
    return name in _MARKS or name.startswith(_BOOKKEEPING)


def user_attributes(tensor: torch.Tensor) -> list[str]:
    """The names of the attributes that the application, or its subclass, put on a tensor."""
    of_fakes = _FAKE_BOOKKEEPING if isinstance(tensor, FakeTensor) else ()
    set_by_user = vars(tensor).get(_SET_BY_USER, ())
    names = [
        name for name in vars(tensor) if name in set_by_user or not (_is_bookkeeping(name) or name.startswith(of_fakes))
    ]
    return names + [name for name in slots_of(type(tensor)) if hasattr(tensor, name)]


def slots_of(kind: type) -> list[str]:
    if kind in PLAIN_TYPES or issubclass(kind, DTensor):
        return []
    members = (pair for base in kind.__mro__ if "__slots__" in vars(base) for pair in vars(base).items())
    return [name for name, each in members if type(each) is types.MemberDescriptorType]


def attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """Its `user_attributes`, as they are stored."""
    table = vars(tensor)
    return {name: table[name] if name in table else getattr(tensor, name) for name in user_attributes(tensor)}


def set_attribute(tensor: torch.Tensor, name: str, value: Any) -> None:
    """Past any `__setattr__` or property of its class."""
    if type(getattr(type(tensor), name, None)) is types.MemberDescriptorType:
        object.__setattr__(tensor, name, value)
    else:
        vars(tensor)[name] = value


def attributes_to_keep(tensor: torch.Tensor) -> list[str]:
    """Of a new tensor. A module has taken note of what `nn.Buffer` says."""
    return [name for name in user_attributes(tensor) if name != "persistent" or "_is_buffer" not in vars(tensor)]


def note_attribute(tensor: torch.Tensor, name: str) -> None:
    """The application sets it, although its name may look like one of a fake tensor's own."""
    if isinstance(tensor, FakeTensor) and name.startswith("_") and not _is_bookkeeping(name):
        vars(tensor).setdefault(_SET_BY_USER, set()).add(name)


def dynamic_dims(tensor: torch.Tensor) -> frozenset[int]:
    """The dimensions marked with `mark_dynamic`."""
    marked = vars(tensor).get("_dynamo_dynamic_indices", ())
    return frozenset(dim % tensor.ndim for dim in marked)


def gradient_and_hooks(leaf: torch.Tensor) -> tuple[bool, bool, bool]:
    """Whether it lacks a gradient, and each of `HOOK_TABLES`."""
    return leaf.grad is None, not leaf._backward_hooks, not leaf._post_accumulate_grad_hooks


def same_metadata(tensors: Sequence[torch.Tensor], free: Mapping[int, Collection[int]]) -> Callable[..., bool]:
    """A native test for these types, dtypes, devices, sizes, strides and `requires_grad`.

    `free` has some dimensions by a tensor's position. Their sizes, and all its strides, may be any.
    """
    guards: Any = torch._C._dynamo.guards
    sizes = [[None if dim in free.get(at, ()) else n for dim, n in enumerate(t.shape)] for at, t in enumerate(tensors)]
    strides = [[None if at in free else stride for stride in t.stride()] for at, t in enumerate(tensors)]
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def pending_mask(placement: Placement) -> torch.Tensor | None:
    """The mask that a vocabulary-parallel lookup applies when it is reduced."""
    return placement.mask_buffer.data if isinstance(placement, _MaskPartial) else None


def describe_placement(placement: Placement) -> results.PlacementRef:
    match placement:
        case _StridedShard():
            return results.StridedSharded(placement.dim, int(placement.split_factor))
        case Shard():
            return results.Sharded(placement.dim)
        case Replicate():
            return results.Replicated()
        case _NormPartial():
            return results.UnreducedNorm(repr(placement.norm_type))
        case _MaskPartial():
            return results.UnreducedLookup(
                placement.reduce_op, tuple(placement.offset_shape or ()), placement.offset_dim
            )
        case Partial() if type(placement) is Partial:
            return results.Unreduced(placement.reduce_op)
    raise Refusal(f"The placement {placement!r} is not supported. Redistribute the tensor to Replicate or Shard.")


def build_placement(described: results.PlacementRef, mask: torch.Tensor | None = None) -> Placement:
    match described:
        case results.StridedSharded(dim, split_factor):
            return _StridedShard(dim, split_factor=split_factor)
        case results.Sharded(dim):
            return Shard(dim)
        case results.Replicated():
            return Replicate()
        case results.UnreducedNorm(order):
            return _NormPartial(float(order))
        case results.Unreduced(reduction):
            return Partial(reduction)
        case results.UnreducedLookup(reduction, shape, dim):
            masked = _MaskPartial(reduction, offset_shape=torch.Size(shape), offset_dim=dim)
            masked.mask_buffer.materialize_mask(mask)
            return masked
    assert_never(described)


class replaying:
    """Run recorded ops as they are: autograd, autocast and function modes have had their say during capture."""

    __slots__ = ("_autocast", "_functions", "_had_gradients")

    def __enter__(self) -> None:
        self._functions = without_function_overrides()
        self._functions.__enter__()
        self._autocast = without_autocast() if torch._C._is_any_autocast_enabled() else None
        if self._autocast:
            self._autocast.__enter__()
        self._had_gradients = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *error: Any) -> None:
        torch._C._set_grad_enabled(self._had_gradients)
        if self._autocast:
            self._autocast.__exit__(*error)
        self._functions.__exit__(*error)


def stock_grouped_mm(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    return torch.ops.aten._grouped_mm.default(a, b, ends)


def assert_on_device(holds: torch.Tensor, message: str) -> None:
    torch.ops.aten._assert_async.msg(holds, message)


def processor_features() -> dict[str, Any]:
    return dict(torch.cpu.get_capabilities())


@functools.cache
def _has_slow_blas() -> bool:
    """MKL leaves an AMD processor's AVX-512 unused."""
    is_such = "AMD" in processor_features().get("cpu_name", "") and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_such and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def large_mm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if (
        _has_slow_blas()
        and torch.backends.mkldnn.enabled
        and all(x.is_contiguous() or x.T.is_contiguous() for x in (a, b))
    ):
        return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
    return torch.mm(a, b)


def large_mm_into(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if not (out.is_cpu and out.dtype == torch.float32 and _has_slow_blas()):
        return torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)
    for columns, part in zip(out.split(1024, 1), b.split(1024, 1)):  # oneDNN allocates its result, so keep that small
        columns.copy_(large_mm(a, part))
    return out if bias is None else out.add_(bias)
