"""Checks the values of a program's GPU kernels, on the stand-in runtime: `interpret.py FOLDER`, twice.

The first run compiles, and keeps each kernel's source. The second, under TRITON_INTERPRET=1, loads that artifact and
gives each launch, with its grid and addresses, to Triton's interpreter. It prints the number of launches.
"""

import ctypes
import json
import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

import onerank
from onerank._torch import tensors, triton
from onerank.runtime import gpu

FOLDER = Path(sys.argv[1])
DTYPES = {"fp32": torch.float32, "fp64": torch.float64, "i32": torch.int32, "i64": torch.int64, "i1": torch.bool}


def fn(x, average, weights):
    y = F.dropout(x.relu() * weights + torch.arange(x.size(1), device=x.device), 0.25)
    average.add_(y, alpha=0.3)
    return y, y.sum(1), torch.rand_like(x) + 1


def results(device, backend):
    torch.manual_seed(0)
    arguments = [torch.randn(shape).to(device) for shape in ((70, 50), (70, 50), (50,))]
    torch.manual_seed(1)
    return [each.cpu() for each in (*onerank.compile(fn, backend=backend)(*arguments), *arguments)]


def keep(name, source, define=triton._define):
    tuner = define(name, source)
    number = len(list(FOLDER.glob("*.json")))
    bare = re.sub(r"@triton_heuristics.*?(?=@triton.jit)|triton_helpers.set_driver_to_gpu\(\)", "", source, flags=re.S)
    (FOLDER / f"{number}.py").write_text(bare)
    (FOLDER / f"{number}.json").write_text(json.dumps([tuner.triton_meta["signature"], tuner.configs[0].kwargs]))
    return tuner


class Interpreted:
    made = launches = 0

    def __init__(self, binaries, device, name, *_):
        self._function = runpy.run_path(f"{FOLDER}/{Interpreted.made}.py")[name]
        self._signature, self._blocks = json.loads((FOLDER / f"{Interpreted.made}.json").read_text())
        Interpreted.made += 1

    def __call__(self, x, y, z, stream, *values):
        kinds = [kind for kind in self._signature.values() if kind != "constexpr"]
        self._function[x, y, z](*map(self._argument, kinds, values), **self._blocks)
        Interpreted.launches += 1

    @staticmethod
    def _argument(kind, value):
        """The interpreter takes only a tensor's address and dtype."""
        if not kind.startswith("*"):
            return value
        dtype = DTYPES[kind[1:]]
        return torch.frombuffer((ctypes.c_char * dtype.itemsize).from_address(value), dtype=dtype)


if os.environ.get("TRITON_INTERPRET"):
    tensors.copy_each = lambda *lists: list(map(torch.Tensor.copy_, *lists))  # plain copies work here, and no kernel
    with mock.patch.object(gpu, "Kernel", Interpreted):
        got, wanted = results("cuda", "inductor"), results("cpu", "eager")
    torch.testing.assert_close(got, wanted, rtol=1e-5, atol=1e-4)
    assert torch.equal(got[2], wanted[2])
    print(Interpreted.launches)
else:
    with mock.patch.object(triton, "_define", keep):
        results("cuda", "inductor")
    results("cpu", "eager")
