"""Labels that can be read, but are probably not what their author meant."""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from ...errors import InputError, option, warn
from ...features import LogMelSettings
from ..audio.recordings import find_recordings
from ..clips import ClipTable
from ..leaks import KnownClips
from ..problems import Problem
from ..splits import TEST_FOLDS, TRAINING_FOLDS, groups_across, is_automatic_fold, top_folders
from .cells import label_key
from .reading import Labels
from .rows import UNNAMED, Row

# An event that starts later than this after its recording's end is in other units, or about another file.
LATE_EVENT_SECONDS = 0.5
_ROUNDING_SECONDS = 0.05
# Shorter names, such as birds' four-letter codes, differ by one letter on purpose.
_SHORTEST_MISSPELLED = 5
_LONGEST_MISSPELLED = 100


def late_events(labels: Labels, seconds: np.ndarray, is_damaged: np.ndarray) -> Iterator[Problem]:
    """`seconds` is each clip's length, or NaN. A damaged recording may have lost the part with the event."""
    if (events := labels.table.events) is None:
        return
    for event in np.flatnonzero(events.offset > seconds[events.clip] + _ROUNDING_SECONDS).tolist():
        clip, row = events.clip[event], labels.event_rows[event]
        where = f"in {labels.table.filenames[clip]!r}, which lasts {seconds[clip]:.2f} s"
        if row.onset > seconds[clip] + LATE_EVENT_SECONDS and not is_damaged[clip]:
            cause = f"the event starts at {row.onset:g} s {where}; times are seconds from the file's start"
            yield row.problem("impossible time", cause)
        else:
            yield row.problem(
                "event past the end", f"the event ends at {row.offset:g} s {where}", is_error=False
            )


def overlapping_events(labels: Labels) -> Iterator[Problem]:
    """A detector says only whether a class sounds, so training makes one event of these."""
    if (events := labels.table.events) is None:
        return
    tracks = (events.clip * len(labels.table.classes) + events.label).tolist()
    longest, current = None, -1
    for event in np.lexsort((events.onset, tracks)).tolist():
        row = labels.event_rows[event]
        if tracks[event] != current or longest is None:
            longest, current = row, tracks[event]
            continue
        if row.onset < longest.offset:
            other = f"the one from {longest.onset:g} to {longest.offset:g} s {longest.place(row)}".rstrip()
            cause = f"this {row.labels[0]!r} overlaps {other}; training merges them"
            yield row.problem("overlapping events", cause, is_error=False)
        if row.offset > longest.offset:
            longest = row


def _outside_band(table: ClipTable, front_end: LogMelSettings) -> Iterator[tuple[int, str]]:
    """Events that lie mostly above or below the mel bands. A box from 0 Hz does not say how high."""
    if table.bands is None:
        return
    lows, highs = table.bands.T
    middles = np.where(np.isnan(highs), lows, (np.nan_to_num(lows) + highs) / 2)
    is_above = (lows > 0) & (middles > front_end.highest_frequency)
    for event in np.flatnonzero(is_above | ((highs > 0) & (middles < front_end.fmin))).tolist():
        side, remedy = "below", f"lower {option('fmin')}"
        if is_above[event]:
            side, remedy = "above", f"raise {option('sample_rate')} and {option('fmax')}"
        band = f"{front_end.fmin:g} to {front_end.highest_frequency:g} Hz"
        yield event, f"lies around {middles[event]:.0f} Hz, {side} the model's band of {band}; {remedy}"


def calls_outside_band(labels: Labels, front_end: LogMelSettings) -> Iterator[Problem]:
    for event, cause in _outside_band(labels.table, front_end):
        row = labels.event_rows[event]
        yield row.problem("outside the band", f"this {row.labels[0]!r} {cause}", is_error=False)


def warn_of_band(table: ClipTable, front_end: LogMelSettings) -> None:
    if table.events is not None and (outside := list(_outside_band(table, front_end))):
        event, cause = outside[0]
        label, filename = table.classes[table.events.label[event]], table.filenames[table.events.clip[event]]
        warn(
            f"the model will miss {len(outside)} of {len(table.events.clip)} labelled calls: "
            f"{label!r} in {filename} {cause}"
        )


def refuse_unlisted_among(sources: Sequence[Path], unlisted: str | None) -> None:
    if unlisted == "negative" and len(sources) > 1:
        raise InputError(
            f"{option('unlisted', 'negative')} takes one source of labels: what one omits, another may label"
        )


def warn_of_unlisted(table: ClipTable, audio: Path) -> None:
    filenames = find_recordings(audio).filenames
    if unlisted := sorted({*filenames} - {*table.filenames}):
        warn(
            f"{len(unlisted)} of {len(filenames)} recordings, such as {unlisted[0]}, are not annotated and "
            f"are left out; pass {option('unlisted', 'negative')} if they hold none of the classes"
        )


