"""Stages in a row on the CPU's depthwise and patch convolutions. The reference is the stock layers.

Training stores each convolution's result and nothing else. Inference does not even store an inverted
residual's expanded map: the depthwise convolution makes it a few rows at a time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..activations import NONE, RELU, activate_plain
from ..backend import is_plain_tensor
from ..batch_norm import (
    Normalisation,
    batch_normalisation,
    channels_last,
    pool_plain,
    running_buffers,
    running_normalisation,
    tensor_of,
    uses_batch_statistics,
)
from ..bn_activation import activate
from ..bn_relu_pool import is_alike, normalise
from .convolution import Excite, Stage, padding_and_shape
from .route import Kernel, Route
from .stage import AS_IT_IS, GateLayer, Geometry, Pending, convolve, cpu_launcher, excite, gate_of, new_result

_KERNELS = (Kernel.DEPTHWISE, Kernel.PIXELWISE, Kernel.PATCHES)


def stage_chain_length(routes: Sequence[Route]) -> int:
    """How many of the leading stages run on these kernels."""
    count = 0
    while count < len(routes) and routes[count].kernel in _KERNELS:
        count += 1
    return count


def stage_chain(x: Tensor, stages: Sequence[Stage], routes: Sequence[Route], residual: Any) -> Tensor:
    """The output of stages that `stage_chain_length` has counted. `residual` is the last one's."""
    kernels = [route.kernel for route in routes[: len(stages)]]
    run = _infer if _is_inference(x, stages, residual) else _train
    return run(channels_last(x), stages, kernels, residual)


def excite_plain(x: Tensor, layers: Excite) -> Tensor:
    squeezed = activate_plain(layers.reduce(x.mean((2, 3), keepdim=True)), layers.activation)
    return x * activate_plain(layers.expand(squeezed), layers.gate)


def _is_inference(x: Tensor, stages: Sequence[Stage], residual: Any) -> bool:
    if any(
        stage.pool != "none" or (stage.bn is not None and uses_batch_statistics(stage.bn)) for stage in stages
    ):
        return False
    if not torch.is_grad_enabled():
        return True
    layers: list[Any] = [layer for stage in stages for layer in (stage.conv, stage.bn) if layer is not None]
    layers += [
        layer for stage in stages if stage.excite for layer in (stage.excite.reduce, stage.excite.expand)
    ]
    tensors = [x, residual, *(tensor_of(layer, name) for layer in layers for name in ("weight", "bias"))]
    return not any(getattr(tensor, "requires_grad", False) for tensor in tensors)


def _describe(
    conv: nn.Conv2d, kernel: Kernel, shape: Sequence[int]
) -> tuple[Tensor, Geometry, Sequence[int]]:
    """The filters, the geometry and the result's shape."""
    filters = tensor_of(conv, "weight")
    found = padding_and_shape(conv, shape, filters.shape)
    assert found is not None
    (down, across), (top, left) = conv.stride, found[0]
    return filters, Geometry(kernel is Kernel.DEPTHWISE, down, across, top, left, conv.groups), found[1]


def _folded_gate(layers: Excite | None, channels: int, following: Sequence[Kernel]) -> list[GateLayer] | None:
    """The gate's layers, if the kernels take them and the next convolution can apply the gate."""
    if layers is None or not following or following[0] is not Kernel.PIXELWISE:
        return None
    width, found = channels, []
    for conv, activation in ((layers.reduce, layers.activation), (layers.expand, layers.gate)):
        weight, bias = tensor_of(conv, "weight"), tensor_of(conv, "bias")
        if not _is_dense_float(weight) or weight.shape[1:] != (width, 1, 1) or not (width := weight.shape[0]):
            return None
        if bias is not None and not (_is_dense_float(bias) and bias.shape == (width,)):
            return None
        if (conv.groups, conv.padding, conv.stride, conv.dilation) != (1, (0, 0), (1, 1), (1, 1)):
            return None
        found.append(GateLayer(weight, bias, activation))
    return found if width == channels else None


