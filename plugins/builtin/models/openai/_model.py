"""Chat Completions, through the official SDK."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from olane import Conversation, Delta, ErrorCode, ModelError, OlaneError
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
from olane.plugins.models.openai._reply import StreamAccumulator
from olane.plugins.models.openai._request import Request
from olane.records import Attachment, Reply

if TYPE_CHECKING:
    import openai

_OPENAI = "https://api.openai.com/v1"
_NO_KEY = "unused"  # the SDK insists on one
_OVERFLOW = re.compile(r"context_length_exceeded|exceed_context_size|maximum context length")


class OpenAIModel(SdkModel["openai.AsyncOpenAI"]):
    """`model` is `MODEL` or `MODEL@URL`. `settings` go into each request as they are.

    Any server but OpenAI's is part of `name`, so that a lane never resumes against another one.
    """

    def __init__(
        self,
        model: str,
        *,
        client: "openai.AsyncOpenAI | None" = None,
        context_tokens: int = 128_000,
        **settings: Any,
    ) -> None:
        if not find_spec("openai"):
            message = "The model 'openai' needs the extra of that name: pip install \".[openai]\""
            raise OlaneError(message, ErrorCode.NOT_CONFIGURED)
        check_settings(settings, "AsyncOpenAI")
        super().__init__(client and client.with_options(max_retries=0))
        model, *named = re.split(r"@(?=https?://)", model, maxsplit=1, flags=re.IGNORECASE)
        if not model or "@localhost" in model or re.search(r"@[\d.]+:\d", model):
            message = "Name the model as openai:MODEL or openai:MODEL@http://HOST:PORT/v1."
            raise OlaneError(message, ErrorCode.NOT_CONFIGURED)
        usual = os.environ.get("OPENAI_BASE_URL", "").strip() or _OPENAI
        self._url = str(client.base_url) if client else named[0] if named else usual
        self._server = _without_secrets(self._url)
        # The key is meant for one server. A name, which may come from a journal, cannot move it.
        self._is_usual = not client and self._server == _without_secrets(usual)
        self._url = usual if self._is_usual else self._url
        self._settings = {"model": model, **settings}
        self.name = f"openai:{model}" + ("" if self._server == _OPENAI else f"@{self._server}")
        self.context_tokens = context_tokens

    def identity(self) -> Mapping[str, Any]:
        where = {"endpoint": self._server, **self._route}
        return {**where, "context_tokens": self.context_tokens, **self._settings}

    def _new_client(self) -> "openai.AsyncOpenAI":
        import openai

        key = os.environ.get("OPENAI_API_KEY", "").strip() if self._is_usual else ""
        if not key and self._server == _OPENAI:
            message = "OpenAI needs a key. Set OPENAI_API_KEY, or name a server: openai:MODEL@URL."
            raise ModelError(message, ErrorCode.INVALID_CREDENTIALS)
        return openai.AsyncOpenAI(
            api_key=key or _NO_KEY,
            base_url=self._url,
            max_retries=0,
            default_headers=None if self._is_usual else _anonymous_headers(),
        )

    def check_file(self, file: Attachment) -> None:
        Request.limits.check(file)

    async def reply(self, conversation: Conversation, emit: Callable[[Delta], None]) -> Reply:
        client = await self._client()
        check_key(client.api_key)
        make = partial(Request, conversation, self._settings, model_name=self.name)
        request = cached_request(self, conversation, make)
        return await request.send(partial(self._post, client, emit))

    async def _post(
        self,
        client: "openai.AsyncOpenAI",
        emit: Callable[[Delta], None],
        body: Body,
        headers: dict[str, str],
    ) -> Reply:
        import openai

        accumulator = StreamAccumulator(emit)
        try:
            # `chat.completions.create` would copy and encode the whole history on every turn.
            stream = await client.post(
                "/chat/completions",
                cast_to=object,
                content=body,
                options={"security": {"bearer_auth": True}, "headers": headers},
                stream=True,
                stream_cls=openai.AsyncStream[Any],
            )
            async with stream:
                async for chunk in stream:
                    accumulator.add(chunk)
            return accumulator.reply(self._server)
        except openai.APIConnectionError as error:
            message = f"{self._server} could not be reached. {error.message.removesuffix('.')}."
            raise ModelError(message, ErrorCode.FAILED_TO_DIAL_TARGET, retry_after=0) from None
        except openai.APIError as error:
            status = getattr(error, "status_code", 0)
            if _OVERFLOW.search(str(error.body)):
                return Reply(stop="overflow")
            if not isinstance(body, bytes) and is_about_a_file(status, str(error.body)):
                raise FileRefusedError(self._refusal(error, client.api_key).message) from None
            if status == 413:
                return Reply(stop="overflow")
            raise self._refusal(error, client.api_key) from None
        except (ValueError, TypeError, AttributeError) as error:
            cause = without_keys(redacted_message(error), client.api_key)
            message = f"The stream from {self._server} was malformed: {cause}."
            raise ModelError(message, retry_after=0) from None

    def _refusal(self, error: "openai.APIError", key: str) -> ModelError:
        import openai

        details = error.body if isinstance(error.body, dict) else {}
        said = without_keys(str(details.get("message") or error.message), key)[:500].rstrip(".")
        if not isinstance(error, openai.APIStatusError):
            return ModelError(f"{self._server} broke off its reply: {said}.", retry_after=0)
        status = error.status_code
        if status in (401, 403):
            fix = "Check OPENAI_API_KEY, which is sent only to OPENAI_BASE_URL or else to OpenAI"
            message = f"{self._server} refused the API key ({status}: {said}). {fix}."
            return ModelError(message, ErrorCode.INVALID_CREDENTIALS)
        unpaid = "insufficient_quota" in (details.get("code"), details.get("type"))
        hint = " Check the model's name, and that the URL ends in /v1." if status == 404 else ""
        return ModelError(
            f"{self._server} answered with an error ({status}): {said}.{hint}",
            refusal_code(status, is_unpaid=unpaid),
            retry_after=None if unpaid else pause_after(status, error.response.headers),
        )


def _anonymous_headers() -> dict[str, Any]:
    """They undo what the SDK takes from the environment, which is meant for the usual server."""
    import openai

    lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
    names = {line.partition(":")[0].strip() for line in lines if ":" in line}
    names |= {"OpenAI-Organization", "OpenAI-Project"}
    omitted: dict[str, Any] = {n: openai.omit for n in names if n.lower() != "authorization"}
    return omitted | {"Authorization": f"Bearer {_NO_KEY}"}


def _without_secrets(url: str) -> str:
    """A base URL without its user, password and query."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return without_credentials(url)
    except ValueError:
        pass
    message = "The base URL of an OpenAI server must look like http://localhost:11434/v1."
    raise OlaneError(message, ErrorCode.NOT_CONFIGURED)
