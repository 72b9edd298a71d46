"""The run folder: a trained model with all that it needs to score audio. Loading one never executes code."""

import dataclasses
import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors
import safetensors.torch
import torch

from .._core.files import PathLike, atomic_write
from .._core.formats import Format, interpreting
from ..data.audio.reader import check_channel
from ..decoding.settings import Decoding
from ..errors import DamagedFile, InputError, NotFinite, UnknownModel, option
from ..features import LogMelSettings
from ..features.foa import count_maps
from .base import Model
from .registry import create_model, is_model, registering_module

SETTINGS_FILE, WEIGHTS_FILE = "run.json", "model.safetensors"
_CHECKSUM_KEY = "crc32"


def _add_median_filters(settings: dict[str, Any]) -> dict[str, Any]:
    decoding = settings["decoding"]
    decoding.setdefault("median_seconds", [0.0] * len(decoding["thresholds"]))
    return settings


FORMAT = Format("dcasefast-run", 3, {1: _add_median_filters})


@dataclasses.dataclass(eq=False)
class Run:
    """docs/reference/files.md describes each field."""

    model_name: str
    model: Model
    front_end: LogMelSettings
    mean: np.ndarray  # float32 (channels, mels)
    std: np.ndarray
    classes: list[str]
    single_label: bool
    min_frames: int  # a shorter recording is repeated to this length, as in training
    window_frames: int  # a longer recording's clip scores are combined from windows this long
    decoding: Decoding
    audio_channels: int = 1  # 1 mixes any recording to mono
    intensity: bool = False
    pad_with_silence: bool = False  # rather than repeat a recording shorter than min_frames
    segment_hop_frames: int = 0  # if not 0, windows are this far apart and go through the model one by one
    channel: int | None = None  # the one channel that is read in place of the mono mix
    collar: float | None = None  # in seconds, if it was trained for one
    has_background: bool = False  # it was trained on some of its labels' classes, and knows the rest as none
    origin: str = "the model"  # what messages call it
    precision: str = "fp32"  # in which it scores audio; never stored

    def __post_init__(self) -> None:
        check_channel(self.channel, self.audio_channels == 1)
        self._check_scaler()
        bands = count_maps(self.front_end, self.audio_channels, self.intensity), self.front_end.n_mels
        checks = {
            "the scaler": self.mean.shape == self.std.shape == bands,
            "the thresholds": self.decoding.thresholds.shape == (len(self.classes),),
            "the window": self.model.frames_per_step <= self.min_frames <= self.window_frames
            and self.segment_hop_frames >= 0,
        }
        for name, holds in checks.items():
            if not holds:
                raise InputError(f"{name} and the model do not fit together")

    def _check_scaler(self) -> None:
        if not (np.isfinite(self.mean).all() and np.isfinite(self.std).all() and self.std.all()):
            raise NotFinite("the scaler holds NaN, infinity or a standard deviation of 0")

    def checked(self, outputs: np.ndarray) -> np.ndarray:
        """The model's scores or embeddings, unless one of them is NaN or infinite."""
        if not np.isfinite(outputs).all():
            cause = "its weights are damaged, or its training diverged"
            if self.precision == "fp16":
                cause = f"it may overflow in fp16, so try {option('precision', 'fp32')}"
            raise NotFinite(f"{self.origin} gives NaN or infinity: {cause}")
        return outputs

    def scaler(self) -> torch.Tensor:
        """(2, channels, mels): the mean, and one over the standard deviation."""
        return torch.from_numpy(np.stack([self.mean, 1 / self.std]))


def require_finite(tensors: Mapping[str, torch.Tensor], origin: object) -> None:
    for name, tensor in tensors.items():
        # The sum is quicker, and finite only if every value is.
        if tensor.is_floating_point() and not tensor.sum().isfinite() and not tensor.isfinite().all():
            raise NotFinite(f"{origin}: {name} holds NaN or infinity")


def _checksum(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> str:
    checksum = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(name.encode(), checksum)
        if tensors[name].numel():
            checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def save_tensors(
    path: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str] | None = None
) -> None:
    """A safetensors file, with a checksum of the tensors and `metadata`."""
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    if len({tensor.untyped_storage().data_ptr() for tensor in on_host.values()}) < len(on_host):
        on_host = {
            name: tensor.clone() for name, tensor in on_host.items()
        }  # safetensors refuses tied weights
    metadata = metadata or {}
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(on_host, metadata | {_CHECKSUM_KEY: _checksum(on_host, metadata)}))


def _utf8_name(file: BinaryIO) -> str:
    """safetensors takes no path with other bytes."""
    return file.name if file.name.isprintable() else f"/dev/fd/{file.fileno()}"


