"""Where a rank finds what a program needs: its meshes and groups, its symbols' values, and what its trace read.

A *path*, such as `model.layers.0.weight`, names something that a call can reach. A *label*, such as `mesh0`, names a
mesh or a group alike on every rank.
"""

from __future__ import annotations

from onerank.program.record import record

WORLD = "world"
SEED = "<seed>"  # the path of the input that a call draws from the CPU's generator, for its random ops
GLOBALS = "globals of {}"  # the path of a module's namespace
GPU_SEED = "<GPU seed>"


@record
class Axis:
    """Where one dimension of a mesh lies in its root mesh's list of ranks."""

    root: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


@record
class NamedMesh:
    label: str


@record
class SlicedMesh:
    parent: MeshRef
    names: tuple[str, ...]


@record
class FlatMesh:
    """A flattened mesh, or its one group. The ranks make it when they first bind the program."""

    name: str
    axis: Axis


@record
class NamedGroup:
    label: str


MeshRef = NamedMesh | SlicedMesh | FlatMesh
GroupRef = NamedGroup | FlatMesh


# Symbols.


@record
class Rank:
    pass


@record
class Coordinate:
    axis: Axis


@record
class GroupRank:
    group: GroupRef


@record
class Member:
    """The global rank of one member of a group."""

    group: GroupRef
    index: int


@record
class FirstMember:
    """The group rank of the member whose coordinate along `axis` is 0."""

    group: GroupRef
    axis: Axis


@record
class MembersHash:
    group: GroupRef


@record
class MeshRanksHash:
    axes: tuple[Axis, ...]


@record
class DeviceIndex:
    pass


@record
class Number:
    path: str


@record
class Derived:
    formula: str  # Python, over earlier symbols


@record
class Object:
    """The very object that the call has at this path."""

    path: str


RankSource = Rank | Coordinate | GroupRank | Member | FirstMember | MembersHash | MeshRanksHash
Source = RankSource | DeviceIndex | Number | Derived | Object


# Reads.


@record
class Global:
    module: str
    name: str


@record
class Attribute:
    path: str
    name: str


@record
class AttributeNames:
    path: str


@record
class Import:
    module: str


@record
class CachedCall:
    """As `MemoisedCall`, in format version 1."""

    path: str
    args: tuple[int | str, ...]


@record
class Environment:
    name: str


@record
class Backend:
    """What `get_backend` says of a group."""

    group: str  # its label


@record
class SourceFile:
    module: str


@record
class Settings:
    """The flags that kernels consult, and how named devices relate to this rank's."""


@record
class Contents:
    """Of the call's lists, dicts and sets, but for those that the step only writes to."""

    unread: tuple[str, ...]


@record
class Length:
    """Of a list whose items the step never reads."""

    path: str


@record
class Item:
    """The one item of a list or dict that the step uses, which the number at the path `index` selects."""

    path: str
    index: str


@record
class Gradients:
    """What a backward pass depends on: each `.grad`, hooks on accumulation, and saved-tensor hooks."""


@record
class MemoisedCall:
    """What a memoised function holds for some arguments, or that it holds nothing."""

    path: str
    arguments: str  # Python
    is_cached: bool


@record
class LibraryNames:
    """Functions and methods of a library, which count if somebody has replaced them."""

    module: str
    owner: str  # a class in the module, or empty
    names: tuple[str, ...]


@record
class LogLevel:
    path: str  # of a logger, or empty if `logging.getLogger(name)` gives it
    name: str


@record
class Identity:
    """An object's `id`, which the step may have looked up among others."""

    path: str


@record
class OperatorRules:
    """What is registered for a custom operator: its backward pass, its fake kernel and its rule for autocast."""

    operator: str


@record
class ShardingRules:
    """Those that the application has registered for any of these operators."""

    operators: tuple[str, ...]


Read = (
    Contents
    | Backend
    | Length
    | Item
    | OperatorRules
    | ShardingRules
    | Gradients
    | MemoisedCall
    | LibraryNames
    | LogLevel
    | Identity
    | Global
    | Attribute
    | AttributeNames
    | Import
    | CachedCall
    | Environment
    | SourceFile
    | Settings
)
