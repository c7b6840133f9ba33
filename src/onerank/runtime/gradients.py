"""Joins a program's two entry points for autograd, so that gradients pass through it like any other op's."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from onerank._torch import autograd
from onerank._torch import tensors as torch_tensors
from onerank._torch.subclasses import as_view, form_of, is_wrapped, plain_tensors, share_version, with_plain
from onerank.program.program import BACKWARD, Differentiable, Program, presence_name, tangent_name
from onerank.runtime.builder import Builder, Outputs
from onerank.runtime.derivatives import Forward
from onerank.runtime.output_nodes import Gradients, Nodes

# Given the objects by path and what the entry point takes over, runs it and returns its result.
RunBackward = Callable[[dict[str, Any], dict[str, Any]], Any]


@dataclasses.dataclass(frozen=True)
class _Wrapped:
    """An output whose gradient the backward pass takes as a wrapper like it."""

    form: Any
    types: list[tuple[torch.Size, torch.dtype, torch.device]]  # of the tensors within


@dataclasses.dataclass(slots=True)
class _Node:
    """What the node is made from."""

    connection: "Connection"
    types: list[tuple[torch.Size, torch.dtype, torch.device]]  # of its outputs
    wrapped: dict[int, _Wrapped]  # by output
    numbers: dict[str, Any]  # that the forward pass computed for the backward pass
    objects: dict[str, Any]  # that the backward pass needs, by path
    saved_names: tuple[str, ...]  # of the tensors that the forward pass computed for it
    saved_paths: list[str]  # of the tensors that it needs, and that must not change meanwhile
    specs: list[Any]
    run: RunBackward
    forward: Forward | None


class CompiledStep(torch.autograd.Function):
    """It saves through `save_for_backward`, so version checks, saved-tensor hooks and outer checkpoints work."""

    @staticmethod
    def forward(ctx: Any, given: tuple[_Node, list[Any], Callable[[], torch.Tensor]], *_: Any) -> torch.Tensor:
        ctx.call, saved, output = given
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return output()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[Any, ...]:
        if gradient is None or not ctx.call.connection.link.sources:
            return (None,) * len(ctx.needs_input_grad)
        return None, *_pass_back(ctx, [gradient], is_last=True)


_apply = autograd.apply_of(CompiledStep)


class Connection:
    """Gives a program's differentiable outputs their node, on each call."""

    def __init__(self, program: Program, link: Differentiable, builder: Builder, wrappers: list[str]) -> None:
        """`wrappers` has the paths of those around the backward pass's inputs. A write counts as a change to them."""
        self.link, entry = link, program.entries[BACKWARD]
        self.gradient_names = [(tangent_name(at), presence_name(at)) for at in range(len(link.outputs))]
        self._outputs = [builder.tensor(each, "none") for each in link.outputs]
        self._specs = [builder.spec(layout) if layout else None for layout in link.tangents]
        self._leaves = list(map(builder.of, link.leaves))
        self._needed = list(dict.fromkeys((*entry.inputs, *wrappers, *entry.objects_needed)))
        # What the step itself writes, such as running statistics, eager changes without counting that as a change.
        written = {*program.main.mutated, *entry.mutated} - link.rewritten.keys()
        self._unwritten = [path for path in (*entry.inputs, *wrappers) if path not in written]

    def connect(self, given: Outputs, run: RunBackward, forward: Forward | None, written: frozenset[str]) -> None:
        """`written` has the paths of what the call's earlier programs wrote."""
        link, objects = self.link, given.objects
        given.saved = given.values[len(given.values) - len(link.saved) :]
        outputs = [build(given) for build in self._outputs]
        inputs = [*map(objects.__getitem__, link.inputs), *[build(given) for build in self._leaves]]
        call, saved = self._node(given, outputs, run, forward, written)
        # Autograd does not know which of them share memory. It refuses a write to a view that a function returns.
        storages = torch_tensors.storage_ids([*outputs, *inputs])
        results = [functools.partial(_as_output, each, storages.count(at) > 1) for each, at in zip(outputs, storages)]
        for at, base in enumerate(link.bases):
            if base is not None:
                twin = self._outputs[at](given)
                share_version(twin, outputs[base] if isinstance(base, int) else objects[base.path])
                results[at] = functools.partial(as_view, outputs[at], twin)
        if torch.is_grad_enabled():
            connected = self._connected(call, saved, inputs, results, objects)
        else:
            with torch.enable_grad():
                connected = self._connected(call, saved, inputs, results, objects)
        for each, tensor in zip(link.outputs, connected):
            given.tensors[each.position] = tensor

    def _node(
        self, given: Outputs, outputs: list[Any], run: RunBackward, forward: Forward | None, written: frozenset[str]
    ) -> tuple[_Node, list[torch.Tensor]]:
        names, objects, numbers = self.link.saved, given.objects, {}
        saved = list(given.saved)
        if set(map(type, saved)) - {torch.Tensor}:
            numbers = {name: each for name, each in zip(names, saved) if not isinstance(each, torch.Tensor)}
            saved = [each for each in saved if isinstance(each, torch.Tensor)]
            names = tuple(name for name in names if name not in numbers)
        needed = {path: objects[path] for path in self._needed if path in objects}
        paths = [path for path in self._unwritten if path in needed and not needed[path].is_inference()]
        if written:
            paths = [path for path in paths if path not in written or path in self.link.rewritten]
        saved += map(needed.pop, paths)
        types = _types(map(torch_tensors.local_of, outputs))
        wrapped = {at: _Wrapped(form_of(outputs[at]), _types(plain_tensors(outputs[at]))) for at in self.link.wrapped}
        specs = [spec and spec(given, each.dtype) for spec, each in zip(self._specs, outputs)]
        return _Node(self, types, wrapped, numbers, needed, names, paths, specs, run, forward), saved

    def _connected(
        self, call: _Node, saved: list[torch.Tensor], inputs: list[torch.Tensor], results: list[Any], objects: Any
    ) -> list[torch.Tensor]:
        if len(results) == 1:
            connected = [_apply((call, saved, results[0]), *inputs or [torch.empty(0, requires_grad=True)])]
        else:  # that node is then outside the graph, and only keeps what is saved
            keeper = _apply((call, saved, lambda: torch.empty(0)), torch.empty(0, requires_grad=True))
            nodes = Nodes(self.link, lambda *given: _pass_back(keeper.grad_fn, *given), call.forward, call.specs)
            connected = nodes.connect(inputs, results)
        for path, at in self.link.rewritten.items():  # it has these values already, and only takes their history
            with autograd.versions_kept([objects[path]]):
                objects[path].copy_(connected[at])
        return connected


