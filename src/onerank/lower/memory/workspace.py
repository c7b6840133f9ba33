"""The memory that one of PyTorch's kernels takes while it runs, beyond its results."""

from onerank.graph.ir import Op, Value
from onerank.lower.memory.sizes import Sizes

_NUMBER_BYTES = 12  # the CPU makes a tensor of each number, and then casts that
_TAKE_MASKS = ("where", "masked_fill")


def workspace_of(op: Op, sizes: Sizes) -> int:
    tensors = [each for each in op.operands if isinstance(each, Value)]
    nbytes = round(op.definition.workspace * sizes.nbytes(*op.tensors))
    if op.definition.needs_contiguous:
        nbytes += sizes.nbytes(*(each for each in tensors if not sizes.is_contiguous(each)))
    if op.traits and op.tensors and all(each.device == "cpu" for each in op.tensors):
        nbytes += _NUMBER_BYTES * len(op.args)
        if op.traits.is_pointwise or op.definition.name in ("sum", "mean"):  # it casts whole operands first
            widest = max((each.dtype for each in op.tensors), key=lambda each: (each.is_floating_point, each.itemsize))
            cast = (each for each in tensors if each.dtype != widest and op.definition.name not in _TAKE_MASKS)
            nbytes += sum(map(sizes.elements, cast)) * widest.itemsize
    return nbytes
