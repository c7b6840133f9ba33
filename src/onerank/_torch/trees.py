"""PyTorch's utilities for nested containers, which go by exact types."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch.utils import _pytree


def stop_flattening(kind: type, stop: Callable[[Any], NoReturn]) -> None:
    """For a class of our own, whose instances they would otherwise take for leaves."""
    _pytree.register_pytree_node(kind, stop, lambda *_: None, flatten_with_keys_fn=stop)
