"""CRNNs: a trunk, a bidirectional GRU and the attention pooling of Xu et al. (arXiv 1710.00343)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.gru import gru, gru_plain
from .base import Model, without_padding
from .trunks import DESED_DROPOUT, Trunk

_GRU_WIDTH = 128
_LEAST_LOG_WEIGHT = math.log(1e-7)


class CRNN(Model):
    """What follows the GRU is little work, and keeps the parameters' precision under autocast."""

    gru_layers = 1

    def __init__(self, num_classes: int, trunk: Trunk, *, head: str, mel_pool: str, fused: bool) -> None:
        super().__init__(head=head, mel_pool=mel_pool, fused=fused)
        self.trunk, self.frames_per_step = trunk, trunk.frames_per_step
        self.gru = nn.GRU(trunk.width, _GRU_WIDTH, self.gru_layers, batch_first=True, bidirectional=True)
        self.add_gate(2 * _GRU_WIDTH)
        self.fc = nn.Linear(2 * _GRU_WIDTH, num_classes)
        if head == "clip":
            self.attention = nn.Linear(2 * _GRU_WIDTH, num_classes)

    def add_gate(self, width: int) -> None:
        self.gate_tanh, self.gate_sigmoid = nn.Linear(width, width), nn.Linear(width, width)

    def gate(self, states: Tensor) -> Tensor:
        return self.gate_tanh(states).tanh() * self.gate_sigmoid(states).sigmoid()

    def _embed(self, features: Tensor) -> Tensor:
        steps = self.pool_mels(self.trunk(features))
        states = (gru if self.fused else gru_plain)(steps, self.gru)
        with _full_precision(steps):
            return self.gate(states.to(self.fc.weight.dtype))

    def step_logits(self, steps: Tensor) -> Tensor:
        with _full_precision(steps):
            return self.fc(steps)

    def pool_clip(self, steps: Tensor, padding: Tensor | None) -> Tensor:
        with _full_precision(steps):
            return attention_pool(self.fc(steps), self.attention(steps), padding)


class DesedCRNN(CRNN):
    """The DESED baseline has two GRU layers, and dropout where Wang has the gate."""

    gru_layers = 2

    def add_gate(self, width: int) -> None:
        self.dropout = nn.Dropout(DESED_DROPOUT)

    def gate(self, states: Tensor) -> Tensor:
        return self.dropout(states)


def attention_pool(logits: Tensor, attention: Tensor, padding: Tensor | None = None) -> Tensor:
    """The logit of sum(w p) / sum(w) over steps, with p = sigmoid(logits) and w = softmax(attention).

    The softmax is over classes. The logit is log sum(w p) - log sum(w (1 - p)), which stays finite where
    the probability rounds to 0 or 1.
    """
    log_weights = without_padding(attention.log_softmax(-1).clamp(min=_LEAST_LOG_WEIGHT), padding)
    present, absent = log_weights - F.softplus(-logits), log_weights - F.softplus(logits)
    return present.logsumexp(-2) - absent.logsumexp(-2)


def _full_precision(like: Tensor) -> torch.autocast:
    return torch.autocast("cuda" if like.is_cuda else "cpu", enabled=False)
