"""How far a right result may lie from the plain function's.

Fused kernels sum in another order, so an element may differ by a share of its tensor's largest value. That is not
enough for what follows from a gradient: Adam turns one that is only rounding, such as that of a key's bias, into a full
update of either sign. So the step is also run with all its gradients a little higher, and a little lower, by less than
would count as a difference in them. The spread of those outcomes is allowed too, element by element.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from onerank._torch import autograd, symbols, trials
from onerank._torch.overrides import Overrides
from onerank._torch.subclasses import plain_tensors


@dataclasses.dataclass(frozen=True, order=True)
class Precision:
    tolerance: float  # as a share of a tensor's largest value
    noise: float  # what is left of a gradient that should be 0, as a share of the largest of all gradients


_PRECISIONS = {
    torch.float64: Precision(1e-7, 1e-14),
    torch.float32: Precision(2e-3, 2e-6),
    torch.float16: Precision(3e-2, 1e-3),
    torch.bfloat16: Precision(8e-2, 4e-3),
    torch.float8_e4m3fn: Precision(0.13, 4e-3),
    torch.float8_e5m2: Precision(0.26, 4e-3),
}
_NOISE = 1e-6  # what a sum of terms near 1 may leave where it should give 0


def _precision(dtypes: Iterable[torch.dtype]) -> Precision:
    """That of the coarsest."""
    floats = (each.to_real() for each in dtypes if each.is_floating_point or each.is_complex)
    return max((_PRECISIONS.get(each, _PRECISIONS[torch.bfloat16]) for each in floats), default=Precision(0, 0))


def wrong_elements(got: torch.Tensor, outcomes: Sequence[torch.Tensor], dtypes: Iterable[torch.dtype]) -> torch.Tensor:
    """The first of the `outcomes` is the plain function's. The step computes in the `dtypes`."""
    if got.dtype in (torch.int8, torch.uint8):  # the codes of quantized floats, one or two in each byte
        rows = torch.stack([got, *outcomes])
        is_beyond = (got < rows[1:].amin(0)) | (got > rows[1:].amax(0))
        high, low = ((half[0] != half[1:]).all(0) for half in (rows >> 4, rows & 15))
        return is_beyond & (high | low)
    if not (got.is_floating_point() or got.is_complex()):
        return torch.stack([got != each for each in outcomes]).all(0)
    tolerance = _precision([got.dtype, *dtypes]).tolerance
    is_complex, (got, wanted, *others) = got.is_complex(), map(_as_real, (got, *outcomes))
    scale = float(wanted.abs().nan_to_num(0, 0, 0).max()) if wanted.numel() else 0.0
    low = high = wanted
    for each in others:
        low, high = torch.fmin(low, each), torch.fmax(high, each)
    is_right = torch.isclose(got, wanted, rtol=0, atol=tolerance * scale + _NOISE, equal_nan=True)
    if others:  # an update is not monotonic in its gradient, so it may lie somewhat beyond them
        nearest = got.clamp(2 * low - high, 2 * high - low)
        is_right |= torch.isclose(got, nearest, rtol=0, atol=tolerance * scale + _NOISE)
    return ~is_right.all(-1) if is_complex else ~is_right


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def autocast_dtypes() -> set[torch.dtype]:
    return {torch.get_autocast_dtype(each) for each in ("cpu", "cuda") if torch.is_autocast_enabled(each)}


@contextlib.contextmanager
def gradients_shifted(
    sign: int, leaves: Callable[[], Iterable[torch.Tensor]], dtypes: set[torch.dtype]
) -> Iterator[None]:
    """After each backward pass. Adds to `dtypes` those that gradients pass through, and those of autocast."""

    def backward(roots: Any, *args: Any, **kwargs: Any) -> None:
        nodes = _nodes_behind(roots, dtypes)
        stock_backward(roots, *args, **kwargs)
        if autograd.current_pass() == depth:
            reached = [node.variable for node in nodes if hasattr(node, "variable")]
            is_traced = any(symbols.is_fake(part) for each in reached for part in plain_tensors(each))
            owners = reached if is_traced else leaves()  # eager FSDP moves gradients to other leaves than the graph's
            _shift([each.grad for each in owners if each.is_leaf and each.grad is not None], sign, dtypes)

    def grad(roots: Any, *args: Any, **kwargs: Any) -> Any:
        _nodes_behind(roots, dtypes)
        found = stock_grad(roots, *args, **kwargs)
        if not isinstance(found, tuple) or autograd.is_transforming():
            return found
        found = tuple(None if each is None else each.clone() for each in found)
        _shift([each for each in found if each is not None], sign, dtypes)
        return found

    def enter_autocast(context: Any) -> Any:
        result = stock_enter(context)
        dtypes.update(autocast_dtypes())
        return result

    depth = autograd.current_pass()
    with Overrides() as overrides:
        stock_backward = overrides.function(torch.autograd, "backward", backward)
        stock_grad = overrides.function(torch.autograd, "grad", grad)
        stock_enter = overrides.function(torch.autocast, "__enter__", enter_autocast)
        yield


def _nodes_behind(roots: Any, dtypes: set[torch.dtype]) -> Iterable[Any]:
    nodes = autograd.nodes_behind(map(autograd.node_of, roots if isinstance(roots, list | tuple) else [roots]))
    dtypes.update(*map(trials.gradient_dtypes, nodes))
    return nodes


@torch.no_grad()
def _shift(gradients: list[torch.Tensor], sign: int, dtypes: set[torch.dtype]) -> None:
    """It asks for no tensor's value, so that a trace can follow it."""
    parts = (part for each in gradients for part in plain_tensors(each) if part.dtype == each.dtype)
    locals_ = [each for each in parts if each.layout == torch.strided and each.numel()]
    if not locals_:
        return
    largest = [each.abs().nan_to_num(0, 0, 0).max().float() for each in locals_]
    overall, precision = torch.stack([each.to(largest[0].device) for each in largest]).max(), _precision(dtypes)
    for each, own in zip(locals_, largest):
        each.add_(torch.maximum(own * (precision.tolerance / 4), overall.to(own.device) * precision.noise), alpha=sign)
