"""From one table of clips and their store to batches of them."""

import numpy as np
import torch

from ..data.clips import ClipTable
from ..data.file_features import silent_frame
from ..data.store import Bank as StoredBank
from ..data.store import FeatureStore
from ..inference.scoring import segment_starts
from ..models.run import Run
from ..ops.mixup_batch import Bank
from .batches import Batches
from .recipe import Recipe
from .sampling import Sampler
from .targets import frame_targets


def stored_bank(recipe: Recipe, table: ClipTable, store: FeatureStore, frames: int) -> StoredBank:
    if recipe.crops != "start":
        return store.bank(table.filenames)
    silence = silent_frame(recipe.front_end, recipe.audio_channels, recipe.intensity)
    return store.bank(table.filenames, frames, silence)


def make_batches(
    recipe: Recipe, table: ClipTable, store: FeatureStore, run: Run, objective: str, device: torch.device
) -> Batches:
    """Batches of `recipe.batch_size` examples, with frame targets if the objective takes them."""
    frames = run.min_frames
    features, starts, lengths = stored_bank(recipe, table, store, frames)
    spans, of_clips, of_frames = np.stack([starts, lengths], 1), table.targets, None
    if objective not in ("class", "tag"):
        of_frames = frame_targets(table, lengths, recipe.front_end.frame_rate, objective)
        # The batch kernel mixes clip and frame targets of one width.
        of_clips = np.pad(of_clips, ((0, 0), (0, of_frames.shape[1] - of_clips.shape[1])))
    if run.segment_hop_frames:
        offsets = [segment_starts(length, frames, run.segment_hop_frames) for length in lengths.tolist()]
        clips = np.repeat(np.arange(len(table)), list(map(len, offsets)))
        spans = np.stack([starts[clips] + np.concatenate(offsets), lengths[clips].clip(max=frames)], 1)
        of_clips = of_clips[clips]
    bank = Bank(
        torch.from_numpy(features),
        torch.from_numpy(spans),
        run.scaler(),
        torch.tensor(of_clips).contiguous(),
        None if of_frames is None else torch.from_numpy(of_frames),
    )
    is_masked = run.pad_with_silence and run.model.masks_padding
    unpadded = torch.tensor(store.lengths(table.filenames)) if is_masked else None
    return Batches(bank, Sampler(bank, recipe, frames), device, unpadded)
