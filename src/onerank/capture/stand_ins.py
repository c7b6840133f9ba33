"""Puts fake tensors and symbols in the place of the real ones for one trace, and afterwards puts everything back."""

import collections.abc
import contextlib
import dataclasses
import functools
import io
import math
import random
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from onerank._torch import fsdp, meshes
from onerank._torch import tensors as inside
from onerank._torch.overrides import Overrides, stock
from onerank.capture.recorder import Recorder
from onerank.capture.streams import Streams
from onerank.errors import Refusal
from onerank.signature import holders
from onerank.signature.call import Signature, size_path
from onerank.signature.holders import Items
from onerank.signature.tensors import FirstState, TensorInfo


class Forbidden:
    """Stands for something that the step must not use."""

    def __init__(self, refuse: Callable[[], Refusal]) -> None:
        self._refuse = refuse

    def __getattr__(self, name: str) -> "Forbidden":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def _use(self, *_: Any, **__: Any) -> Any:
        raise self._refuse()

    __call__ = __iter__ = __next__ = __bool__ = __float__ = __neg__ = __format__ = _use
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __lt__ = __gt__ = _use


class _GradientWouldBeLost(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, refuse: Callable[[], Refusal]) -> torch.Tensor:
        ctx.refuse = refuse
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise ctx.refuse()


@dataclasses.dataclass
class Watched:
    """A container, with its items before the trace and as the trace was given them."""

    holder: Any
    path: str
    real: Items
    given: dict[Any, Any]

    def changes(self) -> Items:
        return holders.changes(list(self.given.items()), holders.items_of(self.holder))


@dataclasses.dataclass
class StandIn:
    tensor: torch.Tensor
    local: torch.Tensor
    spec: Any
    gradient: torch.Tensor | None = None
    extras: Items = dataclasses.field(default_factory=list)


