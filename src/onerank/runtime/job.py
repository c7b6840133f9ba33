"""This process's line to the other ranks: the job's c10d Store, which is polled and never blocked on."""

import collections
import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator
from typing import Any, ClassVar

import torch.distributed as dist

from onerank import settings
from onerank._torch.meshes import default_store
from onerank.errors import Error

_CHUNK_BYTES = 4 * 2**20  # the Store refuses a value over 8 MiB
_RANKS_PER_POLL_STEP = 1024


class Keys:
    """The Store's keys under one prefix."""

    def __init__(self, store: Any, prefix: str) -> None:
        self._store, self.prefix = store, prefix

    def __truediv__(self, name: object) -> "Keys":
        return Keys(self._store, f"{self.prefix}/{name}")

    def count(self, name: str, step: int = 0) -> int:
        return self._store.add(f"{self.prefix}/{name}", step)

    def post(self, name: str, value: Any) -> None:
        self._store.set(f"{self.prefix}/{name}", json.dumps(value))

    def post_first(self, name: str, value: Any) -> Any:
        """Post unless another rank has, and return the value that stands."""
        return json.loads(self._store.compare_set(f"{self.prefix}/{name}", "", json.dumps(value)))

    def peek(self, name: str) -> Any:
        key = f"{self.prefix}/{name}"
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def append(self, name: str, value: Any) -> None:
        self._store.append(f"{self.prefix}/{name}", json.dumps(value) + "\n")

    def entries(self, name: str) -> list[Any]:
        key = f"{self.prefix}/{name}"
        return list(map(json.loads, self._store.get(key).splitlines())) if self._store.check([key]) else []

    def post_bytes(self, name: str, data: bytes) -> None:
        starts = range(0, len(data), _CHUNK_BYTES)
        for number, start in enumerate(starts):
            self._store.set(f"{self.prefix}/{name}/{number}", data[start : start + _CHUNK_BYTES])
        self.post(name, len(starts))

    def fetch_bytes(self, name: str) -> bytes:
        self.count(f"{name}/fetches", 1)
        return b"".join(self._store.get(f"{self.prefix}/{name}/{number}") for number in range(self.peek(name)))


class Job:
    # These outlive a process group, as keys in torchrun's Store do.
    calls: ClassVar[collections.Counter[str]] = collections.Counter()  # of each step function
    runs: ClassVar[collections.Counter[str]] = collections.Counter()  # on each set of ranks
    taken: ClassVar[set[str]] = set()  # the claims whose outcome this process has already acted on

    def __init__(self) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.keys = Keys(default_store(), f"onerank/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}")
        self.patience = settings.peer_timeout()

    @staticmethod
    def current() -> "Job | None":
        """None where there is nobody to agree with."""
        if not dist.is_initialized() or dist.get_world_size() == 1 or dist.get_backend() == "fake":
            return None
        return Job()

    def polls(self) -> Iterator[float]:
        """Yields the seconds since the first poll. Polls grow sparser with time, and with the size of the job."""
        started = time.monotonic()
        while True:
            yield (elapsed := time.monotonic() - started)
            time.sleep(min(0.1, 0.001 + elapsed / 10) * max(1, self.world_size / _RANKS_PER_POLL_STEP))

    @contextlib.contextmanager
    def beating(self, claim: Keys) -> Iterator[None]:
        """Tell the ranks that wait on this claim, and the job as a whole, that a compile is under way."""
        stop = threading.Event()

        def beat() -> None:
            with contextlib.suppress(dist.DistError):  # the compiling thread meets it too
                while True:
                    claim.count("heartbeat", 1)
                    self.keys.count("heartbeat", 1)
                    if stop.wait(min(1.0, self.patience / 5)):
                        return

        thread = threading.Thread(target=beat, name="onerank-heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


class Heartbeat:
    """Watches a heartbeat by this process's own clock."""

    def __init__(self, keys: Keys) -> None:
        self._keys, self._beats, self._heard = keys, -1, time.monotonic()

    def silence(self) -> float:
        if (beats := self._keys.count("heartbeat")) != self._beats:
            self._beats, self._heard = beats, time.monotonic()
        return time.monotonic() - self._heard


@contextlib.contextmanager
def explaining_lost_store() -> Iterator[None]:
    try:
        yield
    except (dist.DistNetworkError, dist.DistStoreError) as error:
        raise Error(f"The job's Store no longer answers, so the process that hosts it has died: {error}") from error
