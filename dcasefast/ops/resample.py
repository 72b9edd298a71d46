"""Resampling of tensors."""

import json
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ..errors import InputError
from ..features.arrays import check_layout
from ..features.resample import check_rates, resample_array, resampled_length
from ..features.resample_filter import BAND_OUTPUTS, Filter, Sinc, find_filter
from .backend import has_kernels, is_exporting, is_traced, is_transformed, launcher
from .compiling import assume_constant_result, guard_scalar
from .logmel import as_waveform
from .operator import operator

_Tables = tuple[Tensor, Tensor | None]  # the bands' weights, and the head
_GPU_TABLES: "weakref.WeakKeyDictionary[Filter, dict[torch.device, _Tables]]" = weakref.WeakKeyDictionary()
# A compiled or captured graph may read a filter's tables at any time, so those filters are never freed.
_IN_GRAPHS: dict[str, Filter] = {}


def resample(waveform: Tensor, orig_sr: float, target_sr: float, sinc: Sinc | None = None) -> Tensor:
    """`dcasefast.resample` for tensors. With `sinc` it gives torchaudio's samples and length instead."""
    dtype = waveform.dtype if waveform.is_floating_point() else torch.float32
    waveform = as_waveform(waveform)
    if waveform.dtype == torch.int16:
        waveform = waveform / 32768
    if sinc is None:
        check_layout(waveform.shape)
    is_compiling = torch.compiler.is_compiling()
    if is_compiling:
        orig_sr, target_sr = guard_scalar(orig_sr), guard_scalar(target_sr)
    check_rates(orig_sr, target_sr)
    if orig_sr == target_sr:
        return waveform.to(dtype)
    is_recorded = is_traced(waveform) or (waveform.requires_grad and torch.is_grad_enabled())
    if waveform.is_cpu and not is_recorded:
        return _through_numpy(waveform, orig_sr, target_sr, sinc).to(dtype)

    options = tuple(sinc or ())
    key = _prepare(waveform.device, is_compiling, orig_sr, target_sr, *options)
    if key is None and is_recorded:
        raise InputError(
            f"the ratio of {orig_sr} to {target_sr} Hz is too large or too fine for a gradient or a traced "
            "graph: choose rates whose ratio is a simpler fraction"
        )
    if key is None:
        return _through_numpy(waveform, orig_sr, target_sr, sinc).to(waveform.device, dtype)
    if sinc:
        length = _sinc_length(guard_scalar(waveform.shape[-1]), orig_sr, target_sr)
    else:
        length = resampled_length(waveform.shape[-1], orig_sr, target_sr)
    if not is_recorded:
        return _resample(waveform.float(), key, False, length).to(dtype)
    if is_exporting() if is_compiling else (is_transformed() or dtype == torch.float64):
        return resample_plain(waveform, _filter_of(key), length).to(dtype)
    return _operator(waveform.float(), key, False, length).to(dtype)


def resample_plain(waveform: Tensor, fir: Filter, length: int) -> Tensor:
    """The first `length` outputs of a filter, in plain PyTorch. float64 stays float64."""
    weights, up, down, lead = fir.bands
    periods, taps = length // up + 1, weights.shape[1]
    padded = torch.nn.functional.pad(waveform, (lead, max(0, periods * down + taps - waveform.shape[-1])))
    # Matrix products, since a GPU's convolutions round to TF32 by default.
    with torch.autocast(waveform.device.type, enabled=False):
        bands = [
            padded[..., band * BAND_OUTPUTS * down // up :].unfold(-1, taps, down)[..., :periods, :] @ matrix
            for band, matrix in enumerate(torch.from_numpy(weights).to(waveform))
        ]
        out = torch.cat(bands, -1)[..., :up].flatten(-2)[..., :length]
        if fir.head is None:
            return out
        head = torch.from_numpy(fir.head).to(waveform)[: waveform.shape[-1], :length]
        first = waveform[..., : len(head)] @ head
        return out + torch.nn.functional.pad(first, (0, length - first.shape[-1]))


def _through_numpy(waveform: Tensor, orig_sr: float, target_sr: float, sinc: Sinc | None) -> Tensor:
    return torch.from_numpy(resample_array(waveform.numpy(force=True), orig_sr, target_sr, sinc))


@assume_constant_result
def _sinc_length(samples: int, orig_sr: float, target_sr: float) -> int:
    return resampled_length(samples, orig_sr, target_sr, Sinc())


@assume_constant_result
def _prepare(
    device: torch.device, is_compiling: bool, orig_sr: float, target_sr: float, *sinc: Any
) -> str | None:
    """The filter as text, since operators take no objects. None if there is no such filter."""
    fir = find_filter(orig_sr, target_sr, Sinc(*sinc) if sinc else None)
    if fir is None:
        return None
    key = json.dumps([fir.down, fir.up, *sinc], default=float)
    if device.type == "cuda" and (is_compiling or torch.cuda.is_current_stream_capturing()):
        fir = _IN_GRAPHS.setdefault(key, fir)
        if is_compiling and has_kernels(device) and not is_in_torch_dispatch_mode():
            # Copied before a graph can own the memory.
            _tables_on(device, fir)
            _tables_on(device, fir.adjoint)
    return key


def _filter_of(key: str) -> Filter:
    down, up, *sinc = json.loads(key)
    fir = _IN_GRAPHS.get(key) or find_filter(down, up, Sinc(*sinc) if sinc else None)
    assert fir is not None
    return fir


def _tables_on(device: torch.device, fir: Filter) -> _Tables:
    known = _GPU_TABLES.setdefault(fir, {})
    if device not in known:
        head = None if fir.head is None else torch.from_numpy(fir.head).to(device)
        known.setdefault(device, (torch.from_numpy(fir.bands.weights).to(device), head))
    return known[device]


def _empty_output(waveform: Tensor, key: str, adjoint: bool, length: int) -> Tensor:
    return waveform.new_empty((*waveform.shape[:-1], length))


def _resample(waveform: Tensor, key: str, adjoint: bool, length: int) -> Tensor:
    fir = _filter_of(key).adjoint if adjoint else _filter_of(key)
    if not has_kernels(waveform.device):
        return resample_plain(waveform, fir, length).contiguous()
    out = _empty_output(waveform, key, adjoint, length)
    clips = waveform.shape[:-1].numel()
    rows, out_rows = waveform.reshape(clips, waveform.shape[-1]), out.view(clips, length)
    if rows.stride(1) != 1:
        rows = rows.contiguous()
    if waveform.is_cpu:
        fir.fill(out_rows, rows)
        return out
    kernels, queue = launcher(waveform)
    weights, head = _tables_on(waveform.device, fir)
    for table in (weights, head):
        if table is not None:
            # Another thread may drop the filter from the cache while this stream still reads it.
            table.record_stream(torch.cuda.current_stream(waveform.device))
    kernels.resample_bands(queue, weights, *fir.bands[1:], rows, 0, head, out_rows)
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    waveform, ctx.key, ctx.adjoint, _ = inputs
    ctx.samples = waveform.shape[-1]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _operator(grad, ctx.key, not ctx.adjoint, ctx.samples), None, None, None


_operator = operator(_resample, _empty_output, save=_save, backward=_backward, has_second_derivative=True)
