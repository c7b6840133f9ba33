"""Descriptions of values that hold no tensors and need no walking."""

import datetime
import decimal
import enum
import fractions
import operator
import pathlib
import re
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import Placement

from onerank.signature.code import module_name, short_hash

_SHOWN_BY_REPR = (
    bool,
    complex,
    range,
    slice,
    torch.dtype,
    torch.layout,
    torch.memory_format,
    torch.Size,
    torch.finfo,
    torch.iinfo,
    operator.attrgetter,
    operator.itemgetter,
    operator.methodcaller,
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


def is_number(value: Any) -> bool:
    """Numbers stay out of the key: a program either pins them or takes them as inputs."""
    return isinstance(value, int | float) and not isinstance(value, bool | enum.Enum)


def class_name(kind: type) -> str:
    return f"{module_name(kind.__module__)}.{kind.__qualname__}"


def indexed_device(value: Any) -> torch.device | None:
    if isinstance(value, str) and re.fullmatch(r"cuda:(0|[1-9]\d?)", value):
        return torch.device(value)
    return value if isinstance(value, torch.device) and value.type == "cuda" and value.index is not None else None


def plain_text(value: Any) -> str | None:
    """A description that is equal exactly for equal values, or None if `value` is not of a plain type."""
    if isinstance(value, enum.Enum):
        return f"{class_name(type(value))}.{value.name} = {plain_text(value.value) or ''}"
    if isinstance(value, _SHOWN_BY_REPR) or is_number(value) or isinstance(value, np.generic):
        return repr(value)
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
    if not callable(value):
        return ""
    names = (getattr(value, attribute, None) for attribute in ("__module__", "__qualname__", "__name__"))
    return " ".join(module_name(name) for name in names if isinstance(name, str))


def buffer_text(value: Any) -> str:
    array = np.asarray(value)
    return f"array of {array.dtype} {array.shape} with hash {short_hash(array.tobytes())}"
