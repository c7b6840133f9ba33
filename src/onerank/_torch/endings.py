"""Tells those who hold something of a process group that it is about to end. PyTorch has no hook for that."""

import atexit
import contextlib
import functools
import gc
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, _collective_utils, _redistribute

from onerank._torch import releases

Callback = TypeVar("Callback", bound=Callable[[dist.ProcessGroup], None])

_callbacks: list[Callable[[dist.ProcessGroup], None]] = []
_overridden = contextlib.ExitStack()
atexit.register(_overridden.close)


def before_a_group_ends(callback: Callback) -> Callback:
    """Registers it for good. It is called in whichever thread ends the group."""
    _callbacks.append(callback)
    return callback


@functools.cache
def watch_groups() -> None:
    """Until the default group ends."""
    _overridden.callback(watch_groups.cache_clear)
    for name in ("shutdown", "abort"):
        _overridden.callback(setattr, dist.ProcessGroup, name, vars(dist.ProcessGroup)[name])
        setattr(dist.ProcessGroup, name, _announcing(getattr(dist.ProcessGroup, name)))


def _announcing(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def end(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> None:
        for callback in _callbacks:
            callback(group)
        if group is dist.group.WORLD:
            _overridden.close()
            _forget_sharding_plans()
            gc.collect()  # traces leave cycles that reach the groups, and through them the Store and its port
        stock(group, *args, **kwargs)

    return end


def _forget_sharding_plans() -> None:
    """They hold meshes, and each trace adds its own. No sooner, for the reason in `sharding.py`."""
    native: Any = torch._C
    propagator: Any = DTensor._op_dispatcher.sharding_propagator
    native._clear_DTensor_sharding_propagator_cache()
    _redistribute._planner_cache.clear()
    for cached in (
        propagator.propagate_op_sharding,
        propagator._propagate_tensor_meta_cached,
        _redistribute._gen_transform_infos,
        _collective_utils.MeshTopoInfo.build_from_mesh,
    ):
        cached.cache_clear()
    if releases.IS_BEFORE_2_13:  # its native code never lets go of the specs that it has compared
        for mesh in (each for each in gc.get_objects() if type(each) is DeviceMesh):
            vars(mesh).get("_pg_registry", {}).clear()
