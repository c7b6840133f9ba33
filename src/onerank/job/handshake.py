"""Before a program first runs, the members of each of its groups show that they are ready and that they agree.

It goes through the Store, so that no rank sits in a collective while another compiles. The first time that a set of
ranks communicates, all must come. Later a member may hold its program already, and then never looks at the Store.

Ranks exchange only counts and hashes. One of them reads the list of ranks, and only to explain a failure.
"""

import dataclasses
import itertools
import uuid
from collections.abc import Callable
from typing import Any

from onerank.errors import Error
from onerank.job.channels import Channel
from onerank.job.in_parts import InParts
from onerank.job.job import Heartbeat
from onerank.job.rendezvous import Rendezvous
from onerank.program.program import digest
from onerank.report import name_ranks

_LAST_CHANCE = 3.0  # seconds, before an earlier failure of this call is taken to be why a member is absent
GRACE = 5.0  # for members to come with a schedule that these ranks have never run
_FIX = "Every member of a group must call the same collectives in the same order, so move it out of the branch."


@dataclasses.dataclass(frozen=True)
class _Side:
    """What some ranks are about to send."""

    schedule: list[str]
    lines: list[str]
    buckets: list[int]
    ends_step: str  # its name, if these are all of that step's collectives

    def first_mismatch(self, other: "_Side") -> int | None:
        pairs = itertools.zip_longest if self.ends_step and self.ends_step == other.ends_step else zip
        return next(
            (at for at, (ours, theirs) in enumerate(pairs(self.schedule, other.schedule)) if ours != theirs), None
        )

    def describe(self, at: int, ranks: list[int]) -> str:
        call = f"{self.schedule[at]} ({self.lines[at]})" if at < len(self.schedule) else "missing"
        return f"on {name_ranks(ranks)} it is {call}"


def _mismatch(at: int, *calls: str) -> str:
    return f"The ranks' collectives do not match. The first mismatch is collective {at + 1}: {'; '.join(calls)}. {_FIX}"


