"""Which ops Inductor is given: those that are defined as fusible, where its formulas agree with the kernels."""

import collections

import torch

from onerank.graph.ir import Formula, Graph, Op, Symbol, Value
from onerank.ops import aten
from onerank.ops.basic import CHECK

_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.bool)
_MOST_OPERANDS = 12
_MOST_READERS = 3


def is_float8(dtype: torch.dtype) -> bool:
    return dtype in (torch.float8_e4m3fn, torch.float8_e5m2)


def _has_usual_dtypes(op: Op) -> bool:
    """Inductor does no arithmetic on single bytes as eager does, but it moves and widens them."""
    narrow = [each.dtype for each in op.tensors if each.dtype not in _DTYPES]
    if not all(is_float8(each) or each in (torch.int8, torch.uint8) for each in narrow):
        return False
    if not narrow or op.definition.name == "clone":
        return True
    return (
        op.definition.name == "_to_copy"
        and len(narrow) == 1
        and op.values[0].dtype not in (torch.int8, torch.uint8, torch.bool)
    )


def _may_overflow(op: Op, makers: dict[Value, Op]) -> bool:
    """A kernel's cast to float8 saturates, where eager's may give NaN or infinity."""
    if op.definition.name != "_to_copy" or not is_float8(dtype := op.values[0].dtype):
        return False
    maker = makers.get(op.args[0])
    if not maker or maker.target is not torch.ops.aten.clamp.default or not maker.traits:
        return True
    bounds = (maker.traits.bind(maker.args, maker.kwargs)[name] for name in ("min", "max"))
    return not all(type(each) in (int, float) and abs(each) <= torch.finfo(dtype).max for each in bounds)


def _is_scalar_work(op: Op) -> bool:
    """Cheaper to run as it is, and it would tie together regions that only share a number."""
    operands = op.tensor_operands
    stacks = op.traits is not None and op.traits.family == "stack"
    return all(not each.shape for each in (operands if stacks else op.tensors))


def _has_plain_arguments(op: Op, tensors: list[Value]) -> bool:
    """Whether they keep clear of the cases in which Inductor's formula is not the kernel's."""
    assert op.traits
    named, is_float = op.traits.bind(op.args, op.kwargs), any(each.dtype.is_floating_point for each in tensors)
    family = op.definition.name
    if family in ("floor_divide", "remainder") or named.get("rounding_mode"):
        return not is_float and type(named["other"]) is int and named["other"] > 0
    match family:
        case "max" | "min":
            return len(op.args) == 1
        case "index":
            return all(each.dtype != torch.bool for each in tensors[1:])
        case "pow":
            return tensors[0].dtype.is_floating_point and named["exponent"] in (1, 2, 3, -1)
        case "linalg_vector_norm":
            return named["ord"] == 2
        case "__lshift__" | "__rshift__":
            return type(named["other"]) is int and 0 <= named["other"] < 8 * tensors[0].dtype.itemsize
        case "nll_loss_backward":
            return named["weight"] is None and len(named["self"].shape) == 2
        case "arange":
            return not is_float
    return "out" not in op.kwargs and not op.kwargs.get("pin_memory")


def fusible_ops(graph: Graph) -> set[Op]:
    """On a GPU each op is a launch, so work on scalars fuses too, unless many ops share its result."""
    readers = collections.Counter(name for op in graph.ops for name in op.reads)

    def saves_a_launch(op: Op) -> bool:
        is_on_gpu = all(each.device == "cuda" for each in op.tensors) and not op.written
        return is_on_gpu and all(readers[each] <= _MOST_READERS for each in (*op.reads, *op.values))

    written = {value.base for op in graph.ops for value in op.written}
    makers = {value: op for op in graph.ops for value in op.values if value not in written}
    found = (op for op in graph.ops if _has_a_formula(op) and not _may_overflow(op, makers))
    return {op for op in found if not _is_scalar_work(op) or saves_a_launch(op)}


def is_fusible(op: Op) -> bool:
    return _has_a_formula(op) and not _is_scalar_work(op)


def _has_a_formula(op: Op) -> bool:
    traits, tensors = op.traits, op.tensors
    if not op.definition.is_fusible or traits is None or op.sizes or op.is_barrier or op.keeps_kernel:
        return False
    if len(op.operands) > _MOST_OPERANDS:
        return False
    if not _has_usual_dtypes(op) or any(0 in each.shape or each.device != tensors[0].device for each in tensors):
        return False
    if any(each.is_negated for each in tensors):
        return False
    if op.definition.name not in aten.GIVE_BOOLEANS and any(
        each.dtype == torch.bool for each in (*op.written, *op.values)
    ):
        return False
    # A kernel writes whole tensors or nothing: through a view it would have to copy all the rest.
    if tensors[0].device not in ("cpu", "cuda") or any(value.view or value.alias for value in op.written):
        return False
    if not _has_plain_arguments(op, tensors):
        return False
    if any(isinstance(each, Formula) and each.is_float for each in op.operands):
        plain = traits.name.endswith(("Tensor", "Scalar", "default"))
        return plain and op.definition.name in aten.TAKE_FLOATS
    return not any(isinstance(each, Symbol) and each.kind is not int for each in op.reads)


def is_light(op: Op) -> bool:
    is_plain = op.traits or not (op.is_opaque or op.callee)
    return op.target is CHECK or bool(is_plain and _is_scalar_work(op)) or is_fusible(op)
