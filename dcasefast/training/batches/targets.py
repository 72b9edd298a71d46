"""What each frame of the bank should be scored as."""

import numpy as np

from ...data.clips import ClipTable, Events
from ...data.directions import to_vectors


def event_frames(events: Events, lengths: np.ndarray, frame_rate: float) -> tuple[np.ndarray, np.ndarray]:
    """Each event's first frame in its clip, and the frame after its last. The shortest still gets a frame."""
    begins = np.minimum((events.onset * frame_rate).round(), lengths[events.clip])
    ends = np.minimum(np.maximum((events.offset * frame_rate).round(), begins + 1), lengths[events.clip])
    return begins.astype(np.int64), ends.astype(np.int64)


def target_runs(
    table: ClipTable, lengths: np.ndarray, frame_rate: float, objective: str
) -> tuple[np.ndarray, np.ndarray]:
    """The targets of all clips' frames, as runs of equal rows: the frame at which each starts, and its row.

    A row is (parts * classes), and zero outside events. The parts are 1 for "event"; 1, azimuth and elevation
    for "doa"; x, y and z for "accdoa". Where events of one class overlap, the later in the table wins.
    """
    assert table.events is not None
    clips, _, _, labels = table.events
    values = np.ones((len(clips), 1))
    if objective != "event":
        assert table.directions is not None
        values = np.c_[values, table.directions] if objective == "doa" else to_vectors(table.directions)
    starts = (lengths.cumsum() - lengths)[clips]
    begins, ends = event_frames(table.events, lengths, frame_rate)
    edges, runs = np.unique(np.r_[starts + begins, starts + ends, 0], return_inverse=True)
    targets = np.zeros((len(edges), values.shape[1], len(table.classes)), np.float32)
    for first, end, label, value in zip(*runs[:-1].reshape(2, -1), labels, values, strict=True):
        targets[first:end, :, label] = value
    return edges, targets.reshape(len(targets), -1)
