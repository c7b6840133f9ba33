"""Where each op comes from: the user's line, the module, the phase of the step, and the batch of collectives."""

import bisect
import contextlib
import operator
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from onerank._torch import autograd, modules
from onerank._torch.overrides import Overrides
from onerank.graph.ir import Batch, Block, Origin, Phase
from onerank.signature.code import is_library, user_line
from onerank.signature.holders import attributes_of

_ITEM = re.compile(r"[.\[]\d+]?$")  # of a list of modules
_SMALL_BYTES = 2**20  # below this, a collective's cost is all latency


class Origins:
    def __init__(self, path_of: Callable[[Any], str | None]) -> None:
        self._path_of = path_of
        self._places = [(-1, Origin())]  # the module and the block, from each node of autograd on
        self._optimizers_running = 0
        self._of_nodes: dict[int, Origin] = {}
        self.callers_pass = autograd.current_pass()  # a step may be called from a backward pass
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
    def batched(self, most_bytes: float, prepares_a_gather: bool = False) -> Iterator[None]:
        self._batches.append(Batch(most_bytes, prepares_a_gather))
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
        if autograd.current_pass() != self.callers_pass:
            forward = self.of_node(node)
            line = forward.line if node in self._of_nodes else user_line()
            return Origin(line, forward.module, Phase.BACKWARD, tuple(self.ranges), forward.block)
        self._of_nodes.setdefault(node, origin := self.here())
        return origin

    def here(self) -> Origin:
        """Outside a backward pass."""
        phase, place = Phase.OPTIMIZER if self._optimizers_running else Phase.FORWARD, self._places[-1][1]
        return Origin(user_line(), place.module, phase, tuple(self.ranges), place.block)

    def of_node(self, node: int) -> Origin:
        return self._of_nodes.get(node) or self._place_of(node)  # a view's node has no op of its own

    def name_newest_node(self, origin: Origin) -> None:
        self._of_nodes[autograd.next_node_number() - 1] = origin

    def _place_of(self, node: int) -> Origin:
        at = bisect.bisect(self._places, node, key=operator.itemgetter(0))
        return self._places[at - 1][1] if node < autograd.next_node_number() else Origin()

    @contextlib.contextmanager
    def _within(self, module: torch.nn.Module) -> Iterator[None]:
        path, outer = self._path_of(module), self._places[-1][1]
        if path and path.startswith("class ") and outer.module:  # all instances share it, so its caller says more
            path = None
        block = Block(path) if path and is_block(module, path) else outer.block
        self._places.append((autograd.next_node_number(), Origin(module=path or outer.module, block=block)))
        try:
            yield
        finally:
            self._places.append((autograd.next_node_number(), outer))


def is_block(module: torch.nn.Module, path: str) -> bool:
    """Whether it is numbered, and more than a single layer."""
    has_children = bool(attributes_of(module).get(modules.CHILDREN))
    if _ITEM.search(path):
        return has_children or not is_library(type(module).__module__)
    return has_children and path[-1].isdigit()
