"""What PyTorch's operators declare about themselves, and the mode that intercepts them."""

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from onerank._torch.overrides import Overrides

Operator = OpOverload
UNCHECKED_INDEX_PUT = torch.ops.aten._index_put_impl_.default  # if its last argument is True

_STOCK_NAMESPACES = ("aten", "prim", "prims", "onerank")
_ONLY_READ_STATISTICS = ("backward", "no_training", "no_update", "functional")
_METHODS = "view.default t.default transpose.int permute.default unsqueeze.default expand.default"
_FUNCTIONS = "mm.default addmm.default bmm.default add.Tensor mul.Tensor"
# The commonest ops, whose Python bindings take their schema's arguments and always choose that overload.
_BINDINGS = {
    f"aten.{name}": getattr(owner, name.partition(".")[0])
    for owner, names in ((torch._C.TensorBase, _METHODS), (torch._C._VariableFunctions, _FUNCTIONS))
    for name in names.split()
}


class NativeOperators:
    """Has `add.Tensor` like `torch.ops.aten`, but as a native function, which saves a third of a small op's time."""

    def __init__(self, behind: Any = torch.ops.aten) -> None:
        self._behind = behind

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._behind, name)
        native = _BINDINGS.get(str(found), found._op) if type(found) is OpOverload else NativeOperators(found)
        setattr(self, name, native)
        return getattr(self, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._behind(*args, **kwargs)


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Dynamo is off during a trace, so the handler can do without two wrappers that turn it off."""
        return False


@dataclasses.dataclass(frozen=True)
class Traits:
    name: str  # such as `aten.add.Tensor`
    namespace: str
    family: str  # such as `add`
    arguments: tuple[str, ...]
    defaults: dict[str, Any]
    written: tuple[str, ...]
    is_stock: bool  # any other op may do more than its schema says, such as to draw random numbers
    is_view: bool
    changes_view: bool  # in place, as `t_` does
    is_composite: bool  # on a CPU it is made of other ops
    has_gpu_kernel: bool
    is_pointwise: bool
    is_random: bool
    returns_tensors: bool

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**self.defaults, **dict(zip(self.arguments, args)), **kwargs}


@functools.cache
def traits_of(op: OpOverload) -> Traits:
    schema, name = op._schema, str(op)
    written = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    if op.namespace == "aten" and not any(each in name for each in _ONLY_READ_STATISTICS):
        # Batch norms update these, although most of their schemas do not say so.
        written += [each.name for each in schema.arguments if each.name.startswith("running_") and not each.alias_info]
    keys, is_dispatched = torch._C.DispatchKey, op.namespace == "aten" and torch._C._dispatch_has_kernel(op.name())

    def has_kernel(key: Any) -> bool:
        return is_dispatched and op.has_kernel_for_dispatch_key(key)

    return Traits(
        name=name,
        namespace=op.namespace,
        family=op._opname,
        arguments=tuple(each.name for each in schema.arguments),
        defaults={each.name: each.default_value for each in schema.arguments if each.has_default_value()},
        written=tuple(written),
        is_stock=op.namespace in _STOCK_NAMESPACES,
        is_view=op.is_view or op._opname.startswith(("_unsafe_view", "unsafe_split")),
        changes_view=torch.Tag.inplace_view in op.tags,
        is_composite=has_kernel(keys.CompositeImplicitAutograd) and not has_kernel(keys.CPU),
        has_gpu_kernel=has_kernel(keys.CUDA),
        is_pointwise=torch.Tag.pointwise in op.tags,
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        returns_tensors=any("Tensor" in str(each.type) for each in schema.returns),
    )


def out_of_place(op: OpOverload) -> OpOverload:
    """Such as `transpose.int` for `transpose_.default`."""
    packet = getattr(torch.ops.aten, op._opname.removesuffix("_"))
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next(each for each in overloads if traits_of(each).arguments == traits_of(op).arguments)


def assume(test: Any) -> None:
    """Take `test` to hold, and check it at run time if it depends on data."""
    torch._check(test)


def override_grouped_mm(overrides: Overrides, replacement: Callable[..., Any]) -> None:
    overrides.method(torch, "_grouped_mm", replacement)


def override_control_flow(
    overrides: Overrides, cond: Callable[..., Any], while_loop: Callable[..., Any], other: Callable[[str], Any]
) -> None:
    """`other(name)` is called for any further higher-order operator that has no `__call__` overridden."""
    overrides.function(sys.modules["torch._higher_order_ops.cond"], "cond", cond)
    overrides.function(sys.modules["torch._higher_order_ops.while_loop"], "while_loop", while_loop)

    def call(operator: HigherOrderOperator, /, *args: Any, **kwargs: Any) -> Any:
        if operator.name() == "custom_function_call":  # how `torch.func` applies an `autograd.Function`
            return stock_call(operator, *args, **kwargs)
        return other(operator.name())

    stock_call = overrides.method(HigherOrderOperator, "__call__", call)


def call_with_stand_ins(overrides: Overrides, stand_in: Callable[[Any], Any]) -> None:
    """For the arguments of an `autograd.Function`, which no function mode sees."""
    descriptor = inspect.getattr_static(torch.autograd.Function, "apply")

    def stock(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        return descriptor.__get__(None, kind)(*args, **kwargs)

    switch = overrides.switch(lambda kind, *args, **kwargs: stock(kind, *map(stand_in, args), **kwargs), stock)
    overrides.attribute(torch.autograd.Function, "apply", classmethod(switch))


@contextlib.contextmanager
def plain_eager() -> Iterator[None]:
    """Keep the backward pass on this thread, and run anything under `torch.compile` as written."""
    had_onednn, anomaly_mode = (
        torch._C._get_mkldnn_enabled(),
        (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
    )
    torch._C.set_anomaly_enabled(False)  # its test of each gradient would be a branch on data
    torch._C._set_mkldnn_enabled(False)  # its LSTM keeps what backward needs only if grad mode is on when it runs
    try:
        with (
            torch.autograd.set_multithreading_enabled(False),
            torch.compiler.set_stance("force_eager"),
        ):
            yield
    finally:
        torch._C._set_mkldnn_enabled(had_onednn)
        torch._C.set_anomaly_enabled(*anomaly_mode)


def is_active(mode: TorchDispatchMode) -> bool:
    """False within the mode's own handler, as while an operator's shape rule runs."""
    return mode in _get_current_dispatch_mode_stack()


def is_innermost(mode: TorchDispatchMode) -> bool:
    return _get_current_dispatch_mode_stack()[-1:] == [mode]
