"""activation(batch_norm(y)) for activations other than ReLU, keeping only y for the backward pass."""

from typing import Any

from torch import Tensor, nn

from .activations import Activation, activate_plain
from .backend import launcher
from .batch_norm import Normalisation, channels_last, mean_gradient, new_map, normalise_plain
from .bn_relu_pool import bn_relu_pool_plain, is_fusable, measure, normalise_backward
from .operator import operator, plain_gradients


def bn_activation_plain(
    y: Tensor, bn: nn.BatchNorm2d, activation: Activation, conv_bias: Tensor | None = None
) -> Tensor:
    """What `bn_activation` computes, in stock layers."""
    return activate_plain(bn_relu_pool_plain(y, bn, relu=False, conv_bias=conv_bias), activation)


def bn_activation(
    y: Tensor, bn: nn.BatchNorm2d, activation: Activation, conv_bias: Tensor | None = None
) -> Tensor:
    """activation(bn(y + conv_bias)), channels last. Updates `bn`'s statistics as it would."""
    if not is_fusable(y, bn, "none"):
        return bn_activation_plain(y, bn, activation, conv_bias)
    y = channels_last(y)
    norm, batch_statistics = measure(y, bn, conv_bias)
    return activate(y, *norm, batch_statistics, *activation, None)


def _bn_activation(
    y: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    batch_statistics: bool,
    name: str,
    leak: float,
    grad_out: Tensor | None,
) -> Tensor:
    """With `grad_out`, the gradient at batch norm's output instead."""
    kernels, queue = launcher(y)
    out = new_map(y, y.shape[1])
    gradient = None if grad_out is None else channels_last(grad_out)
    kernels.bn_activation(
        queue, channels_last(y), (mean, variance, weight, bias, eps), (name, leak), gradient, out
    )
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:9]


def _gradients(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    y, *values = ctx.saved_tensors
    norm, batch_statistics = Normalisation._make([*values, ctx.settings[0]]), ctx.settings[1]
    gradient = activate(y, *values, *ctx.settings, grad_out)
    grad_y, grad_weight, grad_bias = normalise_backward(
        y, None, gradient, *norm, batch_statistics, False, "none"
    )
    grad_mean = mean_gradient(ctx.needs_input_grad[1], norm, grad_bias)
    return grad_y, grad_mean, None, grad_weight, grad_bias, None, None, None, None, None


def _plain_gradients(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    eps, batch_statistics, name, leak = ctx.settings

    def reference(y: Tensor, *values: Tensor) -> Tensor:
        normalised = normalise_plain(y, Normalisation._make([*values, eps]), batch_statistics, False, "none")
        return activate_plain(normalised, (name, leak))

    return *plain_gradients(reference, ctx.saved_tensors, grad_out), None, None, None, None, None


# With `batch_statistics`, the gradient of y includes the path through its mean and variance.
activate = operator(
    _bn_activation,
    lambda y, *_: new_map(y, y.shape[1]),
    save=_save,
    backward=_gradients,
    plain_backward=_plain_gradients,
)
