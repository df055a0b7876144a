"""Claude, through the official SDK."""

import os
import re
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from olane import Conversation, Delta, ErrorCode, ModelError
from olane.kit import redacted_message
from olane.plugins.models._files import FileRefusedError, is_about_a_file
from olane.plugins.models._request import Body, cached_request
from olane.plugins.models._shared import (
    SdkModel,
    check_key,
    check_settings,
    pause_after,
    refusal_code,
    without_credentials,
    without_keys,
)
from olane.plugins.models.anthropic._reply import StreamAccumulator
from olane.plugins.models.anthropic._request import Request
from olane.records import Attachment, Reply

if TYPE_CHECKING:
    import anthropic

DEFAULT_MODEL = "claude-sonnet-5-6"
_ANTHROPIC = "https://api.anthropic.com"
_NO_KEY = "Anthropic needs a key. Set ANTHROPIC_API_KEY."
_OVERFLOW = re.compile("prompt is too long|context (limit|window)")
_TRANSIENT_ERRORS = ("overloaded_error", "api_error", "rate_limit_error", "timeout_error")


class AnthropicModel(SdkModel["anthropic.AsyncAnthropic"]):
    """`settings` go into each request as they are: `thinking`, `output_config`, `max_tokens`.

    Without a `client`, the SDK makes one from `ANTHROPIC_API_KEY` and `ANTHROPIC_BASE_URL`.
    """

    def __init__(
        self,
        model: str = "",
        *,
        client: "anthropic.AsyncAnthropic | None" = None,
        context_tokens: int = 200_000,
        **settings: Any,
    ) -> None:
        check_settings(settings, "AsyncAnthropic")
        super().__init__(client and client.with_options(max_retries=0))
        self._settings = {"model": model or DEFAULT_MODEL, "max_tokens": 32_000, **settings}
        self.name = f"anthropic:{self._settings['model']}"
        self.context_tokens = context_tokens

    @cached_property
    def _url(self) -> str | None:
        """Read once, so that requests go where the journal says that they do."""
        return str(self._given.base_url) if self._given else os.environ.get("ANTHROPIC_BASE_URL")

    def identity(self) -> Mapping[str, Any]:
        endpoint = without_credentials(self._url or _ANTHROPIC)
        where = {"endpoint": endpoint, **self._route}
        return {**where, "context_tokens": self.context_tokens, **self._settings}

    def _new_client(self) -> "anthropic.AsyncAnthropic":
        import anthropic

        try:
            return anthropic.AsyncAnthropic(base_url=self._url or None, max_retries=0)
        except anthropic.AnthropicError as error:
            raise ModelError(f"{_NO_KEY} {error}", ErrorCode.INVALID_CREDENTIALS) from None

    def check_file(self, file: Attachment) -> None:
        Request.limits.check(file)

    async def reply(self, conversation: Conversation, emit: Callable[[Delta], None]) -> Reply:
        client = await self._client()
        _check_key(client)
        make = partial(Request, conversation, self._settings, model_name=self.name)
        request = cached_request(self, conversation, make)
        return await request.send(partial(_post, client, emit))


async def _post(
    client: "anthropic.AsyncAnthropic",
    emit: Callable[[Delta], None],
    body: Body,
    headers: dict[str, str],
) -> Reply:
    import anthropic

    accumulator = StreamAccumulator(emit)
    try:
        # `messages.stream` would copy and encode the whole history again on every turn.
        stream = await client.post(
            "/v1/messages",
            cast_to=object,
            content=body,
            options={"headers": headers},
            stream=True,
            stream_cls=anthropic.AsyncStream[Any],
        )
        async with stream:
            async for event in stream:
                accumulator.add(event)
    except anthropic.APIStatusError as error:
        return overflow_or_raise(error, client, has_files=not isinstance(body, bytes))
    except anthropic.APIConnectionError as error:
        message = f"Anthropic could not be reached. {error.message.removesuffix('.')}."
        raise ModelError(message, ErrorCode.FAILED_TO_DIAL_TARGET, retry_after=0) from None
    except ValueError as error:
        cause = _without_keys(redacted_message(error), client)
        raise ModelError(f"Anthropic's stream was malformed: {cause}.", retry_after=0) from None
    return accumulator.reply()


def overflow_or_raise(
    error: "anthropic.APIStatusError", client: "anthropic.AsyncAnthropic", *, has_files: bool
) -> Reply:
    """What a refused request means for its lane."""
    if _OVERFLOW.search(error.message):
        return Reply(stop="overflow")
    if has_files and is_about_a_file(error.status_code, error.message):
        raise FileRefusedError(_refusal(error, client).message) from None
    if error.status_code == 413:
        return Reply(stop="overflow")
    raise _refusal(error, client) from None


def _check_key(client: "anthropic.AsyncAnthropic") -> None:
    key = (client.api_key or client.auth_token or "").strip()
    if not (key or client.credentials):
        raise ModelError(_NO_KEY, ErrorCode.INVALID_CREDENTIALS)
    check_key(key)


def _refusal(error: "anthropic.APIStatusError", client: "anthropic.AsyncAnthropic") -> ModelError:
    status, headers = error.status_code, error.response.headers
    body = error.body.get("error") if isinstance(error.body, dict) else None
    details = body if isinstance(body, dict) else {}
    said = _without_keys(str(details.get("message") or error.message), client)[:500].removesuffix(
        "."
    )
    if status in (401, 403):
        message = f"Anthropic refused the API key ({status}: {said}). Check ANTHROPIC_API_KEY."
        return ModelError(message, ErrorCode.INVALID_CREDENTIALS)
    pause = pause_after(status, headers, is_transient=details.get("type") in _TRANSIENT_ERRORS)
    message = f"Anthropic answered {details.get('type', 'with an error')} ({status}): {said}."
    code = refusal_code(status, is_unpaid="credit balance" in said or "usage limit" in said)
    return ModelError(message, code, retry_after=pause)


def _without_keys(text: str, client: "anthropic.AsyncAnthropic") -> str:
    return without_keys(text, client.api_key, client.auth_token)
