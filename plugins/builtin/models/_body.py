"""The JSON text of a request, whose files become base64 only as they are sent."""

import json
import re
import secrets
from base64 import b64encode
from collections.abc import AsyncIterator, Sequence
from typing import Any

from olane.kit import escape_surrogates
from olane.records import Attachment

# It never leaves the process, so no text from a user, a model or a tool can have it.
_MARK = secrets.token_hex(16)
_PLACEHOLDER = re.compile(rf"{_MARK}<([0-9a-f]+)>".encode())
_CHUNK_BYTES = 3 * 2**16  # a multiple of 3, so that base64 pads only the last
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


def base64_of(file: Attachment) -> str:
    """A placeholder, which `BodyWithFiles` fills in."""
    return f"{_MARK}<{file.data.hex()}>"


def json_bytes(value: Any) -> bytes:
    text = _encode(value)
    if not text.isascii() and escape_surrogates(text) != text:
        # APIs refuse a lone surrogate even as a JSON escape, so it goes as plain text.
        text = re.sub("[\ud800-\udfff]", lambda match: f"\\\\u{ord(match[0]):04x}", text)
    return text.encode()


class BodyWithFiles:
    """It can be read more than once, as a redirect needs."""

    def __init__(self, text: bytes, files: dict[bytes, bytes]) -> None:
        pieces = _PLACEHOLDER.split(text)
        self._texts: Sequence[bytes] = pieces[::2]
        self._files = [files[bytes.fromhex(link.decode())] for link in pieces[1::2]]
        encoded = sum((len(data) + 2) // 3 * 4 for data in self._files)
        self.size = sum(map(len, self._texts)) + encoded

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for text, data in zip(self._texts, self._files, strict=False):
            yield text
            for start in range(0, len(data), _CHUNK_BYTES):
                yield b64encode(data[start : start + _CHUNK_BYTES])
        yield self._texts[-1]

    def release(self) -> None:
        """An HTTP client's objects refer to each other, and would keep the files until a GC."""
        self._files = []