def _is_dense_float(value: Any) -> bool:
    return is_plain_tensor(value) and value.dtype == torch.float32 and value.is_cpu and value.is_contiguous()


def _infer(x: Tensor, stages: Sequence[Stage], kernels: Sequence[Kernel], residual: Any) -> Tensor:
    native, queue = cpu_launcher()
    shape: Sequence[int] = x.shape
    expansion, gate = None, None
    before: Any = AS_IT_IS
    for index, (conv, bn, _, activation, gating) in enumerate(stages):
        filters, geometry, shape = _describe(conv, kernels[index], shape)
        norm = None if bn is None else running_normalisation(bn, tensor_of(conv, "bias"))
        following = kernels[index + 1 : index + 2]
        is_expansion = kernels[index] is Kernel.PIXELWISE and following == [Kernel.DEPTHWISE]
        if is_expansion and gate is None and gating is None:
            expansion, before = filters.contiguous(), (norm, activation)
            continue
        y = new_result(x, shape, brief=bool(following))
        added = None if following else residual
        adds_later = added is not None and not is_alike(added, y)
        after = norm, NONE if adds_later else activation
        layers = _folded_gate(gating, shape[1], following)
        means = x.new_empty(shape[:2]) if layers else None
        results = y, None, after, None if added is None or adds_later else channels_last(added), means
        native.stage_forward(queue, geometry, x, expansion, before, gate, filters.contiguous(), *results)
        x = activate_plain(y + residual, activation) if adds_later else y
        expansion, before, gate = (
            None,
            AS_IT_IS,
            gate_of(means, layers)[0] if layers and means is not None else None,
        )
        if gating and gate is None:
            x = channels_last(excite_plain(x, gating))
    return x


def _train(x: Tensor, stages: Sequence[Stage], kernels: Sequence[Kernel], residual: Any) -> Tensor:
    source = Pending(x)
    for index, stage in enumerate(stages):
        source = _convolve(source, stage, kernels[index])
        following = kernels[index + 1 : index + 2]
        if layers := _folded_gate(stage.excite, source.y.shape[1], following):
            source = excite(source, layers)
        elif not following:
            return _finish(source, stage, residual)
        elif stage.excite or stage.pool != "none" or following[0] is Kernel.PATCHES:
            source = Pending(channels_last(_finish(source, stage, None)))
    raise AssertionError("a chain has at least one stage")


def _convolve(source: Pending, stage: Stage, kernel: Kernel) -> Pending:
    filters, geometry, shape = _describe(stage.conv, kernel, source.y.shape)
    bn, conv_bias = stage.bn, tensor_of(stage.conv, "bias")
    running = running_buffers(bn, conv_bias) if bn is not None and uses_batch_statistics(bn) else None
    y, *moments = convolve(source, filters, geometry, shape, running)
    if bn is None:
        return Pending(y)
    if running is None:
        return Pending(y, running_normalisation(bn, conv_bias), stage.activation)
    norm = batch_normalisation(bn, conv_bias, moments[0], moments[1], y.numel() // shape[1], running)
    return Pending(y, norm, stage.activation)


def _finish(source: Pending, stage: Stage, residual: Any) -> Tensor:
    y, norm = source.y, source.norm
    if norm is None or stage.bn is None:
        return y
    if batch_statistics := uses_batch_statistics(stage.bn):
        # These operators' gradients include the path through the mean and variance.
        norm = Normalisation(norm.mean.detach(), norm.variance.detach(), *norm[2:])
    relu = stage.activation == RELU
    if not relu and stage.activation != NONE:
        out = activate(y, *norm, batch_statistics, *stage.activation, None)
    elif residual is None:
        out = normalise(y, *norm, batch_statistics, relu, stage.pool, None)
    elif is_alike(residual, y):
        out = pool_plain(normalise(y, *norm, batch_statistics, relu, "none", residual), stage.pool)
    else:
        out = normalise(y, *norm, batch_statistics, False, "none", None) + residual
        out = pool_plain(activate_plain(out, stage.activation), stage.pool)
    return excite_plain(out, stage.excite) if stage.excite else out
