"""Follows what a script does with its rank before it reaches a step, to learn which other ranks might differ."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from onerank._torch import meshes

_MOST_SIDES = 16


class RankTracker:
    def __init__(self, world_size: int, rank: int) -> None:
        self._world_size, self._rank = world_size, rank
        self._tests: dict[bytes, np.ndarray] = {}
        self.was_read = False
        self.lines: list[list[int]] = []

    def sides(self) -> list[int]:
        """One rank for each combination of outcomes that the script's comparisons have."""
        if not self._tests:
            return []
        _, first = np.unique(np.stack(list(self._tests.values()), axis=1), axis=0, return_index=True)
        return sorted(first.tolist())[:_MOST_SIDES]

    def note_test(self, outcomes: np.ndarray) -> None:
        self._tests.setdefault(outcomes.tobytes(), outcomes)

    def note_axis(self, root: DeviceMesh, layout: meshes.Layout) -> list[list[int]]:
        rows = meshes.rows_along(root, layout)
        self.lines += [row for row in rows if self._rank in row and row not in self.lines]
        return rows

    def untracked(self, value: Any, *_: Any, **__: Any) -> Any:
        self.was_read = True
        return value

    def group_rank(self, value: int, group: Any = None) -> int:
        if group not in (None, dist.group.WORLD):
            return self.untracked(value)
        return self._tracked(value, [range(self._world_size)])

    def local_rank(self, value: int, mesh: DeviceMesh, mesh_dim: int | str | None = None) -> int:
        names: Any = mesh.mesh_dim_names or ()
        if isinstance(mesh_dim, str) and mesh_dim not in names:
            return self.untracked(value)
        dim = names.index(mesh_dim) if isinstance(mesh_dim, str) else mesh_dim or 0
        return self._tracked(value, list(map(sorted, self._rows(mesh, dim))))

    def coordinate(self, value: Any, mesh: DeviceMesh) -> Any:
        self.was_read = True
        return value and tuple(self._tracked(each, self._rows(mesh, dim)) for dim, each in enumerate(value))

    def _rows(self, mesh: DeviceMesh, dim: int) -> list[list[int]]:
        return self.note_axis(meshes.root_of(mesh), meshes.layout_of(mesh, dim))

    def _tracked(self, value: int, rows: Sequence[Sequence[int]]) -> int:
        self.was_read = True
        everywhere = np.full(self._world_size, -1)
        everywhere[np.array(rows)] = np.arange(len(rows[0]))
        return _Tracked(value, everywhere, self)


class _Tracked(int):
    """An int that knows its value on every rank."""

    everywhere: np.ndarray
    tracker: RankTracker

    def __new__(cls, value: int, everywhere: np.ndarray, tracker: RankTracker) -> "_Tracked":
        number = super().__new__(cls, value)
        number.everywhere, number.tracker = everywhere, tracker
        return number

    def __reduce__(self) -> Any:
        return int, (int(self),)

    def __bool__(self) -> bool:
        return self != 0

    __hash__ = int.__hash__


def _lifted(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[_Tracked, Any], Any]:
    def method(number: _Tracked, other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        order = -1 if reflected else 1
        value = function(*(int(number), int(other))[::order])
        if abs(int(other)) >= 2**62:
            return value
        with np.errstate(all="ignore"):
            everywhere = function(*(number.everywhere, getattr(other, "everywhere", other))[::order])
        if isinstance(value, bool):
            number.tracker.note_test(everywhere)
            return value
        return _Tracked(value, everywhere, number.tracker)

    return method


for _name in ("add", "sub", "mul", "floordiv", "mod", "and"):
    setattr(_Tracked, f"__{_name}__", _lifted(getattr(operator, f"__{_name}__")))
    setattr(_Tracked, f"__r{_name}__", _lifted(getattr(operator, f"__{_name}__"), reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_Tracked, f"__{_name}__", _lifted(getattr(operator, _name)))
