"""Triton: compiling the kernels that Inductor generates, and intercepting the launches of a user's own."""

import dataclasses
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from onerank._torch.overrides import Overrides

# Triton's types, as codes of the `struct` module and as PTX declares them.
_PARAMETER_TYPES = {"i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f", "fp64": "d"}
_PTX_BITS = {"i": "32", "I": "32", "f": "32", "q": "64", "Q": "64", "d": "64", "P": "64"}
_SOURCE_FILE = "<onerank kernel>"  # a kernel's assertions quote its file, and an artifact holds no path


@dataclasses.dataclass(frozen=True)
class GpuKernel:
    name: str
    binary: bytes
    threads: int
    shared_bytes: int
    arguments: list[str]  # what Inductor's wrapper passes
    parameters: dict[str, str]  # those that the machine code takes, each with its `struct` code; P is a tensor
    scratch_pointers: int  # which Triton adds after them, and our kernels leave null
    grid_statements: list[str]
    grid: tuple[str, str, str]


def compile_kernel(name: str, source: str) -> GpuKernel:
    """Machine code for Inductor's first choice of block sizes. Timing several would make ranks round differently."""
    from torch._inductor import config
    from torch._inductor.runtime.triton_heuristics import GridExpr
    from triton import knobs

    tuner = _define(name, source)
    settings, signature = tuner.configs[0], tuner.triton_meta["signature"]
    with config.patch(use_static_cuda_launcher=False), knobs.compilation.scope():
        knobs.compilation.disable_line_info = True
        compiled = tuner._precompile_config(settings).kernel
    details = compiled.metadata
    needs_scratch = details.global_scratch_size or details.profile_scratch_size
    if needs_scratch or details.num_ctas != 1 or details.launch_cooperative_grid or details.launch_pdl:
        raise ValueError("its kernel needs more than a plain launch")
    gpu: Any = torch.cuda.get_device_properties()
    if details.shared > (most := gpu.shared_memory_per_block_optin):
        raise ValueError(f"its kernel needs {details.shared} bytes of shared memory, and this GPU has {most}")
    kinds = {argument: kind for argument, kind in signature.items() if kind != "constexpr"}
    parameters = {argument: "P" if "*" in kind else _PARAMETER_TYPES[kind] for argument, kind in kinds.items()}
    declared = re.findall(rf"\.param \.[a-z](\d+) [^,]*?{name}_param_\d+", compiled.asm["ptx"])
    scratch = len(declared) - len(parameters)
    if declared != [_PTX_BITS[code] for code in (*parameters.values(), *"P" * scratch)]:
        raise ValueError("its kernel's machine code takes other parameters than its source")
    grid = GridExpr.from_meta(tuner.inductor_meta, settings)
    passed = [each for each in tuner.fn.arg_names if each not in settings.kwargs and each in signature]
    return GpuKernel(
        name=details.name,
        binary=compiled.asm["cubin"],
        threads=details.num_warps * details.target.warp_size,
        shared_bytes=details.shared,
        arguments=[*passed, *tuner.inductor_meta.get("extra_launcher_args", ())],
        parameters=parameters,
        scratch_pointers=scratch,
        grid_statements=list(grid.prefix),
        grid=(str(grid.x_grid), str(grid.y_grid), str(grid.z_grid)),
    )


def _define(name: str, source: str) -> Any:
    namespace: dict[str, Any] = {"__name__": "onerank_kernel", "__file__": _SOURCE_FILE}
    linecache.cache[_SOURCE_FILE] = len(source), None, source.splitlines(keepends=True), _SOURCE_FILE
    try:
        exec(compile(source, _SOURCE_FILE, "exec", dont_inherit=True), namespace)
    finally:
        del linecache.cache[_SOURCE_FILE]
    return namespace[name]


def kernel_from_source(name: str, source: str, device: torch.device) -> Any:
    """For format version 1, whose kernels travel as source."""
    from torch._inductor import config
    from torch._inductor.async_compile import AsyncCompile

    with torch.cuda.device(device), config.patch(compile_threads=1):  # in this process, with no pool of workers
        return AsyncCompile().triton(name, source.replace("DEVICE_INDEX", str(device.index)))


def is_kernel(value: Any) -> bool:
    runtime = sys.modules.get("triton.runtime.jit")
    return runtime is not None and isinstance(value, runtime.KernelInterface)


def override_launches(overrides: Overrides, launch: Callable[..., None]) -> None:
    """Call `launch(kernel, grid, args, kwargs)` in place of every launch of a raw, autotuned or wrapped kernel."""
    if (runtime := sys.modules.get("triton.runtime.jit")) is None:
        return

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> None:
        launch(kernel, None if warmup else grid, args, kwargs)

    kinds = [runtime.KernelInterface]
    for kind in kinds:  # which grows meanwhile
        kinds += kind.__subclasses__()
        if "run" in vars(kind):
            overrides.method(kind, "run", run)
    overrides.function(torch.library, "wrap_triton", lambda kernel: kernel)


def launch_options(kernel: Any, named: dict[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """For each configuration that autotuning may choose: its own settings, and all that a grid function is shown."""
    if hasattr(kernel, "configs"):
        for choice in kernel.configs:
            for chosen, shown in launch_options(kernel.fn, {**named, **choice.all_kwargs()}):
                yield {**choice.kwargs, **chosen}, shown
    elif isinstance(getattr(kernel, "values", None), dict):  # `triton.heuristics`
        for name, heuristic in kernel.values.items():
            named = {**named, name: heuristic(named)}
        yield from launch_options(kernel.fn, named)
    else:
        defaults = {each.name: each.default for each in getattr(kernel, "params", ()) if each.has_default}
        yield {}, {**defaults, **named}


def dtype_name(value: Any) -> str | None:
    """Such as `fp32` for `tl.float32`."""
    language = sys.modules["triton.language"]
    return value.name if isinstance(value := plain_constant(value), language.dtype) else None


def plain_constant(value: Any) -> Any:
    return value.value if isinstance(value, sys.modules["triton.language"].constexpr) else value
