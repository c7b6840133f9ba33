"""What we know of PyTorch's own operators, beyond their schemas. An in-place form goes by the same name."""

import functools
from typing import Any

import torch

from onerank._torch.ops import Operator, traits_of
from onerank.ops.definition import OPERATORS, Definition

aten = torch.ops.aten

# `tests/test_fusion.py` compares each of these with eager, on special values too.
# Gathers and scatters stay out: Inductor wraps a negative index where PyTorch's own kernels reject it.
_FUSIBLE = """
    __lshift__ __rshift__ _log_softmax _log_softmax_backward_data _safe_softmax _softmax _softmax_backward_data _to_copy
    abs add addcdiv addcmul all amax amin any arange bitwise_and bitwise_not bitwise_or bitwise_xor cat ceil clamp
    clamp_max clamp_min clone constant_pad_nd copy cos div empty empty_like empty_strided eq erf exp expm1 fill flip
    floor floor_divide full full_like ge gelu gelu_backward gt index isinf isnan le leaky_relu lerp linalg_vector_norm
    log log1p logical_and logical_not logical_or lt masked_fill max maximum mean min minimum mse_loss mse_loss_backward
    mul native_dropout_backward native_layer_norm native_layer_norm_backward ne neg new_empty new_empty_strided new_full
    new_ones new_zeros nll_loss_backward ones ones_like pow reciprocal relu remainder repeat rsqrt rsub select_backward
    sigmoid sigmoid_backward silu silu_backward sin slice_backward sqrt stack sub sum tanh tanh_backward
    threshold_backward tril triu where zero zeros zeros_like
"""
ONLY_ON_GPU = frozenset({"_fused_rms_norm", "_fused_rms_norm_backward"})  # `tests/cuda` compares these
FUSIBLE = ONLY_ON_GPU.union(_FUSIBLE.split())

# Those that fuse where their result is boolean. Inductor does arithmetic on ints, and stores those as booleans.
_GIVE_BOOLEANS = """
    _to_copy all amax amin any bitwise_and bitwise_not bitwise_or bitwise_xor cat clone constant_pad_nd copy empty
    empty_like empty_strided eq fill flip full full_like ge gt isinf isnan le logical_and logical_not logical_or
    lt masked_fill maximum minimum mul ne new_empty new_empty_strided new_full new_ones new_zeros ones ones_like repeat
    stack tril triu where zero zeros zeros_like
"""
GIVE_BOOLEANS = frozenset(_GIVE_BOOLEANS.split())
TAKE_FLOATS = frozenset({"add", "addcdiv", "addcmul", "div", "lerp", "mul", "rsub", "sub"})  # that vary, when fused

_CHEAP = """
    _fused_rms_norm _to_copy abs add addcdiv addcmul cat clamp clamp_max clamp_min clone cos div erf exp expm1 gelu
    leaky_relu lerp log log1p masked_fill maximum minimum mul native_layer_norm neg pow reciprocal relu rsqrt rsub
    sigmoid silu sin sqrt sub tanh where
"""
_OTHER_CONTINUOUS = """
    _fused_rms_norm_backward _log_softmax_backward_data _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_efficient_attention_backward _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_flash_attention_for_cpu_backward _softmax_backward_data addmm baddbmm bmm constant_pad_nd
    convolution_backward copy empty_like gelu_backward glu_backward mean mm mse_loss_backward mv
    native_batch_norm_backward native_group_norm_backward native_layer_norm_backward new_empty new_empty_strided
    new_zeros nll_loss_backward ones_like sigmoid_backward silu_backward stack sum tanh_backward zeros_like
"""

# Measured with oneDNN's convolutions, which reorder all their tensors. Attention's backward pass sums in float32.
_WORKSPACES = {
    "convolution": 1,
    "convolution_backward": 1.25,
    "native_batch_norm": 0.01,
    "native_batch_norm_backward": 0.35,
    "_scaled_dot_product_flash_attention_for_cpu": 0.1,
    "_scaled_dot_product_flash_attention_for_cpu_backward": 0.1,
    **{f"_scaled_dot_product_{kind}_attention_backward": 0.25 for kind in ("flash", "efficient", "cudnn")},
}
_NEED_CONTIGUOUS = """
    _fused_rms_norm _fused_rms_norm_backward _log_softmax _log_softmax_backward_data _softmax _softmax_backward_data
    embedding_dense_backward native_group_norm native_group_norm_backward native_layer_norm native_layer_norm_backward
"""

ZEROS = (aten.new_zeros.default, aten.zeros.default, aten.zeros_like.default)
IN_PLACE_SCATTERS: dict[Any, Any] = {
    aten.index_add.default: aten.index_add_.default,
    aten.index_put.default: aten.index_put_.default,
    aten.masked_scatter.default: aten.masked_scatter_.default,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter_add.default: aten.scatter_add_.default,
}


@functools.cache
def definition_of(operator: Operator) -> Definition:
    traits = traits_of(operator)
    name = traits.family if traits.family.startswith("__") else traits.family.removesuffix("_")
    if traits.namespace == "onerank":
        return OPERATORS[name]
    if not traits.is_stock:
        return Definition(name)
    return Definition(
        name,
        shape_rule=operator,
        is_pure=True,
        keeps_order=False,
        draws=traits.is_random,
        is_fusible=traits.namespace == "aten" and name in FUSIBLE,
        is_continuous=name in (*_CHEAP.split(), *_OTHER_CONTINUOUS.split()),
        is_cheap=name in _CHEAP.split(),
        workspace=_WORKSPACES.get(name, 0),
        needs_contiguous=name in _NEED_CONTIGUOUS.split(),
    )
