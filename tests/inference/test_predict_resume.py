"""`predict` after a kill or a full disk, on changed audio, and on real ranks."""

import errno
import os
import shutil
import signal
from pathlib import Path

import pytest
import soundfile

from dcasefast import InputError
from dcasefast.data.audio.recordings import find_recordings
from dcasefast.errors import InputWarning
from dcasefast.inference import Predictor
from dcasefast.inference.saving.journal import Journal
from dcasefast.inference.streaming import pipeline
from dcasefast.models.run import save_run
from tests.support.command_line import run_command
from tests.support.loudness import loudness_run, write_calls
from tests.support.ranks import run_ranks, torchrun
from tests.support.scoring import random_run
from tests.support.tones import PITCHES, RATE, tone

# The command, with a log of the files that it scores. The last rank is killed as it finishes a given group.
WATCHED_COMMAND = """
import os, signal, sys
from dcasefast import _native, cli, distributed
from dcasefast.inference.streaming import pipeline
from dcasefast.inference.saving.journal import Journal

log, fatal, work, finished = sys.argv[1], int(sys.argv[2]), Journal._work, []

def watched(self, group):
    if distributed.rank() == distributed.world_size() - 1 and len(finished) == fatal:
        os.kill(os.getpid(), signal.SIGKILL)
    work(self, group)
    finished.append(group)
    with open(log, "a") as file:
        file.write("".join(f"{name} {distributed.rank()}\\n" for name in group.filenames))

Journal._work, pipeline._GROUP_FILES = watched, 8
_native.get_num_threads = lambda: 1  # one group at a time, so that the log is exact
cli.main(sys.argv[3:])
"""


def results(out):
    paths = (path for path in out.rglob("*") if path.is_file() and ".journal" not in path.parts)
    return {path.relative_to(out).as_posix(): path.read_bytes() for path in paths}


@pytest.fixture
def audio(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "_GROUP_FILES", 3)
    for index in range(20):
        write_calls(tmp_path / "audio" / f"{index:02d}.wav", 1 + index % 3, [(0.2, 0.3 + index / 40, "low")])
    (tmp_path / "audio" / "10.wav").write_text("not audio")
    return tmp_path / "audio"


@pytest.fixture
def predictor():
    return Predictor([loudness_run()])


def fill_disk(patch, files):
    """There is room for this many more files."""
    replace, written = Path.replace, []

    def limited(source, target):
        written.append(target)
        if len(written) > files:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(source, target)

    patch.setattr(Path, "replace", limited)
    return written


def interrupt(predictor, audio, out, files=4, **options):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match=r"No space.*work is kept"):
        fill_disk(patch, files)
        predictor.predict_to(audio, out, **options)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_disk_may_fill_at_any_moment(predictor, audio, tmp_path, overwrite):
    paths, options = sorted(audio.iterdir())[6:14], {"format": "raven", "overwrite": overwrite}
    with pytest.MonkeyPatch.context() as patch:
        written = fill_disk(patch, 1000)
        predictor.predict_to(paths, tmp_path / "whole", **options)
    parts = sum(path.suffix == ".part" for path in written)
    assert parts > 1
    for files in range(len(written)):
        out = tmp_path / str(files)
        if overwrite:
            predictor.predict_to(audio, out, threshold=0.9, format="raven")
        interrupt(predictor, paths, out, files, **options)
        done = predictor.predict_to(paths, out, **options)
        assert results(out) == results(tmp_path / "whole") and not list(out.rglob(".partial*"))
        assert (done.reused > 0, done.reused == 8) == (files > 1, files > parts)


def test_resuming_notices_changed_added_and_removed_audio(predictor, audio, tmp_path):
    interrupt(predictor, audio, tmp_path / "out", files=len(pipeline.plan_groups(find_recordings(audio))) + 1)
    before = (audio / "00.wav").stat()
    write_calls(audio / "00.wav", 1, [(0.5, 0.9, "high")])
    os.utime(audio / "00.wav", ns=(before.st_atime_ns, before.st_mtime_ns))
    write_calls(audio / "00a.wav", 1)
    (audio / "01.wav").unlink()
    done = predictor.predict_to(audio, tmp_path / "out")
    predictor.predict_to(audio, tmp_path / "fresh")
    assert results(tmp_path / "out") == results(tmp_path / "fresh") and 10 < done.reused < done.total == 20
    assert len(os.listdir(tmp_path / "out" / ".journal")) == len(os.listdir(tmp_path / "fresh" / ".journal"))


