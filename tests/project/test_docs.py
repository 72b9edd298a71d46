"""The README's and the docs' examples work: each page's `python` and `sh` blocks, in order, in one folder."""

import ast
import re
import shlex
from pathlib import Path

import pytest
import typer

import dcasefast
from dcasefast.cli import app, main
from dcasefast.diagnostics import time_kernels
from dcasefast.models import registry
from dcasefast.training.plan import plan_of
from tests.support import docs_inputs
from tests.support.tiny_runs import thin_models

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# Which positional argument of these functions names what they write.
OUTPUT_POSITION = {"train": 2, "train_task": 2, "extract": 1}
STEPS, BATCH_SIZE = 2, 4


def page_name(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


each_page = pytest.mark.parametrize("page", PAGES, ids=page_name)


@pytest.fixture
def short_training(monkeypatch):
    def short_plan(recipe):
        return plan_of(recipe.replace(steps=STEPS, batch_size=min(recipe.batch_size, BATCH_SIZE)))

    monkeypatch.setattr("dcasefast.training.plan.plan_of", short_plan)
    thin_models(monkeypatch)
    monkeypatch.setattr(registry, "_MODELS", dict(registry._MODELS))  # an example registers a model
    monkeypatch.setattr("dcasefast.training.loop.VALIDATIONS", 1)
    monkeypatch.setattr("dcasefast.training.trainer.draw_curves", lambda *_: None)
    monkeypatch.setattr("dcasefast.training.demo._CLIPS", 16)
    monkeypatch.setattr("dcasefast.diagnostics._TIMED_FRAMES", 32)
    monkeypatch.setattr("dcasefast.diagnostics.time_kernels", lambda device, *_: time_kernels(device, 1, 0))


def blocks(page):
    """Each block's kind and text, after as many empty lines as put it at its place in the page."""
    text = page.read_text()
    return [
        (found[1], "\n" * text.count("\n", 0, found.start(2)) + found[2]) for found in BLOCK.finditer(text)
    ]


def commands(text):
    return list(filter(None, (shlex.split(line, True) for line in text.replace("\\\n", " ").splitlines())))


def make_inputs(words, outputs):
    for path in (path for word in words for path in (word, word.partition("=")[2])):
        if (name := path.partition("/")[0]) not in outputs:
            docs_inputs.make(name)


def run_command(words):
    assert words[0] == "dcasefast", f"{shlex.join(words)} belongs in a `shell` block"
    make_inputs(words, {words[index + 1] for index, word in enumerate(words) if word == "--out"})
    with pytest.raises(SystemExit) as end:
        main(words[1:])
    assert not end.value.code, shlex.join(words)


def run_python(text, page, namespace):
    for statement in ast.parse(text).body:
        nodes, outputs = list(ast.walk(statement)), []
        for call in (node for node in nodes if isinstance(node, ast.Call)):
            outputs += [keyword.value for keyword in call.keywords if keyword.arg == "out"]
            if position := OUTPUT_POSITION.get(ast.unparse(call.func).rpartition(".")[2]):
                outputs += call.args[position : position + 1]
        make_inputs(strings(nodes), strings(outputs))
        exec(compile(ast.Module([statement], []), page, "exec"), namespace)


def strings(nodes):
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if {"python", "sh"} & dict(blocks(page)).keys()],
    ids=page_name,
)
def test_examples_run(page, tmp_path, monkeypatch, short_training):
    monkeypatch.chdir(tmp_path)
    if page.parent.name == "tutorials":  # they must run as written, in an empty folder
        monkeypatch.setattr(docs_inputs, "MAKERS", {})
    namespace = {"__name__": "__main__"}
    for kind, text in blocks(page):
        if kind == "python":
            for module in set(re.findall(r"^(?:import|from) (\w+)", text, re.MULTILINE)):
                pytest.importorskip(module)
            run_python(text, page, namespace)
        elif kind == "sh":
            for words in commands(text):
                run_command(words)


@each_page
def test_every_block_says_whether_it_runs(page):
    assert {kind for kind, _ in blocks(page)} <= {"python", "sh", "shell", "text", "toml", "json"}
    assert not re.findall(r"\n\n    \S.*|\n +```", BLOCK.sub("", page.read_text())), "fence it, at the margin"


@pytest.fixture(scope="module")
def known_commands():
    return typer.main.get_command(app).commands


@each_page
def test_commands_that_are_not_run_have_real_flags(page, known_commands):
    for words in (words for kind, text in blocks(page) if kind == "shell" for words in commands(text)):
        if "dcasefast" in words[:-1]:
            command, *rest = words[words.index("dcasefast") + 1 :]
            options = known_commands[command].params
            flags = {flag for one in options for flag in (*one.opts, *one.secondary_opts)}
            assert {word.partition("=")[0] for word in rest if word.startswith("--")} <= flags


def test_the_table_of_commands_lists_each_one(known_commands):
    text = (ROOT / "docs/reference/commands.md").read_text()
    assert set(re.findall(r"^\| \[`([\w-]+)", text, re.MULTILINE)) == set(known_commands)


def test_the_api_pages_list_every_top_level_name():
    text = "".join(page.read_text() for page in ROOT.glob("docs/reference/api/*.md"))
    assert set(dcasefast.__all__) <= set(re.findall(r"^\| `dcasefast\.(\w+)`", text, re.MULTILINE))


def test_the_index_links_to_every_page():
    text = (ROOT / "docs/index.md").read_text()
    assert {name for name in map(page_name, PAGES) if f"]({name})" not in text} == {"README.md", "index.md"}


@each_page
def test_paths_in_the_repository_exist(page):
    paths = re.findall(r"\b(?:benchmarks|csrc|docs|tests)/[\w./*-]*\w", page.read_text())
    assert not [path for path in paths if "STEM" not in path and not list(ROOT.glob(path))]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=page_name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", BLOCK.sub("", target.read_text()), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], (
                name
            )
