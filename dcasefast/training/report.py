"""A run's HTML report: on demand, and at the end of its training."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from .._core.files import PathLike
from .._core.outputs import check_output_file
from .._core.progress import Progress
from ..data.audio.recordings import Recordings
from ..data.clips import ClipTable
from ..data.labels.for_model import read_for_model
from ..data.leaks import clips_of_runs
from ..errors import InputError, option, warn
from ..inference.predictor import load_model, members_of
from ..inference.results import nothing_readable
from ..inference.saving.ensemble_folder import read_ensemble
from ..inference.saving.searched_clips import count_searched
from ..inference.scores import RecordingScores
from ..metrics.events import COLLAR, check_collar
from ..reporting.findings import Findings
from ..reporting.page import Checked, is_report, write_page
from .run_folder import TrainingFolder

REPORT_FILE = "report.html"
REPORTED_ERRORS, MOST_REPORTED_ERRORS = 12, 200


def report(
    run: PathLike,
    audio: PathLike | None = None,
    labels: PathLike | None = None,
    out: PathLike | None = None,
    *,
    fold: int | str | None = None,
    folds: int | None = None,
    collar: float | None = None,
    errors: int = REPORTED_ERRORS,
    channel: int | None = None,
    overwrite: bool = False,
    device: str | torch.device | None = None,
    progress: Progress | None = None,
    **label_options: Any,
) -> Path:
    """Writes a run's HTML report: its curves and, on labelled recordings, its figures and worst errors.

    Args:
        run: A run or ensemble folder.
        audio: A folder of recordings to try it on. Without one, the report has only the curves.
        labels: Their labels.
        out: The file to write. The default is report.html in the run.
        fold: Use only the clips of this fold.
        folds: How many folds to split labels into that have none.
        collar: The tolerance for event times, in seconds. The default is the run's.
        errors: How many of the worst errors get a picture and sound.
        channel: The one channel to read, counted from 0. By default, as in training.
        overwrite: Whether to replace an earlier report.
        device: "cpu", "cuda" or "cuda:N".
        progress: Called with the number of recordings done, and their total.
        **label_options: The keywords of `read_labels`.

    Returns:
        The report's path.

    Example:
        >>> dcasefast.report("run", "recordings", "labels.csv", "fold4.html", fold=4)
    """
    check_collar(collar or 0)
    if not 0 <= errors <= MOST_REPORTED_ERRORS:
        raise InputError(f"errors must be from 0 to {MOST_REPORTED_ERRORS}, got {errors}")
    if (audio is None) != (labels is None) or (labels is None and fold is not None):
        raise InputError(f"to try a run, the report needs both the recordings and their {option('labels')}")
    folder = Path(run)
    path = folder / REPORT_FILE if out is None else Path(out)
    check_output_file(path, overwrite, is_report)
    predictor, records, checked = load_model(folder, device=device, channel=channel), _records(folder), None
    collar = (predictor.collar or COLLAR) if collar is None else collar
    if audio is not None and labels is not None:
        if not (root := Path(audio)).is_dir():
            raise InputError(f"{audio}: no such folder of recordings")
        table = read_for_model(
            labels,
            root,
            predictor.classes,
            predictor.has_background,
            fold=fold,
            folds=folds,
            runs=[run for run, _ in members_of(folder)],
            **label_options,
        )
        if not len(table):
            raise InputError(f"{labels} has no annotated clip{'' if fold is None else f' in fold {fold}'}")
        findings, recordings = Findings(predictor, table, collar, errors), Recordings(root, table.filenames)
        source = Path(labels).absolute().name
        if fold is not None:
            source = f"fold {fold} of {source}"
        checked = _check(findings, root, source, None, progress)
        tuned_on = count_searched(folder, recordings) if read_ensemble(folder) else 0
        checked = checked._replace(trained_on=_count_trained_on(folder, recordings), tuned_on=tuned_on)
    write_page(path, folder.resolve().name, predictor, records, checked)
    return path


def report_on_training(
    folder: Path,
    root: Path,
    held_out: ClipTable,
    device: torch.device,
    progress: Progress | None = None,
    scored: Iterable[RecordingScores] | None = None,
    official: Mapping[str, float] | None = None,
) -> None:
    """Gives a finished run its report. A bad file or a full disk is only a warning, since the run is saved.

    `scored` are new scores of at least the held-out clips. Without them, a report that is there stays.
    """
    if (path := folder / REPORT_FILE).exists() and scored is None:
        return
    try:
        check_output_file(path, True, is_report)
        predictor, records, checked = load_model(folder, device=device), _records(folder), None
        if len(held_out):
            table = held_out.with_classes(predictor.classes, root)
            findings = Findings(predictor, table, predictor.collar or COLLAR, REPORTED_ERRORS)
            checked = _check(findings, root, "the held-out clips", scored, progress)
        write_page(path, folder.resolve().name, predictor, records, checked, official)
    except (InputError, OSError) as error:
        warn(f"the run {folder} is saved, but it has no report: {error}")


def _check(
    findings: Findings,
    root: Path,
    source: str,
    scored: Iterable[RecordingScores] | None,
    progress: Progress | None,
) -> Checked:
    filenames, failed = findings.table.filenames, dict[str, str]()
    wanted = set(filenames)
    for clip in findings.predictor.score_files(root, filenames, failed) if scored is None else scored:
        if clip.filename in wanted:
            findings.add(clip)
        if progress:
            progress(findings.recordings + len(failed), len(filenames))
    if not findings.recordings:
        raise nothing_readable(Recordings(root, filenames), failed)
    return Checked(source, root, findings, failed)


def _count_trained_on(folder: Path, recordings: Recordings) -> int:
    known = clips_of_runs(run for run, _ in members_of(folder))
    return len({filename for clips in known for filename in clips.trained_on(recordings)})


def _records(folder: Path) -> dict[str, dict[str, Any]]:
    """The record of each run that was trained here, by its folder's name. An imported run has none."""
    runs = [TrainingFolder(run) for run, _ in members_of(folder)]
    return {run.path.name: run.read_record() for run in runs if run.record_file.exists()}
