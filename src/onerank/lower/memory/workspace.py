"""The memory that one of PyTorch's kernels takes while it runs, beyond its results."""

from onerank.graph.ir import Op, Value
from onerank.lower.memory.sizes import Sizes
from onerank.ops.capturable import MASKS, TAKE_MASKS

_NUMBER_BYTES = 12  # the CPU makes a tensor of each number, and then casts that
_SELECT_BY_MASKS = ("where", "masked_fill")


def workspace_of(op: Op, sizes: Sizes) -> int:
    tensors = op.tensor_operands
    nbytes = round(op.definition.workspace * sizes.nbytes(*op.tensors))
    if op.definition.needs_contiguous:
        nbytes += sizes.nbytes(*(each for each in tensors if not sizes.is_contiguous(each)))
    if op.definition.name in TAKE_MASKS and not _only_fills(op):
        # A mask becomes an int64 for each dimension of each element that it picks.
        masks = (each for each in op.args[1] if isinstance(each, Value) and each.dtype in MASKS)
        nbytes += sum(8 * len(each.shape) * sizes.elements(each) for each in masks)
    if op.traits and op.tensors and all(each.device == "cpu" for each in op.tensors):
        nbytes += _NUMBER_BYTES * len(op.args)
        if op.traits.is_pointwise or op.definition.name in ("sum", "mean"):  # it casts whole operands first
            widest = max((each.dtype for each in op.tensors), key=lambda each: (each.is_floating_point, each.itemsize))
            cast = (each for each in tensors if each.dtype != widest and op.definition.name not in _SELECT_BY_MASKS)
            nbytes += sum(map(sizes.elements, cast)) * widest.itemsize
    return nbytes


def _only_fills(op: Op) -> bool:
    """As `x[mask] = 0` does, for which PyTorch calls `masked_fill_`."""
    named = op.traits.bind(op.args, op.kwargs) if op.traits else {}
    is_one = "values" in named and not named["values"].shape and not named["accumulate"]
    return is_one and sum(each is not None for each in named["indices"]) == 1
