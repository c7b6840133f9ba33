"""Lowers a step for a GPU that is only described, and checks its Triton kernels as far as a CPU can.

With TRITON_INTERPRET=1 it runs the program in Triton's interpreter, against the `eager` back end. Otherwise it
compiles each kernel to machine code. It needs a CUDA build of PyTorch, and prints the number of kernels.
"""

import ast
import contextlib
import linecache
import os
import re
import types
from unittest import mock

import torch
import torch.nn.functional as F
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import scheduler
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _triton
from triton.backends.compiler import GPUTarget

import onerank
from onerank._torch.overrides import Overrides
from onerank.artifact import toolchain
from onerank.runtime import loader
from onerank.runtime.binding import draw_seed
from onerank.signature.arguments import Arguments, parameters_of

TARGET = GPUTarget("cuda", 90, 32)
PROPERTIES = types.SimpleNamespace(
    name="described",
    major=9,
    minor=0,
    warp_size=32,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    total_memory=2**36,
    L2_cache_size=2**25,
)
SHAPES = (8, 32), (32, 64), (8, 64)


def fn(x, weight, average, rate):
    y = F.dropout((x @ weight).relu() + torch.arange(64, device=x.device), 0.25)
    average.add_(y, alpha=rate)
    return y, y.sum(1), torch.rand_like(x)


def lowered():
    step = onerank.compile(fn)
    with FakeTensorMode():
        arguments = *(torch.empty(shape, device="cuda:3") for shape in SHAPES), 0.5
    draft = step._resolver.draft(step._resolver.describe(Arguments(parameters_of(fn), arguments, {})), 0)
    with Overrides() as overrides:
        for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
            overrides.attribute(owner, "get_device_properties", staticmethod(lambda *_: PROPERTIES))
        for owner in (torch.cuda, CudaInterface):
            overrides.attribute(owner, "current_device", staticmethod(lambda: 0))
        overrides.attribute(torch.cuda, "get_device_capability", lambda *_: (9, 0))
        overrides.attribute(scheduler, "has_triton", lambda: True)
        overrides.function(_triton.triton_backend, "__wrapped__", lambda: triton.compiler.make_backend(TARGET))
        return draft.lower(toolchain.target(must_run_here=True), lambda stage: None)


class Kernel:
    """A generated kernel without Inductor's launcher, which needs a driver."""

    def __init__(self, name, source, device):
        assert "index=DEVICE_INDEX" in source
        self.signature = ast.literal_eval(re.search(r"'signature': (\{.*?\})", source)[1])
        self.blocks = {name: 64 for name, kind in self.signature.items() if kind == "constexpr"}
        source = re.sub(
            r"@triton_heuristics.*?(?=@triton.jit)|triton_helpers.set_driver_to_gpu\(\)", "", source, flags=re.S
        )
        file = f"kernel{len(kernels)}.py"
        linecache.cache[file] = len(source), None, source.splitlines(True), file
        exec(compile(source, file, "exec"), namespace := {"__name__": "kernel"})
        self.function = namespace[name]
        kernels.append(self)

    def run(self, *arguments, stream):
        elements = dict(zip(self.signature, arguments))["xnumel"]
        self.function[(triton.cdiv(elements, 64),)](*arguments, **self.blocks)

    def machine_code(self):
        return triton.compile(triton.compiler.ASTSource(self.function, self.signature, self.blocks), TARGET).asm[
            "cubin"
        ]


def interpret(program):
    ours = [torch.randn(shape) for shape in SHAPES]
    theirs = [each.clone() for each in ours]
    torch.manual_seed(0)
    got = program(*ours, draw_seed(), 0.3)
    torch.manual_seed(0)
    want = onerank.compile(fn, backend="eager")(*theirs, 0.3)
    torch.testing.assert_close([*got, *ours], [*want, *theirs])
    assert torch.equal(got[2], want[2])


kernels, artifact = [], lowered()
assert b"cuda:" not in artifact.members["program.py"] and "gpu" in artifact.program.toolchain
with (
    mock.patch.object(loader, "triton_kernel", Kernel),
    mock.patch.object(torch.cuda, "_DeviceGuard", contextlib.nullcontext),
    mock.patch.object(torch.cuda, "set_device"),
    mock.patch.object(torch._C, "_cuda_getCurrentRawStream"),
    mock.patch.object(torch._C._dynamo.guards, "_empty_strided_cuda", torch._C._dynamo.guards._empty_strided_cpu),
):
    program = loader.load(artifact, torch.device("cpu"))
    if os.environ.get("TRITON_INTERPRET") == "1":
        interpret(program)
    else:
        assert all(kernel.machine_code().startswith(b"\x7fELF") for kernel in kernels)
print(len(kernels))
