"""Who compiles. The claims on a key form a row in the Store: the first rank to reach one compiles its program.

The others wait there, and move on to the next claim if that program cannot serve them or its owner is lost.
"""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Callable, Collection
from typing import Any

from onerank.artifact import cache as caching
from onerank.artifact import codec
from onerank.artifact.format import Artifact, from_bytes
from onerank.errors import ArtifactError
from onerank.program.program import Guards, Program, digest
from onerank.report import log, name_ranks
from onerank.runtime.job import Heartbeat, Job, Keys
from onerank.runtime.rendezvous import Rendezvous, failure_note, raise_failure
from onerank.signature.fit import Call, failed_conditions
from onerank.signature.position import own_position

# Shown a traced program, returns the pinned numbers that differ on other ranks.
Survey = Callable[[Program], Collection[str]]


@dataclasses.dataclass
class Claims:
    rendezvous: Rendezvous
    key: str
    line: str  # where the step is defined
    call: Call
    cache: caching.Cache
    fits: Callable[[Program], bool]
    compile: Callable[[Survey], tuple[Artifact, bytes]]

    def obtain(self) -> Artifact:
        job = self.rendezvous.job
        for number in itertools.count():
            claim = job.keys / "claims" / self.key / number
            if claim.prefix in Job.taken:  # its program would be in the cache, were this the same cache
                continue
            claim.count("present", 1)
            self.rendezvous.arrive()
            is_ours = claim.post_first("owner", job.rank) == job.rank
            if artifact := self._compile(claim) if is_ours else self._await(claim):
                return artifact
        raise AssertionError("claims never run out")

    def _compile(self, claim: Keys) -> Artifact:
        job = self.rendezvous.job
        Job.taken.add(claim.prefix)
        try:
            with job.beating(claim):
                artifact, data = self.compile(lambda program: self._survey(claim, program))
                claim.post_bytes("artifact", data)
        except BaseException as error:
            claim.post_first("outcome", {"failure": failure_note(job.rank, error), "call": self.rendezvous.call.prefix})
            raise
        claim.post_first("outcome", {"file": caching.file_name(artifact.program)})
        self._log_sharing(claim, artifact.program)
        return artifact

    def _survey(self, claim: Keys, program: Program) -> Collection[str]:
        """Ask the waiting ranks which pinned numbers, such as a vocabulary offset, are otherwise for them."""
        guards = program.guards
        claim.post_bytes("pins", json.dumps(guards.pins).encode())
        brief = codec.encode(dataclasses.replace(guards, read_facts={}, pins={}))
        claim.post("draft", {"guards": brief, "read_facts": digest(guards.read_facts), "pins": digest(guards.pins)})
        groups = [self.call.signature.topology.groups.get(name) for name in program.groups]
        expected = max((group.size() for group in groups if group), default=0)
        full_since = None
        for waited in self.rendezvous.job.polls() if program.guards.pins else ():
            if full_since is None and self.rendezvous.is_full(expected):
                full_since = waited
            if full_since is not None and (
                claim.count("votes") + 1 >= claim.count("present") or waited > full_since + 5
            ):
                break
        return {path for paths in claim.entries("differing") for path in paths}

    def _vote(self, claim: Keys, draft: dict[str, Any]) -> bool:
        """Answer a survey. False if the program cannot serve this rank, which is then free to compile its own."""
        guards = codec.decode(Guards, draft["guards"])
        signature, read_facts = self.call.extended(guards.reads)
        may_fit = digest(read_facts) == draft["read_facts"]
        if may_fit:
            may_fit = not failed_conditions(guards, own_position(signature.topology).values(guards.symbols, signature))
            varying = set(guards.varying)
            ours = {path: repr(number) for path, number in signature.numbers.items() if path not in varying}
            if may_fit and digest(ours) != draft["pins"]:
                theirs = json.loads(claim.fetch_bytes("pins"))
                claim.append("differing", [path for path in theirs if ours.get(path) != theirs[path]])
        if not may_fit:
            claim.append("left out", self.rendezvous.job.rank)
        claim.count("votes", 1)
        return may_fit

    def _await(self, claim: Keys) -> Artifact | None:
        job, heartbeat, has_voted = self.rendezvous.job, Heartbeat(claim), False
        was_settled = claim.peek("outcome") is not None
        for _ in job.polls():
            if outcome := claim.peek("outcome"):
                break
            if not has_voted and (draft := claim.peek("draft")):
                has_voted = True
                if not self._vote(claim, draft):
                    return None
            if heartbeat.silence() > job.patience and claim.post_first("outcome", {"lost": job.rank}) == {
                "lost": job.rank
            }:
                log.warning(
                    "Rank %s has been silent for %g s, so another rank compiles.", claim.peek("owner"), job.patience
                )
        if "failure" in outcome:
            Job.taken.add(claim.prefix)
            if not was_settled or outcome["call"] == self.rendezvous.call.prefix:
                raise_failure(outcome["failure"])
        if "file" not in outcome:
            return None
        artifact = self._fetch(claim, outcome["file"])
        if not self.fits(artifact.program):
            return None
        Job.taken.add(claim.prefix)
        return artifact

    def _fetch(self, claim: Keys, name: str) -> Artifact:
        """One rank of a host takes it from the Store, and the rest find it in the host's cache."""
        if artifact := self._cached(name):
            return artifact
        with self.cache.turn(name, self.rendezvous.job.patience):
            if artifact := self._cached(name):
                return artifact
            artifact = from_bytes(data := claim.fetch_bytes("artifact"), f"{name}, from rank {claim.peek('owner')},")
            log.info("Rank %d fetched %s (%s bytes) from the Store.", self.rendezvous.job.rank, name, f"{len(data):,}")
            self.cache.save(name, data)
            return artifact

    def _cached(self, name: str) -> Artifact | None:
        with contextlib.suppress(ArtifactError), caching.reading(self.cache.folder / name) as reader:
            return reader.artifact()
        return None

    def _log_sharing(self, claim: Keys, program: Program) -> None:
        """Where a job needs more than one program, say who shares this one and why the others do not."""
        keys, left_out = self.rendezvous.attendees(), set(claim.entries("left out"))
        other_keys = [rank for rank, key in keys.items() if not self.key.startswith(key)]
        sharing = set(program.ranks) - left_out - set(other_keys)
        reasons = [f"only where {each.test} ({each.line or self.line})" for each in program.guards.conditions]
        if other_keys:
            reasons.append(f"{name_ranks(other_keys)} give the step ({self.line}) other modules, shapes or flags")
        if read_otherwise := left_out & set(program.ranks):
            reasons.append(f"what the step ({self.line}) reads differs on {name_ranks(read_otherwise)}")
        if len(sharing) < program.world_size:
            log.info("The program for `%s` is shared by %s: %s.", program.name, name_ranks(sharing), "; ".join(reasons))
