"""What each frame of the bank should be scored as."""

import numpy as np

from ...data.clips import ClipTable
from ...data.directions import to_vectors


def frame_targets(
    table: ClipTable, lengths: np.ndarray, frame_rate: float, objective: str = "event"
) -> np.ndarray:
    """(frames of all clips, parts * classes), zero outside events. The shortest event still gets a frame.

    The parts are 1 for "event"; 1, azimuth and elevation for "doa"; x, y and z for "accdoa". Where events of
    one class overlap, the later in the table wins.
    """
    starts, targets = target_runs(table, lengths, frame_rate, objective)
    return np.repeat(targets, np.diff(starts, append=lengths.sum()), 0)


def target_runs(
    table: ClipTable, lengths: np.ndarray, frame_rate: float, objective: str
) -> tuple[np.ndarray, np.ndarray]:
    """`frame_targets` as runs of equal rows: the frame at which each run starts, and its row."""
    assert table.events is not None
    clips, onsets, offsets, labels = table.events
    values = np.ones((len(clips), 1))
    if objective != "event":
        assert table.directions is not None
        values = np.c_[values, table.directions] if objective == "doa" else to_vectors(table.directions)
    starts = (lengths.cumsum() - lengths)[clips]
    begins = np.minimum((onsets * frame_rate).round(), lengths[clips]).astype(np.int64)
    ends = np.minimum(np.maximum((offsets * frame_rate).round(), begins + 1), lengths[clips]).astype(np.int64)
    edges, runs = np.unique(np.r_[starts + begins, starts + ends, 0], return_inverse=True)
    targets = np.zeros((len(edges), values.shape[1], len(table.classes)), np.float32)
    for first, end, label, value in zip(*runs[:-1].reshape(2, -1), labels, values, strict=True):
        targets[first:end, :, label] = value
    return edges, targets.reshape(len(targets), -1)
