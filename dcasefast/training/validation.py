"""How well a run scores clips that it does not train on."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..data.clips import ClipTable
from ..data.store import FeatureStore
from ..inference.decoding import detect_all
from ..inference.scores import RecordingScores
from ..inference.streaming.scoring import frame_groups, score_stored
from ..metrics.events import COLLAR, DetectionScores, event_scores
from ..metrics.tagging import average_precision
from ..models.run import Run
from .batches.targets import frame_targets


def timed_scores(
    run: Run, filenames: Sequence[str], store: FeatureStore, precision: str
) -> Iterator[RecordingScores]:
    """The scores of stored recordings, from a model that is being trained."""
    run.model.eval()
    yield from score_stored(run, store, filenames, precision)
    run.model.train()


def validate(
    run: Run, table: ClipTable, store: FeatureStore, precision: str, collar: float = COLLAR
) -> dict[str, float]:
    """Accuracy for one class per clip; otherwise mean average precision, and for events two F1s too."""
    clip_scores = []
    # Hits, references and detections.
    of_frames, of_events = np.zeros((2, 3, len(table.classes)))
    for rows in frame_groups(store.lengths(table.filenames)):
        part = table.select(rows)
        scores = list(timed_scores(run, part.filenames, store, precision))
        clip_scores += [one.clip for one in scores]
        if part.events is not None:
            of_frames += _count_frames(run, part, store.lengths(part.filenames), scores)
            found = event_scores(part.events, detect_all(scores, run.decoding), len(table.classes), collar)
            of_events += found.hits, found.references, found.detections

    predicted, present = np.stack(clip_scores), table.targets > 0
    if run.single_label:
        return {"accuracy": float(present[np.arange(len(table)), predicted.argmax(1)].mean())}
    metrics = {}
    if (occurs := present.any(0)).any():
        metrics["mean_average_precision"] = float(average_precision(present, predicted)[occurs].mean())
    for name, counts in (("frame_f1", of_frames), ("event_f1", of_events)):
        if counts.any():
            metrics[name] = DetectionScores(*counts).macro_f1
    return metrics


def _count_frames(
    run: Run, table: ClipTable, lengths: np.ndarray, scores: list[RecordingScores]
) -> np.ndarray:
    true = frame_targets(table, lengths, run.front_end.frame_rate) > 0
    steps = (np.arange(length) // run.model.frames_per_step for length in lengths)
    active = (one.steps >= run.decoding.thresholds for one in scores)
    detected = np.concatenate([own.take(at, 0, mode="clip") for own, at in zip(active, steps, strict=True)])
    return np.stack([(true & detected).sum(0), true.sum(0), detected.sum(0)])
