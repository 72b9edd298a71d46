"""The detections to review, picked in one pass over their table and in memory that does not grow with it."""

import collections
import csv
import hashlib
import heapq
import math
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from .._core.tables import path_from_cell, text_from_cell
from ..data.labels.rows import EVENT_TITLES
from ..data.problems import FileError
from ..inference.results import Event

PICKS = ("spread", "best")
TITLES = (*EVENT_TITLES, "score")
# A spread is taken from a random sample of this many times its size.
_OVERSAMPLING = 10


class Candidates:
    """Of each class, what is needed to pick up to `most` detections. `totals` counts them all."""

    def __init__(self, path: Path, pick: str, most: int) -> None:
        self._pick, self.totals = pick, collections.Counter[str]()
        self._heaps = collections.defaultdict[str, list[tuple[float, bytes, Event]]](list)
        size = most if pick == "best" else most * _OVERSAMPLING
        for found in _read_detections(path):
            self.totals[found.label] += 1
            # A digest of the detection stands for chance, so the same table always gives the same page.
            luck = hashlib.blake2b(repr((*found, found.score)).encode(), digest_size=8).digest()
            heap, entry = self._heaps[found.label], (found.score if pick == "best" else 0, luck, found)
            if len(heap) < size:
                heapq.heappush(heap, entry)
            else:
                heapq.heappushpop(heap, entry)

    def picked(self, count: int, left_out: Collection[str]) -> dict[str, list[Event]]:
        """By class, the highest score first. A spread has evenly spaced ranks."""
        picked = {}
        for label in sorted(self._heaps.keys() - set(left_out)):
            ranked = sorted((found for *_, found in self._heaps[label]), key=lambda one: (-one.score, one))
            if self._pick == "spread" and len(ranked) > count:
                ranks = ((np.arange(count) + 0.5) * len(ranked) / count).astype(int)
                ranked = [ranked[rank] for rank in ranks]
            picked[label] = ranked[:count]
        return picked


def _read_detections(path: Path) -> Iterator[Event]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.reader(file, delimiter="\t")
        try:
            titles = [title.strip().casefold() for title in next(rows, [])]
            missing = [title for title in TITLES if title not in titles]
            if not missing:
                columns = [titles.index(title) for title in TITLES]
                for cells in rows:
                    if any(map(str.strip, cells)):
                        yield _detection([cells[column].strip() for column in columns])
        except UnicodeDecodeError as error:
            raise FileError(path, "is not UTF-8 text, as predict writes it") from error
        except (ValueError, IndexError, csv.Error) as error:
            cause = "needs a file, times such as 1.5, a label and a score; run predict again"
            raise FileError(path, cause, rows.line_num) from error
    if missing:
        cause = f"has no column {missing[0]!r}; review takes the tab-separated table that predict writes"
        raise FileError(path, cause)


def _detection(cells: list[str]) -> Event:
    name, onset, offset, label, score = cells
    found = Event(path_from_cell(name), float(onset), float(offset), text_from_cell(label), float(score))
    if not (name and label and 0 <= found.onset <= found.offset < math.inf and math.isfinite(found.score)):
        raise ValueError(found)
    return found
