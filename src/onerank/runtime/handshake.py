"""Before a program first runs, the members of each of its groups show that they are ready and that they agree.

It goes through the Store, so that no rank sits in a collective, under the watchdog, while another compiles.
"""

import itertools
import math
from typing import Any

from onerank._torch.meshes import timeout_of
from onerank.errors import Error
from onerank.program.program import CollectiveCall, Program, digest
from onerank.program.sources import WORLD, FlatMesh, NamedGroup
from onerank.report import name_ranks
from onerank.runtime.job import Heartbeat, Job, Keys
from onerank.runtime.rendezvous import Rendezvous
from onerank.signature.fit import Fit
from onerank.signature.position import evaluate, own_position

_LAST_CHANCE = 3.0  # seconds
_FIX = "Every member of a group must call the same collectives in the same order, so move it out of the branch."


class Channel:
    """A program's collectives among one set of ranks, whichever of their groups each uses."""

    def __init__(self, members: list[int], timeout: float) -> None:
        self.members, self.timeout, self.id = members, timeout, digest(members)
        self.groups: set[str] = set()
        self.schedule: list[str] = []
        self.lines: list[str] = []
        self.buckets: list[int | None] = []
        self.may_bucket = True

    def count_run(self) -> None:
        Job.runs[self.id] += 1

    def wire(self, bucketed: bool) -> str:
        """A hash of what is really sent."""
        starts = [self.buckets.index(each) if bucketed and each is not None else -1 for each in self.buckets]
        return digest([self.schedule, starts])


def channels_of(program: Program, fit: Fit) -> list[Channel]:
    topology, position = fit.signature.topology, own_position(fit.signature.topology)
    by_members: dict[tuple[int, ...], Channel] = {}
    by_group = {}
    for name, ref in program.groups.items():
        members, group = (
            sorted(position.members(ref)),
            topology.groups[ref.label] if isinstance(ref, NamedGroup) else None,
        )
        channel = by_members.setdefault(tuple(members), Channel(members, timeout_of(group or topology.groups[WORLD])))
        channel.groups.add(name)
        by_group[name] = channel, ref.name if isinstance(ref, FlatMesh) else topology.groups[ref.label].group_name
    for entry in program.collectives:
        if entry.op != "exchange":  # only two members take part, and the other may be outside any compiled step
            channel, group_name = by_group[entry.group]
            channel.schedule.append(f"{_describe(entry, fit.values)} on group {group_name!r}")
            channel.lines.append(entry.line)
            channel.buckets.append(entry.bucket)
    return [each for each in by_members.values() if each.schedule and len(each.members) > 1]


def _describe(entry: CollectiveCall, values: dict[str, Any]) -> str:
    def value(formula: str) -> Any:
        try:
            return evaluate(formula, values)
        except NameError:  # it depends on data
            return math.nan

    count, option = math.prod(map(value, entry.shape)), value(entry.option)
    size = "" if entry.op == "all_to_all_single" or math.isnan(count) else f"{count} x "  # splits may differ
    return f"{entry.op}{'' if option is None else f'({option})'} of {size}{entry.dtype}"


class _Attempt:
    """This rank's part in settling one channel. The verdict, posted once, is the same for every member."""

    def __init__(self, job: Job, channel: Channel) -> None:
        self._job, self.channel = job, channel
        self._home = job.keys / "channels" / channel.id
        attempts = (self._home / Job.runs[channel.id] / number for number in itertools.count())
        self._keys = next(each for each in attempts if not each.peek("void"))
        self._schedules: Keys = job.keys / "schedules"

    def post(self) -> None:
        channel, plain = self.channel, self.channel.wire(False)
        if self._schedules.count(f"{plain}/holders", 1) == 1:
            self._schedules.post(plain, [channel.schedule, channel.lines])
        self._keys.append("posts", [self._job.rank, plain, channel.wire(True)])
        if self._keys.count("posted", 1) == len(channel.members):
            self._decide(self._keys.entries("posts"))

    def verdict(self) -> dict[str, Any] | None:
        return self._keys.peek("verdict")

    def give_up(self, message: str) -> None:
        self._keys.post_first("verdict", {"error": message})

    def withdraw(self, message: str) -> None:
        """This rank will not run, even if the channel has agreed, so its next call must start afresh."""
        self.give_up(message)
        self._keys.post("void", True)

    def absent(self) -> list[int]:
        posted = {rank for rank, _, _ in self._keys.entries("posts")}
        return [rank for rank in self.channel.members if rank not in posted]

    def settle_with_the_running(self) -> None:
        """Members that have not missed are running a program they hold. Go ahead if it can be one that matches."""
        posts, absent = self._keys.entries("posts"), set(self.absent())
        for bucketed in (True, False):
            wire = self.channel.wire(bucketed)
            if all(wire in post[1:] for post in posts) and absent <= set(self._home.entries(f"holders of {wire}")):
                self._keys.post_first("verdict", {"wire": wire})

    def accept(self, verdict: dict[str, Any]) -> None:
        channel = self.channel
        if "error" in verdict:
            raise Error(verdict["error"])
        if verdict["wire"] not in (channel.wire(True), channel.wire(False)):
            raise Error(
                f"The collectives of rank {self._job.rank} do not match those that its peers are running. {_FIX}"
            )
        channel.may_bucket = verdict["wire"] == channel.wire(True)
        self._home.append(f"holders of {verdict['wire']}", self._job.rank)

    def _decide(self, posts: list[Any]) -> None:
        ranks: dict[str, list[int]] = {}
        for rank, plain, _ in sorted(posts):
            ranks.setdefault(plain, []).append(rank)
        if len(ranks) == 1:
            same_buckets = len({bucketed for _, _, bucketed in posts}) == 1
            self._keys.post_first("verdict", {"wire": self.channel.wire(same_buckets)})
            return
        self.give_up(_mismatch(*[(ranks[plain], *self._schedules.peek(plain)) for plain in list(ranks)[:2]]))


