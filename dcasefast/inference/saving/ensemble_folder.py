"""A folder that stands for one or more runs, with thresholds and filters of its own."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..._core.files import PathLike
from ..._core.formats import Format, interpreting
from ...data.audio.reader import check_channel
from ...decoding.settings import Decoding
from ...errors import InputError

_FORMAT = Format("dcasefast-ensemble", 2)
ENSEMBLE_FILE = "ensemble.json"


class SavedEnsemble(NamedTuple):
    members: list[Path]
    decoding: Decoding
    collar: float | None  # that of the search, in place of the members'
    channel: int | None  # likewise
    classes: list[str] | None


def save_ensemble(
    folder: PathLike,
    members: Sequence[PathLike],
    decoding: Decoding,
    collar: float | None = None,
    *,
    channel: int | None = None,
    classes: list[str] | None = None,
) -> None:
    """Names the members by relative paths, so that they can be moved together with the folder."""
    paths = [os.path.relpath(Path(member).resolve(), Path(folder).resolve()) for member in members]
    _FORMAT.write(
        Path(folder, ENSEMBLE_FILE),
        {
            "members": paths,
            "decoding": decoding.to_dict(),
            "collar": collar,
            "channel": channel,
            "classes": classes,
        },
    )


def read_ensemble(folder: PathLike) -> SavedEnsemble | None:
    """None if `folder` holds no ensemble."""
    path = Path(folder, ENSEMBLE_FILE)
    if not path.is_file():
        return None
    content = _FORMAT.read(path)
    with interpreting(path):
        members = [Path(folder, member).resolve() for member in content["members"]]
        decoding = Decoding.from_dict(content["decoding"])
        collar = None if content.get("collar") is None else float(content["collar"])
        channel = content.get("channel")
        check_channel(channel)
    if not members:
        raise InputError(f"{path} names no run")
    if missing := [member for member in members if not member.is_dir()]:
        raise InputError(f"{path} needs the run {missing[0]}, which is not there")
    return SavedEnsemble(members, decoding, collar, channel, content.get("classes"))
