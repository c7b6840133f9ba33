"""Where a result's last bits matter. Two kernels for one op may round otherwise, and most uses cannot tell."""

from collections.abc import Callable, Hashable, Iterator

from onerank.graph.ir import Graph, Op, Phase, Value
from onerank.ops.basic import SUSPEND
from onerank.ops.chunks import IN_CHUNKS

_EQUALITIES = ("eq", "ne", "_cdist_backward", "_pdist_backward", "_segment_reduce_backward")
_ORDERINGS = ("ge", "gt", "le", "lt")


def is_continuous(op: Op) -> bool:
    if not op.traits:
        return op.definition.is_continuous
    return (
        op.definition.is_continuous
        and not op.kwargs.get("rounding_mode")
        and all(each.dtype.is_floating_point for each in (*op.written, *op.values))
    )


def needed_exactly(graph: Graph) -> set[Hashable]:
    """What the backward pass may compare with a result of the forward pass, as the gradient of a maximum does."""
    return _behind(graph, lambda op: not is_continuous(op))


def compared_exactly(graph: Graph) -> set[Hashable]:
    """What it tests for equality. Rounding may also move a value across a threshold, but that costs only rounding."""
    return _behind(graph, may_tie)


def may_tie(op: Op) -> bool:
    """A tensor as a threshold is often taken from the other one's elements, as in `x >= x.topk(k).values[-1]`."""
    name, tensors = op.definition.name, op.tensor_operands
    return (name in _EQUALITIES or (name in _ORDERINGS and len(tensors) > 1)) and tensors[0].dtype.is_floating_point


def _behind(graph: Graph, can_tell: Callable[[Op], bool]) -> set[Hashable]:
    """A gradient is left out, so an op that is given one asks nothing of what the gradient was made from."""
    gradients: set[Hashable] = set()
    for op in graph.ops:
        passes_one_on = op.origin.phase == Phase.BACKWARD or op.target is IN_CHUNKS
        if _starts_a_gradient(op) or (passes_one_on and not gradients.isdisjoint(op.reads)):
            gradients |= op.writes
    exact: set[Hashable] = set()
    for op in reversed(graph.ops):
        if op.origin.phase == Phase.BACKWARD:
            is_sensitive = can_tell(op) or not exact.isdisjoint(op.writes)
            # A view as another dtype shows the bits themselves.
            exact.update(
                each.storage
                for each in op.tensor_operands
                if (is_sensitive or each.dtype != each.base.dtype) and each.storage not in gradients
            )
    return exact


def _starts_a_gradient(op: Op) -> bool:
    """The caller's backward pass, or the 1 that `backward()` makes for a loss."""
    is_one = op.traits and op.traits.family == "ones_like" and all(size == 1 for size in op.args[0].shape)
    return op.target is SUSPEND or bool(is_one and op.origin.phase != Phase.BACKWARD)


def cancelling_ops(graph: Graph) -> set[Op]:
    """The ops of each `(x * cos(x) - sin(x)) / y` and its like, as in the gradient of `sinc`.

    Near zero only their rounding is left, and the division magnifies it, so they must run as eager's own kernels.
    """
    makers = {value: op for op in graph.ops if op.traits for value in op.values}

    def made_by(operands: list[Value], *families: str) -> Iterator[Op]:
        return (makers[each] for each in operands if each in makers and makers[each].definition.name in families)

    found: set[Op] = set()
    for quotient in (op for op in makers.values() if op.definition.name == "div" and len(op.tensor_operands) == 2):
        for difference in made_by(quotient.tensor_operands[:1], "sub", "rsub"):
            terms = difference.tensor_operands
            factors = [each for product in made_by(terms, "mul") for each in product.tensor_operands]
            if waves := list(made_by(terms + factors, "sin", "cos")):
                found.update(waves, [difference])
    return found
