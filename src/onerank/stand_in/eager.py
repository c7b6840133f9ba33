"""Gives values to the ops that run on the stand-in outside any program, since its kernels do nothing.

An op runs its real host code, for its checks and layouts. If its tensors are small, its CPU kernel then runs on the
same memory. A large tensor is never written, so it holds zeros and takes no memory.
"""

import contextlib
import ctypes
import functools
import itertools
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from onerank._torch import eager_kernels
from onerank._torch.ops import Operator
from onerank.errors import Error
from onerank.graph.ir import leaves, map_leaves
from onerank.signature.code import user_line

MOST_ELEMENTS = 2**16  # of a tensor that counts as small
_ABSENT_LIBRARY = re.compile("cudnn|cusolver|cusparse|cufft", re.IGNORECASE)


class _Thread(threading.local):
    is_dry = False


_thread = _Thread()
_seeds = itertools.count()


def computing(must_be_exact: Callable[[], bool]) -> contextlib.AbstractContextManager[None]:
    """While `must_be_exact()`, every op gives its values or raises: a trace puts those of literals into its program."""

    def around(op: Operator, real: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        if is_host_code(op):
            return real()
        if is_sized_by_values(op):
            return by_values(op, args, kwargs)
        result = _laid_out(op, real, args, kwargs)
        if must_be_exact():
            _compute(op, args, kwargs, result)
        elif all(each.numel() <= MOST_ELEMENTS for each in leaves((args, kwargs, result)) if torch.is_tensor(each)):
            with contextlib.suppress(RuntimeError, IndexError):  # it has no CPU kernel, or that rejects made-up values
                _compute(op, args, kwargs, result)
        elif op is torch.ops.aten.copy_.default and args[0].is_cpu:
            _clear(args[0])
        return result

    return eager_kernels.intercepted(around, "aten::convolution")  # cuDNN's own op has no shape rule


@contextlib.contextmanager
def dry(is_dry: bool = True) -> Iterator[None]:
    """Within it the runtime copies nothing, so that host code leaves every value as it was."""
    before, _thread.is_dry = _thread.is_dry, is_dry
    _runtime().stand_in_dry(is_dry)
    try:
        yield
    finally:
        _thread.is_dry = before
        _runtime().stand_in_dry(before)


def is_host_code(op: Operator) -> bool:
    """Whether another op has called it, and can do without its values."""
    return _thread.is_dry and op is not torch.ops.aten.nonzero.default  # which sizes what follows


def is_sized_by_values(op: Operator) -> bool:
    name = op.overloadpacket.__name__
    return (torch.Tag.dynamic_output_shape in op.tags and name != "index") or name == "equal"


def by_values(op: Operator, args: Any, kwargs: Any) -> Any:
    """The CPU's result, moved to the device."""
    with eager_kernels.plainly():
        device = _gpu_of(args, kwargs)
        args, kwargs = map_leaves(eager_kernels.on_host, (args, kwargs))
        found = op(*args, **kwargs)
        with dry(False):
            return map_leaves(lambda each: each.to(device) if torch.is_tensor(each) else each, found)


def by_shape_rule(op: Operator, args: Any, kwargs: Any) -> Any:
    """New results of the right layouts, with no values."""

    def like(device: torch.device | str, thing: Any) -> Any:
        if not torch.is_tensor(thing):
            return thing
        return torch.empty_strided(thing.shape, thing.stride(), dtype=thing.dtype, device=device)

    device = _gpu_of(args, kwargs)
    args, kwargs = map_leaves(functools.partial(like, "meta"), (args, kwargs))
    return map_leaves(functools.partial(like, device), op(*args, **kwargs))


def fill(results: Any, found: Any) -> None:
    """Copies what a CPU kernel has found into the GPU kernel's results."""
    for at, (target, each) in enumerate(zip(leaves(results), leaves(found))):
        if not torch.is_tensor(target) or each is None or target.data_ptr() == each.data_ptr():
            continue
        if not at or (target.numel() and each.numel()):  # either kernel may leave a later result empty
            target.copy_(each.reshape(target.shape))


@functools.cache
def _runtime() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _gpu_of(args: Any, kwargs: Any) -> torch.device | str:
    """It need not be the current one."""
    return next((each.device for each in leaves((args, kwargs)) if torch.is_tensor(each) and each.is_cuda), "cuda")


def _clear(on_host: torch.Tensor) -> None:
    """It may hold what the heap held before. Pages that were never written take no memory, so it is read first."""
    with eager_kernels.plainly(), contextlib.suppress(NotImplementedError):
        if on_host.count_nonzero():
            on_host.zero_()


def _laid_out(op: Operator, real: Callable[[], Any], args: Any, kwargs: Any) -> Any:
    with eager_kernels.plainly(), dry():
        try:
            return real()
        except RuntimeError as error:
            if eager_kernels.NUMBER_ON_GPU in str(error):
                return by_shape_rule(op, args, kwargs)
            if not (library := _ABSENT_LIBRARY.search(str(error))):
                raise
        try:
            return by_shape_rule(op, args, kwargs)
        except RuntimeError:  # it has none
            raise Error(
                f"{user_line(quote=True)}: `{op}` needs {library[0]}, which does not run without a GPU. Leave out "
                "--gpu, and precompile on a machine that has one."
            ) from None


def _compute(op: Operator, args: Any, kwargs: Any, result: Any) -> None:
    with eager_kernels.plainly(), contextlib.ExitStack() as stack:
        if torch.Tag.nondeterministic_seeded in op.tags:  # the job's GPU would leave the CPU's generator alone
            stack.enter_context(torch.random.fork_rng([]))
            torch.default_generator.manual_seed(next(_seeds))
        args, kwargs, result = map_leaves(eager_kernels.on_host, (eager_kernels.for_cpu(op, args), kwargs, result))
        fill(result, op(*args, **kwargs))
