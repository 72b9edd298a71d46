"""Keeps the classes that a teacher learns first from taking over the other classes' unlabelled clips."""

import torch
from torch import Tensor, nn

# The running means span about this many examples of each class, and at least 50 steps.
_EXAMPLES_PER_CLASS, _MOST_PULL = 20, 0.02
_GAIN = 3  # of an offset, for each unit of pull and each even share that its class lacks
_SHARPNESS = 2  # multiplies the teacher's logits
# How far a class's logit may be moved, in a pool whose classes differ in size and in one where they do not.
_UNEVEN_LIMIT, _EVEN_LIMIT = 1.2, 3.4
# The spread of the classes' shares over the teacher's doubt. Its mistakes explain as much as the first.
_EVEN_SPREAD, _UNEVEN_SPREAD = 0.9, 1.3
# A class that has this much more than an even share, such as a background, is no mistake of the teacher's.
_MOST_EXCESS_SHARE = 0.2
# With fewer classes the limit shrinks: a true excess then looks like the teacher's, and is likelier.
_MANY_CLASSES = 25


class ClassBalance(nn.Module):
    """An offset for each class's logit, which rises while the class gets less than an even share of labels.

    A pool's classes may truly differ in size, so the offsets are large only while it looks even.
    """

    offsets: Tensor
    shares: Tensor  # of the clips that each class would win without its offset
    doubt: Tensor  # what the best score lacks of 1

    def __init__(self, classes: int, examples: int) -> None:
        """A step brings `examples` scores."""
        super().__init__()
        self._pull = min(_MOST_PULL, examples / (_EXAMPLES_PER_CLASS * classes))
        self.register_buffer("offsets", torch.zeros(classes))
        self.register_buffer("shares", torch.full((classes,), 1 / classes))
        self.register_buffer("doubt", torch.ones(()))

    def forward(self, scores: Tensor) -> Tensor:
        """Sharpened soft labels for a batch's scores. The offsets then learn from them."""
        labels = (_SHARPNESS * scores.log() + self.offsets).softmax(1)
        self._follow(scores, labels)
        return labels

    def _follow(self, scores: Tensor, labels: Tensor) -> None:
        best = scores.amax(1, keepdim=True)
        wins = (scores == best).float()
        self.shares.lerp_((wins / wins.sum(1, keepdim=True)).mean(0), self._pull)
        self.doubt.lerp_(1 - best.mean(), self._pull)
        lack = 1 - len(self.offsets) * labels.mean(0)
        moved = self.offsets + _GAIN * self._pull * lack
        limit = self._limit()
        self.offsets.copy_((moved - moved.mean()).clamp(-limit, limit))

    def _limit(self) -> Tensor:
        classes = len(self.shares)
        spread = classes * self.shares.std(correction=0) / self.doubt.clamp(min=1e-6)
        evenness = ((_UNEVEN_SPREAD - spread) / (_UNEVEN_SPREAD - _EVEN_SPREAD)).clamp(0, 1)
        has_no_main_class = self.shares.max() < 1 / classes + _MOST_EXCESS_SHARE
        limit = _UNEVEN_LIMIT + evenness * (_EVEN_LIMIT - _UNEVEN_LIMIT)
        return limit * has_no_main_class * min(1, (classes - 1) / (_MANY_CLASSES - 1))
