"""Which functions and methods of PyTorch and other libraries a trace depended on, in case somebody replaces one."""

import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from onerank._torch import dynamo, registrations
from onerank._torch.ops import Operator, Traits
from onerank.capture.recorder import Recorder
from onerank.program.sources import LibraryNames, OperatorRules, Read, ShardingRules
from onerank.signature import code, patches
from onerank.signature.call import Signature

# Their public modules hold what models are written in. The rest is PyTorch's own machinery.
_MODEL_CODE = (
    "torch.nn.",
    "torch.optim.",
    "torch.utils.checkpoint",
    "torch.functional",
    "torch.amp.",
    "torch.distributions.",
)
_CALLED_BY_AUTOGRAD = {"forward", "setup_context", "backward", "vjp", "jvp", "vmap"}
_OPERATORS = [name for name in vars(torch.Tensor.__base__) if name.startswith("__") and name not in vars(object)]


class Operators:
    """Reads the rules of the operators that a trace meets."""

    def __init__(self, recorder: Recorder, read: Callable[[Read], None]) -> None:
        self._read, self.met = read, set[str]()
        recorder.rules.insert(0, self._note)

    def _note(self, op: Operator, traits: Traits, *_: Any) -> Any:
        if traits.name not in self.met:
            self.met.add(traits.name)
            if registrations.is_custom(traits.namespace):  # at once, so that its backward pass is given fakes
                self._read(OperatorRules(traits.name))
        return NotImplemented

    def sharding_reads(self, signature: Signature) -> list[ShardingRules]:
        names = tuple(sorted(name for name in self.met if not name.startswith("onerank.")))
        return [ShardingRules(names)] if signature.topology.meshes else []


def library_reads(
    signature: Signature, users: Mapping[types.CodeType, str], theirs: Mapping[types.CodeType, str]
) -> list[LibraryNames]:
    """Call it once every override is undone."""
    ran = {body: module for body, module in theirs.items() if module.startswith(_MODEL_CODE)}
    names = (
        {name for body in (*users, *ran) for name in (*body.co_names, body.co_name)} | signature.strings | {*_OPERATORS}
    )
    objects = signature.objects.values()
    owners: list[Any] = [torch, torch.Tensor, DTensor, *filter(None, map(sys.modules.get, sorted(set(ran.values()))))]
    owners += [each for each in objects if isinstance(each, types.ModuleType)]
    kinds = dict.fromkeys(type(each) for each in objects if isinstance(each, torch.nn.Module | torch.optim.Optimizer))
    owners += [base for kind in kinds for base in kind.__mro__[:-1]]
    found: dict[tuple[str, str], tuple[str, ...]] = {}
    for owner in owners:  # which grows meanwhile
        place = (owner.__module__, owner.__qualname__) if isinstance(owner, type) else (owner.__name__, "")
        if place in found or not _is_always_loaded(place[0]) or patches.owner_named(*place) is not owner:
            continue
        is_tensor = owner in (torch.Tensor, DTensor)
        wanted = names | _CALLED_BY_AUTOGRAD if _is_function_class(owner) else names
        values = {
            name: patches.look_up(owner, name)
            for name in sorted(wanted if is_tensor else wanted.intersection(vars(owner)))
        }
        found[place] = tuple(
            name
            for name, each in values.items()
            if callable(each)
            and not dynamo.is_dynamos_patch(each)
            and name not in ("__class__", "__init_subclass__", "__subclasshook__", "__getattribute__", "__new__")
        )
        owners += [each for each in values.values() if isinstance(each, types.ModuleType) or _is_function_class(each)]
    return [LibraryNames(*place, names) for place, names in sorted(found.items()) if names]


def _is_function_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, torch.autograd.Function)


def _is_always_loaded(module: str) -> bool:
    """A library's public module. A private one, such as the tracer's, may be absent on a rank that only loads."""
    is_machinery = "._" in module or module.startswith(("onerank", "torch.fx", "torch.compiler", "sys", "builtins"))
    return code.is_library(module) and not is_machinery
