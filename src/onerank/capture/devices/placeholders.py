"""Tensors with a shape and no memory, as libraries for activation checkpointing make of the results that they skip."""

from collections.abc import Sequence
from typing import Any

import torch

from onerank._torch import devices
from onerank._torch.ops import Operator, Traits
from onerank._torch.overrides import Overrides
from onerank._torch.tensors import storage_id
from onerank.capture.recorder import Recorder
from onerank.graph.ir import leaves


class Placeholders:
    """As in eager, one may be viewed, and any other use of it raises."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.messages: dict[int, str] = {}  # by storage

    def install(self, overrides: Overrides) -> None:
        devices.override_placeholders(overrides, self._hollow_out, self.messages)
        self._recorder.rules.insert(0, self._rule)
        self._recorder.must_see_ops.append(lambda _: bool(self.messages))

    def _hollow_out(self, tensor: torch.Tensor, shape: Sequence[Any], strides: Sequence[Any]) -> torch.Tensor:
        tensor.data = tensor.new_empty_strided(shape, strides)
        self.messages[storage_id(tensor)] = "this tensor has no memory"
        return tensor

    def _rule(self, op: Operator, traits: Traits, args: Any, kwargs: Any) -> Any:
        if self.messages and not traits.is_view and not traits.family.startswith(("new_", "empty_", "zeros_", "ones_")):
            for each in leaves((args, kwargs)):
                if isinstance(each, torch.Tensor) and storage_id(each) in self.messages:
                    raise RuntimeError(self.messages[storage_id(each)])
        return NotImplemented
