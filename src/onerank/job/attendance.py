"""One rank's part in the handshake of one set of ranks.

Ranks exchange only counts and hashes. One of them reads the list of ranks, and only to explain a failure.
"""

import dataclasses
import itertools
import uuid
from typing import Any

from onerank.errors import Error
from onerank.job.channels import Channel
from onerank.job.rendezvous import Rendezvous
from onerank.program.program import digest
from onerank.report import name_ranks

_SHORTEST_LIMIT = 10.0  # seconds, since a first call starts with imports
_FIX = "Every member of a group must call the same collectives in the same order, so move it out of the branch."


@dataclasses.dataclass(frozen=True)
class _Side:
    """What some ranks are about to send."""

    schedule: list[str]
    lines: list[str]
    buckets: list[int]
    ends_step: str  # its name, if these are all of that step's collectives
    place: int = 0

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


class Attendance:
    """This rank's part in settling one channel. The verdict, posted once, is the same for every member."""

    def __init__(self, rendezvous: Rendezvous, channel: Channel, place: int, patience: float) -> None:
        """`place` is the channel's among those of the program, in the order of their first collectives."""
        self._rendezvous, self._job, self.channel = rendezvous, rendezvous.job, channel
        self.is_first = not channel.history.identity
        self._needs_everyone = self.is_first or (bool(channel.derivatives) and not channel.is_known)
        # Members that are within their programs must not time out meanwhile.
        self._patience = min(patience, channel.timeout / 2, self._job.timeout / 2)
        self._side = _Side(
            channel.schedule,
            [each.line for each in channel.calls],
            channel.buckets,
            rendezvous.step * channel.is_complete,
            place,
        )
        self._hash = digest([self._side.schedule, self._side.buckets, place])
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
                    return self.give_up(_mismatch(at, *calls), stops_all=True)
                verdict["may_bucket"] &= all(ours == theirs for ours, theirs in zip(first.buckets, second.buckets))
            verdict["is_out_of_order"] = len({each.place for each in sides.values()}) > 1
        self._keys.post_first("verdict", verdict)

    def give_up(self, message: str, stops_all: bool = False) -> None:
        verdict = self._keys.post_first("verdict", {"error": message})
        if "error" not in verdict:  # some member has posted, and then never confirmed
            self._keys.post("verdict", verdict := {"error": message})
        if verdict == {"error": message}:
            self._rendezvous.announce(Error(message), stops_all)

    def poll(self, is_next: bool) -> None:
        """It `is_next` once the program's earlier channels have settled."""
        if self.is_settled:
            return
        is_void = self.is_first and self._home.count("attempt") != self._number
        verdict = self._keys.peek("verdict")
        if verdict and "error" in verdict:
            error = Error(verdict["error"])
            error.concerns_peers = False
            raise error
        if verdict and self.is_first and (is_next or verdict.get("is_out_of_order")) and not self._has_confirmed:
            self._keys.append("confirmers", self._job.rank)
            self._has_confirmed = bool(self._keys.add("confirmed"))  # which a dead rank cannot do
        if verdict and (not self.is_first or self._keys.count("confirmed") >= len(self.channel.members)):
            self.channel.history.identity = self.channel.history.identity or verdict["identity"]
            self.channel.history.may_bucket[self.channel.outline] = verdict["may_bucket"]
            self.is_settled = True
        elif is_void:
            self.post()

    def may_be_put_off(self, silence: float) -> bool:
        """Whether absent members may be waiting for a message that the program sends first, or for its result."""
        if not (self.is_first and self.channel.is_late):
            return False
        if silence > min(self._job.patience, self.channel.timeout / 10, self._job.timeout / 10):
            self._keys.post("put off", True)  # so that each later stage of a pipeline need not wait as long again
        return bool(self._keys.peek("put off"))

    def look_into_absence(self, silence: float, is_next: bool) -> None:
        """No rank is at work on this call, and some member has not posted."""
        channel, job = self.channel, self._job
        without = self._rendezvous.keys.peek("without collectives")
        limit = max(channel.timeout, min(job.patience, _SHORTEST_LIMIT))
        if without in channel.members and self.is_first and not self._keys.peek(f"rank {without}"):
            self.give_up(_mismatch(0, self._side.describe(0, [job.rank]), f"on rank {without} it is missing"))
        elif not self._needs_everyone:
            if silence >= self._patience:
                self.decide()
        elif (lost := sorted(job.lost.intersection(channel.members))) and silence > job.patience:
            self.give_up(
                f"{name_ranks(lost)} stopped answering for {job.patience:g} s (ONERANK_PEER_TIMEOUT) before this "
                "step could run, and so is dead or frozen. Restart the job."
            )
        elif silence > limit and (is_next or not self._keys.peek("verdict")):
            is_explainer = self._keys.post_first("explainer", job.rank) == job.rank
            if is_explainer or silence > limit + job.patience:
                self._name_the_absent(silence)

    def _name_the_absent(self, silence: float) -> None:
        channel, keys = self.channel, self._keys
        absent = set(channel.members) - {rank for rank, _ in keys.entries("ranks")}
        if not absent and silence < channel.timeout + _SHORTEST_LIMIT:
            return  # a member may wait for another of its groups, and is then about to name who is missing there
        absent = absent or set(channel.members) - set(keys.entries("confirmers"))
        self.give_up(
            f"{name_ranks(absent)} did not reach a compiled step with this one's collectives within {silence:.0f} s. "
            f"The first is {channel.schedule[0]} ({channel.calls[0].line}). Every member of the group must call the "
            "step."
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
            keys.delete("hashes", "ranks", "posted", "confirmed", "confirmers", "put off")
            keys.delete("explainer", "verdict", "present")
