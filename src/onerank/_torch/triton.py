"""Loads a Triton kernel that Inductor generated."""

from typing import Any

import torch


def triton_kernel(name: str, source: str, device: torch.device) -> Any:
    from torch._inductor.codecache import PyCodeCache  # Triton kernels are wrapped in Inductor's launcher

    with torch.cuda.device(device):
        kernel = getattr(PyCodeCache.load(source.replace("DEVICE_INDEX", str(device.index))), name)
        kernel.precompile()
    return kernel
