"""Which files a model takes, by its profile."""

from typing import get_args

from attrs import frozen
from pydantic_ai.messages import AudioMediaType, DocumentMediaType, ImageMediaType, VideoMediaType
from pydantic_ai.models import Model

from olane import ModelError
from olane.plugins.models._files import FileLimits
from olane.records import Attachment

_KINDS = (
    ("supports_image_input", "supported_image_media_types", ImageMediaType),
    ("supports_document_input", "supported_document_media_types", DocumentMediaType),
    ("supports_audio_file_input", "supported_audio_media_types", AudioMediaType),
    ("supports_video_input", "supported_video_media_types", VideoMediaType),
)
_USUAL_NAMES = {
    "audio/x-wav": "audio/wav",
    "audio/x-flac": "audio/flac",
    "audio/x-aiff": "audio/aiff",
}


@frozen(kw_only=True)
class ProviderLimits(FileLimits):
    media_types: frozenset[str]
    document_bytes: int | None = None
    request_documents: int | None = None

    def check(self, file: Attachment) -> None:
        if media_type_of(file) not in self.media_types:
            others = sorted(each for each in self.media_types if not each.startswith("text/"))
            if not others:
                raise ModelError("It takes only text files.")
            raise ModelError(f"It takes text files, and {', '.join(others)}.")
        is_image = file.media_type.startswith("image/")
        most = self.image_bytes if is_image else self.request_bytes
        if _is_document(file):
            most = self.document_bytes or most
        if file.size > most:
            raise ModelError(f"It takes such a file of up to {most:,} bytes, got {file.size:,}.")
        if self.image_pixels and file.long_side > self.image_pixels:
            raise ModelError(
                f"It takes an image of up to {self.image_pixels:,} pixels a side, "
                f"got {file.long_side:,}."
            )

    def share(self, files: list[Attachment]) -> float:
        documents = sum(map(_is_document, files))
        return max(super().share(files), documents / (self.request_documents or self.request_files))

    def __str__(self) -> str:
        documents = f" ({self.request_documents} documents)" if self.request_documents else ""
        return super().__str__() + documents


def _is_document(file: Attachment) -> bool:
    return file.media_type.startswith("application/")


def media_type_of(file: Attachment) -> str:
    return _USUAL_NAMES.get(file.media_type, file.media_type)


def file_limits(model: Model) -> ProviderLimits:
    profile = dict(model.profile)
    media_types: set[str] = set()
    for flag, narrowed, usual in _KINDS:
        listed = profile.get(narrowed)
        if profile.get(flag):
            media_types.update(listed if isinstance(listed, frozenset | set) else get_args(usual))
    if model.system == "bedrock":
        return ProviderLimits(
            media_types=frozenset(media_types),
            image_bytes=3_750_000,
            image_pixels=8000,
            document_bytes=4_500_000,
            request_documents=5,
            request_bytes=14_000_000,
            request_files=20,
        )
    # As base64, this leaves room for the text in a request of 20 MB.
    return ProviderLimits(
        media_types=frozenset(media_types),
        image_bytes=7_000_000,
        request_bytes=14_000_000,
        request_files=100,
    )
