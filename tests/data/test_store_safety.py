"""A feature folder under damage, other jobs and other people's files."""

import shutil

import numpy as np
import pytest
import torch

import dcasefast
from dcasefast import InputError
from dcasefast.data.store import FeatureStore, shard_map
from tests.support.loudness import FRONT_END, write_calls
from tests.support.scoring import read_table


@pytest.fixture
def audio(tmp_path):
    for name, seconds in {"a.wav": 1, "b.wav": 100}.items():
        write_calls(tmp_path / "audio" / name, seconds)
    return tmp_path / "audio"


@pytest.mark.parametrize("most_maps", [0, 100])
@pytest.mark.parametrize("name", ["a.wav", "b.wav"])
def test_editing_a_clip_changes_nothing_else(audio, tmp_path, monkeypatch, name, most_maps):
    monkeypatch.setattr(shard_map, "_MOST_PRIVATE_MAPS", most_maps)
    dcasefast.extract(audio, tmp_path / "out", FRONT_END, workers=1)
    store = FeatureStore(tmp_path / "out")
    clip = torch.from_numpy(store[name])
    clip[10:20] = 0
    assert not clip[10:20].any()
    expected = dcasefast.logmel(
        dcasefast.load_audio(audio / name, FRONT_END.sample_rate), **FRONT_END.to_dict()
    )
    np.testing.assert_array_equal(store[name][:, 0], expected)
    store.verify()


@pytest.mark.parametrize(("has_checksums", "damage"), [(True, bytes(64)), (False, b"\xff" * 64)])
def test_a_damaged_shard_is_named_and_can_be_made_again(audio, tmp_path, has_checksums, damage):
    out = tmp_path / "out"
    dcasefast.extract(audio, out, FRONT_END, workers=1)
    (shard,), (index,) = (out / "shards").iterdir(), (out / "index").iterdir()
    if not has_checksums:
        with np.load(index) as arrays:
            kept = {name: arrays[name] for name in arrays if name != "checksums"}
        np.savez(index, **kept)
    shard.write_bytes(shard.read_bytes()[:-64] + damage)
    store = FeatureStore(out)
    store.verify(["a.wav"])
    for read in (store.verify, lambda: store.bank(["b.wav"])):
        with pytest.raises(InputError, match=rf"{shard.name} is damaged where it holds 'b.wav'"):
            read()
    shard.unlink()
    assert dcasefast.extract(audio, out, FRONT_END).extracted == 2
    FeatureStore(out).verify()


@pytest.mark.parametrize("layout", ["store", "npy"])
def test_nothing_is_discarded_under_a_running_job(audio, tmp_path, layout):
    out, tries = tmp_path / "out", []

    def overwrite(done, total):
        for settings in ({"settings": FRONT_END}, {"n_mels": 8}):
            with pytest.raises(InputError, match="another process is extracting"):
                dcasefast.extract(audio, out, layout=layout, overwrite=True, **settings)
            tries.append(done)

    dcasefast.extract(
        audio, out, FRONT_END, layout=layout, progress=lambda done, total: tries or overwrite(done, total)
    )
    assert tries and dcasefast.extract(audio, out, n_mels=8, layout=layout, overwrite=True).extracted == 2


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["a.wav", "new.wav"])
def test_a_later_run_replaces_no_array_of_the_users(audio, tmp_path, name, overwrite):
    out = tmp_path / "out"
    dcasefast.extract(audio, out, FRONT_END, layout="npy")
    mine = np.load(out / "a.wav.npy") + 1
    np.save(out / f"{name}.npy", mine)
    write_calls(audio / name, 1, [(0.2, 0.5, "low")])
    with pytest.raises(InputError, match=rf"{name}.npy exists.*never replaced"):
        dcasefast.extract(audio, out, FRONT_END, layout="npy", overwrite=overwrite)
    assert np.array_equal(np.load(out / f"{name}.npy"), mine) and (out / "b.wav.npy").exists()


def test_arrays_that_a_killed_job_left_out_of_the_index_are_its_own(audio, tmp_path):
    out = tmp_path / "out"
    dcasefast.extract(audio, out, FRONT_END, layout="npy")
    for settings, overwrite in [(FRONT_END, False), (None, True)]:
        shutil.rmtree(out / "index")
        assert dcasefast.extract(audio, out, settings, layout="npy", overwrite=overwrite).extracted == 2
    assert np.load(out / "a.wav.npy").shape[1] == 64


@pytest.mark.parametrize("content", ['{"format": "dcasef', '{"format": "dcasefast-features", "version": 1}'])
def test_a_damaged_manifest_is_named_and_can_be_overwritten(audio, tmp_path, content):
    out = tmp_path / "out"
    dcasefast.extract(audio, out, FRONT_END)
    (out / "store.json").write_text(content)
    with pytest.raises(InputError, match=r"store\.json.*overwrite=True"):
        dcasefast.extract(audio, out, FRONT_END)
    assert dcasefast.extract(audio, out, FRONT_END, overwrite=True).extracted == 2
    shutil.rmtree(out / "index")
    (out / "store.json").write_text("my shop")
    with pytest.raises(InputError, match="never replaced"):
        dcasefast.extract(audio, out, FRONT_END, overwrite=True)


def test_lost_audio_is_listed_until_it_is_mended(audio, tmp_path):
    out, whole = tmp_path / "out", (audio / "a.wav").read_bytes()
    (audio / "a.wav").write_bytes(whole[:2000])
    (audio / "c.wav").touch()
    report = dcasefast.extract(audio, out, FRONT_END)
    dcasefast.extract(audio, out, FRONT_END, filenames=["b.wav"])
    rows = [["filename", "remark"], ["a.wav", report.remarks["a.wav"]], ["c.wav", "left out: is empty"]]
    assert read_table(out / "remarks.csv") == rows
    for name in ("a.wav", "c.wav"):
        (audio / name).write_bytes(whole)
    dcasefast.extract(audio, out, FRONT_END)
    assert not (out / "remarks.csv").exists()
