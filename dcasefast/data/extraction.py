"""Features for a folder of recordings: on every core, resumable, and undeterred by a bad file."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import math
import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from .. import _native
from ..errors import InputError
from ..features import PRESETS, LogMelSettings, make_settings
from ..features.foa import check_foa_settings
from .catalog import Catalog, Entry
from .file_features import file_features
from .files import PathLike
from .recordings import Recordings, find_recordings
from .workers import ProcessWorker, Task, Worker, digest, stamp
from .writers import WRITERS, prepare_folder

__all__ = ["Report", "extract", "file_features"]

Progress = Callable[[float, int], None]
MAX_WORKERS = 1024
_PROGRESS_SECONDS = 0.1
# Threads queue for the GIL once for each file, most of all on small ones; a process takes 0.1 s to start.
_FEWEST_FOR_PROCESSES, _FEWEST_SMALL_FOR_PROCESSES = 2000, 250
_SMALL_FILE_BYTES = 1 << 19
# This many workers stay threads, and work while the processes start.
_THREADS_AMONG_PROCESSES = 1
_BATCH = 16


@dataclasses.dataclass
class Report:
    """What became of the recordings. Each is extracted, reused from an earlier run, or failed."""

    extracted: int = 0
    reused: int = 0
    failed: dict[str, str] = dataclasses.field(default_factory=dict)  # the cause, by file name
    remarks: dict[str, str] = dataclasses.field(default_factory=dict)  # faults in files that were read
    seconds: float = 0.0  # of audio, extracted or reused
    # How many recordings have each (sample rate, channels).
    formats: collections.Counter[tuple[int, int]] = dataclasses.field(default_factory=collections.Counter)

    @property
    def total(self) -> int:
        return self.extracted + self.reused + len(self.failed)

    def _tally(self, filename: str, entry: Entry, remark: str) -> None:
        self.seconds += entry.source_samples / entry.source_rate
        self.formats[entry.source_rate, entry.source_channels] += 1
        if remark:
            self.remarks[filename] = remark


def extract(
    audio: PathLike | Iterable[PathLike],
    out: PathLike,
    settings: LogMelSettings | None = None,
    *,
    filenames: Iterable[str] | None = None,
    mono: bool = True,
    intensity: bool = False,
    layout: str = "store",
    workers: int | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Writes the log-mel features of a folder, a file or a list of recordings to the folder `out`.

    Give `settings`, or the keyword `options` of dcasefast.logmel (the sample rate defaults to 32 kHz).
    `filenames` picks recordings within the folder `audio`. `layout` is "store", for FeatureStore and
    training, "npy", or "samples": a store of waveforms, for mixing them in training.
    Unchanged recordings that `out` already holds are skipped; `overwrite` discards
    what it holds first. `progress(done, total)` is called on this thread, and counts recordings.
    `intensity` keeps the four channels of first-order Ambisonics, and adds their intensity vectors.
    """
    if settings is not None and options:
        raise InputError(f"give either settings or {next(iter(options))}, not both")
    settings = settings or make_settings(**{"sample_rate": _default_rate(options.get("preset")), **options})
    if layout not in WRITERS:
        raise InputError(f"the layout must be 'store', 'npy' or 'samples', got {layout!r}")
    workers = _native.get_num_threads() if workers is None else workers
    if not 1 <= workers <= MAX_WORKERS:
        raise InputError(f"workers must be between 1 and {MAX_WORKERS}, got {workers}")
    recordings = find_recordings(audio) if filenames is None else _chosen(audio, filenames)
    folder, mono = Path(out), mono and not intensity
    description = {"layout": layout, "mono": bool(mono), "settings": settings.to_dict()}
    if intensity:
        check_foa_settings(settings)
        description["intensity"] = True
    try:
        prepare_folder(folder, description, recordings.filenames, overwrite)
        catalog = Catalog(folder)
        task = Task(
            os.path.realpath(recordings.root),
            folder,
            layout,
            catalog.next_generation,
            settings,
            mono,
            intensity,
        )
        job = _Job(recordings.filenames, catalog, task)
        job.run(workers, progress or (lambda done, total: None))
    except OSError as error:
        raise InputError(
            f"extracting to {folder} stopped: {error.strerror}; finished work is kept"
        ) from error
    job.report.failed = dict(sorted(job.report.failed.items()))
    job.report.remarks = dict(sorted(job.report.remarks.items()))
    return job.report


