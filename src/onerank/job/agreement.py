"""Ranks that communicate in a step agree on whether it runs in parts, since a program sends other messages than eager.

A rank that leaves a step's programs says so in the Store, once. Those that would communicate with it follow, and from
then on none of them runs a program of that step which communicates. So no later call needs the Store.
"""

import contextlib
from collections.abc import Iterable

from onerank.job.channels import Channel
from onerank.job.connection import LostStore
from onerank.job.in_parts import InParts
from onerank.job.job import Heartbeat, Job
from onerank.job.rendezvous import Rendezvous
from onerank.program.program import Verdict
from onerank.report import name_ranks, spans


class Agreement:
    """This rank's part in it, for one step. Each side writes before it reads, so at least one sees the other."""

    def __init__(self, job: Job, label: str) -> None:
        job.steps[label] += 1
        self.job, self._label, self._keys = job, label, job.keys / "parts" / label / job.steps[label]
        self._namesakes = job.keys / "parts" / label  # a rank may have made more steps of this function than its peers
        self._entered: set[str] = set()  # the channels on which it has run programs
        self._left: set[int] = set()
        self._verdict: Verdict | None = None  # once this rank has left
        self.left_plainly = False  # the first rank to leave was within a plain call, so no rank compiles its parts

    @property
    def communicates(self) -> bool:
        return bool(self._entered)

    @property
    def has_left(self) -> bool:
        return self._verdict is not None

    def allows_trial(self) -> bool:
        """Not where peers may already be compiling this call's parts, whose collectives differ from plain ones."""
        with contextlib.suppress(LostStore):
            return not self.has_left and (self.communicates or self._keys.peek("is plain") is not False)
        return not self.has_left

    def follow(self, channels: Iterable[Channel], is_overdue: bool = False) -> None:
        """Raises `InParts` if a member of one of the channels has left. It `is_overdue` once a member stays away."""
        if self._verdict:
            raise InParts(self._verdict)
        is_doubtful = is_overdue and not self.communicates
        left = self._ranks_left() | set(self._namesakes.entries("ranks") if is_doubtful else ())
        if gone := left and left & {rank for channel in channels for rank in channel.members}:
            cause = self._keys.peek("cause") or self._namesakes.peek("cause")
            raise InParts(Verdict(f"{cause} [on {name_ranks(gone)}, with which this rank communicates]"))

    def enter(self, channels: list[Channel]) -> None:
        """Before a program runs. Raises `InParts` if it must not."""
        if channels and (self._verdict or not self._entered.issuperset(each.id for each in channels)):
            for channel in () if self._verdict else channels:
                if self._keys.add(f"entered {channel.id}") == 1:
                    self._keys.append("entered", [channel.id, spans(channel.members), channel.timeout])
            self.follow(channels)
            self._entered.update(each.id for each in channels)

    def leave(self, verdict: Verdict, is_plain: bool = False) -> bool:
        """Before a call runs in parts, or communicates if it `is_plain`. False if a member has gone on otherwise."""
        try:
            return self.has_left or self._leave(verdict, is_plain)
        except LostStore:
            if self.communicates:
                raise
            self._verdict = verdict  # no member can run a program with this rank, for want of a handshake
            return True

    def _leave(self, verdict: Verdict, is_plain: bool) -> bool:
        self.left_plainly = self._keys.post_first("is plain", is_plain)
        if is_plain and not self.left_plainly:
            return False
        for keys in (self._keys, self._namesakes):
            keys.post_first("cause", verdict.cause)
            keys.append("ranks", self.job.rank)
        self._keys.add("count")
        for channel, runs, timeout in self._keys.entries("entered"):
            members = {rank for first, last in runs for rank in range(first, last + 1)}
            if self.job.rank in members and not self._all_leave(channel, members, timeout):
                return False
        after_error = f"Ranks that communicate in it had to run an earlier call in parts, for this: {verdict.cause}"
        self._verdict = Verdict(after_error) if verdict.is_error else verdict
        # A peer that still compiles must not be waited for in a collective, which may time out.
        rendezvous, heartbeat = Rendezvous(self.job, self._label), Heartbeat(self.job.keys)
        for _ in self.job.polls():
            if not rendezvous.busy_ranks() or heartbeat.silence() > self.job.patience:
                break
        return True

    def _all_leave(self, channel: str, members: set[int], timeout: float) -> bool:
        history, heartbeat = self.job.histories[channel], Heartbeat(self.job.keys)
        for _ in self.job.polls():
            if self._keys.count("count") >= self.job.world_size or members <= self._ranks_left():
                return True
            if self.job.position_of_peers(history) > history.position or heartbeat.silence() > timeout:
                break
        return False

    def _ranks_left(self) -> set[int]:
        if self._keys.count("count") > len(self._left):
            self._left = set(self._keys.entries("ranks"))
        return self._left
