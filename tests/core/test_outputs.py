"""Output folders and files: whose they are, and who holds them."""

import pickle
import subprocess
import sys

import pytest

from dcasefast import InputError
from dcasefast._core.outputs import OutputExists, OutputFolder, OutputInUse, State, check_output_file


def test_a_folder_is_fresh_then_resumable_then_finished(tmp_path):
    (tmp_path / ".DS_Store").touch()
    folder = OutputFolder(tmp_path, ".mine", last="done.txt")
    with folder.claim("working") as state:
        assert state is State.FRESH
        (tmp_path / "part.txt").touch()
    assert folder.check() is State.RESUMABLE
    (tmp_path / "done.txt").touch()
    assert folder.check() is State.FINISHED


def test_someone_elses_folder_is_refused_and_left_as_it_was(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(OutputExists) as refusal, OutputFolder(tmp_path, ".mine").claim("working"):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    # The leader sends its error to the other ranks.
    assert pickle.loads(pickle.dumps(refusal.value)).cause == f"{tmp_path} holds other files"
    with pytest.raises(InputError, match="is a file"):
        OutputFolder(tmp_path / "notes.txt").check()


def test_the_lock_holds_until_its_process_is_killed(tmp_path):
    script = (
        "import sys; from dcasefast._core.outputs import OutputFolder\n"
        "with OutputFolder(sys.argv[1]).claim('working'): print(flush=True); input()"
    )
    command = [sys.executable, "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(OutputInUse, match="is working"), OutputFolder(tmp_path).claim("working"):
            pass
        holder.kill()
    with OutputFolder(tmp_path).claim("working") as state:
        assert state is State.FRESH


def test_a_file_is_replaced_only_when_asked_and_ours(tmp_path):
    path = tmp_path / "out.txt"
    check_output_file(path, False)
    path.write_text("text")
    check_output_file(path, True, lambda _: True)
    with pytest.raises(OutputExists, match="overwrite=True"):
        check_output_file(path, False)
    with pytest.raises(OutputExists, match="never replaced"):
        check_output_file(path, True, lambda _: False)
    with pytest.raises(InputError, match="is a folder"):
        check_output_file(tmp_path, True)


@pytest.mark.parametrize(
    ("name", "cause"), [("table.md", "was edited"), ("parts/mine.zip", "never replaced")]
)
def test_a_later_run_rewrites_only_what_an_earlier_one_left(tmp_path, name, cause):
    folder = OutputFolder(tmp_path, ".mine")
    for text in ("first", "second"):
        with folder.claim("working"), folder.rewriting("table.md", "parts"):
            (tmp_path / "parts").mkdir(exist_ok=True)
            for path in ("table.md", "parts/1.txt"):
                (tmp_path / path).write_text(text)
        (tmp_path / "parts/.DS_Store").touch()
    (tmp_path / name).write_text("the user's")
    with pytest.raises(OutputExists, match=f"{name}.*{cause}"), folder.rewriting("table.md", "parts"):
        pass


def test_what_a_killed_job_was_writing_is_its_own(tmp_path):
    script = (
        "import os, sys; from dcasefast._core.outputs import OutputFolder\n"
        "folder = OutputFolder(sys.argv[1], '.mine')\n"
        "with folder.claim('working'), folder.rewriting('a.txt'):\n"
        "    (folder.path / 'a.txt').touch(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    (tmp_path / "b.txt").touch()
    with pytest.raises(OutputExists, match=r"b\.txt"):
        OutputFolder(tmp_path).check_own("a.txt", "b.txt")
