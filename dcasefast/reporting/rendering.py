"""The pages' templates. Jinja escapes every value, so users' names stay text."""

import base64
import functools
import hashlib
import math
from pathlib import Path

import jinja2

from .. import __version__

_TEMPLATES = Path(__file__).parent / "templates"


def template(name: str, script_name: str) -> jinja2.Template:
    """It has its `script`, and the `script_digest` by which the page allows that script and no other."""
    script = (_TEMPLATES / script_name).read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return _environment().get_template(name, globals={"script": script, "script_digest": digest})


def has_title(path: Path, kind: str) -> bool:
    """Whether the file starts as one of our pages of this kind does."""
    with path.open("rb") as file:
        return f" \N{MIDDLE DOT} dcasefast {kind}</title>".encode() in file.read(1 << 13)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["version"] = __version__
    environment.filters |= {
        "number": "{:,}".format,
        "percent": lambda share: "undefined" if math.isnan(share) else f"{share:.1%}",
        "points": lambda points: " ".join(f"{x:g},{y:g}" for x, y in points),
    }
    return environment
