"""The signature of a call: a walk that also knows tensors, modules, optimizers, meshes and the ambient state."""

import copy
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from onerank._torch import ambient, devices, flags, fsdp, meshes, modules
from onerank._torch import tensors as torch_tensors
from onerank.errors import Refusal
from onerank.program import sources
from onerank.signature import code
from onerank.signature.arguments import Arguments
from onerank.signature.tensors import FirstState, TensorInfo, describe
from onerank.signature.topology import Topology, world_size
from onerank.signature.values import indexed_device, is_number
from onerank.signature.walk import Walk

_RATES = ("lr", "initial_lr", "max_lr", "min_lr")


class Signature(Walk):
    def __init__(self, dynamic: Mapping[str, frozenset[int]]) -> None:
        super().__init__()
        self.dynamic = dynamic
        self.topology = Topology()
        self.varying: set[str] = set()  # numbers that are expected to change
        self.infos: dict[str, TensorInfo] = {}
        self.gradients: dict[str, str] = {}  # a tensor's path to its gradient's
        self.shared: dict[str, str] = {}  # a tensor's path to the first path with the same storage
        self.device: torch.device | None = None
        self.named_devices: dict[str, torch.device] = {}  # values such as "cuda:1", whose facts leave out the index
        self.units: list[fsdp.Unit] = []
        self._storages: dict[int, str] = {}

    @property
    def facts(self) -> dict[str, str]:
        return {**self.notes, **self.topology.facts}

    @property
    def accelerator(self) -> torch.device | None:
        """The one that this rank's tensors are on, or else its current one."""
        return self.device or devices.current_device()

    def read(self, what: sources.Read) -> None:
        if not isinstance(what, sources.Settings):
            return super().read(what)
        self.probes += [flags.kernel_flags, devices.current_device]
        self.notes.update({f"the flag {name}": str(value) for name, value in flags.kernel_flags().items()})
        own = self.accelerator
        self.notes.update(
            {f"{path}.index": str(each.index) for path, each in self.named_devices.items() if each != own}
        )
        if own != devices.current_device():
            self.notes["the current device"] = "not the tensors' device"

    def fork(self) -> Self:
        twin = copy.copy(self)
        vars(twin).update({name: copy.copy(table) for name, table in vars(self).items() if name != "device"})
        twin.topology = self.topology.fork()
        return twin

    def walk(self, fn: Callable[..., Any], arguments: Arguments) -> None:
        """Visit a call."""
        self.notes.update({name: str(value) for name, value in ambient.ambient_state().items()})
        self.notes.update({"world size": str(world_size()), **arguments.structure})
        self.varying.update(path for path, leaf in arguments.leaves.items() if isinstance(leaf, float))
        for path, leaf in arguments.leaves.items():
            self.visit(leaf, path)
        self.visit(fn, "<step>")
        body = inspect.unwrap(getattr(fn, "__func__", fn))
        module = self.name_of_namespace(body.__globals__) if isinstance(body, types.FunctionType) else None
        if module and not code.is_library(module):
            for name in code.global_names(body.__code__):
                self.read(sources.Global(module, name))
        for name, table in ambient.GLOBAL_HOOKS.items():
            self._hooks(table, name)
        self.visit(tuple(meshes.entered_meshes()), "entered meshes")

    def visit(self, value: Any, path: str) -> None:
        if isinstance(value, DeviceMesh):
            self.notes[path] = self.topology.mesh(value)
        elif isinstance(value, dist.ProcessGroup):
            self.notes[path] = self.topology.group(value)
        else:
            if (device := indexed_device(value)) is not None:
                self.named_devices[path] = device
            super().visit(value, path)

    def _object(self, value: Any, path: str) -> None:
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if not isinstance(value, torch.nn.Module | torch.optim.Optimizer):
            return super()._object(value, path)
        self.notes[path] = self._class(type(value))
        if isinstance(value, torch.nn.Module):
            self._module(value, path)
        else:
            self._optimizer(value, path)

    def _tensor(self, tensor: torch.Tensor, path: str) -> None:
        local = torch_tensors.local_of(tensor)
        if (
            type(local) not in torch_tensors.PLAIN_TYPES
            or local.layout != torch.strided
            or local.is_nested
            or local.is_conj()
        ):
            raise Refusal(
                f"`{path}` is a {type(local).__name__} with layout {local.layout}. "
                "Pass a dense tensor, or a DTensor of one, with any conjugation resolved."
            )
        if local.device.type not in ("cpu", "meta"):
            if self.device not in (None, local.device):
                raise Refusal(f"`{path}` is on {local.device}, and others on {self.device}. Use one device a rank.")
            self.device = local.device
        if (first := self._storages.setdefault(torch_tensors.storage_id(local), path)) != path:
            self.shared[first] = self.shared[path] = first
            self.notes[f"{path} storage"] = f"shared with {first}"
        dynamic = self.dynamic.get(path, frozenset())
        self.infos[path] = info = describe(tensor, self._mesh_label(tensor), dynamic)
        self.notes[path] = info.text
        for dim in dynamic:
            self.numbers[size_path(path, dim)] = tensor.size(dim)
        if tensor.is_leaf and tensor.grad is not None:
            self.gradients[path] = f"{path}.grad"
            self.visit(tensor.grad, f"{path}.grad")
        for table in torch_tensors.HOOK_TABLES:
            if hooks := getattr(tensor, table):
                self._hooks(hooks, f"{path}.{table}")
        for name in torch_tensors.user_attributes(tensor):
            self._entry(vars(tensor), name, getattr(tensor, name), f"{path}.{name}")

    def _mesh_label(self, tensor: torch.Tensor) -> str | None:
        return self.topology.mesh(tensor.device_mesh) if isinstance(tensor, DTensor) else None

    def _hooks(self, table: dict[int, Any], path: str) -> None:
        if not table:
            return self.containers.append((table, path))
        positions = {handle: position for position, handle in enumerate(table)}
        self._entries(table, path, lambda handle: f"{path}[{positions[handle]}]")

    def _attributes(self, owner: Any, path: str, special: tuple[str, ...]) -> None:
        """The attributes of a module or an optimizer, but for the `special` ones."""
        table = vars(owner)
        self.containers.append((table, path))
        for name, value in sorted(table.items()):
            if name in special or modules.is_bookkeeping(name):
                continue
            if name in modules.HOOK_TABLES:
                self._hooks(value, f"{path}.{name}")
            elif name in modules.HOOK_OPTIONS:
                if value:
                    self.notes[f"{path}.{name}"] = str([each in value for each in table[modules.HOOK_OPTIONS[name]]])
            else:
                self._entry(table, name, value, f"{path}.{name}")

    def _module(self, module: torch.nn.Module, path: str) -> None:
        if wrapper := fsdp.untraceable_wrapper(module):
            raise Refusal(
                f"`{path}` is a {wrapper}, whose gradient hooks cannot be traced. In its place write "
                "`fully_shard(model)`, from torch.distributed.fsdp, before you make the optimizer."
            )
        if unit := fsdp.unit_of(module):
            unit.reshard()
        registries = modules.PARAMETERS, modules.BUFFERS, modules.CHILDREN
        for registry in registries:
            self._entries(vars(module)[registry], path, lambda name: f"{path}.{name}")
        self._attributes(module, path, registries)
        if unit:
            self._sharded(unit, path)

    def _sharded(self, unit: fsdp.Unit, path: str) -> None:
        if option := unit.unsupported_option():
            raise Refusal(f"`{path}` uses {option}, which a compiled step does not support. Leave it at its default.")
        self.probes.append(unit.switches)
        self.units.append(unit)
        casts = unit.policy.param_dtype, unit.policy.cast_forward_inputs, unit.policy.output_dtype
        self.notes[f"{path} fully_shard"] = f"casts {casts}; frees parameters {unit.frees_after_forward(False)}"
        self.notes[f"{path} fully_shard as root"] = f"frees parameters {unit.frees_after_forward(True)}"
        options = set()
        for each in unit.parameters():
            inner = each.gathered_spec and self.topology.mesh(each.gathered_spec.mesh)
            dtypes = each.compute_dtype, each.reduce_dtype
            options.add(f"{self.topology.mesh(each.mesh)} over {inner}, {dtypes}, divided by {each.divide_factor}")
        self.notes[f"{path} fully_shard parameters"] = "; ".join(sorted(options))

    def _optimizer(self, optimizer: torch.optim.Optimizer, path: str) -> None:
        if "param_groups" not in vars(optimizer):  # it only forwards to another
            return self._attributes(optimizer, path, ())
        wrapped = ("step",) if modules.is_scheduler_wrapper(optimizer.step) else ()
        self._attributes(optimizer, path, ("state", "param_groups", "defaults", *wrapped))
        self.varying.add(f"{path}.defaults['lr']")
        self._settings(optimizer.defaults, f"{path}.defaults")
        self.containers.append((optimizer.param_groups, f"{path}.param_groups"))
        self.containers.append((optimizer.state, f"{path}.state"))
        for number, group in enumerate(optimizer.param_groups):
            home = f"{path}.param_groups[{number}]"
            cycled = ("['momentum']", "['betas'][0]") if "max_momentum" in group else ()
            self.varying.update(home + each for each in (*(f"[{rate!r}]" for rate in _RATES), *cycled))
            self._settings(group, home)
            for parameter in group["params"]:
                self._state(optimizer, group, parameter, f"{path}.state[{self.path_of(parameter)}]")

    def _settings(self, table: dict[str, Any], path: str) -> None:
        if self._paths.setdefault(id(table), path) != path:
            self.visit(table, path)  # only notes where it was met first
            return
        self.objects[path] = table
        self.containers.append((table, path))
        for name, value in sorted(table.items()):
            is_rate = name in _RATES and is_number(value)  # a rate of 0 is the same program
            self._entry(table, name, float(value) if is_rate else value, f"{path}[{name!r}]")

    def _state(self, optimizer: Any, group: dict[str, Any], parameter: Any, path: str) -> None:
        if state := optimizer.state.get(parameter):
            return self._settings(state, path)
        if state is not None:
            self.containers.append((state, path))
        for name in sorted(modules.first_state(optimizer, group)) if parameter.requires_grad else ():
            entry, home = FirstState(optimizer, group, parameter, name), f"{path}[{name!r}]"
            self.objects[home], self.infos[home] = entry, entry.describe(self._mesh_label(parameter))
            self.notes[home] = self.infos[home].text


def size_path(path: str, dim: int) -> str:
    return f"{path}.size({dim})"
