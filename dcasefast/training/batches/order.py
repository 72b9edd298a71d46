"""The order in which clips are drawn: classes take turns, and a large bank is read in long pieces."""

import itertools
from collections.abc import Sequence

import numpy as np

from ...ops.mixup_batch import Bank
from ..settings import BatchSettings
from .crops import is_large

_ORDER_STREAM, _TURN_STREAM, _PIECE_STREAM = 0, 1, 4
_PIECE_BYTES = 4 << 20
_FEWEST_PIECES_IN_A_BLOCK = 128


class _Queue:
    """Goes through its members over and over, in a new order each time."""

    def __init__(self, members: np.ndarray, seed: list[int]) -> None:
        self._members, self._seed = members, seed
        self._latest = -1, members  # a lap and its order

    def at(self, positions: np.ndarray) -> np.ndarray:
        """The members at these rising positions of the endless sequence."""
        laps, places = np.divmod(positions, len(self._members))
        found = np.empty_like(positions)
        edges = [0, *(np.flatnonzero(np.diff(laps)) + 1), len(laps)]
        lap, order = self._latest
        for begin, end in itertools.pairwise(edges):
            if laps[begin] != lap:
                lap, order = laps[begin], self._shuffled(laps[begin])
            found[begin:end] = order[places[begin:end]]
        self._latest = lap, order
        return found

    def _shuffled(self, lap: int) -> np.ndarray:
        return np.random.default_rng([*self._seed, lap]).permutation(self._members)


class _PieceQueue(_Queue):
    """Goes through all the clips, and keeps those of one piece together."""

    def __init__(self, piece_of_clip: np.ndarray, seed: list[int]) -> None:
        super().__init__(np.arange(len(piece_of_clip)), seed)
        self._pieces = piece_of_clip

    def _shuffled(self, lap: int) -> np.ndarray:
        turns = np.random.default_rng([*self._seed, lap]).permutation(self._pieces.max() + 1)
        return np.argsort(turns[self._pieces], kind="stable")


class Order:
    """The clips of each block of `count` examples."""

    def __init__(self, bank: Bank, settings: BatchSettings, count: int, names: Sequence[str] | None) -> None:
        self._count, self._targets, self._is_balanced = count, bank.clip_targets.numpy(), settings.balanced
        groups = self._groups(slice(None))
        self._queues = {
            index: _Queue(np.flatnonzero(members), [settings.seed, _ORDER_STREAM, index])
            for index, members in enumerate(groups)
            if members.any()
        }
        self._turns = np.random.default_rng([settings.seed, _TURN_STREAM]).permutation(list(self._queues))
        self._pieces = None
        if (
            is_large(bank, settings)
            and (neighbours := settings.neighbours or _default_neighbours(bank, count)) > 1
        ):
            pieces = _stored_order(names or range(len(self._targets))) // neighbours
            self._pieces = _PieceQueue(pieces, [settings.seed, _PIECE_STREAM])

    def _groups(self, clips: np.ndarray | slice) -> list[np.ndarray]:
        """For each queue, which of these clips are in it."""
        labelled = self._targets[clips] > 0
        return [*labelled.T, labelled.sum(1) == 0] if self._is_balanced else [np.ones(len(labelled), bool)]

    def block(self, index: int, rng: np.random.Generator) -> np.ndarray:
        """The queues take turns, so any run of as many examples as there are queues has one from each.

        A class takes its clips from the block's pieces, unless some would then come more than twice.
        """
        first, count, period = index * self._count, self._count, len(self._queues)
        near = self._pieces.at(np.arange(first, first + count)) if self._pieces else np.empty(0, np.int64)
        clips, groups = np.empty(count, np.int64), self._groups(near)
        for start in range(min(period, count)):
            turn = self._turns[(first + start) % period]
            positions, at_hand = np.arange(first + start, first + count, period) // period, near[groups[turn]]
            if 2 * len(at_hand) >= len(positions):
                clips[start::period] = np.resize(rng.permutation(at_hand), len(positions))
            else:
                clips[start::period] = self._queues[turn].at(positions)
        return clips


def _stored_order(names: Sequence[str] | range) -> np.ndarray:
    """Recordings are extracted in the order of their names; their exact places differ each time."""
    return np.argsort(sorted(range(len(names)), key=names.__getitem__))


def _default_neighbours(bank: Bank, count: int) -> int:
    size = bank.rows * bank.frame_bytes
    return max(1, min(_PIECE_BYTES * len(bank.spans) // size, count // _FEWEST_PIECES_IN_A_BLOCK))
