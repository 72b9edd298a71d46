"""The text that sed_eval prints, with the settings of DCASE task 4."""

import warnings
from collections.abc import Sequence
from typing import Any

from ..data.clips import Events
from ..errors import InputError, option
from .events import COLLAR, OFFSET_SHARE, SEGMENT

EventLists = list[list[dict[str, Any]]]


def event_lists(events: Events, classes: Sequence[str], clips: int) -> EventLists:
    """Each clip's events, as sed_eval takes them."""
    lists: EventLists = [[] for _ in range(clips)]
    for clip, onset, offset, label in zip(*(column.tolist() for column in events), strict=True):
        lists[clip].append({"onset": onset, "offset": offset, "event_label": classes[label]})
    return lists


def sed_eval_scorers(
    classes: Sequence[str], collar: float = COLLAR, segment: float = SEGMENT
) -> tuple[Any, Any]:
    """sed_eval's event scorer and its segment scorer, with nothing scored yet."""
    try:
        with warnings.catch_warnings(action="ignore"):  # dcase_util's use of pkg_resources
            from sed_eval.sound_event import EventBasedMetrics, SegmentBasedMetrics
    except ImportError as error:
        raise InputError(
            f"{option('sed_eval', True)} needs sed_eval ({error}): pip install sed_eval 'setuptools<81'"
        ) from error
    if collar <= 0:
        raise InputError("sed_eval needs a collar above 0")
    events = EventBasedMetrics(
        list(classes),
        t_collar=float(collar),
        percentage_of_length=OFFSET_SHARE,
        empty_system_output_handling="zero_score",
    )
    return events, SegmentBasedMetrics(list(classes), time_resolution=float(segment))


def sed_eval_report(
    reference: Events, detections: Events, classes: Sequence[str], clips: int, collar: float, segment: float
) -> str:
    occurring = sorted({classes[label] for label in (*reference.label, *detections.label)})
    if not occurring:
        raise InputError("sed_eval has nothing to report, as neither table has an event")
    scorers = sed_eval_scorers(occurring, collar, segment)
    for true, found in zip(
        *(event_lists(events, classes, clips) for events in (reference, detections)), strict=True
    ):
        for scorer in scorers:
            scorer.evaluate(true, found)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # means of nothing but NaN
        return "\n".join(map(str, scorers))
