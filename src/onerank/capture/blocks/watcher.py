"""Watches one run of a block for all that it does beyond making ops, which a copy of its ops would not do."""

import contextlib
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from onerank._torch import autograd, modules
from onerank._torch.ops import Operator, Traits
from onerank._torch.tensors import local_of, storage_id
from onerank.capture.blocks.inputs import BlockCall, BlockInputs, Names
from onerank.capture.python.fakes import Fakes
from onerank.capture.python.reads import READ_ALL_ATTRIBUTES, Reads

# With these, code can tell a template's inputs from the tensors that they stand for, or one block from another.
_REVEALING = frozenset(
    {
        *("grad", "grad_fn", "backward", "retain_grad", "retains_grad", "output_nr", "queue_callback"),
        *("register_hook", "register_multi_grad_hook", "register_post_accumulate_grad_hook", "get_gradient_edge"),
        *("_backward_hooks", "_post_accumulate_grad_hooks", "_version", "_base", "_is_view", "is_set_to", "_cdata"),
        *("storage", "untyped_storage", "storage_offset", "data_ptr", "is_inference"),
        *("hash", "globals", "eval", "exec", "__getattribute__", "__setattr__", "__delattr__", "__hash__"),
        *("_getframe", "currentframe", "extract_stack", "getrefcount", "get_referrers", "getattr_static"),
    }
)


class BlockWatcher:
    def __init__(self, fakes: Fakes, reads: Reads) -> None:
        self._fakes, self._reads = fakes, reads
        self.problem = ""
        self.has_run_users_code = False
        self._mentioned: set[str] = set()
        self._attributes: set[tuple[type, str]] = set()
        self._other_modules: set[str] = set()
        self._top: torch.nn.Module | None = None
        self._opened: set[int] = set()
        self._storages: set[int] = set()  # of the operands

    @property
    def names(self) -> Names:
        return Names(frozenset(self._mentioned), frozenset(self._attributes), frozenset(self._other_modules))

    @contextlib.contextmanager
    def forward(self, call: BlockCall, inputs: BlockInputs) -> Iterator[None]:
        self._top, self._opened = call.module, inputs.opened
        with self.watching(inputs.operands):
            yield

    @contextlib.contextmanager
    def watching(self, operands: Iterable[torch.Tensor]) -> Iterator[None]:
        interception, reads, rules = self._fakes.interception, self._reads, self._fakes.recorder.rules
        self._storages = {storage_id(local_of(each)) for each in operands}
        interception.on_use, reads.on_code, reads.on_names = self._on_use, self._on_code, self._on_names
        reads.inspector.on_id = self._on_id
        rules.insert(0, self._on_op)
        try:
            yield
        finally:
            rules.remove(self._on_op)
            interception.on_use = reads.on_code = reads.on_names = reads.inspector.on_id = None

    def _note(self, problem: str) -> None:
        self.problem = self.problem or problem

    def _on_code(self, code: types.CodeType) -> None:
        self.has_run_users_code |= code in self._reads.users_code  # and not what `namedtuple` has generated
        inherited = {"__getattribute__"} & {code.co_name}  # an override has been seen before it calls its base's
        self._on_names({*code.co_names, *code.co_freevars} - inherited, f"`{code.co_qualname}`")

    def _on_names(self, names: Iterable[str], user: str = "it") -> None:
        self._mentioned.update(names)
        if found := _REVEALING.intersection(names):
            self._note(f"{user} uses `{min(found)}`")

    def _on_id(self, value: Any) -> None:
        if id(value) in self._opened or issubclass(type(value), torch.Tensor):
            self._note("it takes the `id` of something of its own")

    def _on_use(self, owner: Any, name: str, is_write: bool) -> None:
        if not self._reads.is_following():
            return
        is_opened = id(owner) in self._opened
        if is_write and is_opened:  # to the value that it has, say, which another block's need not have
            self._note(f"it sets `{name}`")
        elif name in READ_ALL_ATTRIBUTES and is_opened:
            if not modules.is_looking_up_an_entry(sys._getframe(2)):
                self._note("it reads all the attributes of an object")
        elif not is_opened and issubclass(type(owner), torch.nn.Module | torch.optim.Optimizer):
            if issubclass(type(owner), torch.optim.Optimizer):
                self._note("it uses an optimizer")
            elif path := self._fakes.path_of(owner):
                self._other_modules.add(path)
        elif owner is self._top and (name in modules.HOOK_TABLES or name in modules.HOOK_OPTIONS):
            self._note("it uses its own hooks")
        else:
            self._mentioned.add(name)
            self._attributes.add((type(owner), name))

    def _on_op(self, op: Operator, traits: Traits, args: Any, kwargs: Any) -> Any:
        if autograd.saved_tensor_hooks():
            self._note("it has hooks on saved tensors")
        elif traits.family.startswith("as_strided") and storage_id(local_of(args[0])) in self._storages:
            self._note("it depends on where a tensor lies in its storage")
        return NotImplemented
