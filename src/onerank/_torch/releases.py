"""What has another name, or is missing, on some supported release of PyTorch."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import _mesh_layout

IS_BEFORE_2_13 = torch.__version__ < "2.13.0a0"
_layouts: Any = _mesh_layout

all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def one_dim_layout(sizes: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    if hasattr(_layouts, "_FlatLayout"):
        return _layouts._MeshLayout([_layouts._FlatLayout(sizes, strides)])
    return _layouts._MeshLayout(*((each[0] if len(each) == 1 else (each,)) for each in (sizes, strides)))


def sizes_and_strides(layout: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of one dimension of a mesh's layout."""
    pairs = zip(layout.shape, layout.stride) if hasattr(_layouts, "_FlatLayout") else layout.sizes_and_strides
    sizes, strides = zip(*pairs) if (pairs := list(pairs)) else ((), ())
    return sizes, strides


def collapsed(layout: Any) -> Any:
    """A mesh's layout as one dimension."""
    return layout.collapse() if hasattr(layout, "collapse") else layout.coalesce()


def parameter_groups(state: Any) -> list[Any]:
    """Of one `fully_shard` call."""
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def gathered_spec(parameter: Any) -> Any:
    """The DTensor layout of an FSDP parameter once it is gathered, or None if it is then a plain tensor."""
    return getattr(parameter, "_unsharded_dtensor_spec", getattr(parameter, "_tp_spec", None))
