"""One function of a program as a CUDA graph, with the copies that go around each replay."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from onerank._torch.cuda_graphs import empty_with_layout, unowned
from onerank.program.program import CudaGraph
from onerank.runtime.graph_pool import GraphPool
from onerank.runtime.packing import copy_all

Tensor = torch.Tensor


class CapturedCall:
    """The graphs of one call of an entry point. Each may reuse what the earlier ones have freed, so they go together.

    Once `error` is set, the rest of that call runs plainly.
    """

    def __init__(self, pool: GraphPool, function_named: Callable[[str], Any]) -> None:
        self.pool, self.error = pool, ""
        self._function_named, self._graphs = function_named, dict[str, _Replay]()

    def run(self, plan: CudaGraph, *arguments: Any) -> list[Any]:
        """Stands for the plan's function, and like it empties the list of tensors."""
        symbols, (tensors, *groups) = arguments[: len(plan.symbols)], arguments[len(plan.symbols) :]
        if replay := self._graphs.get(plan.function):
            return replay(tensors, replay.results)

        def function(given: list[Any]) -> list[Any]:
            return self._function_named(plan.function)(*symbols, given, *groups)

        if not self.error:
            # The capture must see the pool's tensors freed. No kernel runs meanwhile, so their values last.
            given = tensors.copy()
            for at in set(range(len(tensors))).difference(plan.copied_in):
                tensors[at] = _unowned(tensors[at])
            try:
                replay, results = self._capture(plan, function, given)
            except Exception as error:
                self.error = f"{type(error).__name__}: {error}".partition("\n")[0]
                self.pool.recover()
            else:
                self._graphs[plan.function] = replay
                return replay(tensors, results)
        return _with_copies(function(tensors), plan.copied_out)

    def _capture(
        self, plan: CudaGraph, function: Callable[[list[Any]], list[Any]], given: list[Any]
    ) -> tuple["_Replay", list[Any]]:
        with self.pool.capturing() as graph:
            copied = [at for at in plan.copied_in if _is_on_gpu(given[at])]
            for at in copied:
                given[at] = empty_with_layout(given[at])
            buffers = {at: unowned(given[at]) for at in copied}
            written = [given[at] for at in plan.copied_back]  # whose memory the graph must not use again
            results = function(given)
        del written
        return _Replay(plan, graph, buffers, results), results


class _Replay:
    def __init__(
        self, plan: CudaGraph, graph: torch.cuda.CUDAGraph, buffers: dict[int, Tensor], results: list[Any]
    ) -> None:
        self._plan, self._graph, self._buffers = plan, graph, buffers
        self.results = list(map(_unowned, results))

    def __call__(self, tensors: list[Any], results: list[Any]) -> list[Any]:
        _copy((buffer, tensors[at]) for at, buffer in self._buffers.items())
        self._graph.replay()
        _copy((tensors[at], self._buffers[at]) for at in self._plan.copied_back if at in self._buffers)
        tensors.clear()
        return _with_copies(results, self._plan.copied_out)


def _is_on_gpu(tensor: Tensor | None) -> bool:
    """A kernel may give None, or a tensor on the host, for a result that nothing will read."""
    return tensor is not None and tensor.is_cuda


def _unowned(tensor: Any) -> Any:
    return unowned(tensor) if _is_on_gpu(tensor) else tensor


def _with_copies(results: list[Any], positions: Iterable[int]) -> list[Any]:
    copies = {at: empty_with_layout(results[at]) for at in positions if _is_on_gpu(results[at])}
    _copy((copy, results[at]) for at, copy in copies.items())
    return [copies.get(at, each) for at, each in enumerate(results)]


def _copy(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """To each target from its source, in one launch for each dtype."""
    targets, sources = [], []
    for target, source in pairs:
        if not target.is_contiguous() and target.stride() == source.stride():  # its elements may overlap
            target, source = _span(target), _span(source)
        if target.is_neg() or target.is_conj():  # which a copy of lists rejects
            target.copy_(source)
        elif target.numel():
            targets.append(target)
            sources.append(source)
    copy_all(targets, sources)


def _span(tensor: Tensor) -> Tensor:
    """All memory from its first element to its last."""
    return tensor.as_strided([1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))], [1])
