"""transformers' audio feature extractors, as subclasses whose spectrograms come from the log-mel kernel."""

import importlib
from typing import Any

from ..peers import hand_on, is_installed

__all__ = [
    "ASTFeatureExtractor",
    "ClapFeatureExtractor",
    "SeamlessM4TFeatureExtractor",
    "WhisperFeatureExtractor",
]
_find_in_peer = hand_on(__name__)


def __getattr__(name: str) -> Any:
    # `patch` imports this package while transformers is still being imported, so the classes must wait.
    if name in __all__ and is_installed("transformers"):
        return getattr(importlib.import_module(".extractors", __name__), name)
    return _find_in_peer(name)
