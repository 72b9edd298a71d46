"""How long the device that trains waits for its batches."""

import contextlib
import time
from collections.abc import Iterator

import torch


class WaitClock:
    """A GPU is timed by its own clock: what the host does while earlier steps still run is no wait."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._seconds = device, 0.0
        self._events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        if self._device.type == "cuda":
            begin = self._mark()
            yield
            self._events.append((begin, self._mark()))
        else:
            started = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - started

    def _mark(self) -> torch.cuda.Event:
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))

    def take_seconds(self) -> float:
        """The waits since the last call. The device must have finished the steps that were timed."""
        seconds = self._seconds + sum(begin.elapsed_time(end) for begin, end in self._events) / 1e3
        self._seconds, self._events = 0.0, []
        return seconds
