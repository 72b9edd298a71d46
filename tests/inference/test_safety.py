"""A bad model never passes as good, lost audio is on record, and only our own files are replaced."""

import errno
import json
import os

import numpy as np
import pytest
import safetensors.torch
import torch

import dcasefast
from dcasefast import InputError, metrics
from dcasefast._core.files import atomic_write
from dcasefast.data.labels import read_labels
from dcasefast.data.labels.pseudo_sheet import open_pseudo_labels, read_pseudo_labels
from dcasefast.data.synthetic import write_soundscapes
from dcasefast.inference import Predictor, pseudo_labels
from dcasefast.models.run import load_run, load_tensors, save_run, save_tensors
from tests.support.loudness import RATE, loudness_run, write_calls
from tests.support.scoring import random_run, read_table

ODD_NAMES = [
    *(
        " a.wav",
        "a.wav",
        "=1+1.wav",
        "t\tab.wav",
        "new\nline.wav",
        "re\rturn.wav",
        '"quote.wav',
        "a;=b,c.wav",
    ),
    *("back\\slash.wav", "file:%09.wav", os.fsdecode(b"\xb9\xb7.wav"), os.fsdecode(b"\xc4\xf1.wav")),
]


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / os.fsdecode(b"run \xff")
    save_run(random_run(name="crnn-small"), folder)
    return folder


@pytest.fixture
def audio(tmp_path):
    write_calls(tmp_path / "audio/a.wav", 2, [(0.5, 1, "low")])
    return tmp_path / "audio"


def test_tensors_that_changed_on_disk_are_refused(tmp_path):
    path = tmp_path / "tensors.safetensors"
    tensors = {"a": torch.ones(99), "b": torch.tensor(3), "c": torch.ones(2).bfloat16(), "d": torch.ones(0)}
    save_tensors(path, tensors, {"note": "1"})
    assert load_tensors(path)[1] == {"note": "1"}
    whole = path.read_bytes()
    for damaged in (whole[:-40] + bytes(8) + whole[-32:], whole.replace(b'"note":"1"', b'"note":"2"')):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"tensors\.safetensors is damaged"):
            load_tensors(path)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_model_that_is_not_finite_is_neither_saved_nor_loaded(tmp_path, value):
    run = random_run(name="crnn-small")
    save_run(run, tmp_path / "run")
    run.model.fc.bias.data[1] = value
    with pytest.raises(InputError, match=r"not saved: fc\.bias holds NaN or infinity"):
        save_run(run, tmp_path / "other")
    assert not (tmp_path / "other").exists()
    weights = {name: tensor.contiguous() for name, tensor in run.model.state_dict().items()}
    safetensors.torch.save_file(weights, tmp_path / "run/model.safetensors")
    with pytest.raises(InputError, match=r"model\.safetensors: fc\.bias holds NaN"):
        load_run(tmp_path / "run")
    settings = json.loads((tmp_path / "run/run.json").read_text())
    for part in ({"scaler": {"mean": [[value] * 8], "std": [[1] * 8]}}, {"scoring": {"min_frames": value}}):
        (tmp_path / "run/run.json").write_text(json.dumps(settings | part))
        with pytest.raises(InputError, match=r"run\.json"):
            load_run(tmp_path / "run")


@pytest.mark.parametrize("seconds", [1, 60])
def test_scores_that_are_not_finite_are_never_written(tmp_path, seconds):
    run, path = loudness_run(), write_calls(tmp_path / "a.wav", seconds)
    run.model.gain.data.fill_(np.nan)
    with pytest.raises(InputError, match="gives NaN or infinity"):
        Predictor([run]).predict_to(path, tmp_path / "out")
    assert not (tmp_path / "out/scores.csv").exists()


def test_embeddings_that_are_not_finite_are_refused():
    run = random_run(name="crnn-small")
    for parameter in run.model.parameters():
        parameter.data.fill_(np.nan)
    with pytest.raises(InputError, match="gives NaN or infinity"):
        Predictor([run]).embed(np.ones(8000, np.float32), sample_rate=8000)


def test_a_damaged_journal_is_made_again(audio, tmp_path):
    out, predictor = tmp_path / "out", Predictor([loudness_run()])
    predictor.predict_to(audio, out, format="raven")
    before = {path: path.read_bytes() for path in out.glob("[!.]*/*")} | {
        path: path.read_bytes() for path in out.glob("*.?sv")
    }
    for path in sorted(out.glob(".journal/[!.]*")):
        content = path.read_bytes()
        is_part = path.suffix == ".part"
        path.write_bytes(content.replace(b"a.wav", b"b.wav") if is_part else content[:20])
        predictor.predict_to(audio, out, format="raven", overwrite=True)
        assert {path: path.read_bytes() for path in before} == before


def test_a_full_disk_names_the_file(tmp_path):
    with pytest.raises(OSError, match=r"No space.*result\.bin"), atomic_write(tmp_path / "result.bin"):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert not list(tmp_path.iterdir())


