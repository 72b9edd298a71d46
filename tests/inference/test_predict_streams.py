"""Long recordings, bad files, ensembles and label files, through the whole of `predict`."""

import dataclasses
import threading
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
import soundfile

import dcasefast
from dcasefast import InputError
from dcasefast.data.audio import reader as audio_module
from dcasefast.data.directions import to_angles, to_vectors
from dcasefast.data.labels import read_labels
from dcasefast.data.store.file_features import file_features
from dcasefast.decoding.settings import Decoding
from dcasefast.features import LogMelSettings
from dcasefast.inference import Predictor
from dcasefast.inference.saving import group_results
from dcasefast.inference.saving.ensemble_folder import save_ensemble
from dcasefast.inference.streaming import event_finder, pipeline, scoring
from dcasefast.models.run import save_run
from tests.support.decoded import event_rows
from tests.support.loudness import FRONT_END, RATE, loudness_run, write_calls
from tests.support.scoring import random_run, read_table
from tests.support.tones import tone

TABLES = "scores.csv", "events.tsv", "failed.csv"
OTHER_HOP = dataclasses.replace(FRONT_END, hop_length=23)
OTHER_RATE = LogMelSettings(3000, n_fft=48, hop_length=31, n_mels=2, fmin=0, fmax=1000)


def assert_calls(events, calls, tolerance=0.025):
    assert [event.label for event in events] == [label for *_, label in calls]
    np.testing.assert_allclose([event[1:3] for event in events], [call[:2] for call in calls], 0, tolerance)


@pytest.mark.parametrize(
    "runs",
    [
        [loudness_run()],
        [loudness_run(recurrent=True)],
        [loudness_run(), loudness_run(OTHER_HOP, recurrent=True), loudness_run(OTHER_RATE, 2)],
    ],
    ids=["pieces", "windows", "ensemble"],
)
def test_events_across_every_kind_of_edge_are_found_once(tmp_path, runs):
    """Windows end each half second, batches at 41 s, blocks of audio at 65.5 s; streaming starts at 524 s."""
    calls = [(0, 0.2, "low"), (0.9, 1.1, "high"), (1.4, 4.6, "low"), (40, 83, "high"), (64, 67, "low")]
    calls += [(523, 590.5, "low"), (600.1, 600.27, "high")]
    found = Predictor(runs).predict(write_calls(tmp_path / "a.wav", 600.27, calls), tmp_path / "out")
    assert_calls(found.events, calls)
    assert found.events[-1].offset <= 600.27


