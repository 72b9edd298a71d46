"""What each frame of the bank should be scored as."""

import numpy as np

from ..data.clips import ClipTable
from ..data.directions import to_vectors


def frame_targets(
    table: ClipTable, lengths: np.ndarray, frame_rate: float, objective: str = "event"
) -> np.ndarray:
    """(frames of all clips, parts * classes), zero outside events. The shortest event still gets a frame.

    The parts are 1 for "event"; 1, azimuth and elevation for "doa"; x, y and z for "accdoa". Where events of
    one class overlap, the later in the table wins.
    """
    assert table.events is not None
    clips, onsets, offsets, labels = table.events
    values = np.ones((len(clips), 1))
    if objective != "event":
        assert table.directions is not None
        values = np.c_[values, table.directions] if objective == "doa" else to_vectors(table.directions)
    starts = (lengths.cumsum() - lengths)[clips]
    begins = np.minimum((onsets * frame_rate).round(), lengths[clips]).astype(np.int64)
    ends = np.minimum(np.maximum((offsets * frame_rate).round(), begins + 1), lengths[clips]).astype(np.int64)
    targets = np.zeros((lengths.sum(), values.shape[1], len(table.classes)), np.float32)
    for begin, end, label, value in zip(starts + begins, starts + ends, labels, values, strict=True):
        targets[begin:end, :, label] = value
    return targets.reshape(len(targets), -1)
