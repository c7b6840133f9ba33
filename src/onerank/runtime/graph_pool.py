"""The memory that all CUDA graphs on a GPU share, and the stream that they are captured on."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import ClassVar

import torch

from onerank import process
from onerank._torch.cuda_graphs import stop_allocating_from


class GraphPool:
    """Nothing in it outlives the call that wrote it, so it is as large as the largest call needs."""

    _by_device: ClassVar[weakref.WeakValueDictionary[torch.device, "GraphPool"]] = weakref.WeakValueDictionary()

    def __init__(self, device: torch.device) -> None:
        self._device, self._handle = device, torch.cuda.graph_pool_handle()
        self._side, self._last_stream = torch.cuda.Stream(device), torch.cuda.current_stream(device)
        self._keeper = self._trivial_graph()  # PyTorch retires a pool with its last graph

    @classmethod
    def of(cls, device: torch.device) -> "GraphPool":
        """It lives as long as somebody holds it."""
        pool = cls._by_device[device] = cls._by_device.get(device) or cls(device)
        return pool

    def take_turn(self) -> None:
        """The last call may still be running on another stream."""
        if (stream := torch.cuda.current_stream(self._device)) != self._last_stream:
            stream.wait_stream(self._last_stream)
            self._last_stream = stream

    @contextlib.contextmanager
    def capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        """Other threads go on as they like. The collector does not, since freeing a graph would spoil the capture."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device), torch.cuda.stream(self._side), process.without_collections():
            with torch.inference_mode(False):  # the generator makes tensors here, and writes to them in later captures
                graph.capture_begin(self._handle, capture_error_mode="thread_local")
            try:
                yield graph
            except BaseException:
                with contextlib.suppress(RuntimeError):  # it would only hide the cause
                    graph.capture_end()
                raise
            graph.capture_end()

    def recover(self) -> None:
        """After a capture that failed, the allocator and the generator take it to be still under way."""
        stop_allocating_from(self._device, self._handle)
        with contextlib.suppress(RuntimeError):
            self._trivial_graph()

    def _trivial_graph(self) -> torch.cuda.CUDAGraph:
        with self.capturing() as graph:
            torch.zeros(1, device=self._device)  # PyTorch warns of an empty graph
        return graph