def warn_of_split(trained: Sequence[ClipTable], validation: ClipTable, group_by: str | None) -> None:
    """Ways in which the validation figures may not mean what they seem to."""
    is_unseen = validation.targets.any(0) & ~np.any([table.targets.any(0) for table in trained], 0)
    for label in np.flatnonzero(is_unseen)[:1].tolist():
        others = f" (nor for {is_unseen.sum() - 1} more classes)" if is_unseen.sum() > 1 else ""
        warn(f"the validation fold leaves no training clip for {validation.classes[label]!r}{others}")
    if not is_automatic_fold(validation):
        return
    folders = top_folders([name for table in (validation, *trained) for name in table.filenames])
    shares_folders = np.isin(folders[: len(validation)], folders[len(validation) :]).any()
    if validation.groups is None and group_by is None and shares_folders:
        warn(
            "the folds were made file by file; if several files come from one recording or site, keep them "
            f"together with {option('group_by')}"
        )
    grouped = [table for table in (*trained, validation) if table.groups is not None]
    if loose := [table.filenames[row] for table in grouped for row in np.flatnonzero(table.groups == "")]:
        warn(f"{len(loose)} recordings, such as {min(loose)}, have no group and were split file by file")


def _lookalikes(name: str) -> set[str]:
    """Two names share one of these if they differ in marks, accents, a plural, or by one slip of the hand."""
    without_accents = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name.casefold()))
    words = re.findall(r"[^\W_]+", without_accents)
    letters = "".join(words)
    if len(letters) < 2:
        return set()
    keys = {letters, letters.removesuffix("s") if len(words[-1]) > 3 else letters}
    for index, word in enumerate(words if len(letters) <= _LONGEST_MISSPELLED else ()):
        if len(word) >= _SHORTEST_MISSPELLED:
            before, after = "".join(words[:index]), "".join(words[index + 1 :])
            slips = (word[:at] + word[at + 1 :] for at in range(1, len(word)) if word[at].isalpha())
            keys.update(before + slip + after for slip in slips)
    return keys


def similar_classes(first_rows: Mapping[str, Row]) -> Iterator[Problem]:
    """`first_rows` has the most frequent class first, so that the rarer spelling is the one reported."""
    owners: dict[str, str] = {}
    for name, row in first_rows.items():
        others = {owners.setdefault(key, name) for key in _lookalikes(name)} - {name}
        # The reader has refused names that differ only in case.
        if other := min((other for other in others if label_key(other) != label_key(name)), default=None):
            cause = f"{name!r} is much like {other!r} {first_rows[other].place(row)}"
            yield row.problem("similar classes", cause, is_error=False)


def unnamed_events(labels: Labels) -> Iterator[Problem]:
    if len(labels.table.classes) > 1 and UNNAMED in labels.table.classes:
        rows = (row for file in labels.files if file.format != "sheet" for row in file.rows)
        for row in rows:
            if row.labels == (UNNAMED,):
                cause = f"with no other text, this gets the class {UNNAMED!r}"
                yield row.problem("unnamed event", cause, is_error=False)


def _folds_of(table: ClipTable) -> list[str]:
    """Clips without a fold are always trained on."""
    folds = [""] * len(table) if table.folds is None else table.folds.tolist()
    return ["train" if fold in ("", *TRAINING_FOLDS) else fold for fold in folds]


def group_leaks(sources: Sequence[Labels]) -> Iterator[Problem]:
    """Each further fold that a group appears in. As in training, a guessed group gives only a warning."""
    groups, folds, rows, are_guessed = [], [], [], True
    for table, clip_rows, *_ in sources:
        if table.groups is not None:
            groups += np.where(table.annotated, table.groups, "").tolist()
            folds += _folds_of(table)
            rows += clip_rows
            are_guessed &= table.groups_are_guessed
    for first, clip in groups_across(groups, folds):
        there = f"{folds[first]} {rows[first].place(rows[clip])}"
        cause = f"the group {groups[clip]!r} is in fold {folds[clip]} here, and in fold {there}"
        yield rows[clip].problem("group leak", cause, is_error=not are_guessed)


def copies_across_folds(root: Path, tables: Sequence[ClipTable]) -> Iterator[Problem]:
    """Recordings that training leaves out, because one in a held-out fold has the same bytes."""
    fold_of: dict[str, str] = {}
    labelled: set[str] = set()
    for table in tables:
        fold_of.update(
            itertools.compress(zip(table.filenames, _folds_of(table), strict=True), table.annotated)
        )
        labelled.update(table.filenames[clip] for clip in np.flatnonzero(table.targets.any(1)))
    if len(folds := set(fold_of.values())) < 2:
        return
    digests = KnownClips.of(root, fold_of).held_out
    for fold in sorted(folds - {"train"}):
        held_out = {name: digests[name] for name, own in fold_of.items() if own == fold}
        trained = {name: digests[name] for name, own in fold_of.items() if own not in (fold, *TEST_FOLDS)}
        copies = KnownClips(str(root), held_out, trained).copies_of_held_out()
        leaves_nothing = labelled.isdisjoint(trained.keys() - copies)
        cause = f"is a copy of a recording in fold {fold}, so it is not trained on while that is held out"
        if leaves_nothing:
            cause += "; no other clip with a label is left"
        yield from (Problem("copy in two folds", root / name, None, cause, leaves_nothing) for name in copies)
