"""An exported file, under ONNX Runtime, scores as Python does."""

import dataclasses
import json
import sys

import numpy as np
import pytest

import dcasefast
from dcasefast import InputError
from dcasefast.cli import main
from dcasefast.data.store.file_features import waveform_features
from dcasefast.features import PRESETS, make_settings
from tests.support.tiny_runs import save_random_run, swelling_noise, thin_models
from tests.support.tones import FRONT_END, RATE

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

import torch  # noqa: E402

from dcasefast.inference.export import scorer, whole  # noqa: E402
from dcasefast.inference.export import verification as checks  # noqa: E402
from dcasefast.inference.export.front_end import FrontEnd  # noqa: E402
from dcasefast.inference.export.graph import trace  # noqa: E402

WIDE = dataclasses.replace(FRONT_END, n_mels=32)
# Around a step, a crop, a window, and where the number of windows or stretches changes.
FRAMES = (1, 9, 31, 32, 39, 40, 72, 73, 79, 80, 112, 191, 515)


@pytest.fixture(autouse=True)
def small(monkeypatch):
    thin_models(monkeypatch)
    monkeypatch.setattr(scorer, "_STRETCH_FRAMES", 64)


def session_of(content):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def domains(graph):
    bodies = [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
    return {node.domain for node in graph.node}.union(*map(domains, bodies))


def assert_exports(runs, out, frame_counts=FRAMES):
    assert dcasefast.export(runs, out).difference < 1e-4
    onnx.checker.check_model(out, full_check=True)
    assert domains(onnx.load(out).graph) == {""}
    session, predictor = session_of(out), dcasefast.load_model(*runs, device="cpu")
    channels, hop = predictor.runs[0].audio_channels, predictor.front_end.hop_length
    for frames in frame_counts:
        waves = swelling_noise(1 + frames % 3, *[channels] * (channels > 1), frames * hop - 3, seed=frames)
        assert checks.largest_difference(session, predictor, waves) < 1e-4, frames
    scores, steps, *_ = session.run(None, {"waveform": waves})
    found = predictor.predict(waves, sample_rate=predictor.front_end.sample_rate)
    np.testing.assert_allclose(scores, found.scores, atol=1e-4)
    assert steps.std(1).max() > 1e-3, "constant scores would prove little"


@pytest.mark.parametrize(
    ("name", "head", "fields"),
    [
        ("cnn9-avg", "clip", {"single_label": True}),
        ("cnn5-max", "frame", {"pad_with_silence": True}),
        ("cnn5-avg", "clip", {"window_frames": 32, "segment_hop_frames": 21}),
        ("cnn5-avg", "clip", {"window_frames": 32, "segment_hop_frames": 50}),
        ("cnn5-avg", "doa", {"audio_channels": 2}),
        ("cnn5-avg", "accdoa", {"audio_channels": 4, "intensity": True}),
        ("cnn9-avg", "frame", {"frames_per_step": 1}),
        ("compact-trio", "frame", {"front_end": WIDE, "frames_per_step": 2}),
        ("compact-fine", "clip", {"single_label": True, "pad_with_silence": True}),
        ("panns-cnn10", "clip", {"front_end": WIDE, "pad_with_silence": True}),
        ("panns-cnn14-decision", "frame", {"front_end": WIDE, "frames_per_step": 4}),
        ("crnn-small", "clip", {"pad_with_silence": True, "window_frames": 70}),
        (
            "crnn-desed",
            "frame",
            {"front_end": dataclasses.replace(FRONT_END, deltas=True), "audio_channels": 2},
        ),
        ("crnn-resnet50-fine", "clip", {}),
        ("resnext101", "clip", {"front_end": WIDE, "min_frames": 64, "pad_with_silence": True}),
    ],
)
def test_every_kind_of_run_at_every_length(tmp_path, name, head, fields):
    if "res" in name:
        pytest.importorskip("timm")
    assert_exports([save_random_run(tmp_path / "run", name, head, **fields)], tmp_path / "model.onnx")


def test_the_mean_of_runs_with_different_steps(tmp_path):
    other = dataclasses.replace(FRONT_END, hop_length=100)
    runs = [save_random_run(tmp_path / "a"), save_random_run(tmp_path / "b", "crnn-small", front_end=other)]
    assert_exports(runs, tmp_path / "model.onnx", (3, 50, 201))


@pytest.mark.parametrize(
    "options",
    [
        *({"preset": name, "sample_rate": preset["sample_rate"]} for name, preset in PRESETS.items()),
        {"center": False, "n_fft": 255, "hop_length": 300, "log": None},
        {"pad_mode": "constant", "n_fft": 127, "hop_length": 20, "log": "ln", "log_offset": 1e-4},
        {"pad_mode": "wrap", "win_length": 100, "power": 1.5, "drop_last_frame": True},
        {"pad_mode": "symmetric", "deltas": True, "delta_width": 3, "top_db": 20},
        {"pad_mode": "edge", "hop_length": 200, "drop_last_frame": True},
    ],
    ids=str,
)
def test_every_front_end_option(options):
    small = {} if "preset" in options else {"sample_rate": RATE, "n_fft": 256, "hop_length": 128, "n_mels": 8}
    settings = make_settings(**small | options)
    axes = {"waveform": {0: "batch", 2: "samples"}}, {"features": {0: "batch", 2: "frames"}}
    session = session_of(
        trace(FrontEnd(settings, 2, False), torch.zeros(2, 2, 999), *axes).SerializeToString()
    )
    hop = settings.hop_length
    for samples in (1, 2, 50, settings.n_fft + 1, 64 * hop - 1, 64 * hop, 150 * hop + 7):
        if settings.frame_count(samples):
            waves = swelling_noise(3, 2, samples)
            waves[0] = 0
            (features,) = session.run(None, {"waveform": waves})
            expected = np.stack([waveform_features(wave, settings).swapaxes(0, 1) for wave in waves])
            assert features.shape == expected.shape
            # A few samples, repeated, leave most bands with nothing but rounding errors.
            if samples > settings.n_fft:
                np.testing.assert_allclose(features, expected, rtol=1e-4, atol=2e-3)


def test_the_command_and_the_metadata(tmp_path, capsys):
    classes = ['Hund "Bello"', "ウグイス", "<b>"]
    run, out = save_random_run(tmp_path / "run", classes=classes), tmp_path / "new" / "model.onnx"
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["export", str(run), "--out", str(out)])
    assert str(out) in capsys.readouterr().out
    assert [path.name for path in out.parent.iterdir()] == ["model.onnx"]
    session = session_of(out)
    assert json.loads(session.get_modelmeta().custom_metadata_map["dcasefast"]) == {
        "format": "dcasefast-onnx",
        "version": 1,
        "classes": classes,
        "single_label": False,
        "sample_rate": RATE,
        "channels": 1,
        "channel": None,
        "step_seconds": 8 * 128 / RATE,
        "decoding": json.loads((run / "run.json").read_text())["decoding"],
    }
    shapes = {value.name: value.shape for value in session.get_inputs() + session.get_outputs()}
    assert shapes == {
        "waveform": ["batch", "samples"],
        "scores": ["batch", 3],
        "step_scores": ["batch", "steps", 3],
    }
    empty, silent = (session.run(None, {"waveform": np.zeros((1, samples), "f")})[0] for samples in (0, 1))
    assert np.isfinite(empty).all() and np.array_equal(empty, silent)


