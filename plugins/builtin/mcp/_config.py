"""The `mcpServers` file. An error names a line or a key, and never quotes a value."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import parse_qsl, urlsplit

from attrs import field, frozen

from olane import Address, ErrorCode, OlaneError
from olane.kit import did_you_mean, logger
from olane.plugins.mcp._secrets import SECRET_NAME, Secrets
from olane.plugins.mcp.settings import without_repeats

_HOW_TO_CONNECT = "type", "command", "args", "env", "cwd", "url", "headers"
_KEYS = (
    *_HOW_TO_CONNECT,
    *("disabled", "description", "timeoutSeconds", "startupSeconds", "notSecret"),
)
_SPELLINGS = {key.lower(): key for key in _KEYS} | {
    "serverurl": "url",
    "httpurl": "url",
    "transport": "type",
    "transporttype": "type",
}
_TYPES = {"stdio": "stdio", "http": "http", "streamablehttp": "http", "sse": "sse"}
_VARIABLE = re.compile(r"\$\{(?:env:)?([^{}]*?)(?::-([^{}]*))?\}")
_STRING = r'("(?:[^"\\\n]|\\.)*+"?)'
_COMMENT = re.compile(_STRING + r"|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_LAST_COMMA = re.compile(_STRING + r"|,(?=\s*[}\]])")


@frozen(kw_only=True, repr=False)
class ServerConfig:
    name: str
    address: str
    type: str
    command: str
    args: list[str]
    env: dict[str, str]
    cwd: str
    url: str
    headers: dict[str, str]
    description: str
    timeout: float
    startup: float
    secrets: Secrets = field(eq=False)


def read_config(source: str | os.PathLike[str] | Mapping[str, Any]) -> list[ServerConfig]:
    label = "The MCP settings" if isinstance(source, Mapping) else os.fspath(source)
    try:
        return _servers(source if isinstance(source, Mapping) else _parse(Path(source)), label)
    except json.JSONDecodeError as error:
        problem = f", line {error.lineno}, column {error.colno}: this is not JSON. {error.msg}."
    except UnicodeDecodeError as error:
        problem = f" is not UTF-8 (byte {error.start}). Save it as UTF-8."
    except OSError as error:
        problem = f" cannot be read: {error.strerror}."
    except (ValueError, RecursionError) as error:
        problem = f": {error}"
    raise OlaneError(label + problem, ErrorCode.NOT_CONFIGURED)


def _parse(path: Path) -> Any:
    data = path.expanduser().read_bytes()
    text = data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    # Editors allow comments and last commas in this file. Spaces keep each position as it was.
    for pattern in (_COMMENT, _LAST_COMMA):
        text = pattern.sub(lambda found: found[1] or re.sub(r"[^\n]", " ", found[0]), text)
    # Numbers stay as they were written: an argument of 1.10 is not 1.1.
    return json.loads(text, object_pairs_hook=without_repeats, parse_float=str, parse_constant=str)


def _folded(word: object) -> str:
    return re.sub(r"[-_\s]", "", str(word)).lower()


def _servers(whole: Any, label: str) -> list[ServerConfig]:
    keys = list(whole) if isinstance(whole, Mapping) else []
    tops = [key for key in keys if _folded(key) in ("mcpservers", "servers")]
    if len(tops) != 1:
        near = [key for key in keys if did_you_mean(str(key), ["mcpServers"])]
        found = f", not {' and '.join(map(repr, tops or near))}" if tops or near else ""
        raise ValueError(f"it must be an object with the one key 'mcpServers'{found}.")
    if not isinstance(entries := whole[tops[0]], Mapping):
        raise ValueError(f"{tops[0]} must be an object, with a key for each server.")
    servers: dict[str, ServerConfig] = {}
    for name, given in entries.items():
        if not (entry := _Entry(f"{tops[0]}.{name}", given)).is_disabled():
            server = entry.server(str(name))
            if (first := servers.setdefault(server.address, server)) is not server:
                raise ValueError(f"{first.name!r} and {name!r} would both be {server.address}.")
            if entry.ignored:
                logger.warning("%s: %s: ignoring %s.", label, entry.where, ", ".join(entry.ignored))
    return list(servers.values())


class _Entry:
    """One server's settings, as they were written."""

    def __init__(self, where: str, given: Any) -> None:
        if not isinstance(given, Mapping):
            raise ValueError(f"{where} must be an object, with a 'command' or a 'url'.")
        self.where = where
        self.ignored: list[str] = []
        self._values: dict[str, Any] = {}
        self._secrets: list[tuple[str, str]] = []
        for written, value in given.items():
            if key := _SPELLINGS.get(_folded(written)):
                if value is not None and self._values.setdefault(key, value) != value:
                    self._refuse(written, f"says something else than the other {key!r}")
            elif near := did_you_mean(str(written), _HOW_TO_CONNECT):
                raise ValueError(f"{where}.{written} is not a setting.{near}")
            elif _folded(written) == "enabled":
                self._values["disabled"] = not value if isinstance(value, bool) else None
            elif value:  # other programs keep settings of their own here
                self.ignored.append(repr(written))

    def _refuse(self, key: str, problem: str) -> NoReturn:
        raise ValueError(f"{self.where}.{key} {problem}.")

    def is_disabled(self) -> bool:
        if not isinstance(disabled := self._values.get("disabled", False), bool):
            self._refuse("disabled", "(or enabled) must be true or false")
        return disabled

    def server(self, name: str) -> ServerConfig:
        command, url = (self._text(key).strip() for key in ("command", "url"))
        if bool(command) == bool(url):
            raise ValueError(f"{self.where} must have either a 'command' or a 'url'.")
        if not (slug := re.sub(r"[^\w.-]+", "-", name).strip("-.")[:200]):
            raise ValueError(f"{self.where} needs a name with a letter or a digit in it.")
        return ServerConfig(
            name=name,
            address=Address(f"o://{slug}"),
            type=self._type(url),
            command=os.path.expanduser(command),  # noqa: PTH111  (Path would drop a leading ./)
            args=self._list("args"),
            env=self._table("env", r"[^=\0]+", r"[^\0]*"),
            cwd=os.path.expanduser(self._text("cwd")),  # noqa: PTH111
            url=url and self._checked_url(url),
            headers=self._table("headers", r"[\w!#$%&'*+.^`|~-]+", r"[ -~\t]*"),
            description=self._text("description"),
            timeout=self._seconds("timeoutSeconds", 120),
            startup=self._seconds("startupSeconds", 60),
            secrets=Secrets(self._secrets),
        )

    def _type(self, url: str) -> str:
        usual = "sse" if url.partition("?")[0].rstrip("/").endswith("/sse") else "http"
        kind = _TYPES.get(_folded(self._text("type")) or (usual if url else "stdio"), "")
        if kind not in (("http", "sse") if url else ("stdio",)):
            self._refuse("type", "must be stdio with a 'command', and http or sse with a 'url'")
        return kind

    def _checked_url(self, url: str) -> str:
        try:
            parts = urlsplit(url)
            good = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            good = False
        if not (good and url.isprintable()):
            self._refuse("url", "must be a URL that starts with http:// or https://")
        named = [("password", parts.password or ""), *parse_qsl(parts.query)]
        self._secrets += [pair for pair in named if SECRET_NAME.search(pair[0])]
        return url

    def _seconds(self, key: str, default: float) -> float:
        text, seconds = self._text(key), 0.0
        with suppress(ValueError):
            seconds = float(text or default)
        if not 0 < seconds < 2**31:
            self._refuse(key, "must be a number of seconds above 0")
        return seconds

    def _list(self, key: str) -> list[str]:
        if not isinstance(items := self._values.get(key, []), (list, tuple)):
            self._refuse(key, 'must be a list, such as ["one", "two"]')
        return [self._expanded(f"{key}[{index}]", item) for index, item in enumerate(items)]

    def _table(self, key: str, names: str, values: str) -> dict[str, str]:
        if not isinstance(given := self._values.get(key, {}), Mapping):
            self._refuse(key, 'must be an object, such as {"NAME": "value"}')
        table, public = {}, self._list("notSecret")
        for number, (name, written) in enumerate(given.items(), 1):
            if not re.fullmatch(names, str(name), re.ASCII):  # it may be "NAME=secret"
                self._refuse(key, f"has a name that is not allowed, in entry {number}")
            value = self._expanded(f"{key}.{name}", written)
            table[name] = value = value.strip() if key == "headers" else value
            if not re.fullmatch(values, value):
                self._refuse(f"{key}.{name}", "has a character that is not allowed there")
            if name not in public:
                self._secrets.append((name, value))
        return table

    def _text(self, key: str) -> str:
        return self._expanded(key, self._values.get(key, ""))

    def _expanded(self, key: str, value: Any) -> str:
        def variable(found: re.Match[str]) -> str:
            name, default = found.groups()
            if not re.fullmatch(r"\w+", name):
                self._refuse(key, "has a ${...} that is not ${NAME} or ${NAME:-default}")
            if default is None and name not in os.environ:
                self._refuse(key, f"needs the environment variable {name}, which is not set")
            text = os.environ.get(name) or default or ""
            if SECRET_NAME.search(name) and name != "PWD":
                self._secrets.append((name, text))
            return text

        if isinstance(value, (bool, int, float)):
            return json.dumps(value)
        if not isinstance(value, (str, os.PathLike)):
            self._refuse(key, "must be text")
        return _VARIABLE.sub(variable, os.fspath(value))
