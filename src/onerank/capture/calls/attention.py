"""`flex_attention` as one op, with its two functions as subgraphs. What they capture are operands like any other."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from onerank._torch import attention
from onerank._torch.overrides import Overrides
from onerank.capture.calls.subgraphs import NotPure, Saved, Scope, contiguous, record
from onerank.capture.recorder import Recorder
from onerank.graph.ir import Function
from onerank.ops.flex import ATTENTION, ATTENTION_BACKWARD
from onerank.spmd.shards import Shards

Tensor = torch.Tensor

_ARITHMETIC = "add sub rsub mul div truediv floordiv floor_divide mod remainder pow eq ne lt le gt ge clamp where"


class _NumbersAsTensors(TorchFunctionMode):
    """A kernel reads a number that varies, such as this rank's offset, from memory, and so serves every value."""

    def __init__(self, as_tensor: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self._as_tensor = as_tensor

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "").strip("_")
        if not {name, name.removeprefix("r")}.isdisjoint(_ARITHMETIC.split()):
            args = [self._as_tensor(each) if isinstance(each, torch.SymInt | torch.SymFloat) else each for each in args]
        return function(*args, **kwargs or {})


@dataclasses.dataclass
class _Attention:
    recorder: Recorder
    score_mod: list[Function]  # and its gradients, if any are wanted
    mask_mod: Function
    operands: tuple[Any, ...]  # those of the op that follow its tensors

    def like(self, tensor: Tensor, shape: Any) -> Tensor:
        return self.recorder.fake(shape, Shards.dense_strides(shape, like=tensor), tensor.dtype, tensor.device)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Attention, query: Tensor, key: Tensor, value: Tensor, *trainable: Tensor) -> Any:
        per_row = query.shape[:-1], torch.promote_types(query.dtype, torch.float32), query.device
        results = [call.like(query, (*query.shape[:-1], value.size(-1)))]
        results += [contiguous(call.recorder, *per_row) for _ in range(2)]
        record(
            call.recorder, ATTENTION, (call.score_mod[0], call.mask_mod, [query, key, value], *call.operands), results
        )
        ctx.mark_non_differentiable(results[2])
        ctx.call, ctx.saved = (
            dataclasses.replace(call, operands=()),
            Saved(ctx, ([query, key, value, *results[:2]], call.operands)),
        )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        call, (tensors, operands) = ctx.call, ctx.saved.operands(ctx)
        trainable = operands[1][: len(ctx.needs_input_grad) - 4]
        results = [call.like(each, each.shape) for each in (*tensors[:3], *trainable)]
        args = *call.score_mod, call.mask_mod, [*tensors, *gradients[:2]], *operands, len(trainable)
        return None, *record(call.recorder, ATTENTION_BACKWARD, args, results)


class Attention:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def install(self, overrides: Overrides) -> None:
        attention.override_attention(overrides, self._attend)

    def _attend(
        self, query: Any, key: Any, value: Any, score_mod: Any, blocks: Any, mask_mod: Any, scale: Any, options: Any
    ) -> Any:
        recorder, tensors, device = self._recorder, [query, key, value], query.device
        if any(isinstance(each, DTensor) for each in tensors):
            raise recorder.refuse("`flex_attention` was given a DTensor. Pass `to_local()`.")
        if options.get("BACKEND") == "FLASH":
            raise recorder.refuse("the FLASH kernels of `flex_attention` cannot be stored. Leave `BACKEND` out.")
        if torch.is_autocast_enabled(device.type) and query.dtype != torch.float64:
            tensors = [each.to(torch.get_autocast_dtype(device.type)) for each in tensors]
        score, indices = torch.promote_types(query.dtype, torch.float32), [torch.int32] * 4
        with torch.autocast(device.type, enabled=False):
            scores, for_scores, trainable = self._trace("score_mod", score_mod, [score, *indices], tensors)
            with torch.no_grad():
                (mask,), for_mask, _ = self._trace("mask_mod", mask_mod, indices, tensors)
        operands = list(blocks), for_scores, for_mask, float(scale), dict(options)
        return _Attend.apply(_Attention(recorder, scores, mask, operands), *tensors, *trainable)

    def _trace(
        self, name: str, function: Any, dtypes: list[torch.dtype], tensors: list[Tensor]
    ) -> tuple[list[Function], list[Any], list[Tensor]]:
        """Its subgraphs, what they capture, and which of that needs a gradient."""
        scope, device = Scope(self._recorder, is_per_score=True), tensors[0].device
        outer, wide = self._recorder.ops, torch.promote_types(tensors[0].dtype, torch.float32)

        def as_tensor(number: Any) -> Tensor:
            with self._recorder.recording_apart({}) as recorded:
                tensor = torch.full(
                    (), number, dtype=wide if isinstance(number, torch.SymFloat) else None, device=device
                )
            outer.extend(recorded)
            return tensor

        def call(*arguments: Tensor) -> list[Tensor]:
            with _NumbersAsTensors(as_tensor):
                if not isinstance(result := function(*arguments), Tensor) or result.ndim:
                    raise NotPure("does not return one number, as a tensor")
            return [scope.stand_in(result)]

        try:
            with attention.indexing_by_scalars():
                traced = scope.trace(call, [scope.placeholder((), each, device) for each in dtypes])
            bodies = {name: traced.body}
            if torch.is_grad_enabled() and any(each.requires_grad for each in (*tensors, *scope.trainable)):
                bodies["score_gradients"] = scope.gradients(traced)
            return *scope.subgraphs(**bodies), scope.trainable
        except NotPure as problem:
            raise self._recorder.refuse(
                f"the `{name}` of `flex_attention` {problem}. Do that before the call."
            ) from None
