"""What `onerank.compile` returns for a module: a second handle on the same module, whose `forward` is compiled.

It is an instance of a subclass with the same name, and shares the module's `__dict__`. So parameters, attributes and
hooks are the original's, and a framework that wraps, shards or inspects it finds what it expects. Its own hooks, such
as FSDP's, run around the compiled `forward`.
"""

import copy
import functools
import weakref
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from onerank import settings
from onerank._torch import ddp, fsdp
from onerank.artifact.cache import Cache
from onerank.runtime.options import Options
from onerank.signature.own import ORIGINAL
from onerank.step import Step

_handles: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()  # by their `__dict__`'s id


def compile_module(module: torch.nn.Module, options: Options) -> Any:
    # A scripted module keeps its `forward` and its attributes in native code, where no second handle could share them.
    if isinstance(module, torch.jit.ScriptModule) or _needs_first_release(module, options):
        return Step(module, options)
    original = vars(type(module)).get(ORIGINAL, type(module))
    twin = _instance(original, options, module.module if isinstance(module, DistributedDataParallel) else None)
    object.__setattr__(twin, "__dict__", vars(module))
    _handles.setdefault(id(vars(module)), module)
    fsdp.share_state(module, twin)
    if own := vars(module).get("forward"):  # it would hide the class's
        vars(module)["forward"] = Step(own.fn if isinstance(own, Step) else own, options, is_forward=True)
    return twin


def _needs_first_release(module: torch.nn.Module, options: Options) -> bool:
    """Its programs are of a module's whole call, hooks included, and go by the class's name."""
    if settings.may_compile():
        return False
    cache = Cache(options.folder or settings.cache_dir())
    return bool(cache.paths_in_format(type(module).__name__, 1)) and not cache.paths("forward")


def _instance(original: Any, options: Options, wrapped: torch.nn.Module | None = None) -> Any:
    """With an empty `__dict__`. The reducer of `DistributedDataParallel` stays eager around `wrapped`.

    What earlier releases pickled calls this.
    """
    inner = None if wrapped is None else compile_module(wrapped, options)
    step = Step(original.forward, options, is_forward=True)

    @functools.wraps(step.fn)
    def forward(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal step
        if step.is_traced():
            return original.forward(self, *args, **kwargs)
        if step.fn is not original.forward:  # the class has been patched
            step = step.with_function(original.forward)
        return step(self, *args, **kwargs)

    def __getattr__(self: Any, name: str) -> Any:
        try:
            return original.__getattr__(self, name)
        except AttributeError:
            if name not in ("stats", "capture"):
                raise
        if isinstance(own := vars(self).get("forward"), Step) or inner is not None:
            return getattr(own if inner is None else inner, name)
        return step.stats if name == "stats" else functools.partial(step.capture, self)

    members = {"forward": forward, **_compiling_replacements(original, step)} if inner is None else ddp.calling(inner)
    members |= {"__getattr__": __getattr__, **_copying(original, options), ORIGINAL: original}
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__, "__doc__": original.__doc__}
    return object.__new__(type(original)(original.__name__, (original,), members | names))


def _copying(original: Any, options: Options) -> dict[str, Any]:
    """The methods that copy or pickle the plain module in its own way, and compile the result.

    A class that was later derived from the twin's, as for a parametrization, has more to it than the plain module.
    """

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        if ORIGINAL not in vars(type(self)):
            return original.__reduce_ex__(self, protocol)
        return compile_module, (_plain(self), options)

    def __copy__(self: Any) -> Any:
        if ORIGINAL in vars(type(self)):
            return compile_module(copy.copy(_plain(self)), options)
        vars(twin := object.__new__(type(self))).update(vars(self))
        return twin

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        if ORIGINAL not in vars(type(self)):
            return original.__deepcopy__(self, memo)
        return compile_module(copy.deepcopy(_plain(self), memo), options)

    deep = {"__deepcopy__": __deepcopy__} if hasattr(original, "__deepcopy__") else {}
    return {"__reduce_ex__": __reduce_ex__, "__copy__": __copy__, **deep}


def _plain(twin: torch.nn.Module) -> torch.nn.Module:
    """The module that was compiled, to which its hooks may be bound, or a new handle if that is gone."""
    module = _handles.get(id(vars(twin)))
    if module is None or vars(module) is not vars(twin) or ORIGINAL in vars(type(module)):
        module = _handles[id(vars(twin))] = object.__new__(vars(type(twin))[ORIGINAL])
        object.__setattr__(module, "__dict__", vars(twin))
    return module


def _compiling_replacements(original: Any, step: Step[..., Any]) -> dict[str, Any]:
    """The methods that compile a `forward` which is later assigned to either handle, as trainers do."""

    def compile_own(self: torch.nn.Module) -> None:
        own = vars(self).get("forward")
        if callable(own) and not isinstance(own, Step) and not step.is_traced():
            is_the_classes = getattr(own, "__func__", None) is type(self).forward
            vars(self)["forward"] = own if is_the_classes else step.with_function(own)

    @functools.wraps(original.__call__)
    def call(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if "forward" in self.__dict__:
            compile_own(self)
        return original.__call__(self, *args, **kwargs)

    @functools.wraps(original.__setattr__)
    def assign(self: torch.nn.Module, name: str, value: Any) -> None:
        original.__setattr__(self, name, value)
        if name == "forward":
            compile_own(self)

    return {"__call__": call, "__setattr__": assign}
