"""`copy.copy` and `copy.deepcopy` of a traced tensor. The stock ones would copy the tracer's own state too."""

import copy
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from onerank._torch import symbols as symbolic
from onerank._torch import tensors as torch_tensors
from onerank._torch.overrides import Overrides, caller
from onerank.capture.python.fakes import Fakes


class Copies:
    def __init__(self, fakes: Fakes) -> None:
        self._recorder, self._signature = fakes.recorder, fakes.signature

    def install(self, overrides: Overrides) -> None:
        for kind in (symbolic.FakeTensor, DTensor):
            overrides.method(kind, "__deepcopy__", self._deep)
            overrides.method(kind, "__reduce_ex__", self._reduce)
        overrides.method(symbolic.FakeTensor, "as_subclass", self._as_subclass)

    def _as_subclass(self, tensor: torch.Tensor, kind: type) -> torch.Tensor:
        if kind is not torch.Tensor:
            raise self._recorder.refuse(f"the step makes a `{kind.__name__}` of a tensor. Do that outside the step.")
        return torch.ops.aten.alias.default(tensor)

    def _reduce(self, tensor: torch.Tensor, protocol: int) -> tuple[Any, ...]:
        if caller().f_code is not copy.copy.__code__:
            raise self._recorder.refuse("a traced tensor has no values to pickle. Save it outside the step.")
        return lambda: self._shallow(tensor), ()

    def _shallow(self, tensor: torch.Tensor) -> torch.Tensor:
        """A new leaf on the same memory."""
        twin = _with_kind_of(tensor, tensor.detach())
        vars(twin).update({name: getattr(tensor, name) for name in torch_tensors.user_attributes(tensor)})
        return twin

    def _deep(self, tensor: torch.Tensor, memo: dict[Any, Any]) -> torch.Tensor:
        if id(tensor) in memo:
            return memo[id(tensor)]
        if not tensor.is_leaf:
            raise self._recorder.refuse("only a leaf tensor can be deep-copied. Use `detach().clone()`.")
        is_plain = not isinstance(tensor, DTensor)
        is_parameter = is_plain and isinstance(tensor, torch.nn.Parameter)
        with torch.no_grad():
            data = self._on_new_storage(tensor, memo) if is_plain and not is_parameter else tensor.detach().clone()
        memo[id(tensor)] = twin = _with_kind_of(tensor, data)
        if not is_parameter:  # whose copy has neither a gradient nor attributes
            twin.grad = copy.deepcopy(tensor.grad, memo)
            for name in torch_tensors.user_attributes(tensor):
                setattr(twin, name, copy.deepcopy(getattr(tensor, name), memo))
        return twin

    def _on_new_storage(self, tensor: torch.Tensor, memo: dict[Any, Any]) -> torch.Tensor:
        """Eager copies whole storages, so strides stay, and tensors that shared memory go on sharing it."""
        storages, base = memo.setdefault(Copies, set()), self._recorder.value(tensor).base
        inputs = self._recorder.inputs
        storage = next((first for path, first in self._signature.shared.items() if inputs.get(path) is base), base)
        is_expanded = any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride()))
        if storage in storages or is_expanded:
            raise self._recorder.refuse("the step deep-copies tensors that share memory. Use `clone()`.")
        storages.add(storage)
        if tensor.is_contiguous():
            return tensor.detach().clone()
        return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _with_kind_of(original: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    if isinstance(original, torch.nn.Parameter):
        torch_tensors.mark_parameter(data)
    return data.requires_grad_(original.requires_grad)
