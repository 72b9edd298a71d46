"""Scores and events for files and waveforms, from one run or the mean of several."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from .._core.files import PathLike
from .._core.progress import Progress
from ..data.audio.recordings import Recordings, find_recordings
from ..decoding.settings import Decoding, check_threshold
from ..errors import InputError, option
from ..models.run import SETTINGS_FILE, Run, load_run
from .averaged_runs import AveragedRuns
from .device import choose_device, scoring_precision
from .embeddings import Embeddings, check_embeddings_file, embed_files, embed_waveforms
from .results import Predictions, Summary, check_output_folder, nothing_readable
from .saving.ensemble_folder import read_ensemble
from .saving.group_results import GroupResults
from .saving.label_folder import check_format
from .saving.prediction_folder import predicted_into
from .streaming.ensemble import Ensemble
from .streaming.pipeline import Group, Pipeline, plan_groups
from .streaming.sources import score_waveforms

Audio = PathLike | Iterable[PathLike]
_RATE_OF_A_FILE = "sample_rate is for waveforms in one array or tensor; a file states its own"


def load_model(
    *runs: PathLike,
    device: str | torch.device | None = None,
    fused: bool = True,
    channel: int | None = None,
    precision: str = "fp32",
) -> "Predictor":
    """Loads a run, or several whose scores are averaged. Loading never executes code.

    Args:
        *runs: Run folders. That of a cross-validation stands for the runs of its folds, and that of an
            ensemble, or of `tune`, for its members with its own thresholds.
        device: Such as "cpu" or "cuda:1". By default a GPU, if there is one.
        fused: Whether the model uses this package's kernels, or stock PyTorch layers.
        channel: The one channel of the recordings to read, counted from 0. By default, as in training.
        precision: "fp32"; or "fp16" or "bf16", with which a GPU runs the model in 16 bits and also makes the
            features of files. A CPU uses float32.

    Returns:
        A predictor for files and waveforms.

    Example:
        >>> found = dcasefast.load_model("run").predict("recordings")
    """
    if not runs:
        raise InputError("load_model needs a run folder")
    chosen = choose_device(device)
    precision = scoring_precision(chosen, precision)
    members = [member for folder in runs for member in members_of(folder)]
    loaded = [_on_channel(run, channel) for folder in runs for run in _load_members(folder, fused)]
    decodings = [decoding or run.decoding for (_, decoding), run in zip(members, loaded, strict=True)]
    for (folder, _), run, decoding in zip(members, loaded, decodings, strict=True):
        for field in ("classes", "single_label", "audio_channels", "channel"):
            if getattr(run, field) != getattr(loaded[0], field):
                raise InputError(f"{members[0][0]} and {folder} cannot be averaged: their {field} differ")
        if len(decoding.thresholds) != len(run.classes):
            raise InputError(f"the ensemble's thresholds do not fit the classes of {folder}")
        run.model.to(chosen)
        run.precision = precision
    if len(runs) == 1 and (ensemble := read_ensemble(runs[0])):
        return Predictor(loaded, ensemble.decoding, ensemble.collar)
    return Predictor(loaded, Decoding.mean(decodings))


def _load_members(folder: PathLike, fused: bool) -> list[Run]:
    ensemble = read_ensemble(folder)
    channel = ensemble.channel if ensemble else None
    return [_on_channel(load_run(run, fused), channel) for run, _ in members_of(folder)]


def _on_channel(run: Run, channel: int | None) -> Run:
    return run if channel is None else dataclasses.replace(run, channel=channel)


def members_of(folder: PathLike) -> list[tuple[Path, Decoding | None]]:
    """The runs that a folder stands for, each with the decoding that replaces its own."""
    if ensemble := read_ensemble(folder):
        return [(run, ensemble.decoding) for member in ensemble.members for run in _folds_of(member)]
    return [(run, None) for run in _folds_of(Path(folder))]


def _folds_of(folder: Path) -> list[Path]:
    if (folder / SETTINGS_FILE).exists():
        return [folder]
    folds = {int(path.name[4:]): path for path in folder.glob("fold*") if path.name[4:].isdecimal()}
    return [folds[number] for number in sorted(folds)] or [folder]


class Predictor(AveragedRuns):
    """Scores audio. `load_model` makes one.

    Attributes:
        classes: The names of the classes, in the order of the scores.
        front_end: The log-mel settings of the run with the shortest steps.
        step_seconds: The time resolution of the events.
        thresholds: Each class's threshold.
    """

    def predict(
        self,
        audio: Audio | np.ndarray | torch.Tensor,
        out: PathLike | None = None,
        *,
        sample_rate: int | None = None,
        threshold: float | None = None,
        format: str = "tsv",
        keep_scores: bool = False,
        channel: int | None = None,
        overwrite: bool = False,
        progress: Progress | None = None,
    ) -> Predictions:
        """Scores recordings and finds the events in them.

        Args:
            audio: A folder, a file, a list of files, or (samples,) or (batch, samples) waveforms, which are
                named by position. For a run of several audio channels, those are the axis before the samples.
            out: A folder in which to save the results as well, as `predict_to` does.
            sample_rate: That of the waveforms, in Hz.
            threshold: The score that starts an event, in place of the run's own thresholds.
            format: "tsv"; "raven" or "audacity", which add a label file for each recording to `out`; or
                "raven-folder", which adds one Raven table for all of them.
            keep_scores: Whether `out` also gets the scores over time, for `load_scores` and for PSDS.
            channel: The one channel of the recordings to read, counted from 0. By default, as in training.
            overwrite: Whether to replace earlier results in `out`.
            progress: Called with the number of recordings done and their total.

        Returns:
            The scores and events. An unreadable file is listed in `failed`, unless no file can be read.

        Example:
            >>> found = model.predict(waveform, sample_rate=32000)
            >>> found.labels, found.events
        """
        check_threshold(threshold)
        check_format(format)
        predictor = self._reading(channel, audio)
        are_waveforms = isinstance(audio, np.ndarray | torch.Tensor)
        if format != "tsv" and (are_waveforms or out is None):
            raise InputError(f"the format {format!r} needs audio files and a folder `out`")
        if keep_scores and (are_waveforms or out is None):
            raise InputError(f"{option('keep_scores', True)} needs audio files and a folder `out`")
        decoding = self.decoding.with_threshold(threshold)
        if isinstance(audio, np.ndarray | torch.Tensor):
            if out is not None:
                check_output_folder(out, overwrite)
            finders = score_waveforms(Ensemble(self.runs), audio, sample_rate, lambda: self.finder(decoding))
            found = Predictions.join(
                GroupResults.of(finders, {}).predictions(self.classes), self.locates, self.collar
            )
            if progress:
                progress(len(found.filenames), len(found.filenames))
            if out is not None:
                found.save(out, overwrite)
            return found
        if sample_rate is not None:
            raise InputError(_RATE_OF_A_FILE)
        recordings = find_recordings(audio)
        if out is None:
            return predictor._from_files(recordings, decoding, progress)
        with predicted_into(
            Path(out), predictor, recordings, format, threshold, keep_scores, overwrite, progress
        ) as (
            job,
            _,
        ):
            return Predictions.join(job.parts(), self.locates, self.collar)

    def predict_to(
        self,
        audio: Audio,
        out: PathLike,
        *,
        threshold: float | None = None,
        format: str = "tsv",
        keep_scores: bool = False,
        channel: int | None = None,
        overwrite: bool = False,
        progress: Progress | None = None,
    ) -> Summary:
        """Writes scores and events to a folder, and keeps none of them in memory. The same call resumes.

        Args:
            audio: A folder, a file or a list of files.
            out: The folder for scores.csv, events.tsv and failed.csv.
            threshold: The score that starts an event, in place of the run's own thresholds.
            format: "tsv"; "raven" or "audacity", which add a label file for each recording to `out`; or
                "raven-folder", which adds one Raven table for all of them.
            keep_scores: Whether `out` also gets the scores over time, for `load_scores` and for PSDS.
            channel: The one channel of the recordings to read, counted from 0. By default, as in training.
            overwrite: Whether to replace finished results of another model, setting or set of recordings.
            progress: Called with the number of recordings done and their total.

        Returns:
            How many recordings were scored, and which failed.

        Example:
            >>> model.predict_to("recordings", "results", format="raven").failed
        """
        check_threshold(threshold)
        check_format(format)
        predictor, recordings = self._reading(channel, audio), find_recordings(audio)
        with predicted_into(
            Path(out), predictor, recordings, format, threshold, keep_scores, overwrite, progress
        ) as done:
            return done[1]

    def embed(
        self,
        audio: Audio | np.ndarray | torch.Tensor,
        out: PathLike | None = None,
        *,
        sample_rate: int | None = None,
        windows: bool = False,
        channel: int | None = None,
        overwrite: bool = False,
        progress: Progress | None = None,
    ) -> Embeddings:
        """A vector for each recording, from the model's last layer before the classes.

        Args:
            audio: As for `predict`.
            out: A .npz file in which to save the vectors as well.
            sample_rate: That of the waveforms, in Hz.
            windows: Whether each window of a recording gets a row of its own.
            channel: The one channel of the recordings to read, counted from 0. By default, as in training.
            overwrite: Whether to replace earlier embeddings in `out`.
            progress: Called with the number of recordings done and their total.

        Returns:
            The vectors, with each row's file name and times.

        Example:
            >>> vectors = model.embed("recordings").vectors
        """
        if len(self.runs) > 1:
            raise InputError(
                f"embeddings come from one run, and these are {len(self.runs)}: name one of them"
            )
        (run,) = self._reading(channel, audio).runs
        if out is not None:
            check_embeddings_file(out, overwrite)
        if not isinstance(audio, np.ndarray | torch.Tensor):
            if sample_rate is not None:
                raise InputError(_RATE_OF_A_FILE)
            found = embed_files(run, find_recordings(audio), windows, progress)
        else:
            found = embed_waveforms(run, audio, sample_rate, windows)
        if out is not None:
            check_embeddings_file(out, overwrite)  # another job may have taken the name meanwhile
            found.save(out)
        return found

    def _reading(self, channel: int | None, audio: object) -> "Predictor":
        """This predictor, on one channel of the files."""
        if channel is None:
            return self
        if isinstance(audio, np.ndarray | torch.Tensor):
            raise InputError(f"{option('channel')} is for files; pass the waveform of that channel alone")
        return Predictor([_on_channel(run, channel) for run in self.runs], self.decoding, self.collar)

    def _from_files(
        self, recordings: Recordings, decoding: Decoding, progress: Progress | None
    ) -> Predictions:
        pipeline = Pipeline(self.runs, recordings.root)

        def work(group: Group) -> GroupResults:
            return GroupResults.of(*pipeline.score(group, lambda: self.finder(decoding)))

        groups = pipeline.map_for_latency(work, plan_groups(recordings), progress)
        found = Predictions.join(
            (part for one in groups for part in one.predictions(self.classes)), self.locates, self.collar
        )
        if not found.filenames:
            raise nothing_readable(recordings, found.failed)
        return found
