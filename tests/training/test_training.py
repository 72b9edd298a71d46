import dataclasses
import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file

import dcasefast
from dcasefast import InputError
from dcasefast._core.outputs import LEDGER_FILE, LOCK_FILE
from dcasefast.data.store import FeatureStore
from dcasefast.ops.conv import kernel_choice
from dcasefast.training.run_folder import TrainingFolder
from tests.support.stopping import Stopped, stop_after
from tests.support.tones import PITCHES, QUICK, QUICK_FLAGS, RATE, tone, write_tones


@pytest.fixture(scope="module")
def tones(tmp_path_factory):
    return write_tones(tmp_path_factory.mktemp("tones"))


def train(tones, out, **settings):
    return dcasefast.train(*tones, out, **QUICK | {"steps": 4, "valid_fold": 3} | settings)


def weights(run):
    return load_file(run / "model.safetensors")


def test_a_classifier_learns_and_leaves_a_tidy_run(tones, tmp_path):
    generator_before = torch.get_rng_state()
    result = train(tones, tmp_path / "run", steps=25, mixup=0)  # with it, so few steps learn only by luck
    assert result.metrics == {"accuracy": 1}
    assert [row["step"] for row in result.record["validations"]] == [5, 10, 15, 20, 25]
    names = {path.name for path in result.run.iterdir()}
    assert names - {LOCK_FILE, LEDGER_FILE} == {
        "run.json",
        "model.safetensors",
        "training.json",
        "clips.json",
        "validation.tsv",
        "curves.png",
    }
    assert dcasefast.load_model(result).predict(tones[0]).labels == list(PITCHES) * 6
    assert torch.equal(torch.get_rng_state(), generator_before)

    settings = QUICK["front_end"].to_dict()
    seen = [dcasefast.logmel(soundfile.read(tones[0] / f"{i:02d}.wav")[0], **settings) for i in range(12)]
    scaler = json.loads((result.run / "run.json").read_text())["scaler"]
    np.testing.assert_allclose(scaler["mean"][0], np.concatenate(seen).mean(0), atol=1e-3)


def test_a_tagger_learns_mixtures_and_background(tmp_path):
    rows = ["filename,labels,fold"]
    for index in range(24):
        names = [name for bit, name in enumerate(["high", "low"]) if index >> bit & 1]
        wave = sum(tone(name, 0.25, index) for name in names or [None])
        soundfile.write(tmp_path / f"{index}.wav", wave, RATE)
        rows.append(f'{index}.wav,"{",".join(names)}",{index // 8 + 1}')
    (tmp_path / "tags.csv").write_text("\n".join(rows))
    data = tmp_path, tmp_path / "tags.csv"
    result = train(data, tmp_path / "run", steps=40, blank_labels="negative")
    assert result.metrics == {"mean_average_precision": 1}
    waves = np.stack([tone(None, 0.25, 99), tone("high", 0.25, 99) + tone("low", 0.25, 99)])
    noise, both = dcasefast.load_model(result).predict(waves, sample_rate=RATE).scores
    assert noise.max() < 0.5 < both.min()


def test_fused_and_stock_models_follow_the_same_loss_curve(tones, tmp_path):
    fused, stock = (train(tones, tmp_path / str(on), steps=8, fused=on, learning_rate=1e-4) for on in (1, 0))
    np.testing.assert_allclose(fused.record["curve"]["loss"], stock.record["curve"]["loss"], rtol=0.02)
    assert fused.record["curve"]["loss"][0] == pytest.approx(stock.record["curve"]["loss"][0], rel=1e-5)


def test_a_stopped_run_ends_as_an_unbroken_one_and_another_seed_does_not(tones, tmp_path):
    whole = train(tones, tmp_path / "whole")
    with pytest.raises(Stopped):
        train(tones, tmp_path / "broken", checkpoint_seconds=0, progress=stop_after(2))
    with pytest.raises(InputError, match="has not finished"):
        dcasefast.load_model(tmp_path / "broken")
    with pytest.raises(InputError, match="steps 4, not 5"):
        train(tones, tmp_path / "broken", steps=5)
    reported = []
    resumed = train(tones, tmp_path / "broken", progress=lambda *report: reported.append(report[:2]))
    assert [done for stage, done in reported if stage == "Training"] == [2, 3, 4]
    torch.testing.assert_close(weights(resumed.run), weights(whole.run), rtol=0, atol=0)
    assert all(resumed.record[key] == whole.record[key] for key in ("curve", "validations"))
    assert train(tones, tmp_path / "other", seed=1).record["curve"] != whole.record["curve"]


def test_a_resumed_run_keeps_its_choice_of_convolutions(tones, tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_choice, "_choices", {"a shape": kernel_choice.CUDNN})
    for _ in ("first start", "resumed"):
        with pytest.raises(Stopped):
            train(tones, tmp_path, checkpoint_seconds=0, progress=stop_after(1))
        assert kernel_choice.choices() == {"a shape": kernel_choice.CUDNN}
        kernel_choice.restore({})


def test_a_killed_command_resumes_exactly(tones, tmp_path):
    flags = ["--labels", tones[1], "--out", tmp_path / "killed", "--valid-fold", 3, "--steps", 12]
    command = [sys.executable, "-m", "dcasefast", "train", tones[0], *flags, *QUICK_FLAGS]
    with subprocess.Popen([*map(str, command), "--checkpoint-seconds", "0"]) as process:
        while not (tmp_path / "killed" / "checkpoint.safetensors").exists() and process.poll() is None:
            time.sleep(0.01)
        time.sleep(0.05)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    resumed, whole = (train(tones, tmp_path / name, steps=12) for name in ("killed", "whole"))
    torch.testing.assert_close(weights(resumed.run), weights(whole.run), rtol=0, atol=0)
    assert {path.name for path in resumed.run.iterdir()} == {path.name for path in whole.run.iterdir()}


