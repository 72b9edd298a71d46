"""With no settings, a model covers the audio's band and ignores plain noise. What cannot work is refused."""

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

import dcasefast
from dcasefast import InputError, InputWarning, Recipe
from dcasefast.data.audio.band import band_settings
from dcasefast.data.clips import ClipTable, Events
from dcasefast.data.labels import read_labels
from dcasefast.data.store import FeatureStore
from dcasefast.features import front_end_from
from dcasefast.inference.streaming.scoring import score_features
from dcasefast.metrics.events import DetectionScores
from dcasefast.training import memory, validation
from dcasefast.training.data import TrainingData
from dcasefast.training.plan import make_plan
from tests.support.loudness import FRONT_END, loudness_run, write_calls
from tests.support.plans import frame_targets, run_and_step
from tests.support.tones import QUICK, write_tones


def plan_for_rates(folder, rates, features=None, **settings):
    """The plan for a class at each rate."""
    for index, rate in enumerate(rates):
        soundfile.write(folder / f"{index}.wav", np.zeros(100), rate)
    names, count = [f"{index}.wav" for index in range(len(rates))], len(rates)
    table = ClipTable(names, names, np.eye(count, dtype="f"), np.ones(count, bool))
    return make_plan(Recipe(**settings), TrainingData.of(folder, table, table.select([])), features=features)


@pytest.mark.parametrize(
    ("rates", "settings", "expected"),
    [
        ((44100, 48000), {}, (32000, 1024, 500, 14000)),
        ((16000, 44100), {}, (32000, 1024, 500, 14000)),
        ((8000, 8000), {}, (8000, 256, 125, 4000)),
        ((16000, 8000), {}, (16000, 512, 250, 8000)),
        ((256000, 48000), {}, (256000, 2048, 1000, 128000)),
        ((256000, 256000), {"fmax": 100000, "hop_length": 256}, (256000, 2048, 256, 100000)),
        ((384000, 384000), {"sample_rate": 192000}, (192000, 2048, 500, 96000)),
        ((256000, 256000), {"sample_rate": 32000}, (32000, 1024, 500, 14000)),
        ((8000, 8000), {"n_mels": 256}, (8000, 512, 125, 4000)),
        ((8000, 8000), {"hop_length": 320}, (32000, 1024, 320, 14000)),
        ((8000, 8000), {"fmax": 10000}, (32000, 1024, 500, 10000)),
        ((8000, 8000), {"adaptive": False}, (32000, 1024, 500, 14000)),
    ],
)
def test_the_front_end_follows_the_audio_unless_it_is_set(rates, settings, expected, tmp_path):
    found = plan_for_rates(tmp_path, rates, model="cnn9-avg", **settings).front_end
    assert (found.sample_rate, found.n_fft, found.hop_length, found.highest_frequency) == expected


@given(st.integers(100, 1000000))
def test_every_rate_has_a_front_end_up_to_its_nyquist_frequency(rate):
    front_end = front_end_from(**band_settings(rate, {}))
    assert front_end.highest_frequency == (rate / 2 if rate > 50000 else min(rate / 2, 14000))
    assert front_end.fmin == pytest.approx(min(50, rate / 160))


def test_a_named_store_or_preset_chooses_the_front_end(tmp_path):
    with pytest.warns(InputWarning, match="audio is at 256000 Hz, but the chosen front end ends at 14000"):
        plan_for_rates(tmp_path, (256000, 256000), preset="panns")
    plan_for_rates(tmp_path, (8000, 8000))
    dcasefast.extract(tmp_path, tmp_path / "store")
    assert plan_for_rates(tmp_path, (8000, 8000), tmp_path / "store").front_end == front_end_from()
    assert plan_for_rates(tmp_path, (256000, 256000), tmp_path / "store").front_end.fmax == 128000


