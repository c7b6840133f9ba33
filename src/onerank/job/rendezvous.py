"""The ranks that miss on the same call of the same step: how many are still at work, and whether one has failed."""

import contextlib
import time
from typing import Any

from onerank.errors import Error, error_like, kind_of
from onerank.job.connection import LostStore
from onerank.job.job import Job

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
            with contextlib.suppress(LostStore):
                self.keys.delete(f"busy {self.job.rank}")
                if self.keys.add("busy", -1) <= 0:
                    self.keys.delete("busy")

    @property
    def age(self) -> float:
        return time.monotonic() - (self._arrived_at or time.monotonic())

    def busy_ranks(self) -> int:
        return max(0, self.keys.count("busy"))

    def announce(self, error: BaseException, stops_all: bool = False) -> None:
        """Let the ranks that wait for this one in this call raise its error, if that is onerank's own.

        After any other, such as the step's for a bad batch, they wait for this rank's next call as they would in eager.
        """
        with contextlib.suppress(LostStore):
            if isinstance(error, Error) and error.concerns_peers:
                error.concerns_peers = False
                note = failure_note(self.job.rank, error) | {"call": self.keys.prefix, "stops_all": stops_all}
                self.job.keys.post(f"failure/{self.job.keys.add('failures')}", note | {"time": time.time()})
        self.leave()

    def raise_any_failure(self, is_waiting: bool) -> None:
        """Of a rank in this call, since this one arrived. One that `is_waiting` for nobody need not share it."""
        while self._failures < self.job.keys.count("failures") and (
            note := self.job.keys.peek(f"failure/{self._failures + 1}")
        ):
            self._failures += 1
            if note["call"] == self.keys.prefix and (is_waiting or note.get("stops_all")):
                raise_failure(note)

    def raise_earlier_failure(self) -> None:
        """For a rank that came after the call had failed, and waits in vain. The Store may outlive a job's restart."""
        for number in range(self._failures, max(0, self._failures - _RECENT_FAILURES), -1):
            note = self.job.keys.peek(f"failure/{number}")
            if note and note["call"] == self.keys.prefix and note["time"] > self.job.not_before:
                raise_failure(note)


def failure_note(rank: int, error: Error) -> dict[str, Any]:
    return {"kind": kind_of(error), "message": f"{str(error)[:20_000]} [raised on rank {rank}]", "rank": rank}


def raise_failure(note: dict[str, Any]) -> None:
    error = error_like(note["kind"], note["message"])
    error.concerns_peers = False
    raise error
