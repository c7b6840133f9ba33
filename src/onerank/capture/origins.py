"""Where each op comes from: the user's line, the module, and the phase of the step."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from onerank._torch import modules, ops
from onerank._torch.overrides import Overrides
from onerank.graph.ir import Origin, Phase
from onerank.signature.code import user_line


class Origins:
    def __init__(self, path_of: Callable[[Any], str | None]) -> None:
        self._path_of = path_of
        self._modules = [""]
        self._optimizers_running = 0
        self._of_nodes: dict[int, Origin] = {}
        self.stepped: list[torch.optim.Optimizer] = []

    def install(self, overrides: Overrides) -> None:
        modules.around_module_calls(overrides, self._within)

    @contextlib.contextmanager
    def watching_optimizers(self) -> Iterator[None]:
        def started(*_: Any) -> None:
            self._optimizers_running += 1

        def ended(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            self._optimizers_running -= 1
            self.stepped.append(optimizer)

        with register_optimizer_step_pre_hook(started), register_optimizer_step_post_hook(ended):
            yield

    def now(self) -> Origin:
        node = ops.autograd_node_number()
        if ops.in_backward():
            forward = self._of_nodes.get(node) or Origin(user_line())
            return Origin(forward.line, forward.module, Phase.BACKWARD)
        origin = Origin(user_line(), self._modules[-1], Phase.OPTIMIZER if self._optimizers_running else Phase.FORWARD)
        self._of_nodes.setdefault(node, origin)
        return origin

    @contextlib.contextmanager
    def _within(self, module: torch.nn.Module) -> Iterator[None]:
        self._modules.append(self._path_of(module) or self._modules[-1])
        try:
            yield
        finally:
            self._modules.pop()
