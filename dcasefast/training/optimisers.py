"""The optimisers. Their rate and state are tensors that exist from the start, as a CUDA graph needs."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..inference.device import has_bfloat16
from ..models import Model
from .settings import StepSettings

_MOMENTUM = 0.9
# Keller Jordan's quintic iteration, which takes singular values to between about 0.7 and 1.2.
_ITERATIONS, _COEFFICIENTS = 5, (3.4445, -4.775, 2.0315)
_LEAST_WIDTH_FOR_GRAM = 2  # in heights; the two ways take equal work at 1.5
# The root mean square of an update, for a rate of 1. It is about AdamW's (Liu et al., arXiv 2502.16982).
_UPDATE_SIZE = 0.2


def make_optimisers(
    model: Model, rate: Tensor, settings: StepSettings, heads: Sequence[nn.Parameter] = ()
) -> dict[str, torch.optim.Optimizer]:
    """By the name that their state has in a checkpoint. `heads` are trained too, but are not the model's."""
    parameters = [*model.parameters(), *heads]
    if settings.optimiser == "adamw":
        return {"adam": _adam(parameters, rate, settings)}
    hidden = [weight for learner in model.learners() for weight in _hidden_weights(learner)]
    others = [parameter for parameter in parameters if all(parameter is not own for own in hidden)]
    return {"adam": _adam(others, rate, settings), "muon": Muon(hidden, rate, settings.weight_decay)}


def _hidden_weights(model: Model) -> list[Tensor]:
    """The first layer and the one that scores the classes do not map features to features."""
    layers = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    return [layer.weight for layer in layers[1:] if layer is not getattr(model, "fc", layers[-1])]


def _adam(parameters: list[nn.Parameter], rate: Tensor, settings: StepSettings) -> torch.optim.AdamW:
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in parameters if parameter.ndim > 1]},
        {"params": [parameter for parameter in parameters if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    optimiser = torch.optim.AdamW(
        groups,
        rate,
        weight_decay=settings.weight_decay,
        amsgrad=settings.amsgrad,
        fused=True,
        capturable=rate.is_cuda,
    )
    moments = ["exp_avg", "exp_avg_sq"]
    if settings.amsgrad:
        moments.append("max_exp_avg_sq")
    # torch would make these in the first step, which is too late to save them or to load into them.
    for parameter in parameters:
        state = {name: torch.zeros_like(parameter) for name in moments}
        optimiser.state[parameter] = {"step": torch.zeros_like(rate), **state}
    return optimiser


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, made orthogonal for each layer (Jordan et al. 2024), with AdamW's weight decay.

    torch's own takes no convolutions, and cannot skip a step of fp16 without waiting for the GPU.
    """

    _step_supports_amp_scaling = True  # GradScaler then sets `grad_scale` and `found_inf` around `step`

    def __init__(self, weights: list[Tensor], rate: Tensor, weight_decay: float) -> None:
        super().__init__([{"params": weights}], {})
        self._rate, self._weight_decay = rate, weight_decay
        # Without instructions for it, bfloat16 is many times slower than float32.
        self._dtype = torch.bfloat16 if has_bfloat16(rate.device) else torch.float32
        for weight in weights:
            self.state[weight] = {"momentum": torch.zeros_like(weight)}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        loss_scale = getattr(self, "grad_scale", None)
        taken = 1.0 if loss_scale is None else (self.found_inf == 0).float()  # type: ignore[attr-defined]
        rate = self._rate * taken
        kept = 1 - rate * self._weight_decay
        for weight, state in self.state.items():
            if (gradient := weight.grad) is None:
                continue
            if loss_scale is not None:
                gradient = (gradient / loss_scale).nan_to_num_(0, 0, 0)
            momentum = state["momentum"].lerp_(gradient, (1 - _MOMENTUM) * taken)
            update = orthogonalised(gradient.lerp(momentum, _MOMENTUM).flatten(1).to(self._dtype))
            size = _UPDATE_SIZE * math.sqrt(max(update.shape))
            weight.mul_(kept).addcmul_(update.reshape(weight.shape).to(weight.dtype), rate, value=-size)


def orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with its singular vectors, and singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    # Rounding to bfloat16 would give the Gram matrix negative eigenvalues, which its own iteration blows up.
    if matrix.dtype != torch.bfloat16 and matrix.shape[1] >= _LEAST_WIDTH_FOR_GRAM * matrix.shape[0]:
        return _product_of_factors(matrix @ matrix.T) @ matrix
    for _ in range(_ITERATIONS):
        matrix = _iterated(matrix, _polynomial(matrix @ matrix.T))
    return matrix


def _polynomial(gram: Tensor) -> Tensor:
    _, cubic, quintic = _COEFFICIENTS
    return torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)


def _iterated(matrix: Tensor, polynomial: Tensor) -> Tensor:
    return torch.addmm(matrix, polynomial, matrix, beta=_COEFFICIENTS[0])


def _product_of_factors(gram: Tensor) -> Tensor:
    """What the iterations multiply a matrix by, from that matrix times its transpose.

    These products are small and square, which halves the work for a convolution's weights.
    """
    polynomial = _polynomial(gram)
    product = polynomial.clone()
    product.diagonal().add_(_COEFFICIENTS[0])
    for _ in range(_ITERATIONS - 1):
        gram = _iterated(_iterated(gram, polynomial).T, polynomial)
        polynomial = _polynomial(gram)
        product = _iterated(product, polynomial)
    return product
