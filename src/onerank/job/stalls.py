"""A collective or a message that does not end: when its time is up, and which rank it waits for."""

import contextlib
import time

from onerank._torch import meshes
from onerank._torch.nccl import Unfinished
from onerank.job.connection import LostStore
from onerank.job.job import Heartbeat, Job
from onerank.job.patience import SHORTEST_SILENCE, own_seconds
from onerank.report import name_ranks

_POLLS = 16  # within one timeout
_SKEW = 2.0  # seconds, between ranks that began to wait together


class Stall:
    def __init__(self, job: Job, operation: Unfinished, since: float) -> None:
        self._job, self.operation, self._since = job, operation, since
        self._limit = max(own_seconds(operation.timeout), SHORTEST_SILENCE)
        self._keys = job.keys / "stalls" / operation.group / operation.number
        self._heartbeat, self._silence, self._next_poll = Heartbeat(job.keys), 0.0, 0.0
        self._is_listed = self._has_posted_positions = False
        self._waiting = {job.rank}  # the members that are known to have come

    @property
    def is_nearly_over(self) -> bool:
        return self._silence > self._limit - max(_SKEW, 2 * self._limit / _POLLS)

    def has_expired(self) -> bool:
        now = time.monotonic()
        try:
            if now - self._since > SHORTEST_SILENCE and not self._has_posted_positions:
                self._has_posted_positions = True
                self._job.post_positions()
            if now >= self._next_poll:
                self._next_poll = now + self._limit / _POLLS
                self._poll()
        except LostStore:  # no rank can tell of a compile, nor of itself
            self._silence, self._waiting = now - self._since, set()
        return self._silence > self._limit

    def _poll(self) -> None:
        self._silence = self._heartbeat.silence()
        if self.operation.is_message:
            return
        if not self._is_listed:
            self._is_listed = True
            self._keys.append("ranks", self._job.rank)
        if self.is_nearly_over:
            self._waiting.update(self._keys.entries("ranks"))

    def describe(self) -> str:
        operation = self.operation
        if operation.peer is not None:
            absent = {operation.peer}
        else:
            absent = set(meshes.members_of(operation.group)) - self._waiting
        if not self._waiting and len(absent - {self._job.rank}) > 1:
            who = "The Store does not answer either, so its host, which is usually rank 0, is missing"
        elif absent := absent - {self._job.rank}:
            who = f"It waited for {name_ranks(absent)}"
        else:
            who = "Every member had begun it"
        return (
            f"{operation.name} on group {operation.group!r} timed out after {own_seconds(operation.timeout):g} s, in "
            f"which no rank was compiling. {who}."
        )

    def close(self) -> None:
        if self._is_listed and not self.is_nearly_over:  # else a peer may still read the list
            with contextlib.suppress(LostStore):
                self._keys.delete("ranks")
