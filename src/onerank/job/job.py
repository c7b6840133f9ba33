"""This process's part in a job. All that it remembers of the job ends with the default process group."""

import atexit
import collections
import contextlib
import dataclasses
import math
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from onerank import process, settings
from onerank._torch import endings
from onerank._torch.meshes import default_store
from onerank.job.connection import LostStore, StoreConnection
from onerank.job.patience import LONGEST_COMPILE, SHORTEST_SILENCE, own_timeout
from onerank.job.store import Keys
from onerank.signature.code import process_start

_RANKS_PER_POLL_STEP = 1024


@dataclasses.dataclass
class History:
    """Of the collectives among one set of ranks."""

    identity: str = ""  # which those ranks made up together, so that no earlier run's keys can pass for theirs
    position: int = 0  # how many have run
    errors: int = 0
    may_bucket: dict[str, bool] = dataclasses.field(default_factory=dict)  # by each schedule that they have run
    settle: Callable[[], None] | None = None  # ends their first handshake, which a program has put off


class Job:
    def __init__(self, store: Any, rank: int, world_size: int, not_before: float = 0.0) -> None:
        """What the Store holds from before the time `not_before` is of an earlier job."""
        self.not_before = not_before
        self.keys, self.rank, self.world_size = Keys(store, "onerank"), rank, world_size
        self.incarnation = uuid.uuid4().hex[:12]  # tells this process from an earlier one of its rank
        self.calls: collections.Counter[str] = collections.Counter()  # of each step function
        self.steps: collections.Counter[str] = collections.Counter()  # how many have been made of each
        self.histories: dict[str, History] = collections.defaultdict(History)
        self.taken: set[str] = set()  # the claims whose programs it has had
        self.finished_with: set[str] = set()  # the claims that it has told so
        self.lost: set[int] = set()
        self.chores: collections.deque[tuple[float, Callable[[], None]]] = collections.deque()  # each with its time
        self.until_end = contextlib.ExitStack()

    @property
    def patience(self) -> float:
        return settings.peer_timeout()

    @property
    def timeout(self) -> float:
        """The default group's, as the script has set it."""
        return own_timeout(world) if (world := dist.group.WORLD) else math.inf

    @staticmethod
    def current() -> "Job | None":
        """None where there is nobody to agree with, or the process group is that of a parent process."""
        if dist.group.WORLD is not _membership.world:
            _membership.renew()
        return _membership.job

    def post_positions(self) -> None:
        """Tell the other members of each group that this rank waits, and how far its programs have come."""
        for history in list(self.histories.values()):
            if history.identity and history.position > self.position_of_peers(history):
                (self.keys / "channels" / history.identity).post("position", history.position)

    def run_due_chores(self) -> None:
        while self.chores and self.chores[0][0] <= time.monotonic():
            self.chores.popleft()[1]()

    def position_of_peers(self, history: History) -> int:
        return (self.keys / "channels" / history.identity).count("position")

    def polls(self) -> Iterator[float]:
        """Yields the seconds since the first poll. Polls grow sparser with time, and with the size of the job."""
        started = time.monotonic()
        while True:
            yield (elapsed := time.monotonic() - started)
            process.pause(min(0.1, 0.001 + elapsed / 10) * max(1, self.world_size / _RANKS_PER_POLL_STEP))

    @contextlib.contextmanager
    def beating(self, *more: Keys) -> Iterator[None]:
        """Tell the job, and the ranks that wait at `more`, that this rank is at work."""
        stop, interval = threading.Event(), min(1.0, self.patience / 5)
        deadline = time.monotonic() + LONGEST_COMPILE  # a trace may hang

        def beat() -> None:
            while not stop.wait(interval) and time.monotonic() < deadline:
                with contextlib.suppress(LostStore):  # the working thread meets it too
                    for keys in (self.keys, *more):
                        keys.add("heartbeat")

        thread = threading.Thread(target=beat, name="onerank-heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


class _Membership:
    """The default process group as this process last saw it, and its job."""

    def __init__(self) -> None:
        self.world: dist.ProcessGroup | None = None
        self.job: Job | None = None
        self._lock = threading.RLock()
        self._last_end = 0.0

    def renew(self) -> None:
        with self._lock:
            if (world := dist.group.WORLD) is self.world:
                return
            self.end()
            if world is not None:
                endings.watch_groups()
                is_alone = dist.get_world_size() == 1 or dist.get_backend() == "fake"
                if not (is_alone or process.is_inherited(world) or torch.utils.data.get_worker_info()):
                    self.job = _join(max(process_start(), self._last_end))
            self.world = world

    def end(self) -> None:
        with self._lock:
            job, self.job, self.world = self.job, None, None
        if job:
            self._last_end = time.time()
            job.until_end.close()

    def after_fork(self) -> None:
        """The job's threads and sockets are the parent's."""
        self._lock, self.job = threading.RLock(), None


def _join(not_before: float) -> Job:
    # By the group's timeout, a plain collective with the Store's host would have raised.
    connection = StoreConnection(default_store(), lambda: max(SHORTEST_SILENCE, min(job.patience, job.timeout)))
    job: Job = Job(connection, dist.get_rank(), dist.get_world_size(), not_before)
    job.until_end.callback(connection.close)
    job.until_end.callback(job.chores.clear)
    return job


@endings.before_a_group_ends
def _end_job(group: dist.ProcessGroup) -> None:
    if group is _membership.world:
        # Any other Store may have ended already, and PyTorch would print a stack trace for the request.
        if (job := _membership.job) and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            with contextlib.suppress(LostStore):
                for _, chore in list(job.chores):
                    chore()
        _membership.end()


_membership = _Membership()
atexit.register(_membership.end)
os.register_at_fork(after_in_child=_membership.after_fork)


class Heartbeat:
    """Watches one by this process's own clock."""

    def __init__(self, keys: Keys) -> None:
        self._keys, self._beats, self._heard = keys, -1, time.monotonic()

    def silence(self) -> float:
        if (beats := self._keys.count("heartbeat")) != self._beats:
            self._beats, self._heard = beats, time.monotonic()
        return time.monotonic() - self._heard
