"""This process's part in a job. All that it remembers of the job ends with the default process group."""

import collections
import contextlib
import dataclasses
import threading
import time
import uuid
import weakref
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from onerank import process, settings
from onerank._torch.meshes import default_store
from onerank.job.store import Keys

_RANKS_PER_POLL_STEP = 1024


@dataclasses.dataclass
class History:
    """Of the collectives among one set of ranks."""

    identity: str = ""  # which those ranks made up together, so that no earlier run's keys can pass for theirs
    position: int = 0  # how many have run
    errors: int = 0
    may_bucket: dict[str, bool] = dataclasses.field(default_factory=dict)  # by each schedule that they have run


class Job:
    _by_group: ClassVar[weakref.WeakKeyDictionary[Any, "Job"]] = weakref.WeakKeyDictionary()

    def __init__(self, store: Any, rank: int, world_size: int) -> None:
        self.keys, self.rank, self.world_size = Keys(store, "onerank"), rank, world_size
        self.incarnation = uuid.uuid4().hex[:12]  # tells this process from an earlier one of its rank
        self.calls: collections.Counter[str] = collections.Counter()  # of each step function
        self.steps: collections.Counter[str] = collections.Counter()  # how many have been made of each
        self.histories: dict[str, History] = collections.defaultdict(History)
        self.taken: set[str] = set()  # the claims whose programs it has had
        self.finished_with: set[str] = set()  # the claims that it has told so
        self.lost: set[int] = set()

    @property
    def patience(self) -> float:
        return settings.peer_timeout()

    @property
    def is_current(self) -> bool:
        return (world := dist.group.WORLD) is not None and self._by_group.get(world) is self

    @classmethod
    def current(cls) -> "Job | None":
        """None where there is nobody to agree with, or the process group is that of a parent process."""
        if (world := dist.group.WORLD) is None or process.is_inherited(world) or torch.utils.data.get_worker_info():
            return None
        if world not in cls._by_group:
            if dist.get_world_size() == 1 or dist.get_backend() == "fake":
                return None
            cls._by_group[world] = cls(default_store(), dist.get_rank(), dist.get_world_size())
        return cls._by_group[world]

    def post_position(self, history: History) -> None:
        """Tell the other members that this rank waits within a program."""
        (self.keys / "channels" / history.identity).post("position", history.position)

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

        def beat() -> None:
            with contextlib.suppress(dist.DistError):  # the working thread meets it too
                while not stop.wait(interval):
                    for keys in (self.keys, *more):
                        keys.add("heartbeat")

        thread = threading.Thread(target=beat, name="onerank-heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


class Heartbeat:
    """Watches one by this process's own clock."""

    def __init__(self, keys: Keys) -> None:
        self._keys, self._beats, self._heard = keys, -1, time.monotonic()

    def silence(self) -> float:
        if (beats := self._keys.count("heartbeat")) != self._beats:
            self._beats, self._heard = beats, time.monotonic()
        return time.monotonic() - self._heard
