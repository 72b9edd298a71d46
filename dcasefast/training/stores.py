"""The stores that a run trains from, and what can be checked only once its audio has been read."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._core.progress import StageProgress, one_stage
from ..data.clips import ClipTable, Events
from ..data.labels.plausibility import LATE_EVENT_SECONDS
from ..data.store import FeatureStore
from ..data.store.extraction import Report, extract
from ..errors import InputError
from .data import MODEL_POOLS, TrainingData
from .settings import BatchSettings

_SAMPLES_FOLDER = ".samples"


class Stores(NamedTuple):
    features: FeatureStore
    samples: FeatureStore | None  # for mixup on waveforms
    remarks: dict[str, str]  # faults, by file name


def fill_stores(
    data: TrainingData, settings: BatchSettings, path: Path, progress: StageProgress | None = None
) -> tuple[TrainingData, Stores]:
    """Every clip that people labelled must be readable. Of the others, a broken one leaves the data."""

    def fill(stage: str, folder: Path, layout: str, tables: list[ClipTable]) -> Report:
        return extract(
            data.root,
            folder,
            settings.front_end,
            filenames=[name for table in tables for name in table.filenames],
            mono=settings.audio_channels == 1,
            channel=settings.channel,
            intensity=settings.intensity,
            layout=layout,
            progress=one_stage(progress, stage),
        )

    # The labelled clips go first, so that a fault in one shows before a mountain of audio has been read.
    report = fill("Features", path, "store", [data.validation, *data.labelled])
    refuse_failures(data.root, report.failed)
    remarks = report.remarks
    for name, table in data.pools.items():
        if name in MODEL_POOLS:
            report = fill(f"Features, {name}", path, "store", [table])
            if len(report.failed) == len(table):
                refuse_failures(data.root, report.failed)
            remarks |= report.remarks | left_out(report.failed)
            data = data.with_pools(**{name: table.without_files(report.failed)})
    store, samples = FeatureStore(path), None
    if settings.audio_channels > 1:
        for table in (data.validation, *data.pools.values()):
            _check_channels(data.root, table, store, settings)
    if data.origin:  # a published set has a few late events
        for table in (data.training, data.validation):
            check_events(table, store.durations(table.filenames), remarks, data.origin)
    if settings.mixup_on == "waveforms":
        mixed = [table for name, table in data.pools.items() if name != "unlabelled"]
        refuse_failures(data.root, fill("Samples", path / _SAMPLES_FOLDER, "samples", mixed).failed)
        samples = FeatureStore(path / _SAMPLES_FOLDER)
    return data, Stores(store, samples, remarks)


def left_out(failed: dict[str, str]) -> dict[str, str]:
    return {filename: f"{cause}; it is left out" for filename, cause in failed.items()}


def refuse_failures(root: Path, failed: dict[str, str]) -> None:
    for filename, cause in failed.items():
        others = f" ({len(failed) - 1} more files failed)" if len(failed) > 1 else ""
        raise InputError(f"{root / filename}: {cause}{others}")


def _check_channels(root: Path, table: ClipTable, store: FeatureStore, settings: BatchSettings) -> None:
    maps = store.channels(table.filenames)
    for row in np.flatnonzero(maps != settings.input_maps):
        found = maps[row] // settings.front_end.channels
        raise InputError(
            f"{root / table.filenames[row]}: the recipe takes {settings.audio_channels} channels, not {found}"
        )


def check_events(table: ClipTable, clip_seconds: np.ndarray, remarks: dict[str, str], sheet: str) -> None:
    """Times in milliseconds, in samples or by the clock would otherwise train a model on no events at all."""
    if (events := table.events) is None:
        return
    if table.rejected is not None:
        events = Events.join([events, table.rejected])
    durations = clip_seconds[events.clip]
    for late in np.flatnonzero(events.onset > durations + LATE_EVENT_SECONDS):
        if (filename := table.filenames[events.clip[late]]) not in remarks:
            raise InputError(
                f"{sheet}: an event starts at {events.onset[late]:g} s in {filename!r}, which lasts "
                f"{durations[late]:.2f} s; times are seconds from the start of the file"
            )
