"""What the SDK's errors mean for a lane."""

import re
from typing import TYPE_CHECKING, Any

from olane import ErrorCode, ModelError
from olane.kit import redacted_message
from olane.plugins.models._files import FileRefusedError, is_about_a_file
from olane.plugins.models._shared import check_key, pause_after, refusal_code, without_keys
from olane.plugins.models.anthropic._platforms import Client, platform_of
from olane.records import Reply

if TYPE_CHECKING:
    import anthropic

_OVERFLOW = re.compile("(prompt|input) is too long|context (limit|window)", re.IGNORECASE)
_ABOUT_NATIVE_BLOCKS = re.compile(
    r"thinking.{0,40}block|different conversation|cannot be modified"
    r"|server_tool_use|\w_tool_result|encrypted_|container",
    re.IGNORECASE,
)
_UNPAID = re.compile(r"credit balance|usage limit|spend[ _]limit")
# Inside a stream, whose status is 200. The second line is Bedrock's.
_TRANSIENT = re.compile(
    r"(overloaded|api|rate_limit|timeout)_error"
    r"|(throttling|internalServer|serviceUnavailable|modelStreamError|modelTimeout)Exception",
    re.IGNORECASE,
)
_REQUEST_IDS = ("request-id", "x-amzn-requestid", "apim-request-id")
_SECRETS = ("api_key", "auth_token", "access_token", "aws_secret_key", "aws_session_token")


class NativeRefusedError(ModelError):
    """The API refused a request for the thinking or the hosted tools of an earlier reply."""


def check_credentials(client: Client) -> None:
    import anthropic

    key = (getattr(client, "api_key", None) or getattr(client, "auth_token", None) or "").strip()
    # The clients of the clouds find their credentials only as they send.
    if type(client) is anthropic.AsyncAnthropic and not (key or client.credentials):
        message = "Anthropic needs a key. Set ANTHROPIC_API_KEY."
        raise ModelError(message, ErrorCode.INVALID_CREDENTIALS)
    check_key(key)


def overflow_or_raise(
    error: "anthropic.APIStatusError", client: Client, *, has_files: bool
) -> Reply:
    status = error.status_code
    if _OVERFLOW.search(error.message):
        return Reply(stop="overflow")
    if status == 400 and _ABOUT_NATIVE_BLOCKS.search(error.message):
        raise NativeRefusedError(_refusal(error, client).message) from None
    if has_files and is_about_a_file(status, error.message):
        raise FileRefusedError(_refusal(error, client).message) from None
    if status == 413:
        return Reply(stop="overflow")
    raise _refusal(error, client) from None


def failure_to_ask(error: Exception, client: Client, *, was_answered: bool) -> ModelError:
    """For an error that has no status of the API's."""
    import anthropic

    platform = platform_of(client)
    cause = _without_keys(redacted_message(error), client).removesuffix(".")
    if isinstance(error, anthropic.APIConnectionError):
        said = _without_keys(error.message, client).removesuffix(".")
        message = f"{platform.title} could not be reached. {said}."
        return ModelError(message, ErrorCode.FAILED_TO_DIAL_TARGET, retry_after=0)
    if was_answered:
        return ModelError(f"{platform.title}'s stream was malformed: {cause}.", retry_after=0)
    # The SDK, botocore, google-auth and a token provider each have errors of their own.
    status = getattr(error, "status_code", None) or 0
    is_transient = status == 429 or status >= 500 or getattr(error, "retryable", False)
    return ModelError(
        f"No request went to {platform.title}: {cause}. Check {platform.credentials}.",
        ErrorCode.INVALID_CREDENTIALS,
        retry_after=0 if is_transient else None,
    )


def _refusal(error: "anthropic.APIStatusError", client: Client) -> ModelError:
    platform = platform_of(client)
    status = error.status_code
    headers = error.response.headers
    details = _details(error.body)
    said = _without_keys(str(details.get("message") or error.message), client)
    said = said[:500].removesuffix(".")
    request_id = next((headers[name] for name in _REQUEST_IDS if name in headers), "")
    ending = f" Request id: {request_id[:100]}." if request_id else ""
    if status == 401:
        message = f"{platform.title} refused the key (401: {said}). Check {platform.credentials}."
        return ModelError(message + ending, ErrorCode.INVALID_CREDENTIALS)
    kind = details.get("type") or details.get("status") or headers.get("x-amzn-errortype", "")
    kind = str(kind).partition(":")[0][:80] or "with an error"
    message = f"{platform.title} answered {kind} ({status}): {said}.{ending}"
    if status == 403 or _UNPAID.search(f"{said} {details.get('details')}"):
        return ModelError(message, ErrorCode.NOT_AUTHORIZED)
    pause = pause_after(status, headers, is_transient=bool(_TRANSIENT.fullmatch(kind)))
    return ModelError(message, refusal_code(status, is_unpaid=False), retry_after=pause)


def _details(body: object) -> dict[str, Any]:
    """Vertex may wrap an error in a list, and Bedrock's has no `error` around it."""
    if isinstance(body, list) and body:
        body = body[0]
    if isinstance(body, dict):
        body = body.get("error", body)
    return body if isinstance(body, dict) else {}


def _without_keys(text: str, client: Client) -> str:
    secrets = [getattr(client, name, None) for name in _SECRETS]
    secrets.append(getattr(getattr(client, "credentials", None), "token", None))
    return redacted_message(without_keys(text, *(s for s in secrets if isinstance(s, str))))
