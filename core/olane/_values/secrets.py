"""Keeping credentials out of journals and logs."""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from olane._values.errors import OlaneError

HIDDEN = "[hidden]"

_ALWAYS_SECRET = r"secret|passw(?:or)?d|pwd|passphrase|credential|authorization|cookie|api[-_]?key"
_SECRET_NAME = re.compile(_ALWAYS_SECRET, re.IGNORECASE)
# A sort key or a currency's token is no secret, so these count only with a long value.
_MAYBE_SECRET_NAME = re.compile(r"key|token|auth(?!or)|bearer|webhook", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(r"KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL", re.IGNORECASE)
_SECRET_PARAMETER = re.compile(
    rf"{_ALWAYS_SECRET}|key|token|auth(?!or)|signature|session|jwt|^(?:sig|code|pass|appid)$",
    re.IGNORECASE,
)

_URL_PASSWORD = re.compile(r"(://[^/\s:@]*):[^/\s@]+@")
_URL_TOKEN = re.compile(r"(https?://)[^/\s:@]+@")
_URL_PATH = re.compile(r"(?<=[^/:])[/?#][^\s'\"<>]+")
_QUERY_PARAMETER = re.compile(r"(?<=[?&#])([\w.%\[\]-]{1,64})=([^\s&#'\"<>]+)")
_RANDOM_TEXT = re.compile(r"(?=\D*\d)[\w.~%+=-]{20,}")
_HEADER_NAME = r"authorization|cookie|api[-_]?key|[-_](?:key|token|secret)"
_QUOTED_HEADER = re.compile(
    rf"""((?:{_HEADER_NAME})['"]\s?[:,=]\s?b?(['"]))(?:(?!\2).)+""", re.IGNORECASE
)
_BARE_HEADER = re.compile(
    r"\b((?:authorization|cookie|api-key|(?:x|private)-[\w-]{0,40}(?:key|token|secret)): ?)"
    r"[^\r\n'\"\\]+",
    re.IGNORECASE,
)
_BEARER = re.compile(r"\b(Bearer |Basic )(?![a-z]+\b)[\w.~+/=-]{8,}")


def redacted_message(error: BaseException | str, deps: Any = None) -> str:
    """An exception as text for a journal or a log, without the secrets that we can recognise."""
    if isinstance(error, BaseExceptionGroup):
        messages = (redacted_message(each, deps) for each in error.exceptions[:5])
        return " ".join(dict.fromkeys(messages))
    if isinstance(error, (OlaneError, str)):
        text = str(error)
    else:
        text = f"{type(error).__name__}: {error}".removesuffix(": ")
    for name, value in os.environ.items():
        if len(value) >= 12 and _SECRET_VARIABLE.search(name):
            text = text.replace(value, f"[{name}]")
    if deps is not None:
        text = _without_deps(text, deps)
    text = _URL_PASSWORD.sub(r"\1:[password]@", text)
    text = _URL_TOKEN.sub(rf"\1{HIDDEN}@", text)
    text = _QUERY_PARAMETER.sub(_hide_parameter, text)
    for header in (_QUOTED_HEADER, _BARE_HEADER, _BEARER):
        text = header.sub(rf"\1{HIDDEN}", text)
    return text


def without_secrets(value: Any, name: str = "", deps: Any = None) -> Any:
    """JSON data without the strings that are secrets, by their names or by their form."""
    if isinstance(value, dict):
        return {key: without_secrets(item, key, deps) for key, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(item, name, deps) for item in value]
    if isinstance(value, str) and value:
        return HIDDEN if _is_secret(name, value) else redacted_message(value, deps)
    return value


def is_masked(text: str) -> bool:
    return HIDDEN in text or ":[password]@" in text


def _is_secret(name: str, value: str) -> bool:
    if _SECRET_NAME.search(name):
        return True
    return len(value) >= 12 and _MAYBE_SECRET_NAME.search(name) is not None


def _hide_parameter(match: re.Match[str]) -> str:
    name, value = match.groups()
    if value.startswith("["):
        return match[0]  # it is hidden already
    if _SECRET_PARAMETER.search(name) or _RANDOM_TEXT.fullmatch(value):
        return f"{name}={HIDDEN}"
    return match[0]


def _without_deps(text: str, deps: Any) -> str:
    """Deps are where credentials belong, so none of their strings is left in a URL."""
    found = [(name, value) for name, value in _strings_in(deps, "", 4) if value in text]
    for name, value in found:
        if _is_secret(name, value):
            text = text.replace(value, HIDDEN)

    def hide(path: re.Match[str]) -> str:
        shown = path[0]
        for _, value in found:
            shown = shown.replace(value, HIDDEN)
        return shown

    return _URL_PATH.sub(hide, text) if found else text


def _strings_in(value: Any, name: str, depth: int) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        if len(value) >= 6:
            yield name, value
    elif depth:
        for inner_name, inner in islice(_members(value, name), 50):
            yield from _strings_in(inner, str(inner_name), depth - 1)


def _members(value: Any, name: str) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        yield from list(islice(value.items(), 50))
    elif isinstance(value, (list, tuple)):
        names = getattr(value, "_fields", [name] * len(value))
        yield from zip(names, value, strict=False)
    else:
        yield from list(getattr(value, "__dict__", {}).items())
        for slot in getattr(type(value), "__slots__", ()):
            yield slot, getattr(value, slot, None)
