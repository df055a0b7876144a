"""Imports run one way, and built-in plugins use only what any plugin can use."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A room may import itself and those before it, so there is no circle between rooms.
ROOMS = ["records", "_values", "_schema", "_journal", "_nodes", "_engine", "_lanes", "_host"]
ROOMS += ["_api", "kit", "__init__"]
NOT_IN_THE_CORE = {"anthropic", "openai", "zmq", "sqlite3", "jinja2", "click", "mcp", "xllamacpp"}
PLUGIN_NAMES = re.compile(r"anthropic|openai|sqlite|llama|postgres|zeromq|jinja", re.IGNORECASE)
THE_WORLD = {
    "time",
    "random",
    "secrets",
    "threading",
    "uuid.uuid4",
    "concurrent.futures.ThreadPoolExecutor",
}
PACKAGE = ROOT / "core" / "olane"
CORE = sorted(
    path.relative_to(PACKAGE) for glob in ("*.py", "_*/*.py") for path in PACKAGE.glob(glob)
)
PLUGINS = [
    *(ROOT / "plugins" / "builtin").rglob("*.py"),
    *(ROOT / "plugins" / "testing").rglob("*.py"),
    *ROOT.glob("plugins/olane-*/src/**/*.py"),
]


def imports_in(source):
    """All that a module imports, as dotted names: in functions and for type checkers too."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "write imports in full"
            found.update(f"{node.module}.{alias.name}" for alias in node.names)
    return found


def rooms_above(room, source):
    imported = {name.split(".")[1] for name in imports_in(source) if name.startswith("olane.")}
    return imported - set(ROOMS[: ROOMS.index(room) + 1])


def test_an_import_for_type_checkers_counts():
    source = "if TYPE_CHECKING:\n    from olane._lanes.lane import Lane\n"
    assert (rooms_above("_engine", source), rooms_above("_host", source)) == ({"_lanes"}, set())


@pytest.mark.parametrize("path", CORE, ids=str)
def test_the_core_imports_only_downwards_and_knows_no_plugin(path):
    source = (PACKAGE / path).read_text(encoding="utf-8")
    assert rooms_above(path.parts[0].removesuffix(".py"), source) == set()
    assert {name.partition(".")[0] for name in imports_in(source)} & NOT_IN_THE_CORE == set()
    assert PLUGIN_NAMES.findall(source) == []


def test_time_randomness_and_threads_come_through_one_seam():
    users = set()
    for path in CORE:
        imported = imports_in((PACKAGE / path).read_bytes())
        if (
            THE_WORLD & (imported | {name.partition(".")[0] for name in imported})
            or "uuid" in imported
        ):
            users.add(path.as_posix())
    # `olane.run` makes a thread for its own event loop, and a UUID can be a tool's parameter.
    assert users == {"_values/world.py", "_host/run.py", "_schema/hints.py"}


def test_plugins_import_no_private_name_but_their_own():
    faults = []
    for path in PLUGINS:
        kind, name, *_ = path.relative_to(ROOT / "plugins").parts
        own = {"builtin": f"olane.plugins.{name}.", "testing": "olane.testing."}.get(
            kind, "nothing"
        )
        imported = imports_in(path.read_bytes())
        private = [each for each in imported if re.match(r"olane(\.\w+)*\._(?!_)", each)]
        faults += [
            f"{path.relative_to(ROOT)}: {each}" for each in private if not each.startswith(own)
        ]
    assert len(PLUGINS) > 50
    assert faults == []
