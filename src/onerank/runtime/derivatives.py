"""Gradients that a program's `backward` does not give: those that can be differentiated again, and those of outputs.

Nothing shows at the forward pass that they will be wanted. So it keeps what it takes to be traced and run once more.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch.distributed.tensor import DTensor

from onerank._torch import ambient, autograd, calls, trials
from onerank._torch import tensors as torch_tensors
from onerank._torch.subclasses import is_wrapped
from onerank.errors import Refusal
from onerank.program import results
from onerank.program.program import BACKWARD, Derivative, given_path
from onerank.program.sources import Contents
from onerank.runtime.binding import Binding, Progress
from onerank.signature import holders
from onerank.signature.arguments import Arguments, parameters_of
from onerank.signature.code import user_line

if TYPE_CHECKING:
    from onerank.runtime.resolver import Resolver


class _Weak(weakref.ref[Any]):
    """An argument that may come to hold an output. No collection could free that cycle, which runs through autograd."""

    __slots__ = ()


@dataclasses.dataclass(frozen=True)
class _Blank:
    """A tensor with a history, as far as guards see it."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    identity: int  # one tensor that was in two places is built once

    def build(self) -> torch.Tensor:
        tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        return trials.as_computed(tensor)


@dataclasses.dataclass(frozen=True)
class _Entry:
    """What a call found where its effects then put something else."""

    effect: results.Update
    key: Any
    value: Any


