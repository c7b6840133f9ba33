"""Keeps NCCL's watchdog from ending a job while one rank compiles.

A collective gets its deadline as it starts, and the host runs ahead of the GPU. So by the time that a rank could learn
of a compile, its own collectives and the script's are under way. Every group's timeout is therefore extended ahead of
time, and a thread applies the script's own, counted from the job's last heartbeat.
"""

import atexit
import contextlib
import datetime
import math
import os
import threading
import time
import weakref
from collections.abc import Iterable
from typing import ClassVar

import torch.distributed as dist

from onerank._torch import meshes, nccl
from onerank.job.job import Heartbeat, History, Job
from onerank.job.patience import SHORTEST_SILENCE, has_expired
from onerank.report import log

# Its odd milliseconds mark a timeout as extended, also in a group that has inherited it.
_EXTENSION = datetime.timedelta(hours=1, milliseconds=777)
_LOOK_EVERY, _TIME_TO_DUMP = 1.0, 3.0  # seconds


def own_seconds(timeout: datetime.timedelta) -> float:
    """What the script asked for."""
    return (timeout - _EXTENSION if _is_extended(timeout) else timeout).total_seconds()


def _is_extended(timeout: datetime.timedelta) -> bool:
    return timeout.microseconds == _EXTENSION.microseconds and timeout > _EXTENSION


class Watchdog:
    _by_job: ClassVar[weakref.WeakKeyDictionary[Job, "Watchdog"]] = weakref.WeakKeyDictionary()

    def __init__(self, job: Job) -> None:
        self._job, self._stop = weakref.ref(job), threading.Event()
        self._unposted: dict[str, History] = {}
        self._thread = threading.Thread(target=self._watch, name="onerank-watchdog", daemon=True)
        self._thread.start()
        atexit.register(self._end)

    @classmethod
    def of(cls, job: Job) -> "Watchdog | None":
        """None without NCCL, and where the script has chosen to handle timeouts in another way."""
        if job not in cls._by_job and nccl.backends() and nccl.has_usual_watchdog():
            cls._by_job[job] = cls(job)
        return cls._by_job.get(job)

    def before_program(self, histories: Iterable[History]) -> None:
        """The script may have made a group or set a timeout since the last one."""
        self._unposted.update((each.identity, each) for each in histories)
        for backend in nccl.backends().values():
            if not _is_extended(timeout := meshes.backend_timeout(backend)):
                whole = datetime.timedelta(seconds=math.ceil(timeout.total_seconds()))
                meshes.set_backend_timeout(backend, whole + _EXTENSION)

    def _end(self) -> None:
        """A thread that is within PyTorch when Python shuts down aborts the process."""
        self._stop.set()
        self._thread.join(_LOOK_EVERY)

    def _watch(self) -> None:
        progress, since, heartbeat, most_urgent = None, 0.0, None, None
        while not self._stop.wait(_LOOK_EVERY) and (job := self._job()) and job.is_current:
            if progress != (progress := nccl.progress()):
                since, heartbeat, most_urgent = time.monotonic(), None, None
            elif not heartbeat:
                heartbeat, most_urgent = Heartbeat(job.keys), _most_urgent()
            if heartbeat and most_urgent:
                self._post_positions(job, waited := time.monotonic() - since)
                has_timed_out = has_expired(waited, own_seconds(most_urgent.timeout), heartbeat)
                if has_timed_out and most_urgent == (most_urgent := _most_urgent()) and most_urgent:
                    _end_process(most_urgent)
        atexit.unregister(self._end)

    def _post_positions(self, job: Job, waited: float) -> None:
        """For a peer that wants to run the call in parts."""
        while waited > SHORTEST_SILENCE and self._unposted:
            with contextlib.suppress(dist.DistError):
                job.post_position(self._unposted.popitem()[1])


def _most_urgent() -> nccl.Unfinished | None:
    """PyTorch's watchdog sees to those whose timeouts are not extended."""
    ours = (each for each in nccl.unfinished() if _is_extended(each.timeout))
    return min(ours, key=lambda each: each.timeout, default=None)


def _end_process(collective: nccl.Unfinished) -> None:
    """As PyTorch's watchdog does. Were the collective only cancelled, the GPU would go on with wrong values."""
    log.critical(
        "NCCL's %s on group %r timed out after %g s, in which no rank was compiling. Some member never called it.",
        collective.name,
        collective.group,
        own_seconds(collective.timeout),
    )
    threading.Timer(_TIME_TO_DUMP, os.abort).start()
    nccl.ask_for_dump()
    time.sleep(2 * _TIME_TO_DUMP)
