"""Exported files under ONNX Runtime, beside plain exports of the stock model behind other front ends."""

import functools
import io

import numpy as np
import pytest
import torch

import dcasefast
from dcasefast.decoding.settings import Decoding
from dcasefast.features import LogMelSettings
from dcasefast.models.run import Run, save_run

onnxruntime, torchlibrosa = pytest.importorskip("onnxruntime"), pytest.importorskip("torchlibrosa")

SETTINGS, CLASSES = LogMelSettings(32000), 10
pytestmark = pytest.mark.filterwarnings("ignore")


class StftOperator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.window, self.filters = torch.hann_window(1024), torch.tensor(SETTINGS.plan.filters)

    def forward(self, waveform):
        bins = torch.stft(waveform, 1024, 500, window=self.window, return_complex=False)
        powers = bins[..., 0] ** 2 + bins[..., 1] ** 2
        return 10 * (self.filters @ powers).clamp(min=1e-10).log10().transpose(1, 2).unsqueeze(1)


class Scaled(torch.nn.Module):
    def __init__(self, front_end, model):
        super().__init__()
        self.front_end, self.model = front_end, model

    def forward(self, waveform):
        outputs = self.model((self.front_end(waveform) + 30) * 0.1)
        return outputs.clip_logits.sigmoid(), outputs.frame_logits.sigmoid()


def torchlibrosa_front_end():
    return torch.nn.Sequential(
        torchlibrosa.Spectrogram(1024, 500),
        torchlibrosa.LogmelFilterBank(32000, 1024, 64, 50, 14000, top_db=None),
    )


def plain_export(module, example):
    axes = {"waveform": {0: "batch", example.dim() - 1: "samples"}}
    file = io.BytesIO()
    torch.onnx.export(
        module.eval(), (example,), file, input_names=["waveform"], dynamic_axes=axes, dynamo=False
    )
    return file.getvalue()


def runner(model, waves):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Idle threads would spin on the cores that the next contender needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return functools.partial(session.run, None, {"waveform": waves})


def noise(batch, seconds):
    return 0.1 * np.random.default_rng(0).standard_normal((batch, seconds * 32000), np.float32)


@pytest.mark.parametrize(("batch", "seconds"), [(1, 1), (1, 10), (8, 10)])
def test_front_end(compare, batch, seconds):
    from dcasefast.inference.export.front_end import FrontEnd
    from dcasefast.inference.export.graph import trace

    waves, axes = noise(batch, seconds), {"waveform": {0: "batch", 2: "samples"}}
    model = trace(
        FrontEnd(SETTINGS, 1, False), torch.zeros(2, 1, 2000), axes, {"features": {0: "batch", 2: "frames"}}
    )
    ours = runner(model.SerializeToString(), waves[:, None])
    peers = {
        name: runner(plain_export(module, torch.zeros(2, 2000)), waves)
        for name, module in (("torchlibrosa", torchlibrosa_front_end()), ("STFT operator", StftOperator()))
    }
    for peer in peers.values():
        np.testing.assert_allclose(peer()[0], ours()[0], atol=1e-2)
    compare(f"log-mel, {batch} x {seconds} s", ours, peers)


@pytest.mark.parametrize("name", ["cnn9-avg", "crnn-small"])
def test_waveform_to_scores(compare, tmp_path, name):
    torch.manual_seed(0)
    model = dcasefast.create_model(name, CLASSES, fused=False).eval()
    scaler, classes = (np.full((1, 64), -30, "f"), np.full((1, 64), 10, "f")), list(map(str, range(CLASSES)))
    save_run(
        Run(name, model, SETTINGS, *scaler, classes, False, 64, 640, Decoding.uniform(CLASSES)), tmp_path
    )
    exported = dcasefast.export(tmp_path, tmp_path / "model.onnx")
    plain = plain_export(Scaled(torchlibrosa_front_end(), model), torch.zeros(1, 32000))
    # Past one window a CRNN's plain export would do other work: one pass, where we overlap windows.
    for batch, seconds in [(1, 1), (1, 10), (8, 10), *[(1, 120)] * (name == "cnn9-avg")]:
        ours, peer = (runner(file, noise(batch, seconds)) for file in (exported.path, plain))
        if seconds <= 10:
            np.testing.assert_allclose(ours()[0], peer()[0], atol=1e-4)
        compare(f"{name}, {batch} x {seconds} s", ours, {"torchlibrosa and stock": peer}, 1)
