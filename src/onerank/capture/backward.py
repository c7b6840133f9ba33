"""Gradients that leave a step. Its backward pass is traced right after it, and becomes a second entry point."""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from onerank._torch import tensors as torch_tensors
from onerank.capture.fakes import Fakes
from onerank.capture.results import ResultDescriber
from onerank.graph.ir import Formula, Helper, Op, Symbol, Value
from onerank.program.program import Differentiable, presence_name, tangent_name
from onerank.spmd.shards import strides_in_order


def nodes_behind(roots: Iterable[Any], ends: Iterable[Any] = ()) -> set[Any]:
    """The autograd nodes that a backward pass from `roots` would reach, up to and including `ends`."""
    found, unvisited, last = set(), list(roots), set(ends)
    while unvisited:
        if (node := unvisited.pop()) is not None and node not in found:
            found.add(node)
            unvisited += [] if node in last else [each for each, _ in node.next_functions]
    return found


class Backward:
    def __init__(self, fakes: Fakes, describer: ResultDescriber, used_up: set[Any]) -> None:
        """`used_up` has the nodes that a backward pass within the step has freed."""
        self._recorder = fakes.recorder
        changed = {path: each for path, each in fakes.tensors.items() if each.tensor.grad_fn is not each.node}
        descriptions = {path: describer.tensor(each.tensor, f"`{path}`") for path, each in changed.items()}
        edges = (
            {path: each.edge() for path, each in fakes.tensors.items() if fakes.signature.infos[path].requires_grad}
            if describer.computed
            else {}
        )
        ends = {edge.node for edge in edges.values()}
        behind = [(pair, nodes_behind([pair[0].grad_fn], ends)) for pair in describer.computed]
        behind = [
            (pair, nodes) for pair, nodes in behind if used_up.isdisjoint(nodes - ends) and not ends.isdisjoint(nodes)
        ]
        self._tensors, self.outputs = [pair[0] for pair, _ in behind], tuple(pair[1] for pair, _ in behind)
        self.rewritten = {path: self.outputs.index(each) for path, each in descriptions.items() if each in self.outputs}
        reaching = {
            path: tuple(at for at, (_, nodes) in enumerate(behind) if edge.node in nodes)
            for path, edge in edges.items()
        }
        self.sources = {path: found for path, found in reaching.items() if found}
        self._edges = [edges[path] for path in self.sources]
        self._tangents = list(map(self._tangent, self._tensors))
        self.tangents = tuple(
            describer.layout(each, "A gradient") if isinstance(each, DTensor) else None for each in self._tangents
        )
        self._presence = [Symbol(presence_name(at), bool) for at in range(len(self._tangents))]
        self._values = [self._recorder.define_elsewhere(torch_tensors.local_of(each)) for each in self._tangents]

    @property
    def given(self) -> dict[str, Value | Symbol]:
        """What the entry point gets from autograd."""
        return {tangent_name(at): each for at, each in enumerate(self._values)} | {
            each.name: each for each in self._presence
        }

    def description(self) -> Differentiable:
        """Lowering decides what is saved."""
        paths, sources = tuple(self.sources), tuple(self.sources.values())
        return Differentiable(self.outputs, self.tangents, paths, sources, (), self.rewritten)

    def run(self) -> tuple[torch.Tensor | None, ...]:
        with torch_tensors.without_autocast():
            return torch.autograd.grad(self._tensors, self._edges, self._tangents, allow_unused=True)

    def _tangent(self, output: torch.Tensor) -> torch.Tensor:
        local = torch_tensors.local_of(output)
        tangent = self._recorder.fake(local.shape, _dense(local), local.dtype, local.device)
        if not isinstance(output, DTensor):
            return tangent
        placements = [Replicate() if each.is_partial() else each for each in output.placements]
        return torch_tensors.wrap(
            tangent, torch_tensors.make_spec(output.device_mesh, placements, output.shape, _dense(output), output.dtype)
        )

    def with_absent_gradients_cleared(self, ops: list[Op], inputs: Iterable[Value]) -> list[Op]:
        """An output without a gradient is given zeros, and those may turn into NaN, as in the backward pass of `log`.

        So wherever what stems from some outputs meets what stems from others, it is cleared if none of its own had one.
        """
        if len(self._values) < 2:
            return ops
        stems: dict[Hashable, frozenset[int]] = {value: frozenset([at]) for at, value in enumerate(self._values)}
        exact, kept, result = set[Hashable](self._values), {each.storage for each in inputs}, list[Op]()
        for op in ops:
            joint = frozenset[int]().union(*(stems.get(each, ()) for each in op.reads))
            for base in dict.fromkeys(each.base for each in op.operands if isinstance(each, Value)):
                if frozenset() < stems.get(base, joint) < joint and base not in exact and base not in kept:
                    present = [self._presence[at] for at in sorted(stems[base])]
                    test = Formula(" or ".join(each.name for each in present), frozenset(present))
                    result.append(Op(Helper("clear_unless"), (base, test), written=(base,), origin=op.origin))
                    exact.add(base)
            result.append(op)
            stems.update(dict.fromkeys(op.writes, joint))
            exact -= op.writes
        return result


def _dense(tensor: torch.Tensor) -> tuple[Any, ...]:
    return strides_in_order(tensor.shape, range(tensor.ndim))
