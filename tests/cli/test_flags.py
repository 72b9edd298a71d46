"""Messages name keywords in Python, and flags in a command."""

import pytest

import dcasefast
from dcasefast.cli.flags import as_flag
from tests.support.command_line import run_command
from tests.support.tones import write_tones


@pytest.mark.parametrize(
    ("keyword", "value", "text"),
    [
        ("overwrite", True, "--overwrite"),
        ("report", False, "--no-report"),
        ("group_by", None, "--group-by"),
        ("group_by", r"site(\d+)", r"--group-by 'site(\d+)'"),
        ("columns", {"onset": "Begin Time"}, "--column 'onset=Begin Time'"),
        ("tagger_folds", 0, "--set tagger_folds=0"),
    ],
)
def test_a_keyword_is_spelled_as_a_shell_takes_it(keyword, value, text):
    assert as_flag(keyword, value, {"--overwrite", "--report", "--group-by", "--column", "--set"}) == text


def test_each_caller_is_told_in_its_own_terms(tmp_path):
    audio, sheet = write_tones(tmp_path)
    flags = ["--labels", sheet, "--valid-fold", 1, "--folds", 3, "--out", tmp_path / "run"]
    assert run_command("train", audio, *flags).startswith("error: --folds needs")
    with pytest.raises(dcasefast.InputError, match=r"^folds needs"):
        dcasefast.train(audio, sheet, tmp_path / "run", valid_fold=1, folds=3)
