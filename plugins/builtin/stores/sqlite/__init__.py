"""The store `sqlite:///FILE`. Plain `sqlite:` is the file in `OLANE_HOME`."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from olane import ErrorCode, StoreError, hookimpl
from olane.kit import Default, Store, home


def file_of(url: str) -> Path | None:
    """The file that a URL names. None for plain `sqlite:`."""
    rest = url.partition(":")[2]
    name = rest.removeprefix("//").removeprefix("/") if rest.startswith("//") else rest
    if name == ":memory:":
        raise StoreError("For a store in memory, write memory:", ErrorCode.NOT_CONFIGURED)
    return Path(name).expanduser() if name else None


def _from_url(url: str) -> Store:
    from olane.plugins.stores.sqlite.store import SqliteStore

    if path := file_of(url):
        return SqliteStore(path)
    try:
        home().mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StoreError(f"OLANE_HOME cannot be made: {error}", ErrorCode.NOT_CONFIGURED) from error
    return SqliteStore(home() / "lanes.db")


@hookimpl
def olane_stores() -> Mapping[str, Callable[[str], Store]]:
    return {"sqlite": _from_url}


@hookimpl
def olane_defaults() -> Iterable[Default]:
    return [Default("store", "sqlite:", rank=10)]
