"""The learning rates that a step uses after its scheduler has stepped. The real step comes when the program ends."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler


def rates_after(steps: list[tuple[Any, Any, Any]], places: list[tuple[int, str]]) -> list[float]:
    """Each step is a scheduler and its arguments. Each place is the number of a group and the name of a setting."""
    groups = steps[-1][0].optimizer.param_groups
    tables = [*groups, *(vars(each) for scheduler, _, _ in steps for each in _within(scheduler))]
    before = [(table, dict(table)) for table in tables]
    try:
        for table in tables:
            table.update(
                {
                    name: copy.deepcopy(value)
                    for name, value in table.items()
                    if name != "params" and _holds_rates(value)
                }
            )
        with warnings.catch_warnings(action="ignore"):  # the real step will warn
            for scheduler, args, kwargs in steps:
                scheduler.step(*args, **kwargs)
        return [float(groups[at][name][0] if name == "betas" else groups[at][name]) for at, name in places]
    finally:
        for table, items in before:
            table.clear()
            table.update(items)


def _holds_rates(value: Any) -> bool:
    """Whether a scheduler may write to it in place."""
    items = value if isinstance(value, list) else [value]
    return all(isinstance(each, int | float | torch.Tensor) for each in items)


def _within(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for value in vars(scheduler).values():
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, LRScheduler):
                yield from _within(each)
