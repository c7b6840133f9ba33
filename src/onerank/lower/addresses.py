"""A CUDA graph holds addresses. This decides which tensors it uses where they lie, and which are copied in or out."""

from collections.abc import Collection, Hashable, Iterable

import torch

from onerank.graph.ir import Graph, Op, Role, needs
from onerank.ops.basic import AWAIT
from onerank.program.program import CudaGraph
from onerank.program.results import Constant, Effect, Refill, Update
from onerank.signature.call import Signature
from onerank.signature.holders import holder_of


def lasting_inputs(signature: Signature, effects: Iterable[Effect]) -> set[str]:
    """The paths of what is likely to stay where it is: no batch, no gradient, and nothing that the step replaces."""
    passing = {*signature.arguments.leaves, *signature.gradients.values()}
    for effect in effects:
        if isinstance(effect, Update | Refill) and effect.path in signature.objects:
            holder = holder_of(signature.objects[effect.path], effect.table)
            keys = [key.value for key, _ in effect.items if isinstance(key, Constant)]
            homes = (each for each in signature.tensor_homes.values() if each.holder is holder)
            passing.update(each.path for each in homes if isinstance(effect, Refill) or each.key in keys)
    objects = signature.objects.items()
    return {path for path, each in objects if path not in passing or isinstance(each, torch.nn.Parameter)}


def describe_cuda_graphs(graph: Graph, lasting: Collection[str]) -> tuple[CudaGraph, ...]:
    paths = {value: path for path, value in graph.inputs.items()}
    # A later call overwrites the graphs' memory, so nothing may be given it that could keep it.
    escaping: set[Hashable] = set().union(*map(needs, graph.outputs), *(op.reads for op in graph.ops if _may_keep(op)))
    fixed, found = set(graph.constants), []
    for op in graph.ops:
        if not op.callee or op.callee.role is not Role.CUDA_GRAPH:
            continue
        inner, written = op.callee.graph, {value.storage for value in op.written}
        inputs = list(inner.inputs.values())
        # Copies would no longer overlap, which shows once one of them is written to.
        in_place = {each: paths[each] for each in inputs if paths.get(each) in lasting or each.alias in written}
        copied_in = tuple(at for at, each in enumerate(inputs) if each not in fixed and each not in in_place)
        found.append(
            CudaGraph(
                function=inner.name,
                symbols=tuple(each.name for each in inner.symbols),
                groups=tuple(inner.groups),
                in_place=tuple(in_place.values()),
                copied_in=copied_in,
                copied_back=tuple(at for at in copied_in if inputs[at].storage in written),
                copied_out=tuple(at for at, each in enumerate(op.values) if each in escaping),
            )
        )
        fixed.update(each for each in op.values if each not in escaping)
    return tuple(found)


def _may_keep(op: Op) -> bool:
    """Whether it could hold on to an operand, or give that operand's memory as a result."""
    if op.callee:
        return op.callee.role is not Role.CUDA_GRAPH
    return op.traits.namespace != "aten" if op.traits else op.target is not AWAIT
