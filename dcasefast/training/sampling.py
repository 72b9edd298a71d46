"""Which clips, crops, weights and masks make each batch: a pure function of the seed and the step."""

import itertools

import numpy as np

from ..ops.mixup_batch import EXAMPLE, MASKS, Bank
from .recipe import Recipe

# Plans are drawn for many steps at once, so that a step costs the host next to nothing.
_EXAMPLES_PER_BLOCK = 4096
_ORDER_STREAM, _TURN_STREAM, _BLOCK_STREAM = range(3)


class _Queue:
    """Goes through its members over and over, in a new order each time."""

    def __init__(self, members: np.ndarray, seed: list[int]) -> None:
        self._members, self._seed = members, seed
        self._lap, self._order = -1, members

    def at(self, positions: np.ndarray) -> np.ndarray:
        """The members at these rising positions of the endless sequence."""
        laps, places = np.divmod(positions, len(self._members))
        found = np.empty_like(positions)
        edges = [0, *(np.flatnonzero(np.diff(laps)) + 1), len(laps)]
        for begin, end in itertools.pairwise(edges):
            if laps[begin] != self._lap:
                self._lap = laps[begin]
                self._order = np.random.default_rng([*self._seed, self._lap]).permutation(self._members)
            found[begin:end] = self._order[places[begin:end]]
        return found


class Sampler:
    """Plans of `frames` long examples from a bank in host memory."""

    def __init__(self, bank: Bank, recipe: Recipe, frames: int) -> None:
        self.frames = frames
        self.steps_per_block = max(1, _EXAMPLES_PER_BLOCK // recipe.batch_size)
        self._recipe, self._mels = recipe, bank.features.shape[2]
        self._starts, self._lengths = bank.spans.numpy().T

        labelled = bank.clip_targets.numpy() > 0
        groups = [*labelled.T, ~labelled.any(1)] if recipe.balanced else [np.ones(len(labelled), bool)]
        self._queues = [
            _Queue(np.flatnonzero(members), [recipe.seed, _ORDER_STREAM, index])
            for index, members in enumerate(groups)
            if members.any()
        ]
        self._turns = np.random.default_rng([recipe.seed, _TURN_STREAM]).permutation(len(self._queues))

        # Frame targets say where the sounds are, and the quiet between them has to be learnt too.
        by_loudness = recipe.crops == "random" and recipe.crop_loudness > 0 and bank.frame_targets is None
        self._loud_rows = self._find_loud_rows(bank.features.numpy()) if by_loudness else None

    def _find_loud_rows(self, features: np.ndarray) -> np.ndarray:
        """Rows whose level is at least `crop_loudness` of the way from their clip's lowest to its highest."""
        level = features[:, 0].mean(1)
        lowest, highest = (extreme.reduceat(level, self._starts) for extreme in (np.minimum, np.maximum))
        threshold = np.minimum(lowest + self._recipe.crop_loudness * (highest - lowest), highest)
        return np.flatnonzero(level >= np.repeat(threshold, self._lengths))

    def block(self, index: int) -> np.ndarray:
        """The `EXAMPLE` records of `steps_per_block` steps, one step's after another's."""
        recipe, count = self._recipe, self.steps_per_block * self._recipe.batch_size
        rng = np.random.default_rng([recipe.seed, _BLOCK_STREAM, index])
        examples = np.zeros(count, EXAMPLE)
        clips = self._clips(index * count, count)
        partners = rng.permutation(clips) if recipe.mixup else clips
        examples["clips"] = np.stack([clips, partners], 1)
        examples["offsets"] = self._offsets(rng, examples["clips"])
        examples["weight"] = mixup_weights(rng, recipe, count)
        augment(rng, examples, recipe, self.frames, self._mels)
        return examples

    def _clips(self, first: int, count: int) -> np.ndarray:
        """The queues take turns, so any run of as many examples as there are queues has one from each."""
        clips, period = np.empty(count, np.int64), len(self._queues)
        for start in range(min(period, count)):
            queue = self._queues[self._turns[(first + start) % period]]
            clips[start::period] = queue.at(np.arange(first + start, first + count, period) // period)
        return clips

    def _offsets(self, rng: np.random.Generator, clips: np.ndarray) -> np.ndarray:
        """Crops placed at random around a random frame. A short clip is repeated from any of its frames."""
        starts, lengths = self._starts[clips], self._lengths[clips]
        if self._recipe.crops != "random":  # any start, where a span is longer than its crop at all
            return rng.integers(np.maximum(lengths - self.frames, 0) + 1)
        if self._loud_rows is None:
            anchors = rng.integers(lengths)
        else:
            first, end = np.searchsorted(self._loud_rows, [starts, starts + lengths])
            anchors = self._loud_rows[rng.integers(first, end)] - starts
        offsets = anchors - rng.integers(self.frames, size=clips.shape)
        return np.where(lengths < self.frames, offsets % lengths, offsets.clip(0, lengths - self.frames))


def mixup_weights(rng: np.random.Generator, recipe: Recipe, count: int) -> np.ndarray:
    """The first clip of a pair gets the larger weight, so that the class whose turn it is can be heard."""
    weights = rng.beta(recipe.mixup, recipe.mixup, count) if recipe.mixup else np.ones(count)
    return np.maximum(weights, 1 - weights)


def augment(rng: np.random.Generator, examples: np.ndarray, recipe: Recipe, frames: int, mels: int) -> None:
    """Draws the levels and masks of `examples`."""
    examples["level"] = rng.uniform(-recipe.level_shift, recipe.level_shift, len(examples))
    examples["time_masks"] = _masks(rng, len(examples), frames, recipe.time_mask)
    examples["mel_masks"] = _masks(rng, len(examples), mels, recipe.mel_mask)


def _masks(rng: np.random.Generator, count: int, size: int, widest_share: float) -> np.ndarray:
    widths = rng.integers(round(widest_share * size) + 1, size=(count, MASKS))
    begins = rng.integers(size - widths + 1)
    return np.stack([begins, begins + widths], -1)
