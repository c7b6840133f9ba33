"""Makes the stand-in compute values. Keep the tensors small.

An op runs its real CUDA host code, for its checks and layouts, and then its CPU kernel on the same memory.
"""

import contextlib
import functools
import threading

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from stand_in import interpreter, nccl, operators, runtime, sources, streams
from stand_in.formulas import FORMULAS

_CPU = torch.device("cpu")
_offset_steps = {}  # how far each random call moves the generator, which a capture does not show
# Their CPU kernels want other dtypes or placeholders than the GPU's forward pass saves.
_DECOMPOSED = ("log_sigmoid_backward", "native_batch_norm_backward", "native_layer_norm_backward")


class _Local(threading.local):
    is_dry = False


_local = _Local()


@contextlib.contextmanager
def computed():
    """Raises what a handler refused, which its caller saw only as a status, and if any kernel gave no values."""

    def around(op, real, args, kwargs):
        is_within_another = _local.is_dry and op is not torch.ops.aten.nonzero.default  # which sizes what follows
        return real() if is_within_another else _run(op, real, args, kwargs)

    sources.keep()
    runtime.refusals.clear()
    unseen = runtime.variable("unseen").value
    with (
        runtime.listening(**streams.HANDLERS, **nccl.HANDLERS, launch=interpreter.launch),
        operators.intercepted(around),
    ):
        try:
            yield
        finally:
            streams.abandon()
            if runtime.refusals:
                raise runtime.refusals[0]
    assert runtime.variable("unseen").value == unseen, "a kernel ran for which no values were computed"


@runtime.plainly()
def _run(op, real, args, kwargs):
    name, is_random = op.overloadpacket.__name__, torch.Tag.nondeterministic_seeded in op.tags
    streams.drain(runtime.current_stream())
    if (torch.Tag.dynamic_output_shape in op.tags and name != "index") or name == "equal":
        torch.cuda.current_stream().synchronize()
        found = op(*tree_map(_on_host, args), **tree_map(_on_host, kwargs))
        return _dry(lambda: tree_map_only(Tensor, Tensor.cuda, found), False)
    if "cudnn_attention" in name:  # there is no cuDNN
        real = functools.partial(_by_shape_rule, op, args, kwargs)
    result, state = _draw(op, real, args, kwargs) if is_random else (_dry(real), None)
    if name.startswith(("bitwise", "__", "remainder", "fmod")):  # their overloads for tensors take no number
        args = operators.with_tensors(op, args)
    by_value = bool(streams.capturing) and name != "copy_"  # as a launch takes a host's scalar
    operands = tree_map(lambda each: _on_host(each, by_value), (args, kwargs, result))

    def work():
        with torch.random.fork_rng([]) if is_random else contextlib.nullcontext():
            if is_random:
                torch.default_generator.manual_seed(hash(state()) % 2**32)
            _compute(op, *operands)

    streams.submit(work)
    return result


def _dry(real, is_dry=True):
    before, _local.is_dry = _local.is_dry, is_dry
    runtime.LIBRARY.stand_in_dry(is_dry)
    try:
        return real()
    finally:
        _local.is_dry = before
        runtime.LIBRARY.stand_in_dry(before)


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


def _on_host(thing, by_value=False):
    """A twin on the same memory. It holds no reference, so a graph that outlives the memory reads what replaced it."""
    if not isinstance(thing, Tensor):
        return _CPU if isinstance(thing, torch.device) else None if isinstance(thing, torch.Generator) else thing
    if not thing.is_cuda:
        return thing.clone() if by_value and not thing.ndim else thing
    memory = thing.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), _CPU, memory.nbytes())
    twin = torch.empty(0, dtype=thing.dtype, device=_CPU)
    twin.set_(storage, thing.storage_offset(), thing.shape, thing.stride())
    return twin.conj() if thing.is_conj() else twin


def _by_shape_rule(op, args, kwargs):
    def like(device, tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    args, kwargs = tree_map_only(Tensor, functools.partial(like, "meta"), (args, kwargs))
    return tree_map_only(Tensor, functools.partial(like, "cuda"), op(*args, **kwargs))


def _compute(op, args, kwargs, out):
    name = op.overloadpacket.__name__
    if formula := FORMULAS.get(op.__name__) or FORMULAS.get(name):
        formula(operators.by_name(op, args, kwargs), out)
        return
    if name.endswith("softmax") and args[-1] is True:  # half_to_float
        args = args[0].float(), args[1], False
    kernel = decomposition_table[op] if name in _DECOMPOSED else op
    for at, (target, found) in enumerate(zip(tree_leaves(out), tree_leaves(kernel(*args, **kwargs)))):
        if not isinstance(target, Tensor) or found is None or target.data_ptr() == found.data_ptr():
            continue
        if not at or (target.numel() and found.numel()):  # either kernel may leave a later result empty
            target.copy_(found.reshape(target.shape))
