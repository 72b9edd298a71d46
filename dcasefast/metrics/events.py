"""Event-based and segment-based F1 and error rate, over all clips at once."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ..data.clips import Events
from ..errors import InputError
from .figures import Report, by_class, defined_mean, note_on, ratio, rules_name
from .intervals import ROUNDING, checked_events, cut_at_ends, expand_ranges, sort_key, tracks
from .matching import first_come, match, most_pairs

COLLAR, OFFSET_SHARE, SEGMENT = 0.2, 0.2, 1.0
DESED_CLASSES = (
    *("Speech", "Dog", "Cat", "Alarm_bell_ringing", "Dishes", "Frying", "Blender", "Running_water"),
    *("Vacuum_cleaner", "Electric_shaver_toothbrush"),
)


@dataclasses.dataclass(frozen=True, eq=False)
class DetectionScores:
    """Counts of events or segments for each class, and the figures that follow from them."""

    hits: np.ndarray
    references: np.ndarray
    detections: np.ndarray
    substitutions: int = 0  # a miss and a false alarm at one time, which the micro error rate counts once
    left_out: np.ndarray | bool = False  # classes whose F1 the official scorer leaves undefined

    @property
    def precision(self) -> np.ndarray:
        return ratio(self.hits, self.detections)

    @property
    def recall(self) -> np.ndarray:
        return ratio(self.hits, self.references)

    @property
    def f1(self) -> np.ndarray:
        return np.where(self.left_out, np.nan, ratio(2 * self.hits, self.references + self.detections))

    @property
    def error_rate(self) -> np.ndarray:
        return ratio(self._errors, self.references)

    @property
    def macro_f1(self) -> float:
        return defined_mean(self.f1)

    @property
    def macro_error_rate(self) -> float:
        return defined_mean(self.error_rate)

    @property
    def micro_f1(self) -> float:
        return float(ratio(2 * self.hits.sum(), self.references.sum() + self.detections.sum()))

    @property
    def micro_error_rate(self) -> float:
        return float(ratio(self._errors.sum() - self.substitutions, self.references.sum()))

    @property
    def _errors(self) -> np.ndarray:
        return self.references + self.detections - 2 * self.hits


def event_scores(
    reference: Events,
    detections: Events,
    num_classes: int,
    collar: float = COLLAR,
    offset_share: float = OFFSET_SHARE,
    official: bool = False,
) -> DetectionScores:
    """Matches as many detections as possible, one to one, with reference events of their clip and class.

    Args:
        reference: The true events.
        detections: A system's events, with clips and classes numbered as in `reference`.
        num_classes: How many classes there are.
        collar: The seconds by which an onset or an offset may be off.
        offset_share: An offset may also be off by this share of the reference event's length.
        official: Copies sed_eval's arithmetic, and leaves out the classes that it does.

    Returns:
        The counts for each class, with `f1`, `macro_f1`, `micro_f1` and the error rates.

    Example:
        ```python
        true = Events(clip=[0], onset=[1.0], offset=[2.0], label=[0])
        found = Events(clip=[0], onset=[1.1], offset=[2.1], label=[0])
        event_scores(true, found, num_classes=1).macro_f1  # 1.0
        ```
    """
    check_collar(collar, offset_share)
    reference = checked_events(reference, num_classes, "reference")
    detections = checked_events(detections, num_classes, "detections")
    hit, _, substitutions = match_events(reference, detections, collar, offset_share, official)
    hits, references, detected = (
        np.bincount(labels, minlength=num_classes)
        for labels in (reference.label[hit], reference.label, detections.label)
    )
    return DetectionScores(hits, references, detected, substitutions, official and references == 0)


def check_collar(collar: float, offset_share: float = OFFSET_SHARE) -> None:
    for name, value in ("collar", collar), ("offset share", offset_share):
        if not 0 <= value < math.inf:
            raise InputError(f"the {name} must be 0 or more, got {value:g}")


def match_events(
    reference: Events,
    detections: Events,
    collar: float,
    offset_share: float = OFFSET_SHARE,
    official: bool = False,
) -> tuple[np.ndarray, np.ndarray, int]:
    """The rows of the references that are hit and of the detections that hit them, and the substitutions."""
    true, found = _pairs_in_time(reference, detections, collar, offset_share, 0 if official else ROUNDING)
    same = reference.label[true] == detections.label[found]
    right, hit = match(found[same], true[same], most_pairs)
    left_over = ~np.isin(true, hit) & ~np.isin(found, right)
    return hit, right, len(match(true[left_over], found[left_over], first_come)[0])


def _pairs_in_time(
    reference: Events, detections: Events, collar: float, offset_share: float, slack: float
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of references and detections of any class whose times fit, in order of those rows."""
    onsets = sort_key(detections.clip, detections.onset)
    order = np.argsort(onsets, kind="stable")
    onsets, reach = onsets[order], collar + 1e-6  # generous, since the test below decides
    true, position = expand_ranges(
        np.searchsorted(onsets, sort_key(reference.clip, reference.onset - reach)),
        np.searchsorted(onsets, sort_key(reference.clip, reference.onset + reach), "right"),
    )
    found = order[position]
    offset_collar = np.maximum(collar, offset_share * (reference.offset - reference.onset))
    fits = np.abs(reference.onset[true] - detections.onset[found]) <= collar + slack
    fits &= np.abs(reference.offset[true] - detections.offset[found]) <= offset_collar[true] + slack
    return np.divmod(np.sort((true * len(order) + found)[fits]), max(len(order), 1))


