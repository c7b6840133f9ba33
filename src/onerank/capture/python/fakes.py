"""What a trace is given in place of all that the signature's walk has met: fake tensors, symbols and copies.

A container is copied, and an object gets a copy of its `__dict__`, so the real ones are never written. Only what cannot
be copied, such as a module's globals or a closure's cell, is changed in place and put back afterwards.
"""

import array
import collections
import collections.abc
import contextlib
import contextvars
import copy
import functools
import gc
import io
import itertools
import random
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from onerank._torch import ambient, autograd, meshes, modules, subclasses
from onerank._torch.overrides import Overrides
from onerank.capture.python.concurrency import Interception
from onerank.capture.python.fake_tensors import FakeInput, fake_input
from onerank.capture.python.snapshots import Snapshot, Snapshots, is_namespace
from onerank.capture.python.wrappers import WRAPPERS, rewrapped
from onerank.capture.python.write_only import WasRead, WriteOnly
from onerank.capture.recorder import Recorder
from onerank.errors import Refusal
from onerank.program.sources import Contents, Read
from onerank.signature import holders
from onerank.signature.arguments import Arguments
from onerank.signature.call import Signature
from onerank.signature.holders import attributes_of
from onerank.signature.memoised import is_memoised
from onerank.signature.values import (
    VIEWS_OF_DICTS,
    behind_proxy,
    class_name,
    current_value,
    is_extended,
    is_number,
    may_be_a_symbol,
    pickled_text,
)

T = TypeVar("T")

_COPIED = (dict, list, set, collections.OrderedDict, collections.defaultdict, collections.deque)
_STATEFUL = (collections.abc.Iterator, random.Random, np.random.Generator, np.random.RandomState)


class Forbidden:
    """Stands for something that the step may pass around, but not use."""

    __slots__ = ("_kind", "_refuse")

    def __init__(self, kind: type, refuse: Callable[[], Refusal]) -> None:
        object.__setattr__(self, "_kind", kind)
        object.__setattr__(self, "_refuse", refuse)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise self._refuse()

    def _use(self, *_: Any, **__: Any) -> Any:
        raise self._refuse()

    __call__ = __iter__ = __next__ = __bool__ = __len__ = __getitem__ = __setitem__ = __delitem__ = _use
    __setattr__ = __delattr__ = __enter__ = __exit__ = __repr__ = __reduce_ex__ = __int__ = __float__ = __neg__ = _use
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __lt__ = __gt__ = _use


