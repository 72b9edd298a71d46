"""The default recipe: its rules, its augmentation, Muon, trios and `minutes`."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import dcasefast
from dcasefast import InputError, Recipe
from dcasefast.features import LogMelSettings, logmel
from dcasefast.ops.mixup_batch import EXAMPLE, TICKS_PER_FRAME, Bank, mixup_batch, plan_tensor
from dcasefast.training.batches.feeding import Batches
from dcasefast.training.batches.pools import quotas
from dcasefast.training.batches.remix import identity_scaler
from dcasefast.training.batches.sampling import Sampler
from dcasefast.training.batches.scaler import fit_scaler
from dcasefast.training.losses import class_loss
from dcasefast.training.optimisers import Muon, orthogonalised
from dcasefast.training.plan import make_plan
from dcasefast.training.settings import BatchSettings
from dcasefast.training.starting import Start
from dcasefast.training.step import TrainingStep
from tests.support.default_recipe import SMALL, clips_of, ramp_bank
from tests.support.plans import untrained_run
from tests.support.tiny_runs import thin_models
from tests.support.tones import RATE, tone, write_tones


@pytest.fixture(scope="module")
def tones(tmp_path_factory):
    return write_tones(tmp_path_factory.mktemp("tones"))


@pytest.mark.parametrize(
    ("seconds", "rate", "label", "expected"),
    [
        (5, 32000, "{name}", ("compact", 128, 500, 2.0)),
        (1, 16000, "{name}", ("compact", 128, 250, 1.0)),
        (0.4, 8000, "{name}", ("compact", 64, 62, 0.4)),
        (1, 256000, "{name}", ("compact", 64, 1000, 0.5)),
        (5, 16000, '"{name},tone"', ("compact-fine", 64, 250, 5.0)),
        (5, 16000, "{name},0.1,1.6", ("compact", 64, 250, 3.0)),
    ],
)
def test_the_model_the_frames_and_the_crops_follow_the_clips(tmp_path, seconds, rate, label, expected):
    plan = make_plan(Recipe(), clips_of(tmp_path, seconds, rate, label))
    assert (plan.model, plan.front_end.n_mels, plan.front_end.hop_length, plan.crop_seconds) == expected
    assert (plan.optimiser, plan.mixup_on, plan.steps * plan.batch_size) == ("muon", "powers", 14400)


def with_copies(data, **counts):
    """The data with pools of these sizes, made of its own clips."""
    pools = {name: data.training.select(np.arange(count) % 6) for name, count in counts.items()}
    return data.with_pools(**pools)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"weak": 299}, "compact"),
        ({"weak": 300}, "compact-trio"),
        ({"weak": 300, "unlabelled": 250}, "compact-pair"),
        ({"weak": 10, "unlabelled": 10_000}, "compact-pair"),
        ({"weak": 6400}, "compact-trio"),
        ({"weak": 6401}, "compact"),
    ],
)
def test_a_classifier_of_a_middling_number_of_clips_is_a_trio(tmp_path, counts, expected):
    assert make_plan(Recipe(), with_copies(clips_of(tmp_path, 1, RATE), **counts)).model == expected


@pytest.mark.parametrize(("labelled", "unlabelled"), [(10, 10), (400, 800), (400, 100_000)])
def test_a_pool_takes_no_labelled_examples_from_a_classifier(tmp_path, labelled, unlabelled):
    data = clips_of(tmp_path, 1, RATE)
    alone = make_plan(Recipe(), with_copies(data, weak=labelled))
    taught = make_plan(Recipe(), with_copies(data, weak=labelled, unlabelled=unlabelled))
    rows = quotas(taught, ("weak", "unlabelled"))
    assert taught.steps * rows["weak"] >= alone.steps * alone.batch_size
    assert taught.steps * rows["unlabelled"] >= unlabelled


def test_a_trio_of_detectors_starts_one_with_other_steps(monkeypatch, tmp_path):
    thin_models(monkeypatch)
    runs = [
        untrained_run(
            Recipe(model="compact-trio", frames_per_step=frames), "event", "ab", 32, np.ones((2, 1, 64))
        )
        for frames in (2, 4)
    ]
    Start(tmp_path, runs[0]).copy_to(runs[1].model, ["b", "a"])
    for old, new in zip(*(run.model.learners() for run in runs), strict=True):
        assert torch.equal(new.fc.weight, old.fc.weight.flip(0)) and new.frames_per_step == 4


def test_ones_own_loop_gets_a_trio_only_by_its_name(tones, monkeypatch):
    thin_models(monkeypatch)
    monkeypatch.setattr("dcasefast.training.compact_defaults._TRIO_CLIPS", (1, 6400))
    assert len(dcasefast.batches(*tones, **SMALL).create_model().learners()) == 1
    assert len(dcasefast.batches(*tones, model="compact-trio", **SMALL).create_model().learners()) == 3


def test_each_member_of_a_trio_learns_as_it_would_alone(monkeypatch):
    thin_models(monkeypatch)
    monkeypatch.setattr("dcasefast.models.compact._DROPOUT", 0)
    torch.manual_seed(0)
    trio, settings = dcasefast.create_model("compact-trio", 3), Recipe(optimiser="muon").settings()
    members, losses = copy.deepcopy(trio.learners()), []
    features, spans = torch.randn(300, 1, 16), torch.tensor([[0, 100], [100, 100], [200, 100]])
    bank = Bank(features, spans, identity_scaler(1, 16), torch.eye(3))
    for model in (trio, *members):
        batches = Batches(bank, Sampler(bank, settings, 32), torch.device("cpu"))
        step = TrainingStep(model, batches, class_loss, settings)
        losses.append([step(index, 0.01).item() for index in range(2)])
    np.testing.assert_allclose(losses[0], np.mean(losses[1:], 0), rtol=1e-6)
    for member, alone in zip(trio.learners(), members, strict=True):
        torch.testing.assert_close(member.state_dict(), alone.state_dict(), rtol=0, atol=0)


def test_a_trio_is_saved_and_embeds_and_starts_another_run(tones, tmp_path, monkeypatch):
    thin_models(monkeypatch)
    first = dcasefast.train(*tones, tmp_path / "a", model="compact-trio", valid_fold=3, steps=2, **SMALL)
    again = dcasefast.train(
        *tones, tmp_path / "b", init=first.run, valid_fold=3, steps=1, learning_rate=0, freeze_batch_norm=True
    )
    predictors = [dcasefast.load_model(result) for result in (first, again)]
    np.testing.assert_allclose(*(one.predict(tones[0]).scores for one in predictors), atol=1e-6)
    assert predictors[0].embed(tones[0]).vectors.shape[1] == 3 * 32


def test_naming_another_model_gives_the_plain_recipe(tmp_path):
    data = clips_of(tmp_path, 1, 32000)
    plain = make_plan(Recipe(adaptive=False, noise_share=0.05), data)
    assert make_plan(Recipe(model="cnn9-avg"), data).to_dict() == plain.to_dict()


@pytest.mark.parametrize(
    "asked",
    [{"deltas": True}, {"log": None}, {"crops": "start"}, {"mixup_on": "waveforms"}, {"n_mels": 17}],
    ids=str,
)
def test_the_defaults_fit_what_is_asked_for(tones, tmp_path, monkeypatch, asked):
    thin_models(monkeypatch)
    result = dcasefast.train(*tones, tmp_path, valid_fold=3, steps=2, **SMALL | asked)
    assert result.record["recipe"]["model"] == "compact" and np.isfinite(result.metrics["accuracy"])


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"deltas": True, "mixup_on": "powers"}, "all levels"),
        ({"log": None, "equaliser_db": 3}, "all levels"),
        ({"crops": "segments", "time_stretch": 0.1}, "fixed edges"),
        ({"minutes": 1, "steps": 5}, "not both"),
        ({"batch_size": 1, "crop_seconds": 0.01, "n_mels": 64}, "one value at a time"),
    ],
)
def test_settings_that_conflict_are_refused(tones, tmp_path, asked, cause):
    with pytest.raises(InputError, match=cause):
        dcasefast.train(*tones, tmp_path, **SMALL | asked)


@pytest.mark.parametrize(
    "options", [{}, {"log": "ln"}, {"log": "ln", "power": 1}, {"gain": 0.025, "bias": 1}]
)
def test_a_decibel_is_what_the_front_end_makes_of_one(options):
    front_end, wave = LogMelSettings(RATE, n_mels=16, **options), tone("middle", 0.2)
    rise = logmel(10 * wave, front_end) - logmel(wave, front_end)
    np.testing.assert_allclose(rise, 20 * BatchSettings(front_end=front_end).units_per_decibel, rtol=1e-3)


def test_a_tone_is_scaled_alike_in_the_bands_that_it_is_shifted_to():
    rows = np.random.default_rng(0).normal(-60, 2, (300, 1, 16))
    rows[:100, 0, 8] = 0
    mean, std = fit_scaler([rows], reach=2)
    scaled = (-mean / std)[0, 6:11]
    assert scaled.max() < 1.05 * scaled.min()
    np.testing.assert_allclose(mean[0, :6], -60, atol=0.5)


def test_stretched_crops_stay_in_their_clips_and_their_targets_move_along():
    bank, settings = (
        ramp_bank(),
        BatchSettings(time_stretch=0.5, mixup=0, time_mask=0, mel_mask=0, level_shift=0),
    )
    examples = Sampler(bank, settings, 60).block(0)[:500]
    batch = mixup_batch(bank, plan_tensor(examples), 60)
    speeds = 1 + examples["alterations"]["speed"][:, :1] / TICKS_PER_FRAME
    assert 1 / 1.5 <= speeds.min() < 0.7 and 1.45 < speeds.max() <= 1.5
    np.testing.assert_allclose(batch.inputs[:, 0, :, 0].diff(), speeds.repeat(59, 1), atol=1e-4)
    assert (batch.inputs[:, 0, :, :1] - batch.frame_targets).abs().max() <= 0.5


def test_shares_of_examples_are_mixed_and_get_backgrounds_whatever_the_ranks():
    settings = BatchSettings(mixup_on="powers", mixup=1, mixup_share=0.3, background_share=0.6)
    sampler = Sampler(ramp_bank(), settings, 60)
    examples, rows = sampler.block(1), np.array([1, 5])
    assert (examples["weight"] < 1).mean() == pytest.approx(0.3, abs=0.03)
    assert (examples["background_weight"] > 0).mean() == pytest.approx(0.6, abs=0.03)
    assert np.array_equal(examples["unites_targets"], examples["weight"] <= 0.95)
    assert sampler.block(1, rows).tobytes() == examples.reshape(-1, 16)[:, rows].tobytes()
    assert not Sampler(ramp_bank(), settings, 60, single_label=True).block(1)["unites_targets"].any()
    assert Sampler(ramp_bank(), BatchSettings(), 60).block(0).dtype == EXAMPLE


@pytest.mark.parametrize("shape", [(8, 40), (40, 8), (8, 12)])
def test_an_orthogonalised_matrix_keeps_its_singular_vectors(shape):
    matrix = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = left.T @ orthogonalised(matrix) @ right.T
    torch.testing.assert_close(values, values.diag().diag())
    assert ((values.diag() > 0.65) & (values.diag() < 1.25)).all()
    assert not orthogonalised(0 * matrix).any()


@pytest.mark.parametrize("smallest", [1, 1e-5, 0])
def test_a_wide_matrix_is_orthogonalised_well_in_float32_whatever_its_rank(smallest):
    noise = torch.randn(64, 576, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(noise, full_matrices=False)
    values = smallest ** torch.linspace(0, 1, 64, dtype=torch.float64)
    found = orthogonalised((left * values @ right).float())
    values /= values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    assert torch.linalg.matrix_norm(found - left * values @ right, 2) < 5e-3


@pytest.mark.parametrize(("rows", "lower", "upper"), [(1, 0, 0), (4, 0.5, 2.5), (5, 1, 3)])
def test_the_halves_of_the_mel_axis_are_pooled_apart(rows, lower, upper):
    steps, channels = 10 * torch.arange(3.0)[:, None], 100 * torch.arange(2.0)[:, None, None]
    pooled = dcasefast.create_model("compact", 3)._pool_halves((channels + steps + torch.arange(rows))[None])
    torch.testing.assert_close(pooled[0], steps + torch.tensor([lower, 100 + lower, upper, 100 + upper]))


def test_muon_steps_as_torchs_does_and_skips_a_step_that_overflowed():
    torch.manual_seed(0)
    ours = torch.nn.Parameter(torch.randn(8, 4, 3, 3))
    start, theirs = ours.detach().clone(), torch.nn.Parameter(ours.detach().flatten(1).clone())
    muon, scaler = Muon([ours], torch.tensor(0.01), 0.2), torch.amp.GradScaler("cpu")
    reference = torch.optim.Muon([theirs], 0.01, 0.2, 0.9, adjust_lr_fn="match_rms_adamw")
    for overflows in (False, True, False, False):
        gradient = torch.randn_like(ours)
        ours.grad = scaler.scale(gradient) * (torch.inf if overflows else 1)
        scaler.step(muon)
        scaler.update()
        if not overflows:
            theirs.grad = gradient.flatten(1)
            reference.step()
    assert (ours.flatten(1) - theirs).norm() < 0.05 * (ours - start).norm()


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({"minutes": 0.5}, ("compact", 270)),
        ({"minutes": 0.9}, ("compact", 486)),
        ({"minutes": 2}, ("compact-trio", 360)),
        ({"minutes": 10}, ("compact-trio", 1800)),
        ({"minutes": 10, "model": "compact"}, ("compact", 5400)),
        ({"minutes": 10, "model": "cnn9-avg"}, ("cnn9-avg", 540)),
    ],
)
def test_minutes_choose_the_model_and_the_steps(tmp_path, asked, expected):
    seconds = {"compact": 0.1, "compact-trio": 0.3, "cnn9-avg": 1.0}
    plan = make_plan(
        Recipe(**asked), clips_of(tmp_path, 1, RATE), step_seconds=lambda plan: seconds[plan.model]
    )
    assert (plan.model, plan.steps) == expected
    same = make_plan(Recipe(model=plan.model, steps=plan.steps), clips_of(tmp_path, 1, RATE))
    assert dataclasses.replace(plan, minutes=None) == same


@pytest.mark.parametrize(("minutes", "steps"), [(1, 540), (25, 13_500)])
def test_with_a_teacher_minutes_choose_only_the_steps(tmp_path, minutes, steps):
    data = with_copies(clips_of(tmp_path, 1, RATE), weak=400, unlabelled=800)
    plan = make_plan(Recipe(minutes=minutes), data, step_seconds=lambda plan: 0.1)
    assert (plan.model, plan.steps) == ("compact-pair", steps)


def test_a_run_of_minutes_is_timed_once_and_repeats_from_its_record(tones, tmp_path, monkeypatch):
    thin_models(monkeypatch)
    monkeypatch.setattr("dcasefast.training.time_budget._ROUND_SECONDS", 0)
    first = dcasefast.train(*tones, tmp_path / "timed", minutes=0.002, **SMALL)
    monkeypatch.setattr(
        "dcasefast.training.trainer.step_seconds", lambda *_, **__: pytest.fail("timed again")
    )
    assert dcasefast.train(*tones, tmp_path / "timed", minutes=0.002, **SMALL).record == first.record
    chosen = {name: first.record["recipe"][name] for name in ("model", "steps")}
    dcasefast.train(*tones, tmp_path / "again", **chosen, **SMALL)
    weights = [load_file(tmp_path / name / "model.safetensors") for name in ("timed", "again")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
