"""The CUDA graphs over one arena. They run one at a time, so they share one pool of scratch.

They all end together, for a graph that ends takes the workspace of cuBLAS on their stream with it.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from snugfit.devices.interface import GraphPool
from snugfit.garbage_collection import collector_paused


@functools.cache
def _capture_stream(place: torch.device) -> Any:
    """The process has one such stream, since cuBLAS keeps a workspace for each that it has seen."""
    return torch.cuda.Stream(place)


class CudaGraphPool(GraphPool):
    name = "CUDA graph"

    def __init__(self, place: torch.device) -> None:
        self._place, self._has_workspace = place, False
        self._graphs: dict[Hashable, Any] = {}

    def __bool__(self) -> bool:
        return bool(self._graphs)

    def replay(self, key: Hashable) -> bool:
        if (graph := self._graphs.get(key)) is not None:
            graph.replay()
        return graph is not None

    def capture(self, key: Hashable, work: Callable[[], object]) -> None:
        main, stream = torch.cuda.current_stream(self._place), _capture_stream(self._place)
        shared = next((graph.pool() for graph in self._graphs.values()), None)
        # Beginning writes the seed that graphs which are still running read.
        stream.wait_stream(main)
        # A finalizer that waited for the GPU would spoil the capture.
        with collector_paused(), torch.cuda.device(self._place), torch.cuda.stream(stream):
            self._graphs[key] = graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool=shared, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
                main.wait_stream(stream)

    def clear(self) -> None:
        """The workspace is taken now, so that it is part of what any plan finds in memory."""
        if self._graphs or not self._has_workspace:
            torch.cuda.synchronize(self._place)
            self._graphs.clear()
            self.generation, self._has_workspace = self.generation + 1, True
            with torch.cuda.stream(_capture_stream(self._place)):
                square = torch.ones(16, 16, dtype=torch.float16, device=self._place)
                torch.addmm(square[0], square, square @ square)
