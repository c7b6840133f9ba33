"""All that a call of a block can read, as a key. Calls with equal keys run the same code on other tensors."""

import collections
import dataclasses
import enum
import functools
import re
import types
import typing
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.nn.parallel import DistributedDataParallel

from onerank._torch import autograd, fsdp, modules, subclasses
from onerank._torch import symbols as symbolic
from onerank._torch import tensors as torch_tensors
from onerank._torch.overrides import stock_code
from onerank.capture.python.fakes import Fakes
from onerank.signature import code, own
from onerank.signature.holders import Fields, attributes_of, items_of
from onerank.signature.topology import mesh_identity
from onerank.signature.walk import CompiledCallable, is_native

_SCALARS = frozenset(
    {int, float, bool, str, bytes, type(None), type(...), torch.dtype, torch.device, torch.memory_format}
)
_CONTAINERS = (dict, list, set, frozenset, collections.OrderedDict)
_STATELESS = (type, types.ModuleType, types.MethodDescriptorType, enum.Enum, ProcessGroup)
_ITEM = re.compile(r"(\[[^\[\]]*]| members|\(\))$")  # of a sequence or a dict, of a set, or behind a weak reference
_VARIABLE = re.compile(r"(?:::(\w+)|\.<(\w+)>)$")  # a global or a cell
_NAME = re.compile(r"[\w-]+")
_MOST_TOKENS = 50_000


class Unshareable(Exception):
    """Says why a call must be traced by itself."""


@dataclasses.dataclass(frozen=True)
class BlockCall:
    module: torch.nn.Module
    path: str
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.forward(*self.args, **self.kwargs)


@dataclasses.dataclass(frozen=True)
class Names:
    """What the code of some blocks has asked for by name."""

    mentioned: frozenset[str] = frozenset()
    attributes: frozenset[tuple[type, str]] = frozenset()  # that were read, each with the class of its owner
    modules: frozenset[str] = frozenset()  # the paths of those that it uses, and that are no part of a block

    def __or__(self, other: "Names") -> "Names":
        return Names(self.mentioned | other.mentioned, self.attributes | other.attributes, self.modules | other.modules)


