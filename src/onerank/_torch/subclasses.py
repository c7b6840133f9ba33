"""Wrapper subclasses: tensors that have no data of their own, and keep other tensors among their attributes.

A wrapper is copied as its shell and its attributes. That runs none of its class's code, where `__tensor_flatten__` may
wait for the GPU and `__tensor_unflatten__` may drop an attribute. The two only show that a class is meant to be traced.
"""

import copy
import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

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
_NO_PARTS = torch.nn.Module, DeviceMesh, type, types.ModuleType  # of a wrapper that refers to one

_address: Callable[[torch.Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]
make_shell = torch.Tensor._make_wrapper_subclass
without_own_functions = torch._C.DisableTorchFunctionSubclass


def is_subclass(kind: type) -> bool:
    """Whether a tensor's class is none that onerank knows the insides of."""
    return kind not in _OWN


def is_wrapped(tensor: torch.Tensor) -> bool:
    """Whether it is of such a class, or is a DTensor of one."""
    return is_subclass(type(torch_tensors.inner_of(tensor) if isinstance(tensor, DTensor) else tensor))


def obstacle(local: torch.Tensor) -> str | None:
    """Why a program cannot take a tensor whose class is not DTensor, and what it can take."""
    if issubclass(kind := type(local), DTensor):
        return f"a {kind.__name__}, which is a subclass of DTensor. Use a DTensor, or a wrapper around one"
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


def as_view(new: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
    """Have autograd take it for a view, with no op that its class would have to know."""
    with torch_tensors.without_function_overrides(), _Give(new):
        return torch.ops.aten.alias.default(base)


def _fields(value: Any) -> dict[str, Any] | None:
    """The attributes of a wrapper, or of an object in which one keeps tensors, such as a dataclass."""
    if issubclass(kind := type(value), torch.Tensor):
        return torch_tensors.attributes(value) if is_subclass(kind) else None
    if issubclass(kind, _NO_PARTS):
        return None
    table = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else {}
    slots = [name for name in torch_tensors.slots_of(kind) if hasattr(value, name)]
    stored = [*table.values(), *(getattr(value, name) for name in slots)]
    tensors = stored and [each for each in tree_leaves(stored) if isinstance(each, torch.Tensor)]
    if not tensors or any(isinstance(each, torch.nn.Parameter) for each in tensors):  # as in an optimizer
        return None
    return {name: getattr(value, name) for name in (*table, *slots)}  # as a read, so that a trace gets its fakes


def _contents(value: Any, seen: set[int]) -> Iterator[Any]:
    """It and all that is in it, with the structure of their attributes. What comes again is not entered again."""
    yield value
    local = torch_tensors.local_of(value) if isinstance(value, torch.Tensor) else value
    if id(local) not in seen and (fields := _fields(local)) is not None:
        seen.add(id(local))
        leaves, structure = tree_flatten(fields)
        yield structure
        for each in leaves:
            yield from _contents(each, seen)


def plain_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Those that hold this rank's data of any tensor, each once."""
    if not is_subclass(type(local := torch_tensors.local_of(tensor))):
        return [local]
    inner = (torch_tensors.local_of(each) for each in _contents(local, set()) if isinstance(each, torch.Tensor))
    return list({id(each): each for each in inner if not is_subclass(type(each))}.values())


def with_plain(tensor: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """A like tensor, outside autograd, with `change` applied to each of its `plain_tensors` in their order."""
    made: dict[int, Any] = {id(each): change(each) for each in plain_tensors(tensor)}

    def rebuilt(old: Any) -> Any:
        is_tensor = isinstance(old, torch.Tensor)
        local = torch_tensors.local_of(old) if is_tensor else old
        if id(local) not in made and (fields := _fields(local)) is not None:
            new = made[id(local)] = Shell.of(local).filled({}) if is_tensor else copy.copy(local)
            for name, value in tree_map(rebuilt, fields).items():
                torch_tensors.set_attribute(new, name, value)
        new = made.get(id(local), local)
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
        is_dense = bool(parts) and output.is_contiguous()
        return is_dense and all(each.dtype == output.dtype and each.is_contiguous() for each in parts)


def form_of(tensor: torch.Tensor) -> list[Any]:
    """Equal for wrappers whose `plain_tensors` correspond, and differ only in their data and its strides."""
    places: dict[int, int] = {}
    entered: set[int] = set()

    def form(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            local = torch_tensors.local_of(value)
            spec = torch_tensors.spec_of(value) if isinstance(value, DTensor) else None
            kind = is_subclass(type(local)) and type(local)
            return kind, places.setdefault(id(local), len(places)), local.shape, local.dtype, spec
        if id(value) in entered:
            return type(value), places.setdefault(id(value), len(places))
        is_comparable = isinstance(value, Hashable) or dataclasses.is_dataclass(value)
        return type(value), value if is_comparable else id(value)

    with torch_tensors.without_function_overrides():
        return list(map(form, list(_contents(torch_tensors.local_of(tensor), entered))))
