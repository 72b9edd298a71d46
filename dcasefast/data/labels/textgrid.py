"""Praat's TextGrids, in its long and short text forms. An interval or a point with a text is an event."""

import codecs
import re
from typing import Any

from ...errors import option
from ..problems import FileError
from ..sheets import read_text
from .cells import labels_in
from .rows import LabelFile, Row
from .source import LabelSource

SUFFIX = ".textgrid"
_START = re.compile(r'\s*File type ?= ?"ooTextFile( short)?"\s+(Object class ?= ?)?"TextGrid"')
_TIER_COUNT = re.compile(r"<exists>\s+(?:size ?= ?)?(\d+)")
# After a tier's class come its name, its start, its end and its number of entries.
_ENTRY_COUNT = re.compile(r'"(?:Interval|Text)Tier" *\n(?:.*\n){3}\D*(\d+)')
_EXPONENT = re.compile(r"(?<== )\d[\d.]*e-\d+(?= *$)", re.MULTILINE)
_NEGATIVE_TIME = re.compile(r"^ *((xm..|number) ?= ?)?-[0.]*[1-9][\d.]* *$", re.MULTILINE)


def recognises(source: LabelSource) -> bool:
    return source.path.suffix.lower() == SUFFIX or bool(_START.match(source.text))


def read(source: LabelSource) -> LabelFile:
    rows = []
    for tier in _chosen(source, _tiers(source)):
        for *times, text in tier["entries"]:
            if labels := labels_in(text, several=False):
                rows.append(Row(source.path, None, "", labels, float(times[0]), float(times[-1])))
    for row in rows:
        if not row.onset <= row.offset:
            raise FileError(source.path, f"an interval ends at {row.offset:g} s, before it starts")
    return LabelFile(source.path, "TextGrid", True, rows or [Row(source.path, None, "")])


def _text(source: LabelSource) -> str:
    """Praat writes UTF-16 as soon as a label is not ASCII."""
    try:
        with open(source.path, "rb") as file:
            start = file.read(12)
    except OSError as error:
        raise FileError(source.path, str(error.strerror)) from error
    if start.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF16_LE)):
        return read_text(source.path, "utf-16")
    return "" if start == b"ooBinaryFile" else source.text


def _tiers(source: LabelSource) -> list[dict[str, Any]]:
    from praatio.utilities import errors, textgrid_io

    path, text = source.path, _text(source)
    if not _START.match(text):
        raise FileError(path, "is not a TextGrid in text form; in Praat, use 'Save as text file'")
    # praatio takes no exponent, drops minus signs, and stops without a word where a file is cut off.
    text = _EXPONENT.sub(lambda found: f"{float(found[0]):.20f}", text.strip()) + "\n"
    try:
        grid = textgrid_io.parseTextgridStr(text, includeEmptyIntervals=True)
        times = [float(time) for tier in grid["tiers"] for entry in tier["entries"] for time in entry[:-1]]
    except (errors.PraatioException, ValueError, IndexError) as error:
        raise FileError(path, "is damaged or cut off; open it in Praat, and save it again") from error
    counts = [len(grid["tiers"]), *(len(tier["entries"]) for tier in grid["tiers"])]
    if counts != list(map(int, _TIER_COUNT.findall(text) + _ENTRY_COUNT.findall(text))):
        raise FileError(path, "is damaged or cut off: it does not have as many entries as it says")
    if grid["xmin"] or _NEGATIVE_TIME.search(text) or min(times, default=0) < 0:
        cause = "does not start at 0 s, so its times may not count from the recording's start"
        raise FileError(path, f"{cause}; in Praat, use 'Shift times to' 0")
    for tier in grid["tiers"]:
        if tier["class"] == "TextTier" and "points [" in text:  # praatio leaves these quotes doubled
            tier["entries"] = [
                point._replace(label=point.label.replace('""', '"')) for point in tier["entries"]
            ]
    return grid["tiers"]


def _chosen(source: LabelSource, tiers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The tier that the user named, or the only one with any text."""
    if (wanted := source.options.title("label")) is not None:
        named = [tier for tier in tiers if tier["name"].casefold() == wanted.casefold()]
        if named or wanted == "all":
            return named or tiers
        raise FileError(source.path, f"has no tier {wanted!r}; it has {_names(tiers)}")
    filled = [tier for tier in tiers if any(entry.label for entry in tier["entries"])]
    if len(filled) > 1:
        one, every = (option("columns", {"label": name}) for name in (filled[0]["name"], "all"))
        raise FileError(
            source.path, f"has the tiers {_names(filled)}; choose one as in {one}, or pass {every}"
        )
    return filled


def _names(tiers: list[dict[str, Any]]) -> str:
    return f"{', '.join(repr(tier['name']) for tier in tiers):.200}"
