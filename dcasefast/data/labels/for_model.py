"""Labels to try or tune a trained model on."""

import dataclasses
from collections.abc import Iterable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

from ..._core.files import PathLike, as_paths
from ...errors import InputError
from ..clips import ClipTable, join_tables
from ..leaks import split_as_trained
from ..problems import raise_errors
from .agreement import conflicts
from .cells import label_key
from .reading import read_labels
from .reviews import as_annotated, merge_reviews


def read_for_model(
    labels: PathLike | Iterable[PathLike],
    audio: PathLike,
    classes: Sequence[str],
    has_background: bool = False,
    *,
    fold: int | str | None = None,
    folds: int | None = None,
    runs: Sequence[Path] = (),
    with_test: bool = True,
    **options: Any,
) -> ClipTable:
    """The annotated and reviewed clips, with the model's classes. It may have none.

    `fold` is that of `train`, for the model's `runs`: it is found before any class is left out, and beside
    annotated clips it has no reviewed ones. A class that the model lacks is an error, unless it only has
    verdicts or the model `has_background` for it. `options` are those of `read_labels`.
    """
    if not (paths := as_paths(labels)):
        raise InputError("give at least one label sheet")
    tables = {path: read_labels(path, audio, **options) for path in paths}
    raise_errors(list(conflicts(tables)))
    origin = " and ".join(map(str, tables))
    if len({table.events is None for table in tables.values()}) > 1:
        raise InputError(f"{origin}: some have times and some have none; give one kind")
    names = sorted({name for table in tables.values() for name in table.classes})
    parts = [table.with_classes(names, path) for path, table in tables.items()]
    whole = [table if table.rejected is None else table.select(table.annotated) for table in parts]
    annotated = {name for table in whole for name in table.select(table.annotated).filenames}
    reviewed = merge_reviews(parts, annotated, origin)

    def wanted(table: ClipTable) -> ClipTable:
        in_fold, is_test, _ = split_as_trained(
            as_annotated(table), Path(audio), runs, fold, folds, options.get("group_by")
        )
        is_known = table.annotated | table.reviewed
        return table.select(is_known & (with_test | ~is_test) & (in_fold | (fold is None)))

    kept = [wanted(join_tables(whole))] if annotated or reviewed is None else []
    if reviewed is not None and (fold is None or not annotated):
        kept.append(wanted(reviewed))
    table = join_tables(kept)
    # Another spelling of one of the model's classes is an error, whoever uses it.
    keys = set(map(label_key, classes))
    labelled = (
        set() if has_background else {name for own in tables.values() for name in _annotated_classes(own)}
    )
    others = [name for name in names if label_key(name) not in keys and name not in labelled]
    table = table.without_classes(others).with_classes(classes, origin)
    return table if table.reviewed.any() else dataclasses.replace(table, rejected=None)


def _annotated_classes(table: ClipTable) -> list[str]:
    return list(compress(table.classes, table.targets[table.annotated].any(0)))