def test_refusals_leave_no_file_and_replace_none(tmp_path, monkeypatch):
    run, out = save_random_run(tmp_path / "run"), tmp_path / "model.onnx"
    slow = save_random_run(tmp_path / "slow", front_end=dataclasses.replace(FRONT_END, sample_rate=6000))
    locator = save_random_run(tmp_path / "locator", head="doa")
    earlier = dcasefast.export(run, out).path.read_bytes()
    (tmp_path / "mine.onnx").write_text("mine")

    def refused(cause, runs=run, path=out, overwrite=True):
        with pytest.raises(InputError, match=cause):
            dcasefast.export(runs, path, overwrite=overwrite)
        assert out.read_bytes() == earlier

    refused("exists", overwrite=False)
    refused("never replaced", path=tmp_path / "mine.onnx")
    refused("is a folder", path=tmp_path)
    refused("no such run", tmp_path / "absent")
    refused("6000 and 8000 Hz", [run, slow])
    refused("locate sounds", [locator, locator])
    monkeypatch.setattr(scorer.Scorer, "_filled", lambda _, features: features.repeat(1, 1, 8, 1))
    refused("differ from Python's")
    monkeypatch.setattr(whole, "_MOST_WEIGHT_BYTES", 1000)
    refused("one ONNX file holds")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    refused("pip install")
