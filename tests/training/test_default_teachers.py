"""The teachers of the compact models."""

import copy
import math

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file

import dcasefast
from dcasefast import InputError, Recipe
from dcasefast.models import Outputs
from dcasefast.training import setup
from dcasefast.training.batches.feeding import Batches
from dcasefast.training.batches.pools import drawn_pools
from dcasefast.training.batches.sampling import Sampler
from dcasefast.training.clip_memory import ClipMemory
from dcasefast.training.data import unlabelled_table
from dcasefast.training.losses import Examples
from dcasefast.training.plan import make_plan, plan_of
from dcasefast.training.settings import BatchSettings
from dcasefast.training.stores import fill_stores
from dcasefast.training.teacher import DetectingTeacher, LabellingTeacher, TaggingTeacher
from tests.support.default_recipe import SMALL, clips_of, ramp_bank
from tests.support.plans import untrained_run
from tests.support.stopping import Stopped, stop_after
from tests.support.tiny_runs import thin_models
from tests.support.tones import PITCHES, RATE, tone, write_tones


@pytest.fixture(scope="module")
def tones(tmp_path_factory):
    return write_tones(tmp_path_factory.mktemp("tones"))


def labelled_and_pool(folder, label):
    """Writes the folders audio and pool, and returns the first with its sheet."""
    for name in ("audio", "pool"):
        (folder / name).mkdir()
    clips_of(folder / "audio", 1, RATE, label)
    soundfile.write(folder / "pool" / "a.wav", tone("low", 0.6, 50), RATE)
    return folder / "audio", folder / "audio" / "labels.csv"


def pool_of(clips, batch_size, length=96):
    bank = ramp_bank(clips, length)
    sampler = Sampler(bank, BatchSettings(batch_size=batch_size, balanced=False), 32)
    return Batches(bank, sampler, torch.device("cpu"))


def teacher_of(monkeypatch, **settings):
    """For batches of one labelled example and two unlabelled ones."""
    thin_models(monkeypatch)
    recipe = Recipe(model="compact", n_mels=16, objective="class", steps=9, teacher="labelling", **settings)
    run = untrained_run(recipe, "class", "abcd", 32, (np.full((1, 16), -40, "f4"), np.full((1, 16), 9, "f4")))
    return run, LabellingTeacher(run, plan_of(recipe), {"weak": 1, "unlabelled": 2}, pool_of(4, 2))


def test_the_teacher_teaches_only_classes_that_it_is_sure_of(monkeypatch):
    _, teacher = teacher_of(monkeypatch, mixup=0)
    logits = torch.tensor([[3.0, 0, 0, 0], [0.1, 0, 0, 0]])
    monkeypatch.setattr(teacher.model, "forward", lambda *_: Outputs(logits, torch.zeros(2, 32, 4)))
    inputs = torch.randn(3, 1, 32, 16)
    for _ in range(200):  # a class that fills the pool keeps its clips
        taught = teacher.for_student(Examples(inputs, torch.zeros(1, 4), torch.zeros(1, 0, 4)))
    assert taught.clip_targets[0, 0] > 0.85 and not taught.clip_targets[1].any()
    assert torch.equal(taught.inputs[0], inputs[0]) and not torch.equal(taught.inputs[1], inputs[1])


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("{name}", ("labelling", 0.98)),
        ('"{name},tone"', ("tagging", 0.98)),
        ("{name},0.1,0.6", ("detecting", 0.98)),
    ],
)
def test_each_kind_of_model_has_its_teacher(tmp_path, label, expected):
    data = clips_of(tmp_path, 1, RATE, label)
    plan = make_plan(Recipe(), data)
    assert (plan.teacher, plan.teacher_decay) == expected
    with pytest.raises(InputError, match="is for the objective"):
        make_plan(Recipe(teacher="tagging" if plan.objective == "class" else "labelling"), data)


