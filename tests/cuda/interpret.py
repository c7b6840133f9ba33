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
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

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
    return [each.cpu() for each in (*onerank.compile(fn, backend=backend, fullgraph=True)(*arguments), *arguments)]


def attend(query, memory, values, slopes, document, mask):
    if query.device.type == "cuda":
        return flex_attention(
            query, memory, values, lambda s, b, h, q, k: s - slopes[h] * (q - k), mask, enable_gqa=True
        )
    distance = torch.arange(160)[:, None] - torch.arange(160)
    bias = (-slopes[:, None, None] * distance).masked_fill((distance < 0) | (document[:, None] != document), -torch.inf)
    return F.scaled_dot_product_attention(query, memory, values, bias, enable_gqa=True)


def attention_results(device):
    """Only copies reach the device here, so the blocks are worked out on the host."""

    if torch.__version__ < "2.13":  # its Triton's interpreter cannot run a loop on today's NumPy
        return []

    def mask_mod(document):
        return lambda b, h, q, k: (q >= k) & (document[q] == document[k])

    torch.manual_seed(0)
    *inputs, gradient = (torch.randn(1, heads, 160, 16).to(device).requires_grad_() for heads in (2, 1, 1, 2))
    slopes, document = (torch.rand(2) / 8).to(device), torch.arange(160) // 70
    mask = create_block_mask(mask_mod(document), None, None, 160, 160, "cpu").to(device)
    mask.mask_mod = mask_mod(document.to(device))
    output = (onerank.compile(attend, fullgraph=True) if device == "cuda" else attend)(*inputs, slopes, document, mask)
    return [each.detach().cpu() for each in (output, *torch.autograd.grad(output, inputs, gradient))]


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
        got, wanted = got + attention_results("cuda"), wanted + attention_results("cpu")
    torch.testing.assert_close(got, wanted, rtol=1e-5, atol=1e-4)
    assert torch.equal(got[2], wanted[2])
    print(Interpreted.launches)
else:
    with mock.patch.object(triton, "_define", keep):
        results("cuda", "inductor")
        attention_results("cuda")
    results("cpu", "eager")
