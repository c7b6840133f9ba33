"""Keeps a group's timeout from ending a job while one rank compiles.

A collective gets its deadline as it starts. By the time that a rank could learn of a compile, its own collectives and
the script's, such as DDP's, are under way. Every group's timeout is therefore extended ahead of time, and a thread
applies the script's own, counted from the job's last heartbeat.
"""

import contextlib
import datetime
import os
import threading
import time
from collections.abc import Callable
from typing import Any, ClassVar

import torch.distributed as dist

from onerank._torch import endings, gloo, meshes, nccl
from onerank.errors import Error
from onerank.job.connection import LostStore
from onerank.job.job import Job
from onerank.job.patience import extended, is_extended, own_seconds
from onerank.job.stalls import Stall
from onerank.report import log

_LOOK_EVERY, _TIME_TO_DUMP = 0.5, 3.0  # seconds
_SHORTEST_STALL, _SHORTEST_STALL_IF_IDLE = 0.9, 30.0  # after which the whole record is read


class _Monitor:
    """Follows one kind of back end."""

    def __init__(
        self,
        job: Job,
        unfinished: Callable[[], list[nccl.Unfinished]],
        end: Callable[[nccl.Unfinished, str], None],
    ) -> None:
        self._job, self._unfinished, self._end = job, unfinished, end
        self._progress: Any = None
        self._since: float | None = None  # when it last changed, until the record has been read
        self.stall: Stall | None = None

    def look(self, progress: Any, seems_idle: bool = False) -> None:
        if progress != self._progress:
            self._progress, self._since = progress, time.monotonic()
            self._end_stall()
        elif self._since and time.monotonic() - self._since > (
            _SHORTEST_STALL_IF_IDLE if seems_idle else _SHORTEST_STALL
        ):
            self.stall = Stall(self._job, found, self._since) if (found := self._most_urgent()) else None
            self._since = None
        if (stall := self.stall) and stall.has_expired():
            if stall.operation == self._most_urgent():
                self._end(stall.operation, stall.describe())
            else:
                self._progress = None

    def _end_stall(self) -> None:
        stall, self.stall = self.stall, None
        if stall:
            stall.close()

    def _most_urgent(self) -> nccl.Unfinished | None:
        """PyTorch sees to those whose timeouts are not extended."""
        ours = (each for each in self._unfinished() if is_extended(each.timeout))
        return min(ours, key=lambda each: each.timeout, default=None)


class Watchdog:
    _current: ClassVar["Watchdog | None"] = None

    def __init__(self, job: Job) -> None:
        self._job, self._stop, started = job, threading.Event(), time.time_ns()
        self._timeouts: list[tuple[Any, datetime.timedelta]] = []  # each back end's, as it was left
        self._message_timeouts: dict[str, datetime.timedelta] = {}  # by the name of a group on gloo
        self._groups_seen, self._has_gloo, self._has_nccl = 0, False, False
        self._gloo = _Monitor(job, lambda: gloo.unfinished(started), self._abort)
        self._nccl = _Monitor(job, nccl.unfinished, _end_process)
        self._last_timeout = "", 0.0  # in words, and when
        self._thread = threading.Thread(target=self._watch, name="onerank-watchdog", daemon=True)
        self.before_program()
        if dist.is_gloo_available():
            gloo.time_messages(job.until_end, self._message_timeout)
        self._thread.start()
        job.until_end.callback(self._end)

    @classmethod
    def of(cls, job: Job) -> "Watchdog":
        if cls._current is None or cls._current._job is not job:
            cls._current = cls(job)
        return cls._current

    def before_program(self) -> None:
        """The script may have made a group or set a timeout since the last one."""
        if self._stop.is_set():  # a result's autograd graph may outlive the job
            return
        if self._groups_seen != meshes.group_count():
            return self._extend_timeouts()
        for backend, timeout in self._timeouts:
            if meshes.backend_timeout(backend) != timeout:
                return self._extend_timeouts()

    def _extend_timeouts(self) -> None:
        self._groups_seen = meshes.group_count()
        on_gloo, on_nccl = gloo.backends(), nccl.backends() if nccl.has_usual_watchdog() else {}
        timeouts = [(each, extended(meshes.backend_timeout(each))) for each in (*on_gloo.values(), *on_nccl.values())]
        for backend, timeout in timeouts:
            if meshes.backend_timeout(backend) != timeout:
                meshes.set_backend_timeout(backend, timeout)
        first = self._message_timeouts  # gloo's messages keep the timeout that their group was made with
        self._message_timeouts = {name: first.get(name, pair[1]) for name, pair in zip(on_gloo, timeouts)}
        self._timeouts, self._has_gloo, self._has_nccl = timeouts, bool(on_gloo), bool(on_nccl)

    def _message_timeout(self, group: str) -> datetime.timedelta | None:
        return self._message_timeouts.get(group)

    def _forget_groups(self) -> None:
        self._timeouts, self._groups_seen = [], 0

    def _end(self) -> None:
        """A thread that is within PyTorch when Python shuts down aborts the process."""
        self._stop.set()
        self._thread.join(2 * _LOOK_EVERY)
        self._restore_timeouts()  # the thread may be waiting for a frozen Store
        Watchdog._current = None

    def _watch(self) -> None:
        try:
            while not self._stop.wait(_LOOK_EVERY):
                self._look()
        finally:
            self._restore_timeouts()

    def _look(self) -> None:
        self.before_program()
        if self._has_gloo:
            self._gloo.look(progress := gloo.progress(), gloo.seems_idle(progress))
        if self._has_nccl:
            self._nccl.look(nccl.progress())
        with contextlib.suppress(LostStore):
            self._job.run_due_chores()

    def _restore_timeouts(self) -> None:
        """PyTorch is in charge again, as for a collective in an exit handler."""
        self._stop.set()
        for backend, _ in self._timeouts:
            seconds = own_seconds(meshes.backend_timeout(backend))
            meshes.set_backend_timeout(backend, datetime.timedelta(seconds=seconds))
        self._forget_groups()
        self._message_timeouts = {}

    def _abort(self, operation: nccl.Unfinished, message: str) -> None:
        log.error("Gloo's %s", message)
        self._last_timeout = message, time.monotonic()
        if backend := gloo.backends().get(operation.group):
            gloo.abort(backend)

    def _why_gloo_failed(self) -> str:
        """The first rank to time out closes its connections, which fails the others just before their own time."""
        message, when = self._last_timeout
        if message and time.monotonic() - when < _TIME_TO_DUMP:
            return message
        return stall.describe() if (stall := self._gloo.stall) and stall.is_nearly_over else ""


def raise_if_timed_out(error: RuntimeError) -> None:
    """For what gloo raised in a program, which would not say who is missing."""
    if message := Watchdog._current and Watchdog._current._why_gloo_failed():
        raise Error(f"Gloo's {message}") from error


@endings.before_a_group_ends
def _forget_groups(_: dist.ProcessGroup) -> None:
    if Watchdog._current:
        Watchdog._current._forget_groups()


def _end_process(_: nccl.Unfinished, message: str) -> None:
    """As PyTorch's watchdog does. Were the collective only cancelled, the GPU would go on with wrong values."""
    log.critical("NCCL's %s", message)
    threading.Timer(_TIME_TO_DUMP, os.abort).start()
    nccl.ask_for_dump()
    time.sleep(2 * _TIME_TO_DUMP)
