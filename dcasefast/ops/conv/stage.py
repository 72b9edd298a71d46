"""The CPU's depthwise and patch convolutions, as autograd nodes that leave their batch norm to the next.

A node returns its result y with y's mean and variance, and the node that reads y applies the batch norm and
activation. The mean and variance have gradients like any other values, so each node is exact by itself, and
the activated map is never stored. `_convolve_plain` and `_finish_plain` are the reference.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import host_memory
from ..activations import NONE, Activation, activate_plain
from ..backend import Queue, kernels_for
from ..batch_norm import Normalisation, Running, channels_last, new_channel_pair, new_map, normalise_plain
from ..operator import needs_plain_backward, plain_gradients

_CPU = torch.device("cpu")
_LIKE = torch.empty(0, device=_CPU)
_NO_NORM = (None, None, None, None)
AS_IT_IS = (None, NONE)


class Geometry(NamedTuple):
    """A convolution's settings. The padding below and on the right follows from its result's shape."""

    is_depthwise: bool
    down: int
    across: int
    top: int
    left: int
    groups: int


class Pending(NamedTuple):
    """activation(norm(y)) * gate, not yet computed. The gate's shape is (batch, channels)."""

    y: Tensor
    norm: Normalisation | None = None
    activation: Activation = NONE
    gate: Tensor | None = None


class GateLayer(NamedTuple):
    """One of the two 1x1 convolutions in a squeeze-and-excite gate. Its tensors are contiguous."""

    weight: Tensor
    bias: Tensor | None
    activation: Activation


def new_result(x: Tensor, shape: Sequence[int], brief: bool = False) -> Tensor:
    return host_memory.empty(x, shape, torch.float32, channels_last=True, brief=brief)