def segment_scores(
    reference: Events, detections: Events, num_classes: int, segment: float = SEGMENT, official: bool = False
) -> DetectionScores:
    """Compares which classes sound in each `segment` seconds. Long clips cost no more than short ones.

    Args:
        reference: The true events.
        detections: A system's events, with clips and classes numbered as in `reference`.
        num_classes: How many classes there are.
        segment: The seconds in a segment.
        official: Copies sed_eval's arithmetic, and leaves out the classes that it does.

    Returns:
        The counts for each class, with `f1`, `macro_f1`, `micro_f1` and the error rates.

    Example:
        ```python
        segment_scores(true, found, num_classes=10, segment=1.0).micro_error_rate
        ```
    """
    if not 1e-6 <= segment < math.inf:
        raise InputError(f"the segment must be a microsecond or longer, got {segment:g} s")
    reference = checked_events(reference, num_classes, "reference")
    detections = checked_events(detections, num_classes, "detections")
    both = Events(*map(np.concatenate, zip(reference, detections, strict=True)))
    start, stop = segments_covered(both.onset, both.offset, segment, 0 if official else ROUNDING)
    pieces = cut_at_ends(tracks(both, num_classes), start, stop, np.arange(len(start)) < len(reference.clip))

    clip, label = np.divmod(pieces.group, max(num_classes, 1))
    true, found, length = pieces.first > 0, pieces.second > 0, pieces.stop - pieces.start
    hits, references, detected = (
        np.bincount(label, length * counted, num_classes) for counted in (true & found, true, found)
    )
    wrong = true != found
    errors = cut_at_ends(clip[wrong], pieces.start[wrong], pieces.stop[wrong], true[wrong])
    substitutions = int(np.sum(np.minimum(errors.first, errors.second) * (errors.stop - errors.start)))
    left_out = official and (references == 0) | (detected == 0)
    return DetectionScores(hits, references, detected, substitutions, left_out)


def segments_covered(
    onset: np.ndarray, offset: np.ndarray, segment: float, slack: float = ROUNDING
) -> tuple[np.ndarray, np.ndarray]:
    """Each event's first segment, and the one after its last."""
    start = np.floor((onset + slack) / segment)
    return start, np.maximum(start, np.ceil((offset - slack) / segment))


def event_report(
    reference: Events,
    detections: Events,
    classes: Sequence[str],
    collar: float = COLLAR,
    segment: float = SEGMENT,
    official: bool = False,
) -> Report:
    """Event-based and segment-based F1 and error rates.

    Args:
        reference: The true events.
        detections: A system's events, with clips and classes numbered as in `reference`.
        classes: The classes' names.
        collar: The seconds by which an onset or an offset may be off.
        segment: The seconds in a segment.
        official: Copies sed_eval's arithmetic, and leaves out the classes that it does.

    Returns:
        The macro and micro figures, and those of each class.

    Example:
        ```python
        event_report(true, found, ["cat", "dog"]).metrics["event_f1_macro"]
        ```
    """
    events = event_scores(reference, detections, len(classes), collar, official=official)
    segments = segment_scores(reference, detections, len(classes), segment, official)
    report = Report(
        rules_name(official),
        {},
        by_class(
            classes,
            events=events.references,
            detections=events.detections,
            event_precision=events.precision,
            event_recall=events.recall,
        ),
        {"collar": collar, "offset_share": OFFSET_SHARE, "segment": segment},
    )
    for kind, scores in ("event", events), ("segment", segments):
        report.metrics |= {
            f"{kind}_f1_macro": scores.macro_f1,
            f"{kind}_f1_micro": scores.micro_f1,
            f"{kind}_error_rate_macro": scores.macro_error_rate,
            f"{kind}_error_rate_micro": scores.micro_error_rate,
        }
        columns = {f"{kind}_f1": scores.f1, f"{kind}_error_rate": scores.error_rate}
        report.per_class |= by_class(classes, **columns)

    present, detected = events.references > 0, events.detections > 0
    missed = "event F1 is 0, and they leave the mean segment F1" if official else "F1 is 0"
    invented = "they leave the class means" if official else "F1 is 0 and the error rate is undefined"
    report.notes += note_on(classes, present & ~detected, f"Classes never detected; {missed}")
    report.notes += note_on(classes, ~present & detected, f"Classes with only false alarms; {invented}")
    report.notes += note_on(classes, ~present & ~detected, "Classes without events leave the class means")
    return report
