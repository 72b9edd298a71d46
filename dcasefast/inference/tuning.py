"""Thresholds and filters for runs that are already trained, from recordings with labels."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._core.files import PathLike, as_paths
from .._core.outputs import OutputFolder
from .._core.progress import Progress
from ..data.audio.recordings import Recordings
from ..data.labels.for_model import read_for_model
from ..decoding.kept_scores import ScoreFile
from ..decoding.settings import METHODS, Decoding
from ..errors import InputError, option, warn
from ..metrics.events import COLLAR
from ..metrics.figures import some_of
from .precision import ClassPrecision, search_precision
from .predictor import load_model, members_of
from .saving.ensemble_folder import save_ensemble
from .saving.searched_clips import note_searched
from .thresholds import default_collar, search_decoding, with_method


class Tuned(NamedTuple):
    """It is also a path, so `load_model(tune(...))` works."""

    folder: Path
    classes: list[str]
    decoding: Decoding
    clips: int
    collar: float | None  # None if the labels had no times
    precision: list[ClassPrecision] | None = None  # for each class, if a precision was asked for

    def __fspath__(self) -> str:
        return str(self.folder)


def tune(
    runs: PathLike | Iterable[PathLike],
    audio: PathLike,
    labels: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    fold: int | str | None = None,
    folds: int | None = None,
    collar: float | None = None,
    precision: float | None = None,
    decoding: str | None = None,
    channel: int | None = None,
    device: str | torch.device | None = None,
    progress: Progress | None = None,
    **label_options: Any,
) -> Tuned:
    """Searches each class's threshold and filter on labelled recordings.

    A test fold is never searched on, and no F1 is given: on these clips it would be too good.

    Args:
        runs: A run folder, or several to average.
        audio: The folder of recordings.
        labels: Their labels, in any format that `read_labels` reads, or a list of such. Sheets of
            reviewed detections may be among them.
        out: A new folder, which `load_model` takes in place of the runs.
        fold: Search on this fold of the labels only.
        folds: As in `train`, for labels without folds.
        collar: How exact an event's times must be, in seconds. By default the run's, which `predict` and
            `evaluate` then take from the new folder.
        precision: Gives each class the threshold that finds the most with this share of right detections,
            and not the one with the best F1. A warning names the classes for which none does.
        decoding: "median" or "change-points", in place of the run's way of finding events.
        channel: The one channel of the recordings to read, counted from 0. By default, as in training.
        device: Such as "cpu" or "cuda:1". By default a GPU, if there is one.
        progress: Called with the number of recordings done and their total.
        **label_options: Keywords of `read_labels`.

    Returns:
        The thresholds and filters, and each class's `precision` with its interval. It is also the path `out`.

    Example:
        >>> model = dcasefast.load_model(dcasefast.tune("run", "audio", "events.tsv", "tuned", fold=2))
    """
    folders = as_paths(runs)
    OutputFolder(out).check()
    if collar is not None and not 0 < collar <= 3600:
        raise InputError(f"collar must be above 0 and at most 3600 s, got {collar}")
    if precision is not None and not 0 < precision <= 1:
        raise InputError(f"precision must be above 0 and at most 1, got {precision}")
    if decoding not in (None, *METHODS):
        raise InputError(f"unknown decoding {decoding!r}; choose from {', '.join(METHODS)}")
    predictor = load_model(*folders, device=device, channel=channel)
    sheets = as_paths(labels)
    origin = " and ".join(map(str, sheets))
    members = [member for folder in folders for member, _ in members_of(folder)]
    table = read_for_model(
        sheets,
        audio,
        predictor.classes,
        predictor.has_background,
        fold=fold,
        folds=folds,
        runs=members,
        with_test=False,
        **label_options,
    )
    if not table.targets.any():
        raise InputError(f"{origin} has no clip with a label to search on; a test fold is never searched on")
    start = predictor.decoding
    if table.events is None:
        collar = None
    else:
        timed = table.events.select(table.annotated[table.events.clip])
        collar = collar or predictor.collar or default_collar(timed)
    if decoding:
        if collar is None or not table.targets[table.annotated].any():
            raise InputError(f"{option('decoding')} needs the times of all events, and {origin} lacks them")
        start = with_method(start, decoding, collar)

    OutputFolder(out).make()
    with tempfile.TemporaryFile(dir=out) as file:  # the usual folder for such files may be in memory
        scores = predictor.keep_all(Recordings(Path(audio), table.filenames), ScoreFile(file), progress)
        found, reached = search_decoding(start, table, scores, collar or COLLAR), None
        if precision is not None:
            found, reached = search_precision(found, table, scores, collar or COLLAR, precision, start)
    with OutputFolder(out).claim("tuning"):
        note_searched(out, audio, table.filenames)
        save_ensemble(out, members, found, collar, channel=predictor.channel, classes=predictor.classes)
    if missed := [one.label for one in reached or () if not one.reached]:
        warn(f"no threshold reaches a precision of {precision:g} for {some_of(missed)}")
    return Tuned(Path(out), predictor.classes, found, len(table), collar, reached)
