"""The weights in checkpoints that other programs saved with torch. Reading one never executes code."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import torch

from ..errors import InputError
from .run import require_finite


class _Skipped:
    """Stands in for NumPy's objects, such as the arrays of a sampler's state. It keeps nothing of them."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


_NUMPY_NAMES = [
    "numpy.ndarray",
    "numpy.dtype",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
]


def read_weights(path: Path, kind: str) -> dict[str, torch.Tensor]:
    """The state dict under the key "model", or the one that is the whole file."""
    stand_ins = torch.serialization.safe_globals([(_Skipped, name) for name in _NUMPY_NAMES])
    with path.open("rb") as file, stand_ins:
        try:
            content = torch.load(file, "cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError) as error:
            raise InputError(f"{path} is damaged, or holds more than tensors and plain values") from error
    weights = content.get("model", content) if isinstance(content, Mapping) else None
    if not isinstance(weights, Mapping) or not weights or not all(map(torch.is_tensor, weights.values())):
        raise InputError(f"{path} is not one of {kind} checkpoints: it has no weights under 'model'")
    require_finite(weights, path)
    return dict(weights)


def check_fit(found: Mapping[str, torch.Tensor], wanted: Mapping[str, torch.Tensor], problem: str) -> None:
    for key in [*wanted, *found]:
        theirs, ours = (tuple(each[key].shape) if key in each else "absent" for each in (found, wanted))
        if theirs != ours:
            raise InputError(f"{problem}: {key} is {theirs}, and should be {ours}")
