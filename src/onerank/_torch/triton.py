"""Loads a Triton kernel that Inductor generated."""

from typing import Any

import torch


def triton_kernel(name: str, source: str, device: torch.device) -> Any:
    from torch._inductor import config  # Triton kernels are wrapped in Inductor's launcher
    from torch._inductor.async_compile import AsyncCompile

    with torch.cuda.device(device), config.patch(compile_threads=1):  # in this process, with no pool of workers
        return AsyncCompile().triton(name, source.replace("DEVICE_INDEX", str(device.index)))
