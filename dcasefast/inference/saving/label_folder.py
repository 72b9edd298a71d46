"""A subfolder of label files, in which a person's edits outlive the next prediction."""

import itertools
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from ..._core.files import atomic_write, file_checksum, write_json
from ...errors import InputError, warn
from ..results import Predictions, listing_path, read_listing
from .event_files import LABEL_FORMATS, Source, label_files, label_paths

EVENT_FORMATS = ("tsv", *LABEL_FORMATS)


def check_format(event_format: str) -> None:
    if event_format not in EVENT_FORMATS:
        raise InputError(f"unknown format {event_format!r}; choose from {', '.join(EVENT_FORMATS)}")


def write_labels(
    out: Path, kind: str, filenames: Sequence[str], parts: Callable[[], Iterable[Predictions]], source: Source
) -> None:
    """Replaces only what an earlier call wrote. People review these files, in place or in a copy."""
    folder, paths = out / kind, label_paths(filenames, kind)
    for path, checksum in read_listing(out, kind).items():
        is_inside = Path(os.path.normpath(folder / path)).is_relative_to(os.path.normpath(folder))
        # Version 0.2.1 noted None until it had written them all.
        if is_inside and (checksum is None or checksum == file_checksum(folder / path)):
            (folder / path).unlink(missing_ok=True)

    # The checksums are noted first, so that after a kill each file can be told from a person's.
    checksums: dict[str, int] = {}
    for filename, content in label_files(kind, parts, source):
        checksums[paths[filename]] = zlib.crc32(content, checksums.get(paths[filename], 0))
    own = {path: crc for path, crc in checksums.items() if file_checksum(folder / path) in (-1, crc)}
    write_json(listing_path(out, kind), own)
    for path, pieces in itertools.groupby(label_files(kind, parts, source), lambda piece: paths[piece[0]]):
        if path in own:
            # Waiting for the disk after each of 100,000 files would take longer than scoring them.
            with atomic_write(folder / path, durable=False, sole_writer=True) as file:
                file.writelines(content for _, content in pieces)
    if edited := [path for path in checksums if path not in own]:
        others = f", as are {len(edited) - 1} more" if len(edited) > 1 else ""
        warn(
            f"{folder / edited[0]} was edited, and is left as it is{others}; to get the model's events "
            "there, move it away and repeat the command"
        )
