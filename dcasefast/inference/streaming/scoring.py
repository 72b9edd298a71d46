"""Clip and step scores for the features of recordings of any length, in memory that does not grow with it."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ...models import DirectionCNN
from ...models.run import Run
from ..device import autocast, convolution_search
from ..scores import Collector, RecordingScores, Sink
from .windows import Cutter, Piece, Segmenter, Stitcher, Tape, Window, capped, segment_starts, window_steps

# Frames in one pass through the model, which bounds its memory.
_BATCH_FRAMES = {"cpu": 4096, "cuda": 32768}
# Stored recordings whose scores are held at once.
_GROUP_FRAMES = 1 << 18

Outcome = list[Window] | Tensor  # a piece's windows, or the (steps, width) embedding of a stretch


class Lanes(Protocol):
    """Threads that run batches."""

    @property
    def share(self) -> int:
        """How many batches one caller should leave waiting or running."""

    def submit(self, batch: Callable[[], list[Outcome]]) -> Future[list[Outcome]]: ...


def score_into(
    sinks: Sequence[Sink], run: Run, recordings: Sequence[np.ndarray], precision: str = "fp32"
) -> None:
    """Scores each unscaled (frames, channels, mels) array into its sink. The model is in evaluation mode."""
    batcher = Batcher(run, precision)
    with convolution_search(False):
        for features, sink in sorted(zip(recordings, sinks, strict=True), key=lambda pair: len(pair[0])):
            stream = ScoreStream(batcher, sink)
            stream.push(features)
            stream.finish()
        batcher.drain()


def score_features(
    run: Run, recordings: Sequence[np.ndarray], precision: str = "fp32"
) -> list[RecordingScores]:
    """`score_into`, keeping all. A recording is taken to last as long as its frames."""
    collectors, frame_rate = [Collector() for _ in recordings], run.front_end.frame_rate
    score_into(collectors, run, recordings, precision)
    for collector, features in zip(collectors, recordings, strict=True):
        collector.duration = len(features) / frame_rate
    return [collector.scores(run.model.frames_per_step / frame_rate) for collector in collectors]


def frame_groups(lengths: np.ndarray) -> list[np.ndarray]:
    """The rows of recordings of these lengths, in groups to score together."""
    return np.split(np.arange(len(lengths)), np.flatnonzero(np.diff(lengths.cumsum() // _GROUP_FRAMES)) + 1)


class Batcher:
    """Runs pieces in batches, on `lanes` or else at once, and hands over their outcomes in order.

    Batches depend on the pieces alone, never on timing, so the same pieces give the same bits.
    """

    def __init__(self, run: Run, precision: str = "fp32", lanes: Lanes | None = None) -> None:
        self.run, self._precision, self._lanes = run, precision, lanes
        self._device = next(run.model.parameters()).device
        self.limit = _BATCH_FRAMES[self._device.type]
        self._pieces: list[Piece] = []
        self._frames = 0
        self._takers: collections.deque[Callable[[Outcome], None]] = collections.deque()
        self._running: collections.deque[Future[list[Outcome]]] = collections.deque()

    def add(self, piece: Piece, take: Callable[[Outcome], None]) -> None:
        if self._frames + len(piece.features) > self.limit:
            self.flush()
        self._pieces.append(piece)
        self._takers.append(take)
        self._frames += len(piece.features)

    def flush(self) -> None:
        if not self._pieces:
            return
        batch = functools.partial(_run_batch, self.run, self._pieces, self._device, self._precision)
        self._pieces, self._frames = [], 0
        if self._lanes is None:
            self._hand_over(batch())
            return
        self._running.append(self._lanes.submit(batch))
        while len(self._running) > self._lanes.share:
            self._hand_over(self._running.popleft().result())

    def drain(self) -> None:
        self.flush()
        while self._running:
            self._hand_over(self._running.popleft().result())

    def _hand_over(self, outcomes: list[Outcome]) -> None:
        for outcome in outcomes:
            self._takers.popleft()(outcome)


class ScoreStream:
    """One recording on its way through a batcher. Its sink has all the scores once that is drained."""

    def __init__(self, batcher: Batcher, sink: Sink) -> None:
        self._batcher, self._run, self._sink = batcher, batcher.run, sink
        self._cutter, self._stitcher = Cutter(batcher.run, batcher.limit), Stitcher(batcher.run)
        self._embedded = Tape(torch.cat)
        self._segmenter = Segmenter(self._embedded, *window_steps(batcher.run))
        self._pieces_out, self._is_cut = 0, False

    def push(self, features: np.ndarray) -> None:
        self._send(self._cutter.push(features))

    def finish(self) -> None:
        self._send(self._cutter.finish())
        self._is_cut = True

    def _send(self, pieces: Iterable[Piece]) -> None:
        # A piece waits in the batcher at least until the next call, so the last finds `_is_cut` set.
        for piece in pieces:
            self._pieces_out += 1
            self._batcher.add(piece, self._take)

    def _take(self, outcome: Outcome) -> None:
        self._pieces_out -= 1
        is_last = self._is_cut and not self._pieces_out
        windows = self._windows_of(outcome, is_last) if isinstance(outcome, Tensor) else outcome
        if is_last and len(windows) == 1 and self._stitcher.is_empty:
            self._sink.push(capped(windows[0].steps.copy(), windows[0].clip))
            self._sink.finish(windows[0].clip.copy())
            return
        steps = [self._stitcher.add(window) for window in windows]
        if is_last:
            rest, clip = self._stitcher.finish()
            self._sink.push(np.concatenate([*steps, rest]))
            self._sink.finish(clip)
        elif steps:
            self._sink.push(np.concatenate(steps))

    @torch.no_grad()
    def _windows_of(self, stretch: Tensor, is_last: bool) -> list[Window]:
        self._embedded.append(stretch)
        if not (windows := dict(self._segmenter.take(is_last))):
            return []
        packed = self._run.checked(apply_heads(self._run, torch.stack(list(windows.values()))).cpu().numpy())
        return [Window(start, rows[0, 0], rows[1:]) for start, rows in zip(windows, packed, strict=True)]


@torch.no_grad()
def _run_batch(run: Run, pieces: list[Piece], device: torch.device, precision: str) -> list[Outcome]:
    """Pieces of equal length go through the model together, and the host waits for the device once."""
    alike = collections.defaultdict(list)
    for index, piece in enumerate(pieces):
        alike[len(piece.features), piece.context_steps].append(index)
    outcomes: dict[int, Outcome] = {}
    scored = []
    for (_, context), indices in alike.items():
        own = [pieces[index] for index in indices]
        with autocast(device, precision):
            embedded = run.model.embed(_inputs(run, own, device)).float()
        if context is None:
            scored.append((indices, *_score_windows(run, own, embedded)))
        else:
            outcomes.update(zip(indices, embedded[:, context : context + own[0].steps], strict=True))
    on_host = [packed.to("cpu", non_blocking=True) for *_, packed in scored]
    if scored and device.type == "cuda":
        torch.cuda.current_stream(device).record_event().synchronize()
    for (indices, starts, _), packed in zip(scored, on_host, strict=True):
        for index, windows in zip(indices, run.checked(packed.numpy()), strict=True):
            _, first, steps, _ = pieces[index]
            outcomes[index] = [
                Window(first + start, rows[0, 0], rows[1 : 1 + steps])
                for start, rows in zip(starts, windows, strict=True)
            ]
    return [outcomes[index] for index in range(len(pieces))]


def _inputs(run: Run, pieces: list[Piece], device: torch.device) -> Tensor:
    frames, channels, mels = pieces[0].features.shape
    maps = [piece.features.swapaxes(0, 1) for piece in pieces]
    if any(isinstance(one, Tensor) for one in maps):
        inputs = torch.stack([torch.as_tensor(one).to(device) for one in maps]).contiguous()
    else:
        inputs = torch.empty(
            (len(pieces), channels, frames, mels), dtype=torch.float32, pin_memory=device.type == "cuda"
        )
        np.stack(maps, out=inputs.numpy())
    mean, scale = run.scaler().to(device, non_blocking=True).unsqueeze(2)
    return inputs.to(device, non_blocking=True).sub_(mean).mul_(scale)


def _score_windows(run: Run, pieces: list[Piece], embedded: Tensor) -> tuple[list[int], Tensor]:
    """Where the windows of each piece start, and (pieces, windows, ...) of what `apply_heads` gives."""
    count, (size, hop) = embedded.shape[1], window_steps(run)
    starts = segment_starts(count, size, hop)
    windows = torch.stack([embedded[:, start : start + size] for start in starts], 1).flatten(0, 1)
    padding, real = None, [piece.steps for piece in pieces]
    if run.pad_with_silence and run.model.masks_padding and min(real) < count:
        padding = torch.from_numpy(np.arange(count)[:, None] >= np.array(real)[:, None, None])
        padding = padding.to(embedded.device, non_blocking=True)
    return starts, apply_heads(run, windows, padding).unflatten(0, (len(pieces), -1))


def apply_heads(run: Run, windows: Tensor, padding: Tensor | None = None) -> Tensor:
    """(windows, steps, width) -> (windows, 1 + steps, 1 or 3, classes): clip scores, then each step's."""
    model = run.model
    logits = torch.cat([model.clip_logits(windows, padding).unsqueeze(1), model.step_logits(windows)], 1)
    scores = (logits.softmax(2) if run.single_label else logits.sigmoid()).unsqueeze(2)
    if not isinstance(model, DirectionCNN):
        return scores
    return torch.cat([scores, torch.nn.functional.pad(model.step_angles(windows), (0, 0, 0, 0, 1, 0))], 2)
