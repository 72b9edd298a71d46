"""Several kinds of label in one batch, the mean teacher, and mixup on waveforms."""

import copy
import math

import hypothesis.strategies as st
import numpy as np
import pytest
import soundfile
import torch
import torch.nn.functional as F
from hypothesis import given
from safetensors.torch import load_file

import dcasefast
from dcasefast import InputError, Recipe
from dcasefast.data.audio import AudioReader
from dcasefast.data.store.samples import sample_blocks
from dcasefast.features import LogMelSettings, logmel
from dcasefast.models import Outputs
from dcasefast.training.batches.pools import quotas, step_count
from dcasefast.training.batches.remix import Remix, identity_scaler
from dcasefast.training.data import unlabelled_table
from dcasefast.training.loop import deterministic_mode
from dcasefast.training.losses import Examples, event_loss
from dcasefast.training.plan import make_plan
from dcasefast.training.settings import BatchSettings, PoolSettings, TrainingSettings
from dcasefast.training.setup import prepare, seeded_model
from dcasefast.training.sources import read_training_data
from dcasefast.training.stores import fill_stores
from tests.support.stopping import Stopped, stop_after
from tests.support.tones import FRONT_END, PITCHES, RATE, tone

CPU = torch.device("cpu")
NAMES = list(PITCHES)
SMALL = {"front_end": FRONT_END, "model": "crnn-small", "batch_size": 12, "crop_seconds": 0.512}
PLAIN = {"mixup": 0, "time_mask": 0, "mel_mask": 0, "level_shift": 0}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Six clips of each kind, with a tone in their second half. The unlabelled ones are in another folder."""
    folder = tmp_path_factory.mktemp("mixed")
    for kind, where in (("strong", "audio"), ("weak", "audio"), ("unlabelled", "more")):
        (folder / where).mkdir(exist_ok=True)
        for index in range(6):
            seed = 10 * len(kind) + index
            wave = np.r_[tone(None, 0.256, seed), tone(NAMES[index % 3], 0.25, seed)]
            soundfile.write(folder / where / f"{kind}{index}.wav", wave, RATE, "FLOAT")
    rows = [f"strong{index}.wav,0.256,0.512,{NAMES[index % 3]}" for index in range(6)]
    (folder / "strong.csv").write_text("\n".join(["filename,onset,offset,label", *rows]))
    rows = [f"weak{index}.wav,{NAMES[index % 3]}" for index in range(6)]
    (folder / "weak.csv").write_text("\n".join(["filename,label", *rows]))
    return folder


def make_step(data, store, kinds=("strong", "weak"), unlabelled=True, device=CPU, **settings):
    sheets = [data / f"{kind}.csv" for kind in kinds]
    clips = read_training_data(data / "audio", sheets, data / "more" if unlabelled else None)
    plan = make_plan(Recipe(**SMALL | {"steps": 8, "adaptive": False} | settings), clips)
    model = seeded_model(plan, plan.objective, len(clips.training.classes))
    return prepare(model, plan, *fill_stores(clips, plan, store), device)


def batch_at(step, index):
    step._batches.prepare(index)
    return step._batches.make()


def scaled(run, wave):
    features = logmel(wave, run.front_end)
    return (features.reshape(-1, *features.shape[-2:]) - run.mean[:, None]) / run.std[:, None]


@given(st.integers(4, 300), st.lists(st.floats(0.01, 100), min_size=4, max_size=4))
def test_quotas_fill_the_batch_and_leave_no_pool_out(batch_size, shares):
    names = ("strong", "weak", "pseudo", "unlabelled")
    recipe = PoolSettings(
        batch_size=batch_size, **{f"{name}_share": s for name, s in zip(names, shares, strict=True)}
    )
    counts, due = np.array(list(quotas(recipe, names).values())), batch_size * np.array(shares) / sum(shares)
    assert counts.sum() == batch_size and counts.min() >= 1
    assert np.abs(counts - due).max() < (1 if due.min() >= 1 else 4)


def test_the_default_shares_are_those_of_the_desed_baseline():
    assert list(quotas(PoolSettings(batch_size=48), ["strong", "weak", "unlabelled"]).values()) == [
        12,
        12,
        24,
    ]
    with pytest.raises(InputError, match="batch_size must be at least 3"):
        quotas(PoolSettings(batch_size=2), ["strong", "weak", "unlabelled"])


def test_default_steps_give_labelled_clips_their_passes_and_unlabelled_ones_one():
    recipe, clips = TrainingSettings(batch_size=48), lambda count: unlabelled_table([""] * count)
    assert step_count(recipe, {"weak": clips(1600), "unlabelled": clips(3200)}) == 30 * 1600 / 16
    assert step_count(recipe, {"weak": clips(1600), "unlabelled": clips(320000)}) == 320000 / 32


def test_each_kind_has_its_rows_its_targets_and_every_class(data, tmp_path):
    run, step = make_step(data, tmp_path, **PLAIN)
    clips = {
        path.stem: scaled(run, soundfile.read(path, dtype="float32")[0]) for path in data.glob("*/*.wav")
    }
    for index in range(4):
        inputs, clip_targets, frame_targets = batch_at(step, index)
        names = [min(clips, key=lambda name: np.abs(clips[name] - row).max()) for row in inputs.numpy()]
        assert [name[:-1] for name in names] == ["strong"] * 3 + ["weak"] * 3 + ["unlabelled"] * 6
        labels = torch.tensor([int(name[-1]) % 3 for name in names[:6]])
        assert labels.view(2, 3).sort().values.tolist() == [[0, 1, 2]] * 2
        assert torch.equal(clip_targets, torch.eye(3)[labels])
        assert torch.equal(frame_targets, clip_targets[:3, None] * (torch.arange(32) >= 16)[:, None])


def remixed(plan, inputs, *targets):
    """What a plan asks of a batch, written out. Time is the axis before the last."""

    def mix(values, row):
        first, second = (
            values[clip].roll(-offset, -2) if values.ndim > 2 else values[clip]
            for clip, offset in zip(row["clips"].tolist(), row["offsets"].tolist(), strict=True)
        )
        return float(row["weight"]) * first + (1 - float(row["weight"])) * second

    altered = torch.stack([mix(inputs, row) + float(row["level"]) for row in plan])
    for example, row in zip(altered, plan, strict=True):
        for (begin, end), (low, high) in zip(row["time_masks"], row["mel_masks"], strict=True):
            example[:, begin:end] = example[:, :, low:high] = 0
    return altered, *(torch.stack([mix(values, row) for row in plan]) for values in targets)


def test_the_step_is_the_mean_teacher_written_out(data, tmp_path):
    settings = {"consistency": 30, "consistency_ramp": 0.25, "teacher_decay": 0.6, "mixup": 3}
    _, step = make_step(data, tmp_path, **settings)
    student = dcasefast.create_model("crnn-small", 3, fused=False).double()
    student.load_state_dict(step.model.state_dict())
    teacher = copy.deepcopy(student)
    for index, (weight, decay) in enumerate([(math.exp(-5), 0), (math.exp(-1.25), 0.5), (1, 0.6), (1, 0.6)]):
        inputs, tags, events = (part.double() for part in batch_at(step, index))
        plan = step.teacher._remix.examples(index)
        assert (plan["weight"][:6] == 1).all() and not plan["offsets"][:6].any()
        assert (plan["weight"][6:] < 1).all() and plan["clips"][6:].min() == 6
        with torch.no_grad():
            altered, *taught = remixed(plan, inputs, *(logits.sigmoid() for logits in teacher(inputs)))
            clips, frames = (logits.sigmoid() for logits in student(altered))
        supervised = F.binary_cross_entropy(clips[:6], tags) + F.binary_cross_entropy(frames[:3], events)
        consistency = ((clips - taught[0]) ** 2).mean() + ((frames - taught[1]) ** 2).mean()
        expected = (supervised + 30 * weight * consistency).item()
        assert step(index, 1e-2).item() == pytest.approx(expected, rel=1e-4)

        student.load_state_dict(step.model.state_dict())
        for own, theirs in zip(teacher.parameters(), student.parameters(), strict=True):
            own.data = decay * own.data + (1 - decay) * theirs.data
        for own, ours in zip(teacher.parameters(), step.teacher.model.parameters(), strict=True):
            torch.testing.assert_close(ours, own.data.float())


def test_a_stopped_run_resumes_with_its_teacher_and_its_dropout(data, tmp_path):
    def train(name, **options):
        sheets = [data / "strong.csv", data / "weak.csv"]
        settings = SMALL | {"model": "crnn-desed", "steps": 4, "mixup": 3, "mixup_on": "waveforms"}
        return dcasefast.train(
            data / "audio",
            sheets,
            tmp_path / name,
            unlabelled=data / "more",
            device="cpu",
            **settings | options,
        )

    torch.manual_seed(1)
    generator, whole = torch.get_rng_state(), train("whole")
    assert torch.equal(torch.get_rng_state(), generator)
    torch.manual_seed(2)
    with pytest.raises(Stopped):
        train("broken", checkpoint_seconds=0, progress=stop_after(2))
    with pytest.raises(InputError, match=r"consistency 2.0, not 1.0"):
        train("broken", consistency=1)
    resumed, expected = (load_file(run.run / "model.safetensors") for run in (train("broken"), whole))
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)
    counts = {name: part["clips"] for name, part in whole.record["data"].items()}
    assert counts == {"training": 6, "validation": 0, "weak": 6, "unlabelled": 6}


def test_dropout_differs_between_steps_and_repeats_within_one(data, tmp_path, monkeypatch):
    _, step = make_step(data, tmp_path, ["weak"], False, model="crnn-desed")
    step._batches.prepare(0)
    monkeypatch.setattr(step._batches, "prepare", lambda index: None)
    first, second, again = (step(index, 0).item() for index in (0, 1, 0))
    assert first == again != second


@pytest.mark.parametrize("options", [{}, {"deltas": True}, {"center": False}])
def test_waveforms_are_mixed_before_the_front_end(data, tmp_path, options):
    front_end = LogMelSettings(RATE, n_fft=256, hop_length=128, n_mels=8, **options)
    settings = PLAIN | {"mixup": 3, "mixup_on": "waveforms", "front_end": front_end, "batch_size": 3}
    run, step = make_step(data, tmp_path, ["weak"], False, **settings)
    inputs, targets, _ = batch_at(step, 0)
    waves = [soundfile.read(data / "audio" / f"weak{index}.wav", dtype="float32")[0] for index in range(6)]
    waves = np.pad(waves, ((0, 0), (0, 32 * 128 - len(waves[0]))))
    plan = step._batches._samples._sampler.block(0)[:3]
    for row, example, tags in zip(plan, inputs.numpy(), targets.numpy(), strict=True):
        weights = np.array([row["weight"], 1 - row["weight"]])
        expected = scaled(run, weights @ waves[row["clips"]])[:, :32]
        np.testing.assert_allclose(example[:, : expected.shape[1]], expected, atol=1e-3)
        np.testing.assert_allclose(tags, weights @ np.eye(3)[row["clips"] % 3], atol=1e-6)


def test_crops_of_waveforms_hold_a_loud_frame(data, tmp_path):
    settings = PLAIN | {"mixup_on": "waveforms", "crop_seconds": 0.064, "batch_size": 60}
    run, step = make_step(data, tmp_path, ["weak"], False, **settings)
    decibels = batch_at(step, 0).inputs.numpy() * run.std[:, None] + run.mean[:, None]
    noise = logmel(tone(None, 2), FRONT_END).max()
    assert decibels.max((1, 2, 3)).min() > noise + 6


@pytest.mark.parametrize("samples", [1, 127, 128, 300_001])
def test_stored_samples_have_a_row_for_each_frame(tmp_path, samples):
    wave = np.random.default_rng(0).uniform(-1, 1, samples).astype(np.float32)
    soundfile.write(tmp_path / "a.wav", wave, RATE, "FLOAT")
    with AudioReader(tmp_path / "a.wav") as reader:
        rows = np.concatenate(list(sample_blocks(reader, 128)))
    assert rows.shape == (1 + samples // 128, 1, 128)
    np.testing.assert_array_equal(rows.ravel(), np.pad(wave, (0, rows.size - samples)))


def test_padding_stays_out_of_the_frame_loss():
    logits, targets = torch.randn(2, 8, 3, requires_grad=True), torch.rand(2, 8, 3)
    event_loss(Outputs(None, logits), Examples(None, None, targets, torch.tensor([8, 5]))).backward()
    assert logits.grad.abs().sum(2).bool().tolist() == [[True] * 8, [True] * 5 + [False] * 3]


def test_a_rolled_example_has_no_known_padding():
    remix = Remix(BatchSettings(), 8, identity_scaler(1, 4), count=4, mixed=2)
    batch = Examples(
        torch.zeros(4, 1, 8, 4), torch.zeros(4, 1), torch.zeros(4, 0, 1), torch.tensor([3, 4, 5, 6])
    )
    assert remix(batch).lengths.tolist() == [3, 4, 8, 8]


@pytest.mark.parametrize(
    ("kinds", "settings"),
    [
        (["weak"], {"model": "cnn5-avg"}),
        (["strong"], {"model": "crnn-small"}),
        (["strong", "weak"], {"crops": "start", "crop_seconds": 0.6, "mixup_on": "waveforms"}),
        (["strong", "weak"], {"fused": False}),
    ],
)
def test_a_teacher_serves_classifiers_detectors_and_padded_clips(data, tmp_path, kinds, settings):
    _, step = make_step(data, tmp_path, kinds, batch_size=4, **settings)
    before = copy.deepcopy(list(step.teacher.model.parameters()))
    assert step(0, 1e-3).isfinite()
    assert not any(map(torch.equal, before, step.teacher.model.parameters()))


@pytest.mark.gpu
@pytest.mark.parametrize("mixup_on", ["features", "waveforms"])
def test_a_graph_replays_the_teacher_and_dropout_as_eager_steps_do(data, tmp_path, mixup_on):
    results = []
    for cuda_graph in (True, False):
        settings = {
            "model": "crnn-desed",
            "batch_size": 4,
            "crop_seconds": 0.256,
            "mixup_on": mixup_on,
            "cuda_graph": cuda_graph,
            "deterministic": True,
        }
        with deterministic_mode():
            _, step = make_step(data, tmp_path, device=torch.device("cuda"), **settings)
            results.append(([step(index, 1e-3).clone() for index in range(3)], step.state()))
    torch.testing.assert_close(*results, rtol=0, atol=0)