def test_a_raven_box_stays_within_its_recordings_band(tmp_path):
    for rate in (RATE, 1200):
        write_calls(tmp_path / f"audio/{rate}.wav", 2, [(0.5, 1, "low")], rate)
    Predictor([loudness_run()]).predict_to(tmp_path / "audio", tmp_path / "out", format="raven")
    for rate in (RATE, 1200):
        titles, row = (tmp_path / f"out/raven/{rate}.Table.1.selections.txt").read_text().splitlines()
        assert float(row.split("\t")[titles.split("\t").index("High Freq (Hz)")]) == rate / 2


def test_label_files_give_each_events_highest_score(audio, tmp_path):
    predictor = Predictor([loudness_run()])
    (scores,) = predictor.score_files(audio, ["a.wav"], {})
    for kind in ("raven", "audacity"):
        predictor.predict_to(audio, tmp_path / kind, format=kind)
        (path,) = (tmp_path / kind / kind).iterdir()
        assert path.read_text().endswith(f"\tlow\t{scores.steps[:, 0].max():.4f}\n")


def test_lost_audio_is_in_every_commands_results(saved_run, audio, tmp_path):
    (audio / "cut.wav").write_bytes((audio / "a.wav").read_bytes()[:5000])
    predictor = dcasefast.load_model(saved_run)
    remark = predictor.predict_to(audio, tmp_path / "out").remarks["cut.wav"]
    rows = [["filename", "remark"], ["cut.wav", remark]]
    assert read_table(tmp_path / "out/remarks.csv") == rows
    predictor.embed(audio, tmp_path / "vectors.npz")
    assert np.load(tmp_path / "vectors.npz")["remarks"].tolist() == rows[1:]
    dcasefast.pseudo_label(saved_run, audio, tmp_path / "tags.tsv", exclude=audio / "a.wav")
    assert read_table(tmp_path / "tags.tsv.remarks.csv") == rows
    predictor.predict_to(audio / "a.wav", tmp_path / "out", overwrite=True)
    assert not (tmp_path / "out/remarks.csv").exists()


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("name", ["events.tsv", "scores.csv", "failed.csv"])
def test_overwrite_spares_the_users_tables(audio, tmp_path, name, has_run):
    out, predictor = tmp_path / "out", Predictor([loudness_run()])
    out.mkdir()
    if has_run:
        predictor.predict_to(audio, out)
    (out / name).write_text(mine := "filename\tonset\toffset\tevent_label\na.wav\t0\t1\towl\n")
    with pytest.raises(InputError, match=name):
        predictor.predict_to(audio, out, overwrite=True)
    with pytest.raises(InputError, match=name):
        predictor.predict(audio).save(out, overwrite=True)
    assert (out / name).read_text() == mine


def test_overwrite_spares_the_users_arrays_and_labels(saved_run, audio, tmp_path):
    predictor = dcasefast.load_model(saved_run)
    for _ in range(2):
        predictor.embed(audio, tmp_path / "vectors.npz", overwrite=True)
    np.savez(tmp_path / "vectors.npz", mine=np.ones(3))
    with pytest.raises(InputError, match="never replaced"):
        predictor.embed(audio, tmp_path / "vectors.npz", overwrite=True)
    (tmp_path / "labels.tsv").write_text("filename\tlabel\na.wav\towl\n")
    with pytest.raises(InputError, match="never replaced"):
        write_soundscapes(tmp_path, 1)


def test_any_name_comes_back_from_every_table(tmp_path, monkeypatch):
    audio, out = tmp_path / os.fsdecode(b" audio \xff "), tmp_path / "out"
    audio.mkdir()
    for index, name in enumerate(ODD_NAMES):
        write_calls(tmp_path / "draft.wav", 2, [(index / 10, 1.5, "low")]).rename(audio / name)
    predictor = Predictor([loudness_run()])
    found = predictor.predict(audio, out, format="raven")
    expected = sorted((name, round(onset, 3)) for name, onset, *_ in found.events)
    assert sorted(name for name, _ in expected) == sorted(ODD_NAMES)
    assert all(
        len((out / name).read_text().splitlines()) == 1 + len(ODD_NAMES)
        for name in ("scores.csv", "events.tsv")
    )

    (tmp_path / "checked.tsv").write_text(
        "".join(
            "\t".join(row.split("\t")[:4]) + "\n" for row in (out / "events.tsv").read_text().splitlines()
        )
    )
    table = read_labels(tmp_path / "checked.tsv", audio)
    assert (
        sorted((table.filenames[clip], onset) for clip, onset, *_ in zip(*table.events, strict=True))
        == expected
    )
    report = metrics.evaluate(tmp_path / "checked.tsv", out, collar=0.01)
    assert report.metrics["event_f1_micro"] == 1

    monkeypatch.setattr(pseudo_labels, "load_model", lambda *_, **__: predictor)
    monkeypatch.setattr(pseudo_labels, "_known_clips", lambda *_, **__: [])
    sheet = dcasefast.pseudo_label("run", audio, tmp_path / "tags.csv")
    root, tagged = read_pseudo_labels(open_pseudo_labels(sheet.path), tmp_path / "elsewhere")
    assert (root, sorted(tagged.filenames)) == (audio, sorted(ODD_NAMES))
