"""Options that several commands share."""

import contextlib
import tomllib
from collections.abc import Iterable
from typing import Annotated, Any

from typer import Option

from ..errors import InputError

Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N.  [default: a GPU if there is one]")]
EventFormat = Annotated[
    str,
    Option(
        "--format",
        help="tsv; raven or audacity, which add a label file for each recording; or raven-folder, which adds "
        "one Raven table for all.",
    ),
]
Precision = Annotated[
    str, Option(help="fp32; or fp16 or bf16, to score in 16 bits on a GPU and make the features there too.")
]
Channel = Annotated[
    int | None, Option(help="Read this channel alone, counted from 0, and not the average of them all.")
]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="Replace any setting. It can be repeated.")
]


def parse_overrides(texts: Iterable[str] | None) -> dict[str, Any]:
    return {
        name.replace("-", "_"): _value(text)
        for name, text in parse_pairs(texts or (), "--set NAME=VALUE").items()
    }


def parse_pairs(texts: Iterable[str], form: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        if not name or not value:
            raise InputError(f"expected {form}, got {text!r}")
        if pairs.setdefault(name, value) != value:
            raise InputError(f"{name} is given twice")
    return pairs


def _value(text: str) -> Any:
    """A TOML value, a number such as .5, or else the text itself, which then needs no quotes."""
    words = {"none": None, "true": True, "false": False}
    with contextlib.suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"value = {text}")["value"]
    with contextlib.suppress(ValueError):
        return float(text)
    return words.get(text.lower(), text)
