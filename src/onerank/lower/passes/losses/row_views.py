"""Where a view of a tensor has that tensor's rows and classes."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import torch

from onerank.graph.ir import Formula, Op, Value, map_leaves
from onerank.lower.passes.losses.terms import ROWS, Cut, Shape, expanded, has_wide_rows, require, view_of, width_of

aten = torch.ops.aten
_RESHAPES = ("view", "_unsafe_view", "alias", "detach", "squeeze", "unsqueeze")
_TURNED = ("_log_softmax", "_log_softmax_backward_data", "amax", "argmax", "gather", "logsumexp", "sum")
_SPATIAL_LOSSES: dict[Any, Any] = {  # their rules take rows of any shape
    aten.nll_loss2d_forward.default: aten.nll_loss_forward.default,
    aten.nll_loss2d_backward.default: aten.nll_loss_backward.default,
}


@dataclasses.dataclass(frozen=True)
class Rows:
    """A tensor of the step as a term, whose rows it has in their order, less those that the cuts leave out."""

    term: Value
    cuts: tuple[Cut, ...] = ()
    dim: int = -1  # of its classes, counted from the end. With one number a row it may have any shape.

    @property
    def is_wide(self) -> bool:
        return has_wide_rows(self.term)


def seen_through(value: Value, rows: Rows) -> Rows:
    """`rows` are those of the value's base."""
    if not value.view:
        return rows
    source, name = value.view.args[0], value.view.definition.name
    rows, before, after = seen_through(source, rows), source.shape, value.shape
    require(value.dtype == source.dtype)
    if name in _RESHAPES:
        return _reshaped(rows, before, after)
    if name in ("t", "transpose", "permute"):
        return _permuted(rows, before, _order(value.view))
    require(name in ("expand", "slice") and len(before) == len(after))
    return _expanded(rows, before, after) if name == "expand" else _sliced(rows, before, after, arguments(value.view))


def _reshaped(rows: Rows, before: Shape, after: Shape) -> Rows:
    if width_of(rows.term) == 1 or before[rows.dim :] == after[rows.dim :]:
        return rows
    old, new = _long_dims(before), _long_dims(after)
    require(len(old) == len(new) and sum(before[a] != after[b] for a, b in zip(old, new)) < 2)  # the last follows
    return dataclasses.replace(rows, dim=new[old.index(rows.dim)])


def _permuted(rows: Rows, before: Shape, order: list[int]) -> Rows:
    is_column, long = width_of(rows.term) == 1, _long_dims(before)
    of_rows = [each for each in order if each in long and (is_column or each != rows.dim)]
    require(of_rows == sorted(of_rows))
    return rows if is_column else dataclasses.replace(rows, dim=order.index(rows.dim) - len(order))


def _expanded(rows: Rows, before: Shape, after: Shape) -> Rows:
    if are_alike(before, after):
        return rows
    dim, *others = (each for each in range(-len(after), 0) if not are_alike([before[each]], [after[each]]))
    require(width_of(rows.term) == before[dim] == 1 and not others)
    return Rows(expanded(rows.term, after[dim]), rows.cuts, dim)


def _sliced(rows: Rows, before: Shape, after: Shape, named: dict[str, Any]) -> Rows:
    term, dim, ends = rows.term, named["dim"] % len(before), (named["start"], named["end"])
    if takes_all(named):
        return rows
    require(named["step"] == 1 and rows.dim == -1)
    leading = before if width_of(term) == 1 else before[:-1]
    if dim < len(leading):
        return Rows(term, (*rows.cuts, (leading, dim, *ends)))
    require(after[-1] != 0)
    part = view_of(term, (ROWS, after[-1]), term.strides, aten.slice.Tensor, 1, *ends)
    part.is_aligned &= not ends[0]
    return Rows(part, rows.cuts)


def takes_all(named: dict[str, Any]) -> bool:
    """Given the arguments of a slice."""
    return named["start"] in (None, 0) and named["end"] in (None, sys.maxsize) and named["step"] == 1


def are_alike(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """For sizes that an op holds to be equal. Two that vary keep their own names until the trace learns that."""
    pairs = zip(first, second)
    return len(first) == len(second) and all(a == b or type(a) is type(b) is Formula for a, b in pairs)


def cut_alike(first: Sequence[Cut], second: Sequence[Cut]) -> bool:
    """For cuts that leave equally many rows, from which the length of a dimension that is cut follows."""
    return len(first) == len(second) and all(
        ours == theirs and are_alike(a, b) and (ours[0] == 0 or a[ours[0] + 1 :] == b[ours[0] + 1 :])
        for (a, *ours), (b, *theirs) in zip(first, second)
    )


def _long_dims(shape: Shape) -> list[int]:
    return [each for each in range(-len(shape), 0) if shape[each] != 1]


def _order(view: Op) -> list[int]:
    """For each dimension of a permuted tensor, the one that it was, counted from the end."""
    order, named = list(range(-len(view.args[0].shape), 0)), arguments(view)
    if "dims" in named:
        return [order[each] for each in named["dims"]]
    if order:
        first, second = named.get("dim0", 0), named.get("dim1", -1)
        order[first], order[second] = order[second], order[first]
    return order


def is_all_of_its_base(value: Value) -> bool:
    """Whether it has every element, in the same order."""
    if not value.view:
        return True
    source = value.view.args[0]
    return value.view.definition.name in _RESHAPES and value.dtype == source.dtype and is_all_of_its_base(source)


def with_classes_last(op: Op, rank: int, dim: int) -> Op:
    """An equal op, on permuted views of its tensors of that rank, as for `cross_entropy(logits.mT, labels)`."""
    assert op.traits
    named, order = arguments(op), [*(each for each in range(rank) if each != rank + dim), rank + dim]

    def permuted(each: Any) -> Any:
        if not isinstance(each, Value) or len(each.shape) != rank:
            return each
        shape, strides = (tuple(sizes[at] for at in order) for sizes in (each.shape, each.strides))
        return view_of(each, shape, strides, aten.permute.default, order)

    if "dim" in named:
        require(op.definition.name in _TURNED and dimensions(op) == order[-1:])
        named["dim"] = -1 if isinstance(named["dim"], int) else [-1]
    elif op.target in _SPATIAL_LOSSES:
        require(order[-1] == 1)
    else:
        require(is_elementwise(op) and all(len(each.shape) in (0, rank) for each in op.tensor_operands))
    named, written, results = map_leaves(permuted, (named, op.written, op.results))
    args = tuple(named[each] for each in op.traits.arguments[: len(op.args)])
    target, kwargs = _SPATIAL_LOSSES.get(op.target, op.target), {each: named[each] for each in op.kwargs}
    return dataclasses.replace(op, target=target, args=args, kwargs=kwargs, written=written, results=results)


def is_elementwise(op: Op) -> bool:
    if not op.traits or op.traits.namespace != "aten" or op.definition.draws or op.returns_many:
        return False
    return op.traits.is_pointwise or op.definition.name in ("_to_copy", "clone", "masked_fill")


def arguments(op: Op) -> dict[str, Any]:
    assert op.traits
    return op.traits.bind(op.args, op.kwargs)


def dimensions(op: Op) -> list[int]:
    """Those of its first argument that it works along."""
    given, rank = arguments(op).get("dim"), len(op.args[0].shape)
    return sorted(each % max(rank, 1) for each in ([given] if isinstance(given, int) else given or range(rank)))
