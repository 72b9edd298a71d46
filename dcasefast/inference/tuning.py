"""Thresholds and filters for runs that are already trained, from recordings with labels."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._core.files import PathLike, as_paths
from .._core.outputs import OutputFolder
from .._core.progress import Progress
from ..data.audio.recordings import Recordings
from ..data.labels import read_labels
from ..data.splits import hold_out
from ..decoding.settings import Decoding
from ..errors import InputError
from ..metrics.events import COLLAR
from .predictor import load_model, members_of
from .saving.ensemble_folder import save_ensemble
from .saving.searched_clips import note_searched
from .thresholds import default_collar, search_decoding


class Tuned(NamedTuple):
    """It is also a path, so `load_model(tune(...))` works."""

    folder: Path
    classes: list[str]
    decoding: Decoding
    clips: int
    collar: float | None  # None if the labels had no times

    def __fspath__(self) -> str:
        return str(self.folder)


def tune(
    runs: PathLike | Iterable[PathLike],
    audio: PathLike,
    labels: PathLike,
    out: PathLike,
    *,
    fold: int | str | None = None,
    folds: int | None = None,
    collar: float | None = None,
    channel: int | None = None,
    device: str | torch.device | None = None,
    progress: Progress | None = None,
    **label_options: Any,
) -> Tuned:
    """Searches each class's threshold and median filter on labelled recordings.

    A test fold is never searched on, and no figure is given: on these clips it would be too good.

    Args:
        runs: A run folder, or several to average.
        audio: The folder of recordings.
        labels: Their labels, in any format that `read_labels` reads.
        out: A new folder, which `load_model` takes in place of the runs.
        fold: Search on this fold of the labels only.
        folds: As in `train`, for labels without folds.
        collar: How exact an event's times must be, in seconds. By default the run's, which `predict` and
            `evaluate` then take from the new folder.
        channel: The one channel of the recordings to read, counted from 0. By default, as in training.
        device: Such as "cpu" or "cuda:1". By default a GPU, if there is one.
        progress: Called with the number of recordings done and their total.
        **label_options: Keywords of `read_labels`.

    Returns:
        The thresholds and filters. It is also the path `out`.

    Example:
        >>> model = dcasefast.load_model(dcasefast.tune("run", "audio", "events.tsv", "tuned", fold=2))
    """
    folders = as_paths(runs)
    OutputFolder(out).check()
    if collar is not None and not 0 < collar <= 3600:
        raise InputError(f"collar must be above 0 and at most 3600 s, got {collar}")
    predictor = load_model(*folders, device=device, channel=channel)
    table = read_labels(labels, audio, **label_options).with_classes(predictor.classes, labels)
    in_fold, is_test, _ = hold_out(table, fold, folds, label_options.get("group_by"))
    table = table.select(table.annotated & ~is_test & (in_fold | (fold is None)))
    if not table.targets.any():
        but = " outside its test fold, which is never searched on" if is_test.any() else ""
        raise InputError(f"{labels} has no clip with a label to search on{but}")

    scores = predictor.score_all(Recordings(Path(audio), table.filenames), progress)
    collar = None if table.events is None else collar or predictor.collar or default_collar(table.events)
    decoding = search_decoding(predictor.decoding, table, scores, collar or COLLAR)
    with OutputFolder(out).claim("tuning"):
        note_searched(out, audio, table.filenames)
        members = [member for folder in folders for member, _ in members_of(folder)]
        save_ensemble(out, members, decoding, collar, channel=predictor.channel)
    return Tuned(Path(out), predictor.classes, decoding, len(table), collar)
