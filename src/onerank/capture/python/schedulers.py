"""Learning-rate schedulers. Their arithmetic is plain Python, so each rank steps its own once the program has run.

If the step goes on to use the new rates, the program works them out there, by a trial that it undoes. The trial first
makes the step's changes to whatever the scheduler may read. One whose code has other effects is traced like any code.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import LRScheduler

from onerank._torch import symbols as symbolic
from onerank._torch.overrides import Overrides
from onerank._torch.tensors import local_of
from onerank.capture.python.describer import ResultDescriber
from onerank.capture.python.effect_log import Change, EffectLog, Invocation
from onerank.capture.python.fakes import Fakes
from onerank.capture.python.observers import Observation, current_in
from onerank.capture.python.snapshots import Snapshot
from onerank.capture.python.text import has_tokens, snapshot
from onerank.graph.ir import Op, map_leaves
from onerank.ops.rates import RATES_AFTER
from onerank.program import results, sources
from onerank.program.program import LAST_RATE, SECOND_BETA
from onerank.signature.holders import ABSENT, attributes_of
from onerank.signature.reach import Reach, only_sets_rates, scheduler_reach, schedulers_within


class Schedulers:
    def __init__(self, fakes: Fakes, log: EffectLog, overrides: Overrides) -> None:
        self._fakes, self._recorder, self._log, self._overrides = fakes, fakes.recorder, log, overrides
        self._kinds: set[type] = set()
        self._steps: list[tuple[Any, ...]] = []
        self._positions: list[int] = []  # of each step in the log
        self._reaches: list[Reach] = []
        self._stepped: set[int] = set()
        self._rates: dict[int, list[Any]] = {}  # what `get_last_lr` gives
        self._first_rates: list[tuple[Any, ...]] = []  # changes that give the trial the rates that are tensors

    def note(self, value: Any, path: str) -> None:
        if not isinstance(value, LRScheduler) or type(value) in self._kinds:
            return
        if not self._kinds:
            last_rates: Any = self._overrides.method(
                LRScheduler,
                "get_last_lr",
                lambda each: list(self._rates[id(each)]) if id(each) in self._rates else last_rates(each),
            )

        def step(scheduler: LRScheduler, *args: Any, **kwargs: Any) -> Any:
            reach = scheduler_reach(scheduler, current_in(self._fakes))
            if only_sets_rates(reach, scheduler):
                return self._step(scheduler, reach, (args, kwargs))
            return stock(scheduler, *args, **kwargs)

        self._kinds.add(type(value))
        stock = self._overrides.method(type(value), "step", step)
        self._fakes.snapshots.accept_overrides(type(value))

    def check_read(self, owner: Any, name: str) -> None:
        if id(owner) in self._stepped and name not in ("step", "get_last_lr", "optimizer", "__class__"):
            raise self._recorder.refuse(
                f"the scheduler's `{name}` is read after it has stepped. Read it before, or outside the step."
            )

    def _step(self, scheduler: LRScheduler, reach: Reach, arguments: Any) -> None:
        recorder, path = self._recorder, self._fakes.path_of(scheduler)
        if path is None:
            raise recorder.refuse("the step makes a scheduler, and then steps it. Make it outside the step.")
        groups = [self._fakes.snapshots.take(each, "") for each in attributes_of(scheduler)["optimizer"].param_groups]
        places = [(at, name) for at, group in enumerate(groups) for name in _settings(group.holder, reach)]
        tensors = [old for at, name in places if isinstance(old := groups[at].holder.get(name), torch.Tensor)]
        observation = Observation(self._log, reach, "the scheduler", tensors)
        self._keep_tensor_rates(groups, places)
        arguments = map_leaves(snapshot, arguments)

        def describe(describer: ResultDescriber) -> results.Effect:
            observation.check()
            return results.StepScheduler(path, describer.describe(arguments, "A scheduler's argument"))

        self._positions.append(len(self._log))
        self._log.append(describe)
        self._reaches.append(reach)
        self._steps.append((self._object(path), *recorder.operands(map_leaves(_local, arguments))))
        has_own_step = any(body.co_name == "step" for body in reach.code)
        last = [(at, LAST_RATE) for at in range(len(groups)) if has_own_step]
        rates = self._trial([*places, *last], observation.tensors())
        for (at, name), rate in zip(places, rates):
            old = groups[at].holder.get(name)
            if name == SECOND_BETA:
                groups[at].put("betas", (groups[at].holder["betas"][0], rate))
            elif isinstance(old, torch.Tensor):
                old.fill_(rate)
            else:
                groups[at].put(name, (rate, *old[1:]) if name == "betas" else rate)
        for each in schedulers_within(scheduler):
            self._stepped.add(id(each))
            self._rates.pop(id(each), None)
        self._rates[id(scheduler)] = rates[len(places) :] or [snapshot(group.holder["lr"]) for group in groups]

    def _keep_tensor_rates(self, groups: list[Snapshot], places: list[tuple[int, str]]) -> None:
        """The program writes each new rate to such a tensor, but the real step must start from the old one."""
        for at, name in places:
            if isinstance(rate := groups[at].holder.get(name), torch.Tensor):
                before, group = snapshot(rate), self._object(self._fakes.path_of(groups[at].holder))
                self._log.append(Invocation(rate, "copy_", (before,), {}))
                self._first_rates.append((len(self._steps), group, "", "put", (name, self._operand(before)), {}))

    def _trial(self, places: list[tuple[int, str]], tensors: list[torch.Tensor]) -> list[Any]:
        """The op takes the `tensors` that the scheduler may read, so that it comes after the writes to them."""
        recorder, changes = self._recorder, []
        for position, entry in enumerate(self._log):
            before = sum(each < position for each in self._positions)
            changes += [(before, *change) for change in self._observed(entry)]
        rates = [recorder.symbols.env.new_from_data(float) for _ in places]
        operands = list(self._steps), places, [*changes, *self._first_rates], recorder.operands(tensors)
        recorder.record(Op(RATES_AFTER, operands), rates)
        return rates

    def _observed(self, entry: Any) -> Iterator[tuple[Any, ...]]:
        """What the trial must do for an entry of the log."""
        fakes = self._fakes

        def is_observed(holder: Any, key: Any = None) -> bool:
            is_group = type(holder) is dict and "params" in holder and key != "params"
            return is_group or any(reach.includes(holder, key) for reach in self._reaches)

        if isinstance(entry, Invocation) and isinstance(entry.owner, sources.Object):
            if is_observed(current_in(fakes)(fakes.signature.objects[entry.owner.path])):
                yield self._object(entry.owner.path), "", entry.method, *self._operand((entry.args, entry.kwargs))
        elif isinstance(entry, Change) and entry.is_whole:
            if is_observed(entry.holder):
                yield self._object(entry.path), entry.table, "refill", self._operand((entry.items,)), {}
        elif isinstance(entry, Change):
            for key, value in entry.items:
                if is_observed(entry.holder, key):
                    method, args = ("remove", (key,)) if value is ABSENT else ("put", (key, value))
                    yield self._object(entry.path), entry.table, method, self._operand(args), {}

    def _object(self, path: str | None) -> Any:
        if path is None or path in self._fakes.signature.arguments.containers:
            raise self._recorder.refuse("a scheduler reads a container that may be new on each call. Step it outside.")
        return self._recorder.symbols.object("object", path)

    def _operand(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple, dict) and not self._fakes.is_lasting(value):
            return kind(map(self._operand, value.items() if kind is dict else value))
        is_tensor = issubclass(kind, torch.Tensor) and not issubclass(kind, DTensor)
        if is_tensor or kind in (bool, int, float, type(None), *symbolic.SYMBOLIC):
            return self._recorder.operands(value)
        if kind is str and not has_tokens(value):
            return value
        if (path := self._fakes.path_of(value)) is None:
            raise self._recorder.refuse(
                f"the scheduler may read a {kind.__name__} that the step has just stored. Step it outside the step."
            )
        return self._object(path)


def _settings(group: dict[str, Any], reach: Reach) -> list[str]:
    """Those that a scheduler may change."""
    is_set = bool(reach.code)  # by the user's own code
    cycled = ("momentum", "betas") if "max_momentum" in group else ()
    named = [name for name in group if is_set and name in reach.names and _is_setting(name, group[name])]
    named += [SECOND_BETA] * ("betas" in named)
    return list(dict.fromkeys(["lr", *(name for name in cycled if name in group), *named]))


def _is_setting(name: str, value: Any) -> bool:
    return name == "betas" or (type(value) in (int, float, torch.SymFloat) and name != "initial_lr")


def _local(value: Any) -> Any:
    return local_of(value) if isinstance(value, torch.Tensor) else value
