"""One rank's value for each symbol of a program, worked out from the call's meshes and groups without tracing."""

import builtins
import contextlib
import functools
import math
from collections.abc import Mapping
from typing import Any, assert_never

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from onerank._torch import meshes as torch_meshes
from onerank.program import sources
from onerank.program.program import digest
from onerank.signature.call import Signature
from onerank.signature.topology import Topology, own_rank

FORMULA_NAMES = {"math": math, **{name: getattr(builtins, name) for name in ("abs", "float", "max", "min", "round")}}


class Unknown(Exception):
    """This process cannot tell the value, as for another rank's own process group."""


@functools.lru_cache(4096)
def _compiled(formula: str) -> Any:
    return compile(formula, "<formula>", "eval")


def evaluate(formula: str, values: Mapping[str, Any]) -> Any:
    return eval(_compiled(formula), {"__builtins__": {}, **FORMULA_NAMES}, values)


@functools.lru_cache(64)
def _positions(root: DeviceMesh, layout: torch_meshes.Layout) -> dict[int, tuple[list[int], int]]:
    """Each rank's line along an axis, and its coordinate there."""
    with torch_meshes.real_tensors():
        return {rank: (row, index) for row in torch_meshes.rows_along(root, layout) for index, rank in enumerate(row)}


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

    def __init__(self, topology: Topology, rank: int, known: dict[str, Any] | None = None) -> None:
        self._topology, self.rank = topology, rank
        self._groups = {} if known is None else known  # may be shared among the positions of many ranks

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
                return self._line(axis)[1]
            case sources.GroupRank(group):
                return self.members(group).index(self.rank)
            case sources.Member(group, index):
                return self.members(group)[index]
            case sources.FirstMember(group, axis):
                return self.members(group).index(self._line(axis)[0][0])
            case sources.MembersHash(group):
                return int(digest(self.members(group))[:12], 16)
            case sources.MeshRanksHash(axes):
                return int(digest([_ranks_digest(self._topology.meshes[axes[0].root]), self._corner(axes)])[:12], 16)
        assert_never(source)

    def members(self, group: sources.GroupRef) -> list[int]:
        """The ranks of this rank's counterpart of a group, in the order of their group ranks."""
        if isinstance(group, sources.FlatMesh):
            return sorted(self._line(group.axis)[0])
        if group.label not in self._groups:
            with torch_meshes.real_tensors():
                ours = dist.get_process_group_ranks(self._topology.groups[group.label])
            self._groups[group.label] = ours, set(ours), ours == sorted(ours)
        ours, lookup, is_sorted = self._groups[group.label]
        if self.rank in lookup:
            return ours
        if group.label not in self._topology.axes:
            raise Unknown
        line = self._line(self._topology.axes[group.label])[0]
        return sorted(line) if is_sorted else line

    def _line(self, axis: sources.Axis) -> tuple[list[int], int]:
        root = self._topology.meshes[axis.root]
        if (found := _positions(root, (axis.sizes, axis.strides)).get(self.rank)) is None:
            raise Unknown
        return found

    def _corner(self, axes: tuple[sources.Axis, ...]) -> int:
        """The first rank of the submesh that `axes` span, which with the root's ranks fixes all the others."""
        rank = self.rank
        for axis in axes:
            rank = RankPosition(self._topology, rank)._line(axis)[0][0]
        return rank


@functools.lru_cache(64)
def _ranks_digest(root: DeviceMesh) -> str:
    return digest(torch_meshes.ranks_of(root))


def own_position(topology: Topology) -> RankPosition:
    return RankPosition(topology, own_rank())
