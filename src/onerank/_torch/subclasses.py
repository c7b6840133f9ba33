"""Wrapper subclasses: tensors that have no data of their own, and keep other tensors among their attributes.

A wrapper is copied as its shell and its attributes. That runs none of its class's code, where `__tensor_flatten__` may
wait for the GPU and `__tensor_unflatten__` may drop an attribute. The two only show that a class is meant to be traced.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from onerank._torch import tensors as torch_tensors
from onerank._torch.ops import DispatchMode

_OWN = frozenset([*torch_tensors.PLAIN_TYPES, DTensor])
_RAW: dict[str, Any] = {
    name: getattr(found := vars(torch._C.TensorBase)[name], "__get__" if not callable(found) else "__call__")
    for name in ("size", "stride", "storage_offset", "dtype", "device", "layout")
}
# The metadata that a class may ask to give by dispatch, with the option by which it asks.
_DISPATCHED: dict[str, dict[str, Any]] = {
    "stride": {"dispatch_sizes_strides_policy": "strides"},
    "size": {"dispatch_sizes_strides_policy": "sizes"},
    "device": {"dispatch_device": True},
    "layout": {"dispatch_layout": True},
}

_address: Callable[[torch.Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]
make_shell = torch.Tensor._make_wrapper_subclass
without_own_functions = torch._C.DisableTorchFunctionSubclass


def is_subclass(kind: type) -> bool:
    """Whether a tensor's class is none that onerank knows the insides of."""
    return kind not in _OWN and not issubclass(kind, DTensor)


def is_wrapped(tensor: torch.Tensor) -> bool:
    """Whether it is of such a class, or is a DTensor of one."""
    return is_subclass(type(torch_tensors.inner_of(tensor) if isinstance(tensor, DTensor) else tensor))


def obstacle(local: torch.Tensor) -> str | None:
    """Why a program cannot take a tensor that is no DTensor, and what it can take."""
    kind = type(local)
    with torch_tensors.without_function_overrides():
        if local.is_nested or _RAW["layout"](local) != torch.strided:
            form = "nested" if local.is_nested else f"of layout {_RAW['layout'](local)}"
            return f"a {kind.__name__} that is {form}. Use a dense tensor"
        if local.is_conj() or (is_subclass(kind) and local.is_neg()):
            return f"a conjugate view of a {kind.__name__}. Call `resolve_conj()` and `resolve_neg()` first"
        if not is_subclass(kind):
            return None
        if not (hasattr(kind, "__tensor_flatten__") and hasattr(kind, "__tensor_unflatten__")):
            return (
                f"a {kind.__name__}, which cannot be flattened. Give it `__tensor_flatten__` and `__tensor_unflatten__`"
            )
        if not torch._C._dispatch_keys(local).has(torch._C.DispatchKey.Python) or _address(local):
            return f"a {kind.__name__} that has data of its own. Make it a wrapper with a `__torch_dispatch__`"
    return None


@dataclasses.dataclass(frozen=True)
class Shell:
    """A wrapper without its attributes."""

    kind: type
    shape: Sequence[Any]
    strides: Sequence[Any]
    offset: Any
    dtype: torch.dtype
    device: torch.device
    dispatched: tuple[str, ...] = ()

    @staticmethod
    def of(wrapper: torch.Tensor) -> "Shell":
        with torch_tensors.without_function_overrides():
            found = [_RAW[name](wrapper) for name in ("size", "stride", "storage_offset", "dtype", "device")]
            return Shell(type(wrapper), *found, dispatched_by(wrapper))  # type: ignore[call-arg]

    def filled(self, attributes: Mapping[str, Any]) -> torch.Tensor:
        options = functools.reduce(operator.or_, map(_DISPATCHED.__getitem__, self.dispatched), dict[str, Any]())
        with torch_tensors.without_function_overrides():
            wrapper: torch.Tensor = make_shell(
                self.kind, self.shape, self.strides, self.offset, dtype=self.dtype, device=self.device, **options
            )
        for name, value in attributes.items():
            torch_tensors.set_attribute(wrapper, name, value)
        return wrapper


