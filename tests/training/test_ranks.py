"""Real ranks on loopback: tests/support/rank_jobs.py is what they run."""

import collections
import json
import os
import signal

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file

import dcasefast
from dcasefast import distributed
from dcasefast.data.store import FeatureStore
from dcasefast.data.store.catalog import Catalog
from tests.support import dcase_layouts, rank_jobs, ranks
from tests.support.rank_jobs import FILES_BEFORE_THE_END, at_step, train
from tests.support.steps import GPU, losses_and_state
from tests.support.tones import RATE, tone, write_tones


def stop():
    raise KeyboardInterrupt


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_tones(tmp_path_factory.mktemp("ranks"))[0].parent
    (folder / "more").mkdir()
    for index in range(4):
        soundfile.write(folder / "more" / f"u{index}.wav", tone("low", 0.5, 100 + index), RATE)
    return folder


@pytest.fixture(scope="module")
def one_process(folder):
    return train(folder, "alone")


@pytest.fixture(scope="module")
def two_ranks(folder):
    with pytest.raises(KeyboardInterrupt):
        train(folder, "stopped", checkpoint_seconds=0, progress=at_step(2, stop))
    dcase_layouts.seld(folder / "data" / "dcase2019-task3", recordings=2)
    dcase_layouts.domestic_2018(folder / "data" / "dcase2018-task4")
    ends = ranks.run_ranks(2, rank_jobs.__file__, "training", folder)
    assert ends[1].returncode == -signal.SIGKILL, ends[0].stderr + ends[1].stderr
    return ends


def record(run):
    return json.loads((run / "training.json").read_text())


def assert_trained_alike(folder, name):
    """Adam turns rounding in a gradient near zero into a whole step, so the weights agree in the mean."""
    losses = [record(folder / run)["curve"]["loss"] for run in (name, "alone")]
    np.testing.assert_allclose(*losses, rtol=1e-5)
    ours, theirs = (load_file(folder / run / "model.safetensors") for run in (name, "alone"))
    gaps = torch.cat([(ours[key] - theirs[key]).abs().flatten() for key in theirs])
    assert gaps.mean() < 1e-7 and gaps.max() < dcasefast.Recipe().learning_rate


