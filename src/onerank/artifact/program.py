"""The description of one program, which is all that a rank needs to decide whether it may run it."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from onerank.report import name_ranks

Recipe = list[Any]  # JSON that says how to find or build something, such as ["coordinate", ...]

SEED = "<seed>"  # the input that holds the key which a call draws for its random ops
GPU_SEED = "<GPU seed>"  # likewise, from the GPU's generator


def digest(value: Any) -> str:
    """A short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]


@dataclasses.dataclass(frozen=True)
class Program:
    """docs/artifact-format.md explains each field."""

    name: str
    key: str
    backend: str
    world_size: int
    rank_spans: list[list[int]]
    toolchain: dict[str, str]
    # What a call must be like.
    facts: dict[str, str]
    reads: list[Recipe]
    read_facts: dict[str, str]
    pins: dict[str, str]
    symbols: dict[str, Recipe]
    conditions: list[dict[str, str]]
    # How to call it.
    inputs: list[str]
    mutated: list[str]
    groups: dict[str, Recipe]
    flattened: list[Recipe]
    collectives: list[dict[str, Any]]
    constants: list[dict[str, Any]]
    # What comes of it.
    outputs: list[dict[str, Any]]
    result: Recipe
    effects: list[Recipe]

    @property
    def id(self) -> str:
        """Tells apart the programs of one key."""
        tests = [condition["test"] for condition in self.conditions]
        return digest([self.reads, self.read_facts, self.pins, self.symbols, tests, self.toolchain])[:12]

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(rank for first, last in self.rank_spans for rank in range(first, last + 1))

    @property
    def varying(self) -> list[str]:
        """The paths of the numbers that are inputs, where the others are pinned to one value."""
        return [recipe[1] for recipe in self.symbols.values() if recipe[0] == "number"]

    @functools.cached_property
    def objects_needed(self) -> set[str]:
        """The paths of the objects that the result and the effects name."""
        found, unvisited = {effect[1] for effect in self.effects}, [self.result, self.effects]
        while unvisited:
            match unvisited.pop():
                case ["object", str(path)]:
                    found.add(path)
                case list(parts):
                    unvisited += parts
                case dict(parts):
                    unvisited += parts.values()
        return found

    def summary(self) -> str:
        """Such as `ranks 1-3, where rank != 0 (train.py:12)`."""
        tests = [f"{each['test']} ({each['line']})" if each["line"] else each["test"] for each in self.conditions]
        return name_ranks(self.ranks) + (f", where {' and '.join(tests)}" if tests else "")


@dataclasses.dataclass(frozen=True)
class Difference:
    """One field in which a call differs from a program, or one program from another."""

    field: str
    before: str
    now: str

    def __str__(self) -> str:
        # Of a tensor's description, show only the parts that changed.
        before, now = self.before.split("; "), self.now.split("; ")
        if len(before) > 1 and len(now) > 1:
            before, now = [part for part in before if part not in now], [part for part in now if part not in before]
        return f"{self.field}: {'; '.join(before) or 'as usual'} -> {'; '.join(now) or 'as usual'}"


def differences(before: Mapping[str, str], now: Mapping[str, str]) -> list[Difference]:
    found = [
        Difference(field, before.get(field, "absent"), now.get(field, "absent"))
        for field in {**now, **before}
        if before.get(field) != now.get(field)
    ]
    moved = next(((first, second) for first, second in zip(before, now) if first != second), None)
    return found or ([Difference("the order of entries", f"{moved[0]} first", f"{moved[1]} first")] if moved else [])
