"""What a step changed outside its tensors' data. Each change is either replayed on every rank or refused."""

import dataclasses
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from onerank._torch import ambient, devices, modules
from onerank._torch import tensors as torch_tensors
from onerank.capture.python.describer import ResultDescriber
from onerank.capture.python.effect_log import Change, EffectLog, Invocation, copy_of_data
from onerank.capture.python.fakes import Fakes
from onerank.capture.python.optimizers import OptimizerStates
from onerank.capture.python.snapshots import Snapshot
from onerank.capture.python.write_only import Callbacks, WriteOnly, indexed_containers, write_only
from onerank.errors import Refusal
from onerank.program import results, sources
from onerank.signature.holders import ABSENT, Fields, Items, Selected, are_identical, attributes_if_any, items_of, put
from onerank.signature.reach import Reach
from onerank.signature.values import is_number

_FIX = "That cannot be replayed on other ranks. Make the change outside the step, or keep it in a tensor."


class _Place(NamedTuple):
    path: str
    table: results.Table


@dataclasses.dataclass
class _NewGradient:
    """One that the step replaces again is left out unless it is read, since it would have to outlast the program."""

    path: str
    owner: torch.Tensor
    gradient: torch.Tensor | None
    is_read: bool = False

    def __call__(self, describer: ResultDescriber) -> results.Effect | None:
        if not self.is_read and self.owner.grad is not self.gradient:
            return None
        return results.SetGradient(self.path, describer.describe(self.gradient, f"{self.path}.grad"))


class StateChange(Refusal):
    """A change that cannot be replayed. `has_happened(effects)` lets a second trace find the line that makes it."""

    def __init__(self, what: str, has_happened: Callable[["Effects"], bool] = lambda _: False) -> None:
        super().__init__(f"the step changes {what}. {_FIX}")
        self.has_happened = has_happened


