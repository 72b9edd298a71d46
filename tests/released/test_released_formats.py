"""What version 0.1.0 stored still opens. The figures and digests here are its own output."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import dcasefast
from dcasefast import InputError, Recipe
from dcasefast.inference.device import choose_device
from dcasefast.models.run import load_run, load_tensors, save_run
from dcasefast.training.runtime import Runtime
from dcasefast.training.sources import read_training_data
from dcasefast.training.trainer import fit
from tests.support.pips import write_pips
from tests.support.tones import FRONT_END, RATE, tone

GIVEN = {"sample_rate": RATE, "n_mels": 8, "batch_size": 4, "steps": 4, "learning_rate": 1e-4}
RECORD = {
    "format": "dcasefast-training",
    "version": 1,
    "recipe": {
        **{"model": "cnn9-avg", "front_end": FRONT_END.to_dict() | {"n_fft": 1024, "hop_length": 500}},
        **{"steps": 4, "batch_size": 4, "crop_seconds": None, "crop_loudness": 0.5, "learning_rate": 1e-4},
        **{"weight_decay": 0.05, "mixup": 0.4, "time_mask": 0.15, "mel_mask": 0.125, "level_shift": 0.3},
        **{"balanced": True, "seed": 0, "precision": "bf16", "fused": True, "cuda_graph": True},
        **{"deterministic": False, "objective": None, "mel_pool": "avg", "audio_channels": 1},
        **{"intensity": False, "crops": "random", "segment_hop_seconds": 2.0, "schedule": "cosine"},
        **{"amsgrad": False, "threshold": 0.5, "peak_threshold": 0.0, "max_gap_seconds": None},
        "min_event_seconds": 0.0,
    },
    "data": {
        "training": {
            "clips": 6,
            "fingerprint": "1f3d640b5abb4e68b0fd0e654b080db11facba597689584ee213792ad7f0739e",
        },
        "validation": {
            "clips": 3,
            "fingerprint": "a9b6ca4fbbc5501d86dbb1f28f95a9da5d6db8ed7cb20cf7f189aeb1fba4ce27",
        },
    },
}
LOSSES = [0.780468, 0.760294, 0.742367, 0.741269]
RUN = {
    "format": "dcasefast-run",
    "version": 1,
    "model": {"name": "cnn5-avg", "head": "frame", "mel_pool": "avg"},
    "classes": ["a", "b"],
    "single_label": False,
    "scoring": {"min_frames": 16, "window_frames": 625, "pad_with_silence": False, "segment_hop_frames": 0},
    "decoding": {
        "thresholds": [0.25, 0.75],
        "max_gap_seconds": 0.25,
        "peak_threshold": 0.4,
        "min_event_seconds": 0.1,
    },
    "audio": {"channels": 1, "intensity": False},
    "front_end": FRONT_END.to_dict(),
    "scaler": {"mean": [[-25.0] * 8], "std": [[10.0] * 8]},
}


def test_a_version_1_run_predicts_and_is_saved_again_whole(tmp_path):
    model = dcasefast.create_model("cnn5-avg", 2, head="frame")
    torch.nn.init.zeros_(model.fc.weight)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "run.json").write_text(json.dumps(RUN))
    found = dcasefast.load_model(tmp_path, device="cpu").predict(tone("low", 1), sample_rate=RATE)
    assert found.scores.tolist() == [[0.5, 0.5]] and found.events == [("0", 0, 1, "a")]
    save_run(load_run(tmp_path), tmp_path / "again")
    decoding = RUN["decoding"] | {"median_seconds": [0, 0]}
    assert json.loads((tmp_path / "again" / "run.json").read_text()) == RUN | {
        "version": 3,
        "collar": None,
        "decoding": decoding,
    }


def stop_after_two(stage, done, total, figures):
    if stage == "Training" and done == 2:
        raise KeyboardInterrupt


def test_an_interrupted_detector_resumes_without_the_new_defaults(tmp_path):
    audio, sheet = write_pips(tmp_path)
    out, recipe, cpu = tmp_path / "run", Recipe(**GIVEN), choose_device("cpu")
    with pytest.raises(KeyboardInterrupt):
        runtime = Runtime(cpu, checkpoint_seconds=0, progress=stop_after_two)
        fit(read_training_data(audio, sheet, None, 3), recipe.replace(adaptive=False), out, runtime)
    (out / "training.json").write_text(json.dumps(RECORD))
    tensors, _ = load_tensors(out / "checkpoint.safetensors")
    about = {
        "version": 1,
        "seconds": 1.0,
        "validations": [{"step": 1, "frame_f1": 0.0}],
        "kernel_choices": {},
    }
    metadata = {"dcasefast-checkpoint": json.dumps({"format": "dcasefast-checkpoint", **about})}
    save_file(tensors, out / "checkpoint.safetensors", metadata)

    def train(**settings):
        return dcasefast.train(audio, sheet, out, valid_fold=3, recipe=recipe, device=cpu, **settings)

    for other, cause in (
        ({"seed": 1}, "seed 0, not 1"),
        ({"median_seconds": 1}, "median_seconds 0.0, not 1"),
    ):
        with pytest.raises(InputError, match=cause):
            train(**other)
    resumed = train()
    np.testing.assert_allclose(resumed.record["curve"]["loss"], LOSSES, rtol=2e-3)
    assert resumed.record["validations"][0] == about["validations"][0]
    assert (
        resumed.record["recipe"].items()
        >= (RECORD["recipe"] | {"objective": "event", "max_gap_seconds": 0}).items()
    )
    assert train() == resumed
