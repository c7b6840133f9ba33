"""What torchtitan needs to run on CPU at all, compiled or not. Import it first."""

import types

import torch
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention.flex_attention import AuxOutput, BlockMask, create_block_mask, create_mask
from torchtitan.tools import utils

utils.device_type = "cpu"
utils.device_module = types.SimpleNamespace(
    **dict.fromkeys(["set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"], lambda *_: None),
    current_device=lambda: 0,
    get_device_name=lambda _: "CPU",
    get_device_properties=lambda _: types.SimpleNamespace(total_memory=2**34),
    memory_stats=lambda _: {},
)
utils.get_local_device = lambda: torch.device("cpu")

from torchtitan.distributed import fsdp  # noqa: E402
from torchtitan.models.common.attention import attention  # noqa: E402


def dense_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, block_mask: BlockMask, **options: object
) -> tuple[torch.Tensor, AuxOutput]:
    """FlexAttention has no backward pass on CPU, so its mask goes to `scaled_dot_product_attention`."""
    mask = create_mask(block_mask.mask_mod, 1, 1, query.size(2), key.size(2), "cpu")
    attended = F.scaled_dot_product_attention(query, key, value, mask, scale=options["scale"], enable_gqa=True)
    return attended, AuxOutput()


def sum_gradients(model: torch.nn.Module) -> None:
    """Gloo cannot scale within a reduction."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)


fsdp.disable_fsdp_gradient_division = sum_gradients
attention.FlexInnerAttention._compiled_flex_attn = dense_attention
attention._compiled_create_block_mask = create_block_mask
