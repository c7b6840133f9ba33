"""Calls whose result no signature can watch, or whose effect no rank can replay. Each is refused before it is made."""

import builtins
import datetime
import decimal
import gc
import io
import os
import random
import sys
import time
import types
import weakref
from typing import Any

import numpy as np
import torch

from onerank._torch.overrides import unswitched
from onerank.capture.python.callees import is_python_class, module_of
from onerank.capture.python.instructions import PythonCall
from onerank.capture.recorder import Recorder
from onerank.signature.code import is_library

_CLOCK, _FILE, _SYSTEM, _NETWORK = "a clock", "a file", "the operating system", "a socket"
_SETTINGS = "the process's own settings"
_BY_MODULE = {
    "time": _CLOCK,
    **dict.fromkeys(("posix", "_posixsubprocess", "_signal", "_uuid", "pwd", "resource", "termios"), _SYSTEM),
    **dict.fromkeys(("_socket", "_ssl", "select"), _NETWORK),
    **dict.fromkeys(("_sqlite3", "sqlite3", "fcntl", "mmap"), _FILE),
    **dict.fromkeys(("atexit", "faulthandler", "_tracemalloc"), _SETTINGS),
    **dict.fromkeys(("_multiprocessing", "_posixshmem"), "shared memory"),
}
_MEMORY_FIGURES = (
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved", "memory_stats"),
    *("mem_get_info", "get_memory_info"),
)
_BY_IDENTITY = {
    id(unswitched(function)): what
    for what, functions in {
        _FILE: (io.open, io.open_code, io.FileIO, np.fromfile, np.ndarray.tofile, torch.save, torch.load),
        _SETTINGS: (
            *(
                gc.collect,
                gc.disable,
                gc.enable,
                gc.freeze,
                sys.setrecursionlimit,
                decimal.getcontext,
                decimal.setcontext,
            ),
            *(torch.initial_seed, torch.set_num_threads, torch.set_printoptions, weakref.finalize.__init__),
        ),
        "the keyboard": (builtins.input,),
        "the links between GPUs": (torch.cuda.can_device_access_peer,),
        "the GPU's allocator": [
            getattr(owner, name)
            for owner in (torch.cuda, torch.accelerator)
            for name in _MEMORY_FIGURES
            if hasattr(owner, name)
        ],
        "": (os.fspath, os.cpu_count, os.strerror, time.sleep),  # these change no result, and give the same each time
    }.items()
    for function in functions
}
_SHARED_GENERATORS = (random.random.__self__, np.random.mtrand._rand)  # type: ignore[attr-defined]


def check_call(recorder: Recorder, call: PythonCall, function: Any) -> None:
    """Of a callee that is not followed. Whatever the standard library or NumPy does comes down to such calls."""
    module = module_of(function)
    if module in ("_random", "numpy.random", "numpy.random.mtrand") and _draws_anew(call, function):
        raise recorder.refuse(
            f"the step draws from `{'random' if module == '_random' else 'numpy.random'}`, so every call would draw "
            "alike. Draw with `torch.rand`, or draw outside the step and pass the value in."
        )
    is_now = function is np.datetime64 and any(type(each) is str and each in ("now", "today") for each in call.args)
    if what := _CLOCK if is_now else _BY_IDENTITY.get(id(function), _thing_behind(function, module)):
        raise recorder.refuse(
            f"the step uses {what}, by `{getattr(function, '__name__', module)}`, which a program cannot do again on "
            "each call. Do it outside the step, and pass the value in."
        )


def _thing_behind(function: Any, module: str) -> str | None:
    if type(function) is types.BuiltinFunctionType:
        owner, name = function.__self__, function.__name__
        if isinstance(owner, type) and issubclass(owner, datetime.date) and name in ("now", "utcnow", "today"):
            return _CLOCK
        if module == "_thread" and name.startswith("start_"):
            return "a new thread"
        if name.startswith("_path_") and module == "posix":  # arithmetic on names
            return None
    if _is_native(function) and not is_library(module):
        return f"native code of `{module.partition('.')[0]}`"
    return _BY_MODULE.get(module)


def _is_native(function: Any) -> bool:
    if issubclass(kind := type(function), type):
        return not is_python_class(function)
    return kind in (types.BuiltinFunctionType, types.MethodDescriptorType) or "cython" in kind.__name__


def _draws_anew(call: PythonCall, function: Any) -> bool:
    """A generator that the step makes from a seed draws alike on each call. Lasting ones are `Forbidden`."""
    name, owner = function.__name__, call.args[0] if call.args else None
    if isinstance(function, type) or name in ("getstate", "get_state", "default_rng"):
        return False
    if any(owner is each for each in _SHARED_GENERATORS) or getattr(np.random, name, None) is function:
        return True
    return name == "seed" and all(each is None for each in call.args[1:])
