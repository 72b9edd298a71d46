import dataclasses
import itertools
import json
import math
import pickle
import shutil

import numpy as np
import pytest
import soundfile
import torch

import dcasefast
from dcasefast import InputError, Recipe
from dcasefast.cli import main
from dcasefast.data.clips import ClipTable, Events
from dcasefast.data.labels import read_labels
from dcasefast.data.store import FeatureStore
from dcasefast.decoding.settings import Decoding
from dcasefast.inference.decoding import decode_events
from dcasefast.inference.scores import RecordingScores
from dcasefast.inference.streaming import scoring
from dcasefast.models import builtin
from dcasefast.models.run import load_run
from dcasefast.ops.mixup_batch import Bank
from dcasefast.training import threshold_search as tuning
from dcasefast.training.batches.event_sampling import EventSampler, with_gaps
from dcasefast.training.event_defaults import event_defaults
from dcasefast.training.plan import make_plan
from dcasefast.training.settings import BatchSettings
from tests.support.decoded import decoded_rows
from tests.support.default_recipe import clips_of
from tests.support.pips import pips, write_pips
from tests.support.plans import data_of, frame_targets, run_and_step, untrained_run
from tests.support.tones import FRONT_END, RATE, tone

SMALL = Recipe(sample_rate=RATE, n_mels=8, batch_size=8, mel_mask=0)


@pytest.fixture(scope="module", autouse=True)
def thin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(builtin._CNNS, "cnn9-avg", builtin._CNNS["cnn9-avg"] | {"widths": (16, 16, 32, 32)})
        yield


def table_of(rows, clips=1, classes=2):
    """From (clip, onset, offset, label) rows."""
    events, targets = Events(*map(np.array, zip(*rows, strict=True))), np.zeros((clips, classes), "f")
    targets[events.clip, events.label] = 1
    names = [f"{index}.wav" for index in range(clips)]
    return ClipTable(names, list("abcd"[:classes]), targets, np.ones(clips, bool), events)


def followed(length, tmp_path, recipe=None, clips=1, features=None):
    table = table_of([(at % clips, 20.0 * at, 20.0 * at + length, 0) for at in range(10 * clips)], clips)
    return make_plan(recipe or Recipe(), data_of(table), features=features)


@pytest.mark.parametrize(
    ("length", "collar", "hop", "frames_per_step", "crop"),
    [(0.002, 0.005, 31, 1, 0.124), (0.05, 0.02, 125, 1, 0.5), (0.3, 0.1, 500, 2, 2), (8, 0.2, 500, 4, 10)],
)
def test_the_settings_follow_the_events_length(tmp_path, length, collar, hop, frames_per_step, crop):
    recipe = followed(length, tmp_path)
    assert (recipe.collar, recipe.front_end.hop_length) == (collar, hop)
    assert (recipe.frames_per_step, recipe.crop_seconds) == (frames_per_step, crop)
    assert 0 < recipe.median_seconds < recipe.target_gap_seconds < collar and recipe.tune_on == "training"


def test_points_get_a_frame_each_and_a_sheet_without_events_decides_nothing(tmp_path):
    recipe = followed(0, tmp_path)
    assert (recipe.collar, recipe.frames_per_step, recipe.median_seconds) == (0.2, 1, 0)
    background = table_of([(0, 0.0, 1.0, 0)], 2).select([1])
    assert event_defaults(Recipe(), data_of(background), FRONT_END, True) == {}


def test_a_given_setting_stays_even_if_it_equals_the_default(tmp_path):
    usual = Recipe().front_end
    for recipe in (Recipe(front_end=usual), Recipe(hop_length=500), Recipe(collar=0.2)):
        assert followed(0.05, tmp_path, pickle.loads(pickle.dumps(recipe))).front_end == usual
    recipe = followed(0.05, tmp_path, Recipe(n_mels=32).replace(threshold=0.5, time_mask=0.15))
    assert (recipe.front_end.hop_length, recipe.front_end.n_mels) == (125, 32)
    assert (recipe.tune_on, recipe.time_mask) == ("nothing", 0.15)
    soundfile.write(tmp_path / "a.wav", tone("low", 0.1), RATE)
    dcasefast.extract(tmp_path, tmp_path / "store")
    assert followed(0.05, tmp_path, features=tmp_path / "store").front_end == usual
    assert followed(1, tmp_path, Recipe(objective="tag")).event_share == 0


