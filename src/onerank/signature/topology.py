"""The meshes and process groups that a call can reach, under labels that are the same on every rank."""

import copy
import functools

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from onerank._torch import meshes as torch_meshes
from onerank.program.program import digest
from onerank.program.sources import WORLD, Axis

# What a script has asked for where `precompile` gave it fake groups: by a group's name, or None for the default one.
requested_backends: dict[str | None, str | None] = {}


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def mesh_identity(mesh: DeviceMesh) -> tuple[DeviceMesh, tuple[str, ...]]:
    """`mesh["tp"]` is a new object each time, while equal meshes may have different groups."""
    return mesh, torch_meshes.group_names(mesh)


def backend_of(group: dist.ProcessGroup | None) -> str:
    """As the job will have it. A group that names none has the default group's."""
    named = requested_backends.get(group.group_name) if group else None
    return dist.Backend(name) if (name := named or requested_backends.get(None)) else dist.get_backend(group)


class Topology:
    def __init__(self) -> None:
        self.facts: dict[str, str] = {}
        self.meshes: dict[str, DeviceMesh] = {}
        self.groups: dict[str, dist.ProcessGroup] = {}
        self.axes: dict[str, Axis] = {}  # of the groups that belong to a mesh
        self.mesh_labels: dict[tuple[DeviceMesh, tuple[str, ...]], str] = {}
        self.group_labels: dict[str, str] = {}  # by the group's name in this process
        if dist.is_initialized() and dist.group.WORLD is not None:
            self.group(dist.group.WORLD)

    def fork(self) -> "Topology":
        twin = copy.copy(self)
        vars(twin).update({name: dict(table) for name, table in vars(self).items()})
        return twin

    def peers(self) -> list[int]:
        """The ranks that are in, and out of, the same meshes as this one."""
        ranks = set(range(world_size()))
        for mesh in self.meshes.values():
            members = set(torch_meshes.ranks_of(torch_meshes.root_of(mesh)))
            ranks = ranks - members if torch_meshes.own_coordinate(mesh) is None else ranks & members
        return sorted(ranks)

    def group(self, group: dist.ProcessGroup) -> str:
        if group.group_name not in self.group_labels:
            label = f"group{len(self.groups)}" if self.groups else WORLD
            self.groups[label], self.group_labels[group.group_name] = group, label
            self.facts[f"<{label}>"] = f"{group.size()} ranks"
        return self.group_labels[group.group_name]

    def mesh(self, mesh: DeviceMesh) -> str:
        if label := self.mesh_labels.get(mesh_identity(mesh)):
            return label
        root = torch_meshes.root_of(mesh)
        root_label = None if mesh_identity(root) == mesh_identity(mesh) else self.mesh(root)
        label = f"mesh{len(self.meshes)}"
        self.meshes[label], self.mesh_labels[mesh_identity(mesh)] = mesh, label
        layouts = [torch_meshes.layout_of(mesh, dim) for dim in range(mesh.ndim)]
        groups = [self.group(torch_meshes.group_named(name)) for name in torch_meshes.group_names(mesh)]
        for group, layout in zip(groups, layouts):
            self.axes.setdefault(group, Axis(root_label or label, *layout))
        self.facts[f"<{label}>"] = "; ".join(
            [
                f"{mesh.device_type} mesh of shape {tuple(mesh.shape)}",
                f"names {mesh.mesh_dim_names}",
                f"{layouts} within {root_label}" if root_label else _order(torch_meshes.ranks_of(mesh), world_size()),
                "without this rank" if torch_meshes.own_coordinate(mesh) is None else f"groups {groups}",
            ]
        )
        return label


@functools.lru_cache(64)
def _order(ranks: tuple[int, ...], world: int) -> str:
    """A mesh over part of the job may hold other ranks in another process, and can still share its program."""
    if len(ranks) < world:
        return "over some ranks"
    return "ranks in order" if ranks == tuple(range(world)) else f"ranks in the order {digest(ranks)}"
