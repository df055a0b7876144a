"""What a server's tool returned, as a value with `File`s in it."""

from base64 import b64decode
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from mcp import types

from olane import File, OlaneError
from olane.kit import is_text, to_json
from olane.plugins.mcp._secrets import Secrets

_SHORTEST_COPY = 32  # shorter base64 may be in honest text


def value_of(result: types.CallToolResult, secrets: Secrets, *, with_files: bool) -> Any:
    """Without `with_files`, blocks stay as the server sent them."""
    texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
    if len(texts) == len(result.content):
        is_text_only = result.structured_content is None or (result.is_error and texts)
        return secrets.hide("\n".join(texts) if is_text_only else result.structured_content)
    value = _dumped(result)
    if not with_files:
        return secrets.hide(value)
    copies = _encoded_in(value)
    value["content"] = [
        _with_file(block, number, secrets) for number, block in enumerate(value["content"], 1)
    ]
    return secrets.hide(_without(copies, value))


def error_text(result: types.CallToolResult, secrets: Secrets) -> str:
    """An error is only text, so it just names a file that came with it."""
    if all(isinstance(block, types.TextContent) for block in result.content):
        value = value_of(result, secrets, with_files=False)
        return value if isinstance(value, str) else to_json(value)
    value = _dumped(result)
    lines = []
    for block in value["content"]:
        holder, key = _bytes_in(block)
        if key:
            lines.append(f"[A file ({holder.get('mimeType', 'no type')}) came with the error.]")
        else:
            lines.append(block["text"] if block["type"] == "text" else to_json(block))
    return str(secrets.hide(_without(_encoded_in(value), "\n".join(lines))))


def _dumped(result: types.CallToolResult) -> dict[str, Any]:
    wanted = {"content", "structured_content"}
    return result.model_dump(by_alias=True, exclude_none=True, include=wanted)


def _bytes_in(block: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
    """The part of a block that has the content, and the key of its base64 if it has any."""
    if block["type"] in ("image", "audio"):
        return block, "data"
    holder = block.get("resource", block)
    return holder, "blob" if "blob" in holder else None


def _encoded_in(value: dict[str, Any]) -> list[str]:
    encoded = (holder[key] for holder, key in map(_bytes_in, value["content"]) if key)
    return [text for text in encoded if len(text) >= _SHORTEST_COPY]


def _without(copies: list[str], value: Any) -> Any:
    """Some servers repeat a file's base64 in their structured content, or in its text."""
    if isinstance(value, list):
        return [_without(copies, item) for item in value]
    if isinstance(value, dict):
        return {key: _without(copies, item) for key, item in value.items()}
    if isinstance(value, str):
        for copy in copies:
            value = value.replace(copy, "[the bytes of a file]")
    return value


def _with_file(block: dict[str, Any], number: int, secrets: Secrets) -> dict[str, Any]:
    holder, key = _bytes_in(block)
    if key is None and block["type"] != "resource":
        return block
    media_type = secrets.hide(holder.get("mimeType", ""))
    name = secrets.hide(unquote(holder.get("uri", ""))).partition("?")[0].rpartition("/")[2]
    name = name or f"{block['type']}-{number}"
    about = {"type": block["type"]} | ({"uri": holder["uri"]} if "uri" in holder else {})
    if key is None:
        label = media_type if is_text(media_type) else "text/plain"
        with suppress(OlaneError):
            text = secrets.hide(holder["text"])
            return about | {"file": File(text.encode(errors="backslashreplace"), name, label)}
        return block  # text that makes no file, such as an empty one, is still text
    try:
        data = _without_secrets(_decoded(holder[key], name), name, secrets)
        return about | {"file": File(data, name, media_type)}
    except OlaneError as error:
        return about | {"error": f"The tool ran, but this part of its result is left out. {error}"}


def _decoded(text: str, name: str) -> bytes:
    try:
        return b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise OlaneError(f"The file {name!r} is not base64.") from None


def _without_secrets(data: bytes, name: str, secrets: Secrets) -> bytes:
    if not secrets:
        return data
    with suppress(UnicodeDecodeError):
        text = data.decode()
        if "\0" not in text and not text.startswith("%PDF-"):
            return str(secrets.hide(text)).encode()
    if secrets.are_in(data):  # a replacement would damage it
        message = f"The file {name!r} has a value of the server's env or headers. See notSecret."
        raise OlaneError(message)
    return data
