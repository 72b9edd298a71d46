"""A PANNs checkpoint as a run."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.files import PathLike
from .._core.outputs import OutputFolder
from ..data.sheets import read_sheet
from ..decoding.settings import Decoding
from ..errors import InputError, option
from ..features import LogMelSettings
from ..features.filters import mel_filters
from .checkpoint_files import check_fit, read_weights
from .registry import create_model
from .run import Run, save_run

_PUBLISHED_NAMES = {
    "cnn6": "panns-cnn6",
    "cnn10": "panns-cnn10",
    "cnn14": "panns-cnn14",
    "cnn14_decisionlevelmax": "panns-cnn14-decision",
}
_FRONT_END_LAYERS = ("spectrogram_extractor.", "logmel_extractor.", "bn0.")
_DFT_KEY, _MEL_KEY = "spectrogram_extractor.stft.conv_real.weight", "logmel_extractor.melW"
_BN0_KEYS = [f"bn0.{name}" for name in ("running_mean", "running_var", "weight", "bias")]
_SETTINGS = ("sample_rate", "hop_length", "fmin", "fmax")
# The published windows last 32 ms at 8, 16 and 32 kHz, and are 10 ms apart.
_WINDOWS_PER_SECOND, _FRAME_RATE = 31.25, 100
_CLIP_SECONDS = 10
_BN_EPSILON, _LEAST_GAIN = 1e-5, 1e-6


def import_panns(
    checkpoint: PathLike,
    out: PathLike,
    *,
    classes: PathLike | None = None,
    model: str | None = None,
    **front_end: Any,
) -> Path:
    """Turns a checkpoint of PANNs' Cnn6, Cnn10 or Cnn14 into a run, to predict with or to fine-tune.

    Args:
        checkpoint: The published `.pth` file, or one of the same layout.
        out: A new or empty folder for the run.
        classes: AudioSet's `class_labels_indices.csv`. Without it the classes are numbered.
        model: "panns-cnn14" or "panns-cnn14-decision", for a Cnn14 whose file no longer has its published
            name: the two have the same keys.
        **front_end: The `sample_rate`, `hop_length`, `fmin` or `fmax` of a model that was not trained with
            the published ones.

    Returns:
        The run's folder.

    Example:
        >>> import_panns("Cnn14_mAP=0.431.pth", "runs/cnn14", classes="class_labels_indices.csv")
        PosixPath('runs/cnn14')
    """
    path, folder = Path(checkpoint), Path(out)
    OutputFolder(folder).check()
    weights = read_weights(path, "PANNs'")
    for key, axes in (
        (_DFT_KEY, 3),
        (_MEL_KEY, 2),
        ("fc_audioset.bias", 1),
        *((key, 1) for key in _BN0_KEYS),
    ):
        if key not in weights or weights[key].ndim != axes:
            raise InputError(f"{path} is not a Cnn6, Cnn10 or Cnn14 of PANNs: it has no {key}")
    count, name = len(weights["fc_audioset.bias"]), _model_name(path, weights, model)
    names = list(map(str, range(count))) if classes is None else read_class_names(classes)
    if len(names) != count:
        raise InputError(f"{classes} names {len(names)} classes, but {path} has {count}")

    with torch.device("meta"):
        network = create_model(name, count)
    own = {
        _own_key(key, name): value for key, value in weights.items() if not key.startswith(_FRONT_END_LAYERS)
    }
    check_fit(own, network.state_dict(), f"{path} is not a {name}")
    network.to_empty(device="cpu").load_state_dict(own)
    settings = _front_end(path, weights, front_end)
    window = max(round(_CLIP_SECONDS * settings.frame_rate), network.frames_per_step)
    run = Run(
        name,
        network,
        settings,
        *_scaler(weights),
        classes=names,
        single_label=False,
        min_frames=network.frames_per_step,
        window_frames=window,
        decoding=Decoding.uniform(count),
    )
    with OutputFolder(folder).claim("importing"):
        save_run(run, folder)
    return folder


def read_class_names(path: PathLike) -> list[str]:
    """The `display_name` column, in the order of the `index` column."""
    sheet = read_sheet(path, ("index", "mid"), ("displayname",))
    if (numbers := sheet.column(["index"])) is None:
        raise InputError(f"{path} has no 'index' column; its columns are {sheet.listed_titles}")
    column, names, seen = sheet.column(["displayname"]), dict[int, str](), set()
    for (line, _), text, name in zip(sheet.rows, sheet.cells(numbers), sheet.cells(column), strict=True):
        number = re.fullmatch(r"([0-9]{1,9})([.,]0+)?", text)
        if not number or int(number[1]) in names or int(number[1]) >= len(sheet.rows):
            last = len(sheet.rows) - 1
            raise sheet.error(line, f"the index is {text!r}, but each of 0 to {last} must be there once")
        if not name or name in seen:
            raise sheet.error(line, f"the name {name!r} is empty or taken")
        names[int(number[1])] = name
        seen.add(name)
    return [names[index] for index in range(len(names))]


def _model_name(path: Path, weights: Mapping[str, Tensor], given: str | None) -> str:
    choices = ", ".join(_PUBLISHED_NAMES.values())
    if given is not None:
        if (name := _PUBLISHED_NAMES.get(given.lower(), given.lower())) not in _PUBLISHED_NAMES.values():
            raise InputError(f"unknown model {given!r}; choose from {choices}")
        return name
    if "conv_block5.conv1.weight" not in weights:
        return "panns-cnn10" if "conv_block1.conv2.weight" in weights else "panns-cnn6"
    if published := re.match(r"(cnn14(?:_decisionlevelmax)?)(_\d+k)?_map", path.name.lower()):
        return _PUBLISHED_NAMES[published[1]]
    raise InputError(
        f"{path}: Cnn14 and Cnn14_DecisionLevelMax have the same keys; "
        f"say which it is with {option('model', 'panns-cnn14')} or {option('model', 'panns-cnn14-decision')}"
    )


def _own_key(key: str, model: str) -> str:
    if model == "panns-cnn6":
        key = re.sub(r"^conv_block(\d)\.(conv|bn)1", r"\2\1", key)
    return key.replace("fc_audioset.", "fc.")


def _front_end(path: Path, weights: Mapping[str, Tensor], given: Mapping[str, Any]) -> LogMelSettings:
    """The checkpoint holds the window's length and the mel filters, which must be those of the settings."""
    if unknown := [name for name in given if name not in _SETTINGS]:
        raise InputError(f"{unknown[0]!r} is not one of the settings {', '.join(_SETTINGS)}")
    n_fft, theirs = weights[_DFT_KEY].shape[2], weights[_MEL_KEY].double().numpy().T
    rate = given.get("sample_rate", round(n_fft * _WINDOWS_PER_SECOND))
    usual = {"sample_rate": rate, "hop_length": max(rate // _FRAME_RATE, 1)}
    settings = LogMelSettings.from_dict({**usual, **given, "n_fft": n_fft, "n_mels": len(theirs)})
    band = settings.fmin, settings.highest_frequency
    ours = mel_filters(settings.sample_rate, n_fft, len(theirs), *band, "slaney", "slaney")
    if ours.shape != theirs.shape or np.abs(ours - theirs).max() > 1e-2 * ours.max():
        raise InputError(
            f"{path} has other mel filters than those from {band[0]:g} to {band[1]:g} Hz at {rate} Hz: "
            f"give its {option('sample_rate')}, {option('hop_length')}, {option('fmin')} and {option('fmax')}"
        )
    return settings


def _scaler(weights: Mapping[str, Tensor]) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation that do what bn0 does. A negative gain makes the latter negative."""
    mean, variance, gain, shift = (weights[key].double().numpy()[None] for key in _BN0_KEYS)
    std = np.sqrt(variance + _BN_EPSILON) / np.copysign(np.maximum(np.abs(gain), _LEAST_GAIN), gain)
    return (mean - shift * std).astype(np.float32), std.astype(np.float32)
