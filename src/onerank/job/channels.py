"""A program's collectives, by the set of ranks that each is among."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from onerank._torch import meshes
from onerank.job.job import History, Job
from onerank.job.patience import own_timeout
from onerank.program.program import DERIVATIVES, MAIN, CollectiveCall, Program, digest
from onerank.program.sources import WORLD, FlatMesh, NamedGroup
from onerank.signature.fit import Fit
from onerank.signature.position import evaluate, own_position
from onerank.signature.topology import Topology


@dataclasses.dataclass(eq=False)
class Channel:
    """Among one set of ranks, whichever of their groups each collective uses."""

    members: list[int]
    timeout: float
    history: History
    is_complete: bool  # no error ends the program, and no branch on data, after which there may be more
    groups: set[str] = dataclasses.field(default_factory=set)
    calls: list[CollectiveCall] = dataclasses.field(default_factory=list)
    schedule: list[str] = dataclasses.field(default_factory=list)  # each in words
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)  # by entry point
    derivatives: str = ""  # that the program gives, which a peer's plain backward pass would not match
    is_late: bool = False  # a message, or the step's return, comes before its first collective
    handshake: Callable[[], None] | None = None  # what is left of it, if it has been put off

    @functools.cached_property
    def id(self) -> str:
        return digest(self.members)

    @functools.cached_property
    def outline(self) -> str:
        """A hash of the schedule without its sizes, which may change with no miss."""
        return digest([self.derivatives, *((each.op, each.dtype) for each in self.calls)])

    @property
    def buckets(self) -> list[int]:
        """For each collective, where its bucket starts."""
        starts: dict[int, int] = {}
        return [at if each.bucket is None else starts.setdefault(each.bucket, at) for at, each in enumerate(self.calls)]

    @property
    def may_bucket(self) -> bool:
        return self.history.may_bucket.get(self.outline, True)

    @property
    def is_known(self) -> bool:
        """Whether these ranks have run such a schedule before."""
        return self.outline in self.history.may_bucket


def channels_of(program: Program, fit: Fit, job: Job) -> list[Channel]:
    """In the order of their first collectives."""
    topology, position = fit.signature.topology, own_position(fit.signature.topology)
    by_members: dict[tuple[int, ...], Channel] = {}
    by_group = {}
    for name, ref in program.groups.items():
        members, group = (
            sorted(position.members(ref)),
            topology.groups[ref.label if isinstance(ref, NamedGroup) else WORLD],
        )
        is_complete = not (program.main.branch or program.main.raises)
        new = Channel(members, own_timeout(group), job.histories[digest(members)], is_complete)
        new.derivatives = program.facts.get(DERIVATIVES, "")
        channel = by_members.setdefault(tuple(members), new)
        channel.groups.add(name)
        is_part = len(members) < job.world_size
        by_group[name] = channel, ref.name if is_part and isinstance(ref, FlatMesh) else _name_of(group, topology)
    used, has_exchanged = [], False
    for entry_name, entry in sorted(program.entries.items(), key=lambda pair: pair[0] != MAIN):
        for call in entry.collectives:
            if call.op == "exchange":  # only two members take part, and the other may be outside any compiled step
                has_exchanged = True
                continue
            channel, group_name = by_group[call.group]
            if not channel.calls:
                channel.is_late = has_exchanged or entry_name != MAIN
                used.append(channel)
            channel.schedule.append(f"{_describe(call, fit.values)} on group {group_name!r}")
            channel.calls.append(call)
            channel.counts[entry_name] += 1
    return [each for each in used if len(each.members) > 1]


def _name_of(group: dist.ProcessGroup, topology: Topology) -> str:
    """The same whether a program was traced before a mesh was flattened or after. A whole mesh may flatten to WORLD."""
    flattened = (pair for mesh in topology.meshes.values() for pair in meshes.flattened_meshes(mesh).items())
    names = (name for name, flat in flattened if meshes.group_names(flat) == (group.group_name,))
    return next(names, group.group_name) if group.size() < dist.get_world_size() else group.group_name


def _describe(call: CollectiveCall, values: dict[str, Any]) -> str:
    def value(formula: str) -> Any:
        try:
            return evaluate(formula, values)
        except NameError:  # it depends on data
            return math.nan

    count, option = math.prod(map(value, call.shape)), value(call.option)
    size = "" if call.op == "all_to_all_single" or math.isnan(count) else f"{count} x "  # splits may differ
    return f"{call.op}{'' if option is None else f'({option})'} of {size}{call.dtype}"
