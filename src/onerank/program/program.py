"""The description of one program, which is all that a rank needs to decide whether it may run it.

docs/artifact-format.md explains each field.
"""

import enum
import functools
import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from onerank.program.results import Effect, Layout, Result, Tensor, Wrapper, parts_of
from onerank.program.sources import FlatMesh, GroupRef, Number, Object, Read, Source
from onerank.report import name_ranks

VERSION = 3  # of the artifact's format, and of the signature that goes with it
REVISION = 4  # raise it with every fix that cached programs must not outlive
MAIN = "step"  # the entry point that a call starts in
BACKWARD = "backward"
WITHIN_BLOCK = "*"  # in the origin of a function's op, it stands for the module of the call
SECOND_BETA, LAST_RATE = "betas[1]", "_last_lr"  # what a program may ask of a scheduler, beside a group's keys
DERIVATIVES = "derivatives"  # the fact that tells apart the programs for a call's `Derivative`s
CUDA_GRAPHS = "CUDA graphs"  # the fact that a program has them
BUDGET = "memory budget"  # likewise, in bytes
BUDGET_LINE = "the memory budget"  # where its bounds on sizes come from
BRANCHES = "branches on data"  # the fact that tells apart the programs for the two sides of a branch


def tangent_name(position: int, part: int = 0) -> str:
    """Under which `backward` takes over an output's gradient, or one of the tensors within that."""
    return f"gradient{position}" + f"_{part}" * bool(part)


def given_path(order: int, position: int) -> str:
    """Of the input under which a derivative's program takes an output's gradient."""
    return f"<gradient {position} of order {order}>"


def presence_name(position: int) -> str:
    """Under which it learns whether that output has one."""
    return f"has_gradient{position}"


def digest(value: Any) -> str:
    """A short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]


@dataclass(frozen=True)
class Condition:
    test: str  # Python, over the symbols
    line: str


@dataclass(frozen=True)
class Guards:
    """What a call must be like, beyond having the program's key."""

    reads: tuple[Read, ...]
    read_facts: dict[str, str]
    pins: dict[str, str]
    symbols: dict[str, Source]
    conditions: tuple[Condition, ...]

    @property
    def varying(self) -> list[str]:
        """The paths of the numbers that are inputs, where the others are pinned to one value."""
        return [source.path for source in self.symbols.values() if isinstance(source, Number)]


@dataclass(frozen=True)
class TensorType:
    dtype: str
    device: str
    shape: tuple[str, ...]  # formulas
    strides: tuple[str, ...]


@dataclass(frozen=True)
class NumberType:
    formula: str


@dataclass(frozen=True)
class CollectiveCall:
    op: str
    group: str
    dtype: str
    shape: tuple[str, ...]
    option: str  # a formula for the reduction or the source rank
    bucket: int | None
    line: str


@dataclass(frozen=True)
class Branch:
    """The entry ends where Python needs a value from data. Its outputs are that value, and then those kept."""

    line: str
    kept: tuple[str, ...]  # the names of all that a program for what follows may take over
    ops_hash: str  # a hash of the ops so far, which that program must have traced alike
    has_two_sides: bool
    written: tuple[str, ...] = ()  # the paths of the inputs that any op or kernel before it may write


@dataclass(frozen=True)
class Differentiable:
    """How gradients pass through the entry, by the entry point `backward`. Its last outputs are saved for that."""

    outputs: tuple[Tensor | Wrapper, ...]
    tangents: tuple[Layout | None, ...]  # how `backward` takes each output's gradient
    inputs: tuple[str, ...]  # paths, in the order of the gradients that `backward` gives
    sources: tuple[tuple[int, ...], ...]  # for each input, the outputs from which a gradient reaches it
    saved: tuple[str, ...]
    rewritten: dict[str, int]  # inputs that the step gave a new history, each with its place among `outputs`
    leaves: tuple[Tensor, ...] = ()  # that the step made and let out. Their gradients follow those of `inputs`.
    ancestors: tuple[tuple[int, ...], ...] = ()  # for each output, the nearest others that it was computed from
    wrapped: tuple[int, ...] = ()  # the outputs whose gradients `backward` takes as wrappers like themselves
    # For each output that is a wrapper or a DTensor: the input or the first output whose version it shares, if any.
    bases: tuple[Object | int | None, ...] = ()


