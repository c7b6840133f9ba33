"""Learning-rate schedulers. Their arithmetic is plain Python, so each rank steps its own once the program has run.

If the step goes on to use the new rates, the program works them out there, by a trial that it undoes.
"""

from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from onerank._torch.overrides import Overrides
from onerank._torch.tensors import local_of
from onerank.capture.fakes import Fakes
from onerank.capture.output import Deferred
from onerank.capture.text import snapshot
from onerank.graph.ir import Helper, Op, map_leaves
from onerank.program import results
from onerank.signature.holders import attributes_of


class Schedulers:
    def __init__(self, fakes: Fakes, log: list[Deferred], overrides: Overrides) -> None:
        self._fakes, self._recorder, self._log, self._overrides = fakes, fakes.recorder, log, overrides
        self._kinds: set[type] = set()
        self._steps: list[tuple[Any, ...]] = []
        self._rates: dict[int, list[Any]] = {}  # of each scheduler that has stepped

    def note(self, value: Any, path: str) -> None:
        if isinstance(value, LRScheduler) and type(value) not in self._kinds:
            self._kinds.add(type(value))
            self._overrides.method(type(value), "step", self._step)
            stock: Any = self._overrides.method(
                type(value), "get_last_lr", lambda each: list(self._rates.get(id(each)) or stock(each))
            )
            self._fakes.snapshots.accept_overrides(type(value))

    def check_read(self, owner: Any, name: str) -> None:
        if id(owner) in self._rates and name not in ("step", "get_last_lr", "__class__"):
            raise self._recorder.refuse(
                f"the scheduler's `{name}` is read after it has stepped. Read it before, or outside the step."
            )

    def _step(self, scheduler: LRScheduler, *args: Any, **kwargs: Any) -> None:
        recorder, path = self._recorder, self._fakes.path_of(scheduler)
        groups = [self._fakes.snapshots.take(each, "") for each in attributes_of(scheduler)["optimizer"].param_groups]
        if path is None or any(each.changes() for each in groups):
            raise recorder.refuse(
                "the step sets a learning rate, or makes a scheduler, and then steps that. Do one outside."
            )
        arguments = map_leaves(snapshot, (args, kwargs))
        self._log.append(
            lambda describer: results.StepScheduler(path, describer.describe(arguments, "A scheduler's argument"))
        )
        self._steps.append(
            (recorder.symbols.object("scheduler", path), *recorder.operands(map_leaves(_local, arguments)))
        )
        places = [(at, name) for at, group in enumerate(groups) for name in _cycled(group.holder)]
        new = [recorder.symbols.env.new_from_data(float) for _ in places]
        recorder.record(Op(Helper("rates_after", is_pure=True), (list(self._steps), places)), new)
        for (at, name), rate in zip(places, new):
            old = groups[at].holder[name]
            if isinstance(old, torch.Tensor):
                old.fill_(rate)
            else:
                groups[at].put(name, (rate, *old[1:]) if name == "betas" else rate)
        self._rates[id(scheduler)] = [group.holder["lr"] for group in groups]


def _cycled(group: dict[str, Any]) -> list[str]:
    """The settings that a scheduler changes."""
    return ["lr", *(name for name in ("momentum", "betas") if name in group and "max_momentum" in group)]


def _local(value: Any) -> Any:
    return local_of(value) if isinstance(value, torch.Tensor) else value
