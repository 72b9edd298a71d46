"""Scoring many files on all cores: in groups, which threads decode while others run the model."""

import collections
import concurrent.futures
import hashlib
import json
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from ... import _native
from ..._core.progress import Progress
from ...data.audio import AudioError, AudioReader
from ...data.audio.recordings import Recordings
from ...data.store.workers import stamp
from ...models.run import Run
from ..device import convolution_search
from ..scores import S
from .ensemble import Ensemble, FrontEnd, front_ends
from .gpu_features import gpu_blocks
from .scoring import Outcome
from .sources import Blocks, file_blocks

T = TypeVar("T")

# A group's usual size. A killed job loses one group for each core, and each group ends with a part batch.
_GROUP_FILES, _GROUP_BYTES = 256, 1 << 25
_LARGEST_GROUP = 2  # times the usual size
# One thread launches a batch while the other waits for its own.
_GPU_LANES = 2
# Less than this gives the threads no batch each.
_SMALLEST_SHARED_BYTES = 1 << 22
_PROGRESS_SECONDS = 0.1


class Group(NamedTuple):
    filenames: list[str]
    size: int  # bytes
    key: str  # changes when one of the files does


def plan_groups(recordings: Recordings) -> list[Group]:
    """Consecutive files. Their own names and sizes say where a group ends, and not their places in the list.

    So a changed, added or removed file leaves the other groups, and thus their batches, as they were.
    """
    groups, stamps, size = [], [], 0
    for count, filename in enumerate(recordings.filenames, 1):
        own = stamp(os.path.join(recordings.root, filename))
        stamps.append((filename, own))
        size += max(own[0], 0)
        chance = zlib.crc32(filename.encode(errors="surrogatepass")) / 2**32
        if (
            chance < max(1 / _GROUP_FILES, own[0] / _GROUP_BYTES)
            or max(len(stamps) / _GROUP_FILES, size / _GROUP_BYTES) >= _LARGEST_GROUP
            or count == len(recordings.filenames)
        ):
            key = hashlib.sha256(json.dumps(stamps).encode()).hexdigest()
            groups.append(Group([name for name, _ in stamps], size, key))
            stamps, size = [], 0
    return groups


class Pipeline:
    """Works through groups. Each is decoded by one thread, whose batches go to the threads of the model.

    On a CPU there is one of those for each core, and a batch runs on one core alone. A team of cores would
    wait at every layer for the member that a decoding thread has displaced.
    """

    def __init__(self, runs: Sequence[Run], root: Path, ensemble_type: type[Ensemble] = Ensemble) -> None:
        self._runs, self._root, self._ensemble_type = runs, root, ensemble_type
        self._device = next(runs[0].model.parameters()).device
        self._threads = _native.get_num_threads()
        self._lane_count = _GPU_LANES if self._device.type == "cuda" else self._threads
        self._lanes: ThreadPoolExecutor | None = None
        self._files_done: dict[str, float] = {}  # of the groups in hand
        self._stopping = False

    @property
    def share(self) -> int:
        return -(-2 * self._lane_count // max(len(self._files_done), 1))

    def submit(self, batch: Callable[[], list[Outcome]]) -> Future[list[Outcome]]:
        assert self._lanes
        return self._lanes.submit(batch)

    def map(
        self, work: Callable[[Group], T], groups: Sequence[Group], progress: Progress | None = None
    ) -> Iterator[T]:
        """`work`, which calls `score`, for each group in order. `progress` counts files, on this thread."""
        waiting, total, done = collections.deque(groups), sum(len(group.filenames) for group in groups), 0
        started: collections.deque[Future[T]] = collections.deque()
        running: dict[Future[T], Group] = {}
        with (
            convolution_search(False),
            ThreadPoolExecutor(self._lane_count, "model", self._start_thread) as self._lanes,
            ThreadPoolExecutor(self._threads, "decode", self._start_thread) as decoders,
        ):
            try:
                while waiting or running:
                    while waiting and len(running) < 2 * self._threads:
                        started.append(decoders.submit(work, waiting[0]))
                        running[started[-1]] = waiting.popleft()
                    for future in concurrent.futures.wait(running, _PROGRESS_SECONDS, "FIRST_COMPLETED").done:
                        future.result()
                        group = running.pop(future)
                        done += len(group.filenames)
                        self._files_done.pop(group.key, None)
                    if progress:
                        progress(done + sum(list(self._files_done.values())), total)
                    while started and started[0] not in running:
                        yield started.popleft().result()
            finally:
                self._stopping = True
                self._lanes.shutdown(wait=False, cancel_futures=True)

    def map_for_latency(
        self, work: Callable[[Group], T], groups: Sequence[Group], progress: Progress | None = None
    ) -> Iterator[T]:
        """As `map`, but a few short files are scored on this thread, with all the cores on each batch."""
        if sum(group.size for group in groups) >= _SMALLEST_SHARED_BYTES:
            yield from self.map(work, groups, progress)
            return
        total, done = sum(len(group.filenames) for group in groups), 0
        for group in groups:
            with convolution_search(False):
                result = work(group)
            if progress:
                progress(done := done + len(group.filenames), total)
            yield result

    def _start_thread(self) -> None:
        torch.get_num_threads()  # torch sets a thread's count at its first call, which would undo ours
        _native.set_num_threads(1)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)

    def score(self, group: Group, new_sink: Callable[[], S]) -> tuple[list[S], dict[str, str]]:
        """A sink for each of the group's recordings, or the cause if it could not be read to its end."""
        ensemble, sinks, failed = self._ensemble_type(self._runs, self if self._lanes else None), [], {}
        for place, filename in enumerate(group.filenames):
            try:
                with self._open(filename, ensemble.front_ends) as reader:
                    sink = new_sink()
                    ensemble.add(self._watched(reader, ensemble.front_ends, group, place), sink)
            except AudioError as error:
                failed[filename] = error.cause
            else:
                sink.filename, sink.remark = filename, reader.remark
                sink.duration = reader.source_samples_read / reader.source_rate
                sinks.append(sink)
        ensemble.drain()
        return sinks, failed

    def cause(self, filename: str) -> str | None:
        """Why `score` would fail on this file, if it would."""
        wanted = front_ends(self._runs)
        try:
            with self._open(filename, wanted) as reader:
                collections.deque(file_blocks(reader, wanted), 0)
        except AudioError as error:
            return error.cause
        return None

    def _open(self, filename: str, wanted: list[FrontEnd]) -> AudioReader:
        channels, rate = self._runs[0].audio_channels, max(one.settings.sample_rate for one in wanted)
        reader = AudioReader(os.path.join(self._root, filename), rate, channels == 1, self._runs[0].channel)
        if channels not in (1, reader.source_channels):
            with reader:
                raise AudioError(
                    reader.path, f"the run takes {channels} channels, not {reader.source_channels}"
                )
        return reader

    def _watched(self, reader: AudioReader, wanted: list[FrontEnd], group: Group, place: int) -> Blocks:
        is_float32 = self._runs[0].precision == "fp32"
        for block in file_blocks(reader, wanted) if is_float32 else gpu_blocks(reader, wanted, self._device):
            if self._stopping:
                raise CancelledError
            # Short of the end, which is reached when the group's work is done.
            self._files_done[group.key] = place + min(reader.fraction_read, 0.99)
            yield block
