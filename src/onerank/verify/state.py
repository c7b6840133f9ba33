"""All the state that a call can reach, saved so that a trial run can be looked at and then undone."""

import collections
import contextlib
import dataclasses
import io
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import LRScheduler

from onerank._torch import autograd, modules, subclasses, trials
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
    elif isinstance(value, torch.Tensor) and subclasses.is_wrapped(value):
        yield label, value
        for name, each in torch_tensors.attributes(torch_tensors.local_of(value)).items():
            yield from flattened(each, f"{label}.{name}", known, depth + 1)
    elif isinstance(value, torch.Tensor | int | float | str):
        yield label, value
    elif (text := plain_text(value)) is not None or depth > _DEEPEST or callable(value):
        yield label, text or type(value).__name__
    elif isinstance(value, set | frozenset):
        yield label, str(sorted(_name(each, known) for each in value))
    else:
        is_container = isinstance(value, dict | list | tuple | collections.deque)
        items = holders.items_of(value) if is_container else list(getattr(value, "__dict__", {}).items())
        yield f"the type of {label}", type(value).__name__
        for key, child in items:
            yield from flattened(child, f"{label}[{_name(key, known)}]", known, depth + 1)


def _name(key: Any, known: Mapping[int, str]) -> str:
    return known.get(id(key)) or plain_text(key) or type(key).__name__


@dataclasses.dataclass
class _Saved:
    """Some entries of a container, or all."""

    holder: Any
    path: str
    keys: Collection[Any] | None = None
    left_alone: Collection[Any] = ()  # keys whose changes are neither compared nor undone

    def __post_init__(self) -> None:
        self.before = self.items()

    def items(self) -> holders.Items:
        if self.keys is None:
            return holders.items_of(self.holder)
        return [(key, holders.Slot(self.holder, key, "").get()) for key in self.keys]

    def restore(self) -> None:
        now = self.items()
        if self.keys is not None or self.left_alone or isinstance(self.holder, holders.Fields):
            for key, value in holders.changes(now, self.before):
                if key not in self.left_alone:
                    holders.put(self.holder, key, value)
        elif holders.changes(now, self.before) or [key for key, _ in now] != [key for key, _ in self.before]:
            holders.refill(self.holder, self.before)


