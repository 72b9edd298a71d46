"""Taking a folder for features. Jobs with equal settings share it, and only our own files are replaced."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..._core.outputs import OutputExists, OutputFolder, OutputInUse, not_ours
from ..._core.tables import read_remarks, write_remarks
from ...errors import DamagedFile, option
from ...features import LogMelSettings
from ..audio.recordings import Recordings
from .catalog import (
    INDEX_FOLDER,
    MANIFEST,
    Catalog,
    index_files,
    is_own_manifest,
    read_manifest,
    write_manifest,
)
from .feature_store import FEATURE_TYPE, SHARD_FOLDER
from .file_features import file_features
from .writers import NpyWriter, npy_path

REMARKS_FILE = "remarks.csv"
_JOB_LOCK = ".dcasefast-job-{}.lock"
_ACTIVITY = "extracting"

Description = dict[str, Any]


@contextlib.contextmanager
def prepared_folder(
    folder: Path, description: Description, recordings: Recordings, overwrite: bool
) -> Iterator[None]:
    """Makes `folder` one that holds features as described, and keeps it so for the block.

    Jobs take turns to prepare it. Then each holds a lock of its own, by which the others know of it.
    """
    output, own_lock = OutputFolder(folder), _JOB_LOCK.format(os.urandom(8).hex())
    output.make()
    with contextlib.ExitStack() as held:
        with _turn(output):
            _prepare(output, description, recordings, overwrite)
            if os.access(folder, os.W_OK):
                held.callback((folder / own_lock).unlink, missing_ok=True)
                held.enter_context(output.lock(_ACTIVITY, own_lock))
        yield


def _turn(output: OutputFolder) -> contextlib.AbstractContextManager[None]:
    """A store that is complete may be read-only."""
    return output.lock(_ACTIVITY, wait=True) if os.access(output.path, os.W_OK) else contextlib.nullcontext()


def _refuse_if_in_use(output: OutputFolder) -> None:
    for path in output.path.glob(_JOB_LOCK.format("*")):
        try:
            with output.lock(_ACTIVITY, path.name):
                path.unlink(missing_ok=True)  # a killed job's
        except OutputInUse as error:
            raise OutputInUse(f"{error}; wait for it to end, or choose another folder") from None


def _prepare(output: OutputFolder, description: Description, recordings: Recordings, overwrite: bool) -> None:
    folder, earlier = output.path, None
    wanted = recordings.filenames if description["layout"] == "npy" else []
    if not (folder / MANIFEST).exists():
        arrays = (npy_path(folder, filename) for filename in wanted)
        for path in filter(Path.exists, (folder / INDEX_FOLDER, folder / SHARD_FOLDER, *arrays)):
            raise not_ours(path)
        write_manifest(folder, description)
        return
    try:
        earlier = read_manifest(folder)
    except DamagedFile as error:
        if not is_own_manifest(folder):
            raise not_ours(folder / MANIFEST) from error
        if not overwrite:
            raise DamagedFile(f"{error}; {discard_remedy()}") from error
    if earlier == description and not overwrite:
        return
    # A job that read nothing has no claim on the folder's settings.
    if earlier and not overwrite and index_files(folder):
        raise OutputExists(
            f"{folder} holds features with {_difference(earlier, description)}", discard_remedy()
        )
    _refuse_if_in_use(output)
    _discard(folder, earlier or description, Recordings(recordings.root, wanted))
    write_manifest(folder, description)


def _difference(earlier: Description, description: Description) -> str:
    old, new = ({**manifest, **manifest["settings"]} for manifest in (earlier, description))
    name = next(name for name in [*new, *old] if name != "settings" and old.get(name) != new.get(name))
    return f"{name} {old.get(name)!r:.40}, not {new.get(name)!r:.40}"


def discard_remedy() -> str:
    return f"choose another folder, or discard them with extract's {option('overwrite', True)}"


def _discard(folder: Path, earlier: Description, wanted: Recordings) -> None:
    """Nothing is deleted if an array that is `wanted` turns out to be someone else's."""
    arrays = []
    if earlier["layout"] == "npy" or wanted.filenames:
        catalog = Catalog(folder)
        arrays = replaceable_arrays(folder, earlier, catalog, wanted)
        for filename in catalog.row_of.keys() - wanted.filenames:
            path, is_inside = (
                npy_path(folder, filename),
                not (os.path.isabs(filename) or ".." in Path(filename).parts),
            )
            if (
                is_inside
                and path.is_file()
                and NpyWriter.wrote(path, catalog.entry(catalog.row_of[filename]))
            ):
                arrays.append(path)
    # The index goes before the shards, so that an interruption leaves no entry without its features.
    for path in (*arrays, *index_files(folder), *(folder / SHARD_FOLDER).glob("[0-9]*-*.f32")):
        path.unlink()
    write_remarks(folder / REMARKS_FILE, {})


def replaceable_arrays(
    folder: Path, description: Description, catalog: Catalog, recordings: Recordings
) -> list[Path]:
    """The .npy files that these recordings have already. One that `extract` did not write is refused."""
    paths = []
    for filename in recordings.filenames:
        if not (path := npy_path(folder, filename)).exists():
            continue
        row = catalog.row_of.get(filename)
        is_listed = row is not None and NpyWriter.wrote(path, catalog.entry(row))
        if not (is_listed or _holds_features(path, recordings.root / filename, description)):
            raise not_ours(path)
        paths.append(path)
    return paths


def _holds_features(path: Path, recording: Path, description: Description) -> bool:
    """A job that is killed leaves its last second's arrays out of the index. Their values tell them."""
    try:
        stored = np.load(path, mmap_mode="r")
        settings = LogMelSettings.from_dict(description["settings"])
        features = file_features(
            recording,
            settings,
            description["mono"],
            description.get("intensity", False),
            description.get("channel"),
        )
        return stored.dtype == FEATURE_TYPE and np.allclose(
            stored.reshape(features.shape), features, atol=1e-3
        )
    except (ValueError, EOFError, AttributeError):
        return False


def update_remarks(
    folder: Path, filenames: Iterable[str], remarks: dict[str, str], failed: dict[str, str]
) -> None:
    """Replaces the rows of `filenames`. Other jobs, or earlier calls, may have extracted other recordings."""
    path = folder / REMARKS_FILE
    if (remarks or failed or path.exists()) and os.access(folder, os.W_OK):
        with _turn(OutputFolder(folder)):
            others = read_remarks(path)
            for filename in filenames:
                others.pop(filename, None)
            write_remarks(path, others | remarks, failed)
