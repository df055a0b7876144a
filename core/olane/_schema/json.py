"""Python values to JSON text and back, with no silent change. `docs/tools.md` has the table."""

import dataclasses
import hashlib
import json
import math
import os
from collections import deque
from collections.abc import Iterable, KeysView, Mapping, Set, ValuesView
from enum import Enum
from itertools import chain
from typing import Any

import attrs
import msgspec

from olane._values.files import bytes_as_file

_SCALARS = frozenset({int, bool, type(None)})
_CONTAINERS = frozenset({dict, list})
_encode = msgspec.json.Encoder().encode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode
_decode = msgspec.json.Decoder().decode
# Values meet `Limits.nesting` as they come in. This leaves room for ours around the deepest.
_DEEPEST = 320
_TOO_DEEP = "it is nested deeper than Limits.nesting allows, or holds itself"


def to_json(value: Any, nesting: int = _DEEPEST) -> str:
    """The JSON text of a value. Raises `ValueError` or `TypeError` if it has none."""
    return _encode(to_jsonable(value, nesting)).decode()


def from_json(text: str, nesting: int = _DEEPEST) -> Any:
    """The value of JSON text. Raises `ValueError` if it is malformed or too deep."""
    try:
        value = _decode(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if len(text) > 2 * nesting and text.count("[") + text.count("{") > nesting:
        _check_depth(value, nesting)
    return value


def load_payload(payload: str | None) -> Any:
    """The value of JSON text that was checked when it was recorded."""
    return None if payload is None else from_json(payload, 400)


def canonical(value: Any) -> bytes:
    """One spelling for equal JSON data, whatever the order of its keys. 1 and true differ."""
    return _encode_sorted(to_jsonable(value))


def digest(*values: Any) -> str:
    return hashlib.sha256(canonical(values)).hexdigest()[:32]


def _check_depth(value: Any, nesting: int) -> None:
    level = [value]
    for _ in range(nesting + 1):
        if not (containers := [each for each in level if type(each) in _CONTAINERS]):
            return
        level = [*chain.from_iterable(c if type(c) is list else c.values() for c in containers)]
    raise ValueError(_TOO_DEEP)


def escape_surrogates(text: str) -> str:
    """The text with each lone surrogate, which UTF-8 cannot hold, spelt out as in `\\ud800`."""
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        return text.encode(errors="backslashreplace").decode()
    return text


def to_jsonable(value: Any, max_depth: int = _DEEPEST) -> Any:
    """The value in JSON's own types."""
    if (kind := type(value)) is str:
        return value if value.isascii() else escape_surrogates(value)
    if kind in _SCALARS:
        return value
    if kind is dict:
        return _mapping(value, max_depth)
    if kind is list or kind is tuple:
        return _sequence(value, max_depth)
    if isinstance(value, Enum):
        return to_jsonable(value.value, max_depth)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(value)
    if isinstance(value, (str, int)):
        return escape_surrogates(str.__str__(value)) if isinstance(value, str) else int(value)
    if isinstance(value, Mapping):
        return _mapping(value, max_depth)
    if isinstance(value, (set, frozenset)):
        return _ordered(_sequence(value, max_depth))
    if isinstance(value, (list, deque, KeysView, ValuesView, range, Set)):
        return _sequence(value, max_depth)
    return to_jsonable(_simpler(value), max_depth)


def _sequence(value: Iterable[Any], max_depth: int) -> list[Any]:
    if max_depth <= 0:
        raise ValueError(_TOO_DEEP)
    items = []
    for item in value:  # a comprehension would take one more stack frame for each level
        items.append(item if type(item) in _SCALARS else to_jsonable(item, max_depth - 1))
    return items


def _mapping(value: Mapping[Any, Any], max_depth: int) -> dict[str, Any]:
    if max_depth <= 0:
        raise ValueError(_TOO_DEEP)
    fields = {}
    for key, item in value.items():
        if not (type(item) in _SCALARS or (type(item) is str and item.isascii())):
            item = to_jsonable(item, max_depth - 1)
        fields[key if type(key) is str and key.isascii() else _key(key)] = item
    if len(fields) < len(value):
        raise ValueError('two of its keys are the same as text, as 1 and "1" are')
    return fields


def _ordered(items: list[Any]) -> list[Any]:
    numbers = all(isinstance(item, (int, float)) for item in items)
    return sorted(items, key=None if numbers else str)


def _key(key: Any) -> str:
    key = to_jsonable(key)
    return key if isinstance(key, str) else to_json(key)


def _simpler(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, tuple):
        return value._asdict() if hasattr(value, "_asdict") else list(value)
    if kind.__module__.startswith("olane.") and hasattr(kind, "as_json"):
        return value.as_json()
    if kind.__module__ == "olane.records":
        return msgspec.structs.asdict(value)
    if hasattr(kind, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if attrs.has(kind) or dataclasses.is_dataclass(kind):
        fields = attrs.fields(kind) if attrs.has(kind) else dataclasses.fields(value)
        return {f.name: getattr(value, f.name) for f in fields if not f.name.startswith("_")}
    if isinstance(value, (bytes, bytearray)) and (file := bytes_as_file(value)):
        return file
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(kind, "__array__") and hasattr(kind, "tolist"):
        return value.tolist()
    return msgspec.to_builtins(value)
