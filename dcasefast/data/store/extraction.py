"""Features for a folder of recordings: on every core, resumable, and undeterred by a bad file."""

import collections
import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ... import distributed
from ..._core.files import PathLike
from ..._core.outputs import OutputExists
from ..._core.pool import run_workers, worker_count
from ..._core.progress import Progress
from ...errors import InputError
from ...features import LogMelSettings, front_end_from
from ...features.foa import check_foa_settings
from ..audio.reader import check_channel, was_read_in_part
from ..audio.recordings import Recordings, find_recordings
from .catalog import MANIFEST, Catalog, Entry
from .preparation import discard_remedy, prepared_folder, replaceable_arrays, update_remarks
from .workers import Batch, Outcome, Task, Worker, digest, stamp
from .writers import WRITERS, is_intact

# Threads queue for the GIL once for each file, most of all on small ones; a process takes 0.1 s to start.
_FEWEST_FOR_PROCESSES, _FEWEST_SMALL_FOR_PROCESSES = 2000, 250
_SMALL_FILE_BYTES = 1 << 19
# This many workers stay threads, and work while the processes start.
_THREADS_AMONG_PROCESSES = 1
_FEWEST_TURNS, _LONGEST_TURN = 16, 256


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

    def _add(self, other: "Report") -> None:
        self.extracted += other.extracted
        self.seconds += other.seconds
        self.formats += other.formats
        self.failed = dict(sorted((self.failed | other.failed).items()))
        self.remarks = dict(sorted((self.remarks | other.remarks).items()))


