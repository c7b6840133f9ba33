"""Compile a distributed PyTorch step once, on one rank or with no cluster, and run it on every rank."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar, overload

from onerank import process  # at once, since it must see every fork
from onerank._torch import explaining_moved_names
from onerank.errors import Error, error_like

if TYPE_CHECKING:
    import torch

    from onerank.step import Step

__all__ = ["Error", "compile"]
__version__ = "0.1.0"

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")
_Module = TypeVar("_Module", bound="torch.nn.Module")
_Backend = Literal["inductor", "eager"]
_Bytes = str | float | None
_Folder = str | os.PathLike[str] | None


@overload
def compile(  # type: ignore[overload-overlap]
    fn: _Module,
    *,
    backend: _Backend = ...,
    cache_dir: _Folder = ...,
    dynamic: bool | None = ...,
    fullgraph: bool = ...,
    mode: str | None = ...,
    memory_budget: _Bytes = ...,
) -> _Module: ...


@overload
def compile(
    fn: Callable[_Params, _Result],
    *,
    backend: _Backend = ...,
    cache_dir: _Folder = ...,
    dynamic: bool | None = ...,
    fullgraph: bool = ...,
    mode: str | None = ...,
    memory_budget: _Bytes = ...,
) -> Step[_Params, _Result]: ...


@overload
def compile(
    *,
    backend: _Backend = ...,
    cache_dir: _Folder = ...,
    dynamic: bool | None = ...,
    fullgraph: bool = ...,
    mode: str | None = ...,
    memory_budget: _Bytes = ...,
) -> Callable[[Callable[_Params, _Result]], Step[_Params, _Result]]: ...


def compile(
    fn: Callable[..., Any] | None = None,
    *,
    backend: _Backend = "inductor",
    cache_dir: _Folder = None,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    mode: str | None = None,
    memory_budget: _Bytes = None,
    **others: Any,
) -> Any:
    """Wrap a module or a function so that one rank compiles it and every rank runs the result. Also a decorator.

    Args:
        fn: A module, its `forward`, or a whole step with its backward pass and the optimizer's update.
        backend: `"inductor"` builds fused kernels; `"eager"` replays the graph and needs no C++ compiler.
        cache_dir: Where artifacts are kept. The default is `ONERANK_CACHE_DIR`, or else the user's cache folder.
        dynamic: When sizes become symbols. `None`: once they are seen to differ; `True`: at once; `False`: never.
        fullgraph: Raise where a call cannot be compiled whole. By default it runs in parts, with one warning.
        mode: As for `torch.compile`. `"reduce-overhead"` and `"max-autotune"` replay a GPU's work as CUDA graphs.
        memory_budget: The most that a rank's tensors may hold in a call, inputs included, as `"70GiB"` or in bytes.
            The backward pass recomputes what it takes to meet it.
    """
    for name, value in others.items():
        if name not in ("options", "disable") or value not in (None, False, "default"):
            fix = "Set ONERANK_COMPILE=off instead." if name == "disable" else "Leave it out."
            raise error_like("builtins:TypeError", f"onerank.compile has no option `{name}`. {fix}")
    if fn is None:
        return functools.partial(
            compile,
            backend=backend,
            cache_dir=cache_dir,
            dynamic=dynamic,
            fullgraph=fullgraph,
            mode=mode,
            memory_budget=memory_budget,
        )
    with (
        explaining_moved_names(),
        process.without_collections(),
    ):  # here, so that `onerank inspect` starts without PyTorch
        import torch

        from onerank.module import compile_module
        from onerank.runtime.options import Options, budget_in_bytes
        from onerank.step import Step
    options = Options(backend, cache_dir, dynamic, bool(fullgraph), mode or None, budget_in_bytes(memory_budget))
    return compile_module(fn, options) if isinstance(fn, torch.nn.Module) else Step(fn, options)
