"""Joins a program's two entry points for autograd, so that gradients pass through it like any other op's."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from onerank._torch import autograd
from onerank._torch import tensors as torch_tensors
from onerank.program.program import BACKWARD, Differentiable, Program, presence_name, tangent_name
from onerank.program.results import Layout
from onerank.runtime.builder import ResultBuilder
from onerank.runtime.derivatives import Forward
from onerank.runtime.output_nodes import Gradients, Nodes

# Given the objects by path and what the entry point takes over, runs it and returns its result.
RunBackward = Callable[[dict[str, Any], dict[str, Any]], Any]


@dataclasses.dataclass
class _Node:
    """What the node is made from."""

    types: list[tuple[torch.Size, torch.dtype, torch.device]]  # of its outputs
    values: dict[str, Any]  # that the forward pass computed for the backward pass
    objects: dict[str, Any]  # that the backward pass needs, by path
    saved_paths: list[str]  # of the tensors among those that must not change meanwhile
    specs: list[Any]
    sources: tuple[tuple[int, ...], ...]
    run: RunBackward
    paths: tuple[str, ...]  # of its inputs
    forward: Forward | None


class CompiledStep(torch.autograd.Function):
    """It saves through `save_for_backward`, so version checks, saved-tensor hooks and outer checkpoints work."""

    @staticmethod
    def forward(ctx: Any, call: _Node, output: Callable[[], torch.Tensor], *_: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.saved_names = call, [name for name, each in call.values.items() if isinstance(each, torch.Tensor)]
        ctx.save_for_backward(*map(call.values.pop, ctx.saved_names), *map(call.objects.pop, call.saved_paths))
        return output()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[Any, ...]:
        if gradient is None or not ctx.call.sources:
            return (None,) * len(ctx.needs_input_grad)
        return None, None, *_pass_back(ctx, [gradient], is_last=True)


def _pass_back(ctx: Any, gradients: Gradients, is_last: bool) -> Gradients:
    """From the outputs' gradients to the inputs'. Unless it `is_last`, the running pass will bring more of them."""
    if any(each is not None and autograd.is_batched(each) for each in gradients):
        return autograd.for_each_in_batch(functools.partial(_pass_back, ctx, is_last=False), gradients)
    call, saved = ctx.call, ctx.saved_tensors
    if torch.is_grad_enabled():
        return list(map(call.forward.derive(dict(enumerate(gradients)), call.specs).get, call.paths))
    frees = is_last and not autograd.keeps_graph()
    # Only tensors that outlive the pass, since a new storage may get a freed one's id.
    lasting = (each for each in (*gradients, *saved[len(ctx.saved_names) * frees :]) if each is not None)
    taken = {
        _storage(each) for each in lasting if each.layout == torch.strided and not autograd.is_efficient_zero(each)
    }
    carried = call.values | dict(zip(ctx.saved_names, saved))
    objects = call.objects | dict(zip(call.saved_paths, saved[len(ctx.saved_names) :]))
    del saved
    if frees:
        ctx.maybe_clear_saved_tensors()
        if call.forward:
            call.forward.release()
    for at, gradient in enumerate(gradients):
        carried[presence_name(at)] = gradient is not None
        carried[tangent_name(at)] = _as_traced(gradient, call.specs[at], *call.types[at])
    return [
        _unshared(each, taken) if each is not None and any(gradients[at] is not None for at in sources) else None
        for each, sources in zip(call.run(objects, carried), call.sources)
    ]


def _unshared(gradient: torch.Tensor, taken: set[int]) -> torch.Tensor:
    """Autograd would keep it as a `.grad`, and add to it in place."""
    if (storage := _storage(gradient)) in taken:
        copy = torch_tensors.local_of(gradient).clone()  # a DTensor's own `clone` may reduce it
        return torch_tensors.wrap(copy, torch_tensors.spec_of(gradient)) if isinstance(gradient, DTensor) else copy
    taken.add(storage)
    return gradient


def _as_output(tensor: torch.Tensor, is_shared: bool) -> torch.Tensor:
    return tensor.view_as(tensor) if is_shared else tensor


def _storage(tensor: torch.Tensor) -> int:
    return torch_tensors.storage_id(torch_tensors.local_of(tensor))


def _as_traced(
    gradient: torch.Tensor | None, spec: Any, shape: torch.Size, dtype: torch.dtype, device: Any
) -> torch.Tensor:
    if gradient is None or autograd.is_efficient_zero(gradient):
        return torch.zeros(shape, dtype=dtype, device=device)
    if isinstance(gradient, DTensor) and gradient.placements != spec.placements:
        gradient = gradient.redistribute(placements=spec.placements)
    return torch_tensors.local_of(gradient).to_dense().resolve_conj().resolve_neg().contiguous()


def connect(
    program: Program,
    link: Differentiable,
    builder: ResultBuilder,
    values: list[Any],
    run: RunBackward,
    forward: Forward | None,
    written_before: frozenset[str],
) -> None:
    """Give the builder's differentiable outputs their node."""

    def spec(layout: Layout | None, output: torch.Tensor) -> Any:
        return layout and builder.spec(layout, output.dtype)

    entry, objects = program.entries[BACKWARD], builder.objects
    outputs = [builder.tensor(each.position, "none", each.layout) for each in link.outputs]
    needed = {path: objects[path] for path in (*entry.inputs, *entry.objects_needed) if path in objects}
    # What the step itself writes, such as running statistics, eager changes without counting that as a change.
    written = {*written_before, *program.main.mutated, *entry.mutated} - link.rewritten.keys()
    saved = [
        path for path in entry.inputs if path in needed and path not in written and not needed[path].is_inference()
    ]
    types = [(local.shape, local.dtype, local.device) for local in map(torch_tensors.local_of, outputs)]
    specs = list(map(spec, link.tangents, outputs))
    call = _Node(types, dict(zip(link.saved, values)), needed, saved, specs, link.sources, run, link.inputs, forward)
    inputs = [*(objects[path] for path in link.inputs), *map(builder.build, link.leaves)]
    # Autograd does not know which of them share memory. It refuses a write to a view that a function returns.
    uses = collections.Counter(map(_storage, (*inputs, *outputs)))
    given: list[Any] = [functools.partial(_as_output, each, uses[_storage(each)] > 1) for each in outputs]
    with torch.enable_grad():
        if len(outputs) == 1:
            connected = [CompiledStep.apply(call, given[0], *inputs or [torch.empty(0, requires_grad=True)])]
        else:  # that node is then outside the graph, and only keeps what is saved
            keeper = CompiledStep.apply(call, lambda: torch.empty(0), torch.empty(0, requires_grad=True))
            nodes = Nodes(link, lambda *given: _pass_back(keeper.grad_fn, *given), forward, specs)
            connected = nodes.connect(inputs, given)
        for path, at in link.rewritten.items():  # it has these values already, and only takes their history
            with autograd.versions_kept([objects[path]]):
                objects[path].copy_(connected[at])
    builder.tensors.update({each.position: tensor for each, tensor in zip(link.outputs, connected)})
