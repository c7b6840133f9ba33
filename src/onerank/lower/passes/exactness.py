"""Where a result's last bits matter. Two kernels for one op may round otherwise, and most uses cannot tell."""

from collections.abc import Hashable, Iterator

from onerank.graph.ir import Graph, Op, Phase, Suspend, Value
from onerank.lower.passes.fusible import family_of

# A small change in a float operand makes a small change in the result. Any other op may compare bits.
_CONTINUOUS_POINTWISE = """
    _to_copy abs add addcdiv addcmul clamp clamp_max clamp_min clone cos div erf exp expm1 gelu leaky_relu lerp log
    log1p masked_fill maximum minimum mul neg pow reciprocal relu rsqrt rsub sigmoid silu sin sqrt sub tanh where
"""
_OTHER_CONTINUOUS = """
    _fused_rms_norm _fused_rms_norm_backward _log_softmax_backward_data _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_efficient_attention_backward _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_flash_attention_for_cpu_backward _softmax_backward_data addmm baddbmm bmm cat constant_pad_nd
    convolution_backward copy empty_like gelu_backward glu_backward grouped_mm head_gradients mean mm mse_loss_backward
    mv native_batch_norm_backward native_group_norm_backward native_layer_norm native_layer_norm_backward new_empty
    new_empty_strided new_zeros ones_like sigmoid_backward silu_backward stack sum tanh_backward zeros_like
"""
CONTINUOUS_POINTWISE = frozenset(_CONTINUOUS_POINTWISE.split())
_CONTINUOUS = CONTINUOUS_POINTWISE.union(_OTHER_CONTINUOUS.split())


def is_continuous(op: Op) -> bool:
    if not op.traits:
        return op.is_attention or op.collective is not None
    return (
        op.traits.is_stock
        and family_of(op) in _CONTINUOUS
        and not op.kwargs.get("rounding_mode")
        and all(each.dtype.is_floating_point for each in (*op.written, *op.values))
    )


def needed_exactly(graph: Graph) -> set[Hashable]:
    """What the backward pass may compare with a result of the forward pass, as the gradient of a maximum does.

    A gradient is no such thing, so an op that is given one asks nothing of what the gradient was made from.
    """
    gradients: set[Hashable] = set()
    for op in graph.ops:
        if _starts_a_gradient(op) or (op.origin.phase == Phase.BACKWARD and not gradients.isdisjoint(op.reads)):
            gradients |= op.writes
    exact: set[Hashable] = set()
    for op in reversed(graph.ops):
        if op.origin.phase == Phase.BACKWARD:
            is_sensitive = not is_continuous(op) or not exact.isdisjoint(op.writes)
            # A view as another dtype shows the bits themselves.
            exact.update(
                each.storage
                for each in _tensors(op)
                if (is_sensitive or each.dtype != each.base.dtype) and each.storage not in gradients
            )
    return exact


def _starts_a_gradient(op: Op) -> bool:
    """The caller's backward pass, or the 1 that `backward()` makes for a loss."""
    is_one = op.traits and op.traits.family == "ones_like" and all(size == 1 for size in op.args[0].shape)
    return isinstance(op.target, Suspend) or bool(is_one and op.origin.phase != Phase.BACKWARD)


def _tensors(op: Op) -> list[Value]:
    return [each for each in op.operands if isinstance(each, Value)]


def cancelling_ops(graph: Graph) -> set[Op]:
    """The ops of each `(x * cos(x) - sin(x)) / y` and its like, as in the gradient of `sinc`.

    Near zero only their rounding is left, and the division magnifies it, so they must run as eager's own kernels.
    """
    makers = {value: op for op in graph.ops if op.traits for value in op.values}

    def made_by(operands: list[Value], *families: str) -> Iterator[Op]:
        return (makers[each] for each in operands if each in makers and family_of(makers[each]) in families)

    found: set[Op] = set()
    for quotient in (op for op in makers.values() if family_of(op) == "div" and len(_tensors(op)) == 2):
        for difference in made_by(_tensors(quotient)[:1], "sub", "rsub"):
            terms = _tensors(difference)
            factors = [each for product in made_by(terms, "mul") for each in _tensors(product)]
            if waves := list(made_by(terms + factors, "sin", "cos")):
                found.update(waves, [difference])
    return found
