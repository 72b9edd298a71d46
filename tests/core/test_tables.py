"""Any name is one cell that stays text, and reads back as it was."""

import os
import re

from hypothesis import given, settings
from hypothesis import strategies as st

from dcasefast._core.tables import path_cell, path_from_cell, text_cell, text_from_cell

PIECES = [
    *(bytes([byte]) for byte in b" \t\n\r\"'=+-@,;%\\.a1\x1b\xb9\xff"),
    b"file:",
    b"%09",
    "é\u2028".encode(),
]
NAMES = st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map(lambda own: os.fsdecode(b"".join(own)))


@given(NAMES)
@settings(max_examples=500, derandomize=True, deadline=None)
def test_a_path_reads_back_from_a_stripped_line_of_utf8(name):
    cell = path_cell(name)
    assert path_from_cell(cell.encode().decode().strip()) == name
    assert len(cell.splitlines()) == 1 and "\t" not in cell
    if not re.fullmatch(r"[-+][\d.]*", cell):
        assert not any(part.lstrip().startswith(tuple("=+-@")) for part in re.split("[,;]", cell))


def test_ordinary_names_and_peoples_own_cells_are_left_alone():
    for name in ("site 1/é, 50%.wav", "a%09b.wav", "a-b.wav"):
        assert path_cell(name) == path_from_cell(name) == name
    assert [path_from_cell(cell) for cell in ("file:1.wav", "./a.wav")] == ["file:1.wav", "./a.wav"]
    assert path_cell("a\tb.wav") == "file:a%09b.wav" and path_cell("=a.wav") == "./=a.wav"


def test_a_class_reads_back():
    for name in ("=a", "'=a", "-5", "'-5", "it's", os.fsdecode(b"\xb9\xb7")):
        assert text_from_cell(text_cell(name).encode(errors="backslashreplace").decode()) == name