@pytest.mark.parametrize(("model", "onsets"), [("compact", [0.1, 0.45]), ("cnn9-avg", [0.1, 0.3, 0.45])])
def test_a_compact_detector_keeps_a_wavering_sound_whole_and_two_sounds_apart(tmp_path, model, onsets):
    plan = make_plan(Recipe(model=model), clips_of(tmp_path, 1, RATE, "{name},0.1,0.6"))
    recipe = Recipe(decoding=plan.decoding, merge_ratio=plan.merge_ratio, n_mels=16, collar=0.02)
    run = untrained_run(recipe, "event", "a", 32, np.ones((2, 1, 16), "f4"))
    steps = np.repeat(np.float32([0, 0.9, 0.1, 0.9, 0.005, 0.9, 0]), [10, 15, 5, 10, 5, 10, 10])[:, None]
    found = decode_events(RecordingScores(steps.max(0), steps, 0.01, 0.65), run.decoding)
    np.testing.assert_allclose(found.onset, onsets)


def test_change_points_decode_events_unless_a_setting_of_the_filters_is_given(tmp_path):
    assert followed(1, tmp_path).decoding == followed(0.05, tmp_path).decoding == "change-points"
    for length, recipe in ((1, Recipe(threshold=0.3)), (1, Recipe(objective="tag"))):
        assert followed(length, tmp_path, recipe).decoding == "median"


def test_many_events_get_more_steps_and_clips_held_out_for_the_search(tmp_path):
    assert followed(1, tmp_path, clips=200).steps == math.ceil(1200 * math.sqrt(2000) / 32)
    recipe = followed(1, tmp_path, Recipe(model="cnn9-avg"), clips=200)
    assert (recipe.steps, recipe.tune_on) == (1250, "held-out")
    table = table_of([(at, 0.0, 1.0, (at < 5) * (1 + at % 3)) for at in range(30)], 30, 4)
    data = tuning.with_searched_clips(data_of(table), recipe.tune_on)
    training, searched = data.training, data.searched
    assert sorted(training.filenames + searched.filenames) == sorted(table.filenames)
    assert 2 <= len(searched) <= 4 and training.targets.any(0).all()


@pytest.mark.parametrize("frames_per_step", [1, 2, 8])
def test_targets_outputs_and_times_share_one_grid(frames_per_step):
    rng, rate = np.random.default_rng(0), 100
    onsets = np.arange(2000) + rng.uniform(0.1, 0.3, 2000)
    true = np.stack([onsets, onsets + rng.uniform(0.2, 0.5, 2000)], 1)
    targets = frame_targets(table_of([(0, *span, 0) for span in true]), np.array([200001]), rate)
    best = targets[:-1].reshape(-1, frames_per_step, 2).mean(1)  # what the loss asks of each step
    best += rng.uniform(-1e-3, 1e-3, best.shape)
    errors = np.array(decoded_rows(best, frames_per_step / rate, 2000, Decoding.uniform(2)))[:, :2] - true
    assert np.abs(errors.mean(0)).max() < 0.03 * frames_per_step / rate
    assert np.abs(errors).max() <= (frames_per_step + 1) / 2 / rate

    model = dcasefast.create_model("cnn9-avg", 2, head="frame", frames_per_step=frames_per_step)
    for frames in (1001, 9):
        outputs = model(torch.zeros(2, 1, frames, 8))
        assert outputs.frame_logits.shape[1] == frames // frames_per_step * frames_per_step


def test_a_recording_that_ends_within_a_pooled_step_has_no_false_edge():
    model = dcasefast.create_model("cnn9-avg", 2, head="frame", frames_per_step=1).eval()
    ragged, whole = (model(torch.full((1, 1, frames, 8), 3.0)).frame_logits for frames in (65, 72))
    torch.testing.assert_close(ragged, whole[:, :65])


