"""What `score_features` does with streams and branches, as index arithmetic on a whole batch."""

import math

import torch
from torch import Tensor, nn

from ...data.store.file_features import silent_frame
from ...models.base import Model
from ...models.run import Run
from ..streaming.scoring import apply_heads
from ..streaming.windows import window_steps
from .graph import RowByRow, ceil_divide, pick, positions, size

# The most frames in one pass through a CNN, apart from their context.
_STRETCH_FRAMES = 2048


class Scorer(nn.Module):
    """(batch, maps, frames, mels) -> (batch, classes) and (batch, steps, 1 or 3, classes) with angles."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.stride = run, run.model.frames_per_step
        self.model = run.model  # so that tracing knows its heads as parameters
        crop = torch.zeros(len(run.mean), run.min_frames, run.front_end.n_mels)
        self.embed = RowByRow(_Embedding(run.model), crop, self.stride)
        self.mean, self.scale = run.scaler().unsqueeze(2)
        self.silence = torch.tensor(silent_frame(run.front_end, run.audio_channels, run.intensity))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        run, stride = self.run, self.stride
        own_steps = ceil_divide(size(features, 2), stride)
        features = (self._filled(features) - self.mean) * self.scale
        frames, (window, hop) = size(features, 2), window_steps(run)
        steps = frames // stride
        if run.segment_hop_frames:
            length = frames.clamp(max=run.window_frames)
            starts = _starts(frames - length, run.segment_hop_frames)
            windows = self._embed_at(features, starts, length)
            firsts = starts // stride
            steps = firsts[-1] + size(windows, 2)
        else:
            length = steps.clamp(max=window)
            firsts = _starts(steps - length, hop)
            if run.model.context_frames is None:
                windows = self._embed_at(
                    features, firsts * stride, torch.where(steps > window, window * stride, frames)
                )
            else:
                windows = pick(self._embed_whole(features), 1, firsts[:, None] + positions(length))

        padding = None
        if run.pad_with_silence and run.model.masks_padding:
            padding = (positions(size(windows, 2)) >= own_steps)[None, :, None]
        scores = apply_heads(run, windows.flatten(0, 1), padding)
        scores = scores.reshape(*windows.shape[:2], *scores.shape[1:])
        clips, local = scores[:, :, 0, 0], scores[:, :, 1:]
        clip = clips.mean(1) if run.single_label or run.segment_hop_frames else clips.amax(1)
        return clip, self._stitch(clips, local, firsts, positions(torch.minimum(steps, own_steps)))

    def _filled(self, features: Tensor) -> Tensor:
        frames, least = size(features, 2), self.run.min_frames
        if not self.run.pad_with_silence:
            return pick(features, 2, positions(frames.clamp(min=least)) % frames)
        silence = self.silence[:, None].expand(features.shape[0], -1, -1, -1)
        index = positions(torch.where(frames < least + self.stride, least, frames)).minimum(frames)
        return pick(torch.cat([features, silence], 2), 2, index)

    def _embed_at(self, features: Tensor, starts: Tensor, length: Tensor) -> Tensor:
        """(batch, starts, steps, width)."""
        pieces = pick(features, 2, starts[:, None] + positions(length)).transpose(1, 2)
        embedded = self.embed(pieces.flatten(0, 1))
        return embedded.reshape(*pieces.shape[:2], *embedded.shape[1:])

    def _embed_whole(self, features: Tensor) -> Tensor:
        """(batch, steps, width), from stretches of one length that start at multiples of their context."""
        frames, context = size(features, 2), self.run.model.context_frames or self.stride
        inner = (frames // context - 2).clamp(min=1)
        hop = context * ceil_divide(inner, ceil_divide(inner, math.ceil(_STRETCH_FRAMES / context)))
        length = frames.minimum(hop + 2 * context + frames % context)
        starts = _starts(frames - length, hop)
        embedded = self._embed_at(features, starts, length)
        at = positions(frames // self.stride) * self.stride
        stretch = ((at - context).clamp(min=0) // hop).minimum(size(starts, 0) - 1)
        index = stretch * size(embedded, 2) + (at - starts[stretch]) // self.stride
        return pick(embedded.flatten(1, 2), 1, index)

    def _stitch(self, clips: Tensor, local: Tensor, firsts: Tensor, steps: Tensor) -> Tensor:
        """`Stitcher`, by looking up for each step the windows that can hold it."""
        length, last = size(local, 2), size(firsts, 0) - 1
        window, hop = window_steps(self.run)
        hop_frames = self.run.segment_hop_frames or hop * self.stride
        evenly_spaced = (((steps + 1) * self.stride - 1) // hop_frames).minimum(last - 1)
        latest = torch.where(steps >= firsts[-1], last, evenly_spaced)

        def scores_in(windows: Tensor, places: Tensor) -> Tensor:
            return pick(local.flatten(1, 2), 1, windows * length + places.minimum(length - 1))

        from_latest = scores_in(latest, steps - firsts[latest])
        if self.run.segment_hop_frames:
            scores, of_clips = from_latest[:, :, 0], pick(clips, 1, latest)
        else:
            holders = latest[:, None] - torch.arange(math.ceil(window / hop) + 1)
            exists, holders = holders >= 0, holders.clamp(min=0)
            places = steps[:, None] - firsts[holders]
            weights = ((places + 1).minimum(length - places).clamp(min=0) * exists).float()[..., None]
            scores = (scores_in(holders, places)[:, :, :, 0] * weights).sum(2) / weights.sum(1)
            of_clips = (pick(clips, 1, holders) * weights.sign()).amax(2)
        return torch.cat([scores.minimum(of_clips).unsqueeze(2), from_latest[:, :, 1:]], 2)


def _starts(last: Tensor, hop: Tensor | int) -> Tensor:
    """`segment_starts`, from where the last segment begins."""
    return (positions(ceil_divide(last, hop) + 1) * hop).minimum(last)


class _Embedding(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, features: Tensor) -> Tensor:
        return self.model.embed(features.unsqueeze(0)).squeeze(0)
