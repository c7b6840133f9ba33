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
from onerank.artifact.format import Artifact, from_bytes
from onerank.artifact.program import Program, digest
from onerank.errors import ArtifactError
from onerank.report import log, name_ranks
from onerank.runtime.job import Board, Job, Pulse
from onerank.runtime.meeting import Meeting, failure_note, raise_failure
from onerank.signature.call import Signature
from onerank.signature.fit import extended, holds
from onerank.signature.place import own_place

# Shown a traced program, returns the pinned numbers that differ on other ranks.
Survey = Callable[[Program], Collection[str]]


@dataclasses.dataclass
class Claims:
    meeting: Meeting
    key: str
    line: str  # where the step is defined
    signature: Signature
    cache: caching.Cache
    fits: Callable[[Program], bool]
    compile: Callable[[Survey], tuple[Artifact, bytes]]

    def obtain(self) -> Artifact:
        job = self.meeting.job
        for number in itertools.count():
            claim = job.board / "claims" / self.key / number
            if claim.prefix in Job.taken:  # its program would be in the cache, were this the same cache
                continue
            claim.count("present", 1)
            self.meeting.arrive()
            is_ours = claim.post_first("owner", job.rank) == job.rank
            if artifact := self._compile(claim) if is_ours else self._await(claim):
                return artifact
        raise AssertionError("claims never run out")

    def _compile(self, claim: Board) -> Artifact:
        job = self.meeting.job
        Job.taken.add(claim.prefix)
        try:
            with job.beating(claim):
                artifact, data = self.compile(lambda program: self._survey(claim, program))
                claim.post_bytes("artifact", data)
        except BaseException as error:
            claim.post_first("outcome", {"failure": failure_note(job.rank, error), "call": self.meeting.call.prefix})
            raise
        claim.post_first("outcome", {"file": caching.file_name(artifact.program)})
        self._log_sharing(claim, artifact.program)
        return artifact

    def _survey(self, claim: Board, program: Program) -> Collection[str]:
        """Ask the waiting ranks which pinned numbers, such as a vocabulary offset, are otherwise for them."""
        tests = [condition["test"] for condition in program.conditions]
        claim.post_bytes("pins", json.dumps(program.pins).encode())
        draft = {"reads": program.reads, "symbols": program.symbols, "tests": tests}
        claim.post("draft", {**draft, "read_facts": digest(program.read_facts), "pins": digest(program.pins)})
        groups = [self.signature.topology.groups.get(name) for name in program.groups]
        expected = max((group.size() for group in groups if group), default=0)
        full_since = None
        for waited in self.meeting.job.polls() if program.pins else ():
            if full_since is None and self.meeting.is_full(expected):
                full_since = waited
            if full_since is not None and (
                claim.count("votes") + 1 >= claim.count("present") or waited > full_since + 5
            ):
                break
        return {path for paths in claim.entries("differing") for path in paths}

    def _vote(self, claim: Board, draft: dict[str, Any]) -> bool:
        """Answer a survey. False if the program cannot serve this rank, which is then free to compile its own."""
        signature, read_facts = extended(self.signature, draft["reads"])
        may_fit = digest(read_facts) == draft["read_facts"]
        if may_fit:
            values = own_place(signature.topology).values(draft["symbols"], signature)
            may_fit = all(holds(test, values) for test in draft["tests"])
            varying = {recipe[1] for recipe in draft["symbols"].values() if recipe[0] == "number"}
            ours = {path: repr(number) for path, number in signature.numbers.items() if path not in varying}
            if may_fit and digest(ours) != draft["pins"]:
                theirs = json.loads(claim.fetch_bytes("pins"))
                claim.append("differing", [path for path in theirs if ours.get(path) != theirs[path]])
        if not may_fit:
            claim.append("left out", self.meeting.job.rank)
        claim.count("votes", 1)
        return may_fit

    def _await(self, claim: Board) -> Artifact | None:
        job, pulse, has_voted = self.meeting.job, Pulse(claim), False
        was_settled = claim.peek("outcome") is not None
        for _ in job.polls():
            if outcome := claim.peek("outcome"):
                break
            if not has_voted and (draft := claim.peek("draft")):
                has_voted = True
                if not self._vote(claim, draft):
                    return None
            if pulse.silence() > job.patience and claim.post_first("outcome", {"lost": job.rank}) == {"lost": job.rank}:
                log.warning(
                    "Rank %s has been silent for %g s, so another rank compiles.", claim.peek("owner"), job.patience
                )
        if "failure" in outcome:
            Job.taken.add(claim.prefix)
            if not was_settled or outcome["call"] == self.meeting.call.prefix:
                raise_failure(outcome["failure"])
        if "file" not in outcome:
            return None
        artifact = self._fetch(claim, outcome["file"])
        if not self.fits(artifact.program):
            return None
        Job.taken.add(claim.prefix)
        return artifact

    def _fetch(self, claim: Board, name: str) -> Artifact:
        """One rank of a host takes it from the Store, and the rest find it in the host's cache."""
        if artifact := self._cached(name):
            return artifact
        with self.cache.turn(name, self.meeting.job.patience):
            if artifact := self._cached(name):
                return artifact
            artifact = from_bytes(data := claim.fetch_bytes("artifact"), f"{name}, from rank {claim.peek('owner')},")
            log.info("Rank %d fetched %s (%s bytes) from the Store.", self.meeting.job.rank, name, f"{len(data):,}")
            self.cache.save(name, data)
            return artifact

    def _cached(self, name: str) -> Artifact | None:
        with contextlib.suppress(ArtifactError), caching.reading(self.cache.folder / name) as reader:
            return reader.artifact()
        return None

    def _log_sharing(self, claim: Board, program: Program) -> None:
        """Where a job needs more than one program, say who shares this one and why the others do not."""
        keys, left_out = self.meeting.attendees(), set(claim.entries("left out"))
        other_keys = [rank for rank, key in keys.items() if not self.key.startswith(key)]
        sharing = set(program.ranks) - left_out - set(other_keys)
        reasons = [f"only where {each['test']} ({each['line'] or self.line})" for each in program.conditions]
        if other_keys:
            reasons.append(f"{name_ranks(other_keys)} give the step ({self.line}) other modules, shapes or flags")
        if read_otherwise := left_out & set(program.ranks):
            reasons.append(f"what the step ({self.line}) reads differs on {name_ranks(read_otherwise)}")
        if len(sharing) < program.world_size:
            log.info("The program for `%s` is shared by %s: %s.", program.name, name_ranks(sharing), "; ".join(reasons))
