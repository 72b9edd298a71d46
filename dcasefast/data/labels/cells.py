"""Class names and times, as people write them in a cell."""

import ast
import functools
import math
import re
import unicodedata
from collections.abc import Collection, Sequence

from ..._core.tables import text_from_cell

_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?) ?s?", re.IGNORECASE)
_THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2},\d{3}(?!\d)")
_SWAPPED_MARKS = str.maketrans(",.", ".,")
_ARABIC_MARKS = str.maketrans("\N{ARABIC DECIMAL SEPARATOR}", ".", "\N{ARABIC THOUSANDS SEPARATOR}")
# pandas writes a list, a set, a tuple or an array as Python prints it: ['dog', 'cat'] or ['dog' 'cat'].
_QUOTED = r"""'(?:[^'\\\n\0]|\\['"\\]|\\u[0-9a-f]{4})*'|"(?:[^"\\\n\0]|\\['"\\]|\\u[0-9a-f]{4})*\""""
_QUOTED_LIST = re.compile(rf"[\[({{]\s*(?:(?:{_QUOTED})[,\s]*)*[\])}}]")
_MAPPING = re.compile(rf"\[?\{{\s*({_QUOTED})\s*:")


@functools.lru_cache(1 << 14)
def labels_in(cell: str, several: bool) -> tuple[str, ...]:
    cell = unicodedata.normalize("NFC", text_from_cell(cell))
    names = [cell]
    if several and _QUOTED_LIST.fullmatch(cell):
        names = [ast.literal_eval(name) for name in re.findall(_QUOTED, cell)]
    elif several:
        names = re.split("[,;|\n\u2028]", cell[1:-1] if cell.startswith("[") and cell.endswith("]") else cell)
    return tuple(" ".join(name.split()) for name in names if name.strip())


def why_no_class(name: str, classes: Collection[str], was_split: bool) -> str:
    """Why a label cannot be a class's name, if it cannot. A cell of tags `was_split` into labels."""
    if re.search(r"[\x00-\x1f]", name):
        return "holds a control character"
    if is_spreadsheet_error(name):
        return "is a spreadsheet's error"
    was_cut = was_split and _open_brackets(name) > 0 and any(_open_brackets(other) < 0 for other in classes)
    if _MAPPING.match(name) or was_cut:
        return "is only a part of its cell; write plain names, or a quoted list such as ['a, b', 'c']"
    parts = labels_in(name, several=True)
    is_list = _QUOTED_LIST.fullmatch(name) or (len(parts) > 1 and all(part in classes for part in parts))
    if is_list and not was_split:
        return "is a list of labels; give each label of an event a row of its own"
    return ""


def _open_brackets(name: str) -> int:
    return sum(map(name.count, "([{")) - sum(map(name.count, ")]}"))


def is_spreadsheet_error(cell: str) -> bool:
    return bool(re.fullmatch(r"#(N/A|(NAME|REF|VALUE|DIV/0|NUM|NULL|SPILL|CALC)[?!])|Err:\d{3}|#{3,}", cell))


def label_key(name: str) -> str:
    """What the spellings of one class share. Single letters name birdsong syllables, where a and A differ."""
    key = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").rstrip(".")
    return key if len(name) > 1 else name


def group_name(text: str) -> str:
    """Two spellings of one site would let it into two folds."""
    return " ".join(label_key(text).casefold().split())


class Numbers:
    """Reads the numbers of one file. Its `texts` tell decimal commas from thousands."""

    def __init__(self, texts: Sequence[str], separator: str) -> None:
        with_comma = [text for text in texts if "," in text]
        # In 1,234.5 and 1.234,5 the later mark is the decimal one.
        both = next((text for text in with_comma if "." in text), "")
        with_point = [text.translate(_SWAPPED_MARKS) for text in texts if "." in text] if with_comma else []
        # Beside 0,5 the point in 1.234 may mark thousands.
        self._swaps_marks = both.rfind(",") > both.rfind(".") or (
            bool(with_point) and all(map(_THOUSANDS_OR_DECIMALS.fullmatch, with_point))
        )
        self._groups_thousands = bool(both)
        self._commas_are_decimal = (
            bool(with_comma)
            and not with_point
            and (
                separator == ";"
                or not all(map(_THOUSANDS_OR_DECIMALS.fullmatch, with_comma))
                or not any(text.isdecimal() and text.strip("0") for text in texts)
            )
        )

    def _with_point(self, text: str) -> str:
        number = unicodedata.normalize("NFKC", text).translate(_ARABIC_MARKS)
        if self._swaps_marks:
            number = number.translate(_SWAPPED_MARKS)
        if "." not in number and (self._commas_are_decimal or not _THOUSANDS_OR_DECIMALS.match(number)):
            number = number.replace(",", ".")
        elif "." not in number and self._groups_thousands:
            number += "."
        if re.fullmatch(r"[1-9]\d{0,2}(([,'\u2019\s]\d{3})+\.\d*|(['\u2019\s]\d{3})+)", number):
            number = re.sub(r"[,'\u2019\s]", "", number)
        return number

    def read(self, text: str) -> float:
        """A number from 0 up, or h:mm:ss as seconds. NaN for anything else."""
        if not self._swaps_marks and "_" not in text:
            try:
                value = float(text.replace(",", ".") if self._commas_are_decimal else text)
            except ValueError:
                pass
            else:
                return abs(value) if 0 <= value < math.inf else math.nan
        if text and (match := _TIME.fullmatch(self._with_point(text))):
            hours, minutes, seconds = (float(part or 0) for part in match.groups())
            if math.isfinite(total := 3600 * hours + 60 * minutes + seconds):
                return total
        return math.nan

    def signed(self, text: str) -> float:
        """Any number, such as a score or an angle. NaN for anything else."""
        sign = "-" if text.startswith(("-", "\N{MINUS SIGN}")) else ""
        try:
            return float(sign + self._with_point(text[len(sign) :]))
        except ValueError:
            return math.nan

    def why_no_event(self, onset: str, offset: str) -> str:
        """The cause, for two times that do not satisfy `onset <= offset`."""
        for text in (onset, offset):
            if math.isnan(self.read(text)):
                if _THOUSANDS_OR_DECIMALS.fullmatch(self._with_point(text)):
                    return f"{text!r} is ambiguous: in this file the mark may stand for decimals or thousands"
                return f"{text!r:.40} is not a time; write seconds from the start of the file, such as 1.5"
        return f"the event ends at {self.read(offset):g} s, before it starts at {self.read(onset):g} s"