def test_the_teacher_averages_the_students_weights_and_statistics(monkeypatch):
    run, teacher = teacher_of(monkeypatch, teacher_decay=0.75)
    before = copy.deepcopy(run.model.state_dict())
    averaged = [name for name, tensor in before.items() if tensor.is_floating_point()]
    for name in averaged:
        run.model.state_dict()[name].add_(1)
    teacher.prepare(8)
    teacher.follow()
    for name in averaged:
        torch.testing.assert_close(teacher.model.state_dict()[name], before[name] + 0.25)


@pytest.mark.parametrize(
    ("kind", "objective"), [(LabellingTeacher, "class"), (TaggingTeacher, "tag"), (DetectingTeacher, "event")]
)
def test_a_teachers_labels_mostly_train_each_networks_spare_head(monkeypatch, kind, objective):
    thin_models(monkeypatch)
    monkeypatch.setattr("dcasefast.models.compact._DROPOUT", 0)
    recipe = Recipe(model="compact-trio", n_mels=16, objective=objective, steps=9)
    run = untrained_run(recipe, objective, "abc", 32, np.ones((2, 1, 16), "f4"))
    teacher = kind(run, plan_of(recipe), {"weak": 1, "unlabelled": 2}, pool_of(4, 2))
    teacher.prepare(8)
    learner, head = run.model.learners()[1].eval(), teacher.heads[1]
    head.load_state_dict(learner.fc.state_dict())  # so that the two differ in their shares alone
    rows = 3 if kind is TaggingTeacher else 2
    taught = Examples(torch.randn(3, 1, 32, 16), torch.eye(3)[:rows], torch.rand(rows, 32, 3))
    outputs, loss = teacher.teach(learner, taught)
    torch.testing.assert_close(outputs, learner(taught.inputs))
    torch.testing.assert_close(loss, teacher.loss(outputs, taught))
    loss.backward()
    assert head.weight.grad.any() and teacher.heads[0].weight.grad is None
    torch.testing.assert_close(head.weight.grad, 4 * learner.fc.weight.grad)


def test_a_pairs_second_network_is_the_same_whatever_the_pool_holds(tmp_path, monkeypatch):
    thin_models(monkeypatch)
    monkeypatch.setattr("dcasefast.training.teacher._LEAST_CONFIDENCE", 0)
    labelled, weights = labelled_and_pool(tmp_path, "{name}"), []
    for name in ("low", "high"):
        soundfile.write(tmp_path / "pool" / "a.wav", tone(name, 0.6, 50), RATE)
        options = {"unlabelled": tmp_path / "pool", "steps": 5, "report": False, **SMALL}
        dcasefast.train(*labelled, tmp_path / name, **options)
        weights.append(load_file(tmp_path / name / "model.safetensors"))
    changed = {name for name, tensor in weights[0].items() if not torch.equal(tensor, weights[1][name])}
    assert "members.0.fc.weight" in changed and all(name.startswith("members.0.") for name in changed)
    assert weights[0]["members.1.hidden.bn.bias"].any()


def test_a_pairs_second_network_needs_two_values_for_batch_norm(tmp_path):
    labelled = labelled_and_pool(tmp_path, "{name}")
    options = SMALL | {"unlabelled": tmp_path / "pool", "batch_size": 3, "crop_seconds": 0.01}
    with pytest.raises(InputError, match="one value at a time"):
        dcasefast.train(*labelled, tmp_path / "run", **options)


def test_ones_own_loop_gets_one_network_with_a_pool(tmp_path):
    batches = dcasefast.batches(*labelled_and_pool(tmp_path, "{name}"), unlabelled=tmp_path / "pool", **SMALL)
    assert len(batches.create_model().learners()) == 1


