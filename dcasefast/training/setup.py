"""From labelled clips and their features to what the loop needs: a new model, a bank and a step."""

import numpy as np
import torch

from ..decoding.settings import Decoding
from ..errors import InputError, option
from ..inference.thresholds import with_method
from ..models import Model, create_model
from ..models.compact import COMPACT_MODELS
from ..models.run import Run
from .batches.augmentation import unaltered, unmasked
from .batches.banks import make_batches, store_scaler
from .batches.feeding import Batches, own_count
from .batches.noise import WithNoise
from .batches.pools import Pools, as_distributions, drawn_pools, pool_settings, quotas
from .batches.remix import Remix
from .batches.waveforms import WaveformBatches
from .custom import NOTHING_CUSTOM, Custom, refuse_verdicts
from .data import LABELLED_POOLS, TrainingData
from .losses import LOSSES, event_and_tag_loss
from .memory import refuse_too_large
from .plan import TrainingPlan
from .settings import ModelSettings
from .starting import Start
from .step import BatchSource, TrainingStep
from .stores import Stores
from .teacher import TEACHERS, Teacher
from .verdicts import ignoring_unknown

_WINDOW_SECONDS = 10.0
_HEADS = {"class": "clip", "tag": "clip", "event": "frame", "doa": "doa", "accdoa": "accdoa"}


def seeded_model(settings: ModelSettings, objective: str, num_classes: int) -> Model:
    """Initial weights come from the seed. torch's own generator stays as it was."""
    mel_pool = settings.mel_pool
    if mel_pool == "max-except-cnn5":
        mel_pool = "avg" if settings.model.startswith("cnn5") else "max"
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        model = create_model(
            settings.model,
            num_classes,
            in_channels=settings.input_maps,
            n_mels=settings.front_end.n_mels,
            head=_HEADS[objective],
            mel_pool=mel_pool,
            fused=settings.fused,
            imagenet=settings.imagenet,
            frames_per_step=settings.frames_per_step,
        )
    if settings.front_end.n_mels < (min_mels := model.min_mels or model.pooled_frames):
        raise InputError(f"{settings.model} needs n_mels of at least {min_mels}")
    return model


def new_run(
    model: Model,
    plan: TrainingPlan,
    classes: list[str],
    frames: int,
    scaler: tuple[np.ndarray, np.ndarray],
) -> Run:
    """A run that scores and decodes as `plan` says, for a model trained on crops of `frames`."""
    rate, segmented = plan.front_end.frame_rate, plan.crops == "segments"
    # What a GRU has learnt holds for the length that it was trained on.
    keeps_length = segmented or model.context_frames is None
    decoding = Decoding.uniform(
        len(classes),
        plan.threshold,
        plan.median_seconds,
        max_gap_seconds=plan.max_gap_seconds,
        peak_threshold=plan.peak_threshold,
        min_event_seconds=plan.min_event_seconds,
    )
    return Run(
        model_name=plan.model,
        model=model,
        front_end=plan.front_end,
        mean=scaler[0],
        std=scaler[1],
        classes=classes,
        single_label=plan.objective == "class",
        min_frames=frames,
        window_frames=frames if keeps_length else max(frames, round(_WINDOW_SECONDS * rate)),
        decoding=with_method(decoding, plan.decoding, plan.collar, plan.merge_ratio),
        audio_channels=plan.audio_channels,
        channel=plan.channel,
        intensity=plan.intensity,
        pad_with_silence=plan.crops == "start",
        segment_hop_frames=max(1, round(plan.segment_hop_seconds * rate)) if segmented else 0,
    )


