"""Tags from a model for recordings that nobody has labelled."""

import collections
import dataclasses
import numbers
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from .. import distributed
from .._core.files import PathLike, as_paths, whole_digest
from .._core.outputs import OutputExists, check_output_file, or_overwrite
from .._core.progress import Progress
from .._core.tables import write_remarks
from ..data.audio.recordings import AUDIO_SUFFIXES, NameMatcher, Recordings, find_recordings
from ..data.labels.pseudo_sheet import (
    MAX_LABELS,
    THRESHOLD,
    open_pseudo_labels,
    read_receipt,
    write_pseudo_labels,
    write_receipt,
)
from ..data.leaks import CLIPS_FILE, HELD_OUT, LABELLED, KnownClips, clips_of_runs, screen
from ..data.sheets import read_file_list
from ..errors import DamagedFile, InputError, option
from .predictor import load_model, members_of
from .saving.journal import Journal, keeping_finished_work

_SHOWN_DIGITS = 12


@dataclasses.dataclass(frozen=True)
class PseudoLabels:
    """What became of the recordings. It is also the sheet's path, so `train` takes it as labels."""

    path: Path
    tagged: int  # recordings that got a label
    untagged: int  # those with no score at the threshold
    held_out: int  # passed over as validation, test or excluded clips
    labelled: int  # passed over because people have labelled them
    failed: dict[str, str]  # the cause, by file name
    remarks: dict[str, str]  # faults in files that were scored all the same
    classes: dict[str, int]  # how many recordings got each label

    @property
    def total(self) -> int:
        return self.tagged + self.untagged + self.held_out + self.labelled + len(self.failed)

    @property
    def remarks_path(self) -> Path:
        """The table of the `remarks` and the `failed` recordings, which exists if there are any."""
        return self.path.with_name(f"{self.path.name}.remarks.csv")

    def __fspath__(self) -> str:
        return str(self.path)


def choose_labels(
    scores: np.ndarray, threshold: float = THRESHOLD, max_labels: int = MAX_LABELS
) -> np.ndarray:
    """A mask of each clip's best `max_labels` of (clips, classes) `scores`, where they reach `threshold`."""
    is_best = np.zeros(scores.shape, bool)
    np.put_along_axis(is_best, np.argsort(-scores, 1, kind="stable")[:, :max_labels], True, 1)
    return is_best & (scores >= threshold)


def pseudo_label(
    runs: PathLike | Iterable[PathLike],
    audio: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    threshold: float = THRESHOLD,
    max_labels: int = MAX_LABELS,
    exclude: PathLike | Iterable[PathLike] = (),
    overwrite: bool = False,
    channel: int | None = None,
    device: str | torch.device | None = None,
    precision: str = "fp32",
    progress: Progress | None = None,
) -> PseudoLabels:
    """Tags unlabelled recordings with a model. The same call resumes, or returns the finished result.

    The clips that the runs trained on or held out are passed over, and so are their copies.

    Args:
        runs: A run folder, or several to average.
        audio: A folder, a file or a list of files.
        out: The sheet to write: comma-separated if it ends in .csv, and otherwise tab-separated.
        threshold: The least score of a label.
        max_labels: The most labels of one recording.
        exclude: Folders or sheets of further recordings to pass over.
        overwrite: Whether to replace earlier pseudo-labels.
        channel: The one channel of the recordings to read, counted from 0. By default, as in training.
        device: Such as "cpu" or "cuda:1". By default a GPU, if there is one.
        precision: As for `load_model`.
        progress: Called with the number of recordings done and their total.

    Returns:
        What became of the recordings. It is also the sheet's path.

    Example:
        >>> sheet = dcasefast.pseudo_label("tagger", "unlabelled", "pseudo.tsv")
        >>> dcasefast.train("audio", ["tags.tsv", sheet], "run")
    """
    if not isinstance(threshold, numbers.Real) or not 0 < threshold <= 1:
        raise InputError(f"threshold must be above 0 and at most 1, got {threshold!r}")
    if not isinstance(max_labels, numbers.Integral) or max_labels < 1:
        raise InputError(f"max_labels must be a whole number from 1 up, got {max_labels!r}")
    folders, excluded, sheet = as_paths(runs), as_paths(exclude), Path(out)
    predictor = load_model(*folders, device=device, channel=channel, precision=precision)
    work = sheet.with_name(f".{sheet.name}.work")
    distributed.on_leader(lambda: _check_output(sheet, overwrite))
    known = distributed.on_leader(lambda: _known_clips(folders, is_optional=bool(excluded)))
    recordings, skipped = distributed.on_leader(lambda: _candidates(audio, known, excluded))
    names = "+".join(Path(os.path.abspath(folder)).name for folder in folders)
    source = f"{names} {predictor.identity[:_SHOWN_DIGITS]}"

    with Journal(predictor, recordings, work, events=False, overwrite=overwrite, shown_as=sheet) as journal:
        job = [journal.digest, float(threshold), int(max_labels)]
        if (result := distributed.on_leader(lambda: _finished(sheet, job, overwrite))) is None:
            journal.score(progress)

            def finish() -> PseudoLabels:
                tally = _Tally(predictor.classes, threshold, max_labels)
                with keeping_finished_work(sheet):
                    # The receipt is written first: a sheet that is in place then always has one.
                    draft = sheet.with_name(f".draft-{sheet.name}")
                    write_pseudo_labels(draft, recordings.root, source, tally.labels(journal))
                    done = tally.result(sheet, skipped)
                    write_remarks(done.remarks_path, done.remarks, done.failed)
                    content = {
                        "job": job,
                        "sheet": whole_digest(draft),
                        "result": vars(done) | {"path": None},
                    }
                    write_receipt(sheet, source, known, content)
                    draft.replace(sheet)
                return done

            result = distributed.on_leader(finish)
        distributed.on_leader(lambda: shutil.rmtree(work, ignore_errors=True))
    return dataclasses.replace(result, held_out=skipped[HELD_OUT], labelled=skipped[LABELLED])


