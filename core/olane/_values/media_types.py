"""What kind of file some bytes are, and about how much of a model's context they take."""

import re
from pathlib import PurePath

from olane._values.errors import invalid_parameters

PDF = "application/pdf"
_UNKNOWN = "application/octet-stream"
# The kinds that models take, and so the ones whose labels are checked.
_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    PDF: re.compile(rb"(\xef\xbb\xbf)?\s{0,64}%PDF-"),
}
_BY_SUFFIX = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".pdf": PDF,
    ".wav": "audio/wav",
    ".mp3": "audio/mpeg",
    ".flac": "audio/flac",
    ".mp4": "video/mp4",
    ".mov": "video/quicktime",
    ".docx": "application/vnd.openxmlformats-officedocument.wordprocessingml.document",
    ".xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    ".txt": "text/plain",
    ".md": "text/markdown",
    ".csv": "text/csv",
    ".html": "text/html",
    ".json": "application/json",
}
_FORM = re.compile(r"[a-z0-9][\w.+-]{0,63}/[a-z0-9][\w.+-]{0,127}", re.ASCII)
_TEXT = re.compile(r"text/.*|.*[/+](json|xml|yaml|x-yaml|toml|javascript)")
_PAGE = re.compile(rb"/Type\s*/Page\b")
_TOKENS_OF_AN_IMAGE = 1600
_TOKENS_OF_A_PAGE = 1500


def is_text(media_type: str) -> bool:
    return _TEXT.fullmatch(media_type) is not None


def checked(name: str, data: bytes, given: str | None) -> str:
    """The media type of a file. Raises if its name or its given type says something else."""
    label = (given or "").partition(";")[0].strip().lower().replace("image/jpg", "image/jpeg")
    if label and not _FORM.fullmatch(label):
        raise invalid_parameters(f"{given!r:.80} is not a media type, such as image/png.")
    by_suffix = _BY_SUFFIX.get(PurePath(name).suffix.lower(), "")
    # Browsers on Windows label a CSV file with the type of the program that opens it.
    if label in ("", _UNKNOWN) or (label, by_suffix) == ("application/vnd.ms-excel", "text/csv"):
        label = by_suffix
    found = next((kind for kind, start in _SIGNATURES.items() if start.match(data)), None)
    if found or label in _SIGNATURES:
        if label and label != found:
            content = f"is {found}" if found else "is not"
            message = f"The file {name!r} is labelled {label}, but its content {content}."
            raise invalid_parameters(message)
        return found or label
    if label and not is_text(label):
        return label
    if _is_utf8_text(data):
        return label or "text/plain"
    if label:
        message = f"The file {name!r} is labelled {label}, but is not UTF-8 text. Save it as UTF-8."
        raise invalid_parameters(message)
    return _UNKNOWN


def _is_utf8_text(data: bytes) -> bool:
    try:
        return b"\0" not in data and (data.isascii() or bool(data.decode()))
    except UnicodeDecodeError:
        return False


def estimate_tokens(media_type: str, data: bytes) -> int:
    """It stands only until the model's first reply, which has the real count."""
    if is_text(media_type):
        return len(data) // 4 + 1
    if media_type == PDF:
        return max(1, len(_PAGE.findall(data))) * _TOKENS_OF_A_PAGE
    return _TOKENS_OF_AN_IMAGE if media_type in _SIGNATURES else 0
