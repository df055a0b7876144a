"""Keeping a server's secrets out of all that comes back from it."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASS|PWD?$|PIN$|CREDENTIAL|AUTH|COOKIE", re.IGNORECASE)
# A value such as "1" or "true" is in too much honest text to be replaced there.
_SHORTEST, _SHORTEST_UNDER_A_SECRET_NAME = 8, 4
_INNER_SECRET = re.compile(r"^(?:bearer|basic|token) +(\S+)$|://[^/\s:@]*:([^/\s@]+)@", re.I)
_SDK_LOGGERS = (
    "client",
    "httpx2",
    "mcp.client.sse",
    "mcp.client.streamable_http",
    "mcp.shared.jsonrpc_dispatcher",
)


class Secrets:
    """Replaces each value with its name in brackets."""

    def __init__(self, named: Iterable[tuple[str, str]]) -> None:
        self._names = {
            spelling: f"[{name}]"
            for name, value in named
            for part in _parts(name, value)
            for spelling in _spellings(part)
        }
        longest_first = sorted(self._names, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)))

    def __bool__(self) -> bool:
        return bool(self._names)

    def are_in(self, data: bytes) -> bool:
        return any(each.encode(errors="surrogateescape") in data for each in self._names)

    def hide(self, value: Any) -> Any:
        """Text, or any JSON value, without the secrets."""
        if not self._names:
            return value
        if isinstance(value, str):
            return self._pattern.sub(lambda found: self._names[found[0]], value)
        if isinstance(value, list):
            return [self.hide(item) for item in value]
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return self._names.get(str(value), value) if type(value) is int else value

    def hide_in_schema(self, schema: Any) -> Any:
        """Keywords stay, so that `"SSL": "required"` does not change what a schema means."""
        if isinstance(schema, list):
            return [self.hide_in_schema(item) for item in schema]
        if not isinstance(schema, dict):
            return self.hide(schema) if isinstance(schema, str) else schema
        return {
            key: item if key in ("required", "$ref") else self.hide_in_schema(item)
            for key, item in schema.items()
        }

    @contextmanager
    def hidden_in_logs(self) -> Iterator[None]:
        """The SDK logs what a server sends, and a server may repeat what it was given."""
        loggers = [logging.getLogger(name) for name in _SDK_LOGGERS if self._names]
        for logger in loggers:
            logger.addFilter(self._clean)
        try:
            yield
        finally:
            for logger in loggers:
                logger.removeFilter(self._clean)

    def _clean(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self.hide(record.getMessage()), ()
        if record.exc_info and record.exc_info[0]:
            # A parser's error quotes a piece of its input, and half a secret would not be found.
            record.msg, record.exc_info = f"{record.msg} ({record.exc_info[0].__name__})", None
        return True


def _parts(name: str, value: str) -> Iterator[str]:
    shortest = _SHORTEST_UNDER_A_SECRET_NAME if SECRET_NAME.search(name) else _SHORTEST
    if len(value := value.strip()) >= shortest and value.lower() not in ("true", "false"):
        yield value
    yield from (line for line in map(str.strip, value.splitlines()) if len(line) >= _SHORTEST)
    for found in _INNER_SECRET.finditer(value):
        if len(inner := found[1] or found[2]) >= _SHORTEST_UNDER_A_SECRET_NAME:
            yield inner


def _spellings(value: str) -> set[str]:
    escaped = (json.dumps(value), json.dumps(value, ensure_ascii=False), repr(value))
    return {value, quote(value, safe="", errors="replace"), *(text[1:-1] for text in escaped)}