def _scratch(size: int) -> Tensor:
    return host_memory.empty(_LIKE, [-(-size // 4)], torch.float32, brief=True)


def cpu_launcher() -> tuple[Any, Queue]:
    return kernels_for(_CPU), (0, 0, _scratch)


def convolve(
    source: Pending, filters: Tensor, geometry: Geometry, shape: Sequence[int], running: Running | None
) -> tuple[Tensor, ...]:
    """The result, and with `running` also its mean and variance."""
    tensors, eps = (source.norm[:4], source.norm.eps) if source.norm else (_NO_NORM, 0.0)
    settings = eps, source.activation, geometry, shape, running
    return _Convolve.apply(settings, source.y, *tensors, source.gate, filters)


def excite(source: Pending, layers: Sequence[GateLayer]) -> Pending:
    """The source times its squeeze-and-excite gate. It has a norm, and no gate yet."""
    assert source.norm is not None
    settings = source.norm.eps, source.activation, layers[0].activation, layers[1].activation
    y, gate = _Excite.apply(settings, source.y, *source.norm[:4], *layers[0][:2], *layers[1][:2])
    return source._replace(y=y, gate=gate)


def gate_of(means: Tensor, layers: Sequence[GateLayer]) -> tuple[Tensor, Tensor]:
    """The gate from each image's mean, and what the backward kernel needs. It records no gradient."""
    kernels, queue = cpu_launcher()
    batch, channels = means.shape
    gate, kept = torch.empty_like(means), means.new_empty(batch * (2 * layers[0].weight.shape[0] + channels))
    kernels.excite_forward(queue, means, layers, kept, gate)
    return gate, kept


def _finish(tensors: Sequence[Any], eps: float, activation: Activation) -> tuple[Any, Activation]:
    return None if tensors[0] is None else (*tensors, eps), activation


def _finish_plain(y: Tensor, tensors: Sequence[Any], eps: float, activation: Activation) -> Tensor:
    if tensors[0] is not None:
        y = normalise_plain(y, Normalisation._make([*tensors, eps]), False, False, "none")
    return activate_plain(y, activation)


def _convolve_plain(x: Tensor, filters: Tensor, geometry: Geometry, shape: Sequence[int]) -> Tensor:
    below = (shape[2] - 1) * geometry.down + filters.shape[2] - geometry.top - x.shape[2]
    right = (shape[3] - 1) * geometry.across + filters.shape[3] - geometry.left - x.shape[3]
    padded = F.pad(x, (geometry.left, max(right, 0), geometry.top, max(below, 0)))
    return F.conv2d(padded, filters, None, (geometry.down, geometry.across), groups=geometry.groups)


def _plain_gradients(
    reference: Callable[..., Any], inputs: Sequence[Any], gradients: Any
) -> list[Tensor | None]:
    """`plain_gradients` where some inputs, and some results' gradients, are None."""

    def used_results(*given: Tensor) -> Any:
        values = iter(given)
        results = reference(*(None if one is None else next(values) for one in inputs))
        return [result for result, gradient in zip(results, gradients, strict=False) if gradient is not None]

    present: Any = [one for one in gradients if one is not None]
    found = iter(plain_gradients(used_results, [one for one in inputs if one is not None], present))
    return [None if one is None else next(found) for one in inputs]


def _new_norm_gradients(x: Tensor) -> tuple[Tensor, ...]:
    return *new_channel_pair(x, x.shape[1]), *new_channel_pair(x, x.shape[1])


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, ...]:
        eps, activation, geometry, shape, running = ctx.settings = settings
        x, *norm, gate, filters = inputs
        kernels, queue = cpu_launcher()
        y = new_result(x, shape)
        moments = () if running is None else new_channel_pair(x, shape[1])
        statistics = None if running is None else (*moments, *running)
        source = x, None, _finish(norm, eps, activation), gate
        kernels.stage_forward(
            queue, geometry, *source, filters.contiguous(), y, statistics, AS_IT_IS, None, None
        )
        ctx.save_for_backward(*inputs, *((y, moments[0]) if moments else ()))
        ctx.set_materialize_grads(False)
        return y, *moments

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        eps, activation, geometry, shape, _ = ctx.settings
        saved = ctx.saved_tensors
        x, *norm, gate, filters = saved[:7]
        given = [gradient is not None for gradient in gradients]
        if not any(given):
            return (None,) * 8
        if needs_plain_backward(gradients[0]) or not given[0] or (any(given[1:]) and not all(given)):

            def reference(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
                x = _finish_plain(x, rest[:4], eps, activation)
                x = x if rest[4] is None else x * rest[4][:, :, None, None]
                y = _convolve_plain(x, rest[5], geometry, shape)
                return y, y.mean((0, 2, 3)), y.var((0, 2, 3), correction=0)

            return None, *_plain_gradients(reference, saved[:7], gradients)
        wants_x = any(ctx.needs_input_grad[1:7])
        grad_x = new_map(x, x.shape[1]) if wants_x else None
        grad_norm = _new_norm_gradients(x) if wants_x and norm[0] is not None else None
        grad_gate = gate.new_empty(gate.shape) if ctx.needs_input_grad[6] else None
        grad_filters = host_memory.empty(x, filters.shape, x.dtype) if ctx.needs_input_grad[7] else None
        moments = None
        if any(given[1:]):
            moments = channels_last(saved[7]), saved[8], gradients[1].contiguous(), gradients[2].contiguous()
        kernels, queue = cpu_launcher()
        # A hook on saved tensors may hand them back in another layout.
        operands = channels_last(x), _finish(norm, eps, activation), gate, filters.contiguous()
        results = grad_x, grad_norm, grad_gate, grad_filters
        kernels.stage_backward(queue, geometry, *operands, channels_last(gradients[0]), moments, *results)
        return None, grad_x, *(grad_norm or _NO_NORM), grad_gate, grad_filters


def _gate_layers(tensors: Sequence[Any], activations: Sequence[Activation]) -> list[GateLayer]:
    return [
        GateLayer(tensors[0], tensors[1], activations[0]),
        GateLayer(tensors[2], tensors[3], activations[1]),
    ]


class _Excite(torch.autograd.Function):
    """It gives the gate, and passes y on so that its backward pass can add y's two gradients as it goes."""

    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], y: Tensor, *tensors: Any) -> tuple[Tensor, Tensor]:
        kernels, queue = cpu_launcher()
        means = y.new_empty(y.shape[:2])
        kernels.squeeze_forward(queue, y, _finish(tensors[:4], *settings[:2]), means)
        gate, kept = gate_of(means, _gate_layers(tensors[4:], settings[2:]))
        ctx.settings = settings
        ctx.save_for_backward(y, *tensors, means, kept)
        return y.view_as(y), gate

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        y, *tensors, means, kept = ctx.saved_tensors
        eps, activation, *activations = ctx.settings
        if needs_plain_backward(gradients[0]):

            def reference(y: Tensor, *tensors: Any) -> tuple[Tensor, Tensor]:
                gate = _finish_plain(y, tensors[:4], eps, activation).mean((2, 3))
                for layer in _gate_layers(tensors[4:], activations):
                    gate = activate_plain(
                        F.linear(gate, layer.weight.flatten(1), layer.bias), layer.activation
                    )
                return y, gate

            used = gradients if y.requires_grad else (None, gradients[1])
            return None, *_plain_gradients(reference, [y, *tensors], used)
        kernels, queue = cpu_launcher()
        layers = _gate_layers(tensors[4:], activations)
        grad_means = torch.empty_like(means)
        found = [
            y.new_empty(shape) for layer in layers for shape in (layer.weight.shape, layer.weight.shape[:1])
        ]
        kernels.excite_backward(queue, means, layers, kept, gradients[1].contiguous(), [grad_means, *found])
        grad_y, grad_norm = new_map(y, y.shape[1]), _new_norm_gradients(y)
        source = channels_last(y), _finish(tensors[:4], eps, activation)
        kernels.squeeze_backward(queue, *source, grad_means, channels_last(gradients[0]), grad_y, grad_norm)
        of_layers = (None if tensor is None else one for tensor, one in zip(tensors[4:], found, strict=True))
        return None, grad_y, *grad_norm, *of_layers
