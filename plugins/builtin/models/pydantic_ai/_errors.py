"""pydantic-ai's errors as Olane's."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic_ai import exceptions

from olane import ErrorCode, ModelError
from olane.kit import redacted_message
from olane.plugins.models._shared import pause_after, refusal_code, without_keys

# AWS quotes the whole signed request when it rejects a signature.
_SESSION_TOKEN = re.compile(r"(x-amz-security-token:)[^\s\\']+", re.IGNORECASE)
_TRANSIENT = (
    exceptions.ModelRateLimitError,
    exceptions.ModelUnavailableError,
    exceptions.ModelServerError,
    exceptions.ModelRequestTimeout,
)


def is_overflow(error: Exception) -> bool:
    if isinstance(error, exceptions.ModelContextWindowExceededError):
        return True
    is_refusal = getattr(error, "status_code", 0) in (400, 422)
    return is_refusal and "maximum context length" in _words_of(error)


def as_model_error(error: Exception, name: str, secrets: Sequence[str]) -> ModelError:
    if isinstance(error, ModelError):
        return error
    said = _SESSION_TOKEN.sub(r"\1[key]", without_keys(_words_of(error), *secrets))
    said = redacted_message(said)[:500].rstrip(". ")
    status = getattr(error, "status_code", 0)
    cause = f"{status}: {said}" if status else said
    if isinstance(error, exceptions.ModelConnectionError):
        message = f"{name} could not be reached ({cause})."
        return ModelError(message, ErrorCode.FAILED_TO_DIAL_TARGET, retry_after=0)
    if _is_about_credentials(error, status):
        message = f"{name} refused the credentials ({cause})."
        return ModelError(message, ErrorCode.INVALID_CREDENTIALS)
    if not isinstance(error, exceptions.ModelAPIError | exceptions.UnexpectedModelBehavior):
        return ModelError(f"{name} could not be asked ({type(error).__name__}: {cause}).")
    message = f"{name} answered with an error ({cause})."
    if isinstance(error, exceptions.ModelQuotaExceededError):
        return ModelError(message, ErrorCode.NOT_AUTHORIZED)
    if isinstance(error, exceptions.ModelNotFoundError):
        return ModelError(message, ErrorCode.NOT_FOUND)
    code = ErrorCode.NOT_AUTHORIZED if status == 403 else refusal_code(status, is_unpaid=False)
    return ModelError(message, code, retry_after=_retry_after(error, status))


def _is_about_credentials(error: Exception, status: int) -> bool:
    is_missing = type(error).__name__ in ("NoCredentialsError", "DefaultCredentialsError")
    return is_missing or status == 401 or isinstance(error, exceptions.ModelAuthenticationError)


def _retry_after(error: Exception, status: int) -> float | None:
    if isinstance(error, exceptions.ModelRequestRejectedError | exceptions.ContentFilterError):
        return None
    # With no status, a stream broke off or was malformed.
    is_transient = isinstance(error, _TRANSIENT) or not status
    pause = pause_after(status, getattr(error, "headers", None) or {}, is_transient=is_transient)
    return None if pause is None else getattr(error, "retry_after", None) or pause


def _words_of(error: Exception) -> str:
    body = getattr(error, "body", None)
    words = _message_in(body) or str(body or error)
    hint = getattr(error, "hint", None)
    return f"{words} {hint}" if hint else words


def _message_in(body: Any) -> str | None:
    if isinstance(body, str):
        with suppress(ValueError):
            body = json.loads(body)
    if isinstance(body, list) and body:
        return _message_in(body[0])
    if not isinstance(body, Mapping):
        return None
    if raw := isinstance(body.get("metadata"), Mapping) and body["metadata"].get("raw"):
        return f"{body.get('message', '')} {raw}".strip()  # OpenRouter's cause
    message = body.get("message") or body.get("Message")
    if isinstance(message, str):
        return message
    return _message_in(body.get("error") or body.get("Error"))