class Effects:
    def __init__(
        self, fakes: Fakes, log: EffectLog, read: Callable[[sources.Read], None], are_zeros_plain: Callable[[Any], bool]
    ) -> None:
        self._fakes, self._walk, self._log, self._read = fakes, fakes.signature, log, read
        self._device, self._ambient = devices.current_device(), ambient.ambient_state()
        self.was_read: str | None = None  # the path of a container that was taken to be only written
        self._states = OptimizerStates(fakes, read, are_zeros_plain)
        self._gradients: dict[str, _NewGradient] = {}  # the last in the log for each tensor
        fakes.write_only, fakes.on_optimizer = self._write_only, self._states.note
        log.fakes, log.record_changes = fakes, self._record_so_far

    def _write_only(self, container: Any, path: str) -> WriteOnly:
        walk, fakes = self._walk, self._fakes

        def on_read() -> None:
            self.was_read = self.was_read or path

        def on_write(*call: Any) -> None:
            self._log.append(Invocation(sources.Object(path), *call))

        def length() -> Any:
            self._read(sources.Length(path))
            return fakes.of(len(container), f"len({path})")

        def item(key: torch.SymInt) -> Any:
            source = fakes.recorder.symbols.source_of(key)
            if not isinstance(source, sources.Number) or source.path in walk.sizes:
                return ABSENT
            if walk.indices.get(path, source.path) != source.path:  # two numbers may or may not select one item
                return ABSENT
            self._read(sources.Item(path, source.path))
            return fakes.of(Selected(container, walk.numbers[source.path]).item, f"{path}[{source.path}]")

        is_lasting_list = type(container) is list and path not in walk.arguments.containers
        return write_only(type(container), Callbacks(on_write, on_read, item, length if is_lasting_list else None))

    def counters(self) -> set[str]:
        """The paths of the pinned numbers that the step replaces. The next call would need another program."""
        found = set()
        for path, slot in self._walk.homes.items():
            if path in self._walk.numbers and path not in self._walk.varying:
                snapshot = self._fakes.snapshot_of(slot.holder)
                now = dict(snapshot.changes()).get(slot.key) if snapshot else None
                if isinstance(now, torch.SymInt | torch.SymFloat) or (
                    is_number(now) and now != self._walk.numbers[path]
                ):
                    found.add(path)
        return found

    def grown(self) -> set[str]:
        """The paths of the containers that the step may never read whole: it changes them, or selects one item."""
        walk, places = self._walk, self._places()
        changed = (places.get(key) for key, each in self._fakes.snapshots.by_holder.items() if each.changes())
        paths = {place.path for place in changed if place and not place.table}
        candidates = {*walk.postponed_paths, *walk.arguments.containers}
        return (paths & candidates) | indexed_containers(walk, candidates, self._fakes.fixed_numbers())

    def so_far(self) -> Any:
        """Equal at two moments unless the step has had an effect in between."""
        snapshots = self._fakes.snapshots.by_holder.values()
        return len(self._log), [(key, id(value)) for each in snapshots for key, value in each.changes()]

    def describe(self, describer: ResultDescriber, stepped: list[torch.optim.Optimizer]) -> list[results.Effect]:
        """The changes since the last call of this."""
        self._refuse_what_cannot_be_replayed()
        effects: list[results.Effect] = [results.MarkStepped(self._path(each)) for each in dict.fromkeys(stepped)]
        for path in list(self._fakes.tensors):
            self._record_tensor(path)
            self._record_attributes(path, lambda value: value)
        self._record_all()
        effects += [effect for each in self._log if (effect := each(describer)) is not None]
        self._log.clear()
        stepped.clear()
        return effects

    def _refuse_what_cannot_be_replayed(self) -> None:
        if path := next(iter(self._fakes.snapshots.changed_arrays()), None):
            raise StateChange(f"the array `{path}`", lambda again: path in again._fakes.snapshots.changed_arrays())
        if path := next(iter(self._fakes.changed_objects()), None):
            raise StateChange(f"the object `{path}`", lambda again: path in again._fakes.changed_objects())
        if name := next(filter(self._has_changed, self._ambient.keys() - {"loss_parallel"}), ""):
            raise StateChange(f"the {name} and leaves it changed", lambda again: again._has_changed(name))
        if self._device and devices.current_device() != self._device:
            torch.cuda.set_device(self._device)
            raise StateChange("the current device and leaves it changed")
        if tensor := next(filter(self._tensor_problem, self._fakes.tensors), ""):
            raise StateChange(str(self._tensor_problem(tensor)), lambda again: bool(again._tensor_problem(tensor)))

    def _has_changed(self, setting: str) -> bool:
        return ambient.ambient_state()[setting] != self._ambient[setting]

    def _path(self, owner: Any) -> str:
        if (path := self._fakes.path_of(owner)) is None:
            raise Refusal(f"the step makes its own {type(owner).__name__}. Make it once, outside the step.")
        return path

    # Tensors.

    def _tensor_problem(self, path: str) -> str | None:
        if (fake := self._fakes.tensors.get(path)) is None:
            return None
        recorder = self._fakes.recorder
        local = torch_tensors.local_of(fake.tensor)
        if not (fake.has_its_shell if fake.shell else recorder.value(local) is recorder.inputs[path]):
            return f"the shape or storage of `{path}` (as `.data = ...` does; `copy_` is fine)"
        if fake.tensor.requires_grad != self._walk.infos[path].requires_grad and fake.tensor.is_leaf:
            return f"`{path}.requires_grad`"
        is_real = isinstance(self._walk.objects[path], torch.Tensor)  # an optimizer's first state is yet to be made
        if any(not (is_real and isinstance(key, str)) for key, _ in fake.changed_extras()):
            return f"an attribute or hook of the tensor `{path}`"
        return None

    def _record_tensor(self, path: str) -> None:
        fake = self._fakes.tensors[path]
        tensor: Any = fake.tensor
        if self._walk.has_gradients and tensor.is_leaf and tensor.grad is not fake.gradient:
            fake.gradient = tensor.grad
            self._gradients[path] = _NewGradient(path, tensor, fake.gradient)
            self._log.append(self._gradients[path])
        if fake.spec is not None and torch_tensors.spec_of(tensor).placements != fake.spec.placements:
            fake.spec = torch_tensors.spec_of(tensor)
            self._log.append(lambda describer: results.SetLayout(path, describer.layout(tensor, path)))

    def _record_attributes(self, path: str, copy: Callable[[Any], Any]) -> list[tuple[Any, Any]]:
        """Returns the tensor and the name of each that it leaves for later."""
        fake, left = self._fakes.tensors[path], []
        for name, value in fake.changed_extras():
            if (value := copy(value)) is NotImplemented:
                left.append((fake.tensor, name))
                continue
            method, args = ("__delattr__", (name,)) if value is ABSENT else ("__setattr__", (name, value))
            self._log.append(Invocation(sources.Object(path), method, args, {}))
            fake.accept_extra(name, value)
        return left

    def _record_tensors_so_far(self, reach: Reach) -> list[tuple[Any, Any]]:
        """Also those out of reach, since the effect may be replayed with other handlers."""
        left: list[tuple[Any, Any]] = []
        reached = set(map(self._fakes.path_of, reach.tensors))
        for path, fake in list(self._fakes.tensors.items()):
            self._record_tensor(path)
            if path in reached and path in self._gradients:
                self._gradients[path].is_read |= reach.reads_gradients
            if (path in reached or fake.changed_extras()) and self._tensor_problem(path):
                left += [(fake.tensor, name) for name in ("requires_grad", "data", *dict(fake.changed_extras()))]
            else:
                left += self._record_attributes(path, lambda value: copy_of_data(value, self._fakes))
        return left

    # Containers.

    def _changed(self) -> Iterator[tuple[int, Snapshot, _Place | None, Items]]:
        """Each container with writes that are not yet in the log, with its number."""
        self._states.settle()
        self._fakes.snapshots.take_new_class_attributes()
        places = None
        for number, (key, snapshot) in enumerate(list(self._fakes.snapshots.by_holder.items())):
            if writes := snapshot.unrecorded():
                places = places or self._places()
                owner = self._walk.objects[places[key].path] if key in places else None
                if writes := [pair for pair in writes if not _is_harmless(snapshot, *pair, owner)]:
                    yield number, snapshot, places.get(key), writes

    def _record_all(self) -> None:
        for number, snapshot, place, writes in self._changed():
            if place is None:
                raise StateChange(f"`{snapshot.path}`", lambda again, number=number: again._has_changes(number))  # type: ignore[misc]
            self._record(snapshot, place, writes if _has_keys(snapshot.holder) else items_of(snapshot.holder))
            snapshot.accept()

    def _record_so_far(self, reach: Reach) -> list[tuple[Any, Any]]:
        """For an effect that may look at them. Returns the holder and the key of each change that it leaves for later.

        A new container may still change, so the log gets a copy now, and the container itself at the end.
        """
        left = self._record_tensors_so_far(reach)
        for _, snapshot, place, writes in self._changed():
            holder, has_keys = snapshot.holder, _has_keys(snapshot.holder)
            pairs = [(key, copy_of_data(each, self._fakes)) for key, each in (writes if has_keys else items_of(holder))]
            copied = [(key, each) for key, each in pairs if each is not NotImplemented]
            if place is None or (not has_keys and len(copied) < len(pairs)):
                left += [(holder, key) for key, _ in writes]
                continue
            left += [(holder, key) for key, each in pairs if each is NotImplemented]
            self._record(snapshot, place, copied)
            snapshot.recorded = dict(snapshot.baseline) if has_keys else {}
            for key, value in copied:
                put(snapshot.recorded, key, value)
        return left

    def _record(self, snapshot: Snapshot, place: _Place, items: Items) -> None:
        holder, before = snapshot.holder, snapshot.baseline
        if place.table == modules.UNSAVED_BUFFERS:  # which no guard covers, so the rest of it may differ
            added = [(each, None) for _, each in items if each not in before.values()]
            self._log.append(Change(holder, *place, added))
        elif type(holder) is list and are_identical(before.items(), items[: len(before)]):
            added = [each for _, each in items[len(before) :]]  # a log's handler may add to the list too
            self._log.append(Invocation(sources.Object(place.path), "extend", (added,), {}))
        else:
            self._log.append(Change(holder, *place, items, is_whole=not _has_keys(holder)))

    def _has_changes(self, number: int) -> bool:
        return any(each.changes() for each in list(self._fakes.snapshots.by_holder.values())[number : number + 1])

    def _places(self) -> dict[int, _Place]:
        """How any rank finds each container that the trace was given."""
        fakes, places = self._fakes, dict[int, _Place]()
        paths = {id(value): path for path, value in self._walk.objects.items()}
        for path, real in self._walk.objects.items():
            if isinstance(real, torch.Tensor) or isinstance(fakes.copy_of(real), WriteOnly):
                continue
            given = fakes.of(real)
            places[id(given)] = _Place(path, "")
            if not isinstance(real, type) and (table := attributes_if_any(given)) is not None:
                places.setdefault(id(table), _Place(path, "__dict__"))
                if isinstance(real, torch.nn.Module):
                    names: Any = table.keys() & {*modules.REGISTRIES, modules.UNSAVED_BUFFERS}
                    places.update({id(table[name]): _Place(path, name) for name in names})
        for key, snapshot in fakes.snapshots.by_holder.items():
            if isinstance(snapshot.holder, Fields) and (owner := id(fakes.original(snapshot.holder.owner))) in paths:
                places[key] = _Place(paths[owner], "fields")
        return places


def _has_keys(holder: Any) -> bool:
    return isinstance(holder, dict | Fields)


def _is_harmless(snapshot: Snapshot, key: Any, value: Any, owner: Any) -> bool:
    """Bookkeeping that no later call depends on."""
    if key == "__warningregistry__" or (isinstance(value, types.ModuleType) and "__name__" in snapshot.given):
        return True
    # transformers adds these hooks on first use. They only collect outputs, and its next eager call adds them again.
    if key == "_output_capturing_hooks_installed" or (
        isinstance(value, types.FunctionType) and value.__name__ == "output_capturing_hook"
    ):
        return True
    if (
        isinstance(owner, torch.optim.Optimizer | torch.nn.Module)
        and isinstance(key, str)
        and modules.is_bookkeeping(key)
    ):
        return True
    return hasattr(type(owner), "__exit__") and type(owner).__module__.startswith("torch.")
