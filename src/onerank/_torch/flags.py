"""The process-wide flags that kernels consult as they run, such as `allow_tf32`."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

_native: Any = torch._C
_PRECISIONS = [
    ("generic", "all"),
    *(("cuda", op) for op in ("all", "matmul", "conv", "rnn")),
    *(("mkldnn", op) for op in ("all", "matmul", "conv", "rnn")),
]
_SWITCHES = (
    "float32_matmul_precision",
    "cudnn_allow_tf32",
    "cudnn_enabled",
    "cudnn_benchmark",
    "cudnn_deterministic",
    "cublas_allow_fp16_reduced_precision_reduction",
    "cublas_allow_bf16_reduced_precision_reduction",
    "cublas_allow_fp16_accumulation",
    "deterministic_algorithms",
)


def _determinism() -> tuple[bool, bool]:
    return _native._get_deterministic_algorithms(), _native._get_deterministic_algorithms_warn_only()


# A getter and a setter for each flag. Setting an older flag overwrites newer ones, so the older come first.
_FLAGS: dict[str, tuple[Callable[[], Any], Callable[..., None]]] = {
    **{name: (getattr(_native, f"_get_{name}"), getattr(_native, f"_set_{name}")) for name in _SWITCHES},
    "deterministic_algorithms": (
        _determinism,
        lambda on, warn: _native._set_deterministic_algorithms(on, warn_only=warn),
    ),
    **{
        f"{backend}_{op}_fp32_precision": (
            functools.partial(_native._get_fp32_precision_getter, backend, op),
            functools.partial(_native._set_fp32_precision_setter, backend, op),
        )
        for backend, op in _PRECISIONS
    },
}
_GETTERS = [getter for getter, _ in _FLAGS.values()]


def _read(getter: Callable[[], Any]) -> Any:
    try:
        return getter()
    except RuntimeError:  # an older flag cannot be read once a newer one contradicts it
        return None


def kernel_flags() -> dict[str, Any]:
    return {name: _read(getter) for name, (getter, _) in _FLAGS.items()}


def kernel_flag_values() -> list[Any]:
    """As `kernel_flags`, in half the time."""
    try:
        return list(map(operator.call, _GETTERS))
    except RuntimeError:
        return list(map(_read, _GETTERS))


def set_kernel_flags(**wanted: Any) -> None:
    for name, (getter, setter) in _FLAGS.items():
        if (value := wanted.get(name)) is not None and value != _read(getter):
            setter(*value) if isinstance(value, tuple) else setter(value)