def _types(tensors: Iterable[torch.Tensor]) -> list[tuple[torch.Size, torch.dtype, torch.device]]:
    return [(each.shape, each.dtype, each.device) for each in tensors]


def _are_as_traced(gradients: Gradients, call: _Node) -> bool:
    def fits(gradient: torch.Tensor, wrapped: _Wrapped | None, spec: Any) -> bool:
        if wrapped is None:
            return not is_wrapped(gradient)
        return form_of(gradient) == wrapped.form and (spec is None or gradient.placements == spec.placements)  # type: ignore[attr-defined]

    return all(
        fits(each, call.wrapped.get(at), call.specs[at]) for at, each in enumerate(gradients) if each is not None
    )


def _pass_back(ctx: Any, gradients: Gradients, is_last: bool) -> Gradients:
    """From the outputs' gradients to the inputs'. Unless it `is_last`, the running pass will bring more of them."""
    present = [each for each in gradients if each is not None]
    if any(map(autograd.is_batched, present)):
        return autograd.for_each_in_batch(functools.partial(_pass_back, ctx, is_last=False), gradients)
    call, saved = ctx.call, ctx.saved_tensors
    link, count = call.connection.link, len(call.saved_names)
    are_plain = not call.wrapped and torch_tensors.are_local(present)
    if torch.is_grad_enabled() or not (are_plain or _are_as_traced(gradients, call)):
        return list(map(call.forward.derive(dict(enumerate(gradients)), call.specs).get, link.inputs))
    frees = is_last and not autograd.keeps_graph()
    # Only tensors that outlive the pass, since a new storage may get a freed one's id.
    parts = present if are_plain else [part for each in present for part in plain_tensors(each)]
    dense = [each for each in parts if each.layout is torch.strided and not autograd.is_efficient_zero(each)]
    taken = set(torch_tensors.storage_ids([*dense, *saved[count * frees :]]))
    carried = dict(zip(call.saved_names, saved), **call.numbers)
    objects = call.objects | dict(zip(call.saved_paths, saved[count:]))
    del saved
    if frees:
        ctx.maybe_clear_saved_tensors()
        if call.forward:
            call.forward.release()
    for at, ((tangent, presence), gradient) in enumerate(zip(call.connection.gradient_names, gradients)):
        carried[presence] = gradient is not None
        if wrapped := call.wrapped.get(at):
            within = itertools.repeat(None) if gradient is None else plain_tensors(gradient)
            for part, (each, kind) in enumerate(zip(within, wrapped.types)):
                carried[tangent_name(at, part)] = _as_traced(each, None, *kind)
        else:
            carried[tangent] = _as_traced(gradient, call.specs[at], *call.types[at])
    found = call.run(objects, carried)
    if len(present) < len(gradients) or not all(link.sources):
        is_reached = (any(gradients[at] is not None for at in sources) for sources in link.sources)
        found = [each if reached else None for each, reached in zip(found, is_reached)]
    if not torch_tensors.are_local(parts := [each for each in found if each is not None]):
        parts = [part for each in parts for part in plain_tensors(each)]
    storages = list(map(torch_tensors.storage_id, parts))
    if taken.isdisjoint(storages) and len(set(storages)) == len(storages):
        return found
    return [None if each is None else _unshared(each, taken) for each in found]


def _unshared(gradient: torch.Tensor, taken: set[int]) -> torch.Tensor:
    """Autograd would keep it as a `.grad`, and add to it in place."""
    storages = set(map(torch_tensors.storage_id, plain_tensors(gradient)))
    if not taken.isdisjoint(storages):
        return with_plain(gradient, torch.clone)  # a DTensor's own `clone` may reduce it
    taken |= storages
    return gradient


def _as_output(tensor: torch.Tensor, is_shared: bool) -> torch.Tensor:
    return tensor.view_as(tensor) if is_shared else tensor


def _as_traced(
    gradient: torch.Tensor | None, spec: Any, shape: torch.Size, dtype: torch.dtype, device: Any
) -> torch.Tensor:
    if gradient is None or autograd.is_efficient_zero(gradient):
        return torch.zeros(shape, dtype=dtype, device=device)
    if isinstance(gradient, DTensor) and gradient.placements != spec.placements:
        gradient = gradient.redistribute(placements=spec.placements)
    local = torch_tensors.local_of(gradient)
    if local.layout is not torch.strided or local.is_conj() or local.is_neg():
        local = local.to_dense().resolve_conj().resolve_neg()
    return local.contiguous()
