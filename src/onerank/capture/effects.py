"""What a step changed outside its tensors' data. Each change is either replayed on every rank or refused."""

import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from onerank._torch import ambient, devices, modules
from onerank._torch import tensors as torch_tensors
from onerank.capture.fakes import Fakes
from onerank.capture.output import Deferred, invocation
from onerank.capture.results import ResultDescriber
from onerank.capture.snapshots import Snapshot
from onerank.capture.write_only import WriteOnly
from onerank.errors import Refusal
from onerank.program import results, sources
from onerank.signature.holders import ABSENT, Fields, Items, items_of
from onerank.signature.values import is_number

_FIX = "That cannot be replayed on other ranks. Make the change outside the step, or keep it in a tensor."


class StateChange(Refusal):
    """A change that cannot be replayed. `has_happened(effects)` lets a second trace find the line that makes it."""

    def __init__(self, what: str, has_happened: Callable[["Effects"], bool] = lambda _: False) -> None:
        super().__init__(f"the step changes {what}. {_FIX}")
        self.has_happened = has_happened


class Effects:
    def __init__(self, fakes: Fakes, log: list[Deferred], read: Callable[[sources.Read], None]) -> None:
        self._fakes, self._walk, self._log, self._read = fakes, fakes.signature, log, read
        self._device, self._ambient = devices.current_device(), ambient.ambient_state()
        self.was_read: str | None = None  # the path of a container that was taken to be only written
        fakes.write_only = self._write_only

    def _write_only(self, container: Any, path: str) -> WriteOnly:
        def on_read() -> None:
            self.was_read = self.was_read or path

        def on_write(*call: Any) -> None:
            self._log.append(invocation(sources.Object(path), *call))

        def length() -> Any:
            self._read(sources.Length(path))
            return self._fakes.of(len(container), f"len({path})")

        is_lasting_list = type(container) is list and path not in self._walk.arguments.containers
        return WriteOnly(type(container), on_write, on_read, length if is_lasting_list else None)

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
        """The paths of the containers that the step changes, and may never read."""
        places = self._places()
        changed = (places.get(key) for key, each in self._fakes.snapshots.by_holder.items() if each.changes())
        paths = (place[0] for place in changed if place and not place[1])
        return {path for path in paths if path in self._walk.postponed_paths or path in self._fakes.arguments}

    def so_far(self) -> Any:
        """Equal at two moments unless the step has had an effect in between."""
        snapshots = self._fakes.snapshots.by_holder.values()
        return len(self._log), [(key, id(value)) for each in snapshots for key, value in each.changes()]

    def describe(self, describer: ResultDescriber, stepped: list[torch.optim.Optimizer]) -> list[results.Effect]:
        """The changes since the last call of this."""
        self._refuse_what_cannot_be_replayed()
        effects = list(self._tensor_effects(describer))
        effects += [results.MarkStepped(self._path(optimizer)) for optimizer in dict.fromkeys(stepped)]
        effects += [each(describer) for each in self._log]
        effects += self._container_effects(describer)
        self._log.clear()
        stepped.clear()
        return effects

    def _refuse_what_cannot_be_replayed(self) -> None:
        if path := next(iter(self._fakes.snapshots.changed_arrays()), None):
            raise StateChange(f"the array `{path}`", lambda again: path in again._fakes.snapshots.changed_arrays())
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
        if recorder.value(torch_tensors.local_of(fake.tensor)) is not recorder.inputs[path]:
            return f"the shape or storage of `{path}` (as `.data = ...` does; `copy_` is fine)"
        if fake.tensor.requires_grad != self._walk.infos[path].requires_grad and fake.tensor.is_leaf:
            return f"`{path}.requires_grad`"
        return f"an attribute or hook of the tensor `{path}`" if fake.has_new_extras() else None

    def _tensor_effects(self, describer: ResultDescriber) -> Iterator[results.Effect]:
        for path, fake in self._fakes.tensors.items():
            tensor: Any = fake.tensor
            if self._walk.has_gradients and tensor.is_leaf and tensor.grad is not fake.gradient:
                fake.gradient = tensor.grad
                yield results.SetGradient(path, describer.describe(tensor.grad, f"{path}.grad"))
            if fake.spec is not None and torch_tensors.spec_of(tensor).placements != fake.spec.placements:
                fake.spec = torch_tensors.spec_of(tensor)
                yield results.SetLayout(path, describer.layout(tensor, path))

    # Containers.

    def _container_effects(self, describer: ResultDescriber) -> Iterator[results.Effect]:
        places, handled = self._places(), set()
        for path, owner in list(self._walk.objects.items()):
            if isinstance(owner, torch.optim.Optimizer) and "param_groups" in vars(owner):
                handled |= {id(owner.state), *map(id, owner.state.values())}
                yield from self._state_effects(path, owner, describer)
        for number, (key, snapshot) in enumerate(list(self._fakes.snapshots.by_holder.items())):
            place = places.get(key)
            owner = place and self._walk.objects[place[0]]
            changes = (
                []
                if key in handled
                else [pair for pair in snapshot.changes() if not _is_harmless(snapshot, *pair, owner)]
            )
            is_reordered = key not in handled and isinstance(snapshot.holder, dict) and snapshot.is_reordered()
            if not changes and not is_reordered:
                continue
            if place is None or self._is_aliased_argument(owner, place[0]):
                raise StateChange(f"`{snapshot.path}`", lambda again, number=number: again._has_changes(number))  # type: ignore[misc]
            yield self._change(snapshot, changes, is_reordered, *place, describer)
            snapshot.accept()

    def _has_changes(self, number: int) -> bool:
        return any(each.changes() for each in list(self._fakes.snapshots.by_holder.values())[number : number + 1])

    def _is_aliased_argument(self, container: Any, path: str) -> bool:
        """The trace has one copy for each way that leads to it."""
        same = [each for each, value in self._walk.arguments.containers.items() if value is container]
        return bool(same) and len(same) + (self._walk.path_of(container) is not None) > 1

    def _change(
        self,
        snapshot: Snapshot,
        changes: Items,
        is_reordered: bool,
        path: str,
        table: results.Table,
        describer: ResultDescriber,
    ) -> results.Effect:
        def pairs(items: Items) -> tuple[tuple[results.Result, results.Result], ...]:
            return tuple(
                (
                    describer.describe(key, path),
                    describer.describe(value, f"`{path}[{key!r:.40}]`" if not table else f"`{path}.{key}`"),
                )
                for key, value in items
            )

        holder = snapshot.holder
        if isinstance(holder, dict | Fields) and not is_reordered:
            removed = tuple(describer.describe(key, path) for key, value in changes if value is ABSENT)
            return results.Update(path, table, removed, pairs([pair for pair in changes if pair[1] is not ABSENT]))
        if table == modules.UNSAVED_BUFFERS:  # which no guard covers, so the rest of it may differ
            added = [each for each in holder if each not in snapshot.given.values()]
            return results.Update(path, table, (), pairs([(each, None) for each in added]))
        return results.Refill(path, table, pairs(items_of(holder)))

    def _places(self) -> dict[int, tuple[str, results.Table]]:
        """How any rank finds each container that the trace was given."""
        fakes, places = self._fakes, dict[int, tuple[str, Any]]()
        paths = {id(value): path for path, value in self._walk.objects.items()}
        for path, real in self._walk.objects.items():
            if isinstance(real, torch.Tensor) or path in self._walk.unread:
                continue
            given = fakes.arguments.get(path) if path in fakes.arguments else fakes.of(real)
            places[id(given)] = path, ""
            if not isinstance(real, type) and isinstance(table := getattr(given, "__dict__", None), dict):
                places.setdefault(id(table), (path, "__dict__"))
            if isinstance(real, torch.nn.Module):
                names = vars(given).keys() & {*modules.REGISTRIES, modules.UNSAVED_BUFFERS}
                places.update({id(vars(given)[name]): (path, name) for name in names})
        for key, snapshot in fakes.snapshots.by_holder.items():
            if isinstance(snapshot.holder, Fields) and id(snapshot.holder.owner) in paths:
                places[key] = paths[id(snapshot.holder.owner)], "fields"
        return places

    def _state_effects(self, path: str, optimizer: Any, describer: ResultDescriber) -> Iterator[results.Effect]:
        for parameter, table in list(optimizer.state.items()):
            snapshot = self._fakes.snapshots.by_holder.get(id(table))
            for key, value in snapshot.changes() if snapshot else table.items():
                where = f"`{path}.state[{key!r}]`"
                if value is ABSENT:
                    raise StateChange(f"{where} by deleting it")
                yield results.SetOptimizerState(
                    path, describer.describe(parameter, where), key, describer.describe(value, where)
                )
            self._fakes.snapshots.take(table, path, is_copy=True).accept()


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
