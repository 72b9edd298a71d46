"""Events as one file for each recording, which Raven or Audacity opens beside the audio."""

import collections
import contextlib
import itertools
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..._core.tables import text_cell
from ...data.audio import AudioError, read_sample_rate
from ...features import LogMelSettings
from ..results import Event, Predictions, score_cell

_RAVEN_COLUMNS = (
    *("Selection", "View", "Channel", "Begin Time (s)", "End Time (s)"),
    *("Low Freq (Hz)", "High Freq (Hz)", "Annotation", "Score"),
)


BandOf = Callable[[str], tuple[float, float]]


def frequency_band(root: Path, front_end: LogMelSettings, filename: str) -> tuple[float, float]:
    """The model's range in Hz, within the recording's own: Raven opens no table with a box above that."""
    high = front_end.highest_frequency
    with contextlib.suppress(AudioError):
        high = min(high, read_sample_rate(root / filename) / 2)
    return front_end.fmin if front_end.fmin < high else 0.0, high


def _cells(event: Event) -> tuple[str, str, str, str]:
    """The score also tells a model's guesses from a person's labels. Audacity ignores it."""
    return f"{event.onset:.3f}", f"{event.offset:.3f}", text_cell(event.label), score_cell(event.score)


def _raven_rows(events: Iterable[Event], band_of: BandOf) -> Iterator[Sequence[str]]:
    yield _RAVEN_COLUMNS
    for number, event in enumerate(events, 1):
        (onset, offset, *named), (low, high) = _cells(event), band_of(event.filename)
        yield str(number), "Spectrogram 1", "1", onset, offset, f"{low:.1f}", f"{high:.1f}", *named


class LabelFormat(NamedTuple):
    suffix: str
    rows: Callable[[Iterable[Event], BandOf], Iterable[Sequence[str]]]


LABEL_FORMATS = {
    "raven": LabelFormat(".Table.1.selections.txt", _raven_rows),
    "audacity": LabelFormat(".txt", lambda events, _: map(_cells, events)),
}


def label_paths(filenames: Sequence[str], kind: str) -> dict[str, str]:
    """Each recording's label file. It keeps the audio's suffix where two would otherwise share a name."""
    stems = [posixpath.splitext(filename)[0] for filename in filenames]
    uses = collections.Counter(name.casefold() for name in itertools.chain(stems, filenames))
    return {
        filename: (stem if uses[stem.casefold()] == 1 else filename) + LABEL_FORMATS[kind].suffix
        for filename, stem in zip(filenames, stems, strict=True)
    }


def label_files(
    kind: str, parts: Callable[[], Iterable[Predictions]], band_of: BandOf
) -> Iterator[tuple[str, bytes]]:
    """Each scored recording's name and its file's content, also if it has no events."""
    every = (event for part in parts() for event in part.events)
    found = itertools.groupby(every, lambda event: event.filename)
    owner, events = next(found, (None, ()))
    for filename in (name for part in parts() for name in part.filenames):
        rows = LABEL_FORMATS[kind].rows(events if filename == owner else (), band_of)
        # Neither program knows of quoting.
        yield filename, "".join("\t".join(row) + "\n" for row in rows).encode(errors="backslashreplace")
        if filename == owner:
            owner, events = next(found, (None, ()))
