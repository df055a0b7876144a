"""Responses and Chat Completions, through the official SDK."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias
from urllib.parse import quote

from msgspec.structs import replace

from olane import Conversation, Delta, ErrorCode, ModelError, OlaneError
from olane.kit import redacted_message
from olane.plugins.models._files import FileRefusedError, is_about_a_file
from olane.plugins.models._request import Body, cached_request
from olane.plugins.models._shared import SdkModel, check_key, without_keys
from olane.plugins.models.openai import _settings
from olane.plugins.models.openai._chat_reply import ChatStream
from olane.plugins.models.openai._chat_request import ChatRequest
from olane.plugins.models.openai._cut_prompts import CutDetector
from olane.plugins.models.openai._errors import ServerError
from olane.plugins.models.openai._quirks import Quirk
from olane.plugins.models.openai._request import OpenAIRequest, Options
from olane.plugins.models.openai._responses_reply import ResponsesStream
from olane.plugins.models.openai._responses_request import ResponsesRequest
from olane.plugins.models.openai._server import OPENAI, Server, split_name
from olane.plugins.prices import context_window
from olane.records import Attachment, Reply

if TYPE_CHECKING:
    import openai

_Emit: TypeAlias = Callable[[Delta], None]
_Stream: TypeAlias = ChatStream | ResponsesStream

# For OpenAI's own models where genai-prices is not installed. The first match counts.
_WINDOWS = {
    r".*-chat": 128_000,
    r"gpt-(6|5\.6|5\.4(?!-mini|-nano))": 1_050_000,
    r"gpt-(5\.5|4\.1)": 1_000_000,
    r"gpt-5": 400_000,
    r"o[134]": 200_000,
}
_UNKNOWN_WINDOW = 128_000


class _AdaptedError(Exception):
    """A server refused a request that can be put another way."""

    def __init__(self, request: OpenAIRequest) -> None:
        self.request = request


class OpenAIModel(SdkModel["openai.AsyncOpenAI"]):
    """Speaks Responses to OpenAI itself, and Chat Completions to any other server.

    `model` is `MODEL` or `MODEL@URL`, and `settings` go into each request. Any server but OpenAI's
    is part of `name`, so that a lane never resumes against another one.
    """

    _provider: ClassVar[str] = "openai"

    def __init__(
        self,
        model: str,
        *,
        client: "openai.AsyncOpenAI | None" = None,
        context_tokens: int | None = None,
        hosted_tools: Sequence[Mapping[str, Any]] = (),
        **settings: Any,
    ) -> None:
        if not find_spec("openai"):
            message = "The model 'openai' needs the extra of that name: pip install \".[openai]\""
            raise OlaneError(message, ErrorCode.NOT_CONFIGURED)
        if context_tokens is not None and not (type(context_tokens) is int and context_tokens > 0):
            message = (
                f"'context_tokens' must be a whole number above 0, got {context_tokens!r:.80}."
            )
            raise OlaneError(message, ErrorCode.INVALID_PARAMETERS)
        super().__init__(client and client.with_options(max_retries=0))
        self._model, url = split_name(model)
        self._server = Server(url, client)
        where = "" if self._server.url == OPENAI else f"@{self._server.url}"
        self.name = f"{self._provider}:{self._model}{where}"
        self._speaks_responses = self._chooses_responses(settings)
        self._settings = self._checked(settings, hosted_tools)
        self._hosted_tools = tuple(hosted_tools)
        # Only what was given: a lane must resume where another table of windows is installed.
        self._given_settings = dict(settings)
        if hosted_tools:
            self._given_settings["hosted_tools"] = hosted_tools
        if context_tokens:
            self._given_settings["context_tokens"] = context_tokens
        self.context_tokens = context_tokens or self._published_window()
        self._quirks: frozenset[Quirk] = frozenset()
        self._is_ollama = self._server.has_ollamas_port
        self._cut_detector = CutDetector(is_self_hosted=self._server.url.startswith("http:"))

    def _chooses_responses(self, settings: Mapping[str, Any]) -> bool:
        return self._server.is_openai and not _settings.need_chat(settings)

    def _checked(
        self, settings: Mapping[str, Any], hosted_tools: Sequence[Mapping[str, Any]]
    ) -> dict[str, Any]:
        _settings.check_hosted_tools(hosted_tools)
        is_openai = self._server.is_openai
        if self._speaks_responses:
            return _settings.settings_for_responses(self._model, settings, is_openai=is_openai)
        if hosted_tools and (is_openai or self._server.is_azure):
            raise OlaneError(
                "This server has 'hosted_tools' only in Responses. Use openai-responses:MODEL, "
                "without the settings that only Chat Completions has.",
                ErrorCode.INVALID_PARAMETERS,
            )
        return _settings.settings_for_chat(self._model, settings, is_openai=is_openai)

    def _published_window(self) -> int:
        if not (self._server.is_openai or self._server.is_azure):
            return context_window(self.name) or _UNKNOWN_WINDOW
        known = (size for pattern, size in _WINDOWS.items() if re.match(pattern, self._model))
        return context_window(f"openai:{self._model}") or next(known, _UNKNOWN_WINDOW)

    def identity(self) -> Mapping[str, Any]:
        where: dict[str, Any] = {"endpoint": self._server.url, **self._route}
        if self._server.was_named_with_secrets:  # which its recorded name cannot give again
            where["password_or_query_in_url"] = True
        return {**where, "model": self._model, **self._given_settings}

    def _new_client(self) -> "openai.AsyncOpenAI":
        return self._server.new_client()

    def check_file(self, file: Attachment) -> None:
        OpenAIRequest.limits.check(file)

    async def reply(self, conversation: Conversation, emit: _Emit) -> Reply:
        client = await self._client()
        reply = await self._ask(client, conversation, self._settings, emit)
        if reply.stop != "overflow" and not (self._server.is_openai or self._server.is_azure):
            reply = await self._unless_cut(client, conversation, reply, emit)
        return replace(reply, model=self.name)

    async def _ask(
        self,
        client: "openai.AsyncOpenAI",
        conversation: Conversation,
        settings: Mapping[str, Any],
        emit: _Emit,
    ) -> Reply:
        check_key(client.api_key)
        make = partial(self._new_request, conversation, settings)
        while True:
            request = cached_request(self, conversation, make)
            try:
                reply = await request.send(partial(self._post, client, request, emit))
            except _AdaptedError as adapted:
                conversation.cache[self] = adapted.request
                emit(Delta(reset=True))
            else:
                # Only now, since an error that quotes the request can seem to name any rule.
                self._quirks |= request.options.quirks
                return reply

    def _new_request(
        self, conversation: Conversation, settings: Mapping[str, Any]
    ) -> OpenAIRequest:
        options = Options(self.name, settings, self._hosted_tools, self._quirks)
        if self._speaks_responses:
            return ResponsesRequest(conversation, options)
        return ChatRequest(conversation, options)

    async def _post(
        self,
        client: "openai.AsyncOpenAI",
        request: OpenAIRequest,
        emit: _Emit,
        body: Body,
        headers: dict[str, str],
    ) -> Reply:
        try:
            return await self._exchange(client, body, headers, emit)
        except ServerError as error:
            if error.is_overflow:
                return Reply(stop="overflow")
            if error.status in (400, 404, 422) and (other := request.adapted_to(error.text)):
                raise _AdaptedError(other) from None
            keys = client.auth_headers.values()
            failure = error.for_the_lane(self._server.url, keys, has_own_client=bool(self._given))
            if not isinstance(body, bytes) and is_about_a_file(error.status, error.text):
                raise FileRefusedError(failure.message) from None
            if error.status == 413:
                return Reply(stop="overflow")
            raise failure from None

    async def _exchange(
        self, client: "openai.AsyncOpenAI", body: Body, headers: dict[str, str], emit: _Emit
    ) -> Reply:
        import openai

        try:
            async with await self._open(client, body, headers) as events:
                return await self._read(events, emit, client.api_key)
        except openai.APIConnectionError as error:
            message = f"{self._server.url} could not be reached. {error.message.removesuffix('.')}."
            raise ModelError(message, ErrorCode.FAILED_TO_DIAL_TARGET, retry_after=0) from None
        except openai.APIStatusError as error:
            raise ServerError(error.body, error.status_code, error.response.headers) from None
        except openai.APIError as error:
            raise ServerError(error.body) from None

    async def _open(
        self, client: "openai.AsyncOpenAI", body: Body, headers: dict[str, str]
    ) -> "openai.AsyncStream[Any]":
        import openai

        try:
            # The SDK's `create` would copy and encode the whole history on every turn.
            return await client.post(
                self._path(),
                cast_to=object,
                content=body,
                options={"security": {"bearer_auth": True}, "headers": headers},
                stream=True,
                stream_cls=openai.AsyncStream[Any],
            )
        except openai.APIError:
            raise
        except Exception as error:  # a token provider may raise anything
            raise ModelError(
                f"The client could not sign in to {self._server.url}: {redacted_message(error)}",
                ErrorCode.INVALID_CREDENTIALS,
                retry_after=0 if isinstance(error, OSError) else None,
            ) from None

    def _path(self) -> str:
        if self._speaks_responses:
            return "/responses"
        # Azure's client would add this itself, but only to a body that it has encoded.
        if self._server.is_azure_client and "/deployments" not in self._server.url:
            return f"/deployments/{quote(self._model, safe='')}/chat/completions"
        return "/chat/completions"

    async def _read(self, events: "openai.AsyncStream[Any]", emit: _Emit, key: str) -> Reply:
        stream: _Stream = ResponsesStream(emit) if self._speaks_responses else ChatStream(emit)
        try:
            if whole := await _whole_body(events):
                stream.add(whole)
            async for event in events:
                stream.add(event)
            self._is_ollama |= stream.is_from_ollama
            return stream.reply(self._server.url)
        except (ValueError, TypeError, AttributeError, LookupError) as error:
            cause = without_keys(redacted_message(error), key)
            message = f"The stream from {self._server.url} was malformed: {cause}."
            raise ModelError(message, retry_after=0) from None

    async def _unless_cut(
        self, client: "openai.AsyncOpenAI", conversation: Conversation, reply: Reply, emit: _Emit
    ) -> Reply:
        """A reply to part of a prompt is an overflow, and the lane's next prompts are shorter."""
        window = await self._server.ollamas_window(client, self._model) if self._is_ollama else None
        if window:
            self.context_tokens = min(window, self._given_settings.get("context_tokens", window))
        detector, tokens = self._cut_detector, reply.usage.input_tokens
        size = conversation.cache[self].size
        count = partial(self._count_tokens, client)
        if not await detector.was_cut(conversation, size, tokens, window, count):
            return reply
        if not window:
            guess = max(detector.tokens_read, tokens, size.total // 8, 2048)
            self.context_tokens = min(self.context_tokens, guess)
        emit(Delta(reset=True))
        explanation = (
            f"{self._server.url} dropped part of the prompt without an error. Give it a larger "
            "context (for Ollama, OLLAMA_CONTEXT_LENGTH), or the model a smaller context_tokens."
        )
        return Reply(explanation, stop="overflow", usage=reply.usage)

    async def _count_tokens(
        self, client: "openai.AsyncOpenAI", conversation: Conversation
    ) -> int | None:
        limit = {"max_output_tokens": 16} if self._speaks_responses else {"max_tokens": 1}
        settings = {**self._settings, **limit}
        settings.pop("max_completion_tokens", None)
        try:
            reply = await self._ask(client, conversation, settings, lambda _: None)
        except ModelError as error:
            if error.retry_after is not None:
                raise
            return None
        return reply.usage.input_tokens or None


class OpenAIResponsesModel(OpenAIModel):
    """Speaks Responses to any server, such as Azure or a gateway."""

    _provider = "openai-responses"

    def _chooses_responses(self, settings: Mapping[str, Any]) -> bool:
        return True


async def _whole_body(events: "openai.AsyncStream[Any]") -> Any:
    """Some servers ignore `stream`, and some send an error with the status 200."""
    if "json" not in events.response.headers.get("content-type", ""):
        return None
    content = await events.response.aread()
    with suppress(ValueError):  # events, under the wrong type
        whole = json.loads(content)
        if not isinstance(whole, dict) or whole.get("error"):
            raise ServerError(whole["error"] if isinstance(whole, dict) else whole)
        return whole
    return None
