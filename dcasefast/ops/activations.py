"""The activations that a unit may end in, by the names of torch's modules."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

# A name, and leaky ReLU's slope below zero.
Activation = tuple[str, float]
NONE: Activation = ("none", 0.0)
RELU: Activation = ("ReLU", 0.0)
# A unit does not end in these, but a squeeze-and-excite gate does.
GATES = ("Sigmoid", "Hardsigmoid")

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "ReLU": torch.relu,
    "ReLU6": F.relu6,
    "Hardswish": F.hardswish,
    "SiLU": F.silu,
    "GELU": F.gelu,
    "Sigmoid": torch.sigmoid,
    "Hardsigmoid": F.hardsigmoid,
}


def activate_plain(x: Tensor, activation: Activation) -> Tensor:
    name, leak = activation
    return F.leaky_relu(x, leak) if name == "LeakyReLU" else _FUNCTIONS[name](x)
