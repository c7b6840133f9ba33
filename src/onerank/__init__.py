"""Compile a distributed PyTorch step once, on one rank or with no cluster, and run it on every rank."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar, overload

from onerank._torch import explaining_moved_names
from onerank.errors import Error

if TYPE_CHECKING:
    from onerank.step import Step

__all__ = ["Error", "compile"]
__version__ = "0.1.0"

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")
_Backend = Literal["inductor", "eager"]
_Folder = str | os.PathLike[str] | None


@overload
def compile(
    fn: Callable[_Params, _Result], *, backend: _Backend = ..., cache_dir: _Folder = ...
) -> Step[_Params, _Result]: ...


@overload
def compile(
    *, backend: _Backend = ..., cache_dir: _Folder = ...
) -> Callable[[Callable[_Params, _Result]], Step[_Params, _Result]]: ...


def compile(fn: Callable[..., Any] | None = None, *, backend: _Backend = "inductor", cache_dir: _Folder = None) -> Any:
    """Wrap a step so that one rank compiles it and every rank runs the result. Also works as a decorator.

    Args:
        fn: The whole step, which may hold forward, backward and the optimizer's update.
        backend: `"inductor"` builds fused kernels; `"eager"` replays the graph and needs no C++ compiler.
        cache_dir: Where artifacts are kept. The default is `ONERANK_CACHE_DIR`, or else the user's cache folder.
    """
    if fn is None:
        return functools.partial(compile, backend=backend, cache_dir=cache_dir)
    with explaining_moved_names():
        from onerank.step import Step  # here, so that `onerank inspect` starts without PyTorch
    return Step(fn, backend, cache_dir)
