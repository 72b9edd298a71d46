"""Scores and events for files and waveforms, from one run or the mean of several."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from .. import _native
from ..data.audio import AudioError, AudioReader, check_sample_rate, resample_blocks
from ..data.directions import to_angles, to_vectors
from ..data.file_features import feature_blocks, waveform_features
from ..data.files import PathLike
from ..data.recordings import find_recordings
from ..errors import InputError
from ..models import DirectionCNN
from ..models.decoding import Decoding
from ..models.run import SETTINGS_FILE, Run, load_run
from .decoding import Detection, decode_events
from .device import choose_device
from .predictions import Event, Predictions, check_output_folder
from .scoring import Scores, score_features

# Files are decoded a group at a time on all cores, and then scored in batches.
_GROUP_FILES, _GROUP_BYTES = 64, 1 << 25


class _Recording(NamedTuple):
    filename: str
    features: np.ndarray
    duration: float
    remark: str | None = None


class Scored(NamedTuple):
    filename: str
    duration: float
    scores: Scores
    remark: str | None


def load_model(*runs: PathLike, device: str | torch.device | None = None, fused: bool = True) -> "Predictor":
    """A predictor for a run folder, or for the mean scores of several. It uses a GPU if there is one.

    The folder of a cross-validation stands for the runs of its folds.
    """
    if not runs:
        raise InputError("load_model needs a run folder")
    chosen = choose_device(device)
    runs = tuple(run for folder in runs for run in _folds_of(Path(folder)))
    loaded = [load_run(folder, fused) for folder in runs]
    for folder, run in zip(runs, loaded, strict=True):
        for field in ("classes", "single_label", "front_end", "audio_channels", "intensity"):
            if getattr(run, field) != getattr(loaded[0], field):
                raise InputError(
                    f"{Path(runs[0])} and {Path(folder)} cannot be averaged: their {field} differ"
                )
        run.model.to(chosen)
    return Predictor(loaded)


def _folds_of(folder: Path) -> list[Path]:
    folds = [] if (folder / SETTINGS_FILE).exists() else sorted(folder.glob("fold[0-9]"))
    return folds or [folder]


class Predictor:
    def __init__(self, runs: Sequence[Run], decoding: Decoding | None = None) -> None:
        self.runs = list(runs)
        self.decoding = decoding or Decoding.mean([run.decoding for run in runs])
        self.classes, self.front_end = runs[0].classes, runs[0].front_end
        self.locates = all(isinstance(run.model, DirectionCNN) for run in runs)

    def predict(
        self,
        audio: PathLike | Iterable[PathLike] | np.ndarray | torch.Tensor,
        out: PathLike | None = None,
        *,
        sample_rate: int | None = None,
        threshold: float | None = None,
        overwrite: bool = False,
        progress: Callable[[int, int], None] | None = None,
    ) -> Predictions:
        """Scores a folder, a file, a list of files, or (samples,) or (batch, samples) waveforms.

        Waveforms need their `sample_rate`, and are named by position; for a run of several audio channels
        those are the axis before the samples. `threshold` replaces the run's own for events. With `out`, the
        tables are saved there. An unreadable file is listed in `failed`, unless no file at all can be read.
        """
        if threshold is not None and not 0 < threshold <= 1:
            raise InputError(f"threshold must be above 0 and at most 1, got {threshold}")
        failed: dict[str, str] = {}
        if isinstance(audio, np.ndarray | torch.Tensor):
            waveforms = self._from_waveforms(audio, sample_rate)
            total, groups = len(waveforms), iter([waveforms])
        elif sample_rate is not None:
            raise InputError("sample_rate is for waveforms in one array or tensor; a file states its own")
        else:
            root, filenames = find_recordings(audio)
            total, groups = len(filenames), self._from_files(root, filenames, failed)
        if out is not None:
            check_output_folder(out, overwrite)

        found = Predictions(
            self.classes,
            [],
            np.empty((total, len(self.classes)), np.float32),
            [],
            failed,
            {},
            [] if self.locates else None,
        )
        for group in groups:
            for one in self._score_group(group):
                found.scores[len(found.filenames)] = one.scores.clip
                found.filenames.append(one.filename)
                events = self.detect(one, threshold)
                found.events += (
                    Event(one.filename, on, off, self.classes[label]) for on, off, label in events
                )
                if found.directions is not None:
                    found.directions += (self._direction(one.scores, event) for event in events)
                if one.remark:
                    found.remarks[one.filename] = one.remark
            if progress:
                progress(len(found.filenames) + len(failed), total)
        if len(failed) == total:
            filename, cause = next(iter(failed.items()))
            raise InputError(
                f"{root / filename}: {cause}" + " (nor can any other file be read)" * (total > 1)
            )
        found.scores = found.scores[: len(found.filenames)]
        if out is not None:
            found.save(out, overwrite)
        return found

    def score(self, features: Sequence[np.ndarray]) -> list[Scores]:
        """Clip and step scores for each (frames, channels, mels) array from the front end."""
        by_run = [score_features(run, features) for run in self.runs]
        return by_run[0] if len(by_run) == 1 else [_mean(scores) for scores in zip(*by_run, strict=True)]

    def score_files(self, root: Path, filenames: list[str], failed: dict[str, str]) -> Iterator[Scored]:
        """The scores of files under `root`, in order. Those that cannot be read go to `failed` instead."""
        for group in self._from_files(root, filenames, failed):
            yield from self._score_group(group)

    def _score_group(self, group: list[_Recording]) -> Iterator[Scored]:
        for one, scores in zip(group, self.score([one.features for one in group]), strict=True):
            yield Scored(one.filename, one.duration, scores, one.remark)

    @property
    def thresholds(self) -> np.ndarray:
        return self.decoding.thresholds

    def detect(self, scored: Scored, threshold: float | None = None) -> list[Detection]:
        """A recording's events. `threshold` replaces both of the runs' thresholds."""
        return decode_events(
            scored.scores.steps,
            scored.scores.frames_per_step / self.front_end.frame_rate,
            scored.duration,
            self.decoding.with_threshold(threshold),
        )

    def _direction(self, scores: Scores, event: Detection) -> tuple[float, float]:
        begin, end = (round(time * self.front_end.frame_rate) for time in (event.onset, event.offset))
        vectors = _vectors_at(scores, np.arange(begin, max(end, begin + 1), scores.frames_per_step))
        azimuth, elevation = to_angles(vectors[..., event.label].sum(0)).tolist()
        return azimuth, elevation

    def _from_waveforms(self, audio: np.ndarray | torch.Tensor, sample_rate: int | None) -> list[_Recording]:
        if sample_rate is None:
            raise InputError("a waveform needs its sample_rate")
        check_sample_rate(sample_rate)
        if isinstance(audio, torch.Tensor) and audio.is_floating_point():
            audio = audio.float()  # NumPy has no bfloat16
        waves = np.atleast_2d(audio.numpy(force=True) if isinstance(audio, torch.Tensor) else audio)
        if (channels := self.runs[0].audio_channels) > 1:
            if waves.ndim > 3 or waves.shape[-2] != channels or not waves.size:
                shape = f"({channels}, samples) or (batch, {channels}, samples)"
                raise InputError(f"this run's waveforms must be {shape}, got {tuple(audio.shape)}")
        elif waves.ndim != 2 or not 0 < len(waves) < waves.shape[1]:
            raise InputError(f"waveforms must be (samples,) or (batch, samples), got {tuple(audio.shape)}")
        if waves.dtype.kind != "f" and waves.dtype != np.int16:
            raise InputError(f"waveforms must be floats or int16, got {waves.dtype}")
        waves = waves.astype(np.float32) / (2**15 if waves.dtype == np.int16 else 1)
        settings, recordings = self.front_end, []
        for index, wave in enumerate(waves.reshape(-1, channels, waves.shape[-1])):
            if not np.isfinite(wave).all():
                raise InputError(f"waveform {index} holds NaN or infinity")
            blocks = resample_blocks([np.ascontiguousarray(wave.T)], sample_rate, settings.sample_rate)
            resampled = np.concatenate(list(blocks)).T
            if not settings.frame_count(resampled.shape[1]):
                raise InputError(f"waveform {index} is shorter than one frame")
            features = waveform_features(
                resampled if channels > 1 else resampled[0], settings, self.runs[0].intensity
            )
            if not np.isfinite(features).all():
                raise InputError(f"waveform {index} has samples so large that their power overflows")
            recordings.append(_Recording(str(index), features, wave.shape[1] / sample_rate))
        return recordings

    def _from_files(
        self, root: Path, filenames: list[str], failed: dict[str, str]
    ) -> Iterator[list[_Recording]]:
        channels, intensity = self.runs[0].audio_channels, self.runs[0].intensity

        def read(filename: str) -> _Recording | str:
            try:
                with AudioReader(root / filename, self.front_end.sample_rate, channels == 1) as reader:
                    if channels not in (1, reader.source_channels):
                        return f"the run takes {channels} channels, not {reader.source_channels}"
                    features = np.concatenate(list(feature_blocks(reader, self.front_end, intensity)))
            except AudioError as error:
                return error.cause
            return _Recording(
                filename, features, reader.source_samples_read / reader.source_rate, reader.remark
            )

        threads = _native.get_num_threads()
        with concurrent.futures.ThreadPoolExecutor(threads, "decode", _native.set_num_threads, (1,)) as pool:
            for group in _groups(root, filenames):
                results = dict(zip(group, pool.map(read, group), strict=True))
                failed |= {name: result for name, result in results.items() if isinstance(result, str)}
                yield [result for result in results.values() if not isinstance(result, str)]


def _groups(root: Path, filenames: list[str]) -> Iterator[list[str]]:
    group, size = [], 0
    for filename in filenames:
        group.append(filename)
        with contextlib.suppress(OSError):  # reading it will say what is wrong
            size += (root / filename).stat().st_size
        if len(group) == _GROUP_FILES or size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    yield group


def _mean(members: Sequence[Scores]) -> Scores:
    finest = min(members, key=lambda scores: scores.frames_per_step)
    frames = np.arange(len(finest.steps)) * finest.frames_per_step
    clip = np.mean([scores.clip for scores in members], 0)
    steps = np.mean([scores.at(frames) for scores in members], 0)
    if any(scores.angles is None for scores in members):
        return Scores(clip, steps, finest.frames_per_step)
    angles = to_angles(np.sum([_vectors_at(scores, frames) for scores in members], 0), 1)
    return Scores(clip, steps, finest.frames_per_step, angles)


def _vectors_at(scores: Scores, frames: np.ndarray) -> np.ndarray:
    """(frames, 3, classes): each direction, as long as its score."""
    assert scores.angles is not None
    return to_vectors(scores.angles[scores.steps_at(frames)], 1) * scores.at(frames)[:, None]
