"""The clips that `tune` searched on, so that a report on them can say so."""

from collections.abc import Iterable
from pathlib import Path

from ..._core.files import PathLike
from ...data.audio.recordings import Recordings
from ...data.leaks import FORMAT, KnownClips

SEARCHED_FILE = "searched.json"


def note_searched(folder: PathLike, audio: PathLike, filenames: Iterable[str]) -> None:
    FORMAT.write(Path(folder, SEARCHED_FILE), KnownClips.of(Path(audio), [], filenames).to_dict())


def count_searched(folder: Path, recordings: Recordings) -> int | None:
    """How many of `recordings` were searched on, under any name. None if the folder does not say."""
    if not (path := folder / SEARCHED_FILE).is_file():
        return None
    return len(KnownClips.from_dict(FORMAT.read(path), path).trained_on(recordings))
