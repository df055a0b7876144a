"""All that is taken from a client's request. The rest of its body is never read."""

from base64 import b64decode, b64encode
from typing import Any, Literal, TypeVar

import msgspec
from attrs import frozen
from starlette.exceptions import HTTPException

from olane import File, OlaneError
from olane.plugins.frontends._transcript import UserMessage

_LONGEST_ID = 200
_MOST_FILES = 100
T = TypeVar("T")


@frozen
class WaitAnswer:
    """To an approval or a question, by the wait's id."""

    wait_id: str
    value: Any
    is_cancelled: bool = False


@frozen
class ToolAnswer:
    """It counts only if that call is waiting for the client."""

    call_id: str
    output: Any
    error: str | None = None


@frozen(kw_only=True)
class RunRequest:
    thread: str
    message: UserMessage | None
    """The last message of the user."""
    if_known: Literal["follow", "edit", "regenerate"]
    """What to do if the thread has had a message of that id. Only other content makes an edit."""
    key: str = ""
    """If there is one, it is the same only in a repeat of this request."""
    wait_answers: tuple[WaitAnswer, ...] = ()
    tool_answers: tuple[ToolAnswer, ...] = ()
    tool_names: frozenset[str] | None = None
    """The client tools that it can run, if its protocol says."""


def decode(data: bytes | msgspec.Raw, form: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=form)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise HTTPException(400, f"The request is malformed: {error!s:.200}") from error


def checked_id(what: str, text: str) -> str:
    if not (text.strip() and len(text) <= _LONGEST_ID and text.isprintable()):
        raise HTTPException(400, f"The {what} must be 1 to {_LONGEST_ID} printable characters.")
    return text


def user_message(message_id: str, texts: list[str], files: list[File]) -> UserMessage:
    if len(files) > _MOST_FILES:
        raise HTTPException(400, f"A message takes up to {_MOST_FILES} files.")
    text = "\n".join(texts)
    if not text.strip():
        text = ", ".join(file.name for file in files)  # an intent cannot be empty
    if not text:
        raise HTTPException(400, "The message has no text and no file.")
    return UserMessage(checked_id("message's id", message_id), text, list(dict.fromkeys(files)))


def uploaded_file(encoded: str, name: str | None, media_type: str | None) -> File:
    try:
        data = b64decode(encoded, validate=True)
    except ValueError as error:
        raise HTTPException(400, "The data of a file is not base64.") from error
    try:
        return File(data, name, media_type or None)
    except OlaneError as error:
        raise HTTPException(400, error.message) from error


def not_data() -> HTTPException:
    return HTTPException(400, "Send a file as base64 data. The server does not fetch URLs.")


def as_base64(file: File) -> str:
    return b64encode(file.data).decode()
