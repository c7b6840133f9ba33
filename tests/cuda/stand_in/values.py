"""Makes the stand-in compute values. Keep the tensors small.

An op runs its real CUDA host code, for its checks and layouts, and then its CPU kernel on the same memory.
"""

import contextlib
import functools

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map

from onerank._torch import eager_kernels
from onerank.stand_in import eager
from stand_in import interpreter, nccl, runtime, sources, streams
from stand_in.formulas import FORMULAS

_offset_steps = {}  # how far each random call moves the generator, which a capture does not show
# Their CPU kernels want other dtypes or placeholders than the GPU's forward pass saves.
_DECOMPOSED = ("log_sigmoid_backward", "native_batch_norm_backward", "native_layer_norm_backward")


@contextlib.contextmanager
def computed():
    """Raises what a handler refused, which its caller saw only as a status, and if any kernel gave no values."""

    def around(op, real, args, kwargs):
        return real() if eager.is_host_code(op) else _run(op, real, args, kwargs)

    sources.keep()
    runtime.refusals.clear()
    unseen = runtime.variable("unseen").value
    with (
        runtime.listening(**streams.HANDLERS, **nccl.HANDLERS, launch=interpreter.launch),
        eager_kernels.intercepted(around),
    ):
        try:
            yield
        finally:
            streams.abandon()
            if runtime.refusals:
                raise runtime.refusals[0]
    assert runtime.variable("unseen").value == unseen, "a kernel ran for which no values were computed"


@eager_kernels.plainly()
def _run(op, real, args, kwargs):
    name, is_random = op.overloadpacket.__name__, torch.Tag.nondeterministic_seeded in op.tags
    streams.drain(runtime.current_stream())
    if eager.is_sized_by_values(op):
        torch.cuda.current_stream().synchronize()
        return eager.by_values(op, args, kwargs)
    if "cudnn_attention" in name:  # there is no cuDNN
        real = functools.partial(eager.by_shape_rule, op, args, kwargs)
    result, state = _draw(op, real, args, kwargs) if is_random else (_dry(real), None)
    by_value = bool(streams.capturing) and name != "copy_"  # as a launch takes a host's scalar
    operands = tree_map(lambda each: _on_host(each, by_value), (eager_kernels.for_cpu(op, args), kwargs, result))

    def work():
        with torch.random.fork_rng([]) if is_random else contextlib.nullcontext():
            if is_random:
                torch.default_generator.manual_seed(hash(state()) % 2**32)
            _compute(op, *operands)

    streams.submit(work)
    return result


def _dry(real):
    with eager.dry():
        return real()


def _draw(op, real, args, kwargs):
    """The result of a random op, and how to find the seed and offset that its kernel would get."""
    call = f"{op} {[each.shape for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]}"
    generator = kwargs.get("generator") or streams.generator()
    if streams.capturing:
        graph, within = streams.capturing[0], streams.capturing[0].drawn
        graph.drawn += _offset_steps.get(call, 4)
        return _dry(real), lambda: (generator.initial_seed(), graph.start + within)
    seed, offset, result = generator.initial_seed(), generator.get_offset(), _dry(real)
    _offset_steps[call] = generator.get_offset() - offset
    return result, lambda: (seed, offset)


def _on_host(thing, by_value):
    is_scalar = isinstance(thing, Tensor) and not thing.is_cuda and not thing.ndim
    return thing.clone() if by_value and is_scalar else eager_kernels.on_host(thing)


def _compute(op, args, kwargs, out):
    name = op.overloadpacket.__name__
    if formula := FORMULAS.get(op.__name__) or FORMULAS.get(name):
        formula(runtime.by_name(op, args, kwargs), out)
        return
    if name.endswith("softmax") and args[-1] is True:  # half_to_float
        args = args[0].float(), args[1], False
    kernel = decomposition_table[op] if name in _DECOMPOSED else op
    eager.fill(out, kernel(*args, **kwargs))
