"""Call keys. `3.2` is a model's call, `c4` a step, and `3.2.1` or `3.2.[name]` a call inside."""

from collections.abc import Iterator


def outer_key(key: str) -> str:
    """The key of the call that an inner call was made in."""
    separator = ".[" if key.endswith("]") else "."
    return key.rpartition(separator)[0]


def outer_keys(key: str) -> Iterator[str]:
    """The keys that the calls around this one can have, from the inside out."""
    while key := key.rpartition(".")[0]:
        yield key


def call_order(key: str) -> list[tuple[int, str]]:
    """Sorts keys in the order in which their calls were asked for."""
    return [(len(part), part) for part in key.split(".")]
