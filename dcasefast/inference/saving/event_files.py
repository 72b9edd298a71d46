"""Events as one file for each recording, which Raven or Audacity opens beside the audio."""

import collections
import itertools
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..._core.files import atomic_write
from ..._core.tables import text_cell
from ...features import LogMelSettings
from ..results import Event, Predictions

# Neither program knows of quoting.
_BREAKS = re.compile(r"[\t\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")
_RAVEN_COLUMNS = (
    *("Selection", "View", "Channel", "Begin Time (s)", "End Time (s)"),
    *("Low Freq (Hz)", "High Freq (Hz)", "Annotation"),
)


def _cells(event: Event) -> tuple[str, str, str]:
    return f"{event.onset:.3f}", f"{event.offset:.3f}", text_cell(_BREAKS.sub(" ", event.label))


def _raven_rows(events: Iterable[Event], front_end: LogMelSettings) -> Iterator[Sequence[str]]:
    """A detection has no band of its own, so its box spans all that the model hears."""
    yield _RAVEN_COLUMNS
    band = f"{front_end.fmin:.1f}", f"{front_end.highest_frequency:.1f}"
    for number, (onset, offset, label) in enumerate(map(_cells, events), 1):
        yield str(number), "Spectrogram 1", "1", onset, offset, *band, label


class LabelFormat(NamedTuple):
    suffix: str
    rows: Callable[[Iterable[Event], LogMelSettings], Iterable[Sequence[str]]]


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


def write_label_files(
    folder: Path,
    kind: str,
    paths: dict[str, str],
    parts: Callable[[], Iterable[Predictions]],
    front_end: LogMelSettings,
) -> None:
    """A recording without events gets a file too. One that failed, or that `paths` lacks, gets none."""
    found = itertools.groupby((event for part in parts() for event in part.events), lambda one: one.filename)
    owner, events = next(found, (None, ()))
    for filename in (name for part in parts() for name in part.filenames):
        if filename in paths:
            # Waiting for the disk after each of 100,000 files would take longer than scoring them on a GPU.
            with atomic_write(folder / paths[filename], "w", durable=False, sole_writer=True) as file:
                rows = LABEL_FORMATS[kind].rows(events if filename == owner else (), front_end)
                file.writelines("\t".join(row) + "\n" for row in rows)
        if filename == owner:
            owner, events = next(found, (None, ()))
