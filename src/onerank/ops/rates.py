"""The learning rates that a step uses after its scheduler has stepped. The real step comes when the program ends."""

import contextlib
import copy
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from onerank.ops.definition import define
from onerank.program.program import LAST_RATE, SECOND_BETA
from onerank.signature import holders
from onerank.signature.reach import schedulers_within


def rates_after(
    steps: list[tuple[Any, Any, Any]],
    places: list[tuple[int, str]],
    changes: Sequence[tuple[Any, ...]] = (),
    awaited: Sequence[torch.Tensor] = (),
) -> list[float]:
    """Step the schedulers, read the rates, and undo it all.

    Each step is a scheduler and its arguments. Each place is the number of a group and the name of a setting. Each
    change is the number of the step that it precedes, and the arguments of `_change`. The `awaited` tensors only
    put the call after the program's writes to them.
    """
    groups = {id(group): group for scheduler, _, _ in steps for group in scheduler.optimizer.param_groups}
    own = {id(each): vars(each) for scheduler, _, _ in steps for each in schedulers_within(scheduler)}
    with contextlib.ExitStack() as undo, warnings.catch_warnings(action="ignore"):  # the real step will warn
        for table in (*groups.values(), *own.values()):
            undo.callback(holders.refill, table, holders.items_of(table))
            table.update({name: copy.deepcopy(each) for name, each in table.items() if _holds_rates(name, each)})
        for number, (scheduler, args, kwargs) in enumerate(steps):
            for before, *change in changes:
                if before == number:
                    _change(undo, *change)
            scheduler.step(*args, **kwargs)
        return [float(_setting(steps[-1][0], at, name)) for at, name in places]


def _change(undo: contextlib.ExitStack, owner: Any, table: str, method: str, args: Any, kwargs: Any) -> None:
    """`method` is the container's own, or `put`, `remove` or `refill`."""
    holder = holders.holder_of(owner, table)
    if method in ("put", "remove"):
        key = args[0]
        undo.callback(holders.put, holder, key, holders.Slot(holder, key, "").get())
        value = holders.ABSENT if method == "remove" else args[1]
        holders.put(holder, key, value.clone() if isinstance(value, torch.Tensor) else value)
    else:
        undo.callback(holders.refill, holder, holders.items_of(holder))
        holders.refill(holder, *args) if method == "refill" else getattr(holder, method)(*args, **kwargs)


def _setting(scheduler: Any, at: int, name: str) -> Any:
    group = scheduler.optimizer.param_groups[at]
    if name == LAST_RATE:
        return getattr(scheduler, name)[at] if hasattr(scheduler, name) else group["lr"]
    if name == SECOND_BETA:
        return group["betas"][1]
    return group[name][0] if name == "betas" else group[name]


def _holds_rates(name: str, value: Any) -> bool:
    """Whether a scheduler may write to it in place."""
    items = value if isinstance(value, list) else [value]
    return name != "params" and all(isinstance(each, int | float | torch.Tensor) for each in items)


RATES_AFTER = define("rates_after", rates_after, is_pure=True)