def _default_rate(preset: str | None) -> int:
    return int(PRESETS.get(preset or "", {}).get("sample_rate", 32000))


def _chosen(audio: PathLike | Iterable[PathLike], filenames: Iterable[str]) -> Recordings:
    root = Path(audio) if isinstance(audio, str | os.PathLike) and Path(audio).is_dir() else None
    names = sorted(set(filenames))
    if outside := [name for name in names if os.path.isabs(name) or ".." in name.split("/")]:
        raise InputError(f"filenames must lie within the audio folder, got {outside[0]!r}")
    return Recordings(root or find_recordings(audio).root, names)


class _Job:
    def __init__(self, filenames: list[str], catalog: Catalog, task: Task) -> None:
        self.report = Report()
        self._catalog, self._task, self._total = catalog, task, len(filenames)
        self._waiting = collections.deque(name for name in filenames if not self._reuse(name))
        self._lock = threading.Lock()

    def _reuse(self, filename: str) -> bool:
        catalog, root, folder = self._catalog, self._task.root, self._task.folder
        if (row := catalog.row_of.get(filename)) is None:
            return False
        entry, shard = catalog.entry(row), catalog.shard_of_row[row]
        path, namesake = os.path.join(root, filename), os.path.join(catalog.roots[shard], filename)
        size, modified, changed = stamp(path)
        is_alike = (size, modified) == (entry.source_bytes, entry.source_mtime_ns)
        # Clips of one length from one archive or script share their size and time; their bytes tell.
        if not (is_alike and path == namesake and changed == entry.source_ctime_ns):
            has_same_bytes = digest(path) == entry.source_digest
            if not has_same_bytes and path != namesake and os.path.exists(namesake):
                raise InputError(
                    f"{folder} holds the features of {namesake}, which those of another {filename!r} "
                    "would replace; choose another folder, or discard them with extract --overwrite"
                )
            if not (is_alike and has_same_bytes):
                return False
        if not WRITERS[self._task.layout].is_intact(folder, catalog.shards[shard], filename, entry):
            return False
        self.report.reused += 1
        self.report._tally(filename, entry, catalog.remarks[row])
        return True

    def run(self, count: int, progress: Progress) -> None:
        count = min(count, len(self._waiting))
        threads = _THREADS_AMONG_PROCESSES if count > 1 and self._suits_processes() else count
        workers: list[Worker | ProcessWorker] = []
        running = set()
        with concurrent.futures.ThreadPoolExecutor(max(count, 1), "extract") as pool:
            try:
                for kind in [ProcessWorker] * (count - threads) + [Worker] * threads:
                    workers.append(kind(self._task))
                    running.add(pool.submit(self._feed, workers[-1], 1 if kind is Worker else _BATCH, count))
                while running:
                    progress(self.report.total + sum(worker.fraction_done for worker in workers), self._total)
                    finished, running = concurrent.futures.wait(running, _PROGRESS_SECONDS, "FIRST_EXCEPTION")
                    for future in finished:
                        future.result()
            finally:
                with self._lock:
                    self._waiting.clear()
                for worker in workers:
                    worker.stop()
        progress(self._total, self._total)

    def _suits_processes(self) -> bool:
        if not _FEWEST_SMALL_FOR_PROCESSES <= len(self._waiting) < _FEWEST_FOR_PROCESSES:
            return len(self._waiting) >= _FEWEST_FOR_PROCESSES
        sizes = [stamp(os.path.join(self._task.root, name))[0] for name in list(self._waiting)[::32]]
        return sum(sizes) < _SMALL_FILE_BYTES * len(sizes)

    def _feed(self, worker: Worker | ProcessWorker, largest_batch: int, workers: int) -> None:
        with contextlib.closing(worker):
            worker.run([])  # a process takes no files until it has started
            while True:
                with self._lock:
                    # Batches shrink towards the end, so that the workers finish together.
                    size = min(largest_batch, math.ceil(len(self._waiting) / (4 * workers)))
                    filenames = [self._waiting.popleft() for _ in range(size)]
                if not filenames:
                    return
                outcomes = worker.run([(name, name in self._catalog.row_of) for name in filenames])
                with self._lock:
                    for filename, (entry, note) in zip(filenames, outcomes, strict=True):
                        if entry is None:
                            self.report.failed[filename] = note
                        else:
                            self.report.extracted += 1
                            self.report._tally(filename, entry, note)
