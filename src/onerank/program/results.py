"""How a rank builds a call's result from a program's outputs, and the changes to Python state that it replays."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from onerank.program.sources import MeshRef, Object


@dataclass(frozen=True)
class Replicated:
    pass


@dataclass(frozen=True)
class Sharded:
    dim: int


@dataclass(frozen=True)
class StridedSharded:
    dim: int
    split_factor: int


@dataclass(frozen=True)
class Unreduced:
    reduction: str


@dataclass(frozen=True)
class UnreducedNorm:
    order: str  # a float, which may be infinite


@dataclass(frozen=True)
class UnreducedLookup:
    """The result of a vocabulary-parallel lookup, which is masked when it is reduced."""

    reduction: str
    shape: tuple[int, ...]
    dim: int


PlacementRef = Replicated | Sharded | StridedSharded | Unreduced | UnreducedNorm | UnreducedLookup


@dataclass(frozen=True)
class Layout:
    """What makes a DTensor of a local tensor."""

    mesh: MeshRef
    placements: tuple[tuple[PlacementRef, Result], ...]  # each with its mask, or None
    shape: Result
    strides: Result


# Results.


@dataclass(frozen=True)
class Constant:
    value: bool | int | str | None


@dataclass(frozen=True)
class Float:
    text: str  # JSON has no infinity


@dataclass(frozen=True)
class Output:
    """A number that the program computes."""

    position: int


@dataclass(frozen=True)
class Tensor:
    position: int
    history: Literal["none", "leaf", "computed", "parameter", "frozen parameter"]
    layout: Layout | None


@dataclass(frozen=True)
class TupleOf:
    items: tuple[Result, ...]


@dataclass(frozen=True)
class ListOf:
    items: tuple[Result, ...]


@dataclass(frozen=True)
class DictOf:
    items: tuple[Result, ...]  # pairs


@dataclass(frozen=True)
class Instance:
    kind: Result
    items: tuple[Result, ...]
    attributes: dict[str, Result]


@dataclass(frozen=True)
class Class:
    """A class, a function or a stream, by its name in a module."""

    module: str
    name: str


@dataclass(frozen=True)
class EnumMember:
    kind: Result
    name: str


@dataclass(frozen=True)
class TorchName:
    name: str  # of a dtype, a layout or a memory format


@dataclass(frozen=True)
class Device:
    kind: str


@dataclass(frozen=True)
class Placement:
    placement: PlacementRef


@dataclass(frozen=True)
class Mesh:
    mesh: MeshRef


@dataclass(frozen=True)
class Shared:
    """Something mutable, which is built once however often it occurs."""

    number: int
    value: Result


@dataclass(frozen=True)
class Formatted:
    """As `{value!conversion:spec}` in an f-string, or as `spec % value`."""

    value: Result
    conversion: Literal["", "r", "%"]
    spec: str
    grad_fn: str  # the name of a tensor's, which its text shows


@dataclass(frozen=True)
class Text:
    parts: tuple[Result, ...]


@dataclass(frozen=True)
class Logger:
    name: str


@dataclass(frozen=True)
class IdOf:
    path: str


Result = (
    Constant | Float | Output | Tensor | Object | TupleOf | ListOf | DictOf | Instance
    | Class | EnumMember | TorchName | Device | Placement | Mesh | Shared | Formatted | Text | Logger | IdOf
)  # fmt: skip


# Effects.


@dataclass(frozen=True)
class SetGradient:
    path: str
    value: Result


@dataclass(frozen=True)
class SetLayout:
    path: str
    layout: Layout


@dataclass(frozen=True)
class SetOptimizerState:
    path: str
    parameter: Result
    name: str | int
    value: Result


@dataclass(frozen=True)
class SetItem:
    """Of format version 1, as is `SetAttribute`."""

    path: str
    key: str
    value: Result


@dataclass(frozen=True)
class SetAttribute:
    path: str
    name: str
    value: Result


@dataclass(frozen=True)
class MarkStepped:
    """Tell a scheduler that its optimizer has stepped."""

    path: str


@dataclass(frozen=True)
class StepScheduler:
    path: str
    arguments: Result  # a pair of positional and keyword arguments


# Where an object keeps its entries: in itself, its `__dict__`, a module's table of that name, or its fields or slots.
Table = Literal["", "__dict__", "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "fields"]


@dataclass(frozen=True)
class Update:
    path: str
    table: Table
    removed: tuple[Result, ...]
    items: tuple[tuple[Result, Result], ...]


@dataclass(frozen=True)
class Refill:
    """Give a container other contents."""

    path: str
    table: Table
    items: tuple[tuple[Result, Result], ...]


@dataclass(frozen=True)
class Invoke:
    """Call a method, such as a list's `append` or a file's `write`."""

    owner: Result
    method: str
    arguments: Result  # a pair of positional and keyword arguments


@dataclass(frozen=True)
class Caller:
    """The line that a log record or a warning names."""

    module: str
    function: str
    line: int


@dataclass(frozen=True)
class Log:
    logger: Result
    level: int
    arguments: Result  # the message, its arguments, and `extra`
    caller: Caller


@dataclass(frozen=True)
class Warn:
    message: Result
    category: Result
    caller: Caller


Effect = (
    SetGradient | SetLayout | SetOptimizerState | SetItem | SetAttribute | MarkStepped | StepScheduler
    | Update | Refill | Invoke | Log | Warn
)  # fmt: skip


def parts_of(thing: Any) -> Iterator[Any]:
    """Every result, effect and layout within one, or within a tuple of them."""
    unvisited = [thing]
    while unvisited:
        part = unvisited.pop()
        if dataclasses.is_dataclass(part):
            yield part
            unvisited += vars(part).values()
        elif isinstance(part, tuple | dict):
            unvisited += part.values() if isinstance(part, dict) else part
