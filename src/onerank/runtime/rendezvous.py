"""The ranks that miss on the same call of the same step, and so wait for one another before they run."""

import contextlib
import itertools
import time

import torch.distributed as dist

from onerank.errors import error_like, kind_of
from onerank.runtime.job import Job

# A rank need not call a step at all, so nobody waits long for one that is not known to be needed.
_GRACE = 5.0
_GRACE_WHEN_ALL_ARE_BUSY = 0.5


class Rendezvous:
    def __init__(self, job: Job, step: str, key: str) -> None:
        self.job, self._key = job, key
        # A rank may have made calls that the others did not, so a rendezvous under this number may be long over.
        self.call = job.keys / "calls" / step / Job.calls[step]
        self.keys = next(keys for keys in map(self.call.__truediv__, itertools.count()) if not keys.peek("over"))
        self._arrived_at: float | None = None
        self._is_busy = False
        self._times_all_busy = 0

    def arrive(self) -> None:
        if self._arrived_at is not None:
            return
        self._arrived_at, self._is_busy = time.monotonic(), True
        self.keys.append("ranks", [self.job.rank, self._key[:8]])
        self.keys.count("arrived", 1)
        self._times_all_busy = self.job.keys.count("all busy")
        if self.job.keys.count("busy", 1) == self.job.world_size:
            self.job.keys.count("all busy", 1)

    def leave(self) -> None:
        if self._is_busy:
            self._is_busy = False
            self.job.keys.count("busy", -1)

    def is_full(self, expected: int = 0) -> bool:
        """Whether everyone who is likely to come is here. For `expected` ranks it is worth waiting longer."""
        assert self._arrived_at is not None
        arrived, waited = self.keys.count("arrived"), time.monotonic() - self._arrived_at
        if arrived >= self.job.world_size or waited > (self.job.patience if arrived < expected else _GRACE):
            return True
        # Pipeline stages call different steps. Once every rank has been seen in some rendezvous, none is on its way.
        return waited > _GRACE_WHEN_ALL_ARE_BUSY and self.job.keys.count("all busy") != self._times_all_busy

    def end(self) -> None:
        self.keys.post("over", True)

    def attendees(self) -> dict[int, str]:
        """The start of each attending rank's key."""
        return dict(self.keys.entries("ranks"))

    def announce(self, error: BaseException) -> None:
        """Let the ranks that wait for this one raise its error."""
        with contextlib.suppress(dist.DistError):
            self.call.post("last failure", self.keys.post_first("failure", failure_note(self.job.rank, error)))
            self.end()
            self.leave()

    def raise_any_failure(self) -> None:
        if failure := self.keys.peek("failure"):
            raise_failure(failure)

    def raise_earlier_failure(self) -> None:
        """For a rank that came after the rendezvous had failed, and waits in vain for the others."""
        if failure := self.call.peek("last failure"):
            raise_failure(failure)


def failure_note(rank: int, error: BaseException) -> dict[str, str]:
    message = str(error) if isinstance(error, Exception) else f"it was interrupted ({type(error).__name__})"
    return {"kind": kind_of(error), "message": f"{message[:20_000]} [raised on rank {rank}]"}


def raise_failure(note: dict[str, str]) -> None:
    raise error_like(note["kind"], note["message"])
