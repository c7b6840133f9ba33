"""Which ops may raise for the values that they are given, such as an index out of range."""

import itertools
from typing import Any

import torch

from onerank._torch.ops import Traits
from onerank.graph.ir import Graph, Op, Value, leaves

_CHECK_FLOATS = (
    *("_linalg", "linalg", "cholesky", "lu", "_assert", "_functional_assert", "hist"),
    *("multinomial", "poisson", "binomial", "_ctc_loss"),
)
_CHECK_NOTHING = ("linalg_vector_norm", "linalg_cross", "linalg_cholesky_ex", "linalg_inv_ex", "_linalg_solve_ex")
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
# Any other op that is not pointwise may take its integers as indices or counts.
_TAKE_ANY_INTEGERS = frozenset(
    {
        *("_to_copy", "copy", "cat", "stack", "repeat", "flip", "roll", "constant_pad_nd", "tril", "triu", "fill"),
        *("sum", "prod", "cumsum", "max", "min", "amax", "amin", "argmax", "argmin", "any", "all", "sort", "topk"),
        *("mm", "bmm", "nonzero", "equal", "zero", "lift_fresh", "_local_scalar_dense", "masked_fill", "clone"),
    }
)


def checks_values(traits: Traits, args: Any, kwargs: Any) -> bool:
    """For an op of ATen."""
    family = traits.family.removesuffix("_")
    tensors = [each for each in leaves((args, kwargs)) if isinstance(each, torch.Tensor | Value)]
    integers = [each for each in tensors if not (each.dtype.is_floating_point or each.dtype.is_complex)]
    return (
        (family.startswith(_CHECK_FLOATS) and family not in _CHECK_NOTHING)
        or family == "binary_cross_entropy"
        or (family in ("bernoulli", "normal") and len(tensors) > len(traits.written))
        or (family in _DIVISIONS and len(integers) == 2 and (family != "div" or "rounding_mode" in kwargs))
        or (bool(integers) and not (traits.is_pointwise or traits.is_view or _takes_any_integers(family)))
    )


def _takes_any_integers(family: str) -> bool:
    return family in _TAKE_ANY_INTEGERS or family.endswith("_like") or family.startswith(("new_", "_foreach_"))


def failing_alone(graph: Graph) -> set[Op]:
    """The ops that may raise before the first collective. None may pass one, or a bad batch would reach the peers."""
    early = list(itertools.takewhile(lambda op: not op.communicates, graph.ops))
    return set(filter(_may_fail, early)) if len(early) < len(graph.ops) else set()


def _may_fail(op: Op) -> bool:
    if op.traits and op.traits.namespace == "aten":
        return checks_values(op.traits, op.args, op.kwargs)
    return op.runs_a_custom_op or any(_may_fail(each) for function in op.functions for each in function.graph.ops)
