"""The rows of the tables in Kong et al. (arXiv 1904.03476), with the figures published there, and Wang's."""

import math
from collections.abc import Mapping
from typing import NamedTuple

BASELINE = "official baseline"
MODELS = ("cnn5-avg", "cnn9-avg", "cnn9-max", "cnn13-avg")


class Row(NamedTuple):
    label: str
    metric: str
    figures: tuple[float, ...]  # of the official baseline, then of MODELS
    options: Mapping[str, str] = {}  # of the task, where the paper trains it in several ways
    charted: bool = False

    def published(self, system: str) -> float:
        return dict(zip((BASELINE, *MODELS), self.figures, strict=False)).get(system, math.nan)


def _lwlrap(scored: str, trained: str, *figures: float) -> Row:
    label = f"lwlrap on {scored} clips, trained on {trained}"
    return Row(
        label, f"{scored}_lwlrap", (math.nan, *figures), {"train_on": trained}, scored == trained == "curated"
    )


def _urban(level: str, label: str, *figures: float) -> Row:
    metric = f"{level}_{label.lower().replace(' ', '_')}"
    return Row(f"{level.title()} {label}", metric, figures, {"level": level}, label == "micro AUPRC")


# By the recipe that follows the paper. All are on development data.
ROWS: Mapping[str, tuple[Row, ...]] = {
    "dcase2019-task1a": (
        Row("Accuracy", "class_averaged_accuracy", (0.625, 0.698, 0.703, 0.686, 0.614), charted=True),
    ),
    "dcase2019-task1b": (
        Row("Accuracy, device a", "accuracy_device_a", (0.619, 0.691, 0.686, 0.673, 0.658)),
        Row("Accuracy, device b", "accuracy_device_b", (0.396, 0.456, 0.533, 0.526, 0.448)),
        Row("Accuracy, device c", "accuracy_device_c", (0.431, 0.522, 0.548, 0.567, 0.498)),
        Row(
            "Accuracy, mean of b and c",
            "accuracy_devices_b_c",
            (0.414, 0.489, 0.541, 0.547, 0.473),
            charted=True,
        ),
    ),
    "dcase2019-task1c": (
        Row("Accuracy, known", "accuracy_known", (0.542, 0.581, 0.596, 0.569, 0.616)),
        Row("Accuracy, unknown", "accuracy_unknown", (0.431, 0.481, 0.432, 0.487, 0.249)),
        Row("Open-set accuracy", "open_set_accuracy", (0.487, 0.531, 0.514, 0.528, 0.433), charted=True),
    ),
    "dcase2019-task2": (
        _lwlrap("curated", "curated", 0.806, 0.822, 0.815, 0.768),
        _lwlrap("curated", "noisy", 0.393, 0.420, 0.401, 0.387),
        _lwlrap("curated", "both", 0.669, 0.714, 0.707, 0.686),
        _lwlrap("noisy", "curated", 0.246, 0.261, 0.256, 0.215),
        _lwlrap("noisy", "noisy", 0.613, 0.629, 0.620, 0.592),
        _lwlrap("noisy", "both", 0.616, 0.635, 0.629, 0.601),
    ),
    "dcase2019-task3": (
        Row("Error rate", "error_rate", (0.34, 0.33, 0.32, 0.34, 0.42)),
        Row("F1", "f1", (0.799, 0.807, 0.805, 0.794, 0.728)),
        Row("DOA error, degrees", "doa_error", (28.5, 54.4, 44.0, 45.6, 42.8)),
        Row("Frame recall", "frame_recall", (0.854, 0.770, 0.771, 0.763, 0.714)),
        Row("SELD score (lower is better)", "seld_score", (0.211, 0.263, 0.248, 0.260, 0.303), charted=True),
    ),
    "dcase2019-task4": (
        Row("Event F1", "event_f1_macro", (0.235, 0.180, 0.200, 0.241, 0.170), charted=True),
        Row("Segment F1", "segment_f1_macro", (0.547, 0.599, 0.586, 0.630, 0.583)),
        Row("mAP", "mean_average_precision", (math.nan, 0.765, 0.778, 0.791, 0.740)),
    ),
    "dcase2019-task5": (
        _urban("fine", "micro AUPRC", 0.672, 0.659, 0.672, 0.668, 0.637),
        _urban("fine", "micro F1", 0.502, 0.395, 0.371, 0.337, 0.368),
        _urban("fine", "macro AUPRC", 0.427, 0.451, 0.433, 0.457, 0.428),
        _urban("coarse", "micro AUPRC", 0.742, 0.765, 0.782, 0.765, 0.742),
        _urban("coarse", "micro F1", 0.507, 0.552, 0.519, 0.493, 0.491),
        _urban("coarse", "macro AUPRC", 0.530, 0.570, 0.628, 0.555, 0.333),
    ),
}

CAVEATS: Mapping[str, str] = {
    "dcase2019-task3": "The baseline trains on two splits and Kong on three. Its SELD score is derived.",
    "dcase2019-task4": "Kong's segments last 0.2 s; ours and the baseline's last 1 s. His event F1 leaves "
    "out classes that are never detected, and his validation labels predate their correction.",
    "dcase2019-task5": "The baseline's coarse figures are those of its fine model.",
}

# Wang et al., DCASE 2018 task 4, on the 288 test clips. F1 is in percent, as they print it.
WANG_MEANS: Mapping[str, Mapping[str, float]] = {
    "120-steps": {"event_f1": 22.05, "event_error_rate": 1.38},
    "128-steps": {"event_f1": 21.98, "event_error_rate": 1.42},
    "240-steps": {"event_f1": 20.12, "event_error_rate": 1.51},
    "256-steps": {"event_f1": 20.35, "event_error_rate": 1.51},
}
# At 120 steps, for the classes whose figure we have.
WANG_CLASS_F1: Mapping[str, float] = {
    "Speech": 3.4,
    "Dog": 0.0,
    "Cat": 0.0,
    "Dishes": 0.0,
    "Frying": 46.7,
    "Vacuum_cleaner": 58.4,
    "Electric_shaver_toothbrush": 57.8,
}
WANG_BASELINE_F1 = 14.06
