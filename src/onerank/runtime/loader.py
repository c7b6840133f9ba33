"""Turns a checked artifact into a Python function. This is the only place where an artifact's code runs."""

import ctypes
import functools
import math
import os
import tempfile
from typing import Any

import torch

from onerank import ops
from onerank._torch import tensors as torch_tensors
from onerank._torch.ops import NativeOperators
from onerank._torch.triton import kernel_from_source
from onerank.artifact import bytecode
from onerank.artifact.format import BYTECODE, CODE, CONSTANTS, GPU_KERNELS, KERNELS, Artifact
from onerank.errors import ArtifactError, Error, error_like
from onerank.ops.basic import restrided
from onerank.runtime import gpu
from onerank.runtime.debugging import LoadedCode

_ATEN = NativeOperators()
_C_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "f": ctypes.c_double}


def load(artifact: Artifact, device: Any) -> LoadedCode:
    library = _open_library(artifact.members[KERNELS]) if KERNELS in artifact.members else None
    namespace: dict[str, Any] = {
        "torch": torch,
        "math": math,
        "aten": _ATEN,
        "ops": torch.ops,
        "device": device,
        **ops.kernels(device),
        # The code around fused kernels calls these.
        "restrided": restrided,
        "scalar": lambda number, device: torch.scalar_tensor(number, dtype=torch.float64, device=device),
        "write": torch_tensors.copy_each,
        "cpp_kernel": functools.partial(_cpp_kernel, library),
        "gpu_kernel": functools.partial(gpu.Kernel, artifact.members.get(GPU_KERNELS, b""), device),
        "triton_kernel": kernel_from_source,
    }
    data, start = artifact.members.get(CONSTANTS, b""), 0
    for number, entry in enumerate(artifact.program.constants):
        constant = torch.empty([int(size) for size in entry.shape], dtype=getattr(torch, entry.dtype), device="cpu")
        constant.view(-1).view(torch.uint8).numpy().data[:] = data[start : start + constant.nbytes]
        start += constant.nbytes
        namespace[f"constant{number}"] = constant if entry.device == "cpu" else constant.to(device or entry.device)
    exec(bytecode.code_of(artifact.members[CODE], artifact.members.get(BYTECODE, b"")), namespace)
    return LoadedCode(artifact, namespace)


@functools.cache
def _open_library(image: bytes) -> ctypes.CDLL:
    """From memory where the system allows, so that no folder need be writable or executable."""
    try:
        if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
            descriptor = os.memfd_create("onerank-kernels")  # stays open: the loader knows a library by its path
            with open(descriptor, "wb", closefd=False) as file:
                file.write(image)
            return ctypes.CDLL(f"/proc/self/fd/{descriptor}")
        with tempfile.NamedTemporaryFile(suffix=".so") as copy:
            copy.write(image)
            copy.flush()
            return ctypes.CDLL(copy.name)
    except OSError as error:
        raise ArtifactError(
            f"The program's kernels cannot be loaded here ({error}). Compile on a system with this one's C++ runtime."
        ) from None


def _cpp_kernel(library: Any, name: str, kinds: str) -> Any:
    kernel = library[name]
    kernel.argtypes, kernel.restype = [_C_TYPES[kind] for kind in kinds], ctypes.c_char_p
    kernel.errcheck = _raise_failure
    return kernel


def _raise_failure(failure: bytes | None, *_: Any) -> None:
    if failure:
        message = failure.decode(errors="replace")
        if "index out of bounds" in message:
            raise error_like("builtins:IndexError", f"An index is out of range in a compiled kernel ({message}).")
        raise Error(f"A compiled kernel failed: {message}")
