"""Hands one region to Inductor, and prints the function that the program calls for it."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import gc
import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import torch

from onerank._torch import gpu_properties, inductor
from onerank._torch import symbols as symbolic
from onerank._torch.ops import Operator
from onerank._torch.overrides import Overrides
from onerank.artifact.format import UNFUSED
from onerank.artifact.toolchain import InstructionSet
from onerank.graph.ir import Formula, Function, Graph, Op, Value, map_leaves
from onerank.graph.printer import as_python, literal
from onerank.lower.codegen import native
from onerank.lower.codegen.kernel_code import KernelCode
from onerank.lower.codegen.scratch import most_bytes
from onerank.lower.memory.sizes import Sizes
from onerank.lower.passes.waits import place_waits
from onerank.ops.definition import Definition
from onerank.ops.flex import ATTENTION
from onerank.ops.threefry import threefry
from onerank.report import log

_TYPICAL_COUNT = 64  # steers Inductor's choices for a size that depends on data
_SYMBOLIC_BUILTINS = {
    "__builtins__": {"abs": abs, "round": round},
    "float": torch.sym_float,
    "math": math,
    "max": lambda *terms: functools.reduce(torch.sym_max, terms),
    "min": lambda *terms: functools.reduce(torch.sym_min, terms),
}

_FILL_VALUES = {
    "constant_pad_nd": 2,
    "fill": 1,
    "full": 1,
    "full_like": 1,
    "masked_fill": 2,
    "new_full": 2,
}  # positions

_MIX_DTYPES = ("mse_loss_backward", "native_layer_norm")  # given several, Inductor picks other dtypes for their results

# The operators that may be given a float that varies, in terms of tensors: kernels take such a float as one.
_WITH_FLOATS: dict[str, Any] = {
    "add": lambda x, other, alpha=1: x + other * alpha,
    "sub": lambda x, other, alpha=1: x - other * alpha,
    "rsub": lambda x, other, alpha=1: other - x * alpha,
    "mul": lambda x, other: x * other,
    "div": lambda x, other: x / other,
    "addcmul": lambda x, first, second, value=1: x + value * first * second,
    "addcdiv": lambda x, first, second, value=1: x + value * first / second,
    "lerp": torch.lerp,
}


def _nll_loss_backward(
    gradient: Any, scores: Any, target: Any, _: None, reduction: int, ignored: int, total: Any
) -> Any:
    is_chosen = (torch.arange(scores.size(1), device=scores.device) == target[:, None]) & (target[:, None] != ignored)
    return torch.where(is_chosen, -(gradient / total if reduction == 1 else gradient).reshape(-1, 1), 0)


# Inductor's own formulas for these give NaN where PyTorch's kernels give a number, or fill a whole tensor first.
_AS_IN_EAGER: dict[str, Any] = {
    "nll_loss_backward": _nll_loss_backward,
    "sigmoid_backward": lambda gradient, result: gradient * (1 - result) * result,
    "_softmax_backward_data": lambda gradient, result, dim, _: (gradient - (gradient * result).sum(dim, True)) * result,
}


@dataclasses.dataclass(frozen=True)
class _Generated:
    module: str  # Inductor's Python
    guards: list[str]
    misplaced: list[int]  # outputs that Inductor lays out otherwise than the trace, or shares with something else
    scratch: float


@dataclasses.dataclass(frozen=True)
class _Compiled:
    function: str  # the name of Inductor's wrapper
    generated: _Generated


class Generator:
    """Has Inductor write each region's kernels once, however many of a budget's plans have that region."""

    def __init__(self, values: Mapping[str, Any], isa: InstructionSet) -> None:
        self._values, self.isa = values, isa
        self._generated: dict[str, _Generated] = {}
        self.gpu_properties: set[str] = set()  # that Inductor and Triton have asked for

    @contextlib.contextmanager
    def watching(self, region: Function) -> Iterator[None]:
        with Overrides() as overrides:
            if region.graph.uses_gpu:
                gpu_properties.watch(overrides, self.gpu_properties)
            yield

    def generate(self, region: Function, call: Op) -> _Generated:
        if region.name not in self._generated:
            with self.watching(region):
                self._generated[region.name] = _generate(region, call, self._values, self.isa)
        return self._generated[region.name]

    def scratch(self, region: Function, call: Op) -> float | None:
        """What it takes beyond its results, as a share of the bytes of its tensors. None if it runs unfused."""
        try:
            return self.generate(region, call).scratch
        except Exception:
            return None


@dataclasses.dataclass(frozen=True)
class Fused:
    sources: list[str]  # the Python of the kernels, and of each region
    library: bytes  # empty if there is no C++ kernel
    gpu_binaries: bytes


def fuse(
    regions: dict[Function, Op],
    generator: Generator,
    stage: Callable[[str], None],
    meanwhile: Callable[[], object],
) -> Fused:
    """Each region comes with one of its calls. `meanwhile` is work to do while the C++ compiler runs, if it does.

    It runs unfused if Inductor rejects it, strays from the traced types, or writes invalid C++.
    """
    kernels, compiled, library = KernelCode(), dict[Function, _Compiled](), native.Library(b"", {})
    stage(f"generating kernels for {len(regions)} distinct regions")
    for region, call in regions.items():
        try:
            generated = generator.generate(region, call)
            with generator.watching(region):
                compiled[region] = _Compiled(kernels.add(generated.module), generated)
        except Exception as error:
            _warn_unfused(region, str(error).partition("\n")[0], traceback.format_exc())
    if kernels.cpp_kernels:
        stage(f"building {len(kernels.cpp_kernels)} C++ kernels")
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            building = pool.submit(native.build_library, list(kernels.cpp_kernels.values()), generator.isa)
            meanwhile()
            gc.collect()  # of the trace's many objects, which would otherwise hold up the first step
        library = building.result()
    complaints = kernels.drop(library.rejected)
    for region, each in list(compiled.items()):
        if complaint := complaints.get(each.function):
            _warn_unfused(region, "its C++ for them does not compile", complaint)
            del compiled[region]
    sources = [
        _region_source(each, compiled[each]) if each in compiled else f"{each.name} = {each.name}{UNFUSED}\n"
        for each in regions
    ]
    return Fused([kernels.source(), *sources], library.image, bytes(kernels.gpu_binaries))


def _warn_unfused(region: Function, reason: str, details: str) -> None:
    names = sorted({op.traits.family if op.traits else ATTENTION.name for op in region.graph.ops})
    log.warning("Inductor cannot fuse %s (%s), so these ops run one by one.", names, reason)
    log.debug("Inductor's error:\n%s", details)


def _region_source(region: Function, compiled: _Compiled) -> str:
    """Whatever Inductor assumes about sizes and addresses is tested on each call, so it never costs a program.

    For a written input that they may not change in place, the kernels give its last value, which is then copied in.
    """
    graph, unfused = region.graph, f"{region.name}{UNFUSED}"
    parameters, device = [*graph.inputs, *(each.name for each in graph.symbols)], literal(torch.device(_device(graph)))
    arguments = [
        *graph.inputs,
        *(f"scalar({each.name}, {device})" if each.kind is float else each.name for each in graph.symbols),
    ]
    lines = [f"def {region.name}({', '.join(parameters)}):"]
    if compiled.generated.guards:
        lines += [
            f"    if not ({' and '.join(compiled.generated.guards)}):",
            f"        return {unfused}({', '.join(parameters)})",
        ]
    lines += [f"    out = list({compiled.function}([{', '.join(arguments)}]))"]
    for position in compiled.generated.misplaced:
        strides = [getattr(each, "text", each) for each in _results(graph)[position].strides]
        lines += [f"    out[{position}] = restrided(out[{position}], [{', '.join(map(str, strides))}])"]
    if written := _copied_in(graph):
        lines += [
            f"    write([{', '.join(written)}], out[{len(graph.outputs)}:])",
            f"    del out[{len(graph.outputs)}:]",
        ]
    return "\n".join([*lines, "    return out\n"])


def _written(graph: Graph) -> dict[str, Value]:
    bases = {value.base for op in graph.ops for value in op.written}
    return {name: value for name, value in graph.inputs.items() if value in bases}


def _in_place(graph: Graph) -> dict[str, Value]:
    """Those whose old elements no op reads, or each only to compute the element in the same place."""
    written = _written(graph)
    made = {*written.values(), *(value for op in graph.ops for value in op.values)}
    tensors = [each for op in graph.ops for each in op.tensor_operands if each.base in made]
    is_elementwise = all(op.traits and (op.traits.is_pointwise or _keeps_places(op)) for op in graph.ops)

    def is_safe(value: Value) -> bool:
        users = [op for op in graph.ops if value in op.reads]
        if sum(each.base is value for each in tensors) == 1 and users[0].target is torch.ops.aten.copy_.default:
            return True
        reached = {value}
        for op in graph.ops:
            reached |= set() if reached.isdisjoint(op.reads) else {*op.written, *op.values}
        is_aligned = not any(each.view for each in tensors if each.base in reached)
        return is_elementwise and is_aligned and all(each.shape == value.shape for each in reached)

    return {name: value for name, value in written.items() if is_safe(value)}


def _keeps_places(op: Op) -> bool:
    return op.definition.name in ("_to_copy", "copy", "fill", "masked_fill", "zero", "zeros_like")


def _copied_in(graph: Graph) -> dict[str, Value]:
    in_place = _in_place(graph)
    return {name: value for name, value in _written(graph).items() if name not in in_place}


def _results(graph: Graph) -> list[Any]:
    return [*graph.outputs, *_copied_in(graph).values()]


def _device(graph: Graph) -> str:
    return next(each for each in (*graph.ops[0].operands, *graph.ops[0].values) if isinstance(each, Value)).device


def _generate(region: Function, call: Op, values: Mapping[str, Any], isa: InstructionSet) -> _Generated:
    graph, symbols = region.graph, symbolic.SymbolicEnv()
    given = zip(graph.symbols, call.args[len(graph.inputs) :])
    ints = {
        own.name: symbols.new(own.name, values.get(outer.text, _typical(outer)))
        for own, outer in given
        if own.kind is not float
    }
    names = {symbolic.expression(number): name for name, number in ints.items()}

    def sizes(formulas: Any) -> Any:
        return map_leaves(lambda x: _evaluate(x, ints) if isinstance(x, Formula) else x, formulas)

    # PyTorch treats sizes of 0 and 1 apart, without always leaving a guard.
    tensors = [*graph.inputs.values(), *(value for op in graph.ops for value in op.values)]
    for size in dict.fromkeys(size for value in tensors for size in value.shape if isinstance(size, Formula)):
        if not sizes(size) >= 2 and int(sizes(size)) != 1:
            raise ValueError(f"the size {size.text} is below 2")
    ops = list(map(_with_rounded_fill, graph.ops))
    with symbols.faking():
        inputs = [
            inductor.example(sizes(v.shape), sizes(v.strides), v.dtype, v.device, v.is_aligned)
            for v in graph.inputs.values()
        ]
        floats = [
            torch.empty((), dtype=torch.float64, device=_device(graph)) for each in graph.symbols if each.kind is float
        ]
    source, misplaced = inductor.generate(
        functools.partial(_replay, dataclasses.replace(graph, ops=ops)),
        [*inputs, *ints.values(), *floats],
        [sizes(value.strides) for value in _results(graph)],
        list(map(list(graph.inputs).index, _in_place(graph))),
        symbols,
        isa.name,
        threefry,
    )
    guards = [f"({symbolic.as_python(test, names)})" for test, _ in symbols.guards()]
    if addresses := [f"{name}.data_ptr()" for name, value in graph.inputs.items() if value.is_aligned]:
        guards.append(f"not ({' | '.join(addresses)}) & 15")
    hints = {name: symbolic.hint_of(number) for name, number in ints.items()}
    nbytes, results = Sizes(hints).nbytes, _results(graph)
    taken = most_bytes(source, {str(number): hints[name] for number, name in names.items()})
    outputs = results[: len(graph.outputs)]
    beyond = max(taken + nbytes(*(results[at] for at in misplaced)) - nbytes(*outputs), 0)
    return _Generated(source, guards, misplaced, beyond / max(nbytes(*graph.inputs.values(), *outputs), 1))


def _typical(formula: Formula) -> int:
    return max((each.typical or _TYPICAL_COUNT for each in formula.symbols), default=_TYPICAL_COUNT)


def _evaluate(formula: Formula, numbers: Mapping[str, Any]) -> Any:
    return eval(formula.text, _SYMBOLIC_BUILTINS, numbers)


def _with_rounded_fill(op: Op) -> Op:
    """Inductor would widen a fill value as it was given, where a tensor holds it rounded."""
    at = _FILL_VALUES.get(op.definition.name, len(op.args)) if op.traits else len(op.args)
    if at >= len(op.args) or type(op.args[at]) not in (int, float):
        return op
    if not (dtype := (op.written or op.values)[0].dtype).is_floating_point:
        return op
    rounded = torch.tensor(op.args[at], dtype=dtype, device="cpu").item()
    return dataclasses.replace(op, args=(*op.args[:at], rounded, *op.args[at + 1 :]))


def _replay(graph: Graph, *arguments: Any) -> list[torch.Tensor]:
    tensors = dict(zip(graph.inputs.values(), arguments))
    numbers = dict(zip((each.name for each in graph.symbols), arguments[len(tensors) :]))
    viewed = {each.base for op in graph.ops for each in op.tensor_operands if each.view}

    def operand(thing: Any) -> Any:
        if isinstance(thing, torch.device):  # the examples are on the current device, which the trace's need not be
            return torch.device(thing.type)
        if isinstance(thing, Function):
            return _as_function(thing.graph, _device(graph))
        if not isinstance(thing, Value):
            return _evaluate(thing, numbers) if isinstance(thing, Formula) else thing
        if thing.view and thing not in tensors:
            run(thing.view)
        return tensors[thing]

    def run(op: Op) -> None:
        args, kwargs = map_leaves(operand, (op.args, op.kwargs))
        if isinstance(op.target, Definition) and op.target.kernel:
            result = op.target.kernel(*args, **kwargs)
        elif formula := _own_formula(op):
            result = _run_widened(formula, op, args, kwargs)
        else:
            result = cast(Operator, op.target)(*args, **kwargs)
        for value, tensor in zip(op.results, result if op.returns_many else [result]):
            if isinstance(value, Value):
                shape, strides = map_leaves(operand, (value.shape, value.strides))
                if op.traits:  # attention's kernels differ from the dense one in what they keep for the backward pass
                    inductor.require_type(op.target, tensor.dtype, tensor.shape, value.dtype, shape)
                tensors[value] = _with_strides(tensor, strides) if value in viewed else tensor

    for value in _written(graph).values():
        tensors[value] = _with_strides(tensors[value].clone(), tensors[value].stride())
    for op in graph.ops:
        run(op)
    return list(map(operand, (*_results(graph), *_in_place(graph).values())))


def _own_formula(op: Op) -> Any:
    """None where Inductor's formula is the kernel's."""
    family, result = op.definition.name, (op.written or op.values)[0]
    dtypes = {each.dtype for each in op.tensor_operands}
    if family in _MIX_DTYPES and len(dtypes) > 1:
        return op.target
    has_floats = any(isinstance(each, Formula) and each.is_float for each in op.operands)
    # The CPU's kernels scale the first factor, so they overflow later than Inductor, which scales the product.
    scales_first = family in ("addcmul", "addcdiv") and result.device == "cpu" and result.dtype.is_floating_point
    return (_WITH_FLOATS if has_floats or scales_first else _AS_IN_EAGER).get(family)


def _as_function(graph: Graph, device: str) -> Any:
    namespace = {"torch": torch, "math": math, "aten": torch.ops.aten, "ops": torch.ops, "device": torch.device(device)}
    exec(as_python(place_waits(graph), graph.name), namespace)
    return namespace[graph.name]


def _with_strides(tensor: torch.Tensor, strides: tuple[Any, ...]) -> torch.Tensor:
    """A decomposition may lay its result out otherwise than the trace did, and a later `view` would then fail."""
    if list(map(symbolic.expression, tensor.stride())) == list(map(symbolic.expression, strides)):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _run_widened(formula: Any, op: Op, args: Any, kwargs: Any) -> Any:
    """Compute as PyTorch's kernels do: in float32 at least, whatever the dtype of the result."""
    dtype = (op.written or op.values)[0].dtype
    wide = torch.promote_types(dtype, torch.float32)

    def widened(operand: Any) -> Any:
        is_data = isinstance(operand, torch.Tensor) and (
            operand.is_floating_point() or op.definition.name in _WITH_FLOATS
        )
        return operand.to(wide) if is_data else operand

    operands, options = map_leaves(widened, (args, kwargs))
    result = formula(*operands, **options)
    if op.returns_many:
        return [each.to(like.dtype) if isinstance(like, Value) else None for each, like in zip(result, op.results)]
    return args[0].copy_(result) if op.written else result.to(dtype)
