"""Replays what a step did besides computing: changes to Python state, and its output."""

import functools
import logging
import operator
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, assert_never

import torch

from onerank._torch import modules
from onerank._torch import tensors as torch_tensors
from onerank.program import results
from onerank.runtime.builder import Build, Builder, with_grad_fn
from onerank.signature import holders


def replay_of(effect: results.Effect, builder: Builder) -> Build:
    def on_object(path: str, change: Callable[..., Any], *operands: Build) -> Build:
        return lambda outputs: change(outputs.objects[path], *[build(outputs) for build in operands])

    def pairs(items: tuple[tuple[results.Result, results.Result], ...]) -> Build:
        builds = [(builder.of(key), builder.of(value)) for key, value in items]
        return lambda outputs: [(key(outputs), value(outputs)) for key, value in builds]

    match effect:
        case results.SetGradient(path, value):
            gradient = builder.of(value)
            return lambda outputs: setattr(outputs.objects[path], "grad", gradient(outputs))
        case results.SetLayout(path, layout):
            spec = builder.spec(layout)
            return on_object(path, torch_tensors.set_spec, lambda outputs: spec(outputs, outputs.objects[path].dtype))
        case results.SetOptimizerState(path, parameter, name, value):
            return on_object(path, functools.partial(_set_state, name), builder.of(parameter), builder.of(value))
        case results.MarkStepped(path):
            return on_object(path, _mark_stepped)
        case results.StepScheduler(path, arguments):
            return on_object(path, functools.partial(_invoke, "step"), builder.of(arguments))
        case results.Update(path, table, removed, items):
            return on_object(path, functools.partial(_update, table), builder.of(results.ListOf(removed)), pairs(items))
        case results.Refill(path, table, items):
            return on_object(
                path, lambda owner, new: holders.refill(holders.holder_of(owner, table), new), pairs(items)
            )
        case results.Invoke(owner, method, arguments):
            given, found = builder.of(arguments), builder.of(owner)
            return lambda outputs: _invoke(method, found(outputs), given(outputs))
        case results.Log(logger, level, arguments, caller):
            given, found = builder.of(arguments), builder.of(logger)
            return lambda outputs: _log(found(outputs), level, caller, *given(outputs))
        case results.Warn(message, category, caller):
            text, kind = builder.of(message), builder.of(category)
            return lambda outputs: _warn(text(outputs), kind(outputs), caller)
        case results.SetItem(path, key, value):
            return on_object(path, operator.setitem, lambda _: key, builder.of(value))
        case results.SetAttribute(path, name, value):
            return on_object(path, functools.partial(_set_attribute, name), builder.of(value))
    assert_never(effect)


def _set_state(name: str | int, optimizer: Any, parameter: torch.Tensor, value: Any) -> None:
    optimizer.state[parameter][name] = value


def _set_attribute(name: str, owner: Any, value: Any) -> None:
    buffers = vars(owner).get(modules.BUFFERS, ())
    (buffers if name in buffers else vars(owner))[name] = value


def _mark_stepped(optimizer: Any) -> None:
    if modules.is_scheduler_wrapper(optimizer.step):
        setattr(optimizer, modules.STEP_WAS_CALLED, True)


def _invoke(method: str, owner: Any, arguments: tuple[Any, dict[str, Any]]) -> None:
    getattr(owner, method)(*arguments[0], **arguments[1])


def _update(table: str, owner: Any, removed: list[Any], items: holders.Items) -> None:
    holder = holders.holder_of(owner, table)
    for key, value in [*((key, holders.ABSENT) for key in removed), *items] if removed else items:
        holder.add(key) if isinstance(holder, set) else holders.put(holder, key, value)


def _warn(message: Any, category: type[Warning], caller: results.Caller) -> None:
    registry = _namespace(caller).setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, _file(caller), caller.line, caller.module, registry)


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
        shown = {id(tensor): with_grad_fn(tensor, name) for tensor, name in histories}
        message, args, extra = _replaced((message, args, extra), shown)
    logger.handle(
        logger.makeRecord(logger.name, level, _file(caller), caller.line, message, args, None, caller.function, extra)
    )


def _replaced(value: Any, replacements: dict[int, Any]) -> Any:
    if type(value) in (list, tuple, dict):
        return type(value)(_replaced(each, replacements) for each in (value.items() if type(value) is dict else value))
    return replacements.get(id(value), value)