def load_tensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """A safetensors file's tensors and metadata. Its checksum, if it has one, is verified."""
    try:
        with path.open("rb") as opened, safetensors.safe_open(_utf8_name(opened), "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
    except OSError as error:
        raise InputError(f"{path} is missing or cannot be read: {error.strerror or error}") from error
    except safetensors.SafetensorError as error:
        raise DamagedFile(f"{path} is damaged: {error}") from error
    stated = metadata.pop(_CHECKSUM_KEY, None)
    if stated is not None and stated != _checksum(tensors, metadata):
        raise DamagedFile(f"{path} is damaged: its content does not match its checksum")
    return tensors, metadata


def save_run(run: Run, folder: PathLike) -> None:
    """Writes the settings last: a folder that has them is complete."""
    weights = run.model.state_dict()
    require_finite(weights | {"the scaler": run.scaler()}, f"{folder} was not saved")
    save_tensors(Path(folder, WEIGHTS_FILE), weights)
    FORMAT.write(Path(folder, SETTINGS_FILE), run_settings(run))


def run_settings(run: Run) -> dict[str, Any]:
    """The content of run.json."""
    is_unfolded = run.model.frames_per_step < run.model.pooled_frames
    steps = {"frames_per_step": run.model.frames_per_step} if is_unfolded else {}
    module = registering_module(run.model_name)
    channel = {} if run.channel is None else {"channel": int(run.channel)}
    settings = {
        "model": {"name": run.model_name, "head": run.model.head, "mel_pool": run.model.mel_pool, **steps},
        **({"model_module": module} if module else {}),
        "classes": run.classes,
        **({"has_background": True} if run.has_background else {}),
        "single_label": run.single_label,
        "scoring": {
            "min_frames": run.min_frames,
            "window_frames": run.window_frames,
            "pad_with_silence": run.pad_with_silence,
            "segment_hop_frames": run.segment_hop_frames,
        },
        "decoding": run.decoding.to_dict(),
        "collar": run.collar,
        "audio": {"channels": run.audio_channels, "intensity": run.intensity, **channel},
        "front_end": run.front_end.to_dict(),
        "scaler": {"mean": run.mean.tolist(), "std": run.std.tolist()},
    }
    return FORMAT.wrap(settings)


def load_run(folder: PathLike, fused: bool = True) -> Run:
    """The run in `folder`, with its model on the CPU and in evaluation mode."""
    path = Path(folder, SETTINGS_FILE)
    if not Path(folder).is_dir():
        raise InputError(f"{folder}: no such run folder")
    if not path.is_file():
        raise InputError(
            f"{folder} has no {SETTINGS_FILE}: it is not a run, or its training has not finished"
        )
    settings = FORMAT.read(path)
    with interpreting(path):
        name = str(settings["model"]["name"])
    if not is_model(name):
        raise UnknownModel(f"{folder} needs the model {name!r:.80}: {_how_to_register(settings)}")
    with interpreting(path):
        run = _from_settings(settings, fused)
        run.collar = settings["collar"] if "collar" in settings else _collar_of_version_2(Path(folder))
        if run.collar is not None and not run.collar > 0:
            raise ValueError("the collar must be above 0")
    run.origin = f"the run {folder}"
    weights, _ = load_tensors(Path(folder, WEIGHTS_FILE))
    require_finite(weights, Path(folder, WEIGHTS_FILE))
    for layer in run.model.modules():
        if any(own.is_meta for own in (*layer.parameters(recurse=False), *layer.buffers(recurse=False))):
            layer.to_empty(device="cpu", recurse=False)
    try:
        run.model.eval().load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"{Path(folder, WEIGHTS_FILE)} does not hold the model of {path}") from error
    return run


def _collar_of_version_2(folder: Path) -> float | None:
    """Only the training record had it then. Without crops around events, it was no detector's."""
    try:
        recipe = json.loads((folder / "training.json").read_bytes())["recipe"]
        return float(recipe["collar"]) if recipe["event_share"] else None
    except (OSError, ValueError, KeyError, TypeError):  # a run scores without its record
        return None


def _how_to_register(settings: dict[str, Any]) -> str:
    """The module's name is only ever shown."""
    module = str(settings.get("model_module"))
    if "model_module" not in settings or module == "__main__" or not re.fullmatch(r"[\w.-]{1,200}", module):
        return "run its register_model first, or give a command --import with the module that does"
    return f"import {module} first, which registers it, or give a command --import {module}"


def _from_settings(settings: dict[str, Any], fused: bool) -> Run:
    front_end = LogMelSettings.from_dict(settings["front_end"])
    classes = [str(name) for name in settings["classes"]]
    audio, scoring = settings["audio"], settings["scoring"]
    channels, intensity = int(audio["channels"]), bool(audio["intensity"])
    maps = count_maps(front_end, channels, intensity)
    with torch.device("meta"):  # no random weights: they cost time and move the caller's generator
        model = create_model(
            **settings["model"],
            num_classes=len(classes),
            in_channels=maps,
            n_mels=front_end.n_mels,
            fused=fused,
        )
    return Run(
        model_name=settings["model"]["name"],
        model=model,
        front_end=front_end,
        mean=np.array(settings["scaler"]["mean"], np.float32),
        std=np.array(settings["scaler"]["std"], np.float32),
        classes=classes,
        has_background=bool(settings.get("has_background")),
        single_label=bool(settings["single_label"]),
        min_frames=int(scoring["min_frames"]),
        window_frames=int(scoring["window_frames"]),
        decoding=Decoding.from_dict(settings["decoding"]),
        audio_channels=channels,
        channel=audio.get("channel"),
        intensity=intensity,
        pad_with_silence=bool(scoring["pad_with_silence"]),
        segment_hop_frames=int(scoring["segment_hop_frames"]),
    )
