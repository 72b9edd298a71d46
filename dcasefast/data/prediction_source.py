"""What a folder of predictions was made from, which `review` needs to show and play its detections."""

from pathlib import Path
from typing import NamedTuple

from .._core.formats import Format, interpreting
from ..features import LogMelSettings

_FORMAT = Format("dcasefast-source", 1, fields={"audio": str, "classes": list, "front_end": dict})
_FILE = ".journal/source.json"


class PredictionSource(NamedTuple):
    audio: Path
    classes: list[str]
    front_end: LogMelSettings
    channel: int | None


def note_source(folder: Path, source: PredictionSource | None) -> None:
    if source is None:
        (folder / _FILE).unlink(missing_ok=True)
        return
    plain = {"audio": str(source.audio.resolve()), "front_end": source.front_end.to_dict()}
    _FORMAT.write(folder / _FILE, source._asdict() | plain)


def noted_source(folder: Path) -> PredictionSource | None:
    if not (path := folder / _FILE).is_file():
        return None
    content = _FORMAT.read(path)
    with interpreting(path):
        front_end = LogMelSettings.from_dict(content["front_end"])
        classes = list(map(str, content["classes"]))
        return PredictionSource(Path(content["audio"]), classes, front_end, content["channel"])
