"""Keeps a rank that holds its program from timing out in a collective while a peer compiles or loads.

A program's gloo collectives get no timeout of their own. A thread applies the group's, counted from the job's last
heartbeat. `watchdog` does the like for NCCL.
"""

import contextlib
import datetime
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist

from onerank._torch import meshes
from onerank.errors import Error
from onerank.job.job import Heartbeat, History, Job

_NO_TIMEOUT = datetime.timedelta(days=30)
_LOOK_EVERY = 0.5  # seconds
SHORTEST_SILENCE = 3.0  # a heartbeat comes once a second


class _Run:
    def __init__(self, job: Job, backends: Sequence[Any], histories: list[History]) -> None:
        self.job, self.backends, self.unposted = job, backends, histories
        self.timeouts = list(map(meshes.backend_timeout, backends))
        self.limit = min(self.timeouts).total_seconds()
        self.heartbeat = Heartbeat(job.keys)
        self.has_expired = False


_runs: dict[int, _Run] = {}  # by thread
waiting_since: dict[int, float] = {}  # likewise, while one waits for a collective
_watchers: list[threading.Thread] = []


@contextlib.contextmanager
def waiting_for_compiles(job: Job, backends: Sequence[Any], histories: list[History]) -> Iterator[None]:
    if not (_watchers and _watchers[0].is_alive()):
        _watchers[:] = [threading.Thread(target=_watch, name="onerank-timeouts", daemon=True)]
        _watchers[0].start()
    run = _runs[threading.get_ident()] = _Run(job, backends, histories)
    try:
        for backend in backends:
            meshes.set_backend_timeout(backend, _NO_TIMEOUT)
        yield
    except RuntimeError as error:
        if run.has_expired:
            raise Error(
                f"A collective timed out after {run.limit:g} s, in which no rank was compiling. Some member never "
                "called it."
            ) from error
        raise
    finally:
        del _runs[threading.get_ident()]
        for backend, timeout in zip(backends, run.timeouts):
            meshes.set_backend_timeout(backend, timeout)


def _watch() -> None:
    while True:
        time.sleep(_LOOK_EVERY)
        for thread, run in list(_runs.items()):
            waited = time.monotonic() - waiting_since.get(thread, time.monotonic())
            while waited > SHORTEST_SILENCE and run.unposted:  # for a peer that wants to run the call in parts
                with contextlib.suppress(dist.DistError):
                    run.job.post_position(run.unposted.pop())
            if not run.has_expired and has_expired(waited, run.limit, run.heartbeat):
                run.has_expired = True
                for backend in run.backends:
                    meshes.abort(backend)


def has_expired(waited: float, limit: float, heartbeat: Heartbeat) -> bool:
    """The Store is left alone for the first half of the limit."""
    return waited > limit / 2 and _silence(heartbeat) > max(limit / 2, SHORTEST_SILENCE) and waited > limit


def _silence(heartbeat: Heartbeat) -> float:
    try:
        return heartbeat.silence()
    except dist.DistError:  # the Store's host has died
        return float("inf")
