"""What a served tool returned, as MCP's content."""

from base64 import b64encode
from typing import Any
from urllib.parse import quote

from mcp import types

from olane import File
from olane.kit import describe, escape_surrogates, is_text, to_json, with_files

# A client gives an image block to its model, whose API would refuse any other kind.
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def result_of(value: Any, *, failed: bool = False) -> types.CallToolResult:
    """Each file is a block of its own, and only its description stays in the value."""
    value = with_files(value)
    if isinstance(value, File):
        return types.CallToolResult(content=[_block(value)], is_error=failed)
    files: list[File] = []
    value = _described(value, files)
    text = value if isinstance(value, str) else to_json(value)
    content = [types.TextContent(text=escape_surrogates(text)), *map(_block, dict.fromkeys(files))]
    result = types.CallToolResult(content=content, is_error=failed)
    if isinstance(value, dict):
        result.structured_content = value
    return result


def _described(value: Any, files: list[File]) -> Any:
    if isinstance(value, File):
        files.append(value)
        return describe(value.attachment)
    if isinstance(value, list):
        return [_described(item, files) for item in value]
    if isinstance(value, dict):
        return {key: _described(item, files) for key, item in value.items()}
    return value


def _block(file: File) -> types.ContentBlock:
    uri = f"olane://files/{file.cid}/{quote(file.name, safe='')}"
    kind = file.media_type
    if is_text(kind):
        text = types.TextResourceContents(uri=uri, mime_type=kind, text=file.data.decode())
        return types.EmbeddedResource(resource=text)
    encoded = b64encode(file.data).decode()
    if kind in _IMAGES:
        return types.ImageContent(data=encoded, mime_type=kind)
    if kind.startswith("audio/"):
        return types.AudioContent(data=encoded, mime_type=kind)
    blob = types.BlobResourceContents(uri=uri, mime_type=kind, blob=encoded)
    return types.EmbeddedResource(resource=blob)
