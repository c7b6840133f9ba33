"""Writes down all that a program holds after a call, and finds the first difference between two such records."""

import collections
import io
import math
import os
import re
import types

import numpy as np
import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

_NUMBER = re.compile(r"-?\d+\.\d+(?:e[-+]?\d+)?")
_MODULE_INSIDES = {*vars(torch.nn.Module()), "forward"} - {"_parameters", "_buffers", "_modules", "training"}


class Record(dict):
    """Plain values and copies of tensors, by path. An object that was met before is given by its first path."""

    def __init__(self, values):
        self._paths, self._addresses, self._alive = {}, {}, []
        for name in sorted(values, key=lambda name: name != "net"):
            self._add(name, values[name])
        del self._alive

    def _add(self, path, value):
        if type(value) in (int, float, bool, str, bytes, type(None)):
            self[path] = value
        elif (first := self._paths.setdefault(id(value), path)) != path and not isinstance(value, tuple):
            self[path] = f"the same object as {first}"
        else:
            self._alive.append(value)
            self[f"type({path})"] = type(value).__name__
            for suffix, part in self._parts(value, path):
                self._add(path + suffix, part)

    def _parts(self, value, path):
        match value:
            case torch.Tensor():
                return self._tensor(value, path)
            case dict():
                keys = [self._paths.get(id(key)) if isinstance(key, torch.Tensor) else repr(key) for key in value]
                return [(f"[{key}]", each) for key, each in zip(keys, value.values()) if not _is_empty_state(key, each)]
            case list() | tuple() | collections.deque():
                return [(".length", len(value)), *((f"[{at}]", each) for at, each in enumerate(value))]
            case set() | np.ndarray():
                return [("", repr(sorted(value)))]
            case io.StringIO():
                return [("", value.getvalue()), (".tell()", value.tell())]
            case _ if hasattr(value, "fileno"):
                value.flush()
                return [("", os.pread(value.fileno(), 10_000, 0))]
            case types.FunctionType() | types.MethodType():
                return []
        if isinstance(value, FSDPModule):
            value.reshard()
        attributes = getattr(value, "__dict__", {}).items()
        return [(f".{name}", each) for name, each in attributes if not _is_internal(value, name)]

    def _tensor(self, tensor, path):
        local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
        if hasattr(local, "_context"):
            yield from ((f".{name}", getattr(local, name)) for name in ("_data", "_scale"))
            yield ".context", f"{type(local).__name__} {local._context}"
        else:
            self[path] = (local := (tensor.to_local() if local is not tensor else tensor).detach()).clone()
            yield " starts where", self._addresses.setdefault(local.data_ptr(), path) if local.numel() else path
        yield ".layout", f"{tensor.dtype} {tuple(tensor.shape)} {getattr(tensor, 'placements', '')}"
        yield ".requires_grad", tensor.requires_grad
        if tensor.is_leaf:
            yield ".grad", tensor.grad


def _is_empty_state(key, value):
    """Merely asking for a parameter's state makes an empty one."""
    return str(key).startswith("net.") and isinstance(value, dict) and not value


def _is_internal(owner, name):
    if isinstance(owner, torch.nn.Module):
        return name in _MODULE_INSIDES or (name.startswith("_") and name not in vars(torch.nn.Module()))
    return isinstance(owner, torch.optim.Optimizer) and name.startswith("_")


def difference(got, wanted, tolerance):
    for path in {**wanted, **got}:
        ours, theirs = got.get(path, "nothing"), wanted.get(path, "nothing")
        if not _agree(ours, theirs, tolerance):
            return f"{path} is {_shown(ours)}, and in eager {_shown(theirs)}"
    return None


def _shown(value):
    return f"{value.flatten().tolist()[:6]}..." if isinstance(value, torch.Tensor) else f"{value!r:.300}"


def _agree(got, wanted, tolerance):
    if type(got) is not type(wanted):
        return False
    if isinstance(wanted, torch.Tensor):
        if got.device != wanted.device:
            return False
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype) or not wanted.is_floating_point():
            return got.dtype == wanted.dtype and torch.equal(got, wanted)
        tolerance = max(tolerance, 8 * torch.finfo(wanted.dtype).eps)
        largest = float(wanted.abs().nan_to_num(0, 0, 0).max()) if wanted.numel() else 0
        return torch.allclose(got, wanted, 0, tolerance * (largest + 0.05), equal_nan=True)
    if isinstance(wanted, float):
        return math.isclose(got, wanted, rel_tol=tolerance, abs_tol=tolerance / 1000) or repr(got) == repr(wanted)
    if isinstance(wanted, str) and _NUMBER.split(got) == _NUMBER.split(wanted):
        pairs = zip(_NUMBER.findall(got), _NUMBER.findall(wanted))  # the last digit that is shown may differ
        return all(math.isclose(float(a), float(b), rel_tol=tolerance, abs_tol=1.5e-4) for a, b in pairs)
    return got == wanted
