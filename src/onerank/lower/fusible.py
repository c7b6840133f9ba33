"""Which ops Inductor is given."""

import torch

from onerank.graph.ir import Check, Formula, Helper, Op, Symbol, Value

# Beside the operators that are tagged pointwise. Gathers and scatters stay out: Inductor wraps a negative index
# where PyTorch's own kernels reject it.
_FUSIBLE_NAMES = """
    _fused_rms_norm _fused_rms_norm_backward _log_softmax _log_softmax_backward_data _safe_softmax _softmax
    _softmax_backward_data _to_copy all amax amin any arange cat clone constant_pad_nd copy empty empty_like
    empty_strided fill flip floor_divide full full_like gelu gelu_backward index linalg_vector_norm masked_fill mean
    mse_loss mse_loss_backward native_dropout_backward native_layer_norm native_layer_norm_backward new_empty
    new_empty_strided new_full new_ones new_zeros ones ones_like random_words repeat select_backward silu
    silu_backward slice_backward stack sum threshold_backward tril triu var_mean where zero zeros zeros_like
"""
_FUSIBLE = frozenset(_FUSIBLE_NAMES.split())
_TAKE_FLOATS = frozenset({"add", "addcdiv", "addcmul", "div", "lerp", "mul", "rsub", "sub"})
_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.bool)
_MOST_OPERANDS = 12


def _tensors(op: Op) -> list[Value]:
    return [each for each in (*op.operands, *op.values) if isinstance(each, Value)]


def _is_scalar_work(op: Op) -> bool:
    """Cheaper to run as it is, and it would tie together regions that only share a number."""
    operands = [each for each in op.operands if isinstance(each, Value)]
    stacks = op.traits is not None and op.traits.family == "stack"
    return all(not each.shape for each in (operands if stacks else _tensors(op)))


def is_fusible(op: Op) -> bool:
    traits, tensors = op.traits, _tensors(op)
    if traits is None or traits.namespace not in ("aten", "onerank") or op.seed or op.sizes or not tensors:
        return False
    if op.is_barrier or op.kwargs.get("pin_memory"):
        return False
    family = traits.family.removesuffix("_")
    if not (traits.is_pointwise or family in _FUSIBLE) or _is_scalar_work(op) or len(op.operands) > _MOST_OPERANDS:
        return False
    if any(each.dtype not in _DTYPES or 0 in each.shape or each.device != tensors[0].device for each in tensors):
        return False
    if tensors[0].device not in ("cpu", "cuda") or any(value.base.alias for value in op.written):
        return False
    if family == "index" and any(each.dtype == torch.bool for each in tensors[1:]):
        return False
    formulas = [each for each in op.operands if isinstance(each, Formula)]
    if any(each.is_float for each in formulas):
        plain = traits.name.endswith(("Tensor", "Scalar", "default"))
        return plain and family in _TAKE_FLOATS and (op.written or op.values)[0].dtype.is_floating_point
    return not any(isinstance(each, Symbol) and each.kind is float for each in op.reads)


def is_light(op: Op) -> bool:
    return isinstance(op.target, Check) or (_is_scalar_work(op) and not isinstance(op.target, Helper)) or is_fusible(op)
