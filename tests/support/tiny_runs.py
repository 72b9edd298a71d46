"""Models with the real ones' structure and a fraction of their size, and runs of them without training."""

import numpy as np
import torch

import dcasefast
from dcasefast.data.store.file_features import waveform_features
from dcasefast.decoding.settings import Decoding
from dcasefast.models import backbones
from dcasefast.models.cnn import CNN
from dcasefast.models.compact import COMPACT_MODELS
from dcasefast.models.run import Run, save_run
from tests.support.tones import FRONT_END

THINNING = 16
_COMPACT_LAYOUTS = dict(COMPACT_MODELS)


def thin_models(monkeypatch, narrowest=1, build=CNN.__init__, create=backbones._create):
    for name, layout in _COMPACT_LAYOUTS.items():
        blocks = [[max(width // 8, 4) for width in widths] for widths in layout["blocks"]]
        monkeypatch.setitem(COMPACT_MODELS, name, layout | {"blocks": blocks, "hidden": 32})

    def build_thin(model, *arguments, widths, **options):
        build(model, *arguments, widths=[max(width // THINNING, narrowest) for width in widths], **options)

    def create_thin(network, in_channels, imagenet):
        if network == "xception":
            return create(network, in_channels, False)
        from timm.models import resnet

        sizes = {"layers": (1,) * 4, "channels": (8, 8, 16, 16), "cardinality": 1 + (network != "resnet50")}
        return resnet.ResNet(resnet.Bottleneck, **sizes, in_chans=in_channels, num_classes=0, global_pool="")

    monkeypatch.setattr(CNN, "__init__", build_thin)
    monkeypatch.setattr(backbones, "_create", create_thin)


def swelling_noise(*shape, seed=0):
    rng = np.random.default_rng(seed)
    swell = 10 ** (np.sin(np.arange(shape[-1]) / rng.uniform(200, 900, (*shape[:-1], 1))) - 2)
    return (swell * rng.standard_normal(shape)).astype(np.float32)


def save_random_run(folder, name="cnn5-avg", head="clip", front_end=FRONT_END, classes="abc", **fields):
    """Its scaler and batch norms are fitted to noise, so that its scores vary and do not saturate."""
    fields = {"single_label": False, "min_frames": 32, "window_frames": 72} | fields
    wave = swelling_noise(fields.get("audio_channels", 1), 128 * front_end.hop_length)
    features = waveform_features(wave, front_end, fields.get("intensity", False))
    mean, std = features.mean(0), features.std(0)
    torch.manual_seed(0)
    model = dcasefast.create_model(
        name,
        len(classes),
        in_channels=len(mean),
        n_mels=front_end.n_mels,
        head=head,
        fused=False,
        frames_per_step=fields.pop("frames_per_step", None),
    )
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
            torch.nn.init.uniform_(layer.weight, 0.3, 0.7)
    with torch.no_grad():
        model(torch.from_numpy((features - mean) / std).transpose(0, 1)[None])
    decoding = Decoding.uniform(len(classes))
    save_run(Run(name, model, front_end, mean, std, list(classes), decoding=decoding, **fields), folder)
    return folder
