"""Ranking tools for a query, with SQLite's full-text search."""

import sqlite3
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from olane.kit import Tool
from olane.plugins.capabilities._words import words
from olane.plugins.stores.sqlite.forks import ForkLock

_WEIGHTS = "2.0, 1.0, 0.5, 0.5"  # name, description, parameters, node
_LONGEST_QUERY = 64


class ToolIndex:
    def __init__(self, tools: Mapping[tuple[str, str], Tool], nodes: Mapping[str, str]) -> None:
        self._tools = list(tools.items())
        self._fork_lock = ForkLock()
        with self._fork_lock:
            self._db = sqlite3.connect(":memory:", check_same_thread=False)
            weakref.finalize(self, _close, self._db, self._fork_lock)
            self._fill(nodes)

    def _fill(self, nodes: Mapping[str, str]) -> None:
        self._db.execute(
            "CREATE VIRTUAL TABLE tools USING fts5"
            " (a, b, c, d, content='', tokenize='porter unicode61')"
        )
        for number, ((address, name), tool) in enumerate(self._tools):
            signature = tool.signature
            texts = (
                name,
                signature.description,
                " ".join(_prose(signature.parameters.schema)),
                f"{address[4:]} {nodes[address]}",
            )
            row = (" ".join(words(text)) for text in texts)
            self._db.execute(
                "INSERT INTO tools (rowid, a, b, c, d) VALUES (?, ?, ?, ?, ?)", (number, *row)
            )
        self._db.commit()

    def best(self, query: str, limit: int) -> list[tuple[tuple[str, str], Tool]]:
        # A word has only letters and digits, so in quotes it cannot be taken for syntax.
        terms = list(dict.fromkeys(words(query[:10_000])))[:_LONGEST_QUERY]
        sql = (
            f"SELECT rowid FROM tools WHERE tools MATCH ? ORDER BY bm25(tools, {_WEIGHTS}) LIMIT ?"
        )
        if not terms:
            return []
        with self._fork_lock:
            rows = self._db.execute(sql, (" OR ".join(f'"{term}"' for term in terms), limit))
            return [self._tools[number] for (number,) in rows]


def _close(db: sqlite3.Connection, fork_lock: ForkLock) -> None:
    with fork_lock:
        db.close()


def _prose(schema: Any) -> Iterator[str]:
    """The names, descriptions and choices in a schema."""
    if isinstance(schema, dict):
        yield from (
            text
            for text in (schema.get("description"), *schema.get("enum", ()))
            if isinstance(text, str)
        )
        for name, part in schema.get("properties", {}).items():
            yield name
            yield from _prose(part)
        yield from _prose(schema.get("items"))
