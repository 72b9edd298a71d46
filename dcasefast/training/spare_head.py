"""A second layer that scores the classes, for a teacher's labels alone (Chen et al., arXiv 2202.07136).

The trunk gains from those labels through it. The model's own head is spared the teacher's mistakes, and its
guesses at sounds of no known class.
"""

from torch import Tensor, nn

from ..models import Model, Outputs


class SpareHead(nn.Linear):
    """A run does not keep it."""

    def reset_parameters(self) -> None:
        """It starts at zero, so it is the same on every rank."""
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def outputs_of(self, model: Model, steps: Tensor, padding: Tensor | None) -> Outputs:
        """What `model` makes of its steps with this layer in the place of its own."""
        own, model.fc = model.fc, self
        try:
            return model.outputs(steps, padding)
        finally:
            model.fc = own
