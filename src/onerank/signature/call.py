"""The signature of a call: a walk that also knows tensors, modules, optimizers, meshes and the ambient state."""

import contextlib
import copy
import inspect
import itertools
import operator
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler

from onerank._torch import ambient, autograd, ddp, devices, flags, fsdp, meshes, modules, subclasses
from onerank._torch import tensors as torch_tensors
from onerank.errors import Refusal
from onerank.program import sources
from onerank.program.program import digest
from onerank.signature import code, memoised, registrations
from onerank.signature.arguments import Arguments, Flattened
from onerank.signature.holders import ABSENT, Fields, Measured, Selected, items_of
from onerank.signature.reach import scheduler_reach
from onerank.signature.routes import Link, Probe
from onerank.signature.tensors import ALL, Dims, FirstState, TensorInfo, UnevenShard, describe
from onerank.signature.topology import Topology, backend_of, world_size
from onerank.signature.values import indexed_device, is_number, plain_text, script_text
from onerank.signature.walk import Walk, is_left_out_of_key

_RATES = ("lr", "initial_lr", "max_lr", "min_lr")


class Signature(Walk):
    def __init__(self) -> None:
        super().__init__()
        self.dynamic: dict[str, Dims] = {}  # of each tensor, the dimensions whose sizes are numbers
        self.topology = Topology()
        self.arguments = Flattened()
        self.argument_containers: list[str] = []  # their paths, in the order in which they were met
        self.indices: dict[str, str] = {}  # for a container of which one item is read, the path of its index
        self.varying: set[str] = set()  # numbers that are expected to change
        self.sizes: set[str] = set()  # the numbers that are sizes or strides
        self.infos: dict[str, TensorInfo] = {}
        self.wrappers: list[str] = []  # the paths of the tensors that have no data of their own
        self.has_gradients = False  # whether `Gradients` has been read
        self.gradients: dict[str, str] = {}  # a tensor's path to its gradient's
        self.accumulators: dict[str, autograd.Accumulator] = {}
        self.hook_tables: set[int] = set()  # their ids. Of their keys only the order counts.
        self.shared: dict[str, str] = {}  # a tensor's path to the first path with the same storage
        self.device: torch.device | None = None
        self.named_devices: dict[str, torch.device] = {}  # values such as "cuda:1", whose facts leave out the index
        self.units: dict[str, fsdp.Unit] = {}
        self.optimizers: list[str] = []  # the paths of those that have groups and state of their own
        self.states: dict[int, str] = {}  # the paths of their states, by id
        self._state_keys: dict[str, str] = {}  # of those whose state has been visited
        self._storages: dict[int, str] = {}
        self._infos_with_accumulators = 0
        self.given: list[Arguments] = []
        self._has_fixed_sizes = False  # within an optimizer or a gradient
        self._shard: UnevenShard | None = None  # within one
        self._unfinished: list[Callable[[], None]] | None = None  # within a tree of modules

    @property
    def facts(self) -> dict[str, str]:
        return {**self.notes, **self.topology.facts}

    @property
    def accelerator(self) -> torch.device | None:
        """The one that this rank's tensors are on, or else its current one."""
        return self.device or devices.current_device()

    def read(self, what: sources.Read) -> None:
        match what:
            case sources.Settings():
                self._settings_of_kernels()
            case sources.Contents(unread):
                self._arguments(self.given[0].flattened(lambda _, path: path in unread), " contents")
                super().read(what)
            case sources.Length(path):
                if path in self.unread and path in self.objects:
                    self.varying.add(name := f"len({path})")
                    self._entry(Fields(Measured(self.objects[path]), ()), "length", len(self.objects[path]), name)
            case sources.OperatorRules() | sources.ShardingRules():
                registrations.read_rules(self, what)
            case sources.Item(path, index):
                if path in self.unread and path in self.objects and index in self.numbers:
                    self._item(path, index)
            case sources.Backend(label):
                if group := self.topology.groups.get(label):
                    self.notes[f"the back end of {label}"] = str(backend_of(group))
            case sources.Gradients():
                self._gradients()
            case sources.MemoisedCall():
                self._memoised_call(what)
            case sources.Attribute(path, "state") if path in self._state_keys:
                self.notes[f"the keys of {path}.state"] = self._state_keys[path]
            case _:
                super().read(what)
        if not self._depth:
            self._states()
        if self.has_gradients:
            self._accumulators()

    def fork(self) -> Self:
        twin = copy.copy(self)
        vars(twin).update({name: copy.copy(table) for name, table in vars(self).items() if name != "device"})
        twin.topology = self.topology.fork()
        return twin

    def walk(self, fn: Callable[..., Any], arguments: Arguments) -> None:
        """Visit a call."""
        self.notes.update({name: str(value) for name, value in ambient.ambient_state().items()})
        self.notes["world size"] = str(world_size())
        self.given.append(arguments)
        self._arguments(arguments.flattened(lambda value, _: self._is_left_out_of_key(value)))
        for path, gradient in arguments.gradients.items():
            self.visit(gradient, path)
        self.visit(fn, "<step>")
        body = inspect.unwrap(getattr(fn, "__func__", fn))
        module = self.name_of_namespace(body.__globals__) if isinstance(body, types.FunctionType) else None
        if module and not code.is_library(module):
            for name in code.global_names(body.__code__):
                super().read(sources.Global(module, name))
        for name, table in ambient.GLOBAL_HOOKS.items():
            self.pinned.append(table)
            self._hooks(table, name)
        self._follow(None, lambda: tuple(meshes.entered_meshes()), "entered meshes")
        if modes := self._link(None, ambient.function_modes, "function modes"):
            self._enter(modes, "function modes")
        self._states()

    def _arguments(self, flat: Flattened, suffix: str = "") -> None:
        """Visit those that are not yet visited."""
        known, self.arguments = self.arguments, flat
        self.notes.update(
            {path + suffix: text for path, text in flat.structure.items() if known.structure.get(path) != text}
        )
        self.objects.update(flat.containers)
        self._argument_containers(
            {path: each for path, each in flat.containers.items() if path not in known.containers}
        )
        leaves = {path: leaf for path, leaf in flat.leaves.items() if path not in known.leaves}
        self.varying.update(path for path, leaf in leaves.items() if isinstance(leaf, float))
        for path in sorted(leaves, key=lambda path: self._goes_last(leaves[path])):
            self._enter(leaves[path], path)

    def _argument_containers(self, containers: dict[str, Any]) -> None:
        for path, container in containers.items():
            self.argument_containers.append(path)
            if (first := self._paths.setdefault(id(container), path)) != path:
                self.notes[f"{path} itself"] = f"the same object as {first}"
                self.revisited |= {first: (*self.revisited.get(first, ()), path), path: (first,)}

    def _is_left_out_of_key(self, argument: Any) -> bool:
        return is_left_out_of_key(argument)

    def _goes_last(self, argument: Any) -> bool:
        """So that each parameter is named by its place in a module."""
        return isinstance(argument, torch.optim.Optimizer)

    def _item(self, path: str, index: str) -> None:
        """It is named by the number's path, so that equal blocks which each have their own item share a program."""
        self.indices[path], name = index, f"{path}[{index}]"
        holder = Fields(Selected(self.objects[path], self.numbers[index], index), ("item",))
        if (value := holder.get("item")) is not ABSENT and path not in self.arguments.containers:
            return self._entry(holder, "item", value, name)
        self.links.append(Link(holder, "item", value, name))
        if value is ABSENT:
            self.notes[name] = "absent"
        else:
            (flat := self.arguments.copy()).add(value, name, lambda _, path: path in self.unread)
            self._arguments(flat)

    def _settings_of_kernels(self) -> None:
        self.probes += Probe(flags.kernel_flag_values), Probe(devices.current_index)
        self.notes.update({f"the flag {name}": str(value) for name, value in flags.kernel_flags().items()})
        own = self.accelerator
        self.notes.update(
            {f"{path}.index": str(each.index) for path, each in self.named_devices.items() if each != own}
        )
        if own != devices.current_device():
            self.notes["the current device"] = "not the tensors' device"

    def _memoised_call(self, what: sources.MemoisedCall) -> None:
        try:
            function = self.objects[what.path]
            args, kwargs = memoised.from_text(what.arguments, self.objects, self.accelerator)
        except KeyError:
            return
        path = f"{what.path}({what.arguments})"
        self.pinned += function, *args, *kwargs.values()
        if what.is_cached:
            self.results[what] = self._follow(function, lambda each: each(*args, **kwargs), path)
        else:
            self.probes.append(Probe(memoised.filling, function))
            self.notes[path] = "cached" if memoised.is_cached(function, args, kwargs) else "not cached"

    def _gradients(self) -> None:
        self.has_gradients = True
        for path in list(self.infos):
            if isinstance(self.objects[path], torch.Tensor):
                self._gradient(self.objects[path], path)
        for path, unit in self.units.items():
            self._backward_switches(unit, path)
        if hooks := self._link(None, autograd.saved_tensor_hooks, "saved-tensor hooks"):
            self._enter(hooks, "saved-tensor hooks")

    def _backward_switches(self, unit: fsdp.Unit, path: str) -> None:
        for number, group in enumerate(unit.groups):
            self._fields(group, fsdp.BACKWARD_SWITCHES, f"{path} fully_shard group {number}")

    def _gradient(self, tensor: torch.Tensor, path: str) -> None:
        if tensor.is_leaf and tensor.grad is not None:
            self.gradients[path] = f"{path}.grad"
            with self._fixed_sizes():
                self._follow(tensor, operator.attrgetter("grad"), f"{path}.grad")
        for table in torch_tensors.HOOK_TABLES if tensor.is_leaf else ():
            if getattr(tensor, table):
                self._hooks(self._link(tensor, operator.attrgetter(table)), f"{path}.{table}")

    def _accumulators(self) -> None:
        """Visit the hooks on the nodes that accumulate gradients, as data parallelism written by hand has them."""
        if self._infos_with_accumulators == len(self.infos):
            return
        new = itertools.islice(self.infos.items(), self._infos_with_accumulators, None)
        paths = [path for path, info in new if info.requires_grad and info.is_leaf]
        self._infos_with_accumulators = len(self.infos)
        for path, each in zip(paths, autograd.accumulators_of([self.objects[path] for path in paths])):
            if each.before or each.after:
                self._link(self.objects[path], autograd.accumulation_hooks)
            if path not in self.arguments.leaves or each.before or each.after:
                self.accumulators[path] = each
                self._hooks(each.before, f"{path} hooks before accumulation")
                self._hooks(each.after, f"{path} hooks after accumulation")

    @contextlib.contextmanager
    def _fixed_sizes(self) -> Iterator[None]:
        before, self._has_fixed_sizes = self._has_fixed_sizes, True
        yield
        self._has_fixed_sizes = before

    def _visit(self, value: Any, path: str) -> None:
        if isinstance(value, DeviceMesh):
            self.notes[path] = self.topology.mesh(value)
        elif isinstance(value, dist.ProcessGroup):
            self.notes[path] = self.topology.group(value)
        else:
            if (device := indexed_device(value)) is not None:
                self.named_devices[path] = device
            super()._visit(value, path)

    def _object(self, value: Any, path: str) -> None:
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if isinstance(value, LRScheduler):  # what capture decides about it rests on this code
            self.pinned.append(value)
            self._note_since_version_3(f"the functions of {path}", f"with hash {scheduler_reach(value).code_hash()}")
        if not isinstance(value, torch.nn.Module | torch.optim.Optimizer):
            return super()._object(value, path)
        self.notes[path] = self._class(type(value))
        self.instances.append(value)
        if isinstance(value, torch.nn.Module):
            self._module(value, path)
        else:
            with self._fixed_sizes():
                self._optimizer(value, path)

    def _tensor(self, tensor: torch.Tensor, path: str) -> None:
        if transform := autograd.transform_of(tensor):
            raise Refusal(
                f"`{path}` is under {transform}, which a compiled step would lose. Apply that inside the step."
            )
        if torch.nn.parameter.is_lazy(tensor):
            raise Refusal(f"`{path}` has no shape yet. Call its lazy module once before you compile it.")
        local = torch_tensors.local_of(tensor)
        if obstacle := subclasses.obstacle(tensor if subclasses.is_subclass(type(tensor)) else local):
            raise Refusal(f"`{path}` is {obstacle}.")
        if subclasses.is_subclass(type(local)):
            return self._wrapper(tensor, local, path)
        if (first := self._storages.setdefault(torch_tensors.storage_id(local), path)) != path:
            self.shared[first] = self.shared[path] = first
            self.notes[f"{path} storage"] = f"shared with {first}"
        self._metadata(tensor, path)

    def _wrapper(self, tensor: torch.Tensor, local: torch.Tensor, path: str) -> None:
        """Its tensors are visited as its attributes are, and are inputs under their own paths."""
        if local is not tensor and not isinstance(tensor, DTensor):
            raise Refusal(f"`{path}` is a collective's result for a {type(local).__name__}. Call `wait()` on it.")
        self.wrappers.append(path)
        before = self._has_fixed_sizes, self._shard
        with torch_tensors.without_function_overrides():
            if local is tensor:
                self.notes[f"the class of {path}"] = self._class(type(tensor))
            shard = UnevenShard.of(tensor, path) if isinstance(tensor, DTensor) else None
            self._has_fixed_sizes = (
                bool(shard) or "stride" in subclasses.dispatched_by(local) or not self._may_vary_in_size(tensor)
            )
            self._metadata(tensor, path)
            if local is not tensor:
                self._shard = shard
                self._follow(tensor, torch_tensors.inner_of, f"{path}._local_tensor")
        self._has_fixed_sizes, self._shard = before

    def _metadata(self, tensor: torch.Tensor, path: str) -> None:
        if (device := torch_tensors.local_of(tensor).device).type not in ("cpu", "meta"):
            if self.device not in (None, device):
                raise Refusal(f"`{path}` is on {device}, and others on {self.device}. Use one device a rank.")
            self.device = device
        if self._may_vary_in_size(tensor):
            self.dynamic[path] = ALL
        dynamic = self.dynamic.get(path, frozenset())
        info = describe(tensor, self._mesh_label(tensor), dynamic)
        self.infos[path] = info = self._shard.applied_to(info) if self._shard else info
        self.notes[path] = info.text
        if dynamic:
            self.numbers.update(measures := info.measures(tensor, path))
            self.sizes.update(measures)
        if self.has_gradients:
            self._gradient(tensor, path)
        if slots := tuple(torch_tensors.slots_of(type(tensor))):
            for name, value in items_of(fields := Fields(tensor, slots)):
                self._entry(fields, name, value, f"{path}.{name}")
        for name in filter(vars(tensor).__contains__, torch_tensors.user_attributes(tensor)):
            self._entry(vars(tensor), name, vars(tensor)[name], f"{path}.{name}")

    def _may_vary_in_size(self, tensor: torch.Tensor) -> bool:
        return not self._has_fixed_sizes and not isinstance(tensor, torch.nn.Parameter)

    def _note_since_version_3(self, path: str, fact: str) -> None:
        self.notes[path] = fact

    def _mesh_label(self, tensor: torch.Tensor) -> str | None:
        return self.topology.mesh(tensor.device_mesh) if isinstance(tensor, DTensor) else None

    def _hooks(self, table: dict[int, Any], path: str) -> None:
        if not table:
            return self.containers.append((table, path))
        self.hook_tables.add(id(table))
        positions = {handle: position for position, handle in enumerate(table)}
        self._entries(table, path, lambda handle: f"{path}[{positions[handle]}]")

    def _attributes(self, owner: Any, path: str, special: Collection[str]) -> None:
        """The attributes of a module or an optimizer, but for the `special` ones."""
        table = vars(owner)
        self.containers.append((table, path))
        if any(map(table.get, modules.HOOK_OPTIONS.values())):
            self.probes.append(Probe(modules.hook_options, owner))
        for name, value in sorted(table.items()):
            if name in special or modules.is_bookkeeping(name):
                continue
            if name in modules.HOOK_TABLES:
                self._hooks(value, f"{path}.{name}")
            elif name in modules.HOOK_OPTIONS:
                if value:
                    self.notes[f"{path}.{name}"] = str(modules.hook_options(owner)[name])
            else:
                self._entry(table, name, value, f"{path}.{name}")

    def _module(self, module: torch.nn.Module, path: str) -> None:
        if wrapper := fsdp.untraceable_wrapper(module):
            raise Refusal(
                f"`{path}` is a {wrapper}, whose gradient hooks cannot be traced. In its place write "
                "`fully_shard(model)` or `DistributedDataParallel(model)`, before you make the optimizer."
            )
        if isinstance(module, torch.jit.ScriptModule):
            return self._script_module(module, path)
        if unit := fsdp.unit_of(module):
            self.pinned += module, unit.state
            self.probes.append(Probe(fsdp.is_running, unit.state))
            if unit.is_running:
                unit = None
            else:
                unit.reshard()
        skipped: Collection[str] = modules.REGISTRIES
        if isinstance(module, DistributedDataParallel):
            if option := ddp.unsupported_option(module):
                raise Refusal(f"`{path}` uses {option}, which a whole step cannot. Compile the module that it wraps.")
            self.pinned.append(module)
            self.probes.append(Probe(ddp.switches, module))
            self._note_since_version_3(f"{path} reducer", ddp.reducer_text(module))
            skipped = vars(module).keys() - {*ddp.SETTINGS, *modules.HOOK_TABLES, *modules.HOOK_OPTIONS}

        def finish() -> None:
            self._attributes(module, path, skipped)
            if unit:
                self._sharded(unit, path)

        # A whole tree's parameters come before any hook or attribute, so that each is named by its usual path.
        is_root = self._unfinished is None
        unfinished = self._unfinished = [] if self._unfinished is None else self._unfinished
        for registry in modules.REGISTRIES:
            self._entries(vars(module)[registry], path, lambda name: f"{path}.{name}")
        unfinished.append(finish)
        if is_root:
            self._unfinished = None
            for each in unfinished:
                each()

    def _script_module(self, module: torch.jit.ScriptModule, path: str) -> None:
        def attributes(subject: torch.jit.ScriptModule) -> str:
            found = modules.script_attributes(subject)
            if any(isinstance(each, torch.Tensor) for each in found.values()):
                raise Refusal(
                    f"`{path}` is a TorchScript module with tensors, which cannot be traced. Pass the original."
                )
            return str(found)

        self.pinned.append(module)
        self._probe(f"{path} attributes", attributes, module)
        self.notes.update(
            {f"{path}.{name}": script_text(each) for name, each in modules.script_methods(module).items()}
        )

    def _sharded(self, unit: fsdp.Unit, path: str) -> None:
        if option := unit.unsupported_option():
            raise Refusal(f"`{path}` uses {option}, which a compiled step does not support. Leave it at its default.")
        self.probes.append(Probe(fsdp.switches_and_gradients, unit.state))
        self.units[path] = unit
        if self.has_gradients:
            self._backward_switches(unit, path)
        casts = unit.policy.param_dtype, unit.policy.cast_forward_inputs, unit.policy.output_dtype
        self.notes[f"{path} fully_shard"] = f"casts {casts}; frees parameters {unit.frees_after_forward(False)}"
        self.notes[f"{path} fully_shard as root"] = f"frees parameters {unit.frees_after_forward(True)}"
        if unit.keeps_a_part:
            self._note_since_version_3(f"{path} fully_shard after forward", "keeps a part of the parameters")
        options = set()
        for number, each in enumerate(unit.parameters()):
            with self._fixed_sizes():
                self._fields(each.unreduced, (fsdp.UNREDUCED,), f"{path} fully_shard parameter {number}")
            if each.gradient_placements:
                self.notes[f"{path} fully_shard parameter {number} gradient"] = str(each.gradient_placements)
            inner = each.gathered_spec and self.topology.mesh(each.gathered_spec.mesh)
            dtypes = each.compute_dtype, self._reduce_dtype(unit, each)
            options.add(f"{self.topology.mesh(each.mesh)} over {inner}, {dtypes}, divided by {each.divide_factor}")
        self.notes[f"{path} fully_shard parameters"] = "; ".join(sorted(options))

    def _reduce_dtype(self, unit: fsdp.Unit, parameter: fsdp.ShardedParameter) -> torch.dtype | None:
        return parameter.reduce_dtype

    def _fields(self, owner: Any, names: tuple[str, ...], path: str) -> None:
        """Some attributes of an object of PyTorch's own, which a step may change."""
        self._paths[id(owner)], self.objects[path] = path, owner
        self.pinned.append(owner)
        self._entries(Fields(owner, names), path, lambda name: f"{path}.{name}")

    def _optimizer(self, optimizer: torch.optim.Optimizer, path: str) -> None:
        if "param_groups" not in vars(optimizer):  # it only forwards to another
            return self._attributes(optimizer, path, ())
        self.probes.append(probe := Probe(lambda each: modules.is_scheduler_wrapper(each.step), optimizer))
        wrapped = ("step",) if probe.result() else ()
        self._attributes(optimizer, path, ("state", "param_groups", "defaults", *wrapped))
        self.varying.add(f"{path}.defaults['lr']")
        self._settings(optimizer.defaults, f"{path}.defaults")
        self.containers.append((optimizer.param_groups, f"{path}.param_groups"))
        self.containers.append((optimizer.state, f"{path}.state"))
        for number, group in enumerate(optimizer.param_groups):
            home = f"{path}.param_groups[{number}]"
            cycled = ("['momentum']", "['betas'][0]") if "max_momentum" in group else ()
            self.varying.update(home + each for each in (*(f"[{rate!r}]" for rate in _RATES), *cycled))
            self._group(optimizer, group, path, home)
        self._expect_state(optimizer, path)

    def _group(self, optimizer: Any, group: dict[str, Any], path: str, home: str) -> None:
        self._settings(group, home)

    def _expect_state(self, optimizer: Any, path: str) -> None:
        self.optimizers.append(path)
        self.objects[f"{path}.state"] = optimizer.state
        self.states.setdefault(id(optimizer.state), f"{path}.state")

    def _states(self) -> None:
        """They come last, so that a parameter is named by its place in a module wherever the walk has met one."""
        while len(self._state_keys) < len(self.optimizers):
            path = self.optimizers[len(self._state_keys)]
            self._state_keys[path] = ""
            with self._fixed_sizes():
                self._state_keys[path] = self._whole_state(self.objects[path], path)

    def _whole_state(self, optimizer: Any, path: str) -> str:
        """Returns which keys it has. That is a fact only for a step that looks at the state itself."""
        names: dict[int, str] = {}
        self._link(optimizer, lambda each: tuple(tuple(group["params"]) for group in each.param_groups))

        def name(key: Any) -> str:
            if (found := plain_text(key) or self.path_of(key)) is None:
                self._enter(key, found := f"{path} parameter {len(names)}")
            return names.setdefault(id(key), f"{path}.state[{found}]")

        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if id(parameter) not in names and parameter not in optimizer.state:
                    self._state(optimizer, group, parameter, name(parameter))
                elif id(parameter) not in names:
                    self._state_entry(optimizer.state, parameter, name(parameter))
        for key in optimizer.state:
            if id(key) not in names:
                self._state_entry(optimizer.state, key, name(key))
        return f"{len(optimizer.state)} with hash {digest([names[id(key)] for key in optimizer.state])}"

    def _state_entry(self, state: dict[Any, Any], key: Any, path: str) -> None:
        if type(value := state[key]) is dict and value and all(type(name) is str for name in value):
            self._settings(value, path)
        else:
            self._entry(state, key, value, path)

    def _settings(self, table: dict[str, Any], path: str) -> None:
        if self._paths.setdefault(id(table), path) != path:
            self._enter(table, path)  # only notes where it was met first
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
