"""Telling whether a plugin has a policy or middleware, without importing it."""

from collections.abc import Iterator
from importlib.metadata import EntryPoint
from importlib.util import find_spec
from pathlib import Path

GUARD_HOOKS = ("olane_policy", "olane_middleware")


def may_be_a_guard(entry: EntryPoint) -> bool:
    """No host opens without such a plugin, since lanes would then run unchecked."""
    if entry.name.startswith(("policy.", "middleware.")):
        return True
    if entry.module.startswith("olane."):
        return False  # ours are named for what they are
    try:
        sources = [path.read_bytes() for path in _source_files(entry.module.partition(".")[0])]
    except (ImportError, OSError, ValueError):
        return True
    return not sources or any(hook.encode() in text for hook in GUARD_HOOKS for text in sources)


def _source_files(package: str) -> Iterator[Path]:
    spec = find_spec(package)
    if spec and spec.submodule_search_locations:
        for folder in spec.submodule_search_locations:
            yield from Path(folder).rglob("*.py")
    elif spec and spec.origin:
        yield Path(spec.origin)
