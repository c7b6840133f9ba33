"""One rank's value for each symbol of a program, worked out from the call's meshes and groups without tracing."""

import builtins
import functools
import math
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from onerank._torch import meshes as inside
from onerank.artifact.program import Recipe, digest
from onerank.signature.call import Signature
from onerank.signature.topology import Axis, Topology, own_rank

_FORMULA_NAMES = {"math": math, **{name: getattr(builtins, name) for name in ("abs", "float", "max", "min", "round")}}


class Unknown(Exception):
    """This process cannot tell the value, as for another rank's own process group."""


@functools.lru_cache(4096)
def _compiled(formula: str) -> Any:
    return compile(formula, "<formula>", "eval")


def evaluate(formula: str, values: Mapping[str, Any]) -> Any:
    return eval(_compiled(formula), {"__builtins__": {}, **_FORMULA_NAMES}, values)


@functools.lru_cache(64)
def _positions(root: DeviceMesh, layout: inside.Layout) -> dict[int, tuple[list[int], int]]:
    """Each rank's line along an axis, and its coordinate there."""
    with inside.real_tensors():
        return {rank: (row, index) for row in inside.rows_along(root, layout) for index, rank in enumerate(row)}


def axis_from(recipe: Recipe) -> Axis:
    root, sizes, strides = recipe
    return root, (tuple(sizes), tuple(strides))


def find_mesh(topology: Topology, recipe: Recipe) -> DeviceMesh:
    match recipe:
        case ["slice", parent, names]:
            return find_mesh(topology, parent)[tuple(names)]
        case ["flat", name, axis]:
            root, layout = axis_from(axis)
            return inside.flatten(topology.meshes[root], name, layout)
    return topology.meshes[recipe[1]]


def find_group(topology: Topology, recipe: Recipe) -> dist.ProcessGroup:
    return find_mesh(topology, recipe).get_group() if recipe[0] == "flat" else topology.groups[recipe[1]]


class Place:
    """Where `rank` stands. It need not be this process's rank."""

    def __init__(self, topology: Topology, rank: int, known: dict[str, Any] | None = None) -> None:
        self._topology, self.rank = topology, rank
        self._groups = {} if known is None else known  # may be shared among the places of many ranks

    def values(self, symbols: Mapping[str, Recipe], signature: Signature) -> dict[str, Any]:
        """Symbols that this process cannot work out for the rank are left out."""
        values: dict[str, Any] = {}
        for name, recipe in symbols.items():
            try:
                match recipe:
                    case ["number", path]:
                        values[name] = signature.numbers[path]
                    case ["object", path]:
                        values[name] = signature.objects[path]
                    case ["device index"]:
                        values[name] = getattr(signature.accelerator, "index", None)
                    case ["formula", formula]:
                        values[name] = evaluate(formula, values)
                    case _:
                        values[name] = self.value(recipe)
            except (Unknown, NameError):
                pass
        return values

    def value(self, recipe: Recipe) -> int:
        match recipe:
            case ["rank"]:
                return self.rank
            case ["coordinate", axis]:
                return self._line(axis_from(axis))[1]
            case ["group_rank", group]:
                return self.members(group).index(self.rank)
            case ["member", group, index]:
                return self.members(group)[index]
            case ["origin", group, axis]:  # the group rank of the member whose coordinate is 0
                return self.members(group).index(self._line(axis_from(axis))[0][0])
            case ["members", group]:
                return int(digest(self.members(group))[:12], 16)
            case ["mesh_ranks", axes]:
                root = self._topology.meshes[axes[0][0]]
                return int(digest([_ranks_digest(root), self._corner(axes)])[:12], 16)
        raise ValueError(f"unknown symbol {recipe}")

    def members(self, group: Recipe) -> list[int]:
        """The ranks of this rank's counterpart of a group, in the order of their group ranks."""
        if group[0] == "flat":
            return sorted(self._line(axis_from(group[2]))[0])
        if group[1] not in self._groups:
            with inside.real_tensors():
                ours = dist.get_process_group_ranks(self._topology.groups[group[1]])
            self._groups[group[1]] = ours, set(ours), ours == sorted(ours)
        ours, lookup, is_sorted = self._groups[group[1]]
        if self.rank in lookup:
            return ours
        if group[1] not in self._topology.axes:
            raise Unknown
        line = self._line(self._topology.axes[group[1]])[0]
        return sorted(line) if is_sorted else line

    def _line(self, axis: Axis) -> tuple[list[int], int]:
        root = self._topology.meshes[axis[0]]
        if (found := _positions(root, axis[1]).get(self.rank)) is None:
            raise Unknown
        return found

    def _corner(self, axes: list[Recipe]) -> int:
        """The first rank of the submesh that `axes` span, which with the root's ranks fixes all the others."""
        rank = self.rank
        for axis in axes:
            rank = Place(self._topology, rank)._line(axis_from(axis))[0][0]
        return rank


@functools.lru_cache(64)
def _ranks_digest(root: DeviceMesh) -> str:
    return digest(inside.ranks_of(root))


def own_place(topology: Topology) -> Place:
    return Place(topology, own_rank())