@pytest.mark.parametrize("name", ["frozen", "teacher"])
def test_the_ranks_end_with_equal_weights_and_save_them(folder, two_ranks, name):
    first, second = (torch.load(folder / f"states{rank}.pt")[name] for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for key, saved in load_file(folder / name / "model.safetensors").items():
        assert torch.equal(saved, first[f"model.{key}"])
    has_moved = [bool(value.any()) for key, value in first.items() if key.endswith("running_mean")]
    assert set(has_moved) == {name == "teacher"}


def test_two_ranks_match_one_process_where_batch_norm_is_frozen(folder, two_ranks, one_process):
    assert_trained_alike(folder, "frozen")
    shared = torch.load(folder / "states0.pt")["frozen"]
    for key in (key for key in one_process if key.endswith("exp_avg")):  # a mean of gradients, not a sum
        assert (shared[key] - one_process[key]).norm() <= 1e-3 * one_process[key].norm() + 1e-7
    assert [record(folder / name)["ranks"] for name in ("frozen", "alone")] == [2, 1]
    assert record(folder / "frozen")["validations"] == record(folder / "alone")["validations"]


def test_two_ranks_resume_one_process_and_only_the_first_speaks(folder, two_ranks, one_process):
    assert_trained_alike(folder, "stopped")
    first, second = two_ranks
    assert "Training 2/6" in first.stderr and "clips/s, data wait" in first.stderr
    assert "Trained" in first.stdout and "Trained" not in second.stdout and not second.stderr


def test_one_process_resumes_after_a_rank_is_killed(folder, two_ranks, one_process):
    assert two_ranks[0].returncode and "another rank has stopped" in two_ranks[0].stderr
    starts = []
    train(folder, "killed", progress=lambda stage, done, *_: stage == "Training" and starts.append(done))
    assert starts[0] == 3
    assert_trained_alike(folder, "killed")


@pytest.mark.parametrize(("recipe", "runs"), [("dcase2019-task3", 4), ("dcase2018-task4", 3)])
def test_ranks_finish_every_stage_of_a_recipe(folder, two_ranks, recipe, runs):
    records = list((folder / recipe).rglob("training.json"))
    assert [record(path.parent)["ranks"] for path in records] == [2] * runs
    assert not [*(folder / recipe).rglob(".features*"), *(folder / recipe).rglob("checkpoint.*")]
    written = {path: path.stat().st_mtime_ns for path in (*records, folder / recipe / "results.json")}
    assert rank_jobs.train_task(folder, recipe, recipe).metrics
    assert written == {path: path.stat().st_mtime_ns for path in written}


def test_ranks_with_different_settings_are_refused(folder, two_ranks):
    assert all("different settings" in end.stdout for end in two_ranks)
    assert not (folder / "disagreeing").exists()


def test_extraction_survives_a_killed_rank_and_reads_each_file_once(tmp_path):
    audio, _ = write_tones(tmp_path)
    (audio / "broken.wav").write_bytes(b"no audio")
    (tmp_path / "kill").touch()
    assert ranks.torchrun(2, rank_jobs.__file__, "extraction", tmp_path).returncode
    assert len(FeatureStore(tmp_path / "store")) == 2 * FILES_BEFORE_THE_END

    (tmp_path / "kill").unlink()
    first, *others = ranks.run_ranks(3, rank_jobs.__file__, "extraction", tmp_path)
    assert "19 recordings: 8 extracted, 10 already done, 1 failed" in first.stdout, first.stderr
    assert [(end.returncode, end.stdout, end.stderr) for end in others] == [(0, "", "")] * 2
    reads = [line.split() for line in (tmp_path / "read.txt").read_text().splitlines()]
    assert sorted(name for *_, name in reads) == sorted(os.listdir(audio))
    assert collections.Counter(rank for count, rank, _ in reads if count == "3") == dict.fromkeys("012", 3)

    dcasefast.extract(audio, tmp_path / "alone")
    shared, alone = FeatureStore(tmp_path / "store"), FeatureStore(tmp_path / "alone")
    assert len(Catalog(shared.folder).entries) == len(alone) == 18
    assert all(np.array_equal(shared[name], alone[name]) for name in alone.filenames)


def test_an_error_on_one_rank_ends_all_with_a_line_each(tmp_path):
    write_tones(tmp_path)
    first, second = ranks.run_ranks(2, rank_jobs.__file__, "full_disk", tmp_path)
    assert first.returncode == second.returncode == 1
    assert second.stderr.startswith("error: rank 1: extracting") and "No space left" in second.stderr
    assert first.stderr.splitlines()[-1].startswith("error: another rank has stopped")
    assert "Traceback" not in first.stderr + second.stderr


def test_a_program_under_torchrun_works_alone_until_it_joins(folder, tmp_path, monkeypatch):
    for name, value in ranks.environment(1, 2, ranks.free_port()).items():
        monkeypatch.setenv(name, value)
    assert dcasefast.extract(folder / "more", tmp_path).extracted == 4


@pytest.mark.parametrize(("given", "neighbours", "expected"), [("1", 2, 8), ("1", 32, 1), ("3", 2, None)])
def test_ranks_share_the_cores_unless_the_user_has_chosen(monkeypatch, given, neighbours, expected):
    chosen = []
    monkeypatch.setenv("OMP_NUM_THREADS", given)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(neighbours))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    for library in (torch, dcasefast._native):
        monkeypatch.setattr(library, "set_num_threads", chosen.append)
    distributed._share_cores()
    assert chosen == ([expected] * 2 if expected else [])


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "cuda_graph"), [("bf16", True), ("fp16", True), ("bf16", False)])
def test_one_nccl_rank_trains_as_a_process_alone_does(monkeypatch, precision, cuda_graph):
    alone = losses_and_state(GPU, precision=precision, cuda_graph=cuda_graph)
    for name, value in ranks.environment(0, 1, ranks.free_port()).items():
        monkeypatch.setenv(name, value)
    with distributed.joined():
        as_a_rank = losses_and_state(GPU, precision=precision, cuda_graph=cuda_graph)
        assert torch.distributed.get_backend(distributed.tensor_group("cuda")) == "nccl"
    torch.testing.assert_close(as_a_rank, alone, rtol=0, atol=0)


@pytest.mark.gpu
def test_ranks_on_one_gpu_are_refused(monkeypatch):
    monkeypatch.setattr(distributed, "is_joined", lambda: True)
    monkeypatch.setattr(distributed, "gather", lambda value: [value, value])
    with pytest.raises(dcasefast.InputError, match="several ranks would train on one GPU"):
        losses_and_state(GPU)