def prepare(
    model: Model,
    plan: TrainingPlan,
    data: TrainingData,
    stores: Stores,
    device: torch.device,
    start: Start | None = None,
    custom: Custom = NOTHING_CUSTOM,
) -> tuple[Run, TrainingStep]:
    """The untrained run for this data, and the step that trains its model."""
    data = data.with_pools(**drawn_pools(plan, data.pools))
    frames, classes = _crop_frames(model, plan, data, stores), data.training.classes
    # A compact model's last batch norm comes after the mel axis is pooled away.
    extent = frames if plan.model in COMPACT_MODELS else max(frames, plan.front_end.n_mels)
    rows = plan.batch_size
    if "unlabelled" in data.pools and plan.teacher == "labelling":  # a network may get only the labelled ones
        rows -= quotas(plan, data.pools)["unlabelled"]
    if own_count(rows) == 1 and extent < 2 * model.pooled_frames:
        raise InputError("batch norm would see one value at a time: raise batch_size or crop_seconds")
    refuse_too_large(model, plan, frames, device)
    if start:
        start.copy_to(model, classes)
    run = untrained_run(model, plan, data, stores, start)
    loss = event_and_tag_loss if data.mixes_times_and_tags else LOSSES[plan.objective]
    loss = custom.loss_for(plan.objective, data.mixes_times_and_tags, device) or loss
    if data.training.rejected is not None:
        if custom.transform:
            refuse_verdicts(option("transform"))
        loss = ignoring_unknown(loss)
    source = batch_source(run, plan, data, stores, device)
    teacher = _teacher(run, plan, source) if "unlabelled" in data.pools else None
    return run, TrainingStep(model, custom.transformed(source), loss, plan, teacher)


def _teacher(run: Run, plan: TrainingPlan, source: BatchSource) -> Teacher:
    assert isinstance(source, Pools)
    pool = source.sources["unlabelled"]
    assert isinstance(pool, Batches)
    rows = {name: own_count(count) for name, count in quotas(plan, source.sources).items()}
    return TEACHERS[plan.teacher](run, plan, rows, pool)


def untrained_run(
    model: Model, plan: TrainingPlan, data: TrainingData, stores: Stores, start: Start | None
) -> Run:
    """With the crop length and the scaler of this data."""
    frames, classes = _crop_frames(model, plan, data, stores), data.training.classes
    if plan.background_class not in (None, *classes):
        raise InputError(
            f"background_class {plan.background_class!r} is not one of {', '.join(classes):.200}"
        )
    if start:
        scaler = start.run.mean, start.run.std
    else:
        scaler = store_scaler(plan, data.training.filenames, stores.features, frames)
    run = new_run(model, plan, classes, frames, scaler)
    run.has_background = data.has_background
    return run


def _crop_frames(model: Model, plan: TrainingPlan, data: TrainingData, stores: Stores) -> int:
    if plan.objective != "tag":
        return plan.crop_frames(model.pooled_frames)
    tagged = data.pools.get("weak", data.pools.get("pseudo", data.training))
    return plan.crop_frames(model.pooled_frames, stores.features.lengths(tagged.filenames))


def batch_source(
    run: Run, plan: TrainingPlan, data: TrainingData, stores: Stores, device: torch.device
) -> BatchSource:
    # A mean teacher scores all examples before their masks, and then augments them for the student.
    settings = unmasked(plan) if "unlabelled" in data.pools and plan.has_mean_teacher else plan
    strong_targets = "event" if data.mixes_times_and_tags else plan.objective
    sources: dict[str, BatchSource] = {}
    for name, own in pool_settings(settings, data.pools).items():
        targets = strong_targets if name == "strong" else "tag"
        clips = as_distributions(data.pools[name]) if run.single_label else data.pools[name]
        if own.mixup_on == "waveforms":
            assert stores.samples is not None
            waves = make_batches(unaltered(unmasked(own)), clips, stores.samples, run, targets, device)
            remix = Remix(own, run.min_frames, run.scaler().to(device), own_count(own.batch_size))
            sources[name] = WaveformBatches(waves, run, remix)
        else:
            sources[name] = make_batches(own, clips, stores.features, run, targets, device)
        if plan.noise_share and name in LABELLED_POOLS:
            sources[name] = WithNoise(sources[name], own, run)
    return Pools(sources) if len(sources) > 1 else sources.popitem()[1]
