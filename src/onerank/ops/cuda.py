"""Streams, events, uploads, and the user's own Triton kernels."""

from typing import Any

import torch

from onerank.errors import Error
from onerank.ops.definition import Definition, define


def launch_triton(device: torch.device, kernel: Any, grids: list[Any], /, *args: Any, **kwargs: Any) -> None:
    """Launch a user's kernel. `grids` pairs the settings of each configuration with the grid for it."""

    def grid(named: dict[str, Any]) -> tuple[int, ...]:
        for settings, sizes in grids:
            if all(named.get(name) == value for name, value in settings.items()):
                return sizes
        raise Error("A Triton kernel's configurations have changed since its step was compiled. Delete the artifact.")

    with torch.cuda.device(device):
        kernel[grid](*args, **kwargs)


def triton_dtype(name: str) -> Any:
    import triton.language

    return triton.language.dtype(name)


def upload_floats(device: torch.device, floats: list[float]) -> torch.Tensor:
    """CUDA has read unpinned memory by the time that the copy returns, so nothing need wait."""
    return torch.tensor(floats, dtype=torch.float32, device="cpu").to(device, non_blocking=True)


UPLOAD_FLOATS = define("upload_floats", upload_floats, takes_device=True, is_pure=True, keeps_order=False)
LAUNCH_TRITON = define("launch_triton", launch_triton, takes_device=True)  # it may write to any of its tensors
INVOKE = define("invoke", lambda owner, method, *args: getattr(owner, method)(*args))
NEW_EVENT, SYNCHRONIZE = Definition("torch.cuda.Event"), Definition("torch.cuda.synchronize")

# Formulas call these.
define("triton_dtype", triton_dtype)
define("current_stream", lambda device: torch.cuda.current_stream(device), takes_device=True)
define("default_stream", lambda device: torch.cuda.default_stream(device), takes_device=True)