class StandIns(Signature):
    """The walk that capture makes. Its facts are those of the plain walk."""

    recorder: Recorder
    streams: Streams
    on_noted: Callable[[Any, str], None]
    on_memoised_call: Callable[..., Any]

    def __init__(self, dynamic: Mapping[str, frozenset[int]], symbolic: Collection[str], overrides: Overrides) -> None:
        super().__init__(dynamic)
        self.varying.update(symbolic)
        self.tensors: dict[str, StandIn] = {}
        self.watched: dict[int, Watched] = {}
        self.code: set[types.CodeType] = set()
        self.strings: set[str] = set()  # any of them may be given to `getattr`
        self._originals: dict[int, Any] = {}
        self._replacements: dict[int, Any] = {}
        self._buffers: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._overrides = overrides
        overrides.callback(self._put_back)

    @contextlib.contextmanager
    def walking(self) -> Iterator[None]:
        """Real tensors are looked at, and fake ones made, outside the trace."""
        with meshes.real_tensors(), torch.inference_mode(False), torch.enable_grad():
            known = len(self.tensors)
            yield
        for stand_in in list(self.tensors.values())[known:]:
            stand_in.gradient = stand_in.tensor.grad if stand_in.tensor.is_leaf else None
            stand_in.extras = _extras(stand_in.tensor)

    def attributes_changed(self, path: str) -> bool:
        return bool(holders.changes(self.tensors[path].extras, _extras(self.tensors[path].tensor)))

    def number(self, value: int | float, path: str, original: Any) -> Any:
        super().number(value, path, original)
        if path in self.varying and math.isfinite(value):
            return self.recorder.position.number(path, value)
        return original

    def tensor(self, tensor: Any, info: TensorInfo, path: str) -> Any:
        real = tensor.parameter if isinstance(tensor, FirstState) else tensor
        position = self.recorder.position
        shape = [
            position.number(size_path(path, dim), real.size(dim), low=2) if size is None else size
            for dim, size in enumerate(info.shape)
        ]
        if any(inside.pending_mask(each) is not None for each in info.placements):
            raise Refusal(f"`{path}` is an unreduced vocabulary lookup. Redistribute it before the step.")
        device = real.device if real.device.type == info.device else info.device
        with stock(False):
            fake = info.build(
                lambda sizes, strides: self.recorder.fake(sizes, strides, info.dtype, device),
                shape,
                self.topology.meshes[info.mesh] if info.mesh else None,
                position,
            )
        if info.shard_order:
            inside.copy_shard_order(inside.spec_of(real), inside.spec_of(fake))
        local = inside.local_of(fake)
        self.recorder.add_input(path, local)
        fake.requires_grad_(info.requires_grad)
        if not info.is_leaf:
            problem = f"the backward pass reaches `{path}`, which was computed outside the step. Detach it."
            fake = _GradientWouldBeLost.apply(fake, lambda: self.recorder.refuse(problem))
        if info.is_parameter:
            inside.mark_parameter(fake)
        for table in inside.HOOK_TABLES if tensor is real else ():
            if hooks := getattr(real, table):
                setattr(fake, table, hooks)
        self.tensors[path] = StandIn(fake, local, inside.spec_of(fake) if info.mesh else None)
        self._replacements[id(tensor)], self._originals[id(fake)] = fake, tensor
        return fake

    def replacement(self, value: Any) -> Any:
        return self._replacements.get(id(value), value)

    def original(self, value: Any) -> Any:
        return self._originals.get(id(value), value)

    def visit(self, value: Any, path: str) -> Any:
        if isinstance(value, str):
            self.strings.add(value)
        new = super().visit(value, path)
        if new is not value and self.path_of(value) == path:
            self._replacements[id(value)] = new
        return new

    def opened(self, holder: Any, path: str) -> None:
        if id(holder) not in self.watched:
            items = holders.items_of(holder)
            self.watched[id(holder)] = Watched(holder, path, items, dict(items))

    def opened_buffer(self, buffer: Any, path: str) -> None:
        array = np.asarray(buffer)
        self._buffers[path] = array, array.copy()

    def changed_buffers(self) -> list[str]:
        return [path for path, (array, before) in self._buffers.items() if array.tobytes() != before.tobytes()]

    def replace(self, holder: Any, key: Any, value: Any) -> None:
        holders.put(holder, key, value)
        self.watched[id(holder)].given[key] = value

    def replace_all(self, holder: Any, items: Items) -> None:
        holders.refill(holder, items)
        self.watched[id(holder)].given = dict(holders.items_of(holder))
        if isinstance(holder, collections.defaultdict):  # an optimizer's state, some of whose tables are new
            for _, table in items:
                if isinstance(table, dict):
                    self.opened(table, self.watched[id(holder)].path)

    def accept_overrides(self, kind: type) -> None:
        """What capture has put on a class is no change of the step's."""
        for each in self.watched.values():
            if isinstance(each.holder, holders.Fields) and each.holder.owner is kind:
                each.given = dict(holders.items_of(each.holder))

    def noted(self, value: Any, path: str) -> Any:
        if isinstance(value, collections.abc.Iterator):
            return self.opaque(value, path)
        if (stand_in := self.streams.stand_in(value, path)) is value:
            self.on_noted(value, path)
        return stand_in

    def opaque(self, value: Any, path: str) -> Any:
        if hasattr(type(value), "cache_clear"):
            return functools.wraps(value)(lambda *args, **kwargs: self.on_memoised_call(value, path, args, kwargs))
        stateful = collections.abc.Iterator, random.Random, np.random.Generator, np.random.RandomState
        if isinstance(value, stateful) and not isinstance(value, io.IOBase):
            problem = f"the step draws from `{path}`, but its body runs only once. Pass the drawn value as an argument."
            return Forbidden(lambda: self.recorder.refuse(problem))
        return self.streams.stand_in(value, path)

    def hashed(self, function_code: types.CodeType) -> None:
        self.code.add(function_code)

    def sharded(self, unit: fsdp.Unit) -> None:
        unit.keep_switches(self._overrides)

    def _put_back(self) -> None:
        for path in self.changed_buffers():
            np.copyto(*self._buffers[path])
        for each in reversed(self.watched.values()):
            now = holders.items_of(each.holder)
            changed = holders.changes(now, each.real)
            if not changed:
                continue
            if isinstance(each.holder, holders.Fields) or (isinstance(each.holder, dict) and "__name__" in each.holder):
                for key, value in changed:  # a module's globals must never be empty, even briefly
                    if not isinstance(dict(now).get(key), types.ModuleType):
                        holders.put(each.holder, key, value)
            else:
                holders.refill(each.holder, each.real)


def _extras(tensor: torch.Tensor) -> Items:
    """The attributes and hooks that the application put on a tensor."""
    hooks = [item for table in inside.HOOK_TABLES for item in (getattr(tensor, table) or {}).items()]
    return [*((name, getattr(tensor, name)) for name in inside.user_attributes(tensor)), *hooks]
