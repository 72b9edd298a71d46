"""A folder with a run for each fold, for a DCASE task and a user's cross-validation alike."""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator
from pathlib import Path

from .. import distributed
from .._core.outputs import OutputFolder
from .run_folder import FEATURES_FOLDER, RECORD_FILE, claimed_by_ranks
from .runtime import Runtime


def folds_folder(path: Path) -> OutputFolder:
    return OutputFolder(path, ".dcasefast-folds", f"fold1/{RECORD_FILE}")


def fold_run(folder: Path, number: int) -> Path:
    return folder / f"fold{number}"


@contextlib.contextmanager
def claimed_for_folds(folder: Path, runtime: Runtime) -> Iterator[Runtime]:
    """Gives the runtime for the folds, which share one feature store until all of them are done."""
    with claimed_by_ranks(folds_folder(folder)):
        yield dataclasses.replace(runtime, features=runtime.features or folder / FEATURES_FOLDER)
        distributed.on_leader(lambda: shutil.rmtree(folder / FEATURES_FOLDER, ignore_errors=True))
