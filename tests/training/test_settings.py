"""A setting is declared once, and is then a keyword, a flag or --set name, and a key of a recipe file."""

import json
import pickle
import runpy
from pathlib import Path

import pytest

import dcasefast
from dcasefast import InputError, Recipe
from dcasefast.features import make_settings
from dcasefast.tasks import load_recipe
from dcasefast.training import api
from dcasefast.training.recipe import SETTINGS
from tests.support.command_line import run_command
from tests.support.stopping import Stopped, stop_after
from tests.support.tones import FRONT_END, QUICK, write_tones


@pytest.fixture
def tones(tmp_path_factory):
    return write_tones(tmp_path_factory.mktemp("tones"))


def other_value(setting):
    """One that the setting takes, and that is not its default."""
    if setting.kind is bool:
        return not setting.default
    if setting.choices:
        return next(choice for choice in setting.choices if choice != setting.default)
    if setting.kind is str:
        return "other"
    lowest, highest = setting.within
    return setting.kind(min(max(lowest, 0) + 3, highest))


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def test_every_way_to_give_a_setting_asks_for_the_same(setting, tmp_path, monkeypatch):
    def show(audio, labels, out, recipe, **_):
        raise InputError(repr(recipe))

    monkeypatch.setattr(api, "train", show)
    name, value = setting.name, other_value(setting)
    text = json.dumps("none" if value is None else value)
    (tmp_path / "my.toml").write_text(f"{name} = {text}\n")
    ways = [["--recipe", tmp_path / "my.toml"], ["--set", f"{name}={value}"]]
    if setting.flag and setting.kind is bool:
        ways.append([("--" if value else "--no-") + name.replace("_", "-")])
    elif setting.flag:
        ways.append(["--" + name.replace("_", "-"), value])
    for flags in ways:
        said = run_command("train", tmp_path, "--labels", "a.csv", "--out", tmp_path / "run", *flags)
        assert said == f"error: Recipe({name}={value!r})"


def test_the_manuals_tables_are_current():
    tables = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "settings_tables.py"))
    page = tables["PAGE"].read_text("utf-8")
    assert page == tables["filled"](page), "run: python docs/settings_tables.py"
    assert all(f"| `{name}` |" in page for name in SETTINGS)


def test_a_recipe_is_what_was_asked_for():
    assert Recipe() != Recipe(time_mask=0.15) == pickle.loads(pickle.dumps(Recipe(time_mask=0.15)))
    assert Recipe(steps=None) == Recipe() and Recipe().batch_size == 16
    assert Recipe(n_mels=40).front_end == make_settings(32000, n_mels=40)
    assert Recipe(front_end=FRONT_END).replace(fmin=0).front_end.hop_length == FRONT_END.hop_length
    assert Recipe(n_mels=40, seed=1).replace(preset="wang") == Recipe(seed=1, preset="wang")
    assert Recipe(preset="whisper", top_db=None).front_end.top_db is None


def test_a_recipe_file_needs_no_task_and_keywords_replace_its_settings(tones, tmp_path):
    file = tmp_path / "my.toml"
    file.write_text("sample_rate = 8000\nn_fft = 256\nn_mels = 16\nsteps = 1\nbatch_size = 2\nmixup = 0\n")
    used = dcasefast.train(*tones, tmp_path / "run", recipe=file, n_mels=8, model="crnn-small").record[
        "recipe"
    ]
    assert (used["front_end"]["n_fft"], used["front_end"]["n_mels"], used["mixup"]) == (256, 8, 0)
    assert load_recipe("dcase2019-task2", n_mels=40).training.front_end.n_mels == 40


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("n_mel = 40", "'n_mel' is not a setting; did you mean 'n_mels'"),
        ("steps = 'many'", "steps must be a whole number"),
        ("steps = true", "steps must be a whole number"),
        ("version = 2", "format version 2"),
        ("task = 'dcase2019-task2'", "use train_task"),
        ("steps: 3", "is not TOML"),
    ],
)
def test_a_bad_recipe_file_is_named(text, cause, tmp_path):
    (tmp_path / "my.toml").write_text(text)
    with pytest.raises(InputError, match=f"my.toml.*{cause}"):
        dcasefast.train(tmp_path, "a.csv", tmp_path / "run", recipe=tmp_path / "my.toml")


def test_a_run_keeps_what_was_decided_for_it_and_insists_on_what_was_asked(tones, tmp_path, monkeypatch):
    def train(**settings):
        return dcasefast.train(
            *tones, tmp_path, **QUICK, model="crnn-small", checkpoint_seconds=0, **settings
        )

    monkeypatch.setattr("dcasefast.training.plan.step_count", lambda *_: 3)
    with pytest.raises(Stopped):
        train(mixup=1, progress=stop_after(1))
    monkeypatch.setattr("dcasefast.training.plan.step_count", lambda *_: 5)  # as a later version might
    with pytest.raises(InputError, match=r"mixup 1\.0, not 0\.4"):
        train()
    with pytest.raises(InputError, match="steps 3, not 4"):
        train(mixup=1, steps=4)
    assert train(mixup=1).record["recipe"]["steps"] == 3
