"""Records work as CUDA graphs, for `train`'s step and for a user's own."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

Result = TypeVar("Result")
# cuDNN, cuBLAS and our own kernels choose algorithms and allocate workspaces the first times they run.
WARM_UP_STEPS = 3


class Recorder:
    """A side stream. Work has to warm up on the stream that records it, and that cannot be the default."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._side = device, torch.cuda.Stream(device)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Runs the block on the side stream, in order with the work before and after it."""
        with torch.cuda.device(self.device):
            self._side.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(self._side):
                    yield
            finally:
                torch.cuda.current_stream().wait_stream(self._side)

    def record(self, *stages: Callable[[], Result]) -> list[tuple[Callable[[], None], Result]]:
        """Each stage's replay, and the result that it fills. They share memory, so replay them in order."""
        recorded = []
        with self.aside():
            pool = torch.cuda.graph_pool_handle()
            for stage in stages:
                graph = torch.cuda.CUDAGraph()
                # By default, a DataLoader's thread that pins memory meanwhile would spoil the recording.
                with torch.cuda.graph(graph, pool, self._side, capture_error_mode="thread_local"):
                    result = stage()
                recorded.append((graph.replay, result))
        return recorded
