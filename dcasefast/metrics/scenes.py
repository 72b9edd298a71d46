"""Scores of one class per clip: accuracy by class, by recording device, and for known and unknown scenes."""

import re
from collections.abc import Sequence

import numpy as np

from ..errors import InputError
from .figures import Report, by_class, defined_mean, ratio, rules_name

UNKNOWN = "unknown"
SCENE_CLASSES = (
    *("airport", "shopping_mall", "metro_station", "street_pedestrian", "public_square"),
    *("street_traffic", "tram", "bus", "metro", "park"),
)


def device_of(filename: str) -> str:
    """The device in a name such as audio/bus-lyon-1001-40001-a.wav."""
    if not (found := re.search(r"-([a-z]\d?)(\.\w+)?$", filename.lower())):
        raise InputError(f"{filename!r} names no device; task 1B's names end like '-b.wav'")
    return found[1]


def scene_report(
    true: Sequence[str],
    predicted: Sequence[str],
    devices: Sequence[str] | None = None,
    open_set: bool = False,
    official: bool = False,
) -> Report:
    """The accuracy of one label for each clip.

    Args:
        true: Each clip's class.
        predicted: The class that a system chose for each.
        devices: Each clip's recording device, for an accuracy on each device.
        open_set: Adds a figure in which the class `unknown` weighs as much as all the others.
        official: Marks the report as a challenge's. The figures are the same.

    Returns:
        The accuracy, each class's recall, and their mean.

    Example:
        ```python
        scene_report(["bus", "park"], ["bus", "tram"]).metrics["accuracy"]  # 0.5
        ```
    """
    if len(true) != len(predicted) or (devices is not None and len(devices) != len(true)):
        raise InputError(
            f"each of the {len(true)} clips needs one predicted label, and one device if any has"
        )
    names, label = np.unique(np.asarray(true, str), return_inverse=True)
    classes, right = names.tolist(), np.asarray(true, str) == np.asarray(predicted, str)

    def recalls(clips: np.ndarray | slice) -> np.ndarray:
        return ratio(
            np.bincount(label[clips], right[clips], len(names)),
            np.bincount(label[clips], minlength=len(names)),
        )

    recall = recalls(slice(None))
    metrics = {"accuracy": defined_mean(right), "class_averaged_accuracy": defined_mean(recall)}
    report = Report(
        rules_name(official), metrics, by_class(classes, clips=np.bincount(label), accuracy=recall)
    )
    if devices is not None:
        for device in sorted(set(devices)):
            on_device = recalls(np.asarray(devices) == device)
            metrics[f"accuracy_device_{device}"] = defined_mean(on_device)
            report.per_class |= by_class(classes, **{f"accuracy_device_{device}": on_device})
        if {"b", "c"} <= set(devices):
            metrics["accuracy_devices_b_c"] = (
                metrics["accuracy_device_b"] + metrics["accuracy_device_c"]
            ) / 2
        else:
            report.notes.append("The ranking figure, the mean of devices b and c, needs clips from both")
    if open_set:
        known, unknown = defined_mean(recall[names != UNKNOWN]), defined_mean(recall[names == UNKNOWN])
        metrics |= {
            "accuracy_known": known,
            "accuracy_unknown": unknown,
            "open_set_accuracy": (known + unknown) / 2,
        }
        if np.isnan(known + unknown):
            report.notes.append("The open-set accuracy needs both known and unknown clips in the reference")
    return report
