"""Where a rank finds what a program needs: its meshes and groups, its symbols' values, and what its trace read.

A *path*, such as `model.layers.0.weight`, names something that a call can reach. A *label*, such as `mesh0`, names a
mesh or a group alike on every rank.
"""

from __future__ import annotations

from dataclasses import dataclass

WORLD = "world"
SEED = "<seed>"  # the path of the input that a call draws from the CPU's generator, for its random ops
GLOBALS = "globals of {}"  # the path of a module's namespace
GPU_SEED = "<GPU seed>"


@dataclass(frozen=True)
class Axis:
    """Where one dimension of a mesh lies in its root mesh's list of ranks."""

    root: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class NamedMesh:
    label: str


@dataclass(frozen=True)
class SlicedMesh:
    parent: MeshRef
    names: tuple[str, ...]


@dataclass(frozen=True)
class FlatMesh:
    """A flattened mesh, or its one group. The ranks make it when they first bind the program."""

    name: str
    axis: Axis


@dataclass(frozen=True)
class NamedGroup:
    label: str


MeshRef = NamedMesh | SlicedMesh | FlatMesh
GroupRef = NamedGroup | FlatMesh


# Symbols.


@dataclass(frozen=True)
class Rank:
    pass


@dataclass(frozen=True)
class Coordinate:
    axis: Axis


@dataclass(frozen=True)
class GroupRank:
    group: GroupRef


@dataclass(frozen=True)
class Member:
    """The global rank of one member of a group."""

    group: GroupRef
    index: int


@dataclass(frozen=True)
class FirstMember:
    """The group rank of the member whose coordinate along `axis` is 0."""

    group: GroupRef
    axis: Axis


@dataclass(frozen=True)
class MembersHash:
    group: GroupRef


@dataclass(frozen=True)
class MeshRanksHash:
    axes: tuple[Axis, ...]


@dataclass(frozen=True)
class DeviceIndex:
    pass


@dataclass(frozen=True)
class Number:
    path: str


@dataclass(frozen=True)
class Derived:
    formula: str  # Python, over earlier symbols


@dataclass(frozen=True)
class Object:
    """The very object that the call has at this path."""

    path: str


RankSource = Rank | Coordinate | GroupRank | Member | FirstMember | MembersHash | MeshRanksHash
Source = RankSource | DeviceIndex | Number | Derived | Object


# Reads.


@dataclass(frozen=True)
class Global:
    module: str
    name: str


@dataclass(frozen=True)
class Attribute:
    path: str
    name: str


@dataclass(frozen=True)
class AttributeNames:
    path: str


@dataclass(frozen=True)
class Import:
    module: str


@dataclass(frozen=True)
class CachedCall:
    """As `MemoisedCall`, in format version 1."""

    path: str
    args: tuple[int | str, ...]


@dataclass(frozen=True)
class Environment:
    name: str


@dataclass(frozen=True)
class SourceFile:
    module: str


@dataclass(frozen=True)
class Settings:
    """The flags that kernels consult, and how named devices relate to this rank's."""


@dataclass(frozen=True)
class Contents:
    """Of the call's lists, dicts and sets, but for those that the step only writes to."""

    unread: tuple[str, ...]


@dataclass(frozen=True)
class Length:
    """Of a list whose items the step never reads."""

    path: str


@dataclass(frozen=True)
class Gradients:
    """What a backward pass depends on: each `.grad`, hooks on accumulation, and saved-tensor hooks."""


@dataclass(frozen=True)
class MemoisedCall:
    """What a memoised function holds for some arguments, or that it holds nothing."""

    path: str
    arguments: str  # Python
    is_cached: bool


@dataclass(frozen=True)
class LibraryNames:
    """Functions and methods of a library, which count if somebody has replaced them."""

    module: str
    owner: str  # a class in the module, or empty
    names: tuple[str, ...]


@dataclass(frozen=True)
class LogLevel:
    path: str  # of a logger, or empty if `logging.getLogger(name)` gives it
    name: str


Read = (
    Contents
    | Length
    | Gradients
    | MemoisedCall
    | LibraryNames
    | LogLevel
    | Global
    | Attribute
    | AttributeNames
    | Import
    | CachedCall
    | Environment
    | SourceFile
    | Settings
)
