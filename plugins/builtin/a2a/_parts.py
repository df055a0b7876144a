"""Values to A2A's parts and back."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from a2a.types import Part
from a2a.utils.errors import ContentTypeNotSupportedError
from google.protobuf.json_format import MessageToDict, ParseDict, ParseError

from olane import File
from olane.kit import escape_surrogates, from_json, to_json

_EXACT = 2**53
_DEEPEST = 20  # protobuf's limit of 100 levels counts three for each of JSON's


def part_of(value: Any) -> Part:
    """A data part holds only doubles, so what it would change goes as JSON text."""
    if isinstance(value, File):
        return Part(raw=value.data, filename=value.name, media_type=value.media_type)
    if isinstance(value, str):
        return Part(text=escape_surrogates(value))
    with suppress(ValueError, OverflowError, ParseError):
        part: Part = ParseDict({"data": from_json(to_json(value), _DEEPEST)}, Part())
        if value_of(part) == value:
            return part
    return Part(text=to_json(value, 400), media_type="application/json")


def value_of(part: Part) -> Any:
    match part.WhichOneof("content"):
        case "data":
            return _with_integers(MessageToDict(part.data))
        case "url":
            return {"url": part.url, "filename": part.filename, "mediaType": part.media_type}
        case "raw":
            return {"filename": part.filename, "mediaType": part.media_type, "bytes": len(part.raw)}
    return part.text


def file_of(part: Part) -> File:
    return File(part.raw, part.filename, part.media_type)


def text_and_files(parts: Sequence[Part]) -> tuple[str, list[File]]:
    files = [file_of(part) for part in parts if part.HasField("raw")]
    text = text_of(part for part in parts if not part.HasField("raw"))
    # A lane needs an intent, and a message may be only files.
    return text if text.strip() else ", ".join(file.name for file in files), files


def text_of(parts: Iterable[Part]) -> str:
    """Text as it is, and the rest as JSON. A URL is named, and never fetched."""
    texts = []
    for part in parts:
        if part.WhichOneof("content") == "raw":
            raise ContentTypeNotSupportedError(
                "This message may have text, data and URLs, not bytes."
            )
        texts.append(value if isinstance(value := value_of(part), str) else to_json(value))
    return "\n".join(texts)


def _with_integers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in sorted(value.items())}
    if isinstance(value, list):
        return [_with_integers(item) for item in value]
    whole = isinstance(value, float) and value.is_integer() and abs(value) <= _EXACT
    return int(value) if whole else value