def test_a_damaged_part_and_a_passing_fault_are_made_good(predictor, audio, tmp_path):
    def away(path):
        if path.endswith("19.wav"):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dcasefast.data.audio.reader._check_path", away)
        assert list(predictor.predict_to(audio, tmp_path / "out").failed) == ["10.wav", "19.wav"]
    part = next(part for part in (tmp_path / "out").rglob("*.part") if b"19.wav" not in part.read_bytes())
    part.write_bytes(part.read_bytes()[:-9])
    assert list(predictor.predict_to(audio, tmp_path / "out", overwrite=True).failed) == ["10.wav"]
    predictor.predict_to(audio, tmp_path / "fresh")
    assert results(tmp_path / "out") == results(tmp_path / "fresh")


@pytest.mark.parametrize("finished", [False, True])
def test_results_of_another_model_or_setting_are_never_mixed_in(predictor, audio, tmp_path, finished):
    out, retrained, rescaled = tmp_path / "out", loudness_run(), loudness_run()
    predictor.predict_to(audio, out) if finished else interrupt(predictor, audio, out)
    retrained.model.gain.data *= 1.001
    rescaled.mean[0, 0] += 1
    before = {path: path.read_bytes() for path in out.rglob("*.*") if path.is_file()}
    for runs in ([retrained], [rescaled], [loudness_run(window_frames=50)], [loudness_run(), retrained]):
        with pytest.raises(InputError, match=r"another model.*overwrite=True"):
            Predictor(runs).predict_to(audio, out)
    with pytest.raises(InputError, match="other thresholds"):
        predictor.predict_to(audio, out, threshold=0.4)
    with pytest.raises(InputError, match=r"the results for .*audio"):
        predictor.predict_to(shutil.copytree(audio, tmp_path / "namesakes"), out)
    assert before == {path: path.read_bytes() for path in out.rglob("*.*") if path.is_file()}
    assert Predictor([retrained]).predict_to(audio, out, overwrite=True).reused == 0


def test_finished_results_are_replaced_only_when_asked(predictor, audio, tmp_path):
    out = tmp_path / "out"
    first = predictor.predict_to(audio, out)
    (out / "events.tsv").write_text("checked by hand")
    again = predictor.predict_to(audio, out, format="audacity")
    assert (again.reused, again.events, again.failed) == (20, first.events, first.failed)
    assert (out / "events.tsv").read_text() == "checked by hand" and len(results(out)) == 3 + 19

    (out / "audacity" / "00 reviewed.txt").write_text("mine")
    (audio / "00.wav").rename(audio / "20.wav")
    before = results(out)
    with pytest.raises(InputError, match=r"recordings have changed.*overwrite=True"):
        predictor.predict_to(audio, out)
    with pytest.raises(InputError, match=r"events\.tsv was edited"):
        predictor.predict_to(audio, out, overwrite=True)
    assert results(out) == before
    (out / "events.tsv").unlink()
    assert predictor.predict_to(audio, out, overwrite=True).reused > 0
    predictor.predict_to(audio, tmp_path / "fresh", format="audacity")
    assert results(out) == results(tmp_path / "fresh") | {"audacity/00 reviewed.txt": b"mine"}

    (out / "raven").mkdir()
    with pytest.raises(InputError, match="raven exists"):
        predictor.predict_to(audio, out, format="raven")
    predictor.predict(audio / "01.wav").save(out, overwrite=True)
    with pytest.raises(InputError, match=r"scores\.csv exists"):
        predictor.predict_to(audio, out)


def test_label_files_that_people_edited_outlive_overwrite(predictor, audio, tmp_path):
    out, theirs = tmp_path / "out", {"audacity/00.txt": b"", "audacity/20.txt": b"0\t1\tmine\n"}
    predictor.predict_to(audio, out, format="audacity")
    for name, content in theirs.items():
        (out / name).write_bytes(content)
    shutil.copy(audio / "01.wav", audio / "20.wav")
    for _ in range(2):
        with pytest.warns(InputWarning, match="00.txt was edited, and is left as it is, as are 1 more"):
            predictor.predict_to(audio, out, threshold=0.01, overwrite=True)
    predictor.predict_to(audio, tmp_path / "fresh", threshold=0.01, format="audacity")
    shutil.rmtree(out / ".journal")
    with pytest.raises(InputError, match="may hold your own labels"):
        predictor.predict_to(audio, out, format="audacity", overwrite=True)
    assert results(out) == results(tmp_path / "fresh") | theirs


