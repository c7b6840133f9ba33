"""Gloo's back ends, what is under way on them, and how to end that."""

import contextlib
import datetime
import itertools
import json
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d
from torch.distributed import distributed_c10d as c10d

from onerank._torch.nccl import Unfinished, is_recorded

_native: Any = _distributed_c10d
_CPU = torch.device("cpu")
_UNUSED_TAG = 0x6F6E6572
_RECORDS_BY_HOOK = hasattr(dist.ProcessGroup, "register_pre_hook")  # and then not each collective's timeout
_awaited: dict[int, Unfinished] = {}  # by thread: the message that it waits for


def backend_of(group: dist.ProcessGroup) -> Any:
    """None if the group has no such back end, or no other member."""
    has_one = ":gloo" in c10d._world.pg_backend_config.get(group, "") and _CPU in group._device_types
    backend = group._get_backend(_CPU) if has_one and group.size() > 1 else None
    return backend if isinstance(backend, dist.ProcessGroupGloo) else None


def backends() -> dict[str, Any]:
    """By the name of their group, if their collectives are recorded."""
    names = dict(c10d._world.pg_names) if is_recorded() else {}  # another thread may be making a group
    return {name: backend for group, name in names.items() if (backend := backend_of(group))}


def progress() -> tuple[Any, list[Unfinished]]:
    """It changes whenever a collective, or the wait for a message, starts or ends."""
    return _record(with_entries=False)["pg_status"], list(_awaited.values())


def seems_idle(progress: tuple[Any, list[Unfinished]]) -> bool:
    """It may yet have a collective that a later one has overtaken."""
    statuses, messages = progress
    is_done = (each["last_completed_collective"] == each["last_enqueued_collective"] for each in statuses.values())
    return not messages and all(is_done)


def unfinished(since_ns: int) -> list[Unfinished]:
    """This reads the whole record, which takes milliseconds. Groups that ended before `since_ns` had the same names."""
    found, current = list(_awaited.values()), backends()
    for each in _record(with_entries=True).get("entries", ()):
        group, name = each["process_group"][0], each["profiling_name"].partition(":")[2]
        if each["retired"] or each["is_p2p"] or each["time_created_ns"] < since_ns or group not in current:
            continue
        timeout = datetime.timedelta(milliseconds=each["timeout_ms"])
        if _RECORDS_BY_HOOK and not ("barrier" in name and _is_in_timed_barrier()):
            timeout = current[group].options._timeout
        found.append(Unfinished(group, name, timeout, each["collective_seq_id"]))
    return found


def _is_in_timed_barrier() -> bool:
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    barriers = (each for each in frames if each.f_globals is vars(c10d) and each.f_code.co_name.endswith("barrier"))
    return any(each.f_locals.get("timeout") for each in barriers)


def _record(with_entries: bool) -> Any:
    return json.loads(_native._dump_fr_trace_json(with_entries, False))


def abort(backend: Any) -> None:
    """Fail all that it has under way. It does so when any wait times out, so make one.

    A tag picks a network interface, and a receive from a peer that has exited fails without a wait.
    """
    tags = range(_UNUSED_TAG, _UNUSED_TAG + len(backend.options._devices))
    for tag, peer in itertools.product(tags, set(range(backend.size())) - {backend.rank()}):
        with contextlib.suppress(RuntimeError):
            backend.recv([torch.empty(1, device="cpu")], peer, tag).wait(datetime.timedelta(milliseconds=1))


def time_messages(stack: contextlib.ExitStack, timeout_on: Callable[[str], datetime.timedelta | None]) -> None:
    """Until the stack closes, in every thread, give sends and receives the timeout for their group's name.

    They ignore a back end's timeout once it has connected, and only `wait` takes another.
    """
    started: weakref.WeakKeyDictionary[Any, Unfinished] = weakref.WeakKeyDictionary()
    numbers, stock_wait = itertools.count(), dist.Work.wait

    def noting(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
        def start(group: dist.ProcessGroup, tensors: Any, *args: Any, **kwargs: Any) -> Any:
            work = stock(group, tensors, *args, **kwargs)
            timeout = timeout_on(c10d._world.pg_names.get(group, ""))
            if timeout and work is not None and type(tensors) is list and tensors[0].is_cpu:
                peer = dist.get_global_rank(group, args[0]) if args and name != "recv_anysource" else None
                started[work] = Unfinished(group.group_name, name, timeout, next(numbers), peer)
            return work

        return start

    def wait(work: Any, *args: Any, **kwargs: Any) -> bool:
        if args or kwargs or (message := started.get(work)) is None:
            return stock_wait(work, *args, **kwargs)
        _awaited[threading.get_ident()] = message
        try:
            return stock_wait(work, message.timeout)
        finally:
            del _awaited[threading.get_ident()]

    starts = {name: noting(name, getattr(dist.ProcessGroup, name)) for name in ("send", "recv", "recv_anysource")}
    for owner, name, replacement in (
        *((dist.ProcessGroup, *each) for each in starts.items()),
        (dist.Work, "wait", wait),
    ):
        stack.callback(setattr, owner, name, vars(owner)[name])
        setattr(owner, name, replacement)
