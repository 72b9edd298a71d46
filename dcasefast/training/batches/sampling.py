"""Which clips, crops, weights and masks make each batch: a pure function of the seed and the step."""

from collections.abc import Sequence

import numpy as np

from ...ops.mixup_batch import Bank
from ..settings import BatchSettings
from .augmentation import augment, blank_examples, keep_inside, mixup_weights, unite_targets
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
        self,
        bank: Bank,
        settings: BatchSettings,
        frames: int,
        names: Sequence[str] | None = None,
        single_label: bool = False,
    ) -> None:
        """`names` are those of the clips' recordings, if the bank is not in their order."""
        self.frames, self.batch_size = frames, settings.batch_size
        self._settings, self._mels = settings, bank.features.shape[2]
        self._lengths, self._single_label = bank.spans.numpy()[:, 1], single_label
        self._crops = Crops(bank, settings, frames)
        examples = _EXAMPLES_PER_BLOCK
        if self._crops.is_large:
            examples = min(examples, int(_BYTES_PER_BLOCK / self._crops.bytes_per_clip()))
        self.steps_per_block = max(1, examples // settings.batch_size)
        self._order = Order(bank, settings, self.steps_per_block * settings.batch_size, names)

    def block(
        self, index: int, rows: np.ndarray | None = None, read_ahead: ReadAhead | None = None
    ) -> np.ndarray:
        """The records of `steps_per_block` steps, one step's after another's.

        `rows` picks some of each batch. `read_ahead` is told which bytes of the features they will need.
        """
        settings, count = self._settings, self.steps_per_block * self.batch_size
        wanted = (
            np.arange(count).reshape(-1, self.batch_size)[:, slice(None) if rows is None else rows].ravel()
        )
        rng = np.random.default_rng([settings.seed, _BLOCK_STREAM, index])
        examples = blank_examples(settings, count)
        clips, offsets = self._place(index, rng, wanted, read_ahead)
        examples["clips"], examples["offsets"][wanted] = clips[:, :2], offsets[:, :2]
        if settings.background_share:
            examples["background_clip"], examples["background_offset"][wanted] = clips[:, 2], offsets[:, 2]
        examples["weight"] = mixup_weights(rng, settings, count)
        augment(rng, examples, settings, self.frames, self._mels)
        unite_targets(examples, settings, self._single_label)
        keep_inside(examples, self._lengths, self.frames)
        return examples[wanted]

    def _place(
        self, index: int, rng: np.random.Generator, wanted: np.ndarray, read_ahead: ReadAhead | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The clips of each example of a block, and the offsets of the `wanted` ones."""
        clips = self._with_partners(rng, self._order.block(index, rng))
        return clips, self._crops.offsets(rng, clips, wanted, read_ahead)

    def _with_partners(self, rng: np.random.Generator, firsts: np.ndarray) -> np.ndarray:
        """Columns of `firsts`, of what each is mixed with, and if there are backgrounds, of those."""
        columns = [firsts, rng.permutation(firsts) if self._settings.mixup else firsts]
        if self._settings.background_share:
            columns.append(rng.permutation(firsts))
        return np.stack(columns, 1)
