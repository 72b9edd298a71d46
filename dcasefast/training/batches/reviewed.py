"""Targets and crops for a pool with reviewed clips. training/verdicts.py has the meaning of the targets."""

import dataclasses

import numpy as np
import torch

from ...data.clips import ClipTable, Events
from ...errors import InputError
from ...ops.mixup_batch import Bank
from ..settings import BatchSettings
from .event_sampling import EventSampler, with_gaps
from .targets import event_frames, target_runs

# Of the crops that are not around an event, where there are annotated clips for the rest.
_LARGEST_REJECTED_SHARE = 0.5


def with_unknown_targets(bank: Bank, table: ClipTable, settings: BatchSettings, objective: str) -> Bank:
    """Where a class is both accepted and rejected, as in overlapping windows, it is present."""
    if objective != "event":
        raise InputError(f"objective {objective!r} cannot learn from reviewed detections; 'event' can")
    assert table.rejected is not None
    classes, partial = len(table.classes), np.flatnonzero(~table.annotated)
    present = with_gaps(table, settings.target_gap_seconds).events
    assert present is not None
    judged = Events.join([table.accepted, table.rejected])
    whole = Events(partial, np.zeros(len(partial)), np.full(len(partial), np.inf), np.full_like(partial, 0))
    # Columns of what is present, of what has a verdict, and one that marks the reviewed clips.
    events = Events.join(
        [
            present,
            judged._replace(label=judged.label + classes),
            whole._replace(label=whole.label + 2 * classes),
        ]
    )
    wide = dataclasses.replace(table, classes=[""] * (2 * classes + 1), events=events)
    starts, runs = target_runs(wide, bank.spans[:, 1].numpy(), settings.front_end.frame_rate, "event")
    is_present, is_judged, is_partial = np.split(runs, [classes, 2 * classes], 1)
    of_clips = np.hstack([table.targets, ~table.annotated[:, None] * (1 - table.targets)], dtype=np.float32)
    return bank._replace(
        clip_targets=torch.from_numpy(of_clips),
        frame_targets=torch.from_numpy(np.hstack([is_present, is_partial * (1 - is_judged)])),
        run_starts=torch.from_numpy(starts),
    )


class ReviewedSampler(EventSampler):
    """Crops a reviewed clip only around its verdicts. A rejection is drawn about as often as an event."""

    def __init__(self, bank: Bank, settings: BatchSettings, frames: int, table: ClipTable) -> None:
        assert table.events is not None and table.rejected is not None
        events, rejections = len(table.events.clip), len(table.rejected.clip)
        if not events:
            settings = dataclasses.replace(settings, event_share=0)
        super().__init__(bank, settings, frames, table)
        lengths, self._annotated = bank.spans[:, 1].numpy(), table.annotated
        self._annotated_ends = (lengths * table.annotated).cumsum()
        self._ends_of_clips = self._starts + lengths
        stretches = table.rejected if rejections else table.accepted
        begins, ends = event_frames(stretches, lengths, settings.front_end.frame_rate)
        starts = self._starts[stretches.clip]
        self._judged = starts + np.minimum(begins, ends - 1), starts + ends
        self._judged_share = 1.0
        if table.annotated.any():
            self._judged_share = min(rejections / max(events, 1), _LARGEST_REJECTED_SHARE)

    def _backgrounds(self, rng: np.random.Generator, count: int) -> np.ndarray:
        rows = super()._backgrounds(rng, count)
        if self._annotated.any():
            is_unknown = ~self._annotated[self._starts.searchsorted(rows, "right") - 1]
            places = rng.integers(self._annotated_ends[-1], size=is_unknown.sum())
            clips = self._annotated_ends.searchsorted(places, "right")
            rows[is_unknown] = self._ends_of_clips[clips] - (self._annotated_ends[clips] - places)
        is_judged, (begins, ends) = rng.random(count) < self._judged_share, self._judged
        chosen = rng.integers(len(begins), size=is_judged.sum())
        rows[is_judged] = rng.integers(begins[chosen], ends[chosen])
        return rows
