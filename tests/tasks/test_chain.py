"""Wang's chain, from end to end with small models."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import soundfile

import dcasefast
from dcasefast import InputError
from dcasefast.data.labels import read_labels
from dcasefast.data.leaks import KnownClips
from dcasefast.inference.saving.ensemble_folder import read_ensemble
from dcasefast.metrics import evaluate
from dcasefast.tasks import load_recipe
from dcasefast.tasks.wang.roles import read_dcase, tagger_folds
from dcasefast.tasks.wang.stages import _Job
from dcasefast.training.runtime import Runtime
from tests.support import dcase_layouts
from tests.support.command_line import run_command

NAME = "dcase2018-task4"
TINY = {
    "model": "crnn-small",
    "hop_length": [664, 625],
    "n_mels": 8,
    "crop_seconds": 1,
    "steps": 25,
    "batch_size": 8,
    "learning_rate": 4e-3,
    "tagger_model": "crnn-small",
    "tagger_folds": 2,
    "pseudo_max_labels": 1,
}
FLAGS = ["--recipe", NAME, "--no-report", *(f"--set={name}={value}" for name, value in TINY.items())]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return dcase_layouts.domestic_2018(tmp_path_factory.mktemp("dcase"))


@pytest.fixture(scope="module")
def finished(root, tmp_path_factory):
    return dcasefast.train_task(root, NAME, tmp_path_factory.mktemp("chain"), report=False, **TINY)


def test_the_recipe_is_wangs():
    chain = load_recipe(NAME).chain
    assert (chain.tagger.model, chain.tagger_folds) == ("resnext101", 5)
    assert (chain.pseudo_threshold, chain.pseudo_max_labels, len(chain.members)) == (0.3, 3, 8)
    for recipe in (chain.tagger, *chain.members.values()):
        assert (recipe.front_end.sample_rate, recipe.settings().input_maps) == (16000, 3)
        assert (recipe.mixup, recipe.balanced, recipe.batch_size) == (3, True, 32)


def test_the_crnns_have_the_papers_four_resolutions(root, tmp_path):
    pytest.importorskip("timm")
    chain = load_recipe(NAME).chain
    job = _Job(chain, read_dcase(root, chain), tmp_path, Runtime.of("cpu"))
    assert [member.steps for member in job.members] == [120, 128] * 2 + [240, 256] * 2
    for member in job.members:
        frames_per_step = 1 if "fine" in member.name else 2
        assert member.recipe.settings().crop_frames(frames_per_step) == member.steps * frames_per_step


def test_the_chain_learns_and_reports_what_its_folder_predicts(root, finished, tmp_path):
    assert finished.metrics["segment_f1_macro"] > 0.6 and finished.metrics["mean_average_precision"] > 0.8
    assert finished.record["clips"] == {
        "scored": 9,
        "missing": {"weak": 2, "test": 2, "eval": 2, "unlabel_in_domain": 1},
    }
    assert {path.name for path in finished.run.iterdir()} == {
        *(".dcasefast-files.json", "pseudo-labels.tsv.remarks.csv"),
        *("tagger", "pseudo-labels.tsv", "crnns", "ensembles", "ensemble.json"),
        *("results.json", "table.md", "submission", ".chain", ".dcasefast.lock", ".pseudo-labels.tsv.json"),
    }
    predicted = dcasefast.load_model(finished).predict(root / "audio/test")
    written = pd.read_csv(finished.submissions["test"], sep="\t").dropna()
    ours = pd.DataFrame(predicted.events, columns=written.columns).round(3)
    assert sorted(map(tuple, ours.values)) == sorted(map(tuple, written.values))

    reference = pd.read_csv(root / "metadata/test/test.csv", sep="\t")[:9]
    reference.to_csv(tmp_path / "test.tsv", sep="\t", index=False)
    official = evaluate(tmp_path / "test.tsv", finished.submissions["test"], task="dcase2019-task4")
    assert official.metrics["event_f1_macro"] == finished.metrics["event_f1_macro"]
    table = (finished.run / "table.md").read_text()
    rows = {
        line.split("|")[1].strip(): line.replace("|", "").split()
        for line in table.split("## ")[1].splitlines()
        if "|" in line
    }
    assert rows["Published mean"][2:6] == ["22.05", "1.38", "21.98", "1.42"]
    assert rows["Mean"][5] == f"{100 * official.metrics['event_f1_macro']:.1f}"


def test_an_ensemble_is_the_mean_of_its_members(root, finished):
    clip = next((root / "audio/test").glob("*st0_*"))
    members = [dcasefast.load_model(run).predict(clip).scores for run in read_ensemble(finished)[0]]
    alone = dcasefast.load_model(finished.run / "ensembles/120-steps").predict(clip).scores
    np.testing.assert_allclose(
        dcasefast.load_model(finished).predict(clip).scores, np.mean(members, 0), atol=1e-6
    )
    assert len(members) == 2 and (alone == members[0]).all()


def test_no_model_sees_the_clips_of_the_search_or_the_report(root, finished):
    clips = read_dcase(root, load_recipe(NAME).chain).splits[1]
    reported = {name for table in clips.reported.values() for name in table.filenames}
    searched, folds = set(clips.searched.filenames), tagger_folds(clips, 2)
    assert (len(reported), len(searched), len(clips.training)) == (15, 3, 27) and not reported & searched
    assert sorted(name for fold in folds for name in fold.validation.filenames) == sorted(
        clips.training.filenames
    )
    for run in (*finished.run.glob("tagger/*"), *finished.run.glob("crnns/*")):
        known = KnownClips.load(run)
        assert set(known.held_out) == reported | searched and not set(known.labelled) & set(known.held_out)
    pseudo = read_labels(
        finished.run / "pseudo-labels.tsv", root / "audio/train/unlabel_in_domain", accept_guesses=True
    )
    data = json.loads((finished.run / "crnns/crnn-small-hop664/training.json").read_text())["data"]
    assert [data[part]["clips"] for part in ("training", "pseudo")] == [27, len(pseudo)]
    assert len(pseudo) > 8 and pseudo.targets.sum(1).max() == 1


def test_a_killed_chain_ends_as_an_unbroken_one(root, finished):
    out = finished.run.with_name("killed")
    with pytest.raises(InputError, match="the stage 'tagger' comes first"):
        dcasefast.train_chain(root, out, **TINY, stages="pseudo-labels")
    later = shutil.ignore_patterns("*hop625", "results.json", "ensemble*", "table.md", "submission")
    shutil.copytree(finished.run, out, ignore=later, dirs_exist_ok=True)
    command = [
        sys.executable,
        "-m",
        "dcasefast",
        "train",
        root,
        "--out",
        out,
        *FLAGS,
        "--checkpoint-seconds=0",
    ]
    with subprocess.Popen(command) as process:
        while (
            not (out / "crnns/crnn-small-hop625/checkpoint.safetensors").exists() and process.poll() is None
        ):
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    stages = set()
    resumed = dcasefast.train_chain(
        root, out, **TINY, progress=lambda stage, *_: stages.add(stage.split(":")[0])
    )
    assert stages == {"crnn-small-hop625", "Scoring"} and not (out / ".features").exists()
    assert resumed.record["systems"] == finished.record["systems"]
    assert dcasefast.load_model(resumed).identity == dcasefast.load_model(finished).identity


def test_finished_results_are_replaced_only_on_request(root, finished, capsys):
    out = shutil.copytree(finished.run, finished.run.with_name("copy"))
    written = os.stat(out / "results.json").st_mtime_ns
    assert run_command("train", root, "--out", out, *FLAGS) == 0
    assert (
        "Published mean" in capsys.readouterr().out and os.stat(out / "results.json").st_mtime_ns == written
    )
    flags = ["train", root, "--out", out, *FLAGS, "--set=search_on=eval"]
    assert "results for other searched clips" in run_command(*flags)
    assert run_command(*flags, "--set=stages=ensembles") == 0
    record = json.loads((out / "results.json").read_text())
    assert list(record["systems"]) == list(record["submissions"]) == ["test"]
    assert "median filters were searched on the events of 6" in capsys.readouterr().out


@pytest.mark.parametrize("with_times", [False, True])
def test_the_chain_runs_on_a_users_sheet(root, tmp_path, with_times):
    audio, sheet = (
        (root / "audio/test", "test/test.csv")
        if with_times
        else (root / "audio/train/weak", "train/weak.csv")
    )
    labels = pd.read_csv(root / "metadata" / sheet, sep="\t")[:-2].replace("Speech", "<b>")
    labels.assign(site=labels.index // 3 % 5 if not with_times else labels.index).to_csv(
        tmp_path / "mine.csv", index=False
    )
    settings = TINY | {"hop_length": 664, "steps": 2, "pseudo_threshold": 0.01}
    result = dcasefast.train_chain(
        audio,
        tmp_path / "run",
        labels=tmp_path / "mine.csv",
        unlabelled=root / "audio",
        valid_fold=1,
        group_by="site",
        features=tmp_path / "features",
        **settings,
    )
    assert len(list((tmp_path / "features").iterdir())) == 1  # the tagger and the CRNN share their store
    assert ("event_f1_macro" if with_times else "clip_f1_macro") in result.metrics and not result.submissions
    table = (result.run / "table.md").read_text()
    assert r"\<b\>" in table and "ublished" not in table
    labelled = set(pd.read_csv(result.run / "pseudo-labels.tsv", sep="\t").filename.str.rpartition("/")[2])
    assert len(labelled) == 57 - len(labels) and not labelled & set(labels.filename)
    known = KnownClips.load(result.run / "crnns/crnn-small-hop664")
    held_out = labels.filename.isin([name.rpartition("/")[2] for name in known.held_out])
    assert held_out.sum() > result.record["clips"]["scored"] > 0
    assert with_times or held_out.groupby(labels.index // 3 % 5).nunique().max() == 1


def test_linked_audio_is_used_and_a_stage_alone_refuses_what_the_models_do_not_fit(root, tmp_path):
    for name in ("weak", "unlabel_in_domain"):
        (tmp_path / name).symlink_to(root / "audio/train" / name)
    labels = pd.read_csv(root / "metadata/train/weak.csv", sep="\t")[:-2]
    labels.to_csv(tmp_path / "mine.csv", index=False)
    labels.replace("Speech", "Talk").to_csv(tmp_path / "renamed.csv", index=False)
    given = TINY | {"hop_length": 664, "steps": 1, "pseudo_threshold": 0.01, "report": False, "valid_fold": 1}
    given |= {"labels": tmp_path / "mine.csv", "unlabelled": tmp_path / "unlabel_in_domain"}
    results = dcasefast.train_chain(tmp_path / "weak", tmp_path / "run", **given).run / "results.json"
    written = results.read_bytes()
    for change, cause in [
        ({"valid_fold": 2}, "hop664 was trained on . of the validation clips"),
        ({"fmax": 2000}, "differs in its front end"),
        ({"labels": tmp_path / "renamed.csv"}, "differs in its classes"),
        ({"valid_fold": 2, "stages": "crnns", "seed": 1}, "the model that made .* was trained on"),
    ]:
        with pytest.raises(InputError, match=cause):
            dcasefast.train_chain(
                tmp_path / "weak", results.parent, **given | {"stages": "ensembles"} | change
            )
    assert results.read_bytes() == written


def test_the_real_sheets_are_read_with_most_clips_missing(real_data, tmp_path):
    shutil.copytree(real_data.parent / "formats/dcase2018_task4/metadata", tmp_path / "metadata")
    for part in ("train/weak", "train/unlabel_in_domain", "test/test"):
        names = pd.read_csv(tmp_path / f"metadata/{part}.csv", sep="\t").filename.unique()[:20]
        for name in names:
            path = tmp_path / "audio" / part.removesuffix("/test") / name
            dcase_layouts.write_tags(path, np.random.default_rng(0), [])
    data_set = read_dcase(tmp_path, load_recipe(NAME).chain)
    clips = data_set.splits[1]
    assert [len(part) for part in (clips.training, clips.searched, clips.pools["unlabelled"])] == [18, 2, 20]
    assert list(clips.reported) == ["test"] and all(data_set.missing.values())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--set=stages=tagger,crnn"], "stages must be some of"),
        (["--set=tagger_folds=1"], "tagger_folds must be one of"),
        (["--set=tagger_step=9"], "for the tagger, 'step' is not a setting; did you mean 'steps'"),
        (["--set=pseudo_threshold=3"], "pseudo_threshold must be"),
        (["--set=seed=[]"], "seed must not be an empty list"),
        (["--model=crnn-small,crnn-big"], "unknown model 'crnn-big'"),
        (["--model=crnn-small", "--set=objective=event"], "needs onsets and offsets"),
        (["--set=search_on=synthetic"], "does not have that set"),
        (["--valid-fold=1"], "without --labels"),
    ],
)
def test_bad_settings_are_named_before_any_work(root, tmp_path, flags, cause):
    assert cause in run_command("train", root, "--out", tmp_path / "run", "--recipe", NAME, *flags)
    assert not (tmp_path / "run").exists()


def test_ultrasound_is_not_resampled_away_unasked(tmp_path):
    for index in range(4):
        (tmp_path / "bats" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        soundfile.write(tmp_path / "bats" / "ab"[index % 2] / f"{index}.wav", np.full(99, index / 9), 256000)
    with pytest.raises(InputError, match=r"audio is at 256000 Hz.* pass sample_rate=16000"):
        dcasefast.train_chain(tmp_path / "bats", tmp_path / "run", labels=tmp_path / "bats", **TINY)


def test_other_files_and_commands_are_refused(root, tmp_path):
    assert "holds other files" in run_command("train", root, "--out", root, *FLAGS)
    assert "is a chain of models" in run_command("compare", f"{NAME}={root}", "--out", tmp_path)
