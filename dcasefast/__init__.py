"""Fast audio features, sound classifiers and sound event detectors. Importing this does not import torch."""

import importlib
import pkgutil
from typing import Any

# Python started in the checkout imports the sources there; this lets them find the installed kernels.
__path__ = pkgutil.extend_path(__path__, __name__)
__version__ = "0.3.0"

_HOME_OF = {
    "FeatureDataset": "training.dataset",
    "InputError": "errors",
    "InputWarning": "errors",
    "LogMelStream": "_logmel",
    "Recipe": "training.recipe",
    "augment": "training.augmenting",
    "batches": "training.own_loop",
    "check": "data.checking",
    "create_model": "models",
    "export": "inference.export",
    "extract": "data.store.extraction",
    "get_num_threads": "_native",
    "graphed": "training.own_step",
    "import_panns": "models.panns_import",
    "load_audio": "data.audio",
    "load_model": "inference",
    "load_scores": "inference",
    "logmel": "_logmel",
    "pseudo_label": "inference.pseudo_labels",
    "register_model": "models",
    "report": "training.report",
    "resample": "_resample",
    "review": "reporting.review",
    "set_num_threads": "_native",
    "train": "training.api",
    "train_chain": "tasks.wang.stages",
    "train_task": "tasks.runner",
    "tune": "inference.tuning",
}
_SUBPACKAGES = (
    "compat",
    "data",
    "distributed",
    "features",
    "inference",
    "metrics",
    "models",
    "nn",
    "ops",
    "tasks",
    "training",
)
__all__ = list(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f".{name}", __name__)
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f".{_HOME_OF[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*_HOME_OF, *_SUBPACKAGES]