def test_an_emptied_folder_and_one_without_any_score_are_free(predictor, audio, tmp_path):
    with pytest.raises(InputError, match=r"10\.wav: cannot be decoded"):
        predictor.predict_to(audio / "10.wav", tmp_path / "out")
    predictor.predict_to(audio, tmp_path / "out", threshold=0.9)
    for name in results(tmp_path / "out"):
        (tmp_path / "out" / name).unlink()
    assert predictor.predict_to(audio, tmp_path / "out").scored == 19


def test_a_second_command_on_the_folder_is_refused(predictor, audio, tmp_path):
    def intrude(done, total):
        with pytest.raises(InputError, match="another process is predicting"):
            predictor.predict_to(audio, tmp_path / "out", threshold=0.9, overwrite=True)

    predictor.predict_to(audio, tmp_path / "out", progress=intrude)
    predictor.predict_to(audio, tmp_path / "alone")
    assert results(tmp_path / "out") == results(tmp_path / "alone")


def test_a_journal_without_events_keeps_the_clip_scores(predictor, audio, tmp_path):
    with Journal(predictor, find_recordings(audio), tmp_path / "work", events=False) as journal:
        journal.score()
        parts = list(journal.parts())
    expected = predictor.predict(audio)
    assert [row for part in parts for row in part.scores.tolist()] == expected.scores.tolist()
    assert not any(part.events for part in parts)


@pytest.fixture
def job(tmp_path, monkeypatch):
    """A real run, files of several lengths in several groups, and the results of an unbroken command."""
    monkeypatch.setattr(pipeline, "_GROUP_FILES", 8)
    folder = tmp_path / "job"
    save_run(random_run(name="cnn5-avg", head="frame", window_frames=32), folder / "run")
    (folder / "audio").mkdir()
    for index in range(60):
        wave = tone(list(PITCHES)[index % 3], (0.1, 0.3, 0.3, 0.9)[index % 4], index)
        soundfile.write(folder / "audio" / f"{index:03d}.wav", wave, RATE)
    (folder / "audio" / "030.wav").write_text("not audio")
    (folder / "watched.py").write_text(WATCHED_COMMAND)
    command = ["predict", folder / "run", folder / "audio", "--device", "cpu", "--format", "raven", "--out"]
    assert run_command(*command, folder / "whole") == 0
    assert len(list(folder.rglob("*.part"))) >= 4
    return folder / "watched.py", command, results(folder / "whole")


def logged(path):
    return [line.split() for line in path.read_text().splitlines()]


def test_a_killed_rank_loses_no_work_and_one_process_finishes(job, tmp_path, capsys):
    script, command, expected = job
    leader, killed = run_ranks(2, script, tmp_path / "log", 1, *command, tmp_path / "out")
    assert killed.returncode == -signal.SIGKILL and "another rank has stopped" in leader.stderr
    done = logged(tmp_path / "log")
    assert {rank for _, rank in done} == {"0", "1"} and len(done) < 60 and not results(tmp_path / "out")
    assert run_command(*command, tmp_path / "out") == 0
    assert f"(1 failed, {len(done)} done earlier)" in capsys.readouterr().out
    assert results(tmp_path / "out") == expected


def test_torchrun_finishes_what_a_killed_process_began(job, tmp_path):
    script, command, expected = job
    (killed,) = run_ranks(1, script, tmp_path / "log", 2, *command, tmp_path / "out")
    assert killed.returncode == -signal.SIGKILL
    first = len(logged(tmp_path / "log"))
    ended = torchrun(2, script, tmp_path / "log", -1, *command, tmp_path / "out")
    assert ended.returncode == 0 and ended.stdout.count("Scored 59 of 60 recordings") == 1
    done = logged(tmp_path / "log")
    assert sorted(name for name, _ in done) == [f"{index:03d}.wav" for index in range(60)]
    assert first and {rank for _, rank in done[first:]} == {"0", "1"}
    assert results(tmp_path / "out") == expected