class _Attempt:
    """This rank's part in settling one channel. The verdict, posted once, is the same for every member."""

    def __init__(self, rendezvous: Rendezvous, channel: Channel, needs_everyone: bool, patience: float) -> None:
        self._patience = patience
        self._rendezvous, self._job, self.channel = rendezvous, rendezvous.job, channel
        self.is_first = not channel.history.identity
        self.needs_everyone = needs_everyone or self.is_first
        self._side = _Side(
            channel.schedule,
            [each.line for each in channel.calls],
            channel.buckets,
            rendezvous.step * channel.is_complete,
        )
        self._hash = digest([self._side.schedule, self._side.buckets])
        self._home = self._job.keys / "channels" / (channel.history.identity or channel.id)
        if rendezvous.depth:  # a member may still wait to run the enclosing call whole
            self._home /= f"depth {rendezvous.depth}"
        self._own, self._number, self._has_confirmed = f"rank {self._job.rank}", 0, False
        self.is_settled = False

    def post(self) -> None:
        history, self._has_confirmed = self.channel.history, False
        self._keys = self._home / history.position / history.errors
        while self.is_first:  # an interrupted run of this job may have left keys, which no name tells from ours
            self._number = self._home.count("attempt")
            self._keys = self._home / self._number
            if not self._keys.peek("verdict") and self._keys.add(self._own) == 1:
                break
            self._home.advance("attempt", self._number)
        keys = self._keys
        keys.add("present")
        if keys.add(f"with {self._hash}") == 1:
            keys.post(f"side {self._hash}", dataclasses.astuple(self._side))
            keys.append("hashes", self._hash)
        keys.append("ranks", [self._job.rank, self._hash])
        if keys.add("posted") == len(self.channel.members):
            self.decide()

    def decide(self) -> None:
        """Among the ranks that have posted."""
        verdict: dict[str, Any] = {"identity": uuid.uuid4().hex[:12], "may_bucket": self.channel.may_bucket}
        if len(hashes := self._keys.entries("hashes")) > 1:
            sides = {each: _Side(*found) for each in hashes if (found := self._keys.peek(f"side {each}"))}
            for pair in itertools.combinations(sides.items(), 2):
                (_, first), (_, second) = pair
                if (at := first.first_mismatch(second)) is not None:
                    posts = sorted(self._keys.entries("ranks"))
                    calls = (side.describe(at, [rank for rank, its in posts if its == each]) for each, side in pair)
                    return self.give_up(_mismatch(at, *calls))
                verdict["may_bucket"] &= all(ours == theirs for ours, theirs in zip(first.buckets, second.buckets))
        self._keys.post_first("verdict", verdict)

    def give_up(self, message: str) -> None:
        if self._keys.post_first("verdict", {"error": message}) == {"error": message}:
            self._rendezvous.announce(Error(message))

    def poll(self, may_confirm: bool) -> None:
        if self.is_settled:
            return
        is_void = self.is_first and self._home.count("attempt") != self._number
        verdict = self._keys.peek("verdict")
        if verdict and "error" in verdict:
            error = Error(verdict["error"])
            error.is_announced = True  # type: ignore[attr-defined]
            raise error
        if verdict and self.is_first and may_confirm and not self._has_confirmed:  # which a dead rank cannot do
            self._has_confirmed = bool(self._keys.add("confirmed"))
        if verdict and (not self.is_first or self._keys.count("confirmed") >= len(self.channel.members)):
            self.channel.history.identity = self.channel.history.identity or verdict["identity"]
            self.channel.history.may_bucket[self.channel.outline] = verdict["may_bucket"]
            self.is_settled = True
        elif is_void:
            self.post()

    def look_into_absence(self, silence: float) -> None:
        """No rank is at work on this call, and some member has not posted."""
        channel, job = self.channel, self._job
        without = self._rendezvous.keys.peek("without collectives")
        if without in channel.members and self.is_first and not self._keys.peek(f"rank {without}"):
            self.give_up(_mismatch(0, self._side.describe(0, [job.rank]), f"on rank {without} it is missing"))
        elif not self.needs_everyone:
            if silence >= (self._patience if channel.outline in channel.history.may_bucket else GRACE):
                self.decide()
        elif (lost := sorted(job.lost.intersection(channel.members))) and silence > job.patience:
            self.give_up(
                f"{name_ranks(lost)} stopped answering for {job.patience:g} s (ONERANK_PEER_TIMEOUT) before this "
                "step could run, and so is dead or frozen. Restart the job."
            )
        elif silence > max(channel.timeout, job.patience) and self._keys.post_first("explainer", job.rank) == job.rank:
            absent = set(channel.members) - {rank for rank, _ in self._keys.entries("ranks")}
            self.give_up(
                f"{name_ranks(absent) if absent else 'A rank'} did not reach a compiled step with this one's "
                "collectives within "
                f"{silence:.0f} s. The first is {channel.schedule[0]} ({channel.calls[0].line}). Every member of the "
                "group must call the step."
            )

    def withdraw(self, is_error: bool) -> None:
        """This rank will not run, so the next call must start afresh on every member."""
        self.channel.history.errors += is_error
        if self.is_first:
            self.channel.history.identity = ""
            self._home.advance("attempt", self._number)

    def leave(self) -> None:
        keys = self._keys
        keys.delete(self._own)
        if keys.add("present", -1) <= 0:
            keys.delete(*(f"{kind} {each}" for each in keys.entries("hashes") for kind in ("with", "side")))
            keys.delete("hashes", "ranks", "posted", "confirmed", "explainer", "verdict", "present")


def shake_hands(
    rendezvous: Rendezvous,
    channels: list[Channel],
    needs_everyone: bool,
    patience: float,
    follow: Callable[[bool], None],
) -> None:
    """Returns once this rank may run. `follow` raises `InParts` if a member has chosen that.

    Absent members get `patience` seconds to choose, even for a schedule that these ranks have run before.
    """
    job, attempts = rendezvous.job, []
    members = {rank for channel in channels for rank in channel.members}
    rendezvous.arrive()
    try:
        follow(False)
        # They settle one mesh dimension after another, so no rank runs while a member's member may still leave.
        for channel in sorted(channels, key=lambda each: (each.members[1] - each.members[0], each.members)):
            (attempt := _Attempt(rendezvous, channel, needs_everyone, patience)).post()
            attempts.append(attempt)
        rendezvous.leave()
        heartbeat = Heartbeat(job.keys)
        for _ in job.polls():
            silence = heartbeat.silence()
            is_quiet = not rendezvous.busy_ranks() or silence > job.patience
            follow(is_quiet and silence >= GRACE)
            for at, attempt in enumerate(attempts):
                attempt.poll(may_confirm=all(each.is_settled for each in attempts[:at]))
            # Waiting for the others' verdicts too lets a mismatch stop even the ranks whose own groups agree.
            is_settled = all(each.is_settled for each in attempts)
            rendezvous.raise_any_failure(() if is_settled else members)
            if is_quiet and is_settled:
                return
            for attempt in (each for each in attempts if is_quiet and not each.is_settled):
                if silence > _LAST_CHANCE:
                    rendezvous.raise_earlier_failure()
                attempt.look_into_absence(silence)
    except BaseException as error:
        if is_error := not isinstance(error, InParts):
            rendezvous.announce(error)
        for attempt in attempts:
            attempt.withdraw(is_error)
        raise
    finally:
        for attempt in attempts:
            attempt.leave()