class BlockInputs:
    """The block's own objects, and those that the step has made, count by their contents. Others count by identity,
    and `changed` has what the step has done to those.

    A tensor in a module's tables or among the arguments is an operand, unless the code could find it elsewhere too.
    """

    def __init__(self, fakes: Fakes, call: BlockCall, names: Names, changed: Sequence[Any]) -> None:
        self._fakes, self._walk, self._call, self._names = fakes, fakes.signature, call, names
        self._tokens: list[Any] = []
        self.operands: list[torch.Tensor] = []
        self.entries: list[tuple[dict[str, Any], str]] = []  # of modules' tables, that hold operands
        self.fixed: list[torch.Tensor] = []  # that count by identity
        self.opened: set[int] = set()  # the objects that count by their contents
        self._met: dict[int, tuple[int, Any]] = {}  # each is held, so that no other object gets its id
        self._replaceable: set[int] = set()  # operands, and the arguments' containers
        self._modules: list[torch.nn.Module] = []
        self._shared_paths: set[str] = set()
        self._module(call.module)
        self._argument((call.args, call.kwargs))
        self._visit((call.forward, *changed))
        for each in (*self.operands, *self._modules) if self._shared_paths else ():
            if not self._shared_paths.isdisjoint(self._holders(self._fakes.path_of(each))):
                raise Unshareable("it can find a part of itself in a shared container too")
        self.key = tuple(self._tokens)

    def has_met(self, value: Any) -> bool:
        return id(value) in self._met

    def has_operands_of(self, other: "BlockInputs") -> bool:
        return list(map(id, self.operands)) == list(map(id, other.operands))

    def is_replaceable(self, value: Any) -> bool:
        return id(value) in self._replaceable

    def _is_new(self, value: Any) -> bool:
        if id(value) in self._met:
            self._tokens.append(("again", self._met[id(value)][0]))
            return False
        if len(self._tokens) > _MOST_TOKENS:
            raise Unshareable("it can reach too much")
        self._met[id(value)] = len(self._met), value
        self._tokens.append(type(value))
        return True

    def _argument(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            self._tensor(value)
        elif kind is tuple or (kind in (list, dict) and not self._fakes.is_lasting(value) and not self.has_met(value)):
            if kind is not tuple and self._is_new(value):
                self._replaceable.add(id(value))
            self._tokens.append((kind, len(value)))
            for key, each in items_of(value):
                self._visit(key)
                self._argument(each)
        else:
            self._visit(value)

    def _tensor(self, tensor: torch.Tensor) -> bool:
        """Whether it is an operand."""
        if self._is_new(tensor):
            if any(map(self._may_be_named, self._paths_to(self._fakes.path_of(tensor)))):
                self._fixed(tensor)
            else:
                self.operands.append(tensor)
                self._replaceable.add(id(tensor))
                self._layout(tensor)
        return id(tensor) in self._replaceable

    def _fixed(self, tensor: torch.Tensor) -> None:
        self._tokens.append(id(tensor))
        if any(map(symbolic.is_fake, subclasses.plain_tensors(tensor))):
            self.fixed.append(tensor)
            self._layout(tensor)

    def _layout(self, tensor: torch.Tensor) -> None:
        self._tokens += layout_of(tensor), tensor.requires_grad, tensor.is_leaf, isinstance(tensor, torch.nn.Parameter)
        if tensor.is_leaf and tensor.requires_grad and tensor.grad_dtype != tensor.dtype:
            raise Unshareable("a gradient has a dtype of its own")
        for name in torch_tensors.user_attributes(tensor):
            self._visit((name, getattr(tensor, name)))

    def _module(self, module: torch.nn.Module) -> None:
        if not self._is_new(module):
            return
        is_top, path = module is self._call.module, self._fakes.path_of(module)
        if not _shows_its_state(module) or (not is_top and fsdp.unit_of(module)):
            raise Unshareable("one of its modules keeps state out of sight")
        if any(map(self._may_be_named, self._paths_to(path))):
            self._tokens.append(id(module))
        self.opened.add(id(module))
        self._modules.append(module)
        table = attributes_of(module)
        for name, value in table.items():
            if name in modules.REGISTRIES:
                self._tokens.append(len(value))
                for key in value:
                    self._entry(value, key, name == modules.CHILDREN)
            elif name in modules.HOOK_TABLES or name in modules.HOOK_OPTIONS:
                if value and not is_top:  # whose hooks run around the call
                    hooks = table[modules.HOOK_OPTIONS.get(name, name)]
                    self._visit((name, *map(value.get, hooks)))
            elif type(value) in _SCALARS:
                if (type(module), name) in self._names.attributes:  # an index, say, may be there and go unused
                    self._visit((name, value))
            elif not modules.is_bookkeeping(name):
                self._entry(table, name, False)

    def _entry(self, table: dict[str, Any], key: str, is_child: bool) -> None:
        self._tokens.append(key)
        if issubclass(type(value := table[key]), torch.Tensor):
            self.entries += [(table, key)] if self._tensor(value) else []
        elif is_child and value is not None:
            self._module(value)
        else:
            self._visit(value)

    def _visit(self, value: Any) -> None:
        """Goes by `type`, since stand-ins answer `isinstance` as what they stand for."""
        kind = type(value)
        if kind in _SCALARS:
            self._tokens.append((kind, repr(value) if kind is float else value))
        elif kind in symbolic.SYMBOLIC:
            self._tokens.append((kind, symbolic.identity(value)))
        elif issubclass(kind, tuple) and not kind.__dictoffset__:
            self._tokens.append((kind, len(value)))
            for each in value:
                self._visit(each)
        elif kind is types.MethodType:
            self._visit((kind, value.__func__, value.__self__))
        elif kind in (types.BuiltinMethodType, types.MethodWrapperType):
            self._visit((kind, value.__qualname__, id(value) if value.__self__ is None else value.__self__))
        elif issubclass(kind, DeviceMesh):
            self._tokens.append(mesh_identity(value))
        elif issubclass(kind, Placement):
            self._tokens.append(_placement(value))
        elif id(value) in self._replaceable:
            raise Unshareable("it can find one of its tensors in a container too")
        elif issubclass(kind, torch.nn.Module) and self._is_own(self._fakes.path_of(value)):
            self._module(value)
        elif self._is_new(value):
            self._object(value, kind)

    def _object(self, value: Any, kind: type) -> None:
        path = self._fakes.path_of(value)
        for each in (value if issubclass(kind, type) else kind).__mro__:
            if (
                "<locals>" in each.__qualname__
                and not code.is_library(each.__module__)
                and not self._walk.path_of(each)
            ):
                raise Unshareable("it can reach a class that the step has made")
        if issubclass(kind, torch.Tensor):
            self._fixed(value)
        elif issubclass(kind, CompiledCallable):
            self._visit(value.fn)
        elif not self._is_own(path) or _is_stateless(value, kind):
            self._tokens.append(id(value))
            self._shared_paths.update(self._paths_to(path) if issubclass(kind, Collection | weakref.ref) else ())
        elif issubclass(kind, torch.optim.Optimizer):
            self._tokens.append(id(value))  # a use of it is seen
        else:
            self.opened.add(id(value))
            self._visit(self._contents(value, kind))

    def _contents(self, value: Any, kind: type) -> tuple[Any, ...]:
        if kind in _CONTAINERS:
            return *items_of(value), *getattr(value, "__dict__", {}).items()
        if kind is types.FunctionType:
            cells = (Fields(cell, ()).get("cell_contents") for cell in value.__closure__ or ())
            defaults = value.__defaults__, *(value.__kwdefaults__ or {}).items()
            names = value.__name__, value.__qualname__, value.__module__, value.__doc__
            return id(stock_code(value)), id(value.__globals__), names, defaults, *cells, *vars(value).items()
        if kind in (slice, range):
            return value.start, value.stop, value.step
        if kind is functools.partial:
            return value.func, value.args, *value.keywords.items(), *vars(value).items()
        if kind is types.SimpleNamespace or _has_only_a_dict(kind):
            if read := self._fakes.interception.on_attribute.get(id(value)):  # so that these become guards
                for name in sorted(name for owner, name in self._names.attributes if owner is kind):
                    read(value, name)
            return tuple(attributes_of(value).items())
        raise Unshareable(f"it can reach a {kind.__name__}")

    def _is_own(self, path: str | None) -> bool:
        return all(each.startswith(f"{self._call.path}.") for each in (*self._paths_to(path), *self._holders(path)))

    def _paths_to(self, path: str | None) -> Sequence[str]:
        return (path, *self._walk.revisited.get(path, ())) if path else ()

    def _holders(self, path: str | None) -> Iterator[str]:
        """The paths of the containers in which the walk has met it."""
        for each in self._paths_to(path):
            if (holder := _ITEM.sub("", each)) != each:
                yield from self._paths_to(holder)
                yield from self._holders(holder)

    def _may_be_named(self, path: str) -> bool:
        """Whether the block's code could come to this path by another way than through the block."""
        if (holder := _ITEM.sub("", path)) != path:
            return any(map(self._may_be_named, self._paths_to(holder)))
        if found := _VARIABLE.search(path):
            return (found[1] or found[2]) in self._names.mentioned
        owner, _, name = path.rpartition(".")
        if not _NAME.fullmatch(name):
            return True
        if not owner or owner in self._walk.arguments.structure:  # an argument of the step
            return False
        if isinstance(self._walk.objects.get(owner), torch.nn.Module | torch.optim.Optimizer):
            return owner in self._names.modules
        return name in self._names.mentioned or owner not in self._walk.lazy


def layout_of(tensor: torch.Tensor) -> Hashable:
    """All that an op's results depend on."""
    local = torch_tensors.inner_of(tensor) if type(tensor) is DTensor else tensor
    if subclasses.is_subclass(type(local)):
        raise Unshareable("one of its tensors is of a subclass")
    if type(local) is not symbolic.FakeTensor or symbolic.has_known_value(local) or autograd.is_efficient_zero(local):
        raise Unshareable("the trace knows the values of one of its tensors")
    device = symbolic.device_of(local)
    if local.is_conj() or local.is_neg() or (device.type == "cuda" and not symbolic.is_aligned(local)):
        raise Unshareable("one of its tensors is an unusual view")
    layout = _sizes(local), local.dtype, device
    if local is tensor:
        return layout
    spec = torch_tensors.spec_of(tensor)
    return *layout, _sizes(tensor), mesh_identity(spec.mesh), tuple(map(_placement, spec.placements)), spec.shard_order


def _sizes(tensor: torch.Tensor) -> Hashable:
    return tuple(map(symbolic.identity, (*tensor.shape, *tensor.stride())))


def _placement(placement: Placement) -> tuple[type, str]:
    if torch_tensors.pending_mask(placement) is not None:
        raise Unshareable("it has an unreduced vocabulary lookup")
    return type(placement), repr(placement)


def _is_stateless(value: Any, kind: type) -> bool:
    is_operator = kind.__module__ == "torch._ops"
    return (
        issubclass(kind, _STATELESS)
        or kind is object
        or is_operator
        or (kind is types.FunctionType and own.is_ours(value))
    )


def _has_only_a_dict(kind: type) -> bool:
    """Whether its instances keep all their state in attributes."""
    return bool(kind.__dictoffset__) and not any(
        is_native(each) or vars(each).get("__slots__") for each in kind.__mro__[:-1] if each is not typing.Generic
    )


def _shows_its_state(module: torch.nn.Module) -> bool:
    kind = type(module)
    is_intercepted = kind.__getattribute__ is torch.nn.Module.__getattribute__
    return (
        is_intercepted
        and _has_only_a_dict(kind)
        and not issubclass(kind, torch.jit.ScriptModule | DistributedDataParallel)
    )
