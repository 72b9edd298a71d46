"""Versioned JSON."""

import pytest

from dcasefast import InputError
from dcasefast._core.formats import Format

DOUBLED = Format("thing", 3, {1: lambda old: {"size": 2 * old["half"]}}, {"size": int})


def test_each_version_reads_as_the_current_one(tmp_path):
    for version, content in [(1, {"half": 2}), (2, {"size": 4}), (3, {"size": 4})]:
        Format("thing", version).write(tmp_path / "a.json", content)
        assert DOUBLED.read(tmp_path / "a.json") == {"format": "thing", "version": 3, "size": 4}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format": "thi', "is damaged"),
        ("[]", "is not a thing file"),
        ('{"format": "thing", "version": 4}', "has format version 4"),
        ('{"format": "thing", "version": 1}', "lacks the field 'half'"),
        ('{"format": "thing", "version": 3, "size": null}', "'size' cannot be None"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(text, cause):
    with pytest.raises(InputError, match=f"a.json.*{cause}"):
        DOUBLED.parse(text, "a.json")
