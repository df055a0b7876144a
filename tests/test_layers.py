"""Imports run one way, and built-in plugins use only what any plugin can use."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    "_values records",
    "_schema",
    "_journal",
    "_nodes",
    "_lanes",
    "_host",
    "_api kit __init__",
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names.split()}
NOT_IN_THE_CORE = {"anthropic", "openai", "zmq", "sqlite3", "jinja2", "click", "mcp", "xllamacpp"}
PACKAGE = ROOT / "core" / "olane"
CORE = sorted(
    path.relative_to(PACKAGE) for glob in ("*.py", "_*/*.py") for path in PACKAGE.glob(glob)
)
PLUGINS = [*(ROOT / "plugins" / "builtin").rglob("*.py"), *ROOT.glob("plugins/olane-*/src/**/*.py")]


def imports(node):
    """What a module imports when it runs, as dotted names."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    for_checkers = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if for_checkers else ast.iter_child_nodes(node):
        yield from imports(child)


def imports_of(path):
    return set(imports(ast.parse(path.read_bytes())))


@pytest.mark.parametrize("path", CORE, ids=str)
def test_the_core_imports_only_downwards_and_no_plugin_or_engine(path):
    found, rank = imports_of(PACKAGE / path), RANK[path.parts[0].removesuffix(".py")]
    own = {name.split(".")[1] for name in found if name.startswith("olane.")}
    assert {name for name in own if RANK.get(name, len(LAYERS)) > rank} == set()
    assert {name.partition(".")[0] for name in found} & NOT_IN_THE_CORE == set()


def test_plugins_import_no_private_name_but_their_own():
    faults = []
    for path in PLUGINS:
        parts = path.relative_to(ROOT / "plugins").parts
        own = f"olane.plugins.{parts[1]}." if parts[0] == "builtin" else "nothing"
        private = (name for name in imports_of(path) if re.match(r"olane(\.\w+)*\._(?!_)", name))
        faults += [
            f"{path.relative_to(ROOT)}: {name}" for name in private if not name.startswith(own)
        ]
    assert len(PLUGINS) > 50
    assert faults == []
