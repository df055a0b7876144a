"""Claude, through the official SDK."""

import json
import logging
from collections.abc import Callable, Mapping
from functools import cache, cached_property, partial
from typing import Any

from olane import Conversation, Delta, ErrorCode, ModelError, OlaneError
from olane.kit import redacted_message
from olane.plugins.models._request import Body, cached_request
from olane.plugins.models._shared import SdkModel
from olane.plugins.models.anthropic._errors import (
    check_credentials,
    failure_to_ask,
    overflow_or_raise,
)
from olane.plugins.models.anthropic._family import family_of
from olane.plugins.models.anthropic._platforms import Bedrock, Client, Platform, platform_of
from olane.plugins.models.anthropic._reply import StreamAccumulator
from olane.plugins.models.anthropic._request import Request
from olane.plugins.models.anthropic._settings import checked_settings
from olane.plugins.prices import context_window
from olane.records import Attachment, Reply

DEFAULT_MODEL = "claude-sonnet-5-6"


class AnthropicModel(SdkModel[Client]):
    """`settings` are the API's, such as `thinking` and `max_tokens`, and `hosted_tools`.

    `client` is any async client of the SDK. Without one, it is made from the environment.
    """

    def __init__(
        self,
        model: str = "",
        *,
        client: "Client | None" = None,
        context_tokens: int | None = None,
        _platform: Platform | None = None,
        **settings: Any,
    ) -> None:
        self._platform = _platform or platform_of(client)
        super().__init__(client and client.with_options(max_retries=0))
        if not model and isinstance(self._platform, Bedrock):
            message = "Name the model or the inference profile: anthropic-bedrock:MODEL_ID."
            raise OlaneError(message, ErrorCode.NOT_CONFIGURED)
        self._settings = checked_settings(model or DEFAULT_MODEL, settings, self._platform)
        self.name = f"{self._platform.provider}:{self._settings['model']}"
        if context_tokens is not None and not (type(context_tokens) is int and context_tokens > 0):
            message = f"context_tokens must be a whole number above 0, got {context_tokens!r:.80}."
            raise OlaneError(message, ErrorCode.NOT_CONFIGURED)
        self._given_context_tokens = context_tokens

    @cached_property
    def context_tokens(self) -> int:  # type: ignore[override]
        """Looked up on first use, since the published table is slow to load."""
        known = self._given_context_tokens or context_window(self.name)
        return known or family_of(self._settings["model"]).context_tokens

    def identity(self) -> Mapping[str, Any]:
        identity = {**self._platform.identity(), **self._route, **self._settings}
        # A window that is looked up may differ between two hosts that have the same model.
        if self._given_context_tokens:
            identity["context_tokens"] = self._given_context_tokens
        return identity

    def _new_client(self) -> Client:
        import anthropic

        try:
            return self._platform.new_client()
        except (anthropic.AnthropicError, ValueError) as error:
            platform = self._platform
            message = f"{platform.title} needs a key. Set {platform.credentials}."
            raise ModelError(
                f"{message} {redacted_message(error)}", ErrorCode.INVALID_CREDENTIALS
            ) from None

    def check_file(self, file: Attachment) -> None:
        self._platform.limits.check(file)

    def _new_request(self, conversation: Conversation, *, stream: bool = True) -> Request:
        _warn_once_if_deprecated(self._settings["model"])
        return Request(
            conversation,
            self._settings,
            stream=stream,
            model_name=self.name,
            limits=self._platform.limits,
        )

    async def reply(self, conversation: Conversation, emit: Callable[[Delta], None]) -> Reply:
        client = await self._client()
        check_credentials(client)
        request = cached_request(self, conversation, partial(self._new_request, conversation))
        return await request.send(partial(self._post, client, emit))

    async def _post(
        self, client: Client, emit: Callable[[Delta], None], body: Body, headers: dict[str, str]
    ) -> Reply:
        import anthropic

        # `messages.stream` would copy and encode the whole history again on every turn.
        payload: dict[str, Any] = {"content": body}
        if type(client) is not anthropic.AsyncAnthropic:
            # The clients of the clouds rewrite and sign a request, so they need it as data.
            payload = {"body": await _as_data(body)}
            headers = {name: v for name, v in headers.items() if name != "Content-Length"}
            if not self._platform.has_automatic_caching:
                _mark_the_last_block(payload["body"])
        accumulator = StreamAccumulator(emit)
        stream = None
        try:
            stream = await client.post(
                "/v1/messages",
                cast_to=object,
                options={"headers": headers},
                stream=True,
                stream_cls=anthropic.AsyncStream[Any],
                **payload,
            )
            async with stream:
                async for event in stream:
                    accumulator.add(event)
        except anthropic.APIStatusError as error:
            return overflow_or_raise(error, client, has_files=not isinstance(body, bytes))
        except OlaneError:
            raise
        except Exception as error:
            raise failure_to_ask(error, client, was_answered=stream is not None) from None
        return accumulator.reply()


async def _as_data(body: Body) -> Any:
    return json.loads(body if isinstance(body, bytes) else b"".join([part async for part in body]))


def _mark_the_last_block(request: dict[str, Any]) -> None:
    """It has the same effect as a `cache_control` at the top."""
    if mark := request.pop("cache_control", None):
        request["messages"][-1]["content"][-1]["cache_control"] = mark


@cache
def _warn_once_if_deprecated(model: str) -> None:
    from anthropic.resources.messages import messages

    if end := getattr(messages, "DEPRECATED_MODELS", {}).get(model):
        logging.getLogger("olane").warning(
            "The model %s is deprecated, and ends on %s.", model, end
        )