def test_a_day_takes_the_memory_of_a_tenth_and_its_last_times_are_exact(tmp_path, monkeypatch):
    monkeypatch.setattr(audio_module, "_BLOCK_SAMPLES", 1 << 14)
    slow = LogMelSettings(100, n_fft=16, hop_length=7, n_mels=2, fmin=0)
    other = dataclasses.replace(slow, hop_length=9)
    predictor, peaks = Predictor([loudness_run(one, window_frames=2000) for one in (slow, other)]), []
    for hours in (2.4, 24):
        wave = np.zeros(round(hours * 360_000), np.int16)
        for start in (700 * 63, len(wave) // 63 * 63 - 6300):  # both hops divide 63
            wave[start : start + 300] = 20000 * np.sin(np.arange(300) * np.pi / 4)
        soundfile.write(tmp_path / f"{hours}.wav", wave, 100)
        tracemalloc.start()
        predictor.predict_to(tmp_path / f"{hours}.wav", tmp_path / str(hours))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
    early, late = (row[1:3] for row in read_table(tmp_path / "24" / "events.tsv") if row[3] == "low")
    shifts = [Fraction(after) - Fraction(before) for before, after in zip(early, late, strict=True)]
    assert shifts == [Fraction(start - 700 * 63, 100)] * 2


def test_every_file_is_scored_or_listed_even_if_it_breaks_half_way(tmp_path):
    audio, call = tmp_path / "audio", [(0.5, 1, "low")]
    write_calls(audio / "a.wav", 2, call)
    wave, _ = soundfile.read(write_calls(audio / "b.wav", 900, call))
    wave[800 * RATE] = np.nan
    soundfile.write(audio / "b.wav", wave, RATE, "FLOAT")
    (audio / "c.wav").touch()
    write_calls(audio / "d.wav", 2)
    flac = write_calls(audio / "e.flac", 900, call)
    flac.write_bytes(flac.read_bytes()[: flac.stat().st_size * 7 // 8])
    write_calls(audio / "f.wav", 2, call).write_bytes((audio / "a.wav").read_bytes()[:-100])
    predictor, seen = Predictor([loudness_run()]), []
    done = predictor.predict_to(
        audio, tmp_path / "out", format="audacity", progress=lambda *n: seen.append(n)
    )

    assert (done.total, done.scored, done.events, list(done.remarks)) == (6, 4, 3, ["e.flac", "f.wav"])
    assert "NaN or infinite sample at 800.000 s" in done.failed["b.wav"]
    names = {name: [row[0] for row in read_table(tmp_path / "out" / name)[1:]] for name in TABLES}
    assert list(names.values()) == [
        ["a.wav", "d.wav", "e.flac", "f.wav"],
        ["a.wav", "e.flac", "f.wav"],
        ["b.wav", "c.wav"],
    ]
    sizes = {path.name: path.stat().st_size for path in (tmp_path / "out" / "audacity").iterdir()}
    assert sorted(sizes) == ["a.txt", "d.txt", "e.txt", "f.txt"] and sizes["d.txt"] == 0
    assert seen == sorted(seen) and seen[-1] == (6, 6)
    assert predictor.predict(audio).failed == done.failed


def test_batch_size_file_order_and_threads_leave_the_scores_alone(tmp_path, monkeypatch):
    paths = [tmp_path / f"{index}.wav" for index in range(12)]
    for index, path in enumerate(paths):
        soundfile.write(path, tone("low", (0.1, 0.5, 3.3)[index % 3], index), 8000)
    predictor = Predictor([random_run(name="cnn5-avg", window_frames=64), random_run(name="crnn-small")])
    expected = predictor.predict(paths).scores
    monkeypatch.setitem(scoring._BATCH_FRAMES, "cpu", 160)
    monkeypatch.setattr(pipeline, "_GROUP_FILES", 2)
    monkeypatch.setattr(pipeline._native, "get_num_threads", lambda: 3)
    np.testing.assert_allclose(
        predictor.predict(paths[::-1], tmp_path / "out").scores[::-1], expected, 0, 1e-5
    )


def test_decoding_goes_on_while_the_model_runs(tmp_path, monkeypatch):
    monkeypatch.setitem(scoring._BATCH_FRAMES, "cpu", 256)
    paths = [write_calls(tmp_path / f"{index}.wav", 2) for index in range(4)]
    run, last_is_open, overlapped = loudness_run(), threading.Event(), []

    class Reader(audio_module.AudioReader):
        def __enter__(self):
            if self.path == str(paths[2]):
                last_is_open.set()
            return self

    monkeypatch.setattr(pipeline, "AudioReader", Reader)
    monkeypatch.setattr(run.model, "embed", lambda x: overlapped.append(last_is_open.wait(5)) or x[:, 0])
    Predictor([run]).predict_to(paths, tmp_path / "out")
    assert overlapped == [True] * 4


def test_an_ensemble_of_front_ends_decodes_once_and_averages_by_time(tmp_path, monkeypatch):
    path = write_calls(tmp_path / "a.wav", 530, [(1, 2.5, "low"), (528, 529, "high")])
    runs = [loudness_run(OTHER_HOP, 4), loudness_run(OTHER_RATE, 2, True), loudness_run(FRONT_END, 3)]
    members = [scoring.score_features(run, [file_features(path, run.front_end)])[0] for run in runs]
    lengths = [Fraction(92, 2000), Fraction(62, 3000), Fraction(60, 2000)]
    middles = [(step + Fraction(1, 2)) * lengths[1] for step in range(len(members[1].steps))]
    expected = [
        one.steps[[min(time // length, len(one.steps) - 1) for time in middles]]
        for one, length in zip(members, lengths, strict=True)
    ]
    read, counts = audio_module.AudioReader.raw_blocks, []

    def counted(*arguments):
        for block in read(*arguments):
            counts.append(len(block))
            yield block

    monkeypatch.setattr(audio_module.AudioReader, "raw_blocks", counted)
    predictor = Predictor(runs)
    (scored,) = predictor.score_files(tmp_path, ["a.wav"], {})
    assert sum(counts) == 530 * RATE and predictor.step_seconds == pytest.approx(62 / 3000)
    for scores in (scored, predictor.mean(members)):
        np.testing.assert_allclose(scores.steps, np.mean(expected, 0), atol=1e-4)
        np.testing.assert_allclose(scores.clip, np.mean([one.clip for one in members], 0), atol=1e-5)
    wave = predictor.predict(soundfile.read(path)[0], sample_rate=RATE)
    assert [event[1:3] for event in wave.events] == [
        event[:2] for event in event_rows(predictor.detect(scored))
    ]
    with pytest.raises(InputError, match="different front ends"):
        predictor.score([np.zeros((8, 1, 2), "f")])


def test_an_ensemble_folder_brings_its_own_thresholds(tmp_path):
    for seed in (0, 1):
        save_run(random_run(seed, "crnn-small"), tmp_path / f"run{seed}")
    members, wave = [tmp_path / "run0", tmp_path / "run1"], tone("low", 1)
    save_ensemble(tmp_path / "both", members, Decoding(np.array([1, 1e-6, 1]), np.zeros(3)))
    found = dcasefast.load_model(tmp_path / "both").predict(wave, sample_rate=8000)
    assert found.events == [("0", 0, 1, "b")]
    assert np.array_equal(found.scores, dcasefast.load_model(*members).predict(wave, sample_rate=8000).scores)
    save_ensemble(tmp_path / "both", members, Decoding.uniform(2))
    with pytest.raises(InputError, match="do not fit the classes"):
        dcasefast.load_model(tmp_path / "both")


def test_an_events_direction_is_the_sum_of_its_steps(monkeypatch):
    monkeypatch.setattr(event_finder, "_SPOOLED_BYTES", 100)
    steps = np.random.default_rng(0).uniform([[0], [-180], [-60]], [[1], [180], [60]], (60, 3, 2))
    finder = event_finder.EventFinder(Decoding.uniform(2), 4, 32)
    for block in np.split(steps, [7, 8, 8, 40]):
        finder.push(block)
    finder.duration = 60 / 8
    events = event_finder.found_events([finder])
    assert len(events.label) > 10
    for _, onset, offset, label, angles in zip(*events, events.direction, strict=True):
        own = steps[round(onset * 8) : round(offset * 8), :, int(label)]
        np.testing.assert_allclose(angles, to_angles(own[:, 0] @ to_vectors(own[:, 1:])), atol=1e-6)


@pytest.mark.parametrize("kind", ["raven", "audacity"])
def test_label_files_read_back_as_the_events_table(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(group_results, "_EVENTS_AT_ONCE", 2)
    audio, out = tmp_path / "audio", tmp_path / "out"
    names = ["=a.wav", "b.flac", "b.wav", "site 1/é.v2.WAV", "site 2/é.v2.WAV"]
    for index, name in enumerate(names):
        write_calls(audio / name, 5, [(at, at + 0.5, ("low", "high")[at % 2]) for at in range(index)])
    (audio / "site 1" / "broken.wav").write_text("not audio")
    found = Predictor([loudness_run(classes=["=1+1", 'a "b", c'])]).predict(audio, out, format=kind)

    table = read_labels(out / kind, audio, accept_guesses=True)
    rows = zip(*table.events, strict=True)
    read = sorted((table.filenames[clip], on, off, table.classes[label]) for clip, on, off, label in rows)
    assert len(read) == 10 and read == [
        (name, round(on, 3), round(off, 3), c) for name, on, off, c in found.events
    ]
    assert [name for name, known in zip(table.filenames, table.annotated, strict=True) if known] == names
    cells = [cell for path in (out / kind).rglob("*.txt") for cell in path.read_text().split()]
    assert "'=1+1" in cells and not any(cell.startswith("=") for cell in cells)


def test_a_format_that_cannot_be_written_is_refused_before_any_work(tmp_path):
    predict, path = Predictor([loudness_run()]).predict, write_calls(tmp_path / ("a" * 240 + ".wav"), 1)
    with pytest.raises(InputError, match="choose from tsv, raven, raven-folder, audacity"):
        predict(path, tmp_path / "out", format="praat")
    with pytest.raises(InputError, match="needs audio files and a folder"):
        predict(path, format="raven")
    with pytest.raises(InputError, match="too long"):
        predict(path, tmp_path / "out", format="raven")


def test_short_recordings_decoded_together_have_the_events_of_each_alone(tmp_path):
    rng, names = np.random.default_rng(0), [f"{index:02d}.wav" for index in range(14)]
    for index, name in enumerate(names):
        onsets = np.flatnonzero(rng.random(9) < index % 4 / 3) / 10
        calls = [(at, at + rng.uniform(0.02, 0.1), rng.choice(["low", "high"])) for at in onsets]
        write_calls(tmp_path / name, (1, 1.003, 1, 1.5, 50)[index % 5], calls)
    predictor = Predictor([loudness_run()], Decoding(np.array([0.4, 0.6]), np.array([0.07, 0]), 0.03, 0.5))
    expected = [
        (one.filename, onset, offset, predictor.classes[label])
        for one in predictor.score_files(tmp_path, names, {})
        for onset, offset, label in event_rows(predictor.detect(one))
    ]
    assert len(expected) > 15 and predictor.predict(tmp_path).events == expected