def _check_output(sheet: Path, overwrite: bool) -> None:
    # With a receipt, the sheet may be this very job's finished result.
    check_output_file(
        sheet,
        overwrite or (sheet.exists() and read_receipt(sheet) is not None),
        lambda path: open_pseudo_labels(path) is not None,
    )


def _known_clips(folders: Sequence[Path], is_optional: bool) -> list[KnownClips]:
    runs = [run for folder in folders for run, _ in members_of(folder)]
    for run in runs:
        if not is_optional and not (run / CLIPS_FILE).exists():
            raise InputError(
                f"{run} does not record which clips it held out; pass the sheet or folder of its labelled, "
                f"validation and test clips with {option('exclude')}"
            )
    return clips_of_runs(runs)


def _candidates(
    audio: PathLike | Iterable[PathLike], known: Sequence[KnownClips], exclude: Sequence[Path]
) -> tuple[Recordings, collections.Counter[str]]:
    """The recordings that may be labelled, and how many are passed over for each reason."""
    recordings = find_recordings(audio)
    reasons = screen(recordings, [*(_excluded(path, recordings) for path in exclude), *known])
    if len(reasons) == len(recordings.filenames):
        raise InputError(f"every recording in {recordings.root} is labelled already, held out or excluded")
    left = [filename for filename in recordings.filenames if filename not in reasons]
    return Recordings(recordings.root, left), collections.Counter(reasons.values())


def _excluded(path: Path, recordings: Recordings) -> KnownClips:
    """A folder's recordings, or those that a sheet's names can mean: beside it, or among `recordings`."""
    if not path.is_file() or path.name.lower().endswith(AUDIO_SUFFIXES):
        return KnownClips.of(*find_recordings(path))
    matcher, names = NameMatcher(recordings), list(dict.fromkeys(read_file_list(path)))
    matched = [filename for name in names for filename in matcher.candidates(name)]
    return KnownClips.of(recordings.root, matched + [os.path.abspath(path.parent / name) for name in names])


def _finished(sheet: Path, job: list[object], overwrite: bool) -> PseudoLabels | None:
    """The result of this very job, if the sheet is still as that wrote it."""
    try:
        if not sheet.exists() or (noted := read_receipt(sheet)) is None:
            _check_output(sheet, overwrite)
            return None
    except DamagedFile:
        if overwrite:
            return None
        raise
    is_unchanged = noted["sheet"] == whole_digest(sheet)
    if is_unchanged and noted["job"] == job:
        return PseudoLabels(**noted["result"] | {"path": sheet})
    if not overwrite:
        what = "holds the labels of other runs, audio or settings" if is_unchanged else "has been edited"
        raise OutputExists(f"{sheet} {what}", or_overwrite("file"))
    return None


class _Tally:
    """Counts what passes on its way from the journal to the sheet."""

    def __init__(self, classes: list[str], threshold: float, max_labels: int) -> None:
        self._classes, self._rule = classes, (threshold, max_labels)
        self._scored = self._tagged = 0
        self._counts = np.zeros(len(classes), np.int64)
        self._failed: dict[str, str] = {}
        self._remarks: dict[str, str] = {}

    def labels(self, journal: Journal) -> Iterator[tuple[str, str, float]]:
        for part in journal.parts():
            chosen = choose_labels(part.scores, *self._rule)
            self._scored, self._tagged = self._scored + len(chosen), self._tagged + int(chosen.any(1).sum())
            self._counts += chosen.sum(0)
            self._failed |= part.failed
            self._remarks |= part.remarks
            clips, labels = np.nonzero(chosen)
            for row in np.lexsort([-part.scores[clips, labels], clips]).tolist():
                clip, label = clips[row], labels[row]
                yield part.filenames[clip], self._classes[label], float(part.scores[clip, label])

    def result(self, sheet: Path, skipped: collections.Counter[str]) -> PseudoLabels:
        counts = self._tagged, self._scored - self._tagged, skipped[HELD_OUT], skipped[LABELLED]
        classes = dict(zip(self._classes, self._counts.tolist(), strict=True))
        return PseudoLabels(sheet, *counts, self._failed, self._remarks, classes)