def test_a_crop_finds_the_rare_event_the_rare_other_sound_and_the_background():
    rate, frames = FRONT_END.frame_rate, 128
    lengths = torch.tensor([round(3600 * rate), 50, round(600 * rate)])
    features = torch.randn(int(lengths.sum()), 1, 8, generator=torch.Generator().manual_seed(0))
    features[100_000:100_020, 0, 3] += 8
    spans = torch.stack([lengths.cumsum(0) - lengths, lengths], 1)
    bank = Bank(features, spans, torch.ones(2, 1, 8), torch.ones(3, 2))
    table = table_of([(0, 3599.8, 3600.2, 0), *((2, 30.0 * at, 30.0 * at + 0.3, 1) for at in range(20))], 3)
    sampler = EventSampler(bank, BatchSettings(front_end=FRONT_END, event_share=0.5), frames, table)
    examples = sampler.block(0)
    clips, begins = examples["clips"][:, 0], examples["offsets"][:, 0]
    assert (begins <= np.maximum(lengths.numpy()[clips] - frames, 49)).all() and (begins >= 0).all()

    def holds(clip, frame):
        return (clips == clip) & (begins <= frame) & (frame < begins + frames)

    assert 0.24 < holds(0, 3599.9 * rate).mean() < 0.26
    assert 0.25 < np.mean(clips == 2) < 0.33
    assert holds(0, 100_010).sum() > 4  # of 4096, where chance would give 1
    assert len(np.unique(begins[clips == 0] // round(60 * rate))) == 60
    assert np.array_equal(sampler.block(0, np.array([1, 5])), examples.reshape(-1, 16)[:, [1, 5]].ravel())


def test_close_events_of_one_class_get_a_gap_and_no_others_change():
    rows = [
        (0, 1.0, 2.0, 0),
        (0, 3.0, 3.08, 0),
        (0, 2.02, 3.0, 0),
        (0, 2.0, 3.0, 1),
        (0, 2.5, 4.0, 1),
        (1, 3.1, 4.0, 0),
    ]
    parted = with_gaps(table_of(rows, 2), 0.1).events
    np.testing.assert_allclose(parted.onset, [1, 3.02, 2.06, 2, 2.5, 3.1])
    np.testing.assert_allclose(parted.offset, [1.96, 3.08, 2.95, 3, 4, 4])


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    audio, sheet = write_pips(tmp_path_factory.mktemp("pips"), 12)
    settings = {"recipe": SMALL, "steps": 200, "learning_rate": 0.01, "valid_fold": 3, "device": "cpu"}
    return audio, sheet, dcasefast.train(audio, sheet, audio.parent / "run", report=False, **settings)


def test_short_events_are_learnt_and_validation_says_what_evaluate_does(detector, tmp_path):
    audio, sheet, result = detector
    table = read_labels(sheet, audio)
    held_out = [audio / name for name in table.select(table.fold_mask(3)).filenames]
    dcasefast.load_model(result).predict(held_out, tmp_path)
    report = dcasefast.metrics.evaluate(result.run / "validation.tsv", tmp_path)
    assert result.metrics["event_f1"] == pytest.approx(report.metrics["event_f1_macro"])
    assert result.metrics["event_f1"] > 0.9


@pytest.mark.parametrize("version", [2, 3])
def test_a_runs_collar_follows_it_through_tune_predict_and_evaluate(version, detector, tmp_path):
    audio, sheet, result = detector
    run = shutil.copytree(result.run, tmp_path / "run")
    if version == 2:
        settings = json.loads((run / "run.json").read_text())
        del settings["collar"]
        (run / "run.json").write_text(json.dumps(settings | {"version": 2}))
    shorter = tmp_path / "shorter.csv"  # by themselves, these events would get 5 ms
    shorter.write_text("filename,onset,offset,label\n0.wav,0.1,0.11,low\n")
    assert dcasefast.tune(run, audio, shorter, tmp_path / "tuned").collar == 0.02
    dcasefast.tune(run, audio, sheet, tmp_path / "loose", collar=0.05)
    for model, collar in ((run, 0.02), (tmp_path / "tuned", 0.02), (tmp_path / "loose", 0.05)):
        predictor, out = dcasefast.load_model(model), tmp_path / f"by-{model.name}"
        predictor.predict_to(audio, out / "command")
        predictor.predict(audio).save(out / "saved")
        for found in (out / "command", out / "command/events.tsv", out / "saved"):
            assert dcasefast.metrics.evaluate(sheet, found).settings["collar"] == collar


def test_a_moved_run_times_events_across_pieces(detector, tmp_path, monkeypatch):
    shutil.copytree(
        detector[2], tmp_path / "run", ignore=lambda _, names: set(names) - {"run.json", "model.safetensors"}
    )
    predictor = dcasefast.load_model(tmp_path / "run", device="cpu")
    true = [(0.2 + 0.2371 * at, 0.26 + 0.2371 * at, ("high", "low")[at % 2]) for at in range(80)]
    whole = predictor.predict(pips(20, true, 99), sample_rate=RATE).events
    monkeypatch.setitem(scoring._BATCH_FRAMES, "cpu", 256)
    assert predictor.predict(pips(20, true, 99), sample_rate=RATE).events == whole
    close = [
        (event.onset - onset, event.offset - offset)
        for event, (onset, offset, name) in itertools.product(whole, true)
        if event.label == name and max(abs(event.onset - onset), abs(event.offset - offset)) < 0.02
    ]
    assert len(close) > 0.9 * max(len(whole), len(true)) and abs(np.mean(close)) < predictor.step_seconds
    short = predictor.predict(pips(0.2, [(0.07, 0.13, "low")]), sample_rate=RATE).events
    assert [event[1:] for event in short] == [
        (pytest.approx(0.07, abs=0.02), pytest.approx(0.13, abs=0.02), "low")
    ]


def test_plain_noise_and_silence_score_low(detector):
    noise = np.random.default_rng(0).standard_normal(RATE) * np.array([[0], [0.001], [0.01], [0.2]])
    found = dcasefast.load_model(detector[2]).predict(noise, sample_rate=RATE)
    assert found.scores.max() < 0.5 and not found.events


def test_masks_are_drawn_for_each_example_and_noise_has_no_class(detector, tmp_path):
    audio, sheet, result = detector
    recipe = SMALL.replace(front_end=load_run(result).front_end, crop_seconds=0.5, batch_size=256, mixup=0)
    dcasefast.extract(audio, tmp_path, recipe.front_end)
    table, batches = read_labels(sheet, audio), []
    for own in (recipe, recipe.replace(noise_share=0.25)):
        _, step = run_and_step(own, table, FeatureStore(tmp_path))
        step._batches.prepare(0)
        batches.append(step._batches.make())
    plain, noisy = batches
    assert len((plain.inputs == 0).all(3).unique(dim=0)) > 250
    is_noise = (plain.inputs != noisy.inputs).flatten(1).any(1)
    assert 48 <= is_noise.sum() <= 80 and not noisy.frame_targets[is_noise].any()
    assert torch.equal(plain.frame_targets[~is_noise], noisy.frame_targets[~is_noise])


def test_the_validation_clips_decide_nothing_and_a_stopped_run_ends_the_same(detector, tmp_path):
    audio, sheet, _ = detector
    rows = sheet.read_text().splitlines()
    swapped = [row.replace("high,3", "x").replace("low,3", "high,3").replace("x", "low,3") for row in rows]
    (tmp_path / "swapped.csv").write_text("\n".join(swapped))
    settings = {"recipe": SMALL, "steps": 12, "learning_rate": 0.01, "valid_fold": 3, "device": "cpu"}

    def stop(stage, done, total, figures):
        if stage == "Training" and done == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dcasefast.train(audio, sheet, tmp_path / "a", checkpoint_seconds=0, progress=stop, **settings)
    first = dcasefast.train(audio, sheet, tmp_path / "a", **settings)
    second = dcasefast.train(audio, tmp_path / "swapped.csv", tmp_path / "b", **settings)
    assert first.record["tuning_clips"] == 8 and first.metrics != second.metrics
    for name in ("run.json", "model.safetensors"):
        assert (first.run / name).read_bytes() == (second.run / name).read_bytes()


def test_tune_mends_bad_thresholds_and_leaves_a_test_fold_alone(detector, tmp_path, capsys):
    audio, sheet, result = detector
    run = dataclasses.replace(load_run(result), decoding=Decoding.uniform(2, 0.001))
    dcasefast.models.run.save_run(run, tmp_path / "run")
    (tmp_path / "events.csv").write_text(sheet.read_text().replace(",3\n", ",test\n"))
    words = ["tune", tmp_path / "run", result.run, audio, "--labels", tmp_path / "events.csv", "--out"]
    with pytest.raises(SystemExit, match=r"^0$"):
        main([*map(str, words), str(tmp_path / "both")])
    assert "Searched on 8 clips for event F1 with a collar of 0.02 s" in capsys.readouterr().out
    assert len(dcasefast.load_model(tmp_path / "both").runs) == 2

    tuned = dcasefast.tune(tmp_path / "run", audio, sheet, tmp_path / "tuned", fold=1)
    assert tuned.clips == 4 and len(dcasefast.load_model(tuned).predict(audio).events) == 48
    assert len(dcasefast.load_model(tmp_path / "run").predict(audio).events) != 48
    with pytest.raises(InputError, match="test fold"):
        dcasefast.tune(result, audio, tmp_path / "events.csv", tmp_path / "other", fold="test")
    with pytest.raises(InputError, match="holds other files"):
        dcasefast.tune(result, audio, sheet, tuned)
