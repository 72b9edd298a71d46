"""Checks the CPU kernels against NumPy in float64, and soxr. It needs no torch, so it runs under qemu."""

import platform
import sys

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view

import dcasefast
from dcasefast import _native

TOLERANCE = 1e-4
KERNELS = _native.cpu_kernels()
QUEUE = (0, 0, lambda size: np.empty(size, np.uint8))
RANDOM = np.random.default_rng(0)
EPS = 1e-5


def noise(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def new_map(batch, channels, height, width):
    """Channels last."""
    return noise(batch, height, width, channels).transpose(0, 3, 1, 2)


def logmel(n_fft):
    rate, hop, mels = 16000, 161, 23
    waveform = noise(2, 6002)[:, 1:]  # unaligned
    options = {"n_fft": n_fft, "hop_length": hop, "n_mels": mels, "fmin": 0, "fmax": rate / 2}
    ours = dcasefast.logmel(waveform, rate, mel_scale="htk", mel_norm=None, **options)
    padded = np.pad(waveform.astype(np.float64), ((0, 0), (n_fft // 2, n_fft // 2)), "reflect")
    frames = sliding_window_view(padded, n_fft, 1)[:, ::hop] * np.hanning(n_fft + 1)[:-1]
    corners = 700 * (np.geomspace(1, 1 + rate / 1400, mels + 2) - 1)
    hertz = np.fft.rfftfreq(n_fft, 1 / rate)
    bank = np.stack([np.interp(hertz, corners[mel : mel + 3], [0, 1, 0]) for mel in range(mels)], 1)
    return ours, 10 * np.log10(abs(np.fft.rfft(frames)) ** 2 @ bank)


def resample(old, new):
    waveform = noise(9001)
    return dcasefast.resample(waveform, old, new), soxr.resample(waveform, old, new, "HQ")


def convolved(x, filters):
    size = filters.shape[2]
    padded = np.pad(x.astype(np.float64), [(0, 0)] * 2 + [(size // 2, size // 2)] * 2)
    return np.einsum("bihwyx,oiyx->bohw", sliding_window_view(padded, (size, size), (2, 3)), filters)


def new_norm(channels):
    return noise(channels), 1 + noise(channels) ** 2, noise(channels), noise(channels), EPS


def finished(y, norm):
    """Batch norm, ReLU and average pooling."""
    mean, variance, weight, bias = (values[:, None, None].astype(np.float64) for values in norm[:4])
    z = np.maximum((y - mean) / np.sqrt(variance + EPS) * weight + bias, 0)
    return sliding_window_view(z, (2, 2), (2, 3))[:, :, ::2, ::2].mean((4, 5))


def batch_norm():
    y, norm, out = new_map(2, 35, 9, 7), new_norm(35), new_map(2, 35, 4, 3)
    KERNELS.bn_relu_pool_forward(QUEUE, y, norm, True, "avg", None, out)
    return out, finished(y, norm)


def batch_statistics():
    y, statistics = new_map(2, 35, 9, 7), noise(2, 35)
    KERNELS.bn_statistics(QUEUE, y, (*statistics, None, None, None, 0.1))
    return statistics, np.stack([y.mean((0, 2, 3), np.float64), y.var((0, 2, 3), np.float64)])


def first_layer():
    x, filters, norm, out = noise(2, 3, 13, 11), noise(19, 3, 3, 3), new_norm(19), new_map(2, 19, 6, 5)
    KERNELS.first_layer_forward(QUEUE, x, filters, None, norm, "avg", out)
    return out, finished(convolved(x, filters), norm)


def winograd(size):
    x, filters, norm = new_map(2, 9, 13, 11), noise(19, 9, size, size), new_norm(19)
    out = new_map(2, 19, 6, 5)
    KERNELS.winograd_inference(QUEUE, (x,), filters, norm, True, "avg", out)
    return out, finished(convolved(x, filters), norm)


def pointwise():
    x, filters, out = new_map(1, 64, 5, 3), noise(128, 64, 1, 1), new_map(1, 128, 5, 3)
    KERNELS.pointwise_forward(QUEUE, x, filters, out)
    return out, convolved(x, filters)


def main():
    cases = [(logmel, n_fft) for n_fft in (256, 400, 882, 1024, 315, 286)]
    cases += [(resample, 44100, 16000), (resample, 8000, 22050), (resample, 48000, 32000)]
    cases += [(batch_norm,), (batch_statistics,), (first_layer,), (winograd, 3), (winograd, 5), (pointwise,)]
    print(platform.machine(), KERNELS.__file__)
    failures = 0
    for case, *arguments in cases:
        before = KERNELS.launch_counts()
        ours, exact = case(*arguments)
        error = abs(ours - exact).max() / abs(exact).max()
        is_right = error < TOLERANCE and KERNELS.launch_counts() != before
        failures += not is_right
        print(f"{'ok' if is_right else 'WRONG':5} {error:.0e} {case.__name__}", *arguments)
    sys.exit(f"error: {failures} checks failed" if failures else 0)


if __name__ == "__main__":
    main()
