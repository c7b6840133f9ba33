"""What each op does. Our own have their kernels here, and a loaded program needs nothing else."""

import functools
from typing import Any

import torch

from onerank.ops import basic, chunks, conditionals, cross_entropy, cuda, flex, grouped_mm, keys, rates, seeds  # noqa: F401
from onerank.ops.definition import FUNCTIONS


def kernels(device: torch.device | None) -> dict[str, Any]:
    """By the names under which programs call them."""
    return {
        name: functools.partial(each.kernel, device) if each.takes_device and each.kernel else each.kernel
        for name, each in FUNCTIONS.items()
    }
