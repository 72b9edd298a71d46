"""Random checkpoints in the layout that PANNs publishes, and its networks on them in float64."""

import collections

import numpy as np
import scipy.signal
import torch
import torch.nn.functional as F

from dcasefast.features.filters import mel_filters

WIDTHS = (64, 128, 256, 512, 1024, 2048)
# Blocks, units in a block, kernel size.
SHAPES = {"Cnn6": (4, 1, 5), "Cnn10": (4, 2, 3), "Cnn14": (6, 2, 3), "Cnn14_DecisionLevelMax": (6, 2, 3)}
# FFT size, hop, highest frequency.
FRONT_ENDS = {32000: (1024, 320, 14000), 16000: (512, 160, 8000), 8000: (256, 80, 4000)}


def random_weights(kind, classes=527, rate=32000, thinning=1):
    rng, (n_fft, _, fmax) = torch.Generator().manual_seed(0), FRONT_ENDS[rate]
    waves = np.fft.rfft(np.diag(scipy.signal.get_window("hann", n_fft))).T[:, None]
    filters = mel_filters(rate, n_fft, 64, 50, fmax, "slaney", "slaney").T
    weights = collections.OrderedDict()
    weights["spectrogram_extractor.stft.conv_real.weight"] = torch.tensor(waves.real, dtype=torch.float32)
    weights["spectrogram_extractor.stft.conv_imag.weight"] = torch.tensor(waves.imag, dtype=torch.float32)
    weights["logmel_extractor.melW"] = torch.tensor(filters, dtype=torch.float32)

    def layer(name, *shape, gain=2):
        weights[f"{name}.weight"] = torch.randn(shape, generator=rng) * (gain / np.prod(shape[1:])) ** 0.5

    def norm(name, width, mean=0, variance=1):
        a, b, c, d = torch.rand(4, width, generator=rng) - 0.5
        values = {"weight": 1 + a, "bias": b / 2, "running_mean": mean + c, "running_var": variance * (1 + d)}
        for key, value in (values | {"num_batches_tracked": torch.tensor(9)}).items():
            weights[f"{name}.{key}"] = value

    norm("bn0", 64, -25, 200)
    weights["bn0.weight"][3:5] = torch.tensor([-0.7, 0])
    blocks, units, kernel = SHAPES[kind]
    before = 1
    for block, width in enumerate((width // thinning for width in WIDTHS[:blocks]), 1):
        for unit in range(1, units + 1):
            layer(f"conv_block{block}.conv{unit}", width, before, kernel, kernel)
            norm(f"conv_block{block}.bn{unit}", before := width)
    for name, width in (("fc1", before), ("fc_audioset", classes)):
        layer(name, width, before, gain=1)
        weights[f"{name}.bias"] = torch.randn(width, generator=rng) / 4
    return weights


def save_checkpoint(path, weights):
    """In torch's format of 2019, with the sampler's NumPy state."""
    sampler = {
        "indexes_per_class": [np.arange(5), np.arange(3)],
        "queue": list(np.arange(4)),
        "pointers_of_classes": [0, 2],
    }
    content = {"iteration": 660000, "model": weights, "sampler": sampler}
    torch.save(content, path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes().replace(b"numpy._core.", b"numpy.core."))  # as NumPy 1 named it
    return path


def published_outputs(kind, weights, wave, rate=32000):
    """The clip's probabilities, and its embedding or else the probabilities of its steps."""
    w = {key: value.double() for key, value in weights.items()}
    n_fft, hop, _ = FRONT_ENDS[rate]

    def norm(x, name):
        keys = ("running_mean", "running_var", "weight", "bias")
        return F.batch_norm(x, *(w[f"{name}.{key}"] for key in keys))

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    padded = F.pad(torch.tensor(wave).double()[None, None], (n_fft // 2, n_fft // 2), "reflect")
    parts = (w[f"spectrogram_extractor.stft.conv_{part}.weight"] for part in ("real", "imag"))
    power = sum(F.conv1d(padded, part, stride=hop) ** 2 for part in parts).transpose(1, 2)
    x = 10 * (power @ w["logmel_extractor.melW"]).clamp(min=1e-10).log10()[:, None]
    x = norm(x.transpose(1, 3), "bn0").transpose(1, 3)
    blocks, units, kernel = SHAPES[kind]
    for block in range(1, blocks + 1):
        for unit in range(1, units + 1):
            x = F.conv2d(x, w[f"conv_block{block}.conv{unit}.weight"], padding=kernel // 2)
            x = norm(x, f"conv_block{block}.bn{unit}").relu()
        x = F.avg_pool2d(x, 1 if block == 6 else 2)
    x = x.mean(3)
    if kind == "Cnn14_DecisionLevelMax":
        x = (F.max_pool1d(x, 3, 1, 1) + F.avg_pool1d(x, 3, 1, 1))[0].T
        steps = linear(linear(x, "fc1").relu(), "fc_audioset").sigmoid()
        return steps.amax(0).numpy(), steps.numpy()
    embedding = linear(x.amax(2) + x.mean(2), "fc1").relu()[0]
    return linear(embedding, "fc_audioset").sigmoid().numpy(), embedding.numpy()
