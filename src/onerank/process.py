"""What the threads of this process share, what a forked child must not use, and how the process ends."""

import atexit
import contextlib
import functools
import gc
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

_turn = threading.Condition()
_inherited: list[Any] = []


@contextlib.contextmanager
def one_at_a_time() -> Iterator[None]:
    """Held while a call is walked, traced or lowered, since a trace changes what those see."""
    with _turn:
        yield


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """For work that makes many objects which all stay alive. The collector would go over all of PyTorch for nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def pause(seconds: float) -> None:
    """Sleep, and let other threads have their turn meanwhile."""
    with _turn:
        _turn.wait(seconds)


def is_inherited(group: Any) -> bool:
    """Whether a parent made this process group, so that its sockets are the parent's too."""
    return any(group is each for each in _inherited)


def _after_fork() -> None:
    global _turn
    _turn = threading.Condition()
    if distributed := sys.modules.get("torch.distributed"):
        _inherited.append(getattr(getattr(distributed, "group", None), "WORLD", None))


os.register_at_fork(after_in_child=_after_fork)


@functools.cache
def pause_at_exit() -> None:
    """Gloo's thread needs the GIL to drop the last collective's tensors, and aborts the process if Python has begun to
    shut down. A compiled step returns so soon after that collective that the thread may not have run yet.
    """
    atexit.register(time.sleep, 0.05)
