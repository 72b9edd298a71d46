"""A GRU whose steps run in one kernel. The products that need no earlier step are made beforehand."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .backend import is_exporting, kernels_for, launcher
from .batch_norm import can_use_kernels, is_unhooked
from .conv.conv_matmul import linear
from .operator import operator

_KEPT_VALUES = 5  # of GruStep in csrc/common/gru.h; the last is the state before the step


def gru_plain(x: Tensor, layer: nn.GRU) -> Tensor:
    """What `gru` computes, in the stock layer."""
    if x.is_cuda and torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") == torch.bfloat16:
        # Autocast would give cuDNN float16. bf16 training has no loss scale, so gradients would underflow.
        with torch.autocast("cuda", enabled=False):
            return layer(x.to(next(layer.parameters()).dtype))[0]
    return layer(x)[0]


def gru(x: Tensor, layer: nn.GRU) -> Tensor:
    """The last layer's states, from a zero state. Autocast rounds the products with `x`, never a state."""
    if not _is_fusable(x, layer):
        return gru_plain(x, layer)
    for depth in range(layer.num_layers):
        if depth:
            x = F.dropout(x, layer.dropout, layer.training)
        suffixes = [f"l{depth}", f"l{depth}_reverse"][: 1 + layer.bidirectional]
        input_weights, weights, input_bias, bias = (
            torch.stack([getattr(layer, f"{name}_{suffix}") for suffix in suffixes])
            for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        inputs = linear(x, input_weights.flatten(0, 1), input_bias.flatten()).float()
        x = _recur(inputs, weights, bias, torch.is_grad_enabled())[0].flatten(2)
    return x


def _is_fusable(x: Tensor, layer: nn.GRU) -> bool:
    return (
        is_unhooked(layer, nn.GRU)
        and layer.batch_first
        and layer.bias
        and x.dim() == 3
        and x.numel() > 0
        and layer.weight_hh_l0.dtype == torch.float32
        and can_use_kernels(x.device)
        and not is_exporting()
        and _takes_width(x.device, layer.hidden_size)
    )


@torch.compiler.assume_constant_result
def _takes_width(device: torch.device, width: int) -> bool:
    probe = getattr(kernels_for(device), "gru_takes_width", None)
    return bool(probe and probe(width))


def _new_states(inputs: Tensor, weights: Tensor, bias: Tensor, keeps: bool) -> tuple[Tensor, Tensor]:
    rows, width = (*inputs.shape[:2], weights.shape[0]), weights.shape[2]
    return inputs.new_empty(*rows, width), inputs.new_empty(*rows, _KEPT_VALUES if keeps else 0, width)


def _gru(inputs: Tensor, weights: Tensor, bias: Tensor, keeps: bool) -> tuple[Tensor, Tensor]:
    kernels, queue = launcher(inputs)
    out, kept = _new_states(inputs, weights, bias, keeps)
    operands = inputs.contiguous(), weights.contiguous(), bias.contiguous()
    kernels.gru_forward(queue, *operands, out, kept if keeps else None)
    return out, kept


def _new_gradients(kept: Tensor, weights: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
    shape = (*kept.shape[:3], weights.shape[1])
    return kept.new_empty(shape), kept.new_empty(shape)


def _gru_backward(kept: Tensor, weights: Tensor, grad_out: Tensor) -> tuple[Tensor, Tensor]:
    kernels, queue = launcher(kept)
    gradients = _new_gradients(kept, weights, grad_out)
    kernels.gru_backward(queue, weights.contiguous(), kept.contiguous(), grad_out.contiguous(), *gradients)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], inputs[1])


def _gradients(ctx: Any, grad_out: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad_out is None:
        return None, None, None, None
    kept, weights = ctx.saved_tensors
    grad_inputs, grad_states = _recur_backward(kept, weights, grad_out)
    of_rows, before = grad_states.flatten(0, 1), kept.flatten(0, 1)[:, :, -1]
    with torch.autocast(kept.device.type, enabled=False):
        grad_weights = of_rows.permute(1, 2, 0) @ before.transpose(0, 1)
    return grad_inputs.flatten(2), grad_weights, of_rows.sum(0), None


_recur = operator(_gru, _new_states, save=_save, backward=_gradients)
_recur_backward = operator(_gru_backward, _new_gradients)
