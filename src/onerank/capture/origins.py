"""Where each op comes from: the user's line, the module, the phase of the step, and the batch of collectives."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from onerank._torch import autograd, modules
from onerank._torch.overrides import Overrides
from onerank.graph.ir import Batch, Origin, Phase
from onerank.signature.code import is_library, user_line

_SMALL_BYTES = 2**20  # below this, a collective's cost is all latency


class Origins:
    def __init__(self, path_of: Callable[[Any], str | None]) -> None:
        self._path_of = path_of
        self._modules = [""]
        self._optimizers_running = 0
        self._of_nodes: dict[int, Origin] = {}
        self._callers_pass = autograd.current_pass()  # a step may be called from a backward pass
        self._batches: list[Batch | None] = [None]
        self.ranges: list[str] = []
        self.stepped: list[torch.optim.Optimizer] = []

    def install(self, overrides: Overrides) -> None:
        modules.around_module_calls(overrides, self._within)
        modules.around_total_norm(overrides, lambda: self.batched(_SMALL_BYTES))

    @property
    def batch(self) -> Batch | None:
        return self._batches[-1]

    @contextlib.contextmanager
    def batched(self, most_bytes: float) -> Iterator[None]:
        self._batches.append(Batch(most_bytes))
        try:
            yield
        finally:
            self._batches.pop()

    @contextlib.contextmanager
    def watching_optimizers(self) -> Iterator[None]:
        thread = threading.get_ident()

        def started(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
            if threading.get_ident() == thread:
                is_stock = is_library(type(optimizer).__module__) and len(args) + len(kwargs) == 1
                self._batches.append(Batch(_SMALL_BYTES) if is_stock else None)
                self._optimizers_running += 1

        def ended(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            if threading.get_ident() == thread:
                self._batches.pop()
                self._optimizers_running -= 1
                self.stepped.append(optimizer)

        with register_optimizer_step_pre_hook(started), register_optimizer_step_post_hook(ended):
            yield

    def now(self) -> Origin:
        node = autograd.node_number()
        if autograd.current_pass() != self._callers_pass:
            forward = self._of_nodes.get(node) or Origin(user_line())
            return Origin(forward.line, forward.module, Phase.BACKWARD, tuple(self.ranges))
        phase = Phase.OPTIMIZER if self._optimizers_running else Phase.FORWARD
        origin = Origin(user_line(), self._modules[-1], phase, tuple(self.ranges))
        self._of_nodes.setdefault(node, origin)
        return origin

    @contextlib.contextmanager
    def _within(self, module: torch.nn.Module) -> Iterator[None]:
        self._modules.append(self._path_of(module) or self._modules[-1])
        try:
            yield
        finally:
            self._modules.pop()
