"""Who compiles. The claims on a key form a row in the Store: the first rank to reach one compiles its program.

The others wait there, and move on to the next claim if that program cannot serve them or its owner is lost. Once every
rank has finished with a claim, only its outcome stays, to keep its place in the row.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import threading
import time
from collections.abc import Callable, Collection
from typing import Any

from onerank.artifact import cache as caching
from onerank.artifact import codec
from onerank.artifact.format import Artifact, from_bytes
from onerank.errors import ArtifactError, Error
from onerank.job.channels import channels_of
from onerank.job.connection import LostStore
from onerank.job.job import Heartbeat, Job
from onerank.job.rendezvous import Rendezvous, failure_note, raise_failure
from onerank.job.store import Keys
from onerank.program.program import Guards, Program, digest
from onerank.report import log, name_ranks
from onerank.signature.fit import DescribedCall, failed_conditions
from onerank.signature.position import own_position

# Shown a traced program, returns the pinned numbers that differ on other ranks.
Survey = Callable[[Program], Collection[str]]

# Seconds. A rank that misses the survey still gets a right result, but its numbers may cost a second program.
_FOR_ANY_RANK = 1.0  # from its arrival, on a step's first call; tracing takes most of that
_FOR_NEEDED_RANKS = 5.0
_KEPT_FOR = 600.0  # for a rank that never comes
_MOST_REPORTS = 64  # of ranks that differ


@dataclasses.dataclass
class Claims:
    rendezvous: Rendezvous
    line: str  # where the step is defined
    call: DescribedCall
    cache: caching.Cache
    fits: Callable[[Program], bool]
    compile: Callable[[Survey], tuple[Artifact, bytes]]
    scope_of_failure: Callable[[], Artifact | None] = lambda: None  # the guards of a trace that has just raised

    def obtain(self) -> Artifact:
        job = self.rendezvous.job
        for number in itertools.count():
            claim = job.keys / "claims" / self.call.key / number
            if claim.prefix in job.taken:  # its program would be in the cache, were this the same cache
                continue
            if (outcome := claim.peek("outcome")) is None:
                claim.add("present")
                self.rendezvous.arrive()
                ours = [job.rank, job.incarnation, threading.get_ident()]
                if (owner := claim.post_first("owner", ours)) == ours:
                    return self._compile(claim)
                outcome = self._await(claim, *owner[:2])
            artifact = self._fetch(claim, outcome) if outcome and "file" in outcome else None
            finish_with(job, claim)
            if artifact and self.fits(artifact.program):
                job.taken.add(claim.prefix)
                return artifact
        raise AssertionError("claims never run out")

    def _compile(self, claim: Keys) -> Artifact:
        job = self.rendezvous.job
        job.taken.add(claim.prefix)
        try:
            with job.beating(claim):
                artifact, data = self.compile(lambda program: self._survey(claim, program))
                claim.post_bytes("artifact", data)
            (job.keys / "artifacts").post(name := caching.file_name(artifact.program), claim.prefix)
            self._log_sharing(claim, artifact.program)
            claim.post_first("outcome", {"file": name, "rank": job.rank})
            return artifact
        except BaseException as error:
            self.rendezvous.announce(error)  # first, or a peer that moves on would meet it in its next call
            with contextlib.suppress(LostStore):
                self._post_failure(claim, error)
            raise
        finally:
            job.chores.append((time.monotonic() + _KEPT_FOR, functools.partial(_clear, job, claim)))
            finish_with(job, claim)

    def _post_failure(self, claim: Keys, error: BaseException) -> None:
        """An interruption is this rank's alone, and so is an error that its own batch may have caused."""
        rank = self.rendezvous.job.rank
        if not isinstance(error, Error):
            claim.post_first("outcome", {"interrupted": rank})
            return
        if scope := self.scope_of_failure():
            claim.post_bytes("artifact", scope.to_bytes())
        claim.post_first("outcome", {"failure": failure_note(rank, error), "has_scope": bool(scope)})

    def _would_fail_alike(self, claim: Keys, outcome: dict[str, Any]) -> bool:
        if not outcome.get("has_scope"):
            return True
        data = claim.fetch_bytes("artifact")
        return data is not None and bool(self.call.fit(from_bytes(data, "a failed trace's guards").program))

    def _survey(self, claim: Keys, program: Program) -> Collection[str]:
        """Ask the waiting ranks which pinned numbers, such as a vocabulary offset, are otherwise for them."""
        guards, rendezvous, job = program.guards, self.rendezvous, self.rendezvous.job
        claim.post_bytes("pins", json.dumps(guards.pins).encode())
        brief = codec.encode(dataclasses.replace(guards, read_facts={}, pins={}))
        claim.post_bytes("guards", json.dumps(brief).encode())
        claim.post("draft", {"read_facts": digest(guards.read_facts), "pins": digest(guards.pins)})
        needed = [each for each in channels_of(program, self.call.fit(program), job) if not each.history.identity]
        needed = [each for each in needed if not each.is_late]  # their members may be waiting for this very step

        def are_all_here() -> bool:
            if (busy := rendezvous.busy_ranks()) >= job.world_size:
                return True
            homes = [(job.keys / "channels" / each.id, len(each.members)) for each in needed]
            if any(busy + (home / home.count("attempt")).count("posted") < size for home, size in homes):
                return rendezvous.age > _FOR_NEEDED_RANKS
            return not rendezvous.is_first_call or rendezvous.age > _FOR_ANY_RANK

        for waited in job.polls() if guards.pins else ():
            if (
                are_all_here() and claim.count("votes") + 1 >= claim.count("present")
            ) or waited > 2 * _FOR_NEEDED_RANKS:
                break
        return {path for paths in claim.entries("differing") for path in paths}

    def _vote(self, claim: Keys, draft: dict[str, Any]) -> bool:
        """Answer a survey. False if the program cannot serve this rank, which is then free to compile its own."""
        guards = codec.decode(Guards, json.loads(claim.fetch_bytes("guards") or ""))
        signature, read_facts = self.call.extended(guards.reads)
        may_fit = digest(read_facts) == draft["read_facts"]
        if may_fit:
            may_fit = not failed_conditions(guards, own_position(signature.topology).values(guards.symbols, signature))
            varying = set(guards.varying)
            ours = {path: repr(number) for path, number in signature.numbers.items() if path not in varying}
            if may_fit and digest(ours) != draft["pins"]:
                theirs = json.loads(claim.fetch_bytes("pins") or "{}")
                paths = [path for path in theirs if ours.get(path) != theirs[path]]
                if claim.post_first(f"report {digest(paths)}", self.rendezvous.job.rank) == self.rendezvous.job.rank:
                    claim.append("differing", paths)
        elif claim.add("others") <= _MOST_REPORTS:
            claim.append("left out", self.rendezvous.job.rank)
        claim.add("votes")
        return may_fit

    def _await(self, claim: Keys, owner: int, incarnation: str) -> dict[str, Any] | None:
        job, heartbeat, has_voted = self.rendezvous.job, Heartbeat(claim), False
        if owner == job.rank and incarnation != job.incarnation:  # before a restart
            claim.post_first("outcome", {"restarted": owner})
        for _ in job.polls():
            if outcome := claim.peek("outcome"):
                break
            if not has_voted and (draft := claim.peek("draft")):
                has_voted = True
                if not self._vote(claim, draft):
                    return None
            lost = {"lost": owner, "says": job.rank}
            if heartbeat.silence() > job.patience and claim.post_first("outcome", lost) == lost:
                log.warning("Rank %s has been silent for %g s, so another rank compiles.", owner, job.patience)
        if "lost" in outcome:
            job.lost.add(owner)
        if "failure" in outcome and self._would_fail_alike(claim, outcome):
            finish_with(job, claim)
            raise_failure(outcome["failure"])
        return outcome

    def _fetch(self, claim: Keys, outcome: dict[str, Any]) -> Artifact | None:
        """One rank of a host takes it from the Store, and the rest find it in the host's cache."""
        name, job = outcome["file"], self.rendezvous.job
        if (artifact := self._cached(name)) or not claim.count("artifact"):
            return artifact
        with self.cache.turn(name, job.patience), job.beating():
            if (artifact := self._cached(name)) or (data := claim.fetch_bytes("artifact")) is None:
                return artifact
            artifact = from_bytes(data, f"{name}, from rank {outcome['rank']},")
            log.info("Rank %d fetched %s (%s bytes) from the Store.", job.rank, name, f"{len(data):,}")
            self.cache.save(name, data)
            return artifact

    def _cached(self, name: str) -> Artifact | None:
        with contextlib.suppress(ArtifactError), caching.reading(self.cache.folder / name) as reader:
            return reader.artifact()
        return None

    def _log_sharing(self, claim: Keys, program: Program) -> None:
        """Where a job needs more than one program, say who shares this one and why the others do not."""
        reasons = [f"only where {each.test} ({each.line or self.line})" for each in program.guards.conditions]
        if left_out := set(claim.entries("left out")) & set(program.ranks):
            reasons.append(f"what the step ({self.line}) reads differs on {name_ranks(left_out)}")
        sharing = set(program.ranks) - left_out
        if program.verdict:
            return
        if len(sharing) < program.world_size:
            log.info("The program for `%s` is shared by %s: %s.", program.name, name_ranks(sharing), "; ".join(reasons))
        elif (others := self.rendezvous.busy_ranks() - claim.count("present")) > 0:
            log.info("%d other ranks give `%s` (%s) other modules, shapes or flags.", others, program.name, self.line)


def finish_with(job: Job, claim: Keys) -> None:
    """The last rank to do so clears the claim."""
    if claim.prefix not in job.finished_with and claim.peek("owner"):
        job.finished_with.add(claim.prefix)
        if claim.add("finished") >= job.world_size:
            _clear(job, claim)


def found_in_cache(job: Job, name: str) -> None:
    """This rank will not fetch that artifact from the Store."""
    if prefix := (job.keys / "artifacts").peek(name):
        finish_with(job, job.keys / prefix.removeprefix(f"{job.keys.prefix}/"))


def _clear(job: Job, claim: Keys) -> None:
    with contextlib.suppress(LostStore):
        if name := (claim.peek("outcome") or {}).get("file"):
            (job.keys / "artifacts").delete(name)
        for name in ("artifact", "pins", "guards"):
            claim.delete_bytes(name)
        claim.delete(*(f"report {digest(paths)}" for paths in claim.entries("differing")))
        claim.delete("owner", "present", "heartbeat", "draft", "votes", "differing", "others", "left out", "finished")
