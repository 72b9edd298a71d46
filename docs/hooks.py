"""MkDocs hooks that fill in the reference pages from the source, so that they cannot go out of date."""

import pkgutil
import re

import typer
from typer.testing import CliRunner

from dcasefast.cli import app

API_ROW = re.compile(r"^\| `(dcasefast\.[\w.]+)`", re.MULTILINE)


def on_page_markdown(markdown: str, **_: object) -> str:
    text, found, _rest = markdown.partition("<!-- help:")
    if found:
        return text + command_help()
    text, found, _rest = markdown.partition("<!-- docstrings:")
    if found:
        linked = API_ROW.sub(lambda row: f"| [`{row[1]}`][{definition(row[1])}]", text)
        return linked + "".join(map(docstring, API_ROW.findall(text)))
    return markdown


def command_help() -> str:
    sections = []
    for name in typer.main.get_command(app).commands:
        result = CliRunner().invoke(
            app, [name, "--help"], prog_name="dcasefast", catch_exceptions=False, terminal_width=88
        )
        sections.append(f"## {name}\n\n```text\n{result.output}```\n\n")
    return "".join(sections)


def definition(name: str) -> str:
    """Where a public name is defined. The package resolves names lazily, which mkdocstrings cannot follow."""
    value = pkgutil.resolve_name(name)
    return f"{value.__module__}.{value.__qualname__}"


def docstring(name: str) -> str:
    label = name.rpartition(".")[2]
    return f"::: {definition(name)}\n    options:\n      heading: {name}\n      toc_label: {label}\n\n"
