"""Launches a program's GPU kernels through the CUDA driver, so that loading needs neither Triton nor a compiler."""

import ctypes
import functools
import struct
import threading
from typing import Any

import torch

from onerank.errors import Error

_SLOT = 8  # bytes for each parameter
_MAX_DYNAMIC_SHARED_SIZE = 8  # a CUfunction_attribute
_USUAL_SHARED_BYTES = 48 * 2**10  # a kernel must ask for more than this


@functools.cache
def _driver() -> ctypes.CDLL:
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuLaunchKernel.argtypes = [ctypes.c_void_p, *[ctypes.c_uint] * 7, *[ctypes.c_void_p] * 3]
    return driver


def _call(name: str, *args: Any) -> None:
    if status := getattr(_driver(), name)(*args):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise Error(f"The CUDA driver's {name} failed with status {status}: {(text.value or b'unknown').decode()}.")


@functools.cache
def _primary_context(index: int) -> ctypes.c_void_p:
    """The context that PyTorch uses on this GPU."""
    torch.cuda.init()
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(device), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


class Kernel:
    """`codes` has one code of the `struct` module for each parameter."""

    def __init__(
        self,
        binaries: bytes,
        device: torch.device,
        name: str,
        span: tuple[int, int],
        codes: str,
        threads: int,
        shared_bytes: int,
    ) -> None:
        self._context, self._block = _primary_context(device.index), (threads, 1, 1, shared_bytes)
        self._binary = binaries[slice(*span)]  # the driver may read it as late as the first launch
        module, self._function = ctypes.c_void_p(), ctypes.c_void_p()
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            _call("cuModuleLoadData", ctypes.byref(module), self._binary)
            _call("cuModuleGetFunction", ctypes.byref(self._function), module, name.encode())
            if shared_bytes > _USUAL_SHARED_BYTES:
                _call("cuFuncSetAttribute", self._function, _MAX_DYNAMIC_SHARED_SIZE, shared_bytes)
        finally:
            _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))
        self._pack = struct.Struct("".join(f"{code}{_SLOT - struct.calcsize(code)}x" for code in codes)).pack_into
        self._values = ctypes.create_string_buffer(_SLOT * len(codes))
        start = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_void_p * len(codes))(*range(start, start + len(self._values), _SLOT))
        self._lock = threading.Lock()

    def __call__(self, x: int, y: int, z: int, stream: int, *values: float) -> None:
        """The caller has selected the kernel's device."""
        if x and y and z:
            with self._lock:
                self._pack(self._values, 0, *values)
                _call("cuCtxSetCurrent", self._context)  # a new thread has none yet
                _call("cuLaunchKernel", self._function, x, y, z, *self._block, stream, self._pointers, None)
