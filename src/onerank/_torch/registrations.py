"""The rules that are registered for an operator: its backward pass, its fake kernel, autocast and sharding."""

import contextlib
import functools
import re
from typing import Any

import torch
from torch._library import custom_ops, simple_registry
from torch._library.autograd import Info
from torch.distributed.tensor import DTensor

from onerank._torch.ops import Operator

_STOCK_NAMESPACES = ("aten", "prim", "prims", "profiler", "c10d", "c10d_functional", "inductor", "onerank")
_KEY_THAT_A_TRACE_RUNS = re.compile(r"^(?:Autograd|Autocast|CompositeImplicit|Meta|FuncTorchBatched)[^:]*", re.M)
_PARTS_OF_A_DEFINITION = {
    "backward": "_backward_fn",
    "setup_context": "_setup_context_fn",
    "fake": "_abstract_fn",
    "vmap": "_vmap_fn",
}


def is_custom(namespace: str) -> bool:
    return namespace not in _STOCK_NAMESPACES and not namespace.startswith(("_c10d", "_dtensor"))


def operator_named(name: str) -> Operator | None:
    """Such as `aten.add.Tensor`."""
    with contextlib.suppress(AttributeError):
        return functools.reduce(getattr, name.split("."), torch.ops)  # type: ignore[return-value]
    return None


def rules_of(op: Operator) -> dict[str, Any]:
    """Equal for as long as nothing is registered anew. The dispatcher hides its kernels, so those are only counted."""
    rules: dict[str, Any] = {"kernels": " ".join(_KEY_THAT_A_TRACE_RUNS.findall(torch._C._dispatch_dump(op.name())))}
    if fake := simple_registry.singleton.find(op.name()).fake_impl.kernel:
        rules["fake kernel"] = fake.func
    rules |= {f"{key.name} kernel": each for key, each in op.py_kernels.items() if ".Autocast" in str(key)}
    if definition := custom_ops.OPDEFS.get(op.name()):
        rules |= {name: getattr(definition, attribute) for name, attribute in _PARTS_OF_A_DEFINITION.items()}
        rules["autocast"] = " ".join(str(each) for name, each in vars(definition).items() if "autocast" in name)
    name = f"GeneratedBackwardFor_{op.namespace}_{op._opname}_{op._overloadname}"
    if generated := [each for each in torch.autograd.Function.__subclasses__() if each.__name__ == name]:
        rules["autograd kernel"] = generated[-1].backward
    return rules


def held_by(value: Any) -> tuple[Any, ...]:
    """The functions in one of the objects that PyTorch keeps a rule in."""
    if isinstance(value, Info):
        return value._backward_fn, value._setup_context_fn
    return (value.func,) if type(value).__name__ == "_SingleDimStrategyInfo" else ()


def sharding_tables() -> list[dict[Operator, Any]]:
    dispatcher = DTensor._op_dispatcher
    names = "op_to_rules", "op_strategy_funcs", "op_single_dim_strategy_funcs"
    return [dispatcher._custom_op_handlers, *(getattr(dispatcher.sharding_propagator, name, {}) for name in names)]
