"""Drop-ins for librosa, torchaudio and torchlibrosa. The librosa one does not import torch."""

import importlib
from types import ModuleType

__all__ = ["librosa", "torchaudio", "torchlibrosa"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f".{name}", __name__)
