"""Files, and how they stand in JSON data.

In a lane a file is a small description, and its bytes are a block of their own. Anywhere else the
description also has the bytes, as `base64`.
"""

import os
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

import libipld

from olane._values import image_sizes, media_types
from olane._values.errors import OlaneError, invalid_parameters
from olane.records import Attachment

MOST_BYTES = 32 * 2**20
_CID_PREFIX = b"\x01\x55\x12\x20"  # version 1, raw bytes, SHA-256, 32 bytes
_CONTROLS = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")
_DESCRIPTION = frozenset({"file", "media_type", "size", "cid"})


class File:
    """An image, a PDF, a text file or any other, from a path or from bytes.

    It is read and checked at once. Raises `OlaneError` if it is empty, over 32 MiB, or not what
    its name or `media_type` says.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | bytes | bytearray,
        name: str | None = None,
        media_type: str | None = None,
    ) -> None:
        if not (isinstance(name, str | None) and isinstance(media_type, str | None)):
            raise invalid_parameters("The name and the media_type of a File must be text.")
        if isinstance(source, (bytes, bytearray)):
            data = bytes(source)
        elif isinstance(source, (str, os.PathLike)):
            data = _read(Path(source))
            name = name or Path(source).name
        else:
            raise invalid_parameters(f"File takes a path or bytes, got {source!r:.80}.")
        self.name = _CONTROLS.sub("_", name or "file")[-200:]
        _check_size(self.name, len(data))
        self.data = data
        self.media_type = media_types.checked(self.name, data, media_type)
        self.attachment = Attachment(
            self.name,
            self.media_type,
            len(data),
            link_of(data),
            media_types.estimate_tokens(self.media_type, data),
            image_sizes.long_side(self.media_type, data),
        )
        """The file as a journal records it."""

    @classmethod
    def stored(cls, attachment: Attachment, data: bytes) -> Self:
        """One that was checked when it was recorded."""
        file = cls.__new__(cls)
        file.name = attachment.name
        file.media_type = attachment.media_type
        file.data = data
        file.attachment = attachment
        return file

    @property
    def cid(self) -> str:
        return str(libipld.encode_cid(self.attachment.data))

    @property
    def is_text(self) -> bool:
        return media_types.is_text(self.media_type)

    @property
    def text(self) -> str:
        """The content of a text file."""
        if not self.is_text:
            raise OlaneError(f"{self.name} is {self.media_type}, and has no text.")
        return self.data.decode("utf-8-sig").replace("\r\n", "\n")

    def as_json(self) -> dict[str, Any]:
        described = describe(self.attachment)
        if files := _set_aside.get():
            files.by_cid[self.cid] = self
            return described
        return described | {"base64": b64encode(self.data).decode()}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and self.attachment == other.attachment

    def __hash__(self) -> int:
        return hash(self.attachment)

    def __repr__(self) -> str:
        return f"<File {self.name!r}, {self.media_type}, {len(self.data):,} bytes>"


def _read(path: Path) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size:
                _check_size(path.name, size)
            return file.read(-1 if size else MOST_BYTES + 1)  # a pipe has no size
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise invalid_parameters(f"The file {str(path)!r:.200} cannot be read: {cause}.") from error


def _check_size(name: str, size: int) -> None:
    if not size:
        raise invalid_parameters(f"The file {name!r} is empty.")
    if size > MOST_BYTES:
        raise invalid_parameters(f"The file {name!r} is over the limit of {MOST_BYTES:,} bytes.")


def link_of(data: bytes) -> bytes:
    return _CID_PREFIX + sha256(data).digest()


def describe(attachment: Attachment) -> dict[str, Any]:
    return {
        "file": attachment.name,
        "media_type": attachment.media_type,
        "size": attachment.size,
        "cid": libipld.encode_cid(attachment.data),
    }


class FilesAside:
    """Within it, a file becomes its description in JSON, and a description becomes that file.

    With `bytes_too`, plain bytes count as a file.
    """

    def __init__(self, files: Iterable[File] = (), *, bytes_too: bool = False) -> None:
        self.by_cid = {file.cid: file for file in files} if files else {}
        self.bytes_too = bytes_too

    def __enter__(self) -> dict[str, File]:
        self._token = _set_aside.set(self)
        return self.by_cid

    def __exit__(self, *_: object) -> None:
        _set_aside.reset(self._token)


_set_aside: ContextVar[FilesAside | None] = ContextVar("files", default=None)


def bytes_as_file(data: bytes | bytearray) -> File | None:
    """Where they would otherwise reach a model as base64 text."""
    files = _set_aside.get()
    return File(data) if data and files and files.bytes_too else None


def as_file(value: Any) -> File:
    """A file, from itself or from its JSON form."""
    if isinstance(value, File):
        return value
    if is_description(value):
        if isinstance(value.get("base64"), str):
            return File(_decoded(value["base64"]), value["file"], value["media_type"])
        files = _set_aside.get()
        if files and value["cid"] in files.by_cid:
            return files.by_cid[value["cid"]]
        message = f"That only describes the file {value['file']!r:.80}. Get it from lane.files()."
        raise invalid_parameters(message)
    raise invalid_parameters(f"A file must be a File(path or bytes), got {value!r:.80}.")


def _decoded(text: str) -> bytes:
    try:
        return b64decode(text, validate=True)
    except ValueError as error:
        raise invalid_parameters(f"The bytes of a file are not base64: {error}.") from error


def is_description(value: Any) -> bool:
    is_like_one = isinstance(value, Mapping) and value.keys() - {"base64"} == _DESCRIPTION
    return is_like_one and isinstance(value["cid"], str)


def with_files(data: Any, files: Iterable[File] = ()) -> Any:
    """JSON data with a `File` in place of each that has its bytes, or is one of these."""
    by_cid = {file.cid: file for file in files}

    def restored(part: Any) -> Any:
        if isinstance(part, list):
            return [restored(item) for item in part]
        if not isinstance(part, dict):
            return part
        if is_description(part):
            if "base64" in part:
                return as_file(part)
            if found := by_cid.get(part["cid"]):
                return found if found.name == part["file"] else File(found.data, part["file"])
        return {key: restored(item) for key, item in part.items()}

    return restored(data)
