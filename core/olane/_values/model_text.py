"""A model as text: its name, then any settings, as in `PROVIDER:MODEL max_tokens=500`.

The settings are keyword arguments for the provider's function. A value is JSON, or else one word.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from olane._values.errors import ErrorCode, OlaneError
from olane._values.secrets import without_secrets

_SETTING = re.compile(r"\s+([A-Za-z]\w*(?:\.\w+)*)=", re.ASCII)
_WORD = re.compile(r"\S*")
_EXAMPLE = "PROVIDER:MODEL max_tokens=500 thinking.type=adaptive"


def split_settings(text: str) -> tuple[str, dict[str, Any]]:
    """No error quotes a value, which may be a key that was given by mistake."""
    text = text.strip()
    first = _SETTING.search(text)
    if not first:
        return text, {}
    settings: dict[str, Any] = {}
    position = first.start()
    path = ""
    while position < len(text):
        found = _SETTING.match(text, position)
        if not found:
            raise _refused(
                f"After the model's setting {path} comes something that is not NAME=VALUE. "
                f'Put text with spaces in double quotes. An example: "{_EXAMPLE}".'
            )
        path = found[1]
        value, position = _read_value(path, text, found.end())
        _put(settings, path, value)
    for name, value in settings.items():
        if without_secrets(value, name) != value:
            raise _refused(
                f"The model's setting {name} looks like a secret, and settings are recorded in "
                "the journal. Give keys through the provider's environment variables."
            )
    return text[: first.start()], settings


def with_settings(name: str, settings: Mapping[str, Any]) -> str:
    """The text that `split_settings` takes apart."""
    parts = [name]
    for key in sorted(settings):
        value = json.dumps(settings[key], separators=(",", ":"), sort_keys=True)
        parts.append(f"{key}={value}".replace("|", r"\u007c"))  # which separates models
    return " ".join(parts)


def _read_value(path: str, text: str, start: int) -> tuple[Any, int]:
    word = _WORD.match(text, start)
    assert word
    if not word[0]:
        raise _refused(f"The model's setting {path} has no value.")
    try:
        value, end = json.JSONDecoder().raw_decode(text, start)
        json.dumps(value, allow_nan=False)
        if word[0][0] in '"[{' or end == word.end():
            return value, end
    except (ValueError, RecursionError):
        if word[0][0] in "\"[{'":
            raise _refused(
                f"The model's setting {path} is not valid JSON. "
                "In a shell, put single quotes around the whole model."
            ) from None
    # As a word, `False` would count as true.
    python = {"True": True, "False": False, "None": None}
    return python.get(word[0], word[0]), word.end()


def _put(settings: dict[str, Any], path: str, value: Any) -> None:
    *outer, last = path.split(".")
    place: Any = settings
    for name in outer:
        place = place.setdefault(name, {}) if isinstance(place, dict) else None
    if not isinstance(place, dict) or last in place:
        raise _refused(f"The model's setting {path} is given twice.")
    place[last] = value


def _refused(message: str) -> OlaneError:
    return OlaneError(message, ErrorCode.NOT_CONFIGURED)
