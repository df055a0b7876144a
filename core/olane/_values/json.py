"""Python values to JSON text and back, with no silent change. `docs/tools.md` has the table."""

import dataclasses
import json
import math
import os
from collections import deque
from collections.abc import KeysView, Mapping, Set, ValuesView
from enum import Enum
from typing import Any

import attrs
import msgspec

_SCALARS = frozenset({int, bool, type(None)})
_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode
_TOO_DEEP = "it is nested deeper than Limits.nesting allows, or holds itself"


def to_json(value: Any, nesting: int = 200) -> str:
    """The JSON text of a value. Raises `ValueError` or `TypeError` if it has none."""
    return _encode(plain(value, nesting)).decode()


def from_json(text: str, nesting: int = 200) -> Any:
    """The value of JSON text. Raises `ValueError` if it is malformed or too deep."""
    try:
        value = _decode(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    may_be_deep = len(text) > 2 * nesting and text.count("[") + text.count("{") > nesting
    return plain(value, nesting) if may_be_deep else value


def encodable(text: str) -> str:
    """The text with each lone surrogate, which UTF-8 cannot hold, spelt out as in `\\ud800`."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def plain(value: Any, room: int = 200) -> Any:
    """The value in JSON's own types."""
    if (kind := type(value)) is str:
        return value if value.isascii() else encodable(value)
    if kind in _SCALARS:
        return value
    if kind is dict or kind is list:
        return _container(value, room)
    if isinstance(value, Enum):
        return plain(value.value, room)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(value)
    if isinstance(value, (str, int)):
        return encodable(str.__str__(value)) if isinstance(value, str) else int(value)
    if isinstance(value, (list, Mapping, deque, KeysView, ValuesView, range, Set)):
        return _container(value, room)
    return plain(_simpler(value), room)


def _container(value: Any, room: int) -> Any:
    if room <= 0:
        raise ValueError(_TOO_DEEP)
    if not isinstance(value, (dict, Mapping)):
        items = [plain(item, room - 1) for item in value]
        return _ordered(items) if isinstance(value, (set, frozenset)) else items
    fields = {
        key if type(key) is str and key.isascii() else _key(key): plain(item, room - 1)
        for key, item in value.items()
    }
    if len(fields) < len(value):
        raise ValueError('two of its keys are the same as text, as 1 and "1" are')
    return fields


def _ordered(items: list[Any]) -> list[Any]:
    numbers = all(isinstance(item, (int, float)) for item in items)
    return sorted(items, key=None if numbers else str)


def _key(key: Any) -> str:
    key = plain(key)
    return key if isinstance(key, str) else to_json(key)


def _simpler(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, tuple):
        return value._asdict() if hasattr(value, "_asdict") else list(value)
    if kind.__module__.startswith("olane.") and hasattr(kind, "as_json"):
        return value.as_json()
    if hasattr(kind, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if attrs.has(kind) or dataclasses.is_dataclass(kind):
        fields = attrs.fields(kind) if attrs.has(kind) else dataclasses.fields(value)
        return {f.name: getattr(value, f.name) for f in fields if not f.name.startswith("_")}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(kind, "__array__") and hasattr(kind, "tolist"):
        return value.tolist()
    return msgspec.to_builtins(value)
