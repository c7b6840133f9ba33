"""What a step changed outside its tensors' data. Each change is either replayed on every rank or refused."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from onerank._torch import ambient, devices, modules
from onerank._torch import tensors as torch_tensors
from onerank._torch.overrides import Overrides
from onerank.capture.fakes import Fakes, Forbidden
from onerank.capture.reads import Reads
from onerank.capture.results import ResultDescriber
from onerank.capture.snapshots import Snapshot
from onerank.errors import Refusal
from onerank.graph.ir import leaves
from onerank.program import results
from onerank.signature.holders import ABSENT, Fields, attributes_of

_FIX = "Only one rank runs a step's body, and only once. Make the change outside the step, or keep it in a tensor."


class StateChange(Refusal):
    """A change that cannot be replayed. `mark` lets a second trace find the line that makes it."""

    def __init__(self, what: str, mark: tuple[Any, ...] = ()) -> None:
        super().__init__(f"the step changes {what}. {_FIX}")
        self.mark = mark


class Effects:
    def __init__(self, fakes: Fakes, reads: Reads, overrides: Overrides) -> None:
        self._fakes, self._overrides = fakes, overrides
        self._scheduled: list[tuple[LRScheduler, tuple[Any, ...], dict[str, Any]]] = []
        self._deferred_kinds: set[type] = set()
        self._generators = _generator_states()
        overrides.callback(random.setstate, random.getstate())
        overrides.callback(np.random.set_state, np.random.get_state())
        self._device = devices.current_device()
        self._ambient = ambient.ambient_state()
        reads.on_noted, reads.before_attribute = self._defer_scheduler, self._check_scheduler_read

    def has_happened(self, mark: tuple[Any, ...]) -> bool:
        match mark:
            case ("generator",):
                return _generator_states() != self._generators
            case ("ambient", name):
                return ambient.ambient_state()[name] != self._ambient[name]
            case ("buffer", path):
                return path in self._fakes.snapshots.changed_arrays()
            case ("tensor", path):
                return path in self._fakes.tensors and self._tensor_problem(path) is not None
            case ("entry", number, key):
                watched = list(self._fakes.snapshots.by_holder.values())[number : number + 1]
                return any(key in (None, changed) for each in watched for changed, _ in each.changes())
        return False

    def describe(self, describer: ResultDescriber, stepped: list[torch.optim.Optimizer]) -> list[results.Effect]:
        if _generator_states() != self._generators:
            raise StateChange("the state of `random` or `numpy.random`, so every call would draw alike", ("generator",))
        for path in self._fakes.snapshots.changed_arrays():
            raise StateChange(f"the array `{path}`", ("buffer", path))
        for name, value in ambient.ambient_state().items():
            if value != self._ambient[name] and name != "loss_parallel":
                raise StateChange(f"the {name} and leaves it changed", ("ambient", name))
        if self._device and devices.current_device() != self._device:
            torch.cuda.set_device(self._device)
            raise StateChange("the current device and leaves it changed")
        effects = [*self._tensor_effects(describer), *self._container_effects(describer)]
        effects += [results.MarkStepped(self._path(optimizer)) for optimizer in dict.fromkeys(stepped)]
        for scheduler, args, kwargs in self._scheduled:
            effects.append(
                results.StepScheduler(
                    self._path(scheduler), describer.describe((args, kwargs), "a scheduler's argument")
                )
            )
        return effects

    def _path(self, owner: Any) -> str:
        if (path := self._fakes.path_of(owner)) is None:
            raise Refusal(f"The step makes its own {type(owner).__name__}. Make it once, outside the step.")
        return path

    # A scheduler's arithmetic is plain Python, so each rank does it for itself once the program has run.

    def _defer_scheduler(self, value: Any, path: str) -> None:
        if isinstance(value, LRScheduler) and type(value) not in self._deferred_kinds:
            self._deferred_kinds.add(type(value))
            self._overrides.method(type(value), "step", self._schedule)

    def _schedule(self, scheduler: LRScheduler, *args: Any, **kwargs: Any) -> None:
        for group in attributes_of(scheduler)["optimizer"].param_groups:
            self._fakes.snapshots.take(group, "").put("lr", Forbidden(self._rate_is_unknown))
        self._scheduled.append((scheduler, args, kwargs))

    def _check_scheduler_read(self, owner: Any, name: str) -> None:
        if name not in ("step", "__class__") and any(owner is each for each, _, _ in self._scheduled):
            raise self._rate_is_unknown()

    def _rate_is_unknown(self) -> Refusal:
        return self._fakes.recorder.refuse(
            "the learning rate is used after `scheduler.step()`, which takes effect only when the compiled step ends. "
            "Call the scheduler last, or outside the step."
        )

    # Tensors.

    def _tensor_problem(self, path: str) -> str | None:
        fake, recorder = self._fakes.tensors[path], self._fakes.recorder
        if recorder.value(torch_tensors.local_of(fake.tensor)) is not recorder.inputs[path]:
            return f"the shape or storage of `{path}` (as `.data = ...` does; `copy_` is fine)"
        if fake.tensor.requires_grad != self._fakes.signature.infos[path].requires_grad and fake.tensor.is_leaf:
            return f"`{path}.requires_grad`"
        if fake.has_new_extras():
            return f"an attribute or hook of the tensor `{path}`"
        return None

    def _tensor_effects(self, describer: ResultDescriber) -> Iterator[results.Effect]:
        for path, fake in self._fakes.tensors.items():
            tensor = fake.tensor
            if problem := self._tensor_problem(path):
                raise StateChange(problem, ("tensor", path))
            if tensor.is_leaf and tensor.grad is not fake.gradient:
                yield results.SetGradient(path, describer.describe(tensor.grad, f"{path}.grad"))
            if fake.spec is not None and torch_tensors.spec_of(tensor).placements != fake.spec.placements:
                yield results.SetLayout(path, describer.layout(tensor, path))  # type: ignore[arg-type]

    # Containers.

    def _container_effects(self, describer: ResultDescriber) -> Iterator[results.Effect]:
        handled: set[int] = set()
        for home, owner in list(self._fakes.signature.objects.items()):
            if isinstance(owner, torch.optim.Optimizer) and "param_groups" in vars(owner):
                yield from self._state_effects(home, owner, describer, handled)
                yield from self._rate_effects(owner, describer)
        owners = self._attribute_owners()
        for number, watched in enumerate(list(self._fakes.snapshots.by_holder.values())):
            for key, value in () if id(watched.holder) in handled else watched.changes():
                path = owners.get(id(watched.holder))
                if _is_harmless(watched, key, value, self._fakes.signature.objects.get(path or "")):
                    continue
                if path is None or not _swaps_tensors(watched, key, value, self._fakes.signature.objects[path]):
                    entry = key if isinstance(key, str) else None
                    raise StateChange(f"`{_name(watched, key, path)}`", ("entry", number, entry))
                yield results.SetAttribute(path, key, describer.describe(value, f"{path}.{key}"))

    def _attribute_owners(self) -> dict[int, str]:
        owners = {}
        for path, owner in self._fakes.signature.objects.items():
            if type(owner).__dictoffset__ and not isinstance(owner, type | torch.Tensor) and not _is_namespace(owner):
                owners[id(attributes_of(self._fakes.of(owner)))] = path
            if isinstance(owner, torch.nn.Module):
                owners[id(vars(owner)[modules.BUFFERS])] = path
        return owners

    def _rate_effects(self, optimizer: torch.optim.Optimizer, describer: ResultDescriber) -> Iterator[results.Effect]:
        """A step may set its own learning rates."""
        for group in optimizer.param_groups:
            if (watched := self._fakes.snapshots.by_holder.get(id(group))) and group.get("lr") is not watched.given.get(
                "lr"
            ):
                watched.given["lr"] = group["lr"]
                yield results.SetItem(self._path(group), "lr", describer.describe(group["lr"], "A learning rate"))

    def _state_effects(
        self, path: str, optimizer: Any, describer: ResultDescriber, handled: set[int]
    ) -> Iterator[results.Effect]:
        handled.add(id(optimizer.state))
        for parameter, table in list(optimizer.state.items()):
            handled.add(id(table))
            watched = self._fakes.snapshots.by_holder.get(id(table))
            for key, value in watched.changes() if watched else table.items():
                if not isinstance(value, torch.Tensor | None) or not isinstance(parameter, torch.Tensor):
                    raise Refusal(
                        f"{type(optimizer).__name__} keeps `state[{key!r}]` as a {type(value).__name__}, which a "
                        "compiled step cannot update. Keep it in a tensor, or step this optimizer outside."
                    )
                where = f"{path}.state[{key!r}]"
                yield results.SetOptimizerState(
                    path, describer.describe(parameter, where), key, describer.describe(value, where)
                )


def _generator_states() -> tuple[Any, ...]:
    legacy: Any = np.random.get_state()
    return random.getstate(), legacy[1].tobytes(), legacy[2:]


def _is_namespace(owner: Any) -> bool:
    return type(owner).__name__ in ("module", "function")


def _is_harmless(watched: Snapshot, key: Any, value: Any, owner: Any) -> bool:
    """Bookkeeping that no later call depends on."""
    if key == "__warningregistry__" or type(value).__name__ == "module":
        return True
    # transformers adds these hooks on first use. They only collect outputs, and its next eager call adds them again.
    if key == "_output_capturing_hooks_installed" or getattr(value, "__name__", "") == "output_capturing_hook":
        return True
    if isinstance(owner, torch.optim.Optimizer | torch.nn.Module):
        return isinstance(key, str) and modules.is_bookkeeping(key)
    before = watched.given.get(key, ABSENT)
    if type(value) is type(before) and type(value) in (int, float, str) and value == before:
        return True
    return hasattr(type(owner), "__exit__") and type(owner).__module__.startswith("torch.")


def _swaps_tensors(watched: Snapshot, key: Any, value: Any, owner: Any) -> bool:
    """Whether an attribute is given tensors, or has its tensors taken away."""
    if isinstance(owner, torch.nn.Module) and watched.holder is not vars(owner) and key not in watched.given:
        return False  # a new buffer
    new, old = list(leaves(value)), list(leaves(watched.given.get(key)))
    return all(isinstance(each, torch.Tensor | None) for each in new) and any(map(torch.is_tensor, new + old))


def _name(watched: Snapshot, key: Any, owner_path: str | None) -> str:
    if (isinstance(watched.holder, Fields) and key == "cell_contents") or not isinstance(key, str):
        return watched.path
    is_attribute = owner_path or isinstance(watched.holder, Fields) or "__name__" in watched.holder
    return f"{watched.path}.{key}" if is_attribute else f"{watched.path}[{key!r}]"
