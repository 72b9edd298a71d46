"""Events as files that Raven or Audacity opens beside the audio."""

import collections
import contextlib
import itertools
import math
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..._core.tables import path_cell, text_cell
from ...data.audio import AudioError, AudioReader, read_sample_rate
from ..results import Event, Predictions, score_cell

_RAVEN_SUFFIX = ".Table.1.selections.txt"
_RAVEN_BOX = (
    *("Selection", "View", "Channel", "Begin Time (s)", "End Time (s)"),
    *("Low Freq (Hz)", "High Freq (Hz)"),
)
# The format of one table for all the recordings, which Raven takes as a sequence of files.
_WHOLE_FOLDER = "raven-folder"
LABEL_FORMATS = {"raven": _RAVEN_SUFFIX, _WHOLE_FOLDER: _RAVEN_SUFFIX, "audacity": ".txt"}

Rows = Iterable[Sequence[str]]


class Source(NamedTuple):
    """The recordings' folder, and the model's frequency range in Hz."""

    root: Path
    band: tuple[float, float]

    def band_of(self, filename: str) -> tuple[float, float]:
        """Within the recording's own range: Raven opens no table with a box above that."""
        low, high = self.band
        with contextlib.suppress(AudioError):
            high = min(high, read_sample_rate(self.root / filename) / 2)
        return low if low < high else 0.0, high

    def duration_of(self, filename: str) -> float:
        path = self.root / filename
        with AudioReader(path, read_sample_rate(path), refuse_cancelling=False) as reader:
            collections.deque(reader.blocks(), 0)
            return reader.source_samples_read / reader.source_rate


class _Recording(NamedTuple):
    filename: str
    duration: float  # NaN for work that version 0.2.1 began
    events: list[Event]


def label_paths(filenames: Sequence[str], kind: str) -> dict[str, str]:
    """Each recording's label file."""
    if kind == _WHOLE_FOLDER:
        return dict.fromkeys(filenames, "all" + _RAVEN_SUFFIX)
    return paths_beside(filenames, LABEL_FORMATS[kind])


def paths_beside(filenames: Sequence[str], suffix: str) -> dict[str, str]:
    """A name for each recording. It keeps the audio's suffix where two would otherwise be the same."""
    stems = [posixpath.splitext(filename)[0] for filename in filenames]
    uses = collections.Counter(name.casefold() for name in itertools.chain(stems, filenames))
    return {
        filename: (stem if uses[stem.casefold()] == 1 else filename) + suffix
        for filename, stem in zip(filenames, stems, strict=True)
    }


def label_files(
    kind: str, parts: Callable[[], Iterable[Predictions]], source: Source
) -> Iterator[tuple[str, bytes]]:
    """Each scored recording's name and what it adds to its label file, also if it has no events."""
    rows_of = {"raven": _raven_tables, _WHOLE_FOLDER: _raven_sequence, "audacity": _audacity_tracks}[kind]
    for filename, rows in rows_of(_recordings(parts), source):
        # Neither program knows of quoting.
        yield filename, "".join("\t".join(row) + "\n" for row in rows).encode(errors="backslashreplace")


def _recordings(parts: Callable[[], Iterable[Predictions]]) -> Iterator[_Recording]:
    every = (event for part in parts() for event in part.events)
    found = itertools.groupby(every, lambda event: event.filename)
    owner, events = next(found, (None, ()))
    for part in parts():
        for filename, duration in itertools.zip_longest(part.filenames, part.durations, fillvalue=math.nan):
            yield _Recording(str(filename), duration, list(events) if filename == owner else [])
            if filename == owner:
                owner, events = next(found, (None, ()))


def _named(event: Event) -> tuple[str, str]:
    """The score also tells a model's guesses from a person's labels. Audacity ignores it."""
    return text_cell(event.label), score_cell(event.score)


def _box(number: int, begin: str, end: str, band: tuple[float, float]) -> tuple[str, ...]:
    return str(number), "Spectrogram 1", "1", begin, end, f"{band[0]:.1f}", f"{band[1]:.1f}"


def _audacity_tracks(recordings: Iterable[_Recording], _: Source) -> Iterator[tuple[str, Rows]]:
    for filename, _duration, events in recordings:
        yield filename, [(f"{one.onset:.3f}", f"{one.offset:.3f}", *_named(one)) for one in events]


def _raven_tables(recordings: Iterable[_Recording], source: Source) -> Iterator[tuple[str, Rows]]:
    for filename, _, events in recordings:
        rows: list[Sequence[str]] = [(*_RAVEN_BOX, "Annotation", "Score")]
        band = source.band_of(filename) if events else source.band
        for number, event in enumerate(events, 1):
            rows.append((*_box(number, f"{event.onset:.3f}", f"{event.offset:.3f}", band), *_named(event)))
        yield filename, rows


def _raven_sequence(recordings: Iterable[_Recording], source: Source) -> Iterator[tuple[str, Rows]]:
    """Begin and end times run on through the recordings, those without events too."""
    rows: list[Sequence[str]] = [(*_RAVEN_BOX, "Begin Path", "File Offset (s)", "Annotation", "Score")]
    numbers, start = itertools.count(1), 0.0
    for filename, duration, events in recordings:
        band = source.band_of(filename) if events else source.band
        path = path_cell(os.path.abspath(source.root / filename))
        for event in events:
            onset, offset = round(event.onset, 3), round(event.offset, 3)
            # Rounded up, an end would lie in the next file.
            times = f"{start + onset:.6f}", f"{start + min(offset, duration):.6f}"
            rows.append((*_box(next(numbers), *times, band), path, f"{onset:.3f}", *_named(event)))
        yield filename, rows
        rows = []
        start += source.duration_of(filename) if math.isnan(duration) else duration
