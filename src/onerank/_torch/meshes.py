"""The insides of device meshes and process groups."""

import contextlib
import datetime
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh, _mesh_resources

from onerank._torch import releases
from onerank._torch.overrides import Overrides, stock

# Where one mesh dimension lies in its root's list of ranks: sizes, then strides.
Layout = tuple[tuple[int, ...], tuple[int, ...]]


def root_of(mesh: DeviceMesh) -> DeviceMesh:
    return mesh._get_root_mesh()


def ranks_of(root: DeviceMesh) -> tuple[int, ...]:
    return root._flatten_rank_map


def layout_of(mesh: DeviceMesh, dim: int) -> Layout:
    return releases.sizes_and_strides(mesh._layout[dim])


def rows_along(root: DeviceMesh, layout: Layout) -> list[list[int]]:
    """Every line of ranks along one dimension, each in the order of its coordinates."""
    return releases.one_dim_layout(*layout).remap_to_tensor(root._rank_map).tolist()


def mesh_tensor(mesh: DeviceMesh, rank: int) -> torch.Tensor:
    """What `mesh.mesh` is on `rank`."""
    return mesh._get_mesh_tensor_from_full_mesh(mesh._layout.remap_to_tensor(mesh._rank_map), rank)


def own_coordinate(mesh: DeviceMesh) -> Sequence[int] | None:
    """This process's true coordinate, even while a trace sees symbols."""
    return getattr(mesh, "_coordinate_on_dim", None)


def group_names(mesh: DeviceMesh) -> tuple[str, ...]:
    return tuple(getattr(mesh, "_dim_group_names", ()))


def group_named(name: Any) -> dist.ProcessGroup:
    return c10d._resolve_process_group(name)


def flattened_meshes(root: DeviceMesh) -> dict[str, DeviceMesh]:
    return root._flatten_mapping


def entered_meshes() -> list[DeviceMesh]:
    """The meshes of the enclosing `with mesh:` blocks."""
    return _mesh_resources.mesh_stack


def flatten(root: DeviceMesh, name: str, layout: Layout, connect: bool = True) -> DeviceMesh:
    """The flattened mesh `name`. Making it anew is a collective act, unless it is left without a group."""
    if name not in root._flatten_mapping:
        root._flatten_mapping[name] = DeviceMesh(
            root.device_type,
            _layout=releases.one_dim_layout(*layout),
            _rank_map=root._rank_map,
            mesh_dim_names=(name,),
            _root_mesh=root,
            _init_backend=connect,
        )
    return root._flatten_mapping[name]


def default_store() -> Any:
    return c10d._get_default_store()


def address_of(store: Any) -> str:
    """Such as ` at host:port`, for a message."""
    store = getattr(store, "_underlying_non_prefix_store", store)
    return f" at {store.host}:{store.port}" if isinstance(store, dist.TCPStore) else ""


def group_count() -> int:
    """Of the table that a new group enters last, since another thread may be making one."""
    return len(c10d._pg_backend_config)


def members_of(name: str) -> list[int]:
    return dist.get_process_group_ranks(group_named(name))


def timeout_of(group: dist.ProcessGroup) -> datetime.timedelta:
    """How long the group waits for an absent member."""
    try:
        return group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):  # a back end that keeps no options
        return default_store().timeout


def fake_store() -> dist.Store:
    """The store of PyTorch's fake process group. Importing it registers that back end."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    return FakeStore()


def skip_gradient_reductions(overrides: Overrides) -> None:
    """DDP's reducer takes its results from futures, which the fake process group leaves empty."""
    for name in ("prepare_for_backward", "_delay_all_reduce"):
        overrides.attribute(native.Reducer, name, lambda *_: None)


class _UnconnectedGroup(dist.ProcessGroup):
    """Stands for a group that the ranks will make together once the program is ready."""

    group_name: Any = None


def defer_flattening(overrides: Overrides, flattened: Callable[[DeviceMesh], object]) -> None:
    """Let a trace flatten a mesh without the other ranks, and tell `flattened` of each such mesh."""

    def create(mesh: DeviceMesh, name: str | None, *options: Any) -> DeviceMesh:
        name = name or "_".join(mesh.mesh_dim_names or ())
        if mesh.mesh_dim_names == (name,):
            return mesh
        root, collapsed = mesh._get_root_mesh(), releases.collapsed(mesh._layout)
        with real_tensors():
            if name in root._flatten_mapping or name in (root.mesh_dim_names or ()):
                original(mesh, name, *options)  # only checks
            else:
                flat = flatten(root, name, releases.sizes_and_strides(collapsed), connect=False)
                overrides.callback(root._flatten_mapping.pop, name)
                group = _UnconnectedGroup(0, flat.size())  # type: ignore[call-arg]
                group.group_name = f"onerank-{id(flat)}"
                native._register_process_group(group.group_name, group)
                overrides.callback(lambda: native._unregister_process_group(group.group_name))
                flat._dim_group_names = [group.group_name]
            flattened(root._flatten_mapping[name])
        return root._flatten_mapping[name]

    original = overrides.method(DeviceMesh, "_create_flatten_mesh", create)


def override_coordinates(overrides: Overrides, coordinate: Callable[[DeviceMesh, int], Any]) -> None:
    def all_coordinates(mesh: DeviceMesh) -> tuple[Any, ...] | None:
        return None if own_coordinate(mesh) is None else tuple(coordinate(mesh, dim) for dim in range(mesh.ndim))

    overrides.method(DeviceMesh, "_sym_get_coordinate", coordinate)
    overrides.method(DeviceMesh, "get_coordinate", all_coordinates)


def real_tensors() -> contextlib.ExitStack:
    """Step outside any trace: stock functions, no fake tensors, no recording."""
    from torch.utils._python_dispatch import _disable_current_modes

    stack = contextlib.ExitStack()
    stack.enter_context(stock())
    if torch._C._len_torch_dispatch_stack():
        stack.enter_context(_disable_current_modes())
    return stack


def backend_timeout(backend: Any) -> datetime.timedelta:
    return backend.options._timeout


def set_backend_timeout(backend: Any, timeout: datetime.timedelta) -> None:
    (getattr(backend, "set_timeout", None) or backend._set_default_timeout)(timeout)
