"""Packed sequences. PyTorch reads their batch sizes straight from memory, which a fake tensor lacks."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from onerank._torch.overrides import Overrides


def override_packed_sequences(overrides: Overrides, refuse: Callable[[], NoReturn]) -> None:
    def replace(name: str) -> None:
        def call(*args: Any, **kwargs: Any) -> Any:
            is_packed = "pack" in name or getattr(args[1], "dtype", None) == torch.int64
            return refuse() if is_packed else stock(*args, **kwargs)

        stock = getattr(torch._VF, name)
        overrides.attribute(torch._VF, name, overrides.switch(call, stock))

    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu", "_pack_padded_sequence", "_pad_packed_sequence"):
        replace(name)