@pytest.mark.parametrize(
    ("name", "objective", "target"),
    [("_background_noise_", "class", [1, 0, 0]), ("high", "class", [1 / 3] * 3), ("high", "tag", [0, 0, 0])],
)
def test_classifiers_and_taggers_learn_that_noise_is_none_of_their_sounds(name, objective, target, tmp_path):
    audio, sheet = write_tones(tmp_path)
    sheet.write_text(sheet.read_text().replace("high", name))
    table = read_labels(sheet, audio)
    recipe = Recipe(
        front_end=QUICK["front_end"], objective=objective, batch_size=400, crop_seconds=0.25, mixup=0
    )
    plan = make_plan(recipe, TrainingData.of(audio, table, table.select([])))
    dcasefast.extract(audio, tmp_path / "store", plan.front_end)
    batches = []
    for share in (0, plan.noise_share):
        own = recipe.replace(noise_share=share, background_class=plan.background_class)
        _, step = run_and_step(own, table, FeatureStore(tmp_path / "store"))
        step._batches.prepare(0)
        batches.append(step._batches.make())
    is_noise = (batches[0].inputs != batches[1].inputs).flatten(1).any(1)
    assert 10 <= is_noise.sum() <= 30
    assert torch.equal(batches[1].clip_targets[is_noise].unique(dim=0), torch.tensor([target]).float())


def test_overflowing_statistics_end_the_training_and_leave_no_run(tmp_path, monkeypatch):
    def spoil(stage, done, total, figures):
        if stage == "Training" and done == 1:
            next(layer for layer in models[0].modules() if hasattr(layer, "running_var")).running_var[0] = (
                np.inf
            )

    def remember(*arguments, **options):
        models.append(dcasefast.create_model(*arguments, **options))
        return models[0]

    models = []
    monkeypatch.setattr("dcasefast.training.setup.create_model", remember)
    with pytest.raises(InputError, match=r"training diverged by step 2.*running_var.*lower learning_rate"):
        dcasefast.train(*write_tones(tmp_path), tmp_path / "run", **QUICK, steps=2, progress=spoil)
    assert not (tmp_path / "run/run.json").exists()


def test_a_step_that_cannot_fit_in_memory_is_refused_before_it_is_tried(tmp_path):
    settings = QUICK | {"batch_size": 60000, "crop_seconds": 3000}
    with pytest.raises(InputError, match=r"60000 examples of .* needs about \d+ GB.*lower batch_size"):
        dcasefast.train(*write_tones(tmp_path), tmp_path / "run", **settings)


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/", "memory.max"),
        ("0::/slurm/job_7/step_0", "slurm/job_7/memory.max"),
        ("4:memory:/slurm/job_7", "memory/slurm/job_7/memory.limit_in_bytes"),
        ("4:memory:/docker/1f", "memory/memory.limit_in_bytes"),
    ],
)
def test_the_memory_limit_of_a_container_or_a_batch_job_counts(line, file, tmp_path, monkeypatch):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("12345\n")
    (tmp_path / "own").write_text(f"5:cpu,cpuacct:/other\n{line}\n")
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory.memory_limit() == 12345


def test_validation_counts_frames_as_whole_arrays_do(tmp_path, monkeypatch):
    rng, run = np.random.default_rng(0), loudness_run()
    clips, onsets, labels = rng.integers(2, size=40), rng.uniform(0, 9, 40), rng.integers(2, size=40)
    for clip, seconds in enumerate((10.03, 9.5)):
        calls = [(onset + 0.1, onset + 0.4, "low") for onset in onsets[clips == clip]]
        write_calls(tmp_path / f"{clip}.wav", seconds, calls)
    dcasefast.extract(tmp_path, tmp_path / "store", FRONT_END)
    store, names = FeatureStore(tmp_path / "store"), ["0.wav", "1.wav"]
    targets = np.ones((2, len(run.classes)), "f")
    table = ClipTable(
        names, run.classes, targets, np.ones(2, bool), Events(clips, onsets, onsets + 0.6, labels)
    )

    true = frame_targets(table, store.lengths(names), FRONT_END.frame_rate) > 0
    detected = np.concatenate(
        [
            one.steps.take(np.arange(length) // run.model.frames_per_step, 0, mode="clip") >= 0.5
            for one, length in zip(
                score_features(run, [store[name] for name in names]), store.lengths(names), strict=True
            )
        ]
    )
    expected = DetectionScores((true & detected).sum(0), true.sum(0), detected.sum(0)).macro_f1
    monkeypatch.setattr(validation, "_CELLS_AT_ONCE", 100)
    assert 0 < expected == validation.validate(run, table, store, "fp32")["frame_f1"]
