"""One rank's value for each symbol of a program, worked out from the call's meshes and groups without tracing."""

import builtins
import contextlib
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, assert_never

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from onerank._torch import endings
from onerank._torch import meshes as torch_meshes
from onerank.program import sources
from onerank.program.program import digest
from onerank.signature.call import Signature
from onerank.signature.topology import Topology, own_rank

FORMULA_NAMES = {"math": math, **{name: getattr(builtins, name) for name in ("abs", "float", "max", "min", "round")}}
Columns = Mapping[str, Sequence[Any]]  # a row for each rank, or for each kind of rank


class Unknown(Exception):
    """This process cannot tell the value, as for another rank's own process group."""


@functools.lru_cache(4096)
def _compiled(formula: str) -> Any:
    return compile(formula, "<formula>", "eval")


def evaluate(formula: str, values: Mapping[str, Any]) -> Any:
    return eval(_compiled(formula), {"__builtins__": {}, **FORMULA_NAMES}, values)


def evaluate_columns(formula: str, columns: Columns) -> tuple[Any, ...]:
    """For each row."""
    code = _compiled(f"lambda {', '.join(columns)}: {formula}")
    return tuple(map(eval(code, {"__builtins__": {}, **FORMULA_NAMES}), *columns.values()))


class _Ranks:
    """The members of a group or of a line of a mesh, in order. What is asked of them is worked out once for all."""

    def __init__(self, ranks: list[int]) -> None:
        self.ranks = ranks

    @functools.cached_property
    def places(self) -> dict[int, int]:
        return dict(zip(self.ranks, itertools.count()))

    @functools.cached_property
    def sorted(self) -> "_Ranks":
        return self if (ranks := sorted(self.ranks)) == self.ranks else _Ranks(ranks)

    @functools.cached_property
    def hash(self) -> int:
        return int(digest(self.ranks)[:12], 16)


@functools.lru_cache(64)
def _lines(root: DeviceMesh, layout: torch_meshes.Layout) -> dict[int, _Ranks]:
    """Each rank's line along an axis."""
    with torch_meshes.real_tensors():
        return {rank: line for line in map(_Ranks, torch_meshes.rows_along(root, layout)) for rank in line.ranks}


def find_mesh(topology: Topology, mesh: sources.MeshRef) -> DeviceMesh:
    match mesh:
        case sources.NamedMesh(label):
            return topology.meshes[label]
        case sources.SlicedMesh(parent, names):
            return find_mesh(topology, parent)[names]
        case sources.FlatMesh(name, axis):
            return torch_meshes.flatten(topology.meshes[axis.root], name, (axis.sizes, axis.strides))
    assert_never(mesh)


def find_group(topology: Topology, group: sources.GroupRef) -> dist.ProcessGroup:
    return (
        find_mesh(topology, group).get_group() if isinstance(group, sources.FlatMesh) else topology.groups[group.label]
    )


class RankPosition:
    """Where `rank` stands in the call's meshes and groups. It need not be this process's rank."""

    def __init__(self, topology: Topology, rank: int) -> None:
        self._topology, self.rank = topology, rank
        self._groups: dict[str, _Ranks] = {}

    def values(self, symbols: Mapping[str, sources.Source], signature: Signature) -> dict[str, Any]:
        """Symbols that this process cannot work out for the rank are left out."""
        values: dict[str, Any] = {}
        for name, source in symbols.items():
            with contextlib.suppress(Unknown, NameError):
                match source:
                    case sources.Number(path):
                        values[name] = signature.numbers[path]
                    case sources.Object(path):
                        values[name] = signature.objects[path]
                    case sources.DeviceIndex():
                        values[name] = getattr(signature.accelerator, "index", None)
                    case sources.Derived(formula):
                        values[name] = evaluate(formula, values)
                    case _:
                        values[name] = self.value(source)
        return values

    def value(self, source: sources.RankSource) -> int:
        match source:
            case sources.Rank():
                return self.rank
            case sources.Coordinate(axis):
                return self._line(axis).places[self.rank]
            case sources.GroupRank(group):
                return self._members(group).places[self.rank]
            case sources.Member(group, index):
                return self.members(group)[index]
            case sources.FirstMember(group, axis):
                return self._members(group).places[self._line(axis).ranks[0]]
            case sources.MembersHash(group):
                return self._members(group).hash
            case sources.MeshRanksHash(axes):
                return _submesh_hash(self._topology.meshes[axes[0].root], self._corner(axes))
        assert_never(source)

    def members(self, group: sources.GroupRef) -> list[int]:
        """The ranks of this rank's counterpart of a group, in the order of their group ranks."""
        return self._members(group).ranks

    def _members(self, group: sources.GroupRef) -> _Ranks:
        if isinstance(group, sources.FlatMesh):
            return self._line(group.axis).sorted
        if group.label not in self._groups:
            with torch_meshes.real_tensors():
                self._groups[group.label] = _Ranks(dist.get_process_group_ranks(self._topology.groups[group.label]))
        if self.rank in (ours := self._groups[group.label]).places:
            return ours
        if group.label not in self._topology.axes:
            raise Unknown
        line = self._line(self._topology.axes[group.label])
        return line.sorted if ours.sorted is ours else line

    def _line(self, axis: sources.Axis) -> _Ranks:
        if (found := _lines(self._topology.meshes[axis.root], (axis.sizes, axis.strides)).get(self.rank)) is None:
            raise Unknown
        return found

    def _corner(self, axes: tuple[sources.Axis, ...]) -> int:
        """The first rank of the submesh that `axes` span, which with the root's ranks fixes all the others."""
        rank = self.rank
        for axis in axes:
            rank = RankPosition(self._topology, rank)._line(axis).ranks[0]
        return rank


@functools.lru_cache(64)
def _ranks_digest(root: DeviceMesh) -> str:
    return digest(torch_meshes.ranks_of(root))


@functools.lru_cache(4096)
def _submesh_hash(root: DeviceMesh, corner: int) -> int:
    return int(digest([_ranks_digest(root), corner])[:12], 16)


@endings.before_a_group_ends
def _forget_meshes(_: dist.ProcessGroup) -> None:
    for cached in (_lines, _ranks_digest, _submesh_hash):
        cached.cache_clear()


def value_on_each(topology: Topology, ranks: Sequence[int], source: sources.RankSource, default: int) -> list[int]:
    """`default` stands for what this process cannot tell."""
    position, found = RankPosition(topology, 0), []
    for position.rank in ranks:
        try:
            found.append(position.value(source))
        except Unknown:
            found.append(default)
    return found


def own_position(topology: Topology) -> RankPosition:
    return RankPosition(topology, own_rank())
