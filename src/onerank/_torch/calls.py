"""Puts other functions in the place of modules' `forward` and stock optimizers' `step`, with their hooks around."""

import contextlib
import functools
import inspect
import os
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from onerank._torch import autograd
from onerank._torch.overrides import Overrides, unswitched

Function = Callable[..., Any]
_FORWARD = "_onerank_forward"
_DISABLED = "DisableContext.__call__.<locals>._fn"
_CHECKPOINT_HOOKS = "_checkpoint_hook.", "_recomputation_hook."


class Replacements(Protocol):
    def forward(self, module: torch.nn.Module) -> Function: ...

    def step(self, optimizer: torch.optim.Optimizer, stock: Function) -> Function: ...


class _Current(threading.local):
    replacements: Replacements | None = None
    depth = 0  # how many calls with replacements are under way
    backward_pass = -1  # that was running when they came into force


_current = _Current()
os.register_at_fork(after_in_child=lambda: setattr(_current, "replacements", None))  # as for a DataLoader's workers


def call_with(replacements: Replacements | None, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """They hold on this thread, until a call within gives others or None."""
    before = _current.replacements, _current.backward_pass, _current.depth
    _current.depth += replacements is not None
    _current.replacements, _current.backward_pass = replacements, autograd.current_pass()
    try:
        with _installation.held() if replacements else contextlib.nullcontext():
            return function(*args, **kwargs)
    finally:
        _current.replacements, _current.backward_pass, _current.depth = before


def depth() -> int:
    return _current.depth


def is_disabled(function: Any) -> bool:
    """By `torch.compiler.disable`."""
    return getattr(function, "_torchdynamo_disable", False) is True


def compiles_itself(module: torch.nn.Module) -> bool:
    """Whether `torch.compile` or `torch.compiler.disable` has wrapped it."""
    return "_torchdynamo_orig_callable" in vars(module) or "_orig_mod" in module._modules


class _OnEachModule:
    """A class attribute that is worked out from the instance, and that one of the instance's own still hides."""

    def __init__(self, get: Callable[[torch.nn.Module], Any]) -> None:
        self._get = get

    def __get__(self, module: torch.nn.Module | None, owner: type) -> Any:
        return None if module is None else self._get(module)


class _Installation:
    """The overrides are shared by all threads, and undone when the last call that needs them ends."""

    def __init__(self) -> None:
        self._lock, self._users, self._overrides = threading.Lock(), 0, Overrides()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._install()
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._overrides.close()

    def _install(self) -> None:
        self._overrides.attribute(torch.nn.Module, "_compiled_call_impl", _OnEachModule(_module_call))
        setattr(torch.nn.Module, _FORWARD, _OnEachModule(_forward))
        self._overrides.callback(delattr, torch.nn.Module, _FORWARD)
        for kind in vars(torch.optim).values():
            step = vars(kind).get("step") if isinstance(kind, type) else None
            if step and getattr(step, "hooked", False) and (cell := _cell(step, "func")):
                self._overrides.callback(setattr, cell, "cell_contents", cell.cell_contents)
                cell.cell_contents = functools.partial(_optimizer_step, kind, cell.cell_contents)


_installation = _Installation()


def _cell(function: Any, name: str) -> types.CellType | None:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ())).get(name)


def _module_call(module: torch.nn.Module) -> Function | None:
    if torch.compiler.is_dynamo_compiling() or _current.replacements is None:
        return None
    call = _with_other_forward(unswitched(type(module)._call_impl))
    return types.MethodType(call, module) if call and _may_replace() else None


def _forward(module: torch.nn.Module) -> Function:
    return _current.replacements.forward(module) if _current.replacements else module.forward


@functools.cache
def _with_other_forward(call: Any) -> Function | None:
    """PyTorch's own code for calling a module and its hooks, but for the name under which it finds `forward`."""
    if getattr(call, "__globals__", None) is not vars(torch.nn.modules.module):
        return None
    names = tuple(_FORWARD if name == "forward" else name for name in call.__code__.co_names)
    return types.FunctionType(call.__code__.replace(co_names=names), call.__globals__, closure=call.__closure__)


def _optimizer_step(kind: type, stock: Function, /, *args: Any, **kwargs: Any) -> Any:
    is_plain = not torch.compiler.is_dynamo_compiling() and len(args) == 1 and not kwargs and type(args[0]) is kind
    if is_plain and _current.replacements and _may_replace():
        return _current.replacements.step(args[0], stock)(*args)
    return stock(*args, **kwargs)


def _may_replace() -> bool:
    """A checkpoint runs its function twice, maybe after the call has ended, and both runs must save and draw alike."""
    is_in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    if is_in_function or autograd.current_pass() != _current.backward_pass or _is_within_disabled():
        return False
    packs = [pack for pack, _ in autograd.all_saved_tensor_hooks()]
    if not all(getattr(inspect.unwrap(each), "__qualname__", "").startswith(_CHECKPOINT_HOOKS) for each in packs):
        return False
    for cell in filter(None, (_cell(each, "frame") for each in packs)):
        checkpoint = cell.cell_contents
        if getattr(checkpoint.recompute_fn, "func", None) is not call_with:
            checkpoint.recompute_fn = functools.partial(call_with, _current.replacements, checkpoint.recompute_fn)
    return True


def _is_within_disabled() -> bool:
    """PyTorch keeps `torch.compile` out of some of its own functions, such as `checkpoint`. Those do not count."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not call_with.__code__:
        if frame.f_code.co_qualname == _DISABLED:
            disabled = frame.f_locals["fn"]
            if inspect.ismethod(disabled) or not (getattr(disabled, "__module__", "") or "").startswith("torch."):
                return True
        frame = frame.f_back
    return False
