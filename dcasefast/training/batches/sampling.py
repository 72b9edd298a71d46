"""Which clips, crops, weights and masks make each batch: a pure function of the seed and the step."""

from collections.abc import Sequence

import numpy as np

from ...ops.mixup_batch import EXAMPLE, MASKS, Bank
from ..settings import BatchSettings
from .crops import Crops, ReadAhead
from .order import Order

# Plans are drawn for many steps at once, so that a step costs the host next to nothing.
_EXAMPLES_PER_BLOCK = 4096
# What a block of a large bank may read: the page cache must hold it and the next.
_BYTES_PER_BLOCK = 1 << 30
_BLOCK_STREAM = 2


class Sampler:
    """Plans of `frames` long examples from a bank in host memory."""

    def __init__(
        self, bank: Bank, settings: BatchSettings, frames: int, names: Sequence[str] | None = None
    ) -> None:
        """`names` are those of the clips' recordings, if the bank is not in their order."""
        self.frames, self.batch_size = frames, settings.batch_size
        self._settings, self._mels = settings, bank.features.shape[2]
        self._crops = Crops(bank, settings, frames)
        examples = _EXAMPLES_PER_BLOCK
        if self._crops.is_large:
            examples = min(examples, int(_BYTES_PER_BLOCK / self._crops.bytes_per_clip()))
        self.steps_per_block = max(1, examples // settings.batch_size)
        self._order = Order(bank, settings, self.steps_per_block * settings.batch_size, names)

    def block(
        self, index: int, rows: np.ndarray | None = None, read_ahead: ReadAhead | None = None
    ) -> np.ndarray:
        """The `EXAMPLE` records of `steps_per_block` steps, one step's after another's.

        `rows` picks some of each batch. `read_ahead` is told which bytes of the features they will need.
        """
        settings, count = self._settings, self.steps_per_block * self.batch_size
        wanted = (
            np.arange(count).reshape(-1, self.batch_size)[:, slice(None) if rows is None else rows].ravel()
        )
        rng = np.random.default_rng([settings.seed, _BLOCK_STREAM, index])
        examples = np.zeros(count, EXAMPLE)
        examples["clips"], examples["offsets"][wanted] = self._place(index, rng, wanted, read_ahead)
        examples["weight"] = mixup_weights(rng, settings, count)
        augment(rng, examples, settings, self.frames, self._mels)
        return examples[wanted]

    def _place(
        self, index: int, rng: np.random.Generator, wanted: np.ndarray, read_ahead: ReadAhead | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The two clips of each example of a block, and the offsets of the `wanted` ones."""
        clips = self._order.block(index, rng)
        pairs = np.stack([clips, rng.permutation(clips) if self._settings.mixup else clips], 1)
        return pairs, self._crops.offsets(rng, pairs, wanted, read_ahead)


def mixup_weights(rng: np.random.Generator, settings: BatchSettings, count: int) -> np.ndarray:
    """The first clip of a pair gets the larger weight, so that the class whose turn it is can be heard."""
    weights = rng.beta(settings.mixup, settings.mixup, count) if settings.mixup else np.ones(count)
    return np.maximum(weights, 1 - weights)


def augment(
    rng: np.random.Generator, examples: np.ndarray, settings: BatchSettings, frames: int, mels: int
) -> None:
    """Draws the levels and masks of `examples`."""
    examples["level"] = rng.uniform(-settings.level_shift, settings.level_shift, len(examples))
    examples["time_masks"] = _masks(rng, len(examples), frames, settings.time_mask)
    examples["mel_masks"] = _masks(rng, len(examples), mels, settings.mel_mask)


def _masks(rng: np.random.Generator, count: int, size: int, widest_share: float) -> np.ndarray:
    widths = rng.integers(round(widest_share * size) + 1, size=(count, MASKS))
    begins = rng.integers(size - widths + 1)
    return np.stack([begins, begins + widths], -1)
