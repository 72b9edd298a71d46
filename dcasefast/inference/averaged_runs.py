"""One run, or the mean of several, as a model that scores features and files."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from .._core.progress import Progress
from ..data.audio.recordings import Recordings
from ..data.clips import Events
from ..decoding.kept_scores import KeptRecording, KeptSteps, ScoreFile
from ..decoding.settings import Decoding
from ..errors import InputError
from ..models import DirectionCNN
from ..models.run import Run, run_settings
from .decoding import decode_events
from .scores import Collector, RecordingScores, S
from .streaming.ensemble import front_ends, mean_into, step_length
from .streaming.event_finder import EventFinder, ScoreKeeper
from .streaming.pipeline import Pipeline, plan_groups
from .streaming.scoring import score_features


class AveragedRuns:
    """Its steps and its `front_end` are those of the run with the shortest steps."""

    def __init__(
        self, runs: Sequence[Run], decoding: Decoding | None = None, collar: float | None = None
    ) -> None:
        self.runs = list(runs)
        self.collar = collar or max((run.collar for run in runs if run.collar), default=None)
        self.decoding = decoding or Decoding.mean([run.decoding for run in runs])
        finest = min(runs, key=step_length)
        self.classes, self.front_end = finest.classes, finest.front_end
        self.channel = finest.channel
        self.has_background = any(run.has_background for run in runs)
        self.frames_per_step = finest.model.frames_per_step
        self.step_seconds = self.frames_per_step / self.front_end.frame_rate
        self.locates = all(isinstance(run.model, DirectionCNN) for run in runs)

    @property
    def thresholds(self) -> np.ndarray:
        return self.decoding.thresholds

    @property
    def identity(self) -> str:
        """A SHA-256 of all that the scores depend on: the runs' weights and settings, but no thresholds."""
        digest = hashlib.sha256()
        for run in self.runs:
            settings = run_settings(run) | {"version": None, "decoding": None}
            del settings["collar"]
            if run.precision != "fp32":
                settings["precision"] = run.precision
            digest.update(json.dumps(settings).encode())
            for _, tensor in sorted(run.model.state_dict().items()):
                digest.update(tensor.cpu().contiguous().numpy())
        return digest.hexdigest()

    def score(self, features: Sequence[np.ndarray]) -> list[RecordingScores]:
        """Clip and step scores for each (frames, channels, mels) array from the runs' common front end."""
        if len(front_ends(self.runs)) > 1:
            raise InputError("these runs have different front ends, so they score audio and not features")
        by_run = [score_features(run, features) for run in self.runs]
        return [self.mean(scores) for scores in zip(*by_run, strict=True)]

    def mean(self, members: Sequence[RecordingScores]) -> RecordingScores:
        """The mean of each run's scores for one recording."""
        mean, first = Collector(), members[0]
        mean.filename, mean.duration, mean.remark = first.filename, first.duration, first.remark
        for sink, scores in zip(mean_into(mean, list(map(step_length, self.runs))), members, strict=True):
            steps = scores.steps[:, None]
            sink.push(steps if scores.angles is None else np.concatenate([steps, scores.angles], 1))
            sink.finish(scores.clip)
        return mean.scores(self.step_seconds)

    def score_files(
        self, root: Path, filenames: list[str], failed: dict[str, str]
    ) -> Iterator[RecordingScores]:
        """The scores of files under `root`, in order. Those that cannot be read go to `failed` instead."""
        return (sink.scores(self.step_seconds) for sink in self._sinks(root, filenames, failed, Collector))

    def _sinks(
        self, root: Path, filenames: list[str], failed: dict[str, str], new_sink: Callable[[], S]
    ) -> Iterator[S]:
        pipeline, groups = Pipeline(self.runs, root), plan_groups(Recordings(root, filenames))
        for sinks, unread in pipeline.map_for_latency(lambda group: pipeline.score(group, new_sink), groups):
            failed |= unread
            yield from sinks

    def score_all(self, recordings: Recordings, progress: Progress | None) -> list[RecordingScores]:
        """For a figure or a search that needs every recording, so one that cannot be read is an error."""
        return [sink.scores(self.step_seconds) for sink in self._all_sinks(recordings, Collector, progress)]

    def keep_all(
        self, recordings: Recordings, file: ScoreFile, progress: Progress | None
    ) -> list[KeptRecording]:
        """As `score_all`, with the scores over time in `file` and not in memory."""
        return [sink.kept() for sink in self._all_sinks(recordings, lambda: self.keeper(file), progress)]

    def _all_sinks(
        self, recordings: Recordings, new_sink: Callable[[], S], progress: Progress | None
    ) -> Iterator[S]:
        failed = dict[str, str]()
        for done, sink in enumerate(self._sinks(*recordings, failed, new_sink), 1):
            if failed:
                break
            yield sink
            if progress:
                progress(done, len(recordings.filenames))
        for filename, cause in failed.items():
            raise InputError(f"{recordings.root / filename}: {cause}; nothing is lost: mend it and try again")

    def detect(self, scores: RecordingScores, threshold: float | None = None) -> Events:
        """A recording's events. `threshold` replaces both of the runs' thresholds."""
        return decode_events(scores, self.decoding.with_threshold(threshold))

    def finder(self, decoding: Decoding | None) -> EventFinder:
        """A sink for one recording's scores."""
        return EventFinder(decoding, self.frames_per_step, self.front_end.frame_rate)

    def keeper(self, file: ScoreFile, decoding: Decoding | None = None) -> ScoreKeeper:
        """A sink that also writes them to `file`."""
        steps = KeptSteps(file, len(self.classes))
        return ScoreKeeper(steps, decoding, self.frames_per_step, self.front_end.frame_rate)