def _mismatch(*sides: tuple[Any, ...]) -> str:
    """Each side is some ranks, their schedule and its lines."""
    pairs = itertools.zip_longest(sides[0][1], sides[1][1])
    at = next(position for position, (first, second) in enumerate(pairs) if first != second)
    calls = [
        f"on {name_ranks(ranks)} it is " + (f"{schedule[at]} ({lines[at]})" if at < len(schedule) else "missing")
        for ranks, schedule, lines in sides
    ]
    return f"The ranks' collectives do not match. The first mismatch is collective {at + 1}: {'; '.join(calls)}. {_FIX}"


def shake_hands(rendezvous: Rendezvous, channels: list[Channel]) -> None:
    """Returns once this rank may run, with each channel told whether it may bucket."""
    rendezvous.arrive()
    rendezvous.raise_any_failure()
    attempts = [_Attempt(rendezvous.job, channel) for channel in channels]
    try:
        for attempt in attempts:
            attempt.post()
        heartbeat = Heartbeat(rendezvous.job.keys)
        _compare_with_attendees(rendezvous, attempts, heartbeat)
        for attempt in attempts:
            attempt.accept(_await_verdict(rendezvous, attempt, heartbeat))
    except BaseException as error:
        rendezvous.announce(error)
        for attempt in attempts:
            attempt.withdraw(str(error))
        raise


def _compare_with_attendees(rendezvous: Rendezvous, attempts: list[_Attempt], heartbeat: Heartbeat) -> None:
    """Two rounds, so that a mismatch stops even the ranks whose own groups agree, or that use no group."""
    job, keys = rendezvous.job, rendezvous.keys
    keys.append("ready ranks", job.rank)
    keys.count("ready", 1)
    for _ in job.polls():
        rendezvous.raise_any_failure()
        if rendezvous.is_full() and (
            keys.count("ready") >= keys.count("arrived") or heartbeat.silence() > job.patience
        ):
            break
    for attempt in attempts:
        if attempt.verdict() is None:
            ready = set(keys.entries("ready ranks"))  # read first: a rank posts to its channels before it is ready
            if without := [rank for rank in attempt.absent() if rank in ready]:
                channel = attempt.channel
                attempt.give_up(_mismatch(([job.rank], channel.schedule, channel.lines), (without, [], [])))
        if "error" in (verdict := attempt.verdict() or {}):
            raise Error(verdict["error"])
    rendezvous.leave()
    keys.count("compared", 1)
    for waited in job.polls():
        everyone = keys.count("compared") >= keys.count("ready")
        rendezvous.raise_any_failure()
        if everyone or waited > job.patience:
            return rendezvous.end()


def _await_verdict(rendezvous: Rendezvous, attempt: _Attempt, heartbeat: Heartbeat) -> dict[str, Any]:
    job, channel, next_look = rendezvous.job, attempt.channel, 0.0
    for waited in job.polls():
        if verdict := attempt.verdict():
            return verdict
        rendezvous.raise_any_failure()
        silence = heartbeat.silence()
        if waited < next_look:
            continue
        next_look, absent = waited + 1, attempt.absent()
        attending = sorted(rendezvous.attendees().keys() & absent)
        if absent and not attending and waited > _LAST_CHANCE:
            rendezvous.raise_earlier_failure()
        if attending and silence > job.patience:
            attempt.give_up(
                f"{name_ranks(attending)} stopped answering for {job.patience:g} s (ONERANK_PEER_TIMEOUT) before this "
                "step could run, and so is dead or frozen. Restart the job."
            )
        elif absent and silence > max(channel.timeout, job.patience):
            attempt.give_up(
                f"{name_ranks(absent)} did not reach a compiled step with this one's collectives within "
                f"{silence:.0f} s. The first is {channel.schedule[0]} ({channel.lines[0]}). Every member of the "
                "group must call the step."
            )
        elif not attending:
            attempt.settle_with_the_running()
    raise AssertionError("polls never end")
