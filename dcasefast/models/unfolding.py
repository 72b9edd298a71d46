"""Output steps that are shorter than a trunk's pooling."""

from torch import Tensor, nn

_HIDDEN_WIDTH = 64


class Unfolding(nn.Module):
    """Turns each step into `parts` steps, each with a learnt change of its own. At first they are copies.

    Pooling less would also give short steps, but at several times the work and with less context.
    """

    def __init__(self, width: int, parts: int) -> None:
        super().__init__()
        self.parts = parts
        self.split = nn.Linear(width, parts * _HIDDEN_WIDTH)
        self.widen = nn.Linear(_HIDDEN_WIDTH, width, bias=False)
        nn.init.zeros_(self.widen.weight)

    def forward(self, steps: Tensor) -> Tensor:
        """(batch, steps, width) -> (batch, steps * parts, width)."""
        changes = self.widen(self.split(steps).relu().unflatten(2, (self.parts, _HIDDEN_WIDTH)))
        return (steps.unsqueeze(2) + changes).flatten(1, 2)
