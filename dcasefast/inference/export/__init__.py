"""One ONNX file from a run: waveforms in, scores out."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..._core.files import PathLike, as_paths, atomic_write
from ..._core.outputs import check_output_file
from ...errors import InputError
from ..predictor import load_model

TOLERANCE = 1e-4


class Exported(NamedTuple):
    path: Path
    difference: float  # the largest between its scores and Python's, on the test signals


def _is_export(path: Path) -> bool:
    """An ONNX file opens with its version, and then the length and the name of its producer."""
    with path.open("rb") as file:
        return b"\x12\x09dcasefast" in file.read(16)


def export(runs: PathLike | Iterable[PathLike], out: PathLike, *, overwrite: bool = False) -> Exported:
    """Writes an ONNX model, once ONNX Runtime has given Python's scores with it.

    Args:
        runs: A run folder, or several to average.
        out: The file to write.
        overwrite: Whether to replace an earlier export.

    Returns:
        The file's path, and the largest difference between its scores and Python's.

    Example:
        >>> dcasefast.export("run", "model.onnx")
    """
    try:
        import onnxruntime

        from .verification import largest_difference, probes
        from .whole import to_onnx
    except ImportError as error:
        raise InputError(
            f"export needs onnx and onnxruntime: pip install onnx onnxruntime ({error})"
        ) from error
    path, folders = Path(out), as_paths(runs)
    check_output_file(path, overwrite, _is_export)
    content = to_onnx(load_model(*folders, device="cpu", fused=False)).SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    predictor = load_model(*folders, device="cpu")
    difference = float(np.max([largest_difference(session, predictor, waves) for waves in probes(predictor)]))
    if not difference <= TOLERANCE:
        raise InputError(
            f"{folders[0]} was not exported: under ONNX Runtime its scores differ from Python's by "
            f"{difference:.1e}, and {TOLERANCE:.0e} is allowed"
        )
    check_output_file(path, overwrite, _is_export)
    with atomic_write(path) as file:
        file.write(content)
    return Exported(path, difference)
