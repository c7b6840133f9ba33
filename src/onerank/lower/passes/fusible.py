"""Which ops Inductor is given: only those that `tests/test_fusion.py` compares with eager, on special values too."""

import torch

from onerank.graph.ir import Check, Formula, Helper, Op, Symbol, Value

# Gathers and scatters stay out: Inductor wraps a negative index where PyTorch's own kernels reject it.
_NAMES = """
    __lshift__ __rshift__ _log_softmax _log_softmax_backward_data _safe_softmax _softmax _softmax_backward_data _to_copy
    abs add addcdiv addcmul all amax amin any arange bitwise_and bitwise_not bitwise_or bitwise_xor cat ceil clamp
    clamp_max clamp_min clone constant_pad_nd copy cos div empty empty_like empty_strided eq erf exp expm1 fill flip
    floor floor_divide full full_like ge gelu gelu_backward gt index isinf isnan le leaky_relu lerp linalg_vector_norm
    log log1p logical_and logical_not logical_or lt masked_fill maximum mean minimum mse_loss mse_loss_backward mul
    native_dropout_backward native_layer_norm native_layer_norm_backward ne neg new_empty new_empty_strided new_full
    new_ones new_zeros nll_loss_backward ones ones_like pow random_words reciprocal relu remainder repeat rsqrt rsub
    select_backward sigmoid sigmoid_backward silu silu_backward sin slice_backward sqrt stack sub sum tanh
    tanh_backward threshold_backward tril triu where zero zeros zeros_like
"""
ONLY_ON_GPU = frozenset({"_fused_rms_norm", "_fused_rms_norm_backward"})  # `tests/cuda` compares these
FUSIBLE = ONLY_ON_GPU.union(_NAMES.split())
# Arithmetic stays out: Inductor does it on ints, and stores those in the buffer of booleans.
_GIVE_BOOLEANS = """
    _to_copy all amax amin any bitwise_and bitwise_not bitwise_or bitwise_xor cat clone constant_pad_nd copy empty
    empty_like empty_strided eq fill flip full full_like ge gt isinf isnan le logical_and logical_not logical_or
    lt masked_fill maximum minimum mul ne new_empty new_empty_strided new_full new_ones new_zeros ones ones_like repeat
    stack tril triu where zero zeros zeros_like
"""
GIVE_BOOLEANS = frozenset(_GIVE_BOOLEANS.split())
_TAKE_FLOATS = frozenset({"add", "addcdiv", "addcmul", "div", "lerp", "mul", "rsub", "sub"})
_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.bool)
_MOST_OPERANDS = 12


def family_of(op: Op) -> str:
    """The same for an operator's in-place form."""
    assert op.traits
    return op.traits.family if op.traits.family.startswith("__") else op.traits.family.removesuffix("_")


def _tensors(op: Op) -> list[Value]:
    return [each for each in (*op.operands, *op.values) if isinstance(each, Value)]


def _is_scalar_work(op: Op) -> bool:
    """Cheaper to run as it is, and it would tie together regions that only share a number."""
    operands = [each for each in op.operands if isinstance(each, Value)]
    stacks = op.traits is not None and op.traits.family == "stack"
    return all(not each.shape for each in (operands if stacks else _tensors(op)))


def _has_plain_arguments(op: Op, tensors: list[Value]) -> bool:
    """Whether they keep clear of the cases in which Inductor's formula is not the kernel's."""
    assert op.traits
    named, is_float = op.traits.bind(op.args, op.kwargs), any(each.dtype.is_floating_point for each in tensors)
    family = family_of(op)
    if family in ("floor_divide", "remainder") or named.get("rounding_mode"):
        return not is_float and type(named["other"]) is int and named["other"] > 0
    match family:
        case "index":
            return all(each.dtype != torch.bool for each in tensors[1:])
        case "pow":
            return tensors[0].dtype.is_floating_point and named["exponent"] in (1, 2, 3, -1)
        case "linalg_vector_norm":
            return named["ord"] == 2
        case "__lshift__" | "__rshift__":
            return type(named["other"]) is int and 0 <= named["other"] < 8 * tensors[0].dtype.itemsize
        case "nll_loss_backward":
            return named["weight"] is None and len(named["self"].shape) == 2
        case "arange":
            return not is_float
    return "out" not in op.kwargs and not op.kwargs.get("pin_memory")


def is_fusible(op: Op) -> bool:
    traits, tensors = op.traits, _tensors(op)
    if traits is None or traits.namespace not in ("aten", "onerank") or op.sizes or op.is_barrier or op.keeps_kernel:
        return False
    if family_of(op) not in FUSIBLE or _is_scalar_work(op) or len(op.operands) > _MOST_OPERANDS:
        return False
    if any(each.dtype not in _DTYPES or 0 in each.shape or each.device != tensors[0].device for each in tensors):
        return False
    if any(each.is_negated for each in tensors):
        return False
    if family_of(op) not in GIVE_BOOLEANS and any(each.dtype == torch.bool for each in (*op.written, *op.values)):
        return False
    # A kernel writes whole tensors or nothing: through a view it would have to copy all the rest.
    if tensors[0].device not in ("cpu", "cuda") or any(value.view or value.alias for value in op.written):
        return False
    if not _has_plain_arguments(op, tensors):
        return False
    if any(isinstance(each, Formula) and each.is_float for each in op.operands):
        plain = traits.name.endswith(("Tensor", "Scalar", "default"))
        return plain and family_of(op) in _TAKE_FLOATS
    return not any(isinstance(each, Symbol) and each.kind is not int for each in op.reads)


def is_light(op: Op) -> bool:
    return isinstance(op.target, Check) or (_is_scalar_work(op) and not isinstance(op.target, Helper)) or is_fusible(op)
