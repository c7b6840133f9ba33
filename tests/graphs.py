"""Small graphs that are written by hand."""

import math

import torch

from onerank.graph import ir
from onerank.graph.ir import Graph, Op, Value

aten = torch.ops.aten
ALL_REDUCE = ir.Collective("all_reduce", "world")
GATHER = ir.Collective("all_gather_into_tensor", "world")
BATCH, BLOCK = ir.Batch(2**20), ir.Batch(math.inf)
BACKWARD = ir.Origin(phase=ir.Phase.BACKWARD)
_library = torch.library.Library("passes", "DEF")
_library.define("draw(Tensor x) -> Tensor")
DRAW = torch.ops.passes.draw.default


class Builder:
    def __init__(self, size=4, device="cpu"):
        self.ops, self._size, self._device = [], size, device
        self.x, self.y = self.tensor(), self.tensor()

    def tensor(self, dtype=torch.float32):
        return Value((self._size, self._size), (self._size, 1), dtype, self._device)

    def add(self, target, *args, **options):
        self.ops.append(Op(target, args, results=[self.tensor()], **options))
        return self.ops[-1].results[0]

    def write(self, target, source):
        self.ops.append(Op(aten.add_.Tensor, (target, source), results=[None], written=(target,)))

    def scalar(self, target, *args):
        self.ops.append(Op(target, args, results=[Value((), (), torch.float32, self._device)]))
        return self.ops[-1].results[0]

    def cast(self, tensor, dtype, **options):
        self.ops.append(Op(aten._to_copy.default, (tensor,), {"dtype": dtype}, [self.tensor(dtype)], **options))
        return self.ops[-1].results[0]

    def view(self, base):
        view = self.tensor()
        view.view = Op(aten.t.default, (base,), results=[view])
        return view

    def all_reduce(self, tensor, batch=BATCH):
        return self.add(ALL_REDUCE, tensor, "sum", batch=batch)

    def graph(self, *outputs):
        return Graph({"x": self.x, "y": self.y}, [], ["world"], {}, self.ops, list(outputs))


def steps(graph):
    """A word for each op."""
    return " ".join(
        op.traits.family
        if op.traits
        else op.collective.kind
        if op.collective
        else "Call"
        if op.callee
        else op.definition.name.title()
        for op in graph.ops
    )
