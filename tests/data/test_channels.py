"""Channels that cancel in the mono mix are refused, and every command can read one channel instead."""

import numpy as np
import pytest
import soundfile

import dcasefast
from dcasefast import InputError, load_audio
from dcasefast.compat import librosa
from dcasefast.data.store import FeatureStore
from tests.support.command_line import run_command
from tests.support.tiny_runs import save_random_run

RATE = 32000


def hiss(seconds, level=0.003, seed=0):
    return np.random.default_rng(seed).normal(0, level, round(seconds * RATE))


def call(seconds, start=0.0, stop=np.inf, phase=0.0):
    time = np.arange(round(seconds * RATE)) / RATE
    return 0.3 * np.sin(2 * np.pi * 2000 * time + phase) * (start <= time) * (time < stop)


def save(path, *channels, level=0.003, subtype="PCM_16"):
    """Each channel gets a hiss of its own."""
    noisy = [one + hiss(len(one) / RATE, level, seed) for seed, one in enumerate(channels)]
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, np.stack(noisy, 1), RATE, subtype)
    return path


def rumble(seed):
    return np.cumsum(hiss(3, 0.001, seed))


CANCELLING = {
    "throughout": lambda: ([call(1), -call(1)], 0.003),
    "exactly": lambda: ([call(1), -call(1)], 0),
    "at unequal gain": lambda: ([call(1), -0.6 * call(1)], 0.003),
    "briefly": lambda: ([call(30, 17, 17.1), -call(30, 17, 17.1)], 0.02),
    "faintly": lambda: ([call(5, 2, 2.5) / 5, -call(5, 2, 2.5) / 5], 0.02),
    "over an offset": lambda: ([0.4 + call(1), 0.4 - call(1)], 0.003),
    "beside a click": lambda: ([call(9) + 2 * call(9, 1, 1.05), 2 * call(9, 1, 1.05) - call(9)], 0.003),
    "in a short clip": lambda: ([call(0.02), -call(0.02)], 0.003),
    "in four channels": lambda: ([call(1), call(1), -call(1), -call(1)], 0.003),
}
SURVIVING = {
    "in phase": lambda: ([call(1), call(1)], 0.003),
    "a quarter turn apart": lambda: ([call(1), call(1, phase=np.pi / 2)], 0.003),
    "on one side": lambda: ([call(1), np.zeros(RATE)], 0),
    "unrelated": lambda: ([np.zeros(9 * RATE)] * 8, 0.1),
    "spaced microphones": lambda: ([hiss(2, 0.1, 9), np.roll(hiss(2, 0.1, 9), 20)], 0.003),
    "wind": lambda: ([rumble(5), rumble(6)], 0.003),
    "silence": lambda: ([np.zeros(RATE)] * 2, 0),
}


@pytest.mark.parametrize("subtype", ["PCM_16", "FLOAT"])
@pytest.mark.parametrize("kind", CANCELLING)
def test_channels_that_cancel_are_refused(tmp_path, kind, subtype):
    channels, level = CANCELLING[kind]()
    path = save(tmp_path / "a.wav", *channels, level=level, subtype=subtype)
    with pytest.raises(InputError, match=r"a\.wav: .* opposite phase .* channel=0"):
        load_audio(path, RATE)
    stored = soundfile.read(path, dtype="float32")[0]
    np.testing.assert_array_equal(load_audio(path, RATE, channel=1), stored[:, 1])
    np.testing.assert_array_equal(load_audio(path, RATE, mono=False), stored.T)
    np.testing.assert_allclose(librosa.load(path, sr=None)[0], stored.mean(1), atol=1e-7)


@pytest.mark.parametrize("kind", SURVIVING)
def test_other_channels_are_averaged(tmp_path, kind):
    channels, level = SURVIVING[kind]()
    path = save(tmp_path / "a.wav", *channels, level=level)
    np.testing.assert_allclose(load_audio(path, RATE), soundfile.read(path)[0].mean(1), atol=1e-7)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"channel": 2}, "a.wav: has 2 channels, counted from 0, so channel=2 names none"),
        ({"channel": -1}, "counted from 0, got -1"),
        ({"channel": "left"}, "counted from 0, got 'left'"),
        ({"channel": 0, "mono": False}, "all channels are needed"),
    ],
)
def test_a_channel_that_is_not_there_is_refused(tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        load_audio(save(tmp_path / "a.wav", call(0.1), call(0.1)), RATE, **options)


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Miswired recordings, and their channel 1 alone."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mono").mkdir()
    for index in range(4):
        wave = call(1, 0.1 * index, 0.6)
        stereo = soundfile.read(save(tmp_path / "stereo" / f"{index}.wav", wave, -0.8 * wave))[0]
        soundfile.write(f"mono/{index}.wav", stereo[:, 1], RATE)
    (tmp_path / "labels.csv").write_text("filename,label\n0.wav,a\n1.wav,b\n2.wav,a\n3.wav,c\n")
    (tmp_path / "nothing.txt").write_text("other.wav\n")
    save_random_run(tmp_path / "run")
    return tmp_path


