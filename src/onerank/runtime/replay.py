"""Replays what a step did besides computing: changes to Python state, and its output."""

import logging
import sys
import warnings
from collections.abc import Sequence
from typing import Any, assert_never

import torch

from onerank._torch import modules
from onerank._torch import tensors as torch_tensors
from onerank.program import results
from onerank.runtime.builder import ResultBuilder, shown_as
from onerank.signature import holders


def replay(effect: results.Effect, builder: ResultBuilder) -> None:
    build, objects = builder.build, builder.objects
    match effect:
        case results.SetGradient(path, value):
            objects[path].grad = build(value)
        case results.SetLayout(path, layout):
            torch_tensors.set_spec(objects[path], builder.spec(layout, objects[path].dtype))
        case results.SetOptimizerState(path, parameter, name, value):
            objects[path].state[build(parameter)][name] = build(value)
        case results.MarkStepped(path):
            if modules.is_scheduler_wrapper(objects[path].step):
                setattr(objects[path], modules.STEP_WAS_CALLED, True)
        case results.StepScheduler(path, arguments):
            args, kwargs = build(arguments)
            objects[path].step(*args, **kwargs)
        case results.Update(path, table, removed, items):
            _update(
                holders.holder_of(objects[path], table),
                [*((build(key), holders.ABSENT) for key in removed), *_pairs(items, builder)],
            )
        case results.Refill(path, table, items):
            holders.refill(holders.holder_of(objects[path], table), _pairs(items, builder))
        case results.Invoke(owner, method, arguments):
            args, kwargs = build(arguments)
            getattr(build(owner), method)(*args, **kwargs)
        case results.Log(logger, level, arguments, caller):
            _log(build(logger), level, caller, *build(arguments))
        case results.Warn(message, category, caller):
            namespace = _namespace(caller)
            registry = namespace.setdefault("__warningregistry__", {})
            warnings.warn_explicit(build(message), build(category), _file(caller), caller.line, caller.module, registry)
        case results.SetItem(path, key, value):
            objects[path][key] = build(value)
        case results.SetAttribute(path, name, value):
            buffers = vars(objects[path]).get(modules.BUFFERS, ())
            (buffers if name in buffers else vars(objects[path]))[name] = build(value)
        case _:
            assert_never(effect)


def _pairs(items: tuple[tuple[results.Result, results.Result], ...], builder: ResultBuilder) -> holders.Items:
    return [(builder.build(key), builder.build(value)) for key, value in items]


def _update(holder: Any, items: holders.Items) -> None:
    for key, value in items:
        holder.add(key) if isinstance(holder, set) else holders.put(holder, key, value)


def _namespace(caller: results.Caller) -> dict[str, Any]:
    return getattr(sys.modules.get(caller.module), "__dict__", {})


def _file(caller: results.Caller) -> str:
    return _namespace(caller).get("__file__") or caller.module


def _log(
    logger: logging.Logger,
    level: int,
    caller: results.Caller,
    message: Any,
    args: tuple[Any, ...],
    extra: Any,
    histories: Sequence[tuple[torch.Tensor, str]] = (),
) -> None:
    if not logger.isEnabledFor(level):
        return
    if histories:
        shown = {id(tensor): _with_grad_fn(tensor, name) for tensor, name in histories}
        message, args, extra = _replaced((message, args, extra), shown)
    logger.handle(
        logger.makeRecord(logger.name, level, _file(caller), caller.line, message, args, None, caller.function, extra)
    )


def _with_grad_fn(tensor: torch.Tensor, name: str) -> torch.Tensor:
    with torch.enable_grad():
        return shown_as(name).apply(tensor, [tensor.detach()], "")


def _replaced(value: Any, replacements: dict[int, Any]) -> Any:
    if type(value) in (list, tuple, dict):
        return type(value)(_replaced(each, replacements) for each in (value.items() if type(value) is dict else value))
    return replacements.get(id(value), value)
