"""Every training setting, grouped by the part that takes it. Importing this does not import torch.

A field here is a keyword, a TOML key, a flag or --set name, and a row of the manual's table.
"""

import dataclasses
import math

import numpy as np

from .._core.settings import check_settings, setting
from ..decoding.settings import FIRST_MERGE_RATIO, MEDIAN, METHODS
from ..errors import InputError, option
from ..features import LogMelSettings, front_end_from
from ..features.foa import count_maps

CHECKPOINT_SECONDS = 30.0
DEMO_STEPS = 200
DEFAULT_CROP_SECONDS = 2.0
LONGEST_DEFAULT_CROP_SECONDS = 10.0
MOST_FRAMES_PER_STEP = 32
_WARM_UP_SHARE = 0.1
_STAIR_STEPS, _STAIR_FACTOR = 200, 0.9
_SHARE = (0, 1)
_SECONDS = (0, 3600)
_SOME_SECONDS = (1e-3, 3600)
_POOL_SHARE = (1e-3, 2**16)
_TEACHERS_OBJECTIVES = {"labelling": "class", "tagging": "tag", "detecting": "event"}  # "mean" suits any


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputSettings:
    """What every part needs."""

    front_end: LogMelSettings = dataclasses.field(default_factory=front_end_from)
    audio_channels: int = setting(
        1, "1 mixes any recording to mono. With more, each recording must have that many.", within=(1, 64)
    )
    channel: int | None = setting(
        None,
        "Read this channel alone, counted from 0, and not the average of them all.",
        within=(0, 1023),
        flag=True,
    )
    intensity: bool = setting(False, "Add intensity vectors to four channels of Ambisonics.")
    seed: int = setting(0, "Decides the initial weights and every batch.", within=(0, 2**63 - 1), flag=True)

    def __post_init__(self) -> None:
        check_settings(self)
        count_maps(self.front_end, self.audio_channels, self.intensity)  # refuses what the audio cannot give
        if self.channel is not None and self.audio_channels > 1:
            raise InputError(f"{option('channel', self.channel)} needs {option('audio_channels', 1)}")

    @property
    def input_maps(self) -> int:
        return count_maps(self.front_end, self.audio_channels, self.intensity)

    @property
    def units_per_decibel(self) -> float | None:
        """How much the features rise when a sound gets 1 dB louder. None if some of them are not levels."""
        front_end = self.front_end
        if front_end.log is None or front_end.deltas or self.intensity:
            return None
        return front_end.gain * (1 if front_end.log == "db" else math.log(10) * front_end.power / 20)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSettings(InputSettings):
    """For making the network."""

    model: str = setting(
        "cnn9-avg",
        "Such as compact-trio, cnn9-avg, crnn-small or crnn-resnet50.",
        flag=True,
        default_text="a compact one, by the labels",
    )
    init: str | None = setting(
        None, "A run whose model, weights and front end training starts from.", flag=True
    )
    imagenet: bool = setting(False, "Start a backbone from its ImageNet weights.")
    objective: str | None = setting(
        None,
        "What the model learns: one class, tags, events, or events with directions.",
        choices=("class", "tag", "event", "doa", "accdoa"),
        default_text="by the labels",
    )
    mel_pool: str = setting("avg", "How the mel axis is pooled.", choices=("avg", "max", "max-except-cnn5"))
    frames_per_step: int | None = setting(
        None,
        "Input frames for each output frame.",
        within=(1, MOST_FRAMES_PER_STEP),
        default_text="the model's; by the events",
    )
    fused: bool = setting(True, "Use our kernels rather than stock layers.", flag=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchSettings(InputSettings):
    """For drawing and augmenting one pool's examples."""

    batch_size: int = setting(
        16, "Examples in a step.", within=(1, 2**16), flag=True, default_text="compact: 32; else 16"
    )
    balanced: bool = setting(
        True, "Draw every class equally often. Clips without a label count as one class.", flag=True
    )
    crop_seconds: float | None = setting(
        None,
        "An example's length, rounded to output frames. A shorter clip is repeated.",
        within=_SOME_SECONDS,
        default_text="by the labels",
        flag=True,
    )
    crops: str = setting(
        "random",
        "Where a crop starts: around a loud frame or an event, anywhere, at the clip's start (filled up with "
        "silence), or at fixed segments whose scores are averaged.",
        choices=("random", "uniform", "start", "segments"),
    )
    crop_loudness: float = setting(
        0.5,
        "A crop holds a frame this loud: 0 is its clip's quietest, 1 its loudest.",
        within=_SHARE,
        flag=True,
    )
    segment_hop_seconds: float = setting(2.0, "The distance between segments.", within=_SOME_SECONDS)
    event_share: float = setting(
        0.0,
        "The share of crops that are placed on an event.",
        within=_SHARE,
        default_text="0.5 for a detector",
    )
    noise_share: float = setting(
        0.0,
        "The share of examples that are plain noise or silence, on which no class should score.",
        within=(0, 0.5),
        default_text="0.05",
    )
    background_class: str | None = setting(
        None,
        "The class that those examples belong to.",
        default_text="one called noise, background or the like",
    )
    target_gap_seconds: float = setting(
        0.0,
        "Targets of successive events of a class are kept this far apart.",
        within=_SECONDS,
        default_text="by the events",
    )
    mixup: float = setting(
        0.4,
        "Two crops are mixed with a weight from Beta(mixup, mixup). 0 mixes nothing.",
        within=(0, 1000),
        flag=True,
        default_text="compact: 1; else 0.4",
    )
    mixup_on: str = setting(
        "features",
        "What is mixed: the features, the powers that they stand for, or the samples.",
        choices=("features", "powers", "waveforms"),
        flag=True,
        default_text="compact: powers; else features",
    )
    mixup_share: float = setting(
        1.0, "The share of examples that are mixed.", within=_SHARE, default_text="compact: 0.5; else 1"
    )
    peak_matching_db: float = setting(
        0.0,
        "Crops that are mixed in are first made as loud as the main one, by up to this gain or loss.",
        within=(0, 200),
        default_text="compact: 30 without times; else 0",
    )
    background_share: float = setting(
        0.0,
        "The share of examples that get another clip as background, turned down by 10 to 30 dB.",
        within=_SHARE,
    )
    time_stretch: float = setting(
        0.0, "A crop is played up to 1 + this times as fast, or as slowly.", within=_SHARE
    )
    mel_shift: float = setting(
        0.0,
        "A crop is moved up or down by at most this share of the mel bands.",
        within=_SHARE,
        default_text="compact, up to 50 kHz: 0.1, 0.04 or 0, by the sounds; else 0",
    )
    equaliser_db: float = setting(
        0.0,
        "The largest gain or loss of a random, smooth equaliser.",
        within=(0, 100),
        default_text="compact: 5; else 0",
    )
    time_mask: float = setting(
        0.15,
        "The widest of two masks in time, as a share of the crop.",
        within=_SHARE,
        flag=True,
        default_text="compact: 0; else 0.15, or 0 for a detector",
    )
    mel_mask: float = setting(
        0.125,
        "The widest of two masks of mel bands, as a share of them.",
        within=_SHARE,
        flag=True,
        default_text="compact: 0; else 0.125",
    )
    level_shift: float = setting(
        0.3, "The largest random change of level, in standard deviations.", within=(0, 100), flag=True
    )
    neighbours: int | None = setting(
        None,
        "Stream the store, drawing this many neighbouring clips together.",
        within=(1, 2**16),
        default_text="by the store's size",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 < self.noise_share < 1e-3:
            raise InputError(f"noise_share must be 0 or at least 0.001, got {self.noise_share}")
        if self.mixup_on == "waveforms" and self.audio_channels > 1:
            raise InputError("mixup_on 'waveforms' needs audio_channels 1")
        on_levels = self.peak_matching_db, self.background_share, self.equaliser_db
        if (self.mixup_on == "powers" or any(on_levels)) and self.units_per_decibel is None:
            raise InputError(
                "mixup_on 'powers', peak_matching_db, background_share and equaliser_db need features that "
                "are all levels: with a logarithm, and without deltas or intensity"
            )
        if self.time_stretch and self.crops in ("start", "segments"):
            raise InputError(f"crops {self.crops!r} have fixed edges, so time_stretch must be 0")

    def crop_frames(self, frames_per_step: int, tagged_lengths: np.ndarray | None = None) -> int:
        """Whole output frames. A tag may hold for any part of its clip, so its crops are longer."""
        rate, seconds = self.front_end.frame_rate, self.crop_seconds or DEFAULT_CROP_SECONDS
        if tagged_lengths is not None and not self.crop_seconds:
            seconds = float(np.clip(np.median(tagged_lengths) / rate, seconds, LONGEST_DEFAULT_CROP_SECONDS))
        return max(1, round(seconds * rate / frames_per_step)) * frames_per_step


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolSettings(BatchSettings):
    """For joining the pools, and for the teacher."""

    strong_share: float = setting(1.0, "The part of a batch for clips with times.", within=_POOL_SHARE)
    weak_share: float = setting(1.0, "The part of a batch for clips with tags.", within=_POOL_SHARE)
    pseudo_share: float = setting(
        1.0,
        "The part of a batch for pseudo-labelled clips.",
        within=_POOL_SHARE,
        default_text="a compact tagger: 0.5; else 1",
    )
    pseudo_as_unlabelled: bool = setting(
        False,
        "Without other unlabelled clips, the pseudo-labelled ones are also the teacher's.",
        default_text="a compact tagger: true; else false",
    )
    unlabelled_share: float = setting(
        2.0,
        "The part of a batch for unlabelled clips.",
        within=_POOL_SHARE,
        default_text="compact: 1.5 for classes, 1 for tags, 0.6 for events; else 2",
    )
    teacher: str = setting(
        "mean",
        "What a teacher gives unlabelled clips: classes, tags and frame scores, events, or all its scores.",
        choices=(*_TEACHERS_OBJECTIVES, "mean"),
        default_text="compact: labelling, tagging or detecting; else mean",
    )
    consistency: float = setting(
        2.0,
        "The weight of the teacher's loss.",
        within=(0, 1000),
        default_text="compact: 1.5 for classes, 0.5 for events; else 2",
    )
    consistency_ramp: float = setting(
        0.25, "The share of the steps over which that weight rises.", within=_SHARE
    )
    teacher_decay: float = setting(
        0.999,
        "How much of itself the teacher keeps in a step.",
        within=_SHARE,
        default_text="compact: 0.98; else 0.999",
    )

    @property
    def has_mean_teacher(self) -> bool:
        """Such a teacher scores the labelled examples too, before their masks and changes of level."""
        return self.teacher in ("mean", "tagging")


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepSettings(ModelSettings):
    """For the optimiser's step."""

    steps: int | None = setting(
        None, "Updates of the weights.", within=(1, 10**8), default_text="by the amount of data", flag=True
    )
    minutes: float | None = setting(
        None,
        "Train for about this long, once the audio is read. It decides the steps and the model's size.",
        within=(1e-3, 10**6),
        default_text="none",
        flag=True,
    )
    optimiser: str = setting(
        "adamw",
        "Muon makes each hidden layer's update orthogonal, and leaves the other weights to AdamW.",
        choices=("adamw", "muon"),
        default_text="compact: muon; else adamw",
    )
    learning_rate: float = setting(
        1e-3,
        "The peak rate.",
        within=(0, 10),
        flag=True,
        default_text="compact: 0.01; else 0.001; 0.0003 with init",
    )
    schedule: str = setting(
        "cosine",
        "Cosine rises for a tenth of the steps, then falls to zero. Stairs is times 0.9 every 200.",
        choices=("cosine", "stairs", "constant"),
    )
    weight_decay: float = setting(
        0.05,
        "The decay of convolution and linear weights.",
        within=(0, 100),
        flag=True,
        default_text="compact: 0.2; else 0.05",
    )
    amsgrad: bool = setting(False, "Use Adam's AMSGrad variant.")
    freeze_batch_norm: bool = setting(
        False, "Keep batch norm's statistics fixed. Its scales and shifts learn."
    )
    precision: str = setting(
        "bf16",
        "On a GPU. A CPU uses float32.",
        choices=("bf16", "fp16", "fp32"),
        default_text="bf16; fp16 on a T4 or V100",
        flag=True,
    )
    cuda_graph: bool = setting(True, "On a GPU, capture the step once and replay it.", flag=True)
    patience: int | None = setting(
        None,
        "Stop after this many checks without a gain on a tenth of the training clips, and keep the best "
        "weights. Checks are a twentieth of the steps apart.",
        within=(1, 20),
        default_text="none",
        flag=True,
    )
    deterministic: bool = setting(False, "Repeat bit for bit on a GPU too.", flag=True)

    def rate_at(self, step: int, steps: int) -> float:
        """The learning rate."""
        if self.schedule == "constant":
            return self.learning_rate
        if self.schedule == "stairs":
            return self.learning_rate * _STAIR_FACTOR ** (step // _STAIR_STEPS)
        warm_up = math.ceil(_WARM_UP_SHARE * steps)
        if step < warm_up:
            return self.learning_rate * (step + 1) / warm_up
        return self.learning_rate * (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up))) / 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodingSettings(InputSettings):
    """For turning scores into events."""

    collar: float = setting(
        0.2,
        "How exact an event's times must be, in seconds.",
        within=_SOME_SECONDS,
        default_text="by the events",
        flag=True,
    )
    decoding: str = setting(
        MEDIAN,
        "Whether a threshold on filtered scores or their change points give the events' edges.",
        choices=METHODS,
        default_text="change-points for a detector; else median",
    )
    merge_ratio: float = setting(
        FIRST_MERGE_RATIO,
        "Change points close a gap unless a neighbour's highest score is this many times the gap's lowest.",
        within=(1, 1000),
        default_text="compact: 30; else 3",
    )
    threshold: float = setting(0.5, "A class is active at or above this score.", within=_SHARE)
    median_seconds: float = setting(
        0.0, "The length of the median filter on scores.", within=_SECONDS, default_text="by the events"
    )
    peak_threshold: float = setting(0.0, "An event needs a score above this.", within=_SHARE)
    max_gap_seconds: float | None = setting(
        None, "Active stretches this close are one event.", within=_SECONDS, default_text="0.25; 0 with times"
    )
    min_event_seconds: float = setting(0.0, "An event must be longer than this.", within=_SECONDS)
    tune_on: str = setting(
        "nothing",
        "The clips on which each class's threshold and filter are searched.",
        choices=("nothing", "training", "held-out"),
        default_text="by the events",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingSettings(DecodingSettings, StepSettings, PoolSettings):
    adaptive: bool = setting(
        True, "Let the audio and the events decide the settings that are not given. DCASE recipes do not."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        suited = _TEACHERS_OBJECTIVES.get(self.teacher)
        if suited and self.objective not in (None, suited):
            raise InputError(
                f"teacher {self.teacher!r} is for the objective {suited!r}, not {self.objective!r}"
            )
        if self.objective == "doa" and self.mixup:
            raise InputError("objective 'doa' needs mixup 0: a mixture of two angles is neither's direction")
