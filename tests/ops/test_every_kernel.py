"""Every form of every CUDA kernel, once, on ragged shapes: short enough to run under compute-sanitizer."""

import itertools

import numpy as np
import pytest
import torch

import dcasefast
from dcasefast.features import LogMelSettings, Plan, make_window
from dcasefast.features.resample_filter import Sinc
from dcasefast.nn import conv_unit, fuse
from dcasefast.ops.bn_activation import bn_activation
from dcasefast.ops.bn_relu_pool import bn_relu_pool
from dcasefast.ops.conv.conv_tensor_core import has_tensor_cores
from dcasefast.ops.foa import foa_features
from dcasefast.ops.gru import gru
from dcasefast.ops.logmel import spectrogram
from dcasefast.ops.mixup_batch import AUGMENTED_EXAMPLE, Bank, mixup_batch, plan_tensor
from dcasefast.ops.resample import resample
from tests.support.banks import scattered
from tests.support.conv_reference import Bottleneck, Shortcut, batch_norm, unit

pytestmark = pytest.mark.gpu(mock=False)
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)


def assert_finite(out, *inputs):
    gradients = torch.autograd.grad(out, inputs, torch.ones_like(out)) if inputs else ()
    assert all(each.cpu().isfinite().all() for each in (out, *gradients))


def test_bn_relu_pool(backend):
    with backend.launches("bn_statistics", "bn_relu_pool_forward", "bn_relu_pool_backward"):
        for channels in (72, 35):
            bn = batch_norm(channels).cuda()
            for dtype, pool in itertools.product(DTYPES, ["none", "avg", "max", "residual"]):
                y = random(3, channels, 9, 7, dtype=dtype)
                out = bn_relu_pool(y, bn, residual=y) if pool == "residual" else bn_relu_pool(y, bn, pool)
                assert_finite(out, y, bn.weight)


def test_bn_activation(backend):
    with backend.launches("bn_activation"):
        for channels, dtype in itertools.product((72, 35), DTYPES):
            bn, y = batch_norm(channels).cuda(), random(3, channels, 9, 7, dtype=dtype)
            assert_finite(bn_activation(y, bn, ("SiLU", 0.0)), y, bn.weight)


def test_first_layer(backend):
    cases = itertools.product([3, 5], [(1, 64, "none"), (3, 67, "max")])
    with backend.launches("first_layer_statistics", "first_layer_forward", "first_layer_backward"):
        for size, (in_channels, channels, pool) in cases:
            layers, x = unit(in_channels, channels, size).cuda(), random(2, in_channels, 35, 19)
            for dtype in DTYPES:
                with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
                    assert_finite(conv_unit(x, *layers, pool), x, layers[0].weight)


def test_tensor_core_convolutions(backend):
    if not has_tensor_cores(backend.device):
        pytest.skip("needs a Hopper GPU")
    # initcheck does not see the copy engine's stores. This mode fills new tensors with NaN, which shows
    # anything left unwritten just as well.
    torch.use_deterministic_algorithms(True)
    try:
        with backend.launches("conv_tensor_core", "conv_bn_relu_pool", "conv_filter_gradient"):
            # Both tile heights, and more tiles than blocks.
            cases = [(torch.float16, 2, 31, "max"), (torch.bfloat16, 70, 3, "avg")]
            for dtype, batch, height, pool in cases:
                layers, x = unit(128, 128).cuda(), random(batch, 128, height, 11, dtype=dtype)
                with torch.autocast("cuda", dtype):
                    assert_finite(conv_unit(x, *layers, pool), x, layers[0].weight)
                    with torch.no_grad():
                        assert_finite(conv_unit(x, *layers.eval(), pool))
    finally:
        torch.use_deterministic_algorithms(False)


def test_residual_blocks(backend):
    with backend.launches("copy_filters", "bn_relu_pool_forward", "bn_relu_pool_backward"):
        for dtype in DTYPES:
            block = fuse(torch.nn.Sequential(Shortcut(), Bottleneck()).cuda(), verbose=False)
            x = random(3, 16, 9, 7, dtype=dtype)
            with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
                assert_finite(block(x), x, *block.parameters())


def test_gru(backend):
    with backend.launches("gru_forward", "gru_backward"):
        for width in (32, 64, 128):
            layer, x = torch.nn.GRU(5, width, batch_first=True, bidirectional=True).cuda(), random(3, 7, 5)
            assert_finite(gru(x, layer), x, layer.weight_hh_l0)
            with torch.no_grad():
                assert_finite(gru(x, layer))


def test_logmel(backend):
    with backend.launches("logmel_forward", "logmel_backward", "logmel_finish"):
        for n_fft in (256, 400, 512, 800, 882, 1024, 1200, 2048, 286, 315):
            waveform, options = random(2, 3 * n_fft + 1), {"n_fft": n_fft, "hop_length": 301, "n_mels": 20}
            assert_finite(dcasefast.logmel(waveform, 32000, **options), waveform)
            whole_numbers = (1000 * waveform.detach()).short()
            options |= {"lengths": [700, 99], "deltas": True, "top_db": 40}
            assert_finite(dcasefast.logmel(whole_numbers, 32000, **options))
        waveform, options = random(3, 1500), {"preset": "kaldi", "center": True, "lengths": [1500, 99, 700]}
        assert_finite(dcasefast.logmel(waveform, 16000, **options), waveform)
        for n_fft, clips in ((256, 9000), (15625, 1)):  # blocks that loop, and frames too large to share
            waveform = random(clips, n_fft)
            assert_finite(spectrogram(waveform.detach(), Plan(make_window("hann", n_fft), 100, power=1)))


def test_foa_features(backend):
    with backend.launches("foa_features"):
        for n_fft in (1024, 315, 16384):  # the last is too large for shared memory
            settings = LogMelSettings(32000, n_fft=n_fft, hop_length=n_fft // 2 + 1, n_mels=20)
            assert_finite(foa_features(random(2, 4, n_fft + 3).detach(), settings))


def test_mixup_batch(backend):
    spans, plan = torch.tensor([[0, 30], [30, 70]]), torch.zeros(3, 9, dtype=torch.int64)
    plan[:, 1:4] = torch.tensor([1, 25, 60])
    examples = np.zeros(3, AUGMENTED_EXAMPLE)
    examples["weight"], examples["background_weight"], examples["log2_per_unit"] = 0.5, 0.1, 0.3
    examples["alterations"]["speed"], examples["alterations"]["shift"] = 9000, [-12.5, 0.5, 13]
    examples["most_matching"] = 30
    augmented = plan_tensor(examples)
    augmented[:, :4] = plan[:, :4]
    with backend.launches("mixup_batch"):
        for mels in (64, 13):
            bank = Bank(
                torch.randn(100, 2, mels), spans, torch.rand(2, 2, mels), torch.eye(2), torch.rand(100, 2)
            )
            for form in scattered(bank, 60):
                for rows in (plan, augmented):
                    for part in mixup_batch(form.to(backend.device), rows.cuda(), 45):
                        assert_finite(part)


def test_resample(backend):
    with backend.launches("resample_bands"):
        for rates, sinc in itertools.product([(44100, 16000), (8000, 22050), (48000, 16000)], [None, Sinc()]):
            for samples in (5, 4001):
                waveform = random(3, samples)
                assert_finite(resample(waveform, *rates, sinc), waveform)
