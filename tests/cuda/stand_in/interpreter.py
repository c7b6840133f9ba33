"""The values of Triton's kernels: each launch, as the driver gets it, goes to Triton's interpreter."""

import functools
import hashlib
import runpy
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

from stand_in import FOLDER, publish, sources, streams

_NUMBERS = {"i1": np.bool_, "i32": np.int32, "i64": np.int64, "u32": np.uint32, "fp32": np.float32, "fp64": np.float64}
_MATH = "exp exp2 expm1 log log2 log1p rsqrt sqrt tanh erf sin cos floor ceil trunc pow isnan isinf signbit fmod"
_FUNCTIONS = {name: getattr(torch, name) for name in _MATH.split()}
_FUNCTIONS |= {"mul_rn": torch.mul, "rcp_rn": torch.reciprocal, "nearbyint": torch.round}
_FLOAT8 = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_IMPORTS = """
import triton, triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_helpers import libdevice, math as tl_math
"""


def launch(handle, addresses, stream, *grid):
    streams.drain(stream)
    streams.submit(functools.partial(_interpret, handle, grid, sources.kernels[handle].arguments(addresses)))


def _interpret(handle, grid, passed):
    call, arguments = _definition(handle), {}
    for name, kind in sources.kernels[handle].parameters.items():
        data, kind = np.frombuffer(passed[name], _NUMBERS.get(kind, np.uint64)), tl.str_to_ty(kind, None)
        arguments[name] = tl.tensor(interpreter.TensorHandle(data, kind), kind)
    scopes = [interpreter._patch_lang(mock.Mock(__globals__={"tl": each})) for each in (tl, tl.core)]
    scopes[-1].set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
    scopes[-1].set_attr(triton.JITFunction, "__call__", lambda self, *args, **rest: _rewritten(self.fn)(*args, **rest))
    for name in filter(vars(libdevice).__contains__, _FUNCTIONS):
        scopes[-1].set_attr(libdevice, name, _elementwise(_FUNCTIONS[name]))
    try:
        interpreter.interpreter_builder.set_grid_dim(*grid)
        with np.errstate(all="ignore"):
            for index in np.ndindex(grid):
                interpreter.interpreter_builder.set_grid_idx(*index)
                call(**arguments)
    finally:
        for scope in reversed(scopes):
            scope.restore()


@functools.cache
def _definition(handle):
    """Triton reads a function's source from its file."""
    kernel = sources.kernels[handle]
    constants = "".join(f"{name}={value}, " for name, value in kernel.constants.items())
    text = _IMPORTS + "".join(f"@triton.jit\n{each}\n" for each in (*kernel.helpers, kernel.source))
    text += f"call = lambda **arguments: {kernel.name}({constants}**arguments)\n"
    path = FOLDER / "sources" / f"{hashlib.sha1(text.encode()).hexdigest()}.py"
    publish(path, text.encode())
    return runpy.run_path(str(path))["call"]


@functools.cache
def _rewritten(function):
    return interpreter.InterpretedFunction(function).rewrite()


def _elementwise(function):
    def call(*operands):
        arrays = [x.handle.data if isinstance(x, tl.tensor) else getattr(x, "value", x) for x in operands]
        found = function(*(torch.as_tensor(np.array(each)) for each in arrays)).numpy()
        first = next(each for each in operands if isinstance(each, tl.tensor))
        kind = tl.int1 if found.dtype == bool else first.dtype
        shaped = tl.block_type(kind, list(found.shape)) if first.shape else kind
        return tl.tensor(interpreter.TensorHandle(found, kind), shaped)

    return call


def _cast(builder, source, kind, stock=interpreter.InterpreterBuilder.cast_impl):
    """The interpreter truncates to bfloat16, where a GPU rounds."""
    if source.dtype.scalar == tl.bfloat16:
        source = interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    if kind.scalar != tl.bfloat16:
        return stock(builder, source, kind)
    rounded = torch.tensor(np.array(source.data)).bfloat16()
    return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _cast_float8(builder, source, kind, rounding, stock=interpreter.InterpreterBuilder.create_fp_to_fp):
    """The interpreter rounds float8 wrongly. A GPU rounds to the nearest even, and saturates."""
    if dtype := _FLOAT8.get(source.dtype.scalar.name):
        wide = torch.tensor(np.array(source.data)).view(dtype).float()
        return _cast(builder, interpreter.TensorHandle(wide.numpy(), tl.float32), kind)
    if not (dtype := _FLOAT8.get(kind.scalar.name)):
        return stock(builder, source, kind, rounding)
    wide, most = torch.tensor(np.array(_cast(builder, source, tl.float32).data)), torch.finfo(dtype).max
    return interpreter.TensorHandle(wide.clamp(-most, most).to(dtype).view(torch.uint8).numpy(), kind.scalar)


def _dot(builder, a, b, *rest, stock=interpreter.InterpreterBuilder.create_dot):
    return stock(builder, _cast(builder, a, tl.float32), _cast(builder, b, tl.float32), *rest)


def _reduce(reduction, operands):
    """By halves, as a block's sizes are powers of two. The stock one combines an element at a time."""
    flat, axis = reduction.unravel(operands, reduction.axis)
    parts = [each.handle.data for each in flat]
    while parts[0].shape[axis] > 1:
        halves = zip(*(np.split(each, 2, axis) for each in parts))
        found = reduction.combine_fn(*(reduction.to_tensor(x, y.dtype) for half in halves for x, y in zip(half, flat)))
        parts = [each.handle.data for each in (found if isinstance(found, tuple | tl.tuple) else [found])]
    kept = [size if reduction.axis is not None else 1 for size in np.shape(operands[0].handle.data)]
    kept[axis] = 1
    shaped = (each.reshape(kept) if reduction.keep_dims else each.squeeze(axis)[()] for each in parts)
    return [reduction.to_tensor(data, each.dtype) for data, each in zip(shaped, flat)]


interpreter.ReduceOps.generic_reduce = _reduce
interpreter.InterpreterBuilder.cast_impl, interpreter.InterpreterBuilder.create_dot = _cast, _dot
interpreter.InterpreterBuilder.create_fp_to_fp = _cast_float8
