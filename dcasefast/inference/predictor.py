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
from ..data.file_features import feature_blocks
from ..data.files import PathLike
from ..data.recordings import find_recordings
from ..errors import InputError
from ..features import logmel
from ..models.run import Run, load_run
from .decoding import decode_events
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


def load_model(*runs: PathLike, device: str | torch.device | None = None, fused: bool = True) -> "Predictor":
    """A predictor for a run folder, or for the mean scores of several. It uses a GPU if there is one."""
    if not runs:
        raise InputError("load_model needs a run folder")
    chosen = choose_device(device)
    loaded = [load_run(folder, fused) for folder in runs]
    for folder, run in zip(runs, loaded, strict=True):
        for field in ("classes", "single_label", "front_end"):
            if getattr(run, field) != getattr(loaded[0], field):
                raise InputError(
                    f"{Path(runs[0])} and {Path(folder)} cannot be averaged: their {field} differ"
                )
        run.model.to(chosen)
    return Predictor(loaded)


class Predictor:
    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = list(runs)
        self.classes, self.front_end = runs[0].classes, runs[0].front_end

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

        Waveforms need their `sample_rate`, and are named by position. `threshold` replaces the run's own for
        events. With `out`, the tables are saved there. An unreadable file is listed in `failed`, unless no
        file at all can be read.
        """
        if threshold is not None and not 0 < threshold <= 1:
            raise InputError(f"threshold must be above 0 and at most 1, got {threshold}")
        failed: dict[str, str] = {}
        if isinstance(audio, np.ndarray | torch.Tensor):
            waveforms = self._from_waveforms(audio, sample_rate)
            total, groups = len(waveforms), iter([waveforms])
        elif sample_rate is not None:
            raise InputError("sample_rate is for waveforms; a file states its own")
        else:
            root, filenames = find_recordings(audio)
            total, groups = len(filenames), self._from_files(root, filenames, failed)
        if out is not None:
            check_output_folder(out, overwrite)

        found = Predictions(
            self.classes, [], np.empty((total, len(self.classes)), np.float32), [], failed, {}
        )
        for group in groups:
            for recording, scores in zip(group, self.score([one.features for one in group]), strict=True):
                found.scores[len(found.filenames)] = scores.clip
                found.filenames.append(recording.filename)
                found.events += self._events(recording, scores, threshold)
                if recording.remark:
                    found.remarks[recording.filename] = recording.remark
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

    def _events(self, recording: _Recording, scores: Scores, threshold: float | None) -> list[Event]:
        thresholds = threshold or np.mean([run.thresholds for run in self.runs], 0)
        step_seconds = scores.frames_per_step / self.front_end.frame_rate
        max_gap = max(run.max_gap_seconds for run in self.runs)
        detections = decode_events(scores.steps, step_seconds, recording.duration, thresholds, max_gap)
        return [
            Event(recording.filename, onset, offset, self.classes[label])
            for onset, offset, label in detections
        ]

    def _from_waveforms(self, audio: np.ndarray | torch.Tensor, sample_rate: int | None) -> list[_Recording]:
        if sample_rate is None:
            raise InputError("a waveform needs its sample_rate")
        check_sample_rate(sample_rate)
        waves = np.atleast_2d(audio.numpy(force=True) if isinstance(audio, torch.Tensor) else audio)
        if waves.ndim != 2 or not 0 < len(waves) < waves.shape[1]:
            raise InputError(f"waveforms must be (samples,) or (batch, samples), got {tuple(audio.shape)}")
        if waves.dtype.kind != "f" and waves.dtype != np.int16:
            raise InputError(f"waveforms must be floats or int16, got {waves.dtype}")
        waves = waves.astype(np.float32) / (2**15 if waves.dtype == np.int16 else 1)
        settings, recordings = self.front_end, []
        for index, wave in enumerate(waves):
            if not np.isfinite(wave).all():
                raise InputError(f"waveform {index} holds NaN or infinity")
            resampled = np.concatenate(
                list(resample_blocks([wave[:, None]], sample_rate, settings.sample_rate))
            )[:, 0]
            if not (frames := settings.frame_count(len(resampled))):
                raise InputError(f"waveform {index} is shorter than one frame")
            features = logmel(resampled, settings).reshape(-1, frames, settings.n_mels).swapaxes(0, 1)
            recordings.append(_Recording(str(index), features, len(wave) / sample_rate))
        return recordings

    def _from_files(
        self, root: Path, filenames: list[str], failed: dict[str, str]
    ) -> Iterator[list[_Recording]]:
        def read(filename: str) -> _Recording | str:
            try:
                with AudioReader(root / filename, self.front_end.sample_rate, True) as reader:
                    features = np.concatenate(list(feature_blocks(reader, self.front_end)))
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
    return Scores(clip, np.mean([scores.at(frames) for scores in members], 0), finest.frames_per_step)
