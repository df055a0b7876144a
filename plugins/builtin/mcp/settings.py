"""Reading the JSON files in which people set up MCP servers. The broker's installer uses it too."""

from typing import Any


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`. By default the last of two equal keys would win in silence."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is there twice. Remove or rename one.")
        found[key] = value
    return found