def test_spare_heads_are_trained_and_checkpointed_but_stay_out_of_the_run(tmp_path, monkeypatch):
    thin_models(monkeypatch)
    labelled = labelled_and_pool(tmp_path, "{name},0.1,0.6")
    options = {"unlabelled": tmp_path / "pool", "steps": 5, "report": False, **SMALL}
    with pytest.raises(Stopped):
        dcasefast.train(*labelled, tmp_path / "run", progress=stop_after(3), checkpoint_seconds=0, **options)
    checkpoint = load_file(tmp_path / "run" / "checkpoint.safetensors")
    assert checkpoint["heads.0.weight"].any() and checkpoint["adam.heads.0.weight.exp_avg"].any()
    dcasefast.train(*labelled, tmp_path / "run", **options)
    of_model = {name.removeprefix("model.") for name in checkpoint if name.startswith("model.")}
    assert load_file(tmp_path / "run" / "model.safetensors").keys() == of_model


def test_a_default_run_with_unlabelled_audio_learns_and_resumes_exactly(tones, tmp_path, monkeypatch):
    thin_models(monkeypatch)
    (tmp_path / "pool").mkdir()
    for index, name in enumerate(2 * list(PITCHES)):
        soundfile.write(tmp_path / "pool" / f"{index}.wav", tone(name, 0.6, 50 + index), RATE)
    options = {"valid_fold": 3, "unlabelled": tmp_path / "pool", "steps": 150, **SMALL}
    whole = dcasefast.train(*tones, tmp_path / "whole", **options)
    assert whole.metrics["accuracy"] == 1 and whole.record["recipe"]["teacher"] == "labelling"
    with pytest.raises(Stopped):
        dcasefast.train(*tones, tmp_path / "cut", progress=stop_after(3), checkpoint_seconds=0, **options)
    dcasefast.train(*tones, tmp_path / "cut", **options)
    weights = [load_file(tmp_path / name / "model.safetensors") for name in ("whole", "cut")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_the_teachers_labels_follow_the_classes_offsets(monkeypatch):
    _, teacher = teacher_of(monkeypatch, mixup=0)
    teacher.model.balance.offsets.copy_(torch.tensor([1.0, 9, 1, 1]).log())
    logits = torch.tensor([[0.5, 0.3, 0.1, 0.1]] * 2).log()
    monkeypatch.setattr(teacher.model, "forward", lambda *_: Outputs(logits, torch.zeros(2, 32, 4)))
    taught = teacher.for_student(Examples(torch.randn(3, 1, 32, 16), torch.zeros(1, 4), torch.zeros(1, 0, 4)))
    np.testing.assert_allclose(taught.clip_targets[0], np.array([25, 81, 1, 1]) / 108, rtol=1e-5)


def test_the_tagging_teacher_pulls_likely_tags_up_and_unlikely_ones_down(monkeypatch):
    thin_models(monkeypatch)
    recipe = Recipe(model="compact-fine", n_mels=16, objective="tag", steps=9, mixup=0, consistency=2)
    run = untrained_run(recipe, "tag", "abc", 32, np.ones((2, 1, 16), "f4"))
    teacher = TaggingTeacher(run, plan_of(recipe), {"weak": 1, "unlabelled": 2}, pool_of(4, 2))
    clip_logits = torch.tensor([[0.1, 0.3, 0.5]] * 3).logit().requires_grad_()
    outputs = Outputs(clip_logits, torch.zeros(3, 32, 3, requires_grad=True))
    monkeypatch.setattr(teacher.model, "forward", lambda *_: outputs)
    teacher.prepare(8)
    taught = teacher.for_student(Examples(torch.randn(3, 1, 32, 16), torch.zeros(1, 3), torch.zeros(1, 0, 3)))
    np.testing.assert_allclose(taught.clip_targets[2], [0.0045, 0.5, 0.9674], atol=1e-4)
    teacher.loss(outputs, taught).backward()
    assert clip_logits.grad.sign().tolist() == [[0, 0, 0], [1, -1, -1], [1, -1, -1]]
    assert not outputs.frame_logits.grad.any()  # the frames agree


def test_the_detecting_teachers_events_move_along_with_their_sounds(monkeypatch):
    thin_models(monkeypatch)
    recipe = Recipe(model="compact", n_mels=16, objective="event", steps=9, mixup=0, level_shift=0)
    recipe = recipe.replace(time_mask=0, mel_mask=0)
    run = untrained_run(recipe, "event", "a", 32, np.ones((2, 1, 16), "f4"))
    teacher = DetectingTeacher(run, plan_of(recipe), {"strong": 1, "unlabelled": 2}, pool_of(4, 2))
    inputs = torch.zeros(3, 1, 32, 16)
    inputs[:, :, 5:12] = 1
    logits = (0.1 + 0.4 * inputs[1:, 0, :, :1]).logit()
    monkeypatch.setattr(teacher.model, "forward", lambda *_: Outputs(logits.amax(1), logits))
    teacher.prepare(8)
    taught = teacher.for_student(Examples(inputs, torch.zeros(1, 1), torch.zeros(1, 32, 1)))
    assert torch.equal(taught.inputs[0], inputs[0]) and not torch.equal(taught.inputs[1], inputs[1])
    expected = torch.where(taught.inputs[1:, 0, :, :1] > 0.5, 49 / 58, 49 / 778)  # the odds over 3/7, squared
    torch.testing.assert_close(taught.frame_targets, expected)


@pytest.mark.parametrize("label", ['"{name},tone"', "{name},0.1,0.6"])
def test_a_default_tagger_or_detector_with_unlabelled_audio_resumes_exactly(tmp_path, monkeypatch, label):
    thin_models(monkeypatch)
    labelled = labelled_and_pool(tmp_path, label)
    options = {"unlabelled": tmp_path / "pool", "steps": 5, "report": False, **SMALL}
    dcasefast.train(*labelled, tmp_path / "whole", **options)
    with pytest.raises(Stopped):
        dcasefast.train(*labelled, tmp_path / "cut", progress=stop_after(3), checkpoint_seconds=0, **options)
    dcasefast.train(*labelled, tmp_path / "cut", **options)
    weights = [load_file(tmp_path / name / "model.safetensors") for name in ("whole", "cut")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(("teacher", "is_masked"), [("mean", False), ("tagging", False), ("detecting", True)])
def test_labelled_examples_are_masked_once(tmp_path, monkeypatch, teacher, is_masked):
    """A mean teacher masks the whole batch after it has scored it, so its source must not."""
    thin_models(monkeypatch)
    data = clips_of(tmp_path, 1, RATE, "{name},0.1,0.6").with_pools(unlabelled=unlabelled_table(["0.wav"]))
    objective = "tag" if teacher == "tagging" else "event"
    plan = make_plan(
        Recipe(teacher=teacher, objective=objective, mel_mask=0.5, n_mels=16, noise_share=0), data
    )
    data, stores = fill_stores(data, plan, tmp_path / "store", None)
    run = setup.untrained_run(setup.seeded_model(plan, objective, 3), plan, data, stores, None)
    source = setup.batch_source(run, plan, data, stores, torch.device("cpu"))
    source.prepare(0)
    assert bool((source.make().inputs == 0).all(2).any()) == is_masked


def test_a_large_pool_of_pseudo_labels_gets_one_pass(tmp_path):
    data = clips_of(tmp_path, 1, RATE, '"{name},tone"')
    data = data.with_pools(pseudo=data.training.select(np.arange(10**6) % 6))
    assert make_plan(Recipe(), data).steps == math.ceil(10**6 / 19)  # of 32 rows, 13 have people's tags


def test_a_clips_remembered_scores_average_its_crops():
    pool, rng = pool_of(3, 4), np.random.default_rng(0)  # one clip comes twice in each batch
    memory, drawn, expected = ClipMemory(pool, 2, pull=0.25), pool.track_clips(), np.zeros((3, 2))
    for step in range(5):
        pool.prepare(step)
        scores, clips = rng.dirichlet([1, 1], 4), drawn.numpy()
        for clip in np.unique(clips):
            expected[clip] = 0.75 * expected[clip] + 0.25 * scores[clips == clip].mean(0)
        found = memory.recall(torch.from_numpy(scores).float())
        np.testing.assert_allclose(found, expected[clips] / expected[clips].sum(1, keepdims=True), rtol=1e-5)
    assert expected.all()


def test_each_crop_of_a_long_recording_keeps_its_own_scores():
    pool, scores = pool_of(1, 2, length=97), torch.eye(2)
    memory = ClipMemory(pool, 2, pull=0.25)
    for step in range(2):
        pool.prepare(step)
        assert torch.equal(memory.recall(scores), scores)


def test_the_tracked_clips_are_those_of_the_batch():
    bank = ramp_bank(5)._replace(clip_targets=torch.arange(5.0)[:, None])
    settings = BatchSettings(batch_size=3, balanced=False, mixup=0)
    pool = Batches(bank, Sampler(bank, settings, 32), torch.device("cpu"))
    drawn = pool.track_clips()
    for step in (0, 1, 5000):
        pool.prepare(step)
        assert drawn.tolist() == pool.make().clip_targets[:, 0].tolist()


def test_the_ranks_mean_memory_has_each_ranks_whole_change(monkeypatch):
    monkeypatch.setattr("dcasefast.distributed.world_size", lambda: 2)
    memories = []
    for rank in range(2):
        monkeypatch.setattr("dcasefast.distributed.rank", lambda rank=rank: rank)
        pool = pool_of(2, 2)
        memories.append(ClipMemory(pool, 2, pull=0.25))
        pool.prepare(0)
        memories[-1].recall(torch.tensor([[1.0, 0]]))
    assert ((memories[0].scores + memories[1].scores) / 2).tolist() == [[0.25, 0], [0.25, 0]]


def test_clips_are_remembered_only_if_they_come_again_and_their_scores_are_few():
    pool = pool_of(40, 4)
    assert ClipMemory.of(pool, 5, steps=200).scores.shape == (40, 5)
    assert ClipMemory.of(pool, 5, steps=100) is None
    assert ClipMemory.of(pool, 10**6, steps=200) is None


def test_a_compact_taggers_pseudo_labelled_clips_also_get_a_teacher(tmp_path):
    data = clips_of(tmp_path, 1, RATE, '"{name},tone"')
    data = data.with_pools(pseudo=data.training.select([0, 1]))
    pools = drawn_pools(make_plan(Recipe(), data), data.pools)
    assert pools["unlabelled"].filenames == pools["pseudo"].filenames
    for recipe in (Recipe(model="cnn9-avg"), Recipe(pseudo_as_unlabelled=False)):
        assert list(drawn_pools(make_plan(recipe, data), data.pools)) == ["weak", "pseudo"]
    data = data.with_pools(unlabelled=unlabelled_table(["5.wav"]))
    assert drawn_pools(make_plan(Recipe(), data), data.pools)["unlabelled"].filenames == ["5.wav"]


@pytest.mark.gpu(mock=False)
@pytest.mark.parametrize(
    ("label", "precision", "model"),
    [
        ("{name}", "fp32", "compact"),
        ("{name}", "fp16", "compact-pair"),
        ('"{name},tone"', "fp16", "compact-fine"),
        ("{name},0.1,0.6", "fp16", "compact"),
    ],
)
def test_a_graph_replays_the_default_recipe_with_its_teacher(tmp_path, monkeypatch, label, precision, model):
    thin_models(monkeypatch)
    monkeypatch.setattr("dcasefast.training.clip_memory._REMEMBERED_SHARE", 1)  # so that two steps remember
    labelled = labelled_and_pool(tmp_path, label)
    options = SMALL | {"device": "cuda", "batch_size": 4, "steps": 2, "crop_seconds": 0.25, "model": model}
    options |= {"unlabelled": tmp_path / "pool", "precision": precision, "deterministic": True}
    options |= {"tune_on": "nothing", "report": False}
    runs = [dcasefast.train(*labelled, tmp_path / f"{on}", cuda_graph=on, **options) for on in (True, False)]
    torch.testing.assert_close(*(load_file(result.run / "model.safetensors") for result in runs))
