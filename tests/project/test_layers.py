"""The layers of docs/internals/architecture.md import only from those before them."""

import ast
import graphlib
import importlib.util
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "dcasefast"
LAYERS = [
    *("_core", "features", "data", "decoding", "metrics", "ops", "nn", "compat", "models"),
    *("inference", "reporting", "training", "tasks", "cli"),
]


def imports(path):
    package = ".".join(path.parent.relative_to(PACKAGE.parent).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_no_layer_imports_a_later_one_and_the_first_five_no_torch():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)
    for place, layer in enumerate(LAYERS):
        barred = [["dcasefast", later] for later in LAYERS[place + 1 :]] + [["torch"]] * (place < 5)
        for path in (PACKAGE / layer).rglob("*.py"):
            assert not [name for name in imports(path) if name[:1] in barred or name[:2] in barred], path


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def test_imports_form_no_circle():
    """Imports within functions, and those for type checking, count too."""
    paths = {module_name(path): path for path in PACKAGE.rglob("*.py")}
    needs = {}
    for module, path in paths.items():
        names = {".".join(name) if ".".join(name) in paths else ".".join(name[:-1]) for name in imports(path)}
        needs[module] = (names & paths.keys()) - {module}
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(paths)


def test_no_test_module_imports_another():
    for path in (PACKAGE.parent / "tests").rglob("*.py"):
        assert not [name for name in imports(path) if any(part.startswith("test_") for part in name)], path
