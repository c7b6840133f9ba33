"""All the state that a call can reach, saved so that a trial run can be looked at and then undone."""

import collections
import contextlib
import io
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from onerank._torch import autograd, modules
from onerank._torch import tensors as torch_tensors
from onerank.program import sources
from onerank.signature import holders
from onerank.signature.call import Signature
from onerank.signature.values import plain_text

_DEEPEST = 12


def flattened(value: Any, label: str, known: Mapping[int, str], depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The tensors and plain values within something new. What was there before is given by its path."""
    if id(value) in known:
        yield label, f"the object {known[id(value)]}"
    elif isinstance(value, torch.Tensor | int | float | str):
        yield label, value
    elif (text := plain_text(value)) is not None or depth > _DEEPEST or callable(value):
        yield label, text or type(value).__name__
    else:
        is_container = isinstance(value, dict | list | tuple | collections.deque)
        items = holders.items_of(value) if is_container else list(getattr(value, "__dict__", {}).items())
        yield f"the type of {label}", type(value).__name__
        for key, child in items:
            yield from flattened(child, f"{label}[{_name(key, known)}]", known, depth + 1)


def _name(key: Any, known: Mapping[int, str]) -> str:
    return known.get(id(key)) or plain_text(key) or type(key).__name__


class State:
    def __init__(self, signature: Signature, is_differentiable: bool) -> None:
        """The signature must have been extended by the program's reads."""
        self.is_differentiable = is_differentiable
        self._signature = walk = signature.fork()
        walk.read(sources.Gradients())
        self.known = {id(value): path for path, value in walk.objects.items() if path not in walk.gradients.values()}
        found = [
            *walk.containers,
            *((each, path) for path, each in walk.objects.items() if path in walk.unread),
            *((each, path) for path, each in walk.arguments.containers.items()),
        ]
        found += [
            (holders.attributes_of(walk.objects[path]), path)
            for path in walk.noted
            if not isinstance(walk.objects[path], type | types.ModuleType)
        ]
        found += [
            (holders.Fields(slot.holder.owner, (slot.key,)), slot.path)
            for slot in walk.lookups
            if isinstance(slot.holder, holders.Fields)
        ]
        self._containers = {id(holder): (holder, path, holders.items_of(holder)) for holder, path in found}
        self._entries = [
            (slot, slot.get())
            for slot in walk.lookups
            if isinstance(slot.holder, dict) and id(slot.holder) not in self._containers
        ]
        self._tensors = {path: each for path, each in walk.objects.items() if isinstance(each, torch.Tensor)}
        self._data = {path: torch_tensors.local_of(each).detach().clone() for path, each in self._tensors.items()}
        self._gradients = {path: each.grad for path, each in self._tensors.items() if each.is_leaf}
        self._specs = {
            path: torch_tensors.spec_of(each) for path, each in self._tensors.items() if isinstance(each, DTensor)
        }
        self._versions = autograd.versions_kept(list(self._tensors.values()))
        self._files = [
            (each, each.tell())
            for each in walk.objects.values()
            if isinstance(each, io.IOBase) and not each.closed and each.seekable() and each.writable()
        ]

    def generators_kept(self) -> contextlib.AbstractContextManager[Any]:
        device = self._signature.device
        return torch.random.fork_rng([device.index] if device else [])

    def settle(self) -> None:
        """Eager FSDP may leave parameters gathered, where a program never does."""
        for unit in self._signature.units.values():
            unit.reshard()

    def now(self) -> Iterator[tuple[str, Any]]:
        for path, tensor in self._tensors.items():
            if path not in self._signature.gradients.values():
                yield f"`{path}`", tensor
            if path in self._gradients:
                yield f"`{path}.grad`", tensor.grad
        for holder, path, before in self._containers.values():
            old = dict(before)
            for key, value in [] if isinstance(holder, set) else holders.items_of(holder):
                is_ignored = isinstance(key, str) and modules.is_bookkeeping(key)
                if value is not old.get(key, holders.ABSENT) and not is_ignored and not _is_equal(value, old.get(key)):
                    yield from flattened(value, f"`{path}`[{_name(key, self.known)}]", self.known)
            yield f"the size of `{path}`", 0 if isinstance(holder, holders.Fields | dict) else len(holder)
        for slot, _ in self._entries:
            yield from flattened(slot.get(), f"`{slot.path}`", self.known)

    def gradients_through(self, results: list[Any]) -> Iterator[tuple[str, Any]]:
        """Of a fixed mixture of the results, for a step that its caller differentiates."""
        outputs = [each for each in results if isinstance(each, torch.Tensor) and each.grad_fn]
        inputs = {path: each for path, each in self._tensors.items() if each.requires_grad}
        if not outputs or not inputs or self._signature.units or not self.is_differentiable:
            return
        locals_ = [each.to_local() if isinstance(each, DTensor) else each for each in outputs]
        weights = [
            torch.arange(each.numel(), device=each.device).view(each.shape).cos().to(each.dtype) for each in locals_
        ]
        for path, gradient in zip(
            inputs, torch.autograd.grad(locals_, list(inputs.values()), weights, allow_unused=True)
        ):
            yield f"the gradient for `{path}`", gradient

    def restore(self) -> None:
        self.settle()
        for holder, _, before in self._containers.values():
            if isinstance(holder, holders.Fields):
                for key, value in holders.changes(holders.items_of(holder), before):
                    holders.put(holder, key, value)
            elif holders.changes(holders.items_of(holder), before) or len(holder) != len(before):
                holders.refill(holder, before)
        for slot, value in self._entries:
            if slot.get() is not value:
                holders.put(slot.holder, slot.key, value)
        with torch.inference_mode(), self._versions:
            for path, tensor in self._tensors.items():
                if 0 not in (local := torch_tensors.local_of(tensor)).stride():
                    local.copy_(self._data[path])
        for path, spec in self._specs.items():
            torch_tensors.set_spec(self._tensors[path], spec)  # type: ignore[arg-type]
        for path, gradient in self._gradients.items():
            self._tensors[path].grad = gradient
        for file, position in self._files:
            file.truncate(file.seek(position))


def _is_equal(value: Any, other: Any) -> bool:
    return type(value) is type(other) and type(value) in (int, float, str) and value == other