class Fakes:
    on_lazy: Callable[[Any, str], None]
    on_memoised_call: Callable[..., Any]
    on_optimizer: Callable[[Any, str], None]
    on_wrapper: Callable[[], None]
    write_only: Callable[[Any, str], Any]
    stand_ins: Sequence[Callable[[Any, str], Any]]  # each gives what a trace gets for a kind of object, or that object

    def __init__(self, signature: Signature, recorder: Recorder, overrides: Overrides) -> None:
        self.signature, self.recorder, self.overrides = signature, recorder, overrides
        self.tensors: dict[str, FakeInput] = {}
        self.snapshots = Snapshots()
        self.interception = Interception(overrides, self.snapshots)
        self._unpickled: dict[str, tuple[Any, str | None]] = {}  # copies, each with its state when it was made
        self._made: dict[int, Any] = {}  # by the id of what each stands for
        self._originals: dict[int, Any] = {}
        self._symbols: dict[str, Any] = {}
        self._entry_paths: dict[tuple[int, Any], str] = {}
        self._in_place = set(map(id, ambient.GLOBAL_HOOKS.values()))
        self._variables: dict[str, tuple[contextvars.ContextVar[Any], Any]] = {}  # each with what it was given
        self._set_variables: list[str] = []
        self._is_in_own_context = False
        self._filled: set[int] = set()
        self._handled: collections.Counter[int] = collections.Counter()
        overrides.callback(self.snapshots.restore)

    def call(self, fn: Callable[..., Any], arguments: Arguments, contents: Contents) -> Callable[[], Any]:
        """The call of `fn`, on fakes."""
        walk = self.signature
        with _outside_the_trace():
            walk.walk(fn, arguments)
            walk.read(contents)
            try:
                self._catch_up()
                args, kwargs = arguments.rebuilt(self.of)
                return functools.partial(self._run, functools.partial(self.of(fn), *args, **kwargs))
            except WasRead:  # as by a view of it
                return _raise_was_read

    def _run(self, call: Callable[[], Any]) -> Any:
        """In a copy of the context, since a variable that the step sets could not otherwise be unset."""
        context, self._is_in_own_context = contextvars.copy_context(), True
        try:
            return context.run(call)
        finally:
            self._is_in_own_context = False
            self._set_variables = self._set_in(context)

    def variables_set_now(self) -> list[str]:
        """The paths of the context variables that the running step has set."""
        return self._set_in(contextvars.copy_context())

    def _set_in(self, context: contextvars.Context) -> list[str]:
        return [path for path, (each, was) in self._variables.items() if context.get(each, was) is not was]

    def read(self, what: Read) -> None:
        with _outside_the_trace():
            self.signature.read(what)
            self._catch_up()

    def copy_of(self, holder: T) -> T:
        return self._made.get(id(holder), holder)

    def is_lasting(self, value: Any) -> bool:
        """Whether it is, or stands for, something that the call has reached."""
        return id(value) in self._originals or self.signature.path_of(value) is not None

    def snapshot_of(self, holder: Any) -> Snapshot | None:
        return self.snapshots.by_holder.get(id(self.copy_of(holder)))

    def original(self, value: Any) -> Any:
        return self._originals.get(id(value), value)

    def path_of(self, value: Any) -> str | None:
        """Where any rank finds the object that this stands for."""
        real = self.original(value)
        path = self.signature.path_of(real) or self.signature.states.get(id(real))
        return path if path in self.signature.objects else None

    def fixed_numbers(self) -> list[int]:
        """The values of the ints that are inputs, but which the step has needed as plain numbers."""
        symbols, numbers = self.recorder.symbols, self.signature.numbers
        ints = {path: each for path, each in self._symbols.items() if type(each) is torch.SymInt}
        return [int(numbers[path]) for path, each in ints.items() if not symbols.source_of(each)]

    def changed_objects(self) -> list[str]:
        """The context variables, and the objects that can be seen only by pickling them."""
        changed = [path for path, (twin, state) in self._unpickled.items() if pickled_text(twin) != state]
        return [*self._set_variables, *changed]

    def of(self, value: Any, path: str = "") -> Any:
        """Only a number or a tuple needs its path."""
        if id(value) in self._made:
            return self._made[id(value)]
        if (referent := behind_proxy(value)) is not value:
            return self.of(referent, path)
        if id(value) in self.overrides.switches:  # imported by name
            return self.overrides.switches[id(value)]
        if is_number(value):
            return self._number(value, path)
        if isinstance(value, tuple | frozenset):
            items = [self.of(item, path and f"{path}[{index}]") for index, item in enumerate(value)]
            return holders.with_items(value, items)
        if isinstance(value, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
            return self._method(value)
        if (first := self.signature.path_of(value)) is None or type(value) is types.CellType:  # named as its contents
            return value
        return self._stands_for(value, self._rebuilt(value, first))

    def _method(self, method: Any) -> Any:
        if (owner := self.of(method.__self__)) is method.__self__:
            return method
        if type(owner) is Forbidden:
            return owner
        if isinstance(method, types.MethodType):  # which its owner may not have under that name
            return types.MethodType(method.__func__, owner)
        return getattr(owner, method.__name__)

    def _number(self, value: float, path: str) -> Any:
        if path not in self.signature.varying or path not in self.signature.numbers or not may_be_a_symbol(value):
            return value
        if is_extended(value):
            return value
        if path not in self._symbols:
            self._symbols[path] = self.recorder.symbols.number(path, self.signature.numbers[path])
        return self._symbols[path]

    def _rebuilt(self, value: Any, path: str) -> Any:
        """For an object that cannot be given other contents."""
        if isinstance(value, WRAPPERS):
            return rewrapped(value, path, self.of)
        if isinstance(value, np.ndarray) and value.dtype == object:
            twin = value.copy()
            for index in np.ndindex(value.shape):
                twin[index] = self.of(value[index])
            self.snapshots.take_array(twin, path)
            return twin
        if isinstance(value, weakref.ref):
            return value if (new := self.of(value())) is value() else weakref.ref(new)
        if isinstance(value, VIEWS_OF_DICTS):
            mapping, kind = self.of(gc.get_referents(value)[0]), type(value).__name__
            return (
                types.MappingProxyType(mapping)
                if kind == "mappingproxy"
                else getattr(mapping, kind.rpartition("_")[2])()
            )
        if is_memoised(value):
            return functools.wraps(value)(lambda *args, **kwargs: self.on_memoised_call(value, path, args, kwargs))
        if isinstance(value, _STATEFUL) and not isinstance(value, io.IOBase):
            problem = f"the step draws from `{path}`, but its body runs only once. Pass the drawn value as an argument."
            return Forbidden(type(value), lambda: self.recorder.refuse(problem))
        if path in self.signature.opaque:
            problem = f"the step uses `{path}`, a {class_name(type(value))}, which onerank cannot watch."
            return Forbidden(type(value), lambda: self.recorder.refuse(f"{problem} Use it outside the step."))
        if path in self.signature.pickled and type(value).__hash__ in (None, object.__hash__):  # else it never changes
            holders.attributes_if_any(twin := copy.deepcopy(value))  # which may make its `__dict__`, and so its state
            self._unpickled[path] = twin, pickled_text(twin)
            return twin
        return functools.reduce(lambda found, stand_in: stand_in(found, path), self.stand_ins, value)

    def _stands_for(self, real: Any, fake: T) -> T:
        self._made[id(real)], self._originals[id(fake)] = fake, real
        return fake

    def _new(self, found: Collection[T]) -> list[T]:
        """What the walk has added to one of its collections since the last look."""
        start, self._handled[id(found)] = self._handled[id(found)], len(found)
        return list(itertools.islice(found, start, None)) if start < len(found) else []

    def _catch_up(self) -> None:
        """First make every fake and every copy, and then fill them, since they may refer to one another."""
        walk = self.signature
        objects = {path: walk.objects[path] for path in self._new(walk.objects)}
        containers, tensors, lazy = self._new(walk.containers), self._new(walk.infos), self._new(walk.lazy)
        if wrappers := set(self._new(walk.wrappers)):
            self.on_wrapper()
        for path in self._new(walk.argument_containers):
            if path not in walk.unread:
                containers.append((holder := walk.objects[path], path))
                self._entry_paths |= {(id(holder), key): f"{path}[{key!r}]" for key, _ in holders.items_of(holder)}
        self._entry_paths.update(
            {(id(walk.homes[path].holder), walk.homes[path].key): path for path in self._new(walk.homes)}
        )
        for path in self._new(walk.numbers):  # so that symbols are numbered in the walk's order
            if path in walk.arguments.leaves or path in walk.homes:
                self._number(walk.numbers[path], path)
        for path in sorted(tensors, key=lambda path: bool(walk.infos[path].mesh) and path in wrappers):
            self.tensors[path] = fake_input(self.recorder, walk, path, self.of)
            self._stands_for(walk.objects[path], self.tensors[path].tensor)
        for path, value in objects.items():
            self._prepare(value, path, path in lazy)
        containers = [pair for pair in containers if not isinstance(self.copy_of(pair[0]), WriteOnly)]
        snapshots = [(holder, self._copy(holder, path)) for holder, path in containers]

        for holder, snapshot in snapshots:
            self._fill(holder, snapshot)
        for slot in self._new(walk.lookups):
            holder = self.copy_of(slot.holder)
            if slot.key == "default_factory" and type(twin := self.copy_of(getattr(holder, "owner", None))) in _COPIED:
                holder = holders.Fields(twin, holder.names)
            snapshot = self.snapshots.take(holder, slot.path.removesuffix(slot.key).rstrip(".:"))
            if (new := self.of(value := slot.get(), slot.path)) is not value:
                snapshot.put(slot.key, new)
        for path, value in objects.items():
            self._complete(value, path)
        if walk.has_gradients:
            self._give_gradients()
        for path in self._new(walk.optimizers):
            self.on_optimizer(walk.objects[path], path)
        for path in self._new(walk.units):
            walk.units[path].keep_switches(self.overrides)
        for path in lazy:
            if self.of(walk.objects[path]) is walk.objects[path]:
                self.on_lazy(walk.objects[path], path)

    def _give_gradients(self) -> None:
        walk = self.signature
        if new := [path for path in self._new(self.tensors) if isinstance(walk.objects[path], torch.Tensor)]:
            sharded = {id(each.sharded) for unit in walk.units.values() for each in unit.parameters()}
            for path in new:
                real = walk.objects[path]
                self.tensors[path].take_gradient(real, walk.accumulators.get(path), self.of, id(real) in sharded)

    def _prepare(self, value: Any, path: str, is_lazy: bool) -> None:
        if path in self.signature.unread:
            self._stands_for(value, self.write_only(value, path))
        elif isinstance(value, types.SimpleNamespace):  # whose `__dict__` cannot be replaced
            twin = self._stands_for(value, types.SimpleNamespace.__new__(type(value)))
            attributes_of(twin).update(attributes_of(value))
            self.snapshots.take(self._stands_for(vars(value), vars(twin)), path, is_copy=True)
        elif isinstance(value, np.ndarray | bytearray | array.array | memoryview):
            self.snapshots.take_array(value, path)
        elif isinstance(value, type):
            self.snapshots.take_class(value, path)
        elif isinstance(value, (types.FunctionType, threading.local, *_COPIED)):
            self._in_place.update([id(vars(value))] if hasattr(value, "__dict__") else [])
        elif isinstance(value, torch.nn.Module | torch.optim.Optimizer) or (
            is_lazy and not isinstance(value, types.ModuleType | type | torch.Stream | torch.Event)
        ):
            table = self._copy(attributes_of(value), path)
            self.interception.give(value, table.holder)
            if isinstance(value, torch.nn.Module) and modules.UNSAVED_BUFFERS in table.holder:
                table.put(modules.UNSAVED_BUFFERS, self._copy(table.holder[modules.UNSAVED_BUFFERS], path).holder)

    def _copy(self, holder: Any, path: str) -> Snapshot:
        if (
            id(holder) not in self._made
            and type(holder) in _COPIED
            and id(holder) not in self._in_place
            and not is_namespace(holder)
        ):
            twin = self._stands_for(holder, copy.copy(holder))
            if hasattr(twin, "__dict__"):
                self._stands_for(vars(holder), vars(twin))
        given = self._made.get(id(holder), holder)
        return self.snapshots.take(given, path, is_copy=given is not holder)

    def _items_of(self, holder: Any) -> Iterable[tuple[Any, Any]]:
        for key, value in holders.items_of(holder):
            yield self.of(key), self.of(value, self._entry_paths.get((id(holder), key), ""))

    def _fill(self, holder: Any, snapshot: Snapshot) -> None:
        """The walk may come to a container by a second path, once the step has changed the copy."""
        if id(holder) in self._filled:
            return
        self._filled.add(id(holder))
        pairs = list(zip(holders.items_of(holder), self._items_of(holder)))
        if isinstance(holder, set) or any(old[0] is not new[0] for old, new in pairs if isinstance(holder, dict)):
            holders.refill(snapshot.holder, [new for _, new in pairs])
            return snapshot.accept()
        now = dict(holders.items_of(snapshot.holder))
        for (key, old), (_, new) in pairs:
            if new is not old and (snapshot.holder is holder or now.get(key) is old):
                snapshot.put(key, new)

    def _complete(self, value: Any, path: str) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors[path].take_attributes(value, path, self.of)
        elif isinstance(value, contextvars.ContextVar):
            if (new := self.of(current_value(value))) is not current_value(value):
                token = value.set(new)
                if not self._is_in_own_context:
                    self.overrides.callback(value.reset, token)
            self._variables[path] = value, new


def _raise_was_read() -> None:
    raise WasRead


@contextlib.contextmanager
def _outside_the_trace() -> Iterator[None]:
    """Where real tensors are looked at, and fake ones made."""
    with (
        meshes.real_tensors(),
        ambient.without_modes(),
        subclasses.without_own_functions(),
        autograd.without_transforms(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield
