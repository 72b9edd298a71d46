"""Resampling a batch on a GPU, beside torchaudio's convolution."""

import functools

import pytest
import torch
from device_timing import Graphed, device_clock, needs_gpu, note_memory_share, rotation

from dcasefast.features.resample_filter import Sinc, find_filter
from dcasefast.ops.resample import resample, resample_plain

pytestmark = needs_gpu


@pytest.mark.parametrize("name", ["soxr", "torchaudio"])
@pytest.mark.parametrize(("orig_sr", "target_sr"), [(44100, 32000), (44100, 16000), (48000, 16000)])
def test_a_batch(compare, orig_sr, target_sr, name):
    """Beside soxr's filter, torchaudio is given one of the same length."""
    torchaudio = pytest.importorskip("torchaudio")
    inputs = rotation(lambda: 2 * torch.rand(32, 10 * orig_sr, device="cuda") - 1)
    sinc = Sinc(in_float64=True) if name == "torchaudio" else None
    ours = functools.partial(resample, orig_sr=orig_sr, target_sr=target_sr, sinc=sinc)
    exact = resample_plain(inputs[0][:2].double(), find_filter(orig_sr, target_sr, sinc), 10 * target_sr)
    torch.testing.assert_close(ours(inputs[0])[:2].double(), exact, rtol=0, atol=1e-5)

    like_soxr = {"lowpass_filter_width": 93, "rolloff": 0.957, "resampling_method": "sinc_interp_kaiser"}
    theirs = torchaudio.transforms.Resample(orig_sr, target_sr, **({} if sinc else like_soxr)).cuda()
    comparison = compare(
        f"32 clips of 10 s, {orig_sr} to {target_sr} Hz, {name}'s filter",
        Graphed(ours, inputs),
        {"torchaudio": Graphed(theirs, inputs)},
        seconds=0.05,
        clock=device_clock,
    )
    note_memory_share(comparison, inputs[0].nbytes * (1 + target_sr / orig_sr))
