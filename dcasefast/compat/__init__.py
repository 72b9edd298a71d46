"""Drop-ins for librosa, torchaudio, torchlibrosa and transformers, and `patch` for the installed ones.

Importing this imports none of them, and the librosa drop-in does not import torch.
"""

import importlib
from typing import Any

from .patching import patch, unpatch

_DROP_INS = ("librosa", "torchaudio", "torchlibrosa", "transformers")
__all__ = ["librosa", "patch", "torchaudio", "torchlibrosa", "transformers", "unpatch"]


def __getattr__(name: str) -> Any:
    if name in _DROP_INS:
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
