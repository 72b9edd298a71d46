"""The feature store as a map-style Dataset, for those who draw their own batches."""

import os
import random
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import Dataset

from .._core.files import PathLike
from ..data.clips import ClipTable
from ..data.store import FeatureStore
from ..errors import InputError
from .batches.targets import event_frames
from .data import unlabelled_table


class Example(NamedTuple):
    inputs: Tensor  # (channels, frames, mels)
    clip_targets: Tensor  # (classes,)
    frame_targets: Tensor  # (frames, classes), with no frames if the labels have no times


class FeatureDataset(Dataset[Example]):
    """Recordings' features and targets by number, for a `DataLoader` with any number of workers.

    An item has `inputs` (channels, frames, mels), `clip_targets` (classes,) and `frame_targets`
    (frames, classes), which has no frames if the labels have no times.

    Args:
        store: A `FeatureStore`, or its folder.
        labels: A table from `read_labels`, whose annotated clips become the items. Without one, every
            recording of the store is an item, with no classes.
        frames: The length of every item: a crop at a random place, or a shorter recording repeated. By
            default recordings are whole, and so need a batch size of 1 unless they are equally long.
        random_crops: Whether crops are random, by Python's `random`. Otherwise they are central.
        mean: Subtracted from the features: a number, or (channels, mels).
        std: They are then divided by this.

    Attributes:
        filenames: Each item's recording.
        classes: The names of the targets' columns.

    Example:
        >>> clips = dcasefast.FeatureDataset("features", read_labels("labels.csv", "recordings"), frames=128)
        >>> for batch in torch.utils.data.DataLoader(clips, batch_size=32, shuffle=True, num_workers=4):
        ...     loss = criterion(model(batch.inputs), batch.clip_targets)
    """

    def __init__(
        self,
        store: FeatureStore | PathLike,
        labels: ClipTable | None = None,
        *,
        frames: int | None = None,
        random_crops: bool = True,
        mean: ArrayLike = 0.0,
        std: ArrayLike = 1.0,
    ) -> None:
        self._store = FeatureStore(store) if isinstance(store, str | os.PathLike) else store
        if frames is not None and (not isinstance(frames, int) or frames < 1):
            raise InputError(f"frames must be a whole number from 1 up, got {frames!r}")
        if labels is None:
            table = unlabelled_table(self._store.filenames).without_classes([""])
        elif isinstance(labels, ClipTable):
            table = labels.select(labels.annotated)
        else:
            raise InputError(f"labels must be a table from read_labels, got {labels!r:.80}")
        self.filenames, self.classes = table.filenames, table.classes
        self._targets, self._frames, self._random_crops = table.targets, frames, random_crops
        self._mean, self._std = np.asarray(mean, np.float32), np.asarray(std, np.float32)
        lengths = self._store.lengths(table.filenames)  # it refuses a recording that the store lacks
        self._events = None
        if (events := table.events) is not None:
            order = np.argsort(events.clip, kind="stable")
            spans = event_frames(events, lengths, self._store.settings.frame_rate)
            self._events = np.stack([*spans, events.label], 1)[order]
            self._first_events = np.searchsorted(events.clip[order], np.arange(len(table) + 1))

    def __len__(self) -> int:
        return len(self.filenames)

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        name = self.filenames[index]
        # A checksum would read all of a long recording for the sake of one crop.
        features = self._store.verified(name) if self._frames is None else self._store[name]
        frames = self._frames or len(features)
        spare = max(len(features) - frames, 0)
        first = random.randint(0, spare) if spare and self._random_crops else spare // 2
        crop = features[first : first + frames]
        clip_targets = self._targets[index].astype(np.float32)
        frame_targets = np.zeros((0, len(self.classes)), np.float32)
        if self._events is not None:
            frame_targets = np.zeros((len(crop), len(self.classes)), np.float32)
            own = self._events[self._first_events[index] : self._first_events[index + 1]]
            for begin, end, label in own[(own[:, 1] > first) & (own[:, 0] < first + frames)].tolist():
                frame_targets[max(begin - first, 0) : end - first, label] = 1
            frame_targets = np.resize(frame_targets, (frames, len(self.classes)))
            if spare:
                clip_targets = frame_targets.max(0)
        if len(crop) < frames:
            crop = np.resize(crop, (frames, *crop.shape[1:]))
        inputs = np.ascontiguousarray(((crop - self._mean) / self._std).transpose(1, 0, 2))
        return Example(*map(torch.from_numpy, (inputs, clip_targets, frame_targets)))