class Forward:
    """One call, as it was before its last program ran."""

    _derivatives: tuple[Derivative, ...] = ()  # that it gives in the place of its result
    _wrappers: Mapping[str, torch.Tensor] = {}  # among the gradients that those are given
    _entries: Sequence[_Entry] = ()
    _keys: Sequence[tuple[results.Update, set[Any]]] = ()

    def __init__(
        self,
        resolver: Resolver,
        arguments: Arguments,
        binding: Binding,
        values: Mapping[str, Any],
        objects: Mapping[str, Any],
        progress: Progress,
    ) -> None:
        self._binding, self._name, self._place = binding, resolver.name, (progress.answers, progress.ops_hash)
        self._seeds, self._backups = progress.seeds, progress.backups
        self._obstacle = progress.backups.obstacle and f"has {progress.backups.obstacle}"
        if autograd.saved_tensor_hooks():  # which are there to keep its inputs out of memory
            self._obstacle = "ran under an activation checkpoint or other saved-tensor hooks"
            return
        self._resolver = _Weak(resolver) if hasattr(resolver.fn, "__self__") else self._loosely(resolver)
        self._numbers = values and {name: each for name, each in values.items() if isinstance(each, int | float)}
        self._tensors = progress.inputs | {path: objects[path] for path in binding.tensor_paths}
        self._versions = autograd.versions_of(self._tensors.values())
        self._arguments = _mapped(self._loosely, arguments.args), _mapped(self._loosely, arguments.kwargs)
        if binding.entry.effects:
            self._entries = list(self._replaced(objects))
            self._keys = [(effect, set(table)) for effect, table in self._tables_with_built_keys(objects)]

    def release(self) -> None:
        self.__dict__ = {
            "_binding": self._binding,
            "_name": self._name,
            "_obstacle": "has had its backward pass already",
        }

    def _loosely(self, value: Any) -> Any:
        may_hold_outputs = self._binding.entry.effects or isinstance(value, torch.nn.Module)
        is_object = may_hold_outputs and type(value).__weakrefoffset__ and not isinstance(value, torch.Tensor)
        return _Weak(value) if is_object else value

    def _tables_with_built_keys(self, objects: Mapping[str, Any]) -> Iterator[tuple[results.Update, dict[Any, Any]]]:
        """The dicts that the call writes to under a key that is no literal, such as a shape."""
        for effect in self._binding.entry.effects:
            if not isinstance(effect, results.Update) or all(type(key) is results.Constant for key, _ in effect.items):
                continue
            if (slot := _slot(effect, None, objects)) and isinstance(slot.holder, dict):
                yield effect, slot.holder

    def _replaced(self, objects: Mapping[str, Any]) -> Iterator[_Entry]:
        """Not what could hold an earlier call's graph, and so every call's."""
        for effect in self._binding.entry.effects:
            for key, _ in effect.items if isinstance(effect, results.Update) else ():
                if isinstance(key, results.Constant) and (slot := _slot(effect, key.value, objects)):
                    old = slot.get()
                    if type(old) is torch.Tensor and old.grad_fn:
                        old = _Blank(old.shape, old.stride(), old.dtype, old.device, id(old))
                    if (
                        isinstance(old, int | float | str | _Blank | None)
                        or old is holders.ABSENT
                        or _has_no_history(old)
                    ):
                        yield _Entry(effect, key.value, old)  # type: ignore[arg-type]

    def derive(
        self, gradients: Mapping[int, torch.Tensor | None], specs: Sequence[Any], ancestors: tuple[int, ...] = ()
    ) -> dict[Any, torch.Tensor | None]:
        """From some outputs' gradients: those of the inputs by path, and of `ancestors`, which pass none on."""
        present = {at: each for at, each in gradients.items() if each is not None}
        self._check()
        reads = self._binding.program.guards.reads
        unread = tuple(path for each in reads if isinstance(each, Contents) for path in each.unread)
        wanted = Derivative(tuple(present), ancestors, torch.is_grad_enabled(), len(specs), unread)
        resolver = self._firmly(self._resolver)
        later = copy.copy(self)  # for the next derivative, which is of this one's result
        order, later._derivatives = len(self._derivatives), (*self._derivatives, wanted)
        given = {given_path(order, at): _as_traced(each, specs[at]) for at, each in present.items()}
        later._tensors = self._tensors | given
        later._wrappers = {**self._wrappers, **{path: each for path, each in given.items() if is_wrapped(each)}}
        later._versions = [*self._versions, *autograd.versions_of(given.values())]
        with ambient.as_in(self._binding.ambient), autograd.without_saved_tensor_hooks():
            return calls.call_with(None, later._run, resolver.for_derivatives)

    def _check(self) -> None:
        if self._obstacle:
            self._refuse(self._obstacle)
        program = self._binding.program
        link, written = program.main.differentiable, self._backups.paths
        assert link
        if link.rewritten or link.leaves or any(f"{path} storage" in program.facts for path in written):
            self._refuse("writes to an input that has a history or an alias, or lets out a new leaf")
        if program.entries[BACKWARD].effects:
            self._refuse("has effects in its backward pass")
        for (path, tensor), version in zip(self._tensors.items(), self._versions):
            if autograd.version_of(tensor) != version and not self._is_backed_up(path):
                self._refuse(f"read `{path}`, which has since been written to")

    def _is_backed_up(self, path: str) -> bool:
        """A wrapper is, if all the tensors within it are."""
        if is_wrapped(self._tensors[path]) and (within := [e for e in self._tensors if e.startswith(f"{path}.")]):
            return all(map(self._is_backed_up, within))
        return path in self._backups.paths

    def _run(self, resolver: Resolver) -> dict[Any, torch.Tensor | None]:
        args, kwargs = _mapped(self._firmly, self._arguments)
        arguments = Arguments(parameters_of(resolver.fn), args, kwargs)
        progress = Progress(*self._place, seeds=self._seeds, backups=self._backups, derivatives=self._derivatives)
        progress.record = lambda *_: self
        resolver.begin_call()
        with self._as_it_was(resolver, arguments):
            arguments.gradients = self._wrappers
            found = resolver.resolve(arguments, progress)
            copies = self._backups.fresh_copies()
            objects, binding = found.fit.signature.objects | self._tensors, found.binding
            inputs = [
                copies[path] if path in copies else binding.input_at(path, objects, progress.seeds)
                for path in binding.entry.inputs
            ]
            if not copies.keys() >= set(binding.entry.mutated).intersection(binding.entry.inputs):
                self._refuse("would write to its inputs again")
            return binding.run(inputs, [], found.fit.values, objects, progress)

    def _firmly(self, value: Any) -> Any:
        if isinstance(value, _Weak) and value() is None:
            self._refuse("needs an object that no longer exists")
        return value() if isinstance(value, _Weak) else value

    @contextlib.contextmanager
    def _as_it_was(self, resolver: Resolver, arguments: Arguments) -> Iterator[None]:
        """Put back what the call's effects or its caller have replaced, and show that its program fits again."""
        program, position = self._binding.program, Progress(*self._place)

        def put(slot: holders.Slot | None, value: Any) -> None:
            if slot and (now := slot.get()) is not value:
                if value is holders.ABSENT and isinstance(slot.holder, dict):
                    stack.callback(holders.refill, slot.holder, holders.items_of(slot.holder))  # for its order
                stack.callback(holders.put, slot.holder, slot.key, now)
                holders.put(slot.holder, slot.key, value)

        with contextlib.ExitStack() as stack:
            signature = resolver.describe(arguments, position, program.version).extended(program.guards.reads)[0]
            build = functools.cache(_Blank.build)
            for each in self._entries:
                put(
                    _slot(each.effect, each.key, signature.objects),
                    build(each.value) if isinstance(each.value, _Blank) else each.value,
                )
            for effect, keys in self._keys:
                table = _slot(effect, None, signature.objects)
                for key in [each for each in table.holder if each not in keys] if table else ():
                    put(_slot(effect, key, signature.objects), holders.ABSENT)
            for path, tensor in self._tensors.items():
                put(signature.tensor_homes.get(path), tensor)
            call = resolver.describe(arguments, position, program.version)
            fit = call.fit(program) if call.key == program.key else None
            if not fit or any(fit.values[name] != each for name, each in self._numbers.items()):
                self._refuse("read something that has since changed")
            yield

    def _refuse(self, problem: str) -> NoReturn:
        raise Refusal(
            "a second derivative, the gradient of one result on the way to another, or a gradient of an unforeseen "
            f"tensor subclass needs the call of `{self._name}` to be run again, and that call {problem}. Take the "
            "gradient inside the step, or leave this module uncompiled."
        ).at(user_line(quote=True))


def _has_no_history(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.grad_fn is None


def _slot(effect: Any, key: Any, objects: Mapping[str, Any]) -> holders.Slot | None:
    if effect.path not in objects:
        return None
    holder = holders.holder_of(objects[effect.path], effect.table)
    return holders.Slot(holder, key, effect.path) if isinstance(holder, dict | holders.Fields) else None


def _mapped(function: Any, tree: Any) -> Any:
    """Plain containers are copied, since the call or its caller may change them."""
    if (kind := type(tree)) is dict:
        return {key: _mapped(function, each) for key, each in tree.items()} if tree else {}
    if kind is tuple or kind is list:
        return kind([_mapped(function, each) for each in tree])
    return tree if kind is torch.Tensor else function(tree)


def _as_traced(gradient: torch.Tensor, spec: Any) -> torch.Tensor:
    """By ops that autograd can follow."""
    if isinstance(gradient, DTensor) and gradient.placements != spec.placements:
        gradient = gradient.redistribute(placements=spec.placements)
    if is_wrapped(gradient):
        return gradient
    if autograd.is_efficient_zero(gradient):
        return torch.zeros_like(gradient)
    local = torch_tensors.local_of(gradient)
    is_plain = local.is_contiguous() and not local.is_conj() and not local.is_neg()
    return gradient if is_plain else gradient.clone(memory_format=torch.contiguous_format)
