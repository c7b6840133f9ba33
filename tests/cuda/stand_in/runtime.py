"""The Python side of runtime.cpp: its counts, and the calls that it tells of."""

import atexit
import collections
import ctypes
import functools
import traceback
from unittest import mock

import torch

from onerank._torch.eager_kernels import plainly

LIBRARY = ctypes.CDLL("libcuda.so.1")
LIBRARY.stand_in_pending.argtypes = [ctypes.c_void_p, ctypes.c_int]
KERNELS = ("launches", "triton", "products")  # "launches" are of PyTorch's own kernels
DEVICE_WORK = (*KERNELS, "copies", "collectives")
COUNTS = (*DEVICE_WORK, "syncs", "waits", "captures", "replays", "unseen")

handlers = {}  # by the names that runtime.cpp tells
refusals = []  # what they raised, of which their caller got only a status


@functools.cache
def variable(name):
    return ctypes.c_long.in_dll(LIBRARY, f"stand_in_{name}")


def counted(call, *args):
    """What one call adds to each count."""
    before = {name: variable(name).value for name in COUNTS}
    call(*args)
    return collections.Counter({name: variable(name).value - before[name] for name in COUNTS})


def listening(**more):
    return mock.patch.dict(handlers, more)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_long), ctypes.c_int)
def _listener(what, words, count):
    try:
        if handler := handlers.get(what.decode()):
            with plainly():
                handler(*words[:count])
    except BaseException as error:
        traceback.print_exc()
        refusals.append(error.with_traceback(None))
        return 1
    return 0


torch.backends.cudnn.enabled = False  # there is no stand-in for it
torch.backends.cuda.enable_cudnn_sdp(False)
variable("listener").value = ctypes.cast(_listener, ctypes.c_void_p).value
atexit.register(setattr, variable("listener"), "value", 0)


def by_name(op, args, kwargs):
    return {formal.name: each for formal, each in zip(op._schema.arguments, args)} | kwargs


def current_stream():
    return torch._C._cuda_getCurrentRawStream(torch.cuda.current_device())


def set_pending(event, is_pending):
    """What a query of the event says. PyTorch may skip the wait for one that is done."""
    LIBRARY.stand_in_pending(event, is_pending)


class Collective:
    """The words of a "collective" call. `option` is the reduction, the root or the peer."""

    DTYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "bfloat16")

    def __init__(self, *words):
        kind, communicator, self.stream, self.source, self.target, count, dtype, self.option = words
        self.kind, self.dtype = ctypes.string_at(kind).decode(), getattr(torch, self.DTYPES[dtype])
        self.group, self.rank, self.size = (ctypes.c_long * 3).from_address(communicator)
        self.scatters = self.kind in ("reduce_scatter", "all_to_all")
        self.nbytes = count * self.dtype.itemsize * (self.size if self.scatters else 1)  # of the source, if it has one
