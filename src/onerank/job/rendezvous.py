"""The ranks that miss on the same call of the same step: how many are still at work, and whether one has failed."""

import contextlib
import time
from collections.abc import Collection
from typing import Any

import torch.distributed as dist

from onerank.errors import error_like, kind_of
from onerank.job.job import Job
from onerank.signature.code import process_start

_RECENT_FAILURES = 4  # that a rank which comes late looks through


class Rendezvous:
    """Ranks may have made unequal numbers of calls. They then miss each other here, which costs only time."""

    def __init__(self, job: Job, step: str, answers: tuple[int, ...] = (), depth: int = 0) -> None:
        """`depth` is the number of calls in parts that this one is within."""
        self.depth = depth
        self.job, self.step, self.is_first_call = job, step, job.calls[step] == 1 and not answers
        self.keys = job.keys / "calls" / step / job.calls[step]
        self._arrived_at: float | None = None
        self._is_busy = False
        self._failures = 0  # that it has looked at

    def arrive(self) -> None:
        if self._arrived_at is None:
            self._arrived_at, self._is_busy, self._failures = time.monotonic(), True, self.job.keys.count("failures")
            if self.keys.add(f"busy {self.job.rank}") == 1:  # else this rank still counts, from before a restart
                self.keys.add("busy")

    def leave(self) -> None:
        if self._is_busy:
            self._is_busy = False
            self.keys.delete(f"busy {self.job.rank}")
            if self.keys.add("busy", -1) <= 0:
                self.keys.delete("busy")

    @property
    def age(self) -> float:
        return time.monotonic() - (self._arrived_at or time.monotonic())

    def busy_ranks(self) -> int:
        return max(0, self.keys.count("busy"))

    def announce(self, error: BaseException) -> None:
        """Let the ranks that wait for this one raise its error."""
        with contextlib.suppress(dist.DistError):
            if not hasattr(error, "is_announced"):
                note = failure_note(self.job.rank, error) | {"call": self.keys.prefix, "time": time.time()}
                self.job.keys.post(f"failure/{self.job.keys.add('failures')}", note)
                error.is_announced = True  # type: ignore[attr-defined]
            self.leave()

    def raise_any_failure(self, needed: Collection[int]) -> None:
        """Since this rank arrived, of a rank in this call or of one that it needs."""
        while self._failures < self.job.keys.count("failures") and (
            note := self.job.keys.peek(f"failure/{self._failures + 1}")
        ):
            self._failures += 1
            if note["call"] == self.keys.prefix or note["rank"] in needed:
                raise_failure(note)

    def raise_earlier_failure(self) -> None:
        """For a rank that came after the call had failed, and waits in vain. The Store may outlive a job's restart."""
        for number in range(self._failures, max(0, self._failures - _RECENT_FAILURES), -1):
            note = self.job.keys.peek(f"failure/{number}")
            if note and note["call"] == self.keys.prefix and note["time"] > process_start():
                raise_failure(note)


def failure_note(rank: int, error: BaseException) -> dict[str, Any]:
    message = str(error) if isinstance(error, Exception) else f"it was interrupted ({type(error).__name__})"
    return {"kind": kind_of(error), "message": f"{message[:20_000]} [raised on rank {rank}]", "rank": rank}


def raise_failure(note: dict[str, Any]) -> None:
    error = error_like(note["kind"], note["message"])
    error.is_announced = True  # type: ignore[attr-defined]
    raise error
