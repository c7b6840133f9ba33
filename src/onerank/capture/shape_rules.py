"""Operators that PyTorch's own tracing gets wrong, or has no rule for."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

from onerank._torch import symbols as symbolic
from onerank._torch.ops import Operator, Traits, override_grouped_mm
from onerank._torch.overrides import Overrides
from onerank.capture.ranks.grouped import grouped_mm
from onerank.capture.recorder import Recorder
from onerank.capture.zeros import SymbolicZeros
from onerank.errors import Refusal
from onerank.graph.ir import Op, leaves
from onerank.spmd.shards import strides_in_order

aten = torch.ops.aten


class ShapeRules:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def install(self, overrides: Overrides) -> None:
        self._recorder.rules += SymbolicZeros(self._recorder).rule, self._rule
        override_grouped_mm(overrides, self._grouped_mm)
        self._stock_one_hot = overrides.method(F, "one_hot", self._one_hot)
        for kind in (symbolic.FakeTensor, DTensor):
            overrides.method(kind, "__bool__", _truth)

    def _grouped_mm(self, input: Any, mat2: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return grouped_mm(self._recorder.symbols, input, mat2, *args, **kwargs)
        except Refusal as refusal:
            raise self._recorder.refuse(str(refusal)) from None

    def _one_hot(self, tensor: torch.Tensor, num_classes: Any = -1) -> torch.Tensor:
        """On fake tensors PyTorch leaves out the check of the labels."""
        if not symbolic.is_fake(tensor) or tensor.dtype != torch.int64:
            return self._stock_one_hot(tensor, num_classes)
        width = self._recorder.symbols.env.new_from_data(int, is_size=True) if num_classes == -1 else num_classes
        return self._record(
            aten.one_hot.default, (tensor, num_classes), {}, self._empty((*tensor.shape, width), tensor)
        )

    def _rule(self, op: Operator, traits: Traits, args: Any, kwargs: Any) -> Any:
        if traits.name == "aten._grouped_mm.default":  # reached as an operator
            with self._recorder, torch.no_grad():
                return self._grouped_mm(*args, **kwargs)
        if (
            traits.namespace != "aten"
            or (traits.family not in _SPECIAL)
            or any(isinstance(each, DTensor) for each in leaves(args))
        ):
            return NotImplemented
        named = traits.bind(args, kwargs)
        match traits.family:
            case "equal":
                with self._recorder:
                    return args[0].shape == args[1].shape and bool((args[0] == args[1]).all())
            case "allclose":
                with self._recorder:
                    return bool(torch.isclose(*args, **kwargs).all())
            case "squeeze" | "squeeze_":
                return self._squeeze(traits, args[0], named.get("dim", list(range(args[0].ndim))))
            case "batch_norm_stats":
                layout = args[0].shape[1:2], (1,), torch.promote_types(args[0].dtype, torch.float32), args[0].device
                return tuple(self._record(op, args, kwargs, [self._recorder.fake(*layout) for _ in range(2)]))
            case "batch_norm_gather_stats" | "batch_norm_gather_stats_with_counts":  # they write, and do not say so
                raise self._recorder.refuse("`SyncBatchNorm` has kernels that cannot be traced. Use another norm.")
            case "_ctc_loss":
                scores, (frames, batch, _) = args[0], args[0].shape
                table = self._empty(
                    (batch, frames, self._recorder.symbols.env.new_from_data(int, is_size=True)), scores
                )
                return tuple(self._record(op, args, kwargs, [self._empty((batch,), scores), table]))
            case "_ctc_loss_backward":
                return self._record(op, args, kwargs, self._empty(named["log_probs"].shape, named["log_probs"]))
        written = [each for each in leaves([named[name] for name in traits.written]) if each is not None]
        self._recorder.record_write(Op(op, *self._recorder.operands((args, kwargs))), written)
        return args[0] if traits.returns_tensors else None

    def _squeeze(self, traits: Traits, tensor: torch.Tensor, dims: Any) -> Any:
        """PyTorch would take a size from data not to be 1."""
        if None not in map(symbolic.hint_of, tensor.shape):
            return NotImplemented
        if traits.written:
            raise self._recorder.refuse("`squeeze_` is given a size that depends on data. Use `squeeze`.")
        with self._recorder:
            for dim in sorted({range(tensor.ndim)[each] for each in leaves(dims)}, reverse=True):
                tensor = tensor.select(dim, 0) if tensor.size(dim) == 1 else tensor
            return aten.alias.default(tensor)

    def _empty(self, shape: Any, like: torch.Tensor) -> torch.Tensor:
        return self._recorder.fake(shape, strides_in_order(shape, range(len(shape))), like.dtype, like.device)

    def _record(self, op: Operator, args: Any, kwargs: Any, results: Any) -> Any:
        self._recorder.record(Op(op, *self._recorder.operands((args, kwargs))), results)
        return results


_ONLY_WRITE = ("_amp_update_scale_", "_amp_foreach_non_finite_check_and_unscale_")
_SPECIAL = frozenset(
    {
        *("equal", "allclose", "squeeze", "squeeze_", "_ctc_loss", "_ctc_loss_backward", *_ONLY_WRITE),
        *("batch_norm_stats", "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"),
    }
)


def _truth(tensor: torch.Tensor) -> bool:
    if tensor.numel() != 1:
        raise RuntimeError(f"the truth value of a tensor with {tensor.numel()} elements is ambiguous")
    return bool((tensor if tensor.dtype == torch.bool else tensor != 0).item())