def extract(
    audio: PathLike | Iterable[PathLike],
    out: PathLike,
    settings: LogMelSettings | None = None,
    *,
    filenames: Iterable[str] | None = None,
    mono: bool = True,
    channel: int | None = None,
    intensity: bool = False,
    layout: str = "store",
    workers: int | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Writes the log-mel features of recordings to a folder. Those that it holds already are skipped.

    Under torchrun the ranks share the recordings, and each gets the report of them all.

    Args:
        audio: A folder, a file or a list of files.
        out: The folder for the features.
        settings: The front end. Give either this or `options`.
        filenames: Only these recordings within the folder `audio`.
        mono: Whether to average a recording's channels.
        channel: The one channel to read instead of the average, counted from 0.
        intensity: Keep the four channels of first-order Ambisonics, and add their intensity vectors.
        layout: "store", for `FeatureStore` and training; "npy", for a file per recording; or "samples", a
            store of waveforms for mixing in training.
        workers: Recordings at a time. By default one per core.
        overwrite: Whether to discard the features that `out` holds first.
        progress: Called on this thread with the number of recordings done and their total.
        **options: Keywords of `dcasefast.logmel`. The sample rate defaults to 32 kHz.

    Returns:
        How many recordings were extracted or reused, and which failed.

    Example:
        >>> dcasefast.extract("audio", "features", n_mels=128).failed
    """
    if settings is not None and options:
        raise InputError(f"give either settings or {next(iter(options))}, not both")
    settings = settings or front_end_from(**options)
    if layout not in WRITERS:
        raise InputError(f"the layout must be 'store', 'npy' or 'samples', got {layout!r}")
    workers = worker_count(workers)
    folder, mono = Path(out), mono and not intensity
    description = {"layout": layout, "mono": bool(mono), "settings": settings.to_dict()}
    check_channel(channel, mono)
    if channel is not None:
        description["channel"] = int(channel)
    if intensity:
        check_foa_settings(settings)
        description["intensity"] = True

    claim, names = contextlib.ExitStack(), list[str]()

    def plan() -> tuple[Task, Batch, Report]:
        root, names[:] = find_recordings(audio) if filenames is None else _chosen(audio, filenames)
        claim.enter_context(prepared_folder(folder, description, Recordings(root, names), overwrite))
        catalog, report = Catalog(folder), Report()
        task = Task(
            os.path.realpath(root),
            folder,
            layout,
            catalog.next_generation,
            settings,
            mono,
            intensity,
            channel,
        )
        due = [(name, name in catalog.row_of) for name in names if not _reuse(name, catalog, task, report)]
        if layout == "npy":
            replaceable_arrays(folder, description, catalog, Recordings(root, [name for name, _ in due]))
        return task, due, report

    try:
        task, due, report = distributed.on_leader(plan)
        if not (folder / MANIFEST).exists():
            raise InputError(f"this rank cannot see {folder}; the ranks need a shared file system")
        tell, reused, total = progress or (lambda done, total: None), report.reused, report.reused + len(due)
        with distributed.orderly_stop():
            own = _run(
                _own_part(due), task, workers, lambda done, of: tell(reused + done / of * len(due), total)
            )
        for part in distributed.gather(own):
            report._add(part)
        distributed.on_leader(lambda: update_remarks(folder, names, report.remarks, report.failed))
    except OSError as error:
        cause = f"{error.strerror} ({error.filename})" if error.filename else error.strerror
        raise InputError(f"extracting to {folder} stopped: {cause}; finished work is kept") from error
    finally:
        claim.close()
    tell(total, total)
    return report


def _own_part(due: Batch) -> Batch:
    """Ranks take turns at stretches of names, which keeps neighbours together in the store."""
    size = min(_LONGEST_TURN, len(due) // (_FEWEST_TURNS * distributed.world_size()) + 1)
    return [
        item for first in distributed.share(range(0, len(due), size)) for item in due[first : first + size]
    ]


def _chosen(audio: PathLike | Iterable[PathLike], filenames: Iterable[str]) -> Recordings:
    root = Path(audio) if isinstance(audio, str | os.PathLike) and Path(audio).is_dir() else None
    names = sorted(set(filenames))
    if outside := [name for name in names if os.path.isabs(name) or ".." in name.split("/")]:
        raise InputError(f"filenames must lie within the audio folder, got {outside[0]!r}")
    return Recordings(root or find_recordings(audio).root, names)


def _reuse(filename: str, catalog: Catalog, task: Task, report: Report) -> bool:
    """Whether the folder holds this recording's features as it is now. If so, `report` counts it."""
    if (row := catalog.row_of.get(filename)) is None or was_read_in_part(catalog.remarks[row]):
        return False
    entry, shard = catalog.entry(row), catalog.shard_of_row[row]
    path, namesake = os.path.join(task.root, filename), os.path.join(catalog.roots[shard], filename)
    size, modified, changed = stamp(path)
    is_alike = (size, modified) == (entry.source_bytes, entry.source_mtime_ns)
    # Clips of one length from one archive or script share their size and time; their bytes tell.
    if not (is_alike and path == namesake and changed == entry.source_ctime_ns):
        has_same_bytes = digest(path) == entry.source_digest
        if not has_same_bytes and path != namesake and os.path.exists(namesake):
            raise OutputExists(
                f"{task.folder} holds the features of {namesake}, which those of another {filename!r} "
                "would replace",
                discard_remedy(),
            )
        if not (is_alike and has_same_bytes):
            return False
    if not is_intact(task.layout, task.folder, catalog.shards[shard], filename, entry):
        return False
    report.reused += 1
    report._tally(filename, entry, catalog.remarks[row])
    return True


def _run(due: Batch, task: Task, workers: int, progress: Progress) -> Report:
    """Extracts this rank's recordings."""
    report = Report()

    def take(item: tuple[str, bool], outcome: Outcome) -> None:
        (filename, _), (entry, note) = item, outcome
        if entry is None:
            report.failed[filename] = note
        else:
            report.extracted += 1
            report._tally(filename, entry, note)

    workers, processes = min(workers, len(due)), 0
    if workers > 1 and _suits_processes(due, task.root):
        processes = workers - _THREADS_AMONG_PROCESSES
    run_workers(functools.partial(Worker, task), due, take, workers, processes, progress)
    return report


def _suits_processes(due: Batch, root: str) -> bool:
    if not _FEWEST_SMALL_FOR_PROCESSES <= len(due) < _FEWEST_FOR_PROCESSES:
        return len(due) >= _FEWEST_FOR_PROCESSES
    sizes = [stamp(os.path.join(root, name))[0] for name, _ in due[::32]]
    return sum(sizes) < _SMALL_FILE_BYTES * len(sizes)
