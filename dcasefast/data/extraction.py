"""Features for a folder of recordings: on every core, resumable, and undeterred by a bad file."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .. import _native
from ..errors import InputError
from ..features import PRESETS, LogMelSettings, make_settings
from .audio import AudioError, AudioReader
from .catalog import Catalog, Entry
from .file_features import feature_blocks, file_features
from .files import PathLike
from .recordings import Recordings, find_recordings
from .writers import WRITERS, Writer, prepare_folder

__all__ = ["Report", "extract", "file_features"]

Progress = Callable[[float, int], None]
MAX_WORKERS = 1024
_PROGRESS_SECONDS = 0.1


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
    layout: str = "store",
    workers: int | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Writes the log-mel features of a folder, a file or a list of recordings to the folder `out`.

    Give `settings`, or the keyword `options` of dcasefast.logmel (the sample rate defaults to 32 kHz).
    `filenames` picks recordings within the folder `audio`. `layout` is "store", for FeatureStore and
    training, or "npy". Unchanged recordings that `out` already holds are skipped; `overwrite` discards
    what it holds first. `progress(done, total)` is called on this thread, and counts recordings.
    """
    if settings is not None and options:
        raise InputError(f"give either settings or {next(iter(options))}, not both")
    settings = settings or make_settings(**{"sample_rate": _default_rate(options.get("preset")), **options})
    if layout not in WRITERS:
        raise InputError(f"the layout must be 'store' or 'npy', got {layout!r}")
    workers = _native.get_num_threads() if workers is None else workers
    if not 1 <= workers <= MAX_WORKERS:
        raise InputError(f"workers must be between 1 and {MAX_WORKERS}, got {workers}")
    recordings = find_recordings(audio) if filenames is None else _chosen(audio, filenames)
    folder = Path(out)
    try:
        description = {"layout": layout, "mono": bool(mono), "settings": settings.to_dict()}
        prepare_folder(folder, description, recordings.filenames, overwrite)
        job = _Job(recordings, folder, settings, mono, WRITERS[layout])
        job.run(workers, progress or (lambda done, total: None))
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}; finished work is kept") from error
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


def _stamp(path: str) -> tuple[int, int]:
    """What changes when a file does. A file that cannot be looked at is reported when it is opened."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return -1, -1
    return status.st_size, status.st_mtime_ns


class _Job:
    """Threads are enough: decoding, resampling, the kernel and writing all release the GIL."""

    def __init__(
        self, recordings: Recordings, folder: Path, settings: LogMelSettings, mono: bool, writer: type[Writer]
    ) -> None:
        self.report = Report()
        self._root = os.path.realpath(recordings.root)
        self._folder, self._settings, self._mono, self._writer_type = folder, settings, mono, writer
        self._catalog = Catalog(folder)
        self._total = len(recordings.filenames)
        self._waiting = collections.deque(name for name in recordings.filenames if not self._reuse(name))
        self._readers: set[AudioReader] = set()
        self._lock = threading.Lock()
        self._stopping = False

    def _reuse(self, filename: str) -> bool:
        catalog = self._catalog
        if (row := catalog.row_of.get(filename)) is None:
            return False
        entry, shard = catalog.entry(row), catalog.shard_of_row[row]
        if _stamp(os.path.join(self._root, filename)) != (entry.source_bytes, entry.source_mtime_ns):
            namesake = os.path.join(catalog.roots[shard], filename)
            if catalog.roots[shard] != self._root and os.path.exists(namesake):
                raise InputError(
                    f"{self._folder} holds the features of {namesake}, which those of another {filename!r} "
                    "would replace; choose another folder, or pass --overwrite to discard them"
                )
            return False
        if not self._writer_type.is_intact(self._folder, catalog.shards[shard], filename, entry):
            return False
        self.report.reused += 1
        self.report._tally(filename, entry, catalog.remarks[row])
        return True

    def run(self, workers: int, progress: Progress) -> None:
        with concurrent.futures.ThreadPoolExecutor(workers, "extract") as pool:
            try:
                running = {pool.submit(self._work) for _ in range(min(workers, len(self._waiting)))}
                while running:
                    with self._lock:
                        done = self.report.total + sum(reader.fraction_read for reader in self._readers)
                    progress(done, self._total)
                    finished, running = concurrent.futures.wait(running, _PROGRESS_SECONDS)
                    for worker in finished:
                        worker.result()
            finally:
                self._stopping = True
        progress(self._total, self._total)

    def _work(self) -> None:
        _native.set_num_threads(1)
        writer = self._writer_type(self._folder, self._root, self._catalog.next_generation)
        with contextlib.closing(writer):
            while filename := self._next_filename():
                try:
                    self._extract(filename, writer)
                except AudioError as error:
                    with self._lock:
                        self.report.failed[filename] = error.cause
                    # Features outlive a recording that is merely gone, as when its disk is not mounted.
                    if filename in self._catalog.row_of and os.path.exists(
                        os.path.join(self._root, filename)
                    ):
                        writer.withdraw(filename)

    def _next_filename(self) -> str | None:
        with self._lock:
            return self._waiting.popleft() if self._waiting and not self._stopping else None

    def _extract(self, filename: str, writer: Writer) -> None:
        path = os.path.join(self._root, filename)
        # Taken before reading, so that a file that is still being recorded counts as changed next time.
        stamp = _stamp(path)
        with AudioReader(path, self._settings.sample_rate, self._mono) as reader:
            stored = writer.write(filename, self._blocks(reader, writer))
        source = reader.source_samples_read, reader.source_rate, reader.source_channels
        entry = Entry(stored.offset, *stored.shape, *source, *stamp)
        writer.record(filename, entry, reader.remark or "")
        with self._lock:
            self.report.extracted += 1
            self.report._tally(filename, entry, reader.remark or "")

    def _blocks(self, reader: AudioReader, writer: Writer) -> Iterator[np.ndarray]:
        with self._lock:
            self._readers.add(reader)
        try:
            for block in feature_blocks(reader, self._settings):
                if self._stopping:
                    raise concurrent.futures.CancelledError
                writer.commit_if_due()
                yield block
        finally:
            with self._lock:
                self._readers.remove(reader)
