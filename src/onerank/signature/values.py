"""Descriptions of values that hold no tensors and need no walking."""

import collections.abc
import contextvars
import datetime
import decimal
import enum
import fractions
import logging
import math
import operator
import os
import pathlib
import pickle
import random
import re
import threading
import types
import weakref
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import Placement

from onerank.signature.code import is_library, module_name, short_hash

_SHOWN_BY_REPR = (
    bool,
    complex,
    range,
    torch.dtype,
    torch.layout,
    torch.memory_format,
    torch.Size,
    torch.finfo,
    torch.iinfo,
    operator.attrgetter,
    Placement,
    datetime.date,
    datetime.timedelta,
    decimal.Decimal,
    fractions.Fraction,
    np.dtype,
    re.Pattern,
    type(None),
    type(...),
)
SELECTORS = slice, operator.itemgetter, operator.methodcaller  # immutable, but they may hold anything
VIEWS_OF_DICTS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_INERT = (
    collections.abc.Iterator,  # files too. Capture refuses to draw from these, and replays writes.
    random.Random,
    logging.Logger,
    logging.LoggerAdapter,
    type(os.environ),
    type(threading.Lock()),
    type(threading.RLock()),
    types.GenericAlias,
    types.UnionType,
    type(NotImplemented),
)
_MOST_PICKLED_BYTES = 2**16


def is_number(value: Any) -> bool:
    """Numbers stay out of the key: a program either pins them or takes them as inputs."""
    return isinstance(value, int | float) and not isinstance(value, bool | enum.Enum)


def may_be_a_symbol(number: float) -> bool:
    """Symbolic arithmetic takes floats to be finite, and knows only one zero."""
    return not isinstance(number, float) or (math.isfinite(number) and (number != 0 or math.copysign(1, number) > 0))


def is_extended(value: Any) -> bool:
    """Whether a number, a string or a tuple is of a class of the user's, and may have attributes."""
    module = type(value).__module__
    return hasattr(value, "__dict__") and not is_library(module) and not module.startswith("onerank")


def behind_proxy(value: Any) -> Any:
    """What a weak proxy stands for, or None if that is gone. Any other value is returned as it is."""
    try:
        return value.__repr__.__self__ if type(value) in weakref.ProxyTypes else value
    except ReferenceError:
        return None


def class_name(kind: type) -> str:
    return f"{module_name(kind.__module__)}.{kind.__qualname__}"


def indexed_device(value: Any) -> torch.device | None:
    if isinstance(value, str) and re.fullmatch(r"cuda:(0|[1-9]\d?)", value):
        return torch.device(value)
    return value if isinstance(value, torch.device) and value.type == "cuda" and value.index is not None else None


def held_by(selector: Any) -> tuple[tuple[Any, ...], tuple[tuple[str, Any], ...]]:
    """The arguments and keywords that it was made with. A `methodcaller` with keywords reduces to a `partial`."""
    maker, arguments = selector.__reduce__()
    return (*getattr(maker, "args", ()), *arguments), tuple(getattr(maker, "keywords", {}).items())


def _is_all_plain(value: Any) -> bool:
    return all(map(_is_all_plain, value)) if type(value) is tuple else plain_text(value) is not None


def plain_text(value: Any) -> str | None:
    """A description that is equal exactly for equal values, or None if `value` is not of a plain type."""
    if isinstance(value, enum.Enum):
        return f"{class_name(type(value))}.{value.name} = {plain_text(value.value) or ''}"
    if isinstance(value, _SHOWN_BY_REPR) or is_number(value) or isinstance(value, np.generic):
        return repr(value)
    if isinstance(value, SELECTORS):
        return repr(value) if _is_all_plain(held_by(value)) else None
    if isinstance(value, torch.device) or indexed_device(value):
        return f"{type(value).__name__} {torch.device(value).type}"  # each rank has its own index
    if isinstance(value, str | bytes | pathlib.PurePath):
        text = repr(value)
        return text if len(text) <= 60 and "/" not in text else f"text with hash {short_hash(text.encode())}"
    if isinstance(value, torch.distributed.ReduceOp.RedOpType):
        return str(value)
    return None


def opaque_text(value: Any) -> str:
    """What tells apart two native callables of one type, such as `Tensor.add` and `Tensor.mul`."""
    if isinstance(value, torch.jit.ScriptFunction):
        return f"with source code hash {short_hash(str(value.code).encode())}"
    return " ".join(module_name(name) for name in names_of(value) if isinstance(name, str)) if callable(value) else ""


def names_of(value: Any) -> tuple[Any, ...]:
    return getattr(value, "__module__", None), getattr(value, "__qualname__", None), getattr(value, "__name__", None)


def buffer_text(value: Any) -> str:
    array = np.asarray(value)
    return f"array of {array.dtype} {array.shape} with hash {short_hash(array.tobytes())}"


def current_value(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return None


def is_inert(value: Any) -> bool:
    """Whether an object that cannot be looked into has no state that a step could read, or is dealt with elsewhere."""
    module = type(value).__module__
    is_operator = module.startswith(("torch", "numpy"))
    is_descriptor = hasattr(type(value), "__get__") or module.startswith(
        ("typing", "__future__", "dataclasses", "_abc")
    )
    return not isinstance(value, torch.jit.ScriptFunction) and (
        is_operator or is_descriptor or isinstance(value, _INERT) or type(value) is object
    )


def pickled_text(value: Any) -> str | None:
    """A hash of the state that an object gives for pickling, if it gives any and that is small."""
    if type(value).__module__.startswith(("multiprocessing", "ctypes", "_ctypes", "_io")):  # not theirs to give
        return None
    try:
        state = pickle.dumps(value)
    except Exception:
        return None
    return f"with hash {short_hash(state)}" if len(state) <= _MOST_PICKLED_BYTES else None


def script_text(compiled: Any) -> str:
    """A TorchScript function or method, with all that it calls."""
    graph = re.sub(r"#.*|___torch_mangle_\d+\.", "", str(compiled.inlined_graph))  # without paths and serial numbers
    return f"with hash {short_hash(graph.encode())}"