class _Dispatched(Exception):
    pass


class _Stop(DispatchMode):
    def __torch_dispatch__(self, *_: Any, **__: Any) -> Any:
        raise _Dispatched


def dispatched_by(wrapper: torch.Tensor) -> tuple[str, ...]:
    """A shell does not show its options, but for what they do."""
    found = []
    with torch_tensors.without_function_overrides(), _Stop():
        for name in _DISPATCHED:
            try:
                _RAW[name](wrapper)
            except _Dispatched:
                found.append(name)
    return tuple(found)


class _Give(DispatchMode):
    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__()
        self._tensor = tensor

    def __torch_dispatch__(self, *_: Any, **__: Any) -> Any:
        return self._tensor


def has_own_version(tensor: torch.Tensor) -> bool:
    """Whether a write to it leaves the versions of the tensors within it as they are."""
    return isinstance(tensor, DTensor) or is_subclass(type(tensor))


def share_version(new: torch.Tensor, other: torch.Tensor) -> None:
    """Give it the other's version counter, as `detach` does to whatever dispatch returns."""
    with torch_tensors.without_function_overrides():
        if not (new.is_inference() or other.is_inference()):
            with _Give(new):
                other.detach()


def plain_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Those that hold this rank's data of any tensor, each once."""
    if not is_subclass(type(local := torch_tensors.local_of(tensor))):
        return [local]
    inner = (each for each in tree_leaves(torch_tensors.attributes(local)) if isinstance(each, torch.Tensor))
    return list({id(plain): plain for each in inner for plain in plain_tensors(each)}.values())


def with_plain(tensor: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """A like tensor, outside autograd, with `change` applied to each of its `plain_tensors` in their order."""
    changed = {id(each): change(each) for each in plain_tensors(tensor)}

    def rebuilt(old: torch.Tensor) -> torch.Tensor:
        new = local = torch_tensors.local_of(old)
        if is_subclass(type(local)):
            new = Shell.of(local).filled(tree_map_only(torch.Tensor, rebuilt, torch_tensors.attributes(local)))
        new = changed.get(id(local), new)
        return torch_tensors.wrap(new, torch_tensors.spec_of(old)) if isinstance(old, DTensor) else new

    return rebuilt(tensor)


def as_plain(tensor: torch.Tensor) -> torch.Tensor:
    """A wrapper is copied into a plain buffer, as DDP and FSDP2 do before they send it."""
    if not is_subclass(type(tensor)):
        return tensor
    (buffer := torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)).copy_(tensor)
    return buffer


def gets_its_like(output: torch.Tensor) -> bool:
    """Whether its gradient is likely to be a wrapper like it, as for a class that every op keeps.

    One that has been quantized, or that an `autograd.Function` has made, more often gets a plain one.
    """
    if not is_wrapped(output) or isinstance(output.grad_fn, torch.autograd.function.BackwardCFunction):
        return False
    with torch_tensors.without_function_overrides():
        parts = plain_tensors(output)
        return output.is_contiguous() and all(each.dtype == output.dtype and each.is_contiguous() for each in parts)


def form_of(tensor: torch.Tensor) -> Any:
    """Equal for wrappers that differ only in their data and its strides. It holds no tensor."""
    local = torch_tensors.local_of(tensor)
    with torch_tensors.without_function_overrides():
        inner = (
            tree_map_only(torch.Tensor, _form_within, torch_tensors.attributes(local))
            if is_subclass(type(local))
            else None
        )
        return inner and type(local), local.shape, local.dtype, inner


def _form_within(tensor: torch.Tensor) -> Any:
    return form_of(tensor), torch_tensors.spec_of(tensor) if isinstance(tensor, DTensor) else None
