"""How to train. Importing this does not import torch."""

import dataclasses
import difflib
import math
import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from ..errors import InputError
from ..features import PRESETS, LogMelSettings, make_settings
from ..features.foa import count_maps

CHECKPOINT_SECONDS = 30.0
DEMO_STEPS = 200
DEFAULT_SAMPLE_RATE = 32000
DEFAULT_CROP_SECONDS = 2.0
LONGEST_DEFAULT_CROP_SECONDS = 10.0
FEWEST_DEFAULT_EXAMPLES = 14400
DEFAULT_PASSES = 30
FRONT_END_SETTINGS = ("preset", *(field.name for field in dataclasses.fields(LogMelSettings)))
_WARM_UP_SHARE = 0.1
_STAIR_STEPS, _STAIR_FACTOR = 200, 0.9

_WHOLE_NUMBERS = {
    "steps": (1, 10**8),
    "batch_size": (1, 2**16),
    "seed": (0, 2**63 - 1),
    "audio_channels": (1, 64),
    "frames_per_step": (1, 32),
    "neighbours": (1, 2**16),
}
_NUMBERS = {
    "crop_seconds": (1e-3, 3600),
    "crop_loudness": (0, 1),
    "learning_rate": (0, 10),
    "weight_decay": (0, 100),
    "mixup": (0, 1000),
    "time_mask": (0, 1),
    "mel_mask": (0, 1),
    "level_shift": (0, 100),
    "segment_hop_seconds": (1e-3, 3600),
    "threshold": (0, 1),
    "peak_threshold": (0, 1),
    "max_gap_seconds": (0, 3600),
    "min_event_seconds": (0, 3600),
    "median_seconds": (0, 3600),
    "collar": (1e-3, 3600),
    "event_share": (0, 1),
    "noise_share": (0, 0.5),
    "target_gap_seconds": (0, 3600),
    **dict.fromkeys(("strong_share", "weak_share", "pseudo_share", "unlabelled_share"), (1e-3, 2**16)),
    "consistency": (0, 1000),
    "consistency_ramp": (0, 1),
    "teacher_decay": (0, 1),
}
_CHOICES = {
    "precision": ("bf16", "fp16", "fp32"),
    "objective": (None, "class", "tag", "event", "doa", "accdoa"),
    "mel_pool": ("avg", "max", "max-except-cnn5"),
    "crops": ("random", "uniform", "start", "segments"),
    "mixup_on": ("features", "waveforms"),
    "tune_on": ("nothing", "training", "held-out"),
    "schedule": ("cosine", "stairs", "constant"),
    "freeze_batch_norm": (True, False),
    **dict.fromkeys(
        ("intensity", "amsgrad", "balanced", "fused", "cuda_graph", "deterministic", "imagenet"),
        (True, False),
    ),
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """docs/training.md describes each setting. None means that the data decides."""

    model: str = "cnn9-avg"
    front_end: LogMelSettings = dataclasses.field(default_factory=lambda: LogMelSettings(DEFAULT_SAMPLE_RATE))
    steps: int | None = None
    batch_size: int = 16
    crop_seconds: float | None = None
    crop_loudness: float = 0.5
    learning_rate: float = 1e-3
    weight_decay: float = 0.05
    mixup: float = 0.4
    time_mask: float = 0.15
    mel_mask: float = 0.125
    level_shift: float = 0.3
    balanced: bool = True
    seed: int = 0
    precision: str = "bf16"
    fused: bool = True
    cuda_graph: bool = True
    deterministic: bool = False
    objective: str | None = None
    mel_pool: str = "avg"
    audio_channels: int = 1
    intensity: bool = False
    crops: str = "random"
    segment_hop_seconds: float = 2.0
    schedule: str = "cosine"
    amsgrad: bool = False
    threshold: float = 0.5
    peak_threshold: float = 0.0
    max_gap_seconds: float | None = None
    min_event_seconds: float = 0.0
    imagenet: bool = False
    mixup_on: str = "features"
    strong_share: float = 1.0
    weak_share: float = 1.0
    pseudo_share: float = 1.0
    unlabelled_share: float = 2.0
    consistency: float = 2.0
    consistency_ramp: float = 0.25
    teacher_decay: float = 0.999
    neighbours: int | None = None
    freeze_batch_norm: bool = False
    frames_per_step: int | None = None
    event_share: float = 0.0
    noise_share: float = 0.0
    target_gap_seconds: float = 0.0
    median_seconds: float = 0.0
    collar: float = 0.2
    tune_on: str = "nothing"
    init: str | None = None

    def __new__(cls, *values: Any, **settings: Any) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        return super().__new__(cls)._with_given([*names[: len(values)], *settings])

    @property
    def given(self) -> frozenset[str]:
        """The settings that somebody chose. The labels or a starting run may decide the others."""
        return vars(self)["_given"]

    def _with_given(self, names: Iterable[str]) -> Self:
        object.__setattr__(self, "_given", frozenset(names))
        return self

    def __post_init__(self) -> None:
        if self.init is not None:
            if not isinstance(self.init, str | os.PathLike):
                raise InputError(f"init must be a run folder, got {self.init!r}")
            object.__setattr__(self, "init", os.fspath(self.init))
        for name, (lowest, highest) in (_WHOLE_NUMBERS | _NUMBERS).items():
            value, whole = getattr(self, name), name in _WHOLE_NUMBERS
            if value is None and getattr(Recipe, name) is None:
                continue
            if not isinstance(value, numbers.Integral if whole else numbers.Real) or not (
                lowest <= getattr(self, name) <= highest
            ):
                kind = "a whole number" if whole else "a number"
                raise InputError(f"{name} must be {kind} from {lowest} to {highest}, got {value!r}")
            object.__setattr__(self, name, (int if whole else float)(getattr(self, name)))
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name} must be one of {', '.join(map(str, choices))}, got {value!r}")
        if not isinstance(self.front_end, LogMelSettings):
            raise InputError(f"front_end must be a LogMelSettings, got {self.front_end!r}")
        if not isinstance(self.model, str):
            raise InputError(f"model must be a name, got {self.model!r}")
        if 0 < self.noise_share < 1e-3:
            raise InputError(f"noise_share must be 0 or at least 0.001, got {self.noise_share}")
        if self.objective == "doa" and self.mixup:
            raise InputError("objective 'doa' needs mixup 0: a mixture of two angles is neither's direction")
        if self.mixup_on == "waveforms" and self.audio_channels > 1:
            raise InputError("mixup_on 'waveforms' needs audio_channels 1")
        self.input_maps  # noqa: B018  (refuses intensity vectors that the audio or front end cannot give)

    @property
    def input_maps(self) -> int:
        return count_maps(self.front_end, self.audio_channels, self.intensity)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], also_known: Iterable[str] = ()) -> Self:
        """A recipe from one flat table of its own settings and its front end's."""
        own = [field.name for field in dataclasses.fields(cls) if field.name != "front_end"]
        for name in settings:
            if name not in own and name not in FRONT_END_SETTINGS:
                known = [*also_known, *own, *FRONT_END_SETTINGS]
                near = difflib.get_close_matches(name, known, 1, 0.75)
                hint = f"did you mean {near[0]!r}?" if near else f"they are {', '.join(known)}"
                raise InputError(f"{name!r} is not a setting; {hint}")
        front_end = {name: settings[name] for name in FRONT_END_SETTINGS if name in settings}
        preset = front_end["preset"] = front_end.get("preset") and str(front_end["preset"])
        front_end.setdefault(
            "sample_rate", PRESETS.get(preset or "", {}).get("sample_rate", DEFAULT_SAMPLE_RATE)
        )
        return cls(
            front_end=make_settings(**front_end), **{name: settings[name] for name in own if name in settings}
        )._with_given(settings)

    def replace(self, **settings: Any) -> Self:
        names = [field.name for field in dataclasses.fields(self)]
        if unknown := [name for name in settings if name not in names]:
            raise InputError(f"{unknown[0]!r} is not a training setting; they are {', '.join(names)}")
        return dataclasses.replace(self, **settings)._with_given([*self.given, *settings])

    def with_defaults(self, **settings: Any) -> Self:
        """With these values for the settings that were not given, or were given as None."""
        used = {
            name: value
            for name, value in settings.items()
            if name not in self.given or getattr(self, name) is None
        }
        return dataclasses.replace(self, **used)._with_given(self.given)

    def to_dict(self) -> dict[str, Any]:
        """Every setting, ready for JSON."""
        settings = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return settings | {"front_end": self.front_end.to_dict()}

    def step_count(self, clips: int) -> int:
        return self.steps or math.ceil(max(FEWEST_DEFAULT_EXAMPLES, DEFAULT_PASSES * clips) / self.batch_size)

    def crop_frames(self, lengths: np.ndarray, tags: bool, frames_per_step: int) -> int:
        """A whole number of model steps. A tag may hold for any part of its clip, so its crops are longer."""
        rate = self.front_end.frame_rate
        seconds = self.crop_seconds or DEFAULT_CROP_SECONDS
        if tags and not self.crop_seconds:
            seconds = float(np.clip(np.median(lengths) / rate, seconds, LONGEST_DEFAULT_CROP_SECONDS))
        return max(1, round(seconds * rate / frames_per_step)) * frames_per_step

    def rate_at(self, step: int, steps: int) -> float:
        """The learning rate. "cosine" is a linear rise, then half a cosine down to zero."""
        if self.schedule != "cosine":
            stairs = step // _STAIR_STEPS if self.schedule == "stairs" else 0
            return self.learning_rate * _STAIR_FACTOR**stairs
        warm_up = math.ceil(_WARM_UP_SHARE * steps)
        if step < warm_up:
            return self.learning_rate * (step + 1) / warm_up
        return self.learning_rate * (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up))) / 2
