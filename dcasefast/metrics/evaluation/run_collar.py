"""The collar of the run that wrote a folder of predictions, which `evaluate` then uses."""

from pathlib import Path

from ..._core.formats import Format

_FORMAT = Format("dcasefast-collar", 1, fields={"collar": int | float})
_FILE = ".journal/collar.json"


def note_collar(folder: Path, collar: float | None) -> None:
    if collar is None:
        (folder / _FILE).unlink(missing_ok=True)
    else:
        _FORMAT.write(folder / _FILE, {"collar": collar})


def noted_collar(predictions: Path) -> float | None:
    """`predictions` is the folder, its events.tsv, or its folder of Raven or Audacity files."""
    folder = predictions.parent if predictions.name in ("events.tsv", "raven", "audacity") else predictions
    return _FORMAT.read(folder / _FILE)["collar"] if (folder / _FILE).is_file() else None
