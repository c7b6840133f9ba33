"""How a rank builds a call's result from a program's outputs, and the changes to Python state that it replays."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

from onerank.program.record import record
from onerank.program.sources import MeshRef, Object


@record
class Replicated:
    pass


@record
class Sharded:
    dim: int


@record
class StridedSharded:
    dim: int
    split_factor: int


@record
class Unreduced:
    reduction: str


@record
class UnreducedNorm:
    order: str  # a float, which may be infinite


@record
class UnreducedLookup:
    """The result of a vocabulary-parallel lookup, which is masked when it is reduced."""

    reduction: str
    shape: tuple[int, ...]
    dim: int


PlacementRef = Replicated | Sharded | StridedSharded | Unreduced | UnreducedNorm | UnreducedLookup


@record
class Layout:
    """What makes a DTensor of a local tensor."""

    mesh: MeshRef
    placements: tuple[tuple[PlacementRef, Result], ...]  # each with its mask, or None
    shape: Result
    strides: Result


# Results.


@record
class Constant:
    value: bool | int | str | None


@record
class Float:
    text: str  # JSON has no infinity


@record
class Output:
    """A number that the program computes."""

    position: int


@record
class Tensor:
    position: int
    history: Literal["none", "leaf", "computed", "parameter", "frozen parameter"]
    layout: Layout | None


@record
class Wrapper(Tensor):
    """Of a wrapper subclass, or a DTensor of one. Its position is negative, and only tells it from others."""

    shell: Result  # its class, shape, strides, offset, dtype, device, and the metadata that it dispatches
    attributes: dict[str, Result]


@record
class Alias:
    """A wrapper or a DTensor that is a view of another, so that a write to either counts as a change to both."""

    tensor: Tensor | Wrapper
    of: Result


@record
class TupleOf:
    items: tuple[Result, ...]


@record
class ListOf:
    items: tuple[Result, ...]


@record
class DictOf:
    items: tuple[Result, ...]  # pairs


@record
class Instance:
    kind: Result
    items: tuple[Result, ...]
    attributes: dict[str, Result]


@record
class Class:
    """A class, a function or a stream, by its name in a module."""

    module: str
    name: str


@record
class EnumMember:
    kind: Result
    name: str


@record
class TorchName:
    name: str  # of a dtype, a layout or a memory format


@record
class Device:
    kind: str


@record
class Placement:
    placement: PlacementRef


@record
class Mesh:
    mesh: MeshRef


@record
class Shared:
    """Something mutable, which is built once however often it occurs."""

    number: int
    value: Result


@record
class Formatted:
    """As `{value!conversion:spec}` in an f-string, or as `spec % value`."""

    value: Result
    conversion: Literal["", "r", "%"]
    spec: str
    grad_fn: str  # the name of a tensor's, which its text shows


@record
class Text:
    parts: tuple[Result, ...]


@record
class Logger:
    name: str


@record
class IdOf:
    path: str


Result = (
    Constant | Float | Output | Tensor | Wrapper | Alias | Object | TupleOf | ListOf | DictOf | Instance
    | Class | EnumMember | TorchName | Device | Placement | Mesh | Shared | Formatted | Text | Logger | IdOf
)  # fmt: skip


# Effects.


@record
class SetGradient:
    path: str
    value: Result


@record
class SetLayout:
    path: str
    layout: Layout


@record
class SetOptimizerState:
    """Of format versions 1 and 2."""

    path: str
    parameter: Result
    name: str | int
    value: Result


@record
class SetItem:
    """Of format version 1, as is `SetAttribute`."""

    path: str
    key: str
    value: Result


@record
class SetAttribute:
    path: str
    name: str
    value: Result


@record
class MarkStepped:
    """Tell a scheduler that its optimizer has stepped."""

    path: str


@record
class StepScheduler:
    path: str
    arguments: Result  # a pair of positional and keyword arguments


# Where an object keeps its entries: in itself, its `__dict__`, a module's table of that name, or its fields or slots.
Table = Literal["", "__dict__", "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "fields"]


@record
class Update:
    path: str
    table: Table
    removed: tuple[Result, ...]
    items: tuple[tuple[Result, Result], ...]


@record
class Refill:
    """Give a container other contents."""

    path: str
    table: Table
    items: tuple[tuple[Result, Result], ...]


@record
class Invoke:
    """Call a method, such as a list's `append` or a file's `write`."""

    owner: Result
    method: str
    arguments: Result  # a pair of positional and keyword arguments


@record
class Caller:
    """The line that a log record or a warning names."""

    module: str
    function: str
    line: int


@record
class Log:
    logger: Result
    level: int
    arguments: Result  # the message, its arguments, `extra`, and pairs of a tensor in those and its `grad_fn`'s name
    caller: Caller


@record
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
