"""Sheets of reviewed detections beside each other, and beside labels that cover whole recordings."""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from ...errors import InputError, option, warn
from ..clips import ClipTable, Events

ANNOTATION_STANDS = "the recording has labels with times, which stand; this verdict is left out"


def merge_reviews(tables: Sequence[ClipTable], annotated: Collection[str], origin: str) -> ClipTable | None:
    """One table of the reviewed clips of tables with the same classes, or None if there are none.

    Verdicts on the `annotated` recordings are left out. A verdict that is given twice counts once.
    """
    parts = [table.select(table.reviewed) for table in tables]
    if twice := {name for part in parts for name in part.filenames if name in annotated}:
        warn(
            f"{len(twice)} reviewed recordings, such as {min(twice)}, also have labels with times. Those "
            "stand, and the verdicts are left out"
        )
    parts = [kept for part in parts if len(kept := part.without_files(twice))]
    if not parts:
        return None
    filenames = list(dict.fromkeys(name for part in parts for name in part.filenames))
    row_of = {name: row for row, name in enumerate(filenames)}
    rows = [np.array([row_of[name] for name in part.filenames]) for part in parts]
    accepted = _distinct([part.accepted for part in parts], rows)
    rejected = _distinct([part.rejected or Events.join([]) for part in parts], rows)
    classes = parts[0].classes
    for clip, onset, _, label in {*zip(*accepted, strict=True)} & {*zip(*rejected, strict=True)}:
        raise InputError(
            f"{origin}: {classes[label]!r} at {onset:g} s in {filenames[clip]!r} is both accepted and "
            "rejected; keep one verdict"
        )
    targets = np.zeros((len(filenames), len(classes)), np.float32)
    targets[accepted.clip, accepted.label] = 1
    return ClipTable(
        filenames,
        classes,
        targets,
        np.zeros(len(filenames), bool),
        accepted,
        _per_clip([part.folds for part in parts], rows, len(filenames)),
        _per_clip([part.groups for part in parts], rows, len(filenames)),
        groups_are_guessed=all(part.groups_are_guessed for part in parts),
        rejected=rejected,
    )


def _distinct(parts: Sequence[Events], rows: Sequence[np.ndarray]) -> Events:
    events = Events.join([part._replace(clip=own[part.clip]) for part, own in zip(parts, rows, strict=True)])
    return events.select(np.unique(np.column_stack(list(events)), axis=0, return_index=True)[1])


def _per_clip(
    parts: Sequence[np.ndarray | None], rows: Sequence[np.ndarray], clips: int
) -> np.ndarray | None:
    if all(part is None for part in parts):
        return None
    values = np.full(clips, "", object)
    for part, own in zip(parts, rows, strict=True):
        if part is not None:
            values[own[part != ""]] = part[part != ""]
    return values.astype(str)


def as_annotated(table: ClipTable) -> ClipTable:
    """For splitting into folds. Where no clip is annotated, the reviewed ones are spread in their place."""
    if table.annotated.any():
        return table
    return dataclasses.replace(table, annotated=table.reviewed)


def check_negatives(timed: ClipTable, origin: str) -> None:
    """For training on verdicts alone. A class that is never known to be absent is learnt as always there."""
    assert timed.rejected is not None
    is_one_sided = np.bincount(timed.rejected.label, minlength=len(timed.classes)) == 0
    remedy = (
        f"add the labels that the model was trained on, or pass {option('unreviewed', 'negative')} if the "
        "rows are all the events of their recordings"
    )
    for label in np.flatnonzero(is_one_sided & timed.targets.any(0)).tolist():
        raise InputError(
            f"{origin} has reviewed detections only, and no rejected {timed.classes[label]!r} to train on, "
            f"so nothing says where that class is absent; {remedy}"
        )
    warn(
        f"{origin} has reviewed detections only, so just those stretches are learnt from; to keep what the "
        f"model knows of all else, {remedy}"
    )


def beside_held_out(reviewed: ClipTable, held_out: Collection[str], trained: Collection[str]) -> np.ndarray:
    """Which reviewed clips lie in a folder, such as a site's, whose labelled clips are all held out."""
    folders = _folders(held_out) - _folders(trained)
    return np.array([not folders.isdisjoint(_folders([name])) for name in reviewed.filenames], bool)


def _folders(filenames: Collection[str]) -> set[str]:
    return {name[:end] for name in filenames for end, letter in enumerate(name) if letter == "/"}
