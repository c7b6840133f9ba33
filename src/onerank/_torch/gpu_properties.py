"""What code may ask about this rank's GPU, and which of that it does ask.

A property goes by its name in `torch.cuda.get_device_properties()`, or by one of the names here.
"""

import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from onerank._torch.overrides import Overrides

CAPABILITY, CUDNN, COUNT, AVAILABLE = "capability", "cudnn version", "count", "available"

_native: Any = torch._C
_FIXED_BY_CAPABILITY = (
    *("major", "minor", "warp_size", "regs_per_multiprocessor", "xcc_count"),
    *("max_threads_per_block", "max_threads_per_multi_processor"),
)
_BY_TRITONS_NAME = {  # the others follow from the capability
    "max_shared_mem": "shared_memory_per_block_optin",
    "multiprocessor_count": "multi_processor_count",
    "sm_clock_rate": "clock_rate",
    "mem_clock_rate": "memory_clock_rate",
    "mem_bus_width": "memory_bus_width",
}
# Native code has looked at cuDNN's version to choose one of these ops, or its results' layout.
_CHOSEN_BY_CUDNN = re.compile(
    "cudnn|_att(entio)?n|_safe_softmax|convolution|batch_norm|grid_sampler|ctc_loss|_thnn_fused"
)


def value_of(name: str) -> str:
    if name == AVAILABLE:
        return str(torch.cuda.is_available())
    if not torch.cuda.is_available():
        return "none"
    if name == CAPABILITY:
        return "sm_{}{}".format(*torch.cuda.get_device_capability())
    if name == COUNT:
        return str(torch.cuda.device_count())
    if name == CUDNN:
        return str(_native._cudnn.getVersionInt()) if torch.backends.cudnn.is_available() else "none"
    return str(getattr(torch.cuda.get_device_properties(), name, "unknown"))


def asked_natively(operators: Iterable[str]) -> set[str]:
    """By the C++ that has chosen these ops for a GPU. No override sees that."""
    return {CAPABILITY, CUDNN} if any(map(_CHOSEN_BY_CUDNN.search, operators)) else {CAPABILITY}


def watch(overrides: Overrides, asked: set[str], called_by_user: Callable[[], bool] = lambda: False) -> None:
    """Adds to `asked` each property that Python reads.

    PyTorch counts the GPUs before each use of one, so that is a read only if `called_by_user()`.
    """
    if torch.version.cuda is None:  # every answer then follows from the build
        return

    def noting(original: Callable[..., Any], *names: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            asked.update(names)
            return original(*args, **kwargs)

        return overrides.switch(call, original)

    def watch_function(owner: Any, name: str, what: str, counts: Callable[[], bool] = lambda: True) -> None:
        def call(*args: Any, **kwargs: Any) -> Any:
            asked.update([what] * counts())
            return original(*args, **kwargs)

        original = overrides.function(owner, name, call)

    kind = _native._CudaDeviceProperties
    fields = {name: each for name, each in vars(kind).items() if isinstance(each, property)}
    for name, field in fields.items():
        overrides.attribute(kind, name, property(noting(field.__get__, _known_as(name))))
    overrides.attribute(kind, "__repr__", noting(kind.__repr__, *map(_known_as, fields)))
    for owner in (torch.cuda, torch.accelerator):
        watch_function(owner, "device_count", COUNT, called_by_user)
        watch_function(owner, "is_available", AVAILABLE, called_by_user)
    watch_function(torch.backends.cudnn, "version", CUDNN)
    for name in ("can_use_cudnn_attention", "can_use_flash_attention", "can_use_efficient_attention"):
        watch_function(torch.backends.cuda, name, CUDNN if "cudnn" in name else CAPABILITY)
    overrides.attribute(torch, "_fused_sdp_choice", noting(torch._fused_sdp_choice, CAPABILITY, CUDNN))
    _watch_triton(overrides, asked)
    if inductor := sys.modules.get("torch._inductor.utils"):  # kernel libraries size their grids by this memo
        inductor.get_max_num_sms.cache_clear()


def _known_as(field: str) -> str:
    return CAPABILITY if field in _FIXED_BY_CAPABILITY else field


class _TritonProperties(Mapping[str, int]):
    def __init__(self, asked: set[str], values: dict[str, int]) -> None:
        self._asked, self._values = asked, values

    def __getitem__(self, name: str) -> int:
        self._asked.add(_BY_TRITONS_NAME.get(name, CAPABILITY))
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def _watch_triton(overrides: Overrides, asked: set[str]) -> None:
    """It asks the driver itself, through an attribute that its one `CudaUtils` may be given only meanwhile."""
    if (driver := sys.modules.get("triton.backends.nvidia.driver")) is None:
        return
    name = "get_device_properties"

    def stock(utils: Any, device: int) -> dict[str, int]:
        return vars(utils)[name](device)

    switch = overrides.switch(lambda utils, device: _TritonProperties(asked, stock(utils, device)), stock)
    ours = property(lambda utils: functools.partial(switch, utils), lambda utils, to: vars(utils).update({name: to}))
    setattr(driver.CudaUtils, name, ours)
    overrides.callback(delattr, driver.CudaUtils, name)