def test_extract_stores_the_channel(folders):
    assert len(dcasefast.extract("stereo", "mixed").failed) == 4
    assert run_command("extract", "stereo", "--out", "picked", "--channel", 1) == 0
    dcasefast.extract("mono", "alone")
    np.testing.assert_array_equal(FeatureStore("picked")["2.wav"], FeatureStore("alone")["2.wav"])
    for channel in (0, None):
        with pytest.raises(InputError, match=f"channel 1, not {channel}"):
            dcasefast.extract("stereo", "picked", channel=channel)


def test_a_long_recording_has_its_own_channels_floor(tmp_path):
    path = save(tmp_path / "a.wav", call(40), call(40) / 100)
    dcasefast.extract(path, tmp_path / "features", channel=1, top_db=30)
    store = FeatureStore(tmp_path / "features")
    expected = dcasefast.logmel(load_audio(path, RATE, channel=1), **store.settings.to_dict())
    np.testing.assert_allclose(store["a.wav"][:, 0], expected, atol=0.05)


def test_predict_and_embed_read_the_channel(folders):
    model = dcasefast.load_model("run")
    np.testing.assert_array_equal(model.predict("stereo", channel=1).scores, model.predict("mono").scores)
    np.testing.assert_array_equal(model.embed("stereo", channel=1).vectors, model.embed("mono").vectors)
    assert "--channel 0" in run_command("predict", "run", "stereo", "--out", "mixed")
    assert run_command("predict", "run", "stereo", "--out", "picked", "--channel", 1) == 0
    model.predict_to("mono", "alone")
    assert (folders / "picked/scores.csv").read_text() == (folders / "alone/scores.csv").read_text()
    assert model.predict_to("stereo", "picked", channel=1).reused == 4
    with pytest.raises(InputError, match="another channel"):
        model.predict_to("stereo", "picked", channel=0)
    with pytest.raises(InputError, match="channel is for files"):
        model.predict(call(1), sample_rate=RATE, channel=0)


def test_training_on_a_channel_is_training_on_its_samples(folders):
    quick = [
        "--labels",
        "labels.csv",
        "--model",
        "crnn-small",
        "--steps",
        2,
        "--batch-size",
        2,
        "--no-report",
    ]
    assert "--channel 0" in run_command("train", "stereo", "--out", "mixed", *quick)
    assert run_command("train", "stereo", "--out", "picked", "--channel", 1, *quick) == 0
    assert run_command("train", "mono", "--out", "alone", *quick) == 0
    picked, alone = map(dcasefast.load_model, ("picked", "alone"))
    np.testing.assert_array_equal(picked.predict("stereo").scores, alone.predict("mono").scores)
    assert "channel 1, not 0" in run_command("train", "stereo", "--out", "picked", "--channel", 0, *quick)
    assert run_command("train", "stereo", "--out", "further", "--init", "picked", *quick) == 0


def test_a_run_keeps_the_channel_that_it_was_trained_on(folders):
    save_random_run(folders / "right", channel=1)
    model = dcasefast.load_model("right")
    np.testing.assert_array_equal(model.predict("stereo").scores, model.predict("mono", channel=0).scores)
    with pytest.raises(InputError, match="their channel"):
        dcasefast.load_model("run", "right")


def test_a_tuned_folder_keeps_the_channel_that_it_was_tuned_on(folders):
    tuned = dcasefast.tune("run", "stereo", "labels.csv", "tuned", channel=1)
    expected = dcasefast.load_model("run").predict("mono").scores
    np.testing.assert_array_equal(dcasefast.load_model(tuned).predict("stereo").scores, expected)
    assert dcasefast.load_model(tuned, channel=0).channel == 0


@pytest.mark.parametrize(
    "command",
    [
        "check stereo",
        "embed run stereo --out vectors.npz",
        "pseudo-label run stereo --out pseudo.tsv --exclude nothing.txt",
        "tune run stereo --labels labels.csv --out tuned",
        "report run stereo --labels labels.csv --errors 1",
    ],
)
def test_other_commands_need_the_channel_too(folders, command):
    assert run_command(*command.split()) != 0
    assert run_command(*command.split(), "--channel", 1) == 0
