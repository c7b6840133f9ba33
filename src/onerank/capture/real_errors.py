"""Tells an error that eager would raise too, as for shapes that do not match, from one that only a trace meets."""

import types
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from onerank._torch import meshes
from onerank.graph.ir import leaves, map_leaves

_NATIVE = types.BuiltinFunctionType | types.MethodDescriptorType | types.WrapperDescriptorType
_PLAIN = bool | int | float | str | torch.dtype | torch.device | types.EllipsisType | None


class RealErrors(TorchFunctionMode):
    """Calls each of PyTorch's functions that raises once more, on real zeros."""

    def __init__(self) -> None:
        super().__init__()
        self.confirmed: Exception | None = None

    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return function(*args, **(kwargs or {}))
        except (IndexError, RuntimeError, ValueError) as error:
            if _may_repeat(function, (args, kwargs)) and _raises(type(error), function, args, kwargs or {}):
                self.confirmed = error
            raise


def _may_repeat(function: Any, operands: Any) -> bool:
    """Not a collective or a backward pass, nor with a stand-in or a symbol."""
    is_stock = isinstance(function, _NATIVE) or getattr(function, "__module__", None) == "torch.nn.functional"
    found = leaves(
        map_leaves(lambda each: [each.start, each.stop, each.step] if type(each) is slice else each, operands)
    )
    sizes = (size for each in found if isinstance(each, torch.Tensor) for size in each.shape)
    others = (each for each in found if not isinstance(each, torch.Tensor))
    return is_stock and all(issubclass(type(each), _PLAIN) for each in (*sizes, *others))


def _raises(kind: type[Exception], function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    def zeros(like: Any) -> Any:
        return torch.zeros(like.shape, dtype=like.dtype, device=like.device) if isinstance(like, torch.Tensor) else like

    gpus = {each.device for each in leaves((args, kwargs)) if isinstance(each, torch.Tensor) and each.is_cuda}
    with meshes.real_tensors(), torch.random.fork_rng(list(gpus), device_type="cuda"):
        try:
            args, kwargs = map_leaves(zeros, (args, kwargs))
        except RuntimeError:  # out of memory
            return False
        try:
            function(*args, **kwargs)
        except Exception as error:
            return type(error) is kind
    return False
