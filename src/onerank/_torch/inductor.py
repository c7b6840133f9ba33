"""Drives Inductor's code generation for one collective-free function, with none of its probes or caches."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor import config, cpu_vec_isa, lowering, scheduler
from torch._inductor.codecache import CacheBase
from torch._inductor.codegen import cpp_flex_attention_template as flex_template
from torch._inductor.codegen.cpp import CppKernel
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes import post_grad
from torch._inductor.graph import GraphLowering
from torch._inductor.ir import Pointwise, TensorBox
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V, ops
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from onerank._torch import releases
from onerank._torch.overrides import Overrides, stock
from onerank._torch.symbols import SymbolicEnv, expression

_SETTINGS = {
    "comprehensive_padding": False,  # results must keep the strides that were traced
    "emulate_precision_casts": True,  # round to bfloat16 wherever eager does
    "graph_partition": False,
    "pattern_matcher": False,  # costs seconds to set up, and its patterns need the products that regions leave out
    "autotune_local_cache": False,
    "benchmark_harness": False,
    "compile_threads": 1,  # no pool of workers: nothing is compiled here
    "cpp_wrapper": False,
    "cpp.dynamic_threads": True,
    "cpp.threads": 8,  # only steers which loops are shared out
    "cpp.vec_isa_ok": True,
    "triton.autotune_at_compile_time": False,
    "triton.autotune_pointwise": False,
    "triton.cudagraphs": False,
}
# Inductor sends a long formula's result to memory, and rounding as eager does makes each three times as long.
_GPU_SETTINGS = {"realize_opcount_threshold": 100}
_GPU_GIGABYTES_PER_SECOND = 3000.0  # only weighs a launch against the bytes that a fusion would add
_ROWS_AT_ONCE = 8
_COMPARISONS = {getattr(torch.ops.aten, name).Tensor for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_VECTOR_UNITS = {"avx512": cpu_vec_isa.VecAVX512, "avx2": cpu_vec_isa.VecAVX2, "neon": cpu_vec_isa.VecNEON}


@functools.cache
def _vector_unit(name: str) -> Any:
    if name not in _VECTOR_UNITS:
        return cpu_vec_isa.invalid_vec_isa
    return type(name, (_VECTOR_UNITS[name],), {"__bool__": lambda _: True})()  # asking would run a trial compile


def example(shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype, device: str, aligned: bool) -> Any:
    """A fake input. Unless it is `aligned` it starts one element in, so that no kernel counts on its address."""
    if device == "cpu" or aligned:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    extent = 2 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    return torch.empty(extent, dtype=dtype, device=device).as_strided(shape, strides, 1)


def generate(
    function: Callable[..., list[torch.Tensor]],
    examples: list[Any],
    output_strides: list[Any],
    in_place: list[int],
    symbols: SymbolicEnv,
    instruction_set: str,
    cipher: Callable[..., Any],
) -> tuple[str, list[int]]:
    """Inductor's Python module for `function`, and the outputs that are not fresh tensors with the wanted strides.

    The function's last results are no outputs. They are written to the inputs whose positions are `in_place`.
    """
    with Overrides() as overrides, config.patch(_SETTINGS), torch.inference_mode(False), torch.no_grad():
        overrides.enter_context(torch._C._DisableAutocast())
        if any(isinstance(each, torch.Tensor) and each.is_cuda for each in examples):
            overrides.enter_context(config.patch(_GPU_SETTINGS))
            _ask_only_what_kernels_need(overrides)
        overrides.function(cpu_vec_isa, "pick_vec_isa", lambda: _vector_unit(instruction_set))
        if hasattr(PythonWrapperCodegen, "defines_triton_kernels_as_code"):  # we want each kernel as a string
            overrides.method(PythonWrapperCodegen, "defines_triton_kernels_as_code", lambda _: False)
        if releases.IS_BEFORE_2_13:  # it would skip a rounding to bfloat16 that is followed by a widening
            overrides.method(CppKernel, "cache_dtype_convert", lambda *_: None)
        # Attention's products take one row at a time, so that each addition waits for the one before it.
        blocking: Any = overrides.method(
            flex_template, "GemmBlocking", lambda _, *others: blocking(_ROWS_AT_ONCE, *others)
        )
        lowering.lowerings[torch.ops.onerank.random_words.default] = functools.partial(_random_words, cipher)
        overrides.callback(lowering.lowerings.pop, torch.ops.onerank.random_words.default)
        module = _functional_graph(function, examples, symbols)
        output = module.graph.output_node()
        output.meta["user_visible_output_idxs"] = list(range(len(output_strides)))
        output.meta["original_output_strides"] = output_strides
        with V.set_fake_mode(symbols.fake_mode), V.set_debug_handler(DebugContext()), enable_python_dispatcher():
            post_grad.view_to_reshape(module)
            post_grad.remove_noop_ops(module.graph)
            post_grad.post_grad_passes(module, is_inference=True)
            _write_last_results(module, in_place)  # only now, so that those passes see no write
            graph = _CheckedLowering(module, examples, symbols.shape_env, layout_opt=False, is_inference=True)
            with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
                graph.run(*examples)
                misplaced = _misplaced(graph, output_strides)
                return graph.codegen()[0].value, misplaced


def _ask_only_what_kernels_need(overrides: Overrides) -> None:
    """Each property of the GPU that is asked for becomes a guard. Its name would set an H200 apart from an H100."""
    DeviceProperties.create.cache_clear()  # or only a process's first program would be seen to ask
    overrides.method(scheduler, "get_gpu_dram_gbps", lambda: _GPU_GIGABYTES_PER_SECOND)
    overrides.method(
        CacheBase, "get_system", stock()(CacheBase.get_system)
    )  # names a file of timings, and we take none


def require_type(op: Any, dtype: torch.dtype, shape: Sequence[Any], traced: torch.dtype, sizes: Sequence[Any]) -> None:
    """Symbolic sizes have too many equal forms to compare, so they count as equal."""
    pairs = zip(map(expression, shape), map(expression, sizes))
    if dtype != traced or len(shape) != len(sizes) or any(a != b and a.is_number and b.is_number for a, b in pairs):
        raise TypeError(f"its {op} gives {dtype} {list(shape)}, where eager gives {traced} {list(sizes)}")


class _CheckedLowering(GraphLowering):
    """Holds every intermediate result to its traced type, whether or not it gets a buffer.

    What is compared is computed once. Inductor might repeat it in a vector loop and a scalar one, which round apart.
    """

    @functools.cached_property
    def _compared(self) -> set[torch.fx.Node]:
        found: set[torch.fx.Node] = set()
        for node in reversed(cast(torch.fx.Graph, self.module.graph).nodes):
            if node in found or (node.target in _COMPARISONS and node.args[0].meta["val"].is_floating_point()):
                found.update(node.all_input_nodes)
        return found

    def run_node(self, node: torch.fx.Node) -> Any:
        result = super().run_node(node)
        is_operator = isinstance(node.target, OpOverload)  # attention has templates of its own
        for lowered, traced in zip(tree_leaves(result), tree_leaves(node.meta.get("val") if is_operator else [])):
            if isinstance(lowered, TensorBox) and isinstance(traced, torch.Tensor):
                require_type(node.target, lowered.get_dtype(), lowered.get_size(), traced.dtype, traced.shape)
        if node in self._compared and len(node.users) > 1 and isinstance(result, TensorBox):
            result.realize()
        return result


def _functional_graph(function: Any, examples: list[Any], symbols: SymbolicEnv) -> torch.fx.GraphModule:
    def without_writes(*inputs: Any) -> Any:
        return tuple(dispatch_functionalize(function, FunctionalTensorMode())(*inputs))

    with symbols.faking(), enable_python_dispatcher():
        module = make_fx(without_writes, select_decomp_table())(*examples)
    module.graph.set_codegen(torch.fx.graph.CodeGen())
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def _write_last_results(module: torch.fx.GraphModule, positions: list[int]) -> None:
    inputs, output = module.graph.find_nodes(op="placeholder"), module.graph.output_node()
    results = tree_leaves(output.args)
    count = len(results) - len(positions)
    with module.graph.inserting_before(output):
        for at, result in zip(positions, results[count:]):
            write = module.graph.call_function(torch.ops.aten.copy_.default, (inputs[at], result))
            write.meta["val"] = inputs[at].meta["val"]
    output.args = (tuple(results[:count]),)
    module.recompile()


def _misplaced(graph: GraphLowering, wanted: list[Any]) -> list[int]:
    taken = {*graph.graph_inputs, *graph.mutated_buffers}
    equal = graph.sizevars.statically_known_equals
    found = []
    for position, (output, strides) in enumerate(zip(graph.graph_outputs, wanted)):
        layout: Any = output.get_layout()
        steps = zip(layout.size, layout.stride, map(expression, strides))
        as_traced = layout.offset == 0 and all(size == 1 or equal(ours, theirs) for size, ours, theirs in steps)
        if output.get_name() in taken or not as_traced:
            found.append(position)
        taken.add(output.get_name())
    return found


def _binary(name: str) -> Callable[..., "_Word"]:
    return lambda left, right: _Word(getattr(ops, name)(left.value, right.value))


class _Word:
    """An int32 within a kernel, with Python's operators."""

    def __init__(self, value: Any) -> None:
        self.value = value

    __add__ = _binary("add")
    __and__ = _binary("bitwise_and")
    __or__ = _binary("bitwise_or")
    __xor__ = _binary("bitwise_xor")
    __lshift__ = _binary("bitwise_left_shift")
    __rshift__ = _binary("bitwise_right_shift")


def _random_words(cipher: Callable[..., Any], index: Any, *key: Any) -> list[Any]:
    """As single pointwise nodes, which fuse into whatever uses them."""
    load_index, load_key = index.make_loader(), [word.make_loader() for word in key]

    def word(which: int, position: Any) -> Any:
        counter = load_index(position)
        high = ops.bitwise_right_shift(counter, ops.constant(32, torch.int64))
        halves = [ops.to_dtype(half, torch.int32, src_dtype=torch.int64) for half in (counter, high)]
        words = [_Word(load([])) for load in load_key], list(map(_Word, halves))
        return cipher(*words, lambda value: _Word(ops.constant(value, torch.int32)))[which].value

    layout = {"device": index.get_device(), "dtype": torch.int32, "ranges": list(index.get_size())}
    return [Pointwise.create(inner_fn=functools.partial(word, which), **layout) for which in range(2)]
