"""What code asks of `torch.compile`, and tells it."""

import types
from collections.abc import Callable
from typing import Any

import torch

from onerank._torch.overrides import Overrides, unswitched

# Older names of `is_compiling` go through these modules.
_ALIASES = ("torch._utils", "torch._dynamo.external_utils", "typing_extensions", "warnings", "_py_warnings")
# A tensor subclass hides these from Dynamo alone: `torch.compile` still traces the ops that they run.
_OF_SUBCLASSES = ("__new__", "__init__", "__torch_dispatch__")
_DISABLING = frozenset(
    torch.compiler.disable(lambda: None, recursive=is_recursive).__code__ for is_recursive in (True, False)
)


def override_is_compiling(overrides: Overrides, called_by_user: Callable[..., bool]) -> None:
    """PyTorch's own code goes on to hear no: it would take paths that only Dynamo can follow."""
    original: Any = overrides.function(torch.compiler, "is_compiling", lambda: called_by_user(*_ALIASES) or original())


def is_dynamos_patch(value: Any) -> bool:
    """Such as its `Module.__init__`. A trace may have started Dynamo, which a rank that only loads does not."""
    return isinstance(value, types.FunctionType) and value.__globals__.get("__name__") == "torch._dynamo.mutation_guard"


def is_disabling(code: types.CodeType) -> bool:
    """Whether it is the wrapper that `torch.compiler.disable` puts around a callable."""
    return code in _DISABLING


def disabled_by_user(frame: types.FrameType) -> Any:
    """What such a wrapper is about to call, or None if that is one of PyTorch's own uses."""
    function = frame.f_locals["fn"]
    if frame.f_back and frame.f_back.f_globals.get("__name__") == "torch._compile":
        return None
    first = next(iter(frame.f_locals["args"]), None)
    if getattr(function, "__name__", "") in _OF_SUBCLASSES and torch.Tensor in getattr(
        first, "__mro__", type(first).__mro__
    ):
        return None
    if function is torch.nn.Module.__call__:  # of a class that is disabled as a whole
        return frame.f_locals["args"][0]
    if isinstance(owner := getattr(function, "__self__", function), torch.nn.Module):
        return owner
    plain = unswitched(getattr(function, "__func__", function))  # Dynamo may have wrapped one of our overrides
    is_pytorchs = isinstance(plain, types.FunctionType) and plain.__globals__.get("__name__", "").startswith("torch.")
    return None if is_pytorchs else function
