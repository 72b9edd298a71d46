"""From one table of clips and their store to batches of them. The features stay where the store has them."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch

from ...data.clips import ClipTable
from ...data.store import FeatureStore
from ...data.store.feature_store import FEATURE_TYPE
from ...data.store.file_features import silent_frame
from ...data.store.shard_map import ShardMap
from ...inference.streaming.scoring import segment_starts
from ...models.run import Run
from ...ops.mixup_batch import Bank
from ..settings import BatchSettings
from .crops import is_large
from .event_sampling import EventSampler, with_gaps
from .feeding import Batches
from .reviewed import ReviewedSampler, with_unknown_targets
from .sampling import Sampler
from .scaler import fit_scaler, scaler_rows
from .targets import target_runs


def mapped_bank(
    settings: BatchSettings, filenames: Sequence[str], store: FeatureStore, frames: int
) -> tuple[Bank, ShardMap]:
    """A bank of these recordings, which as yet scales nothing and has no classes."""
    shards, starts, lengths, shape = store.mapped(filenames)
    values, width = shards.memory.view(FEATURE_TYPE), shape[0] * shape[1]
    with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors
        features = torch.from_numpy(values[: len(values) // width * width].reshape(-1, *shape))
    places, padding = np.stack([starts // FEATURE_TYPE.itemsize, lengths], 1), None
    if settings.crops == "start":
        lengths = np.full_like(lengths, frames)
        silence = silent_frame(settings.front_end, settings.audio_channels, settings.intensity)
        padding = torch.zeros(shape) if store.holds_samples else torch.tensor(silence)
    bank = Bank(
        features,
        torch.from_numpy(np.stack([lengths.cumsum() - lengths, lengths], 1)),
        torch.stack([torch.zeros(shape), torch.ones(shape)]),
        torch.empty(len(lengths), 0),
        places=torch.from_numpy(places),
        padding=padding,
    )
    if not is_large(bank, settings):  # a large one is never read whole
        store.verify(filenames)
    return bank, shards


def store_scaler(
    settings: BatchSettings, filenames: Sequence[str], store: FeatureStore, frames: int
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation of these recordings, as crops of `frames` see them."""
    rows = scaler_rows(*mapped_bank(settings, filenames, store, frames), settings)
    reach = math.ceil(settings.mel_shift * settings.front_end.n_mels)
    mean, std = fit_scaler(rows, settings.audio_channels, settings.front_end.channels, reach)
    if not np.isfinite(mean).all():
        store.verify(filenames)  # it names the shard
    return mean, std


def make_batches(
    settings: BatchSettings,
    table: ClipTable,
    store: FeatureStore,
    run: Run,
    objective: str,
    device: torch.device,
) -> Batches:
    """Batches of `settings.batch_size` examples, with frame targets if the objective takes them."""
    frames, names = run.min_frames, table.filenames
    bank, shards = mapped_bank(settings, names, store, frames)
    if not store.holds_samples:
        bank = bank._replace(scaler=run.scaler())
    bank = _with_targets(bank, table, settings, objective)
    if run.segment_hop_frames:
        bank, clips = _in_segments(bank, frames, run.segment_hop_frames)
        names = [names[clip] for clip in clips.tolist()]
    is_masked = run.pad_with_silence and run.model.masks_padding
    unpadded = bank.locations()[:, 1] if is_masked else None
    large = shards if is_large(bank, settings) else None
    if table.rejected is not None and settings.crops == "random":
        return Batches(bank, ReviewedSampler(bank, settings, frames, table), device, unpadded, large)
    seeks_events = (
        settings.event_share
        and settings.crops == "random"
        and bank.frame_targets is not None
        and table.targets.any()
    )
    sampler = (
        EventSampler(bank, settings, frames, table)
        if seeks_events
        else Sampler(bank, settings, frames, names, run.single_label)
    )
    return Batches(bank, sampler, device, unpadded, large)


def _with_targets(bank: Bank, table: ClipTable, settings: BatchSettings, objective: str) -> Bank:
    if table.rejected is not None:
        return with_unknown_targets(bank, table, settings, objective)
    of_clips = np.require(table.targets, np.float32, ["C", "W"])
    if objective not in ("class", "tag"):
        table = with_gaps(table, settings.target_gap_seconds)
        starts, of_runs = target_runs(
            table, bank.spans[:, 1].numpy(), settings.front_end.frame_rate, objective
        )
        bank = bank._replace(frame_targets=torch.from_numpy(of_runs), run_starts=torch.from_numpy(starts))
        # The batch kernel mixes clip and frame targets of one width.
        of_clips = np.pad(of_clips, ((0, 0), (0, of_runs.shape[1] - of_clips.shape[1])))
    return bank._replace(clip_targets=torch.from_numpy(of_clips))


def _in_segments(bank: Bank, frames: int, hop: int) -> tuple[Bank, torch.Tensor]:
    """The bank with a span for each segment, and the clip that each is from."""
    starts = [segment_starts(length, frames, hop) for length in bank.spans[:, 1].tolist()]
    clips = torch.repeat_interleave(torch.tensor(list(map(len, starts))))
    offsets = torch.from_numpy(np.concatenate(starts))
    spans, places = bank.spans[clips], bank.locations()[clips]
    spans[:, 0] += offsets
    places[:, 0] += offsets * bank.features[0].numel()
    spans[:, 1] = places[:, 1] = places[:, 1].clamp(max=frames)
    return bank._replace(spans=spans, places=places, clip_targets=bank.clip_targets[clips]), clips
