"""FlexAttention. Inductor has kernels for these ops, and each is a region of its own."""

from typing import Any

import torch

from onerank._torch import attention
from onerank.ops.definition import define


def _results(score_mod: Any, mask_mod: Any, tensors: list[torch.Tensor], *_: Any) -> list[torch.Tensor]:
    query, _key, value = tensors
    per_row = query.new_empty(query.shape[:-1], dtype=torch.promote_types(query.dtype, torch.float32))
    return [query.new_empty((*query.shape[:-1], value.size(-1))), per_row, per_row]


ATTENTION = define(
    "flex_attention",
    attention.flex_attention,
    shape_rule=_results,
    is_pure=True,
    is_continuous=True,
    is_capturable=True,
)
ATTENTION_BACKWARD = define(
    "flex_attention_backward",
    attention.flex_attention_backward,
    shape_rule=lambda *args: [*args[3][:3], *args[5][: args[-1]]],
    is_pure=True,
    is_continuous=True,
    is_capturable=True,
)