def test_a_finished_run_is_returned_and_never_replaced(tmp_path):
    tones = write_tones(tmp_path)
    first = train(tones, tmp_path / "run", steps=1)
    assert train(tones, tmp_path / "run", steps=1, progress=stop_after(0)) == first
    with pytest.raises(InputError, match="seed 0, not 1"):
        train(tones, tmp_path / "run", steps=1, seed=1)
    with pytest.raises(InputError, match="other audio, labels or validation fold"):
        train(tones, tmp_path / "run", steps=1, valid_fold=2)
    soundfile.write(tones[0] / "01.wav", tone("high", 0.5), RATE)
    with pytest.raises(InputError, match="other audio"):
        train(tones, tmp_path / "run", steps=1)
    with pytest.raises(InputError, match="holds other files"):
        train(tones, tmp_path, steps=1)


def test_a_run_that_failed_on_a_clip_starts_once_the_sheet_is_put_right(tmp_path):
    audio, sheet = write_tones(tmp_path)
    (audio / "17.wav").write_text("not audio")
    with pytest.raises(InputError, match=r"17\.wav"):
        train((audio, sheet), tmp_path / "run")
    sheet.write_text("".join(sheet.read_text().splitlines(keepends=True)[:-1]))
    result = train((audio, sheet), tmp_path / "run", steps=1, valid_fold=None, deterministic=True)
    assert result.metrics == {} and result.record["data"]["training"]["clips"] == 17
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_resumed_run_extracts_nothing_twice_and_deletes_only_its_own_features(tones, tmp_path):
    with pytest.raises(Stopped):
        train(tones, tmp_path, checkpoint_seconds=0, progress=stop_after(1))
    shards = sorted(tmp_path.rglob("*.f32"))
    with pytest.raises(Stopped):
        train(tones, tmp_path, progress=stop_after(1))
    assert shards and sorted(tmp_path.rglob("*.f32")) == shards
    train(tones, tmp_path, features=tmp_path / "features")
    assert len(FeatureStore(tmp_path / "features")) == 18 and not any(path.exists() for path in shards)


def test_a_run_without_a_checkpoint_takes_another_front_end(tones, tmp_path):
    with pytest.raises(Stopped):
        train(tones, tmp_path, progress=stop_after(0))
    train(tones, tmp_path, steps=1, front_end=dataclasses.replace(QUICK["front_end"], fmin=70))
    assert dcasefast.load_model(tmp_path).front_end.fmin == 70


@pytest.mark.parametrize(("fold", "clips"), [("val", [2, 1]), ("test", [3, 1]), (None, [3, 0])])
def test_a_test_split_is_never_trained_on(tones, tmp_path, fold, clips):
    (tmp_path / "split.csv").write_text("file,label,split\n00,a,train\n01,b,train\n02,a,val\n03,b,Test")
    result = train((tones[0], tmp_path / "split.csv"), tmp_path / "run", steps=1, valid_fold=fold)
    assert [part["clips"] for part in result.record["data"].values()] == clips


def test_times_in_milliseconds_are_refused(tones, tmp_path):
    (tmp_path / "events.csv").write_text("file,start,end,label\n00,0,120,a\n01,50,200,b")
    with pytest.raises(InputError, match=r"events\.csv: an event starts at 50 s in '01\.wav', which lasts"):
        train((tones[0], tmp_path / "events.csv"), tmp_path / "run", valid_fold=None)


def test_a_damaged_checkpoint_and_a_second_process_are_refused(tones, tmp_path):
    with pytest.raises(Stopped):
        train(tones, tmp_path, checkpoint_seconds=0, progress=stop_after(1))
    folder = TrainingFolder(tmp_path)
    with folder.claim(folder.read_record()), pytest.raises(InputError, match="another process"):
        train(tones, tmp_path)
    folder.checkpoint.write_bytes(folder.checkpoint.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"checkpoint\.safetensors is damaged.*delete it"):
        train(tones, tmp_path)


def test_a_loss_that_is_not_finite_ends_the_run(tones, tmp_path):
    with pytest.raises(InputError, match="lower learning_rate"):
        train(tones, tmp_path, steps=30, learning_rate=10, weight_decay=100, valid_fold=None)
    assert not (tmp_path / "run.json").exists()


@pytest.mark.gpu(mock=False)
@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
def test_a_gpu_run_learns_and_resumes_exactly(tones, tmp_path, precision):
    settings = {"device": "cuda", "steps": 50, "precision": precision, "deterministic": True}
    whole = train(tones, tmp_path / "whole", **settings)
    assert whole.metrics == {"accuracy": 1}
    with pytest.raises(Stopped):
        train(tones, tmp_path / "broken", checkpoint_seconds=0, progress=stop_after(20), **settings)
    resumed = train(tones, tmp_path / "broken", **settings)
    torch.testing.assert_close(weights(resumed.run), weights(whole.run), rtol=0, atol=0)
    on_gpu, on_cpu = (dcasefast.load_model(whole, device=name).predict(tones[0]) for name in ("cuda", "cpu"))
    np.testing.assert_allclose(on_gpu.scores, on_cpu.scores, atol=1e-3)
