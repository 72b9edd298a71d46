"""The stores that a run trains from, and what can be checked only once its audio has been read."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..data.clips import ClipTable
from ..data.labels.plausibility import LATE_EVENT_SECONDS
from ..data.store import FeatureStore
from ..data.store.extraction import Report, extract
from ..errors import InputError
from .batches.pools import MODEL_POOLS, without_files
from .recipe import Recipe

_SAMPLES_FOLDER = ".samples"


class Stores(NamedTuple):
    features: FeatureStore
    samples: FeatureStore | None  # for mixup on waveforms
    pools: dict[str, ClipTable]  # without the clips that could not be read
    remarks: dict[str, str]  # faults, by file name


def fill_stores(
    root: Path,
    pools: Mapping[str, ClipTable],
    validation: ClipTable,
    recipe: Recipe,
    path: Path,
    progress: Callable[[str, float, int, dict[str, float]], None],
) -> Stores:
    """Every clip that people labelled must be readable. Of the others, a broken one is left out."""

    def fill(stage: str, folder: Path, layout: str, tables: list[ClipTable]) -> Report:
        return extract(
            root,
            folder,
            recipe.front_end,
            filenames=[name for table in tables for name in table.filenames],
            mono=recipe.audio_channels == 1,
            intensity=recipe.intensity,
            layout=layout,
            progress=lambda done, total: progress(stage, done, total, {}),
        )

    # The labelled clips go first, so that a fault in one shows before a mountain of audio has been read.
    labelled = [validation, *(table for name, table in pools.items() if name not in MODEL_POOLS)]
    report = fill("Features", path, "store", labelled)
    refuse_failures(root, report.failed)
    remarks, kept = report.remarks, dict(pools)
    for name in filter(pools.__contains__, MODEL_POOLS):
        report = fill(f"Features, {name}", path, "store", [pools[name]])
        if len(report.failed) == len(pools[name]):
            refuse_failures(root, report.failed)
        remarks |= report.remarks | {
            file: f"{cause}; it is left out" for file, cause in report.failed.items()
        }
        kept[name] = without_files(pools[name], report.failed)
    store, samples = FeatureStore(path), None
    for table in (validation, *kept.values()) if recipe.audio_channels > 1 else ():
        _check_channels(root, table, store, recipe)
    if recipe.mixup_on == "waveforms":
        mixed = [table for name, table in kept.items() if name != "unlabelled"]
        refuse_failures(root, fill("Samples", path / _SAMPLES_FOLDER, "samples", mixed).failed)
        samples = FeatureStore(path / _SAMPLES_FOLDER)
    return Stores(store, samples, kept, remarks)


def refuse_failures(root: Path, failed: dict[str, str]) -> None:
    for filename, cause in failed.items():
        others = f" ({len(failed) - 1} more files failed)" if len(failed) > 1 else ""
        raise InputError(f"{root / filename}: {cause}{others}")


def _check_channels(root: Path, table: ClipTable, store: FeatureStore, recipe: Recipe) -> None:
    maps = store.channels(table.filenames)
    for row in np.flatnonzero(maps != recipe.input_maps):
        found = maps[row] // recipe.front_end.channels
        raise InputError(
            f"{root / table.filenames[row]}: the recipe takes {recipe.audio_channels} channels, not {found}"
        )


def check_events(table: ClipTable, store: FeatureStore, remarks: dict[str, str], sheet: object) -> None:
    """Times in milliseconds, in samples or by the clock would otherwise train a model on no events at all."""
    if (events := table.events) is None:
        return
    durations = store.durations(table.filenames)[events.clip]
    for late in np.flatnonzero(events.onset > durations + LATE_EVENT_SECONDS):
        if (filename := table.filenames[events.clip[late]]) not in remarks:
            raise InputError(
                f"{sheet}: an event starts at {events.onset[late]:g} s in {filename!r}, which lasts "
                f"{durations[late]:.2f} s; times are seconds from the start of the file"
            )
