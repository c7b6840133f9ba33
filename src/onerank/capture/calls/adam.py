"""On a GPU, Adam's default update makes about ten passes over its state. The fused kernel makes one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from onerank._torch.ops import Operator
from onerank._torch.subclasses import is_wrapped
from onerank._torch.tensors import add_to_each, local_of
from onerank.capture.recorder import Recorder
from onerank.graph.ir import Op, leaves, map_leaves

_SETTINGS = ("lr", "beta1", "beta2", "weight_decay", "eps", "amsgrad", "maximize")


def fuse_adam(recorder: Recorder, kernel: Operator, lists: Sequence[list[Any]], options: dict[str, Any]) -> bool:
    """Record a `foreach` update as `kernel`, if that gives the same. The counts stay on the host, as in eager."""
    if len(lists) != 6 or not _is_usual(options) or not recorder.is_recording:
        return False
    *rows, counts = lists
    if not counts or not all(each.is_cpu and each.dtype == torch.float32 and not each.ndim for each in counts):
        return False
    if not all(_is_uniform(recorder, row) for row in zip(*filter(None, rows))):
        return False
    parameters, gradients, *state = map_leaves(local_of, rows)
    add_to_each(counts, 1)
    uploaded = list(torch.stack(counts).to(parameters[0].device, non_blocking=True).unbind())
    args, kwargs = (parameters, gradients, *state, uploaded), {name: options[name] for name in _SETTINGS}
    written = leaves((parameters, gradients, state))  # a pass may have the kernel scale the gradients too
    recorder.record_write(Op(kernel, *recorder.operands((args, kwargs))), written)
    torch.autograd.graph.increment_version(rows[0])  # which the fused kernel leaves alone
    return True


def _is_usual(options: dict[str, Any]) -> bool:
    has_tensors = any(isinstance(each, torch.Tensor) for each in options.values())
    return not (has_tensors or options["capturable"] or options["differentiable"])


def _is_uniform(recorder: Recorder, row: Sequence[torch.Tensor]) -> bool:
    """Whether a parameter, its gradient and its state have their elements in the same places."""
    layouts = {(each.device_mesh, each.placements) if isinstance(each, DTensor) else (None, ()) for each in row}
    if len(layouts) > 1 or any(map(is_wrapped, row)) or any(each.is_partial() for each in layouts.pop()[1]):
        return False
    values = [recorder.value(local_of(each)) for each in row]
    wanted = values[0].shape, torch.float32, "cuda"
    return all((each.shape, each.dtype, each.device) == wanted and each.is_contiguous for each in values)
