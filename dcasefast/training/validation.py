"""How well a run scores clips that it does not train on."""

import numpy as np

from ..data.clips import ClipTable
from ..data.store import FeatureStore
from ..inference.scoring import score_features
from ..metrics import average_precision
from ..models.run import Run
from .targets import frame_targets

_CLIPS_AT_ONCE = 256


def validate(run: Run, table: ClipTable, store: FeatureStore, precision: str) -> dict[str, float]:
    """Accuracy for one class per clip; otherwise mean average precision, and for events frame F1 too."""
    clip_scores = []
    counts = np.zeros((2, len(table.classes)))  # frames that are both true and detected; either's total
    run.model.eval()
    for first in range(0, len(table), _CLIPS_AT_ONCE):
        part = table.select(np.arange(first, min(first + _CLIPS_AT_ONCE, len(table))))
        recordings = [store[filename] for filename in part.filenames]
        scores = score_features(run, recordings, precision)
        clip_scores += [score.clip for score in scores]
        if part.events is not None:
            lengths = np.array([len(features) for features in recordings])
            true = frame_targets(part, lengths, run.front_end.frame_rate) > 0
            frames = [score.at(np.arange(length)) for score, length in zip(scores, lengths, strict=True)]
            detected = np.concatenate(frames) >= run.decoding.thresholds
            counts += (true & detected).sum(0), true.sum(0) + detected.sum(0)
    run.model.train()

    predicted, present = np.stack(clip_scores), table.targets > 0
    if run.single_label:
        return {"accuracy": float(present[np.arange(len(table)), predicted.argmax(1)].mean())}
    metrics = {}
    if (occurs := present.any(0)).any():
        metrics["mean_average_precision"] = float(average_precision(present, predicted)[occurs].mean())
    if (occurs := counts[1] > 0).any():
        metrics["frame_f1"] = float(np.mean(2 * counts[0, occurs] / counts[1, occurs]))
    return metrics