class State:
    def __init__(self, signature: Signature, rewritten: Collection[str] = ()) -> None:
        """The signature must have the program's reads. The step gives the `rewritten` tensors a new history."""
        self._signature = walk = signature.fork()
        walk.read(sources.Gradients())
        self._saved = _containers_of(walk)
        self._real = {path: each for path, each in walk.objects.items() if isinstance(each, torch.Tensor)}
        with_data = (each for each in self._real.values() if not each.is_meta and not subclasses.is_wrapped(each))
        self._locals = list(map(torch_tensors.local_of, with_data))
        self._data = [_copy(each) for each in self._locals]
        self._gradients = {path: each.grad for path, each in self._real.items() if each.is_leaf}
        self._specs = [(each, torch_tensors.spec_of(each)) for each in self._real.values() if isinstance(each, DTensor)]
        self._versions = autograd.versions_kept([*self._real.values(), *self._locals])
        self._generators = [(each, each.get_state()) for each in walk.objects.values() if type(each) is torch.Generator]
        # A write to a tensor also changes its history, and that of its base, which cannot be undone.
        self._replaced = [
            path
            for path, each in self._real.items()
            if not each.is_leaf or (not each.requires_grad and (path in rewritten or trials.is_view(each)))
            if path not in walk.gradients.values()
        ]
        self.files = {path: each for path, each in walk.objects.items() if isinstance(each, io.IOBase)}
        self.is_sharded = bool(walk.units)
        # For the trial that is under way:
        self.tensors = self._real
        self.known: dict[int, str] = {}
        self._at_start: list[dict[Any, Any]] = []

    @contextlib.contextmanager
    def undone(self, substitute: Callable[[Any], Any]) -> Iterator[Callable[[Any], Any]]:
        """Put `substitute(value)` for each value in a container. Gives the function that does so for an argument."""
        walk = self._signature
        twins = {id(self._real[path]): trials.with_own_history(self._real[path]) for path in self._replaced}

        def replaced(value: Any) -> Any:
            if isinstance(value, tuple):
                return holders.with_items(value, list(map(replaced, value)))
            return twins[id(value)] if id(value) in twins else substitute(value)

        self.tensors = {path: twins.get(id(each), each) for path, each in self._real.items()}
        objects = walk.objects | self.tensors
        self.known = {id(each): path for path, each in objects.items() if path not in walk.gradients.values()}
        try:
            for saved in self._saved:
                for key, value in () if isinstance(saved.holder, set) else saved.before:
                    if (new := replaced(value)) is not value:
                        holders.put(saved.holder, key, new)
            self._at_start = [dict(each.items()) for each in self._saved]
            with torch.random.fork_rng([walk.device.index] if walk.device else []):
                yield replaced
        finally:
            self.restore()

    def settle(self) -> None:
        """Eager FSDP may leave parameters gathered, where a program never does."""
        for unit in self._signature.units.values():
            unit.reshard()

    def now(self) -> Iterator[tuple[str, Any]]:
        for path, tensor in self.tensors.items():
            if path not in self._signature.gradients.values():
                yield f"`{path}`", tensor
            if path in self._gradients and tensor.is_leaf:
                yield from flattened(tensor.grad, f"`{path}.grad`", {})
        for saved, old in zip(self._saved, self._at_start):
            if isinstance(saved.holder, set):
                yield from flattened(set(saved.holder), f"`{saved.path}`", self.known)
                continue
            for key, value in saved.items():
                label = f"`{saved.path}`[{_name(key, self.known)}]"
                if value is holders.ABSENT or key in saved.left_alone or _is_bookkeeping(key, value):
                    continue
                if value is old.get(key) and not isinstance(value, int | float | str | tuple | None):
                    yield label, f"the object {self.known.get(id(value), 'that was there')}"
                else:
                    yield from flattened(value, label, self.known)

    def restore(self) -> None:
        self.settle()
        for saved in self._saved:
            saved.restore()
        with torch.inference_mode(), torch_tensors.replaying(), self._versions:
            for local, data in zip(self._locals, self._data):
                if not torch.equal(_bytes(_copy(local)), _bytes(data)):  # one that is not written may be read-only
                    _without_repeats(local).copy_(data)
        for distributed, spec in self._specs:
            torch_tensors.set_spec(distributed, spec)
        for path, gradient in self._gradients.items():
            if not (tensor := self._real[path]).is_leaf:
                tensor.detach_()
            tensor.grad = gradient
        for generator, state in self._generators:
            generator.set_state(state)


def _containers_of(walk: Signature) -> list[_Saved]:
    found = [*walk.containers, *((each, path) for path, each in walk.arguments.containers.items())]
    found += [(each, path) for path, each in walk.objects.items() if path in walk.unread]
    for path in walk.wrappers:
        wrapper = walk.objects[path]
        found += (vars(wrapper), path), (holders.Fields(wrapper, tuple(torch_tensors.slots_of(type(wrapper)))), path)
    for path in walk.lazy:
        if not isinstance(owner := walk.objects[path], type | types.ModuleType):
            found += _scheduler_tables(owner, path) if isinstance(owner, LRScheduler) else []
            found.append((holders.attributes_of(owner), path))
    left_alone = {id(vars(each)): names for each in walk.instances if (names := trials.reducers_attributes(each))}
    saved = {id(holder): _Saved(holder, path, None, left_alone.get(id(holder), ())) for holder, path in found}
    entries = [slot for slot in walk.lookups if id(slot.holder) not in saved]
    return [*saved.values(), *(_Saved(slot.holder, slot.path, (slot.key,)) for slot in entries)]


def _scheduler_tables(value: Any, path: str) -> Iterator[tuple[Any, str]]:
    """A scheduler is stepped for real, so it changes more than the trace has read, and so do those within it."""
    if isinstance(value, LRScheduler):
        yield holders.attributes_of(value), path
        for name, each in holders.attributes_of(value).items():
            yield from _scheduler_tables(each, f"{path}.{name}")
    elif isinstance(value, list | tuple):
        yield from [(value, path)] if isinstance(value, list) else []
        for at, each in enumerate(value):
            yield from _scheduler_tables(each, f"{path}[{at}]")


def _is_bookkeeping(key: Any, value: Any) -> bool:
    """An optimizer makes a parameter's state, empty, as soon as it is asked for."""
    if isinstance(key, torch.Tensor):
        return type(value) is dict and not value
    return isinstance(key, str) and modules.is_bookkeeping(key)


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach()[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return _without_repeats(tensor).clone(memory_format=torch.contiguous_format)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)
