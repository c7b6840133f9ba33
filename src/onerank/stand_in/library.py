"""Builds runtime.cpp for the installed torch, and loads it in the place of CUDA. It must not import torch first."""

import contextlib
import ctypes
import importlib.util
import os
import re
import runpy
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from onerank.cxx import find_compiler
from onerank.errors import Error
from onerank.program.gpus import Gpu

FOLDER, NAME = Path(__file__).parent, "libcuda.so.1"
_REPLACED = re.compile(r"^(?:__cuda(?:Get|Launch)Kernel|cuda|cublas|nccl)\w*", re.MULTILINE)
_NEED_NO_GPU = re.compile("GetError|ncclGetLastError|(Runtime|Lt|nccl)GetVersion|GetProcAddress")
_NEEDS_CUDA_BUILD = "Install the CUDA build of torch that the job will use: it needs no GPU or driver."


class _Description(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char * 256), ("numbers", ctypes.c_long * 6))


@contextlib.contextmanager
def loaded() -> Iterator[None]:
    """From here on this process sees no real GPU, even if it has one."""
    with tempfile.TemporaryDirectory(prefix="onerank-") as folder:
        build(Path(folder))
        if "torch" in sys.modules:
            raise Error("--gpu must replace CUDA before torch is imported. Run `onerank precompile` as a process.")
        try:
            ctypes.CDLL(os.path.join(folder, NAME), ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise Error(f"{error}. Set TMPDIR to a folder from which programs may run.") from None
        os.environ["TRITON_LIBCUDA_PATH"] = folder
        os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # so that each new tensor holds zeros
        yield


def describe(gpu: Gpu, count: int) -> None:
    """Before CUDA starts, since PyTorch asks only once."""
    numbers = gpu.memory_bytes, *gpu.capability, gpu.processors, gpu.shared_bytes, gpu.l2_bytes
    ctypes.CDLL(None).stand_in_describe(ctypes.byref(_Description(gpu.name.encode(), numbers)), count)


def build(folder: Path, overriding: Sequence[Path] = ()) -> None:
    """Leaves the library in `folder`. A function of the C++ files `overriding` replaces ours."""
    torch = _package("torch")[0]
    if (release := runpy.run_path(str(torch / "version.py")))["cuda"] is None:
        raise Error(
            f"--gpu needs a CUDA build of torch, and this is torch {release['__version__']}. {_NEEDS_CUDA_BUILD}"
        )
    major = release["cuda"].partition(".")[0]
    compiler = find_compiler("--gpu", "Install g++, or set CXX to a C++ compiler.")
    triton_headers = _package("triton")[0] / "backends" / "nvidia" / "include"
    # Triton's headers fill the gaps in NVIDIA's wheel, and may be of another release.
    headers = [root / each / "include" for root in _found("nvidia") for each in (f"cu{major}", "cuda_runtime")]
    (folder / "rest.c").write_text(
        "".join(
            f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in _entry_points(torch, triton_headers)
        )
    )
    _run(*compiler, "-c", "-fPIC", "-w", "-x", "c", folder / "rest.c", "-o", folder / "rest.o")
    _run(
        *(*compiler, "-std=c++17", "-shared", "-fPIC", "-w", f"-DTORCH_CUDA_MAJOR={major}"),
        *(f"-I{each}" for each in (FOLDER, *headers, triton_headers)),
        *(*overriding, FOLDER / "runtime.cpp", folder / "rest.o"),  # among weak definitions the first counts
        *(f"-Wl,-soname,{NAME}", "-ldl", "-o", folder / NAME),
    )
    (folder / "libcuda.so").symlink_to(NAME)  # Triton links against it


def _entry_points(torch: Path, headers: Path) -> list[str]:
    """All that PyTorch calls in CUDA's libraries, and all of the driver."""
    libraries = (torch / "lib" / f"lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python"))
    called = _REPLACED.findall(_run("nm", "--dynamic", "--undefined-only", "--portability", *libraries))
    driver = re.findall(r"CUDAAPI (cu\w+)", (headers / "cuda.h").read_text())
    names = {*called, *driver, *(f"{name}_v2" for name in driver)}
    return sorted(name for name in names if not _NEED_NO_GPU.search(name))


def _found(package: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    return list(map(Path, spec.submodule_search_locations or ())) if spec else []


def _package(name: str) -> list[Path]:
    if not (folders := _found(name)):
        raise Error(f"--gpu needs the package {name}, which is not installed. {_NEEDS_CUDA_BUILD}")
    return folders


def _run(*command: str | Path) -> str:
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", check=False)
    except OSError as error:
        raise Error(
            f"--gpu needs {command[0]}, which cannot be run ({error.strerror}). Install g++ and binutils."
        ) from None
    if done.returncode:
        raise Error(
            f"The stand-in for CUDA did not build. It needs g++, and torch and Triton as pip installs them. "
            f"`{shlex.join(map(str, command))}` said:\n{done.stderr[-3000:]}"
        )
    return done.stdout
