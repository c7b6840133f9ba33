"""What `onerank.compile` returns for a module: a second handle on the same module, whose `forward` is compiled.

It is an instance of a subclass with the same name, and shares the module's `__dict__`. So parameters, attributes and
hooks are the original's, and a framework that wraps, shards or inspects it finds what it expects. Its own hooks, such
as FSDP's, run around the compiled `forward`.
"""

import copy
import dataclasses
import functools
import weakref
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from onerank import settings
from onerank._torch import ddp, fsdp
from onerank.artifact.cache import Cache
from onerank.errors import error_like
from onerank.runtime.options import Options
from onerank.signature.own import ORIGINAL
from onerank.step import Step

_KEPT = "_onerank_kept"
# The modules that share their `__dict__` with another, by their ids.
_handles: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()


def compile_module(module: torch.nn.Module, options: Options) -> Any:
    if isinstance(module, torch.jit.ScriptModule) and not hasattr(type(module), "forward"):
        raise error_like("builtins:TypeError", "`fn` is a scripted or traced module. Pass the original module.")
    if _needs_first_release(module, options):
        return Step(module, options)
    original = vars(type(module)).get(ORIGINAL, type(module))
    twin = _instance(original, options, module.module if isinstance(module, DistributedDataParallel) else None)
    _keep_if_weakly_held(module, twin)
    _join(twin, module)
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
    """With an empty `__dict__`. The reducer of `DistributedDataParallel` stays eager around `wrapped`."""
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
    members |= {"__getattr__": __getattr__, **_copying(original, options, inner is not None), ORIGINAL: original}
    members[_KEPT] = []
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__, "__doc__": original.__doc__}
    return object.__new__(type(original)(original.__name__, (original,), members | names))


def _join(handle: torch.nn.Module, module: torch.nn.Module) -> None:
    object.__setattr__(handle, "__dict__", vars(module))
    _handles.update({id(each): each for each in (handle, module)})


def _keep_if_weakly_held(module: torch.nn.Module, twin: torch.nn.Module) -> None:
    """As by a hook for `load_state_dict`. Not every module, since only a collection frees what a class holds."""
    if weakref.getweakrefcount(module) > (id(module) in _handles):
        getattr(type(twin), _KEPT).append(module)


def _other_handles(module: torch.nn.Module) -> list[torch.nn.Module]:
    return [each for each in _handles.values() if vars(each) is vars(module) and each is not module]


@dataclasses.dataclass
class _State:
    """A twin's state, with the other handles. Hooks may be bound to those, so their copies must stay one module."""

    own: Any
    others: list[torch.nn.Module]
    is_copied: bool = False  # a shallow copy leaves them as they are

    def __reduce__(self) -> Any:
        return _State, (self.own, self.others, True)


def _copying(original: Any, options: Options, is_wrapper: bool) -> dict[str, Any]:
    """The methods by which a twin is copied and pickled."""

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        if ORIGINAL not in vars(type(self)):  # its class has since been derived from, as for a parametrization
            return original.__reduce_ex__(self, protocol)
        if (original.__reduce__, original.__reduce_ex__) != (object.__reduce__, object.__reduce_ex__):
            return _compile_copy, (_plain(self, original), options)
        _, _, state, *items = original.__reduce_ex__(self, max(protocol, 2))
        state = _State(state, others) if (others := _other_handles(self)) else state
        return _instance, (original, options, self.module if is_wrapper else None), state, *items

    def __setstate__(self: Any, state: Any) -> None:
        original.__setstate__(self, state.own if type(state) is _State else state)
        for each in state.others if type(state) is _State and state.is_copied else ():
            _keep_if_weakly_held(each, self)
            _join(each, self)

    return {"__reduce_ex__": __reduce_ex__, "__setstate__": __setstate__}


def _plain(twin: torch.nn.Module, original: type[torch.nn.Module]) -> torch.nn.Module:
    """For a class that reduces in its own way. A cycle must come back to the same handle."""
    if (module := next((each for each in _other_handles(twin) if type(each) is original), None)) is None:
        _join(module := object.__new__(original), twin)
    return module


def _compile_copy(module: torch.nn.Module, options: Options) -> Any:
    """A shallow copy passes the handle itself."""
    return compile_module(copy.copy(module) if id(module) in _handles else module, options)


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
