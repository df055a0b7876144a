"""The store `postgresql://USER:PASSWORD@HOST/DATABASE`."""

from collections.abc import Callable, Mapping

from olane import hookimpl
from olane.kit import Store


def _from_url(url: str) -> Store:
    from olane_store_postgres.store import PostgresStore

    return PostgresStore(url)


@hookimpl
def olane_stores() -> Mapping[str, Callable[[str], Store]]:
    return {"postgresql": _from_url, "postgres": _from_url}
