"""Keep text from acting as control tokens, which llama.cpp looks for in the whole prompt."""

import re
import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

from olane import ErrorCode, ModelError

BREAK = "\u200b"

_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4


def defuser(tokens: Iterable[str]) -> Callable[[str], str]:
    """A function that breaks each token with a zero-width space after its first character."""
    rests: dict[str, list[str]] = {}
    for token in tokens:
        if len(token) > 1 and not token.isspace():
            rests.setdefault(re.escape(token[0]), []).append(re.escape(token[1:]))
    starts = "|".join(f"{first}(?={'|'.join(rest)})" for first, rest in rests.items())
    pattern = re.compile(starts or "(?!)")
    return lambda text: pattern.sub(rf"\g<0>{BREAK}", text)


def special_tokens(file: Path) -> list[str]:
    """Read them from a GGUF file's header. `gguf.GGUFReader` takes seconds over a vocabulary."""
    try:
        with file.open("rb") as stream:
            magic, _version, _tensors, count = struct.unpack("<4sIQQ", stream.read(24))
            if magic != b"GGUF":
                raise ValueError(magic)
            header = {_read(stream, _STRING): _read(stream, _read(stream, 4)) for _ in range(count)}
        tokens = zip(
            header["tokenizer.ggml.tokens"], header["tokenizer.ggml.token_type"], strict=True
        )
        return [text for text, kind in tokens if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)]
    except (ValueError, KeyError, OverflowError, MemoryError, struct.error):
        message = f"{file} is not a language model in GGUF format, or it is damaged."
        raise ModelError(message, ErrorCode.NOT_CONFIGURED) from None


def _read(stream: BinaryIO, kind: int) -> Any:
    if kind == _STRING:
        return stream.read(_read(stream, 10)).decode(errors="replace")
    if kind == _ARRAY:
        item, count = struct.unpack("<IQ", stream.read(12))
        return [_read(stream, item) for _ in range(count)]
    layout = "<" + _NUMBERS[kind]
    return struct.unpack(layout, stream.read(struct.calcsize(layout)))[0]
