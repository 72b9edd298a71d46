"""What a teacher has lately made of each unlabelled clip, over several of its crops."""

import torch
from torch import Tensor

from .. import distributed
from .batches.feeding import Batches

# A clip's scores fade over this share of the training.
_REMEMBERED_SHARE = 0.1
# Ranks exchange the scores in every step, so they must not outweigh the model.
_MOST_SCORES = 1 << 21
# A longer recording may well hold several sounds, so each of its crops is judged alone.
_MOST_CROPS_PER_CLIP = 3


class ClipMemory:
    """A moving average of each clip's scores (temporal ensembling; Laine and Aila, arXiv 1610.02242).

    One crop may miss its clip's sound, and a label that is wrong once would teach the model to repeat it.
    """

    def __init__(self, pool: Batches, classes: int, pull: float) -> None:
        self._drawn, self._pull = pool.track_clips(), pull
        self.scores = torch.zeros(pool.clip_count, classes, device=pool.device)
        self._is_short = (pool.crops_per_clip() <= _MOST_CROPS_PER_CLIP).to(pool.device)

    @classmethod
    def of(cls, pool: Batches, classes: int, steps: int) -> "ClipMemory | None":
        """None if the pool is so large that a clip would be forgotten before it is drawn again."""
        visits = _REMEMBERED_SHARE * steps * pool.batch_size / pool.clip_count
        if visits <= 1 or pool.clip_count * classes > _MOST_SCORES:
            return None
        return cls(pool, classes, 1 / visits)

    def recall(self, scores: Tensor) -> Tensor:
        """Takes in the scores of the batch's last examples, and returns their clips' averages."""
        clips = self._drawn[-len(scores) :]
        # Examples of one clip must write the same values, or the result would depend on their order.
        is_same_clip = (clips[:, None] == clips).float()
        of_clips = (is_same_clip @ scores).float() / is_same_clip.sum(1, keepdim=True)
        before = self.scores[clips]
        change = self._pull * (of_clips - before)
        # The ranks' memories are averaged after the step, which divides this rank's change among them.
        self.scores.index_copy_(0, clips, before + distributed.world_size() * change)
        averages = (before + change).clamp(min=0)
        return torch.where(self._is_short[clips, None], averages / averages.sum(1, keepdim=True), scores)