@dataclass(frozen=True)
class Derivative:
    """Gradients that `backward` does not give. Their program runs the forward pass again, and has no effects."""

    outputs: tuple[int, ...]  # that have a gradient
    ancestors: tuple[int, ...]  # outputs whose gradients are wanted beside the inputs', and not passed on
    is_differentiable: bool
    count: int  # of the call's outputs, which its trace must find again
    unread: tuple[str, ...]  # the containers that the call only wrote. All that it wrote there is among its outputs.


@dataclass(frozen=True)
class CudaGraph:
    """A function that an entry calls once, with its symbols, a list of its tensors, and its groups.

    A tensor that is not copied in has a fixed address: it is a constant, an earlier graph's result, or `in_place`.
    """

    function: str
    symbols: tuple[str, ...]
    groups: tuple[str, ...]
    in_place: tuple[str, ...]  # the paths of the entry's inputs that it uses where they lie
    copied_in: tuple[int, ...]  # positions among its tensors
    copied_back: tuple[int, ...]  # those of them that it writes to
    copied_out: tuple[int, ...]  # positions among its results


@dataclass(frozen=True)
class Entry:
    """One function of the program: how to call it, and what comes of it."""

    inputs: tuple[str, ...]
    mutated: tuple[str, ...]
    collectives: tuple[CollectiveCall, ...]
    outputs: tuple[TensorType | NumberType, ...]
    result: Result
    effects: tuple[Effect, ...]
    lines: dict[str, str] = field(default_factory=dict)  # that last write each mutated input and each output
    carried: tuple[str, ...] = ()  # what it takes over from the entry that ran before it
    raises: bool = False  # its result is the step's exception
    branch: Branch | None = None
    differentiable: Differentiable | None = None
    no_backward: str = ""  # why no gradient can pass, if there is a special reason
    checks_for_nans: bool = False  # the step itself turns anomaly detection on
    cuda_graphs: tuple[CudaGraph, ...] = ()

    @functools.cached_property
    def objects_needed(self) -> set[str]:
        """The paths of the objects that the result and the effects name."""
        return {part.path for part in parts_of((self.result, self.effects)) if hasattr(part, "path")}


class MemoryKind(enum.StrEnum):
    PARAMETERS = "parameters"  # also gathered or cast
    GRADIENTS = "gradients"
    STATE = "optimizer state"
    ACTIVATIONS = "activations"  # and all else
    BUFFERS = "communication buffers"


@dataclass(frozen=True)
class Memory:
    """An estimate in bytes, for the rank that needs most and the sizes that were traced."""

    inputs: int  # parameters, optimizer state and arguments
    peak: int  # of all that a call allocates
    # At the peak, with the inputs:
    kinds: dict[str, int] = field(default_factory=dict)
    modules: dict[str, int] = field(default_factory=dict)  # those that hold most, with `*` for a number
    lines: dict[str, int] = field(default_factory=dict)
    course: dict[str, tuple[int, ...]] = field(default_factory=dict)  # by kind, at even steps through a call's ops
    recomputed: int = 0  # ops, for the sake of a budget

    @property
    def total(self) -> int:
        return self.inputs + self.peak


@dataclass(frozen=True)
class Verdict:
    """Why a call runs in parts."""

    cause: str  # with the line, and how to get a whole program
    is_error: bool = False  # compiling it raised something other than a refusal


@dataclass(frozen=True)
class Program:
    name: str
    key: str
    backend: str
    world_size: int
    rank_spans: tuple[tuple[int, int], ...]
    toolchain: dict[str, str]
    facts: dict[str, str]
    guards: Guards
    groups: dict[str, GroupRef]
    flattened: tuple[FlatMesh, ...]
    constants: tuple[TensorType, ...]
    entries: dict[str, Entry]  # by their functions' names
    revision: int = 1  # of the compiler that made it
    script: str = ""  # a hash of the path of the script that was running
    memory: Memory | None = None
    verdict: Verdict | None = None  # it then has no code

    @property
    def version(self) -> int:
        return int(self.facts["format version"])

    @property
    def main(self) -> Entry:
        return self.entries[MAIN]

    @property
    def collectives(self) -> list[CollectiveCall]:
        return [each for entry in self.entries.values() for each in entry.collectives]

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(rank for first, last in self.rank_spans for rank in range(first, last + 1))

    def summary(self) -> str:
        """Such as `ranks 1-3, where rank != 0 (train.py:12)`."""
        tests = [f"{each.test} ({each.line})" if each.line else each.test for each in self.guards.conditions]
        return name_ranks(self.ranks) + (f", where {' and '.join(tests)}" if tests else "")
