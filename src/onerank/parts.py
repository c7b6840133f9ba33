"""A call in parts: its Python really runs, and each module and stock optimizer that it calls is compiled."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from onerank._torch import calls
from onerank.signature.own import ORIGINAL
from onerank.signature.patches import is_library_class
from onerank.signature.walk import CompiledCallable

Function = Callable[..., Any]


class Parts:
    """The steps that one step falls back to. `compile(function)` makes one, which may fall back in turn."""

    def __init__(self, compile: Callable[[Function], Any]) -> None:
        self._compile = compile
        self._steps: dict[int, Any] = {}  # by the id of a live module or optimizer
        self._first_steps: dict[Function, Any] = {}  # they keep the programs of modules that are made on each call

    def forward(self, module: torch.nn.Module) -> Function:
        forward = module.forward
        if not _is_worth_compiling(module, forward):
            return forward
        if isinstance(forward, types.MethodType) and forward.__self__ is module:
            return functools.partial(self.step(module, forward.__func__), module)
        return self.step(module, forward)

    def step(self, owner: Any, function: Function) -> Function:
        if (step := self._steps.get(id(owner))) is None:
            weakref.finalize(owner, _forget, weakref.ref(self), id(owner)).atexit = False
        if step is None or step.fn != function:
            step = self._steps[id(owner)] = self._compile(function)
            if function is getattr(type(owner), "forward", None):
                self._first_steps.setdefault(function, step)
        return step


def _forget(reference: weakref.ref[Parts], key: int) -> None:
    if parts := reference():
        parts._steps.pop(key, None)


def _is_worth_compiling(module: torch.nn.Module, forward: Function) -> bool:
    function = forward.__func__ if type(forward) is types.MethodType else forward
    if isinstance(function, CompiledCallable) or hasattr(type(module), ORIGINAL):
        return False  # it is compiled already
    if isinstance(module, DistributedDataParallel | torch.jit.ScriptModule):
        return False
    if calls.compiles_itself(module) or calls.is_disabled(forward):
        return False
    # A stock activation or loss is one op, which a program would only slow down.
    return not is_library_class(type(module)) or any(True for _ in (*module.children(), *module.parameters(False)))
