"""A folder that stands for one or more runs, with thresholds and filters of its own."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..._core.files import PathLike, parse_versioned, write_json
from ...errors import InputError
from ...models.decoding import Decoding

FORMAT, VERSION = "dcasefast-ensemble", 1
ENSEMBLE_FILE = "ensemble.json"


def save_ensemble(folder: PathLike, members: Sequence[PathLike], decoding: Decoding) -> None:
    """Names the members by relative paths, so that they can be moved together with the folder."""
    paths = [os.path.relpath(Path(member).resolve(), Path(folder).resolve()) for member in members]
    content = {"format": FORMAT, "version": VERSION, "members": paths, "decoding": decoding.to_dict()}
    write_json(Path(folder, ENSEMBLE_FILE), content)


def read_ensemble(folder: PathLike) -> tuple[list[Path], Decoding] | None:
    """The members' folders and their decoding, or None if `folder` holds no ensemble."""
    path = Path(folder, ENSEMBLE_FILE)
    if not path.is_file():
        return None
    content = parse_versioned(path.read_bytes(), path, FORMAT, VERSION)
    try:
        members = [Path(folder, member).resolve() for member in content["members"]]
        decoding = Decoding.from_dict(content["decoding"])
    except KeyError as error:
        raise InputError(f"{path} lacks the field {error}") from error
    except (TypeError, ValueError) as error:
        raise InputError(f"{path}: {error}") from error
    if not members:
        raise InputError(f"{path} names no run")
    if missing := [member for member in members if not member.is_dir()]:
        raise InputError(f"{path} needs the run {missing[0]}, which is not there")
    return members, decoding
