"""The order in which clips are drawn: classes take turns, and a large bank is read in long pieces."""

import itertools
from collections.abc import Sequence

import numpy as np

from ..ops.mixup_batch import Bank
from .crops import is_large
from .recipe import Recipe

_ORDER_STREAM, _TURN_STREAM = range(2)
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
    """Keeps the members of a piece together. Queues with one seed visit the pieces in the same order."""

    def __init__(self, members: np.ndarray, seed: list[int], piece_of_clip: np.ndarray) -> None:
        super().__init__(members, seed)
        self._pieces = piece_of_clip[members].astype(np.uint64)

    def _shuffled(self, lap: int) -> np.ndarray:
        # SplitMix64's hash. A permutation of all the pieces would make each lap of a rare class slow.
        keys = self._pieces + np.random.SeedSequence([*self._seed, lap]).generate_state(1, np.uint64)
        keys *= np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
        return self._members[np.argsort(keys, kind="stable")]


class Order:
    """The clips of each block of `count` examples."""

    def __init__(self, bank: Bank, recipe: Recipe, count: int, names: Sequence[str] | None) -> None:
        self._count = count
        self._neighbours = (
            (recipe.neighbours or _default_neighbours(bank, count)) if is_large(bank, recipe) else 1
        )
        labelled = bank.clip_targets.numpy() > 0
        groups = [*labelled.T, ~labelled.any(1)] if recipe.balanced else [np.ones(len(labelled), bool)]
        members = {index: np.flatnonzero(group) for index, group in enumerate(groups) if group.any()}
        seed = [recipe.seed, _ORDER_STREAM]
        if self._neighbours == 1:
            self._queues = [_Queue(own, [*seed, index]) for index, own in members.items()]
        else:
            pieces = _stored_order(names or range(len(labelled))) // self._neighbours
            self._queues = [_PieceQueue(own, seed, pieces) for own in members.values()]
        self._turns = np.random.default_rng([recipe.seed, _TURN_STREAM]).permutation(len(self._queues))

    def block(self, index: int, rng: np.random.Generator) -> np.ndarray:
        """The queues take turns, so any run of as many examples as there are queues has one from each."""
        first, count, period = index * self._count, self._count, len(self._queues)
        clips = np.empty(count, np.int64)
        for start in range(min(period, count)):
            queue = self._queues[self._turns[(first + start) % period]]
            own = queue.at(np.arange(first + start, first + count, period) // period)
            clips[start::period] = own if self._neighbours == 1 else rng.permutation(own)
        return clips


def _stored_order(names: Sequence[str] | range) -> np.ndarray:
    """Recordings are extracted in the order of their names; their exact places differ each time."""
    return np.argsort(sorted(range(len(names)), key=names.__getitem__))


def _default_neighbours(bank: Bank, count: int) -> int:
    size = bank.rows * bank.frame_bytes
    return max(1, min(_PIECE_BYTES * len(bank.spans) // size, count // _FEWEST_PIECES_IN_A_BLOCK))
