"""Which of a conversation's files go into a request. The model is told of each one left out."""

import re
from collections.abc import Iterator, Mapping
from itertools import count, groupby
from typing import NamedTuple, TypeAlias

from attrs import frozen
from msgspec.structs import replace

from olane import Answer, ModelError
from olane.kit import to_json
from olane.records import Attachment, Notice, Reply

Message: TypeAlias = Notice | Reply | tuple[Answer, ...]
PDF = "application/pdf"
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_NO_ROOM = "a request has no room for it beside the other files"
_REFUSED = "the API refused a request that had it"
_ABOUT_A_FILE = re.compile(
    r"image|\bpdf|\bdocuments?\b|\bfile|multimodal|\bmedia|content\[\]|message format",
    re.IGNORECASE,
)
_MESSAGES_TRIED_ALONE = 8


@frozen(kw_only=True)
class FileLimits:
    """What an API takes. Sizes are those of the files, before base64 adds a third."""

    image_bytes: int
    request_bytes: int
    request_files: int
    image_pixels: int | None = None
    many_files: int | None = None
    """In a request with more than this many, no image may pass `pixels_among_many`."""
    pixels_among_many: int = 0

    def check(self, file: Attachment) -> None:
        if file.media_type not in (*_IMAGES, PDF):
            raise ModelError("It takes text files, PDFs, and PNG, JPEG, GIF and WebP images.")
        is_pdf = file.media_type == PDF
        most = self.request_bytes if is_pdf else self.image_bytes
        if file.size > most:
            kind = "a PDF" if is_pdf else "an image"
            raise ModelError(f"It takes {kind} of up to {most:,} bytes, got {file.size:,}.")
        if self.image_pixels and file.long_side > self.image_pixels:
            raise ModelError(
                f"It takes an image of up to {self.image_pixels:,} pixels a side, "
                f"got {file.long_side:,}."
            )

    def share(self, files: list[Attachment]) -> float:
        """How much of a request these files fill. Over 1, they do not fit."""
        most_files = self.request_files
        if self.many_files and any(file.long_side > self.pixels_among_many for file in files):
            most_files = self.many_files
        return max(len(files) / most_files, sum(file.size for file in files) / self.request_bytes)

    def __str__(self) -> str:
        text = f"{self.request_bytes:,} bytes in {self.request_files} files"
        if self.many_files:
            text += f" ({self.many_files} if an image is over {self.pixels_among_many:,} pixels)"
        return text


class FileRefusedError(ModelError):
    """The API refused a request, and one of its files may be the cause."""


def is_about_a_file(status: int, message: str) -> bool:
    if status == 500:  # how llama.cpp and Ollama say that a model has no vision
        return "image" in message.lower()
    return status == 413 or (status in (400, 415, 422) and bool(_ABOUT_A_FILE.search(message)))


class Place(NamedTuple):
    message: int
    position: int
    file: Attachment


class FileWindow:
    """The newest files that fit one request.

    It depends only on the messages, so each turn of a thread leaves out the same ones, and the
    provider's cache still has the prefix.
    """

    def __init__(self, limits: FileLimits) -> None:
        self._limits = limits
        self._fitting: list[Place] = []
        self._without_room: set[Place] = set()
        self.refused: frozenset[Place] = frozenset()

    @property
    def shown(self) -> list[Place]:
        return [place for place in self._fitting if place not in self.refused]

    def admit(self, index: int, message: Message) -> bool:
        """Take in a new message. Returns whether earlier files had to make room."""
        new: list[Place] = []
        for position, file in enumerate(files_of(message)):
            self._limits.check(file)
            place = Place(index, position, file)
            if self._share([*new, place]) <= 1:
                new.append(place)
            else:
                self._without_room.add(place)
        if not new:
            return False
        is_full = self._share(self._fitting + new) > 1
        # Down to half, since each change to earlier messages loses the provider's cache.
        while is_full and self._fitting and self._share(self._fitting + new) > 0.5:
            self._without_room.add(self._fitting.pop(0))
        self._fitting += new
        return is_full

    def _share(self, places: list[Place]) -> float:
        return self._limits.share([place.file for place in places])

    def require_all(self, message: Notice) -> None:
        if self._limits.share(list(message.files)) > 1:
            raise ModelError(
                f"The message has {sum(file.size for file in message.files):,} bytes in "
                f"{len(message.files)} files, and this model takes up to {self._limits} at once."
            )

    def suspects(self, needed_message: int | None) -> list[frozenset[Place]]:
        """Sets of files to try a refused request without, the smallest first.

        An API often does not say which file it could not read.
        """
        by_message = groupby(self.shown, lambda place: place.message)
        groups = [frozenset(group) for index, group in by_message if index != needed_message]
        alone = groups[::-1][:_MESSAGES_TRIED_ALONE]
        together = [frozenset().union(*groups[:-1]), frozenset().union(*groups)]
        return [each for each in dict.fromkeys(alone + together) if each]

    def as_sent(self, index: int, message: Message) -> Message:
        """The message with a note in place of each file that is left out."""
        if isinstance(message, Reply) or not files_of(message):
            return message
        positions = count()
        if isinstance(message, Notice):
            return replace(message, **self._split(index, positions, message))
        return tuple(replace(each, **self._split(index, positions, each)) for each in message)

    def _split(
        self, index: int, positions: Iterator[int], part: Notice | Answer
    ) -> Mapping[str, object]:
        texts = [part.text]
        files = []
        for file in part.files:
            place = Place(index, next(positions), file)
            if place in self._without_room or place in self.refused:
                why = _NO_ROOM if place in self._without_room else _REFUSED
                texts.append(f"[The file {to_json(file.name)} is left out: {why}.]")
            else:
                files.append(file)
        return {"text": "\n\n".join(filter(None, texts)), "files": tuple(files)}


def files_of(message: Message) -> tuple[Attachment, ...]:
    if isinstance(message, tuple):
        return tuple(file for answer in message for file in answer.files)
    return message.files if isinstance(message, Notice) else ()
