"""Every way for a step to learn where its rank stands. Each gives a symbol, or adds to the program's condition."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from onerank._torch import meshes
from onerank._torch.overrides import Overrides
from onerank.capture.recorder import Recorder
from onerank.program.sources import (
    WORLD,
    Axis,
    Backend,
    Coordinate,
    FirstMember,
    FlatMesh,
    GroupRank,
    GroupRef,
    Member,
    MembersHash,
    MeshRanksHash,
    MeshRef,
    NamedGroup,
    NamedMesh,
    Rank,
    Read,
    SlicedMesh,
)
from onerank.signature.code import called_by_user, called_from_outside
from onerank.signature.topology import Topology, backend_of, mesh_identity, world_size
from onerank.spmd.shards import Size

_MOST_SYMBOLIC_MEMBERS = 64  # larger groups are few, so a program for each costs little
_WORLD = NamedGroup(WORLD)
_UNSEEN = "reaches the step by a way that onerank cannot see. Pass it as an argument, or keep it on a module."


class RankQueries:
    read: Callable[[Read], None]

    def __init__(self, topology: Topology, recorder: Recorder) -> None:
        self._topology, self._recorder, self._symbols = topology, recorder, recorder.symbols
        self._slices: dict[Any, SlicedMesh] = {}
        self._coordinates: dict[tuple[int, int], tuple[DeviceMesh, Size]] = {}
        self.groups: dict[str, GroupRef] = {}  # those that collectives use, by their names in the graph
        self.flattened: list[FlatMesh] = []

    def install(self, overrides: Overrides) -> None:
        def take_slice(mesh: DeviceMesh, names: Any) -> DeviceMesh:
            with meshes.real_tensors():
                part = stock_slice(mesh, names)
            self._slices.setdefault(mesh_identity(part), SlicedMesh(self.mesh_ref(mesh), tuple(part.mesh_dim_names)))
            return part

        def no_new_groups(*_: Any, **__: Any) -> None:
            raise self._recorder.refuse("only one rank runs a step's body, so make meshes and groups before the step.")

        def get_backend(group: dist.ProcessGroup | None = None) -> Any:
            if not called_from_outside():
                return stock_backend(group)
            ref = self._group_ref(group)
            self.read(Backend(ref.label if isinstance(ref, NamedGroup) else WORLD))
            return backend_of(group)

        stock_backend = overrides.function(dist, "get_backend", get_backend)
        stock_slice = overrides.method(DeviceMesh, "__getitem__", take_slice)
        overrides.method(DeviceMesh, "__init__", no_new_groups)
        overrides.function(vars(DeviceMesh)["mesh"], "fget", self._mesh_tensor)
        meshes.override_coordinates(overrides, self.coordinate)
        meshes.defer_flattening(overrides, self._note_flattened)
        overrides.method(dist.ProcessGroup, "rank", self.group_rank)
        overrides.function(dist, "get_group_rank", self._to_group_rank)
        overrides.function(dist, "get_global_rank", self._to_global_rank)
        overrides.function(dist, "get_process_group_ranks", self._member_list)
        for name in ("new_group", "new_subgroups", "new_subgroups_by_enumeration", "split_group"):
            overrides.function(dist.distributed_c10d, name, no_new_groups)

    def rank(self) -> Size:
        return self._symbols.symbol("rank", Rank(), world_size())

    def coordinate(self, mesh: DeviceMesh, dim: int) -> Size:
        if (id(mesh), dim) not in self._coordinates:  # DTensor asks for each op
            symbol = self._symbols.symbol("coordinate", Coordinate(self._axis(mesh, dim)), mesh.size(dim))
            self._coordinates[id(mesh), dim] = mesh, symbol
        return self._coordinates[id(mesh), dim][1]

    def group_rank(self, group: dist.ProcessGroup) -> Size:
        ref = self._group_ref(group)
        if ref == _WORLD:
            return self.rank()
        return self._symbols.symbol("group_rank", GroupRank(ref), group.size())

    def first_member(self, mesh: DeviceMesh, dim: int) -> Size:
        """The group rank of the member whose coordinate along `dim` is 0."""
        ref = FirstMember(self._group_ref(mesh.get_group(dim)), self._axis(mesh, dim))
        return self._symbols.symbol("origin", ref, mesh.size(dim))

    def group_name(self, group: dist.ProcessGroup) -> str:
        ref = self._group_ref(group)
        name = ref.label if isinstance(ref, NamedGroup) else f"flat{self.flattened.index(ref)}"
        self.groups[name] = ref
        return name

    def mesh_ref(self, mesh: DeviceMesh) -> MeshRef:
        if label := self._topology.mesh_labels.get(mesh_identity(mesh)):
            return NamedMesh(label)
        if any(mesh_identity(flat) == mesh_identity(mesh) for flat in self._flattened_meshes()):
            return self._note_flattened(mesh)
        if ref := self._slices.get(mesh_identity(mesh)):
            return ref
        raise self._recorder.refuse(f"{mesh} {_UNSEEN}")

    def _flattened_meshes(self) -> list[DeviceMesh]:
        return [flat for mesh in self._topology.meshes.values() for flat in meshes.flattened_meshes(mesh).values()]

    def _note_flattened(self, mesh: Any) -> FlatMesh:
        ref = FlatMesh(mesh.mesh_dim_names[0], self._axis(mesh, 0))
        if ref not in self.flattened:
            self.flattened.append(ref)
        return ref

    def _axis(self, mesh: DeviceMesh, dim: int) -> Axis:
        root = self._topology.mesh_labels.get(mesh_identity(meshes.root_of(mesh)))
        if root is None:
            raise self._recorder.refuse(f"{mesh} {_UNSEEN}")
        return Axis(root, *meshes.layout_of(mesh, dim))

    def _group_ref(self, group: dist.ProcessGroup | None) -> GroupRef:
        if label := WORLD if group is None else self._topology.group_labels.get(group.group_name):
            return NamedGroup(label)
        for flat in self._flattened_meshes():
            if group is not None and meshes.group_names(flat) == (group.group_name,):
                return self._note_flattened(flat)
        raise self._recorder.refuse(f"a process group {_UNSEEN}")

    def _members(self, group: dist.ProcessGroup | None = None) -> list[int]:
        ref = self._group_ref(group)
        if ref != _WORLD:
            self._symbols.pin("members", MembersHash(ref))
        return list(self._symbols.position.members(ref))

    def _member_list(self, group: dist.ProcessGroup | None = None) -> list[Any]:
        if group is None or group.size() > _MOST_SYMBOLIC_MEMBERS or not called_by_user():
            return self._members(group)
        return [self._to_global_rank(group, index) for index in range(group.size())]

    def _to_group_rank(self, group: dist.ProcessGroup, global_rank: Size) -> Size:
        ref = self._group_ref(group)
        if ref == _WORLD:
            return global_rank
        match self._symbols.source_of(global_rank):
            case Rank():
                return self.group_rank(group)
            case Member(of, index) if of == ref:
                return index
        members = self._members(group)
        if int(global_rank) not in members:
            raise ValueError(f"rank {int(global_rank)} is not in the group of ranks {members}")
        return members.index(int(global_rank))

    def _to_global_rank(self, group: dist.ProcessGroup, group_rank: Size) -> Size:
        ref = self._group_ref(group)
        if ref == _WORLD:
            return group_rank
        if self._symbols.source_of(group_rank) == GroupRank(ref):
            return self.rank()
        if int(group_rank) not in range(group.size()):
            raise ValueError(f"group rank {int(group_rank)} is not in a group of {group.size()}")
        return self._symbols.symbol("member", Member(ref, int(group_rank)), world_size())

    def _mesh_tensor(self, mesh: DeviceMesh) -> torch.Tensor:
        axes = [self._axis(mesh, dim) for dim in range(mesh.ndim)]
        self._symbols.pin("mesh_ranks", MeshRanksHash(tuple(axes)))
        with meshes.real_tensors():
            return self._recorder.allow_literal(meshes.mesh_tensor(mesh, self._symbols.position.rank).clone())
